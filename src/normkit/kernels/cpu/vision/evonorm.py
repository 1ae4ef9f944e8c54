"""The EvoNorms of the S series, which share GroupNorm's solvers, and EvoNorm-B0."""

import math
from typing import Any

from numba import carray
from numpy import float32

from normkit.kernels.cpu.vision.group_norm import parameter, pool, standardized
from normkit.kernels.cpu.vision.lanes import Lanes, sigmoid, where
from normkit.kernels.cpu.vision.planes import (
    ABOVE,
    BIAS,
    FLOOR,
    JOB,
    MEAN,
    REMAINDER,
    SCALE,
    SHIFT,
    SLOPE,
    VARIANCE,
    WEIGHT,
    V,
    tables,
)
from normkit.kernels.cpu.vision.sweeps import Point


def gated(at: Point) -> Lanes:
    return at.x * sigmoid(at.own(V) * at.x) * at.own(SCALE) * at.own(WEIGHT) + at.own(BIAS)


def gated_sums(at: Point) -> tuple[Lanes, ...]:
    """The gradients of the weight, the bias and ``v``."""
    gate = sigmoid(at.own(V) * at.x)
    d_weight = at.dy * (at.x * gate * at.own(SCALE))
    return d_weight, at.dy, d_weight * ((1 - gate) * at.x) * at.own(WEIGHT)


def gated_gradient(at: Point) -> Lanes:
    argument = at.own(V) * at.x
    gate = sigmoid(argument)
    direct = at.dy * at.own(WEIGHT) * gate * (argument * (1 - gate) + 1)
    return (direct + standardized(at) * at.own(SLOPE)) * at.own(SCALE)


def two_deviations(address: Any, first: int, channel: int, region: int) -> None:
    """B0's floor is the batch's standard deviation, or that from a variance which it is given.

    Here SCALE is a plane's standard deviation itself, and ABOVE is its mean less the batch's.
    """
    job = carray(address, 1, JOB)[0]
    samples, width = range(first, first + job.pooled_samples), job.channels
    channels = range(channel, channel + 1)
    count, batch_mean, squares = pool(job, samples, channels, region)
    variance = parameter(job.parameter_3, channel, squares / count)
    floor, v = math.sqrt(variance + job.eps), parameter(job.parameter_2, channel, 1.0)
    for sample in samples:
        count, mean, squares = pool(job, range(sample, sample + 1), channels, region)
        deviation = math.sqrt(squares / count + job.eps)
        own, _ = tables(job, sample, region)
        own[MEAN * width + channel] = mean
        own[REMAINDER * width + channel] = mean - float32(mean)
        own[SCALE * width + channel] = deviation
        own[WEIGHT * width + channel] = parameter(job.parameter_0, channel, 1.0)
        own[BIAS * width + channel] = parameter(job.parameter_1, channel, 0.0)
        own[V * width + channel] = v
        # A comparison with a NaN chooses the floor, so that is where the NaN must be.
        own[FLOOR * width + channel] = math.nan if math.isnan(deviation + v) else floor
        own[ABOVE * width + channel] = mean - batch_mean
        own[VARIANCE * width + channel] = variance


def _divisors(at: Point) -> tuple[Lanes, Lanes]:
    """Return the larger divisor, and the rival's fraction of its gradient: half in a tie."""
    floor, rival = at.own(FLOOR), at.own(V) * at.x + at.own(SCALE)
    share = where(rival > floor, 1, where(rival.equals(floor), floor.like(0.5), 0))
    return where(rival > floor, rival, floor), share


def over_larger(at: Point) -> Lanes:
    return at.x / _divisors(at)[0] * at.own(WEIGHT) + at.own(BIAS)


def over_larger_sums(at: Point) -> tuple[Lanes, ...]:
    """The gradients of the weight, the bias, ``v``, the plane's ``s`` and the floor."""
    divisor, share = _divisors(at)
    inverse = 1 / divisor
    d_weight = at.dy * (at.x * inverse)
    d_divisor = d_weight * inverse * (at.own(WEIGHT) * -1)
    d_rival = d_divisor * share
    return d_weight, at.dy, d_rival * at.x, d_rival, d_divisor * (1 - share)


def through_two_deviations(address: Any, first: int, channel: int, region: int) -> None:
    """A standard deviation ``s`` of ``n`` values has the gradient ``(x - mean) / (n s)``."""
    job = carray(address, 1, JOB)[0]
    samples, width = range(first, first + job.pooled_samples), job.channels
    batch_slope = 0.0
    if not job.parameter_3:
        for sample in samples:
            own, sums = tables(job, sample, region)
            batch_slope += sums[4 * width + channel] / own[FLOOR * width + channel]
        batch_slope /= job.pooled_samples * job.positions
    for sample in samples:
        own, sums = tables(job, sample, region)
        slope = sums[3 * width + channel] / own[SCALE * width + channel] / job.positions
        own[SLOPE * width + channel] = slope + batch_slope
        own[SHIFT * width + channel] = own[ABOVE * width + channel] * batch_slope


def over_larger_gradient(at: Point) -> Lanes:
    divisor, share = _divisors(at)
    inverse = 1 / divisor
    direct = at.dy * at.own(WEIGHT) * inverse * (1 - at.own(V) * at.x * inverse * share)
    return direct + (at.x - at.own(MEAN) - at.own(REMAINDER)) * at.own(SLOPE) + at.own(SHIFT)
