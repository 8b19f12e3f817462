"""Which way to split a model over several cards, and why."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from shoal.checkpoint.contents import Checkpoint, DraftCheckpoint
from shoal.config import Settings
from shoal.distributed.rendezvous import given_place
from shoal.distributed.shards import obstacle
from shoal.errors import ShoalError

_ALIKE = 0.9  # a card with at least this share of another's memory counts as its equal


class Split(NamedTuple):
    kind: str  # tensor or layers
    why: str


def choose_split(
    model: Checkpoint, drafter: DraftCheckpoint | None, settings: Settings,
    cards: Sequence[int] | None, plan_tensor_split: Callable[[], object],
) -> Split:  # fmt: skip
    """The tensor split wherever it can be used, since its cards all work on each token at once.

    `cards` are their sizes, and `plan_tensor_split` raises if that split does not fit the smallest.
    """
    if settings.split != "auto":
        return Split(settings.split, "as asked")
    if settings.exchange != "auto" or given_place(settings.gpus):
        return Split("tensor", "the only split with --exchange or under torchrun")
    if settings.gpus > len(model.spec.layers):
        return Split("tensor", "the model has fewer layers than there are cards")
    if cause := obstacle(model, drafter, settings.gpus):
        return Split("layers", f"a tensor split over {settings.gpus} is impossible, as {cause}")
    if _unequal(settings.vram_caps):
        return Split("layers", "the caps differ, and a tensor split would use only the smallest")
    if not _unequal(cards or ()):
        return Split("tensor", "the cards are alike, and all can work on each token at once")
    try:
        plan_tensor_split()
    except ShoalError:
        return Split("layers", "a tensor split does not fit the smallest card")
    return Split("tensor", "it fits the smallest card; --split layers would use all of the others")


def _unequal(sizes: Sequence[int]) -> bool:
    return bool(sizes) and min(sizes) < _ALIKE * max(sizes)
