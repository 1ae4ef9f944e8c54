"""The sums along rows that one block cannot hold: long ones, and those with several heads.

Each lane keeps a sum of its own across the blocks, and the lanes meet once, at the end.
"""

import triton
import triton.language as tl

from normkit.kernels.triton import tiles
from normkit.kernels.triton.rows import Row


@triton.jit(do_not_specialize=["rows"])
def forward_sums(
    inputs: tl.tensor,
    saved: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
    offset_0: tl.float32,
    offset_1: tl.float32,
    offset_2: tl.float32,
    eps: tl.float32,
    option: tl.float32,
    size: tl.tensor,
    rows: tl.int64,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    HEADS: tl.constexpr,
    KEPT: tl.constexpr,
    CENTRED: tl.constexpr,
    SCALAR: tl.constexpr,
    STATISTIC: tl.constexpr,
    HEAD_TERMS: tl.constexpr,
) -> None:
    """Fill ``saved``, as the forward loop does for a whole row."""
    part, parts = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)
    length = tl.cast(size, tl.int64)
    stride = length * HEADS
    width, offsets = stride.to(tl.float32), (offset_0, offset_1, offset_2)
    zeros = tl.full((ROWS, BLOCK), 0.0, tl.float32)
    for top in range(part * ROWS, rows, parts * ROWS):
        index = top + tl.arange(0, ROWS).to(tl.int64)[:, None]
        exists, values = index < rows, inputs + index * stride
        if CENTRED:
            origin, distances = tiles.read(values, exists), zeros
            for step in range(0, stride, BLOCK):
                column, in_row = tiles.channels(0, step, stride, BLOCK)
                distance = tiles.read(values + column, exists & in_row) - origin
                distances += tl.where(in_row, distance, 0.0)
            shift = tl.sum(distances, 1, keep_dims=True) / width
            tl.store(saved + (index * KEPT + 1), shift, mask=exists)
        squares = zeros
        for head in range(HEADS):
            head_terms = zeros
            for start in range(0, length, BLOCK):
                channel, fits = tiles.channels(head, start, size, BLOCK)
                x = tiles.read(values + channel, exists & fits)
                if CENTRED:
                    x = x - origin - shift
                squares += tl.where(fits, x * x, 0.0)
                if HEAD_TERMS is not None:
                    learned = tiles.parameters(first, second, third, offsets, channel, fits, SCALAR)
                    head_terms += tl.where(fits, HEAD_TERMS(x, learned), 0.0)
            if HEAD_TERMS is not None:
                head_sum = tl.sum(head_terms, 1, keep_dims=True)
                tl.store(saved + (index * KEPT + 1 + CENTRED + head), head_sum, mask=exists)
        statistic = STATISTIC(tl.sum(squares, 1, keep_dims=True), width, eps)
        tl.store(saved + index * KEPT, statistic, mask=exists)


@triton.jit(do_not_specialize=["rows"])
def backward_sums(
    inputs: tl.tensor,
    d_outputs: tl.tensor,
    sums: tl.tensor,
    saved: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
    offset_0: tl.float32,
    offset_1: tl.float32,
    offset_2: tl.float32,
    eps: tl.float32,
    option: tl.float32,
    size: tl.tensor,
    rows: tl.int64,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    HEADS: tl.constexpr,
    KEPT: tl.constexpr,
    CENTRED: tl.constexpr,
    SCALAR: tl.constexpr,
    TERMS: tl.constexpr,
) -> None:
    """Fill ``sums`` with each row's ``by_row``, and then ``by_head`` for each of its heads."""
    part, parts = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)
    length = tl.cast(size, tl.int64)
    stride = length * HEADS
    width, offsets = stride.to(tl.float32), (offset_0, offset_1, offset_2)
    zeros = tl.full((ROWS, BLOCK), 0.0, tl.float32)
    for top in range(part * ROWS, rows, parts * ROWS):
        index = top + tl.arange(0, ROWS).to(tl.int64)[:, None]
        exists, own = index < rows, index * (1 + HEADS)
        if CENTRED:
            origin = tiles.read(inputs + index * stride, exists)
        by_row = zeros
        for head in range(HEADS):
            statistic, shift, head_sum = tiles.recall(saved, index, exists, head, KEPT, CENTRED)
            by_head = zeros
            for start in range(0, length, BLOCK):
                channel, fits = tiles.channels(head, start, size, BLOCK)
                at, inside = index * stride + channel, exists & fits
                x, dy = tiles.read(inputs + at, inside), tiles.read(d_outputs + at, inside)
                if CENTRED:
                    x = x - origin - shift
                parameters = tiles.parameters(first, second, third, offsets, channel, fits, SCALAR)
                row = Row(parameters, (eps, option), width, statistic, head_sum)
                row_terms, head_terms = TERMS(x, dy, row)
                by_row += tl.where(fits, row_terms, 0.0)
                by_head += tl.where(fits, head_terms, 0.0)
            tl.store(sums + (own + 1 + head), tl.sum(by_head, 1, keep_dims=True), mask=exists)
        tl.store(sums + own, tl.sum(by_row, 1, keep_dims=True), mask=exists)
