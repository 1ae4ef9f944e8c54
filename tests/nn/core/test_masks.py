"""Padding stays out of the statistics, however the mask arrives."""

import copy

import pytest
import torch
from support import assert_near, exact_results, results, trained
from support.running import DIM, OPTIONS, batches, for_running, in_both_types, layer_of, state, step
from torch import nn

import normkit
from normkit.catalog import lookup


def test_every_layer_with_running_statistics_is_tested_here():
    tokens = normkit.methods("token")
    assert {method.name for method in tokens if "batch_statistics" in method.traits} == set(OPTIONS)


@pytest.mark.slow
@for_running
@in_both_types
@pytest.mark.parametrize("padding", [0.0, 1e6, torch.nan])
def test_real_tokens_fare_as_if_there_were_no_padding(name, dtype, padding):
    padded, packed = layer_of(name, dtype), layer_of(name, torch.float64)
    for x, dy, mask in batches(dtype):
        y, dx, *rest = step(padded, x.masked_fill(~mask[..., None], padding), dy, mask)
        expected = step(packed, x[mask].double(), dy[mask].double())
        assert_near([y[mask], dx[mask], *rest], expected, floor=1)
        assert_near(state(padded), state(packed), 1e-5, floor=1)


@for_running
@in_both_types
def test_a_gradient_at_padding_reaches_no_real_token(name, dtype):
    noisy, clean = layer_of(name, dtype), layer_of(name, dtype)
    for x, dy, mask in batches(dtype):
        dx = step(noisy, x, dy + 9 * ~mask[..., None], mask)[1]
        assert_near(dx[mask], step(clean, x, dy, mask)[1][mask])


@pytest.mark.slow
@for_running
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_kernels_with_a_mask_on_several_threads(name, dtype):
    layer = trained(name, 300, **OPTIONS[name])
    (x, dy), mask = torch.randn(2, 200, 300).to(dtype), torch.rand(200) < 0.7
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        with normkit.use_backend("cpu"):
            actual = results(layer, x, dy, mask)
    finally:
        torch.set_num_threads(threads)
    assert_near(actual, exact_results(layer, x, dy, mask), floor=10)


@for_running
@in_both_types
def test_no_real_token_moves_no_state(name, dtype):
    layer, (x, dy, mask) = layer_of(name, dtype), batches(dtype)[0]
    step(layer, x, dy, mask)
    before = state(layer)
    outcomes = step(layer, x, dy + 1, torch.zeros_like(mask)) + step(layer, x[:0], dy[:0])
    assert all(tensor.isfinite().all() for tensor in outcomes)
    assert all(map(torch.equal, state(layer), before))


def test_masked_batchnorm_is_torchs_on_the_real_tokens():
    ours, theirs = layer_of("masked_batchnorm"), nn.BatchNorm1d(DIM).double()
    theirs.load_state_dict(ours.state_dict())
    for x, dy, mask in batches():
        x = 100 + x / 100  # where a float32 mean of squares would lose the variance
        y, dx, *rest = step(ours, x, dy, mask)
        assert_near([y[mask], dx[mask], *rest], step(theirs, x[mask].double(), dy[mask].double()))
        assert torch.equal(y[~mask], x[~mask])
    assert_near(state(ours), state(theirs), 1e-6)


@pytest.mark.slow
@for_running
@pytest.mark.parametrize("form", [torch.Tensor.long, torch.Tensor.float, torch.Tensor.tolist])
def test_token_mask_equals_passing_the_mask(name, form):
    direct, inside = layer_of(name), nn.Sequential(layer_of(name))
    for x, dy, mask in batches(steps=3):
        with normkit.token_mask(inside, form(mask)):
            assert_near(step(inside, x, dy), step(direct, x, dy, form(mask)))
    assert_near(step(inside, x, dy), step(direct, x, dy))  # and it is gone afterwards


