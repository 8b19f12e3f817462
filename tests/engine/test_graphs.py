import gc

import pytest
import torch

from shoal.engine.graphs import Graphs
from shoal.engine.workspace import Workspace
from tests.conftest import needs_gpu


@needs_gpu
@pytest.mark.parametrize("captured", [False, True])
def test_an_unclosed_models_workspace_is_not_collected_while_another_is_in_use(captured):
    device = torch.device("cuda")

    def double(shape, words):
        cycle = [abandoned.pop()]
        cycle.append(cycle)
        del cycle
        assert [[] for _ in range(300_000)]  # enough for a collection of every generation
        return 2 * words

    abandoned, workspace = [Workspace(2**22, device)], Workspace(2**22, device)
    if captured:
        graphs = Graphs(double, device, 4, workspace)
        graphs.start("shape", [3])
        assert graphs.wait().tolist() == [6]
    else:
        with workspace.entered():
            assert double(None, torch.tensor([3], device=device)).tolist() == [6]
    assert gc.isenabled()
    gc.collect()
