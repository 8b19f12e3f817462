"""Every operation that a forward pass or a round needs, and their PyTorch reference.

`batch.py` and `kv_quant/layout.py` describe the arguments' types. `cuda_backend.py` has the same
operations as GPU kernels.
"""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from shoal.kernels.attention import reference as attention_reference
from shoal.kernels.batch import (
    Activations,
    Addend,
    Batch,
    CachedExperts,
    Counters,
    DeferredMatmul,
    KVProjection,
    PagedKV,
    Queries,
    RawQKV,
    RopeCosSin,
    RouterLogits,
    Routing,
    TailResults,
    TailWeights,
)
from shoal.kernels.exchange import reference as exchange_reference
from shoal.kernels.gemm import reference as gemm_reference
from shoal.kernels.kv_quant import reference as kv_quant_reference
from shoal.kernels.kv_quant.layout import (
    ChunkPattern,
    ColdAttentionModes,
    ColdKV,
    Moves,
    SparsePattern,
)
from shoal.kernels.moe import reference as moe_reference
from shoal.kernels.norm import reference as norm_reference
from shoal.kernels.persistent import reference as persistent_reference
from shoal.kernels.sampling import reference as sampling_reference
from shoal.kernels.sampling.state import FinishedRound, NextSpans, SampledTokens, SamplerState
from shoal.quant.matrix import Experts, Linear, Matrix


