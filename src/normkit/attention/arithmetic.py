"""Small steps that several attentions share."""

import torch
from torch import Tensor

from normkit._options import check_float


def scale_for(query: Tensor, scale: float | None) -> float:
    """Return the scale of the scores: ``1 / sqrt(channels)`` unless one is given."""
    return query.size(-1) ** -0.5 if scale is None else check_float("scale", scale)


def divide(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Divide, taking 0 / 0 as 0."""
    return numerator / denominator.masked_fill(denominator == 0, 1)


def root(x: Tensor) -> Tensor:
    """Return ``sqrt(max(x, 0))``, with a gradient of zero in place of the infinite one at 0."""
    vanishes = x <= 0
    return x.masked_fill(vanishes, 1).sqrt().masked_fill(vanishes, 0)


def in_float64(x: Tensor) -> Tensor:
    """Return ``x`` in float64, on the CPU if its device has no such dtype."""
    return (x.cpu() if x.is_mps else x).double()


def squared_distances(x: Tensor, y: Tensor) -> Tensor:
    """Return ``‖x_i - y_j‖²``. The expanded square cancels for near points, hence float64."""
    a, b = in_float64(x), in_float64(y)
    lengths = a.square().sum(-1, keepdim=True) + b.square().sum(-1).unsqueeze(-2)
    return torch.add(lengths, a @ b.mT, alpha=-2).to(x.dtype).to(x.device).clamp_min(0)
