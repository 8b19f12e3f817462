"""What will fit, worked out from the file headers before anything is loaded."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from shoal.checkpoint.contents import Checkpoint, DraftCheckpoint
from shoal.checkpoint.spec import DraftSpec
from shoal.config import Settings
from shoal.core import PAGE_TOKENS
from shoal.engine.sizes import Sizes
from shoal.errors import ShoalError
from shoal.kv.config import CacheConfig, KVConfig
from shoal.models.expert_cache import ExpertCacheConfig
from shoal.quant.encoding import Encoding
from shoal.quant.matrix import cdiv

GPU_CHUNK_TOKENS, _CPU_CHUNK_TOKENS = 4096, 512
_MIN_CONTEXT, _MIN_POOL_PAGES = 1024, 128
DRAFTER_ENCODINGS = (None, Encoding.Q8_0, Encoding.Q4_0)  # None keeps it as stored
# Beside an expert cache, a context longer than this is halved until its KV takes only this share
# of what the two have between them.
_AMPLE_CONTEXT, _KV_SHARE = 32768, 0.17
_SPARE_RAM_BYTES = 3 * 2**30  # never pinned for experts: the process and the system need it
# RAM keeps a second copy of the card's experts only if all of them take at most this share of it,
# and not if the card holds more than that share of them, since evictions are then rare.
_INCLUSIVE_RAM_SHARE, _EXCLUSIVE_FROM = 0.75, 0.85
_DRAFTER_SHARE = 1 / 32  # of the weights: room that the choice of KV bits leaves for a drafter
_NOTICED_BYTES = 100 * 2**20  # less than this may be the driver's own, not another program's
_SHORT_CONTEXT, _SHORT_POOL = 0.75, 0.5  # shares of an idle card's, below which the user is warned


class DoesNotFitError(ShoalError):
    """There is too little memory for these weights, so a smaller file of the model might do."""


class PartOfModel(NamedTuple):
    """What a stage of a layer split needs to know of the others."""

    share: float = 1.0  # of the model's weights
    taps_for: DraftSpec | None = None  # the drafter, whose taps pass through every stage


_WHOLE_MODEL = PartOfModel()


@dataclass(frozen=True)
class MemoryPlan:
    capacity: CacheConfig
    shrink_drafter_to: Encoding | None
    parts: Mapping[str, int]  # bytes on the device
    paged_bytes: int = 0  # on the host, and pinned: KV pages and the embedding
    experts: ExpertCacheConfig | None = None  # None if the device holds them all
    resident_share: float = 1.0  # of the experts
    expert_ram_bytes: int = 0  # pinned too

    @property
    def nbytes(self) -> int:
        return sum(self.parts.values())

    @property
    def pinned_bytes(self) -> int:
        return self.paged_bytes + self.expert_ram_bytes

    @property
    def held_tokens(self) -> int:
        """How much of one context the pool holds at a time."""
        resident = self.capacity.kv.resident_pages
        return resident * PAGE_TOKENS if resident else self.capacity.context

    @property
    def approximations(self) -> list[str]:
        """Everything by which the answer may differ from that of exact attention."""
        kv, named = self.capacity.kv, []
        if kv.bits < 16:
            named.append(f"{kv.bits}-bit KV")
        if kv.attend and self.capacity.context > kv.pattern.dense * PAGE_TOKENS:
            dense, budget, recent = kv.attend
            named.append(f"the {'latest' if recent else 'best'} {budget:,} tokens past {dense:,}")
        return [*named, "fast prefill"] if kv.fast_prefill else named


def plan_memory(
    checkpoint: Checkpoint, drafter: DraftCheckpoint | None, settings: Settings, *,
    gpu: bool, budget: int, card: int | None = None, pinnable: int | None = None,
    ram: int | None = None, part: PartOfModel = _WHOLE_MODEL,
) -> MemoryPlan:  # fmt: skip
    """The longest context up to the one wanted, then the largest pool, within `budget` bytes.

    Where the weights leave too little for that, routed experts go into a cache.

    `card` is what the budget would be with nothing else running. `pinnable` limits what may be
    kept in pinned RAM in place of GPU memory: the embedding, pages that the pool cannot hold, and
    experts. `ram` is the free RAM, which limits only the experts.
    """
    spec, asked = checkpoint.spec, settings.context_tokens
    if asked and asked > spec.max_context:
        raise ShoalError(
            f"--context is {asked:,} tokens, but {checkpoint.name} was made for at most "
            f"{spec.max_context:,}. Ask for that or fewer."
        )
    planner = _Planner(
        checkpoint, drafter, settings, gpu, budget, card or budget, pinnable, ram, part
    )
    if not planner.sizes.experts or (settings.expert_cache_bytes is None and not gpu):
        return planner.plan(planner.wanted, None)
    if settings.expert_cache_bytes is not None:
        return planner.with_cache_of(settings.expert_cache_bytes)
    try:
        whole = planner.plan(planner.wanted, None)
    except ShoalError:
        return planner.sharing_the_card()
    context, tokens = whole.capacity.context, whole.held_tokens
    if context < planner.wanted or tokens < planner.working_pages(context) * PAGE_TOKENS:
        with suppress(ShoalError):  # as where RAM cannot be pinned
            shared = planner.sharing_the_card()
            return shared if shared.capacity.context >= context else whole
    return whole


class _Planner:
    """The arguments of `plan_memory`, and the plans that it chooses among."""

    def __init__(
        self, checkpoint: Checkpoint, drafter: DraftCheckpoint | None, settings: Settings,
        gpu: bool, budget: int, card: int, pinnable: int | None, ram: int | None,
        part: PartOfModel,
    ) -> None:  # fmt: skip
        self._checkpoint, self._drafts, self._settings = checkpoint, bool(drafter), settings
        self._gpu, self._budget, self._card, self._pinnable = gpu, budget, card, pinnable
        usable_ram = None if ram is None else ram - min(_SPARE_RAM_BYTES, ram // 4)
        self._for_experts = min(x for x in (pinnable, usable_ram, 2**62) if x is not None)
        self.sizes, self._share = Sizes(checkpoint, drafter, gpu, part.taps_for), part.share
        self.wanted = settings.context_tokens or checkpoint.spec.max_context
        self._shortest = settings.context_tokens or min(_MIN_CONTEXT, self.wanted)
        bits = settings.fixed_kv_bits or (kv_bits(checkpoint, self.wanted, card) if gpu else 16)
        kv = KVConfig(bits, settings.attended, settings.prefill == "fast")
        self._kv = kv._replace(look_ahead=settings.residency == "draft")
        self._fixed_pages = settings.pool_tokens and settings.pool_tokens // PAGE_TOKENS

    def plan(self, wanted: int, slots: int | None) -> MemoryPlan:
        """With `slots` experts of each layer on the card, or by default all of them."""
        sizes, settings, gpu, fixed = self.sizes, self._settings, self._gpu, self._fixed_pages
        budget, shortest, capacity = self._budget, self._shortest, self._capacity

        def can_pin(context: int, pages: int | None) -> bool:
            # A pool that the user fixed is planned as asked, and `with_host_cache` may refuse it.
            if self._pinnable is None or fixed:
                return True
            return sizes.paged_bytes(capacity(context, pages), True) <= self._pinnable

        can_move_embedding = can_pin(shortest, None)

        def needs(context: int, pages: int | None) -> int:
            in_ram = can_move_embedding and (not pages or pages <= cdiv(context, PAGE_TOKENS))
            return sum(sizes.parts(capacity(context, pages), encoding, in_ram, slots).values())

        # A quantised drafter is accepted a little less often, so it gives way only as needed.
        for encoding in DRAFTER_ENCODINGS if gpu and self._drafts else [None]:  # noqa: B007
            if needs(wanted, fixed) <= budget:
                break

        def least_bytes(context: int) -> int:
            paging = min(fixed or _MIN_POOL_PAGES, _MIN_POOL_PAGES) if gpu else fixed
            whole = needs(context, None)
            return min(whole, needs(context, paging)) if can_pin(context, paging) else whole

        if not gpu:
            budget -= 0 if slots is None else sizes.expert_bytes(sizes.experts)
            budget = _leaving_prefix_cache(budget, needs(shortest, fixed), settings)
        context = _most(wanted, budget, least_bytes)
        if context < shortest:
            can_page = can_pin(shortest, _MIN_POOL_PAGES)
            raise DoesNotFitError(
                f"{self._checkpoint.name} with a context of {shortest:,} tokens needs "
                f"{least_bytes(shortest) / 2**30:.2f} GiB of {'GPU ' if gpu else ''}memory, and "
                f"{budget / 2**30:.2f} GiB is available"
                f"{'' if can_page else _too_little_pinned(self._pinnable)}. "
                + _remedies(settings, gpu, self._drafts, self._kv.bits, context)
            )
        most = settings.max_concurrent * cdiv(context, PAGE_TOKENS)
        pages = _most(fixed or most, budget, lambda pages: needs(context, pages))
        if fixed and pages < fixed:
            raise ShoalError(
                f"With a context of {context:,} tokens there is room for a pool of "
                f"{pages * PAGE_TOKENS:,}. Use --kv-pool {pages * PAGE_TOKENS}, or lower --context."
            )
        chosen = capacity(context, pages)
        with_embedding = sum(sizes.parts(chosen, encoding, False, slots).values())
        embedding_in_ram = bool(chosen.kv.resident_pages) or with_embedding > budget
        parts = sizes.parts(chosen, encoding, embedding_in_ram, slots)
        plan = MemoryPlan(chosen, encoding, parts, sizes.paged_bytes(chosen, embedding_in_ram))
        return plan if slots is None else self._with_experts_in_ram(plan, slots)

    def with_cache_of(self, nbytes: int) -> MemoryPlan:
        """With an expert cache of the user's size. One that holds them all is no cache."""
        slots = _most(self.sizes.experts, nbytes, self.sizes.expert_bytes)
        return self.plan(self.wanted, slots if slots < self.sizes.experts else None)

    def sharing_the_card(self) -> MemoryPlan:
        """A working pool, and all the rest for experts.

        If RAM cannot hold the other experts, the pool gives way to them, and then the context.
        """
        context = self.wanted
        floor = self._settings.context_tokens or min(_AMPLE_CONTEXT, context)
        bare = self._least_bytes(min(_MIN_CONTEXT, context), 0)
        # By the idle card, so that other programs cost experts and never context.
        for_kv = (self._card - bare) * _KV_SHARE
        while context > floor and self._least_bytes(context, 0) - bare > for_kv:
            context = max(context // 2, floor)
        while True:
            most, needs = self.sizes.experts - 1, partial(self._least_bytes, context)
            try:
                return self.plan(context, _most(most, self._budget, needs))
            except ShoalError:
                with suppress(ShoalError):
                    plan = self.plan(context, min(self._slots_that_ram_demands(context), most))
                    if plan.capacity.context == context:
                        return plan
                if context == floor:
                    raise
            context = max(context // 2, floor)

    def working_pages(self, context: int) -> int:
        """The pool below which steps slow down: all that one token may read."""
        return self._fixed_pages or cdiv(_working_tokens(self._kv, context), PAGE_TOKENS)

    def _slots_that_ram_demands(self, context: int) -> int:
        """The fewest with which the other experts can be pinned, beside the context's pages."""
        sizes = self.sizes
        paged = sizes.paged_bytes(self._capacity(context, _MIN_POOL_PAGES), True)
        return sizes.experts - _most(sizes.experts, self._for_experts - paged, sizes.expert_bytes)

    def _least_bytes(self, context: int, slots: int | None) -> int:
        """With a working pool, the smallest drafter, and the embedding in RAM."""
        capacity = self._capacity(context, self.working_pages(context))
        return sum(self.sizes.parts(capacity, DRAFTER_ENCODINGS[-1], True, slots).values())

    def _capacity(self, context: int, pages: int | None) -> CacheConfig:
        """With a pool of `pages`, or by default of just the context's."""
        whole = cdiv(context, PAGE_TOKENS)
        pages, chunk = pages or whole, GPU_CHUNK_TOKENS if self._gpu else _CPU_CHUNK_TOKENS
        paging = self._kv._replace(resident_pages=pages if pages < whole else None)
        slots = self._settings.max_concurrent
        physical_pages = min(max(pages, whole), slots * whole)
        return CacheConfig(slots, context, physical_pages, min(chunk, context), 0, paging)

    def _with_experts_in_ram(self, plan: MemoryPlan, slots: int) -> MemoryPlan:
        """RAM has a copy of every expert if it can well spare it, and else only of the absent."""
        count, room = self.sizes.experts, self._for_experts - plan.paged_bytes
        every, absent = self.sizes.expert_bytes(count), self.sizes.expert_bytes(count - slots)
        if absent > room:
            files = sum(tensor.nbytes for tensor in self._checkpoint.tensors.values())
            ranks = self._checkpoint.spec.ranks
            fitting = (files - absent + room) * ranks / self._share
            each = f" for each of the {ranks} ranks" if ranks > 1 else ""
            raise DoesNotFitError(
                f"The card holds {slots / count:.0%} of the experts of {self._checkpoint.name}. "
                f"The rest need {(absent + plan.paged_bytes) / 2**30:.1f} GiB of pinned RAM, and "
                f"{self._for_experts / 2**30:.1f} GiB can be had{each}. Free some RAM (WSL2 pins "
                "far less than Linux does), or choose a file of the model of at most "
                f"{fitting / 1e9:.1f} GB."
            )
        exclusive = every > room * _INCLUSIVE_RAM_SHARE or slots > count * _EXCLUSIVE_FROM
        return replace(
            plan, experts=ExpertCacheConfig(slots, exclusive), resident_share=slots / count,
            expert_ram_bytes=absent if exclusive else every,
        )  # fmt: skip


def shortfall(plan: MemoryPlan, idle: MemoryPlan, taken: int, pinnable: int | None) -> str | None:
    """A warning, if `plan` has far less context or pool than `idle`, the plan for an idle card.

    `taken` is the GPU memory that other programs hold. `pinnable` is given if it set a limit.
    """
    context, idle_context = plan.capacity.context, idle.capacity.context
    # Beside an expert cache, the pool is meant to hold only what one token may read.
    as_meant = plan.experts and plan.held_tokens >= _working_tokens(plan.capacity.kv, context)
    if context < _SHORT_CONTEXT * idle_context:
        loss = f"the context is {context:,} tokens, where it could be {idle_context:,}"
    elif plan.held_tokens < _SHORT_POOL * idle.held_tokens and not as_meant:
        loss = (
            f"the GPU holds {plan.held_tokens:,} tokens of KV, where it could hold "
            f"{idle.held_tokens:,}, and longer conversations will be slower"
        )
    else:
        return None
    pinning = "" if pinnable is None else _too_little_pinned(pinnable)
    others = taken >= _NOTICED_BYTES
    cause = "The GPU's memory is full"
    if others:
        cause = f"Other programs hold {taken / 2**30:.1f} GiB of the GPU's memory"
    remedies = {
        "close them (nvidia-smi lists them) or drive the display from another GPU": others,
        "free some RAM": pinnable is not None,
        "use --kv-bits 4": plan.capacity.kv.bits > 4,
        "use --draft lookup": "drafter" in plan.parts,
    }
    helpful = "; ".join(remedy for remedy, helps in remedies.items() if helps)
    return f"{cause}{pinning}, so {loss}." + (f" For more: {helpful}." if helpful else "")


def with_host_cache(
    plan: MemoryPlan, settings: Settings, free_ram: int, pinnable: int | None = None
) -> MemoryPlan:
    """The plan with a size for the prefix cache, given the RAM that its device parts leave."""
    room = free_ram if pinnable is None else min(free_ram, pinnable)
    if plan.pinned_bytes > room:
        raise ShoalError(
            f"What the GPU has no room for needs {plan.pinned_bytes / 2**30:.2f} GiB of pinned "
            f"RAM, and {room / 2**30:.2f} GiB is available. Free some RAM, or keep to what the "
            f"pool holds: --context {plan.held_tokens} --kv-bits {plan.capacity.kv.bits}."
        )
    asked, free_ram = settings.cache_ram_bytes, max(free_ram - plan.pinned_bytes, 0)
    if asked and asked > free_ram:
        raise ShoalError(
            f"--cache-ram is {asked / 2**30:.2f} GiB, and {free_ram / 2**30:.2f} GiB of RAM is "
            "available. Ask for less, or leave it unset."
        )
    host_bytes = free_ram // 4 if asked is None else asked
    return replace(plan, capacity=plan.capacity._replace(host_bytes=host_bytes))


def _working_tokens(kv: KVConfig, context: int) -> int:
    return min(kv.pattern.dense * PAGE_TOKENS, context) if kv.attend else context


def _leaving_prefix_cache(ram: int, least: int, settings: Settings) -> int:
    """On a CPU the KV pool and the prefix cache share the RAM, so the pool must not take it all.

    Beyond the `least` that the model needs, it leaves --cache-ram, or by default a half.
    """
    spare = max(ram - least, 0)
    asked = settings.cache_ram_bytes
    return ram - (spare // 2 if asked is None else min(asked, spare))


def _too_little_pinned(pinnable: int | None) -> str:
    return f", and the system pins only {(pinnable or 0) / 2**30:.2f} GiB of RAM to stand in for it"


def _most(limit: int, budget: int, needs: Callable[[int], int]) -> int:
    """The largest count up to `limit` whose bytes are within the budget, or 0."""
    if needs(limit) <= budget:
        return limit
    return bisect_right(range(1, limit + 1), budget, key=needs)


def kv_bits(checkpoint: Checkpoint, context: int, card: int) -> int:
    """The most KV bits at which the whole context stays on an idle card.

    Bits change the answer, so they must not depend on the drafter, the slots or other programs.
    """
    sizes, usual = Sizes(checkpoint, None, gpu=True), Settings()
    pages, chunk = cdiv(context, PAGE_TOKENS), min(GPU_CHUNK_TOKENS, context)
    for bits in (16, 8):
        kv = KVConfig(bits, usual.attended)
        parts = sizes.parts(CacheConfig(usual.max_concurrent, context, pages, chunk, 0, kv), None)
        if sum(parts.values()) + _DRAFTER_SHARE * parts["weights"] <= card:
            return bits
    return 4


def _remedies(settings: Settings, gpu: bool, drafter: bool, bits: int, fits: int) -> str:
    remedies = {
        "Free some memory": True,
        "raise --vram": gpu and settings.vram,
        "lower --expert-cache": settings.expert_cache_bytes,
        "lower --kv-bits": bits > 4,
        "lower --max-concurrent": settings.max_concurrent > 1,
        "use --draft none": drafter,
    }
    same_bits = f" --kv-bits {bits}" if gpu and not settings.fixed_kv_bits else ""
    last = f"use --context {fits}{same_bits}" if fits >= _MIN_CONTEXT else "choose a smaller model"
    return f"{', '.join(remedy for remedy, helps in remedies.items() if helps)}, or {last}."
