"""The three passes that every norm with statistics over tokens is made of, and their eval form."""

from collections.abc import Sequence

import torch
from numpy import float64
from torch import Tensor

from normkit.kernels.cpu import tiles
from normkit.kernels.cpu.machine import Pointer
from normkit.kernels.cpu.rows import Row, define, stretch
from normkit.kernels.cpu.tiles import SPAN, Tile, is_real, sums, vector


def sum_down(x: Pointer, dy: Pointer, _: Pointer, tile: Tile) -> None:
    centre, total, product = vector(tile, 0), sums(tile, 0), sums(tile, 1)
    padded_total, padded_product = sums(tile, 2), sums(tile, 3)
    for row in range(*tile.rows):
        start = row * tile.width
        if is_real(tile, row):
            for channel in range(0, tile.width, SPAN):
                for i in tiles.stretch(tile, row, channel):
                    term = float64(dy[start + i])
                    total[i] += term
                    product[i] += term * float64(x[start + i] - centre[i])
        else:
            for i in range(tile.width):  # padding may hold NaN, which a zero gradient must hide
                term = float64(dy[start + i])
                padded_total[i] += term
                padded_product[i] += term * float64(x[start + i]) if term != 0 else 0.0


def rescale(x: Pointer, _: Pointer, y: Pointer, tile: Tile) -> None:
    for row in range(*tile.rows):
        start, first = row * tile.width, 0 if is_real(tile, row) else 3
        centre, gain, shift = vector(tile, first), vector(tile, first + 1), vector(tile, first + 2)
        for channel in range(0, tile.width, SPAN):
            for i in tiles.stretch(tile, row, channel):
                y[start + i] = (x[start + i] - centre[i]) * gain[i] + shift[i]


def correct(x: Pointer, dy: Pointer, dx: Pointer, tile: Tile) -> None:
    centre, gain, slope, shift = vector(tile, 0), vector(tile, 1), vector(tile, 2), vector(tile, 3)
    padded_gain = vector(tile, 4)
    for row in range(*tile.rows):
        start = row * tile.width
        if is_real(tile, row):
            for channel in range(0, tile.width, SPAN):
                for i in tiles.stretch(tile, row, channel):
                    correction = (x[start + i] - centre[i]) * slope[i] + shift[i]
                    dx[start + i] = dy[start + i] * gain[i] + correction
        else:
            for channel in range(0, tile.width, SPAN):
                for i in tiles.stretch(tile, row, channel):
                    dx[start + i] = dy[start + i] * padded_gain[i]


def channel_sums(x: Tensor, dy: Tensor, mask: Tensor | None, centre: Tensor) -> Tensor:
    """Return ``Σ dy`` and ``Σ dy (x - centre)`` over real rows, then ``Σ dy`` and ``Σ dy x`` over
    the others, in float64."""
    return tiles.run(sum_down, x, dy, mask, [centre], writes=False, sum_count=4).sums


def masked_affine(
    x: Tensor, mask: Tensor | None, real: Sequence[Tensor], padded: Sequence[Tensor]
) -> Tensor:
    """Return ``(x - centre) gain + shift``, with those three given for each kind of row."""
    return tiles.run(rescale, x, x, mask, [*real, *padded]).result


def masked_gradient(
    x: Tensor, dy: Tensor, mask: Tensor | None, real: Sequence[Tensor], padded_gain: Tensor
) -> Tensor:
    """Return ``dy gain + (x - centre) slope + shift``, given ``centre, gain, slope, shift``.

    A padded row gets ``dy padded_gain`` alone.
    """
    return tiles.run(correct, x, dy, mask, [*real, padded_gain]).result


def channel_affine(x: Pointer, y: Pointer, row: Row) -> None:
    gain, shift, centre = row.parameters
    for start in range(0, row.width, row.span):
        for i in stretch(row, start):
            y[i] = (x[i] - centre[i]) * gain[i] + shift[i]


def channel_affine_backward(x: Pointer, dy: Pointer, dx: Pointer, row: Row) -> None:
    gain, _, centre = row.parameters
    d_gain, d_shift, d_centre = row.gradients
    for start in range(0, row.width, row.span):
        for i in stretch(row, start):
            incoming = dy[i]
            dx[i] = incoming * gain[i]
            d_gain[i] += incoming * (x[i] - centre[i])
            d_shift[i] += incoming
            d_centre[i] -= incoming * gain[i]


define("channel_affine", channel_affine, channel_affine_backward, saved=0)


def square_sums(x: Tensor, mask: Tensor | None) -> Tensor:
    """Return ``Σ x²`` over real rows."""
    return channel_sums(x, x, mask, x.new_zeros(x.size(1)))[1]


def gradient_sums(x: Tensor, dy: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Return ``Σ dy`` and ``Σ dy x`` over all rows, and ``Σ dy x`` over the real ones."""
    sums = channel_sums(x, dy, mask, x.new_zeros(x.size(1)))
    return sums[0] + sums[2], sums[1] + sums[3], sums[1]


def corrected(x: Tensor, dy: Tensor, mask: Tensor | None, gain: Tensor, slope: Tensor) -> Tensor:
    """Return ``dy gain``, plus ``x slope`` in real rows."""
    zero = torch.zeros_like(gain)
    return masked_gradient(x, dy, mask, (zero, gain, slope, zero), gain)
