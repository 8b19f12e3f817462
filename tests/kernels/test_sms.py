"""Holding a process to some SMs cannot be undone, so it is tried in a process of its own."""

import subprocess
import sys

import torch

from tests.conftest import needs_gpu

PROGRAM = """
import torch, triton, triton.language as tl
from shoal.engine.graphs import Graphs
from shoal.engine.workspace import Workspace
from shoal.kernels.runtime.sms import hold_to_sms, multiprocessors
from cuda.bindings import driver

@triton.jit
def where(out):
    sm = tl.inline_asm_elementwise("mov.u32 $0, %smid;", "=r", [], tl.int32, False, 1)
    tl.store(out + tl.program_id(0), sm)

def places(*_):
    out = torch.empty(2**16, dtype=torch.int32, device="cuda")
    where[(len(out),)](out)
    return out

hold_to_sms(16)
driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(0)[1])  # as launching a CUDA kernel does
device = torch.device("cuda", 0)
used = [places().tolist()]
with torch.cuda.stream(torch.cuda.Stream(priority=-1)):
    used.append(places().tolist())
graphs = Graphs(places, device, 2**16, Workspace(2**22, device))
graphs.start("shape", [0])
used.append(graphs.wait().tolist())
print(*(len(set(sms)) for sms in used), multiprocessors())
"""


@needs_gpu
def test_the_current_stream_a_new_one_and_a_graph_run_on_the_held_sms_only(tmp_path):
    assert torch.cuda.get_device_properties(0).multi_processor_count > 16
    (program := tmp_path / "program.py").write_text(PROGRAM)  # Triton reads a kernel's source
    done = subprocess.run([sys.executable, program], capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (0, ["16"] * 4), done.stderr
