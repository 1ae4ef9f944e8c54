"""LayerNorm: alone, after a residual add, and in a form that is safe in float16."""

from __future__ import annotations  # torch 2.9 cannot compile an inner function's `A | B`

import math
from typing import Literal

import torch
from torch import Tensor

from normkit.errors import InputError, unknown
from normkit.functional.backend import current_backend, fall_back
from normkit.functional.checks import check_arguments, check_input
from normkit.functional.dispatch import Formula, add_and_evaluate
from normkit.functional.shortcut import evaluate_plan, shortcut
from normkit.functional.statistics import affine, centre, inverse_rms
from normkit.kernels import FLOAT32, TYPE_CODES, Kernel

Cast = Literal["after_gain", "before_gain"]
CASTS: tuple[Cast, ...] = ("after_gain", "before_gain")


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    zero_centered: bool = False,
    cast: Cast = "after_gain",
) -> Tensor:
    """Return ``weight * c / sqrt(mean(c²) + eps) + bias``, with ``c = x - mean(x)``.

    The options are those of :class:`normkit.nn.LayerNorm`.
    """
    return evaluate_plan(plan, ("layer_norm", eps, zero_centered, cast), x, weight, bias)


def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    zero_centered: bool = False,
    cast: Cast = "after_gain",
) -> tuple[Tensor, Tensor]:
    """Return ``layer_norm(x + residual)`` and ``x + residual``, in one pass over memory."""
    return _after_add(("layer_norm", eps, zero_centered, cast), x, residual, weight, bias)


def _after_add(
    options: tuple[str, float | None, bool, Cast],
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
) -> tuple[Tensor, Tensor]:
    check_input(options[0], residual)
    if both := shortcut(plan, options, x, (weight, bias), residual):
        return both
    formula, kernel = plan(x, weight, bias, *options, residual)
    return add_and_evaluate(formula, x, residual, weight, bias, kernel=kernel)


def check_residual(owner: str, x: Tensor, residual: Tensor) -> None:
    check_input(owner, residual)
    if residual.shape != x.shape:
        raise InputError(
            f"{owner} got an input of shape {tuple(x.shape)} and a residual of shape "
            f"{tuple(residual.shape)}. They must be equal; to broadcast, add them yourself."
        )


def plan(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    name: str,
    eps: float | None,
    zero_centered: bool,
    cast: Cast,
    residual: Tensor | None = None,
) -> tuple[Formula, Kernel]:
    """Check a call of ``"layer_norm"`` or ``"rms_norm"``, and return its formula and kernel."""
    check_arguments(name, x, weight=weight, bias=bias)
    if cast not in CASTS:
        raise unknown("cast", cast, CASTS)
    dtype = x.dtype
    if residual is not None:
        check_residual(name, x, residual)
        dtype = torch.promote_types(dtype, residual.dtype)
    floor = torch.finfo(torch.promote_types(dtype, torch.float32)).eps if eps is None else eps

    def formula(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        c = centre(x) if name == "layer_norm" else x
        z = c * inverse_rms(c, floor)
        if cast == "before_gain":
            z = z.to(dtype).to(z.dtype)
        return affine(z, 1 + weight if zero_centered and weight is not None else weight, bias)

    if name == "rms_norm" and weight is None and bias is None:
        return formula, Kernel("weightless_rms_norm", (floor, 0.0))
    rounding, result_type = FLOAT32, dtype
    if cast == "before_gain":
        rounding = TYPE_CODES.get(dtype, FLOAT32)
        result_type = dtype if weight is None else torch.promote_types(dtype, weight.dtype)
    offset = 1.0 if zero_centered or weight is None else 0.0
    return formula, Kernel(name, (floor, rounding), (offset, 0.0, 0.0), result_type)


_LARGEST, _SMALLEST = torch.finfo(torch.float16).max, torch.finfo(torch.float16).tiny


def fp16_layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, eps: float = 1e-5
) -> Tensor:
    """Return LayerNorm, computed in ``x``'s own type with no value beyond float16's range.

    LayerNorm is unchanged if the centred token ``c`` is divided by any ``D`` and eps by ``D²``.
    A zero-sum vector has ``sum(c²) <= sum(|c|)² / 2``, so ``D = sum(|c|) / sqrt(65504)`` holds
    the sum of squares to half of float16's range. The bound is for the forward pass: train in a
    wider type.
    """
    check_arguments("fp16_layer_norm", x, weight=weight, bias=bias)
    fall_back("this method has no kernel", current_backend())
    dim = x.size(-1)

    # The sums that find the mean and D can overflow too. A power of two shrinks x exactly.
    peak = x.detach().abs().amax(-1, keepdim=True)
    excess = peak.clamp_min(_SMALLEST).log2() + math.log2(4 * dim / _LARGEST)
    shrink = torch.exp2(-excess.clamp_min(0).ceil())
    x = x * shrink

    # Held within the row's range, a rounded mean is exact for a constant row. A second pass
    # removes what rounding left in any other.
    values = x.detach()
    rough_mean = values.sum(-1, keepdim=True) / dim
    c = x - rough_mean.clamp(values.amin(-1, keepdim=True), values.amax(-1, keepdim=True))
    c = c - c.sum(-1, keepdim=True) / dim

    root_eps = shrink * math.sqrt(eps * dim)
    divisor = c.detach().abs().sum(-1, keepdim=True) / math.sqrt(_LARGEST)
    divisor = divisor.maximum(root_eps).clamp_min(_SMALLEST)
    u = c / divisor
    squares = (u * u).sum(-1, keepdim=True) + (root_eps / divisor) ** 2
    z = u * (math.sqrt(dim) / squares.clamp_min(_SMALLEST).sqrt())
    return affine(z, weight, bias).to(x.dtype).contiguous()
