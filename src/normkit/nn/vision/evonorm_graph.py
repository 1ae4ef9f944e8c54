"""A normalization-activation layer that is given as a graph."""

from collections.abc import Callable

import torch
from torch import Tensor

from normkit._options import check_bool, check_fraction, check_int
from normkit.catalog import register
from normkit.errors import OptionError
from normkit.functional import feature_maps
from normkit.functional.checks import check_groups
from normkit.functional.feature_maps import Over, affine, per_channel
from normkit.nn.core.base import Device, DType
from normkit.nn.core.passes import is_repeat
from normkit.nn.graph import Graph
from normkit.nn.vision.base import MapNorm

S0 = "x*sigmoid(v1*x)/std_g(x)"
B0 = "x/max(std_nhw(x);v1*x+std_hw(x))"


def _signed(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Return ``sign(t) * function(|t|)``, with a value and a gradient of 0 at 0."""
    return lambda t: t.sign() * function(torch.where(t == 0, 1, t.abs()))


_ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    "add": torch.add,
    "mul": torch.mul,
    "div": torch.div,
    "max": torch.maximum,
    "neg": torch.neg,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "exp": torch.exp,
    "abs": torch.abs,
    "square": torch.square,
    "log": _signed(torch.log),
    "sqrt": _signed(torch.sqrt),
}


@register(
    "evonorm",
    family="feature_map",
    paper="arXiv:2004.02967",
    checked_against="timm, on the graphs of the six published layers",
    traits={"has_activation"},
)
class EvoNorm(MapNorm):
    """Any layer of the EvoNorm search space, written out: ``y = graph(x) * weight + bias``.

    It stands for a norm and its activation. :func:`normkit.lab.search_evonorm` finds such graphs.

    Args:
        dim: Channels, on axis 1.
        graph: An expression of ``x``, ``0``, and the learned vectors ``v0`` and ``v1``, which start
            at 0 and 1. It has ``+ - * /``, ``max(a;b)``, ``sigmoid``, ``tanh``, ``exp``, ``abs``,
            ``square``, and ``log`` and ``sqrt``, which keep the sign. ``mean_``, ``rms_`` and
            ``std_`` take a statistic over ``nhw``, ``hw``, ``chw`` or the groups ``g``. One over
            ``nhw`` keeps a running value for eval. The default is EvoNorm-S0.
        eps: Under the root of ``rms_`` and ``std_``. Nothing guards a division.
        apply_act: With False only ``weight`` and ``bias`` apply, as where a norm had no activation.

    Example:
        >>> layer = EvoNorm(2, graph="max(x;0)/rms_chw(x)", eps=0)
        >>> layer(torch.tensor([[[2.0, -2.0], [-2.0, 2.0]]])).tolist()
        [[[1.0, 0.0], [0.0, 1.0]]]
    """

    weight: Tensor
    bias: Tensor
    v0: Tensor | None
    v1: Tensor | None

    def __init__(
        self,
        dim: int,
        *,
        graph: str = S0,
        num_groups: int = 32,
        eps: float = 1e-5,
        momentum: float = 0.1,
        apply_act: bool = True,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__(dim, eps)
        parsed = Graph.parse(graph)
        if not parsed.uses("x"):
            raise OptionError(f"The graph {graph!r} does not use its input. Call that x.")
        self.graph, self.apply_act = str(parsed), check_bool("apply_act", apply_act)
        self.num_groups, self.momentum = (
            check_int("num_groups", num_groups),
            check_fraction("momentum", momentum),
        )
        # Read again, so that equal texts number their running statistics alike.
        self._nodes = Graph.parse(self.graph).nodes if apply_act else ()
        self._learn(
            device,
            dtype,
            weight=(dim, 1),
            bias=(dim, 0),
            v0=(dim, 0) if apply_act and parsed.uses("v0") else None,
            v1=(dim, 1) if apply_act and parsed.uses("v1") else None,
        )
        for number, (operation, _) in enumerate(self._nodes):
            if operation.endswith("_g"):
                check_groups(self.dim, num_groups)
            elif operation.endswith("_nhw"):
                start = float(operation != "mean_nhw")
                self._track(device, dtype, **{f"running_{number}": (self.dim, start)})

    def spans(self) -> list[Over]:
        operations = {operation for operation, _ in self._nodes}
        return [self._over(axes) for axes in ("hw", "chw", "g") if f"std_{axes}" in operations]

    def _over(self, axes: str) -> Over:
        return self.num_groups if axes == "g" else axes  # type: ignore[return-value]

    def normalize(self, x: Tensor) -> Tensor:
        zero = x.new_zeros(())
        values = [x, zero, *(zero if v is None else per_channel(v, x) for v in (self.v0, self.v1))]
        seen: dict[str, Tensor] = {}
        for number, (operation, inputs) in enumerate(self._nodes):
            operands = [values[place] for place in inputs]
            if operation in _ELEMENTWISE:
                values.append(_ELEMENTWISE[operation](*operands))
            else:
                values.append(self._aggregate(number, operation, operands[0].expand_as(x), seen))
        if seen and x.numel() and not is_repeat():
            self.advance(**seen)
        return affine(values[-1].expand_as(x) if self._nodes else x, self.weight, self.bias)

    def _aggregate(self, number: int, operation: str, t: Tensor, seen: dict[str, Tensor]) -> Tensor:
        """Return a statistic of ``t``, and note in ``seen`` what a running one should move to."""
        statistic, axes = operation.split("_")
        over, buffer = self._over(axes), f"running_{number}"
        if over == "nhw" and not self.training:
            moment = self.running(buffer, t)
        elif statistic == "std":
            moment = feature_maps.moments(t, over)[1]
        else:
            moment = feature_maps.mean(t if statistic == "mean" else t * t, over)
        if over == "nhw" and self.training:
            self.check(t, over)
            count = feature_maps.count(t, over)
            seen[buffer] = moment.detach() * (count / (count - 1) if statistic == "std" else 1)
        return moment if statistic == "mean" else torch.sqrt(moment + self.eps)
