import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

SHARED_MEMORY_BYTES = 99 * 1024


@pytest.mark.parametrize("arch", [86, 89, 120])
def test_every_launch_of_the_published_shapes_compiles_and_fits(arch):
    command = [sys.executable, "-m", "tests.kernels.compile_for", str(arch)]
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    root = Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    kernels = [json.loads(line) for line in done.stdout.splitlines()]

    folder = root / "src/shoal/kernels"
    sources = "".join(path.read_text() for path in folder.glob("*.py"))
    names = {*re.findall(r"^def (_\w+_kernel)\(", sources, re.MULTILINE)}
    names |= {path.stem for path in folder.glob("cuda/*.cu")}
    assert {kernel["kernel"] for kernel in kernels} == names
    assert [kernel for kernel in kernels if kernel["shared_bytes"] > SHARED_MEMORY_BYTES] == []
