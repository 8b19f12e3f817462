"""Before start-up: whether a model fits its cards, judged from its headers; then its download."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product

import torch

from shoal.checkpoint.contents import Checkpoint, DraftCheckpoint, absent_bytes
from shoal.checkpoint.hub.client import NoHeadersError
from shoal.checkpoint.locate import check_pairing, is_published_laguna
from shoal.config import Settings
from shoal.distributed.aliases import first_that_fits
from shoal.distributed.layers.plan import plan_pipeline
from shoal.distributed.layers.startup import stage_devices
from shoal.distributed.rank import check_cards
from shoal.distributed.rendezvous import first_place, given_place
from shoal.distributed.shards import check_divides, shard
from shoal.distributed.split import Split, choose_split
from shoal.engine.device import (
    choose_device,
    each_gpu_bytes,
    free_bytes,
    has_card,
    pinnable_bytes,
    spare_bytes,
    total_gpu_bytes,
    why_no_gpu,
)
from shoal.engine.plan import MemoryPlan, plan_memory, with_host_cache
from shoal.engine.startup import drafter_name, granted_pin
from shoal.errors import ShoalError
from shoal.models.opening import open_drafter, open_model
from shoal.progress import Progress, silent

_MAX_UNASKED_CPU_BYTES = 8 * 2**30  # of weights: a larger model is too slow on a CPU to use unasked
_NOMINAL = 1.1  # a card's advertised size is at most this many times what CUDA reports


def prepare_start(settings: Settings, progress: Progress = silent) -> tuple[Checkpoint, Settings]:
    """Download the model and its drafter, unless their headers show that they could not start.

    In the settings that come back, the device is `cuda` or `cpu`, and `draft` is `lookup` if the
    model's own drafter cannot be had. With several GPUs, `split` is `tensor` or `layers`, and
    `model` names the file that an alias stands for here, if not its usual one. Every rank can start
    from them without the network.
    """
    check_pairing(settings.model, settings.draft)
    card_fault = why_no_gpu() if settings.device == "auto" and has_card() else None
    if card_fault and is_published_laguna(settings.model):
        raise ShoalError(card_fault)
    settings = replace(settings, device=choose_device(settings.device).type)
    _check_caps(settings)
    local_ranks = 1
    if settings.split == "layers" and settings.gpus > 1:
        if given_place(settings.gpus):
            raise ShoalError(
                "--split layers runs on one host, in one process. Start it without torchrun, or "
                "use --split tensor."
            )
        stage_devices(settings)
    elif settings.exchange != "none":
        place = first_place(settings.gpus)
        check_cards(place, settings)
        local_ranks = place.local_ranks

    def opened(settings: Settings, headers_only: bool) -> Checkpoint:
        model = open_model(settings.model, progress, headers_only=headers_only)
        if card_fault and _weight_bytes(model) > _MAX_UNASKED_CPU_BYTES:
            raise ShoalError(card_fault)
        return model

    def vetted(settings: Settings) -> tuple[Checkpoint | None, Settings]:
        """The model too, if nothing is left to download."""
        with suppress(NoHeadersError):  # start-up still plans before it loads
            model = opened(settings, headers_only=True)
            drafter, settings = optional_drafter(model, settings, headers_only=True)
            absent = bool(absent_bytes(model) or (drafter and absent_bytes(drafter)))
            settings = _with_split(model, drafter, settings)
            _check_fit(model, drafter, settings, local_ranks, absent)
            return None if absent else model, settings
        return None, settings

    asked, (model, settings) = os.fspath(settings.model), first_that_fits(settings, vetted)
    if model is None:
        model = opened(settings, headers_only=False)
        settings = _with_split(model, *optional_drafter(model, settings, headers_only=False))
    # Clients ask a server for the model by this name, whichever file an alias stands for.
    return model if model.name == asked else replace(model, name=asked), settings


def _check_caps(settings: Settings) -> None:
    """A list in the wrong order would otherwise hold the large card to the small one's cap."""
    if settings.device != "cuda" or len(set(settings.vram_caps)) < 2:
        return
    totals = each_gpu_bytes(settings.gpus)
    if any(cap > _NOMINAL * total for cap, total in zip(settings.vram_caps, totals, strict=False)):
        raise ShoalError(
            f"--vram is {settings.vram}, but the cards have "
            f"{', '.join(f'{total / 2**30:.1f}' for total in totals)} GiB. List the caps in that "
            "order, which is CUDA's and may not be nvidia-smi's, or leave --vram out."
        )


def _check_fit(
    model: Checkpoint, drafter: DraftCheckpoint | None, settings: Settings, local_ranks: int,
    absent: bool,
) -> None:  # fmt: skip
    """Plan now if a download is to come, or if the weights outweigh the cards."""
    card, ram, pinnable = _card_bytes(settings), free_bytes(torch.device("cpu")), pinnable_bytes()
    cards, in_stages = _cards(settings), settings.gpus > 1 and settings.split == "layers"
    if card and cards and not in_stages:
        card = min([card, *cards[1:local_ranks]])  # every rank follows the smallest card's plan
    room = sum(cards) if cards and in_stages else (card or 0) * settings.gpus
    if not (absent or 0 < room < _weight_bytes(model)):
        return
    if in_stages:

        def pinned_bytes(limit: int | None) -> int:
            limit = min(ram, ram if limit is None else limit) if cards else None
            return plan_pipeline(model, drafter, settings, cards, ram, limit).total.pinned_bytes
    else:

        def pinned_bytes(limit: int | None) -> int:
            shares = ram // local_ranks, limit and limit // local_ranks
            return plan_rank(model, drafter, settings, card, *shares).pinned_bytes * local_ranks

    wanted = pinned_bytes(pinnable)
    if card and pinnable and absent:  # WSL2 tells its true limit only by refusing
        pinned_bytes(granted_pin(wanted, torch.device("cuda")))


