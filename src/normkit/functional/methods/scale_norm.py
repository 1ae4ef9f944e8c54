"""ScaleNorm, which FixNorm, FeatureNorm and nGPT use too."""

from __future__ import annotations  # torch 2.9 cannot compile an inner function's `A | B`

from torch import Tensor

from normkit.functional.checks import check_input, check_scalar
from normkit.functional.dispatch import Formula
from normkit.functional.shortcut import evaluate_plan
from normkit.kernels import Kernel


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
