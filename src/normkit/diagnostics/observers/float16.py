"""How a norm fares in float16."""

import torch
from torch import nn

from normkit._model.detect.sites import Site
from normkit._model.detect.standin import attempt, stand_in
from normkit._model.state import evaluating

FLOAT16_MAX = torch.finfo(torch.float16).max


def squares_overflow(site: Site, peak: float | None) -> bool:
    """Whether a float16 copy of a norm goes wrong on a value that float16 itself still holds."""
    behaviour = site.behaviour
    if not behaviour or not behaviour.rounding or peak is None or not peak**2 > FLOAT16_MAX:
        return False
    with evaluating(nn.Module()), torch.autocast("cpu", enabled=False):
        x = torch.randn(behaviour.input_shape(max(behaviour.ranks), batch=1), device="cpu").half()
        x.view(-1)[0] = min(peak, FLOAT16_MAX / 2)
        half = attempt(stand_in(site.module, torch.float16), x)
        single = attempt(stand_in(site.module, torch.float32), x.float())
    if half is None or single is None:
        return False
    return not (half - single).abs().max() <= 0.05 * single.abs().max()
