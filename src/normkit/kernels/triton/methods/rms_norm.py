"""RMSNorm. ``z`` is the normalized row, and ``g = dy * weight``."""

import triton
import triton.language as tl

from normkit.kernels.triton.tiles import METHODS, Method, Row, inverse_rms, rounded


@triton.jit
def norm(x: tl.tensor, row: Row) -> tl.tensor:
    weight, bias, _ = row.parameters
    return rounded(x * row.statistic, row.constants[1]) * weight + bias


@triton.jit
def norm_terms(x: tl.tensor, dy: tl.tensor, row: Row) -> tl.tuple:
    g = dy * row.parameters[0]
    return g * (x * row.statistic), g


@triton.jit
def rms_norm_gradients(
    x: tl.tensor, dy: tl.tensor, row: Row, sum_gz: tl.tensor, _: tl.tensor
) -> tl.tuple:
    """``dx = (g - z mean(g z)) / rms``."""
    z, g = x * row.statistic, dy * row.parameters[0]
    dx = (g - z * (sum_gz / row.width)) * row.statistic
    return dx, dy * rounded(z, row.constants[1]), dy, 0.0


@triton.jit
def weightless(x: tl.tensor, row: Row) -> tl.tensor:
    return x * row.statistic


@triton.jit
def weightless_terms(x: tl.tensor, dy: tl.tensor, row: Row) -> tl.tuple:
    return dy * (x * row.statistic), dy


@triton.jit
def weightless_gradients(
    x: tl.tensor, dy: tl.tensor, row: Row, sum_gz: tl.tensor, _: tl.tensor
) -> tl.tuple:
    return (dy - x * row.statistic * (sum_gz / row.width)) * row.statistic, 0.0, 0.0, 0.0


METHODS.update(
    rms_norm=Method(norm, rms_norm_gradients, inverse_rms, norm_terms),
    weightless_rms_norm=Method(weightless, weightless_gradients, inverse_rms, weightless_terms),
)