class Backend(Protocol):
    kv_type: torch.dtype  # of queries, and of keys and values that are not quantised
    share_type: torch.dtype  # of what the ranks of a tensor split send one another to add

    # Matmuls: gemm/ and moe/

    def embed(self, table: Matrix, tokens: Tensor) -> Tensor:
        """The tokens' rows of the table, as float32 [rows, hidden_size]."""

    def matmul(self, weights: Linear, x: Activations, *, split: bool = True) -> Tensor:
        """x @ weights.T, as partial sums [rows, parts, outputs] for the next kernel to add.

        Without `split` there is one part.
        """

    def swiglu(
        self, gate_up: Matrix, x: Activations, width: int, counters: Counters
    ) -> Activations:
        """silu(gate x) * up x, [rows, width], from a matrix of interleaved gate and up rows."""

    def route(self, router: RouterLogits, batch: Batch) -> Routing:
        """Each row's experts and their weights. Ties go to the lower number."""

    def expert_matmul(self, weights: Experts, x: Activations, routing: Routing) -> Tensor:
        """Each row times each of its experts: [rows, experts per token, outputs].

        `x` has a row for each token, or else for each pair of a token and one of its experts.
        """

    def expert_swiglu(
        self, gate_up: Experts, x: Activations, width: int, routing: Routing, counters: Counters
    ) -> Activations:
        """`swiglu` for each token with each of its experts: [rows * experts per token, width]."""

    def route_swiglu(
        self, gate_up: Experts, x: Activations, width: int, router: RouterLogits, batch: Batch
    ) -> tuple[Activations, Routing]:
        """`route` and `expert_swiglu` in one launch, for a single row."""

    def project(self, deferred: DeferredMatmul) -> Addend:
        """Run a block's last matmul, for what it adds to the residual stream."""

    def project_onto(
        self, stream: Tensor, deferred: DeferredMatmul, norm_weight: Tensor, eps: float,
        counters: Counters,
    ) -> tuple[Tensor, Activations]:  # fmt: skip
        """`project`, then `add_norm`."""

    # Most of a layer at once: persistent/

    def takes_layer_tail(self, weights: TailWeights) -> bool:
        """Whether `layer_tail` can run these weights on the current card, and is quicker there."""

    def layer_tail(
        self, stream: Tensor, attended: Activations, weights: TailWeights, eps: float,
        batch: Batch, counters: Counters,
    ) -> TailResults:  # fmt: skip
        """For a single row, all from attention's output to the next layer's QKV, in one launch.

        It gives the bits of `project_onto`, `matmul`, `route_swiglu`, `project_onto` and `matmul`.
        """

    # The expert cache: moe/

    def fetch_experts(self, cache: CachedExperts, routing: Routing, batch: Batch) -> None:
        """`count_experts`, then copy to the card each absent expert that a live row chose.

        It takes the slot of an expert that has a lower score and that no row chose. Failing that,
        it goes to the staging buffer, for this pass alone.
        """

    def route_and_fetch(self, cache: CachedExperts, router: RouterLogits, batch: Batch) -> Routing:
        """`route` and `fetch_experts` in one launch, for a single row."""

    def prefetch_experts(self, cache: CachedExperts, router: RouterLogits, batch: Batch) -> None:
        """Copy to the card the absent experts that a single row is predicted to choose.

        They take the slots of the lowest scores, and never the staging buffer, which another layer
        may be reading. No score changes.
        """

    def stream_experts(self, cache: CachedExperts) -> None:
        """Copy every absent expert to the staging buffer."""

    def count_experts(self, cache: CachedExperts, routing: Routing, batch: Batch) -> None:
        """Add the live rows' choices to the experts' scores."""

    # The residual stream: norm/

    def add_norm(
        self, stream: Tensor, addend: Addend | None, norm_weight: Tensor, eps: float,
        counters: Counters,
    ) -> tuple[Tensor, Activations]:  # fmt: skip
        """The float32 stream plus the addend, and the RMS norm of that. May overwrite `stream`."""

    def total(self, addend: Addend) -> Tensor:
        """The sum of an addend's parts, in order, as float32 [rows, hidden_size]."""

    def norm(self, parts: Tensor, norm_weight: Tensor, eps: float) -> Tensor:
        """The RMS norm of the sum of parts [rows, parts, width], as float32 [rows, width]."""

    def norms(
        self, x: Tensor, norm_weights: Tensor, eps: float, counters: Counters
    ) -> list[Activations]:
        """The RMS norm of float32 [rows, width], once with each row of `norm_weights`."""

    def join(
        self, pieces: Sequence[Tensor], norm_weights: Tensor | None, eps: float, counters: Counters
    ) -> Activations:
        """Float32 pieces [rows, width] side by side, each normalised by its row of any weights."""

    # Sums over ranks: exchange/

    def add_shares(
        self, stream: Tensor, shares: Tensor, norm_weight: Tensor, eps: float, counters: Counters
    ) -> tuple[Tensor, Activations]:
        """`add_norm` for a round, of the ranks' shares [ranks, rows, hidden_size] of an addend.

        They are added in float32 from rank 0 up, and the total is rounded to their type.
        """

    # Attention: attention/

    def rope_cos_sin(
        self, positions: Tensor, frequencies: Tensor, scale: float, interleaved: bool, head_dim: int
    ) -> RopeCosSin:
        """Rotary factors for a pass, computed once for all the layers that share a rope."""

    def rope(self, qkv: RawQKV, batch: Batch, kv: PagedKV) -> Queries:
        """Apply head norms and rope, cache each live row's key and value, and return its query."""

    def write_kv(self, layers: Sequence[KVProjection], batch: Batch) -> None:
        """`matmul` and `rope` for each layer, without queries, as a drafter's context needs."""

    def attend(
        self, queries: Queries | RawQKV, kv: PagedKV, window: int | None, causal: bool, batch: Batch
    ) -> Activations:
        """Each row's gated attention output [rows, heads * head_dim], over unquantised pages.

        A single row may be given as RawQKV. This then does the work of `rope` too.
        """

    def attend_paged(
        self, queries: Queries | RawQKV, hot: PagedKV, cold: ColdKV, pattern: SparsePattern,
        modes: ColdAttentionModes, batch: Batch,
    ) -> Activations:  # fmt: skip
        """`attend` for a round in a full-attention layer, over hot pages and cold ones.

        If the pool cannot hold every page, this also notes in `cold.interest` which were wanted.
        """

    def attend_prefill(
        self, queries: Queries, near: PagedKV, cold: ColdKV, pattern: ChunkPattern, batch: Batch
    ) -> Activations:
        """`attend` for a prefill chunk in a full-attention layer.

        `near` holds the chunk's own keys and values, and the pages that are hot for its first row.
        """

    # Cold pages: kv_quant/

    def quantise_pages(
        self, source: PagedKV, cold: ColdKV, slot: int, first: int, count: int
    ) -> None:
        """Write full pages of a sequence to `cold`. The source may have a leading layer axis."""

    def quantise_chunk(self, source: PagedKV, cold: ColdKV, batch: Batch) -> None:
        """`quantise_pages` for the pages that a prefill chunk filled."""

    def admit(
        self, cold: ColdKV, scores: Tensor, look_ahead: bool, traffic: Tensor, moves: Moves
    ) -> None:
        """Add a round's interest to the pages' scores, evict the lowest, and list replacements.

        With `look_ahead`, a score is a decaying sum of picks and near misses. Otherwise it only
        says how lately a page was read. `traffic` counts pages read, read from RAM, and fetched.
        """

    def fetch(self, cold: ColdKV, moves: Moves) -> None:
        """Copy pages from host RAM into the pool."""

    # Tokens: sampling/

    def sample(self, logits: Tensor, batch: Batch, state: SamplerState) -> SampledTokens:
        """The token that follows each row, as a pure function of its logits, seed and position."""

    def accept(self, batch: Batch, chosen: Tensor, counts: Tensor) -> Tensor:
        """For each sequence, how many leading drafts equal the tokens that were `chosen`.

        It marks the rejected rows dead in `batch`, and counts the new tokens for the penalties.
        """

    def open_blocks(
        self, batch: Batch, chosen: Tensor, accepted: Tensor, rows: int, mask_token: int
    ) -> Batch:
        """The drafter's next input: each sequence's newest token, followed by mask tokens."""

    def next_round(self, last: FinishedRound, wanted: NextSpans, batch: Batch) -> None:
        """Fill in the batch of the round after `last`: each span's newest token, and its drafts.

        Where the rows are too few, the later spans lose drafts. A span that had a row which could
        not be sampled gets no rows. The batch may overwrite `last.spans`.
        """


