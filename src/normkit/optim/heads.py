"""Finding a model's embeddings and its output head, from its structure alone."""

from collections.abc import Iterator

from torch import nn
from torch.nn.utils import parametrize

from normkit.nn.core.base import Norm


def own_parameters(module: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    """Yield a module's own parameters. Those behind a parametrized tensor take its name."""
    yield from module.named_parameters(recurse=False)
    if parametrize.is_parametrized(module):
        for name, originals in module.get_submodule("parametrizations").named_children():
            yield from ((name, original) for original in originals.parameters(recurse=False))


def is_table(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding | nn.EmbeddingBag)


def is_norm(module: nn.Module) -> bool:
    """Whether its parameters are gains and biases, even of several axes, as with a gain a head."""
    is_layer = isinstance(module, nn.Linear | nn.modules.conv._ConvNd) or is_table(module)
    is_named_so = type(module).__name__.endswith("Norm") and not [*module.children()]
    return isinstance(module, Norm | nn.LayerNorm | nn.RMSNorm) or (is_named_so and not is_layer)


def find_head(model: nn.Module) -> list[nn.Module]:
    """Return the output layer, if there is one.

    It is never inside a stack of blocks. Of the other layers it is the last that has the shape of
    the largest embedding, or else the model's very last layer, unless that is the only one.
    """
    layers = [layer for layer in _layers(model) if not is_table(layer)]
    tables = [_shape(layer) for layer in model.modules() if is_table(layer)]
    inner = {module for member in _inner_members(model) for module in member.modules()}
    vocabulary = max(tables, default=None)
    if shaped := [x for x in layers if x not in inner and _shape(x) == vocabulary]:
        return shaped[-1:]
    return [x for x in layers[-1:] if x not in inner and len(layers) + len(tables) > 1]


def _shape(module: nn.Module) -> tuple[int, ...]:
    """Return the shape of a layer's weight, without computing a parametrized one."""
    weights = [p for name, p in own_parameters(module) if name.partition("_")[0] == "weight"]
    known = [p for p in weights if not nn.parameter.is_lazy(p)]
    return max((tuple(p.shape) for p in known), default=())


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the modules whose weight is a matrix, in the order of their definition."""
    if not is_norm(module) and not isinstance(module, parametrize.ParametrizationList):
        if len(_shape(module)) > 1:
            yield module
        for child in module.children():
            yield from _layers(child)


def _inner_members(model: nn.Module) -> Iterator[nn.Module]:
    """Yield the members of containers that are blocks of a stack, or that feed a later layer."""
    for container in model.modules():
        if isinstance(container, nn.ModuleList | nn.Sequential):
            members = [member for member in container if member is not None and _size(member)]
            yield from members[:-1]
            for last in members[-1:]:
                has_twin = any(_shapes(last) == _shapes(other) for other in members[:-1])
                if _size(last) > 1 and (has_twin or isinstance(container, nn.ModuleList)):
                    yield last


def _shapes(module: nn.Module) -> list[tuple[int, ...]]:
    return [_shape(layer) for layer in _layers(module)]


def _size(module: nn.Module) -> int:
    return len(_shapes(module))
