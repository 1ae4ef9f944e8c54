"""A monitor inside transformers' Trainer."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import nn
from transformers import TrainerCallback

from normkit._model.inputs import Example

if TYPE_CHECKING:
    from normkit.diagnostics.monitor import Monitor


class MonitorCallback(TrainerCallback):
    """Callbacks are not shown the batch, so a hook keeps the latest one that was trained on."""

    def __init__(self, monitor: Monitor, model: nn.Module, trainer: Any) -> None:
        self._monitor, self._model, self._trainer = monitor, model, trainer
        self._hook: Any = None
        self._example: Example | None = None
        self._numbers: dict[str, float] = {}

    def _keep(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if module.training:
            self._example = Example(args, kwargs)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.on_train_end(args, state, control)  # of a run that was interrupted
        self._monitor.steps = state.global_step
        self._hook = self._model.register_forward_pre_hook(self._keep, with_kwargs=True)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._numbers = self._monitor.step(self._example)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._numbers:
            wanted = control.should_log  # any log call clears it, and the loss would go unlogged
            self._trainer.log({f"normkit/{name}": v for name, v in self._numbers.items()})
            control.should_log, self._numbers = wanted, {}

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._hook:
            self._hook.remove()
        self._hook = self._example = None
