"""``accelerate`` and ``swap``."""

import copy
import pickle

import pytest
import torch
import transformers
from support import KERNEL_TYPES, assert_near, norms, results
from support.rewrite import PreLN, Wired, ids, ready, snapshot
from torch import nn
from transformers.models.convnext.modeling_convnext import ConvNextLayerNorm
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.mamba2.modeling_mamba2 import Mamba2RMSNormGated
from transformers.models.t5.modeling_t5 import T5LayerNorm

import normkit
from normkit import NormkitError
from normkit._checkpoints.stock import without_records


class BatchNormAct(nn.BatchNorm2d):
    def __init__(self, channels):
        super().__init__(channels)
        self.drop, self.act = nn.Dropout(0.3), nn.ReLU(inplace=True)

    def forward(self, x):
        return self.act(self.drop(super().forward(x)))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [LlamaRMSNorm, GemmaRMSNorm, T5LayerNorm, nn.RMSNorm])
@pytest.mark.parametrize("dtype", KERNEL_TYPES, ids=str)
@pytest.mark.parametrize("parameters", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_accelerate_keeps_values_types_and_gradients(kind, dtype, parameters):
    original = ready(kind(64)).to(parameters)
    norm = copy.deepcopy(original)
    assert normkit.accelerate(norm).changed == [""]
    x, dy = torch.randn(2, 4, 9, 64).to(dtype)
    with normkit.use_backend("cpu"):
        actual, expected = results(norm, x, dy), results(original, x, dy)
    assert [tensor.dtype for tensor in actual] == [tensor.dtype for tensor in expected]
    half = (dtype, parameters) != (torch.float32, torch.float32)
    assert_near(actual, expected, 2**-6 if half else None)


@pytest.mark.parametrize(
    "build",
    [
        lambda: ConvNextLayerNorm(6, data_format="channels_first"),
        lambda: LlamaRMSNorm(6),
        lambda: nn.LayerNorm(6),
        lambda: nn.LayerNorm((5, 6)),
    ],
)
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1), (0, 2, 1, 3)], ids=str)
def test_accelerate_keeps_the_layout_that_callers_may_view(build, order):
    norm = ready(build())
    x = torch.empty_permuted((2, 6, 5, 6), order).normal_()
    expected = norm(x)
    normkit.accelerate(norm)
    with normkit.use_backend("cpu"):
        assert_near(norm(x), expected)
        assert norm(x).stride() == expected.stride()


def test_accelerate_keeps_objects_keys_hooks_and_attributes():
    model, example, calls = ready(PreLN(LlamaRMSNorm)).train(), ids(), []
    norm, parameters, keys = model.norm, list(model.parameters()), list(model.state_dict())
    norm.register_forward_hook(lambda *_: calls.append(1))
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    changes = normkit.accelerate(model, example)
    assert set(changes.details.values()) == {"served by a kernel"}
    assert (model.norm, norm.training, norm.variance_epsilon) == (norm, True, 1e-6)
    assert isinstance(norm, LlamaRMSNorm)
    assert list(model.state_dict()) == keys
    assert all(old is new for old, new in zip(parameters, model.parameters(), strict=True))
    calls.clear()
    before = norm.weight.clone()
    model(example).square().mean().backward()
    optimizer.step()
    assert calls == [1]
    assert not torch.equal(norm.weight, before)


def test_calls_that_were_not_probed_go_to_the_original():
    original, x = ready(Mamba2RMSNormGated(8, 8)), torch.randn(2, 8)
    norm = copy.deepcopy(original)
    assert normkit.accelerate(norm, x).changed == [""]
    assert torch.equal(norm(x, gate=x), original(x, gate=x))
    norm.variance_epsilon = original.variance_epsilon = 0.5
    assert_near(norm(hidden_states=x), original(x))
    assert torch.equal(norm.double()(x.double()), original.double()(x.double()))
    details = normkit.accelerate(nn.Sequential(nn.LayerNorm(8)).double()).details
    assert details == {"0": "served by the formula"}


