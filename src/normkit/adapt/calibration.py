"""Making a new norm resemble an old one on real tokens."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from normkit._model.batches import padding_of, real_rows
from normkit._model.detect.usage import around_forward
from normkit._model.inputs import Example
from normkit.errors import RewriteError

SAMPLE_SIZE = 2048
_FACTORS = (0.0, *(2.0 ** (half / 2) for half in range(-28, 29)))
_NEARLY = 1.1


def sample_inputs(
    model: nn.Module, norms: Mapping[str, nn.Module], examples: Iterable[Example]
) -> dict[str, Tensor]:
    """Return a uniform sample of each norm's real input tokens, in the order of first call."""
    samples: dict[str, tuple[Tensor, Tensor]] = {}
    generator = torch.Generator().manual_seed(0)
    padding: list[Tensor | None] = [None]

    def note(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        x = (*args, *kwargs.values())[0].detach()
        rows = real_rows(x, -1, padding[0])
        lots = torch.rand(len(rows), generator=generator, device="cpu")
        if name in samples:
            rows, lots = torch.cat([samples[name][0], rows]), torch.cat([samples[name][1], lots])
        kept = lots.argsort()[:SAMPLE_SIZE]
        samples[name] = rows[kept.to(rows.device)], lots[kept]

    with around_forward(norms.items(), note, lambda name, output: None):
        for example in examples:
            padding[0] = padding_of(example)
            example.run_or_explain(model)
    for name, (rows, _) in samples.items():
        if len(rows) < 2 or not rows.isfinite().all():
            raise RewriteError(
                f"Cannot calibrate {name!r}: its input has inf or NaN, or fewer than two tokens. "
                "Give other data. The model is unchanged."
            )
    return {name: rows for name, (rows, _) in samples.items()}


def fit(layer: nn.Module, rows: Tensor, target: Tensor) -> None:
    """Lower the squared error of a layer in eval, by its gain, its bias and its scalars.

    Each scalar, such as DyT's slope, is searched on a grid, with the best gain and bias for each
    value. Of the nearly best, the one that moves the gain least wins: tanh fits best where it is a
    straight line, with a huge gain, and could then bound nothing.
    """
    parameters = list(layer.parameters())
    gain = dict(layer.named_parameters(recurse=False)).get("weight", torch.zeros(1))
    first_gain = gain.clone()

    def candidate() -> tuple[float, float, list[Tensor]]:
        moved = (gain - first_gain).float().norm().item()
        return _error(layer, rows, target), moved, [values.clone() for values in parameters]

    def restore(state: list[Tensor]) -> None:
        for parameter, values in zip(parameters, state, strict=True):
            parameter.copy_(values)

    scalars: list[Tensor] = [parameter for parameter in parameters if parameter.numel() == 1]
    for scalar in scalars or [torch.ones(1)]:
        candidates, start = [candidate()], scalar.clone()
        for factor in _FACTORS if scalars else (1.0,):
            scalar.copy_(start * factor)
            _regress(layer, rows, target)
            candidates.append(candidate())
            restore(candidates[0][2])
        lowest = min(error for error, _, _ in candidates)
        good = [one for one in candidates if one[0] <= _NEARLY * lowest]
        restore(min(good, key=lambda one: one[1])[2])


def _error(layer: nn.Module, rows: Tensor, target: Tensor) -> float:
    return (layer.forward(rows).float() - target).square().mean().nan_to_num(torch.inf).item()


def _regress(layer: nn.Module, rows: Tensor, target: Tensor) -> None:
    """Solve for each channel's gain and bias, in which the output is taken to be linear."""
    own = dict(layer.named_parameters(recurse=False))
    weight, bias = own.get("weight"), own.get("bias")
    if weight is None or weight.shape != rows.shape[1:]:
        return
    previous = weight.clone()
    if bias is not None:
        bias.zero_()
    weight.zero_()
    base = layer.forward(rows).float()
    weight.fill_(1)
    feature, wanted = layer.forward(rows).float() - base, target - base
    varying = feature if bias is None else feature - feature.mean(0)
    power = varying.square().sum(0)
    weight.copy_(torch.where(power > 0, (varying * wanted).sum(0) / power, previous))
    if bias is not None:
        bias.copy_((wanted - weight * feature).mean(0))
