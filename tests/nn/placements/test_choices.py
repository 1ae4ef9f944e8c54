"""Combining placements with norms and attentions, and what is refused."""

import copy
import json

import pytest
import torch
from torch import nn

import normkit
from normkit.attention import MultiHeadAttention
from normkit.cli import main
from normkit.errors import InputError, OptionError
from normkit.lab import GPT, Comparison, compare
from normkit.nn import Placement, Residual, placement

TINY = {"steps": 2, "seeds": 1, "blocks": 2, "width": 16, "context": 8, "eval_tokens": 64}
TINY |= {"learning_rates": 0.01, "progress": False}
NO_GAIN = {"crmsnorm", "ms_layernorm", "ms_rmsnorm", "srmsnorm", "fixnorm", "repbn", "prepbn"}
NO_GAIN |= {"polynorm"}


@pytest.mark.slow
@pytest.mark.parametrize("norm", [method.name for method in normkit.methods("token")])
def test_any_token_norm_goes_with_any_placement_that_takes_one(norm):
    x = torch.randn(2, 5, 16)
    for method in normkit.methods("placement"):
        if method.build.fixed_norm is not None:
            continue
        stack = placement(method.name, 16, blocks=1, norm=norm)
        if method.name == "sandwich" and norm in NO_GAIN:
            with pytest.raises(OptionError, match="has no gain that scales"):
                stack.wrap(nn.Linear(16, 16))
            continue
        wrapped = stack.wrap(nn.Linear(16, 16), 1)
        wrapped(x).square().mean().backward()
        assert wrapped.branch.weight.grad.isfinite().all()
        assert type(normkit.create(norm, 16)) in map(type, wrapped.children())


@pytest.mark.slow
def test_compare_crosses_its_lists_and_runs_a_placement_without_a_norm_once(tmp_path):
    settings = {"norms": "rmsnorm,dyt", "placements": "post,hybrid*,ngpt,skipinit,bhyt_block"}
    result = compare(output=tmp_path, **settings, **TINY)
    assert [run["variant"] for run in result.runs] == [
        *(f"{norm}/{place}" for place in ("post", "hybrid_star") for norm in ("rmsnorm", "dyt")),
        *("ngpt", "skipinit", "bhyt_block"),
    ]
    assert len({run["val_loss"] for run in result.runs}) == 7
    assert Comparison.load(tmp_path).to_dict() == result.to_dict()
    assert "unit weight vectors" in (tmp_path / "report.html").read_text("utf-8")
    with pytest.raises(normkit.NormkitError, match="must stay among the variants"):
        compare(output=tmp_path, **settings | {"placements": "post"}, **TINY)


@pytest.mark.slow
def test_the_command_takes_every_causal_attention(tmp_path, monkeypatch):
    names = [method.name for method in normkit.methods("attention") if "causal" in method.traits]
    names += ["softmax:qk_norm=l2", "relu:regularizer=0.1"]
    options = [f"--{k.replace('_', '-')}={v}" for k, v in TINY.items() if k != "progress"]
    choices = ["--norms=rmsnorm", "--placements=peri", f"--attentions={','.join(names)}"]
    monkeypatch.setattr("sys.argv", ["normkit", "compare", *options, *choices, f"-o{tmp_path}"])
    with pytest.raises(SystemExit, match="0"):
        main()
    runs = json.loads((tmp_path / "results.json").read_text("utf-8"))["runs"]
    assert [run["variant"] for run in runs] == [f"rmsnorm/peri/{name}" for name in names]
    assert len({run["val_loss"] for run in runs} - {None}) == len(names)


def test_shared_weights_start_equal_under_other_placements_and_attentions():
    baseline = GPT("srmsnorm", blocks=2, seed=3).state_dict()
    for options in ({"placement": "post"}, {"placement": "hybrid"}, {"attention": "regla"}):
        state = GPT("gatednorm", blocks=2, seed=3, **options).state_dict()
        assert all(torch.equal(state[key], value) for key, value in baseline.items())
    one, other = (GPT(n, placement="deepnorm", seed=3) for n in ("srmsnorm", "gatednorm"))
    assert all(torch.equal(other.state_dict()[k], v) for k, v in one.state_dict().items())


