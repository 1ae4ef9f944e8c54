"""BatchNorm over real tokens, with its true gradient."""

from typing import Any

import torch
from torch import Tensor

from normkit.functional.backend import cpu_kernels, current_backend, takes_kernel
from normkit.functional.dispatch import backward_takes_kernel, formula_gradients, layouts
from normkit.functional.statistics import upcast
from normkit.functional.tokens import Moments, Tokens, fused_moments


def masked_batch_norm(
    x: Tensor, weight: Tensor, bias: Tensor, alpha: Tensor | None, tokens: Tokens, eps: float
) -> tuple[Tensor, Moments]:
    """Return ``BN(x) + alpha * x``, where ``BN`` passes padding through, and the moments."""
    backend = current_backend()
    if not takes_kernel((x, weight, bias, alpha), backend):
        y, moments = _formula(tokens, eps, x, weight, bias, alpha)
        return y, Moments(*(value.detach() for value in moments))
    moments = fused_moments(x.detach(), tokens)
    return _Fused.apply(tokens, eps, backend, moments, x, weight, bias, alpha), moments


def _formula(
    tokens: Tokens, eps: float, x: Tensor, weight: Tensor, bias: Tensor, alpha: Tensor | None
) -> tuple[Tensor, Moments]:
    wide = upcast(x)
    # The first mean is only an origin. The second mends its rounding, and carries the gradient.
    origin = tokens.means(wide.detach())[1][0]
    distance = tokens.select(wide - origin, 0.0)
    count, (shift, square) = tokens.means(distance, distance.square())
    variance = (square - shift.square()).clamp_min(0)
    y = tokens.select((distance - shift) * (weight * torch.rsqrt(variance + eps)) + bias, wide)
    y = y if alpha is None else y + alpha * tokens.tamed(wide)
    return y.to(x.dtype).contiguous(), Moments(count, origin + shift, variance)


class _Fused(torch.autograd.Function):
    """Kernels subtract the mean as a float32. What that leaves over goes into their shifts."""

    @staticmethod
    def forward(
        ctx: Any, tokens: Tokens, eps: float, backend: str, moments: Moments, *inputs: Any
    ) -> Tensor:
        x, weight, bias, alpha = inputs
        ctx.tokens, ctx.eps, ctx.backend, ctx.moments = tokens, eps, backend, moments
        ctx.layouts = layouts(*inputs)
        ctx.save_for_backward(*inputs)
        centre, remainder, _, gain, skip = _coefficients(moments, eps, weight, alpha)
        real = (centre, gain + skip, bias - remainder * gain + skip * centre)
        zero = torch.zeros_like(gain)
        return cpu_kernels().channelwise.rescaled(x, tokens.mask, real, (zero, 1 + skip, zero))

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        """``dx = gain (dy - mean(dy) - z mean(dy z)) + alpha dy``."""
        inputs, tokens, needed = ctx.saved_tensors, ctx.tokens, ctx.needs_input_grad[4:]
        if not backward_takes_kernel(ctx, inputs, dy):

            def formula(*inputs: Any) -> Tensor:
                return _formula(tokens, ctx.eps, *inputs)[0]

            return None, None, None, None, *formula_gradients(formula, inputs, needed, dy)
        x, weight, _, alpha = inputs
        kernels = cpu_kernels().channelwise
        centre, remainder, scale, gain, skip = _coefficients(ctx.moments, ctx.eps, weight, alpha)
        total, product, _, padded_product = kernels.channel_sums(x, dy, tokens.mask, centre)
        d_weight = (product - remainder * total) * scale
        d_alpha = None if alpha is None else (product + centre * total + padded_product).sum()[None]
        dx = None
        if needed[0]:
            _, (mean_dy, mean_dy_z) = tokens.average(torch.stack([total, d_weight]), len(x))
            slope = -gain * scale * mean_dy_z
            real = (centre, gain + skip, slope, -gain * mean_dy - remainder * slope)
            dx = kernels.corrected(x, dy, tokens.mask, real, 1 + skip)
        return None, None, None, None, dx, d_weight, total, d_alpha


def _coefficients(
    moments: Moments, eps: float, weight: Tensor, alpha: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    centre, scale = moments.mean.float().double(), torch.rsqrt(moments.variance + eps)
    skip = torch.zeros_like(scale) if alpha is None else alpha.double().expand_as(scale)
    return centre, moments.mean - centre, scale, weight * scale, skip
