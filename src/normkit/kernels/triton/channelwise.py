"""The passes of PowerNorm and Unified Normalization, and the eval form of running statistics.

A sum down the channels is what the backward loop does for a parameter, so it serves here too. A
row's statistic is then whether its token is real. Padding is left out by ``where``, and never by a
product, as it may hold NaN.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from normkit.kernels import Kernel
from normkit.kernels.triton import launch
from normkit.kernels.triton.tiles import METHODS, Method, Row


@triton.jit
def channel_affine(x: tl.tensor, row: Row) -> tl.tensor:
    gain, shift, centre = row.parameters
    return (x - centre) * gain + shift


@triton.jit
def channel_affine_gradients(
    x: tl.tensor, dy: tl.tensor, row: Row, _: tl.tensor, __: tl.tensor
) -> tl.tuple:
    dx = dy * row.parameters[0]
    return dx, dy * (x - row.parameters[2]), dy, -dx


@triton.jit
def squares(x: tl.tensor, dy: tl.tensor, row: Row, _: tl.tensor, __: tl.tensor) -> tl.tuple:
    return 0.0, tl.where(row.statistic != 0, x * x, 0.0), 0.0, 0.0


@triton.jit
def products(x: tl.tensor, dy: tl.tensor, row: Row, _: tl.tensor, __: tl.tensor) -> tl.tuple:
    real, product = row.statistic != 0, dy * x
    return 0.0, dy, tl.where(real | (dy != 0), product, 0.0), tl.where(real, product, 0.0)


@triton.jit
def correction(x: tl.tensor, dy: tl.tensor, row: Row, _: tl.tensor, __: tl.tensor) -> tl.tuple:
    gain, slope = row.parameters[0], row.parameters[1]
    return dy * gain + tl.where(row.statistic != 0, x * slope, 0.0), 0.0, 0.0, 0.0


METHODS.update(
    channel_affine=Method(channel_affine, channel_affine_gradients),
    square_sums=Method(None, squares),
    gradient_sums=Method(None, products),
    rescale=Method(channel_affine, correction),
)


def _real(mask: Tensor | None) -> Tensor | None:
    return None if mask is None else mask.view(torch.uint8)[:, None]


def square_sums(x: Tensor, mask: Tensor | None) -> Tensor:
    """Return ``Σ x²`` over real rows."""
    x = x.contiguous()
    _, sums = launch.backward_loop(Kernel("square_sums"), x, (), _real(mask), x, learn=(True,))
    return sums[0]


def rescaled(x: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    return launch.forward(Kernel("rescale"), x, (gain, shift))[0]


def gradient_sums(x: Tensor, dy: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Return ``Σ dy`` and ``Σ dy x`` over all rows, and ``Σ dy x`` over the real ones."""
    learn = (True, True, mask is not None)
    _, sums = launch.backward_loop(Kernel("gradient_sums"), x, (), _real(mask), dy, learn=learn)
    return sums[0], sums[1], sums[1 if mask is None else 2]


def corrected(x: Tensor, dy: Tensor, mask: Tensor | None, gain: Tensor, slope: Tensor) -> Tensor:
    """Return ``dy gain``, plus ``x slope`` in real rows."""
    kernel = Kernel("rescale")
    return launch.backward_loop(kernel, x, (gain, slope), _real(mask), dy, dx_type=x.dtype)[0]
