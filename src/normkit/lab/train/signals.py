"""What a run's norms do to its signal, measured as it trains."""

from torch import nn

from normkit._model.inputs import Example
from normkit.diagnostics import Monitor
from normkit.diagnostics.report import block_rows
from normkit.errors import NormkitError
from normkit.lab.results.run import BY_BLOCK, BY_STEP, Curve, storable


class Signals:
    """Diagnoses a model at some steps of a run, in eval mode, and without changing the run.

    It keeps ``curves`` up to date: ``block/measure`` at the latest step, by block from 1, and
    ``model/measure`` by step.
    """

    def __init__(self, model: nn.Module, curves: dict[str, Curve]) -> None:
        self._monitor, self._curves = Monitor(model, every=1), curves

    def measure(self, step: int, call: Example, unclipped: float) -> None:
        """``unclipped`` is the factor that gives the model's gradients their first size back."""
        try:
            numbers = self._monitor.step(call)
        except NormkitError:
            return  # a method that cannot be traced loses its curves, and keeps its place
        assert self._monitor.latest
        blocks = block_rows(self._monitor.latest)
        for row in blocks:
            row["gradient_norm"] = row["gradient_norm"] and row["gradient_norm"] * unclipped
        for key in BY_BLOCK:
            values = storable(*(row[key] for row in blocks))
            self._curves[f"block/{key}"] = Curve(step=[*range(1, len(blocks) + 1)], value=values)
        for name in (f"model/{key}" for key in BY_STEP):
            curve = self._curves.setdefault(name, Curve(step=[], value=[]))
            curve["step"].append(step)
            curve["value"] += storable(numbers.get(name))
