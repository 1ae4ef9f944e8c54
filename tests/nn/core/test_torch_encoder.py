"""A layer placed by hand in torch's encoder, against the encoder with its fast paths off."""

import copy

import pytest
import torch
from support import assert_near, randomized, trained
from torch import nn

import normkit

DIM = 16
NAMES = [method.name for method in normkit.methods("token")]
PADDING = torch.arange(5) >= torch.tensor([[5], [3]])

pytestmark = pytest.mark.filterwarnings("ignore:.*nested.tensor")


def encoder_layer():
    return nn.TransformerEncoderLayer(DIM, 2, 32, dropout=0.0, batch_first=True)


def place(layer, name):
    layer.norm1, layer.norm2 = (trained(name, DIM) for _ in range(2))
    return layer


@torch.no_grad()
def assert_as_without_fast_paths(model, **masks):
    x = torch.randn(2, 5, DIM)
    actual = model.eval()(x, **masks)
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        expected = model(x, **masks)
    finally:
        torch.backends.mha.set_fastpath_enabled(True)
    assert_near(actual[~PADDING], expected[~PADDING], 1e-4)


@pytest.fixture(autouse=True)
def _without_kernels():
    with normkit.use_backend("reference"):
        yield


@pytest.mark.parametrize("name", NAMES)
def test_in_one_layer_and_in_its_copy(name):
    layer = place(encoder_layer(), name)
    assert_as_without_fast_paths(layer)
    assert_as_without_fast_paths(copy.deepcopy(layer))


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("index", [0, 1])
def test_in_an_encoder_that_drops_the_padding(name, index):
    encoder = nn.TransformerEncoder(encoder_layer(), 2)
    place(encoder.layers[index], name)
    assert_as_without_fast_paths(encoder, src_key_padding_mask=PADDING)


def test_in_the_layer_that_an_encoder_is_built_from():
    encoder = nn.TransformerEncoder(place(encoder_layer(), "dyt"), 2)
    assert_as_without_fast_paths(encoder, src_key_padding_mask=PADDING)


def test_as_the_activation():
    layer = encoder_layer()
    layer.activation = normkit.nn.PolyNorm(32)
    assert_as_without_fast_paths(layer)


def test_torchs_own_norm_keeps_the_fast_path():
    layer = encoder_layer()
    layer.norm1 = nn.LayerNorm(DIM)
    assert layer.activation_relu_or_gelu == encoder_layer().activation_relu_or_gelu


def test_a_nested_tensor_gets_torchs_outputs_and_gradients():
    ours, theirs = randomized(normkit.nn.LayerNorm(DIM)), nn.LayerNorm(DIM)
    theirs.load_state_dict(ours.state_dict())
    x = torch.nested.nested_tensor([torch.randn(n, DIM) for n in (4, 1, 2)], requires_grad=True)

    def results(norm):
        y = norm(x).to_padded_tensor(0.0)
        dx, d_weight = torch.autograd.grad(y.pow(3).sum(), (x, norm.weight))
        return y, dx.to_padded_tensor(0.0), d_weight

    assert_near(results(ours), results(theirs))
