"""Region Normalization: the holes of a map and the rest are standardized apart."""

import torch
from torch import Tensor

from normkit.functional.feature_maps import Over, affine, count, total
from normkit.functional.map_dispatch import evaluate
from normkit.kernels import MapKernel


def region_norm(x: Tensor, holes: Tensor, over: Over, eps: float, *parameters: Tensor) -> Tensor:
    """Standardize each region. ``holes`` is boolean, and has the shape of one channel of ``x``.

    The parameters, if any, are a weight and a bias outside the holes, and then those inside.
    """

    def formula(x: Tensor, *parameters: Tensor) -> Tensor:
        z = _standardize(x, holes, over, eps) + _standardize(x, ~holes, over, eps)
        if not parameters:
            return z
        return torch.where(holes, affine(z, *parameters[2:]), affine(z, *parameters[:2]))

    kernel = MapKernel("standard", eps, spans_batch=over == "nhw", eps_by_share=True, mask=holes)
    return evaluate(formula, kernel, x, *parameters)


def _standardize(x: Tensor, region: Tensor, over: Over, eps: float) -> Tensor:
    """Return 0 outside the region. That is by selection, so even NaN stays in its own region."""
    size = total(region, over).clamp_min(1).to(x.dtype)

    def mean(values: Tensor) -> Tensor:
        return total(torch.where(region, values, 0.0), over) / size

    # The first mean is only an origin. The second mends its rounding, and carries the gradient.
    distance = x - mean(x.detach())
    centred = torch.where(region, distance - mean(distance), 0.0)
    variance = total(centred * centred, over) / size
    scale = torch.rsqrt(variance + eps * (count(x, over) or 1) / size)
    return torch.where(region, centred * scale, 0.0)
