import pytest
import torch

from shoal.bench import timing


@pytest.fixture(autouse=True)
def small_bandwidth_probe(monkeypatch):
    """Its full size is chosen to outgrow a GPU's cache, and costs a CPU over a second."""
    if not torch.cuda.is_available():
        monkeypatch.setattr(timing, "_COPY_BYTES", 2**24)
