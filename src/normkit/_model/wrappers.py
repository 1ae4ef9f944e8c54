"""What users pass for a model or for its data, where that is not quite the thing itself."""

import inspect
from typing import Any

from torch import Tensor, nn

from normkit.errors import InputError


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(
            f"The model must be a torch.nn.Module, but got {type(model).__name__}. For a pipeline, "
            "pass the module inside it, such as pipeline.model or pipeline.unet."
        )


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the model inside ``torch.compile`` and data parallelism."""
    check_model(model)
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    compiled = model._modules.get("_orig_mod")
    return model if compiled is None else unwrapped(compiled)


def accepts(model: nn.Module, count: int) -> bool:
    """Whether the model can be called with this many positional arguments."""
    try:
        inspect.signature(unwrapped(model).forward).bind(*range(count))
    except TypeError:
        return False
    return True


def looks_split(model: nn.Module, items: Any) -> bool:
    """Whether this is a tuple as ``Tensor.split`` returns it, and cannot be the model's arguments.

    Two like tensors may also be an input and its target.
    """
    if not isinstance(items, tuple):
        return False
    kinds = {(x.shape[1:], x.dtype) if isinstance(x, Tensor) else None for x in items}
    return len(kinds) == 1 and None not in kinds and not accepts(model, len(items))
