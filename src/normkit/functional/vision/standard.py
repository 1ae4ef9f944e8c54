"""GroupNorm, alone or with a SiLU, and the token norms over a map's channels."""

from __future__ import annotations  # torch 2.9 cannot compile an inner function's `A | B`

import torch
from torch import Tensor

from normkit.functional.backend import current_backend, transform_in_progress
from normkit.functional.map_dispatch import (
    FEWEST_POSITIONS,
    evaluate,
    fused,
    positions,
    reference,
    takes_map_kernel,
)
from normkit.functional.methods.layer_norm import Cast, plan
from normkit.functional.statistics import affine
from normkit.kernels import MapKernel

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_UNCACHED, _LARGE_PLANE = 1 << 22, 64  # values
_MOST_CHANNELS, _FEWEST_ROWS = 64, 2048  # where a token kernel's cost for each row shows


def group_norm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    *,
    silu: bool = False,
) -> Tensor:
    """Return ``weight * z + bias`` or its SiLU, with ``z`` standardized within each group."""

    def formula(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        if x.numel() == 0:  # without positions, torch's backward divides by zero
            return affine(x.movedim(1, -1), weight, bias).movedim(-1, 1)
        # torch's channels-last CPU kernel loses the variance of data far from zero.
        y = torch.group_norm(x.contiguous(), num_groups, weight, bias, eps)
        return torch.nn.functional.silu(y) if silu else y

    if not torch.compiler.is_compiling() and _torch_is_faster(x, silu):
        return reference(formula, x.dtype, x, weight, bias)
    kernel = MapKernel("silu" if silu else "standard", eps, num_groups)
    return evaluate(formula, kernel, x, weight, bias)


def _torch_is_faster(x: Tensor, silu: bool) -> bool:
    """In cache, torch's GroupNorm is as fast as ours, and has no Python to run.

    Ours overtakes it the sooner, the more the formula needs beside it: copies, casts or a SiLU.
    """
    if current_backend() != "auto":
        return False
    if not x.is_contiguous() and x.stride(1) == 1:
        return x.numel() < 1 << 15
    if silu or x.dtype != torch.float32:
        return x.numel() < (1 << 20 if torch.is_grad_enabled() else 1 << 17)
    return not outruns_torch(x)


def outruns_torch(x: Tensor) -> bool:
    """Whether the map is large enough for the kernel to beat ``torch.group_norm`` alone."""
    return x.numel() >= _UNCACHED and positions(x) >= _LARGE_PLANE


def takes_planes(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> bool:
    """Whether a norm over axis 1 of ``x`` is faster on a map kernel than on a token kernel."""
    if transform_in_progress() or not x.is_cpu or current_backend() == "triton":
        return False
    if x.is_contiguous():  # which the token kernels would have to transpose
        suits = positions(x) >= FEWEST_POSITIONS
    else:
        layout = CHANNELS_LAST.get(x.dim(), torch.contiguous_format)
        narrow = x.size(1) <= _MOST_CHANNELS and x.numel() >= _FEWEST_ROWS * x.size(1)
        suits = narrow and x.is_contiguous(memory_format=layout)
    return suits and takes_map_kernel(x, weight, bias)


def over_channels(
    name: str,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float | None,
    zero_centered: bool,
    cast: Cast,
) -> Tensor:
    """Return ``"layer_norm"`` or ``"rms_norm"`` over axis 1, for a call that ``takes_planes``."""
    formula, kernel = plan(x.detach().movedim(1, -1), weight, bias, name, eps, zero_centered, cast)

    def moved(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        return formula(x.movedim(1, -1), weight, bias).movedim(-1, 1)

    if weight is None:  # the token kernel without parameters has no offsets
        kernel = kernel._replace(offsets=(1.0, 0.0, 0.0))
    return fused(moved, kernel, x, weight, bias)[0]
