"""Projects the prefill of Laguna XS at Q4_K_M, with its drafter, onto an RTX 3090. It needs no GPU.

The results are estimates, not measurements. `calibrate_projection.py` tries the same method on
kernels whose speed on that card is published.
"""

import argparse
from collections import Counter
from pathlib import Path

import torch

from shoal.bench.prefill_projection import chunks, project
from shoal.bench.reports import show_table
from shoal.checkpoint.tensors import StoredTensor
from shoal.config import Settings
from shoal.engine.runner import Runner
from shoal.kernels.cuda_backend import CudaBackend
from shoal.kv.config import CacheConfig, KVConfig
from shoal.models.dflash import DFlash
from shoal.models.loader import WeightLoader
from shoal.models.target import Target
from shoal.synthetic.laguna import XS, _specs, xs_files

META, CHUNK = torch.device("meta"), 4096
PROMPTS = (30_720, False), (261_120, False), (261_120, True)


def laguna_xs(kv_bits: int, float16_sums: bool) -> Runner:
    spec, draft = _specs(XS)
    tensors, draft_tensors = (
        {t.name: StoredTensor(t.shape, t.encoding, ()) for t in file.tensors}
        for file in xs_files(Path()).values()
    )
    weights = WeightLoader(tensors, META, float16_sums=float16_sums)
    target, kv = Target(CudaBackend(), weights, spec), KVConfig(kv_bits, Settings().attended)
    capacity = CacheConfig(1, spec.max_context, spec.max_context // 64, CHUNK, 0, kv)
    return Runner(target, DFlash(target, WeightLoader(draft_tensors, META), draft), capacity, META)


def show(runner: Runner, title: str) -> None:
    projections = [project(runner, chunks(tokens, CHUNK, fast)) for tokens, fast in PROMPTS]
    for kinds in projections:
        kinds["In all"] = [each for launches in kinds.values() for each in launches]

    def line(kind: str) -> list[str]:
        cells, bounds, operations = [], Counter[str](), 0.0
        for kinds in projections:
            launches = kinds.get(kind, [])
            seconds = sum(each.seconds * count for each, count in launches)
            worst = sum(each.pessimistic * count for each, count in launches)
            cells.append(f"{seconds:.2f} ({worst:.2f})" if launches else "")
            for each, count in launches:
                bounds[each.bound] += each.seconds * count
                operations += each.operations * count
        rate = f"{operations / bounds.total() / 1e12:.0f}" if operations else ""
        return [kind, *cells, rate, bounds.most_common(1)[0][0]]

    heads = (f"{tokens:,} {'fast' if fast else 'exact'}" for tokens, fast in PROMPTS)
    show_table([title, *heads, "TOP/s", "bound by"], map(line, projections[-1]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kv-bits", type=int, choices=(4, 8, 16), default=4)
    bits = parser.parse_args().kv_bits
    print("Seconds on an RTX 3090, projected. In brackets, if nothing overlaps the tensor cores.\n")
    for float16_sums in (True, False):
        show(laguna_xs(bits, float16_sums), f"With float{16 if float16_sums else 32} sums")
