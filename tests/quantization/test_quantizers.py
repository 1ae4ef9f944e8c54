"""The transform against SciPy's matrix, and the quantizers against theory on normal data."""

import pytest
import torch
from support import assert_near
from torch import nn
from torch.nn import functional as F

from normkit import NormkitError
from normkit.quantization import (
    QuESTLinear,
    codebook,
    hadamard_transform,
    nsn_codebook,
    nsn_quantize,
    nsn_restore,
    nsn_transform,
    quest_quantize,
)


def dense(x, size):
    matrix = torch.from_numpy(pytest.importorskip("scipy.linalg").hadamard(size)).double()
    return (x.double().unflatten(-1, (-1, size)) @ matrix).flatten(-2) / size**0.5


@pytest.mark.parametrize("size", [1, 2, 32, 128, 256, 512])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
def test_hadamard_transform_and_its_gradient(size, dtype):
    x, dy = (
        torch.randn(3 * size, 2).to(dtype).T.requires_grad_(),
        torch.randn(2, 3 * size).to(dtype),
    )
    with torch.autocast("cpu", torch.bfloat16):
        y = hadamard_transform(x, size)
    assert y.dtype == dtype
    assert_near([y, *torch.autograd.grad(y, x, dy)], [dense(x, size), dense(dy, size)])
    assert hadamard_transform(x[:0], size).shape == (0, 3 * size)


def test_a_block_of_three_passes_follows_sylvesters_recursion():
    x = torch.randn(1 << 15).double()
    top, bottom = hadamard_transform(x, 1 << 14).chunk(2)
    assert_near(hadamard_transform(x), torch.cat([top + bottom, top - bottom]) / 2**0.5)


@pytest.mark.parametrize(
    ("bits", "error", "masked"), [(1, 0.363, 0.11), (2, 0.119, 0.046), (4, 0.0115, 0.007)]
)
def test_quest_has_the_error_of_the_best_uniform_grid_on_a_normal(bits, error, masked):
    x = torch.randn(64, 2048, requires_grad=True)
    y = quest_quantize(x, bits, rotate_back=False)
    y.sum().backward()
    assert len(y[0].unique()) == 2**bits
    assert (quest_quantize(x, bits) - x).square().mean().item() == pytest.approx(error, rel=0.03)
    assert 1 - hadamard_transform(x.grad, 128).mean().item() == pytest.approx(masked, rel=0.1)


@pytest.mark.parametrize("trust", [None, 0.2])
def test_quest_takes_the_nearest_level_and_trusts_small_errors(trust):
    x, dy = torch.randn(5, 48).double().pow(3).requires_grad_(), torch.randn(5, 48).double()
    h, rms = dense(x.detach(), 16), x.detach().square().mean(1, keepdim=True).sqrt()
    levels = (1.4935346200015913 * rms + 1e-8) * torch.tensor([-3, -1, 1, 3]).double() / 3
    errors, nearest = (h[..., None] - levels[:, None]).abs().min(2)
    trusted = errors <= (trust or 1.4935346200015913 / 3) * rms
    y = quest_quantize(x, 2, block_size=16, trust=trust)
    assert_near(y, dense(levels.gather(1, nearest), 16))
    assert_near(torch.autograd.grad(y, x, dy)[0], dense(trusted * dense(dy, 16), 16))


@pytest.mark.parametrize("operands", ["both", "input", "weight"])
def test_quest_linear_is_a_product_of_quantized_operands(operands):
    layer, plain = QuESTLinear(32, 3, bits=3, block_size=16, operands=operands), nn.Linear(32, 3)
    layer.double().load_state_dict(plain.state_dict())
    x = torch.randn(2, 5, 32).double().requires_grad_()
    left, right = (
        quest_quantize(values, 3, block_size=16) if operands in ("both", name) else values
        for name, values in (("input", x), ("weight", layer.weight))
    )
    y, expected, leaves = layer(x), F.linear(left, right, layer.bias), [x, *layer.parameters()]
    assert_near(y, expected)
    assert_near(*(torch.autograd.grad(result.sin().sum(), leaves) for result in (y, expected)))


def test_quest_linear_trains_from_a_weight_of_zeros():
    layer, x = QuESTLinear(32, 4, bias=False, block_size=32), torch.randn(128, 32)
    wanted, optimizer = x @ torch.randn(32, 4), torch.optim.SGD(layer.parameters(), lr=0.5)
    nn.init.zeros_(layer.weight)
    for _ in range(40):
        optimizer.zero_grad()
        (loss := F.mse_loss(layer(x), wanted)).backward()
        optimizer.step()
    assert loss < 0.05 * wanted.var()


def keys(*shape):
    """Channels with their own means and spreads, and tokens of very different sizes."""
    channels = torch.randn(shape) * torch.rand(shape[-1]) + 2 * torch.randn(shape[-1])
    return channels * torch.randn(*shape[:-1], 1).exp()


