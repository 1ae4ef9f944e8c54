"""What a method's functions are given, and the steps that they and the loops share.

A *tile* is ``ROWS`` rows by ``BLOCK`` channels of one head, and a row has ``HEADS`` heads of
``size`` channels. Every index that is multiplied is 64 bits wide. Triton turns an integer argument
of 1 into a constant, so ``size`` may have no methods. Nothing here needs libdevice, which differs
between vendors.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from normkit import kernels
from normkit.kernels import Kernel


class Row(NamedTuple):
    """What a function of a tile needs besides its values. All is float32, and broadcasts."""

    parameters: Any  # three, each with its offset added
    constants: Any  # the kernel's two
    width: Any
    statistic: Any  # one for each row
    head_sum: Any  # of `Method.head_terms`, over the head that the tile lies in


class Method(NamedTuple):
    """A formula, as Triton functions. They may compute anything beyond a tensor's edges.

    Attributes:
        value: ``(x, row)`` to the output.
        gradients: ``(x, dy, row, by_row, by_head)`` to ``dx`` and each parameter's terms, which
            the loop adds up.
        statistic: ``(Σx², width, eps)`` to the one number that backward keeps of a row. An
            elementwise method has none.
        terms: ``(x, dy, row)`` to two tiles, whose sums over the row and over the head become
            ``by_row`` and ``by_head``.
        head_terms: ``(x, parameters)`` to a tile, whose sum is ``row.head_sum``. The kernel's
            second constant is then the number of heads; otherwise a row is one head.
        centred: The functions see ``x - mean(x)``.
        from_output: Backward is given the output in place of ``x``.
        scalar: Which parameter, if any, is a single number.
        widest: The longest row that backward can hold in registers. Longer ones are read twice.
    """

    value: Any
    gradients: Any
    statistic: Any = None
    terms: Any = None
    head_terms: Any = None
    centred: bool = False
    from_output: bool = False
    scalar: int = -1
    widest: int = 8192


METHODS: dict[str, Method] = {}


def method_of(kernel: Kernel) -> Method:
    if kernel.name == "memory_sharing" and kernel.constants[1]:
        return METHODS["centred_memory_sharing"]
    return METHODS[kernel.name]


BFLOAT16, FLOAT16 = tl.constexpr(kernels.BFLOAT16), tl.constexpr(kernels.FLOAT16)


@triton.jit
def inverse_rms(squares: tl.tensor, width: tl.tensor, eps: tl.tensor) -> tl.tensor:
    return tl.rsqrt(squares / width + eps)


@triton.jit
def rounded(value: tl.tensor, type_code: tl.tensor) -> tl.tensor:
    """Return ``value`` as it would be after a round trip through the given dtype."""
    if type_code == BFLOAT16:
        value = value.to(tl.bfloat16).to(tl.float32)
    elif type_code == FLOAT16:
        value = value.to(tl.float16).to(tl.float32)
    return value


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Return ``1 - 2 / (exp(2x) + 1)``, and near zero, where that cancels, a polynomial.

    The coefficients and their range are those of Cephes' ``tanhf``. Whichever side is not chosen
    may overflow: ``where`` selects, and so drops it.
    """
    size, square = tl.abs(x), x * x
    far = 1.0 - 2.0 / (tl.exp2(size * 2.8853900817779268) + 1.0)  # 2 / ln 2
    series = -5.70498872745e-3 * square + 2.06390887954e-2
    series = series * square - 5.37397155531e-2
    series = series * square + 1.33314422036e-1
    series = series * square - 3.33332819422e-1
    return tl.where(size < 0.625, series * square * x + x, tl.where(x < 0, -far, far))


@triton.jit
def place(
    size: tl.tensor, HEADS: tl.constexpr, BLOCK: tl.constexpr, WHOLE: tl.constexpr
) -> tl.tuple:
    """Return this program's part of the rows, how many parts there are, its head and its start.

    The grid has one axis, since the other two end at 65,535.
    """
    program, programs = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)
    if WHOLE:
        part, parts, head, start = program, programs, 0, 0
    else:
        blocks = (tl.cast(size, tl.int64) + (BLOCK - 1)) // BLOCK
        part, parts = program // (blocks * HEADS), programs // (blocks * HEADS)
        head, start = program // blocks % HEADS, program % blocks * BLOCK
    return part, parts, head, start


@triton.jit
def channels(head: tl.tensor, start: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """Return a block's channels as ``(1, BLOCK)``, and which of them lie in the head."""
    within = start + tl.arange(0, BLOCK)[None, :]
    return tl.cast(head, tl.int64) * size + within, within < size


@triton.jit
def read(pointer: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(pointer, mask=inside, other=0).to(tl.float32)


@triton.jit
def row_sum(terms: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Beyond an edge even zeros give terms: after centring, say, or as NaN if eps is zero."""
    return tl.sum(tl.where(inside, terms, 0.0), 1, keep_dims=True)


@triton.jit
def parameter(
    pointer: tl.tensor, offset: tl.tensor, channel: tl.tensor, fits: tl.tensor, SCALAR: tl.constexpr
) -> tl.tensor:
    if pointer is None:
        values = tl.full((1, 1), offset, tl.float32)
    elif SCALAR:
        values = tl.load(pointer).to(tl.float32) + offset
    else:
        values = read(pointer + channel, fits) + offset
    return values


@triton.jit
def parameters(
    first: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
    offsets: tl.tuple,
    channel: tl.tensor,
    fits: tl.tensor,
    SCALAR: tl.constexpr,
) -> tl.tuple:
    return (
        parameter(first, offsets[0], channel, fits, SCALAR == 0),
        parameter(second, offsets[1], channel, fits, SCALAR == 1),
        parameter(third, offsets[2], channel, fits, SCALAR == 2),
    )


@triton.jit
def recall(
    saved: tl.tensor,
    index: tl.tensor,
    exists: tl.tensor,
    head: tl.tensor,
    KEPT: tl.constexpr,
    CENTRED: tl.constexpr,
) -> tl.tuple:
    """Read what ``saved`` has for these rows: a statistic, then a shift and heads' sums if any."""
    statistic = tl.full(index.shape, 1.0, tl.float32)
    shift = tl.full(index.shape, 0.0, tl.float32)
    head_sum = shift
    if saved is not None:
        statistic = read(saved + index * KEPT, exists)
    if CENTRED:
        shift = read(saved + (index * KEPT + 1), exists)
    if KEPT > 1 + CENTRED:
        head_sum = read(saved + (index * KEPT + 1 + CENTRED + head), exists)
    return statistic, shift, head_sum
