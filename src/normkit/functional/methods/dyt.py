"""Bounded curves that stand in for a norm."""

from __future__ import annotations  # torch 2.9 cannot compile an inner function's `A | B`

import torch
from torch import Tensor

from normkit.errors import InputError
from normkit.functional.checks import check_arguments, check_scalar
from normkit.functional.dispatch import Formula
from normkit.functional.shortcut import evaluate_plan
from normkit.functional.statistics import affine, inverse_rms
from normkit.kernels import Kernel


def dyt(
    x: Tensor, alpha: Tensor, weight: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    """Return ``weight * tanh(alpha * x) + bias``."""
    return evaluate_plan(_dyt, (), x, weight, bias, alpha)


def _dyt(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, alpha: Tensor
) -> tuple[Formula, Kernel]:
    check_arguments("dyt", x, weight=weight, bias=bias)
    check_scalar("dyt", "alpha", alpha)

    def formula(x: Tensor, weight: Tensor | None, bias: Tensor | None, alpha: Tensor) -> Tensor:
        return affine(torch.tanh(alpha * x), weight, bias)

    return formula, _kernel("dyt", weight)


def eln(
    x: Tensor,
    beta: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
) -> Tensor:
    """Return ``weight * x / sqrt(beta + x² + eps) + bias``."""
    return evaluate_plan(_eln, (eps,), x, weight, bias, beta)


def _eln(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, beta: Tensor, eps: float
) -> tuple[Formula, Kernel]:
    check_arguments("eln", x, weight=weight, bias=bias)
    check_scalar("eln", "beta", beta)

    def formula(x: Tensor, weight: Tensor | None, bias: Tensor | None, beta: Tensor) -> Tensor:
        return affine(x * torch.rsqrt(beta + eps + x.square()), weight, bias)

    return formula, _kernel("eln", weight, eps)


def bhyt(
    x: Tensor,
    lam: Tensor,
    weight: Tensor | None = None,
    *,
    kappa: float = 10.0,
    eps: float = 1e-6,
    mean_square: Tensor | None = None,
) -> Tensor:
    """Return ``weight * tanh(lam * x / (kappa * rms(x)))``.

    ``mean_square``, of shape ``(..., 1)``, stands in for that of ``x``.
    """
    if mean_square is None:
        return evaluate_plan(_bhyt, (kappa, eps), x, weight, lam)
    _bhyt(x, weight, lam, kappa, eps)  # for its checks
    if mean_square.shape != (*x.shape[:-1], 1):
        raise InputError(
            f"bhyt needs one mean_square a token, of shape {(*x.shape[:-1], 1)}, but got "
            f"{tuple(mean_square.shape)}."
        )
    return dyt(x * torch.rsqrt(mean_square + eps), lam / kappa, weight).to(x.dtype)


def _bhyt(
    x: Tensor, weight: Tensor | None, lam: Tensor, kappa: float, eps: float
) -> tuple[Formula, Kernel]:
    check_arguments("bhyt", x, weight=weight)
    check_scalar("bhyt", "lam", lam)

    def formula(x: Tensor, weight: Tensor | None, lam: Tensor) -> Tensor:
        return affine(torch.tanh(x * (lam / kappa * inverse_rms(x, eps))), weight)

    return formula, _kernel("bhyt", weight, eps, kappa)


def _kernel(name: str, weight: Tensor | None, eps: float = 0.0, other: float = 0.0) -> Kernel:
    return Kernel(name, (eps, other), (1.0 if weight is None else 0.0, 0.0, 0.0))