def _with_split(model: Checkpoint, drafter: DraftCheckpoint | None, settings: Settings) -> Settings:
    if settings.gpus == 1:
        return settings
    ram = free_bytes(torch.device("cpu"))
    split = split_for(model, drafter, settings, _cards(settings), ram, pinnable_bytes())
    return replace(settings, split=split.kind)


def split_for(
    model: Checkpoint, drafter: DraftCheckpoint | None, settings: Settings,
    cards: Sequence[int] | None, ram: int, pinnable: int | None,
) -> Split:  # fmt: skip
    """How to split a model over idle `cards` of these sizes, on a host with this much RAM."""

    def fits(kind: str) -> bool:
        assert cards
        return _fits(kind, model, drafter, settings, cards, ram, pinnable)

    return choose_split(model, drafter, settings, cards, fits)


def _fits(
    kind: str, model: Checkpoint, drafter: DraftCheckpoint | None, settings: Settings,
    cards: Sequence[int], ram: int, pinnable: int | None,
) -> bool:  # fmt: skip
    """Whether this kind of split has a plan. `ram` and `pinnable` are the whole host's."""
    try:
        if kind == "layers":
            plan_pipeline(model, drafter, settings, cards, ram, min(ram, pinnable or ram))
        else:
            shares = ram // len(cards), pinnable and pinnable // len(cards)
            _plan_shard(model, drafter, settings, min(cards), *shares)
    except ShoalError:
        return False
    return True


def optional_drafter(
    model: Checkpoint, settings: Settings, headers_only: bool
) -> tuple[DraftCheckpoint | None, Settings]:
    """A drafter that the user did not name only adds speed, so the model starts without it."""
    name = drafter_name(model, settings)
    try:
        drafter = open_drafter(name, model.spec, headers_only=headers_only) if name else None
        return drafter, settings
    except ShoalError as error:
        if settings.draft != "auto" or isinstance(error, NoHeadersError):
            raise
        logging.getLogger("shoal").warning(
            "Starting without the drafter, so replies are the same but slower. %s", error
        )
        return None, replace(settings, draft="lookup")


def _weight_bytes(model: Checkpoint) -> int:
    return sum(tensor.nbytes for tensor in model.tensors.values())


def plan_rank(
    model: Checkpoint, drafter: DraftCheckpoint | None, settings: Settings, card: int | None,
    ram: int, pinnable: int | None,
) -> MemoryPlan:  # fmt: skip
    """The plan of one rank with this much RAM, and an idle card of `card` bytes or no card."""

    check_divides(model, drafter, settings.gpus)
    try:
        return _plan_shard(model, drafter, settings, card, ram, pinnable)
    except ShoalError as error:
        whole = ram * settings.gpus, pinnable and pinnable * settings.gpus
        if not (card and (advice := _more_cards(model, drafter, settings, card, *whole))):
            raise
        raise type(error)(f"{error} {advice}") from None


def _plan_shard(
    model: Checkpoint, drafter: DraftCheckpoint | None, settings: Settings, card: int | None,
    ram: int, pinnable: int | None,
) -> MemoryPlan:  # fmt: skip
    limit = min(ram, ram if pinnable is None else pinnable) if card else None
    plan = plan_memory(
        *shard(model, drafter, 0, settings.gpus), settings, gpu=bool(card), budget=card or ram,
        card=card, pinnable=limit, ram=ram,
    )  # fmt: skip
    if card:
        return with_host_cache(plan, settings, ram, pinnable)
    return with_host_cache(plan, settings, ram - plan.nbytes)


def _more_cards(
    model: Checkpoint, drafter: DraftCheckpoint | None, settings: Settings, card: int, ram: int,
    pinnable: int | None,
) -> str | None:  # fmt: skip
    """The fewest such cards that would do. More cards bring no more RAM, so they divide `ram`."""
    flags = {"tensor": ""}
    if settings.exchange == "auto" and not given_place(settings.gpus):
        flags["layers"] = " --split layers"
    for gpus, kind in product(range(settings.gpus + 1, model.spec.kv_heads + 1), flags):
        more = replace(settings, gpus=gpus, vram=card)
        if _fits(kind, model, drafter, more, [card] * gpus, ram, pinnable):
            return f"It fits {gpus} such cards, with --gpus {gpus}{flags[kind]}."
    return None


def _cards(settings: Settings) -> list[int] | None:
    """What each GPU of a split has for the model when nothing else runs."""
    totals = each_gpu_bytes(settings.gpus) if settings.device == "cuda" else []
    caps = settings.vram_caps or [total - spare_bytes(total) for total in totals]
    return list(map(min, caps, totals)) or None


def _card_bytes(settings: Settings) -> int | None:
    total = total_gpu_bytes() if settings.device == "cuda" else None
    return total and min(settings.vram_bytes or total - spare_bytes(total), total)
