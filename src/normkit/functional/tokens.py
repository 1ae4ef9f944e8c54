"""Statistics of each channel over a batch's real tokens, in all processes.

Here and in the norms built on it, ``x`` is a matrix with a token in each row. Padding is left out
by selection and never by a product, so it may hold anything, NaN included.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from normkit.functional.backend import cpu_kernels, kernels_for
from normkit.functional.checks import check_arguments
from normkit.functional.dispatch import evaluate, with_kernel
from normkit.functional.ranks import Ranks
from normkit.functional.self_check import choose_backend
from normkit.functional.statistics import affine, upcast
from normkit.kernels import Kernel


class Tokens(NamedTuple):
    """Which rows count: those that ``mask`` marks, or all, on each of ``ranks``."""

    mask: Tensor | None = None
    ranks: Ranks = Ranks()

    def select(self, real: Tensor, padded: Tensor | float) -> Tensor:
        if self.mask is None:
            return real
        return torch.where(self.mask.view(-1, *[1] * (real.dim() - 1)), real, padded)

    def tamed(self, x: Tensor) -> Tensor:
        """Zero any inf or NaN in the padding, which would spoil a parameter's gradient."""
        return x if self.mask is None else self.select(x, x.nan_to_num(0.0, 0.0, 0.0))

    def own_count(self, rows: int, like: Tensor) -> Tensor:
        """Return the number of real rows in this process, with shape ``(1,)``."""
        return like.new_full((1,), rows) if self.mask is None else self.mask.sum()[None].to(like)

    def average(self, sums: Tensor, rows: int) -> tuple[Tensor, Tensor]:
        """Given this process's sums over its real rows, return the count and the means of all."""
        count = self.own_count(rows, sums)
        if self.ranks.size > 1:
            total = self.ranks.sum(torch.cat([count, sums.flatten()]))
            count, sums = total[:1].detach(), total[1:].view(sums.shape)
        return count[0], sums / count.clamp_min(1)

    def means(self, *values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the count, and the mean of each of ``values`` over the real rows, stacked."""
        sums = torch.stack([self.select(value, 0.0).sum(0) for value in values])
        return self.average(sums, values[0].size(0))


class Moments(NamedTuple):
    tokens: Tensor  # how many are real
    mean: Tensor
    variance: Tensor


def fused_moments(x: Tensor, tokens: Tokens) -> Moments:
    """One pass is enough: float64 sums of float32 values have the digits that cancelling takes."""
    sums = cpu_kernels().channelwise.channel_sums(x, x, tokens.mask, x.new_zeros(x.size(1)))
    count, (mean, square) = tokens.average(sums[:2], x.size(0))
    return Moments(count, mean, (square - mean.square()).clamp_min(0))


def mean_square(x: Tensor, tokens: Tokens) -> tuple[Tensor, Tensor]:
    """Return the count of real tokens and ``mean(x²)``, in float32 or wider, without gradient."""
    x = x.detach()
    backend = choose_backend(Kernel("square_sums"), _square_sums, (x, tokens.mask))
    return tokens.average(_square_sums(backend, x, tokens.mask), x.size(0))


def _square_sums(backend: str, x: Tensor, mask: Tensor | None) -> Tensor:
    if backend == "reference":
        return Tokens(mask).select(upcast(x).square(), 0.0).sum(0)
    return kernels_for(x, backend).channelwise.square_sums(x, mask)


def _plan(x: Tensor, gain: Tensor, shift: Tensor | None, centre: Tensor | None) -> Kernel:
    check_arguments("channel_affine", x, gain=gain, shift=shift, centre=centre)
    return Kernel("channel_affine")


@with_kernel(_plan)
def _channel_affine(x: Tensor, gain: Tensor, shift: Tensor | None, centre: Tensor | None) -> Tensor:
    return affine(x if centre is None else x - centre, gain, shift)


def channel_affine(
    x: Tensor, gain: Tensor, shift: Tensor | None = None, centre: Tensor | None = None
) -> Tensor:
    """Return ``(x - centre) * gain + shift``, which is what running statistics leave of a norm."""
    return evaluate(_channel_affine, x, gain, shift, centre)
