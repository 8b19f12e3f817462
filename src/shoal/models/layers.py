"""The layers that every target model and the DFlash drafters are made of.

A layer computes, on a float32 residual stream x:

    x += attention(rms_norm(x))
    x += mlp(rms_norm(x))          a SwiGLU, or a weighted sum of a few experts that are SwiGLUs

Attention and the MLPs return their last matmul undone, as a `DeferredMatmul`. One kernel then runs
it, adds it to the stream and begins the next norm.

A layer's tail is all that lies between its attention and the next layer's. For a single row, the
back end may run that as one operation.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise, starmap

import torch
from torch import Tensor
from torch.nn.functional import silu

from shoal.checkpoint.spec import ExpertsSpec, LayerSpec, ModelSpec, Rope
from shoal.kernels.backend import Backend
from shoal.kernels.batch import (
    Activations,
    Batch,
    DeferredMatmul,
    KVProjection,
    Queries,
    RawQKV,
    RopeCosSin,
    RouterLogits,
    Routing,
    TailWeights,
    uses_decode_kernels,
)
from shoal.kv.device.layer import LayerCache
from shoal.models.loader import WeightLoader
from shoal.models.tensor_parallel import SINGLE_RANK_GROUP, TPGroup
from shoal.quant.matrix import Experts, Matrix, leading_rows


class Attention:
    def __init__(
        self, ops: Backend, weights: WeightLoader, name: str, model: ModelSpec, spec: LayerSpec
    ) -> None:
        self.ops, self.spec, self.model = ops, spec, model
        projections = ["v", "k", "q", "gate"] if model.gated else ["v", "k", "q"]
        self.qkv = weights.linear(*(f"{name}.attn_{p}" for p in projections))
        self.kv = leading_rows(self.qkv, 2 * model.kv_heads * model.head_dim)
        self.output = weights.matrix(f"{name}.attn_output", scale=model.scales.residual)
        self.head_norms = None
        if model.head_norms:
            self.head_norms = weights.vectors(f"{name}.attn_k_norm", f"{name}.attn_q_norm")

    def __call__(
        self, x: Activations | Tensor, cos_sin: RopeCosSin, batch: Batch, cache: LayerCache
    ) -> DeferredMatmul:
        """`x` is the normalised stream, or its QKV sums if the last layer's tail has made them."""
        sums, model = self.ops.matmul(self.qkv, x) if isinstance(x, Activations) else x, self.model
        queries: Queries | RawQKV = RawQKV(
            sums, self.spec.heads, self.head_norms, model.eps, cos_sin, model.scales.attention
        )
        del sums  # freed by rope, for a prefill's memory
        if batch.rows > 1:  # for a single row the attention kernel does this, saving a launch
            assert isinstance(queries, RawQKV)
            queries = self.ops.rope(queries, batch, cache.kv)
        return DeferredMatmul(self.output, cache.attend(self.ops, queries, self.spec, batch))

    def project_kv(self, x: Activations, cos_sin: RopeCosSin, cache: LayerCache) -> KVProjection:
        """For caching keys and values without attending, as a drafter does for its context."""
        return KVProjection(self.kv, x, self.head_norms, self.model.eps, cos_sin, cache.kv)

    def link_prefetch(self, following: Matrix) -> Matrix:
        """Tell each matrix which one is read after it, and return the one that is read first."""
        self.output = replace(self.output, prefetch_next=following)
        self.qkv = [replace(self.qkv[0], prefetch_next=self.output), *self.qkv[1:]]
        return max(self.qkv, key=lambda matrix: matrix.rows)