@pytest.mark.parametrize("hadamard", [True, False])
def test_nsn_follows_its_steps_and_is_undone(hadamard):
    x = keys(2, 9, 16).double()
    z, s1, shift, s2 = nsn_transform(x, hadamard)
    u = F.rms_norm(x, (16,), eps=0.0)
    w = F.rms_norm(u - u.mean(1, keepdim=True), (16,), eps=0.0)
    assert_near([z, x / s1, shift[:, 0]], [dense(w, 16) if hadamard else w, u, u.mean(1)])
    assert_near(nsn_restore(z, s1, shift, s2, hadamard), x)


@pytest.mark.parametrize(
    "x", [torch.zeros(3, 8), 999 * torch.ones(1, 8), torch.ones(0, 8)], ids=len
)
def test_nsn_takes_zeros_one_token_and_none_in_float16(x):
    x = x.half()
    torch.testing.assert_close(nsn_restore(*nsn_transform(x)), x)
    torch.testing.assert_close(nsn_quantize(x).dequantize(), x, rtol=2**-8, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("bits", "best_scalar", "limit"), [(1, 0.3634, 0.25), (2, 0.1175, 0.0625)])
def test_nsn_lies_between_the_best_scalar_quantizer_and_shannons_limit(bits, best_scalar, limit):
    x = torch.randn(4, 128, 128)
    codes = nsn_quantize(x, bits, chunk_size=128, unbiased=False)
    assert limit < (codes.dequantize() - x).square().mean() < best_scalar
    assert 8 * codes.nbytes / x.numel() == bits + 32 / 128 + 16 / 128


@pytest.mark.parametrize("bits", [1, 2])
def test_nsn_error_is_orthogonal_to_the_shifted_token(bits):
    x = keys(40, 64)
    z, s1, _, s2 = nsn_transform(x)
    error = nsn_quantize(x, bits).dequantize() - x
    assert_near(1 + (error / (s1 * s2) * hadamard_transform(z)).mean(1), torch.ones(40), 0.03)


def test_nsn_chunks_and_padding_leave_other_tokens_alone():
    x, real = keys(2, 11, 16), (torch.arange(11) != 5).expand(2, 11)
    spoiled = x.masked_fill(~real[..., None], torch.nan)
    whole = nsn_quantize(spoiled, chunk_size=4, mask=real).dequantize()
    parts = [nsn_quantize(part).dequantize() for part in x[:, real[0]].split([4, 3, 3], 1)]
    assert_near(whole[:, real[0]], torch.cat(parts, 1))


def test_nsn_takes_a_tokenizers_mask_for_all_heads():
    x, mask = keys(2, 2, 3, 8), torch.tensor([[1, 1, 0], [1, 1, 1]])
    shifts = [nsn_transform(x[0, :, :2])[2], nsn_transform(x[1])[2]]
    assert_near(nsn_transform(x, mask=mask)[2], torch.stack(shifts))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_torchs_encoder_calls_quest_linear_in_inference_too():
    layer, x = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval(), torch.randn(1, 3, 8)
    layer.linear2 = QuESTLinear(8, 8, bits=1, block_size=8)
    expected, encoder = layer(x), nn.TransformerEncoder(layer, 1).eval()
    with torch.no_grad():
        torch.testing.assert_close(layer(x), expected)
        with pytest.raises(NormkitError, match="enable_nested_tensor=False"):
            encoder(x, src_key_padding_mask=torch.tensor([[False, False, True]]))


def test_the_seed_alone_decides_the_codebook(monkeypatch):
    nsn_codebook(1).zero_()
    assert nsn_codebook(1).norm(dim=1).min() > 1
    monkeypatch.setattr(codebook, "_ROUNDS", (512,))
    state, fit = torch.get_rng_state(), codebook._fitted.__wrapped__
    assert torch.equal(fit(1, 7), fit(1, 7))
    assert not torch.equal(fit(1, 7), fit(1, 8))
    assert torch.equal(torch.get_rng_state(), state)


X = torch.ones(3, 24)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hadamard_transform(X), "24 is not. Pass block_size=8"),
        (lambda: quest_quantize(X), "24 channels, and 128 is not"),
        (lambda: quest_quantize(X, 16, block_size=8), "from 1 to 8"),
        (lambda: quest_quantize(X.long()), "floating-point"),
        (lambda: QuESTLinear(96, 4), "block_size=32"),
        (lambda: QuESTLinear(128, 4)(X), r"128.*\(3, 24\)"),
        (lambda: nsn_transform(X), r"\(3, 24\).*pad the last axis to 32"),
        (lambda: nsn_transform(X[0]), r"x\[None\]"),
        (lambda: nsn_transform(X, False, mask=[1, 0]), r"\(3,\).*\(2,\)"),
        (lambda: nsn_restore(X, X[:, :1], X[:, :1], X[:1], False), r"\(1, 24\).*order"),
        (lambda: nsn_quantize(X[:, :4]), "8 or more"),
        (lambda: nsn_quantize(X[:, :8], bits=4), "bits=1 and bits=2"),
    ],
)
def test_mistakes_name_their_fix(call, message):
    with pytest.raises(NormkitError, match=message):
        call()
