"""A loss, if there is one, and the size of its gradient in each block."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from normkit._model.detect.sites import within
from normkit.diagnostics.statistics.signal import Mean
from normkit.diagnostics.statistics.sums import Array

_ABSENT = -1.0


def reported_loss(output: Any) -> Tensor | None:
    """Return the loss in a model's output: a lone number, the first of a tuple, or ``loss``."""
    if isinstance(output, Mapping):
        output = output.get("loss")
    elif isinstance(output, tuple | list) and output:
        output = output[0]
    output = getattr(output, "loss", output)
    is_number = isinstance(output, Tensor) and output.is_floating_point() and not output.dim()
    return output if is_number else None


class Gradients:
    """The Euclidean norm of the gradient of each block's parameters, and of all of them."""

    def __init__(self, model: nn.Module, blocks: Sequence[Collection[str]]) -> None:
        named = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.parameters = list(named.values())
        self._members = [
            [index for index, name in enumerate(named) if any(within(name, m) for m in modules)]
            for modules in blocks
        ]
        self.by_block, self.total = [Mean() for _ in blocks], Mean()

    def add(self, gradients: Sequence[Tensor | None]) -> None:
        """Take a gradient for each of ``parameters``, or None where it has none."""
        lengths = np.array([_ABSENT if g is None else _length(g) for g in gradients])
        for mean, own in zip(self.by_block, (lengths[m] for m in self._members), strict=True):
            _add_length(mean, own)
        _add_length(self.total, lengths)


def _add_length(mean: Mean, lengths: Array) -> None:
    if (present := lengths != _ABSENT).any():
        mean.add(np.array(np.linalg.norm(lengths[present])))


def _length(gradient: Tensor) -> float:
    values = gradient.coalesce().values() if gradient.is_sparse else gradient
    wide = torch.promote_types(values.dtype, torch.float32)
    length = torch.linalg.vector_norm(values.detach(), dtype=wide)
    return float(getattr(length, "full_tensor", lambda: length)())  # a DTensor holds a shard's
