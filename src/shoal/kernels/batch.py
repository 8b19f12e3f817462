"""The types that kernels pass to one another: a pass's rows, their activations, and routing.

A row is one token's position in a forward pass.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from shoal.checkpoint.spec import ExpertsSpec
from shoal.core import MAX_ROUND_ROWS
from shoal.quant.matrix import Experts, Linear, Matrix, cdiv

OUTLIER_FROM = 2.0**15  # activations this large are kept apart, since float16 ends at 65,504
OUTLIER_SCALE = 2.0**29  # dividing by this takes OUTLIER_FROM to float16's least normal number


def uses_decode_kernels(rows: int) -> bool:
    """True for every round, and for a prefill chunk that is as short as one.

    The decode kernels give a row the same bits whichever rows are beside it. The prefill kernels
    are quicker for many rows, and round differently.
    """
    return rows <= MAX_ROUND_ROWS


class Counters:
    """Hands out zeroed int32s for kernels' flags and atomic counters.

    They are cut from one zeroed block, so that a whole pass launches one fill and not hundreds.
    """

    _BLOCK = 32768

    def __init__(self, device: torch.device) -> None:
        self.device, self._taken, self._size = device, 0, 0
        self._block = torch.empty(0, dtype=torch.int32, device=device)

    @staticmethod
    def over(zeros: Tensor) -> Counters:
        """Hands out these first, which a kernel has zeroed."""
        counters = Counters(zeros.device)
        counters._block, counters._size = zeros, len(zeros)
        return counters

    def take(self, count: int) -> Tensor:
        size = 4 * cdiv(count, 4)  # Triton compiles anew for a pointer not aligned to 16 bytes
        if self._taken + size > self._size:
            self._taken, self._size = 0, max(size, self._BLOCK)
            self._block = self._block.new_zeros(self._size)
        self._taken += size
        return self._block[self._taken - size : self._taken - size + count]


@dataclass(frozen=True)
class Batch:
    """The rows of one pass. Each sequence has a span of rows at consecutive positions."""

    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]; -1 marks a dead row, which only pads the batch and writes nothing
    slots: Tensor  # [rows]: which sequence's state a row uses
    depths: Tensor  # [rows]: how many rows of the same span come before
    spans: Tensor  # [sequences, 4]: first row, rows (0 in padding), first position, slot
    span_rows: int  # no span is longer
    counters: Counters

    @staticmethod
    def words(rows: int, sequences: int) -> int:
        """The length of the int32 buffer that `over` takes."""
        return 16 * cdiv(rows, 4) + 4 * sequences

    @staticmethod
    def over(words: Tensor, rows: int, span_rows: int) -> Batch:
        """A batch whose tensors are views of one int32 buffer, so that one copy fills them."""
        end = Batch.words(rows, 0)
        tokens, positions, slots, depths = words[:end].view(4, -1)[:, :rows]
        spans = words[end:].view(-1, 4)
        return Batch(tokens, positions, slots, depths, spans, span_rows, Counters(words.device))

    @property
    def rows(self) -> int:
        return self.tokens.shape[0]


class Activations(NamedTuple):
    """The input of a matmul, in a form that float16 cannot overflow.

    The PyTorch reference keeps plain float32 [rows, width] in `planes`, and nothing else.

    On the GPU `planes` is float16 [rows, 2, width]. A value of OUTLIER_FROM or more stands in plane
    0, divided by OUTLIER_SCALE, and any other in plane 1; the other plane holds zero. A matmul
    reads plane 0 only if the `outliers` flag is set, which adds exact zeros to rows that have none.
    Unlike a scale for each row, this needs no reduction across the blocks that write a row.

    For the same reason an RMS norm can be left unfinished. Each block then stores its part of the
    row's sum of squares in `squares`, and the matmul divides its results by the root of their mean.

    With several rows, a dense matmul is limited by the number of cache lines that it loads. So the
    decode kernels also write a `paired` copy of plane 1, where a line has 32 columns of two rows.
    """

    planes: Tensor
    outliers: Tensor | None = None  # int32 [1]
    squares: Tensor | None = None  # float32 [rows, width / 16]
    paired: Tensor | None = None  # float16 [rows / 2 rounded up, width / 32, 2, 32]

    @staticmethod
    def empty(rows: int, width: int, counters: Counters, paired: bool = False) -> Activations:
        """With `paired`, that copy is allocated too, if it would speed the matmul up."""
        planes = torch.empty(rows, 2, width, dtype=torch.float16, device=counters.device)
        paired = paired and rows > 1 and uses_decode_kernels(rows) and width % 32 == 0
        pairs = planes.new_empty(cdiv(rows, 2), width // 32, 2, 32) if paired else None
        return Activations(planes, counters.take(1), None, pairs)

    def values(self) -> Tensor:
        """Float32 [rows, width]."""
        if self.outliers is None:
            return self.planes
        values = self.planes[:, 0].float() * OUTLIER_SCALE + self.planes[:, 1]
        if self.squares is None:
            return values
        return values * (self.squares.sum(1, keepdim=True) / values.shape[1]).rsqrt()

    def rows(self, which: slice) -> Activations:
        """A view of some rows. It has the paired copy only if they are all the rows."""
        if len(self.planes[which]) == len(self.planes):
            return self
        squares = None if self.squares is None else self.squares[which]
        return Activations(self.planes[which], self.outliers, squares)


class Addend(NamedTuple):
    """What a block adds to the residual stream, as parts that the next kernel sums in order."""

    parts: Tensor  # [rows, parts, hidden_size]: float32, or for experts in prefill bfloat16
    topk_weights: Tensor | None = None  # [rows, parts]: each part's weight, where they are experts


class WorkList(NamedTuple):
    """The rows of a pass grouped by expert, so that an expert's weights are read once for many.

    A pair is a row with one of its experts, numbered as in the flattened `Routing.ids`. An item is
    one block's work: at most `size` pairs that have the same expert. In prefill `size` is 0 and
    there are no items: each block finds its own from `counts`.
    """

    size: int
    items: Tensor  # [capacity, 2]: expert + 1 (0 if unused), and its first place in `members`
    members: Tensor  # [experts + 1, rows]: each expert's pairs, in no particular order
    counts: Tensor  # [experts + 2]: the number of each expert's pairs, then that of the items


class RouterLogits(NamedTuple):
    """A router's output, and how to choose experts from it."""

    logits: Tensor  # partial sums [rows, parts, experts]
    bias: Tensor | None  # [experts]
    spec: ExpertsSpec


