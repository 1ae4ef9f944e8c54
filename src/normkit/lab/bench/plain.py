"""What a user would write without normkit, on torch's own operations wherever it has one.

Each takes a layer at its default options, for its parameters.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


def rms_norm(layer: Any, x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], getattr(layer, "weight", None), layer.eps)


def layer_norm(layer: Any, x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], layer.weight, layer.bias, layer.eps)


def scale_norm(layer: Any, x: Tensor) -> Tensor:
    return x * (layer.weight / x.norm(dim=-1, keepdim=True).clamp_min(layer.eps))


def dyt(layer: Any, x: Tensor) -> Tensor:
    return layer.weight * torch.tanh(layer.alpha * x) + layer.bias


def eln(layer: Any, x: Tensor) -> Tensor:
    return layer.weight * x * torch.rsqrt(layer.beta + layer.eps + x * x) + layer.bias


def bhyt(layer: Any, x: Tensor) -> Tensor:
    unit = F.rms_norm(x, x.shape[-1:], None, layer.eps)
    return layer.weight * torch.tanh(layer.lam / layer.kappa * unit)


def seed_norm(layer: Any, x: Tensor) -> Tensor:
    gain = layer.weight + layer.alpha * torch.tanh((x * layer.beta).sum(-1, keepdim=True))
    return gain * F.rms_norm(x, x.shape[-1:], None, layer.eps)


def channels_first_layer_norm(layer: Any, x: Tensor) -> Tensor:
    return layer_norm(layer, x.movedim(1, -1)).movedim(-1, 1)


def group_norm(layer: Any, x: Tensor) -> Tensor:
    return F.group_norm(x, layer.num_groups, layer.weight, layer.bias, layer.eps)


def evonorm_s0(layer: Any, x: Tensor) -> Tensor:
    groups = (x * torch.sigmoid(_channels(layer.v, x) * x)).unflatten(1, (layer.num_groups, -1))
    variance = x.view_as(groups).var(list(range(2, groups.dim())), correction=0, keepdim=True)
    z = (groups * torch.rsqrt(variance + layer.eps)).flatten(1, 2)
    return z * _channels(layer.weight, x) + _channels(layer.bias, x)


def evonorm_b0(layer: Any, x: Tensor) -> Tensor:
    batch = x.var([0, *_positions(x)], correction=0, keepdim=True)
    instance = x.var(_positions(x), correction=0, keepdim=True)
    rival = _channels(layer.v, x) * x + torch.sqrt(instance + layer.eps)
    z = x / torch.maximum(torch.sqrt(batch + layer.eps), rival)
    return z * _channels(layer.weight, x) + _channels(layer.bias, x)


def adain(layer: Any, x: Tensor, style: Tensor) -> Tensor:
    variance, mean = torch.var_mean(x, _positions(x), keepdim=True)
    style_variance, style_mean = torch.var_mean(style, _positions(x), keepdim=True)
    return (x - mean) * ((style_variance + layer.eps) / (variance + layer.eps)).sqrt() + style_mean


def _positions(x: Tensor) -> list[int]:
    return list(range(2, x.dim()))


def _channels(values: Tensor, x: Tensor) -> Tensor:
    return values.view(-1, *[1] * (x.dim() - 2))
