"""Relatives of RMSNorm that measure or scale a token differently."""

from __future__ import annotations  # torch 2.9 cannot compile an inner function's `A | B`

import torch
from torch import Tensor

from normkit.errors import OptionError
from normkit.functional.checks import check_arguments, check_groups, check_input, check_scalar
from normkit.functional.dispatch import Formula, evaluate
from normkit.functional.shortcut import evaluate_plan
from normkit.functional.statistics import affine, inverse_rms
from normkit.kernels import Kernel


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


def scale_norm(x: Tensor, weight: Tensor | float = 1.0, *, eps: float = 1e-5) -> Tensor:
    """Return ``weight * x / max(||x||, eps)``. The one ``weight`` is learned or a constant."""
    learned, constant = (weight, 0.0) if isinstance(weight, Tensor) else (None, weight)
    return evaluate_plan(_scale_norm, (constant, eps), x, learned)


def _scale_norm(
    x: Tensor, learned: Tensor | None, constant: float, eps: float
) -> tuple[Formula, Kernel]:
    check_input("scale_norm", x)
    if learned is not None:
        check_scalar("scale_norm", "weight", learned)

    def formula(x: Tensor, weight: Tensor | None) -> Tensor:
        # Flooring the square keeps every derivative finite at x = 0.
        length = x.square().sum(-1, keepdim=True).clamp_min(eps * eps).sqrt()
        return x / length * (constant if weight is None else weight)

    return formula, Kernel("scale_norm", (eps, 0.0), (constant, 0.0, 0.0))


def seed_norm(
    x: Tensor, weight: Tensor, alpha: Tensor, beta: Tensor, *, num_heads: int = 1, eps: float = 1e-6
) -> Tensor:
    """Return ``(weight + alpha * tanh(x · beta)) * x / rms(x)``, with one dot product a head."""
    return evaluate_plan(_seed_norm, (num_heads, eps), x, weight, alpha, beta)


def _seed_norm(
    x: Tensor, weight: Tensor, alpha: Tensor, beta: Tensor, num_heads: int, eps: float
) -> tuple[Formula, Kernel]:
    check_arguments("seed_norm", x, weight=weight, alpha=alpha, beta=beta)
    check_groups(x.size(-1), num_heads, "heads")

    def formula(x: Tensor, weight: Tensor, alpha: Tensor, beta: Tensor) -> Tensor:
        heads = (num_heads, x.size(-1) // num_heads)
        gate = (x * beta).unflatten(-1, heads).sum(-1, keepdim=True).tanh()
        gain = weight + (alpha.unflatten(-1, heads) * gate).flatten(-2)
        return x * inverse_rms(x, eps) * gain

    return formula, Kernel("seed_norm", (eps, num_heads))
