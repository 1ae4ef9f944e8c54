"""Refusing bad hyper-parameters and gradients. A name means the same in every optimizer."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from normkit._options import check_bool, check_float, check_fraction, check_int
from normkit.errors import InputError, OptionError
from normkit.optim.shards import refuse_flattened

Check = Callable[[str, Any], Any]


def _rate(name: str, value: Any) -> float:
    # A schedule that ends at zero, such as LinearLR's, can round to just below it.
    return 0.0 if -1e-12 < check_float(name, value) < 0 else check_float(name, value, at_least=0)


def _decay_rate(name: str, value: Any) -> float:
    if check_float(name, value, at_least=0) >= 1:
        raise OptionError(f"{name} must be below 1, or the average never moves, but got {value!r}.")
    return float(value)


def _betas(name: str, value: Any) -> tuple[float, ...]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise OptionError(f"{name} must be two numbers, such as (0.9, 0.999), but got {value!r}.")
    return tuple(_decay_rate(f"{name}[{index}]", beta) for index, beta in enumerate(value))


def _or_none(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


CHECKS: dict[str, Check] = {
    **dict.fromkeys(("weight_decay", "delta", "wd_ratio"), partial(check_float, at_least=0)),
    **dict.fromkeys(("eps", "scale", "gamma"), partial(check_float, above=0)),
    **dict.fromkeys(("iterations", "rank", "update_proj_gap"), check_int),
    **dict.fromkeys(("matrix", "nesterov", "center", "adjust_lr"), check_bool),
    **dict.fromkeys(("betas", "adamw_betas"), _betas),
    "lr": _rate,
    "momentum": _decay_rate,
    "dampening": check_fraction,
    "ns_steps": partial(check_int, at_least=0),
    "normalize": _or_none(check_bool),
    "adamw_scale": _or_none(partial(check_float, above=0)),
}


def check_gradient(owner: str, parameter: Tensor, gradient: Tensor) -> None:
    refuse_flattened(owner, parameter)
    if gradient.layout != torch.strided:
        raise InputError(
            f"{owner} needs dense gradients, but that of a parameter of shape "
            f"{tuple(parameter.shape)} is sparse. Build the embedding with sparse=False, or give "
            "it to torch.optim.SparseAdam. No parameter was changed."
        )
    if not parameter.is_floating_point():
        raise InputError(
            f"{owner} is defined for real parameters, but one of shape {tuple(parameter.shape)} is "
            f"{parameter.dtype}. Store it as torch.view_as_real gives it. No parameter was changed."
        )


def innermost(optimizer: Optimizer) -> Optimizer:
    """Return the optimizer inside accelerate's wrapper, on which hooks do not run."""
    if not isinstance(optimizer, Optimizer):
        raise OptionError(f"This needs a torch optimizer, but got {type(optimizer).__name__}.")
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = inner
    return optimizer


def distinct_tensors(name: str, given: Tensor | Iterable[Tensor]) -> list[Tensor]:
    """Return an argument that is one tensor or several, each once."""
    found = [given] if isinstance(given, Tensor) or not isinstance(given, Iterable) else [*given]
    for x in found:
        if not isinstance(x, Tensor):
            raise OptionError(
                f"{name} must be tensors, such as layer.weight or layer.parameters(), but got "
                f"{type(x).__name__}."
            )
    return list(dict.fromkeys(found))
