"""Which device to run on, whether it can be used, and how much memory it has."""

from __future__ import annotations

import logging
import os
import platform
import re
import shutil
import sys
import sysconfig
import warnings
from importlib.util import find_spec
from pathlib import Path

import torch

from shoal.engine.self_check.versions import driver_version
from shoal.errors import ShoalError

_OR_CPU = "or run with --device cpu."
_DESKTOP_BYTES = 256 * 2**20
# Windows does not refuse memory on a full card. It moves some to RAM, and everything slows down.
_WSL_DESKTOP_BYTES = 768 * 2**20
# The oldest driver that runs each major version of CUDA. scripts/setup.sh goes by the same figures.
_MIN_DRIVER = {12: 525, 13: 580}


def choose_device(asked: str) -> torch.device:
    _require_unix()
    if asked == "cpu":
        return torch.device("cpu")
    if problem := why_no_gpu():
        if asked == "cuda":
            raise ShoalError(problem)
        if has_card():
            logging.getLogger("shoal").warning("Running on the CPU. %s", problem)
        return torch.device("cpu")
    require_toolchain()
    return torch.device("cuda", torch.cuda.current_device())


def has_card() -> bool:
    """Whether an NVIDIA driver is installed, whatever PyTorch makes of it."""
    return bool(shutil.which("nvidia-smi") or driver_version())


def is_geforce(device: torch.device) -> bool:
    """GeForce cards multiply at twice the rate if the sums are float16. Others gain nothing."""
    return device.type == "cuda" and "GeForce" in torch.cuda.get_device_name(device)


def total_gpu_bytes() -> int | None:
    return None if why_no_gpu() else int(torch.cuda.get_device_properties(None).total_memory)


def each_gpu_bytes(count: int) -> list[int]:
    """The sizes of the first `count` cards, repeated if there are fewer. It opens none of them."""
    return [int(torch.cuda.get_device_properties(card).total_memory) for card in first_gpus(count)]


def first_gpus(count: int) -> list[torch.device]:
    present = 0 if why_no_gpu() else torch.cuda.device_count()
    return [torch.device("cuda", number % present) for number in range(count)] if present else []


def arithmetic_of(device: torch.device) -> str:
    """Equal for cards that round alike, such as an RTX 3090 and a 3090 Ti."""
    if device.type != "cuda":
        return "CPU"
    major, minor = torch.cuda.get_device_capability(device)
    return f"{'GeForce ' * is_geforce(device)}sm_{major}{minor}"


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free, by_nvml = torch.cuda.mem_get_info(device)[0], _free_by_nvml(device)
        return free if by_nvml is None else min(free, by_nvml)
    meminfo = Path("/proc/meminfo")
    for line in meminfo.read_text().splitlines() if meminfo.exists() else ():
        if line.startswith("MemAvailable:"):
            return min(1024 * int(line.split()[1]), _container_limit())
    return total_bytes(device)


def total_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[1]
    _require_unix()
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def card_bytes(device: torch.device, cap: int | None) -> int:
    """What the engine may take of a card where nothing else runs."""
    total = total_bytes(device)
    return min(cap or total - spare_bytes(total), total)


def spare_bytes(total: int) -> int:
    """Left free on a card unless --vram says, for a desktop and for what the plan cannot count."""
    return max(_WSL_DESKTOP_BYTES if _under_wsl() else _DESKTOP_BYTES, total // 100)


def pinnable_bytes() -> int | None:
    """Linux pins what is free. WSL2 pins half of the RAM at most, and may refuse much sooner."""
    return total_bytes(torch.device("cpu")) // 2 if _under_wsl() else None


def cap_tensors(device: torch.device, most_bytes: int | None) -> None:
    """Limit PyTorch's allocator, which at the limit frees its cached blocks to make new ones."""
    total = torch.cuda.mem_get_info(device)[1]
    torch.cuda.set_per_process_memory_fraction(min(1.0, (most_bytes or total) / total), device)


def ran_out_of_memory(error: BaseException) -> bool:
    """Neither PyTorch's CPU allocator nor CUDA itself has an error type for it."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        words in str(error) for words in ("DefaultCPUAllocator", "out of memory")
    )


def out_of_memory(when: str, error: BaseException) -> ShoalError:
    """Names both flags, since by default the KV pool grows into what a shorter context frees."""
    asked = re.search(r"[Tt]ried to allocate ([\d.]+ \w+)", str(error))
    return ShoalError(
        f"Memory ran out {when}{f', with {asked[1]} more wanted' if asked else ''}. "
        "Close other programs, or set a smaller --kv-pool and --context."
    )


def _require_unix() -> None:
    if sys.platform.startswith("win"):
        raise ShoalError(
            "shoal does not run on Windows itself. Use WSL2 (wsl --install), and install it there."
        )


def _under_wsl() -> bool:
    return "microsoft" in platform.release().lower()


def _free_by_nvml(device: torch.device) -> int | None:
    """NVML counts what the Windows desktop holds, which under WSL2 CUDA reports as free."""
    import pynvml

    try:
        pynvml.nvmlInit()
        try:
            # By UUID, since CUDA_VISIBLE_DEVICES renumbers the cards for CUDA alone.
            uuid = f"GPU-{torch.cuda.get_device_properties(device).uuid}"
            card = pynvml.nvmlDeviceGetHandleByUUID(uuid)
            return int(pynvml.nvmlDeviceGetMemoryInfo(card).free)
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:  # as in a container without the library, or on a MIG slice
        return None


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
    if not available:
        warned = any("driver" in str(w.message) and "too old" in str(w.message) for w in caught)
        no_card = f"No NVIDIA GPU was found. Check that nvidia-smi lists one, {_OR_CPU}"
        return _old_driver(torch.version.cuda, warned) or no_card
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


def _old_driver(cuda: str, warned: bool) -> str | None:
    """The remedy, if the driver's version or a warning of PyTorch's shows it to be too old."""
    version, needed = driver_version(), _MIN_DRIVER.get(int(cuda.split(".")[0]))
    major = int(version.split(".")[0]) if version else None
    if not warned and not (major and needed and major < needed):
        return None
    other_build = ""
    if major and _MIN_DRIVER[12] <= major < _MIN_DRIVER[13]:
        build = "cu128" if major >= 570 else "cu126"
        other_build = (
            f" install a build that fits (pip install torch==2.11.0+{build} "
            f"--index-url https://download.pytorch.org/whl/{build}),"
        )
    return (
        f"The NVIDIA driver{f' ({version})' if version else ''} is too old for CUDA {cuda}, which "
        f"this PyTorch uses. Update the driver{f' to {needed} or later' if needed else ''},"
        f"{other_build} {_OR_CPU}"
    )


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
