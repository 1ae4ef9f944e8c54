"""Inputs on which norms have failed in public, against float64."""

import pytest
import torch
from support import KERNEL_TYPES, assert_near, exact_results, for_methods, results, trained

import normkit
from normkit import functional

pytestmark = pytest.mark.usefixtures("backend")


@pytest.fixture(params=["auto", "reference"])
def backend(request):
    with normkit.use_backend(request.param):
        yield


@pytest.mark.slow
@for_methods("fused")
@pytest.mark.parametrize(("dtype", "size"), [(torch.float16, 1e4), (torch.bfloat16, 1e5)], ids=str)
def test_values_whose_squares_overflow_float16(name, dtype, size):
    layer, x = trained(name, 768), (size * torch.randn(4, 768)).to(dtype)
    expected = exact_results(layer, x, x)[0]
    assert_near(layer(x), expected)


@pytest.mark.parametrize("name", ["layernorm", "ms_layernorm"])
@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: 100 + 0.01 * torch.randn(8, 768), id="mean 100"),
        pytest.param(lambda: 40000 + torch.arange(4.0)[None], id="40000 to 40003"),
        pytest.param(lambda: torch.randn(8, 768).index_fill(1, torch.tensor(0), 3e3), id="outlier"),
    ],
)
def test_a_mean_far_larger_than_the_spread(name, make):
    x = make()
    layer, dy = trained(name, x.size(-1)), torch.randn_like(x)
    assert_near(results(layer, x, dy), exact_results(layer, x, dy))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["layernorm", "rmsnorm", "scalenorm", "bhyt"])
def test_millions_of_values_in_one_row(name):
    x = 3 + torch.rand(2, 3_000_001)
    layer, dy = normkit.create(name, x.size(-1)), 1 + torch.rand_like(x)
    assert_near(results(layer, x, dy), exact_results(layer, x, dy))


@pytest.mark.parametrize("value", [0.1, 12345.678, 1e10, 1e25, -3e38])
@pytest.mark.parametrize("rows", [1, 3])
def test_a_constant_row_gives_the_bias_exactly(value, rows):
    layer = trained("layernorm", 771)
    with torch.no_grad():
        assert torch.equal(layer(torch.full((rows, 771), value)), layer.bias.expand(rows, -1))


def test_a_single_channel_gives_the_bias():
    layer = trained("layernorm", 1)
    assert torch.equal(layer(torch.randn(5, 1)), layer.bias.expand(5, 1))


@pytest.mark.parametrize("name", ["layernorm", "rmsnorm", "scalenorm", "fixnorm", "bhyt"])
def test_an_eps_too_small_for_float16_still_guards_zero(name):
    layer = normkit.create(name, 8, eps=1e-12, dtype=torch.float16)
    assert layer(torch.zeros(2, 8, dtype=torch.float16)).eq(0).all()


def test_eps_is_under_the_root_or_a_floor_as_stated():
    x = torch.tensor([0.03, 0.04])  # its length is 0.05, and its mean square 0.00125
    assert_near(functional.rms_norm(x, eps=0.00875), x / 0.1)
    assert_near(functional.scale_norm(x, eps=0.2), x / 0.2)
    assert_near(functional.scale_norm(x, eps=0.04), x / 0.05)


def test_rms_is_not_the_deviation_and_the_variance_is_biased():
    x = torch.tensor([1.0, 7.0])
    assert_near(functional.rms_norm(x, eps=0.0), x / 5)
    assert_near(functional.layer_norm(x, eps=0.0), torch.tensor([-1.0, 1.0]))


@pytest.mark.slow
@for_methods("fused")
@pytest.mark.parametrize("dtype", KERNEL_TYPES, ids=str)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_nan_and_inf_spread_as_in_float64(name, dtype, poison):
    layer, x, dy = trained(name, 70), torch.randn(3, 70).to(dtype), torch.randn(3, 70).to(dtype)
    x[0, 41], dy[1, 5] = poison, poison
    for actual, expected in zip(
        results(layer, x, dy)[:2], exact_results(layer, x, dy), strict=False
    ):
        assert torch.equal(actual.isfinite(), expected.isfinite())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["layernorm", "rmsnorm", "dyt", "seednorm"])
def test_parameter_gradients_do_not_drift_over_many_half_rows(name):
    layer = trained(name, 16)
    x, dy = (1 + torch.rand(200_000, 16)).bfloat16(), (1 + torch.rand(200_000, 16)).bfloat16()
    assert_near(results(layer, x, dy)[2:], exact_results(layer, x, dy)[2:])


@pytest.mark.parametrize("name", ["layernorm", "rmsnorm"])
def test_a_gain_of_zero_still_gets_its_gradient(name):
    layer, x, dy = trained(name, 16), torch.randn(4, 16), torch.randn(4, 16)
    layer.weight.data[::2] = 0
    assert_near(results(layer, x, dy), exact_results(layer, x, dy))
