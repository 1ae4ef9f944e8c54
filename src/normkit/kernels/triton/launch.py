"""From tensors to a grid and back.

The loops trust their addresses. Callers vouch that all tensors are dense, on one device and of a
dtype in ``TYPE_CODES``, that activations agree in shape, and that a parameter is a scalar or a row.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from normkit.kernels import Kernel
from normkit.kernels.triton import loops
from normkit.kernels.triton.tiles import Method, method_of

INTERPRETED = not isinstance(loops.forward, triton.JITFunction)

# These sizes follow from the registers that a thread has. None has been tuned on a GPU.
TILE = 2048  # values that a program holds at once, unless a whole row is longer
WIDE_BLOCK = 2048  # channels in a block of a row that is cut up
ELEMENTWISE_BLOCK = 256
_PER_WARP = 512
_MOST_PROGRAMS = 1 << 20  # AMD's limit is on threads: 2³², at up to 1,024 a program
_WARPS_PER_PROCESSOR = 32  # in backward, where each further program adds a row of partial sums
_FEWEST_TILES = 4  # for each such row


class Tiling(NamedTuple):
    rows: int
    block: int
    heads: int
    whole: bool  # whether a block holds a row, and the loop takes its sums itself
    warps: int


def tiling(kernel: Kernel, method: Method, width: int) -> Tiling:
    """The row count has no say here, since a new one must compile nothing."""
    heads = 1 if method.head_terms is None else int(kernel.constants[1])
    block = 1 << (width // heads - 1).bit_length()
    # Rows that are not aligned are read value by value, and each value then needs an address.
    crowding = 1 if width // heads % 16 == 0 else 2
    whole = method.statistic is not None and heads == 1 and width * crowding <= method.widest
    if not whole:
        block = min(block, ELEMENTWISE_BLOCK if method.statistic is None else WIDE_BLOCK)
    tile = max(block, TILE)
    return Tiling(tile // block, block, heads, whole, tile * crowding // _PER_WARP)


def variant(kernel: Kernel, width: int) -> Hashable:
    """Return a value that is equal for two widths if they run the same machine code."""
    shape = tiling(kernel, method_of(kernel), width)
    return shape, width // shape.heads % 16 == 0


def forward(
    kernel: Kernel, x: Tensor, parameters: Sequence[Tensor | None], residual: Tensor | None = None
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Return the output, ``x + residual`` if there is a residual, and the rows' statistics."""
    method = method_of(kernel)
    job = _Job(kernel, method, x, parameters)
    if residual is not None and not job.tiling.whole:
        total = (x + residual).contiguous()
        y, _, saved = forward(kernel, total, parameters)
        return y, total, saved

    x, residual = _dense(x), _dense(residual)
    dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    totals = None if residual is None else x.new_empty(x.shape, dtype=dtype)
    y = x.new_empty(x.shape, dtype=kernel.dtype or dtype)
    measured, gated = method.statistic is not None, method.head_terms is not None
    kept = measured + method.centred + gated * job.tiling.heads
    saved = job.floats(job.rows, kept)
    shared = job.shared(saved if measured else None, method.centred)
    functions = (method.statistic, method.head_terms)
    if measured and not job.tiling.whole:
        job.run(loops.forward_sums, min(job.tiles, _MOST_PROGRAMS), x, *shared, *functions)
    programs = job.parts(job.tiles, _MOST_PROGRAMS) * job.blocks
    tensors = (x, residual, y, totals)
    job.run(loops.forward, programs, *tensors, *shared, job.tiling.whole, *functions, method.value)
    return y, totals, saved[:, :1].clone() if method.from_output and kept > 1 else saved


def backward(
    kernel: Kernel,
    x: Tensor,
    parameters: Sequence[Tensor | None],
    saved: Tensor,
    dy: Tensor,
    d_total: Tensor | None,
    needed: Sequence[bool],
    dx_type: torch.dtype | None = None,
) -> list[Tensor | None]:
    """Return the gradients of ``x`` and of each parameter, as far as they are ``needed``.

    After a residual add, ``x`` is the sum and ``d_total`` the gradient that reached it directly.
    """
    dx_type = (dx_type or x.dtype) if needed[0] else None
    statistics = saved if saved.size(1) else None
    dx, sums = backward_loop(kernel, x, parameters, statistics, dy, d_total, dx_type, needed[1:])
    return [dx] + [
        None if parameter is None or total is None else _like(parameter, total)
        for parameter, total in zip(parameters, sums, strict=False)
    ]


