"""RMSNorm: alone, after a residual add, and in its partial and compressed forms."""

from __future__ import annotations  # torch 2.9 cannot compile an inner function's `A | B`

import torch
from torch import Tensor

from normkit.errors import OptionError
from normkit.functional.checks import check_arguments, check_input
from normkit.functional.dispatch import evaluate
from normkit.functional.methods.layer_norm import Cast, _after_add, plan
from normkit.functional.shortcut import evaluate_plan
from normkit.functional.statistics import affine, inverse_rms


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float | None = 1e-6,
    zero_centered: bool = False,
    cast: Cast = "after_gain",
) -> Tensor:
    """Return ``weight * x / sqrt(mean(x²) + eps) + bias``.

    The options are those of :class:`normkit.nn.RMSNorm`.
    """
    return evaluate_plan(plan, ("rms_norm", eps, zero_centered, cast), x, weight, bias)


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float | None = 1e-6,
    zero_centered: bool = False,
    cast: Cast = "after_gain",
) -> tuple[Tensor, Tensor]:
    """Return ``rms_norm(x + residual)`` and ``x + residual``, in one pass over memory."""
    return _after_add(("rms_norm", eps, zero_centered, cast), x, residual, weight, bias)


def partial_rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    p: float = 0.0625,
    eps: float = 1e-6,
) -> Tensor:
    """Return ``weight * x / rms(x[..., :k]) + bias``, with ``k = int(p * dim)``."""
    check_arguments("partial_rms_norm", x, weight=weight, bias=bias)
    measured = measured_channels(x.size(-1), p)

    def formula(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        return affine(x * inverse_rms(x[..., :measured], eps), weight, bias)

    return evaluate(formula, x, weight, bias)


def measured_channels(dim: int, p: float) -> int:
    count = int(dim * p)
    if not 1 <= count <= dim:
        raise OptionError(
            f"Partial RMSNorm with p={p} would measure {count} of {dim} channels. "
            f"Choose p between 1/{dim} and 1."
        )
    return count


def crms_norm(x: Tensor, *, eps: float = 1e-5) -> Tensor:
    """Return ``x / sqrt((sum(x²) + sum(x)²) / (dim + 1) + eps)``."""
    check_input("crms_norm", x)

    def formula(x: Tensor) -> Tensor:
        squares = x.square().sum(-1, keepdim=True) + x.sum(-1, keepdim=True).square()
        return x * torch.rsqrt(squares / (x.size(-1) + 1) + eps)

    return evaluate(formula, x)
