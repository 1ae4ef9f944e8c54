"""LayerNorm and RMSNorm. ``z`` is the normalized row, and ``g = dy * weight``."""

import triton
import triton.language as tl

from normkit.kernels.triton.arithmetic import inverse_rms, rounded
from normkit.kernels.triton.rows import METHODS, Method, Row


@triton.jit
def norm(x: tl.tensor, row: Row) -> tl.tensor:
    weight, bias, _ = row.parameters
    return rounded(x * row.statistic, row.constants[1]) * weight + bias


@triton.jit
def norm_terms(x: tl.tensor, dy: tl.tensor, row: Row) -> tl.tuple:
    g = dy * row.parameters[0]
    return g * (x * row.statistic), g


@triton.jit
def layer_norm_gradients(
    x: tl.tensor, dy: tl.tensor, row: Row, sum_gz: tl.tensor, sum_g: tl.tensor
) -> tl.tuple:
    """``dx = (g - mean(g) - z mean(g z)) / rms``."""
    z, g = x * row.statistic, dy * row.parameters[0]
    dx = (g - sum_g / row.width - z * (sum_gz / row.width)) * row.statistic
    return dx, dy * rounded(z, row.constants[1]), dy, 0.0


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


@triton.jit
def output_terms(z: tl.tensor, dy: tl.tensor, row: Row) -> tl.tuple:
    return dy * z, dy


@triton.jit
def gradients_from_output(
    z: tl.tensor, dy: tl.tensor, row: Row, sum_gz: tl.tensor, sum_g: tl.tensor
) -> tl.tuple:
    """The gradient of either weightless norm, given its output in place of its input."""
    mean_g = tl.where(row.constants[1] != 0, sum_g / row.width, 0.0)
    return (dy - mean_g - z * (sum_gz / row.width)) * row.statistic, 0.0, 0.0, 0.0


_sharing = Method(weightless, gradients_from_output, inverse_rms, output_terms, from_output=True)

METHODS.update(
    layer_norm=Method(norm, layer_norm_gradients, inverse_rms, norm_terms, centred=True),
    rms_norm=Method(norm, rms_norm_gradients, inverse_rms, norm_terms),
    weightless_rms_norm=Method(weightless, weightless_gradients, inverse_rms, weightless_terms),
    memory_sharing=_sharing,
    centred_memory_sharing=_sharing._replace(centred=True),
)
