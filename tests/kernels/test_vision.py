"""The feature-map kernels against their formulas in float64."""

import copy
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    KERNEL_TYPES,
    TOLERANCE,
    assert_near,
    exact_results,
    randomized,
    results,
    run_python,
    state_kept,
)
from torch import nn

import normkit
from normkit.errors import BackendError
from normkit.kernels.cpu.vision import sweeps


class WithMask(nn.Module):
    """Region Normalization or AdaIN as a function of one map. The last position is in no mask."""

    def __init__(self, layer, masks):
        super().__init__()
        self.layer, self.masks = layer, masks

    def forward(self, x):
        places = torch.arange(x[:, :1].numel()).view(x.size(0), 1, *x.shape[2:])
        mask = (places % places[0].numel() < 2) | (places % 3 == 0)
        mask.flatten(1)[:, -1] = False
        if self.masks is None:
            return self.layer(x, mask)
        style = x.detach().flip(1)
        return self.layer(x, style, *(mask if used else None for used in self.masks))


VARIANTS = {
    "layernorm": ("layernorm", {"axis": 1}),
    "rmsnorm": ("rmsnorm", {"axis": 1, "zero_centered": True}),
    "groupnorm": ("groupnorm", {"num_groups": 2}),
    "instancenorm": ("instancenorm", {}),
    "groupnorm_silu": ("groupnorm_silu", {"num_groups": 1}),
    "evonorm_s0": ("evonorm_s0", {"num_groups": 2}),
    "evonorm_s1": ("evonorm_s1", {"num_groups": 2}),
    "evonorm_s2": ("evonorm_s2", {"num_groups": 2}),
    "evonorm_b0": ("evonorm_b0", {}),
    "evonorm_b0 in eval": ("evonorm_b0", {}),
    "regionnorm_b": ("regionnorm_b", {}),
    "regionnorm_b per sample": ("regionnorm_b", {"per_sample": True}),
    "adain": ("adain", {"alpha": 0.7}),
    "adain with masks": ("adain", {}),
}
for_variants = pytest.mark.parametrize("variant", VARIANTS)
for_formats = pytest.mark.parametrize("channels_last", [False, True])


@pytest.fixture(autouse=True)
def _kernels_or_nothing():
    with normkit.use_backend("cpu"):
        yield


@pytest.fixture
def thread_count():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def build(variant, channels):
    name, options = VARIANTS[variant]
    layer = randomized(normkit.create(name, channels, **options)).train("eval" not in variant)
    if name == "adain":
        return WithMask(layer, ["masks" in variant] * 2)
    return WithMask(layer, None) if name == "regionnorm_b" else layer


def laid_out(x, channels_last):
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x


def assert_as_exact_as_the_formula(layer, x, dy):
    with normkit.use_backend("reference"):
        formula = results(layer, x, dy)
    actual = results(layer, x, dy)
    for ours, plain, exact in zip(actual, formula, exact_results(layer, x, dy), strict=True):
        assert ours.dtype == plain.dtype
        # Where terms cancel, no float32 computation is exact: the formula's error shows how much.
        allowed = TOLERANCE[ours.dtype] * exact.abs().max() + 4 * (plain - exact).abs().max()
        assert (ours - exact).abs().max() <= allowed
    assert actual[0].stride() == x.stride()


def test_every_fused_map_layer_is_tested_here():
    methods = [*normkit.methods("feature_map"), *normkit.methods("conditional")]
    assert {method.name for method in methods if "fused" in method.traits} <= set(VARIANTS)