class DenseMLP:
    def __init__(
        self, ops: Backend, weights: WeightLoader, name: str, width: int, scale: float
    ) -> None:
        self.ops, self.width = ops, width
        gate, up = f"{name}.ffn_gate", f"{name}.ffn_up"
        groups = [(gate, up)] if weights.same_encoding(gate, up) else [(gate,), (up,)]
        self.gate_up = [weights.matrix(*group) for group in groups]
        self.down = weights.matrix(f"{name}.ffn_down", scale=scale)

    def __call__(self, x: Activations, batch: Batch) -> DeferredMatmul:
        ops = self.ops
        if len(self.gate_up) == 1:
            hidden = ops.swiglu(self.gate_up[0], x, self.width, batch.counters)
        else:
            gate, up = (ops.matmul([matrix], x, split=False) for matrix in self.gate_up)
            hidden = _unfused_swiglu(ops, gate, up, batch)
        return DeferredMatmul(self.down, hidden)

    def link_prefetch(self, following: Matrix | None) -> Matrix:
        self.down = replace(self.down, prefetch_next=following)
        self.gate_up[-1] = replace(self.gate_up[-1], prefetch_next=self.down)
        return self.gate_up[0]


class ExpertMLP:
    def __init__(
        self, ops: Backend, weights: WeightLoader, name: str, width: int, scale: float,
        spec: ExpertsSpec,
    ) -> None:  # fmt: skip
        kinds = ("exps", "shexp") if spec.shared else ("exps",)

        def experts(*parts: str, scale: float = 1.0) -> Experts:
            routed, *shared = (
                weights.matrix(*(f"{name}.ffn_{part}_{kind}" for part in parts), scale=scale)
                for kind in kinds
            )
            return Experts(routed, shared[0] if shared else None)

        self.ops, self.width, self.spec = ops, width, spec
        self.router = weights.linear(f"{name}.ffn_gate_inp")
        self.bias = weights.vector(f"{name}.exp_probs_b") if spec.router.bias else None
        pairs = [(f"{name}.ffn_gate_{kind}", f"{name}.ffn_up_{kind}") for kind in kinds]
        fused = all(weights.same_encoding(*pair) for pair in pairs)
        self.gate_up = [experts("gate", "up")] if fused else [experts("gate"), experts("up")]
        self.down = experts("down", scale=scale)
        self.cache = weights.expert_cache
        self.cached = self.cache and self.cache.add_layer(self.routed_matrices)
        self.next_mlp: ExpertMLP | None = None  # the next layer's that has experts

    @property
    def routed_matrices(self) -> list[Matrix]:
        return [each.routed for each in (*self.gate_up, self.down)]

    def __call__(self, x: Activations, batch: Batch) -> DeferredMatmul:
        ops, logits = self.ops, self._logits(x)
        if batch.rows == 1 and len(self.gate_up) == 1 and not self.cache:
            hidden, routing = ops.route_swiglu(self.gate_up[0], x, self.width, logits, batch)
            return DeferredMatmul(self.down, hidden, routing)
        routing = self._route(logits, batch)
        if batch.rows == 1 and self.next_mlp:
            self.next_mlp.prefetch(x, batch)
        if len(self.gate_up) == 1:
            hidden = ops.expert_swiglu(self.gate_up[0], x, self.width, routing, batch.counters)
        else:
            gate, up = (ops.expert_matmul(matrix, x, routing) for matrix in self.gate_up)
            hidden = _unfused_swiglu(ops, gate, up, batch)
        if self.cache and self.cache.is_streaming:
            self.cache.await_transfer()
        return DeferredMatmul(self.down, hidden, routing)

    def prefetch(self, earlier: Activations, batch: Batch) -> None:
        """Start fetching the experts that this router picks for the input of the layer before.

        The residual stream changes little in one layer, so most of those picks are right.
        """
        if self.cache and self.cached:
            with self.cache.aside(reading=earlier):
                self.ops.prefetch_experts(self.cached, self._logits(earlier), batch)

    def _logits(self, x: Activations) -> RouterLogits:
        return RouterLogits(self.ops.matmul(self.router, x), self.bias, self.spec)

    def _route(self, logits: RouterLogits, batch: Batch) -> Routing:
        """Choose each row's experts, and see that their gates and ups are on the card."""
        ops, cache, cached = self.ops, self.cache, self.cached
        if cached and cache and batch.rows == 1:
            cache.join()  # the prefetch
            return ops.route_and_fetch(cached, logits, batch)
        routing = ops.route(logits, batch)
        if cached and cache and cache.is_streaming:
            ops.count_experts(cached, routing, batch)
            cache.await_transfer()
        elif cached:
            ops.fetch_experts(cached, routing, batch)
        return routing

    def link_prefetch(self, following: Matrix | None) -> Matrix:
        def linked(experts: Experts, following: Matrix | None) -> Experts:
            return replace(experts, routed=replace(experts.routed, prefetch_next=following))

        self.down = linked(self.down, following)
        self.gate_up[-1] = linked(self.gate_up[-1], self.down.routed)
        self.router = [replace(self.router[0], prefetch_next=self.bias)]
        return self.router[0]


