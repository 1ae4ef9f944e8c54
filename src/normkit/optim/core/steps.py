"""The steps that optimizers are composed of. Those that end in ``_`` work in place."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

State = dict[str, Any]
Group = dict[str, Any]


def as_matrix(x: Tensor) -> Tensor:
    """View ``x`` as ``(its first axis, the rest)``; a vector or scalar is one row."""
    return x.flatten(1) if x.dim() > 1 else x.reshape(1, -1)


def lengths(x: Tensor, axis: int | None = 1) -> Tensor:
    """Return the Euclidean length of each row, each column (0), or all of ``x`` (None)."""
    if axis == 1:
        return torch.linalg.vector_norm(x, dim=1, keepdim=True)
    # On a CPU vector_norm is slow down columns, and drifts by 1e-3 over a large tensor.
    return x.square().sum(axis, keepdim=axis is not None).sqrt()


def row_dots(x: Tensor, y: Tensor) -> Tensor:
    """Return the dot product of each pair of rows, as a column."""
    return (x.unsqueeze(1) @ y.unsqueeze(1).mT).squeeze(1)  # x * y would fill a whole matrix


def ratio(top: Tensor, bottom: Tensor, otherwise: float = 0.0) -> Tensor:
    """Return ``top / bottom``, or ``otherwise`` where ``bottom`` is zero."""
    return torch.where(bottom == 0, otherwise, top / bottom)


def unit_rms_(x: Tensor, axis: int | None, eps: float) -> Tensor:
    """Scale each row (1), each column (0) or all of ``x`` (None) to a root mean square of 1."""
    size = x.numel() if axis is None else x.size(axis)
    return x.mul_(math.sqrt(size) / lengths(x, axis).clamp_min(eps))


def svd(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the thin SVD. A diverged run goes on to NaN, as under Adam, and does not raise."""
    return torch.linalg.svd(x.nan_to_num(0.0, 0.0, 0.0), full_matrices=False)


def newton_schulz(x: Tensor, steps: int, a: float, b: float, c: float = 0.0) -> Tensor:
    """Map each singular value by ``a s + b s³ + c s⁵``, ``steps`` times."""
    if x.size(0) > x.size(1):
        return newton_schulz(x.T, steps, a, b, c).T
    for _ in range(steps):
        gram = x @ x.T
        factor = torch.addmm(gram, gram, gram, beta=b, alpha=c) if c else gram.mul_(b)
        x = torch.addmm(x, factor, x, beta=a)
    return x


def count(state: State) -> int:
    """Count a step, from 1. The number stays on the host, so that reading it costs nothing."""
    state["step"] = state.get("step", 0) + 1
    return state["step"]


def buffer(state: State, name: str, like: Tensor) -> Tensor:
    """Return a tensor of the state, which starts at zero."""
    if name not in state:
        state[name] = torch.zeros_like(like, memory_format=torch.contiguous_format)
    return state[name]


def average(state: State, name: str, x: Tensor, beta: float) -> Tensor:
    """Move a running average towards ``x``, and return it."""
    return buffer(state, name, x).lerp_(x, 1 - beta)


def root_average_square(state: State, name: str, x: Tensor, beta: float) -> Tensor:
    """Move a running average towards ``x²``, and return its root as a new tensor."""
    return buffer(state, name, x).mul_(beta).addcmul_(x, x, value=1 - beta).sqrt()


def adam_direction(state: State, x: Tensor, group: Group, prefix: str = "") -> Tensor:
    """Update both moments of ``x``, and return ``mean / (sqrt(square) + eps)``, uncorrected."""
    mean = average(state, f"{prefix}exp_avg", x, group["betas"][0])
    root = root_average_square(state, f"{prefix}exp_avg_sq", x, group["betas"][1])
    return torch.div(mean, root.add_(group["eps"]), out=root)


def corrected_rate(group: Group, step: int) -> float:
    """Return the learning rate times both of Adam's bias corrections."""
    beta1, beta2 = group["betas"]
    return group["lr"] * math.sqrt(1 - beta2**step) / (1 - beta1**step)


def decay_(weight: Tensor, amount: float) -> Tensor:
    return weight.mul_(1 - amount) if amount else weight


def adamw_(weight: Tensor, gradient: Tensor, state: State, group: Group) -> None:
    """Take the step of ``torch.optim.AdamW``."""
    step = count(state)
    eps = group["eps"] * math.sqrt(1 - group["betas"][1] ** step)  # torch corrects, then adds eps
    direction = adam_direction(state, gradient, group | {"eps": eps})
    decay_(weight, group["lr"] * group["weight_decay"])
    weight.sub_(direction, alpha=corrected_rate(group, step))


def late_decay_step_(weight: Tensor, direction: Tensor, group: Group, step: int) -> None:
    """Step and then decay, as the AdamW of transformers did, on which GaLore's heirs build."""
    weight.sub_(direction, alpha=corrected_rate(group, step))
    decay_(weight, group["lr"] * group["weight_decay"])


class Basis(NamedTuple):
    """Singular vectors of a matrix's shorter side, as columns."""

    vectors: Tensor
    on_right: bool

    def into(self, x: Tensor) -> Tensor:
        return x @ self.vectors if self.on_right else self.vectors.T @ x

    def back(self, x: Tensor) -> Tensor:
        return x @ self.vectors.T if self.on_right else self.vectors @ x


def singular_basis(state: State, x: Tensor, gap: int, rank: int | None = None) -> Basis:
    """Return the state's basis, renewed from ``x`` at the first step and then every ``gap``.

    A zero matrix has no singular vectors of its own, so the basis stays. Until there is a first
    one, as ahead of a layer that starts at zero, the steps do not count.
    """
    on_right = x.size(0) >= x.size(1)
    if (state["step"] - 1) % gap == 0:
        if x.is_meta or x.any():  # an SVD waits for the device in any case
            left, _, right = svd(x)
            vectors = (right.T if on_right else left)[:, :rank]
            state["basis"] = vectors.clone(memory_format=torch.contiguous_format)
        elif state["step"] == 1:
            size = min(x.shape)
            state["step"], state["basis"] = 0, x.new_zeros(size, min(rank or size, size))
    return Basis(state["basis"], on_right)
