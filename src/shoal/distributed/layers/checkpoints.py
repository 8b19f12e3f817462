"""One stage's part of a checkpoint: a shallower model, whose layers are numbered from 0."""

from __future__ import annotations

from dataclasses import replace

from shoal.checkpoint.contents import Checkpoint, DraftCheckpoint


def stage_of(
    model: Checkpoint, drafter: DraftCheckpoint | None, layers: range
) -> tuple[Checkpoint, DraftCheckpoint | None]:
    """The first stage has the embedding. The last has the head and the drafter.

    The drafter's taps are renumbered too, so those of earlier stages are negative.
    """
    whole, is_last = model.tensors, layers.stop == len(model.spec.layers)
    tensors = {
        f"blk.{layer - layers.start}.{name.split('.', 2)[2]}": tensor
        for name, tensor in whole.items()
        if (layer := layer_of(name)) is not None and layer in layers
    }
    if is_last:
        tensors |= {name: whole[name] for name in ("output_norm", "output") if name in whole}
    else:  # a layer's last kernel begins the next layer's norm
        tensors["next_norm"] = whole[f"blk.{layers.stop}.attn_norm"]
    if layers.start == 0 or (is_last and (drafter or "output" not in whole)):
        tensors["token_embd"] = whole["token_embd"]
    spec = replace(model.spec, layers=model.spec.layers[layers.start : layers.stop])
    part = replace(model, spec=spec, tensors=tensors)
    if not (drafter and is_last):
        return part, None
    return part, replace(drafter, spec=replace(drafter.spec, taps=taps_of(drafter, layers)))


def taps_of(drafter: DraftCheckpoint | None, layers: range) -> tuple[int, ...]:
    """All of the drafter's taps, counted from the stage's first layer."""
    return tuple(tap - layers.start for tap in drafter.spec.taps) if drafter else ()


def layer_of(tensor_name: str) -> int | None:
    return int(tensor_name.split(".")[1]) if tensor_name.startswith("blk.") else None
