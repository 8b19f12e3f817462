"""The mailbox's kernel with a fault put in, to show that the tests would notice one."""

from contextlib import contextmanager
from unittest import mock

from shoal.kernels.runtime import nvrtc

RAISE_FLAG = "if (!threadIdx.x && !state.broken) store_release((word*)start(link.rank), ticket);"
EDITS = {
    "one slot": {"state.count / 2 % 2": "0"},
    "early flag": {
        RAISE_FLAG: f"if (step == 2) {RAISE_FLAG}",
        "turn.publish();": """
            if (!threadIdx.x) store_release((word*)channel.start(a.link.rank), channel.state.count + 1);
            __syncthreads();
            turn.publish();""",  # noqa: E501
    },
}


class Mutant(nvrtc.Kernel):
    @property
    def source(self):
        header = nvrtc.SOURCES["channel.cuh"].read_text().replace("#pragma once", "")
        source = super().source.replace("#include <channel.cuh>", header)
        for old, new in EDITS[dict(self.constants)["FAULT"]].items():
            assert source.count(old) == 1
            source = source.replace(old, new)
        return source


@contextmanager
def with_fault(fault):
    sound = nvrtc.kernel

    def kernel(name, threads, **constants):
        if fault and name == "exchange_shares":
            return Mutant(*sound(name, threads, **constants, FAULT=fault))
        return sound(name, threads, **constants)

    with mock.patch.object(nvrtc, "kernel", kernel):
        yield
