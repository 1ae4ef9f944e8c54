"""Fused kernels. They know tensors, not modules, and are reached through ``functional``."""

from typing import NamedTuple

import torch

__all__: list[str] = []


class Kernel(NamedTuple):
    """Which kernel computes a formula, and with what settings.

    Attributes:
        name: The kernel's name, the same on every backend.
        constants: Two numbers whose meaning is the kernel's own, eps first.
        offsets: Added to each parameter in float32; a missing parameter is its offset alone.
            So 1 serves both a missing gain and a ``1 + weight`` gain.
        dtype: The output's dtype, if it is not the input's.
    """

    name: str
    constants: tuple[float, float] = (0.0, 0.0)
    offsets: tuple[float, float, float] = (0.0, 0.0, 0.0)
    dtype: torch.dtype | None = None


class MapKernel(NamedTuple):
    """Which CPU kernel computes a formula whose statistics span a feature map's positions.

    Attributes:
        groups: How many groups of channels there are, if not one per channel.
        spans_batch: A statistic spans all samples.
        centred: It divides by a standard deviation, and not by a root mean square.
        correction: Subtracted from a variance's count.
        eps_by_share: A region's eps is divided by its fraction of the positions.
        mask: Boolean, ``(batch, 1, ...)``. It parts the positions into two regions.
        style_mask, alpha, kept: AdaIN's: the style's mask, its weight, and that of the content.
    """

    name: str
    eps: float
    groups: int | None = None
    spans_batch: bool = False
    centred: bool = True
    correction: int = 0
    eps_by_share: bool = False
    mask: torch.Tensor | None = None
    style_mask: torch.Tensor | None = None
    alpha: float = 1.0
    kept: float = 0.0


# How kernels name the dtypes that they read and write.
FLOAT32, BFLOAT16, FLOAT16 = range(3)
TYPE_CODES = {torch.float32: FLOAT32, torch.bfloat16: BFLOAT16, torch.float16: FLOAT16}
