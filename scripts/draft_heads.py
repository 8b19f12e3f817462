"""Prints the tokens a round that a drafter would give with cheaper heads than its model's.

    python scripts/draft_heads.py PROMPTS.jsonl COUNT

The default model and its drafter answer greedily, on the CPU. Every head then reads the same states
of the drafter, and is held to the same replies.
"""

import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor

from shoal import LLM, SamplingParams
from shoal.bench.prompts import read_prompts
from shoal.kernels.batch import Batch
from shoal.kv.device.layer import LayerCache
from shoal.models.dflash import DFlash
from shoal.quant.encoding import Encoding
from shoal.quant.matrix import Matrix, quantise

DRAFTS, REPLY_TOKENS = 7, 128


def cheaper_heads(head: Tensor) -> dict[str, Tensor]:
    """A BPE vocabulary begins with its commonest tokens."""
    heads = {"Its own": head}
    for encoding in (Encoding.Q8_0, Encoding.Q4_0):
        matrix = Matrix.zeros(encoding, len(head), head.shape[1], 1, head.device)
        matrix.write(0, quantise(head, encoding), encoding)
        heads[encoding.name] = matrix.read(0, matrix.bands_each)[: len(head)]
    return heads | {f"The first 1/{n} of the tokens": head[: len(head) // n] for n in (2, 4)}


def main(llm: LLM, prompts: Path, count: int) -> None:
    heads, tokens, rounds = cheaper_heads(llm.engine.runner.target.head.floats), Counter[str](), 0
    states: dict[int, Tensor] = {}  # of each block's drafts, by the first one's position

    def draft(drafter: DFlash, blocks: Batch, caches: Sequence[LayerCache]) -> Tensor:
        normed, _ = drafter.stack(drafter.target.embed(blocks), blocks, caches)
        states[int(blocks.positions[1])] = normed.values()[1:].clone()
        return drafter.target.logits(normed)

    for prompt in read_prompts(prompts)[:count]:
        states.clear()
        with mock.patch.object(DFlash, "__call__", draft):
            reply = llm.chat(
                prompt.messages, SamplingParams(temperature=0, max_tokens=REPLY_TOKENS)
            )
        for position, state in states.items():
            written = torch.tensor(reply.token_ids[position - reply.stats.prompt_tokens :][:DRAFTS])
            if len(written) == DRAFTS:
                rounds += 1
                for name, head in heads.items():
                    tokens[name] += 1 + int(
                        ((state @ head.T).argmax(1) == written).cumprod(0).sum()
                    )
    for name, total in tokens.items():
        change = total / tokens["Its own"] - 1
        print(
            f"{name}: {total / rounds:.3f} tokens a round ({change:+.1%}), over {rounds:,} rounds"
        )


if __name__ == "__main__":
    file, limit = sys.argv[1:] or sys.exit(__doc__)
    with LLM(device="cpu", draft="smollm2-dflash", draft_tokens=DRAFTS, context=2048) as model:
        main(model, Path(file), int(limit))