class Routing(NamedTuple):
    """Each row's experts, best first. A shared expert comes last, numbered after the others."""

    ids: Tensor  # int32 [rows, experts per token]
    topk_weights: Tensor  # float32 [rows, experts per token]; zero in dead rows
    top_k: int  # how many of a row's experts are routed ones
    work: WorkList | None = None  # the reference and a single row need none


class ExpertBytes(NamedTuple):
    """One of a layer's routed matrices under an expert cache. Each is uint8 [experts, bytes]."""

    slots: Tensor  # on the card
    staging: Tensor  # on the card too, and shared with the other layers
    home: Tensor  # in pinned RAM


class CachedExperts(NamedTuple):
    """One layer's part of the expert cache.

    `places` is a permutation. An expert whose place is under `slots` stays in that slot. Any other
    is absent: a pass that needs it copies it to `staging[place - slots]`. Its copy in RAM is
    `home[expert]`, or `home[place - slots]` in an exclusive cache, whose RAM has only the absent.
    """

    matrices: tuple[ExpertBytes, ...]
    places: Tensor  # int32 [experts]
    scores: Tensor  # int32 [experts]: how much each has been used lately
    traffic: Tensor  # int64 [3], for all layers together: hits, misses and bytes fetched

    @property
    def slots(self) -> int:
        return len(self.matrices[0].slots)

    @property
    def exclusive(self) -> bool:
        return len(self.matrices[0].home) < len(self.places)


class DeferredMatmul(NamedTuple):
    """A block's last matmul, not yet run, so that its kernel can also add to the stream."""

    weights: Matrix | Experts
    x: Activations  # for experts, a row for each pair of a token and one of its experts
    routing: Routing | None = None


class TailWeights(NamedTuple):
    """Those of a layer's tail: all that lies between its attention and the next layer's."""

    output: Matrix  # attention's output projection
    mlp_norm: Tensor
    router: Matrix
    bias: Tensor | None
    spec: ExpertsSpec
    gate_up: Experts
    down: Experts
    next_norm: Tensor
    next_qkv: Linear


class TailResults(NamedTuple):
    stream: Tensor  # as it leaves the layer
    routing: Routing
    next_qkv: Tensor  # partial sums, as in `RawQKV`
    counters: Counters  # for the next tail, which then needs no launch to zero its own


class Ring(NamedTuple):
    """Describes a page table in which each slot cycles through `size` consecutive pages.

    Kernels then compute a page's number, and save a load from the table.
    """

    first: int  # slot 0's first page
    size: int
    keeps_first: bool = False  # each slot has one more page, before those, for its first 64 tokens


class PagedKV(NamedTuple):
    """One layer's keys and values.

    Position p of the sequence in a slot lies in page `table[slot, p // 64 % width]`, so a table
    that is narrower than the sequence makes a ring.
    """

    pool: Tensor  # [2, kv_heads, pages, 64, head_dim]: keys, then values
    table: Tensor  # int32 [slots, width]
    ring: Ring | None = None  # set where the table follows that pattern


class RopeCosSin(NamedTuple):
    """Each row's rotary factors: a channel becomes itself * cos + its partner * sin."""

    factors: Tensor  # float32 [rows, 2, head_dim]: cos, and sin with its sign
    rotated: int  # leading channels that have a partner
    interleaved: bool


class RawQKV(NamedTuple):
    """The output of the QKV projection, with what is needed to apply head norms and rope to it."""

    sums: Tensor  # partial sums [rows, parts, outputs]: values, keys, queries, then any gates
    heads: int  # of queries
    norm_weights: Tensor | None  # [2, head_dim]: the head norms of keys and of queries
    eps: float
    cos_sin: RopeCosSin
    # Attention always divides by sqrt(head_dim). A model's other scale goes into its queries.
    query_scale: float = 1.0


class KVProjection(NamedTuple):
    """One layer's keys and values that are still to be computed, and the cache that gets them."""

    weights: Linear  # of values, then of keys
    x: Activations
    norm_weights: Tensor | None  # as in `RawQKV`
    eps: float
    cos_sin: RopeCosSin
    kv: PagedKV

    def raw(self, sums: Tensor) -> RawQKV:
        return RawQKV(sums, 0, self.norm_weights, self.eps, self.cos_sin)


class Queries(NamedTuple):
    """Queries after head norms and rope, and the gates that multiply each head's output."""

    heads: Tensor  # [rows, heads, head_dim], in the cache's type
    gates: Tensor | None  # float32 [rows, heads]
