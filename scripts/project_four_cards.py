"""Projects Laguna S INT4, with its BF16 drafter, onto four RTX 3090s. It needs no GPU.

The results are estimates, not measurements. A round starts from one rank's time alone, which
`shoal bench profile --gpus 4 --exchange none` projects from a run on any card.
"""

import argparse
from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import torch

from shoal.bench import prefill_projection
from shoal.bench.cards import weight_bytes
from shoal.bench.projection import _BANDWIDTH, LINKS, exchange_s, sum_s
from shoal.bench.reports import show_table
from shoal.checkpoint.shapes import draft_shapes, model_shapes
from shoal.checkpoint.tensors import StoredTensor
from shoal.config import Settings
from shoal.distributed.communicator import Unconnected
from shoal.distributed.shards import _narrowed
from shoal.engine.runner import Runner
from shoal.kernels.cuda_backend import CudaBackend
from shoal.kv.config import CacheConfig, KVConfig
from shoal.models.dflash import DFlash
from shoal.models.loader import WeightLoader
from shoal.models.target import Target
from shoal.synthetic.laguna import S, _specs, int4_encoding
from shoal.synthetic.writer import random_tensors

META, RANKS, CHUNK, PROMPT, ROWS = torch.device("meta"), 4, 4096, 190_002, 8
WHOLE, WHOLE_DRAFT = _specs(S)
SPEC = _narrowed(WHOLE, RANKS)
DRAFT = replace(WHOLE_DRAFT, body=_narrowed(WHOLE_DRAFT.body, RANKS))
TENSORS, DRAFT_TENSORS = (
    {t.name: StoredTensor(t.shape, t.encoding, ()) for t in random_tensors(shapes, int4_encoding)}
    for shapes in (
        model_shapes(SPEC, tied=False) | {"output": (SPEC.vocab // RANKS, SPEC.hidden_size)},
        draft_shapes(DRAFT),
    )
)
BUSES = {"quick": "x16", "slow": "x8"}


def prefill_alone_s(float16_sums: bool) -> tuple[float, float]:
    """As projected, and if nothing overlaps the tensor cores."""
    weights = WeightLoader(TENSORS, META, float16_sums=float16_sums)
    target = Target(CudaBackend(), weights, SPEC, Unconnected(RANKS))
    kv = KVConfig(16, Settings().attended)
    capacity = CacheConfig(1, SPEC.max_context, SPEC.max_context // 64, CHUNK, 0, kv)
    drafter = DFlash(target, WeightLoader(DRAFT_TENSORS, META), DRAFT)
    prompt = prefill_projection.chunks(PROMPT, CHUNK, fast=False)
    kinds = prefill_projection.project(Runner(target, drafter, capacity, META), prompt)
    launches = [each for kind in kinds.values() for each in kind]
    return sum(e.seconds * n for e, n in launches), sum(e.pessimistic * n for e, n in launches)


def main(given: argparse.Namespace) -> None:
    uniform = S.experts * (1 - (1 - S.top_k / S.experts) ** ROWS)
    shard = SimpleNamespace(tensors=TENSORS)
    unread = weight_bytes(shard, uniform, 0) - weight_bytes(shard, given.experts, 0)
    saved_ms, (alone_s, at_worst_s) = 1e3 * unread / _BANDWIDTH, prefill_alone_s(True)
    print(f"Reading {given.experts:g} experts a layer, not {uniform:.0f}, saves {saved_ms:.1f} ms.")
    print(f"One rank alone reads {PROMPT:,} tokens in {alone_s:.0f} s ({at_worst_s:.0f}).\n")

    def line(fused: bool, link: str) -> list[str]:
        cells = [f"{'Host memory' if fused else 'NCCL'}, {BUSES[link]}"]
        for ms in given.plain_ms:
            cells.append(f"{1 / (ms / 1e3 + exchange_s(SPEC, None, 1, link, fused)):.0f}")
        for ms in given.round_ms:
            ms += 1e3 * exchange_s(SPEC, DRAFT.body, ROWS, link, fused) - saved_ms
            cells.append(f"{1e3 * given.tokens / ms:.0f} ({ms:.1f} ms)")
        chunks = prefill_projection.chunks(PROMPT, CHUNK, fast=False)
        sums_s = 2 * len(SPEC.layers) * sum(sum_s(SPEC, b - a, link, fused) for a, b, _ in chunks)
        return [*cells, f"{sums_s:.0f}", f"{alone_s + sums_s:.0f} ({at_worst_s + sums_s:.0f})"]

    speeds = (f"{kind}, {at}" for kind in ("plain", "drafted") for at in ("short", "190K"))
    heads = ["Tokens/s, projected", *speeds, "prefill's sums, s", "prefill, s"]
    show_table(heads, (line(*each) for each in product((False, True), LINKS)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    alone = "One rank alone with uniform routing, at a short context and at 190K."
    parser.add_argument("--plain-ms", type=float, nargs=2, required=True, help=alone)
    parser.add_argument("--round-ms", type=float, nargs=2, required=True, help=f"8 rows. {alone}")
    parser.add_argument("--experts", type=float, default=47, help="That 8 rows use in a layer.")
    parser.add_argument("--tokens", type=float, default=3.2, help="Tokens a round.")
    main(parser.parse_args())
