"""Which way to split a model over several cards, and why."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from shoal.checkpoint.contents import Checkpoint, DraftCheckpoint
from shoal.config import Settings
from shoal.distributed.rendezvous import given_place
from shoal.distributed.shards import obstacle
from shoal.engine.device import arithmetic_of, first_gpus

_ALIKE = 0.9  # a card with at least this share of another's memory counts as its equal


class Split(NamedTuple):
    kind: str  # tensor or layers
    why: str


def choose_split(
    model: Checkpoint, drafter: DraftCheckpoint | None, settings: Settings,
    cards: Sequence[int] | None, fits: Callable[[str], bool],
) -> Split:  # fmt: skip
    """The tensor split where the cards are alike, since they all work on each token at once.

    `cards` are their sizes, and `fits` plans a kind of split on them.
    """
    if settings.split != "auto":
        return Split(settings.split, "as asked")
    if settings.exchange != "auto" or given_place(settings.gpus):
        return Split("tensor", "the only split with --exchange or under torchrun")
    if settings.gpus > len(model.spec.layers):
        return Split("tensor", "the model has fewer layers than there are cards")
    if cause := obstacle(model, drafter, settings.gpus):
        return Split("layers", f"{settings.gpus} cards cannot share its tensors, as {cause}")
    if _unequal(settings.vram_caps):
        return Split("layers", "the caps differ, and a tensor split would use only the smallest")
    if not (difference := cards and _difference(cards)):
        return Split("tensor", "the cards are alike, and all can work on each token at once")
    folder = settings.cache_path and rank_folder(settings.cache_path, 0, settings.gpus)
    if folder and any(folder.rglob("*.page")) and fits("tensor"):  # stages could not read them
        why = "--cache-dir holds its conversations; --split layers suits these cards better"
        return Split("tensor", why)
    if not fits("layers") and fits("tensor"):
        return Split("tensor", "a layer split does not fit")
    return Split("layers", difference)


def rank_folder(cache_dir: Path, rank: int, ranks: int) -> Path:
    """Where a rank of a tensor split keeps its part of the disk cache."""
    return cache_dir / f"rank-{rank}-of-{ranks}"


def _difference(cards: Sequence[int]) -> str | None:
    if _unequal(cards):
        return "the cards differ in size, and a tensor split would use each as if the smallest"
    kinds = dict.fromkeys(map(arithmetic_of, first_gpus(len(cards))))
    if len(kinds) > 1:
        return f"the cards round differently ({', '.join(kinds)}), so ranks could route differently"
    return None


def _unequal(sizes: Sequence[int]) -> bool:
    return bool(sizes) and min(sizes) < _ALIKE * max(sizes)
