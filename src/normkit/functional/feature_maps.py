"""Statistics of a feature map. Each result broadcasts against the feature map.

``over`` names the axes that a statistic spans, as the papers do: ``n`` is the batch, ``c`` the
channels, and ``hw`` all positions, however many axes they have. A number is that many groups of
neighbouring channels, each with all positions of one sample.
"""

from __future__ import annotations  # torch 2.9 cannot compile an inner function's `A | B`

import math
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from normkit.errors import InputError

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


Over: TypeAlias = Literal["nhw", "hw", "chw", "c"] | int


def count(x: Tensor, over: Over) -> int:
    """Return the number of values in each statistic."""
    if isinstance(over, int):
        return math.prod(x.shape[1:]) // over
    return math.prod([x.size(axis) for axis in _axes(x, over)])


def check_count(owner: str, x: Tensor, over: Over) -> None:
    """Raise for statistics of a single value, which has no spread."""
    if count(x, over) == 1:
        fixes: dict[Over, str] = {
            "nhw": "Give it a larger batch or more positions",
            "hw": "Give it more positions, or use a norm that spans channels",
            "chw": "Give it more channels or positions",
            "c": "Give it more channels",
        }
        raise InputError(
            f"{owner} would take each statistic from one value of an input of shape "
            f"{tuple(x.shape)}, and needs two or more. "
            f"{fixes.get(over, 'Give it more positions, or use fewer groups')}."
        )


def mean(x: Tensor, over: Over) -> Tensor:
    """Return the mean. That of no values is 0, which keeps NaN out of parameters' gradients."""
    return total(x, over) / (count(x, over) or 1)


def total(x: Tensor, over: Over) -> Tensor:
    if not isinstance(over, int):
        return x.sum(_axes(x, over), keepdim=True) if _axes(x, over) else x
    groups = total(x, "hw").unflatten(1, (over, x.size(1) // over))
    return groups.sum(2, keepdim=True).expand_as(groups).flatten(1, 2)


def centre(x: Tensor, over: Over) -> tuple[Tensor, Tensor]:
    """Return ``x - mean`` and the mean."""
    # The first mean is only an origin. The second mends its rounding, and carries the gradient.
    origin = mean(x.detach(), over)
    distance = x - origin
    shift = mean(distance, over)
    return distance - shift, origin + shift


def mean_square(x: Tensor, over: Over, *, unbiased: bool = False) -> Tensor:
    """Return ``sum(x²) / n``, or over ``n - 1``. Of a centred feature map, that is its variance."""
    return total(x * x, over) / ((count(x, over) - int(unbiased)) or 1)


def moments(x: Tensor, over: Over, *, unbiased: bool = False) -> tuple[Tensor, Tensor]:
    """Return the mean and the variance."""
    average = mean(x, over)
    return average, mean_square(x - average, over, unbiased=unbiased)


def standardize(x: Tensor, over: Over, eps: float, *, unbiased: bool = False) -> Tensor:
    """Return ``(x - mean) / sqrt(variance + eps)``."""
    centred, _ = centre(x, over)
    return centred * torch.rsqrt(mean_square(centred, over, unbiased=unbiased) + eps)


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    """Shape ``(channels,)`` or ``(batch, channels)`` to broadcast against ``x``, in its dtype."""
    return values.to(x.dtype).reshape(*values.shape, *[1] * (x.dim() - 2))


def affine(z: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Return ``weight * z + bias``, with one of each per channel."""
    return z * per_channel(weight, z) + per_channel(bias, z)


def _axes(x: Tensor, over: str) -> list[int]:
    positions = list(range(2, x.dim()))
    return {"nhw": [0, *positions], "hw": positions, "chw": [1, *positions], "c": [1]}[over]
