"""Finding the activation after a norm, for a swap to a layer that contains its own.

An example shows what reads each norm's output. Without one, only an ``nn.Sequential`` does.
"""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from normkit import catalog
from normkit._model.detect.sites import Site, from_torch
from normkit._model.detect.standin import attempt, own_class, stand_in
from normkit._model.hooks import around_forward, sole_input
from normkit._model.inputs import Example
from normkit._model.state import evaluating
from normkit._model.trace.graph import Blocked, Graph, Node
from normkit._model.trace.recording import record
from normkit.errors import RewriteError
from normkit.nn.core.base import Norm
from normkit.rewrite.hooks import Tail

NONE_FOLLOWS = (
    "no ReLU or its like follows it directly. apply_act=True adds one, and apply_act=False keeps "
    "only the gain and bias, which normalizes nothing"
)
_UNSEEN = "nothing shows which activation follows it: give an example that calls it"
_RECTIFIERS = {
    *("relu", "relu6", "leaky_relu", "hardtanh", "threshold", "clamp", "clamp_min", "maximum"),
    *("elu", "celu", "silu", "gelu", "mish", "hardswish", "softplus", "_prelu_kernel"),
}
_COPIES = ("clone", "_to_copy")
_TRANSPARENT = (nn.Identity, nn.modules.dropout._DropoutNd)


def is_activation(module: nn.Module) -> bool:
    """Whether a module is a ReLU or its like. A sigmoid or tanh is a gate or a range, and stays."""
    if isinstance(module, Norm | torch.jit.ScriptModule) or list(module.children()):
        return False
    if any(parameter.dim() > 1 for parameter in module.parameters()):
        return False
    with evaluating(nn.Module()):
        twin = stand_in(module, real=True)
        levels = torch.tensor([-4.0, 0.0, 2.0, 4.0], device="cpu")
        shape = (2, getattr(module, "num_parameters", 2), 2, 2)
        flat = [attempt(twin, level.expand(shape)) for level in levels]
        choice = torch.randint(4, shape, device="cpu")
        mixed = attempt(twin, levels[choice])
    outputs = [y for y in flat if y is not None]
    if mixed is None or len(outputs) < len(flat):
        return False
    low, zero, middle, high = outputs
    elementwise = torch.allclose(mixed, torch.stack(outputs).gather(0, choice[None])[0], atol=1e-5)
    rises, bends = (high - middle > 1).all(), (low + high - 2 * zero).abs().max() > 0.1
    return bool(elementwise and rises and bends)


def own_activation(layer: nn.Module) -> str | None:
    """For a catalogue layer that contains its activation, return the nearest plain one."""
    builders = [method.build for method in catalog.methods() if "has_activation" in method.traits]
    if own_class(layer) in builders and getattr(layer, "apply_act", True):
        return getattr(layer, "nearest_activation", "relu")
    return None


def _has_one_inside(site: Site) -> bool:
    """It may be the layer's own, or be left over from the norm that the layer replaced."""
    tails = [hook for hook in site.module._forward_hooks.values() if isinstance(hook, Tail)]
    if site.behaviour:
        tails.append(Tail(site.behaviour.children, site.behaviour.activation))
    children = [getattr(site.module, name) for tail in tails for name in tail.children]
    is_function = any(tail.activation for tail in tails)
    return bool(own_activation(site.module)) or is_function or any(map(is_activation, children))


@dataclass
class Plan:
    """What to do about the activations. All names are those of modules in the model.

    Attributes:
        outcomes: For each norm that can be swapped, what becomes of its activation.
        skipped: For each other, the reason.
        removed: Activations that serve only swapped norms, and so can go.
        shared: Activations that serve other tensors too, and must let these norms' outputs pass.
        marked: The norms that those follow.
    """

    outcomes: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    removed: set[str] = field(default_factory=set)
    shared: set[str] = field(default_factory=set)
    marked: list[str] = field(default_factory=list)


def plan(
    model: nn.Module, sites: Sequence[Site], example: Sequence[Example] | None, insisted: set[str]
) -> Plan:
    """Decide for each site. Those in ``insisted`` are swapped even if no activation follows."""
    result = Plan()
    evidence = _Sequences(model) if example is None else _Run(model, example[0], sites)
    followers: dict[str, list[str]] = {}
    for site in sites:
        try:
            if _has_one_inside(site):
                result.outcomes[site.name] = "which replaces the activation inside it"
            elif found := evidence.followers(site):
                followers[site.name] = found
            elif site.name in insisted:
                result.outcomes[site.name] = "which adds an activation"
            else:
                raise Blocked(NONE_FOLLOWS)
        except Blocked as reason:
            result.skipped[site.name] = str(reason)

    # Each norm that is left out makes its activations shared, which may rule out another.
    while True:
        served = Counter(itertools.chain(*followers.values()))
        shared = {name for name, calls in served.items() if evidence.has_other_uses(name, calls)}
        marked = [name for name, found in followers.items() if shared & {*found}]
        untraceable = [name for name in marked if not evidence.is_handed_on(name, followers[name])]
        if not untraceable:
            break
        for name in untraceable:
            del followers[name]
            result.skipped[name] = (
                "its activation may serve other tensors too, and gets this one only through a "
                "view, a copy or a dropout. Give it an activation module of its own"
            )
    result.outcomes |= dict.fromkeys(followers, "which replaces the activation after it")
    result.marked = marked
    result.shared = set(evidence.places(shared))
    result.removed = set(evidence.places(served.keys() - shared))
    return result


