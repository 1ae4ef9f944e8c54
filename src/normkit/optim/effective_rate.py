"""The rate at which a scale-invariant weight turns: reading it, and holding it."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn, optim

from normkit._options import check_int
from normkit.errors import OptionError
from normkit.functional.ranks import gathered
from normkit.functional.statistics import upcast
from normkit.optim.adamp import SGDP
from normkit.optim.auon import AuON
from normkit.optim.checks import distinct_tensors, innermost
from normkit.optim.core.base import RuleOptimizer
from normkit.optim.core.steps import Group, as_matrix, lengths, ratio
from normkit.optim.shards import own_part, refuse_flattened

_KEY = "normalize_and_project"

# Their steps do not grow with the gradient.
_ADAPTIVE = (optim.Adam, optim.AdamW, optim.NAdam, optim.Adamax, optim.RMSprop, optim.Muon)


@torch.no_grad()
def effective_lr(
    model: nn.Module, optimizer: optim.Optimizer, *, per_row: bool = False, power: int | None = None
) -> dict[str, Any]:
    """Return the effective learning rate of each matrix that the optimizer trains, by name.

    If a norm follows a weight, only its direction matters, and the direction learns at
    ``lr / ‖W‖²`` under SGD and ``lr / ‖W‖`` under Adam and its kin. For a weight that no norm
    follows, the figure is merely the rate against the weight's size. A method's ``scale`` counts as
    part of ``lr``. Compare figures across layers and steps, not across optimizers.

    From "L2 Regularization versus Batch and Weight Normalization" (2017), by its abstract. Checked
    against the angle by which rescaled weights turn.

    Args:
        model: It gives the names.
        optimizer: Its current rates count.
        per_row: Give a list, with a figure for each output channel, as suits a weight before a
            BatchNorm. Otherwise one figure for the matrix, as suits one before a LayerNorm.
        power: That of ``‖W‖``, for an optimizer that is not known.

    Example:
        >>> layer = nn.Linear(4, 4, bias=False)
        >>> _ = nn.init.ones_(layer.weight)
        >>> effective_lr(layer, torch.optim.SGD(layer.parameters(), lr=1.0))
        {'weight': 0.0625}
    """
    if not isinstance(model, nn.Module):
        raise OptionError(f"effective_lr takes the model first, but got {type(model).__name__}.")
    optimizer = innermost(optimizer)
    groups = {p: group for group in optimizer.param_groups for p in group["params"]}
    rates = {}
    for name, weight in model.named_parameters():
        refuse_flattened("effective_lr", weight)
        if weight.dim() > 1 and (group := groups.get(weight)) is not None:
            exponent = (
                _power(optimizer, weight, group) if power is None else check_int("power", power)
            )
            length = lengths(as_matrix(upcast(gathered(weight))), 1 if per_row else None)
            rate = _rate(optimizer, weight, group) / length**exponent
            rates[name] = rate.flatten().tolist() if per_row else rate.item()
    return rates


def _rate(optimizer: optim.Optimizer, weight: Tensor, group: Group) -> float:
    if not isinstance(optimizer, RuleOptimizer):
        return float(group["lr"])
    return group["lr"] * group.get("scale" if optimizer._takes(weight, group) else "adamw_scale", 1)


def _power(optimizer: optim.Optimizer, weight: Tensor, group: Group) -> int:
    if isinstance(optimizer, AuON) and optimizer._takes(weight, group):
        return 2 if group["normalize"] is False and not group["ns_steps"] else 1
    if isinstance(optimizer, optim.SGD | SGDP):
        return 2
    if isinstance(optimizer, (RuleOptimizer, *_ADAPTIVE)):
        return 1
    raise OptionError(
        f"effective_lr does not know {type(optimizer).__name__}. Pass power=2 if its step grows "
        "with the gradient, as SGD's does, or power=1 if not, as with Adam."
    )


class NormalizeAndProject:
    """Hold weights at the length that they have now, and with it their effective learning rate.

    After every ``every``-th step of the optimizer, ``W ← W radius / ‖W‖``. List only weights whose
    scale a following norm removes, and never the output layer, or the model's function changes.
    The rate then no longer decays by itself, so a schedule is usually needed.

    The radii and the count of steps are saved and loaded with the optimizer's state dict, and also
    by this object's own.

    From "Normalization and effective learning rates in reinforcement learning" (2024), by its
    abstract and secondary sources. Checked for lengths and outputs that stay as they were.

    Args:
        optimizer: Any optimizer.
        weights: Each keeps its length as a whole, not row by row.
        affine: Pairs ``(gain, bias)`` of norms, each scaled by one factor to keep their joint
            length. That keeps the function only before a ReLU, a linear map and another norm.
        every: Steps between projections.

    Example:
        >>> weight = torch.tensor([[3.0, 4.0]])
        >>> optimizer = torch.optim.SGD([weight], lr=1.0)
        >>> projection = NormalizeAndProject(optimizer, [weight])
        >>> weight.grad = torch.tensor([[3.0, -6.0]])
        >>> optimizer.step()
        >>> weight.tolist()
        [[0.0, 5.0]]
    """

    def __init__(
        self,
        optimizer: optim.Optimizer,
        weights: Tensor | Iterable[Tensor],
        affine: Iterable[Sequence[Tensor | None]] = (),
        every: int = 1,
    ) -> None:
        optimizer = innermost(optimizer)
        self.every, self.step = check_int("every", every), 0
        self._units = [[weight] for weight in distinct_tensors("weights", weights)]
        for pair in affine:
            if not isinstance(pair, tuple | list):
                raise OptionError("affine must be pairs, such as [(norm.weight, norm.bias)].")
            self._units.append(distinct_tensors("affine", (x for x in pair if x is not None)))
        if not self._units or not all(self._units):
            raise OptionError("There is nothing to project. Pass weights that a norm follows.")
        if any(x.grad_fn and not x._is_view() for unit in self._units for x in unit):
            raise OptionError(
                "A weight is computed from other tensors, as a parametrized one is, so scaling it "
                "would have no effect. Pass the parameters that the optimizer steps."
            )
        self.radius = [_joint_length(unit) for unit in self._units]
        if not all(0 < radius < torch.inf for radius in self.radius):
            raise OptionError(
                "A weight's length is zero or not finite, and it would be held there. Initialize "
                "it first, or leave it out."
            )
        self._handles = [
            optimizer.register_step_post_hook(self._after_step),
            optimizer.register_state_dict_post_hook(self._save_with_optimizer),
            optimizer.register_load_state_dict_pre_hook(self._load_with_optimizer),
        ]

    @torch.no_grad()
    def _after_step(self, *_: Any) -> None:
        self.step += 1
        if self.step % self.every == 0:
            for unit, radius in zip(self._units, self.radius, strict=True):
                length = _joint_length(unit)
                factor = ratio(radius.to(length), length, otherwise=1.0)
                for x in unit:
                    part = own_part(x, x)
                    part.copy_(upcast(part) * factor)

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.step, "radius": list(self.radius)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if len(state_dict["radius"]) != len(self.radius):
            raise OptionError(
                f"The state has {len(state_dict['radius'])} radii, but {len(self.radius)} weights "
                "and pairs are projected. List the same ones as when it was saved."
            )
        pairs = zip(state_dict["radius"], self.radius, strict=True)
        self.step, self.radius = state_dict["step"], [new.to(old, copy=True) for new, old in pairs]

    def _save_with_optimizer(self, _: optim.Optimizer, saved: dict[str, Any]) -> None:
        saved.setdefault(_KEY, []).append(self.state_dict())

    def _load_with_optimizer(self, _: optim.Optimizer, saved: dict[str, Any]) -> None:
        if saved.get(_KEY):  # each projection on the optimizer takes its own, in order
            own, *saved[_KEY] = saved[_KEY]
            self.load_state_dict(own)

    def remove(self) -> None:
        """Stop projecting."""
        for handle in self._handles:
            handle.remove()


def _joint_length(tensors: Sequence[Tensor]) -> Tensor:
    for x in tensors:
        refuse_flattened("NormalizeAndProject", x)
    return lengths(
        torch.stack([gathered(lengths(upcast(x.detach()), None)) for x in tensors]), None
    )
