"""The steps that formulas are composed of, and the precision that they run in."""

import contextlib
from typing import Any

import torch
from torch import Tensor


def upcast(x: Tensor) -> Tensor:
    """Return ``x`` in float32, or as it is if it is wider. Never change the result in place."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def centre(x: Tensor) -> Tensor:
    """Return ``x - mean(x)``.

    Measuring from the first value is exact for a constant row, and spares the mean of a row far
    from zero a rounding error as large as the row's spread.
    """
    distance = x - x[..., :1].detach()
    return distance - distance.mean(-1, keepdim=True)


def inverse_rms(x: Tensor, eps: float | None) -> Tensor:
    """Return ``1 / sqrt(mean(x²) + eps)``. As in torch, None is the dtype's machine epsilon."""
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    return torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def affine(z: Tensor, weight: Tensor | None, bias: Tensor | None = None) -> Tensor:
    """Return ``weight * z + bias``, without whichever is missing."""
    y = z if weight is None else z * weight
    return y if bias is None else y + bias


def without_autocast(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)
