"""The frozen target in plain PyTorch, over batches of whole sequences.

The engine prefills one sequence at a time and keeps its hidden states to itself. Training needs
those of many sequences at once.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice

import torch
from torch import Tensor
from torch.nn.functional import linear, softplus

from shoal.checkpoint.contents import Checkpoint
from shoal.checkpoint.spec import ExpertsSpec
from shoal.progress import Progress, silent
from shoal.training.decoding import Encoded
from shoal.training.maths import Rotary, Turns, attend, matmul_type, norm, swiglu

_MLP = ("gate", "up", "down")


class Teacher:
    def __init__(
        self, model: Checkpoint, device: torch.device, progress: Progress = silent
    ) -> None:
        self.spec, self.device, self.dtype = model.spec, device, matmul_type(device)
        self._weights: dict[str, Tensor] = {}
        self._experts: dict[str, Encoded] = {}  # too large to hold decoded
        for done, (name, stored) in enumerate(model.tensors.items(), 1):
            if name.endswith("_exps"):
                self._experts[name] = Encoded(stored, device)
            else:
                exact = len(stored.shape) == 1 or name.endswith("ffn_gate_inp")
                dtype = torch.float32 if exact else self.dtype
                self._weights[name] = Encoded(stored, device).decode(dtype)
            progress("Loading the model to learn from", done, len(model.tensors))
        for number in range(len(self.spec.layers)):
            parts = [self._weights.pop(f"blk.{number}.attn_{part}") for part in "qkv"]
            self._weights[f"blk.{number}.attn_qkv"] = torch.cat(parts)
        self.embedding = self._weights["token_embd"]
        head = self._weights.pop("output", self.embedding).float()
        # A softmax ignores what all logits share, and bfloat16 rounds small numbers less.
        self.head = (head - head.mean(0)).to(self.dtype)
        self._rotaries = {
            rope: Rotary(rope, device) for rope in {layer.rope for layer in self.spec.layers}
        }

    def taps(self, tokens: Tensor, layers: Sequence[int]) -> list[Tensor]:
        """The residual stream [sequences, tokens, width] as it leaves each of `layers`."""
        streams = islice(enumerate(self._streams(tokens, 0, None)), max(layers) + 1)
        kept = {number: stream for number, stream in streams if number in layers}
        return [kept[number] for number in layers]

    def new_cache(self, sequences: int, tokens: int) -> list[Tensor]:
        shape = (sequences, 2, self.spec.kv_heads, tokens, self.spec.head_dim)
        return [self.head.new_empty(shape) for _ in self.spec.layers]

    def next_logits(self, tokens: Tensor, start: int, cache: Sequence[Tensor]) -> Tensor:
        """Logits [sequences, vocab], up to a constant. Past position 0, give one token each."""
        for stream in self._streams(tokens, start, cache):
            last = stream[:, -1]
        return linear(norm(last, self._weights["output_norm"], self.spec.eps), self.head)

    def _streams(
        self, tokens: Tensor, start: int, cache: Sequence[Tensor] | None
    ) -> Iterator[Tensor]:
        positions = torch.arange(start, start + tokens.shape[1], device=self.device)
        turns = {rope: rotary.at(positions) for rope, rotary in self._rotaries.items()}
        x, weights, eps = self.embedding[tokens].float(), self._weights, self.spec.eps
        for number, layer in enumerate(self.spec.layers):
            name, kv = f"blk.{number}", cache[number] if cache else None
            a = norm(x, weights[f"{name}.attn_norm"], eps)
            x = x + self._attention(number, a, turns[layer.rope], start, kv)
            b = norm(x, weights[f"{name}.ffn_norm"], eps)
            if layer.experts:
                x = x + self._mixture(name, b.flatten(0, 1), layer.experts).view_as(x)
            else:
                x = x + swiglu(b, *(weights[f"{name}.ffn_{part}"] for part in _MLP))
            yield x

    def _attention(
        self, number: int, a: Tensor, turns: Turns, start: int, kv: Tensor | None
    ) -> Tensor:
        spec, layer, weights = self.spec, self.spec.layers[number], self._weights
        name, end = f"blk.{number}.attn", start + a.shape[1]
        projected = linear(a, weights[f"{name}_qkv"]).unflatten(2, (-1, spec.head_dim))
        qk, v = projected[:, :, : -spec.kv_heads], projected[:, :, -spec.kv_heads :]
        if spec.head_norms:
            q = norm(qk[:, :, : layer.heads], weights[f"{name}_q_norm"], spec.eps)
            k = norm(qk[:, :, layer.heads :], weights[f"{name}_k_norm"], spec.eps)
            qk = torch.cat([q, k], 2)
        q, k = turns(qk).tensor_split([layer.heads], 2)
        window, visible = layer.window or end, None
        if kv is not None:
            keys, values = kv.transpose(2, 3).unbind(1)  # [sequences, tokens, kv_heads, head_dim]
            keys[:, start:end], values[:, start:end] = k, v
            if start:
                oldest = max(end - window, 0)
                k, v = keys[:, oldest:end], values[:, oldest:end]
        if not start and end > window:
            visible = (
                torch.ones(end, end, dtype=torch.bool, device=a.device).tril().triu(1 - window)
            )
        attended = attend(q, k, v, visible)
        if spec.gated:
            attended = attended * softplus(linear(a, weights[f"{name}_gate"]))[..., None]
        return linear(attended.flatten(2), weights[f"{name}_output"])

    def _mixture(self, name: str, b: Tensor, spec: ExpertsSpec) -> Tensor:
        weights = self._weights
        scores = linear(b.float(), weights[f"{name}.ffn_gate_inp"]).sigmoid()
        ids = (scores + weights[f"{name}.exp_probs_b"]).topk(spec.chosen).indices
        mix = scores.gather(1, ids)
        mix = (mix * spec.scale / mix.sum(1, keepdim=True).clamp(min=1e-30)).view(-1, 1)
        out = swiglu(b, *(weights[f"{name}.ffn_{part}_shexp"] for part in _MLP)).float()
        gate, up, down = (
            self._experts[f"{name}.ffn_{part}_exps"].decode(self.dtype) for part in _MLP
        )
        counts = ids.flatten().bincount().tolist()
        for expert, pairs in enumerate(ids.flatten().argsort().split(counts)):
            if len(pairs):
                rows = pairs // spec.chosen
                result = swiglu(b[rows], gate[expert], up[expert], down[expert])
                out.index_add_(0, rows, result * mix[pairs])
        return out