def _unfused_swiglu(ops: Backend, gate: Tensor, up: Tensor, batch: Batch) -> Activations:
    """For the rare file whose gate and up differ in encoding, so that no one kernel takes both."""
    return ops.join([(silu(gate) * up).flatten(0, 1)], None, 0.0, batch.counters)


class Layer:
    def __init__(
        self, ops: Backend, weights: WeightLoader, name: str, model: ModelSpec, spec: LayerSpec
    ) -> None:
        self.rope, scale = spec.rope, model.scales.residual
        self.attention_norm = weights.vector(f"{name}.attn_norm")
        self.attention = Attention(ops, weights, name, model, spec)
        self.mlp_norm = weights.vector(f"{name}.ffn_norm")
        self.mlp = (
            ExpertMLP(ops, weights, name, spec.mlp_width, scale, spec.experts)
            if spec.experts
            else DenseMLP(ops, weights, name, spec.mlp_width, scale)
        )

    def tail(self, following: Layer) -> TailWeights | None:
        """None unless the layer has experts, all on the card, with gate and up in one matrix."""
        mlp = self.mlp
        if not isinstance(mlp, ExpertMLP) or mlp.cache or len(mlp.gate_up) > 1:
            return None
        return TailWeights(
            self.attention.output, self.mlp_norm, mlp.router[0], mlp.bias, mlp.spec, mlp.gate_up[0],
            mlp.down, following.attention_norm, following.attention.qkv,
        )  # fmt: skip


@dataclass
class ForwardState:
    """A forward pass between two layers. A long prefill can pause here while others decode."""

    layer: int  # the next to run
    x: Tensor  # the residual stream [rows, hidden_size]
    normed: Activations  # the input of that layer or, after the last, of the head
    tapped: dict[int, Tensor]  # by layer: the stream as it left it, or memory reserved for that

    def to(self, device: torch.device) -> ForwardState:
        """The copies are only queued on the GPU, so those on the host must not be read there."""
        move = partial(Tensor.to, device=device, non_blocking=True, copy=True)
        # Allocated in the same order as in `Stack.enter`. Another would fragment the workspace.
        x = move(self.x)
        tapped = {i: move(tap) for i, tap in self.tapped.items()}
        planes, *rest = self.normed
        normed = Activations(move(planes), *(None if t is None else move(t) for t in rest))
        return ForwardState(self.layer, x, normed, tapped)

    def free(self) -> None:
        """Give up its memory now, whoever still refers to its tensors."""
        for tensor in (self.x, *self.normed, *self.tapped.values()):
            if tensor is not None:
                tensor.set_()  # type: ignore[call-overload]


