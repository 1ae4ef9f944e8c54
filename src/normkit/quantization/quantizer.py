"""Running a user's quantizer so that whatever it does can be undone."""

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import nn

from normkit._model.undo import Journal
from normkit.errors import OptionError
from normkit.rewrite import edits

Quantizer: TypeAlias = Callable[..., object]


def check_quantizer(quantize: Quantizer) -> None:
    if not callable(quantize) or isinstance(quantize, nn.Module):
        raise OptionError(
            "quantize must be a function that quantizes a module in place, but got a "
            f"{type(quantize).__name__}."
        )


def run_quantizer(journal: Journal, module: nn.Module, quantize: Quantizer, **offered: Any) -> None:
    """Call ``quantize(module)``, with those of the ``offered`` arguments that it names.

    It may round weights, replace tensors or children, and add hooks or parametrizations.
    """
    placements: list[tuple[torch.device, torch.dtype]] = []  # once quantized, and at the undo

    def note_placement() -> None:
        like = edits.typical_tensor(module, module)
        placements.append((like.device, like.dtype))

    def catch_up() -> None:
        """Out of the model, the old tensors missed any change of device or dtype."""
        if len(set(placements)) > 1:
            (_, then), (device, now) = placements
            module.to(device, None if now == then else now)

    journal.on_undo(catch_up)
    for part in module.modules():
        journal.keep_structure(part)
    for tensor in (*module.parameters(), *module.buffers()):
        journal.set_values(tensor, tensor.detach().clone())
    named = inspect.signature(quantize).parameters
    result = quantize(module, **{key: value for key, value in offered.items() if key in named})
    if isinstance(result, nn.Module) and result is not module:
        raise OptionError(
            "quantize returned another module, but must change the one that it is given. It may "
            "replace that module's children. The model is unchanged."
        )
    note_placement()
    journal.on_undo(note_placement)
