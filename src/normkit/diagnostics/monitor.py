"""A diagnosis every so many steps of training, as plain numbers for any logger."""

import math
from collections.abc import Callable
from typing import Any

from torch import nn

from normkit._extras import require
from normkit._model.batches import as_batches
from normkit._model.detect.sites import find
from normkit._model.inputs import unwrapped
from normkit._model.state import preserved
from normkit._options import check_int
from normkit.diagnostics.batch import Batch
from normkit.diagnostics.measurement import Measurement, OtherPath
from normkit.diagnostics.observers.outliers import Thresholds
from normkit.diagnostics.report import block_rows
from normkit.diagnostics.result import Diagnosis
from normkit.diagnostics.structure.anatomy import Anatomy
from normkit.errors import InputError

_OF_BLOCKS = (
    *("variance", "variance_without_first", "mean", "peak", "branch_ratio"),
    *("angular_distance", "influence", "entropy", "gradient_norm"),
)
_WORST_OF_NORMS = ("eps_share", "dead_gains", "running_mean_shift")
_MEAN_OF_NORMS = ("mean_fluctuation", "variance_fluctuation", "mean_square_fluctuation")


class Monitor:
    """Diagnoses a model on the first step of training, and then on every ``every``-th.

    It runs the step's batch once more, without gradients, and reads the gradients that the step
    left. In between, nothing is attached to the model. So the run's numbers stay as they were, and
    ``torch.compile`` and checkpointing are not disturbed.

    Args:
        model: The model that is being trained.
        every: Steps from one diagnosis to the next.
        log: Called as ``log(name, value, step)`` for each number, as TensorBoard's
            ``writer.add_scalar`` wants it.
        training: Measure in training mode, with dropout and batch statistics, and not in eval.
        thresholds: What counts as a massive activation or an outlier channel.

    Attributes:
        steps: How many steps it has counted. Set it when a run resumes.
        latest: The last :class:`Diagnosis`, with its findings; None before the first.

    Example:
        >>> model = normkit.lab.GPT("rmsnorm", blocks=2)
        >>> monitor, tokens = Monitor(model, every=100), torch.randint(256, (4, 32))
        >>> model(tokens).square().mean().backward()
        >>> "gradient_norm/blocks.1" in monitor.step(tokens), monitor.step(tokens)
        (True, {})
    """

    def __init__(
        self,
        model: nn.Module,
        every: int = 100,
        log: Callable[[str, float, int], object] | None = None,
        *,
        training: bool = False,
        thresholds: Thresholds | None = None,
    ) -> None:
        self._model, self.every, self._log = unwrapped(model), check_int("every", every), log
        self._training, self._thresholds = training, thresholds or Thresholds()
        self._anatomy: Anatomy | None = None
        self._modules: list[nn.Module] = []
        self.steps = 0
        self.latest: Diagnosis | None = None

    @property
    def due(self) -> bool:
        """Whether the next call of :meth:`step` measures."""
        return self.steps == 0 or (self.steps + 1) % self.every == 0

    def step(self, example: Any) -> dict[str, float]:
        """Count a step. If it is due, return the numbers by name; otherwise nothing.

        Call it after ``backward`` and before the gradients are cleared, with this step's batch in
        any form that ``diagnose`` takes.
        """
        due, self.steps = self.due, self.steps + 1
        if not due:
            return {}
        with preserved(self._model):
            given = as_batches(self._model, example, one_expected=True)
            self.latest = self._diagnose([Batch(self._model, batch) for batch in given])
        numbers = _numbers(self.latest)
        if self._log:
            for name, value in numbers.items():
                self._log(name, value, self.steps)
        return numbers

    def add_to(self, trainer: Any) -> None:
        """Have a ``transformers.Trainer`` call :meth:`step`, and log the numbers with its own."""
        require("transformers", extra="hf", purpose="A Trainer's callback")
        from normkit.diagnostics.callback import MonitorCallback

        trainer.add_callback(MonitorCallback(self, self._model, trainer))

    def _diagnose(self, batches: list[Batch]) -> Diagnosis:
        if not batches:
            raise InputError("The example holds no batch. Give the one of this step.")
        model, batch = self._model, batches[0]
        known = self._anatomy if self._modules == list(model.modules()) else None
        self._anatomy = known or Anatomy(model, find(model, batch.example), batch, self._training)
        self._modules = list(model.modules())
        measurement = Measurement(model, self._anatomy, self._thresholds, training=self._training)
        try:
            for batch in batches:
                measurement.add(batch)
        except OtherPath:
            if not known:
                raise
            self._anatomy = None
            return self._diagnose(batches)
        measurement.gradients.add([p.grad for p in measurement.gradients.parameters])
        return Diagnosis._of(model, measurement)


def _numbers(diagnosis: Diagnosis) -> dict[str, float]:
    """Name each number ``measure/block``, or ``model/measure`` for the whole model's."""
    norms, stream = diagnosis.norms, diagnosis.stream

    def values(rows: list[dict[str, Any]], key: str) -> list[float]:
        return [row[key] for row in rows if row[key] is not None]

    overall = {
        "findings": len(diagnosis.findings),
        "non_finite": diagnosis.first_non_finite is not None,
        "massive_activations": len(diagnosis.massive_activations),
        "outlier_channels": len({row["channel"] for row in diagnosis.outlier_channels}),
        "float16_headroom": min(values([*norms, *stream], "float16_headroom"), default=None),
        "peak": max(values(stream, "peak"), default=None),
        "gradient_norm": diagnosis.gradient_norm,
        **{key: max(values(norms, key), default=None) for key in _WORST_OF_NORMS},
    }
    ratios = values(norms, "running_variance_ratio")
    overall["running_variance_ratio"] = max(ratios, key=lambda r: abs(math.log(r)), default=None)
    for key in _MEAN_OF_NORMS:
        if found := values(norms, key):
            overall[key] = sum(found) / len(found)
    numbers = {f"model/{key}": value for key, value in overall.items()}
    seen: dict[str, int] = {}
    for row in block_rows(diagnosis) or stream:
        name = row.get("name", row["site"]) or "model"
        seen[name] = seen.get(name, 0) + 1
        label = name if seen[name] == 1 else f"{name} ({seen[name]})"  # a shared block's calls
        numbers |= {f"{key}/{label}": row.get(key) for key in _OF_BLOCKS}
    return {
        name: float(value)
        for name, value in numbers.items()
        if value is not None and math.isfinite(value)
    }
