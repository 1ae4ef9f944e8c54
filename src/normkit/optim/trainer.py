"""``attach`` and ``token_mask`` inside transformers' Trainer."""

import contextlib
import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel, TrainerCallback

from normkit.errors import OptionError
from normkit.nn.core.running import token_mask
from normkit.optim.attaching import attach


class Callback(TrainerCallback):
    def __init__(self) -> None:
        self._hooks = contextlib.ExitStack()
        self._masks: list[contextlib.ExitStack] = []

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._hooks.close()  # an interrupted run never reached its end
        model, optimizer, keep = parts["model"], parts["optimizer"], self._hooks.enter_context
        self._accumulation = args.gradient_accumulation_steps
        self._attachment = keep(
            attach(
                model,
                optimizer,
                steps=state.max_steps,
                accumulation=self._accumulation,
                scaler=getattr(optimizer, "scaler", None),
            )
        )
        keep(model.register_forward_hook(self._add_auxiliary_loss, with_kwargs=True))
        # An encoder and a decoder are models of their own, and each gets its own mask.
        for part in model.modules():
            is_model = part is model or isinstance(part, PreTrainedModel)
            if is_model and "attention_mask" in inspect.signature(part.forward).parameters:
                keep(part.register_forward_pre_hook(self._enter_mask, with_kwargs=True))
                keep(part.register_forward_hook(self._leave_mask, always_call=True))

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._hooks.close()

    def _enter_mask(self, part: nn.Module, args: Any, kwargs: Mapping[str, Any]) -> None:
        self._masks.append(stack := contextlib.ExitStack())
        positional = dict(zip(inspect.signature(part.forward).parameters, args, strict=False))
        mask = {**positional, **kwargs}.get("attention_mask")
        # Any other form was derived from the mask of a model further out, which then still holds.
        if part.training and (mask is None or getattr(mask, "ndim", 0) == 2):
            stack.enter_context(token_mask(part, mask))

    def _leave_mask(self, *_: Any) -> None:
        self._masks.pop().close()

    def _add_auxiliary_loss(self, model: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        extra = self._attachment.auxiliary_loss()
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
