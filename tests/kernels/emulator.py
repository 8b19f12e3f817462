"""Runs the CUDA kernels on a CPU, as Triton's interpreter does the others. See `emulated/`."""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from torch import Tensor

from shoal.kernels.runtime import nvrtc

EMULATED = Path(__file__).with_name("emulated")
INCLUDES = [f"-I{d}" for d in (EMULATED, *sorted({p.parent for p in nvrtc.SOURCES.values()}))]
TRAPS = ("-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error")
# Without the default libraries, its calls go to sanitizer.cpp and not to the compiler's own.
WATCHED = ("-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0", "-nodefaultlibs")
MOST_MESSAGES = 4  # that a cooperative kernel waits for, one after another
ENTRY = """
extern "C" bool emulate(const void* fields, int size, const Dim* grid, word threads, int shared) {
    return run_grid<%s>(fields, size, grid, threads, shared);
}
"""


def build(source, *options, mode=ctypes.RTLD_LOCAL):
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "library.so")
        command = ["g++", "-std=c++17", "-shared", "-fPIC", "-fno-gnu-unique", "-w", *options]
        command += ["-fno-strict-aliasing", *INCLUDES, "-o", library]
        done = subprocess.run(
            [*command, "-xc++", "-", "-lm", "-lc"], input=source, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr[:3000]
        return ctypes.CDLL(library, mode)


@cache
def runtime():
    source = "#include <runtime.cpp>\n#include <sanitizer.cpp>"
    library = build(source, "-O2", "-fno-semantic-interposition", mode=ctypes.RTLD_GLOBAL)
    library.first_fault.restype = ctypes.c_char_p
    return library


@cache
def compiled(kernel):
    runtime()
    return build(kernel.source + ENTRY % kernel.name, "-Og", *TRAPS, *WATCHED)


def run(kernel, grid, shared_bytes, args):
    """The blocks of a cooperative kernel get one message further with each pass over the grid."""
    for _ in range(MOST_MESSAGES + 1):
        run_once(kernel, grid, shared_bytes, args)
        if not (kernel.cooperative and compiled(kernel).any_gave_up() & 1):
            return
    raise AssertionError(f"a message never came, in {kernel}")


def run_once(kernel, grid, shared_bytes, args):
    fields, blocks = nvrtc.packed(args), (ctypes.c_uint * 3)(*(*grid, 1, 1)[:3])
    edges = [edge for arg in args if isinstance(arg, Tensor) for edge in extent(arg)]
    tensors = (ctypes.c_void_p * len(edges))(*edges)
    runtime().watch(tensors, len(edges) // 2)
    assert shared_bytes <= nvrtc.MAX_SHARED_BYTES
    assert compiled(kernel).emulate(fields, len(fields), blocks, kernel.threads, shared_bytes) & 1
    if fault := runtime().first_fault():
        raise AssertionError(f"{fault.decode()}, in {kernel}")


def extent(tensor):
    """From a view's first byte to just past its last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    nbytes = (last + 1) * tensor.itemsize if tensor.numel() else 0
    return tensor.data_ptr(), tensor.data_ptr() + nbytes
