"""How a forward pass gets from one card to the next."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from shoal.core import MAX_ROUND_ROWS
from shoal.kernels.batch import Activations, uses_decode_kernels
from shoal.kv import pinned
from shoal.models.layers import ForwardState


class _Form(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype

    @property
    def words(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize // 4


class _Layout(NamedTuple):
    """The tensors that lie end to end in a link's buffer."""

    stream: _Form
    taps: dict[int, _Form]  # by layer, as the receiving stage counts them
    normed: dict[str, _Form]  # by field of `Activations`


def link_bytes(rows: int, tapped_rows: int, taps: int, hidden_size: int) -> int:
    """A bound on what a pass of up to `rows` rows sends."""
    in_a_round = MAX_ROUND_ROWS * (3 + taps)
    return 4 * hidden_size * max(2 * rows + taps * min(rows, tapped_rows), in_a_round) + 4


class Link:
    """Carries the residual stream, its begun norm and the taps so far, through pinned RAM.

    One card copies them out and the next copies them in, so neither needs access to the other.
    Two events keep those copies in order, and the host waits for neither. The norm travels because
    the kernel that begins it is the sender's, and no other kernel would give it the same bits.
    """

    def __init__(self, nbytes: int, sender: torch.device) -> None:
        self._written = self._read = None
        if sender.type == "cuda":
            self._written, self._read = torch.cuda.Event(), torch.cuda.Event()
            self._buffer = torch.from_numpy(pinned.shared_words(nbytes // 4, sender)[1])
        else:
            self._buffer = torch.empty(nbytes // 4, dtype=torch.int32)
        # By the pass's rows, and how many of them are tapped. They are kept, since the sender may
        # be replaying a graph when the receiver first meets such a pass.
        self._layouts: dict[tuple[int, int], _Layout] = {}

    def send(self, state: ForwardState, tapped_rows: int) -> None:
        """Queue the copy of a pass that has run all of the sender's layers."""
        taps = {layer - state.layer: tap for layer, tap in state.tapped.items()}
        # The smallest come last, so that the others keep their alignment.
        fields = state.normed._asdict().items()
        normed = dict(sorted(((k, t) for k, t in fields if t is not None), key=_largest_first))
        self._layouts[len(state.x), tapped_rows] = _Layout(
            _form(state.x),
            {layer: _form(tap) for layer, tap in taps.items()},
            {name: _form(tensor) for name, tensor in normed.items()},
        )
        pieces = [_words(t) for t in (state.x, *taps.values(), *normed.values())]
        if uses_decode_kernels(len(state.x)):  # one copy, since each takes microseconds to start
            pieces = [torch.cat(pieces)]
        sizes = [len(piece) for piece in pieces]
        with self.writing():
            for place, piece in zip(self._buffer[: sum(sizes)].split(sizes), pieces, strict=True):
                place.copy_(piece, non_blocking=True)

    def receive(
        self, rows: int, taps: Sequence[int], skipped: int, layers: int, device: torch.device
    ) -> ForwardState:
        """Stands in for `Stack.enter` in a stage of so many layers, and allocates in its order."""
        layout = self._layouts[rows, rows - skipped if taps else 0]
        short = uses_decode_kernels(rows)
        forms = layout.stream, *layout.taps.values(), *layout.normed.values()
        sizes = [form.words for form in forms]

        def copied(words: Tensor) -> Tensor:
            return torch.empty_like(words, device=device).copy_(words, non_blocking=True)

        def take(form: _Form) -> Tensor:
            words = next(pieces) if short else copied(next(pieces))
            return words.view(form.dtype).view(form.shape)

        with self.reading():
            sent = self._buffer[: sum(sizes)]
            pieces = iter((copied(sent) if short else sent).split(sizes))
            x = take(layout.stream)
            tapped = {layer: take(form) for layer, form in layout.taps.items()}
            if not short:
                tapped |= {i: torch.empty_like(x[skipped:]) for i in taps if 0 <= i < layers}
            normed = Activations(**{name: take(form) for name, form in layout.normed.items()})
        return ForwardState(0, x, normed, tapped)

    def writing(self) -> AbstractContextManager[None]:
        """Wraps work that fills the buffer, which must wait until the last pass has been read."""
        return _in_order(after=self._read, then=self._written)

    def reading(self) -> AbstractContextManager[None]:
        return _in_order(after=self._written, then=self._read)


@contextmanager
def _in_order(after: torch.cuda.Event | None, then: torch.cuda.Event | None) -> Iterator[None]:
    # A graph cannot wait for an event from outside it, so its replay is wrapped instead.
    if after is None or then is None or torch.cuda.is_current_stream_capturing():
        yield
        return
    after.wait()
    yield
    then.record()


def _form(tensor: Tensor) -> _Form:
    return _Form(tensor.shape, tensor.dtype)


def _words(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).view(torch.int32)


def _largest_first(field: tuple[str, Tensor]) -> int:
    return -field[1].nbytes
