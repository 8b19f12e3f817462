"""Pinned host memory that GPU kernels read and write in place.

It comes straight from the driver, because PyTorch rounds pinned blocks up to a power of two.
"""

from __future__ import annotations

import ctypes
import math
import mmap
import weakref
from types import SimpleNamespace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from shoal.errors import ShoalError

if TYPE_CHECKING:
    from numpy.typing import NDArray

_PORTABLE_AND_MAPPED = 3  # flags of cuMemHostAlloc
_HEADROOM_BYTES = 64 * 2**20  # for the small pinned buffers of each round and upload


class _Mapped:
    """One block, which is freed when the last tensor or array over it is."""

    def __init__(self, nbytes: int) -> None:
        driver, host, device = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
        if driver.cuMemHostAlloc(ctypes.byref(host), ctypes.c_size_t(nbytes), _PORTABLE_AND_MAPPED):
            raise ShoalError(
                f"The system would not pin {nbytes / 2**30:.2f} GiB of RAM for what the GPU has no "
                "room for. Free some RAM, lower --context, or choose a smaller file."
            )
        weakref.finalize(self, driver.cuMemFreeHost, host).atexit = False
        driver.cuMemHostGetDevicePointer_v2(ctypes.byref(device), host, 0)
        form = {"shape": (nbytes,), "typestr": "|u1"}
        self.__cuda_array_interface__ = {**form, "data": (device.value, False), "version": 2}
        self.on_host = {**form, "data": (host.value, False), "version": 3}


def most_pinnable(nbytes: int, device: torch.device) -> int:
    """`nbytes` if the system will pin that much now, or else a smaller size that it will, or 0.

    No call tells the limit, which under WSL2 may be as low as 1 GiB, so this tries and lets go.
    """
    while nbytes:
        try:
            _mapped(nbytes + _HEADROOM_BYTES, device)
            return nbytes
        except ShoalError:
            nbytes = nbytes * 7 // 8 if nbytes > _HEADROOM_BYTES else 0
    return 0


def release_cached(device: torch.device) -> None:
    """Unpin the buffers that PyTorch keeps for reuse, such as those that weights came through."""
    torch.cuda.synchronize(device)  # a buffer counts as in use until its copy has run
    # PyTorch 2.11 has the call only under its private name.
    (getattr(torch.accelerator, "empty_host_cache", None) or torch._C._host_emptyCache)()


def host_bytes(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """A uint8 tensor that counts as the device's, though it lies in RAM."""
    if device.type != "cuda" or 0 in shape:  # the driver maps no empty block
        return torch.empty(shape, dtype=torch.uint8, device=device)
    return _mapped(math.prod(shape), device)[0].view(shape)


def copy_buffer(nbytes: int, device: torch.device) -> Tensor:
    """A uint8 tensor on the host, to copy to and from the device.

    Where the system limits pinned memory it is ordinary memory, which gives the same bytes more
    slowly. Its pages are touched first, which more than halves the time that pinning holds the
    driver's lock.
    """
    if device.type != "cuda":
        return torch.empty(nbytes, dtype=torch.uint8)
    from cuda.bindings import driver

    memory = np.frombuffer(mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE), np.uint8)
    memory[:: mmap.PAGESIZE] = 0
    with torch.cuda.device(device):
        _, context = driver.cuDevicePrimaryCtxRetain(torch.cuda.current_device())

    def unpin(address: int, _: object) -> None:  # holds the mapping until its copies have run
        driver.cuCtxPushCurrent(context)
        driver.cuCtxSynchronize()
        driver.cuMemHostUnregister(address)
        driver.cuCtxPopCurrent()

    driver.cuCtxSetCurrent(context)
    (failed,) = driver.cuMemHostRegister(memory.ctypes.data, nbytes, 0)
    if not failed:
        weakref.finalize(memory, unpin, memory.ctypes.data, memory.base).atexit = False
    return torch.from_numpy(memory)


def shared_words(count: int, device: torch.device) -> tuple[Tensor, NDArray[np.int32]]:
    """The same int32 words as a GPU's kernels see them, and as the host does."""
    tensor, memory = _mapped(4 * count, device)
    array = np.asarray(SimpleNamespace(__array_interface__=memory.on_host, owner=memory))
    return tensor.view(torch.int32), array.view(np.int32)


def zeros_like(tensor: Tensor, device: torch.device) -> Tensor:
    return host_bytes((tensor.nbytes,), device).view(tensor.dtype).view(tensor.shape).zero_()


def _mapped(nbytes: int, device: torch.device) -> tuple[Tensor, _Mapped]:
    with torch.cuda.device(device):
        torch.cuda.synchronize()  # makes the device's context current on this thread
        memory = _Mapped(nbytes)
        return torch.as_tensor(memory, device=device), memory