class _Sequences:
    """The order of modules, where an ``nn.Sequential`` states it."""

    def __init__(self, model: nn.Module) -> None:
        self._next: dict[nn.Module | None, list[tuple[str, nn.Module | None]]] = {}
        for name, parent in model.named_modules():
            chained = type(parent).forward is nn.Sequential.forward
            steps = [
                item for item in parent._modules.items() if not isinstance(item[1], _TRANSPARENT)
            ]
            for (_, child), (key, after) in itertools.pairwise([*steps, ("", None)]):
                following = (f"{name}.{key}".lstrip("."), after if chained else None)
                self._next.setdefault(child, []).append(following)

    def followers(self, site: Site) -> list[str]:
        found = []
        for name, module in self._next[site.module]:
            if module is not None and is_activation(module):
                found.append(name)
            elif module is None or list(module.children()) or not from_torch(type(module)):
                raise Blocked(_UNSEEN)
        return _all_or_none(found, len(self._next[site.module]))

    def has_other_uses(self, activation: str, calls: int) -> bool:
        return False  # it goes from this place alone, and stays in any other

    def is_handed_on(self, norm: str, activations: list[str]) -> bool:
        return True

    def places(self, activations: set[str]) -> Iterator[str]:
        yield from activations


class _Run:
    """The data flow of the example in eval, and its module calls in training too."""

    def __init__(self, model: nn.Module, example: Example, sites: Sequence[Site]) -> None:
        self._model, self._graph = model, Graph()
        self._norms = {site.name for site in sites}
        record(self._graph, model, example, self._norms)
        self._modes = [self._calls(example, training=False)]
        with contextlib.suppress(RewriteError):  # as a batch of one may fail in training
            self._modes.append(self._calls(example, training=True))

    def _calls(self, example: Example, *, training: bool) -> dict[str, list[str | None]]:
        """For each call of each module, name the norm whose very output it got."""
        calls: dict[str, list[str | None]] = {}
        # Each tensor is held, so that no other takes its id. A write in place makes it another.
        outputs: dict[tuple[int, int], tuple[str, Tensor]] = {}

        def before(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            x = sole_input(args, kwargs)
            source = None if x is None else outputs.get((id(x), x._version))
            calls.setdefault(name, []).append(source[0] if source else None)

        def after(name: str, output: Any) -> None:
            if name in self._norms:
                outputs[id(output), output._version] = name, output

        with around_forward(self._model.named_modules(), before, after):
            example.run_or_explain(self._model, training=training)
        return calls

    def followers(self, site: Site) -> list[str]:
        nodes = self._graph.norms.get(site.name)
        if not nodes:
            raise Blocked(_UNSEEN)
        found = [name for node in nodes if (name := self._follower(node)) is not None]
        return _all_or_none(found, len(nodes))

    def _follower(self, norm: Node) -> str | None:
        value = norm.outputs[0].value
        while (
            len(value.consumers) == 1 and not value.returned and value.consumers[0][0].op in _COPIES
        ):
            value = value.consumers[0][0].outputs[0].value
        consumers = [consumer for consumer, _ in value.consumers]
        for consumer in consumers:
            if is_activation(self._model.get_submodule(consumer.module)):
                calls = self._graph.calls[consumer.module]
                call = next(call for call in calls if call.start <= consumer.index < call.stop)
                if value.returned or any(not call.start <= r.index < call.stop for r in consumers):
                    raise Blocked("its output is also used without its activation")
                return consumer.module
        operations = {consumer.op for consumer in consumers}
        is_swish = {"sigmoid", "mul"} <= operations
        if function := min(operations & _RECTIFIERS, default="a swish" * is_swish):
            raise Blocked(
                f"its activation, {function}, is a function call inside a forward, which no "
                "rewrite can remove. Make it a module"
            )
        return None

    def has_other_uses(self, activation: str, calls: int) -> bool:
        if any(len(mode.get(activation, ())) > calls for mode in self._modes):
            return True
        # A layer beside it that never ran lies on another path, which may use it too.
        ran = {self._model.get_submodule(name) for mode in self._modes for name in mode}
        parent = self._model.get_submodule(activation.rpartition(".")[0])
        layers = (child for child in parent.children() if list(child.parameters()))
        return any(ran.isdisjoint(layer.modules()) for layer in layers)

    def is_handed_on(self, norm: str, activations: list[str]) -> bool:
        return all(
            sum(mode.get(name, []).count(norm) for name in {*activations})
            == len(mode.get(norm, ()))
            for mode in self._modes
        )

    def places(self, activations: set[str]) -> Iterator[str]:
        """Yield every name under which the model holds them."""
        modules = {self._model.get_submodule(name) for name in activations}
        for name, parent in self._model.named_modules():
            for key, child in parent._modules.items():
                if child in modules:
                    yield f"{name}.{key}".lstrip(".")


def _all_or_none(found: list[str], uses: int) -> list[str]:
    if 0 < len(found) < uses:
        raise Blocked("an activation follows only some of its calls")
    return found
