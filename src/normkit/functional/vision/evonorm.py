"""The six EvoNorms, before their gain and bias.

The B series is given each channel's variance over the batch, which in eval is a running one.
"""

import torch
from torch import Tensor

from normkit.functional.feature_maps import centre, mean_square, moments, per_channel


def evonorm_b0(x: Tensor, batch_variance: Tensor, v: Tensor, eps: float) -> Tensor:
    rival = per_channel(v, x) * x + torch.sqrt(moments(x, "hw")[1] + eps)
    return _over_larger(x, batch_variance, rival, eps)


def evonorm_b1(x: Tensor, batch_variance: Tensor, eps: float) -> Tensor:
    return _over_larger(x, batch_variance, (x + 1) * torch.sqrt(mean_square(x, "hw") + eps), eps)


def evonorm_b2(x: Tensor, batch_variance: Tensor, eps: float) -> Tensor:
    centred, mean = centre(x, "hw")
    spread = mean_square(centred, "hw") + eps
    rms = torch.sqrt(mean * mean + spread)
    # rms - mean, in a form that does not cancel where the mean is far above the spread.
    excess = torch.where(mean > 0, spread / (rms + mean.abs()), rms - mean)
    return _over_larger(x, batch_variance, excess - centred, eps)


def evonorm_s0(x: Tensor, num_groups: int, v: Tensor, eps: float) -> Tensor:
    return x * torch.sigmoid(per_channel(v, x) * x) * torch.rsqrt(moments(x, num_groups)[1] + eps)


def evonorm_s1(x: Tensor, num_groups: int, eps: float) -> Tensor:
    return x * torch.sigmoid(x) * torch.rsqrt(moments(x, num_groups)[1] + eps)


def evonorm_s2(x: Tensor, num_groups: int, eps: float) -> Tensor:
    return x * torch.sigmoid(x) * torch.rsqrt(mean_square(x, num_groups) + eps)


def _over_larger(x: Tensor, batch_variance: Tensor, rival: Tensor, eps: float) -> Tensor:
    return x / torch.maximum(torch.sqrt(batch_variance + eps), rival)
