"""Each placement against its formula written out, or against another library's block."""

import math

import pytest
import torch
import transformers
from support import assert_near, randomized
from torch import nn
from torch.nn import functional as F
from transformers.models.gemma2.modeling_gemma2 import Gemma2DecoderLayer, Gemma2RotaryEmbedding
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaRMSNorm

import normkit
from normkit.attention import MultiHeadAttention, rotary
from normkit.lab import GPT
from normkit.nn import placement

DIM = 16


def norm(x):
    return F.layer_norm(x, (DIM,))


class SelfAttention(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.attention = attention

    def forward(self, x):
        return self.attention(x, x, x, need_weights=False)[0]


@pytest.mark.parametrize(
    ("name", "block", "kind", "formula"),
    [
        ("pre", 3, "mlp", lambda x, f: x + f(norm(x))),
        ("tvr", 3, "mlp", lambda x, f: x + f(norm(x))),
        ("post", 3, "mlp", lambda x, f: norm(x + f(x))),
        ("peri", 3, "mlp", lambda x, f: x + norm(f(norm(x)))),
        ("mix", 2, "attention", lambda x, f: norm(x + f(x))),
        ("mix", 3, "attention", lambda x, f: x + f(norm(x))),
        ("hybrid", 1, "attention", lambda x, f: x + f(x)),
        ("hybrid", 1, "mlp", lambda x, f: norm(x) + f(norm(x))),
        ("hybrid_star", 1, "attention", lambda x, f: x + f(norm(x))),
        ("hybrid_star", 1, "mlp", lambda x, f: x + f(norm(x))),
        ("hybrid_star", 2, "attention", lambda x, f: x + f(x)),
        ("hybrid_star", 2, "mlp", lambda x, f: norm(x) + f(norm(x))),
        ("deepnorm", 3, "mlp", lambda x, f: norm(18**0.25 * x + f(x))),
        ("lns", 4, "mlp", lambda x, f: x + f(norm(x) / 2)),
        ("sandwich", 1, "attention", lambda x, f: x + 0.283 / 3 * norm(f(norm(x)))),
        ("sandwich", 9, "mlp", lambda x, f: x + 0.432 / 3 * norm(f(norm(x)))),
        ("skipinit", 3, "mlp", lambda x, f: x),
        ("constant", 3, "mlp", lambda x, f: x + f(x) / 18),
    ],
)
def test_a_sublayer_follows_its_formula(name, block, kind, formula):
    sublayer, x = nn.Linear(DIM, DIM).double(), torch.randn(3, 5, DIM, dtype=torch.float64)
    wrapped = placement(name, DIM, blocks=9).wrap(sublayer, block, kind)
    assert_near(wrapped(x), formula(x, sublayer), 1e-7)  # a gain's start is rounded to float32


def test_which_stacks_end_in_a_norm():
    methods = [method.name for method in normkit.methods("placement")]
    bare = {name for name in methods if type(placement(name, DIM).final_norm()) is nn.Identity}
    assert bare == {"post", "deepnorm", "ngpt", "skipinit", "constant"}
    assert type(placement("peri", DIM).first_norm()) is nn.Identity
    assert isinstance(
        placement("peri", DIM, embedding_norm=True).first_norm(), normkit.nn.LayerNorm
    )


@pytest.mark.parametrize("name", ["pre", "post"])
def test_against_torchs_encoder_layer(name):
    theirs = nn.TransformerEncoderLayer(
        DIM, 2, 32, dropout=0, batch_first=True, norm_first=name == "pre"
    )
    norms = {"attention": randomized(theirs).norm1, "mlp": theirs.norm2}
    mlp = nn.Sequential(theirs.linear1, nn.ReLU(), theirs.linear2)
    ours = placement(name, DIM, norm=norms.get).block(SelfAttention(theirs.self_attn), mlp)
    x = torch.randn(3, 5, DIM)
    assert_near(ours(x), theirs(x))


def test_peri_against_gemma_2():
    config = transformers.Gemma2Config(
        hidden_size=DIM,
        intermediate_size=32,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=8,
        attn_implementation="eager",
    )
    theirs, x = randomized(Gemma2DecoderLayer(config, 0)), torch.randn(2, 5, DIM)
    positions = Gemma2RotaryEmbedding(config)(x, torch.arange(5)[None])
    order = ("input", "post_attention", "pre_feedforward", "post_feedforward")
    norms = (getattr(theirs, f"{name}_layernorm") for name in order)
    expected = theirs(x, position_embeddings=positions)
    theirs.self_attn.register_forward_hook(lambda module, args, output: output[0])
    ours = placement("peri", DIM, norm=lambda kind: next(norms)).block(theirs.self_attn, theirs.mlp)
    assert_near(ours(x, position_embeddings=positions, attention_mask=None), expected)


def test_dropout_acts_after_the_branchs_norm():
    sublayer, x = nn.Linear(DIM, DIM), torch.randn(50, DIM)
    wrapped = placement("peri", DIM, dropout=0.5).wrap(sublayer)
    update, whole = wrapped(x) - x, wrapped.eval()(x) - x
    assert 0.4 < (update == 0).float().mean() < 0.6
    assert_near(update, torch.where(update == 0, 0, 2 * whole))


@pytest.mark.parametrize(
    ("options", "alpha", "beta"),
    [
        ({"blocks": 8}, 2, 64**-0.25),
        ({"blocks": 27, "cross_attention": True}, 3, 324**-0.25),
        ({"blocks": 8, "decoder_blocks": 16}, 1.62, 0.435),
    ],
)
def test_deepnorms_constants(options, alpha, beta):
    stack = placement("deepnorm", DIM, **options)
    assert stack.constants() == pytest.approx((alpha, beta))


def test_deepnorm_shrinks_all_but_queries_and_keys():
    stack, dim = placement("deepnorm", 128, blocks=32), 128  # beta is 1/4
    config = transformers.LlamaConfig(hidden_size=dim, num_attention_heads=2)
    ours, torchs = MultiHeadAttention(dim, 2), nn.MultiheadAttention(dim, 2)
    llama, mlp = LlamaAttention(config, 0), nn.Linear(dim, 3 * dim)
    for attention in (ours, SelfAttention(torchs), llama):
        stack.wrap(attention, kind="attention")
    convolution = nn.Conv1d(dim, dim, 1)
    stack.wrap(nn.Sequential(mlp, convolution))
    square, fused = math.sqrt(1 / dim), math.sqrt(1 / (2 * dim))
    expected = [
        *zip(ours.qkv.weight.chunk(3), (fused, fused, fused / 4), strict=True),
        *zip(torchs.in_proj_weight.chunk(3), (fused, fused, fused / 4), strict=True),
        *((layer.weight, square) for layer in (llama.q_proj, llama.k_proj)),
        *((layer.weight, square / 4) for layer in (llama.v_proj, llama.o_proj)),
        *((layer.weight, square / 4) for layer in (ours.output, torchs.out_proj)),
        (mlp.weight, fused / 4),
        (convolution.weight, square / 4),
    ]
    for weight, deviation in expected:
        assert weight.std().item() == pytest.approx(deviation, rel=0.03)
    assert not mlp.bias.any()


@pytest.mark.parametrize("name", ["scalenorm", "gatednorm", "seednorm", "unifiednorm", "dyt"])
def test_the_sandwich_scales_any_gain_once(name):
    wrapped, x = (
        placement("sandwich", DIM, blocks=1, norm=name).wrap(nn.Identity()),
        torch.randn(5, DIM),
    )
    wrapped.reset_parameters()
    fresh = normkit.create(name, DIM).eval()
    fresh.weight.data *= 0.432
    shared = {k: v for k, v in wrapped.branch_norm.state_dict().items() if v.dim() == 2}
    fresh.load_state_dict(shared, strict=False)
    assert_near(wrapped.branch_norm.eval()(x), fresh(x))


def test_the_sandwich_with_a_zero_centred_gain_and_tiny_init():
    def build(kind):
        return normkit.create("rmsnorm", DIM, zero_centered=True)

    wrapped = placement("sandwich", DIM, blocks=1, norm=build).wrap(nn.Identity())
    assert_near(wrapped.branch_norm.weight, torch.full((DIM,), 0.432 - 1))
    llamas = placement("sandwich", DIM, blocks=1, norm=lambda kind: LlamaRMSNorm(DIM))
    assert_near(llamas.wrap(nn.Identity()).branch_norm.weight, torch.full((DIM,), 0.432))
    model = GPT(placement="sandwich:tiny_init=true", blocks=2)
    assert model.embedding.weight.std().item() == pytest.approx(0.5, rel=0.03)
    assert model.blocks[1].mlp.branch.output.weight.std().item() == pytest.approx(1 / 16, rel=0.03)


def test_skipinit_first_moves_its_scale_alone():
    wrapped = placement("skipinit", DIM).wrap(nn.Linear(DIM, DIM))
    wrapped(torch.randn(4, DIM)).square().sum().backward()
    assert [name for name, p in wrapped.named_parameters() if p.grad.any()] == ["branch_scale"]


@pytest.mark.parametrize("with_gain", [False, True])
def test_bhyt_with_one_statistic(with_gain):
    attention, mlp = MultiHeadAttention(DIM, 4, num_kv_heads=2), nn.Linear(DIM, DIM)
    stack = placement("bhyt_block", DIM, length=2, with_gain=with_gain)
    block = randomized(stack.block(nn.Sequential(attention).double(), mlp.double()))
    first, second = block.attention.norm, block.mlp.norm
    x = (0.1 * torch.randn(3, 5, DIM, dtype=torch.float64)).requires_grad_()

    def bhyt(layer, x, m):
        return layer.weight * torch.tanh(layer.lam * x / (10 * torch.sqrt(m + 1e-6)))

    values = attention.qkv.weight[-8:].view(2, 4, DIM).repeat_interleave(2, 0).flatten(0, 1)
    c = torch.linalg.matrix_norm(attention.output.weight @ values) ** 2 / (2 * DIM)
    c = c * first.weight.square().mean() if with_gain else c
    m = x.square().mean(-1, keepdim=True)
    h = x + attention(bhyt(first, x, m))
    expected = h + mlp(bhyt(second, h, m + (c * (first.lam / 10) ** 2).detach()))
    inputs, y = [x, *block.parameters()], block(x)
    assert_near(y, expected)
    gradients = [torch.autograd.grad(out.square().sum(), inputs) for out in (y, expected)]
    assert_near(*gradients, 1e-10)


def test_ngpt_written_out():
    model = randomized(GPT(placement="ngpt", blocks=1, width=DIM, heads=2)).double()
    state, tokens, root = model.state_dict(), torch.randint(256, (2, 7)), math.sqrt(DIM)

    def unit(x):
        return x / x.norm(dim=-1, keepdim=True)

    def step(h, update, name):
        alpha = (state[f"blocks.0.{name}.alpha.weight"] * 0.05 * root).abs()
        return unit(unit(h) + alpha * (unit(update) - unit(h)))

    def weight(name):
        sublayer, _, part = name.partition(".")
        return state[f"blocks.0.{sublayer}.branch.{part}.weight"]

    h = state["embedding.weight"][tokens]
    q, k, v = (h @ weight("attention.qkv").T).view(2, 7, 3, 2, 8).unbind(2)
    turn, s_qk = rotary.rotary_tables(7, 8, h), weight("attention.qk_scale") * root
    q, k = (s_qk * unit(rotary.rotate(part, turn)) for part in (q, k))
    scores = torch.einsum("bihd,bjhd->bhij", q, k) * math.sqrt(8)
    weights = (scores + torch.full((7, 7), -math.inf).triu(1)).softmax(-1)
    mixed = torch.einsum("bhij,bjhd->bihd", weights, v).flatten(2)
    h = step(h, mixed @ weight("attention.output").T, "attention")
    u, v = (weight("mlp.scale") * root * (h @ weight("mlp.hidden").T)).chunk(2, -1)
    h = step(h, (u * F.silu(v)) @ weight("mlp.output").T, "mlp")
    expected = state["head.scale.weight"] * root * (h @ state["head.rows.weight"].T)
    assert_near(model(tokens), expected)
