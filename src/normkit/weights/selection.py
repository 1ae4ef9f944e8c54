"""Which layers a call acts on, and whether it can."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from normkit._model.inputs import DataError, check_model
from normkit._model.select import Where, layer_sites, select
from normkit.errors import OptionError
from normkit.weights.core.matrices import TABLES, Layout, Matrix, matrices


class Chosen(NamedTuple):
    matrix: Matrix
    layout: Layout


def choose(model: nn.Module, where: Where) -> list[Chosen]:
    """Return the weights of the linear layers and convolutions that ``where`` picks."""
    check_model(model)
    found = [Matrix("", model, "weight")] if isinstance(model, TABLES) else list(matrices(model))
    layers = {matrix.layer for matrix in found}
    names = [name for name, m in model.named_modules(remove_duplicate=False) if m in layers]
    sites = select(model, layer_sites(model, names), where, "linear layer or convolution")
    picked = {site.module for site in sites}
    chosen = [Chosen(m, layout) for m in found if m.layer in picked and (layout := m.layout)]
    if not chosen:
        among = "" if where is None else " among the layers that where= picks"
        raise OptionError(
            f"{type(model).__name__} has no linear layer or convolution{among}, so there is no "
            "weight to act on."
        )
    return chosen


def choose_editable(model: nn.Module, where: Where) -> list[Chosen]:
    """Like :func:`choose`, but refuse if any of the weights is not a plain parameter."""
    chosen = choose(model, where)
    for matrix, _ in chosen:
        if reason := _obstruction(matrix):
            raise refusal(matrix, reason)
    return chosen


def holders(model: nn.Module) -> dict[Tensor, list[tuple[Any, str]]]:
    """Return, for each parameter, the modules that hold it and their names for it."""
    held: dict[Tensor, list[tuple[Any, str]]] = {}
    for module in model.modules():
        for key, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            held.setdefault(parameter, []).append((module, key))
    return held


def refusal(matrix: Matrix, reason: str) -> DataError:
    return DataError(f"{matrix} {reason}, or leave it out with where=. The model is unchanged.")


def _obstruction(matrix: Matrix) -> str:
    if matrix.is_parametrized:
        return "is parametrized already. Call normkit.weights.remove first"
    weight = matrix.weight
    if nn.parameter.is_lazy(weight):
        return "has no shape yet. Run a batch through the model first"
    if not isinstance(weight, nn.Parameter):
        return "is computed by a hook, as after pruning. Make that permanent first"
    if type(weight) is not nn.Parameter or not weight.is_floating_point() or not weight.numel():
        return "is quantized, sharded, complex or empty. Start from plain floating-point weights"
    if weight.is_inference():
        return "was made under inference_mode. Load the model outside it"
    return ""
