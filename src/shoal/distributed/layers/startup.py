"""Starting an engine whose layers are spread over several cards."""

from __future__ import annotations

import hashlib
import logging
from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import torch

from shoal.checkpoint.contents import Checkpoint, DraftCheckpoint
from shoal.config import Settings
from shoal.distributed.layers.check import check_links
from shoal.distributed.layers.checkpoints import taps_of
from shoal.distributed.layers.executor import PipelineExecutor
from shoal.distributed.layers.link import Link, link_bytes
from shoal.distributed.layers.plan import PipelinePlan, describe_layers, plan_pipeline
from shoal.distributed.layers.stage import Card, Links, Stage
from shoal.engine import startup, warmup
from shoal.engine.device import (
    cap_tensors,
    card_bytes,
    choose_device,
    free_bytes,
    pinnable_bytes,
    total_gpu_bytes,
    why_no_gpu,
)
from shoal.engine.engine import Engine
from shoal.engine.fingerprints import drafter_fingerprint, target_fingerprint
from shoal.engine.parallel import SINGLE_RANK
from shoal.engine.plan import shortfall
from shoal.engine.runner import TURN_BUCKETS
from shoal.engine.self_check.first_start import check_new_card
from shoal.engine.sizes import ROUNDING_BYTES
from shoal.errors import ShoalError
from shoal.kernels.gemm.arithmetic import plain_arithmetic
from shoal.models.opening import open_drafter
from shoal.progress import Progress, silent


def start_pipeline(
    checkpoint: Checkpoint, settings: Settings, progress: Progress = silent
) -> Engine:
    """An engine of `settings.gpus` stages, all driven by this process."""
    devices, folder = stage_devices(settings), startup.open_folder(settings, SINGLE_RANK)
    gpu, name = devices[0].type == "cuda", startup.drafter_name(checkpoint, settings)
    drafter = open_drafter(name, checkpoint.spec, progress) if name else None
    if gpu:
        budgets = _budgets(devices, settings)
        plan = _plan_on_gpus(checkpoint, drafter, settings, devices, budgets)
        _cap_tensors(devices, settings, plan)
    else:
        budgets = [free_bytes(devices[0])]
        plan = plan_pipeline(checkpoint, drafter, settings, None, budgets[0])
    with startup.explaining_memory(checkpoint, sum(budgets)):
        cards = [Card(device) for device in devices]
        check_links(cards)
        stages = _load(plan, cards, progress)
        _connect(stages, plan, drafter)
        for card, stage, own in zip(cards, stages, plan.stages, strict=True):
            with card.current():
                stage.open_prefix_cache(own.memory.capacity.host_bytes)
        executor = PipelineExecutor(cards, stages)
        if gpu:
            for card, stage in zip(cards, stages, strict=True):
                with card.current():
                    warmup.prepare(stage, progress)
            warmup.capture(executor, progress)
            for card, stage, own in zip(cards, stages, plan.stages, strict=True):
                with card.current():
                    check_new_card(stage, own.model, progress)
        tokens = startup.calibration_tokens(stages, checkpoint)
        for card, stage in zip(cards, stages, strict=True):
            with card.current():
                if tokens:
                    with plain_arithmetic():
                        stage.calibrate(tokens)
                startup.measure_bus(stage)
            card.synchronize()
    speculator = startup.speculator_for(checkpoint, drafter, settings)
    summary = startup.summary(drafter, plan.total, devices[-1], _placement(plan, devices))
    engine = Engine(stages[-1], speculator, checkpoint.text, plan.total, summary, executor)
    if folder:
        startup.use_disk(engine, folder, settings, *_fingerprints(plan, stages, drafter))
    return engine


def stage_devices(settings: Settings) -> list[torch.device]:
    """A card for each stage. Stages share cards only if --vram says how much each may take."""
    if choose_device(settings.device).type == "cpu":
        return [torch.device("cpu")] * settings.gpus
    count = torch.cuda.device_count()
    devices = [torch.device("cuda", stage % count) for stage in range(settings.gpus)]
    for device in dict.fromkeys(devices):
        with torch.cuda.device(device):
            if problem := why_no_gpu():
                raise ShoalError(problem)
            caps = settings.vram_caps[device.index :: count]
            if devices.count(device) > 1 and not 0 < sum(caps) <= (total_gpu_bytes() or 0):
                raise ShoalError(
                    f"--gpus is {settings.gpus}, and this machine shows {count}. Lower it, or "
                    "check CUDA_VISIBLE_DEVICES. To share a card, give --vram caps that fit it "
                    "together."
                )
    return devices


