"""LayerNorm and RMSNorm against torch's layers and those of real models."""

import pytest
import torch
from support import HALF_TYPES, assert_near, exact_results, randomized, results, trained
from transformers.models.cohere.modeling_cohere import CohereLayerNorm
from transformers.models.convnext.modeling_convnext import ConvNextLayerNorm
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRMSNormGated
from transformers.models.zamba2.modeling_zamba2 import Zamba2RMSNormGated

import normkit
from normkit import functional
from normkit.nn import LayerNorm, RMSNorm


@pytest.fixture(params=["cpu", "reference"], autouse=True)
def backend(request):
    with normkit.use_backend(request.param):
        yield


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("LayerNorm", (12,)),
        ("LayerNorm", ([5, 12], 1e-3)),
        ("LayerNorm", (torch.Size([4, 5, 12]), 1e-5, True, False)),
        ("LayerNorm", (12, 1e-5, False)),
        ("RMSNorm", (12, 1e-6)),
        ("RMSNorm", ((5, 12), None, True, "cpu", torch.float32)),
        ("RMSNorm", (12, 0.1, False)),
    ],
)
def test_takes_torchs_arguments_and_state_dict(kind, arguments):
    theirs = randomized(getattr(torch.nn, kind)(*arguments))
    ours = getattr(normkit.nn, kind)(*arguments)
    ours.load_state_dict(theirs.state_dict())
    x, dy = torch.randn(3, 4, 5, 12) + 2, torch.randn(3, 4, 5, 12)
    assert_near(results(ours, x, dy), exact_results(theirs, x, dy))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, *HALF_TYPES], ids=str)
def test_eps_none_is_the_epsilon_of_the_compute_type(dtype):
    x = (torch.randn(4, 16) * (1e-8 if dtype == torch.float64 else 3e-4)).to(dtype)
    with normkit.use_backend("auto"):
        assert_near(RMSNorm(16, None, dtype=dtype)(x), torch.nn.RMSNorm(16, dtype=dtype)(x))
    assert RMSNorm(16).eps == 1e-6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "options"),
    [
        (LlamaRMSNorm, {"cast": "before_gain"}),
        (Olmo2RMSNorm, {}),
        (GemmaRMSNorm, {"zero_centered": True}),
    ],
)
@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
@pytest.mark.parametrize("half_gain", [True, False])
def test_rounds_where_the_model_rounds(source, options, dtype, half_gain):
    theirs = randomized(source(256)).to(dtype if half_gain else torch.float32)
    ours = RMSNorm(256, dtype=theirs.weight.dtype, **options)
    ours.load_state_dict(theirs.state_dict())
    x, dy = torch.randn(64, 256).to(dtype), torch.randn(64, 256).to(dtype)
    actual, expected = results(ours, x, dy), results(theirs, x, dy)
    assert actual[0].dtype == expected[0].dtype
    # The other order changes about a quarter of the values; a last bit of the rms, a handful.
    assert (actual[0] != expected[0]).float().mean() < 0.002
    assert_near(actual, expected, 2 * torch.finfo(dtype).eps)


def test_a_zero_centered_gain_starts_at_zero_and_is_summed_in_float32():
    plain, centred = RMSNorm(8), RMSNorm(8, zero_centered=True, dtype=torch.bfloat16)
    x = torch.randn(3, 8)
    assert not centred.weight.any()
    assert torch.equal(centred(x), plain(x))
    torch.nn.init.constant_(centred.weight, 2**-10)  # 1 + this is 1 in bfloat16
    assert_near(centred(x), plain(x) * (1 + 2**-10))


def test_the_convention_is_an_option_and_never_guessed_from_the_weights():
    plain, centred, x = LayerNorm(8), LayerNorm(8, zero_centered=True), torch.randn(3, 8)
    centred.load_state_dict(plain.state_dict())
    assert_near(centred(x), 2 * plain(x))


