"""Prints the KL divergence that a GeForce card's float16 sums add to a prefill, on any GPU.

    python scripts/float16_sums_kl.py MODEL [MODEL ...]

Each model scores the same passages of Python's standard library twice, with 16-bit KV: first with
float32 sums, and then with float16 sums. KL(float32 || float16) is in nats, over the whole
vocabulary, at every position.
"""

import sys
from collections.abc import Sequence
from contextlib import closing
from unittest import mock

import torch
from torch import Tensor

from shoal.bench.haystacks import Haystacks
from shoal.checkpoint.contents import Checkpoint
from shoal.config import Settings
from shoal.engine import startup
from shoal.kernels.batch import Activations
from shoal.models.opening import open_model
from shoal.text.tokenizer import Tokenizer

PASSAGES, TOKENS = 2, 2048


def distributions(checkpoint: Checkpoint, texts: Sequence[list[int]], geforce: bool) -> Tensor:
    """Log-probabilities [positions, vocab], on the CPU."""
    settings = Settings(
        model=checkpoint.name, device="cuda", context=2 * TOKENS, kv_bits=16, draft="none"
    )
    with mock.patch.object(startup, "is_geforce", lambda _: geforce):
        engine = startup.start_engine(checkpoint, settings)
    logits, rows = engine.runner.target.logits, []
    assert engine.runner.target.head.float16_sums == geforce

    def keeping(states: Activations) -> Tensor:
        computed = logits(states)
        rows.append(computed.log_softmax(1).cpu())
        return computed

    with closing(engine), mock.patch.object(engine.runner.target, "logits", keeping):
        for text in texts:
            engine.score(text)
    return torch.cat(rows)


def main(names: list[str]) -> None:
    for name in names or sys.exit(__doc__):
        checkpoint = open_model(name)
        haystacks = Haystacks(Tokenizer(checkpoint.text))
        texts = [haystacks.passage(TOKENS, seed).prompt for seed in range(PASSAGES)]
        p, q = (distributions(checkpoint, texts, geforce) for geforce in (False, True))
        kl, same = (p.exp() * (p - q)).sum(1), p.argmax(1) == q.argmax(1)
        print(
            f"{name}: mean KL {kl.mean():.2g}, worst {kl.max():.2g}, and the same likeliest token "
            f"at {same.float().mean():.1%} of {len(kl):,} positions"
        )


if __name__ == "__main__":
    main(sys.argv[1:])
