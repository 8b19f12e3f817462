"""Memory that the GPUs of several processes on one machine all map: RAM, or one another's own.

A failure raises OSError or RuntimeError. A mapping lasts as long as the tensor that `open` gave.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shoal.kv.pinned import shared_words

_RAM_FOLDER = "/dev/shm"
_PORTABLE_AND_MAPPED = 3  # flags of cuMemHostRegister
_IPC_HANDLE_BYTES = 64
# Users limit peer access with these on boards where it hangs the bus. Each value sets no limit.
_PEER_SETTINGS = {"NCCL_P2P_DISABLE": "0", "NCCL_P2P_LEVEL": "SYS"}


class SharedMemory(Protocol):
    name: str

    def offer(self, nbytes: int) -> AbstractContextManager[str]:
        """A new block's handle, which other processes can open until the context ends."""

    def open(self, handle: str, nbytes: int, own: bool) -> Tensor:
        """The block as uint8, on this process's device. `own` says that this process offered it."""


class HostMemory:
    """A file in RAM, which only this user can open, and which is unlinked once all have."""

    name = "host memory"

    def __init__(self, device: torch.device) -> None:
        self._device = device

    @contextmanager
    def offer(self, nbytes: int) -> Iterator[str]:
        with tempfile.NamedTemporaryFile(prefix="shoal-", dir=_RAM_FOLDER) as file:
            os.posix_fallocate(file.fileno(), 0, nbytes)  # or a full folder would be a SIGBUS later
            yield file.name

    def open(self, handle: str, nbytes: int, own: bool) -> Tensor:
        with Path(handle).open("r+b") as file:
            memory = np.frombuffer(mmap.mmap(file.fileno(), nbytes), np.uint8)
        if self._device.type != "cuda":
            return torch.from_numpy(memory)
        driver = _driver(self._device)
        _checked(driver.cuMemHostRegister(memory.ctypes.data, nbytes, _PORTABLE_AND_MAPPED))
        address = _checked(driver.cuMemHostGetDevicePointer(memory.ctypes.data, 0))
        return _tensor(
            address, nbytes, self._device, lambda: driver.cuMemHostUnregister(memory.ctypes.data)
        )


class PeerMemory:
    """A block on each GPU, which the others read over PCIe or NVLink. It needs peer access."""

    name = "peer access"

    def __init__(self, device: torch.device) -> None:
        self._device = device

    @contextmanager
    def offer(self, nbytes: int) -> Iterator[str]:
        for name, unlimited in _PEER_SETTINGS.items():
            if _nccl_setting(name) not in ("", unlimited):
                raise RuntimeError(f"{name} is set")
        handle = _checked(_driver(self._device).cuIpcGetMemHandle(_exported(nbytes, self._device)))
        yield _bytes_of(handle).raw.hex()

    def open(self, handle: str, nbytes: int, own: bool) -> Tensor:
        if own:
            return _tensor(_exported(nbytes, self._device), nbytes, self._device, lambda: None)
        driver = _driver(self._device)
        theirs = driver.CUipcMemHandle()
        _bytes_of(theirs).raw = bytes.fromhex(handle)
        enabling = int(driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
        address = _checked(driver.cuIpcOpenMemHandle(theirs, enabling))
        return _tensor(address, nbytes, self._device, lambda: driver.cuIpcCloseMemHandle(address))


def control_words(device: torch.device) -> tuple[Tensor, NDArray[np.int32]]:
    """What `Mailboxes` takes as `control`."""
    if device.type == "cuda":
        return shared_words(2, device)
    words = torch.zeros(2, dtype=torch.int32)
    return words, words.numpy()


def _nccl_setting(name: str) -> str:
    """NCCL copies nccl.conf into the C library's environment, which `os.environ` does not see."""
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    return os.fsdecode(getenv(name.encode()) or b"").strip().upper()


@cache
def _exported(nbytes: int, device: torch.device) -> Any:
    """Never freed, since CUDA forbids that while any other process may have it open."""
    return _checked(_driver(device).cuMemAlloc(nbytes))


def _bytes_of(handle: Any) -> ctypes.Array[ctypes.c_char]:
    return (ctypes.c_char * _IPC_HANDLE_BYTES).from_address(handle.getPtr())


def _tensor(address: Any, nbytes: int, device: torch.device, unmap: Callable[[], object]) -> Tensor:
    """A tensor at that address, on `device` even if the memory is another GPU's.

    `torch.as_tensor` would ask whose it is, and then copy it, or open a context on that GPU.
    """
    storage = torch._C._construct_storage_from_data_pointer(int(address), device, nbytes)
    tensor = torch.empty(0, dtype=torch.uint8, device=device).set_(storage)
    weakref.finalize(tensor, lambda: (_driver(device), unmap())).atexit = False
    return tensor


def _driver(device: torch.device) -> Any:
    """CUDA's driver, with the device idle and its context current on this thread."""
    from cuda.bindings import driver

    torch.cuda.synchronize(device)
    driver.cuCtxSetCurrent(_checked(driver.cuDevicePrimaryCtxRetain(device.index)))
    return driver


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status:
        raise RuntimeError(status.name)
    return values[0] if values else None
