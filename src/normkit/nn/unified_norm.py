"""Unified Normalization, which smooths the mean square over a window of batches."""

from __future__ import annotations  # torch 2.9 cannot compile an inner function's `A | B`

from typing import Any, NamedTuple

import torch
from torch import Tensor

from normkit._options import check_bool, check_int
from normkit.catalog import Recipe, register
from normkit.functional.backend import cpu_kernels, current_backend, takes_kernel
from normkit.functional.surrogate import Rule, rescale
from normkit.functional.tokens import Tokens
from normkit.nn.core.base import Device, DType, attribute
from normkit.nn.core.passes import Pass
from normkit.nn.power_norm import SMOOTHED_TRAITS, SmoothedNorm


class _UnifiedStep(NamedTuple):
    """The kernel gives plain numbers. The formula gives tensors, so that it waits for no device."""

    counted: Tensor | bool
    scale: Tensor
    t: Tensor | int
    skip: Tensor | bool
    ratio: Tensor


@register(
    "unifiednorm",
    paper="arXiv:2208.01313",
    checked_against="the authors' code",
    traits=SMOOTHED_TRAITS | {"affine_in_eval"},
    recipe=lambda width: Recipe(
        note="a warm-up over a tenth of the run, and no outlier filtration"
    ),
)
class UnifiedNorm(SmoothedNorm):
    """Divide each channel by the geometric mean of its last few mean squares.

    In eval, ``y = weight * x / sqrt(running_var + eps) + bias``, which ``fold`` removes. In
    training the current batch is part of the mean, which lets a causal model see the future, and
    backward replaces the statistic's gradient by a running estimate.

    From Yang et al. (2022), "Unified Normalization for Accelerating and Stabilizing Transformers".
    Unlike its authors' code, it leaves padding out of the backward too, and a channel that was all
    zero in a recent batch takes the arithmetic mean, as the geometric one would be zero.

    Args:
        momentum: The new value's weight in ``running_var`` and of the running gradient.
        window: How many mean squares are averaged.
        grad_window: The same for the gradient; by default ``window``.
        warmup_steps: Forward passes on the batch's own statistics. By default 4,000, or a tenth
            of an attached run.
        outlier_filtration: Keep a batch that stands far out from the window out of the averages.
        rescale_after: From then on, backward is scaled by the ratio of the standard deviation in
            use to the running one. By default 1,000, or a tenth of an attached run.
        synchronize: Take statistics over all processes of ``torch.distributed``.

    Example:
        >>> UnifiedNorm(1, eps=0.0)(torch.tensor([[4.0], [-4.0]])).tolist()
        [[1.0], [-1.0]]
    """

    var_history: Tensor
    grad_history: Tensor

    def __init__(
        self,
        dim: int,
        *,
        eps: float = 1e-5,
        momentum: float = 0.1,
        window: int = 4,
        grad_window: int | None = None,
        warmup_steps: int | None = None,
        outlier_filtration: bool = False,
        rescale_after: int | None = None,
        synchronize: bool = True,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__(dim, eps, momentum, synchronize, device, dtype)
        self.window = check_int("window", window)
        self.grad_window = None if grad_window is None else check_int("grad_window", grad_window)
        self.warmup_steps = self._schedule("warmup_steps", warmup_steps, 4000, 0.1)
        self.rescale_after = self._schedule("rescale_after", rescale_after, 1000, 0.1)
        self.outlier_filtration = check_bool("outlier_filtration", outlier_filtration)
        self._track(device, dtype, var_history=((window, dim), 0))
        self._track(device, dtype, grad_history=((grad_window or window, dim), 0))

    def in_training(self, rows: Tensor, this: Pass) -> Tensor:
        step = this.once(lambda: self._advance(rows, this.tokens))

        def rule(projection: Tensor) -> Rule:
            t, skip, counted = (_tensor(v, projection) for v in (step.t, step.skip, step.counted))
            own = projection * step.ratio / this.loss_scale
            entry = torch.where(skip, self.running_grad, own)
            history = _written(self.grad_history, t, entry)
            smooth = torch.where(self._too_early(t, history) | skip, own, history.mean(0))
            running = self.running_grad.lerp(smooth.to(self.running_grad), self.momentum)
            self.commit(counted, grad_history=history, running_grad=running)
            correction = torch.where(skip, own, running) * this.loss_scale
            return Rule(step.scale * step.ratio, correction / step.ratio, step.ratio)

        def kernel(x: Tensor, dy: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
            average = self._average("running_grad", "grad_history", x, this.tokens)
            if average is None or isinstance(step.t, Tensor) or weight.shape != step.scale.shape:
                return None
            taken, mask = (step.counted, step.t, step.scale, step.ratio), this.tokens.mask
            scale = float(this.loss_scale)
            return cpu_kernels().unified_norm.backward(x, dy, weight, mask, average, taken, scale)

        weight, bias = attribute(self, "weight"), attribute(self, "bias")
        return rescale(rows, weight, bias, step.scale, this.tokens, rule, kernel)

    def _average(self, running: str, history: str, rows: Tensor, tokens: Tokens) -> Any:
        """Return two buffers as the kernels take them, or None where those do not apply."""
        buffers = attribute(self, running), attribute(self, history)
        plain = self.window > 1 and not self.outlier_filtration and tokens.ranks.size == 1
        backend = current_backend()
        if not (plain and backend in ("auto", "cpu") and takes_kernel((rows, *buffers), backend)):
            return None
        average = cpu_kernels().unified_norm.Average(*buffers, self.momentum, self.warmup_steps)
        return average if average.fits(self.dim) else None

    def _too_early(self, t: Tensor, history: Tensor) -> Tensor:
        return t < max(history.size(0) + 1, self.warmup_steps)

    def _advance(self, rows: Tensor, tokens: Tokens) -> _UnifiedStep:
        if average := self._average("running_var", "var_history", rows, tokens):
            tracked = attribute(self, "num_batches_tracked")
            number = int(tracked) + 1
            moved, scale, ratio = cpu_kernels().unified_norm.advance(
                rows, tokens.mask, average, number, self.eps, self.rescale_after
            )
            if moved:
                tracked.fill_(number)
            return _UnifiedStep(moved, scale, number, False, ratio)

        present, square = self._batch_square(rows, tokens)
        t, running = self.num_batches_tracked + 1, self.running_var
        history = _written(self.var_history, t, square)
        arithmetic, geometric = history.mean(0), history.log().mean(0).exp()
        skip = torch.full_like(present, self.window == 1)
        if self.outlier_filtration and self.window > 1:
            spread = self.var_history.sqrt().var()
            skip = (t >= self.warmup_steps) & (arithmetic - geometric > self.window * spread).any()
            history = _written(history, t, torch.where(skip, running, square))
        smooth = torch.where(geometric > 0, geometric, arithmetic)
        used = torch.where(self._too_early(t, history) | skip, square, smooth)
        scale = self._scale(used)
        unscaled = skip | (t <= max(self.rescale_after, self.warmup_steps))
        ratio = torch.where(unscaled, 1.0, (self._scale(running) / scale).clamp(0.2, 5))
        counted = self.commit(
            present & square.isfinite().all(),  # filtration would hide an inf from the history
            running_var=running.lerp(used, self.momentum),
            var_history=history,
            num_batches_tracked=t,
        )
        return _UnifiedStep(counted, scale, t, skip, ratio)


def _tensor(value: Tensor | int, like: Tensor) -> Tensor:
    return value if isinstance(value, Tensor) else torch.tensor(value, device=like.device)


def _written(history: Tensor, t: Tensor, entry: Tensor) -> Tensor:
    """Return a ring of rows with ``entry`` in step ``t``'s place."""
    place = torch.arange(history.size(0), device=history.device) == t % history.size(0)
    return torch.where(place[:, None], entry, history)
