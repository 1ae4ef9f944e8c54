"""What a run has measured so far, and its curves."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from normkit.lab.results.run import Curve, storable

_CURVE_POINTS = 100


class Score(NamedTuple):
    loss: float  # the mean cross-entropy, in nats
    accuracy: float


@dataclass
class History:
    """The first three lists have an entry for each step."""

    losses: list[float] = field(default_factory=list)
    gradient_norms: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    validation: dict[int, Score] = field(default_factory=dict)
    signal: dict[str, Curve] = field(default_factory=dict)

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
