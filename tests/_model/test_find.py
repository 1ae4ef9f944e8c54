"""Recognizing norms, and refusing to be fooled, on the libraries' real classes."""

import importlib

import pytest
import torch
from support import norms
from support.rewrite import PreLN, Wired, ids, ready, snapshot
from torch import nn
from torch.jit._script import script  # torch 2.16 no longer exports it
from torch.nn import functional as F

import normkit


def library(path):
    model, _, name = path.partition(".")
    return getattr(importlib.import_module(f"transformers.models.{model}.modeling_{model}"), name)


def diffusers(path):
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(f"diffusers.models.{module}"), name)


def the_site(norm, example=None):
    (site,) = normkit.find(nn.Sequential(norm), example)
    return site


class Custom(nn.Module):
    """A class whose name and attributes tell nothing."""

    def __init__(self, function, vectors=1):
        super().__init__()
        self.function = function
        self.vectors = nn.ParameterList(torch.ones(12) for _ in range(vectors))
        self.anchor = nn.Parameter(torch.ones(12))

    def forward(self, x):
        return self.function(x, self.anchor, *self.vectors)


def rms(x, eps=1e-6):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda: nn.LayerNorm(12, 1e-12), {"kind": "layernorm", "eps": 1e-12, "bias": "bias"}),
        (lambda: nn.LayerNorm((3, 4)), {"kind": "layernorm", "shape": (3, 4)}),
        (lambda: nn.LayerNorm(12, elementwise_affine=False), {"kind": "layernorm", "gain": None}),
        (lambda: nn.RMSNorm(12), {"kind": "rmsnorm", "eps": 2**-23, "cast": "after_gain"}),
        (lambda: nn.BatchNorm1d(12), {"kind": "batchnorm", "frozen": False}),
        (lambda: nn.BatchNorm3d(12, 1e-3, affine=False), {"kind": "batchnorm", "eps": 1e-3}),
        (lambda: nn.SyncBatchNorm(12), {"kind": "batchnorm"}),
        (lambda: nn.BatchNorm2d(12, track_running_stats=False), {"running": None, "axis": 1}),
        (lambda: nn.GroupNorm(3, 12), {"kind": "groupnorm", "groups": 3}),
        (lambda: nn.GroupNorm(1, 12), {"kind": "groupnorm", "groups": 1}),
        (lambda: nn.InstanceNorm2d(12), {"kind": "instancenorm"}),
        (
            lambda: nn.InstanceNorm1d(12, affine=True, track_running_stats=True),
            {"kind": "instancenorm", "running": ("running_mean", "running_var")},
        ),
        (lambda: library("llama.LlamaRMSNorm")(12, 3e-5), {"cast": "before_gain", "eps": 3e-5}),
        (lambda: library("olmo2.Olmo2RMSNorm")(12), {"cast": "after_gain", "zero_centered": False}),
        (lambda: library("gemma.GemmaRMSNorm")(12), {"kind": "rmsnorm", "zero_centered": True}),
        (lambda: library("t5.T5LayerNorm")(12), {"kind": "rmsnorm"}),
        (lambda: library("nemotron.NemotronLayerNorm1P")(12), {"zero_centered": True}),
        (lambda: library("olmo.OlmoLayerNorm")(12), {"kind": "layernorm", "eps": 1e-5}),
        (lambda: library("falcon_mamba.FalconMambaWeightlessRMSNorm")(12), {"gain": None}),
        (lambda: library("detr.DetrFrozenBatchNorm2d")(12), {"frozen": True, "eps": 1e-5}),
        (
            lambda: library("convnext.ConvNextLayerNorm")(12, data_format="channels_first"),
            {"kind": "layernorm", "axis": 1, "layout": "channels innermost"},
        ),
        (lambda: diffusers("normalization.RMSNorm")(12, 1e-6, bias=True), {"bias": "bias"}),
        (
            lambda: Custom(lambda x, b, w: F.silu(rms(x) * (w + 1) + b)),
            {"gain": "vectors.0", "bias": "anchor", "zero_centered": True, "activation": "silu"},
        ),
        (lambda: Custom(lambda x, w: rms(x, 3.3e-4) * w, 0), {"kind": "rmsnorm", "eps": 3.3e-4}),
        (lambda: normkit.nn.RMSNorm(12, axis=1, zero_centered=True), {"axis": 1, "eps": 1e-6}),
    ],
)
def test_what_a_norm_computes(build, expected):
    site = the_site(build())
    assert (site.reason, site.dim) == ("", 12)
    assert {name: getattr(site.behaviour, name) for name in expected} == expected


def test_output_types_are_measured():
    mixed = (torch.bfloat16, torch.float32, None)
    names = ("llama.LlamaRMSNorm", "olmo2.Olmo2RMSNorm")
    types = [the_site(library(name)(12)).behaviour.rounding[mixed].output for name in names]
    assert types == [torch.float32, torch.bfloat16]


@pytest.mark.slow
@pytest.mark.parametrize("method", norms(), ids=lambda method: method.name)
def test_every_catalogue_layer_is_its_own_kind(method):
    site = the_site(normkit.create(method.name, 64))
    assert (site.kind, site.dim) == (method.name, 64)


class LookAlikeNorm(Custom):
    pass


class CountingNorm(nn.LayerNorm):
    def __init__(self):
        super().__init__(12)
        self.register_buffer("calls", torch.zeros((), dtype=torch.long))

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


class MoodyNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x) * (2 if self.training else 1)


class RankNorm(nn.LayerNorm):
    def forward(self, x):
        axis = 1 if x.dim() > 3 else -1
        return super().forward(x.movedim(axis, -1)).movedim(-1, axis)


def look_alike(function):
    return lambda: LookAlikeNorm(function, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (look_alike(lambda x, w: rms(x * w)), "not a known statistic"),
        (look_alike(lambda x, w: w * x / (x.var(-1, True, True) + 1e-6).sqrt()), "not a known"),
        (look_alike(lambda x, w: w * x / (x.square().mean(-1, True).sqrt() + 1e-8)), "outside"),
        (look_alike(lambda x, w: w * F.normalize(x, dim=-1) * 12**0.5), "floor"),
        (look_alike(lambda x, w: w.abs() * rms(x)), "negative"),
        (look_alike(lambda x, w: w * rms(x).clamp(-3, 3)), "not a known statistic"),
        (look_alike(lambda x, w: w * rms(x) * (1 + (x.dim() == 4))), "rank"),
        (look_alike(lambda x, w: w * rms(x.unflatten(-1, (2, 6))).flatten(-2)), "not a known"),
        (look_alike(lambda x, w: (rms(x), w)), "same shape"),
        (look_alike(lambda x, w: w * x), "not a known statistic"),
        (lambda: Custom(lambda x, w: rms(x * w), 0), "not a known statistic"),
        (look_alike(lambda x, w: w * x * (rms(x) / x).detach()), "gradient"),
        (lambda: RankNorm(12), "depends on the rank"),
        (CountingNorm, "its own state"),
        (lambda: MoodyNorm(12), "in training"),
        (lambda: library("mamba2.Mamba2RMSNormGated")(12, 12), "also takes gate"),
        (lambda: library("chameleon.ChameleonLayerNorm")((3, 4)), "not a known statistic"),
        (lambda: library("convnextv2.ConvNextV2GRN")(12), "not a known statistic"),
        (lambda: library("mobilebert.NoNorm")(12), "not a known statistic"),
        (lambda: diffusers("autoencoders.autoencoder_kl_wan.WanRMS_norm")(12), "floor"),
        (nn.LazyBatchNorm1d, "lazy"),
        (lambda: script(nn.LayerNorm(12)), "TorchScript"),
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_look_alike_is_unknown_with_the_reason(build, reason):
    site = the_site(build())
    assert site.kind == "unknown"
    assert reason in site.reason


def test_real_calls_decide_about_an_optional_argument():
    gated, x = library("mamba2.Mamba2RMSNormGated"), torch.randn(2, 3, 12)
    model = Wired(
        lambda m, x: m.plain(x, None) + m.gated(x, x), plain=gated(12, 12), gated=gated(12, 12)
    )
    assert [site.kind for site in normkit.find(model, x)] == ["rmsnorm", "unknown"]


def test_ordinary_layers_are_not_norms():
    class Squash(nn.Module):
        def forward(self, x):
            return x.tanh()

    class Normal(nn.Module):
        def forward(self, x):
            return x.softmax(-1)

    assert normkit.find(nn.Sequential(Squash(), Normal(), nn.PReLU(8), nn.Linear(8, 1))) == []


def test_a_nested_or_shared_norm_counts_once():
    shared = nn.LayerNorm(12)
    adaptive = diffusers("normalization.AdaLayerNormContinuous")(12, 4, elementwise_affine=False)
    model = nn.ModuleDict({"a": shared, "b": shared, "adaptive": adaptive})
    assert [site.name for site in normkit.find(model)] == ["a", "adaptive.norm"]


def test_an_example_tells_a_weightless_norms_width():
    weightless = library("nanochat.NanoChatRMSNorm")()
    assert the_site(weightless).dim is None
    assert the_site(weightless, torch.randn(2, 3, 40)).dim == 40


def test_functional_calls_are_reported_and_skipped():
    def wiring(model, x):
        weight = F.batch_norm(model.linear.weight[None], None, None, training=True)[0]
        return F.rms_norm(F.layer_norm(x, [8], None, None, 1e-3) @ weight, [8], eps=1e-4)

    model, x = Wired(wiring, linear=nn.Linear(8, 8)), torch.randn(2, 8)
    assert normkit.find(model) == []
    found = [(site.name, site.kind, site.dim, site.eps) for site in normkit.find(model, x)]
    assert found == [("layer_norm()", "layernorm", 8, 1e-3), ("rms_norm()", "rmsnorm", 8, 1e-4)]
    assert "function call" in normkit.accelerate(model, x).skipped["layer_norm()"]
    assert list(normkit.swap(model, "dyt", x, where="rms_norm()").skipped) == ["rms_norm()"]


def test_find_leaves_no_trace_and_prints_a_table():
    model = ready(PreLN(dropout=0.5)).train()
    model.blocks[0].norm = nn.BatchNorm1d(5)
    example, before, state = ids(), snapshot(model), torch.get_rng_state()
    with torch.inference_mode():
        sites = normkit.find(model, example)
    assert snapshot(model) == before
    assert torch.equal(torch.get_rng_state(), state)
    assert "blocks.0.norm  batchnorm" in str(sites)


def test_a_model_on_the_meta_device():
    with torch.device("meta"):
        assert [site.kind for site in normkit.find(PreLN())] == ["layernorm"] * 4
