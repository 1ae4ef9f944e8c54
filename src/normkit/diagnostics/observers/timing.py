"""The share of a forward pass that is spent in norms."""

import time

import torch
from torch import nn

from normkit.diagnostics.batch import Batch
from normkit.diagnostics.structure.anatomy import Anatomy
from normkit.diagnostics.taps import After, Call, Key, Taps


def time_norms(
    model: nn.Module, anatomy: Anatomy, batch: Batch, *, training: bool
) -> tuple[float, dict[Key, float]]:
    """Return the seconds of one pass, and of each norm's call in it. No gauge is attached."""
    seconds: dict[Key, float] = {}
    whole = Key("module", "", 0)

    def listen(key: Key, call: Call) -> After | None:
        if key.kind != "norm" and key != whole:
            return None
        start = _now()
        return lambda output: seconds.update({key: _now() - start})

    functions = any(site.functional for site in anatomy.sites)
    with Taps(model, anatomy.by_name, listen).attached(functions=functions):
        batch.example.run(model, training=training)
    return seconds.pop(whole, None) or sum(seconds.values()), seconds


def _now() -> float:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()
