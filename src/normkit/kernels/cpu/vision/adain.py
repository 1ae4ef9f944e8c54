"""AdaIN: an instance norm whose weight and bias are the moments of the job's partner, the style.

On either side, only the last region takes part. The other one passes as it is.
"""

import math
from typing import Any

from numba import carray
from numpy import float32

from normkit.kernels.cpu.jit import inline
from normkit.kernels.cpu.machine import Pointer, floats_at
from normkit.kernels.cpu.vision.group_norm import pool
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
    tables,
)
from normkit.kernels.cpu.vision.sweeps import SLOTS


@inline
def _style(job: Any, sample: int) -> Pointer:
    last = (sample + 1) * job.partner_regions - 1
    return floats_at(job.partner + 4 * last * SLOTS * job.channels)


def restyle(address: Any, sample: int, channel: int, region: int) -> None:
    job = carray(address, 1, JOB)[0]
    own, width = tables(job, sample, region)[0], job.channels
    count, mean, deviation, weight, bias = 0.0, 0.0, 1.0, 1.0, 0.0
    if region == job.regions - 1:
        plane = (range(sample, sample + 1), range(channel, channel + 1))
        count, mean, squares = pool(job, plane[0], plane[1], region)
        deviation, style = math.sqrt(squares / (count - 1) + job.eps), _style(job, sample)
        weight = job.alpha / style[SCALE * width + channel] + job.kept * deviation
        bias = job.alpha * style[MEAN * width + channel] + job.kept * mean
        bias += job.alpha * style[REMAINDER * width + channel]
    own[COUNT * width + channel] = count
    own[MEAN * width + channel] = mean
    own[REMAINDER * width + channel] = mean - float32(mean)
    own[SCALE * width + channel] = 1 / deviation
    own[WEIGHT * width + channel] = weight
    own[BIAS * width + channel] = bias


def unrestyle(address: Any, sample: int, channel: int, region: int) -> None:
    """Set the slopes and shifts of both sides. Elsewhere they stay zero."""
    job = carray(address, 1, JOB)[0]
    if region == job.regions - 1:
        (own, sums), style, width = tables(job, sample, region), _style(job, sample), job.channels
        d_deviation, d_mean = job.alpha * sums[channel], job.alpha * sums[width + channel]
        count, scale = own[COUNT * width + channel], style[SCALE * width + channel]
        own[SLOPE * width + channel] = -d_deviation / scale / (count - 1)
        own[SHIFT * width + channel] = -d_mean / scale / count
        count = style[COUNT * width + channel]
        style[SLOPE * width + channel] = d_deviation / (count - 1)
        style[SHIFT * width + channel] = d_mean / count
