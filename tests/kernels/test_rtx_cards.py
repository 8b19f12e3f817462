import json
import os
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

    sources = "".join(path.read_text() for path in (root / "src/shoal/kernels").glob("*.py"))
    assert len({kernel["kernel"].split()[0] for kernel in kernels}) == sources.count("    launch(")
    assert [k["kernel"] for k in kernels if k["shared_bytes"] > SHARED_MEMORY_BYTES] == []
    # Triton picks the operand layout. Were it not the tiles', weights would cross between lanes.
    quantised = [kernel for kernel in kernels if kernel["quantised"]]
    assert len(quantised) > 30
    assert [k["kernel"] for k in quantised if k["shuffles"] or not k["operand_width_4"]] == []
