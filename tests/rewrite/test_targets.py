"""What ``swap`` takes as its target, and how a model that has one is saved."""

import pytest
import torch
from torch import nn

import normkit
from normkit import NormkitError

pytestmark = pytest.mark.usefixtures("own_catalogue")


class Squash(nn.Module):
    def __init__(self, dim, slope=1.0):
        super().__init__()
        self.weight, self.slope = nn.Parameter(torch.ones(dim)), slope

    def forward(self, x):
        return self.weight * torch.tanh(self.slope * x)


def mlp(norm=nn.LayerNorm, width=8):
    model = nn.Sequential(nn.Linear(4, width), norm(width))
    nn.init.normal_(model[1].weight)
    return model


def convnet(width=8):
    return nn.Sequential(nn.Conv2d(3, width, 1), nn.BatchNorm2d(width))


def test_options_may_be_written_in_the_name():
    model = mlp()
    changes = normkit.swap(model, "DyT:alpha_init=0.25", bias=False)
    assert (model[1].alpha.item(), model[1].bias) == (0.25, None)
    assert "layernorm to dyt," in str(changes)


@pytest.mark.parametrize("kind", [normkit.nn.RMSNorm, nn.RMSNorm, nn.LayerNorm, nn.Identity])
def test_a_known_class_is_put_in_and_saved(kind, tmp_path):
    model, x = mlp(), torch.randn(5, 4)
    gain = model[1].weight
    normkit.swap(model, kind, x)
    assert type(model[1]) is kind
    assert getattr(model[1], "weight", gain) is gain
    normkit.save(model, tmp_path)
    assert torch.equal(normkit.load(tmp_path, mlp())(x), model(x))


@pytest.mark.parametrize(
    ("kind", "formula"),
    [
        (nn.GroupNorm, lambda y: nn.functional.group_norm(y, 2)),
        (nn.InstanceNorm2d, nn.functional.instance_norm),
        (nn.LayerNorm, lambda y: nn.functional.layer_norm(y.movedim(1, -1), [8]).movedim(-1, 1)),
    ],
)
def test_torchs_classes_find_the_channels_of_a_feature_map(kind, formula, tmp_path):
    model, x = convnet(), torch.randn(2, 3, 8, 8)
    normkit.swap(model, kind, x, **({"track_running_stats": False} if "Inst" in str(kind) else {}))
    assert type(model[1]) is kind
    torch.testing.assert_close(model(x), formula(model[0](x)))
    normkit.save(model, tmp_path)
    assert torch.equal(normkit.load(tmp_path, convnet())(x), model(x))


def test_a_class_of_ones_own_is_saved_once_it_is_registered(tmp_path):
    model, x = mlp(), torch.randn(5, 4)
    gain = model[1].weight
    normkit.swap(model, Squash, x, slope=0.5)
    torch.testing.assert_close(model(x), gain * torch.tanh(0.5 * model[0](x)))
    with pytest.raises(NormkitError, match=r"normkit\.register\('my_norm', Squash\)"):
        normkit.save(model, tmp_path / "model")
    assert not list(tmp_path.iterdir())
    normkit.register("my_norm", Squash)
    normkit.save(model, tmp_path / "model")
    assert torch.equal(normkit.load(tmp_path / "model", mlp())(x), model(x))


def test_a_class_is_not_taken_for_the_method_that_shares_its_name():
    model, kind = mlp(), type("RMSNorm", (Squash,), {})
    normkit.swap(model, kind)
    assert type(model[1]) is kind


@pytest.mark.parametrize(
    ("to", "options", "message"),
    [
        ("dyt:alpha_init=1", {"alpha_init": 2}, "Set it once"),
        ("dyt:alpha=1", {}, "Did you mean 'alpha_init'"),
        ("dyt:alpha_init", {}, "Cannot read"),
        ("weight_norm", {}, r"Call normkit\.weights\.weight_norm"),
        (nn.RMSNorm(8), {}, "name or a module's class"),
        (nn.Linear, {}, "out_features"),
        (nn.BatchNorm3d, {}, "fails on its input"),
        (nn.GroupNorm, {"num_groups": 3}, "do not split into 3"),
        (Squash, {"slop": 1}, "Did you mean 'slope'"),
    ],
)
def test_a_mistake_names_its_fix_and_changes_nothing(to, options, message):
    model = convnet()
    norm = model[1]
    with pytest.raises(NormkitError, match=message):
        normkit.swap(model, to, **options)
    assert model[1] is norm


@pytest.mark.slow
@pytest.mark.parametrize("to", ["groupnorm", "evonorm_s0:apply_act=true", nn.GroupNorm])
@pytest.mark.parametrize(
    ("width", "groups"), [(3, 1), (16, 4), (24, 6), (32, 32), (48, 12), (144, 24), (256, 32)]
)
def test_the_number_of_groups_suits_the_width(to, width, groups):
    model = convnet(width)
    normkit.swap(model, to, torch.randn(2, 3, 4, 4))
    assert model[1].num_groups == groups


@pytest.mark.parametrize(("width", "groups"), [(32, 8), (64, 16), (128, 32)])
def test_without_positions_a_group_has_four_channels_or_more(width, groups):
    model = mlp(nn.BatchNorm1d, width)
    normkit.swap(model, "groupnorm", torch.randn(5, 4))
    assert model[1].num_groups == groups


def test_groups_that_were_there_or_are_asked_for_stay():
    model = nn.Sequential(nn.GroupNorm(3, 24), nn.BatchNorm2d(24))
    normkit.swap(model, "groupnorm", where="0")
    normkit.swap(model, "groupnorm:num_groups=24", where="1")
    assert [layer.num_groups for layer in model] == [3, 24]
