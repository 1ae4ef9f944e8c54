"""timm's models. They run in a process of their own: see "Tests" in docs/contributing.md."""

import importlib.util
from operator import attrgetter

import pytest
import torch
from support import assert_near

import normkit

if importlib.util.find_spec("timm") is None:
    pytest.skip("timm is not installed", allow_module_level=True)

# PyPI's torchvision cannot load its extension beside a CPU-only torch, and then fails on import
# for want of these two operators. No model here calls them.
if torch.version.cuda is None and not hasattr(torch.ops.torchvision, "nms"):
    try:
        import torchvision  # noqa: F401
    except RuntimeError:
        for operator in ("nms", "qnms"):
            torch.library.define(
                f"torchvision::{operator}", "(Tensor a, Tensor b, float c) -> Tensor"
            )

import timm.layers.grn
from tiny_models import randomize


def build(name, **options):
    model = randomize(timm.create_model(name, num_classes=10, **options)).eval()
    other = torch.randn(2, 3, 64, 64)
    return model, torch.randn(1, 3, 64, 64), other, model(other)


@pytest.mark.parametrize(("name", "count"), [("resnet18", 20), ("efficientnet_b0", 49)])
def test_every_batchnorm_folds_away_and_activations_stay(name, count, tmp_path):
    model, example, other, expected = build(name)
    assert len(normkit.fold(model, example).changed) == count
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in model.modules())
    assert_near(model(other), expected, 1e-5)
    normkit.save(model, tmp_path)
    assert torch.equal(normkit.load(tmp_path, build(name)[0])(other), model(other))


def test_efficientnet_swapped_to_groupnorm_equals_timms_own():
    model, _, other, _ = build("efficientnet_b0")
    assert len(normkit.swap(model, "groupnorm", num_groups=8).changed) == 49

    def group_norm_act(channels, **options):
        return timm.layers.GroupNormAct(channels, num_groups=8, **options)

    for name, layer in list(model.named_modules()):
        if isinstance(layer, normkit.nn.GroupNorm):
            has_activation = isinstance(layer.act, torch.nn.SiLU)
            peer = group_norm_act(layer.dim, apply_act=has_activation, act_layer=torch.nn.SiLU)
            peer.load_state_dict(layer.state_dict())
            x = torch.randn(2, layer.dim, 3, 3)
            torch.testing.assert_close(layer(x), peer(x), msg=name)
    model.train()(other).sum().backward()


@pytest.mark.parametrize(("name", "count"), [("resnet18", 9), ("efficientnet_b0", 33)])
def test_an_evonorm_replaces_each_norm_that_has_an_activation(name, count):
    model, example, other, _ = build(name)
    assert len(normkit.swap(model, "evonorm_s0", example, num_groups=8).changed) == count
    for layer in model.modules():
        if isinstance(layer, normkit.nn.EvoNormS0):
            peer, x = timm.layers.EvoNorm2dS0(layer.dim, groups=8), torch.randn(2, layer.dim, 3, 3)
            peer.load_state_dict(layer.state_dict())
            torch.testing.assert_close(layer(x), peer(x))
    model.train()(other).sum().backward()


@pytest.mark.parametrize("rewrite", [normkit.accelerate, normkit.fold, normkit.to_rmsnorm])
def test_vit_with_layer_scale(rewrite):
    options = {"img_size": 64, "depth": 3, "init_values": 0.5}
    model, example, other, expected = build("vit_tiny_patch16_224", **options)
    features = model.forward_features(other)
    assert len(rewrite(model, example).changed) == (6 if rewrite is normkit.fold else 7)
    assert_near(model.forward_features(other), features, 1e-5)
    assert_near(model(other), expected, 1e-5)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("LayerNorm2d", "layernorm"),
        ("RmsNorm2d", "rmsnorm"),
        ("GroupNorm1", "groupnorm"),
        ("LayerNormAct2d", "layernorm"),
        ("SimpleNorm", "unknown"),
        ("SplitBatchNorm2d", "unknown"),
        ("EvoNorm2dS0", "unknown"),
        ("FilterResponseNormTlu2d", "unknown"),
        ("grn.GlobalResponseNorm", "unknown"),
    ],
)
def test_timms_layers_are_told_apart(name, kind):
    assert normkit.find(attrgetter(name)(timm.layers)(64))[0].kind == kind
