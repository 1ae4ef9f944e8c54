"""Users' data, in whatever form they have it, as calls of a model."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.utils import _pytree
from torch.utils.data import Dataset

from normkit._model import masks
from normkit._model.inputs import Example, tensors_in
from normkit._model.wrappers import accepts, check_model, looks_split
from normkit.errors import InputError, RewriteError
from normkit.nn.core.running import RunningNorm

_LABELS = ("label", "labels")


def batches(model: nn.Module, data: Any) -> tuple[Example, Iterator[Example]]:
    """Return the first batch, and all of them. The data is read once, and only as needed."""
    check_model(model)
    if isinstance(data, Dataset) and not isinstance(data, Iterable):
        raise InputError("A Dataset holds single samples. Wrap it in a DataLoader to get batches.")
    if looks_split(model, data):
        if len(data) == 2:
            raise InputError(
                "The data is a tuple of two like tensors, which may be two batches, or an input "
                "and its target. Pass a list of the batches, or the input alone."
            )
        data = list(data)
    single = isinstance(data, Tensor | tuple | Mapping | str) or not isinstance(data, Iterable)
    examples = filter(_has_values, (_call(model, batch) for batch in ([data] if single else data)))
    first = next(examples, None)
    if first is None:
        raise RewriteError("The calibration data is empty. Give at least one batch.")
    return first, itertools.chain([first], examples)


def _has_values(example: Example) -> bool:
    tensors = tensors_in((example.args, example.kwargs))
    return not tensors or any(tensor.numel() for tensor in tensors)


def _call(model: nn.Module, batch: Any) -> Example:
    """Leave out the labels, and bring the rest to the model's device."""
    # A DataLoader collates pairs into lists. A tuple is arguments, if the model takes that many.
    if isinstance(batch, list) or (isinstance(batch, tuple) and not accepts(model, len(batch))):
        needed = next((n for n in range(1, len(batch)) if accepts(model, n)), len(batch))
        batch = batch[0] if needed == 1 and isinstance(batch[0], Mapping) else tuple(batch[:needed])
    if isinstance(batch, Mapping):
        batch = {key: value for key, value in batch.items() if key not in _LABELS}
    example = Example.of(batch)
    anchor = next(itertools.chain(model.parameters(), model.buffers()), None)
    if anchor is None or anchor.is_meta:
        return example
    parts = (example.args, dict(example.kwargs))
    return Example(*_pytree.tree_map_only(Tensor, lambda x: x.to(anchor.device), parts))


def padding_of(example: Example) -> Tensor | None:
    """Return a batch's ``attention_mask``, true at real tokens."""
    mask = example.kwargs.get("attention_mask")
    return masks.as_mask(mask) if getattr(mask, "ndim", 0) == 2 else None


def mask_of(module: nn.Module, args: Any, kwargs: Mapping[str, Any]) -> Tensor | None:
    """Return the mask that a call of one of our layers has: its own, or the ``token_mask``."""
    if not isinstance(module, RunningNorm):
        return None
    given = args[1] if len(args) > 1 else kwargs.get("mask")
    return module._surroundings.mask if given is None else masks.as_mask(given)


def real_rows(x: Tensor, axis: int, padding: Tensor | None) -> Tensor:
    """Return ``(positions, channels)``, without the padding if the mask is one of this sequence."""
    if padding is not None and padding.shape == x.shape[:1]:  # one value a sample
        x, padding = x[padding.to(x.device)], None
    last = x.movedim(axis, -1)
    rows = last.reshape(-1, last.size(-1))
    if padding is not None and (axis == -1 or x.dim() < 4):
        with contextlib.suppress(InputError):  # another sequence, such as a decoder's
            return rows[masks.fitted_rows("norm", padding, last.shape[:-1]).to(rows.device)]
    return rows
