"""Prints the KL divergence that a tensor split's bfloat16 shares add. It needs no GPU.

    python scripts/rounded_shares_kl.py MODEL

Four CPU ranks score the same passages of Python's standard library twice: first with float32
shares, and then with a GPU's bfloat16 shares and totals. All else is float32. KL(float32 ||
bfloat16) is in nats, over the whole vocabulary, at every position.
"""

import multiprocessing
import os
import socket
import sys
import tempfile
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from shoal.bench.haystacks import Haystacks
from shoal.config import Settings
from shoal.distributed.communicator import ThroughHost
from shoal.distributed.shards import shard
from shoal.engine.engine import Engine
from shoal.engine.parallel import ParallelContext
from shoal.engine.startup import start_engine
from shoal.kernels.batch import Activations
from shoal.models.opening import open_model
from shoal.text.tokenizer import Tokenizer

RANKS, PASSAGES, TOKENS = 4, 4, 512


def distributions(engine: Engine, text: list[int], share_type: torch.dtype) -> Tensor:
    """Log-probabilities [positions, vocab]."""
    target, rows = engine.runner.target, []
    logits = target.logits

    def keeping(states: Activations) -> Tensor:
        computed = logits(states)
        rows.append(computed.log_softmax(1))
        return computed

    target.ops.share_type = share_type
    with mock.patch.object(target, "logits", keeping):
        engine.score(text)
    return torch.cat(rows)


def measure_as(rank: int, name: str, folder: str) -> str:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    checkpoint, context = open_model(name), ParallelContext()
    context.group = ThroughHost(RANKS)
    settings = Settings(model=name, device="cpu", context=2 * TOKENS, kv_bits=16, draft="none")
    engine = start_engine(shard(checkpoint, None, rank, RANKS)[0], settings, parallel=context)
    haystacks, divergences, agreements = Haystacks(Tokenizer(checkpoint.text)), [], []
    for seed in range(PASSAGES):
        text = haystacks.passage(TOKENS, seed).prompt
        p, q = (distributions(engine, text, kind) for kind in (torch.float32, torch.bfloat16))
        divergences.append((p.exp() * (p - q)).sum(1))
        agreements.append(p.argmax(1) == q.argmax(1))
    kl, same = torch.cat(divergences), torch.cat(agreements)
    return (
        f"{name}: mean KL {kl.mean():.2g}, median {kl.median():.2g}, worst {kl.max():.2g}, and the "
        f"same likeliest token at {same.float().mean():.1%} of {len(kl):,} positions"
    )


if __name__ == "__main__":
    [model] = sys.argv[1:] or sys.exit(__doc__)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    with tempfile.TemporaryDirectory() as scratch, multiprocessing.Pool(RANKS) as pool:
        jobs = [(rank, model, scratch) for rank in range(RANKS)]
        print(pool.starmap(measure_as, jobs, chunksize=1)[0])
