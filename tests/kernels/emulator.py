"""Runs the CUDA kernels on a CPU, as Triton's interpreter does the others. See `emulated/`."""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from shoal.kernels import nvrtc

EMULATED = Path(__file__).with_name("emulated")
TRAPS = ("-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error")
ENTRY = """
extern "C" bool emulate(const void* fields, int size, const Dim* grid, word threads, int shared) {
    return run_grid<Arguments, %s>(fields, size, grid, threads, shared);
}
"""


def build(source, *options, mode=ctypes.RTLD_LOCAL):
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "library.so")
        command = ["g++", "-std=c++17", "-shared", "-fPIC", "-fno-gnu-unique", "-w", *options]
        command += ["-fno-strict-aliasing", f"-I{EMULATED}", f"-I{nvrtc.FOLDER}", "-o", library]
        done = subprocess.run(
            [*command, "-xc++", "-"], input=source, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr[:3000]
        return ctypes.CDLL(library, mode)


@cache
def runtime():
    return build((EMULATED / "runtime.cpp").read_text(), "-O2", mode=ctypes.RTLD_GLOBAL)


@cache
def compiled(kernel):
    runtime()
    return build(kernel.source + ENTRY % kernel.name, "-Og", *TRAPS).emulate


def run(kernel, grid, shared_bytes, args):
    fields, blocks = nvrtc.packed(args), (ctypes.c_uint * 3)(*(*grid, 1, 1)[:3])
    assert shared_bytes <= nvrtc.MOST_SHARED_BYTES
    assert compiled(kernel)(fields, len(fields), blocks, kernel.threads, shared_bytes) & 1
