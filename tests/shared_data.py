"""Reference data kept outside the repository: third-party files and the trained tiny pair."""

import os
from pathlib import Path

import pytest

ROOT = Path(os.environ.get("SHOAL_TEST_DATA") or Path(__file__).resolve().parents[2] / "shared")


def shared_path(name):
    path = ROOT / name
    if not path.exists():
        pytest.skip(f"{name} is not in {ROOT}; set SHOAL_TEST_DATA to the folder that holds it")
    return path
