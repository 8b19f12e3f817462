"""From a checkpoint and settings to a running engine: plan, load, compile, warm up."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import cycle, islice
from os import PathLike
from typing import TYPE_CHECKING

import torch

from shoal.checkpoint.contents import Checkpoint, DraftCheckpoint
from shoal.config import Settings
from shoal.core import PAGE_TOKENS
from shoal.engine import warmup
from shoal.engine.device import (
    cap_tensors,
    choose_device,
    free_bytes,
    is_geforce,
    out_of_memory,
    pinnable_bytes,
    ran_out_of_memory,
    spare_bytes,
    total_bytes,
)
from shoal.engine.engine import Engine
from shoal.engine.fingerprints import drafter_fingerprint, target_fingerprint
from shoal.engine.parallel import SINGLE_RANK, ParallelContext
from shoal.engine.plan import MemoryPlan, plan_memory, shortfall, with_host_cache
from shoal.engine.runner import Runner
from shoal.engine.self_check.first_start import check_new_card
from shoal.engine.sizes import CUDA_CONTEXT_BYTES, ROUNDING_BYTES
from shoal.errors import ShoalError
from shoal.kernels.backend import Backend, TorchBackend
from shoal.kernels.gemm.arithmetic import plain_arithmetic
from shoal.kv import pinned
from shoal.kv.device import calibration
from shoal.models.dflash import DFlash
from shoal.models.loader import WeightLoader
from shoal.models.opening import open_drafter
from shoal.models.target import Target, is_tied
from shoal.models.tensor_parallel import SINGLE_RANK_GROUP, TPGroup
from shoal.progress import Progress, silent
from shoal.speculation.speculator import Speculator

if TYPE_CHECKING:
    from shoal.kv.disk.folder import CacheFolder

_TRIAL_PIN_BYTES = 2 * 2**30


def start_engine(
    checkpoint: Checkpoint,
    settings: Settings,
    progress: Progress = silent,
    parallel: ParallelContext = SINGLE_RANK,
) -> Engine:
    device, folder = choose_device(settings.device), open_folder(settings, parallel)
    gpu, name = device.type == "cuda", drafter_name(checkpoint, settings)
    drafter = open_drafter(name, checkpoint.spec, progress) if name else None
    checkpoint, drafter = parallel.shard(checkpoint, drafter)
    # Ranks connect first, so that a bad link shows before the load, and NCCL's memory is not free.
    budget = budget_of(device, settings.vram_bytes, parallel.connect())
    if gpu:
        budget = parallel.min_over_ranks(budget)
        plan = _plan_on_gpu(checkpoint, drafter, settings, device, budget, parallel)
    else:
        budget = parallel.min_over_ranks(budget // parallel.local_ranks)
        plan = plan_memory(checkpoint, drafter, settings, gpu=False, budget=budget, ram=budget)
        plan = with_host_cache(plan, settings, budget - plan.nbytes)
    if gpu:
        outside_pytorch = plan.parts["runtime"] - ROUNDING_BYTES + plan.parts.get("exchange", 0)
        cap_tensors(device, settings.vram_bytes and settings.vram_bytes - outside_pytorch)
    with explaining_memory(checkpoint, budget):
        runner = load(
            checkpoint, drafter, plan, backend_for(device), device, progress, parallel.group
        )
        parallel.barrier(plan)
        with parallel.warming_up():
            if gpu:
                warmup.warm_up(runner, progress)
                check_new_card(runner, checkpoint, progress)
            _calibrate(runner, checkpoint)
            measure_bus(runner)
    engine = Engine(
        runner, speculator_for(checkpoint, drafter, settings), checkpoint.text, plan,
        summary(drafter, plan, device, device_name(device), parallel.group),
        parallel.executor(runner),
    )  # fmt: skip
    if folder:
        target, extra = target_fingerprint(checkpoint, device.type, runner.cache), b""
        if drafter:
            extra = drafter_fingerprint(drafter, plan.shrink_drafter_to, runner.draft_cache)
        joint = parallel.joint_fingerprint
        use_disk(engine, folder, settings, joint(target), extra and joint(extra))
    return engine


@contextmanager
def explaining_memory(checkpoint: Checkpoint, budget: int) -> Iterator[None]:
    """Turns a failed allocation during start-up into an error that gives the remedy."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not ran_out_of_memory(error):
            raise
        when = f"while {checkpoint.name} was starting, though {budget / 2**30:.1f} GiB was free"
        raise out_of_memory(when, error) from None


