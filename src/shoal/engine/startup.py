"""From a checkpoint and settings to a running engine: plan, load, compile, warm up."""

from __future__ import annotations

import torch

from shoal.checkpoint import open_drafter
from shoal.checkpoint.contents import Checkpoint, DraftCheckpoint
from shoal.engine import warmup
from shoal.engine.device import cap_tensors, choose_device, free_bytes, ran_out_of_memory
from shoal.engine.engine import Engine
from shoal.engine.plan import CUDA_CONTEXT_BYTES, MemoryPlan, plan_memory, with_host_cache
from shoal.engine.runner import Runner
from shoal.engine.settings import Settings
from shoal.errors import ShoalError
from shoal.kernels.twins import Twins
from shoal.models.dflash import DFlash
from shoal.models.target import Target
from shoal.models.weights import Weights
from shoal.progress import Progress, silent
from shoal.speculation.speculator import Speculator

_DESKTOP_BYTES = 256 * 2**20  # left for whatever else draws on the card, unless --vram says


def start_engine(checkpoint: Checkpoint, settings: Settings, progress: Progress = silent) -> Engine:
    device = choose_device(settings.device)
    gpu, budget = device.type == "cuda", _budget(device, settings.vram_bytes)
    name = {"auto": checkpoint.drafter, "none": None, "lookup": None}.get(
        str(settings.draft), settings.draft
    )
    drafter = None
    if name and settings.fixed_drafts != 0:
        drafter = open_drafter(name, checkpoint.spec, progress)
    plan = plan_memory(checkpoint, drafter, settings, gpu=gpu, budget=budget)
    free_ram = free_bytes(torch.device("cpu")) if gpu else budget - plan.nbytes
    plan = with_host_cache(plan, settings, free_ram)
    if gpu:
        cap_tensors(device, settings.vram_bytes and settings.vram_bytes - plan.parts["runtime"])
    try:
        runner = load(checkpoint, drafter, plan, _tuned() if gpu else Twins(), device, progress)
        speculator = Speculator(
            drafter.spec.block - 1 if drafter else 0,
            settings.draft in ("auto", "lookup"),
            settings.fixed_drafts,
            drafter.name if drafter else "",
            checkpoint.drafter,
        )
        if gpu:
            warmup.warm_up(runner, progress)
    except (RuntimeError, MemoryError) as error:
        if not ran_out_of_memory(error):
            raise
        raise ShoalError(
            f"Memory ran out while {checkpoint.name} was starting, though "
            f"{budget / 2**30:.1f} GiB was free before. Close other programs, or lower --context."
        ) from None
    return Engine(runner, speculator, checkpoint.text, plan, _summary(drafter, plan, device))


def load(
    checkpoint: Checkpoint, drafter: DraftCheckpoint | None, plan: MemoryPlan, ops: Twins,
    device: torch.device, progress: Progress = silent,
) -> Runner:  # fmt: skip
    widen = type(ops) is Twins
    weights = Weights(checkpoint.tensors, device, widen=widen)
    target, dflash = Target(ops, weights, checkpoint.spec), None
    if drafter:
        extra = Weights(drafter.tensors, device, widen=widen, shrink_to=plan.shrink_drafter_to)
        dflash = DFlash(target, extra, drafter.spec)
    weights.read("Loading the model", progress)
    if drafter:
        extra.read("Loading the drafter", progress)
    torch.cuda.empty_cache()
    return Runner(target, dflash, plan.capacity, device)


def _budget(device: torch.device, vram: int | None) -> int:
    free = free_bytes(device)
    if device.type != "cuda":
        return free
    if vram is None:
        return free + CUDA_CONTEXT_BYTES - _DESKTOP_BYTES
    return min(free + CUDA_CONTEXT_BYTES, vram - torch.cuda.memory_reserved(device))


def _tuned() -> Twins:
    from shoal.kernels.tuned import Tuned  # Triton is not there on every platform

    return Tuned()


def _summary(drafter: DraftCheckpoint | None, plan: MemoryPlan, device: torch.device) -> str:
    gpu = device.type == "cuda"
    drafting = f"drafter {drafter.name}" if drafter else "no drafter"
    if plan.shrink_drafter_to:
        drafting += f" (at most {plan.shrink_drafter_to.name}, to fit)"
    host_gib = plan.capacity.host_bytes / 2**30
    reuse = f"{host_gib:.1f} GiB of RAM for prefixes" if host_gib else "no prefix reuse"
    return (
        f"{torch.cuda.get_device_name(device) if gpu else 'CPU'}, "
        f"context {plan.capacity.context:,}, {drafting}, "
        f"exact attention over {16 if gpu else 32}-bit KV, up to {plan.nbytes / 2**30:.1f} GiB, "
        f"{reuse}"
    )
