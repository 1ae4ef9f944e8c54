"""Starting each layer from the data that reaches it, in one forward pass."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from normkit.errors import InputError, NormkitError
from normkit.functional.statistics import upcast
from normkit.weights.matrices import SEPARATE_PROJECTIONS, Layout, Matrix
from normkit.weights.selection import Chosen, holders, refusal


@dataclass(frozen=True)
class Projection:
    """A weight about to be used. It may be a part of ``matrix``, as attention's queries are."""

    matrix: Matrix
    layout: Layout
    weight: Tensor
    bias: Tensor | None
    run: Callable[[], Tensor]

    def output(self) -> Tensor:
        """Return what it makes of the data now, as ``(values, channels)``."""
        positions = len(getattr(self.matrix.layer, "kernel_size", ()))
        y = upcast(self.run()).movedim(-1 - positions, -1)
        return y.reshape(-1, y.size(-1))

    def rescale(self, factor: Tensor, mean: Tensor | float = 0.0) -> None:
        """Turn the output ``y`` into ``factor * (y - mean)``, as far as there is a bias to."""
        if not (factor.isfinite() & (factor > 0)).all():
            raise refusal(
                self.matrix,
                "has an output that is constant, or not finite, on the example. Pass a batch of "
                "several real samples",
            )
        rows = self.layout.rows(self.weight) * factor.reshape(-1, 1)
        self.weight.copy_(self.layout.restore(rows, self.weight))
        if self.bias is not None:
            self.bias.copy_((self.bias - mean) * factor)


def run_example(model: nn.Module, example: Any) -> None:
    """Call the model on a tensor, a tuple of arguments or a dict of keyword arguments."""
    if not isinstance(example, Tensor | tuple | list | Mapping):
        raise InputError(
            "The example is a tensor, a tuple of arguments or a dict of keyword arguments, but got "
            f"{type(example).__name__}. From a data loader, pass the inputs of one batch."
        )
    try:
        if isinstance(example, Mapping):
            model(**example)
        else:
            model(*example if isinstance(example, tuple) else [example])
    except NormkitError:
        raise
    except Exception as error:  # the model is the user's, and may raise anything
        raise InputError(
            f"{type(model).__name__} fails on the example, and is unchanged. Pass a batch that it "
            f"accepts. {type(error).__name__}: {error}"
        ) from error


def calibrate(
    model: nn.Module,
    chosen: Sequence[Chosen],
    example: Any,
    draw: Callable[[Tensor], Tensor],
    correct: Callable[[Projection], None],
) -> dict[Tensor, Tensor]:
    """Redraw and correct each weight just before its first use, and return the draws.

    Later layers therefore see the corrected output of earlier ones. Biases start at zero. ``draw``
    fills a weight's rows.
    """
    layouts = dict(chosen)
    held = holders(model)
    # Rescaling a head would also rescale the embedding that it is tied to, after its use.
    free = [m for m in layouts if len(held[m.weight]) == 1 or _all_among(held[m.weight], chosen)]
    waiting = {(matrix.layer, matrix.key): matrix for matrix in free}
    draws: dict[Tensor, Tensor] = {}

    def visit(layer: nn.Module, args: Any, kwargs: Any) -> None:
        for place, runs in _uses(layer, args, kwargs):
            matrix = waiting.pop(place, None)
            if matrix is None or matrix.weight in draws:
                continue
            weight, bias, layout = matrix.weight, matrix.bias, layouts[matrix]
            parts = [part.data for part in weight.chunk(len(runs))]
            for part in parts:
                part.copy_(layout.restore(draw(upcast(layout.rows(part)).clone()), part))
            draws[weight] = weight.clone()
            biases = [None] * len(runs) if bias is None else bias.zero_().chunk(len(runs))
            for part, part_bias, run in zip(parts, biases, runs, strict=True):
                correct(Projection(matrix, layout, part, part_bias, run))

    with _restored_on_failure(free), _evaluating(model), contextlib.ExitStack() as hooks:
        for module in model.modules():
            if (module, "weight") in waiting or isinstance(module, nn.MultiheadAttention):
                hooks.enter_context(module.register_forward_pre_hook(visit, with_kwargs=True))
        run_example(model, example)
        if missed := [str(matrix) for matrix in layouts if matrix.weight not in draws]:
            warnings.warn(
                f"{len(missed)} weights keep their values: {', '.join(missed[:3])}. The example "
                "does not call their layers, or they are tied to a layer that is left out.",
                stacklevel=3,
            )
    return draws


def _all_among(places: Sequence[tuple[nn.Module, str]], chosen: Sequence[Chosen]) -> bool:
    return set(places) <= {(matrix.layer, matrix.key) for matrix, _ in chosen}


def _uses(
    layer: Any, args: Any, kwargs: Any
) -> Iterator[tuple[tuple[nn.Module, str], list[Callable[[], Tensor]]]]:
    """Yield the place of each weight in a call, and how to get the output of each of its parts."""
    if not isinstance(layer, nn.MultiheadAttention):
        yield (layer, "weight"), [lambda: layer.forward(*args, **kwargs)]
        return
    # It multiplies by its weights itself, so that no hook sees its projections.
    inputs = list(inspect.signature(layer.forward).bind(*args, **kwargs).arguments.values())

    def project(i: int) -> Tensor:
        fused, bias = layer.in_proj_weight, layer.in_proj_bias
        weight = getattr(layer, SEPARATE_PROJECTIONS[i]) if fused is None else fused.chunk(3)[i]
        return nn.functional.linear(inputs[i], weight, None if bias is None else bias.chunk(3)[i])

    runs: list[Callable[[], Tensor]] = [functools.partial(project, i) for i in range(3)]
    yield (layer, "in_proj_weight"), runs
    yield from (((layer, key), [run]) for key, run in zip(SEPARATE_PROJECTIONS, runs, strict=True))
    yield (layer.out_proj, "weight"), [lambda: layer.forward(*args, **kwargs)[0]]


@contextlib.contextmanager
def _restored_on_failure(matrices: Sequence[Matrix]) -> Iterator[None]:
    tensors = [t for matrix in matrices for t in (matrix.weight, matrix.bias) if t is not None]
    saved = [(tensor, tensor.detach().clone()) for tensor in tensors]
    try:
        yield
    except BaseException:
        for tensor, values in saved:
            tensor.data.copy_(values)
        raise


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode, without gradients, and without the shortcuts that bypass a layer or cache it."""
    modes = {module: module.training for module in model.modules()}
    fast, caches = torch.backends.mha.get_fastpath_enabled(), torch.is_autocast_cache_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    torch.set_autocast_cache_enabled(False)
    try:
        for module in modes:
            module.training = False
        with torch.no_grad():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast)
        torch.set_autocast_cache_enabled(caches)
        for module, mode in modes.items():
            module.training = mode
