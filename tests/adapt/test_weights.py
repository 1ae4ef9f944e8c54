"""Re-normalization after merging or pruning, equalization, and bias correction."""

import copy

import pytest
import torch
from support import assert_near
from support.adapt import WIDTH, BatchNormAct, accuracy, blobs, classifier, fit, rounding
from support.rewrite import Wired, ready, snapshot
from torch import nn
from torch.nn.utils import prune
from transformers.pytorch_utils import Conv1D

import normkit
from normkit import adapt


def error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def convolutions():
    first, second = nn.Conv2d(3, 6, 3, bias=False), nn.ConvTranspose2d(6, 4, 2, groups=2)
    return ready(nn.Sequential(first, nn.ReLU(), second)), torch.randn(24, 3, 5, 5), (0, 2, 3)


def linears():
    layers = nn.Sequential(nn.Linear(3, 6), nn.GELU(), Conv1D(4, 6))
    model = Wired(lambda m, x: m.layers(x.transpose(0, 1)), layers=layers)
    return ready(model), torch.randn(24, 5, 3), (0, 1)


@pytest.mark.parametrize("build", [convolutions, linears])
@pytest.mark.parametrize("mode", ["repair", "rescale", "reshift"])
def test_a_merged_model_gets_its_parents_statistics(build, mode, tmp_path):
    (first, x, axes), (second, *_), (merged, *_) = build(), build(), build()
    for own, *parents in zip(*(m.parameters() for m in (merged, first, second)), strict=True):
        own.data = parents[0].data.lerp(parents[1].data, 0.25)
    before, moments = (
        snapshot(merged),
        lambda m: torch.stack(torch.std_mean(m(x), axes, correction=0)),
    )
    options = {"mode": mode, "weights": [3, 1], "eps": 0, "exact": True}
    changes = adapt.renormalize(merged, [first, second], iter(x.split(10)), **options)
    kept = {"repair": slice(2), "rescale": 0, "reshift": 1}[mode]
    assert_near(moments(merged)[kept], moments(first).lerp(moments(second), 0.25)[kept], 1e-4)
    assert ("gained a bias" in str(changes)) == (build is convolutions and mode != "rescale")
    normkit.save(merged, tmp_path)
    assert torch.equal(normkit.load(tmp_path, build()[0])(x), merged(x))
    changes.undo()
    assert snapshot(merged) == before


def test_renormalization_repairs_a_pruned_model_and_keeps_its_zeros():
    # Wide enough that pruning shrinks the signal, and does not cut it off.
    hidden = [m for size in (WIDTH, 64, 64) for m in (nn.Linear(size, 64), nn.ReLU())]
    dense = fit(nn.Sequential(*hidden, nn.Linear(64, 4)), *blobs(seed=0), steps=30, rate=3e-3)
    model, (x, labels) = copy.deepcopy(dense), blobs()
    for layer in (model[2], model[4]):
        prune.random_unstructured(layer, "weight", 0.8)
    with pytest.raises(normkit.NormkitError, match=r"prune\.remove"):
        adapt.renormalize(model, dense, x, where="2")
    for layer in (model[2], model[4]):
        prune.remove(layer, "weight")
    model[0].weight.data[0] = 0  # a dead channel
    zeros, before = model[2].weight == 0, error(model(x), dense(x))
    assert accuracy(model, x, labels) < 0.8
    adapt.renormalize(model, dense, x.split(64))
    assert accuracy(model, x, labels) > 0.9
    assert error(model(x), dense(x)) < before / 2
    assert torch.equal(model[2].weight == 0, zeros)
    assert_near(model[0].bias[0], dense[0](x)[:, 0].mean(), 1e-5)


def test_wrong_parents_are_named():
    model, x = classifier(nn.Identity), blobs()[0]
    for parents, options, message in [
        (model, {}, "deepcopy"),
        ([classifier()], {"weights": [1, 1]}, "each of 1 parents"),
        (nn.Sequential(nn.Linear(WIDTH, 3)), {}, "no layer '0' with 8 outputs"),
        (classifier(), {"mode": "rescal"}, "Did you mean 'rescale'"),
    ]:
        with pytest.raises(normkit.NormkitError, match=message):
            adapt.renormalize(model, parents, x, **options)


def mobile():
    """Pointwise, depthwise and grouped convolutions, with a pooled linear head."""
    return ready(
        nn.Sequential(
            *(nn.Conv2d(3, WIDTH, 1, bias=False), BatchNormAct(WIDTH), nn.MaxPool2d(2)),
            *(nn.Conv2d(WIDTH, WIDTH, 3, padding=1, groups=WIDTH), nn.PReLU(WIDTH)),
            *(nn.Conv2d(WIDTH, 6, 1, groups=2), nn.LeakyReLU()),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 4)),
        )
    )


