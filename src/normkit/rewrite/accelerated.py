"""A norm's own class, with our kernels in front of its ``forward``.

The module object stays, and so do its parameters, hooks, attributes and base classes. Any call
that probing did not cover goes to the original ``forward``.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from normkit import functional
from normkit._model.detect.spec import NormSpec, apply_tail, member
from normkit._model.detect.standin import attributes
from normkit._model.hooks import sole_input
from normkit.functional.backend import current_backend, fall_back
from normkit.functional.shortcut import shortcut
from normkit.nn.core.base import attribute
from normkit.rewrite.accelerated_maps import FORMULAS, leaves_to_torch, run_map_kernel
from normkit.rewrite.hooks import subclass

# The values from which our LayerNorm overtakes torch's. Inside a model our Python runs from cold
# caches, at several times its cost in a loop, so this lies well above where the two meet alone.
_FEWEST = 1 << 20


@functools.cache
def accelerated_class(original: Any) -> type[nn.Module]:
    """Return a subclass under the same name, since libraries go by the names of classes."""

    fused_already = issubclass(original, nn.LayerNorm)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # A compiler fuses the module's own code, and an export should keep its operations.
        if (
            not torch.compiler.is_compiling()
            and self._normkit_settings.items() <= vars(self).items()
        ):
            x = args[0] if len(args) == 1 and not kwargs else sole_input(args, kwargs)
            if fused_already and _too_small(x):
                return original.forward(self, *args, **kwargs)
            behaviour = self._normkit_behaviour
            if behaviour.statistic == "group" and leaves_to_torch(behaviour, x):
                return original.forward(self, *args, **kwargs)
            if (y := run_kernel(self, behaviour, x)) is not None:
                return y
        fall_back("this call is not one that the module was probed on", current_backend())
        return original.forward(self, *args, **kwargs)

    def name(self: Any) -> str:
        return f"{original._get_name(self)}[normkit]"

    return subclass(original, forward, accelerated_class, _get_name=name)


def probed_settings(module: nn.Module, behaviour: NormSpec) -> dict[str, Any]:
    """Return the attributes that the kernel takes for granted. It reads only eps on each call."""
    return {
        name: value
        for name, value in attributes(module).items()
        if isinstance(value, int | float | str | None)
        and name != behaviour.eps_name
        and name[0] != "_"
    }


def _member(module: nn.Module, name: str | None) -> Any:
    return None if not name else member(module, name) if "." in name else attribute(module, name)


def _too_small(x: Any) -> bool:
    """Return whether torch's own fused LayerNorm is the faster, as it has no Python to run."""
    return type(x) is Tensor and x.numel() < _FEWEST and current_backend() == "auto"


def _run_bare(module: nn.Module, behaviour: NormSpec, x: Tensor) -> Tensor | None:
    """Serve the common case in few calls: in decoding, all code runs from cold caches."""
    parameters: Any = module._parameters
    weight, bias = parameters.get(behaviour.gain), parameters.get(behaviour.bias)
    eps = module.__dict__.get(behaviour.eps_name) if behaviour.eps_name else behaviour.eps
    if weight is None or eps is None or (behaviour.bias and bias is None):
        return None
    rounding = behaviour.rounding.get((x.dtype, weight.dtype, None))
    if rounding is None or x.dim() not in behaviour.ranks or torch.is_autocast_enabled("cpu"):
        return None
    options = (eps, behaviour.zero_centered, rounding.cast, x.dtype)
    y = shortcut(FORMULAS[behaviour.statistic], options, x, (weight, bias))
    return y if y is None or y.dtype is rounding.output else y.to(rounding.output)


def run_kernel(module: nn.Module, behaviour: NormSpec, x: Any) -> Tensor | None:
    """Return what the module computes for ``x``, or None if the call is not covered."""
    bare = type(x) is Tensor and behaviour.is_bare
    if bare and (result := _run_bare(module, behaviour, x)) is not None:
        return result
    if type(x) is not Tensor or not x.is_cpu or x.is_nested or x.dim() not in behaviour.ranks:
        return None
    weight, bias = _member(module, behaviour.gain), _member(module, behaviour.bias)
    parameter = bias if weight is None else weight
    autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
    rounding = behaviour.rounding.get((x.dtype, getattr(parameter, "dtype", None), autocast))
    axes, first = len(behaviour.shape), behaviour.axis == 1
    if rounding is None or (x.shape[1:2] if first else x.shape[-axes:]) != behaviour.shape:
        return None
    if first:
        y = run_map_kernel(module, behaviour, rounding, x, weight, bias)
        if y is not None or behaviour.statistic == "group":
            return y

    normalize = functional.layer_norm if behaviour.statistic == "layer" else functional.rms_norm
    y = normalize(
        x.movedim(1, -1) if first else x.flatten(-axes) if axes > 1 else x,
        weight if weight is None or weight.dim() == 1 else weight.flatten(),
        bias if bias is None or bias.dim() == 1 else bias.flatten(),
        eps=_member(module, behaviour.eps_name) if behaviour.eps_name else behaviour.eps,
        zero_centered=behaviour.zero_centered,
        cast=rounding.cast,
    )
    y = y.movedim(-1, 1) if first else y.view(x.shape) if axes > 1 else y
    if y.dtype != rounding.output:
        y = y.to(rounding.output)
    if behaviour.layout == "contiguous":
        y = y.contiguous()
    elif behaviour.layout == "as the input" and y.stride() != x.stride():
        y = torch.empty_like(x, dtype=y.dtype).copy_(y)
    return apply_tail(module, y, behaviour.children, behaviour.activation)
