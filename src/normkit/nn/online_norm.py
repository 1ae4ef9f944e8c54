"""Online Normalization."""

import math
from collections.abc import Container

import torch
from torch import Tensor

from normkit import functional
from normkit._model import masks
from normkit._options import check_float, check_fraction
from normkit.catalog import register
from normkit.errors import OptionError, unknown
from normkit.functional.online import GradientState, Options, online_norm
from normkit.functional.statistics import upcast
from normkit.functional.tokens import channel_affine
from normkit.nn.core.base import Device, DType, check_channels_first, keep_channels_last
from normkit.nn.core.passes import Pass
from normkit.nn.core.running import RunningNorm
from normkit.nn.core.sharding import accepts_shards

_GUARDS = ("clamp", "scale", "none")
_SCALING_EPS = 1e-5  # fixed in the authors' code


@register(
    "onlinenorm",
    paper="arXiv:1905.05894",
    checked_against="the authors' code, and for images a plain loop",
    traits={"batch_statistics", "surrogate_gradient", "fused"},
)
class OnlineNorm(RunningNorm):
    """Standardize each sample by running statistics of the samples before it.

    ``y = guard(weight * (x - running_mean) / sqrt(running_var + eps) + bias)``, and the state moves
    after every sample. Backward runs in the same order, and steers the gradient towards being
    orthogonal to the output and to a constant. From Chiley et al. (2019), "Online Normalization for
    Training Neural Networks".

    Taking tokens as samples, in row-major order, is our choice: no token sees a later one. A padded
    token uses the state and does not move it. Across processes, each runs its own samples from the
    common state, and the states are then averaged by the samples' counts. That is not what one
    process gives on the joined batch.

    Args:
        momentum: One sample's share of the running statistics.
        grad_momentum: How hard backward steers.
        guard: ``"clamp"`` to ``±clamp_value``, ``"scale"`` each sample to unit rms, or ``"none"``.
        axis: 1 for ``(batch, channels, ...)``. A sample, and a mask's entry, is then a whole image.
        synchronize: Share the state among the processes of ``torch.distributed``.

    Example:
        >>> OnlineNorm(1, eps=0.0, momentum=0.5)(torch.tensor([[2.0], [1.0]])).tolist()
        [[2.0], [0.0]]
    """

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor
    running_grad_proj: Tensor
    running_grad_mean: Tensor

    def __init__(
        self,
        dim: int,
        *,
        eps: float = 1e-5,
        momentum: float = 0.001,
        grad_momentum: float = 0.01,
        guard: str | None = "clamp",
        clamp_value: float = 5.0,
        axis: int | None = None,
        synchronize: bool = True,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__(dim, synchronize)
        self.guard = "none" if guard is None else guard  # a variant reads guard=none as None
        if self.guard not in _GUARDS:
            raise unknown("guard", guard, _GUARDS)
        if axis not in (None, -1, 1):
            raise OptionError(f"axis is 1 for images, or left out for tokens, but got {axis!r}.")
        self.eps, self.axis = check_float("eps", eps, at_least=0), axis
        self.momentum = check_fraction("momentum", momentum)
        self.grad_momentum = check_fraction("grad_momentum", grad_momentum)
        self.clamp_value = check_float("clamp_value", clamp_value, above=0)
        self._learn(device, dtype, weight=(dim, 1), bias=(dim, 0))
        self._track(device, dtype, running_mean=(dim, 0), running_var=(dim, 1))
        self._track(device, dtype, running_grad_proj=(dim, 0), running_grad_mean=(dim, 0))

    @accepts_shards
    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        if self.axis != 1:
            return super().forward(x, mask)
        check_channels_first(self, x, self.dim)
        mask = masks.exact_rows(type(self).__name__, mask, x.shape[:1])
        last = x.movedim(1, -1)
        samples = last.reshape(x.size(0), math.prod(x.shape[2:]), self.dim)
        y = (
            self._train(samples, self._open(x, mask, x.shape[:1]))
            if self.training
            else self._eval(samples)
        )
        y = y.reshape(last.shape).movedim(-1, 1)
        return y if last.is_contiguous() else keep_channels_last(y.contiguous(), x)

    def local_axes(self, rank: int) -> Container[int]:
        if self.training:  # each sample waits for the one before
            return ()
        return (0,) if self.axis == 1 else super().local_axes(rank)

    def normalize(self, x: Tensor) -> Tensor:
        return self._eval(x.unsqueeze(-2)).squeeze(-2)

    def in_training(self, rows: Tensor, this: Pass) -> Tensor:
        return self._train(rows[:, None], this).squeeze(1)

    def calibrate(self, rows: Tensor) -> None:
        self.running_mean.copy_(rows.mean(0))
        self.running_var.copy_(rows.var(0))

    def _scaled(self, y: Tensor) -> Tensor:
        if self.guard != "scale":
            return y
        return functional.rms_norm(y.flatten(-2), eps=_SCALING_EPS).view(y.shape)

    def _eval(self, samples: Tensor) -> Tensor:
        gain = self.weight * torch.rsqrt(self.running_var + self.eps)
        y = channel_affine(upcast(samples), gain, self.bias, self.running_mean.clone())
        y = y.clamp(-self.clamp_value, self.clamp_value) if self.guard == "clamp" else y
        return self._scaled(y).to(samples.dtype)

    def _train(self, samples: Tensor, this: Pass) -> Tensor:
        start = this.once(lambda: torch.stack([self.running_mean, self.running_var]))
        limit = self.clamp_value if self.guard == "clamp" else math.inf
        options = Options(self.eps, self.momentum, self.grad_momentum, limit)
        rows = samples.size(0)

        def settle(state: Tensor, first: str, second: str) -> None:
            count = this.tokens.own_count(rows, state)[0]
            if this.tokens.ranks.size > 1:
                count, state = this.tokens.average(state * count, rows)
            self.commit(count > 0, **{first: state[0], second: state[1]})

        gradient_state = GradientState(
            lambda: torch.stack([self.running_grad_proj, self.running_grad_mean]) * this.loss_scale,
            lambda sums: settle(sums / this.loss_scale, "running_grad_proj", "running_grad_mean"),
        )
        x = upcast(samples) if self.guard == "scale" else samples
        y, end = online_norm(x, self.weight, self.bias, start, this.tokens, options, gradient_state)
        this.once(lambda: settle(end, "running_mean", "running_var"))
        return self._scaled(y).to(samples.dtype)
