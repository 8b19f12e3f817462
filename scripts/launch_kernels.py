"""Launches the GPU kernels on small random models, and does little else: a sanitizer's input."""

import torch

from shoal.doctor.drive import compiled_drives
from shoal.engine.self_check.comparison import Comparison
from shoal.kernels.cuda_backend import CudaBackend
from shoal.progress import silent

if __name__ == "__main__":
    for drive in compiled_drives(CudaBackend(), torch.device("cuda"), Comparison(), silent):
        drive.run()
    torch.cuda.synchronize()