@pytest.mark.slow
@pytest.mark.parametrize("target", ["seednorm", "gatednorm", "preaffine", "rmsnorm"])
@pytest.mark.parametrize("source", [LlamaRMSNorm, GemmaRMSNorm, nn.RMSNorm])
def test_swaps_that_keep_the_function(source, target):
    model, other = ready(PreLN(lambda dim: source(dim, eps=0.01))), ids(3, 7)
    expected = model(other)
    changes = normkit.swap(model, target, ids())
    assert [site.kind for site in normkit.find(model)] == [target] * 4
    assert changes.max_error < 1e-5
    assert "same function" in changes.notes[0]
    assert_near(model(other), expected)


def test_a_zero_centered_bfloat16_gain_is_widened_and_not_rounded():
    model = nn.Sequential(GemmaRMSNorm(8).bfloat16())
    nn.init.constant_(model[0].weight, 2**-10)
    normkit.swap(model, "seednorm")
    assert model[0].weight.eq(1 + 2**-10).all()
    assert model(torch.randn(2, 8).bfloat16()).dtype == torch.bfloat16


@pytest.mark.slow
@pytest.mark.parametrize(
    "method", [m for m in norms() if not m.further_arguments], ids=lambda method: method.name
)
@pytest.mark.parametrize("channels_first", [False, True])
def test_any_method_goes_into_either_layout_and_trains(method, channels_first):
    layers = (
        (nn.Conv2d(3, 32, 1), nn.BatchNorm2d(32))
        if channels_first
        else (nn.Linear(5, 32), nn.LayerNorm(32))
    )
    model, x = ready(nn.Sequential(*layers, nn.GELU())), torch.randn(2, 3, 4, 5)
    weight, before = model[1].weight, snapshot(model)
    changes = normkit.swap(model, method.name, x)
    assert changes.changed == ["1"]
    assert type(model[1]) is method.build
    if getattr(model[1], "weight", None) is not None and method.name != "scalenorm":
        assert model[1].weight is weight
    assert normkit.swap(model, method.name, x).changed == []
    trainee = pickle.loads(pickle.dumps(model)).train()
    y = trainee(x)
    assert y.is_contiguous()
    y.square().sum().backward()
    assert trainee[0].weight.grad.isfinite().all()
    changes.undo()
    assert snapshot(model) == before


def test_a_token_method_normalizes_the_channels_of_an_image():
    model, x = nn.Sequential(nn.BatchNorm2d(4, affine=False)), torch.randn(2, 4, 4, 4)
    normkit.swap(model, "fixnorm")
    assert_near(model(x), nn.functional.normalize(x, dim=1))
    normkit.swap(model, "instancenorm")  # on top of the first swap's change of layout
    assert_near(model(x), nn.functional.instance_norm(x))


def test_a_new_function_is_said_plainly():
    model = ready(PreLN())
    model.norm.requires_grad_(False)
    changes = normkit.swap(model, "dyt", ids(), alpha_init=0.8)
    assert "needs training" in str(changes)
    assert "post-norm" in str(changes)
    assert changes.max_error > 0.01
    assert model.norm.alpha.item() == pytest.approx(0.8)
    assert not any(parameter.requires_grad for parameter in model.norm.parameters())


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("blocks.*.norm", ["blocks.0.norm", "blocks.1.norm", "blocks.2.norm"]),
        ("blocks.1", ["blocks.1.norm"]),
        ("rmsnorm", ["norm"]),
        ("batchnorm", []),
        (["rmsnorm", "*.0.*"], ["blocks.0.norm", "norm"]),
        (lambda site: site.eps < 1e-6, ["norm"]),
    ],
)
def test_where(where, expected):
    model = PreLN()
    model.norm = nn.RMSNorm(16)
    assert normkit.swap(model, "dyt", where=where).changed == expected


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("target", ["dyt", "rmsnorm"])
@pytest.mark.filterwarnings("ignore:.*nested.tensor")
def test_a_swap_takes_effect_on_torchs_encoder_fast_path(norm_first, target):
    layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True, norm_first=norm_first)
    model, x = ready(nn.TransformerEncoder(layer, 2)), torch.randn(2, 5, 16)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    normkit.swap(model, target)
    for mask in (None, padding):
        expected = model.train()(x, src_key_padding_mask=mask)
        if mask is not None and not norm_first:  # as torch's own Post-LN encoder gives in eval
            expected = expected.masked_fill(mask[..., None], 0)
        with torch.no_grad():
            assert_near(model.eval()(x, src_key_padding_mask=mask), expected)


