"""Sums, rounding and tanh for row functions, all in forms that vectorize.

A sum over a row takes each `block` in float32 and the blocks in float64, so it does not drift on
long rows. A statistic that would leave float32's range is taken again in float64.
"""

import math

from numpy import float32, float64

from normkit.kernels import BFLOAT16, FLOAT16
from normkit.kernels.cpu import machine
from normkit.kernels.cpu.jit import inline
from normkit.kernels.cpu.machine import Float, Pointer, accumulate

ZERO: Float = float32(0)
ONE: Float = float32(1)
BLOCK = 1024

# A mean square above this has lost nothing to the squares that underflowed.
_SMALLEST_SQUARE = 1e-30


@inline
def block(start: int, stop: int) -> range:
    return range(start, min(start + BLOCK, stop))


@inline
def dot(left: Pointer, right: Pointer, start: int, stop: int) -> float:
    total = 0.0
    for i in range(start, stop):
        total = accumulate(total, float64(left[i]) * float64(right[i]))
    return total


@inline
def projected(dy: Pointer, x: Pointer, scale: Float, width: int) -> float:
    """Return ``sum(dy * (x * scale))``. The scale keeps the terms within float32's range."""
    total = 0.0
    for start in range(0, width, BLOCK):
        partial = ZERO
        for i in block(start, width):
            partial = accumulate(partial, dy[i] * (x[i] * scale))
        total += partial
    return total


@inline
def in_range(squares: float, width: int) -> bool:
    """Return whether a sum of float32 squares can be trusted."""
    return _SMALLEST_SQUARE * width < squares < math.inf


@inline
def quick_dot(left: Pointer, right: Pointer, start: int, stop: int) -> float:
    """Return ``dot``, if the products lie within float32's range."""
    total = 0.0
    for first in range(start, stop, BLOCK):
        partial = ZERO
        for i in block(first, stop):
            partial = accumulate(partial, left[i] * right[i])
        total += partial
    return total


@inline
def sum_of_squares(x: Pointer, width: int) -> float:
    total = quick_dot(x, x, 0, width)
    return total if in_range(total, width) else dot(x, x, 0, width)


@inline
def inverse_rms(x: Pointer, width: int, eps: float) -> Float:
    return float32(math.sqrt(width / (sum_of_squares(x, width) + eps * width)))


@inline
def rounded(value: Float, type_code: float) -> Float:
    """Return ``value`` as it would be after a round trip through the given dtype."""
    if type_code == BFLOAT16:
        return machine.from_bfloat16(machine.to_bfloat16(value))
    if type_code == FLOAT16:
        return machine.from_float16(machine.to_float16(value))
    return value


_SATURATED = float32(10)  # tanh(10) rounds to 1
_ROUNDER = float32(1.5 * 2**23 + 127)  # adding it leaves a biased whole number in the low bits
_TWO_OVER_LN2, _HALF_LN2 = float32(2 / math.log(2)), float32(math.log(2) / 2)
_C1, _C2, _C3, _C4, _C5, _C6, _C7 = (float32(2**k / math.factorial(k)) for k in range(1, 8))


@inline
def tanh(x: Float) -> Float:
    """Return ``e / (e + 2)`` with ``e = expm1(2x)``. libm's tanh would stop a loop vectorizing.

    With ``2x = k ln 2 + 2r`` and ``|2r| <= ln(2) / 2``, ``e = 2^k expm1(2r) + (2^k - 1)``, and
    seven terms of the Taylor series give ``expm1(2r)`` to float32's precision.
    """
    size = abs(x)
    size = _SATURATED if size > _SATURATED else size  # unlike min(), this keeps a NaN
    shifted = size * _TWO_OVER_LN2 + _ROUNDER
    r = size - (shifted - _ROUNDER) * _HALF_LN2
    series = r * (_C1 + r * (_C2 + r * (_C3 + r * (_C4 + r * (_C5 + r * (_C6 + r * _C7))))))
    power = machine.low_bits_to_exponent(shifted)
    e = power * series + (power - ONE)
    return math.copysign(e / (e + float32(2)), x)
