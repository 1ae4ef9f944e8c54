"""The forward and the backward loop over rows, which all methods share.

Python describes a launch in two records, which every thread reads. A ``PLAN`` holds what follows
from a call's dtypes and width, and is packed once. A ``JOB`` holds the addresses of one call.

Rows are cut into ``job.parts`` fixed ranges, and each thread takes ranges until none is left. The
result therefore depends on the number of parts, never on which thread came first.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import carray, types
from numpy import float32, int64

from normkit.kernels import BFLOAT16, FLOAT32
from normkit.kernels.cpu import machine, rows
from normkit.kernels.cpu.jit import inline, native_address, record
from normkit.kernels.cpu.machine import Pointer, accumulate, doubles_at, floats_at, halves_at
from normkit.kernels.cpu.rows import PREFETCH_SPAN, UNCACHED, Row, Run

# A missing parameter has the length 0.
_PARAMETER = np.dtype([("type", "i8"), ("length", "i8"), ("offset", "f8")])

PLAN = np.dtype(
    [
        ("width", "i8"),
        ("longest_run", "i8"),
        ("row_function", "i8"),
        ("add_function", "i8"),
        ("scratch_stride", "i8"),
        ("saved_per_row", "i8"),
        ("first_constant", "f8"),
        ("second_constant", "f8"),
        ("x_size", "i8"),  # bytes a value; 0 if there is no such tensor
        ("result_size", "i8"),
        ("addend_size", "i8"),
        ("other_size", "i8"),
        ("parameter_0", _PARAMETER),
        ("parameter_1", _PARAMETER),
        ("parameter_2", _PARAMETER),
    ]
)

# The rows form an (outer, middle, inner) grid, and a tensor has a stride along each of these axes.
_STRIDES = record("outer", "middle", "inner")

# Address 0 means that there is no such tensor.
JOB = np.dtype(
    [
        ("next_part", "i8"),  # first, since threads draw from it through the job's own address
        ("plan", "i8"),
        ("parts", "i8"),
        ("rows", "i8"),
        ("scratch", "i8"),  # float32, (parts, SCRATCH_ROWS, scratch_stride)
        ("result", "i8"),  # forward: y. Backward: dx
        ("x", "i8"),
        ("parameter_0", "i8"),
        ("parameter_1", "i8"),
        ("parameter_2", "i8"),
        ("saved", "i8"),  # float32, (rows, saved_per_row)
        ("addend", "i8"),  # forward: added to x first. Backward: added to dx last
        ("other", "i8"),  # forward: receives x + addend. Backward: dy
        ("gradient_0", "i8"),
        ("gradient_1", "i8"),
        ("gradient_2", "i8"),
        ("middle", "i8"),
        ("inner", "i8"),  # 0 if all tensors are contiguous, and then the strides are not read
        ("row_strides", _STRIDES),  # in rows, of the addend and of `saved`, which are contiguous
        ("x_strides", _STRIDES),  # in values
        ("result_strides", _STRIDES),
        ("other_strides", _STRIDES),
    ]
)

# Three parameters, their gradients, `Row.scratch`, a dx in waiting, and three rows of float64 sums.
SCRATCH_ROWS = 14


# Parameter gradients are summed in float32 over this many rows, and in float64 beyond.
_BLOCK = 64

# The loops only pass the tensors' pointers on, so to them all look like pointers to float32.
_call_two = machine.inner_caller(rows.signature(FLOAT32, FLOAT32))
_call_three = machine.inner_caller(rows.signature(FLOAT32, FLOAT32, FLOAT32))


def add(left: Pointer, right: Pointer, total: Pointer, row: Row) -> None:
    for i in range(row.width):
        total[i] = left[i] + right[i]


@inline
def read(address: int, type_code: int, count: int, buffer: Pointer) -> Pointer:
    """Return ``count`` values as float32: where they lie if they are, else in ``buffer``."""
    if type_code == FLOAT32:
        return floats_at(address)
    source = halves_at(address)
    if type_code == BFLOAT16:
        for i in range(count):
            buffer[i] = machine.from_bfloat16(source[i])
    else:
        for i in range(count):
            buffer[i] = machine.from_float16(source[i])
    return buffer


@inline
def write(values: Pointer, count: int, address: int, type_code: int) -> None:
    """Round ``count`` float64 values into a tensor."""
    floats, halves = floats_at(address), halves_at(address)
    if type_code == FLOAT32:
        for i in range(count):
            floats[i] = float32(values[i])
    elif type_code == BFLOAT16:
        for i in range(count):
            halves[i] = machine.to_bfloat16(float32(values[i]))
    else:
        for i in range(count):
            halves[i] = machine.to_float16(float32(values[i]))


@inline
def _plan(job: Any) -> Any:
    return carray(machine.anything_at(job.plan), 1, PLAN)[0]


@inline
def _along(strides: Any, place: tuple[int, int, int]) -> tuple[int, int]:
    """Return where a row begins, and how much further the next one does."""
    outer, middle, inner = place
    return outer * strides.outer + middle * strides.middle + inner * strides.inner, strides.inner


@inline
def _locate(job: Any, plan: Any, index: int, first: int, stop: int) -> Any:
    """Describe the run that begins at a row. It stays within one ``_BLOCK`` of its part.

    Return its length, and then an address and a step in bytes for each of x, the result, the
    addend, the other tensor and the saved statistics.
    """
    width = plan.width
    length = min(stop - index, plan.longest_run, _BLOCK - (index - first) % _BLOCK)
    if job.inner == 0:
        row = (index, int64(1))
        x = result = other = (index * width, width)
    else:
        rest, inner = divmod(index, job.inner)
        place, length = (*divmod(rest, job.middle), inner), min(length, job.inner - inner)
        row, x = _along(job.row_strides, place), _along(job.x_strides, place)
        result, other = _along(job.result_strides, place), _along(job.other_strides, place)
    return length, (
        _in_bytes(job.x, plan.x_size, x),
        _in_bytes(job.result, plan.result_size, result),
        _in_bytes(job.addend, plan.addend_size * width, row),
        _in_bytes(job.other, plan.other_size, other),
        _in_bytes(job.saved, 4 * plan.saved_per_row, row),
    )


@inline
def _in_bytes(address: int, size: int, start_and_step: tuple[int, int]) -> tuple[int, int]:
    return address + size * start_and_step[0], size * start_and_step[1]


@inline
def _scratch(job: Any, plan: Any, part: int) -> tuple[Any, Any, Any]:
    """Return a part's rows for parameters, for their gradients, and for values in flight.

    The last is a bare address, with room for a whole run.
    """
    step = 4 * plan.scratch_stride
    a = job.scratch + part * SCRATCH_ROWS * step
    b, c = a + 3 * step, a + 6 * step
    return (
        (floats_at(a), floats_at(a + step), floats_at(a + 2 * step)),
        (floats_at(b), floats_at(b + step), floats_at(b + 2 * step)),
        (floats_at(c), c + step),
    )


@inline
def _sums(job: Any, plan: Any, part: int, slot: int) -> Pointer:
    return doubles_at(job.scratch + 4 * plan.scratch_stride * (part * SCRATCH_ROWS + 8 + 2 * slot))


@inline
def _load_parameters(job: Any, plan: Any, buffers: Any) -> None:
    """Fill each buffer with ``offset + parameter``, in float32."""
    addresses, width = (job.parameter_0, job.parameter_1, job.parameter_2), plan.width
    for slot, parameter in enumerate((plan.parameter_0, plan.parameter_1, plan.parameter_2)):
        buffer, offset = buffers[slot], float32(parameter.offset)
        values = read(addresses[slot], parameter.type, parameter.length, buffer)
        if parameter.length == width:
            for i in range(width):
                buffer[i] = values[i] + offset
        else:
            fill = values[0] + offset if parameter.length else offset
            for i in range(width):
                buffer[i] = fill


@inline
def _bits(first: int, second: int, third: int) -> int:
    return (first != 0) + 2 * (second != 0) + 4 * (third != 0)


@inline
def _row(job: Any, plan: Any, saved: int, scratch: Any, upcoming: Any) -> Row:
    parameters, gradients, (own, spare) = scratch
    prefetches = job.rows * plan.width >= UNCACHED
    x, result, addend, other, _ = upcoming
    return Row(
        plan.width,
        (plan.first_constant, plan.second_constant),
        parameters,
        gradients,
        floats_at(saved if job.saved else spare),
        own,
        _bits(job.parameter_0, job.parameter_1, job.parameter_2),
        _bits(job.gradient_0, job.gradient_1, job.gradient_2),
        prefetches,
        PREFETCH_SPAN if prefetches else plan.width,
        (
            (x[0], plan.x_size),
            (result[0], plan.result_size),
            (addend[0], plan.addend_size),
            (other[0], plan.other_size),
        ),
    )


@inline
def _run(length: int, steps: tuple[int, int, int], places: Any) -> Run:
    x, result, addend, other, saved = places
    return Run(length, steps, saved[1], (x[1], result[1], addend[1], other[1]))


@inline
def _apply(function: int, a: Any, b: Any, c: Any, row: Row, length: int, places: Any) -> None:
    run = _run(length, (a[1], b[1], c[1]), places)
    _call_three(function, (floats_at(a[0]), floats_at(b[0]), floats_at(c[0]), row, run))


def forward(address: Any) -> None:
    job = carray(address, 1, JOB)[0]
    plan = _plan(job)
    while True:
        part = machine.take_ticket(address)
        if part >= job.parts:
            return
        scratch = _scratch(job, plan, part)
        _load_parameters(job, plan, scratch[0])
        first, stop = job.rows * part // job.parts, job.rows * (part + 1) // job.parts
        index, upcoming = first, _locate(job, plan, first, first, stop)
        while index < stop:
            length, places = upcoming
            x, y, addend, total, saved = places
            index += length
            upcoming = _locate(job, plan, index, first, stop)
            row = _row(job, plan, saved[0], scratch, upcoming[1])
            if job.addend:  # the norm reads the sum back, as it was rounded
                _apply(plan.add_function, x, addend, total, row, length, places)
                x = total
            run = _run(length, (x[1], y[1], y[1]), places)
            _call_two(plan.row_function, (floats_at(x[0]), floats_at(y[0]), row, run))


def backward(address: Any) -> None:
    job = carray(address, 1, JOB)[0]
    plan = _plan(job)
    width, wanted = plan.width, (job.gradient_0, job.gradient_1, job.gradient_2)
    while True:
        part = machine.take_ticket(address)
        if part >= job.parts:
            return
        parameters, gradients, (_, spare) = scratch = _scratch(job, plan, part)
        _load_parameters(job, plan, parameters)
        first, stop = job.rows * part // job.parts, job.rows * (part + 1) // job.parts
        index, upcoming = first, _locate(job, plan, first, first, stop)
        for block in range(first, stop, _BLOCK):
            for gradient in gradients:
                for i in range(width):
                    gradient[i] = 0
            while index < min(block + _BLOCK, stop):
                length, places = upcoming
                x, result, addend, dy, saved = places
                index += length
                upcoming = _locate(job, plan, index, first, stop)
                row = _row(job, plan, saved[0], scratch, upcoming[1])
                dx = result if job.result and not job.addend else (spare, 4 * width)
                _apply(plan.row_function, x, dy, dx, row, length, places)
                if job.addend:
                    _apply(plan.add_function, dx, addend, result, row, length, places)
            for slot, gradient in enumerate(gradients):
                if wanted[slot]:
                    sums = _sums(job, plan, part, slot)
                    for i in range(width):
                        sums[i] = gradient[i] + (0.0 if block == first else sums[i])


def collect(address: Any) -> None:
    """After ``backward``, add up the parts' sums into the parameters' gradients."""
    job = carray(address, 1, JOB)[0]
    plan = _plan(job)
    width, targets = plan.width, (job.gradient_0, job.gradient_1, job.gradient_2)
    for slot, parameter in enumerate((plan.parameter_0, plan.parameter_1, plan.parameter_2)):
        if targets[slot]:
            totals = _sums(job, plan, 0, slot)
            for part in range(1, job.parts):
                sums = _sums(job, plan, part, slot)
                for i in range(width):
                    totals[i] += sums[i]
            if parameter.length == 1:
                total = 0.0
                for i in range(width):
                    total = accumulate(total, totals[i])
                totals[0] = total
            write(totals, parameter.length, targets[slot], parameter.type)


@functools.cache
def address_of(loop: Callable[[Any], None]) -> int:
    return native_address(loop, types.void(types.voidptr))
