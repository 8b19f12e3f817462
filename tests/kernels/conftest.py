import pytest
import torch

pytest.importorskip("triton", reason="Triton has no build for this platform")


@pytest.fixture(autouse=True)
def poisoned_buffers(monkeypatch):
    """Fill fresh float buffers with NaN, so that an output left unwritten cannot pass."""

    def poisoning(allocate):
        def poisoned(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

        return poisoned

    for owner, name in ((torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty")):
        monkeypatch.setattr(owner, name, poisoning(getattr(owner, name)))
