"""What all the optimizers share, so that each holds only its paper's rule."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from normkit.functional.precision import without_autocast
from normkit.functional.ranks import gathered, is_sharded
from normkit.functional.statistics import upcast
from normkit.optim import shards
from normkit.optim.checks import CHECKS, Check, check_gradient
from normkit.optim.core.steps import Group, State, adamw_

Rule = Callable[[Tensor, Tensor, State, Group], None]


class RuleOptimizer(Optimizer):
    """Applies :meth:`_update_` to each parameter that has a gradient.

    The rule sees whole, contiguous tensors in float32 or wider, whatever the parameter's type,
    layout and sharding. It changes the weight and the state in place, and never the gradient.
    """

    _checks: ClassVar[Mapping[str, Check]] = CHECKS

    def __init__(self, params: ParamsT, **defaults: Any) -> None:
        self.defaults = defaults
        super().__init__(params, self._checked({}))

    def _update_(self, weight: Tensor, gradient: Tensor, state: State, group: Group) -> None:
        raise NotImplementedError

    def _fallback_(self, weight: Tensor, gradient: Tensor, state: State, group: Group) -> None:
        """Step a tensor that the method leaves out. It is elementwise, so it may see a shard."""
        adamw_(weight, gradient, state, group)

    def _takes(self, parameter: Tensor, group: Group) -> bool:
        """Whether the method applies. One that leaves tensors out has the option ``matrix``."""
        return "matrix" not in self.defaults or (group["matrix"] and parameter.dim() > 1)

    def _check_parameter(self, parameter: Tensor, gradient: Tensor, group: Group) -> None:
        check_gradient(type(self).__name__, parameter, gradient)

    def _checked(self, group: Group) -> Group:
        """Return a group's options as plain Python values, with the defaults filled in."""
        options = self.defaults | group
        names = (name for name in self.defaults if name in self._checks)
        return {name: self._checks[name](name, options[name]) for name in names}

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group | self._checked(param_group))

    def _with_gradients(self) -> Iterator[tuple[Tensor, Tensor, Group]]:
        for group in self.param_groups:
            options = self._checked(group)  # a scheduler or the user may have changed them
            for parameter in group["params"]:
                if parameter.grad is not None and parameter.numel():
                    yield parameter, parameter.grad, options

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step, and return the closure's loss. A refusal changes nothing."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        jobs = list(self._with_gradients())
        for job in jobs:
            self._check_parameter(*job)
        for parameter, gradient, group in jobs:
            state, takes = self.state.get(parameter, {}), self._takes(parameter, group)
            rule = self._update_ if takes else self._fallback_
            with without_autocast(parameter):
                if is_sharded(parameter):
                    _apply_sharded(rule, parameter, gradient, state, group, needs_whole=takes)
                else:
                    _apply(rule, parameter, gradient, state, group)
            if state:
                self.state[parameter] = state
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state, which stays in float32 where torch would round it to a weight's type."""
        groups = self.param_groups
        super().load_state_dict(state_dict)
        for before, group, saved in zip(
            groups, self.param_groups, state_dict["param_groups"], strict=True
        ):
            for name in self.defaults.keys() & before.keys():
                group.setdefault(name, before[name])
            for parameter, key in zip(group["params"], saved["params"], strict=True):
                dtype = torch.promote_types(parameter.dtype, torch.float32)
                for name, value in state_dict["state"].get(key, {}).items():
                    self.state[parameter][name] = (
                        int(value)
                        if name == "step"
                        else value.to(parameter.device, dtype, copy=True)
                    )


def _apply(rule: Rule, weight: Tensor, gradient: Tensor, state: State, group: Group) -> None:
    working = upcast(weight).contiguous()
    rule(working, gradient.to(working.dtype).contiguous(), state, group)
    if working is not weight:
        weight.copy_(working)


def _apply_sharded(
    rule: Rule, parameter: Tensor, gradient: Tensor, state: State, group: Group, needs_whole: bool
) -> None:
    """Run a rule on a DTensor. Between steps, state of the weight's shape is sharded like it."""

    def unpack(x: Any) -> Tensor:
        return gathered(x) if needs_whole else shards.own_part(x, parameter)

    pack = shards.split if needs_whole else shards.joined
    weight, plain = unpack(parameter), {name: unpack(value) for name, value in state.items()}
    _apply(rule, weight, unpack(gradient), plain, group)
    parameter.copy_(pack(weight, parameter))
    for name, value in plain.items():
        is_like_weight = isinstance(value, Tensor) and value.shape == weight.shape
        state[name] = pack(value, parameter) if is_like_weight else value