@pytest.mark.slow
@for_variants
@settings(max_examples=10)
@given(
    samples=st.integers(2, 3),
    channels=st.sampled_from([4, 6, 16, 18, 34]),
    # Around the length of a vector, and of a run down a column and along a row.
    positions=st.sampled_from([(2, 4), (3, 5), (4, 4), (3, 11), (2, 3, 3), (25, 41)]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    formats=st.tuples(st.booleans(), st.booleans()),
    size=st.sampled_from([1e-2, 1.0, 30.0]),
    shift=st.sampled_from([0.0, 3.0]),
    seed=st.integers(0, 2**16),
)
def test_kernel_equals_formula(
    variant, samples, channels, positions, dtype, formats, size, shift, seed
):
    torch.manual_seed(seed)
    # The conversions are shared, and the contracts run every layer in both half types.
    dtype = dtype if variant in ("layernorm", "groupnorm", "regionnorm_b") else torch.float32
    x, dy = torch.randn(2, samples, channels, *positions)
    x, dy = map(laid_out, ((size * (x + shift)).to(dtype), dy.to(dtype)), formats)
    assert_as_exact_as_the_formula(build(variant, channels), x, dy)


@pytest.mark.slow
@for_variants
@for_formats
@pytest.mark.parametrize(("samples", "threads"), [(1, 3), (4, 2)])
def test_threads_share_samples_or_cut_one(variant, channels_last, samples, threads, thread_count):
    layer, (x, dy) = build(variant, 20), torch.randn(2, samples, 20, 2500 // samples // 25, 25)
    x, expected = laid_out(x, channels_last), exact_results(layer, x, dy)
    thread_count(threads)
    actual = results(layer, x, dy)
    assert_near(actual, expected)
    assert all(map(torch.equal, actual, results(layer, x, dy)))  # whichever thread came first


@for_variants
@for_formats
def test_a_frozen_input_or_any_frozen_parameter(variant, channels_last):
    layer, (x, dy) = build(variant, 6), torch.randn(2, 2, 6, 3, 4)
    leaves = [x := laid_out(x, channels_last), *layer.parameters()]
    for index, expected in enumerate(exact_results(layer, x, dy)[1:]):
        for other, leaf in enumerate(leaves):
            leaf.requires_grad_(other == index)
        with state_kept(layer):
            assert_near(torch.autograd.grad(layer(x), leaves[index], dy)[0], expected)


@pytest.mark.slow
@for_variants
@for_formats
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_nan_and_inf_spread_as_in_float64(variant, channels_last, poison):
    layer, x = build(variant, 6), laid_out(torch.randn(3, 6, 3, 7), channels_last)
    for place in [(0, 1, 0, 0), (1, 4, 2, 6)]:
        spoiled = x.clone()
        spoiled[place] = poison
        actual, expected = results(layer, spoiled, x)[0], exact_results(layer, spoiled, x)[0]
        assert torch.equal(actual.isfinite(), expected.isfinite())


@pytest.mark.parametrize("variant", ["layernorm", "groupnorm", "groupnorm_silu", "regionnorm_b"])
@for_formats
def test_a_mean_far_larger_than_the_spread(variant, channels_last):
    layer, (noise, dy) = build(variant, 6), torch.randn(2, 2, 6, 9, 9)
    outlier = noise.clone()
    outlier[:, 0, 0, 0] = 3e3
    for x in (100 + 0.01 * noise, 40000 + noise.round(), outlier):
        x = laid_out(x, channels_last)
        assert_near(results(layer, x, dy), exact_results(layer, x, dy))


@pytest.mark.parametrize("variant", ["layernorm", "groupnorm"])
@for_formats
@pytest.mark.parametrize("value", [0.1, 12345.678, 1e25, -3e38])
def test_a_constant_map_gives_the_bias_exactly(variant, channels_last, value):
    layer, x = build(variant, 6), laid_out(torch.full((2, 6, 7, 11), value), channels_last)
    assert torch.equal(layer(x), layer.bias[:, None, None].expand_as(x))


@for_formats
def test_a_million_values_in_one_statistic(channels_last):
    layer, x = randomized(normkit.create("groupnorm", 4, num_groups=1)), torch.rand(1, 4, 500, 501)
    x, dy = laid_out(3 + x, channels_last), 1 + x.square()
    assert_near(results(layer, x, dy)[:2], exact_results(layer, x, dy)[:2])


@for_formats
@pytest.mark.parametrize("per_sample", [False, True])
def test_regions_that_are_empty_or_one_pixel(channels_last, per_sample):
    layer = randomized(normkit.create("regionnorm_b", 4, per_sample=per_sample))
    x, dy = laid_out(torch.randn(2, 4, 3, 6), channels_last), torch.randn(2, 4, 3, 6)
    places = torch.arange(36).view(2, 1, 3, 6)
    for holes in (places < 0, places >= 0, places == 20, places < 18):
        assert_near(results(layer, x, dy, holes), exact_results(layer, x, dy, holes), floor=1)


@pytest.mark.parametrize("masked", [(False, False), (True, False), (False, True)], ids=str)
@pytest.mark.parametrize("axis", [1, -1])
def test_adain_gives_its_style_a_gradient(masked, axis):
    layer = normkit.create("adain", 5, alpha=0.6, content_weight=0.3, axis=axis)
    x, dy, style = (torch.randn(2, 5, length).movedim(1, axis) for length in (19, 19, 7))
    masks = [torch.rand(2, 1, length) < 0.9 for length in (19, 7)]
    if masked[1]:
        masks[1][:, :, 0] = False
        style.movedim(axis, 1)[:, :, 0] = torch.nan
    masks = [m.squeeze(1) if axis == -1 else m for m in masks]
    masks = [mask if used else None for mask, used in zip(masks, masked, strict=True)]

    def outcome(dtype):
        leaves = [side.to(dtype).contiguous().requires_grad_() for side in (x, style)]
        y = layer(*leaves, *masks)
        return [y, *torch.autograd.grad(y, leaves, dy.to(dtype))]

    with normkit.use_backend("reference"):
        expected = outcome(torch.float64)
    assert_near(outcome(torch.float32), expected)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", KERNEL_TYPES, ids=str)
def test_rounding_before_a_float32_gain(dtype):
    layer = randomized(normkit.create("rmsnorm", 6, axis=1, cast="before_gain"))
    x, dy = torch.randn(2, 2, 6, 3, 7)
    with normkit.use_backend("reference"):
        expected = results(layer, x.to(dtype), dy)
    actual = results(layer, x.to(dtype), dy)
    assert [tensor.dtype for tensor in actual] == [torch.float32, dtype, torch.float32]
    assert_near(actual, expected, 2 * TOLERANCE[dtype])
    assert (actual[0] - expected[0]).abs().median() < 1e-6


def test_the_sigmoid_is_within_a_few_roundings_and_saturates():
    layer = normkit.create("evonorm_s2", 1, num_groups=1, eps=1e30)  # x * sigmoid(x) / 1e15
    x = torch.cat([torch.linspace(-20, 40, 100_000), torch.tensor([-1e9, -100, 1e9])])[None, None]
    expected = nn.functional.silu(x.double()) / 1e15
    torch.testing.assert_close(layer(x).double(), expected, rtol=8 * 2**-23, atol=1e-45)


def test_evonorm_b0_moves_the_formulas_running_variance():
    layer, x = normkit.create("evonorm_b0", 6), 3 * torch.randn(4, 6, 3, 3) + 2
    twin = copy.deepcopy(layer)
    layer(x)
    with normkit.use_backend("reference"):
        twin(x)
    assert_near(layer.running_var, twin.running_var)


def test_groupnorm_silu_equals_torchs_pair_and_is_swapped_in_for_it():
    model = randomized(nn.Sequential(nn.GroupNorm(2, 6, eps=0.1), nn.SiLU()))
    x, dy = torch.randn(2, 3, 6, 4, 5)
    expected = exact_results(model, x, dy)
    with normkit.use_backend("auto"):
        normkit.swap(model, "groupnorm_silu", x, num_groups=2)
    assert isinstance(model[1], nn.Identity)
    assert_near(results(model, x, dy), expected)


@for_formats
def test_the_output_may_be_changed_in_place(channels_last):
    layer = nn.Sequential(build("groupnorm", 6), nn.ReLU(inplace=True))
    x, dy = laid_out(torch.randn(2, 6, 3, 4), channels_last), torch.randn(2, 6, 3, 4)
    assert_near(results(layer, x, dy), exact_results(layer, x, dy))


@pytest.mark.parametrize("variant", ["layernorm", "groupnorm", "evonorm_b0", "regionnorm_b"])
def test_a_second_derivative_takes_the_formula(variant):
    def penalty_gradient(layer, x):
        (dx,) = torch.autograd.grad(layer(x.requires_grad_()).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), x)

    layer, x = build(variant, 6), torch.randn(2, 6, 3, 4)
    with pytest.raises(BackendError, match="second derivative"):
        penalty_gradient(layer, x)
    with normkit.use_backend("auto"):
        expected = penalty_gradient(copy.deepcopy(layer).double(), x.double())
        assert_near(penalty_gradient(layer, x), expected, 2e-5)


def test_a_parameter_of_another_size_never_reaches_a_kernel():
    layer = build("evonorm_s0", 64)
    layer.v = nn.Parameter(torch.ones(2))
    with pytest.raises(RuntimeError, match="size"):
        layer(torch.randn(2, 64, 3, 3))


def test_groupnorm_calls_torch_on_a_small_map(monkeypatch):
    calls, torchs = [], torch.group_norm
    monkeypatch.setattr(torch, "group_norm", lambda x, *a: calls.append(len(x)) or torchs(x, *a))
    with normkit.use_backend("auto"):
        for samples in (2, 32):
            build("groupnorm", 16)(laid_out(torch.randn(samples, 16, 16, 16), True))
    assert calls == [2]


def test_concurrent_threads():
    layer, batches = build("groupnorm_silu", 32), torch.randn(12, 2, 2, 32, 24, 24)
    expected = [results(layer, x, dy) for x, dy in batches]
    with ThreadPoolExecutor(4) as pool:
        assert_near(list(pool.map(lambda batch: results(layer, *batch), batches)), expected)


@pytest.mark.slow
def test_a_new_shape_or_process_compiles_nothing_and_a_forked_child_works():
    results(build("groupnorm_silu", 4), *torch.randn(2, 2, 4, 3, 3))
    compiled = sweeps.address.cache_info().misses
    results(build("groupnorm_silu", 22), *torch.randn(2, 3, 22, 40, 9))
    assert sweeps.address.cache_info().misses == compiled
    script = """
        import os, signal, torch, normkit
        torch.set_num_threads(2)
        layer, x = normkit.create("groupnorm_silu", 64), torch.randn(64, 64, 4, 4)
        with normkit.use_backend("cpu"):
            y = layer(x.requires_grad_())
            y.sum().backward()
            if hasattr(os, "fork"):
                if os.fork() == 0:
                    signal.alarm(60)
                    os._exit(int((layer(x).detach().numpy() != y.detach().numpy()).any()))
                assert os.wait()[1] == 0
    """
    log = run_python(script, env=os.environ | {"NUMBA_DEBUG_CACHE": "1"})
    assert log.count("data loaded") == 7  # the loop, two solvers and four sweeps
    assert "saved" not in log


class GroupNormAct(nn.GroupNorm):
    def forward(self, x):
        return nn.functional.silu(super().forward(x))


class LayerNorm2d(nn.LayerNorm):
    def forward(self, x):
        centred = x - x.mean(1, keepdim=True)
        z = centred / (centred.square().mean(1, keepdim=True) + self.eps).sqrt()
        return z * self.weight[:, None, None] + self.bias[:, None, None]


@pytest.mark.parametrize("kind", [nn.GroupNorm, GroupNormAct, LayerNorm2d])
def test_accelerate_keeps_a_maps_values_and_layout(kind):
    original = randomized(kind(6) if kind is LayerNorm2d else kind(2, 6))
    norm, (x, dy) = copy.deepcopy(original), torch.randn(2, 2, 6, 5, 7)
    assert normkit.accelerate(norm).changed == [""]
    for channels_last in (False, True):
        x = laid_out(x, channels_last)
        assert norm(x).stride() == original(x).stride()
        assert_near(results(norm, x, dy), exact_results(original, x, dy))
    with normkit.use_backend("auto"):
        assert norm(x.mT).stride() == original(x.mT).stride()
        # On channels-last input that needs no gradient, torch's own backward ends the process.
        gradients = torch.autograd.grad(norm(x), list(norm.parameters()), dy)
    assert_near(gradients, exact_results(original, x, dy)[2:])
