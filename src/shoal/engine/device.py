"""Which device to run on, whether it can be used, and how much memory it has."""

from __future__ import annotations

import logging
import os
import platform
import re
import shutil
import sysconfig
import warnings
from importlib.util import find_spec
from pathlib import Path

import torch

from shoal.errors import ShoalError

_OR_CPU = "or run with --device cpu."
_DESKTOP_BYTES = 256 * 2**20


def choose_device(asked: str) -> torch.device:
    if asked == "cpu":
        return torch.device("cpu")
    if problem := why_no_gpu():
        if asked == "cuda":
            raise ShoalError(problem)
        if shutil.which("nvidia-smi"):
            logging.getLogger("shoal").warning("Running on the CPU. %s", problem)
        return torch.device("cpu")
    require_toolchain()
    return torch.device("cuda", torch.cuda.current_device())


def total_gpu_bytes() -> int | None:
    return None if why_no_gpu() else int(torch.cuda.get_device_properties(None).total_memory)


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    meminfo = Path("/proc/meminfo")
    for line in meminfo.read_text().splitlines() if meminfo.exists() else ():
        if line.startswith("MemAvailable:"):
            return min(1024 * int(line.split()[1]), _container_limit())
    return total_bytes(device)


def total_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[1]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def spare_bytes(total: int) -> int:
    """Left free on a card unless --vram says, for a desktop and for what the plan cannot count."""
    return max(_DESKTOP_BYTES, total // 100)


def pinnable_bytes() -> int | None:
    """Linux pins what is free. Windows, under WSL2, pins at most half of the RAM."""
    wsl = "microsoft" in platform.release().lower()
    return total_bytes(torch.device("cpu")) // 2 if wsl else None


def cap_tensors(device: torch.device, most_bytes: int | None) -> None:
    """At the cap, PyTorch gives back blocks that it has cached before it takes new ones."""
    total = torch.cuda.mem_get_info(device)[1]
    torch.cuda.set_per_process_memory_fraction(min(1.0, (most_bytes or total) / total), device)


def ran_out_of_memory(error: BaseException) -> bool:
    """Neither PyTorch's CPU allocator nor CUDA itself has an error type for it."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        words in str(error) for words in ("DefaultCPUAllocator", "out of memory")
    )


def out_of_memory(when: str, error: BaseException) -> ShoalError:
    """The pool takes whatever a shorter context frees, so lowering that alone may not help."""
    asked = re.search(r"[Tt]ried to allocate ([\d.]+ \w+)", str(error))
    return ShoalError(
        f"Memory ran out {when}{f', with {asked[1]} more wanted' if asked else ''}. "
        "Close other programs, or set a smaller --kv-pool and --context."
    )


def _container_limit() -> int:
    """In a container, /proc/meminfo describes the whole machine."""
    try:
        return int(Path("/sys/fs/cgroup/memory.max").read_text())
    except (OSError, ValueError):  # it reads "max" where there is none
        return 2**63


def why_no_gpu() -> str | None:
    if torch.version.cuda is None:
        return (
            f"PyTorch {torch.__version__} was built without CUDA. Install a CUDA build, {_OR_CPU}"
        )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        available = torch.cuda.is_available()
    if any("driver" in str(w.message) and "too old" in str(w.message) for w in caught):
        return (
            f"The NVIDIA driver is too old for CUDA {torch.version.cuda}, which this PyTorch uses. "
            f"Update the driver, install a PyTorch built for an older CUDA, {_OR_CPU}"
        )
    if not available:
        return f"No NVIDIA GPU was found. Check that nvidia-smi lists one, {_OR_CPU}"
    major, minor = torch.cuda.get_device_capability()
    if major < 8:
        return (
            f"The {torch.cuda.get_device_name()} is sm_{major}{minor}; the kernels need sm_80 or "
            f"later (RTX 30 series and up). Pick another card with CUDA_VISIBLE_DEVICES, {_OR_CPU}"
        )
    built_for = torch.cuda.get_arch_list()
    if built_for and not any(arch.startswith((f"sm_{major}", "compute_")) for arch in built_for):
        return (
            f"PyTorch {torch.__version__} was not built for the {torch.cuda.get_device_name()} "
            f"(sm_{major}{minor}). Install a build for a newer CUDA, {_OR_CPU}"
        )
    return None


def require_toolchain() -> None:
    """Triton builds a small C module to launch each kernel."""
    if find_spec("triton") is None:
        raise ShoalError(f"The GPU path needs Triton. Use Linux or WSL2 and install it, {_OR_CPU}")
    if not (find_spec("cuda") and find_spec("cuda.bindings")):
        raise ShoalError(
            "The GPU path needs the cuda-bindings package, which CUDA builds of PyTorch bring. "
            f"Install the version for CUDA {torch.version.cuda}, {_OR_CPU}"
        )
    compilers = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        raise ShoalError(
            f"Triton needs a C compiler, and found no {' or '.join(compilers)}. "
            f"Install one (apt install gcc), {_OR_CPU}"
        )
    if not Path(sysconfig.get_paths()["include"], "Python.h").exists():
        raise ShoalError(
            f"Triton needs Python's headers. Install them (apt install python3-dev), {_OR_CPU}"
        )
