"""The PyTorch reference for `sample.py`, `accept.py` and `next_round.py`."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shoal.kernels.batch import Batch
from shoal.kernels.sampling.state import (
    CONFIDENCE_LEVELS,
    FinishedRound,
    Integers,
    NextSpans,
    Reals,
    SampledTokens,
    SamplerState,
)

_LOW = 0xFFFFFFFF


def _philox(seed: int, position: int, tokens: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The first word of Philox 4x32-10 on the counter (token, position, 0, 0)."""
    zero, low, half = np.zeros_like(tokens), np.uint64(_LOW), np.uint64(32)
    a, b, c, d = tokens, zero + np.uint64(position), zero, zero
    key0, key1 = np.uint64(seed & _LOW), np.uint64(seed >> 32 & _LOW)
    for _ in range(10):
        x, y = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, b, c, d = y >> half ^ b ^ key0, y & low, x >> half ^ d ^ key1, x & low
        key0, key1 = key0 + 0x9E3779B9 & low, key1 + 0xBB67AE85 & low
    return a


def _gumbel(seed: int, position: int, tokens: Tensor) -> Tensor:
    u = (_philox(seed, position, tokens.cpu().numpy().astype(np.uint64)) + 0.5) * 2.0**-32
    return torch.from_numpy(-np.log(-np.log1p(-u))).to(tokens.device, torch.float32)


def _penalised(x: Tensor, counts: Tensor, drafts: Tensor, reals: Reals) -> Tensor:
    if reals[3:] == Reals()[3:]:
        return x
    seen = counts + 2 * torch.bincount(drafts, minlength=len(x))
    repeated = torch.where(x > 0, x / reals.repetition_penalty, x * reals.repetition_penalty)
    charge = reals.presence_penalty + reals.frequency_penalty * (seen // 2)
    return torch.where(seen > 0, repeated, x) - torch.where(seen > 1, charge, 0)


def _draw(x: Tensor, position: int, reals: Reals, integers: Integers) -> int:
    if reals.temperature == 0 or x.max() == -math.inf:
        return int(x.argmax())
    x = x / reals.temperature
    floor = x.topk(integers.top_k).values[-1] if 0 < integers.top_k < len(x) else x.min()
    if reals.top_p < 1:
        ranked = x[x >= floor].sort(descending=True).values
        floor = ranked[(ranked.softmax(0).cumsum(0)[:-1] < reals.top_p).sum()]
    if reals.min_p > 0:
        floor = torch.maximum(floor, x.max() + math.log(reals.min_p))
    kept = (x >= floor).nonzero()[:, 0]
    return int(kept[(x[kept] + _gumbel(integers.seed, position, kept)).argmax()])


def sample(logits: Tensor, batch: Batch, state: SamplerState) -> SampledTokens:
    finite, tokens, allowed = logits.isfinite(), [], []
    logits = torch.where(finite, logits, -math.inf)
    rows = zip(batch.positions.tolist(), batch.slots.tolist(), batch.depths.tolist(), strict=True)
    for row, (position, slot, depth) in enumerate(rows):
        reals = Reals(*state.reals[slot].tolist())
        integers = Integers(*state.integers[slot].tolist())
        drafts = batch.tokens[row - depth + 1 : row + 1]
        x = _penalised(logits[row], state.counts[slot], drafts, reals) + state.bias[slot]
        if integers.masked:
            bits = state.masks[row, :, None] >> torch.arange(32, device=x.device) & 1
            x = torch.where(bits.flatten()[: len(x)] != 0, x, -math.inf)
        tokens.append(_draw(x, position + 1, reals, integers))
        allowed.append(bool(x[tokens[-1]] > -math.inf))
    chosen = torch.tensor(tokens, device=logits.device)
    logprobs = logits.log_softmax(1).gather(1, chosen[:, None])[:, 0]
    logprobs = torch.where(finite.new_tensor(allowed), logprobs, -math.inf)
    return SampledTokens(chosen.int(), torch.where(finite.all(1), logprobs, math.nan))


def accept(batch: Batch, chosen: Tensor, counts: Tensor) -> Tensor:
    tokens, choices, runs = batch.tokens.tolist(), chosen.tolist(), []
    for first, rows, _, slot in batch.spans.tolist():
        run = 0
        while run + 1 < rows and tokens[first + run + 1] == choices[first + run]:
            run += 1
        runs.append(run)
        batch.positions[first + run + 1 : first + rows] = -1
        for token in choices[first : first + min(run + 1, rows)]:
            counts[slot, token] += 2
    return chosen.new_tensor(runs)


def open_blocks(
    batch: Batch, chosen: Tensor, accepted: Tensor, rows: int, mask_token: int
) -> Batch:
    spans = len(accepted)
    blocks = Batch.over(chosen.new_empty(Batch.words(spans * rows, spans)), spans * rows, rows)
    first, lengths, starts, slots = batch.spans.T[:, :, None]
    starts, depth = starts + accepted[:, None] + 1, torch.arange(rows, device=chosen.device)
    anchors = chosen[first + accepted[:, None]]
    blocks.tokens.view(spans, rows)[:] = torch.where(depth == 0, anchors, mask_token)
    blocks.positions.view(spans, rows)[:] = torch.where(lengths > 0, starts + depth, -1)
    blocks.slots.view(spans, rows)[:] = slots
    blocks.depths.view(spans, rows)[:] = depth
    firsts = torch.arange(spans, device=chosen.device)[:, None] * rows
    blocks.spans[:] = torch.cat([firsts, (lengths > 0) * rows, starts, slots], 1)
    return blocks


def _worthwhile_drafts(block: SampledTokens, wanted: NextSpans, entry: int) -> Tensor:
    most = int(wanted.most[entry])
    tokens, logprobs = (part[1 : 1 + most] for part in block)
    levels = (~(logprobs[:, None] < wanted.floors[entry, 1:])).sum(1)
    levels[1:] += CONFIDENCE_LEVELS
    survival = torch.cat([logprobs.new_ones(1), wanted.chances[entry, levels].cumprod(0)])
    rates = survival.cumsum(0) / wanted.seconds[entry, : 1 + most]
    return tokens[: int(rates[survival >= wanted.hopeless[entry]].argmax())]


def next_round(last: FinishedRound, wanted: NextSpans, batch: Batch) -> None:
    old, (chosen, logprobs), spans = last.spans.tolist(), last.choices, []
    for entry, source in enumerate(wanted.sources.tolist()):
        first, rows, start, slot = old[source]
        if source >= 0 and logprobs[first : first + rows].isfinite().all():
            run = int(last.accepted[source])
            tokens = chosen[first + run, None]
            if last.drafts and wanted.most[entry]:
                block = SampledTokens(*(part.view(len(old), -1)[source] for part in last.drafts))
                tokens = torch.cat([tokens, _worthwhile_drafts(block, wanted, entry)])
            spans.append((entry, tokens, start + run + 1, slot))
    for part in (batch.tokens, batch.slots, batch.depths, batch.spans, wanted.lengths):
        part.zero_()
    batch.positions.fill_(-1)
    first = 0
    for i, (entry, tokens, start, slot) in enumerate(spans):
        length = min(len(tokens), batch.rows - first - (len(spans) - 1 - i))
        own, depths = slice(first, first + length), torch.arange(length, device=chosen.device)
        batch.tokens[own], batch.positions[own] = tokens[:length], start + depths
        batch.slots[own], batch.depths[own], wanted.lengths[entry] = slot, depths, length
        batch.spans[entry] = chosen.new_tensor([first, length, start, slot])
        first += length
