"""Measuring where a LayerNorm, RMSNorm or GroupNorm rounds, and its output's dtype and layout."""

import itertools
from dataclasses import replace

import torch
from torch import Tensor, nn

from normkit._model.detect.spec import Layout, NormSpec, Rounding, Types
from normkit._model.detect.standin import attempt, stand_in
from normkit.functional.methods.layer_norm import CASTS
from normkit.kernels import TYPE_CODES


def measure(twin: nn.Module, found: NormSpec) -> NormSpec:
    """Add ``rounding`` and ``layout``. A mix of dtypes that fits neither cast order is left out."""
    # torch's GroupNorm keeps channels last only at the ranks that have that memory format.
    usual = 4 if found.statistic == "group" else 3
    rank = min(found.ranks, key=lambda r: abs(r - usual))
    x = torch.randn(found.input_shape(rank, batch=9), dtype=torch.float32) + 0.5
    table: dict[Types, Rounding] = {}
    for parameters in TYPE_CODES if found.gain or found.bias else [None]:
        typed = stand_in(twin, parameters or torch.float32, real=True)
        for dtype, autocast in itertools.product(TYPE_CODES, (None, torch.bfloat16, torch.float16)):
            with torch.autocast("cpu", autocast, enabled=autocast is not None):
                y = attempt(typed, x.to(dtype))
            if y is not None and (rounding := _closest(typed, found, x.to(dtype), y, parameters)):
                table[dtype, parameters, autocast] = rounding
    return replace(found, rounding=table, layout=_layout(twin, found, x))


def _closest(
    typed: nn.Module, found: NormSpec, x: Tensor, y: Tensor, parameters: torch.dtype | None
) -> Rounding | None:
    z = found.standardize(typed, x)
    outputs = [found.finish(typed, z.clone()), found.finish(typed, z.to(x.dtype).double())]
    errors = [(output.to(y.dtype).double() - y).abs() for output in outputs]
    best = int(x.dtype != torch.float32 and errors[1].mean() < 0.8 * errors[0].mean())
    coarsest = max(torch.finfo(dtype).eps for dtype in (x.dtype, y.dtype, parameters or x.dtype))
    if not errors[best].max() <= max(4 * coarsest, 1e-5) * y.abs().max():
        return None
    return Rounding(CASTS[best], y.dtype)


def _layout(twin: nn.Module, found: NormSpec, x: Tensor) -> Layout:
    """Callers may ``view`` the output, so a replacement must lay it out the same way."""
    if x.dim() < 3:
        return "contiguous"
    axes = (1, -1) if found.axis == 1 else (1, 0)
    permuted = x.movedim(*axes).contiguous().movedim(*reversed(axes))
    plain, other = attempt(twin, x), attempt(twin, permuted)
    if plain is not None and not plain.is_contiguous():
        return "channels innermost"
    return "contiguous" if other is None or other.is_contiguous() else "as the input"
