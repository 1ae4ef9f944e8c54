"""GroupNorm and Region Normalization. ``z`` is the standardized value."""

import math
from typing import Any

from numba import carray
from numpy import float32, float64

from normkit.kernels.cpu.jit import inline
from normkit.kernels.cpu.machine import floats_at
from normkit.kernels.cpu.vision.lanes import Lanes, sigmoid, where
from normkit.kernels.cpu.vision.planes import (
    BIAS,
    COUNT,
    JOB,
    MEAN,
    REMAINDER,
    SCALE,
    SHIFT,
    SLOPE,
    WEIGHT,
    V,
    tables,
)
from normkit.kernels.cpu.vision.sweeps import Point


def moments(at: Point) -> tuple[Lanes, Lanes]:
    """The origin is within ``sqrt(count)`` standard deviations, for which float64 has digits."""
    distance = at.x.wide() - at.own(MEAN).wide()
    return distance, distance * distance


@inline
def parameter(address: int, channel: int, default: float) -> float:
    return float64(floats_at(address)[channel]) if address else default


@inline
def pool(job: Any, samples: range, channels: range, region: int) -> tuple[float, float, float]:
    """Join planes' moments into a count, a mean, and the sum of squared distances from it."""
    width = job.channels
    count = base = total = squares = 0.0
    for sample in samples:
        own, sums = tables(job, sample, region)
        for channel in channels:
            size, origin = float64(own[COUNT * width + channel]), own[MEAN * width + channel]
            base = base if count else float64(origin)
            step = origin - base
            squares += sums[width + channel]
            squares += step * (2 * sums[channel] + size * step) if step else 0.0  # 0 * inf is NaN
            total, count = total + sums[channel] + size * step, count + size
    if not job.centred or not count:
        return count, 0.0, squares
    squares -= total * (total / count)
    return count, base + total / count, 0.0 if squares < 0 else squares  # this keeps a NaN


def standardize(address: Any, first: int, start: int, region: int) -> None:
    job = carray(address, 1, JOB)[0]
    samples = range(first, first + job.pooled_samples)
    channels, width = range(start, start + job.pooled_channels), job.channels
    count, mean, squares = pool(job, samples, channels, region)
    count = max(count, 1.0)
    eps = job.eps * (job.pooled_samples * job.positions / count if job.eps_by_share else 1.0)
    scale = 1 / math.sqrt(squares / max(count - job.correction, 1.0) + eps)
    weight = job.parameter_2 if region else job.parameter_0
    bias = job.parameter_3 if region else job.parameter_1
    for sample in samples:
        own, _ = tables(job, sample, region)
        for channel in channels:
            own[COUNT * width + channel] = count
            own[MEAN * width + channel] = mean
            own[REMAINDER * width + channel] = mean - float32(mean)
            own[SCALE * width + channel] = scale
            own[WEIGHT * width + channel] = parameter(weight, channel, 1.0)
            own[BIAS * width + channel] = parameter(bias, channel, 0.0)
            own[V * width + channel] = parameter(job.parameter_2, channel, 1.0)


def standardized(at: Point) -> Lanes:
    return (at.x - at.own(MEAN)) * at.own(SCALE) - at.own(REMAINDER) * at.own(SCALE)


def affine(at: Point) -> Lanes:
    """``z * weight + bias``, so arranged that two operations are left inside the loop."""
    gain = at.own(SCALE) * at.own(WEIGHT)
    return (at.x - at.own(MEAN)) * gain + (at.own(BIAS) - at.own(REMAINDER) * gain)


def affine_sums(at: Point) -> tuple[Lanes, Lanes]:
    """The gradients of the weight and the bias."""
    return at.dy * standardized(at), at.dy


def unstandardize(address: Any, first: int, start: int, region: int) -> None:
    """With ``g = dy * weight``, the slope is ``-mean(g z)`` and the shift ``-mean(g)``."""
    job = carray(address, 1, JOB)[0]
    samples = range(first, first + job.pooled_samples)
    channels, width = range(start, start + job.pooled_channels), job.channels
    projection = total = 0.0
    for sample in samples:
        own, sums = tables(job, sample, region)
        for channel in channels:
            projection += own[WEIGHT * width + channel] * sums[channel]
            total += own[WEIGHT * width + channel] * sums[width + channel]
    for sample in samples:
        own, _ = tables(job, sample, region)
        share = -1.0 / own[COUNT * width + start]
        for channel in channels:
            own[SLOPE * width + channel] = projection * share
            own[SHIFT * width + channel] = total * share


def through_moments(at: Point) -> Lanes:
    """What reaches ``x`` through its statistics. Where it has no part in any, it may be NaN."""
    slope = at.own(SLOPE)
    return where(slope.equals(0), 0, standardized(at) * slope) + at.own(SHIFT)


def affine_gradient(at: Point) -> Lanes:
    return (at.dy * at.own(WEIGHT) + through_moments(at)) * at.own(SCALE)


def silu(at: Point) -> Lanes:
    y = affine(at)
    return y * sigmoid(y)


def _before_silu(at: Point) -> Point:
    y = affine(at)
    gate = sigmoid(y)
    return at._replace(dy=at.dy * gate * (y * (1 - gate) + 1))


def silu_sums(at: Point) -> tuple[Lanes, Lanes]:
    return affine_sums(_before_silu(at))


def silu_gradient(at: Point) -> Lanes:
    return affine_gradient(_before_silu(at))
