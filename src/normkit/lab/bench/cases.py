"""The layers that can be timed: how each is built and called, and what it is held against."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from normkit import catalog
from normkit._variant import Variant
from normkit.errors import OptionError, plain_name
from normkit.functional import use_backend
from normkit.lab.bench import plain

Function = Callable[..., Any]  # of a layer and its inputs

_HEAD = 64


@dataclass(frozen=True)
class Case:
    """One layer's entry.

    Attributes:
        variant: What to build.
        rival: The same function in plain PyTorch. By default it is the layer's formula.
        call: Ours.
        more: Makes the inputs after the first, from it.
        width: Of the layer, if that is not the input's.
    """

    variant: str
    rival: Function | None = None
    call: Function = lambda layer, *inputs: layer(*inputs)
    more: Callable[[Tensor], list[Tensor]] = lambda x: []
    width: int | None = None

    @property
    def takes_maps(self) -> bool:
        variant = Variant.parse(self.variant)
        return catalog.lookup(variant.method).family != "token" or variant.options.get("axis") == 1

    def build(self, x: Tensor) -> nn.Module:
        variant = Variant.parse(self.variant).leaving()
        dim = x.size(1 if self.takes_maps else -1)
        if self.width and dim % self.width:
            raise OptionError(f"Heads of {self.width} do not divide {dim}. Choose another shape.")
        layer = catalog.create(variant.method, self.width or dim, **variant.options)
        return layer.to(x.device, x.dtype)

    def eager(self, layer: nn.Module, *inputs: Tensor) -> Any:
        if self.rival:
            return self.rival(layer, *inputs)
        if torch.compiler.is_compiling():  # where a layer takes its formula by itself
            return self.call(layer, *inputs)
        with use_backend("reference"):
            return self.call(layer, *inputs)


def _another(x: Tensor) -> list[Tensor]:
    return [torch.randn_like(x)]


def _holes(x: Tensor) -> list[Tensor]:
    left = torch.arange(x.size(-1), device=x.device) < x.size(-1) // 4
    return [left.expand(x.size(0), 1, *x.shape[2:]).contiguous()]


def _after_add(variant: str, norm: Function) -> Case:
    def rival(layer: nn.Module, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        total = x + residual
        return norm(layer, total), total

    return Case(variant, rival, lambda layer, x, residual: layer(x, residual=residual), _another)


def _heads(x: Tensor) -> Tensor:
    return x.unflatten(-1, (-1, _HEAD)).transpose(-2, -3)


CASES = {
    "layernorm": Case("layernorm", plain.layer_norm),
    "rmsnorm": Case("rmsnorm", plain.rms_norm),
    "srmsnorm": Case("srmsnorm", plain.rms_norm),
    "scalenorm": Case("scalenorm", plain.scale_norm),
    "dyt": Case("dyt", plain.dyt),
    "eln": Case("eln", plain.eln),
    "bhyt": Case("bhyt", plain.bhyt),
    "seednorm": Case("seednorm", plain.seed_norm),
    "add+layernorm": _after_add("layernorm", plain.layer_norm),
    "add+rmsnorm": _after_add("rmsnorm", plain.rms_norm),
    "heads+rmsnorm": Case(
        "rmsnorm",
        lambda layer, x: plain.rms_norm(layer, _heads(x)),
        lambda layer, x: layer(_heads(x)),
        width=_HEAD,
    ),
    "layernorm:axis=1": Case("layernorm:axis=1", plain.channels_first_layer_norm),
    "groupnorm": Case("groupnorm", plain.group_norm),
    "groupnorm_silu": Case("groupnorm_silu", lambda layer, x: F.silu(plain.group_norm(layer, x))),
    "evonorm_s0": Case("evonorm_s0", plain.evonorm_s0),
    "evonorm_b0": Case("evonorm_b0", plain.evonorm_b0),
    "regionnorm_b": Case("regionnorm_b", more=_holes),
    "adain": Case("adain", plain.adain, more=_another),
}


def case_named(name: str) -> Case:
    """Return a listed case, or any other norm of one input against its own formula."""
    variant, families = Variant.parse(name), ("token", "feature_map")
    for listed, case in CASES.items():
        if plain_name(listed) == plain_name(str(variant)):
            return case
    method = variant.method
    if "+" in method or catalog.lookup(method, suggest=families).family not in families:
        raise OptionError(
            f"{name} cannot be timed. Name a token or feature-map norm of one input, or one of: "
            f"{', '.join(CASES)}."
        )
    return Case(name)
