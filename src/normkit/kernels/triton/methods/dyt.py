"""DyT, ELN and BHyT. Backward recomputes the curve and so keeps only ``x``."""

import triton
import triton.language as tl

from normkit.kernels.triton.tiles import METHODS, Method, Row, inverse_rms, tanh


@triton.jit
def dyt(x: tl.tensor, row: Row) -> tl.tensor:
    weight, bias, alpha = row.parameters
    return tanh(alpha * x) * weight + bias


@triton.jit
def dyt_gradients(x: tl.tensor, dy: tl.tensor, row: Row, _: tl.tensor, __: tl.tensor) -> tl.tuple:
    weight, alpha = row.parameters[0], row.parameters[2]
    curve = tanh(alpha * x)
    d_argument = dy * weight * (1.0 - curve * curve)
    return d_argument * alpha, dy * curve, dy, d_argument * x


@triton.jit
def eln(x: tl.tensor, row: Row) -> tl.tensor:
    weight, bias, beta = row.parameters
    return x * tl.rsqrt(beta + row.constants[0] + x * x) * weight + bias


@triton.jit
def eln_gradients(x: tl.tensor, dy: tl.tensor, row: Row, _: tl.tensor, __: tl.tensor) -> tl.tuple:
    """With ``r = 1 / sqrt(b + x²)`` and ``c = x r``: ``dc/dx = r (1 - c²)``, ``dc/db = -c r²/2``"""
    weight, beta = row.parameters[0], row.parameters[2]
    r = tl.rsqrt(beta + row.constants[0] + x * x)
    curve, common = x * r, dy * weight * r
    return common * (1.0 - curve * curve), dy * curve, dy, -0.5 * common * r * curve


@triton.jit
def bhyt_slope(row: Row) -> tl.tensor:
    return row.parameters[1] / row.constants[1] * row.statistic


@triton.jit
def bhyt(x: tl.tensor, row: Row) -> tl.tensor:
    return tanh(bhyt_slope(row) * x) * row.parameters[0]


@triton.jit
def bhyt_terms(x: tl.tensor, dy: tl.tensor, row: Row) -> tl.tuple:
    curve = tanh(bhyt_slope(row) * x)
    return dy * row.parameters[0] * (1.0 - curve * curve) * (x * row.statistic), 0.0


@triton.jit
def bhyt_gradients(
    x: tl.tensor, dy: tl.tensor, row: Row, sum_gz: tl.tensor, _: tl.tensor
) -> tl.tuple:
    """Back through tanh into ``g``, then RMSNorm's gradient of that."""
    slope, z = bhyt_slope(row), x * row.statistic
    curve = tanh(slope * x)
    g = dy * row.parameters[0] * (1.0 - curve * curve)
    mean_gz = sum_gz / row.width
    return (g - z * mean_gz) * slope, dy * curve, mean_gz / row.constants[1], 0.0


METHODS.update(
    dyt=Method(dyt, dyt_gradients, scalar=2),
    eln=Method(eln, eln_gradients, scalar=2),
    bhyt=Method(bhyt, bhyt_gradients, inverse_rms, bhyt_terms, scalar=1),
)
