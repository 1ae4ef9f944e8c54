"""Moment Exchange."""

import torch
from torch import Tensor

from normkit.functional.feature_maps import Over, centre, mean_square


def exchange_moments(
    x: Tensor, permutation: Tensor, over: Over, num_groups: int, eps: float
) -> Tensor:
    """Give sample ``n`` the mean and deviation of sample ``permutation[n]``, group by group."""
    groups = x.unflatten(1, (num_groups, x.size(1) // num_groups)).flatten(0, 1)
    centred, mean = centre(groups, over)
    deviation = torch.sqrt(mean_square(centred, over, unbiased=True) + eps)
    their_mean, their_deviation = (
        moment.unflatten(0, (x.size(0), num_groups))[permutation].flatten(0, 1)
        for moment in (mean, deviation)
    )
    # Written as a change, so that a sample that is paired with itself comes out exactly as it was.
    change = centred * (their_deviation / deviation - 1) + (their_mean - mean)
    return x + change.reshape(x.shape)
