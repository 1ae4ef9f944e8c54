"""``fold``: exact on other input than the example, or skipped with the reason."""

import copy

import pytest
import torch
from support import assert_near
from support.rewrite import PreLN, Wired, ids, ready, snapshot
from torch import nn
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.pytorch_utils import Conv1D

import normkit
from normkit._checkpoints.stock import without_records


def folded(model, *shape):
    """Fold on one input, and check on another."""
    other = torch.randn(3, *shape) + 1
    expected = ready(model)(other)
    changes = normkit.fold(model, torch.randn(2, *shape), keep_features=False)
    assert_near(model(other), expected, 1e-5)
    return changes


LAYERS = {
    "linear": (lambda bias: nn.Linear(6, 6, bias), (6,)),
    "gpt-2's": (lambda bias: Conv1D(6, 6), (6,)),
    "1d": (lambda bias: nn.Conv1d(6, 6, 3, dilation=2, bias=bias), (6, 9)),
    "grouped": (lambda bias: nn.Conv2d(6, 6, 2, 2, groups=2, bias=bias), (6, 6, 6)),
    "depthwise 3d": (lambda bias: nn.Conv3d(6, 6, 2, groups=6, bias=bias), (6, 3, 3, 3)),
    "reflected": (
        lambda bias: nn.Conv2d(6, 6, 3, padding=1, padding_mode="reflect", bias=bias),
        (6, 6, 6),
    ),
    "zero-padded": (lambda bias: nn.Conv2d(6, 6, 3, padding=1, bias=bias), (6, 6, 6)),
    "transposed": (lambda bias: nn.ConvTranspose2d(6, 6, 3, 2, groups=3, bias=bias), (6, 4, 4)),
}


def batch_norm(shape, **options):
    return {3: nn.BatchNorm2d, 4: nn.BatchNorm3d}.get(len(shape), nn.BatchNorm1d)(6, **options)


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("bias", [False, True])
def test_batchnorm_into_the_layer_before(name, bias):
    build, shape = LAYERS[name]
    model = nn.Sequential(build(bias), batch_norm(shape, affine=bias), nn.ReLU(inplace=True))
    assert folded(model, *shape).details == {"1": "removed, into the layer before"}
    assert normkit.find(model) == []


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("bias", [False, True])
def test_batchnorm_into_the_layer_after_unless_zeros_take_part(name, bias):
    build, shape = LAYERS[name]
    changes = folded(nn.Sequential(nn.Tanh(), batch_norm(shape), build(bias)), *shape)
    if name in ("zero-padded", "transposed"):
        assert "zero padding" in changes.skipped["1"]
    else:
        assert changes.details == {"1": "removed, into the layers after"}


@pytest.mark.parametrize("name", ["zero-padded", "transposed"])
def test_a_gain_alone_passes_zero_padding(name):
    build, shape = LAYERS[name]
    assert folded(nn.Sequential(normkit.nn.RMSNorm(6, axis=1), build(False)), *shape).changed


def test_a_weight_between_two_norms_is_computed_in_float64_and_rounded_once():
    first, linear, second = model = ready(
        nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 4), nn.BatchNorm1d(4))
    )
    after = second.weight.double() / (second.running_var.double() + second.eps).sqrt()
    expected = (linear.weight.double() * first.weight.double() * after[:, None]).float()
    normkit.fold(model, torch.randn(2, 6))
    assert torch.equal(linear.weight, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "norm", [nn.LayerNorm, nn.RMSNorm, GemmaRMSNorm, normkit.nn.DyT, normkit.nn.ScaleNorm]
)
@pytest.mark.parametrize("bias", [False, True])
def test_gains_move_into_every_consumer_and_are_left_neutral(norm, bias):
    model, other = ready(PreLN(norm, bias=bias)), ids(3, 7)
    expected = model(other)
    assert len(normkit.fold(model, ids(), keep_features=False).changed) == 4
    assert_near(model(other), expected, 1e-5)
    assert model.norm.weight.eq(0 if norm is GemmaRMSNorm else 1).all()
    assert normkit.fold(model, ids()).changed == []


def test_a_registered_layer_that_is_affine_in_eval_is_removed(own_catalogue):
    @normkit.register("affine")
    class Affine(nn.Module):
        def __init__(self, dim):
            super().__init__()
            self.a, self.b = nn.Parameter(torch.ones(dim)), nn.Parameter(torch.ones(dim))

        def forward(self, x):
            return (x - self.b) * self.a.exp()

    model = nn.Sequential(nn.Tanh(), Affine(6), nn.Linear(6, 2))
    assert folded(model, 5, 6).details == {"1": "removed, into the layers after"}


@pytest.mark.parametrize(
    "wiring",
    [
        pytest.param(lambda m, x: m.a(m.norm(x)[:, 0]), id="first token"),
        pytest.param(lambda m, x: m.a(m.norm(x).mean(1)), id="pooled"),
        pytest.param(lambda m, x: m.a(m.norm(x).transpose(0, 1).roll(1, 0)), id="moved"),
        pytest.param(lambda m, x: m.a(m.norm(x).transpose(0, 1)), id="bias added apart"),
        pytest.param(lambda m, x: m.a(m.norm(m.a(m.norm(x)))), id="used twice"),
        pytest.param(lambda m, x: m.a(m.norm(x)[x[..., 0] > -9]), id="indexed"),
    ],
)
def test_the_channels_are_followed(wiring):
    assert folded(Wired(wiring, norm=nn.LayerNorm(6), a=nn.Linear(6, 6)), 6, 6).changed == ["norm"]


