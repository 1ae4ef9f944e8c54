"""The forward and the backward loop over rows, which all methods share.

If a row fits one block (``WHOLE``), each is read once. Otherwise ``forward_sums`` has taken
its sums already, and a program here handles one block of channels.

A pointer may be None, which removes its code. The row count is 64 bits wide and not specialized,
so no count compiles anything new. A centred row is measured from its first value, as the formula
does: ``(x - origin) - shift`` is exact for a constant row, and keeps its digits far from zero.
"""

import triton
import triton.language as tl

from normkit.kernels.triton import tiles
from normkit.kernels.triton.tiles import Row


@triton.jit(do_not_specialize=["rows"])
def forward(
    inputs: tl.tensor,
    residuals: tl.tensor,
    outputs: tl.tensor,
    totals: tl.tensor,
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
    WHOLE: tl.constexpr,
    STATISTIC: tl.constexpr,
    HEAD_TERMS: tl.constexpr,
    VALUE: tl.constexpr,
) -> None:
    part, parts, head, start = tiles.place(size, HEADS, BLOCK, WHOLE)
    channel, fits = tiles.channels(head, start, size, BLOCK)
    stride = tl.cast(size, tl.int64) * HEADS
    width, offsets = stride.to(tl.float32), (offset_0, offset_1, offset_2)
    for top in range(part * ROWS, rows, parts * ROWS):
        index = top + tl.arange(0, ROWS).to(tl.int64)[:, None]
        exists = index < rows
        at, inside = index * stride + channel, exists & fits
        x = tiles.read(inputs + at, inside)
        if residuals is not None:  # the norm reads the sum as it was rounded
            total = (x + tiles.read(residuals + at, inside)).to(totals.dtype.element_ty)
            tl.store(totals + at, total, mask=inside)
            x = total.to(tl.float32)
        parameters = tiles.parameters(first, second, third, offsets, channel, fits, SCALAR)
        if CENTRED:
            origin = tiles.read(inputs + index * stride, exists)
            if residuals is not None:
                origin += tiles.read(residuals + index * stride, exists)
                origin = origin.to(totals.dtype.element_ty).to(tl.float32)
            x -= origin
        if WHOLE:
            if CENTRED:
                shift = tiles.row_sum(x, inside) / width
                tl.store(saved + (index * KEPT + 1), shift, mask=exists)
                x -= shift
            statistic = STATISTIC(tiles.row_sum(x * x, inside), width, eps)
            tl.store(saved + index * KEPT, statistic, mask=exists)
            head_sum = tl.full((ROWS, 1), 0.0, tl.float32)
            if HEAD_TERMS is not None:
                head_sum = tiles.row_sum(HEAD_TERMS(x, parameters), inside)
                tl.store(saved + (index * KEPT + 1 + CENTRED), head_sum, mask=exists)
        else:
            statistic, shift, head_sum = tiles.recall(saved, index, exists, head, KEPT, CENTRED)
            if CENTRED:
                x -= shift
        y = VALUE(x, Row(parameters, (eps, option), width, statistic, head_sum))
        tl.store(outputs + at, y.to(outputs.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["rows"])
def backward(
    inputs: tl.tensor,
    d_outputs: tl.tensor,
    d_totals: tl.tensor,
    d_inputs: tl.tensor,
    sums: tl.tensor,
    d_first: tl.tensor,
    d_second: tl.tensor,
    d_third: tl.tensor,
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
    WHOLE: tl.constexpr,
    TERMS: tl.constexpr,
    GRADIENTS: tl.constexpr,
) -> None:
    """Each part writes its own row of ``d_first`` and the like: no atomics, so results repeat."""
    part, parts, head, start = tiles.place(size, HEADS, BLOCK, WHOLE)
    channel, fits = tiles.channels(head, start, size, BLOCK)
    stride = tl.cast(size, tl.int64) * HEADS
    width, offsets = stride.to(tl.float32), (offset_0, offset_1, offset_2)
    parameters = tiles.parameters(first, second, third, offsets, channel, fits, SCALAR)
    sum_0 = tl.full((ROWS, BLOCK), 0.0, tl.float32)
    sum_1, sum_2 = sum_0, sum_0
    for top in range(part * ROWS, rows, parts * ROWS):
        index = top + tl.arange(0, ROWS).to(tl.int64)[:, None]
        exists = index < rows
        at, inside = index * stride + channel, exists & fits
        x, dy = tiles.read(inputs + at, inside), tiles.read(d_outputs + at, inside)
        statistic, shift, head_sum = tiles.recall(saved, index, exists, head, KEPT, CENTRED)
        if CENTRED:
            x = x - tiles.read(inputs + index * stride, exists) - shift
        row = Row(parameters, (eps, option), width, statistic, head_sum)
        if WHOLE:
            row_terms, head_terms = TERMS(x, dy, row)
            by_row, by_head = tiles.row_sum(row_terms, inside), tiles.row_sum(head_terms, inside)
        elif sums is not None:
            by_row = tiles.read(sums + index * (1 + HEADS), exists)
            by_head = tiles.read(sums + (index * (1 + HEADS) + 1 + head), exists)
        else:
            by_row, by_head = 0.0, 0.0
        dx, terms_0, terms_1, terms_2 = GRADIENTS(x, dy, row, by_row, by_head)
        if d_inputs is not None:
            if d_totals is not None:
                dx += tiles.read(d_totals + at, inside)
            tl.store(d_inputs + at, dx.to(d_inputs.dtype.element_ty), mask=inside)
        # Channels beyond the edge are never stored, so only rows need a mask.
        if d_first is not None:
            sum_0 += tl.where(exists, terms_0, 0.0)
        if d_second is not None:
            sum_1 += tl.where(exists, terms_1, 0.0)
        if d_third is not None:
            sum_2 += tl.where(exists, terms_2, 0.0)
    own = part * stride + channel
    if d_first is not None:
        tl.store(d_first + own, tl.sum(sum_0, 0, keep_dims=True), mask=fits)
    if d_second is not None:
        tl.store(d_second + own, tl.sum(sum_1, 0, keep_dims=True), mask=fits)
    if d_third is not None:
        tl.store(d_third + own, tl.sum(sum_2, 0, keep_dims=True), mask=fits)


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
    """Fill ``saved`` for rows that one block cannot hold. The lanes' sums meet once, at the end."""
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
