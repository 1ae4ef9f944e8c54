"""Adam in the basis of a matrix's singular vectors: all of them, or the first few."""

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from normkit.catalog import Recipe, register
from normkit.errors import InputError
from normkit.functional.ranks import gathered
from normkit.optim.core.base import RuleOptimizer
from normkit.optim.core.steps import (
    Group,
    State,
    adam_direction,
    as_matrix,
    average,
    count,
    late_decay_step_,
    lengths,
    ratio,
    root_average_square,
    row_dots,
    singular_basis,
)


class _Subspace(RuleOptimizer):
    def _fallback_(self, weight: Tensor, gradient: Tensor, state: State, group: Group) -> None:
        late_decay_step_(weight, adam_direction(state, gradient, group), group, count(state))


@register(
    "conda",
    family="optimizer",
    paper="arXiv:2509.24218",
    checked_against="the authors' code",
    learning_rates=(0.01, 0.03, 0.1),
    recipe=lambda width: Recipe(
        {"optimizer": {"scale": 0.25}},
        note="Matrices step at 0.25 of the rate, and the rest by AdamW.",
    ),
)
class Conda(_Subspace):
    """Column-normalized Adam, whose second moment lives in the momentum's singular basis.

    With ``Q`` the singular vectors of the momentum ``M`` on its shorter side, renewed every
    ``update_proj_gap`` steps, the step is ``scale Q (QᵀM / (sqrt(V) + eps))``, where ``V``
    averages ``(QᵀG)²``. Vectors, and groups with ``matrix=False``, take AdamW without ``scale``.
    As in the authors' code, all decay comes after the step.

    From "Conda: Column-Normalized Adam for Training Large Language Models Faster" (2025). The
    authors' code is plain Adam unless each group asks for the method.

    Example:
        >>> Conda(normkit.param_groups(normkit.lab.GPT(blocks=1)), lr=0.01, scale=0.25).step()
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        update_proj_gap: int = 2000,
        scale: float = 1.0,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            update_proj_gap=update_proj_gap,
            scale=scale,
            matrix=True,
        )

    def _update_(self, weight: Tensor, gradient: Tensor, state: State, group: Group) -> None:
        step, gradient, (beta1, beta2) = count(state), as_matrix(gradient), group["betas"]
        mean = average(state, "exp_avg", gradient, beta1)
        basis = singular_basis(state, mean, group["update_proj_gap"])
        root = root_average_square(state, "exp_avg_sq", basis.into(gradient), beta2)
        direction = basis.back(basis.into(mean).div_(root.add_(group["eps"])))
        late_decay_step_(as_matrix(weight), direction.mul_(group["scale"]), group, step)


@register(
    "gradnormlorp",
    family="optimizer",
    paper="arXiv:2412.19616",
    checked_against="torch's weight normalization, stepped by the authors' low-rank AdamW",
    learning_rates=(0.003, 0.01, 0.03),
    recipe=lambda width: Recipe(note="Rank 8 for matrices, and AdamW for the rest."),
)
class GradNormLoRP(_Subspace):
    """Adam on weight-normalized rows, with moments of low rank for their directions.

    Each row is ``g V / ‖V‖``. ``g`` takes AdamW. ``V`` takes AdamW times ``scale`` within the top
    ``rank`` singular vectors of its gradient, which are renewed every ``update_proj_gap`` steps.
    Vectors, and groups with ``matrix=False``, take AdamW. All decay comes after the step.

    The state holds each row's length, so a matrix must not be rescaled from outside once it has
    taken a step. A row of zeros has no direction, and is refused.

    From "Gradient Weight-normalized Low-rank Projection for Efficient LLM Training" (2024). The
    released optimizer forgets ``g`` at every step and leaves a term out of the gradient of ``V``.
    This is the repaired method.

    Example:
        >>> layer = torch.nn.Linear(32, 64)
        >>> layer(torch.randn(8, 32)).square().sum().backward()
        >>> optimizer = GradNormLoRP(layer.parameters(), rank=4)
        >>> optimizer.step()
        >>> optimizer.state[layer.weight]["exp_avg"].shape
        torch.Size([64, 4])
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0,
        rank: int = 8,
        update_proj_gap: int = 200,
        scale: float = 1.0,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            rank=rank,
            update_proj_gap=update_proj_gap,
            scale=scale,
            matrix=True,
        )

    def _check_parameter(self, parameter: Tensor, gradient: Tensor, group: Group) -> None:
        super()._check_parameter(parameter, gradient, group)
        is_first = self._takes(parameter, group) and not self.state.get(parameter)
        if is_first and not as_matrix(gathered(parameter)).any(1).all():
            raise InputError(
                f"GradNormLoRP splits each row into a length and a direction, but a weight of "
                f"shape {tuple(parameter.shape)} has a row of zeros, as LoRA's B has at the start. "
                "Put it in a group with matrix=False. No parameter was changed."
            )

    def _update_(self, weight: Tensor, gradient: Tensor, state: State, group: Group) -> None:
        step, weight, gradient = count(state), as_matrix(weight), as_matrix(gradient)
        length = lengths(weight)
        magnitude = state.setdefault("magnitude", length.clone())
        direction_norm = state.setdefault("direction_norm", length)
        # W / g, but of length 1 even if W has since been rounded to bfloat16.
        unit = weight.mul_(ratio(magnitude.sign(), length))
        d_magnitude = row_dots(gradient, unit)
        d_direction = torch.addcmul(gradient, d_magnitude, unit, value=-1)
        d_direction.mul_(ratio(magnitude, direction_norm))

        basis = singular_basis(state, d_direction, group["update_proj_gap"], group["rank"])
        update = basis.back(adam_direction(state, basis.into(d_direction), group) * group["scale"])
        direction = unit.mul_(direction_norm)
        late_decay_step_(direction, update, group, step)
        update = adam_direction(state, d_magnitude, group, prefix="magnitude_")
        late_decay_step_(magnitude, update, group, step)
        direction.mul_(ratio(magnitude, direction_norm.copy_(lengths(direction))))
