"""`routing.py` in PyTorch."""

from torch import Tensor
from torch.nn import functional

from shoal.kernels.batch import Batch, Routing
from shoal.kernels.norm_twin import sum_parts


def route(logits: Tensor, bias: Tensor, chosen: int, scale: float, batch: Batch) -> Routing:
    scores = sum_parts(logits).sigmoid()
    ids = (scores + bias).argsort(dim=1, descending=True, stable=True)[:, :chosen]
    weights = scores.gather(1, ids)
    weights = weights * scale / weights.sum(1, keepdim=True).clamp(min=1e-30)
    return Routing(
        functional.pad(ids.int(), (0, 1), value=len(bias)),
        functional.pad(weights, (0, 1), value=1.0) * (batch.positions[:, None] >= 0),
    )
