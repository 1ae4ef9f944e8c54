"""ScaleNorm and SeeDNorm."""

import triton
import triton.language as tl

from normkit.kernels.triton.arithmetic import inverse_rms, tanh
from normkit.kernels.triton.rows import METHODS, Method, Row


@triton.jit
def length(squares: tl.tensor, width: tl.tensor, eps: tl.tensor) -> tl.tensor:
    return tl.sqrt(squares)


@triton.jit
def inverse_length(row: Row) -> tl.tensor:
    eps = row.constants[0]
    return 1.0 / tl.where(row.statistic < eps, eps, row.statistic)  # maximum() would drop a NaN


@triton.jit
def scale_norm(x: tl.tensor, row: Row) -> tl.tensor:
    return x * inverse_length(row) * row.parameters[0]


@triton.jit
def scale_norm_terms(x: tl.tensor, dy: tl.tensor, row: Row) -> tl.tuple:
    return dy * (x * inverse_length(row)), 0.0


@triton.jit
def scale_norm_gradients(
    x: tl.tensor, dy: tl.tensor, row: Row, projection: tl.tensor, _: tl.tensor
) -> tl.tuple:
    """``dx = weight (dy - z sum(dy z)) / length``; a floored length has no second term."""
    scale = inverse_length(row)
    z, along = x * scale, tl.where(row.statistic < row.constants[0], 0.0, projection)
    return (dy - z * along) * (scale * row.parameters[0]), dy * z, 0.0, 0.0


@triton.jit
def gate_terms(x: tl.tensor, parameters: tl.tuple) -> tl.tensor:
    return x * parameters[2]


@triton.jit
def seed_norm(x: tl.tensor, row: Row) -> tl.tensor:
    weight, alpha, _ = row.parameters
    return x * row.statistic * (weight + alpha * tanh(row.head_sum))


@triton.jit
def seed_norm_terms(x: tl.tensor, dy: tl.tensor, row: Row) -> tl.tuple:
    weight, alpha, _ = row.parameters
    d_gain = dy * (x * row.statistic)
    return d_gain * (weight + alpha * tanh(row.head_sum)), d_gain * alpha


@triton.jit
def seed_norm_gradients(
    x: tl.tensor, dy: tl.tensor, row: Row, projection: tl.tensor, d_gate: tl.tensor
) -> tl.tuple:
    """RMSNorm's gradient under the gain ``weight + alpha gate``, plus the path through the gate."""
    weight, alpha, beta = row.parameters
    z, gate = x * row.statistic, tanh(row.head_sum)
    d_dot, d_gain = d_gate * (1.0 - gate * gate), dy * z
    dx = (dy * (weight + alpha * gate) - z * (projection / row.width)) * row.statistic
    return dx + d_dot * beta, d_gain, d_gain * gate, d_dot * x


METHODS.update(
    scale_norm=Method(scale_norm, scale_norm_gradients, length, scale_norm_terms, scalar=0),
    seed_norm=Method(
        seed_norm, seed_norm_gradients, inverse_rms, seed_norm_terms, gate_terms, widest=4096
    ),
)
