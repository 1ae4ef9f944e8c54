"""Row functions of ScaleNorm."""

import math

from numpy import float32

from normkit.kernels.cpu.arithmetic import ZERO, projected, sum_of_squares
from normkit.kernels.cpu.machine import Pointer
from normkit.kernels.cpu.rows import Row, define, stretch


def scale_norm(x: Pointer, y: Pointer, row: Row) -> None:
    gain = row.parameters[0][0]
    eps, _ = row.constants
    length = math.sqrt(sum_of_squares(x, row.width))
    floored = length < eps
    scale = float32(1.0 / (eps if floored else length))
    row.saved[0], row.saved[1] = scale, floored
    for start in range(0, row.width, row.span):
        for i in stretch(row, start):
            y[i] = x[i] * scale * gain


def scale_norm_backward(x: Pointer, dy: Pointer, dx: Pointer, row: Row) -> None:
    """``dx = weight (dy - z sum(dy z)) / length``; a floored length has no second term."""
    gain = row.parameters[0][0]
    scale, floored = row.saved[0], row.saved[1]
    projection = float32(projected(dy, x, scale, row.width))
    row.gradients[0][0] += projection
    if floored:
        projection = ZERO
    for start in range(0, row.width, row.span):
        for i in stretch(row, start):
            dx[i] = (dy[i] - x[i] * scale * projection) * (scale * gain)


define("scale_norm", scale_norm, scale_norm_backward, saved=2)