class TorchBackend:
    """The PyTorch reference: the specification, the CPU back end, and the tests' oracle."""

    kv_type = torch.float32
    share_type = torch.float32

    matmul = staticmethod(gemm_reference.matmul)
    swiglu = staticmethod(gemm_reference.swiglu)
    expert_matmul = staticmethod(gemm_reference.expert_matmul)
    expert_swiglu = staticmethod(gemm_reference.expert_swiglu)
    route_swiglu = staticmethod(gemm_reference.route_swiglu)
    project = staticmethod(gemm_reference.project)
    project_onto = staticmethod(gemm_reference.project_onto)
    takes_layer_tail = staticmethod(persistent_reference.takes_layer_tail)
    layer_tail = staticmethod(persistent_reference.layer_tail)
    embed = staticmethod(gemm_reference.embed)
    add_norm = staticmethod(norm_reference.add_norm)
    total = staticmethod(norm_reference.total)
    norm = staticmethod(norm_reference.norm)
    norms = staticmethod(norm_reference.norms)
    join = staticmethod(norm_reference.join)
    add_shares = staticmethod(exchange_reference.add_shares)
    route = staticmethod(moe_reference.route)
    fetch_experts = staticmethod(moe_reference.fetch_experts)
    route_and_fetch = staticmethod(moe_reference.route_and_fetch)
    prefetch_experts = staticmethod(moe_reference.prefetch_experts)
    stream_experts = staticmethod(moe_reference.stream_experts)
    count_experts = staticmethod(moe_reference.count_experts)
    rope_cos_sin = staticmethod(attention_reference.rope_cos_sin)
    rope = staticmethod(attention_reference.rope)
    write_kv = staticmethod(attention_reference.write_kv)
    attend = staticmethod(attention_reference.attend)
    attend_paged = staticmethod(attention_reference.attend_paged)
    attend_prefill = staticmethod(attention_reference.attend_prefill)
    quantise_pages = staticmethod(kv_quant_reference.quantise_pages)
    quantise_chunk = staticmethod(kv_quant_reference.quantise_chunk)
    admit = staticmethod(kv_quant_reference.admit)
    fetch = staticmethod(kv_quant_reference.fetch)
    sample = staticmethod(sampling_reference.sample)
    accept = staticmethod(sampling_reference.accept)
    open_blocks = staticmethod(sampling_reference.open_blocks)
    next_round = staticmethod(sampling_reference.next_round)
