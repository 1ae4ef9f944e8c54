"""Row functions of DyT, ELN and BHyT. Backward recomputes the curve and so keeps only ``x``."""

import math

from numpy import float32

from normkit.kernels.cpu.arithmetic import ONE, inverse_rms, projected, tanh
from normkit.kernels.cpu.machine import Pointer
from normkit.kernels.cpu.rows import Row, define, stretch


def dyt(x: Pointer, y: Pointer, row: Row) -> None:
    weight, bias, alpha = row.parameters
    slope = alpha[0]
    for start in range(0, row.width, row.span):
        for i in stretch(row, start):
            y[i] = tanh(slope * x[i]) * weight[i] + bias[i]


def dyt_backward(x: Pointer, dy: Pointer, dx: Pointer, row: Row) -> None:
    weight, _, alpha = row.parameters
    d_weight, d_bias, d_alpha = row.gradients
    slope = alpha[0]
    for start in range(0, row.width, row.span):
        for i in stretch(row, start):
            value, incoming = x[i], dy[i]
            curve = tanh(slope * value)
            d_argument = incoming * weight[i] * (ONE - curve * curve)
            dx[i] = d_argument * slope
            d_weight[i] += incoming * curve
            d_bias[i] += incoming
            d_alpha[i] += d_argument * value


def eln(x: Pointer, y: Pointer, row: Row) -> None:
    weight, bias, beta = row.parameters
    floor = beta[0] + float32(row.constants[0])
    for start in range(0, row.width, row.span):
        for i in stretch(row, start):
            y[i] = x[i] / math.sqrt(floor + x[i] * x[i]) * weight[i] + bias[i]


def eln_backward(x: Pointer, dy: Pointer, dx: Pointer, row: Row) -> None:
    """With ``r = 1 / sqrt(b + x²)`` and ``c = x r``: ``dc/dx = r (1 - c²)``, ``dc/db = -c r²/2``"""
    weight, _, beta = row.parameters
    d_weight, d_bias, d_beta = row.gradients
    floor = beta[0] + float32(row.constants[0])
    for start in range(0, row.width, row.span):
        for i in stretch(row, start):
            value, incoming = x[i], dy[i]
            r = ONE / math.sqrt(floor + value * value)
            curve, common = value * r, incoming * weight[i] * r
            dx[i] = common * (ONE - curve * curve)
            d_weight[i] += incoming * curve
            d_bias[i] += incoming
            d_beta[i] -= float32(0.5) * common * r * curve


def bhyt(x: Pointer, y: Pointer, row: Row) -> None:
    weight, lam, _ = row.parameters
    eps, kappa = row.constants
    row.saved[0] = scale = inverse_rms(x, row.width, eps)
    slope = float32(lam[0] / kappa) * scale
    for start in range(0, row.width, row.span):
        for i in stretch(row, start):
            y[i] = tanh(slope * x[i]) * weight[i]


def bhyt_backward(x: Pointer, dy: Pointer, dx: Pointer, row: Row) -> None:
    """Back through tanh into ``g``, then RMSNorm's gradient of that."""
    weight, lam, _ = row.parameters
    d_weight, d_lam, _ = row.gradients
    _, kappa = row.constants
    scale, g = row.saved[0], row.scratch
    slope = float32(lam[0] / kappa) * scale
    for start in range(0, row.width, row.span):
        for i in stretch(row, start):
            curve, incoming = tanh(slope * x[i]), dy[i]
            g[i] = incoming * weight[i] * (ONE - curve * curve)
            d_weight[i] += incoming * curve
    projection = projected(g, x, scale, row.width)
    d_lam[0] += float32(projection / kappa)
    mean_gz = float32(projection / row.width)
    for i in range(row.width):
        dx[i] = (g[i] - x[i] * scale * mean_gz) * slope


define("dyt", dyt, dyt_backward, saved=0)
define("eln", eln, eln_backward, saved=0)
define("bhyt", bhyt, bhyt_backward, saved=1)
