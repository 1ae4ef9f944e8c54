"""What conditional layers share: checks of a condition, and an MLP that reads one."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from normkit.errors import InputError
from normkit.nn.core.base import Device, DType


def check_condition(
    layer: nn.Module, name: str, condition: Tensor, x: Tensor, shape: Sequence[int | None], fix: str
) -> None:
    """Raise unless ``condition`` is a float tensor of ``shape``, where None is any size but 0."""
    owner = type(layer).__name__
    if not isinstance(condition, Tensor) or not condition.is_floating_point():
        found = condition.dtype if isinstance(condition, Tensor) else type(condition).__name__
        raise InputError(
            f"{owner} takes {name} as a floating-point tensor, but got {found}. {fix}."
        )
    check_shape(layer, name, condition, x, shape, fix)


def check_shape(
    layer: nn.Module, name: str, tensor: Tensor, x: Tensor, shape: Sequence[int | None], fix: str
) -> None:
    fits = tensor.dim() == len(shape) and all(
        size == wanted if wanted is not None else size > 0 or x.numel() == 0
        for size, wanted in zip(tensor.shape, shape, strict=True)
    )
    if not fits:
        needed = ", ".join("any" if size is None else str(size) for size in shape)
        raise InputError(
            f"{type(layer).__name__} got {name} of shape {tuple(tensor.shape)} for an input of "
            f"shape {tuple(x.shape)}, where it needs ({needed}). {fix}."
        )


def raise_where(faults: Tensor, message: str) -> None:
    """Raise if any of ``faults`` is true. Under ``torch.func`` they cannot be read, and pass."""
    if torch.compiler.is_compiling():
        torch._assert_async(~faults.any(), message)
    elif not (faults.is_meta or torch._C._are_functorch_transforms_active()) and faults.any():
        raise InputError(message)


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
