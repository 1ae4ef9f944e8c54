"""What a run has measured so far, and its curves."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from normkit.lab.results.run import Curve, storable

_CURVE_POINTS = 100
_SPIKE_WINDOW, _SPIKE_DEVIATIONS, _SPIKE_FRACTION = 20, 7, 0.1


class Score(NamedTuple):
    loss: float
    metric: float  # NaN if the task has none


@dataclass
class History:
    """The first three lists have an entry for each step. ``shorter`` has the cool-downs' losses."""

    losses: list[float] = field(default_factory=list)
    gradient_norms: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    validation: dict[int, Score] = field(default_factory=dict)
    shorter: dict[int, float] = field(default_factory=dict)
    signal: dict[str, Curve] = field(default_factory=dict)

    def count_spikes(self) -> int:
        """Count the times that the training loss jumped.

        A step is high if its loss lies 7 standard deviations above the mean of the 20 before it,
        and by more than a tenth of all that the loss has fallen until then. High steps in a row
        count once. A loss that is not finite is high.
        """
        losses = np.array(self.losses)
        if len(losses) <= _SPIKE_WINDOW:
            return 0
        before = sliding_window_view(losses[:-1], _SPIKE_WINDOW)
        mean = before.mean(1)
        margin = np.maximum(_SPIKE_DEVIATIONS * before.std(1), _SPIKE_FRACTION * (losses[0] - mean))
        is_high = ~(losses[_SPIKE_WINDOW:] <= mean + margin + 1e-6 * abs(mean))
        return int((np.diff(is_high.astype(int), prepend=0) == 1).sum())

    def curves(self, steps: int) -> dict[str, Curve]:
        """Return the curves of a run that was to take ``steps``."""
        scores = storable(*(score.loss for score in self.validation.values()))
        return {
            "train_loss": _thinned(self.losses, steps),
            "gradient_norm": _thinned(self.gradient_norms, steps),
            "val_loss": Curve(step=list(self.validation), value=scores),
            **{
                name: curve
                for name, curve in self.signal.items()
                if any(value is not None for value in curve["value"])
            },
        }


def _thinned(values: list[float], steps: int) -> Curve:
    """Average a per-step series over stretches that are the same for every run."""
    stretch = -(-steps // _CURVE_POINTS)
    starts = range(0, len(values), stretch)
    means: list[Any] = [np.mean(values[start : start + stretch]) for start in starts]
    return Curve(
        step=[min(start + stretch, len(values)) for start in starts], value=storable(*means)
    )
