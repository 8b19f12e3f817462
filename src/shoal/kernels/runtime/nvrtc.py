"""Compiling the `.cu` kernels with NVRTC, which comes with PyTorch, and running them."""

from __future__ import annotations

import ctypes
import hashlib
import os
import struct
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.runtime.cache import get_cache_manager

from shoal.errors import ShoalError

_PACKAGE = Path(__file__).parents[2]
# By file name alone, which is how a kernel includes a header from another folder.
SOURCES = {path.name: path for path in sorted(_PACKAGE.rglob("*.cu*"))}
MAX_SHARED_BYTES = 94 * 1024  # that a launch may ask for, of an RTX card's 99 KB for a block
_OVERLAP_ASKED = os.environ.get("SHOAL_OVERLAP") == "1"

Constant = int | float | str
Argument = Tensor | int | float | None
"""A field of a kernel's one parameter, a struct: a pointer, int or float."""


class Kernel(NamedTuple):
    """`<name>.cu`, specialised by constants that are defined as macros in front of it."""

    name: str
    threads: int
    constants: tuple[tuple[str, Constant], ...]
    cooperative: bool = False  # its blocks all run at once, or else the launch is refused

    @property
    def source(self) -> str:
        macros = "".join(
            f"#define {name} {int(value) if isinstance(value, bool) else value}\n"
            for name, value in self.constants
        )
        return macros + SOURCES[f"{self.name}.cu"].read_text()


def kernel(name: str, threads: int, **constants: Constant) -> Kernel:
    return Kernel(name, threads, tuple(constants.items()))


def is_overlap_asked() -> bool:
    return _OVERLAP_ASKED


def overlaps(arch: int) -> bool:
    """Whether each kernel starts while the one before it ends: an extra, from sm_90 on."""
    return _OVERLAP_ASKED and arch >= 90


def cubin(kernel: Kernel, arch: int, *more_options: bytes) -> bytes:
    """The kernel's machine code. It is compiled once, and then kept in Triton's cache folder."""
    from cuda.bindings import nvrtc

    source = kernel.source.encode()
    options = [f"-arch=sm_{arch}".encode(), b"-std=c++17", b"-default-device"]
    options += [b"-DOVERLAPS=%d" % overlaps(arch), *more_options]
    names, headers = zip(*_headers().items(), strict=True)
    key = hashlib.sha256(repr((source, headers, options, nvrtc.nvrtcVersion())).encode())
    folder, file = get_cache_manager(key.hexdigest()), f"{kernel.name}.cubin"
    if path := folder.get_file(file):
        return Path(path).read_bytes()
    program = _checked(nvrtc.nvrtcCreateProgram(source, b"kernel.cu", len(names), headers, names))
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            log = bytes(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise ShoalError(
                f"NVRTC could not compile {kernel.name} for sm_{arch}: "
                f"{log[:-1].decode()[:600].strip()} Install a PyTorch built for a newer CUDA."
            )
        code = bytes(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, code))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    folder.put(code, file)
    return code


def build_id() -> str:
    """Changes with the kernels' sources, their options and the compiler."""
    from cuda.bindings import nvrtc

    sources = [path.read_bytes() for path in SOURCES.values()]
    made_of = sources, _OVERLAP_ASKED, nvrtc.nvrtcVersion()
    return hashlib.sha256(repr(made_of).encode()).hexdigest()[:12]


def current_arch() -> int:
    return int(triton.runtime.driver.active.get_current_target().arch)


def run(kernel: Kernel, grid: Sequence[int], shared_bytes: int, args: Sequence[Argument]) -> None:
    """Launch on PyTorch's current stream."""
    from cuda.bindings import driver

    device, fields = torch.cuda.current_device(), ctypes.create_string_buffer(packed(args))
    context, function = _loaded(kernel, device)
    parameters = (ctypes.c_void_p * 1)(ctypes.addressof(fields))
    stream, blocks = torch._C._cuda_getCurrentRawStream(device), (*grid, 1, 1)[:3]
    driver.cuCtxSetCurrent(context)  # a new thread has no context until it makes a CUDA call
    if kernel.cooperative:
        _checked(
            driver.cuLaunchCooperativeKernel(
                function, *blocks, kernel.threads, 1, 1, shared_bytes, stream,
                ctypes.addressof(parameters),
            )
        )  # fmt: skip
        return
    if _OVERLAP_ASKED and overlaps(current_arch()):
        config = _overlapping(blocks, kernel.threads, shared_bytes, stream)
        _checked(driver.cuLaunchKernelEx(config, function, ctypes.addressof(parameters), 0))
        return
    _checked(
        driver.cuLaunchKernel(
            function, *blocks, kernel.threads, 1, 1, shared_bytes, stream,
            ctypes.addressof(parameters), 0,
        )
    )  # fmt: skip


def spilled_bytes(kernel: Kernel) -> int:
    """The bytes of local memory that each thread uses, because its registers ran out."""
    from cuda.bindings import driver

    _, function = _loaded(kernel, torch.cuda.current_device())
    local = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES
    return int(_checked(driver.cuFuncGetAttribute(local, function)))


def packed(args: Sequence[Argument]) -> bytes:
    """The bytes of the struct that is the kernel's one parameter."""
    layout, pointers = _layout(*map(type, args))
    values: list[Any] = list(args)
    for i in pointers:
        values[i] = 0 if values[i] is None else values[i].data_ptr()
    return layout.pack(*values)


@cache
def _layout(*types: type) -> tuple[struct.Struct, list[int]]:
    """A struct of such fields, and which of them are pointers."""
    codes = ["i" if issubclass(t, int) else "f" if issubclass(t, float) else "P" for t in types]
    return struct.Struct("".join(codes) + "0P"), [i for i, code in enumerate(codes) if code == "P"]


def _overlapping(blocks: Sequence[int], threads: int, shared_bytes: int, stream: int) -> Any:
    from cuda.bindings import driver

    config, early = driver.CUlaunchConfig(), driver.CUlaunchAttribute()
    early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = 1
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream = shared_bytes, driver.CUstream(stream)
    config.attrs, config.numAttrs = [early], 1
    return config


@cache
def _headers() -> dict[bytes, bytes]:
    return {name.encode(): p.read_bytes() for name, p in SOURCES.items() if p.suffix == ".cuh"}


@cache
def _loaded(kernel: Kernel, device: int) -> tuple[Any, Any]:
    from cuda.bindings import driver

    context = _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(device))))
    driver.cuCtxSetCurrent(context)
    module = _checked(driver.cuModuleLoadData(cubin(kernel, current_arch())))
    function = _checked(driver.cuModuleGetFunction(module, kernel.name.encode()))
    names = driver.CUfunction_attribute
    fixed = _checked(driver.cuFuncGetAttribute(names.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))
    limit = names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _checked(driver.cuFuncSetAttribute(function, limit, 99 * 1024 - fixed))
    return context, function


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status:
        raise RuntimeError(f"{status.name}: {status.name.replace('_', ' ').lower()}")
    return values[0] if values else None