@pytest.mark.slow
def test_bfloat16_gains_lose_small_steps_unless_zero_centered():
    plain = RMSNorm(8, dtype=torch.bfloat16)
    centred = RMSNorm(8, dtype=torch.bfloat16, zero_centered=True)
    with pytest.warns(UserWarning, match="zero_centered"):
        groups = normkit.param_groups(torch.nn.ModuleList([plain, centred]))
    x = torch.randn(4, 8, dtype=torch.bfloat16)
    (plain(x) + centred(x)).sum().backward()
    torch.optim.Adam(groups, lr=1e-3).step()
    assert plain.weight.eq(1).all()
    assert centred.weight.ne(0).all()


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_channel_axis_matches_convnext_and_keeps_the_format(memory_format):
    theirs = randomized(ConvNextLayerNorm(6, data_format="channels_first"))
    ours = LayerNorm(6, eps=theirs.eps, axis=1)
    ours.load_state_dict(theirs.state_dict())
    x, dy = torch.randn(2, 6, 5, 6).contiguous(memory_format=memory_format), torch.randn(2, 6, 5, 6)
    assert ours(x).stride() == x.stride()
    assert_near(results(ours, x, dy), exact_results(theirs, x, dy))


@pytest.mark.parametrize("axis", [0, 1, -2, -1])
def test_any_axis_and_an_in_place_activation_after_it(axis):
    layer, x = trained("rmsnorm", 4, axis=axis), torch.randn(4, 4, 4, requires_grad=True)
    expected = torch.rms_norm(x.movedim(axis, -1), [4], layer.weight, 1e-6).movedim(-1, axis).relu()
    actual = layer(x).relu_()
    assert_near(actual, expected)
    assert_near(torch.autograd.grad(actual.sum(), x), torch.autograd.grad(expected.sum(), x))


def test_qk_norm_over_one_head_all_heads_or_with_a_gain_for_each_head():
    q = torch.randn(2, 5, 3, 8) * torch.tensor([1.0, 3.0, 9.0])[:, None]
    one_head, all_heads = randomized(LlamaRMSNorm(8)), randomized(Olmo2RMSNorm(24))
    per_head = randomized(CohereLayerNorm((3, 8), eps=1e-5))
    assert_near(functional.rms_norm(q, one_head.weight), one_head(q))
    ours = RMSNorm((3, 8))
    ours.load_state_dict({"weight": all_heads.weight.view(3, 8)})
    assert_near(ours(q).flatten(-2), all_heads(q.flatten(-2)))
    assert_near(functional.layer_norm(q) * per_head.weight, per_head(q))


def test_gated_norms_with_the_gate_before_in_groups_or_after():
    x, gate = (torch.randn(4, 24, requires_grad=True) for _ in range(2))
    before, after = randomized(Zamba2RMSNormGated(24, 8)), randomized(Qwen3NextRMSNormGated(24))
    opening, dy = torch.nn.functional.silu(gate), torch.randn(4, 24)
    pairs = [
        (before, functional.rms_norm((x * opening).view(4, 3, 8)).flatten(-2) * before.weight),
        (after, functional.rms_norm(x, after.weight) * opening),
    ]
    for theirs, actual in pairs:
        expected, leaves = theirs(x, gate), [x, gate, theirs.weight]
        assert_near(actual, expected)
        gradients = torch.autograd.grad(actual, leaves, dy, retain_graph=True)
        assert_near(gradients, torch.autograd.grad(expected, leaves, dy))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"normalized_shape": (3, 4), "zero_centered": True}, {"axis": 1, "bias": True}]
)
def test_options_survive_compile_and_a_residual(options):
    torch.compiler.reset()
    layer = randomized(RMSNorm(**{"normalized_shape": 3, "cast": "before_gain", **options}))
    x, residual = torch.randn(2, 2, 3, 4)
    expected = (layer(x + residual), x + residual)
    assert_near(layer(x, residual=residual), expected)
    with normkit.use_backend("auto"):
        compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
        assert_near(compiled(x, residual=residual), expected)