def speculator_for(
    checkpoint: Checkpoint, drafter: DraftCheckpoint | None, settings: Settings
) -> Speculator:
    return Speculator(
        drafter.spec.block - 1 if drafter else 0,
        settings.draft in ("auto", "lookup"),
        settings.fixed_drafts,
        drafter.name if drafter else "",
        checkpoint.drafter,
    )


def measure_bus(runner: Runner) -> None:
    if runner.expert_cache:
        runner.expert_cache.measure_bus(runner.ops)
        runner.expert_traffic = runner.expert_cache.traffic()  # warm-up is no request's


def use_disk(
    engine: Engine, folder: CacheFolder, settings: Settings, target: bytes, drafter: bytes
) -> None:
    """`target` and `drafter` are their fingerprints."""
    from shoal.kv.disk.tier import Fingerprints

    engine.use_disk(folder, Fingerprints(target, drafter))
    engine.summary += f", {settings.cache_disk_bytes / 2**30:.1f} GiB in {folder.path}"


def drafter_name(checkpoint: Checkpoint, settings: Settings) -> str | PathLike[str] | None:
    names = {"auto": checkpoint.drafter, "none": None, "lookup": None}
    return names.get(str(settings.draft), settings.draft) if settings.fixed_drafts != 0 else None


def load(
    checkpoint: Checkpoint, drafter: DraftCheckpoint | None, plan: MemoryPlan, ops: Backend,
    device: torch.device, progress: Progress = silent, group: TPGroup = SINGLE_RANK_GROUP,
) -> Runner:  # fmt: skip
    models = load_models(checkpoint, drafter, plan, ops, device, progress, group)
    return Runner(*models, plan.capacity, device, plan.parts["workspace"])


def load_models(
    checkpoint: Checkpoint, drafter: DraftCheckpoint | None, plan: MemoryPlan, ops: Backend,
    device: torch.device, progress: Progress = silent, group: TPGroup = SINGLE_RANK_GROUP,
    loading: str = "Loading the model",
) -> tuple[Target, DFlash | None]:  # fmt: skip
    widen, gpu = type(ops) is TorchBackend, device.type == "cuda"
    opened = partial(WeightLoader, device=device, widen=widen)
    # A forward pass reads few rows of the embedding, so it is the first thing to move to RAM.
    in_ram = ["token_embd"] if gpu and plan.paged_bytes and not is_tied(checkpoint.tensors) else []
    nbytes = gpu * (plan.parts["weights"] + plan.parts.get("expert cache", 0))
    weights = opened(
        checkpoint.tensors, block_bytes=nbytes, in_ram=in_ram, experts=plan.experts,
        float16_sums=_sums_in_float16(plan, device, group),
    )  # fmt: skip
    target, dflash = Target(ops, weights, checkpoint.spec, group), None
    if drafter:
        nbytes, encoding = gpu * plan.parts["drafter"], plan.shrink_drafter_to
        extra = opened(drafter.tensors, block_bytes=nbytes, shrink_to=encoding)
        dflash = DFlash(target, extra, drafter.spec)
    weights.read(loading, progress)
    if drafter:
        extra.read("Loading the drafter", progress)
    if gpu:
        torch.cuda.empty_cache()
        pinned.release_cached(device)  # before the KV cache pins its own, where that is scarce
    return target, dflash


def _sums_in_float16(plan: MemoryPlan, device: torch.device, group: TPGroup) -> bool:
    """Whether prefill's matmuls do. Never a timing's choice, since it changes the answer's bits."""
    kv = plan.capacity.kv
    return is_geforce(device) and group.float16_sums and not (kv.bits == 16 and kv.attend is None)


