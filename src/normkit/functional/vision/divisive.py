"""Generalized divisive normalization, and its inverse.

``power`` is 2 for the usual form, whose divisor is a root, and 1 for the simplified one.
"""

from typing import Any

import torch
from torch import Tensor

from normkit.functional.precision import without_autocast

_SOLVED_AT_ONCE = 1 << 22  # entries of the matrices, which bounds the memory without gradients


def divisor(x: Tensor, beta: Tensor, gamma: Tensor, power: int) -> Tensor:
    """Return ``d``, where ``d_i ** power = beta_i + sum_j gamma_ij |x_j| ** power``."""
    with without_autocast(x):
        pooled = torch.nn.functional.linear(_raised(x, power).movedim(1, -1), gamma, beta)
    return _root(pooled.movedim(-1, 1), power)


def divisor_from_output(y: Tensor, beta: Tensor, gamma: Tensor, power: int) -> Tensor:
    """Return the same ``d`` from ``y = x / d``, and NaN where no ``x`` gives that ``y``.

    ``D = d ** power`` solves the linear system ``(I - gamma diag(|y| ** power)) D = beta``.
    """
    raised = _raised(y, power).movedim(1, -1)
    identity = torch.eye(len(beta), dtype=y.dtype, device=y.device)
    solutions = [
        torch.linalg.solve_ex(identity - gamma * rows[:, None], beta.expand_as(rows)[..., None])[0]
        for rows in raised.flatten(0, -2).split(max(1, _SOLVED_AT_ONCE // gamma.numel()))
    ]
    pooled = torch.cat(solutions).view(raised.shape).movedim(-1, 1)
    return _root(torch.where(pooled > 0, pooled, torch.nan), power)


def _raised(x: Tensor, power: int) -> Tensor:
    return x * x if power == 2 else x.abs()


def _root(pooled: Tensor, power: int) -> Tensor:
    return pooled.sqrt() if power == 2 else pooled


def lower_bound(values: Tensor, bound: float) -> Tensor:
    """Return ``max(values, bound)``. Below the bound, only a gradient that leads back up passes."""
    # torch.compile cannot trace a function that has a rule for forward mode.
    function = _LowerBound if torch.compiler.is_compiling() else _LowerBoundInBothModes
    return function.apply(values, bound)


class _LowerBound(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(values: Tensor, bound: float) -> Tensor:
        return values.clamp_min(bound)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, float], output: Tensor) -> None:
        ctx.within = inputs[0] >= inputs[1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * (ctx.within | (gradient < 0)), None


class _LowerBoundInBothModes(_LowerBound):
    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return tangent * ctx.within