def backward_loop(
    kernel: Kernel,
    x: Tensor,
    parameters: Sequence[Tensor | None],
    saved: Tensor | None,
    dy: Tensor,
    d_total: Tensor | None = None,
    dx_type: torch.dtype | None = None,
    learn: Sequence[bool] = (),
) -> tuple[Any, list[Any]]:
    """Return ``dx`` if it has a dtype, and the float32 sums down the rows that ``learn`` marks."""
    method = method_of(kernel)
    job = _Job(kernel, method, x, parameters)
    x, dy = _dense(x), _dense(dy)
    dx = None if dx_type is None else x.new_empty(x.shape, dtype=dx_type)
    shared = job.shared(_dense(saved), method.centred and not method.from_output)
    sums = None
    if method.terms is not None and not job.tiling.whole:
        sums = job.floats(job.rows, 1 + job.tiling.heads)
        programs = min(job.tiles, _MOST_PROGRAMS)
        job.run(loops.backward_sums, programs, x, dy, sums, *shared, method.terms)

    if any(learn):
        busy = _processors(x.device) * _WARPS_PER_PROCESSOR // job.tiling.warps
        parts = job.parts(-(-job.tiles // _FEWEST_TILES), busy)
    else:
        parts = job.parts(job.tiles, _MOST_PROGRAMS)
    partial = [job.floats(parts, job.width) if wanted else None for wanted in _three(learn)]
    tensors = (x, dy, None if dx is None else _dense(d_total), dx, sums, *partial)
    functions = (method.terms, method.gradients)
    job.run(loops.backward, parts * job.blocks, *tensors, *shared, job.tiling.whole, *functions)
    return dx, [None if rows is None else rows.sum(0) for rows in partial]


class _Job:
    """One call's sizes, and the arguments that all four loops take."""

    def __init__(
        self, kernel: Kernel, method: Method, x: Tensor, parameters: Sequence[Tensor | None]
    ) -> None:
        self.kernel, self.method, self.x, self.parameters = kernel, method, x, parameters
        self.width = x.shape[-1]
        self.rows = x.numel() // self.width
        self.cut(tiling(kernel, method, self.width))

    def cut(self, shape: Tiling) -> None:
        self.tiling, self.size = shape, self.width // shape.heads
        self.tiles = -(-self.rows // shape.rows)  # down the rows
        self.blocks = shape.heads * -(-self.size // shape.block)  # across them

    def floats(self, *shape: int) -> Tensor:
        return self.x.new_empty(shape, dtype=torch.float32)

    def parts(self, wanted: int, programs: int) -> int:
        """Return into how many parts to cut the rows, for a grid of about ``programs`` at most."""
        return min(wanted, max(1, programs // self.blocks))

    def shared(self, saved: Tensor | None, centred: bool) -> tuple[Any, ...]:
        # A constant that came as an int would be compiled as one.
        numbers = map(float, (*self.kernel.offsets, *self.kernel.constants))
        kept = 0 if saved is None else saved.size(1)
        constants = (*self.tiling[:3], kept, int(centred), self.method.scalar)
        tensors = (saved, *map(_dense, _three(self.parameters)))
        return *tensors, *numbers, self.size, self.rows, *constants

    def run(self, loop: Any, programs: int, *arguments: Any) -> None:
        if programs:
            with torch.cuda.device_of(self.x):  # Triton launches on the current device
                loop[(programs,)](*arguments, num_warps=self.tiling.warps, enable_fp_fusion=True)


def _dense(tensor: Any) -> Any:
    """Return a contiguous tensor at a multiple of 16 bytes. Any other would compile anew."""
    if tensor is None:
        return None
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def _three(slots: Sequence[Any]) -> tuple[Any, ...]:
    return (*slots, None, None, None)[:3]


def _like(parameter: Tensor, gradient: Tensor) -> Tensor:
    return gradient.sum_to_size(parameter.shape).to(parameter.dtype)


@functools.cache
def _processors(device: torch.device) -> int:
    if device.type != "cuda":
        return 1
    return torch.cuda.get_device_properties(device).multi_processor_count
