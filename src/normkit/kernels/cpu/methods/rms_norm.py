"""Row functions of RMSNorm. ``z`` is the normalized row, and ``g = dy * weight``."""

from numpy import float32

from normkit.kernels.cpu.arithmetic import BLOCK, ZERO, block, inverse_rms, projected, rounded
from normkit.kernels.cpu.machine import Pointer, accumulate
from normkit.kernels.cpu.rows import Row, define, stretch

_BIAS = 1 << 1  # few RMSNorms have one, and a wide row of zeros would crowd the first cache


def rms_norm(x: Pointer, y: Pointer, row: Row) -> None:
    weight, bias, _ = row.parameters
    eps, rounding = row.constants
    row.saved[0] = scale = inverse_rms(x, row.width, eps)
    if row.given & _BIAS:
        for start in range(0, row.width, row.span):
            for i in stretch(row, start):
                y[i] = rounded(x[i] * scale, rounding) * weight[i] + bias[i]
    else:
        for start in range(0, row.width, row.span):
            for i in stretch(row, start):
                y[i] = rounded(x[i] * scale, rounding) * weight[i]


def rms_norm_backward(x: Pointer, dy: Pointer, dx: Pointer, row: Row) -> None:
    """``dx = (g - z mean(g z)) / rms``."""
    weight, _, _ = row.parameters
    d_weight, d_bias, _ = row.gradients
    _, rounding = row.constants
    scale = row.saved[0]
    projection = 0.0
    for start in range(0, row.width, BLOCK):
        sum_gz = ZERO
        for i in block(start, row.width):
            z, incoming = x[i] * scale, dy[i]
            sum_gz = accumulate(sum_gz, incoming * weight[i] * z)
            if row.learning:
                d_weight[i] += incoming * rounded(z, rounding)
        projection += sum_gz
    if row.learning & _BIAS:
        for i in range(row.width):
            d_bias[i] += dy[i]
    mean_gz = float32(projection / row.width)
    for start in range(0, row.width, row.span):
        for i in stretch(row, start):
            dx[i] = (dy[i] * weight[i] - x[i] * scale * mean_gz) * scale


def weightless_rms_norm(x: Pointer, y: Pointer, row: Row) -> None:
    row.saved[0] = scale = inverse_rms(x, row.width, row.constants[0])
    for start in range(0, row.width, row.span):
        for i in stretch(row, start):
            y[i] = x[i] * scale


def weightless_rms_norm_backward(x: Pointer, dy: Pointer, dx: Pointer, row: Row) -> None:
    scale = row.saved[0]
    mean_gz = float32(projected(dy, x, scale, row.width) / row.width)
    for start in range(0, row.width, row.span):
        for i in stretch(row, start):
            dx[i] = (dy[i] - x[i] * scale * mean_gz) * scale


define("rms_norm", rms_norm, rms_norm_backward, saved=1)
define("weightless_rms_norm", weightless_rms_norm, weightless_rms_norm_backward, saved=1)