@pytest.mark.parametrize(
    "arrange",
    [
        pytest.param(lambda x: x.flatten(0, 1), id="flattened"),
        pytest.param(lambda x: x[:, :, None].expand(4, 5, 3, DIM), id="heads last"),
        pytest.param(lambda x: x[:, None].expand(4, 3, 5, DIM), id="heads first"),
    ],
)
def test_token_mask_finds_the_tokens_of_a_reshaped_input(arrange):
    layer, (x, _, mask) = layer_of("masked_batchnorm", momentum=1.0), batches()[0]
    with normkit.token_mask(layer, mask):
        layer(arrange(x))
    assert_near(layer.running_mean, x[mask].mean(0))


def test_the_innermost_token_mask_counts_and_a_copy_has_none():
    model = nn.ModuleList(layer_of("masked_batchnorm", momentum=1.0) for _ in range(2))
    x, _, mask = batches()[0]
    with normkit.token_mask(model, mask), normkit.token_mask(model[1], None):
        layers = [*model, copy.deepcopy(model[0])]
        for layer in layers:
            layer(x)
        assert model[0].eval()(x[:1, :2]).shape == (1, 2, DIM)  # generation has other lengths
    means = [x[mask].mean(0), x.mean((0, 1)), x.mean((0, 1))]
    assert_near([layer.running_mean for layer in layers], means)


@pytest.mark.slow
@for_running
@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (torch.ones(5, 4, dtype=torch.bool), r"\(5, 4\)"),
        (torch.ones(4, 1, 1, 5, dtype=torch.long), r"\(4, 1, 1, 5\).*attention-shaped"),
        (torch.zeros(4, 5), "additive"),
        (torch.eye(4, 5) * torch.finfo(torch.float32).min, "additive"),
        (torch.eye(4, 5).long() * -10_000, "additive"),
        (torch.eye(4, 5).log(), "additive"),
        ([[1, 1], [1]], "rectangular"),
    ],
)
def test_a_bad_mask_is_named_and_moves_no_state(name, mask, message):
    layer, x = layer_of(name), batches()[0][0]
    before = state(layer)
    with pytest.raises(normkit.NormkitError, match=message):
        layer(x, mask)
    with pytest.raises(normkit.NormkitError, match=message), normkit.token_mask(layer, mask):
        layer(x)
    assert all(map(torch.equal, state(layer), before))


def test_as_many_heads_as_positions_is_ambiguous():
    layer = layer_of("repbn")
    with normkit.token_mask(layer, torch.ones(2, 3)), pytest.raises(ValueError, match="heads from"):
        layer(torch.randn(2, 3, 3, DIM))


@for_running
def test_sees_ahead_is_declared_truthfully(name):
    x = torch.randn(6, DIM)
    later = torch.cat([x[:3], torch.randn(3, DIM)])

    def leaks(training):
        layer = layer_of(name).train(training)
        layer(x), layer(x)
        return not torch.equal(copy.deepcopy(layer)(x)[:3], layer(later)[:3])

    assert leaks(training=True) == ("sees_ahead" in lookup(name).traits)
    assert not leaks(training=False)


@pytest.mark.slow
@for_running
def test_a_swapped_transformers_model_ignores_its_padding(name):
    import tiny_models

    model = tiny_models.build("llama").train()
    normkit.swap(model, name)
    twin = copy.deepcopy(model)
    ids, mask = torch.randint(3, 30, (3, 6)), (torch.arange(6) < torch.tensor([[6], [2], [4]]))
    longer = nn.functional.pad(ids.masked_fill(~mask, 1), (0, 3)), nn.functional.pad(mask, (0, 3))
    outcomes = []
    for one, (tokens, real) in ((model, (ids, mask)), (twin, longer)):
        with normkit.token_mask(one, real.long()):
            output = one(input_ids=tokens, attention_mask=real.long())[0][real]
        output.sin().sum().backward()
        outcomes.append([output, *(parameter.grad for parameter in one.parameters())])
    assert_near(*outcomes, 1e-4, floor=1)


def test_token_mask_leaves_whole_images_out_of_online_normalization():
    masked, alone = (normkit.create("onlinenorm", 2, axis=1, momentum=0.5) for _ in range(2))
    images = torch.randn(2, 2, 3, 3)
    with normkit.token_mask(masked, [1, 0]):
        masked(images)
    alone(images[:1])
    torch.testing.assert_close(masked.state_dict(), alone.state_dict())
