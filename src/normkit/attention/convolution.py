"""The depthwise convolution of the values that the vision papers add to their attention."""

import math

import torch
from torch import Tensor, nn

from normkit._options import check_int
from normkit.attention.core import Heads, Layout, merge
from normkit.errors import InputError, OptionError


class ValueConvolution(nn.Module):
    """Convolves each channel of the values along the sequence, or over a grid of tokens.

    In a causal layer it looks back only. Each channel has its own kernel and bias, where SLAB
    shares them between heads and SOFT between a head's channels.
    """

    def __init__(self, layout: Layout, kernel_size: int, grid: tuple[int, int] | None) -> None:
        super().__init__()
        self.is_causal, self.num_heads, self.grid = layout.is_causal, layout.num_heads, grid
        if grid is not None and (self.is_causal or not isinstance(grid, tuple) or len(grid) != 2):
            raise OptionError(
                f"grid is a tuple (height, width) for a layer that is not causal, but got {grid!r} "
                f"with is_causal={self.is_causal}. Leave it out to convolve along the sequence."
            )
        if check_int("kernel_size", kernel_size) % 2 == 0 and not self.is_causal:
            raise OptionError(f"kernel_size must be odd to be centred, but got {kernel_size}.")
        kind = nn.Conv1d if grid is None else nn.Conv2d
        padding, dim = 0 if self.is_causal else kernel_size // 2, layout.dim
        self.conv = kind(dim, dim, kernel_size, padding=padding, groups=dim, **layout.factory)

    def forward(self, heads: Heads) -> Tensor:
        x = merge(heads.value.repeat_interleave(self.num_heads // heads.value.size(-3), -3))
        if (real := heads.real_tokens("The convolution of the values")) is not None:
            x = x.where(real, 0)
        shape = x.shape
        if self.is_causal:
            memory = {} if heads.state is None else heads.state.memory
            nothing = x.new_zeros(*shape[:-2], self.conv.kernel_size[0] - 1, shape[-1])
            x = torch.cat([memory.get("convolution", nothing), x], -2)
            memory["convolution"] = x[..., shape[-2] :, :].clone()
        if self.grid is not None and math.prod(self.grid) != shape[-2]:
            raise InputError(f"The layer has a grid of {self.grid}, but got {shape[-2]} tokens.")
        planes = x.mT.reshape(-1, shape[-1], *(self.grid or [x.size(-2)]))
        return self.conv(planes).flatten(2).mT.reshape(shape)


def value_convolution(
    layout: Layout, kernel_size: int | None, grid: tuple[int, int] | None
) -> ValueConvolution | None:
    if kernel_size is None and grid is not None:
        raise OptionError("grid is for the convolution of the values: give its kernel_size too.")
    return None if kernel_size is None else ValueConvolution(layout, kernel_size, grid)
