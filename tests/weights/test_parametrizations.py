"""The parametrizations against torch, timm and NumPy, and on the models that trip them."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import HALF_TYPES, assert_near, randomized
from torch import nn
from torch.nn.utils import parametrizations, prune

import normkit
from normkit import NormkitError, weights
from normkit.weights.core.matrices import Layout

TIMM = json.loads((Path(__file__).parents[1] / "vectors/weights/std_conv.json").read_text())
METHODS = [
    weights.weight_norm,
    weights.spectral_norm,
    weights.weight_standardization,
    weights.scaled_weight_standardization,
    weights.weight_conditioning,
]
each_method = pytest.mark.parametrize("method", METHODS, ids=lambda method: method.__name__)


def small_model():
    return nn.Sequential(nn.Conv1d(4, 6, 3), nn.GroupNorm(2, 6), nn.Flatten(), nn.Linear(18, 3))


def is_parametrized(model):
    return [n for n, m in model.named_modules() if nn.utils.parametrize.is_parametrized(m)]


def assert_same_state(model, state):
    torch.testing.assert_close(dict(model.state_dict()), dict(state), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["weight_norm", "spectral_norm"])
@pytest.mark.parametrize(
    ("build", "dim"), [(lambda: nn.Conv2d(4, 6, 3), 0), (lambda: nn.ConvTranspose2d(4, 6, 3), 1)]
)
def test_training_follows_torch_from_its_checkpoint(name, build, dim):
    theirs = randomized(getattr(parametrizations, name)(build().double(), dim=dim))
    ours = getattr(weights, name)(build().double())
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(2, 4, 5, 5, dtype=torch.float64)
    for layer in (ours, theirs):
        optimizer = torch.optim.SGD(layer.parameters(), 0.05)
        for training in (True, False, True):
            optimizer.zero_grad()
            layer.train(training)
            (layer(x).sin().mean() - layer(-x).mean()).backward()  # two forwards, as in a GAN
            optimizer.step()
    torch.testing.assert_close(dict(ours.state_dict()), dict(theirs.state_dict()))


@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.parametrize("eps_outside", [False, True])
def test_forms_of_standardization(unbiased, eps_outside):
    layer = nn.Conv2d(3, 4, 2).double()
    w = layer.weight.detach().flatten(1).numpy().copy()
    weights.weight_standardization(layer, eps=1e-2, unbiased=unbiased, eps_outside=eps_outside)
    variance = w.var(1, ddof=unbiased, keepdims=True)
    divisor = np.sqrt(variance) + 1e-2 if eps_outside else np.sqrt(variance + 1e-2)
    assert_near(layer.weight.flatten(1), torch.tensor((w - w.mean(1, keepdims=True)) / divisor))


def test_scaled_standardization_floors_the_sum_of_squares():
    layer = nn.Linear(12, 2).double()
    layer.weight.data[1] *= 1e-3
    w = layer.weight.detach().numpy().copy()
    weights.scaled_weight_standardization(layer, activation="tanh")
    layer.parametrizations.weight[0].gain.data = torch.tensor([2.0, 3.0]).double()
    scale = 1.5939117670059204 * np.array([2, 3]) / np.sqrt(np.maximum(12 * w.var(1), 1e-4))
    assert_near(layer.weight, torch.tensor((w - w.mean(1, keepdims=True)) * scale[:, None]))


@pytest.mark.parametrize("case", TIMM["cases"], ids=lambda case: case["method"])
def test_standardization_matches_timm(case):
    w, x, y, dw = (
        torch.tensor(case[key], dtype=torch.float64)
        for key in ("weight", "input", "output", "grad_weight")
    )
    layer = nn.Conv2d(2, 3, 2, bias=False)
    layer.weight = raw = nn.Parameter(w)
    actual = getattr(weights, case["method"])(layer, **case["args"])(x)
    assert_near([actual, *torch.autograd.grad(actual.sin().sum(), raw)], [y, dw])


def test_conditioning_repairs_badly_scaled_rows():
    layer = nn.Linear(32, 8)
    layer.weight.data *= torch.logspace(-2, 2, 8)[:, None]
    assert torch.linalg.cond(layer.weight) > 1000
    assert torch.linalg.cond(weights.weight_conditioning(layer).weight) < 4


@settings(max_examples=15)
@given(*[st.integers(1, 3)] * 4, st.booleans())
def test_a_row_is_what_reaches_one_output_channel(groups, inputs, outputs, kernel, transposed):
    kind = nn.ConvTranspose1d if transposed else nn.Conv1d
    layer = kind(groups * inputs, groups * outputs, kernel, groups=groups, bias=False).double()
    layout = Layout(transposed, groups)
    assert torch.equal(layout.restore(layout.rows(layer.weight), layer.weight), layer.weight)
    # An output in the middle sees each of its channel's weights once.
    x = torch.zeros(groups * inputs, 2 * kernel, dtype=torch.float64)
    weights.weight_conditioning(layer)
    jacobian = torch.autograd.functional.jacobian(lambda x: layer(x)[:, kernel], x)
    assert_near(jacobian.flatten(1).norm(dim=1), torch.ones(groups * outputs))


@each_method
def test_gradients_pass_through_the_statistics(method):
    layer = method(nn.ConvTranspose1d(4, 4, 2, groups=2).double()).eval()
    steps = layer.parametrizations.weight
    assert torch.autograd.gradcheck(lambda *_: steps(), list(steps.parameters()), fast_mode=True)


@each_method
def test_removal_keeps_the_function_and_spares_copies(method):
    model, x = small_model(), torch.randn(2, 4, 5)
    keys, parameters = set(model.state_dict()), set(model.parameters())
    assert method(model) is model
    assert is_parametrized(model) == ["0", "3"]
    expected = randomized(model).eval()(x)
    twin, loaded = copy.deepcopy(model), method(small_model()).eval()
    loaded.load_state_dict(model.state_dict())
    with torch.no_grad():
        assert weights.remove(model.train()) is model
    assert (set(model.state_dict()), set(model.parameters())) == (keys, parameters)
    assert (type(model[0]), model[0].weight.requires_grad) == (nn.Conv1d, True)
    for other in (model, twin, loaded):
        assert torch.equal(other(x), expected)
    assert torch.equal(weights.remove(twin)(x), expected)


@each_method
def test_removal_can_give_back_the_raw_weights(method):
    model = small_model()
    before = copy.deepcopy(model.state_dict())
    assert_same_state(weights.remove(method(model), leave_parametrized=False), before)


def test_removal_keeps_channels_last():
    layer = nn.Conv2d(4, 4, 3).to(memory_format=torch.channels_last)
    weights.remove(weights.weight_norm(layer))
    assert layer.weight.is_contiguous(memory_format=torch.channels_last)


@each_method
@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
def test_half_precision_with_weights_whose_squares_overflow(method, dtype):
    layer = nn.Linear(64, 4)
    layer.weight.data *= 4000
    layer = method(layer.to(dtype)).eval()
    assert layer.weight.dtype == dtype
    assert_near(layer.weight, copy.deepcopy(layer).double().weight)


@each_method
def test_a_weight_of_zeros_stays_finite_and_learns(method):
    layer, x = nn.Linear(6, 3), torch.randn(4, 6)
    nn.init.zeros_(layer.weight)
    assert not method(layer).weight.any()
    layer(x).sum().backward()
    torch.optim.SGD(layer.parameters(), 0.1).step()
    assert layer.weight.isfinite().all()
    assert layer.weight.any()


@each_method
def test_reset_after_the_meta_device_equals_a_fresh_start(method):
    with torch.device("meta"):
        layer = method(nn.Linear(32, 2))
    for tensor in layer.to_empty(device="cpu").state_dict().values():
        tensor.fill_(torch.nan)
    torch.manual_seed(1)
    layer.reset_parameters()
    torch.manual_seed(1)
    assert_same_state(layer, method(nn.Linear(32, 2)).state_dict())


@each_method
def test_attention_and_its_fast_path(method):
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
    x = torch.randn(2, 3, 8)
    assert set(method(layer).self_attn.parametrizations) == {"in_proj_weight"}
    assert len(is_parametrized(layer)) == 4
    expected = layer.eval()(x)
    with torch.no_grad():
        assert_near(layer(x), expected)
    assert_near(weights.remove(layer)(x), expected)
    assert len(method(nn.MultiheadAttention(8, 2, kdim=4, vdim=6)).parametrizations) == 3


def test_gpt2_keeps_its_function_and_its_tie():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=20, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    model, tokens = transformers.GPT2LMHeadModel(config).eval(), torch.randint(20, (2, 5))
    expected = model(tokens).logits
    assert_near(weights.weight_norm(model)(tokens).logits, expected)
    assert model.transformer.h[0].mlp.c_fc.parametrizations.weight.original0.shape == (1, 32)
    expected = randomized(model)(tokens).logits
    assert torch.equal(model.lm_head.weight, model.transformer.wte.weight)
    assert torch.equal(weights.remove(model)(tokens).logits, expected)
    assert model.lm_head.weight is model.transformer.wte.weight
    with pytest.warns(UserWarning, match="1 weights keep their values: 'lm_head.weight'"):
        weights.lsuv(model, {"input_ids": tokens})


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        (nn.Linear, ["body.3", "head"]),
        ("body", ["body.0", "body.3"]),
        (["*.0", "head"], ["body.0", "head"]),
        (lambda name, module: name != "head", ["body.0", "body.3"]),
    ],
)
def test_where(where, expected):
    model = nn.ModuleDict({"body": small_model(), "head": nn.Linear(3, 3)})
    assert is_parametrized(weights.spectral_norm(model, where=where)) == expected
    assert is_parametrized(weights.remove(model, where=expected[0])) == expected[1:]


def test_norms_and_tables_are_passed_over_but_not_what_a_wrapper_holds():
    class PreNorm(nn.Sequential):
        pass

    table = nn.Embedding(4, 32)
    model = nn.Sequential(table, normkit.create("gatednorm", 32), PreNorm(nn.Linear(32, 2)))
    assert is_parametrized(weights.spectral_norm(model)) == ["2.0"]
    assert is_parametrized(weights.spectral_norm(table)) == [""]


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (lambda: nn.Linear(1, 4), r"'1.weight' of shape \(4, 1\) has one input"),
        (lambda: weights.weight_standardization(nn.Linear(4, 4)), "parametrized already"),
        (lambda: prune.identity(nn.Linear(4, 4), "weight"), "computed by a hook"),
        (lambda: nn.LazyLinear(4), "no shape yet"),
    ],
)
def test_a_refusal_changes_nothing(last, message):
    model = nn.Sequential(nn.Linear(4, 4), last())
    with pytest.raises(NormkitError, match=message):
        weights.weight_standardization(model)
    assert type(model[0]) is nn.Linear


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: weights.weight_norm(m, where="haed"), "matches no module"),
        (lambda m: weights.weight_norm(m, where=nn.Conv2d), "no linear layer or convolution"),
        (lambda m: weights.weight_norm(m, where=m[0]), "where takes"),
        (lambda m: weights.weight_norm(m[0].weight), "not its weight"),
        (lambda m: weights.spectral_norm(m, n_power_iterations=0), "whole number"),
        (lambda m: weights.scaled_weight_standardization(m, activation="rlu"), "mean 'relu'"),
        (lambda m: weights.remove(m), "no parametrization"),
    ],
)
def test_bad_options_are_named(call, message):
    with pytest.raises(NormkitError, match=message):
        call(small_model())


@each_method
def test_only_the_matrices_decay(method):
    model = small_model()
    matrices = [model[0].weight, model[3].weight]
    groups = normkit.param_groups(copy.deepcopy(method(model)), weight_decay=0.1)
    decayed = [p for group in groups if group["weight_decay"] for p in group["params"]]
    assert [p.shape for p in decayed] == [matrix.shape for matrix in matrices]


@pytest.mark.parametrize("apply", [weights.weight_standardization, weights.spectral_norm])
def test_a_parametrization_is_not_taken_for_a_norm(apply):
    layers = nn.Conv2d(4, 4, 3), nn.GroupNorm(2, 4), nn.ConvTranspose2d(4, 4, 3)
    model, x = apply(nn.Sequential(*layers)).eval(), torch.randn(2, 4, 5, 5)
    assert [site.name for site in normkit.find(model, x)] == ["1"]
    before = model[0].weight
    assert normkit.swap(model, "batchnorm").changed == ["1"]
    assert torch.equal(model[0].weight, before)
