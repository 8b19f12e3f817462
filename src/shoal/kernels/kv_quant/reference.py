"""The PyTorch reference for `pages.py` and `residency.py`."""

import math
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from shoal.core import PAGE_TOKENS
from shoal.kernels.batch import Batch, PagedKV
from shoal.kernels.kv_quant.layout import AGEING, DECAY, NEWCOMER, SCALE_BYTES, STEP, ColdKV, Moves


@cache
def _hadamard(width: int, device: torch.device) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < width:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix.div(math.sqrt(width)).to(device)


def _encode(x: Tensor, bits: int, width: int) -> Tensor:
    """[..., 64, dim] to the bytes of its levels and scales."""
    x = functional.pad(x, (0, width - x.shape[-1])) @ _hadamard(width, x.device)
    energy = x.square().sum(-1, keepdim=True)
    if bits == 4:
        steps = (x / (STEP * (energy / width).sqrt()).clamp(min=1e-30)).floor().clamp(-8, 7)
        low, high = steps.to(torch.int8).chunk(2, -1)
        levels, codes = 16 * steps + 8, low & 15 | high << 4
    else:
        levels = (x * 127 / x.abs().amax(-1, keepdim=True).clamp(min=1e-30) + 0.5).floor()
        codes = levels.to(torch.int8)
    scales = energy / (x * levels).sum(-1, keepdim=True).clamp(min=1e-30)
    return torch.cat(
        [part.flatten(-2).view(torch.uint8) for part in (codes, scales.bfloat16())], -1
    )


def _decode(blocks: Tensor, bits: int, width: int, dim: int) -> Tensor:
    size = PAGE_TOKENS * width * bits // 8
    levels = blocks[..., :size].view(torch.int8).unflatten(-1, (PAGE_TOKENS, -1))
    if bits == 4:
        levels = torch.cat([levels << 4, levels & -16], -1) | 8
    scales = blocks[..., size : size + SCALE_BYTES].view(torch.bfloat16).float()
    return torch.matmul(levels * scales[..., None], _hadamard(width, blocks.device)[:, :dim])


def _encode_keys(keys: Tensor, bits: int, cold: ColdKV) -> Tensor:
    width, mean = cold.coding.width, keys.mean(2).bfloat16()
    quantised = _encode((keys - mean[:, :, None]) / cold.balance[:, None, None], bits, width)
    mean = functional.pad(mean, (0, width - mean.shape[2]))
    return torch.cat([quantised, mean.view(torch.uint8)], 2)


def decode_keys(blocks: Tensor, bits: int, cold: ColdKV) -> Tensor:
    """Blocks [heads, pages, bytes] to float32 [heads, pages, 64, dim]."""
    width, dim = cold.coding.width, cold.coding.dim
    mean = blocks[..., -2 * width :].view(torch.bfloat16)[:, :, None, :dim]
    return _decode(blocks, bits, width, dim) * cold.balance[:, None, None] + mean


def read(cold: ColdKV, physical: Tensor) -> Tensor:
    """Keys and values [2, heads, pages, 64, dim] of physical pages [pages], or [heads, pages]."""
    coding, bits = cold.coding, cold.coding.bits
    heads = torch.arange(len(cold.home), device=physical.device)[:, None]
    if cold.paging:
        places = cold.places[heads, physical]
        away = places[..., None] < 0
        records = torch.where(away, cold.home[heads, physical], cold.pool[heads, places])
    else:
        records = cold.pool.view(torch.int64)[heads, physical].view(torch.uint8)
    if bits == 16:
        plain = records.view(torch.float32 if coding.plain_bytes == 4 else torch.bfloat16)
        return torch.unflatten(plain, 2, (2, PAGE_TOKENS, -1)).movedim(2, 0).float()
    split = coding.record_bytes - coding.value_bytes(bits)
    keys = records[..., :split] if bits == 8 or cold.keys is None else cold.keys[heads, physical]
    values = _decode(records[..., split:], bits, coding.width, coding.dim)
    return torch.stack([decode_keys(keys, bits, cold), values])


def quantise_pages(source: PagedKV, cold: ColdKV, slot: int, first: int, count: int) -> None:
    bits, physical = cold.coding.bits, cold.table[slot, first : first + count].long()
    numbers = torch.arange(first, first + count, device=physical.device)
    pages = source.pool.index_select(-3, source.table[slot, numbers % source.table.shape[1]])
    plain = pages.movedim(-5, -3).flatten(0, -5)  # [heads, pages, 2, 64, dim]
    keys, values = plain.float().unbind(2)
    if cold.keys is not None:
        cold.keys[:, physical] = _encode_keys(keys, 4, cold)
    if bits == 16:
        records = plain.flatten(2).view(torch.uint8)
    else:
        records = _encode(values, bits, cold.coding.width)
    if bits == 8:
        records = torch.cat([_encode_keys(keys, 8, cold), records], 2)
    cold.home[:, physical] = records
    if cold.paging:
        places = cold.places[:, physical]
        heads, resident = (places >= 0).nonzero(as_tuple=True)
        cold.pool[heads, places[heads, resident]] = records[heads, resident]


def quantise_chunk(source: PagedKV, cold: ColdKV, batch: Batch) -> None:
    _, rows, start, slot = batch.spans[0].tolist()
    if count := (start + rows) // PAGE_TOKENS - start // PAGE_TOKENS:
        quantise_pages(source, cold, slot, start // PAGE_TOKENS, count)


def indexed_keys(cold: ColdKV, physical: Tensor) -> Tensor:
    """Keys [heads, pages, 64, dim] as the key index has them, or would if there were one."""
    if cold.keys is None:
        return decode_keys(_encode_keys(read(cold, physical)[0], 4, cold), 4, cold)
    return decode_keys(cold.keys[:, physical], 4, cold)


def admit(cold: ColdKV, scores: Tensor, look_ahead: bool, traffic: Tensor, moves: Moves) -> None:
    resident, read = cold.places >= 0, cold.interest >= 1
    if look_ahead:
        claims = scores.mul_(DECAY).add_(cold.interest) * torch.where(resident, 1.0, NEWCOMER)
    else:
        claims = scores.mul_(AGEING).masked_fill_(read, 1.0)
    keys = claims.view(torch.int32) >> 12 << 1 | resident
    best = keys.sort(dim=1, descending=True, stable=True).indices[:, : cold.pool.shape[1]]
    kept = torch.zeros_like(resident).scatter_(1, best, True)
    coming, going = kept & ~resident, resident & ~kept
    for head, count in enumerate(moves.counts.copy_(coming.sum(1)).tolist()):
        moves.pages[head, :count] = coming[head].nonzero()[:, 0]
        moves.places[head, :count] = cold.places[head, going[head]]
    cold.places[going] = -1
    cold.interest.zero_()
    traffic += torch.stack([read, read & ~resident, coming]).sum((1, 2))


def fetch(cold: ColdKV, moves: Moves) -> None:
    for head, count in enumerate(moves.counts.tolist()):
        physical, places = moves.pages[head, :count], moves.places[head, :count]
        cold.pool[head, places[places >= 0]] = cold.home[head, physical[places >= 0]]
        cold.places[head, physical] = places