@pytest.mark.parametrize(
    ("wiring", "reason"),
    [
        (lambda m, x: m.a(h := m.norm(x)) + h, "post-norm residual"),
        (lambda m, x: (m.a(h := m.norm(x)), h), "model's output"),
        (lambda m, x: m.a(m.norm(x).transpose(1, 2)), "cannot take a gain"),
        (lambda m, x: m.a(m.norm(x).roll(1, -1)), "'roll'"),
        (lambda m, x: m.a(m.norm(x).sum(1)), "zero padding or a mask"),
        (lambda m, x: m.a(m.norm(x) * x[..., :1]), "zero padding or a mask"),
        (lambda m, x: m.a(m.norm(x).relu_()), "'relu'"),
        (lambda m, x: m.a(m.norm(x)) + m.a(x), "also serves other input"),
        (lambda m, x: m.a(m.norm(x)) * m.norm.weight, "other code uses its weights"),
        (lambda m, x: m.norm(x) @ m.a.weight.tanh(), "computed or quantized"),
        (lambda m, x: m.norm(x) @ m.a.weight[:3].T, "no single bias"),
        (lambda m, x: m.norm(x) @ m.a.weight.T, "cannot be given one"),
        (lambda m, x: m.a(x), "does not call it"),
    ],
)
def test_what_cannot_take_a_gain(wiring, reason):
    model = ready(Wired(wiring, norm=nn.LayerNorm(6), a=nn.Linear(6, 6)))
    before = snapshot(model)
    assert reason in normkit.fold(model, torch.randn(2, 6, 6)).skipped["norm"]
    assert snapshot(model) == before


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6)), "along these channels"),
        (nn.Sequential(nn.Conv1d(6, 6, 1), nn.BatchNorm1d(6, track_running_stats=False)), "output"),
        (nn.Sequential(nn.Tanh(), normkit.nn.SeeDNorm(6), nn.Linear(6, 6)), "not the last thing"),
        (
            Wired(
                lambda m, x: getattr(m, "1")(h := getattr(m, "0")(x)) + h,
                **{"0": nn.Conv1d(6, 6, 1), "1": nn.BatchNorm1d(6)},
            ),
            "used elsewhere",
        ),
    ],
)
def test_what_only_looks_foldable(model, reason):
    assert reason in folded(model, 6, 6).skipped["1"]


def test_batchnorm_in_training_mode_is_left():
    model = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6))
    before = snapshot(model)
    assert "model.eval()" in normkit.fold(model, torch.randn(4, 6)).skipped["1"]
    assert snapshot(model) == before


@pytest.mark.parametrize("example", [ids(), {"inputs_embeds": torch.ones(2, 5, 16).cumsum(-1)}])
def test_a_tied_head_is_left_and_the_cost_of_untying_reported(example):
    model = ready(PreLN(tied=True))
    assert "untying would add 0.00305 MiB" in normkit.fold(model, example).skipped["norm"]
    assert model.head.weight is model.embedding.weight


def test_an_expert_that_the_example_did_not_reach_blocks_the_fold():
    def route(model, x):
        return model.experts[int(x.mean() > 0.5)](model.norm(x))

    experts = nn.ModuleList(nn.Linear(6, 6) for _ in range(2))
    changes = folded(Wired(route, norm=nn.LayerNorm(6), experts=experts), 40, 6)
    assert "'experts.1'" in changes.skipped["norm"]


def test_a_stack_of_experts_is_edited_whole():
    def route(model, x):
        return model.norm(x) @ model.experts[int(x.mean() > 0.5)].T

    model = Wired(route, norm=nn.RMSNorm(6), experts=nn.Parameter(torch.ones(2, 6, 6)))
    assert folded(model, 40, 6).changed == ["norm"]


def test_a_removed_norm_keeps_a_weight_for_parents_to_read():
    def wiring(model, x):
        return model.norm(model.a(x).to(model.norm.weight.dtype))

    model = Wired(wiring, norm=nn.BatchNorm1d(6), a=nn.Linear(6, 6, bias=False))
    assert "normkit.save" in str(folded(model, 6))
    assert list(without_records(model.state_dict())) == ["a.weight", "a.bias"]
    assert model.double()(torch.randn(2, 6, dtype=torch.float64)).dtype == torch.float64


def test_the_error_left_in_bfloat16_is_reported():
    model = ready(PreLN()).bfloat16()
    original, example = copy.deepcopy(model), ids()
    changes = normkit.fold(model, example)
    moved = (model(example).float() - original(example).float()).abs().max()
    # It is the worst of the example and its variations.
    assert 1 <= changes.max_error / (moved.double() / original(example).abs().max()) < 2
    assert "rounding in torch.bfloat16" in str(changes)


def test_a_gain_that_another_norm_shares_is_left():
    parts = {"norm": nn.RMSNorm(6), "twin": nn.RMSNorm(6), "a": nn.Linear(6, 6)}
    parts["twin"].weight = parts["norm"].weight
    assert "tied" in folded(Wired(lambda m, x: m.a(m.norm(x)), **parts), 6).skipped["norm"]
