"""Host memory that kernels can read and write. PyTorch's is rounded up to a power of two."""

from __future__ import annotations

import ctypes
import math
import weakref

import torch
from torch import Tensor

from shoal.errors import ShoalError

_PORTABLE_AND_MAPPED = 3


class _Mapped:
    def __init__(self, nbytes: int) -> None:
        driver, host, device = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
        if driver.cuMemHostAlloc(ctypes.byref(host), ctypes.c_size_t(nbytes), _PORTABLE_AND_MAPPED):
            raise ShoalError(
                f"The system would not pin {nbytes / 2**30:.2f} GiB of RAM for what the GPU has no "
                "room for. Free some RAM, or lower --context."
            )
        weakref.finalize(self, driver.cuMemFreeHost, host).atexit = False
        driver.cuMemHostGetDevicePointer_v2(ctypes.byref(device), host, 0)
        self.__cuda_array_interface__ = {
            "shape": (nbytes,), "typestr": "|u1", "data": (device.value, False), "version": 2,
        }  # fmt: skip


def host_bytes(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """A uint8 tensor that counts as the device's, though it lies in RAM."""
    if device.type != "cuda":
        return torch.empty(shape, dtype=torch.uint8, device=device)
    with torch.cuda.device(device):
        torch.cuda.synchronize()  # makes the device's context current on this thread
        return torch.as_tensor(_Mapped(math.prod(shape)), device=device).view(shape)


def copy_of(tensor: Tensor) -> Tensor:
    copy = host_bytes((tensor.nbytes,), tensor.device).view(tensor.dtype)
    return copy.view(tensor.shape).copy_(tensor)
