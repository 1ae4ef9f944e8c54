"""The small network that turns a condition into parameters."""

import itertools
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from normkit.nn.core.base import Device, DType


class LeakyMLP(nn.Module):
    """Linear layers, named by their index, with a leaky ReLU after each but the last."""

    def __init__(self, widths: Sequence[int], device: Device, dtype: DType) -> None:
        super().__init__()
        for index, (inputs, outputs) in enumerate(itertools.pairwise(widths)):
            self.add_module(str(index), nn.Linear(inputs, outputs, device=device, dtype=dtype))

    @property
    def linears(self) -> list[Any]:
        return list(self.children())

    def reset_parameters(self) -> None:
        for linear in self.linears:
            linear.reset_parameters()

    def forward(self, x: Tensor) -> Tensor:
        *hidden, last = self.linears
        x = x.to(last.bias.dtype)
        for layer in hidden:
            x = nn.functional.leaky_relu(layer(x))
        return last(x)
