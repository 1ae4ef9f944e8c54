"""What a method's row functions are given, and how each is compiled into a loop.

A row of an attention head is so short that a call, and the set-up of loops of unknown length, take
several times longer than its arithmetic. So the shared loops call once for a *run* of evenly spaced
rows, and the usual widths of a head are constants in code of their own.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from numba import types

from normkit.kernels.cpu.jit import inline, inner_address, pasted, specialized
from normkit.kernels.cpu.machine import (
    Pointer,
    advanced,
    arguments_are_apart,
    over_pointers,
    prefetch,
)

PARAMETER_SLOTS = 3
PREFETCH_SPAN, _SHORT = 128, 64

# A tensor with fewer values is likely in cache already, and prefetching it only costs time.
UNCACHED = 1 << 20


class Row(NamedTuple):
    """What a row function needs besides its input and output. All pointers are to float32."""

    width: int
    constants: tuple[float, float]
    parameters: tuple[Pointer, Pointer, Pointer]  # a scalar is repeated along the row
    gradients: tuple[Pointer, Pointer, Pointer]  # backward adds to these; a scalar's at any index
    saved: Pointer  # this row's statistics: forward writes them, backward reads them
    scratch: Pointer  # a row for intermediate values, which dx may be too narrow to hold
    given: int  # bit n is set if the call has parameter n
    learning: int  # bit n is set if the gradient of parameter n is wanted
    prefetches: bool
    span: int  # how many channels a `stretch` has
    upcoming: tuple[tuple[int, int], ...]  # a row to come, in each tensor: address, bytes a value


@inline
def prefetch_span(tensors: Any, start: int, count: int) -> None:
    """Prefetch ``count`` values from ``start`` on, given addresses and bytes a value."""
    for address, size in tensors:
        first = address + size * start
        if size:
            for offset in range(0, 2 * count, 64):
                prefetch(first + offset)
        if size == 4:
            for offset in range(2 * count, 4 * count, 64):
                prefetch(first + offset)


@inline
def stretch(row: Row, start: int) -> range:
    """Return ``row.span`` channels from ``start`` on, and prefetch the same of the next row.

    A row function's longest loop goes stretch by stretch. Memory then works on the next row while
    the processor works on this one, where otherwise they would take turns.
    """
    if row.prefetches:
        prefetch_span(row.upcoming, start, PREFETCH_SPAN if row.width > _SHORT else _SHORT)
    return range(start, min(start + row.span, row.width))


class RowFunctions(NamedTuple):
    forward: Callable[[Pointer, Pointer, Row], None]
    backward: Callable[[Pointer, Pointer, Pointer, Row], None]
    saved: int  # how many statistics a row keeps for backward


ROW_FUNCTIONS: dict[str, RowFunctions] = {}


def define(name: str, forward: Any, backward: Any, *, saved: int) -> None:
    """Make two row functions available as ``Kernel(name)``."""
    ROW_FUNCTIONS[name] = RowFunctions(forward, backward, saved)


_WIDTHS = (32, 64, 128)
_MODES = (0, 1, 2)  # a second constant that small chooses a branch: a rounding, or a single head
_MOST_ROWS, _MOST_VALUES = 16, 1024


class Run(NamedTuple):
    """How to get from a run's first row to the others. Steps are in bytes."""

    length: int
    steps: tuple[int, int, int]  # of the row function's tensors, in order
    saved_step: int
    upcoming_steps: tuple[int, int, int, int]


class Known(NamedTuple):
    """What a loop is compiled for. A negative value is read from the row instead."""

    width: int
    second_constant: int


def known(width: int, second_constant: float) -> Known:
    mode = int(second_constant) if second_constant in _MODES else -1
    return Known(width if width in _WIDTHS else -1, mode)


def longest(width: int) -> int:
    """Return the most rows in a run, which must fit the first cache with room to spare."""
    return max(1, min(_MOST_ROWS, _MOST_VALUES // width))


# Each compiled copy of the two loops below has its own.
_function: Any = None
_known = Known(-1, -1)


@inline
def _later(row: Row, run: Run, count: int, known: Known) -> Row:
    """Return the row that comes ``count`` after a run's first."""
    width, mode = known
    (a, b, c, d), steps = row.upcoming, run.upcoming_steps
    return Row(
        row.width if width < 0 else width,
        (row.constants[0], row.constants[1] if mode < 0 else float(mode)),
        row.parameters,
        row.gradients,
        advanced(row.saved, count * run.saved_step),
        row.scratch,
        row.given,
        row.learning,
        row.prefetches,
        row.span if width < 0 else width,
        (
            (a[0] + count * steps[0], a[1]),
            (b[0] + count * steps[1], b[1]),
            (c[0] + count * steps[2], c[1]),
            (d[0] + count * steps[3], d[1]),
        ),
    )


def _over_two(x: Pointer, y: Pointer, row: Row, run: Run) -> None:
    arguments_are_apart()
    x_step, y_step, _ = run.steps
    for k in range(run.length):
        _function(advanced(x, k * x_step), advanced(y, k * y_step), _later(row, run, k, _known))


def _over_three(a: Pointer, b: Pointer, c: Pointer, row: Row, run: Run) -> None:
    arguments_are_apart()
    a_step, b_step, c_step = run.steps
    for k in range(run.length):
        first, second = advanced(a, k * a_step), advanced(b, k * b_step)
        _function(first, second, advanced(c, k * c_step), _later(row, run, k, _known))


# Numba's types of the two tuples.
_INT, _FLOATS = types.int64, types.CPointer(types.float32)
_SLOTS = types.UniTuple(_FLOATS, PARAMETER_SLOTS)
_PLACES = types.UniTuple(types.UniTuple(_INT, 2), 4)
_VALUES = (_INT, types.UniTuple(types.float64, 2), _SLOTS, _SLOTS, _FLOATS, _FLOATS)
_ROW = types.NamedTuple((*_VALUES, _INT, _INT, types.boolean, _INT, _PLACES), Row)
_RUN = types.NamedTuple((_INT, types.UniTuple(_INT, 3), _INT, types.UniTuple(_INT, 4)), Run)


def signature(*type_codes: int) -> Any:
    """Return the signature ``(x, y, row, run)`` or ``(x, dy, dx, row, run)`` for these dtypes."""
    return over_pointers(type_codes, _ROW, _RUN)


@functools.cache
def address(function: Callable[..., None], known: Known, *type_codes: int) -> int:
    """Compile a row function's loop over a run, or load it from disk."""
    loop = _over_two if len(type_codes) == 2 else _over_three
    name = "_".join(map(str, (function.__name__, *known, *type_codes))).replace("-1", "any")
    copy = specialized(loop, name, _function=pasted(function), _known=known)
    return inner_address(copy, signature(*type_codes))
