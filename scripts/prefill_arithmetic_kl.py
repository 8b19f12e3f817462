"""Prints the KL divergence that prefill's quicker arithmetic adds, on any GPU.

    python scripts/prefill_arithmetic_kl.py MODEL [MODEL ...]

Each model scores passages of Python's standard library with and without:

- a GeForce card's float16 sums, at 16-bit KV;
- int8 attention to 4-bit pages, against the float32 reference on the same pages. Only the tokens
  after the first chunk count, since the others read no cold page.

KL(without || with) is in nats, over the whole vocabulary.
"""

import sys
from collections.abc import Sequence
from contextlib import closing
from unittest import mock

import torch
from torch import Tensor

from shoal.bench.haystacks import PASSAGE_TOKENS, Haystacks
from shoal.checkpoint.contents import Checkpoint
from shoal.config import Settings
from shoal.engine import startup
from shoal.engine.self_check.comparison import _on_host
from shoal.kernels.backend import TorchBackend
from shoal.kernels.batch import Activations, Batch, PagedKV, Queries
from shoal.kernels.cuda_backend import CudaBackend
from shoal.kernels.kv_quant.layout import ChunkPattern, ColdKV
from shoal.models.opening import open_model
from shoal.text.tokenizer import Tokenizer

PASSAGES, TOKENS, CHUNK_TOKENS = 2, 2048, 4096


def attend_exactly(
    queries: Queries, near: PagedKV, cold: ColdKV, pattern: ChunkPattern, batch: Batch
) -> Activations:
    """The reference, on the CPU, wherever there are cold pages to read."""
    if not pattern.pages:
        return CudaBackend.attend_prefill(queries, near, cold, pattern, batch)
    attended = TorchBackend.attend_prefill(*_on_host((queries, near, cold, pattern, batch)))
    return CudaBackend.join([attended.planes.float().cuda()], None, 0.0, batch.counters)


def distributions(
    checkpoint: Checkpoint, texts: Sequence[list[int]], kv_bits: int, geforce: bool = False,
    reference: bool = False,
) -> Tensor:  # fmt: skip
    """Log-probabilities [positions, vocab] of each text's last `TOKENS`, on the CPU."""
    settings = Settings(
        model=checkpoint.name, device="cuda", context=2 * CHUNK_TOKENS, kv_bits=kv_bits,
        draft="none",
    )  # fmt: skip
    with mock.patch.object(startup, "is_geforce", lambda _: geforce):
        engine = startup.start_engine(checkpoint, settings)
    target, rows, kept = engine.runner.target, [], []
    logits, attend = target.logits, attend_exactly if reference else CudaBackend.attend_prefill
    assert target.head.float16_sums == geforce

    def keeping(states: Activations) -> Tensor:
        computed = logits(states)
        rows.append(computed.log_softmax(1).cpu())
        return computed

    with (
        closing(engine),
        mock.patch.object(target, "logits", keeping),
        mock.patch.object(engine.runner.ops, "attend_prefill", attend),
    ):
        for text in texts:
            engine.score(text)
            kept.append(torch.cat(rows)[-TOKENS:])
            rows.clear()
    return torch.cat(kept)


def show(name: str, p: Tensor, q: Tensor) -> None:
    kl, same = (p.exp() * (p - q)).sum(1), p.argmax(1) == q.argmax(1)
    print(
        f"{name}: mean KL {kl.mean():.2g}, worst {kl.max():.2g}, and the same likeliest token "
        f"at {same.float().mean():.1%} of {len(kl):,} positions"
    )


def main(names: list[str]) -> None:
    for name in names or sys.exit(__doc__):
        checkpoint = open_model(name)
        haystacks = Haystacks(Tokenizer(checkpoint.text))
        short, long = (
            [haystacks.passage(length, seed).prompt for seed in range(PASSAGES)]
            for length in (TOKENS, CHUNK_TOKENS + TOKENS + PASSAGE_TOKENS + 1)
        )
        sums = (distributions(checkpoint, short, 16, geforce=each) for each in (False, True))
        show(f"{name}, float16 sums", *sums)
        attention = (distributions(checkpoint, long, 4, reference=each) for each in (True, False))
        show(f"{name}, int8 attention", *attention)


if __name__ == "__main__":
    main(sys.argv[1:])
