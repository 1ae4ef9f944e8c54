"""Statistics of a tensor over any number of batches, in memory that depends on its width alone."""

import math
from typing import Any, TypeAlias

import numpy as np

from normkit.diagnostics.statistics.sums import Array
from normkit.diagnostics.statistics.tokens import Tokens

Row: TypeAlias = dict[str, Any]


class Mean:
    """A mean of all the numbers given so far; None before the first."""

    def __init__(self) -> None:
        self._total, self._count = 0.0, 0

    def add(self, values: Array) -> None:
        self._total += float(values.sum())
        self._count += values.size

    @property
    def value(self) -> float | None:
        return self._total / self._count if self._count else None


class Moments:
    """Each channel's mean and biased variance, merged group by group (Chan et al., 1979)."""

    def __init__(self) -> None:
        self.count = 0.0
        self.mean: Array = np.zeros(1)
        self._deviations: Array = np.zeros(1)

    def add(self, counts: Array, means: Array, deviations: Array) -> None:
        count = float(counts.sum())
        if not count:
            return
        mean = (counts * means).sum(0) / count
        within = (deviations + counts * (means - mean) ** 2).sum(0)
        step, share = mean - self.mean, count / (self.count + count)
        self._deviations = self._deviations + within + step**2 * self.count * share
        self.mean, self.count = self.mean + step * share, self.count + count

    @property
    def variance(self) -> Array:
        return self._deviations / self.count

    @property
    def mean_square(self) -> Array:
        return self.variance + self.mean**2

    def overall(self) -> tuple[float | None, float | None]:
        """Return the mean and variance of all values, whatever their channel."""
        if not self.count:
            return None, None
        return float(self.mean.mean()), float(self.variance.mean() + self.mean.var())


class Peak:
    """The largest magnitude so far. A NaN stays."""

    def __init__(self) -> None:
        self.value = 0.0

    def add(self, tokens: Tokens) -> None:
        if tokens.peak > self.value or math.isnan(tokens.peak):
            self.value = tokens.peak


class Signal:
    """One tensor's moments and peak, with and without each sequence's first token."""

    def __init__(self) -> None:
        self.whole, self.later, self.peak = Moments(), Moments(), Peak()

    def add(self, tokens: Tokens) -> None:
        self.whole.add(*tokens.moments)
        self.peak.add(tokens)
        if tokens.grid.is_sequence:
            self.later.add(*tokens.later_moments)

    def summary(self) -> Row:
        """The last two are those of a Signal Propagation Plot (Brock et al., 2021)."""
        seen = bool(self.whole.count)
        (mean, variance), (later_mean, later_variance) = self.whole.overall(), self.later.overall()
        return {
            "mean": mean,
            "variance": variance,
            "mean_without_first": later_mean,
            "variance_without_first": later_variance,
            "peak": self.peak.value if seen else None,
            "channel_squared_mean": float((self.whole.mean**2).mean()) if seen else None,
            "channel_variance": float(self.whole.variance.mean()) if seen else None,
        }


def ratio(numerator: float, denominator: float) -> float:
    if denominator:
        return numerator / denominator
    return math.inf if numerator else math.nan
