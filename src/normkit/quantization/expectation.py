"""What a layer's input is like, without data: each BatchNorm's output is ``N(bias, gain²)``."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from normkit._model.detect.sites import Site
from normkit._model.detect.spec import apply_tail
from normkit._model.detect.standin import stand_in
from normkit._model.trace.channelwise import step_into
from normkit._model.trace.graph import Blocked, Channels, Node, Ref, Value
from normkit._model.trace.linears import as_linear
from normkit._model.trace.traced_model import TracedModel
from normkit._model.undo import Journal
from normkit.adapt.forward_override import batch_norm_of
from normkit.rewrite.fold import gain_and_bias

_FOLDED = "_normkit_output"
_QUANTILES = 2048
_ACTIVATIONS = ("relu", "hardtanh", "leaky_relu", "silu", "gelu", "hardswish", "mish", "elu")


class Gaussian(NamedTuple):
    """One for each channel, in float64."""

    mean: Tensor
    deviation: Tensor

    @classmethod
    def of_norm(cls, site: Site) -> "Gaussian":
        assert site.dim
        gain, bias = gain_and_bias(site, site.dim)
        return cls(bias, gain.abs())

    def through(self, activation: Callable[[Tensor], Tensor]) -> "Gaussian":
        """Return the moments behind any activation, from evenly spaced quantiles."""
        levels = (torch.arange(_QUANTILES).to(self.mean) + 0.5) / _QUANTILES
        values = activation(self.mean + torch.special.ndtri(levels)[:, None] * self.deviation)
        return Gaussian(values.mean(0), values.std(0))


def note_output(journal: Journal, layer: nn.Module, output: Gaussian) -> None:
    """Keep what a BatchNorm told of this layer's output, now that it is folded into the layer."""
    journal.set(layer, _FOLDED, output)


def noted_output(layer: nn.Module) -> Gaussian | None:
    return vars(layer).get(_FOLDED)


class Expectations:
    def __init__(self, traced: TracedModel) -> None:
        self._traced = traced
        self._known: dict[tuple[Value, Channels], Gaussian] = {}

    def of(self, ref: Ref, axis: int) -> Gaussian:
        key = ref.value, ref.channels(axis)
        if key not in self._known:
            node = ref.value.producer
            own = node.outputs[0].axis_of(key[1]) if node else None
            if node is None or own is None or ref.axis_of(key[1]) is None:
                raise Blocked("no BatchNorm tells the mean of its input")
            self._known[key] = self._made_by(node, own)
        return self._known[key]

    def _made_by(self, node: Node, axis: int) -> Gaussian:
        module, rank = self._traced.model.get_submodule(node.module), len(node.outputs[0].shape)
        if node.op == "norm":
            site = self._traced.by_name[node.module]
            if (behaviour := batch_norm_of(site)) and behaviour.axis % rank == axis:
                twin, tail = stand_in(module, torch.float64, real=True), behaviour.children
                return Gaussian.of_norm(site).through(
                    lambda y: apply_tail(twin, y, tail, behaviour.activation)
                )
        elif noted := noted_output(module):
            if not (linear := as_linear(node)) or linear.output_axis == axis:
                return noted
        elif node.op in _ACTIVATIONS:
            options = {key: value for key, value in node.args.items() if key != "self"}
            function = getattr(torch.ops.aten, node.op)
            return self.of(node.args["self"], axis).through(lambda y: function(y, **options))
        elif step := step_into(node, axis):
            is_sum = node.op == "add" and node.args["alpha"] == 1 and not step.offset
            # Zeros around a feature map count as little as those that a convolution adds by itself.
            is_border = node.op == "constant_pad_nd" and not step.offset
            if is_sum or is_border or (step.keeps_constants and len(step.operands) == 1):
                means, deviations = zip(*(self.of(*one) for one in step.operands), strict=True)
                return Gaussian(torch.stack(means).sum(0), torch.stack(deviations).norm(dim=0))
        raise Blocked(f"without data, the mean behind {node.describe()} is unknown")
