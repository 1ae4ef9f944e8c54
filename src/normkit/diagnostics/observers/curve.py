"""A norm's output against its input, value by value: the S that DyT imitates."""

import numpy as np

from normkit.diagnostics.statistics.sums import Array
from normkit.diagnostics.statistics.tokens import Index, Tokens

_SAMPLED_VALUES, _FEWEST_TOKENS = 1 << 11, 4
_DROPPED_BITS = 22


def sampled(tokens: Tokens) -> tuple[Index, Index]:
    """Choose a few real tokens, and the one with the largest value, where the curve bends."""
    samples, positions = tokens.grid.spread(max(_FEWEST_TOKENS, _SAMPLED_VALUES // tokens.width))
    if tokens.is_feature_map:  # its norms work by channel, and finding that token is not free
        return samples, positions
    sample, position = divmod(tokens.peaks.argmax(), tokens.peaks.shape[1])
    return np.append(samples, sample), np.append(positions, position)


class Curve:
    """The mean input and output within fixed bins of the input, two to an octave."""

    def __init__(self) -> None:
        self._sums = np.zeros((3, 1 << (32 - _DROPPED_BITS)))

    def add(self, x: Array, y: Array) -> None:
        x, y = x.ravel(), y.ravel()
        if not (sound := np.isfinite(x + y)).all():
            x, y = x[sound], y[sound]
        # A float32's exponent and first digit, which is far cheaper than a logarithm.
        bins = (x.astype(np.float32).view(np.uint32) >> _DROPPED_BITS).astype(np.intp)
        for sums, weights in zip(self._sums, (None, x, y), strict=True):
            sums += np.bincount(bins, weights, len(sums))

    def points(self) -> dict[str, list[float]]:
        sums = self._sums[:, self._sums[0] > 0]
        # The many narrow bins around zero hold few values each, and would show only noise.
        small = np.abs(sums[1]) * sums[0].sum() < sums[0] * np.abs(sums[1]).sum() / 8
        if small.any():
            sums = np.column_stack([sums[:, ~small], sums[:, small].sum(1)])
        counts, x, y = sums
        order = np.argsort(x / counts)
        # Four digits are plenty for a plot, and curves are most of a diagnosis's size.
        return {
            name: [float(f"{value:.4g}") for value in (total / counts)[order]]
            for name, total in (("input", x), ("output", y))
        }
