"""Row functions of SeeDNorm."""

from numpy import float32

from normkit.kernels.cpu.arithmetic import BLOCK, ONE, ZERO, block, dot, inverse_rms, tanh
from normkit.kernels.cpu.jit import inline
from normkit.kernels.cpu.machine import Float, Pointer, accumulate
from normkit.kernels.cpu.rows import Row, define, stretch


def seed_norm(x: Pointer, y: Pointer, row: Row) -> None:
    weight, alpha, beta = row.parameters
    eps, heads = row.constants
    row.saved[0] = scale = inverse_rms(x, row.width, eps)
    if heads == 1:
        row.saved[1] = gate = tanh(float32(dot(x, beta, 0, row.width)))
        for start in range(0, row.width, row.span):
            for i in stretch(row, start):
                y[i] = x[i] * scale * (weight[i] + alpha[i] * gate)
        return
    size = row.width // int(heads)
    row.saved[1] = ZERO
    for start in range(0, row.width, size):
        gate = tanh(float32(dot(x, beta, start, start + size)))
        for i in range(start, start + size):
            y[i] = x[i] * scale * (weight[i] + alpha[i] * gate)


@inline
def _through_head(
    x: Pointer, dy: Pointer, row: Row, gate: Float, start: int, stop: int
) -> tuple[float, Float]:
    """Add to the gains' gradients. Return the head's ``sum(g z)``, and ``x · beta``'s gradient."""
    weight, alpha, _ = row.parameters
    d_weight, d_alpha, _ = row.gradients
    scale = row.saved[0]
    projection = d_gate = 0.0
    for first in range(start, stop, BLOCK):
        by_weight = by_alpha = ZERO
        for i in block(first, stop):
            d_gain = dy[i] * (x[i] * scale)
            by_weight = accumulate(by_weight, d_gain * weight[i])
            by_alpha = accumulate(by_alpha, d_gain * alpha[i])
            d_weight[i] += d_gain
            d_alpha[i] += d_gain * gate
        projection, d_gate = projection + by_weight, d_gate + by_alpha
    return projection + d_gate * gate, float32(d_gate) * (ONE - gate * gate)


def seed_norm_backward(x: Pointer, dy: Pointer, dx: Pointer, row: Row) -> None:
    """RMSNorm's gradient under the gain ``weight + alpha gate``, plus the path through the gate."""
    weight, alpha, beta = row.parameters
    d_beta, scale, heads = row.gradients[2], row.saved[0], int(row.constants[1])
    if heads == 1:
        gate = row.saved[1]
        projection, d_dot = _through_head(x, dy, row, gate, 0, row.width)
        mean_gz = float32(projection / row.width)
        for start in range(0, row.width, row.span):
            for i in stretch(row, start):
                value, g = x[i], dy[i] * (weight[i] + alpha[i] * gate)
                dx[i] = (g - value * scale * mean_gz) * scale + d_dot * beta[i]
                d_beta[i] += d_dot * value
        return
    projection, size = 0.0, row.width // heads
    for start in range(0, row.width, size):
        gate = tanh(float32(dot(x, beta, start, start + size)))
        share, d_dot = _through_head(x, dy, row, gate, start, start + size)
        projection += share
        for i in range(start, start + size):
            row.scratch[i] = dy[i] * (weight[i] + alpha[i] * gate) * scale + d_dot * beta[i]
            d_beta[i] += d_dot * x[i]
    correction = float32(projection / row.width) * scale
    for start in range(0, row.width, row.span):
        for i in stretch(row, start):
            dx[i] = row.scratch[i] - x[i] * scale * correction


define("seed_norm", seed_norm, seed_norm_backward, saved=2)