class Stack:
    """All of a model's layers, and the norm after the last."""

    def __init__(
        self, ops: Backend, weights: WeightLoader, spec: ModelSpec, group: TPGroup
    ) -> None:
        self.ops, self.spec, self.group = ops, spec, group
        self.layers = [Layer(ops, weights, f"blk.{i}", spec, s) for i, s in enumerate(spec.layers)]
        self.expert_cache, following = weights.expert_cache, None
        sparse = [layer.mlp for layer in self.layers if isinstance(layer.mlp, ExpertMLP)]
        self.routed_matrices = [matrix for mlp in sparse for matrix in mlp.routed_matrices]
        for mlp, after in pairwise(sparse):
            mlp.next_mlp = after
        for layer in reversed(self.layers):
            following = layer.attention.link_prefetch(layer.mlp.link_prefetch(following))
        # The layers whose tail is one operation. Ranks would have to exchange sums within it.
        self.tails = {
            i: tail
            for i, tail in enumerate(starmap(Layer.tail, pairwise(self.layers)))
            if tail and group is SINGLE_RANK_GROUP and ops.takes_layer_tail(tail)
        }
        # A stage of a layer split ends on the norm with which the next stage's layers begin.
        final_norm = weights.vector("next_norm" if "next_norm" in weights else "output_norm")
        self._norms = [*(layer.attention_norm for layer in self.layers), final_norm]
        self._frequencies = {
            layer.rope: torch.tensor(layer.rope.frequencies, device=weights.device)
            for layer in spec.layers
        }

    def rope_cos_sin(self, batch: Batch) -> dict[Rope, RopeCosSin]:
        return {
            rope: self.ops.rope_cos_sin(
                batch.positions, frequencies, rope.scale, rope.interleaved, self.spec.head_dim
            )
            for rope, frequencies in self._frequencies.items()
        }

    def __call__(
        self, x: Tensor, batch: Batch, caches: Sequence[LayerCache], taps: Sequence[int] = ()
    ) -> tuple[Activations, list[Tensor]]:
        """The normalised output, and the stream as it leaves each layer named in `taps`."""
        state = self.enter(x, batch, taps)
        self.advance(state, len(self.layers), batch, caches, taps)
        return state.normed, [state.tapped[i] for i in taps]

    def enter(self, x: Tensor, batch: Batch, taps: Sequence[int], skipped: int = 0) -> ForwardState:
        """Begin a pass on the embeddings `x`.

        Prefill overwrites its stream in place, so its taps are copies, without the first `skipped`
        rows. They are allocated now, since later they would fragment the workspace. The decode
        kernels write a new stream in each layer, so their taps need no copy.
        """
        copied = () if uses_decode_kernels(batch.rows) else taps
        tapped = {i: torch.empty_like(x[skipped:]) for i in copied}
        x, normed = self.ops.add_norm(x, None, self._norms[0], self.spec.eps, batch.counters)
        return ForwardState(0, x, normed, tapped)

    def advance(
        self, state: ForwardState, layers: int, batch: Batch, caches: Sequence[LayerCache],
        taps: Sequence[int],
    ) -> None:  # fmt: skip
        """Run the next `layers` layers."""

        def add_to_stream(output: DeferredMatmul, next_norm: Tensor) -> None:
            del state.normed  # freed first, since a prefill's memory peaks in the next call
            state.x, state.normed = self.group.project_onto(
                self.ops, state.x, output, next_norm, self.spec.eps, batch.counters
            )

        cos_sin, run = self.rope_cos_sin(batch), self.layers[state.layer : state.layer + layers]
        last = state.layer + len(run) - 1  # must leave `state.normed`, which a tail does not
        qkv, counters = None, batch.counters  # what a tail hands on
        with self._experts_supplied(run, batch):
            for i, layer in enumerate(run, state.layer):
                output = layer.attention(
                    state.normed if qkv is None else qkv, cos_sin[layer.rope], batch, caches[i]
                )
                if batch.rows == 1 and i < last and i in self.tails:
                    state.x, _, qkv, counters = self.ops.layer_tail(
                        state.x, output.x, self.tails[i], self.spec.eps, batch, counters
                    )
                else:
                    add_to_stream(output, layer.mlp_norm)
                    del output  # for a prefill's memory, as above
                    add_to_stream(layer.mlp(state.normed, batch), self._norms[i + 1])
                    qkv = None
                if (reserved := state.tapped.get(i)) is not None:
                    reserved.copy_(state.x[-len(reserved) :])
                elif i in taps:
                    state.tapped[i] = state.x
        state.layer += layers

    def _experts_supplied(self, run: Sequence[Layer], batch: Batch) -> AbstractContextManager[None]:
        sparse = [layer.mlp for layer in run if isinstance(layer.mlp, ExpertMLP)]
        if not (self.expert_cache and sparse):
            return nullcontext()
        cached = [mlp.cached for mlp in sparse if mlp.cached]
        return self.expert_cache.supplying(self.ops, cached, batch.rows, sparse[0].spec.top_k)
