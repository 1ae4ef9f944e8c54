"""Checking logits against their targets, and working through them in bounded memory."""

from collections.abc import Callable

import torch
from torch import Tensor

from normkit.errors import InputError
from normkit.functional.checks import check_input
from normkit.functional.statistics import upcast

_SLICE = 1 << 20  # logits at a time, so that the intermediates stay in the cache


def check_tensor(owner: str, name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise InputError(
            f"{owner} takes {name} as a tensor, but got {type(value).__name__}. Use torch.tensor()."
        )


def counted_targets(owner: str, logits: Tensor, targets: Tensor, ignore_index: int) -> Tensor:
    """Check that each row of logits has a class as its target, and return which are not ignored."""
    check_input(owner, logits)
    check_tensor(owner, "targets", targets)
    if targets.is_floating_point() or targets.dtype == torch.bool:
        raise InputError(
            f"{owner} takes class ids as targets, but got {targets.dtype}. Use .long()."
        )
    if targets.shape != logits.shape[:-1]:
        raise InputError(
            f"{owner} got logits of shape {tuple(logits.shape)} and targets of shape "
            f"{tuple(targets.shape)}, where it needs {tuple(logits.shape[:-1])}. The classes go "
            "last. For a language model, pass logits[:, :-1] and ids[:, 1:]."
        )
    targets = targets.long()
    counted = targets != ignore_index
    invalid = counted & ((targets < 0) | (targets >= logits.size(-1)))
    if invalid.any():
        raise InputError(
            f"{owner} got the target {targets[invalid][0].item()}, but the logits have classes 0 "
            f"to {logits.size(-1) - 1}. Mark padding with ignore_index, which is {ignore_index}."
        )
    return counted


def at_targets(values: Tensor, targets: Tensor) -> Tensor:
    return values.gather(-1, targets.long()[..., None])[..., 0]


def by_slices(function: Callable[..., Tensor], logits: Tensor, *others: Tensor) -> Tensor:
    """Return ``function(upcast(logits), *others)``, one value per row, a few rows at a time.

    Slicing the leading axes, in place of flattening them, spares ``logits[:, :-1]`` a copy.
    """
    tensors = (logits, *others)
    if logits.numel() <= _SLICE or logits.dim() == 1:
        return function(upcast(logits), *others)
    if len(logits) == 1:
        return by_slices(function, *(tensor[0] for tensor in tensors))[None]
    rows = max(1, _SLICE // logits[0].numel())
    slices = zip(*(tensor.split(rows) for tensor in tensors), strict=True)
    return torch.cat([by_slices(function, *parts) for parts in slices])
