"""How much a batch's statistics fluctuate, and whether running statistics fit the data."""

from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from normkit._model.detect.sites import Site
from normkit._model.detect.spec import member
from normkit.diagnostics.statistics import Array, Moments, Row, Tokens, to_vector
from normkit.nn.vision.base import ChannelsFirst

_STANDARD_ERRORS = 3  # of a difference from the running statistics are put down to chance
_MIN_VALUES = 16


class Fluctuation:
    """The standard deviation from batch to batch of each channel's mean, variance and mean square.

    PowerNorm (arXiv 2003.07845) and Unified Normalization (arXiv 2208.01313) answer to it. Samples
    are drawn independently, so their scatter within the batches gives it, even from one batch. For
    a statistic ``Σ s_i / Σ n_i`` over ``B`` samples of ``n_i`` tokens, whose overall value is
    ``v``, it is ``std(s_i - v n_i) / (mean(n_i) sqrt(B))``.
    """

    def __init__(self) -> None:
        self._products: Array = np.zeros((3, 3, 1))  # of a sample's count, sum and sum of squares
        self._origin: Array | None = None  # sums are about it, or a large mean would swamp them
        self._samples = 0

    def add(self, tokens: Tokens) -> None:
        counts, mean, deviations = tokens.moments
        if self._origin is None:
            self._origin = mean[tokens.grid.samples[0]]
        offset = mean - self._origin
        sums = np.stack(
            np.broadcast_arrays(counts, counts * offset, deviations + counts * offset**2)
        )
        self._products = self._products + np.einsum("isc,jsc->ijc", sums, sums)
        self._samples += len(tokens.grid.samples)

    def errors(self, moments: Moments) -> Array | None:
        """Return the standard errors of the mean, variance and mean square of all the data."""
        if self._samples < 2 or self._origin is None:
            return None
        origin, one = self._origin, np.ones_like(self._origin)
        offset, variance = moments.mean - origin, moments.variance
        weights = np.array(
            [
                [-offset, one, 0 * one],
                [offset**2 - variance, -2 * offset, one],
                [origin**2 - moments.mean_square, 2 * origin, one],
            ]
        )
        squares = np.einsum("kic,ijc,kjc->kc", weights, self._products, weights).clip(0)
        return np.sqrt(squares * self._samples / (self._samples - 1)) / moments.count

    def summary(self, moments: Moments, batches: int) -> Row:
        """For one batch, in the median channel: the mean's in units of the std, others relative."""
        names = ("mean_fluctuation", "variance_fluctuation", "mean_square_fluctuation")
        errors, alive = self.errors(moments), moments.variance > 0 if moments.count else None
        if errors is None or alive is None or not alive.any():
            return dict.fromkeys(names)
        units = np.array([np.sqrt(moments.variance), moments.variance, moments.mean_square])
        medians = np.median((errors / units)[:, alive], 1) * np.sqrt(batches)
        return dict(zip(names, medians.tolist(), strict=True))


class Running(NamedTuple):
    """A norm's running statistics. Unless ``centred``, ``variance`` is a mean square."""

    mean: Array | None
    variance: Array
    never_updated: bool
    centred: bool


def running_statistics(site: Site) -> Running | None:
    if site.functional:
        return None
    if site.behaviour:
        names = site.behaviour.running
        return (
            _running(member(site.module, names[0]), member(site.module, names[1]), True)
            if names
            else None
        )
    if (holder := statistics_holder(site.module)) is None:
        return None
    mean, variance = getattr(holder, "running_mean", None), holder.get_buffer("running_var")
    return _running(mean, variance, mean is not None or isinstance(holder, ChannelsFirst))


def statistics_holder(norm: nn.Module) -> nn.Module | None:
    """Return the module that keeps the running statistics: the norm, or one inside it."""
    return next((m for m in norm.modules() if m._buffers.get("running_var") is not None), None)


def _running(mean: Tensor | None, variance: Tensor, centred: bool) -> Running | None:
    if variance.is_meta:
        return None
    fresh = bool((variance == 1).all()) and (mean is None or not mean.any())
    return Running(None if mean is None else to_vector(mean), to_vector(variance), fresh, centred)


def mismatch(mean: Array, variance: Array, errors: Array | None, count: float) -> Row:
    """Judge the data's statistics, given in the units that the running ones make of them.

    They would be 0 and 1. The result is for the median channel, less what chance explains.
    """
    if not (np.isfinite(mean).all() and count >= _MIN_VALUES and len(mean)):
        return {"running_mean_shift": None, "running_variance_ratio": None}
    # One sample cannot show its own scatter; its positions are then taken as independent.
    mean_error, variance_error = (
        (np.sqrt(variance / count), variance * np.sqrt(2 / count)) if errors is None else errors
    )
    shift = (np.abs(mean) - _STANDARD_ERRORS * mean_error).clip(0)
    margin = np.nan_to_num(_STANDARD_ERRORS * variance_error / variance).clip(max=np.log(2))
    logs = np.log(variance.clip(1e-30))
    logs = np.sign(logs) * (np.abs(logs) - margin).clip(0)
    typical = logs[np.argsort(np.abs(logs))[len(logs) // 2]]
    return {
        "running_mean_shift": float(np.median(shift)),
        "running_variance_ratio": float(np.exp(typical)),
    }
