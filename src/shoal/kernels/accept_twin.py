"""`accept.py` in PyTorch."""

import torch
from torch import Tensor

from shoal.kernels.batch import Batch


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
