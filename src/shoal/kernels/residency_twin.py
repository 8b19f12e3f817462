"""`residency.py` in PyTorch."""

import torch
from torch import Tensor

from shoal.kernels.cold import AGEING, DECAY, NEWCOMER, ColdKV, Moves


def admit(cold: ColdKV, scores: Tensor, ahead: bool, traffic: Tensor, moves: Moves) -> None:
    resident, read = cold.places >= 0, cold.interest >= 1
    if ahead:
        claims = scores.mul_(DECAY).add_(cold.interest) * torch.where(resident, 1.0, NEWCOMER)
    else:
        claims = scores.mul_(AGEING).masked_fill_(read, 1.0)
    keys = claims.view(torch.int32) >> 12 << 1 | resident
    best = keys.sort(dim=1, descending=True, stable=True).indices[:, : cold.pool.shape[1]]
    kept = torch.zeros_like(resident).scatter_(1, best, True)
    coming, going = kept & ~resident, resident & ~kept
    for head, count in enumerate(moves.counts.copy_(coming.sum(1)).tolist()):
        moves.frames[head, :count] = coming[head].nonzero()[:, 0]
        moves.places[head, :count] = cold.places[head, going[head]]
    cold.places[going] = -1
    cold.interest.zero_()
    traffic += torch.stack([read, read & ~resident, coming]).sum((1, 2))


def fetch(cold: ColdKV, moves: Moves) -> None:
    for head, count in enumerate(moves.counts.tolist()):
        frames, places = moves.frames[head, :count], moves.places[head, :count]
        cold.pool[head, places[places >= 0]] = cold.home[head, frames[places >= 0]]
        cold.places[head, frames] = places
