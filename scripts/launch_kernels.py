"""Launches the GPU kernels on small random models, and does little else: a sanitizer's input.

Numbers as arguments pick some of the parts, so that several sanitizers can share the work.
"""

import sys

import torch

from shoal.doctor.drive import compiled_drives
from shoal.engine.self_check.comparison import Comparison
from shoal.kernels.cuda_backend import CudaBackend
from shoal.progress import silent

if __name__ == "__main__":
    drives = compiled_drives(CudaBackend(), torch.device("cuda"), Comparison(), silent)
    for number in map(int, sys.argv[1:] or range(len(drives))):
        drives[number].run()
        torch.cuda.synchronize()
        print(f"Ran part {number} of 0 to {len(drives) - 1}.", flush=True)
