"""A tensor as ``(samples, positions, channels)``, and which of its positions count."""

from functools import cached_property
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from normkit.diagnostics.statistics.sums import Array, ByChannel, ByToken, Flags, sums_of, to_array

Index: TypeAlias = NDArray[np.intp]


class Grid:
    """Which positions of each sample are real. All tensors of one shape in a batch share it."""

    def __init__(
        self, samples: int, positions: int, mask: Tensor | None, *, is_sequence: bool
    ) -> None:
        self.padded = mask is not None
        self.real = np.ones((samples, positions), bool) if mask is None else mask.numpy(force=True)
        self.is_sequence = is_sequence and positions > 1  # it has a first token, and others
        self.counts: Index = self.real.sum(1)
        self.samples: Index = np.flatnonzero(self.counts)  # those that are not all padding
        self.first: Index = self.real.argmax(1)
        self.last: Index = positions - 1 - self.real[:, ::-1].argmax(1)
        self._spreads: dict[int, tuple[Index, Index]] = {}

    @cached_property
    def later(self) -> Flags:
        """The real positions after each sequence's first."""
        later = self.real.copy()
        later[np.arange(len(later)), self.first] &= not self.is_sequence
        return later

    @cached_property
    def later_counts(self) -> Array:
        return self.later.sum(1, dtype=np.float64, keepdims=True)

    def spread(self, count: int) -> tuple[Index, Index]:
        """Return the samples and positions of up to ``count`` real tokens, evenly spread."""
        if count not in self._spreads:
            flat = np.flatnonzero(self.real)
            if len(flat) > count:
                # By the golden ratio, since a fixed step could land on one column of an image.
                flat = flat[(np.arange(1, count + 1) * 0.6180339887 % 1 * len(flat)).astype(int)]
            self._spreads[count] = np.divmod(flat, self.real.shape[1])
        return self._spreads[count]


class Tokens:
    """Values in float32 or wider, which may share the model's memory. Padding holds anything.

    Ask for ``by_token`` first if it is needed at all: ``by_channel`` then comes with it.
    """

    def __init__(self, values: Tensor, grid: Grid, *, is_feature_map: bool = False) -> None:
        self.values, self.grid = values, grid
        self.width, self.is_feature_map = values.size(-1), is_feature_map
        self._by_channel: ByChannel | None = None
        self._by_token: ByToken | None = None

    def _sum(self, *, tokens_too: bool) -> None:
        sums = sums_of(self.values, self.grid.later, tokens_too=tokens_too)
        self._by_channel, self._by_token = sums

    @property
    def by_channel(self) -> ByChannel:
        """Without the first token, whose few huge values would drown all others in a sum."""
        if self._by_channel is None:
            self._sum(tokens_too=False)
        assert self._by_channel is not None
        return self._by_channel

    @property
    def by_token(self) -> ByToken:
        if self._by_token is None:
            self._sum(tokens_too=True)
        assert self._by_token is not None
        return self._by_token

    @cached_property
    def peaks(self) -> NDArray[np.floating]:
        """Each real token's largest magnitude, or NaN if it holds one. The padding has -1."""
        peaks = self.by_token.peaks
        return np.where(self.grid.real, peaks, -1) if self.grid.padded else peaks

    @cached_property
    def peak(self) -> float:
        """The largest of ``peaks``, from whatever is known already."""
        if self._by_channel and self._by_channel.peaks is not None:
            return float(self._by_channel.peaks.max())
        if self._by_token or self.grid.padded:
            return float(self.peaks.max())
        in_memory_order = self.values.mT if self.values.stride(1) == 1 else self.values
        lowest, highest = in_memory_order.aminmax()
        return max(-lowest.item(), highest.item())  # with any NaN, both are

    def rows(self, samples: Index, positions: Index) -> Array:
        if self.values.is_cpu:  # NumPy indexes in a fraction of torch's time
            return self.values.numpy()[samples, positions].astype(np.float64)
        return to_array(self.values[samples.tolist(), positions.tolist()])

    @property
    def later_moments(self) -> tuple[Array, Array, Array]:
        """Each sample's count, and each channel's mean and sum of squared deviations."""
        return self.grid.later_counts, self.by_channel.means, self.by_channel.deviations

    @cached_property
    def moments(self) -> tuple[Array, Array, Array]:
        """The same with the first token."""
        grid, (counts, means, deviations) = self.grid, self.later_moments
        if not grid.is_sequence:
            return counts, means, deviations
        step = np.zeros_like(means)
        step[grid.samples] = self.rows(grid.samples, grid.first[grid.samples])
        step -= means
        total = grid.counts[:, None].astype(np.float64)
        return total, means + step / (counts + 1), deviations + step**2 * (counts / (counts + 1))
