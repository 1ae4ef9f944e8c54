"""RevIN, against torch's instance norm and the scaler of transformers' PatchTST."""

import pytest
import torch
from support import assert_near
from torch import nn

import normkit
from normkit import NormkitError
from normkit.nn import RevIN


def learned(dim, **options):
    layer = RevIN(dim, **options).double()
    for parameter in layer.parameters():
        nn.init.uniform_(parameter, 0.5, 2)
    return layer


def series(*shape):
    return 100 + 7 * torch.randn(shape, dtype=torch.float64)


def test_it_is_instance_norm_over_time_in_either_layout():
    x, last, first = series(4, 20, 3), learned(3), learned(3, axis=1)
    for layer, y in ((last, last(x).mT), (first, first(x.mT))):
        assert_near(y, nn.functional.instance_norm(x.mT, weight=layer.weight, bias=layer.bias))


@pytest.mark.slow
def test_both_halves_match_patchtst():
    from transformers import PatchTSTConfig
    from transformers.models.patchtst.modeling_patchtst import PatchTSTStdScaler

    x, y, layer = series(4, 20, 3), torch.randn(4, 6, 3).double(), RevIN(3, affine=False)
    scaled, level, scale = PatchTSTStdScaler(PatchTSTConfig())(x, torch.ones_like(x))
    assert_near(layer(x), scaled)
    assert_near(layer(y, "denorm"), y * scale + level)


@pytest.mark.parametrize("subtract_last", [False, True])
def test_denorm_undoes_norm(subtract_last):
    x, layer = series(4, 20, 3), learned(3, eps=0.0, subtract_last=subtract_last)
    y = layer(x)
    assert_near(layer(y, "denorm"), x)
    assert torch.allclose(y[:, -1], layer.bias.expand(4, 3)) == subtract_last


def test_the_statistics_get_no_gradient():
    x = series(2, 9, 1).requires_grad_()
    RevIN(1, eps=0.0)(x).sum().backward()
    assert_near(x.grad, 1 / x.detach().std(1, correction=0, keepdim=True).expand_as(x))


def test_a_forecast_of_one_channel_follows_its_level_and_scale():
    inner = nn.Sequential(nn.Flatten(), nn.Linear(60, 5), nn.Tanh()).double()
    model, x = learned(3, eps=0.0, target=1).around(inner), series(4, 20, 3)
    scale, shift = torch.tensor([2.0, 3.0, 4.0]), torch.tensor([-9.0, 50.0, 1.0])
    assert_near(model(x * scale + shift), model(input=x) * 3 + 50)


def test_autocast_does_not_round_the_level_away():
    model, x = RevIN(1).around(nn.Linear(20, 5)), 1000 + torch.randn(4, 20)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = model(x)
    assert (mixed - model(x)).abs().max() < 0.05


def test_mistakes_are_named():
    layer = normkit.create("revin", 3)
    with pytest.raises(NormkitError, match="Normalize the series first"):
        layer(torch.ones(2, 5, 3), "denorm")
    with pytest.raises(NormkitError, match=r"\(batch, time, 3\), but got \(2, 3, 5\)"):
        layer(torch.ones(2, 3, 5))
    with pytest.raises(NormkitError, match="set target"):
        layer.around(nn.Flatten())(torch.ones(2, 5, 3))