def _budgets(devices: Sequence[torch.device], settings: Settings) -> list[int]:
    """What each stage may take now. Those on one card divide what is free by their caps."""
    if not (caps := settings.vram_caps):
        return [startup.budget_of(device, None) for device in devices]
    asked = Counter[torch.device]()
    for device, cap in zip(devices, caps, strict=True):
        asked[device] += cap
    free = {device: startup.budget_of(device, nbytes) for device, nbytes in asked.items()}
    return [free[d] * cap // asked[d] for d, cap in zip(devices, caps, strict=True)]


def _plan_on_gpus(
    checkpoint: Checkpoint, drafter: DraftCheckpoint | None, settings: Settings,
    devices: Sequence[torch.device], budgets: Sequence[int],
) -> PipelinePlan:  # fmt: skip
    """A plan whose pinned RAM the system has just granted, so that no refusal follows the load."""
    caps, ram = settings.vram_caps or [None] * len(devices), free_bytes(torch.device("cpu"))
    cards = [card_bytes(device, cap) for device, cap in zip(devices, caps, strict=True)]
    planned = partial(plan_pipeline, checkpoint, drafter, settings, cards, ram)
    pinnable = min(ram, pinnable_bytes() or ram)
    plan = planned(pinnable, budgets=budgets)
    granted = startup.granted_pin(plan.total.pinned_bytes, devices[0])
    limit = granted if granted < plan.total.pinned_bytes else None
    if limit is not None:
        plan = planned(limit, budgets=budgets)
    idle = planned(pinnable, budgets=list(map(max, cards, budgets)))
    if warning := shortfall(plan.total, idle.total, sum(cards) - sum(budgets), limit):
        logging.getLogger("shoal").warning("%s", warning)
    return plan


def _cap_tensors(devices: Sequence[torch.device], settings: Settings, plan: PipelinePlan) -> None:
    most = Counter[torch.device]()
    for device, cap, stage in zip(devices, settings.vram_caps, plan.stages, strict=False):
        most[device] += cap - stage.memory.parts["runtime"] + ROUNDING_BYTES
    for device in devices:
        cap_tensors(device, most.get(device))


def _load(plan: PipelinePlan, cards: Sequence[Card], progress: Progress) -> list[Stage]:
    stages = []
    for card, (layers, model, drafter, memory) in zip(cards, plan.stages, strict=True):
        ops, loading = startup.backend_for(card.device), f"Loading {describe_layers(layers)}"
        with card.current():
            models = startup.load_models(
                model, drafter, memory, ops, card.device, progress, loading=loading
            )
            capacity = memory.capacity._replace(host_bytes=0)
            stages.append(Stage(*models, capacity, card.device, memory.parts["workspace"]))
    return stages


def _connect(stages: Sequence[Stage], plan: PipelinePlan, drafter: DraftCheckpoint | None) -> None:
    last, taps = stages[-1], len(drafter.spec.taps) if drafter else 0
    tapped_rows = last.draft_cache.ring_tokens if drafter else 0

    def links(rows: int) -> list[Links]:
        with_padding = max(tapped_rows, TURN_BUCKETS[-1])
        nbytes = link_bytes(rows, with_padding, taps, last.target.spec.hidden_size)
        between = [Link(nbytes, sender.device) for sender in stages[:-1]]
        return [Links(*pair) for pair in pairwise([None, *between, None])]

    each = zip(stages, plan.stages, links(0), links(last.capacity.chunk_tokens), strict=True)
    for stage, own, for_rounds, for_chunks in each:
        stage.connect(taps_of(drafter, own.layers), tapped_rows, for_rounds, for_chunks)


def _placement(plan: PipelinePlan, devices: Sequence[torch.device]) -> str:
    return ", ".join(
        f"{startup.device_name(device)} ({describe_layers(stage.layers)})"
        for device, stage in zip(devices, plan.stages, strict=True)
    )


def _fingerprints(
    plan: PipelinePlan, stages: Sequence[Stage], drafter: DraftCheckpoint | None
) -> tuple[bytes, bytes]:
    """The target's covers where the layers are cut, since that decides the layout of a page."""
    target = hashlib.sha256(b"layer split")
    for own, stage in zip(plan.stages, stages, strict=True):
        target.update(target_fingerprint(own.model, stage.device.type, stage.cache))
    if not drafter:
        return target.digest(), b""
    shrunk_to = plan.total.shrink_drafter_to
    return target.digest(), drafter_fingerprint(drafter, shrunk_to, stages[-1].draft_cache)
