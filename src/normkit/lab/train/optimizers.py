"""The optimizer of one row of a comparison, and the schedule of its learning rate."""

import math
import warnings
from collections.abc import Callable
from typing import cast

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from normkit import catalog
from normkit._variant import Variant
from normkit.functional.ranks import is_sharded
from normkit.lab.config import Settings
from normkit.lab.models.swapping import own_model
from normkit.lab.prepared import PreparedTask
from normkit.lab.variants import accepted
from normkit.optim import param_groups
from normkit.weights import FixupBlock, fixup_param_groups

_BETAS = (0.9, 0.95)
_WARMUP_FRACTION, FINAL_FRACTION = 0.1, 0.1


class OptimizerPlan:
    """An optimizer with its paper's options, under the user's own, or else the task's optimizer.

    Attributes:
        learning_rates: The grid that the search starts from, unless the user has fixed one.
        note: Its recipe, in words.
    """

    def __init__(self, optimizer: str, settings: Settings, prepared: PreparedTask) -> None:
        variant = Variant.parse(optimizer).leaving("lr", "params", "weight_decay")
        self._method = catalog.lookup(variant.method, "optimizer")
        self._weight_decay = settings.weight_decay
        self._task = prepared.task
        catalog.check_options(self._method, variant.options)
        recipe = self._method.recipe(prepared.width)
        self.note = "the task's own optimizer" if self._task.optimizer else recipe.note
        self._device_fuses = settings.device.startswith(("cpu", "cuda"))
        self._options = accepted(self._method, betas=_BETAS)
        self._options |= {**recipe.options.get("optimizer", {}), **variant.options}
        own = self._method.learning_rates or catalog.lookup("adamw").learning_rates
        scaled = sorted(set(map(prepared.scale_learning_rate, own)))
        self.learning_rates = settings.learning_rates or scaled

    def build(self, model: nn.Module, learning_rate: float) -> Optimizer:
        if self._task.optimizer:
            return self._build_own(model, learning_rate)
        groups = param_groups(model, self._weight_decay)
        if any(isinstance(module, FixupBlock) for module in model.modules()):
            _, scalars = fixup_param_groups(model, learning_rate)
            slow = set(scalars["params"])
            for group in groups:
                group["params"] = [p for p in group["params"] if p not in slow]
            groups.append(scalars | {"weight_decay": 0.0})
        # Of torch's fused steps, only Adam's take shards, and none takes complex weights.
        takes = self._method.name == "adamw" or not any(map(is_sharded, model.parameters()))
        takes = takes and not any(parameter.is_complex() for parameter in model.parameters())
        fused = accepted(self._method, fused=(self._device_fuses and takes) or None)
        optimizer = self._method.build(groups, lr=learning_rate, **fused | self._options)
        return cast("Optimizer", optimizer)

    def _build_own(self, model: nn.Module, learning_rate: float) -> Optimizer:
        """The user's function knows the user's model. What a variant put around it joins later."""
        inner = own_model(model)
        optimizer, known = self._task.make_optimizer(inner, learning_rate), set(inner.parameters())
        if added := [parameter for parameter in model.parameters() if parameter not in known]:
            optimizer.add_param_group({"params": added, "lr": learning_rate, "weight_decay": 0.0})
        return optimizer


def default_warmup(steps: int) -> int:
    return math.ceil(_WARMUP_FRACTION * steps)


def schedule(step: int, steps: int, warmup: int | None = None) -> float:
    """The fraction of the peak learning rate at ``step``, from 1: a warm-up, then a cosine."""
    warmup = default_warmup(steps) if warmup is None else max(warmup, 1)
    if step <= warmup:
        return step / warmup
    cosine = math.cos(math.pi * (step - warmup) / (steps - warmup))
    return FINAL_FRACTION + (1 - FINAL_FRACTION) * (1 + cosine) / 2


class Schedule:
    """Sets the learning rates of a new optimizer, by :func:`schedule` or the user's scheduler."""

    def __init__(
        self,
        optimizer: Optimizer,
        steps: int,
        warmup: int,
        own: Callable[[Optimizer, int], LRScheduler] | None,
    ) -> None:
        self._optimizer, self._steps, self._warmup, self._step = optimizer, steps, warmup, 1
        self._scheduler = own(optimizer, steps) if own else None
        self._rates = learning_rates(optimizer)

    def go_to(self, step: int) -> None:
        """Set the learning rates of a step, which may lie far ahead when a run resumes."""
        if self._scheduler is None:
            set_learning_rates(
                self._optimizer, self._rates, schedule(step, self._steps, self._warmup)
            )
            return
        set_learning_rates(self._optimizer, self._rates)  # many schedulers go on from the last ones
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            for _ in range(self._step, step):
                self._scheduler.step()
        self._step, self._rates = step, learning_rates(self._optimizer)


def learning_rates(optimizer: Optimizer) -> list[float]:
    return [float(group["lr"]) for group in optimizer.param_groups]


def set_learning_rates(optimizer: Optimizer, rates: list[float], factor: float = 1.0) -> None:
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        group["lr"] = rate * factor