def test_a_users_own_placement_can_be_compared(own_catalogue):
    @normkit.register("after", family="placement")
    class After(Placement):
        def residual(self, branch, position):
            return Residual(branch, branch_norm=self.new_norm(position.kind))

    runs = compare(norms="rmsnorm", placements="pre,after", **TINY).runs
    assert [run["variant"] for run in runs] == ["rmsnorm/pre", "rmsnorm/after"]
    assert runs[0]["val_loss"] != runs[1]["val_loss"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"placements": "prost"}, "Did you mean 'post'"),
        ({"placements": "rmsnorm"}, "placement"),
        ({"placements": "ngpt", "norms": "rsmnorm"}, "Did you mean 'rmsnorm'"),
        ({"placements": "mix:ration=1"}, "Did you mean 'ratio'"),
        ({"placements": "mix:ratio=2"}, "from 0 to 1"),
        ({"placements": "pre:blocks=3"}, "the comparison decides"),
        ({"placements": "sandwich", "norms": "srmsnorm"}, "no gain"),
        ({"placements": "ngpt", "attentions": "nala"}, "its own softmax"),
        ({"placements": "hybrid", "attentions": "softmax:qk_norm=l2"}, "brings qk_norm=qkv"),
        ({"placements": "deepnorm", "attentions": "relation"}, "has no values"),
        ({"attentions": "soft"}, "no causal form"),
        ({"attentions": ""}, "attentions is empty"),
        ({"norms": "post"}, "Give it in placements"),
    ],
)
def test_a_senseless_comparison_is_refused_before_it_starts(settings, message, tmp_path):
    with pytest.raises(normkit.NormkitError, match=message):
        compare(output=tmp_path / "out", **settings, **TINY)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "options", "arguments", "message"),
    [
        ("skipinit", {"norm": "rmsnorm"}, {}, "has no norm"),
        ("bhyt_block", {"norm": "rmsnorm"}, {}, "is made for bhyt"),
        ("bhyt_block", {}, {}, "cannot wrap one alone"),
        ("pre", {"norm": "batchnorm"}, {}, "needs a token norm"),
        ("lns", {"blocks": 4}, {"block": 0}, "1 or more"),
        ("lns", {"blocks": 4}, {"block": 5}, "has blocks=4"),
        ("lns", {"blocks": 4}, {}, "Pass block="),
        ("deepnorm", {}, {}, "Pass blocks="),
        ("pre", {"norm": nn.LayerNorm}, {}, "a function that builds"),
        ("pre", {"norm": lambda kind: None}, {}, "must return a module"),
        ("pre", {}, {"kind": "ffn"}, "kind"),
        ("ngpt", {}, {}, "plain Linear"),
        ("deepnorm", {"blocks": 1}, {"kind": "attention"}, "value_and_output"),
        ("deepnorm", {}, {"kind": "cross_attention"}, "cross_attention=True"),
        ("deepnorm", {"cross_attention": True, "decoder_blocks": 2}, {}, "for each stack"),
    ],
)
def test_a_refused_sublayer_keeps_its_weights(name, options, arguments, message):
    sublayer = nn.Linear(8, 8)
    before = copy.deepcopy(sublayer.state_dict())
    with pytest.raises(OptionError, match=message):
        placement(name, 8, **options).wrap(sublayer, **arguments)
    torch.testing.assert_close(sublayer.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["hybrid", "hybrid_star"])
def test_hybridnorm_refuses_an_attention_without_its_norms(name):
    for attention in (MultiHeadAttention(8), nn.MultiheadAttention(8, 1)):
        with pytest.raises(OptionError, match='qk_norm="qkv"'):
            placement(name, 8).wrap(nn.Sequential(attention), 1, "attention")


def test_deepnorm_refuses_weights_that_it_cannot_start():
    experts = nn.ParameterDict({"up": torch.randn(4, 8, 8)})
    for sublayer in (experts, nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))):
        with pytest.raises(OptionError, match="set them yourself"):
            placement("deepnorm", 8, blocks=2).wrap(sublayer)


@pytest.mark.slow
def test_a_pair_whose_signal_grows_or_fades_gets_a_note():
    settings = TINY | {"blocks": 8, "norms": "rmsnorm,frozennorm,eln", "placements": "deepnorm"}
    grows, fades = compare(**settings).notices
    assert "frozennorm/deepnorm starts with a signal that grows" in grows
    assert "eln/deepnorm starts with a signal that fades" in fades


def test_a_block_with_one_statistic_cannot_lose_its_norms_silently():
    model, tokens = GPT(placement="bhyt_block", blocks=1), torch.randint(256, (2, 8))
    expected = model(tokens)
    with pytest.raises(normkit.NormkitError, match="unchanged"):
        normkit.adapt.replace_gradually(model, "rmsnorm", tokens, steps=2)
    assert torch.equal(model(tokens), expected)
    normkit.swap(model, "rmsnorm")
    with pytest.raises(OptionError, match="Undo that swap"):
        model(tokens)


@pytest.mark.parametrize("sublayer", [nn.Linear(8, 1), nn.GRU(8, 8)])
def test_a_branch_that_would_broadcast_or_returns_a_tuple(sublayer):
    with pytest.raises(InputError, match=r"one tensor of its input's shape, \(3, 8\)"):
        placement("pre", 8).wrap(sublayer)(torch.randn(3, 8))
