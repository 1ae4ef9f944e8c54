"""LayerNorm and RMSNorm over the channels of a feature map, with no change of layout.

Here the positions own the statistics. A block has all channels of a *band* of positions, few enough
to stay in cache through all its sweeps. So backward measures the moments again, and keeps only
``x``. The arguments are those of the token kernels, and ``x`` is contiguous or channels-last.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numba import carray
from numpy import float32, int64
from torch import Tensor

from normkit.kernels import FLOAT32, TYPE_CODES, Kernel
from normkit.kernels.cpu import loops, machine, memory, threads
from normkit.kernels.cpu.jit import inline, packer, record
from normkit.kernels.cpu.vision import sweeps
from normkit.kernels.cpu.vision.group_norm import moments, standardized
from normkit.kernels.cpu.vision.lanes import WIDTH, Lanes
from normkit.kernels.cpu.vision.launch import dense, laid_out_as
from normkit.kernels.cpu.vision.planes import MEAN, REMAINDER, SCALE, SHIFT, SLOPE, value_at
from normkit.kernels.cpu.vision.sweeps import SLOTS, Block, Form, Point

_BLOCK = 32_768  # values
_NARROWEST = 16 * WIDTH  # positions, if each channel's lie apart from the next one's

_JOB = record(
    *("next_part", "parts", "samples", "channels", "positions", "band", "planar", "centred"),
    *("moments", "reduce", "across", "apply"),  # the sweeps; 0 if one is left out
    *("x", "dy", "result", "type", "dy_size", "result_size", "parameters"),
    "scratch",  # (parts, SLOTS + 4, band) of float32: coefficients, then sums in float64
    "gradients",  # float64, (parts, 2, channels)
    floats=("eps",),
)
_pack = packer(_JOB)


def per_position(at: Point) -> Lanes:
    return standardized(at) * at.other(0) + at.other(1)


def per_position_rounded(at: Point) -> Lanes:
    return standardized(at).rounded(at.type_code) * at.other(0) + at.other(1)


def per_position_sums(at: Point) -> tuple[Lanes, Lanes]:
    g = at.dy * at.other(0)
    return g * standardized(at), g


def per_position_gradient(at: Point) -> Lanes:
    through_moments = standardized(at) * at.own(SLOPE) + at.own(SHIFT)
    return (at.dy * at.other(0) + through_moments) * at.own(SCALE)


def per_channel_sums(at: Point) -> tuple[Lanes, Lanes]:
    """The gradients of the weight and the bias. For this sweep the channels own the sums."""
    return at.dy * standardized(at._replace(own=at.other)), at.dy


def per_channel_sums_rounded(at: Point) -> tuple[Lanes, Lanes]:
    return at.dy * standardized(at._replace(own=at.other)).rounded(at.type_code), at.dy


@inline
def _normalize(job: Any, part: int, first: int, count: int) -> None:
    """Take ``count`` positions, from the value ``first`` on, through all sweeps."""
    band, share, eps, centred = job.band, 1 / job.channels, job.eps, job.centred != 0
    own = job.scratch + 4 * part * (SLOTS + 4) * band
    sums = own + 4 * SLOTS * band
    firsts, seconds = machine.doubles_at(sums), machine.doubles_at(sums + 8 * band)
    mean = machine.floats_at(own + 4 * MEAN * band)
    remainder = machine.floats_at(own + 4 * REMAINDER * band)
    scale = machine.floats_at(own + 4 * SCALE * band)
    x, type_code = job.x + first * (4 if job.type == FLOAT32 else 2), job.type
    tensors = (x, job.dy + first * job.dy_size, job.result + first * job.result_size)
    if job.planar:
        shape, step = (job.channels, count, job.positions), 1
    else:
        shape, step = (count, job.channels, job.channels), job.channels
    block = Block(*tensors, *shape, own, sums, band, job.parameters, job.channels, band * step)

    for i in range(count):
        mean[i] = value_at(x, type_code, i * step) if centred else float32(0)
        firsts[i] = seconds[i] = 0.0
    sweeps.call(job.moments, (block,))
    for i in range(count):
        origin, shift = mean[i], firsts[i] * share if centred else 0.0
        mean[i] = rounded = float32(origin + shift)
        remainder[i] = (np.float64(origin) - rounded) + shift
        scale[i] = 1 / math.sqrt(seconds[i] * share - shift * shift + eps)
        firsts[i] = seconds[i] = 0.0
    if job.across:
        gradients = job.gradients + 16 * part * job.channels
        across = Block(*tensors, *shape, int64(0), gradients, job.channels, own, band, int64(0))
        sweeps.call(job.across, (across,))
    if job.reduce:
        sweeps.call(job.reduce, (block,))
        slope = machine.floats_at(own + 4 * SLOPE * band)
        level = machine.floats_at(own + 4 * SHIFT * band)
        for i in range(count):
            slope[i], level[i] = -firsts[i] * share, -seconds[i] * share if centred else 0.0
    if job.apply:
        sweeps.call(job.apply, (block,))


def positions(address: Any) -> None:
    """Each part is a fixed range of blocks, so that the parameters' gradients repeat."""
    job = carray(address, 1, _JOB)[0]
    bands = -(-job.positions // job.band)
    blocks = job.samples * bands
    while True:
        part = machine.take_ticket(address)
        if part >= job.parts:
            return
        for block in range(blocks * part // job.parts, blocks * (part + 1) // job.parts):
            start = block % bands * job.band
            first = block // bands * job.channels * job.positions
            first += start if job.planar else start * job.channels
            _normalize(job, part, first, min(job.band, job.positions - start))


def forward(
    kernel: Kernel, x: Tensor, parameters: Sequence[Tensor | None]
) -> tuple[Tensor, list[Tensor]]:
    x = dense(x)
    y = memory.empty_like(x, kernel.dtype or x.dtype)
    _run(kernel, x, None, y, parameters, learning=False)
    return y, []


def backward(
    kernel: Kernel,
    x: Tensor,
    parameters: Sequence[Tensor | None],
    saved: Sequence[Tensor],
    dy: Tensor,
    needed: Sequence[bool],
) -> list[Tensor | None]:
    x = dense(x)
    dx = memory.empty_like(x, x.dtype) if needed[0] else None
    sums = _run(kernel, x, laid_out_as(x, dy), dx, parameters, learning=any(needed[1:]))
    gradients = () if sums is None else sums.sum(0).float().unbind()
    return [dx, *(gradients[slot] if want else None for slot, want in enumerate(needed[1:]))]


def _run(
    kernel: Kernel,
    x: Tensor,
    dy: Tensor | None,
    result: Tensor | None,
    parameters: Sequence[Tensor | None],
    *,
    learning: bool,
) -> Tensor | None:
    planar, channels = x.is_contiguous(), x.size(1)
    samples = x.size(0) if planar else 1
    length = x.numel() // (samples * channels)
    parts = threads.count_parts(x.numel(), 1)
    bands = max(
        -(-length // max(_NARROWEST if planar else WIDTH, _BLOCK // channels)), -(-parts // samples)
    )
    band = WIDTH * -(-length // (WIDTH * bands))

    code, (eps, rounding) = TYPE_CODES[x.dtype], kernel.constants
    dy_code = None if dy is None else TYPE_CODES[dy.dtype]
    result_code = code if result is None else TYPE_CODES[result.dtype]
    form, rounds = Form(not planar, 1, code, dy_code, result_code), rounding != FLOAT32
    reduce = across = apply = 0
    if dy is None:
        apply = sweeps.address(per_position_rounded if rounds else per_position, form)
    elif result is not None:
        reduce = sweeps.address(per_position_sums, form)
        apply = sweeps.address(per_position_gradient, form)
    if learning:
        formula = per_channel_sums_rounded if rounds else per_channel_sums
        across = sweeps.address(formula, form._replace(rows_own=planar))
    measure = sweeps.address(moments, Form(not planar, 1, code, None, code))

    table = x.new_empty((2, channels), dtype=torch.float32)
    for row, parameter, offset in zip(table.numpy(), parameters, kernel.offsets, strict=False):
        row[:] = offset if parameter is None else parameter.detach().float().numpy() + offset
    scratch = table.new_empty(parts * (SLOTS + 4) * band)
    sums = x.new_zeros((parts, 2, channels), dtype=torch.float64) if learning else None
    job = _pack(
        *(0, parts, samples, channels, length, band, planar, kernel.name == "layer_norm"),
        *(measure, reduce, across, apply),
        *memory.addresses(x, dy, result),
        code,
        *(0 if tensor is None else tensor.element_size() for tensor in (dy, result)),
        *memory.addresses(table, scratch, sums),
        eps,
    )
    threads.run(loops.address_of(positions), job, parts)
    return sums