def test_an_activation_inside_a_norm_stays():
    model, x = ready(nn.Sequential(BatchNormAct(8))), torch.randn(4, 8, 3, 3)
    assert normkit.find(model)[0].activation == "Dropout, ReLU"
    weight, bias = model[0].weight, model[0].bias
    normkit.swap(model, "groupnorm", num_groups=2)
    assert_near(model(x), nn.functional.group_norm(x, 2, weight, bias).relu())
    assert not torch.equal(model.train()(x), model(x))


def test_running_statistics_and_momentum_are_carried():
    model, x = ready(nn.Sequential(nn.BatchNorm2d(8, 1e-2, 0.5))).train(), torch.randn(4, 8, 3, 3)
    original = copy.deepcopy(model)
    assert "same function" in normkit.swap(model, "batchnorm").notes[0]
    assert torch.equal(model(x), original(x))
    state = without_records(model.state_dict())
    torch.testing.assert_close(state, original.state_dict(), rtol=0, atol=0)


def test_groups_that_the_user_chooses_must_divide():
    model = nn.Sequential(nn.BatchNorm2d(64), nn.Conv2d(64, 72, 1), nn.BatchNorm2d(72))
    before = snapshot(model)
    with pytest.raises(NormkitError, match=r"'2'.*72 channels.*32 groups"):
        normkit.swap(model, "groupnorm", num_groups=32)
    assert snapshot(model) == before
    normkit.swap(model, "groupnorm", num_groups=lambda site: site.dim // 8)
    assert (model[0].num_groups, model[2].num_groups) == (8, 9)


def test_hooks_aliases_attributes_and_keyword_calls_survive_a_swap():
    norm, x = ready(LlamaRMSNorm(8)), torch.randn(2, 8)
    model = Wired(lambda m, x: m.a(hidden_states=x) * m.b.variance_epsilon + m.b(x), a=norm, b=norm)
    plain = model(x)
    handle = norm.register_forward_hook(lambda module, args, y: 2 * y)
    assert normkit.swap(model, "seednorm", x).changed == ["a"]
    assert model.a is model.b
    assert_near(model(x), 2 * plain)
    handle.remove()
    assert_near(model(x), plain)


def test_a_users_method_can_be_swapped_in(own_catalogue):
    normkit.register("softsign", lambda dim: nn.Softsign())
    model, x = nn.Sequential(nn.LayerNorm(8)), torch.randn(2, 8)
    assert "needs training" in str(normkit.swap(model, "softsign", x))
    assert torch.equal(model(x), nn.functional.softsign(x))


@pytest.mark.slow
def test_weight_decay_stays_right_in_the_trainer(tmp_path):
    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=50)
    model = transformers.GPT2LMHeadModel(config)
    normkit.swap(model, "seednorm")
    # With a step this small, only decay can move a parameter by a tenth.
    optimizer = torch.optim.AdamW(normkit.param_groups(model, 1e5), lr=1e-6)
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=1, use_cpu=True, save_strategy="no", lr_scheduler_type="constant"
    )
    data = [{"input_ids": row, "labels": row} for row in ids(8, 6)]
    transformers.Trainer(model, arguments, train_dataset=data, optimizers=(optimizer, None)).train()
    norm = model.transformer.h[0].ln_1
    assert_near([norm.weight, norm.alpha], [torch.ones(16), torch.full((16,), 0.9)], 1e-4)


def test_an_mlps_layernorm_can_become_torchs_batchnorm():
    model, x = ready(nn.Sequential(nn.LayerNorm(8))).train(), torch.randn(16, 8)
    expected = nn.functional.batch_norm(x, None, None, model[0].weight, model[0].bias, True)
    normkit.swap(model, nn.BatchNorm1d, x)
    assert_near(model(x), expected, 1e-5)
