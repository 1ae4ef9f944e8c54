"""Telling norms which tokens are padding."""

from typing import Any

import torch
from torch import Tensor

from normkit.errors import InputError

_WANTED = "A mask is True or 1 at real tokens, and False or 0 at padding"


def as_mask(mask: Any) -> Tensor:
    """Return a boolean copy of a boolean or 0/1 mask."""
    if not isinstance(mask, Tensor):
        try:
            mask = torch.as_tensor(mask)
        except (TypeError, ValueError, RuntimeError):
            raise InputError(
                f"{_WANTED}, but got a {type(mask).__name__} that is no rectangular array. Pass "
                "a tokenizer's attention_mask, padded to one length."
            ) from None
    real = mask != 0
    if mask.dtype == torch.bool or mask.is_meta or mask.numel() == 0:
        return real
    fits = (mask == real).all()
    if mask.is_floating_point():  # all zeros is what an additive mask looks like without padding
        fits = fits & real.any()
    additive = "If it is additive, with 0 at real tokens, pass mask == 0."
    if torch.compiler.is_compiling():
        torch._assert_async(fits, f"{_WANTED}. {additive}")
    elif not fits:
        span = f"{mask.min().item():g} to {mask.max().item():g}"
        raise InputError(f"{_WANTED}, but this {mask.dtype} one runs from {span}. {additive}")
    return real


def exact_rows(owner: str, mask: Any, shape: torch.Size) -> Tensor | None:
    """Return a value a token, from a mask that has the input's leading ``shape``."""
    if mask is None:
        return None
    mask = as_mask(mask)
    if mask.shape != shape:
        raise InputError(
            f"{owner} needs a mask of shape {tuple(shape)}, one value a token, but got "
            f"{tuple(mask.shape)}. Pass the padding mask, not an additive or attention-shaped one."
        )
    return mask.flatten()


def fitted_rows(owner: str, mask: Tensor, shape: torch.Size) -> Tensor:
    """The same for a model's mask, whose norms may see the tokens flattened or split into heads."""
    if mask.shape == shape or (len(shape) == 1 and mask.numel() == shape[0]):
        return mask.flatten()
    fits = []
    if mask.dim() == 2 and len(shape) == 3:
        fits = [view for view in (mask[:, :, None], mask[:, None]) if _spreads(view, shape)]
        fits = fits[:1] if mask.size(1) == 1 else fits
    if len(fits) != 1:
        problem = "cannot tell heads from positions in" if fits else "does not fit"
        raise InputError(
            f"The token_mask of shape {tuple(mask.shape)} {problem} the input of a {owner}, whose "
            f"tokens have shape {tuple(shape)}. Give each part of the model that has its own "
            "sequence its own token_mask, with the axes in that part's order."
        )
    return fits[0].expand(shape).flatten()


def _spreads(view: Tensor, shape: torch.Size) -> bool:
    """Whether a mask with an axis added for the heads has the shape's batch and length."""
    heads = 2 if view.size(2) == 1 else 1
    return all(view.size(axis) == shape[axis] for axis in range(3) if axis != heads)
