"""``attach`` and ``token_mask`` inside transformers' Trainer and Lightning's."""

import contextlib
import inspect
import math
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from normkit._model.trainers import TrainerCallback
from normkit.errors import OptionError
from normkit.nn.core.running import token_mask
from normkit.optim.attaching import attach, auxiliary_loss


def trainer_callback() -> Any:
    """Return :func:`attach` as a callback for transformers' Trainer or Lightning's.

    Pass it as ``Trainer(..., callbacks=[normkit.trainer_callback()])``. It takes the number of
    steps, the gradient accumulation and the loss scaler from the trainer, adds any auxiliary loss,
    and hands each ``attention_mask`` that the model is called with to ``token_mask``.
    """
    return AttachCallback()


class AttachCallback(TrainerCallback):
    def __init__(self) -> None:
        super().__init__()
        # By module, because nn.DataParallel runs its replicas' hooks at the same time.
        self._masks: dict[nn.Module, contextlib.ExitStack] = {}

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """Start a run of transformers' Trainer."""
        model, optimizer = parts["model"], parts["optimizer"]
        self._accumulation = args.gradient_accumulation_steps
        self._start(model, optimizer, state.max_steps, getattr(optimizer, "scaler", None))
        self.hooks.enter_context(model.register_forward_hook(self._add_to_output, with_kwargs=True))

    def on_train_start(self, trainer: Any, model: nn.Module) -> None:
        """Start a run of Lightning's Trainer."""
        steps = trainer.estimated_stepping_batches  # infinite or -1 if the run has no set end
        self._accumulation = trainer.accumulate_grad_batches
        self._scaler = getattr(trainer.precision_plugin, "scaler", None)
        known = int(steps) if 0 < steps < math.inf else None
        self._start(model, trainer.optimizers[-1], known, self._scaler)

    def _start(self, model: nn.Module, optimizer: Any, steps: int | None, scaler: Any) -> None:
        self.hooks.close()  # an interrupted run never reached its end
        keep = self.hooks.enter_context
        keep(attach(model, optimizer, steps=steps, accumulation=self._accumulation, scaler=scaler))
        for part in set(_mask_takers(model)):
            keep(part.register_forward_pre_hook(self._enter_mask, with_kwargs=True))
            keep(part.register_forward_hook(self._leave_mask, always_call=True))

    def _enter_mask(self, part: nn.Module, args: Any, kwargs: Mapping[str, Any]) -> None:
        stack = self._masks[part] = contextlib.ExitStack()
        positional = dict(zip(inspect.signature(part.forward).parameters, args, strict=False))
        mask = {**positional, **kwargs}.get("attention_mask")
        # Any other form was derived from the mask of a model further out, which then still holds.
        if part.training and (mask is None or getattr(mask, "ndim", 0) == 2):
            stack.enter_context(token_mask(part, mask))

    def _leave_mask(self, part: nn.Module, *_: Any) -> None:
        if stack := self._masks.pop(part, None):
            stack.close()

    def on_before_backward(self, trainer: Any, model: nn.Module, loss: Tensor) -> None:
        """Add to Lightning's loss, in place. It is already divided and scaled."""
        if isinstance(extra := auxiliary_loss(model), Tensor):
            extra = extra / trainer.accumulate_grad_batches
            loss.add_(extra if self._scaler is None else self._scaler.scale(extra))

    def _add_to_output(self, model: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        extra = auxiliary_loss(model)  # under nn.DataParallel, of the replica that has run
        if not isinstance(extra, Tensor):
            return None
        if not isinstance(output, dict) or output.get("loss") is None:
            raise OptionError(
                "The model returns no 'loss' to add the auxiliary loss to, as happens with label "
                "smoothing or compute_loss_func. Pass auxiliary_weight=0, or write your own loop."
            )
        # Given this count, the model has already divided by it, and the Trainer divides no more.
        whole_step = kwargs.get("num_items_in_batch") is not None
        output["loss"] = output["loss"] + extra / (self._accumulation if whole_step else 1)
        return output


def _mask_takers(module: nn.Module, *, outermost: bool = True) -> Iterator[nn.Module]:
    """Yield the outermost modules that take an ``attention_mask``, and the models inside them.

    A transformers encoder and its decoder are models of their own, and each gets its own mask.
    """
    takes = "attention_mask" in inspect.signature(module.forward).parameters
    if takes and (outermost or hasattr(type(module), "config_class")):
        yield module
    # A LightningModule's training_step may pass over its forward.
    outermost &= not takes or hasattr(module, "training_step")
    for child in module.children():
        yield from _mask_takers(child, outermost=outermost)
