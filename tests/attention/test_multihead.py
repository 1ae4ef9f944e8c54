"""The layer, for every attention in the catalogue."""

import copy
import math
import pickle

import pytest
import torch
from support import assert_near, randomized, run_python
from support.attention import padding
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import normkit
from normkit import NormkitError, attention
from normkit.attention import MultiHeadAttention, State, rotary_tables
from normkit.attention.rotary import rotate

DIM, HEADS = 24, 4
EXTRAS = {
    "nala": {"kernel_size": 3},
    "simplified_linear": {"kernel_size": 3},
    "soft": {"kernel_size": 3, "landmarks": 4},
    "softmax": {"qk_norm": "qkv"},
}


def for_attentions(*traits):
    names = [method.name for method in normkit.methods("attention") if method.traits >= {*traits}]
    return pytest.mark.parametrize("name", names)


def build(name, **options):
    options = {"num_heads": HEADS, "num_kv_heads": 2, **EXTRAS.get(name, {}), **options}
    return randomized(normkit.create(name, DIM, dtype=torch.float64, **options)).eval()


def tokens(length):
    return torch.randn(2, length, DIM, dtype=torch.float64)


def run(layer, x, mask=None, state=None):
    rotation = rotary_tables(x.size(-2), DIM // HEADS, x, state.position if state else 0)
    return layer(x, mask, rotation=rotation, state=state)


@for_attentions()
def test_every_parameter_learns_and_copies_agree(name):
    layer, x = build(name), tokens(9)
    y = run(layer, x)
    assert all(g.any() for g in torch.autograd.grad(y.square().sum(), list(layer.parameters())))
    reloaded = build(name)
    reloaded.load_state_dict(layer.state_dict())
    for twin in (reloaded, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(run(twin, x), y)
    assert_near(run(layer, x[0]), y[0])


@for_attentions("causal")
def test_decoding_equals_one_pass(name):
    layer, x, mask, state = build(name, is_causal=True), tokens(11), padding(11), State()
    spans = [slice(0, 5), *(slice(i, i + 1) for i in range(5, 11))]
    steps = [run(layer, x[:, span], mask[..., span], state) for span in spans]
    assert_near(torch.cat(steps, 1), run(layer, x, mask), 1e-9)


@for_attentions("causal")
def test_training_sees_neither_the_future_nor_the_rest_of_the_batch(name):
    layer, x = build(name, is_causal=True).train(), tokens(10)
    changed = 20 * tokens(10)
    changed[0, :6] = x[0, :6]
    assert torch.equal(run(copy.deepcopy(layer), changed)[0, :6], run(layer, x)[0, :6])


@for_attentions()
def test_padding_on_either_side_changes_no_real_token(name):
    layer, x = build(name), tokens(7)
    padded, mask = F.pad(x, (0, 0, 3, 2), value=50), F.pad(torch.ones(7, dtype=torch.bool), (3, 2))
    assert_near(layer(padded, mask)[:, 3:-2], layer(x), 1e-9)


@for_attentions()
def test_autocast_and_half_parameters(name):
    layer, x = build(name), tokens(9)
    expected = run(layer, x)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = run(layer.float(), x.float())
    half = run(layer.half(), x.half())
    assert (mixed.dtype, half.dtype) == (torch.bfloat16, torch.float16)
    # The projections are rounded, and a sharp attention magnifies that.
    assert_near(mixed, expected, 0.06)
    assert_near(half, expected, 0.01)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["softmax", "nala", "regla", "log_normal"])
def test_compiles_as_one_graph(name):
    torch.compiler.reset()
    layer, x, mask = build(name, is_causal=True), tokens(6), padding(6)
    compiled = torch.compile(copy.deepcopy(layer), backend="eager", fullgraph=True)
    assert_near(compiled(x, torch.where(mask, 0, -math.inf)), layer(x, mask))


def test_plain_softmax_is_torchs_layer():
    theirs = randomized(nn.MultiheadAttention(DIM, HEADS, batch_first=True)).double()
    ours, x = MultiHeadAttention(DIM, HEADS, is_causal=True).double(), tokens(7)
    names = ["qkv.weight", "qkv.bias", "output.weight", "output.bias"]
    ours.load_state_dict(dict(zip(names, theirs.parameters(), strict=True)))
    assert_near(ours(x), theirs(x, x, x, attn_mask=torch.ones(7, 7).triu(1).bool())[0])


@pytest.mark.parametrize("kind", ["l2", "qkv"])
def test_cosine_and_qkv_norms_equal_their_formulas(kind):
    layer, x = build("softmax", qk_norm=kind, num_kv_heads=HEADS), tokens(7)
    norms, parts = layer.qk_norm, layer.qkv(x).view(2, 7, 3, HEADS, -1).unbind(2)
    if kind == "l2":
        q, k, v = F.normalize(parts[0], dim=-1), F.normalize(parts[1], dim=-1), parts[2]
    else:
        gains = norms.query.weight, norms.key.weight, norms.value.weight
        q, k, v = (F.rms_norm(p, [6], g, 1e-5) for p, g in zip(parts, gains, strict=True))
    q, k = (rotate(part, rotary_tables(7, 6, x)) for part in (q, k))
    scale = norms.query.weight if kind == "l2" else 6**-0.5
    weights = (scale * torch.einsum("bihd,bjhd->bhij", q, k)).softmax(-1)
    assert_near(run(layer, x), layer.output(torch.einsum("bhij,bjhd->bihd", weights, v).flatten(2)))


def test_the_cosine_scale_starts_from_the_typical_length():
    layer = MultiHeadAttention(8, qk_norm="l2", typical_length=9)
    assert layer.qk_norm.query.weight.item() == pytest.approx(math.log2(72))


@pytest.mark.parametrize("name", ["softmax", "nala"])
def test_rotation_is_relative(name):
    layer, x = build(name), tokens(7)
    assert_near(layer(x, rotation=rotary_tables(7, 6, x, offset=40)), run(layer, x), 1e-9)
    assert not torch.allclose(layer(x), run(layer, x))


def test_galerkin_layer_starts_as_its_function():
    layer, x = MultiHeadAttention(DIM, HEADS, "galerkin").double(), tokens(7)
    heads = layer.qkv(x).view(2, 7, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
    expected = attention.galerkin_attention(*heads).transpose(1, 2).flatten(2)
    assert_near(layer(x), layer.output(expected))


def test_convolution_over_a_grid():
    layer, x = build("simplified_linear", num_kv_heads=HEADS, grid=(2, 5)), tokens(10)
    plain = build("simplified_linear", num_kv_heads=HEADS, kernel_size=None)
    plain.load_state_dict(layer.state_dict(), strict=False)
    image = layer.qkv(x)[..., -DIM:].view(2, 2, 5, DIM).permute(0, 3, 1, 2)
    local = layer.core.convolution.conv(image).permute(0, 2, 3, 1).reshape(x.shape)
    assert_near(layer(x), plain(x) + local @ layer.output.weight.T)


@pytest.mark.parametrize("length", [3, 10])
def test_soft_pools_its_landmarks_as_torch_does(length):
    layer, x = build("soft", num_kv_heads=HEADS, kernel_size=None), tokens(length)
    q, v = layer.qkv(x).view(2, length, 2, HEADS, -1).permute(2, 0, 3, 1, 4)
    y = attention.soft_attention(q, layer.core.sampler(F.adaptive_avg_pool2d(q, (4, 6))), v)
    assert_near(layer(x), layer.output(y.transpose(1, 2).flatten(2)), 1e-10)


def test_log_normal_tracks_the_deviations_of_real_tokens():
    layer, x, mask = build("log_normal", num_kv_heads=HEADS).train(), tokens(9), padding(9)
    q, k, _ = layer.qkv(x[mask.flatten(1)]).chunk(3, -1)
    layer(x, mask)
    layer(x * math.inf)
    layer.eval()(5 * x)
    assert_near(layer.core.running_std, 0.9 + 0.1 * torch.stack([q.std(), k.std()]))


@pytest.mark.parametrize("reentrant", [True, False])
def test_log_normal_under_activation_checkpointing(reentrant):
    layer, x = build("log_normal").train(), tokens(9).requires_grad_()
    twin = copy.deepcopy(layer)
    sum(layer(size * x).sum() for size in (1, 3)).backward()  # two calls to one backward
    sum(checkpoint(twin, size * x, use_reentrant=reentrant).sum() for size in (1, 3)).backward()
    assert_near(twin.qkv.weight.grad, layer.qkv.weight.grad)
    assert torch.equal(twin.core.running_std, layer.core.running_std)


def test_a_users_attention_is_listed_hosted_and_checked(own_catalogue):
    @attention.register("mean", traits={"bidirectional"})
    def mean(query, key, value, attn_mask=None, is_causal=False, *, gain=1.0):
        """Ignore the scores."""
        return gain * value.mean(-2, keepdim=True).expand_as(value)

    assert normkit.catalog.lookup("mean").summary == "Ignore the scores."
    layer, x = normkit.create("mean", DIM, num_heads=2, gain=3).double(), tokens(5)
    assert_near(layer(x)[:, 0], layer.output(3 * layer.qkv(x)[..., -DIM:].mean(1)))
    with pytest.raises(NormkitError, match="Did you mean 'gain'"):
        MultiHeadAttention(DIM, 2, "mean", gains=3)


@pytest.mark.slow
def test_the_catalogue_loads_attentions_after_the_norms_that_they_use():
    assert run_python("import normkit; print(normkit.create('nala', 8).attention)") == "nala\n"


@pytest.mark.slow
@for_attentions()
def test_find_reports_the_norms_inside_and_no_attention(name):
    model, x = nn.Sequential(nn.LayerNorm(DIM), build(name)).float(), tokens(5).float()
    inside = [n for n, m in model.named_modules() if type(m).__module__.startswith("normkit.nn")]
    assert [site.name for site in normkit.find(model, x)] == ["0", *inside]


@pytest.mark.parametrize("name", ["softmax", "nala"])
def test_a_norm_folds_into_the_projections(name):
    model = nn.Sequential(randomized(nn.LayerNorm(DIM)), build(name)).float().eval()
    x, other = tokens(5).float(), tokens(8).float()
    before = model(other)
    assert "0" in normkit.fold(model, x, keep_features=False).changed
    assert_near(model(other), before, 1e-4)


def share_a_state():
    state = State()
    for layer in [build("nala", is_causal=True), build("nala", is_causal=True)]:
        layer(tokens(2), state=state)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MultiHeadAttention(8, 2, "nalla"), "Did you mean 'nala'"),
        (lambda: MultiHeadAttention(8, 2, "rmsnorm"), "Unknown attention"),
        (lambda: MultiHeadAttention(8, 3), "must divide"),
        (lambda: build("nala", scale=2.0), "Unknown nala option 'scale'"),
        (lambda: build("transnormer", theta=1.0), "Unknown transnormer option 'theta'"),
        (lambda: build("soft", is_causal=True), "no causal form. These do: fourier"),
        (lambda: build("regla", is_causal=False), "no bidirectional form"),
        (lambda: build("softmax", qk_norm="heads"), "Did you mean 'head'"),
        (lambda: build("relation", qk_norm="qkv"), "has no values"),
        (lambda: build("nala", grid=(2, 2), is_causal=True), "not causal"),
        (lambda: build("nala", grid=(2, 2))(tokens(5)), "got 5 tokens"),
        (lambda: build("nala")(tokens(5), torch.ones(5, 5).tril().bool()), "is_causal=True"),
        (lambda: build("soft")(tokens(5), state=State()), "is_causal=True"),
        (lambda: build("softmax")(torch.ones(2, 5, 7)), "built for"),
        (lambda: build("relu")(tokens(5), rotation=rotary_tables(1, 6, tokens(1))), "rotation"),
        (share_a_state, "a State of its own"),
        (lambda: normkit.swap(nn.Sequential(nn.LayerNorm(8)), "nala"), "swap replaces norms"),
    ],
)
def test_mistakes_name_their_fix(call, message):
    with pytest.raises(NormkitError, match=message):
        call()
