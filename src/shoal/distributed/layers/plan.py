"""Which layers each card takes, and a memory plan for each, from the file headers alone."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

from shoal.checkpoint.contents import Checkpoint, DraftCheckpoint
from shoal.config import Settings
from shoal.core import PAGE_TOKENS
from shoal.distributed.layers.checkpoints import layer_of, stage_of
from shoal.distributed.layers.link import link_bytes
from shoal.engine.plan import (
    DRAFTER_ENCODINGS,
    GPU_CHUNK_TOKENS,
    MemoryPlan,
    PartOfModel,
    kv_bits,
    plan_memory,
    with_host_cache,
)
from shoal.engine.sizes import Sizes
from shoal.errors import ShoalError
from shoal.kv.config import CacheConfig, KVConfig
from shoal.quant.matrix import cdiv

_ON_EVERY_CARD = ("runtime", "staging", "tables", "workspace")


class StagePlan(NamedTuple):
    layers: range
    model: Checkpoint  # these layers alone
    drafter: DraftCheckpoint | None
    memory: MemoryPlan


@dataclass(frozen=True)
class PipelinePlan:
    stages: Sequence[StagePlan]
    total: MemoryPlan  # all the stages' added up, with the pinned RAM of the links between them


def plan_pipeline(
    model: Checkpoint, drafter: DraftCheckpoint | None, settings: Settings,
    cards: Sequence[int] | None, ram: int, pinnable: int | None = None,
    budgets: Sequence[int] | None = None,
) -> PipelinePlan:  # fmt: skip
    """`cards` are their bytes when idle, and `budgets` what is free now. No `cards` is the CPU.

    The layers and the KV bits go by the idle cards, so other programs change neither the answer
    nor the disk cache's keys. The stages share one context and one numbering of pages. Each has its
    own pool, and its own expert cache.
    """
    if settings.gpus > len(model.spec.layers):
        raise ShoalError(
            f"{model.name} has {len(model.spec.layers)} layers, too few for {settings.gpus} GPUs. "
            "Lower --gpus."
        )
    gpu, weights = cards is not None, _layer_bytes(model)
    if cards is None:  # the caps only set the stages' proportions
        runs = _balanced(weights, settings.vram_caps or [1] * settings.gpus)
    else:
        bits = settings.fixed_kv_bits or _bits(model, settings, cards)
        settings = replace(settings, kv_bits=bits)
        runs = _runs_for_cards(model, drafter, settings, cards)
    parts = [stage_of(model, drafter, layers) for layers in runs]
    held = [sum(tensor.nbytes for tensor in part.tensors.values()) for part, _ in parts]
    links = gpu * (len(runs) - 1) * _links_bytes(model, drafter)

    def planned(number: int, settings: Settings) -> MemoryPlan:
        share = held[number] / sum(held)
        own_ram = int(max(ram - links, 0) * share)
        card = cards[number] if cards else own_ram
        try:
            return plan_memory(
                *parts[number], settings, gpu=gpu, ram=own_ram, card=card,
                budget=budgets[number] if budgets else card,
                pinnable=None if pinnable is None else int(max(pinnable - links, 0) * share),
                part=PartOfModel(share, drafter.spec if drafter else None),
            )  # fmt: skip
        except ShoalError as error:
            layers = describe_layers(runs[number])
            raise type(error)(f"Card {number + 1} of {len(runs)}, with {layers}: {error}") from None

    plans = [planned(number, settings) for number in range(len(runs))]
    context = min(plan.capacity.context for plan in plans)
    plans = [
        plan if plan.capacity.context == context else planned(i, replace(settings, context=context))
        for i, plan in enumerate(plans)
    ]
    sizes = [Sizes(*part, gpu, drafter.spec if drafter else None) for part in parts]
    pages = min(plan.capacity.pool_pages for plan in plans)
    plans = [_with_pages(plan, each, pages) for plan, each in zip(plans, sizes, strict=True)]
    total = _added_up(plans, held, links)
    total = with_host_cache(total, settings, ram if gpu else ram - total.nbytes, pinnable)
    blocks = [each.block_bytes(plan.capacity) for plan, each in zip(plans, sizes, strict=True)]
    stages = []
    for layers, part, plan, block in zip(runs, parts, plans, blocks, strict=True):
        host_bytes = total.capacity.host_bytes // sum(blocks) * block
        memory = replace(plan, capacity=plan.capacity._replace(host_bytes=host_bytes))
        stages.append(StagePlan(layers, *part, memory))
    return PipelinePlan(stages, total)


def describe_layers(layers: range) -> str:
    return f"layers {layers[0]} to {layers[-1]}" if len(layers) > 1 else f"layer {layers[0]}"


def _layer_bytes(model: Checkpoint) -> list[int]:
    sizes = Counter[int | None]()
    for name, tensor in model.tensors.items():
        sizes[layer_of(name)] += tensor.nbytes
    return [sizes[layer] for layer in range(len(model.spec.layers))]


def _links_bytes(model: Checkpoint, drafter: DraftCheckpoint | None) -> int:
    """At most, for the two links between a stage and the next."""
    taps, width = len(drafter.spec.taps) if drafter else 0, model.spec.hidden_size
    return sum(link_bytes(rows, rows, taps, width) for rows in (0, GPU_CHUNK_TOKENS))


def _whole_context(model: Checkpoint, settings: Settings) -> CacheConfig:
    context = min(settings.context_tokens or model.spec.max_context, model.spec.max_context)
    kv = KVConfig(settings.fixed_kv_bits or 16, settings.attended)
    pages, chunk = cdiv(context, PAGE_TOKENS), min(GPU_CHUNK_TOKENS, context)
    return CacheConfig(settings.max_concurrent, context, pages, chunk, 0, kv)


def _bits(model: Checkpoint, settings: Settings, cards: Sequence[int]) -> int:
    """As for one card of their joint size, less what each further card repeats or cannot fill."""
    capacity = _whole_context(model, Settings(context=settings.context))
    parts = Sizes(model, None, gpu=True).parts(capacity, None)
    lost = sum(parts[name] for name in _ON_EVERY_CARD) + max(_layer_bytes(model)) // 2
    return kv_bits(model, capacity.context, sum(cards) - (len(cards) - 1) * lost)


def _runs_for_cards(
    model: Checkpoint, drafter: DraftCheckpoint | None, settings: Settings, cards: Sequence[int]
) -> list[range]:
    """Fills the cards equally, with the layers' weights and one context's keys and values."""
    sizes, capacity = Sizes(model, drafter, gpu=True), _whole_context(model, settings)
    windows = [layer.window for layer in model.spec.layers]
    head = model.tensors.get("output", model.tensors["token_embd"]).nbytes
    for encoding in DRAFTER_ENCODINGS:
        parts = sizes.parts(capacity, encoding)
        paged = parts["KV pool"] + parts.get("key index", 0) + parts["hot pages"]
        costs = [
            weights + (parts["rings"] // len(windows) if window else paged // windows.count(None))
            for weights, window in zip(_layer_bytes(model), windows, strict=True)
        ]
        rooms = [card - sum(parts[name] for name in _ON_EVERY_CARD) for card in cards]
        rooms[-1] -= head + parts.get("drafter", 0)
        runs = _balanced(costs, rooms)
        loads = (sum(costs[layer] for layer in run) for run in runs)
        if all(load <= room for load, room in zip(loads, rooms, strict=True)):
            break
    return runs


def _balanced(costs: Sequence[int], rooms: Sequence[int]) -> list[range]:
    """A run of at least one layer for each room, such that the fullest is as empty as it can be."""
    before = [0, *accumulate(costs)]
    # For so many layers in the rooms so far: how full each is, the fullest first; and the cuts.
    best: dict[int, tuple[list[float], list[int]]] = {0: ([], [0])}
    for room in rooms:
        best = {
            end: min(
                (sorted([*fills, (before[end] - before[start]) / max(room, 1)])[::-1], [*cuts, end])
                for start, (fills, cuts) in best.items()
                if start < end
            )
            for end in range(min(best) + 1, len(costs) + 1)
        }
    return [range(start, end) for start, end in pairwise(best[len(costs)][1])]


def _with_pages(plan: MemoryPlan, sizes: Sizes, pages: int) -> MemoryPlan:
    """The scheduler numbers pages for all the stages, so none can use more than another has."""
    if plan.capacity.pool_pages == pages:
        return plan
    capacity, slots = plan.capacity._replace(pool_pages=pages), plan.experts and plan.experts.slots
    parts = sizes.parts(capacity, plan.shrink_drafter_to, bool(plan.paged_bytes), slots)
    return replace(plan, capacity=capacity, parts=parts)


def _added_up(plans: Sequence[MemoryPlan], weights: Sequence[int], links: int) -> MemoryPlan:
    parts = Counter[str]()
    for plan in plans:
        parts.update(plan.parts)
    absent = sum((1 - p.resident_share) * held for p, held in zip(plans, weights, strict=True))
    return MemoryPlan(
        min(plans, key=lambda plan: plan.held_tokens).capacity,
        plans[-1].shrink_drafter_to,
        dict(parts),
        sum(plan.paged_bytes for plan in plans) + links,
        next((plan.experts for plan in plans if plan.experts), None),
        1 - absent / sum(weights),
        sum(plan.expert_ram_bytes for plan in plans),
    )
