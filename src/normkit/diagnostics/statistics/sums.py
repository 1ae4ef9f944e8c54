"""The few sums from which every statistic of a tensor follows: by a kernel, or by torch."""

from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from normkit.functional.backend import current_backend, takes_kernel
from normkit.functional.statistics import upcast

Array: TypeAlias = NDArray[np.float64]
Flags: TypeAlias = NDArray[np.bool_]


def to_array(tensor: Tensor) -> Array:
    """Bring a small result to the CPU, where totals are kept in float64."""
    return tensor.numpy(force=True).astype(np.float64)


def to_vector(weights: Tensor) -> Array:
    whole = getattr(weights, "full_tensor", weights.detach)()  # a DTensor holds only its shard
    return to_array(upcast(whole).flatten())


class ByChannel(NamedTuple):
    """``(samples, channels)``, over the counted positions. Deviations are squared, and summed."""

    means: Array
    deviations: Array
    peaks: NDArray[np.floating] | None  # where they came at no cost


class ByToken(NamedTuple):
    """``(samples, positions)``, over the channels."""

    squares: Array
    deviations: Array
    peaks: NDArray[np.floating]


def sums_of(x: Tensor, counted: Flags, *, tokens_too: bool) -> tuple[ByChannel, ByToken | None]:
    """Summarize ``(samples, positions, channels)``. Tokens' sums may also come unasked."""
    backend = "reference" if current_backend() == "reference" else "auto"
    if takes_kernel([x], backend):
        return _by_kernel(x, counted, tokens_too)
    return _by_formula(x, counted)


def _by_formula(x: Tensor, counted: Flags) -> tuple[ByChannel, ByToken]:
    """Deviations are taken from the mean: in float32 a large mean would swamp them otherwise."""
    mask = torch.from_numpy(counted).to(x.device)[..., None]
    means = torch.where(mask, x, 0).sum(1, keepdim=True) / mask.sum(1, keepdim=True).clamp_min(1)
    deviations = torch.where(mask, x - means, 0).square_().sum(1)
    return ByChannel(to_array(means[:, 0]), to_array(deviations), None), ByToken(
        to_array(x.square().sum(-1)),
        to_array((x - x.mean(-1, keepdim=True)).square_().sum(-1)),
        to_array(torch.maximum(x.amax(-1), -x.amin(-1))),
    )


def _by_kernel(x: Tensor, counted: Flags, tokens_too: bool) -> tuple[ByChannel, ByToken | None]:
    """Sums of float32 values in float64 need no such care."""
    from normkit.kernels.cpu.margins import margins  # it imports Numba

    values = x.numpy()
    planes = values.swapaxes(1, 2)  # as a convolution lays them out
    in_planes = planes.flags.c_contiguous and counted.all()
    if in_planes:
        channels, tokens = margins(planes, tokens_too)
    else:
        tokens, channels = margins(values, counted)
    means = channels.sums / np.maximum(counted.sum(1, keepdims=True), 1)
    deviations = np.maximum(channels.squares - channels.sums * means, 0)
    by_channel = ByChannel(means, deviations, channels.peaks if in_planes else None)
    if in_planes and not tokens_too:
        return by_channel, None
    deviations = np.maximum(tokens.squares - tokens.sums**2 / values.shape[2], 0)
    return by_channel, ByToken(tokens.squares, deviations, tokens.peaks)
