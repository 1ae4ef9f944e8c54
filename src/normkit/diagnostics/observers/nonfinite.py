"""Tracing NaN and infinity back to the first layer that has any."""

import math
from typing import Any

from torch import Tensor, nn

from normkit._model.hooks import around_forward
from normkit._model.inputs import tensors_in
from normkit.diagnostics.batch import Batch
from normkit.diagnostics.statistics import Row


def has_non_finite(tensor: Tensor, batch: Batch) -> bool:
    """Whether a real position holds NaN or +inf. Alone, -inf is most likely a mask."""
    if not tensor.is_floating_point() or not tensor.numel() or tensor.is_nested:
        return False
    if tensor.is_sparse or tensor.detach().amax() < math.inf:
        return False
    bad = ~(tensor.detach() < math.inf)
    for mask in batch.masks.values():
        padding = ~mask.to(bad.device)
        for view in (bad, bad.transpose(1, 2) if bad.dim() == 4 else bad):  # heads may come first
            if view.shape[:2] == (padding.T if batch.sequence_first else padding).shape:
                view[padding.T if batch.sequence_first else padding] = False
                return bool(bad.any())
    return True


def first_bad_layer(model: nn.Module, batch: Batch, *, training: bool) -> Row | None:
    """Run the batch again, watching every module, and say where the first such value appears."""
    if names := [name for name, tensor in batch.tensors.items() if has_non_finite(tensor, batch)]:
        return {"layer": "", "cause": "input", "tensor": names[0]}
    found: list[Row] = []
    running = [""]

    def check(layer: str, values: Any) -> None:
        if not found and any(has_non_finite(tensor, batch) for tensor in tensors_in(values)):
            weight = _non_finite_weight(model.get_submodule(layer))
            cause = "weights" if weight else "computed"
            found.append({"layer": layer, "cause": cause, "tensor": weight})

    def both_signs(layer: str, signals: list[Tensor]) -> list[Tensor]:
        """What a layer with weights reads and writes is no mask, so -inf counts there."""
        module = model.get_submodule(layer)
        has_weights = not module._modules and bool(module._parameters)
        return [t.abs() if has_weights and t.is_floating_point() else t for t in signals]

    def enter(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        check(running[-1], both_signs(name, given[:1]) + given[1:])  # the caller made them
        running.append(name)

    def leave(name: str, output: Any) -> None:
        check(name, both_signs(name, tensors_in(output)))
        running.pop()

    with around_forward(model.named_modules(), enter, leave):
        batch.example.run(model, training=training)
    return next(iter(found), None)


def _non_finite_weight(module: nn.Module) -> str | None:
    own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    real = ((name, t) for name, t in own if t.is_floating_point() and not t.is_meta and t.numel())
    return next((name for name, tensor in real if not tensor.amax() < math.inf), None)
