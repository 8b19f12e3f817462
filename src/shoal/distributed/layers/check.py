"""A test, before the weights load, that each card's output reaches the next card intact."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import torch

from shoal.core import MAX_ROUND_ROWS
from shoal.distributed.layers.link import Link, link_bytes
from shoal.distributed.layers.stage import Card
from shoal.errors import ShoalError
from shoal.kernels.batch import Activations
from shoal.kv import pinned
from shoal.models.layers import ForwardState

_ROWS = (1, 2 * MAX_ROUND_ROWS) * 2  # a round's one copy and a chunk's several, each buffer reused
_WIDTH = 512
_REMEDY = "Update the driver, or leave a card out with CUDA_VISIBLE_DEVICES."


def check_links(cards: Sequence[Card]) -> None:
    for number, card in enumerate(cards, 1):
        if card.device.type == "cuda" and not _sees_pinned_ram(card):
            raise ShoalError(f"Card {number} cannot read pinned RAM in place. {_REMEDY}")
    for number, (sender, receiver) in enumerate(pairwise(cards), 1):
        if not _arrives(sender, receiver):
            raise ShoalError(
                f"A test pass from card {number} to card {number + 1} arrived wrong. {_REMEDY}"
            )
    torch.cuda.empty_cache()


def _sees_pinned_ram(card: Card) -> bool:
    """If PyTorch took the memory for another card's, it would give this one a copy of it."""
    with card.current():
        on_card, on_host = pinned.shared_words(1, card.device)
        on_host[0] = 0x5EA51DE
        return int(on_card + 0) == 0x5EA51DE


def _arrives(sender: Card, receiver: Card) -> bool:
    """All passes are queued before any is looked at, so only the link keeps them in order."""
    link = Link(link_bytes(max(_ROWS), 0, 0, _WIDTH), sender.device)

    def values(number: int, device: torch.device) -> torch.Tensor:
        count = _ROWS[number] * _WIDTH
        return torch.arange(number, number + count, device=device).float().view(-1, _WIDTH)

    arrived = []
    for number, rows in enumerate(_ROWS):
        with sender.current():
            x = values(number, sender.device)
            link.send(ForwardState(0, x, Activations(-x), {}), tapped_rows=0)
        with receiver.current():
            arrived.append(link.receive(rows, (), 0, 0, receiver.device))
    with receiver.current():
        found = [(state.x.cpu(), state.normed.planes.cpu()) for state in arrived]
    expected = (values(number, torch.device("cpu")) for number in range(len(_ROWS)))
    return all(
        torch.equal(x, wanted) and torch.equal(normed, -wanted)
        for (x, normed), wanted in zip(found, expected, strict=True)
    )