def _plan_on_gpu(
    checkpoint: Checkpoint, drafter: DraftCheckpoint | None, settings: Settings,
    device: torch.device, budget: int, parallel: ParallelContext,
) -> MemoryPlan:  # fmt: skip
    """A plan whose pinned RAM the system has just granted, so that no refusal follows the load."""
    total = total_bytes(device)
    card = parallel.min_over_ranks(min(settings.vram_bytes or total - spare_bytes(total), total))
    free_ram = parallel.min_over_ranks(free_bytes(torch.device("cpu")) // parallel.local_ranks)
    pinnable = parallel.min_over_ranks(
        min(free_ram, (pinnable_bytes() or 2**62) // parallel.local_ranks)
    )
    planned = partial(plan_memory, checkpoint, drafter, settings, gpu=True, card=card, ram=free_ram)

    plan = planned(budget=budget)
    granted = parallel.min_over_ranks(granted_pin(min(plan.pinned_bytes, pinnable), device))
    limit = granted if granted < plan.pinned_bytes else None
    if limit is not None:
        plan = planned(budget=budget, pinnable=limit)
    plan = with_host_cache(plan, settings, free_ram, limit)
    wanted = settings.context_tokens or checkpoint.spec.max_context
    if plan.held_tokens < wanted and (limit is not None or budget < card):
        idle = planned(budget=max(card, budget))
        if warning := shortfall(plan, idle, card - budget, limit):
            logging.getLogger("shoal").warning("%s", warning)
    return plan


def granted_pin(nbytes: int, device: torch.device) -> int:
    """How much of `nbytes` the system will pin. Only WSL2 grants a few GiB and refuses more, so
    elsewhere no more is tried: each GiB would add a quarter of a second to the start."""
    tried = nbytes if pinnable_bytes() else min(nbytes, _TRIAL_PIN_BYTES)
    granted = pinned.most_pinnable(tried, device)
    return nbytes if granted == tried else granted


def _calibrate(runner: Runner, checkpoint: Checkpoint) -> None:
    if tokens := calibration_tokens([runner], checkpoint):
        # The scales are part of the disk cache's keys, so other rounding would orphan its files.
        with plain_arithmetic(), runner.target.group.unrounded():
            runner.calibrate(tokens)


def calibration_tokens(runners: Sequence[Runner], checkpoint: Checkpoint) -> list[int]:
    """The fixed text on which each key channel's scale is measured, if keys will be quantised."""
    stores = [runner.cache.full.cold for runner in runners]
    if not any(c.layers and (c.all.coding.bits < 16 or c.all.keys is not None) for c in stores):
        return []
    ids = checkpoint.text.tokenizer.encode(calibration.TEXT, add_special_tokens=False).ids
    known = [token for token in ids if token < checkpoint.spec.vocab] or [0]
    return list(islice(cycle(known), min(calibration.TOKENS, runners[0].capacity.chunk_tokens)))


def open_folder(settings: Settings, parallel: ParallelContext) -> CacheFolder | None:
    if settings.cache_path is None:
        return None
    if os.name != "posix":
        raise ShoalError("--cache-dir needs Linux, WSL2 or macOS. Leave it unset.")
    return parallel.open_folder(settings.cache_path, settings.cache_disk_bytes)


def budget_of(device: torch.device, vram: int | None, exchange_bytes: int = 0) -> int:
    """Adds back what CUDA's context and NCCL have taken, since the plan counts both as its own."""
    free = free_bytes(device)
    if device.type != "cuda":
        return free
    free += CUDA_CONTEXT_BYTES + exchange_bytes
    if vram is None:
        return free - spare_bytes(total_bytes(device))
    return min(free, vram - torch.cuda.memory_reserved(device))


def backend_for(device: torch.device) -> TorchBackend:
    if device.type != "cuda":
        return TorchBackend()
    from shoal.kernels.cuda_backend import CudaBackend  # Triton is not there on every platform

    return CudaBackend()


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def summary(
    drafter: DraftCheckpoint | None, plan: MemoryPlan, device: torch.device, where: str,
    group: TPGroup = SINGLE_RANK_GROUP,
) -> str:  # fmt: skip
    gpu = device.type == "cuda"
    drafting = f"drafter {drafter.name}" if drafter else "no drafter"
    if plan.shrink_drafter_to:
        drafting += f" (at most {plan.shrink_drafter_to.name}, to fit)"
    host_gib = plan.capacity.host_bytes / 2**30
    reuse = f"{host_gib:.1f} GiB of RAM for prefixes" if host_gib else "no prefix reuse"
    attention = f"exact attention over {16 if gpu else 32}-bit KV"
    if plan.approximations:
        attention = f"approximate attention ({'; '.join(plan.approximations)})"
    if _sums_in_float16(plan, device, group):
        attention += ", float16 sums in prefill"
    if resident := plan.capacity.kv.resident_pages:
        attention += f", a pool of {resident * PAGE_TOKENS:,} tokens"
    if plan.experts:
        attention += (
            f", {plan.resident_share:.0%} of the experts cached from "
            f"{plan.expert_ram_bytes / 2**30:.1f} GiB of RAM"
        )
    return (
        f"{where}, context {plan.capacity.context:,}, {drafting}, "
        f"{attention}, up to {plan.nbytes / 2**30:.1f} GiB, {reuse}"
    )
