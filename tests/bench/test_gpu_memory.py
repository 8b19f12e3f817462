import os

import pytest
import torch

from shoal.bench.gpu_memory import PeakMemory
from tests.conftest import needs_gpu


class Library:
    """NVML's calls, over figures that a test sets."""

    def __init__(self, used):
        self.used, self.processes = used, {}
        self.nvmlInit_v2 = self.nvmlShutdown = lambda: 0

    def nvmlDeviceGetHandleByUUID(self, uuid, handle):
        return 0 if uuid == b"GPU-1" else 6

    def nvmlDeviceGetMemoryInfo(self, handle, memory):
        memory.contents.used = self.used
        return 0

    def nvmlDeviceGetComputeRunningProcesses_v3(self, handle, count, listed):
        processes = list(self.processes.items())
        for entry, (pid, used) in zip(listed, processes, strict=False):
            entry.pid, entry.used = pid, used
        count.contents.value = len(processes)
        return 0


@pytest.mark.parametrize(
    ("processes", "expected"),
    [
        ({os.getpid() + 1: 900, os.getpid(): 600}, (600, "process")),
        ({os.getpid() + 1: 600}, (700, "device")),
        ({os.getpid(): 2**64 - 1}, (700, "device")),
    ],
)
def test_the_peak_is_the_process_s_or_else_the_device_s_growth(processes, expected):
    library = Library(used=1000)
    with PeakMemory(library, lambda: "GPU-1") as memory:
        library.used, library.processes = 1700, processes
        memory.peak()
        library.used, library.processes = 1100, {}
        assert memory.peak() == expected


def test_a_card_that_nvml_does_not_know_gives_no_figure():
    with PeakMemory(Library(used=1000), lambda: "GPU-2") as memory:
        assert memory.peak() is None


@needs_gpu
def test_the_driver_sees_a_large_tensor():
    torch.cuda.empty_cache()
    with PeakMemory() as memory:
        tensor = torch.ones(2**30, dtype=torch.uint8, device="cuda")
        torch.cuda.synchronize()
        assert memory.peak().nbytes >= tensor.nbytes