def test_equalization_evens_out_ranges_and_keeps_the_function(tmp_path):
    model, x = mobile(), torch.randn(3, 3, 6, 6)
    model[3].weight.data[2] = 0
    before, expected = snapshot(model), model(x)
    changes = adapt.equalize(model, torch.randn(2, 3, 4, 4))
    assert (changes.changed, list(changes.skipped)) == (["1", "0", "3", "5"], ["9"])
    assert_near(model(x), expected, 1e-5)
    writes = [model[index].weight.abs().flatten(1).amax(1) for index in (0, 3, 5)]
    reads = [writes[1], model[5].weight.abs().view(2, 3, 4).amax(1).flatten()]
    alive = torch.arange(WIDTH) != 2
    assert_near([w[alive] for w in writes[:2]], [r[alive] for r in reads], 1e-3)
    assert_near(writes[2], model[9].weight.abs().amax(0), 1e-3)
    normkit.save(model, tmp_path)
    assert torch.equal(normkit.load(tmp_path, mobile())(x), model(x))
    changes.undo()
    assert snapshot(model) == before


def test_equalization_repairs_ranges_that_no_grid_suits():
    model, (x, labels) = classifier(), blobs()
    scale = torch.logspace(-2, 2, WIDTH)
    model[1].weight.data *= scale
    model[1].bias.data *= scale
    model[3].weight.data /= scale
    normkit.fold(folded := copy.deepcopy(model), x)
    adapt.equalize(model, x)
    for one in (folded, model):
        rounding(5)(one)
    assert accuracy(folded, x, labels) < 0.6
    assert accuracy(model, x, labels) > 0.95


@pytest.mark.parametrize(
    ("wiring", "reason"),
    [
        (lambda m, x: m.b(nn.functional.gelu(m.a(x))), "'gelu'"),
        (lambda m, x: m.b(nn.functional.relu6(m.a(x))), "replace that by ReLU"),
        (lambda m, x: m.b(h := m.a(x).relu()) + h, "'add'"),
        (lambda m, x: m.b(m.a(x).relu()) + m.b(x), "serves other input"),
        (lambda m, x: m.b(nn.functional.max_pool1d(m.a(x), 3, 1, 1)), "max_pool"),
    ],
)
def test_what_a_scale_cannot_pass_is_named(wiring, reason):
    model = Wired(wiring, a=nn.Linear(4, 4), b=nn.Linear(4, 4))
    with pytest.raises(normkit.NormkitError, match=reason):
        adapt.equalize(model, torch.randn(3, 4))


def test_absorbing_high_biases_narrows_the_activations():
    model, x = classifier(), blobs()[0]
    model[1].bias.data[:3] = 20
    expected, peak = model(x), model[:3](x).max()
    with pytest.raises(normkit.NormkitError, match=r"model\.eval"):
        adapt.equalize(model.train(), x)
    adapt.equalize(plain := copy.deepcopy(model.eval()), x)
    changes = adapt.equalize(model, x, absorb_biases=True)
    assert "3 channels" in changes.notes[-1]
    assert error(model(x), expected) < 1e-3
    assert model[:3](x).max() < min(peak, plain[:3](x).max()) / 2


def residual():
    def wiring(m, x):
        h = m.first_norm(m.first(x)).relu()
        return m.last(h + m.second_norm(m.second(h)))

    layers = {name: nn.Linear(WIDTH, WIDTH, bias=False) for name in ("first", "second", "last")}
    norms = {f"{name}_norm": nn.BatchNorm1d(WIDTH) for name in ("first", "second")}
    return ready(Wired(wiring, **layers, **norms))


def test_bias_correction_without_data_follows_the_closed_form():
    model = residual()
    model.first_norm.weight.data[0] *= -1
    before, weight = snapshot(model), model.last.weight.clone()
    changes = adapt.correct_bias(model, rounding(3), torch.randn(2, WIDTH), data_free=True)
    assert changes.skipped == {"first": "no BatchNorm tells the mean of its input"}
    gain, bias, normal = (
        model.first_norm.weight.abs(),
        model.first_norm.bias,
        torch.distributions.Normal(0, 1),
    )
    rectified = gain * normal.log_prob(bias / gain).exp() + bias * normal.cdf(bias / gain)
    mean = rectified + model.second_norm.bias
    assert_near(model.last.bias, (weight - model.last.weight) @ mean, 1e-3)
    changes.undo()
    assert snapshot(model) == before


@pytest.mark.parametrize("data_free", [False, True])
def test_bias_correction_repairs_biased_rounding_after_equalization(data_free):
    model, (x, labels) = classifier(), blobs()
    adapt.equalize(model, x)
    expected = model(x)

    def biased(model):
        model[3].weight.data += torch.linspace(-1, 1, WIDTH)[:, None] * model[3].weight.std()

    biased(uncorrected := copy.deepcopy(model))
    adapt.correct_bias(
        model, biased, torch.randn(2, WIDTH) if data_free else x, data_free=data_free
    )
    assert error(model(x), expected) < error(uncorrected(x), expected) / 2
    assert accuracy(model, x, labels) > 0.95
    if not data_free:
        assert_near(model(x).mean(0), expected.mean(0), 1e-4)


def test_bias_correction_without_data_treats_a_pad_as_a_convolutions_own():
    own = ready(nn.Sequential(nn.BatchNorm2d(2), nn.ReLU(), nn.Conv2d(2, 2, 3, padding=1)))
    apart = copy.deepcopy(own).insert(2, nn.ZeroPad2d(1))
    apart[-1].padding = (0, 0)
    for model in (own, apart):
        adapt.correct_bias(model, rounding(2), torch.randn(2, 2, 4, 4), data_free=True)
    assert_near(apart[-1].bias, own[-1].bias, 1e-6)
