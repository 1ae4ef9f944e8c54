"""SeeDNorm: self-rescaled dynamic normalization."""

from __future__ import annotations  # torch 2.9 cannot compile an inner function's `A | B`

from torch import Tensor

from normkit.functional.checks import check_arguments, check_groups
from normkit.functional.dispatch import Formula
from normkit.functional.shortcut import evaluate_plan
from normkit.functional.statistics import inverse_rms
from normkit.kernels import Kernel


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
