import os
import re
from importlib.util import find_spec

import pytest
import torch

from tests.shared_data import NO_REFERENCE_FILES

os.environ["SHOAL_CONFIG"] = os.devnull  # a developer's own defaults must not change a test

GPU = torch.cuda.is_available()
if not GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")  # before anything imports Triton
    # This fills `torch.empty` with NaN, so that reading unwritten memory fails on every run.
    torch.use_deterministic_algorithms(True)
    from shoal.kv import host

    # That filling is slow for the host memory which every engine allocates ahead of its need.
    host._BYTES_AHEAD = host._SLAB_BYTES
    if find_spec("triton"):
        from shoal.kernels.runtime import nvrtc
        from tests.kernels import emulator

        nvrtc.run = emulator.run

needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")

# What no hosted machine has, and tests that `test_loopback.py` runs in a process of their own.
EXPECTED_SKIPS = re.compile(
    rf"GPU|NCCL|{re.escape(NO_REFERENCE_FILES)}|test_loopback\.py|only in a network namespace"
)


def fail_unexpected_skip(report):
    """In CI, a test that skips for want of the hub, a browser or a package would rot unseen."""
    if report.skipped and os.environ.get("CI") and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2]
        if not EXPECTED_SKIPS.search(reason):
            report.outcome, report.longrepr = "failed", f"Unexpected in CI. {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_unexpected_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_unexpected_skip((yield))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    """Runs a test on the PyTorch references, and on the tuned path where there is a GPU."""
    return request.param
