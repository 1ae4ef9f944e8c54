"""The sums along both axes of a stack of matrices, in one reading of them."""

from typing import Any, NamedTuple

import numpy as np
from numba import carray
from numpy import float64, uint32
from numpy.typing import NDArray

from normkit.kernels.cpu import loops, machine, threads
from normkit.kernels.cpu.jit import packer, record
from normkit.kernels.cpu.machine import accumulate, doubles_at, floats_at, words_at

_SIZES = ("next_part", "pieces", "matrices", "rows", "columns")
_ADDRESSES = ("x", "counted", "row_sums", "row_peaks", "column_sums", "column_peaks")
_JOB = record(*_SIZES, *_ADDRESSES)
_pack = packer(_JOB)

# Magnitudes are compared as integers: that vectorizes, and ranks NaN above infinity.
_MAGNITUDE = uint32(0x7FFFFFFF)


class Margin(NamedTuple):
    """For each matrix and each of its rows, or columns."""

    sums: NDArray[float64]
    squares: NDArray[float64]
    peaks: NDArray[np.float32]  # the largest magnitudes


def margins(x: NDArray[np.float32], counted: NDArray[np.bool_] | bool) -> tuple[Margin, Margin]:
    """Summarize the rows of ``(matrices, rows, columns)``, and the columns of ``counted`` rows."""
    x, (matrices, rows, columns) = np.ascontiguousarray(x, np.float32), x.shape
    flags = np.full((matrices, rows), counted, bool)
    parts = threads.count_parts(matrices * rows, columns)
    pieces = -(-parts // matrices)  # of each matrix, with sums of their own for the columns
    row_sums, row_peaks = np.empty((matrices, rows, 2)), np.empty((matrices, rows), np.float32)
    column_sums = np.zeros((pieces, matrices, 2, columns))
    column_peaks = np.zeros((pieces, matrices, columns), np.float32)
    arrays = (x, flags, row_sums, row_peaks, column_sums, column_peaks)
    addresses = (array.__array_interface__["data"][0] for array in arrays)
    job = _pack(0, pieces, matrices, rows, columns, *addresses)
    threads.run(loops.address_of(loop), job, parts)
    sums = column_sums[0] if pieces == 1 else column_sums.sum(0)
    peaks = column_peaks[0] if pieces == 1 else column_peaks.max(0)
    return (
        Margin(row_sums[..., 0], row_sums[..., 1], row_peaks),
        Margin(sums[:, 0], sums[:, 1], peaks),
    )


def loop(address: Any) -> None:
    job = carray(address, 1, _JOB)[0]
    width = job.columns
    while True:
        part = machine.take_ticket(address)
        if part >= job.pieces * job.matrices:
            return
        piece, first = part // job.matrices, part % job.matrices * job.rows
        sums = doubles_at(job.column_sums + 16 * part * width)
        squares = doubles_at(job.column_sums + 16 * part * width + 8 * width)
        peaks = words_at(job.column_peaks + 4 * part * width)
        start, stop = job.rows * piece // job.pieces, job.rows * (piece + 1) // job.pieces
        for row in range(first + start, first + stop):
            values, bits = floats_at(job.x + 4 * row * width), words_at(job.x + 4 * row * width)
            total, square, peak = 0.0, 0.0, uint32(0)
            if machine.bytes_at(job.counted)[row]:
                for i in range(width):
                    value = float64(values[i])
                    total, square = accumulate(total, value), accumulate(square, value * value)
                    sums[i] += value
                    squares[i] += value * value
                for i in range(width):
                    magnitude = uint32(bits[i] & _MAGNITUDE)
                    peak, peaks[i] = max(peak, magnitude), max(peaks[i], magnitude)
            else:
                for i in range(width):
                    value = float64(values[i])
                    total, square = accumulate(total, value), accumulate(square, value * value)
                    peak = max(peak, uint32(bits[i] & _MAGNITUDE))
            doubles_at(job.row_sums)[2 * row], doubles_at(job.row_sums)[2 * row + 1] = total, square
            words_at(job.row_peaks)[row] = peak
