"""Launches every GPU kernel on small random models, and does little else: a sanitizer's input."""

import torch

from shoal.doctor.comparison import Comparison
from shoal.doctor.drive import compiled_drives
from shoal.kernels.tuned import Tuned
from shoal.progress import silent

if __name__ == "__main__":
    for drive in compiled_drives(Tuned(), torch.device("cuda"), Comparison(), silent):
        drive.run()
    torch.cuda.synchronize()
