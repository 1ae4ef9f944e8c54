"""Unified Normalization's steps on its state, between the passes of ``channelwise``.

As tensor operations they are some sixty calls on a few hundred values each, which in a small model
take longer than the passes. This covers one process, a window above 1 and no outlier filtration.
"""

import ctypes
import math
from typing import Any, NamedTuple

import torch
from numba import carray
from numpy import float32, float64
from torch import Tensor

from normkit.kernels import TYPE_CODES
from normkit.kernels.cpu import channelwise, loops, memory, threads, tiles
from normkit.kernels.cpu.jit import inline, packer, record
from normkit.kernels.cpu.machine import Pointer, doubles_at, floats_at

_JOB = record(
    *("counted", "t", "width", "count", "parts", "sums", "vectors"),
    *("running", "history", "window", "warmup_steps", "scale", "ratio"),
    *("rescale_after", "weight", "weight_type", "d_weight", "d_bias"),
    floats=("eps", "loss_scale", "momentum"),
)
_pack = packer(_JOB)

_SUMS, _VECTORS = 4, 8  # what `sum_down` adds to; what `correct` reads, and spare ones


class Average(NamedTuple):
    """A running value with its ring of recent ones, and how they move."""

    running: Tensor
    history: Tensor
    momentum: float
    warmup_steps: int

    def fits(self, width: int) -> bool:
        running, history = self.running, self.history
        return (
            running.dtype == history.dtype == torch.float32
            and running.shape == (width,) == history.shape[1:]
            and running.is_contiguous()
            and history.is_contiguous()
            and history.numel() > 0
        )


@inline
def _vector(job: Any, index: int) -> Pointer:
    return floats_at(job.vectors + 4 * index * (job.width + tiles.STAGGER))


@inline
def _total(job: Any, index: int, channel: int) -> float:
    total, pitch = 0.0, job.width + tiles.STAGGER
    for part in range(job.parts):
        total += doubles_at(job.sums)[(part * _SUMS + index) * pitch + channel]
    return total


@inline
def _recent(job: Any, place: int, channel: int, newest: Any) -> float:
    """Return an entry of the history, as it will be once ``newest`` is in."""
    old = floats_at(job.history)[place * job.width + channel]
    return float64(newest if place == job.t % job.window else old)


@inline
def _commit(job: Any, entries: Pointer, updated: Pointer) -> None:
    """Move all of the state if the step counts and is finite, or none of it."""
    for i in range(job.width):
        if not (math.isfinite(entries[i]) and math.isfinite(updated[i])):
            job.counted = 0
    if job.counted:
        newest = floats_at(job.history + 4 * (job.t % job.window) * job.width)
        for i in range(job.width):
            newest[i], floats_at(job.running)[i] = entries[i], updated[i]


def smooth_squares(address: Any) -> None:
    job = carray(address, 1, _JOB)[0]
    running, squares, updated = floats_at(job.running), _vector(job, 5), _vector(job, 6)
    for i in range(job.width):
        squares[i] = float32(_total(job, 1, i) / job.count) if job.count else running[i]
        used: float = float64(squares[i])
        if job.t >= max(job.window + 1, job.warmup_steps):
            total = logarithms = 0.0
            for place in range(job.window):
                recent = _recent(job, place, i, squares[i])
                total, logarithms = total + recent, logarithms + math.log(recent)
            geometric = math.exp(logarithms / job.window)
            used = geometric if geometric > 0 else total / job.window
        ratio = 1.0
        if job.t > max(job.rescale_after, job.warmup_steps):
            ratio = math.sqrt((used + job.eps) / (running[i] + job.eps))
            ratio = 0.2 if ratio < 0.2 else 5.0 if ratio > 5 else ratio
        floats_at(job.scale)[i], floats_at(job.ratio)[i] = 1 / math.sqrt(used + job.eps), ratio
        updated[i] = running[i] + job.momentum * (used - running[i])
    _commit(job, squares, updated)


