"""Checking tensors, before a kernel could read past the end of one."""

import math

from torch import Tensor
from torch.fx import Proxy

from normkit._options import check_int
from normkit.errors import InputError, OptionError


def check_input(owner: str, x: Tensor) -> None:
    if not isinstance(x, Tensor):
        fix = "Use torch.export, not torch.fx" if isinstance(x, Proxy) else "Use torch.tensor()"
        raise InputError(f"{owner} takes a tensor, but got {type(x).__name__}. {fix}.")
    if not x.is_floating_point():
        raise InputError(
            f"{owner} takes a floating-point tensor, but got {x.dtype}. "
            "Convert it with .float(); token ids go through an embedding first."
        )
    if x.dim() == 0 or x.size(-1) == 0:
        raise InputError(
            f"{owner} needs a last axis with at least one channel, but got shape {tuple(x.shape)}."
        )


def check_arguments(owner: str, x: Tensor, **per_channel: Tensor | None) -> None:
    """Check the input, and that each parameter given has one value for each of its channels."""
    check_input(owner, x)
    width = x.size(-1)
    for name, parameter in per_channel.items():
        if parameter is not None and not isinstance(parameter, Tensor):
            raise InputError(
                f"{owner} got {parameter!r} as its {name}, which must be a tensor. Unlike torch's "
                "functions it takes no normalized_shape: it acts on the last axis."
            )
        if parameter is not None and parameter.shape != (width,):
            raise InputError(
                f"{owner} got a {name} of shape {tuple(parameter.shape)} for an input of shape "
                f"{tuple(x.shape)}. It needs one value per channel: shape ({width},)."
            )


def check_scalar(owner: str, name: str, parameter: Tensor) -> None:
    if not isinstance(parameter, Tensor) or parameter.shape not in ((), (1,)):
        found = tuple(parameter.shape) if isinstance(parameter, Tensor) else repr(parameter)
        raise InputError(f"{owner} needs {name} as a tensor of shape (1,), but got {found}.")


def check_axis(axis: int) -> None:
    """Check the option that says whether a feature map's channels come first or last."""
    if axis not in (1, -1):
        raise OptionError(f"axis must be 1 or -1, but got {axis!r}.")


def check_groups(dim: int, count: int, kind: str = "groups") -> int:
    """Return the option ``num_groups``, or that of another ``kind``, if it divides ``dim``."""
    if dim % check_int(f"num_{kind}", count):
        raise OptionError(
            f"{dim} channels do not split into {count} {kind}. Choose a num_{kind} that "
            f"divides {dim}, such as {math.gcd(dim, count)}."
        )
    return int(count)
