"""What a norm computes, as data, and the reference formula for that description."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from normkit.functional.methods.layer_norm import Cast

Statistic = Literal["layer", "rms", "length", "batch", "group", "instance"]
EpsPlace = Literal["under the root", "outside the root", "floor"]
Layout = Literal["as the input", "contiguous", "channels innermost"]

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    name: getattr(nn.functional, name)
    for name in ("relu", "relu6", "silu", "gelu", "hardswish", "leaky_relu", "mish")
}


class Rounding(NamedTuple):
    cast: Cast
    output: torch.dtype


# The input's dtype, the parameters' dtype (None without any), and the autocast dtype if it is on.
Types = tuple[torch.dtype, torch.dtype | None, torch.dtype | None]


@dataclass(frozen=True)
class NormSpec:
    """A module's function. Tensors and children are given by their names within the module.

    Attributes:
        statistic: What it divides by in training.
        shape: The sizes of the normalized axes; one size unless several axes are joined.
        axis: -1 for channels last, 1 for channels first.
        ranks: The ranks of input on which this was confirmed.
        eps_name: The attribute that holds ``eps``, if one does.
        running: The mean and variance that replace the statistic in eval.
        frozen: The running values serve in training too.
        children: Modules applied to the result in turn, such as a dropout and an activation.
        activation: A function from ``ACTIVATIONS`` applied to the result.
        rounding: LayerNorm, RMSNorm and GroupNorm only: what it does for each mix of dtypes.
        layout: For the same three: how the output lies in memory.
    """

    statistic: Statistic
    shape: tuple[int, ...]
    axis: int
    ranks: frozenset[int] = frozenset()
    groups: int = 1
    eps: float = 0.0
    eps_name: str | None = None
    eps_place: EpsPlace = "under the root"
    gain: str | None = None
    zero_centered: bool = False
    bias: str | None = None
    running: tuple[str, str] | None = None
    frozen: bool = False
    children: tuple[str, ...] = ()
    activation: str | None = None
    rounding: Mapping[Types, Rounding] = field(default_factory=dict)
    layout: Layout = "as the input"

    @property
    def kind(self) -> str:
        if self.statistic == "length":
            return "scalenorm" if self.gain else "fixnorm"
        return f"{self.statistic}norm"

    @functools.cached_property
    def is_bare(self) -> bool:
        """Whether it is a LayerNorm or RMSNorm over the last axis, with nothing after it."""
        last_axis = self.axis == -1 and len(self.shape) == 1
        tail = self.children or self.activation
        return self.statistic in ("layer", "rms") and last_axis and not tail

    @property
    def cast(self) -> Cast:
        casts = [rounding.cast for rounding in self.rounding.values()]
        return "before_gain" if "before_gain" in casts else "after_gain"

    def input_shape(self, rank: int, batch: int = 2) -> tuple[int, ...]:
        """A shape whose axes all differ, so that a statistic over the wrong one shows."""
        sizes = [size for size in (batch, 3, 4, 5, 6, 7, 8) if size not in self.shape]
        others = sizes[: rank - len(self.shape)]
        return (*others, *self.shape) if self.axis == -1 else (others[0], *self.shape, *others[1:])

    def compute(self, module: nn.Module, x: Tensor, *, training: bool = False) -> Tensor:
        return self.finish(module, self.standardize(module, x, training=training))

    def standardize(self, module: nn.Module, x: Tensor, *, training: bool = False) -> Tensor:
        """Return the normalized input, in float64."""
        x = x.double()
        if self.running and (self.frozen or not training):
            mean, variance = (self._spread(member(module, name), x) for name in self.running)
            return (x - mean) / self._divisor(variance)
        grouped = self.statistic in ("group", "instance")
        if grouped:
            values, axes = x.reshape(len(x), self.groups, -1), [2]
        elif self.statistic == "batch":
            values, axes = x, [0, *range(2, x.dim())]
        else:
            values, axes = x, [1] if self.axis == 1 else list(range(-len(self.shape), 0))
        if self.statistic not in ("rms", "length"):
            values = values - values.mean(axes, keepdim=True)
        reduce = torch.sum if self.statistic == "length" else torch.mean
        return (values / self._divisor(reduce(values.square(), axes, keepdim=True))).view(x.shape)

    def finish(self, module: nn.Module, z: Tensor) -> Tensor:
        """Apply the gain, the bias and whatever follows them."""
        if self.gain:
            z = z * (self._spread(member(module, self.gain), z) + self.zero_centered)
        if self.bias:
            z = z + self._spread(member(module, self.bias), z)
        return apply_tail(module, z, self.children, self.activation)

    def _divisor(self, square: Tensor) -> Tensor:
        if self.eps_place == "under the root":
            return (square + self.eps).sqrt()
        root = square.sqrt()
        return root.clamp_min(self.eps) if self.eps_place == "floor" else root + self.eps

    def _spread(self, values: Tensor, x: Tensor) -> Tensor:
        if values.numel() != math.prod(self.shape):
            return values.double().reshape(())
        trailing = [1] * (x.dim() - 2) if self.axis == 1 else []
        return values.double().reshape(*self.shape, *trailing)


def member(module: nn.Module, name: str) -> Any:
    """Follow a dotted name."""
    return functools.reduce(getattr, name.split("."), module)


def apply_tail(
    module: nn.Module, y: Tensor, children: tuple[str, ...], activation: str | None
) -> Tensor:
    for name in children:
        y = getattr(module, name)(y)
    return ACTIVATIONS[activation](y) if activation else y
