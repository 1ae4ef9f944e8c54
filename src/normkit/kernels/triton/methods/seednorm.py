"""SeeDNorm."""

import triton
import triton.language as tl

from normkit.kernels.triton.tiles import METHODS, Method, Row, inverse_rms, tanh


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


METHODS["seed_norm"] = Method(
    seed_norm, seed_norm_gradients, inverse_rms, seed_norm_terms, gate_terms, widest=4096
)
