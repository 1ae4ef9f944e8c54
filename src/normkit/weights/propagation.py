"""The three measures of a signal propagation plot."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normkit._model.batches import joined
from normkit._model.hooks import around_forward
from normkit._model.inputs import check_model
from normkit._model.select import Where, select_modules
from normkit._options import check_float
from normkit.errors import InputError, OptionError
from normkit.functional.statistics import upcast
from normkit.weights.nfnet import NormalizerFreeBlock, ResidualBlock


class Propagation(NamedTuple):
    """One block's output. Each measure is taken for each channel, then averaged."""

    name: str
    squared_mean: float
    variance: float
    branch_variance: float | None


def signal_propagation(
    model: nn.Module, example: Any, *, where: Where = None, skip_gain: float | None = 1.0
) -> list[Propagation]:
    """Measure each residual block of a network, in the order of execution.

    At the start, on ``N(0, 1)`` input, a healthy normalizer-free network has a ``squared_mean``
    near 0, a ``branch_variance`` near 1, and a ``variance`` that rises by ``alpha²`` a block and
    falls back at each projection. From arXiv:2101.08692. A copy runs, in the model's own mode.

    Args:
        model: Any module.
        example: A batch in any form. Several are joined into one.
        where: The blocks, if they are not normkit's. They return ``(batch, channels, ...)``, and
            ``branch_variance`` is that of their child ``branch``, if they have one.
        skip_gain: Stands in for each normalizer-free block's, whose start at 0 would hide the
            branches. None keeps what they have learned.

    Example:
        >>> block = normkit.weights.NormalizerFreeBlock(64, 64, bottleneck=False)
        >>> [round(b.variance, 2) for b in signal_propagation(block, torch.randn(8, 64, 32, 32))]
        [1.04]
    """
    gain = None if skip_gain is None else check_float("skip_gain", skip_gain)
    check_model(model)
    if where is None:
        names = [name for name, block in model.named_modules() if isinstance(block, ResidualBlock)]
    else:
        names = select_modules(model, where)
    call, model = joined(model, example), copy.deepcopy(model)
    blocks = {name: model.get_submodule(name) for name in names}
    branches = {
        name: branch
        for name, block in blocks.items()
        if isinstance(branch := getattr(block, "branch", None), nn.Module)
    }
    measured: list[Propagation] = []
    variances: dict[str, float] = {}

    def on_branch(name: str, output: Any) -> None:
        variances[name] = _moments(name, output)[1]

    def on_block(name: str, output: Any) -> None:
        measured.append(Propagation(name, *_moments(name, output), variances.pop(name, None)))

    for module in model.modules():
        if isinstance(module, NormalizerFreeBlock) and gain is not None:
            nn.init.constant_(module.skip_gain, gain)
    with (
        around_forward(blocks.items(), after=on_block),
        around_forward(branches.items(), after=on_branch),
    ):
        call.run_or_explain(model, training=model.training, seeded=False)
    if not measured:
        raise OptionError(
            f"The example ran no residual block of {type(model).__name__}. Name its blocks with "
            "where=, for example by their class."
        )
    return measured


def _moments(name: str, output: Any) -> tuple[float, float]:
    if not isinstance(output, Tensor) or output.dim() < 2:
        raise InputError(
            f"{name!r} does not return a tensor of (batch, channels, ...). Pick others with where=."
        )
    variance, mean = torch.var_mean(upcast(output).transpose(0, 1).flatten(1), 1, correction=0)
    return float(mean.square().mean()), float(variance.mean())
