"""The linear layers and convolutions whose output channels can be measured and corrected."""

from typing import NamedTuple

from torch import nn

from normkit._model.detect.sites import Site
from normkit._model.select import Where, layer_sites, select
from normkit._model.trace.graph import Blocked, Call, Node
from normkit._model.trace.linears import Linear, as_linear
from normkit._model.trace.traced_model import TracedModel
from normkit.adapt.adaptation import nothing_to_adapt
from normkit.rewrite.absorption import Layer, editable_layers

WANTED = "linear layer or convolution that can be corrected"

_COMPUTED = (
    "its weight is computed in each pass; make it permanent first, as "
    "torch.nn.utils.prune.remove does"
)


class Correctable(NamedTuple):
    """A module that returns ``weight · input + bias``, with the channels on ``axis``."""

    module: nn.Module
    layer: Layer
    axis: int

    @property
    def width(self) -> int:
        use = self.layer.uses[0]
        return use.node.outputs[0].shape[use.output_axis]


def linear_layers(
    traced: TracedModel, where: Where
) -> tuple[dict[str, Correctable], dict[str, str]]:
    """Return the chosen layers by name, in the order of their calls, and reasons for the rest."""
    model = traced.model
    products: dict[str, list[Node]] = {}
    for node in traced.graph.nodes:
        has_weight = hasattr(model.get_submodule(node.module), "weight")
        if as_linear(node) or (has_weight and node.op in ("mm", "addmm", "convolution")):
            products.setdefault(node.module, []).append(node)
    found, skipped = {}, {}
    for site in select(model, layer_sites(model, products), where, WANTED):
        try:
            found[site.name] = _correctable(traced, site, products[site.name])
        except Blocked as reason:
            skipped[site.name] = str(reason)
    if not found:
        raise nothing_to_adapt(WANTED, skipped)
    return found, skipped


def _correctable(traced: TracedModel, site: Site, nodes: list[Node]) -> Correctable:
    uses = [use for node in nodes if (use := as_linear(node))]
    if len(uses) < len(nodes):
        raise Blocked(_COMPUTED)
    axis = 1 if nodes[0].op == "convolution" else -1
    calls = traced.graph.calls[site.name]
    if len(calls) != len(uses) or not all(map(_returns, calls, uses, [axis] * len(uses))):
        raise Blocked("its module does more than apply one weight")
    layer, *others = editable_layers(traced, uses, "it", needs_bias=True)
    if others:
        raise Blocked("its module applies several weights")
    return Correctable(site.module, layer, axis)


def _returns(call: Call, use: Linear, axis: int) -> bool:
    """Whether the call returns this product, to which ``F.linear`` may add the bias apart."""
    output = call.output
    if output is None or (last := output.value.producer) is None:
        return False
    if last is not use.node:
        product, bias = (getattr(last.args.get(key), "value", None) for key in ("self", "other"))
        adds = last.op == "add" and product and product.producer is use.node
        if not (adds and not use.bias and bias and bias.parameter is not None):
            return False
    return output.channels(axis) == use.node.outputs[0].channels(use.output_axis)
