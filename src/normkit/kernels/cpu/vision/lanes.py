"""Sixteen values at a time, written as LLVM's portable vectors.

A formula over ``Lanes`` is ordinary Python. It runs once, while its loop is compiled, and each of
its operators writes an instruction. LLVM cuts the vectors to the processor's own width.
"""

import math
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numpy.polynomial import Chebyshev, Polynomial

from normkit.kernels import BFLOAT16, FLOAT16, FLOAT32
from normkit.kernels.cpu.machine import decoded, encoded

WIDTH = 16
FLOAT64 = -1  # beside the codes of the dtypes that tensors have

_INT16, _INT32 = ir.IntType(16), ir.IntType(32)
STORED = {FLOAT64: ir.DoubleType(), FLOAT32: ir.FloatType(), BFLOAT16: _INT16, FLOAT16: _INT16}
_MANGLED = {FLOAT64: "f64", FLOAT32: "f32", BFLOAT16: "i16", FLOAT16: "i16"}
_FLOATS, _DOUBLES = (ir.VectorType(STORED[code], WIDTH) for code in (FLOAT32, FLOAT64))
_WORDS = ir.VectorType(_INT32, WIDTH)

Operand: TypeAlias = "Lanes | float"


class Lanes:
    """A vector of float32, of float64 or of truth values. Numbers take the vector's type."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value

    def like(self, other: Operand) -> "Lanes":
        if isinstance(other, Lanes):
            return other
        return Lanes(self.builder, self.value.type(float(other)))

    def _with(self, instruction: str, other: Operand) -> "Lanes":
        emit = getattr(self.builder, instruction)
        return Lanes(self.builder, emit(self.value, self.like(other).value, flags=("contract",)))

    def _compared(self, relation: str, other: Operand) -> "Lanes":
        truth = self.builder.fcmp_ordered(relation, self.value, self.like(other).value)
        return Lanes(self.builder, truth)

    def __add__(self, other: Operand) -> "Lanes":
        return self._with("fadd", other)

    def __sub__(self, other: Operand) -> "Lanes":
        return self._with("fsub", other)

    def __mul__(self, other: Operand) -> "Lanes":
        return self._with("fmul", other)

    def __truediv__(self, other: Operand) -> "Lanes":
        return self._with("fdiv", other)

    def __rsub__(self, other: float) -> "Lanes":
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> "Lanes":
        return self.like(other) / self

    def __gt__(self, other: Operand) -> "Lanes":
        return self._compared(">", other)

    def __lt__(self, other: Operand) -> "Lanes":
        return self._compared("<", other)

    def equals(self, other: Operand) -> "Lanes":
        return self._compared("==", other)

    def wide(self) -> "Lanes":
        """Return the values in float64."""
        if self.value.type == _DOUBLES:
            return self
        return Lanes(self.builder, self.builder.fpext(self.value, _DOUBLES))

    def rounded(self, code: int) -> "Lanes":
        """Return the values as they would be after a round trip through a dtype."""
        return Lanes(
            self.builder, decoded(self.builder, encoded(self.builder, self.value, code), code)
        )

    def total(self) -> Any:
        """Return the sum of the lanes, as one float64."""
        builder, values, size = self.builder, self.wide().value, WIDTH
        while size := size // 2:
            order = ir.Constant(_WORDS, [_INT32(lane ^ size) for lane in range(WIDTH)])
            values = builder.fadd(values, builder.shuffle_vector(values, values, order))
        return builder.extract_element(values, _INT32(0))


def where(condition: Lanes, chosen: Operand, other: Operand) -> Lanes:
    """Select, so that a NaN that is not chosen leaves no trace. One side must be ``Lanes``."""
    model = chosen if isinstance(chosen, Lanes) else other
    assert isinstance(model, Lanes)
    builder, sides = model.builder, (model.like(chosen).value, model.like(other).value)
    return Lanes(builder, builder.select(condition.value, *sides))


_ROUNDER = 1.5 * 2**23 + 127  # adding it leaves a biased whole number in the low bits

# The coefficients of a polynomial that is within 1.1e-7 of exp(r) for |r| <= ln(2) / 2.
_EXP = (
    Chebyshev.interpolate(np.exp, 5, (-math.log(2) / 2, math.log(2) / 2))
    .convert(kind=Polynomial)
    .coef
)


def sigmoid(x: Lanes) -> Lanes:
    """Return ``1 / (1 + 2^k exp(r))``, with ``-x = k ln 2 + r`` and ``|r| <= ln(2) / 2``."""
    # At -89 the power overflows, which gives exactly 0. Unlike min and max, these keep a NaN.
    x = where(x < -89, -89, x)
    x = where(x > 30, 30, x)
    shifted = x * (-1 / math.log(2)) + _ROUNDER
    r = (shifted - _ROUNDER) * -math.log(2) - x
    # In pairs, since the loop's speed depends on its longest chain of operations.
    low, middle, high = (r * _EXP[order + 1] + _EXP[order] for order in (0, 2, 4))
    square = r * r
    series = (high * square + middle) * square + low
    builder = x.builder
    exponent = builder.shl(builder.bitcast(shifted.value, _WORDS), _WORDS(23))
    return 1 / (series * Lanes(builder, builder.bitcast(exponent, _FLOATS)) + 1)


def repeated(builder: Any, scalar: Any) -> Lanes:
    empty = ir.Constant(ir.VectorType(scalar.type, WIDTH), ir.Undefined)
    first = builder.insert_element(empty, scalar, _INT32(0))
    return Lanes(builder, builder.shuffle_vector(first, empty, _WORDS(0)))


def first_lanes(builder: Any, count: Any) -> Lanes:
    """Return the mask that is true in the first ``count`` lanes."""
    numbers = ir.Constant(_WORDS, [_INT32(lane) for lane in range(WIDTH)])
    limit = repeated(builder, builder.trunc(count, _INT32)).value
    return Lanes(builder, builder.icmp_signed("<", numbers, limit))


class Memory:
    """Values of one type at an address. Under a mask, the other lanes' memory is not touched."""

    def __init__(self, builder: Any, address: Any, code: int) -> None:
        self.builder, self.code = builder, code
        self.base = builder.inttoptr(address, STORED[code].as_pointer())
        self._vector = ir.VectorType(STORED[code], WIDTH)

    def at(self, index: Any) -> Any:
        return self.builder.gep(self.base, [index])

    def load(self, index: Any, mask: Lanes | None) -> Lanes:
        builder = self.builder
        pointer = builder.bitcast(self.at(index), self._vector.as_pointer())
        if mask is None:
            stored = builder.load(pointer, align=1)
        else:
            zeros = ir.Constant(self._vector, None)
            stored = self._masked("load", self._vector, pointer, _INT32(1), mask.value, zeros)
        return Lanes(builder, decoded(builder, stored, self.code))

    def store(self, index: Any, lanes: Lanes, mask: Lanes | None) -> None:
        pointer = self.builder.bitcast(self.at(index), self._vector.as_pointer())
        stored = encoded(self.builder, lanes.value, self.code)
        if mask is None:
            self.builder.store(stored, pointer, align=1)
        else:
            self._masked("store", ir.VoidType(), stored, pointer, _INT32(1), mask.value)

    def prefetch(self, index: Any) -> None:
        """Start loading a cache line. Any index is safe."""
        pointer = self.builder.bitcast(self.at(index), ir.IntType(8).as_pointer())
        self._call("llvm.prefetch.p0", ir.VoidType(), pointer, _INT32(0), _INT32(2), _INT32(1))

    def _masked(self, access: str, result: Any, *arguments: Any) -> Any:
        name = f"llvm.masked.{access}.v{WIDTH}{_MANGLED[self.code]}.p0"
        return self._call(name, result, *arguments)

    def _call(self, name: str, result: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self.builder.call(function, arguments)