def smooth_gradients(address: Any) -> None:
    """Move the state, and leave the parameters' gradients and the vectors for ``correct``."""
    job = carray(address, 1, _JOB)[0]
    running, entries, updated = floats_at(job.running), _vector(job, 5), _vector(job, 6)
    gain, slope = _vector(job, 1), _vector(job, 2)
    shift, padded_gain = _vector(job, 3), _vector(job, 4)
    weights = loops.read(job.weight, job.weight_type, job.width, gain)
    for i in range(job.width):
        scale, ratio = float64(floats_at(job.scale)[i]), float64(floats_at(job.ratio)[i])
        weight, product = weights[i], _total(job, 1, i)
        entries[i] = product / max(job.count, 1) * weight * scale * ratio / job.loss_scale
        smooth: float = float64(entries[i])
        if job.t >= max(job.window + 1, job.warmup_steps):
            smooth = 0.0
            for place in range(job.window):
                smooth += _recent(job, place, i, entries[i]) / job.window
        updated[i] = running[i] + job.momentum * (smooth - running[i])
        gain[i] = padded_gain[i] = scale * ratio * weight
        slope[i], shift[i] = -scale * scale * updated[i] * job.loss_scale, 0
        floats_at(job.d_weight)[i] = (product + _total(job, 3, i)) * scale * ratio
        floats_at(job.d_bias)[i] = _total(job, 0, i) + _total(job, 2, i)
    _commit(job, entries, updated)


def _sum(x: Tensor, dy: Tensor, mask: Tensor | None) -> tuple[object, tuple[int, ...]]:
    """Run ``sum_down``. Return its memory's owner, and the job from ``width`` to ``vectors``."""
    rows, width = x.shape
    parts, pitch = threads.count_parts(rows, width), width + tiles.STAGGER
    owner, vectors = memory.scratch(pitch * (4 * _VECTORS + 8 * _SUMS * parts))
    sums = vectors + 4 * _VECTORS * pitch
    ctypes.memset(vectors, 0, 4 * width)  # the centre
    tiles.launch(channelwise.sum_down, (x, dy, x), mask, parts, vectors, sums, _SUMS)
    count = rows if mask is None else int(mask.sum())
    return owner, (width, count, parts, sums, vectors)


def _move(function: Any, average: Average, *fields: float) -> bool:
    job = _pack(*fields, average.momentum)
    threads.run(loops.address_of(function), job, 1)
    torch.autograd.graph.increment_version(average[:2])
    return bool(job[0])  # counted


def _state(average: Average, scale: Tensor, ratio: Tensor) -> tuple[int, ...]:
    running, history, _, warmup_steps = average
    ring = (running.data_ptr(), history.data_ptr(), history.shape[0], warmup_steps)
    return *ring, scale.data_ptr(), ratio.data_ptr()


def advance(
    x: Tensor, mask: Tensor | None, squares: Average, t: int, eps: float, rescale_after: int
) -> tuple[bool, Tensor, Tensor]:
    """Take step ``t``. Return whether it counted, the scale, and the ratio for its backward."""
    x, mask = x.contiguous(), None if mask is None else mask.contiguous()
    scale, ratio = torch.empty_like(squares.running), torch.empty_like(squares.running)
    _owner, sums = _sum(x, x, mask)
    fields = (sums[1] > 0, t, *sums, *_state(squares, scale, ratio), rescale_after)
    return _move(smooth_squares, squares, *fields, 0, 0, 0, 0, eps, 1.0), scale, ratio


def backward(
    x: Tensor,
    dy: Tensor,
    weight: Tensor,
    mask: Tensor | None,
    gradients: Average,
    step: tuple[bool, int, Tensor, Tensor],
    loss_scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Given ``counted, t, scale, ratio``, return the gradients of x, the weight and the bias."""
    counted, t, scale, ratio = step
    x, dy, weight = x.contiguous(), dy.contiguous(), weight.contiguous()
    mask = None if mask is None else mask.contiguous()
    dx, d_weight, d_bias = memory.empty_like(x, x.dtype), *map(torch.empty_like, (scale, scale))
    _owner, sums = _sum(x, dy, mask)
    fields = (counted, t, *sums, *_state(gradients, scale, ratio), 0)
    parameters = (weight.data_ptr(), TYPE_CODES[weight.dtype], d_weight.data_ptr())
    _move(smooth_gradients, gradients, *fields, *parameters, d_bias.data_ptr(), 0.0, loss_scale)
    _, _, parts, _, vectors = sums
    tiles.launch(channelwise.correct, (x, dy, dx), mask, parts, vectors)
    return dx, d_weight, d_bias
