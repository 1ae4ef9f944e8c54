"""Online Normalization: statistics that move after every sample, in forward and in backward.

``x`` is ``(samples, positions, channels)``, and a token is a sample with one position. Each update
is a linear recurrence, which the formula solves by a scan and the kernel by a loop.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normkit.functional.backend import cpu_kernels, current_backend, fall_back, takes_kernel
from normkit.functional.dispatch import backward_takes_kernel, layouts
from normkit.functional.statistics import upcast
from normkit.functional.surrogate import Constant, refuse_second_derivative, weight_terms
from normkit.functional.tokens import Tokens


class Options(NamedTuple):
    eps: float
    momentum: float
    grad_momentum: float
    limit: float  # of the clamp; inf for none


class GradientState(NamedTuple):
    """Access to the two running sums of the backward pass, stacked, as they stand when it runs."""

    read: Callable[[], Tensor]
    write: Callable[[Tensor], None]


def online_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    start: Tensor,
    tokens: Tokens,
    options: Options,
    gradient_state: GradientState,
) -> tuple[Tensor, Tensor]:
    """Return the output, and the mean and variance that ``start`` has become, stacked."""
    backend = current_backend()
    if x.size(1) != 1:
        fall_back("Online Normalization has a kernel for tokens only", backend)
    if x.size(1) != 1 or not takes_kernel((x, weight, bias, start), backend):
        backend = "reference"
    return _Online.apply(x, weight, bias, Constant(start), tokens, options, gradient_state, backend)


def _scan(first: Tensor, factor: Tensor, term: Tensor, tokens: Tokens) -> tuple[Tensor, Tensor]:
    """Solve ``s[i + 1] = factor[i] s[i] + term[i]``: return each sample's ``s``, and the last.

    Each round composes steps that lie twice as far apart. Factors may be negative, which rules out
    a cumulative sum of logarithms.
    """
    factor = torch.cat([torch.zeros_like(first)[None, None], tokens.select(factor, 1.0)])
    term = torch.cat([first[None, None].to(term.dtype), tokens.select(term, 0.0)])
    distance = 1
    while distance < term.size(0):
        term = torch.cat([term[:distance], term[distance:] + factor[distance:] * term[:-distance]])
        factor = torch.cat([factor[:distance], factor[distance:] * factor[:-distance]])
        distance *= 2
    return term[:-1], term[-1, 0]


def _standardize(
    x: Tensor, start: Tensor, tokens: Tokens, options: Options
) -> tuple[Tensor, Tensor, Tensor]:
    """Return ``z``, each sample's ``1 / deviation``, and the final mean and variance."""
    # Measured from the starting mean, a mean far from zero costs the scan no digits.
    x, m = upcast(x) - start[0], options.momentum
    own_mean = x.mean(1, keepdim=True)
    own_variance = (x - own_mean).square().mean(1, keepdim=True)
    decay = torch.full_like(own_mean, 1 - m)
    mean, last_mean = _scan(torch.zeros_like(start[0]), decay, m * own_mean, tokens)
    gained = m * (own_variance + (1 - m) * (own_mean - mean).square())
    variance, last_variance = _scan(start[1], decay, gained, tokens)
    scale = torch.rsqrt(variance + options.eps)
    return (x - mean) * scale, scale, torch.stack([start[0] + last_mean, last_variance])


def _control(
    g: Tensor, z: Tensor, scale: Tensor, start: Tensor, tokens: Tokens, k: float
) -> tuple[Tensor, Tensor]:
    """Steer the gradient away from ``z`` and from a constant: return it, and the final sums."""
    factor, term = 1 - k * z.square().mean(1, keepdim=True), (g * z).mean(1, keepdim=True)
    projection, last_projection = _scan(start[0], factor, term, tokens)
    across = (g - k * projection * z) * scale
    term = across.mean(1, keepdim=True)
    offset, last_offset = _scan(start[1], torch.full_like(term, 1 - k), term, tokens)
    dx = tokens.select(across - k * offset, g * scale)
    return dx, torch.stack([last_projection, last_offset])


class _Online(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        constant: Constant,
        tokens: Tokens,
        options: Options,
        gradient_state: GradientState,
        backend: str,
    ) -> tuple[Tensor, Tensor]:
        start = constant.tensor
        ctx.tokens, ctx.options, ctx.state, ctx.backend = tokens, options, gradient_state, backend
        ctx.save_for_backward(x, weight, bias, start)
        if backend == "reference":
            z, _, end = _standardize(x, start, tokens, options)
            y = torch.addcmul(bias, z, weight).clamp(-options.limit, options.limit).to(x.dtype)
        else:
            ctx.layouts, vectors = layouts(x, weight, bias, start), (weight, bias, *start)
            y, end = cpu_kernels().online_norm.forward(x[:, 0], tokens.mask, vectors, options)
            y = y.view(x.shape).detach()  # autograd forbids changing a view made here in place
        ctx.mark_non_differentiable(end)
        return y, end

    @staticmethod
    def backward(ctx: Any, dy: Tensor, _: Tensor) -> Any:
        refuse_second_derivative()
        (x, weight, bias, start), tokens = (saved := ctx.saved_tensors), ctx.tokens
        options, sums = ctx.options, ctx.state.read()
        if ctx.backend != "reference" and backward_takes_kernel(ctx, saved, dy):
            dx, (d_weight, d_bias), sums = cpu_kernels().online_norm.backward(
                x[:, 0], dy[:, 0], tokens.mask, (weight, bias, *start, *sums), options
            )
        else:
            z, scale, _ = _standardize(x, start, tokens, options)
            dy = torch.where(torch.addcmul(bias, z, weight).abs() > options.limit, 0.0, upcast(dy))
            d_weight, d_bias = weight_terms(dy, z, tokens).sum((0, 1)), dy.sum((0, 1))
            dx, sums = _control(dy * weight, z, scale, sums, tokens, options.grad_momentum)
        ctx.state.write(sums)
        return dx.reshape(x.shape).to(x.dtype), d_weight, d_bias, None, None, None, None, None
