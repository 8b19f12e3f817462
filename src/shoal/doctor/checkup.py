"""All the checks in order. Each imports what it needs, since an import may be what is broken."""

from __future__ import annotations

import gc
import math
import platform
import time
from collections.abc import Callable, Iterator
from dataclasses import fields
from typing import TYPE_CHECKING

from shoal import __version__
from shoal.config import Settings
from shoal.distributed.rendezvous import given_place
from shoal.doctor.links import check_links
from shoal.doctor.report import Check, guarded, passed
from shoal.engine.self_check.versions import installed
from shoal.errors import ShoalError
from shoal.progress import Progress

if TYPE_CHECKING:
    from shoal.engine.self_check.comparison import Comparison

_PACKAGES = ("torch", "triton", "numpy", "tokenizers", "gguf", "huggingface_hub")


def run_checks(settings: Settings, with_model: bool, progress: Progress) -> list[Check]:
    checks = [*_set_up(settings), *guarded("machine", lambda: _machine(settings))]
    ready = {check.name for check in checks if check.status == "ok"}
    if usable := ready >= {"GPU", "toolchain", "GPU memory"}:
        checks += guarded("kernels", lambda: _kernels(settings, progress))
        gc.collect()  # free the tiny models now, and not in the middle of the real one's passes
    else:
        checks.append(Check("kernels", "skipped", "They run only on a usable GPU."))
    if settings.gpus > 1:
        checks += guarded("links", lambda: _links(settings, usable, progress))
    if not with_model:
        advice = "Name one with -m to check its perplexity, its drafter and its answers."
        return [*checks, Check("model", "skipped", advice)]
    if not passed([check for check in checks if check.name in ("machine", "GPU", "toolchain")]):
        return [*checks, Check("model", "skipped", "Mend the above, or add --device cpu.")]
    return checks + guarded("model", lambda: _model(settings, progress))


def _set_up(settings: Settings) -> Iterator[Check]:
    system = f"{platform.system()} {platform.release()} {platform.machine()}"
    packages = {package: installed(package) for package in _PACKAGES}
    listed = ", ".join(f"{package} {version}" for package, version in packages.items())
    found = f"shoal {__version__}, Python {platform.python_version()}, {system}\n{listed}"
    yield Check("versions", "ok", found, {"shoal": __version__, **packages})
    flags = [
        f"--{field.name.replace('_', '-')} {getattr(settings, field.name)}"
        for field in fields(settings)
        if getattr(settings, field.name) != field.default
    ]
    yield Check("settings", "ok", " ".join(flags) or "the defaults")


def _machine(settings: Settings) -> Iterator[Check]:
    try:
        from shoal.doctor.machine import check_machine
    except (ImportError, OSError) as error:
        raise ShoalError(f"PyTorch does not load: {error}. Install it again.") from None
    return check_machine(settings)


def _kernels(settings: Settings, progress: Progress) -> Iterator[Check]:
    import torch

    from shoal.doctor.drive import compare_kernels
    from shoal.engine.device import choose_device, first_gpus

    def compare() -> Comparison:
        return compare_kernels(choose_device("cuda"), progress)

    yield compared("kernels", compare, whole=True)
    for card in [*dict.fromkeys(first_gpus(settings.gpus))][1:]:
        with torch.cuda.device(card):
            check = compared(f"kernels, GPU {card.index + 1}", compare, whole=True)
        yield check


def _links(settings: Settings, usable: bool, progress: Progress) -> Iterator[Check]:
    if not usable or settings.exchange in ("gloo", "none") or given_place(settings.gpus):
        yield Check("links", "skipped", "They are tested only between one host's GPUs, over NCCL.")
        return
    progress("Testing the links", 0, 1)
    yield from check_links(settings.gpus)


def _model(settings: Settings, progress: Progress) -> Iterator[Check]:
    from shoal.doctor.model import check_model
    from shoal.engine.self_check.first_start import compare_first_layers
    from shoal.llm import LLM

    with LLM(**vars(settings), progress=progress) as llm:
        yield Check("model", "ok", f"{settings.model}\n{llm.engine.summary}")
        if llm.engine.runner.device.type == "cuda" and settings.gpus == 1:
            yield compared("first layers", lambda: compare_first_layers(llm.engine.runner))
        progress("Checking the model", 0, 1)
        yield from check_model(llm)


def compared(name: str, compare: Callable[[], Comparison], whole: bool = False) -> Check:
    """`whole` says that every operation should have been reached."""
    began = time.perf_counter()
    comparison = compare()
    worst, seconds = comparison.worst, time.perf_counter() - began
    operations = {
        op: finding._asdict() | {"error": finding.error if math.isfinite(finding.error) else None}
        for op, finding in worst.items()
    }
    figures = {"seconds": seconds, "operations": operations, "unreached": comparison.unreached}
    if comparison.model_is_broken:
        broken = "The weights give NaN or infinity. Download or convert the model again."
        return Check(name, "failed", broken, figures)
    lines = [f"{op}: {finding}" for op, finding in comparison.wrong.items()]
    if lines:
        lines.append(
            "Replies from this GPU would be wrong. Update the driver and undo any overclocking; if "
            "that does not help, file a bug with this report. --device cpu uses no kernels."
        )
    if whole and comparison.unreached:
        lines.append(
            f"The check never reached {', '.join(comparison.unreached)}, which is a fault of "
            "shoal's. Please file a bug with this report."
        )
    if lines:
        return Check(name, "failed", "\n".join(lines), figures)
    nearest = max(worst, key=lambda op: worst[op].ratio)
    found = (
        f"{len(worst)} operations match their references in {comparison.calls} calls "
        f"({seconds:.0f} s); nearest its limit is {nearest}, at {worst[nearest].ratio:.0%}"
    )
    return Check(name, "ok", found, figures)
