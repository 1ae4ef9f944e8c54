"""AdaBN, alpha-BN and source-free adaptation, and the forms that data may take."""

import copy
import math
import pickle

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_near
from support.adapt import (
    WIDTH,
    BatchNormAct,
    FrozenBatchNorm,
    accuracy,
    blobs,
    classifier,
    shifted,
)
from support.rewrite import Wired, ready, snapshot
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import normkit
from normkit import adapt

FOREIGN = [BatchNormAct, FrozenBatchNorm, nn.SyncBatchNorm]


def on_batch_statistics(model, x):
    """Torch's own answer for one large batch, with dropout off."""
    twin = copy.deepcopy(model).eval()
    for module in twin.modules():
        module.training = isinstance(module, nn.BatchNorm1d)
    return twin(x)


@pytest.fixture
def damaged():
    model, (x, labels) = classifier(), blobs()
    assert accuracy(model, x, labels) > 0.95
    assert accuracy(model, shifted(x), labels) < 0.5
    return model, shifted(x), labels


def test_adabn_repairs_a_shifted_domain_and_is_undone(damaged):
    model, x, labels = damaged
    model.train()[0].eval()
    before, random_state = snapshot(model), torch.get_rng_state()
    changes = adapt.adabn(model, x.split(32))
    assert changes.changed == ["1", "4"]
    assert [module.training for module in model][:3] == [False, True, True]
    assert torch.equal(random_state, torch.get_rng_state())
    assert accuracy(copy.deepcopy(model).eval(), x, labels) > 0.95
    model.double().float()  # which replaces the buffers
    changes.undo()
    assert snapshot(model) == before


@pytest.mark.slow
@settings(max_examples=10)
@given(st.lists(st.integers(1, 9), min_size=2, max_size=5))
def test_exact_adabn_equals_one_batch_however_the_data_is_cut(sizes):
    model, x = classifier().double(), 100 + blobs(sum(sizes))[0].double().sort(0).values
    expected = on_batch_statistics(model, x)
    adapt.adabn(model, list(x.split(sizes)), exact=True)
    assert_near(model(x), expected, 1e-7)


@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: x,
        lambda x, y: (x, y),
        lambda x, y: DataLoader(TensorDataset(x, y), batch_size=100),
        lambda x, y: zip(x.split(100), y.split(100), strict=True),
        lambda x, y: ({"input": part, "labels": y} for part in x.split(100)),
        lambda x, y: [[{"input": x}, y]],
    ],
)
def test_data_comes_in_any_form(form):
    model, (x, labels) = nn.Sequential(nn.Dropout(), nn.BatchNorm1d(WIDTH)), blobs()
    adapt.adabn(model, form(x, labels))
    assert_near([model[1].running_var, model[1].running_mean], torch.var_mean(x, 0, correction=0))


@pytest.mark.slow
@pytest.mark.parametrize("norm", FOREIGN)
def test_other_libraries_batchnorms(norm):
    model, x = ready(nn.Sequential(norm(WIDTH))), 3 + 2 * torch.randn(6, WIDTH, 3, 2)
    x = x.contiguous(memory_format=torch.channels_last)
    expected = nn.functional.batch_norm(x, None, None, model[0].weight, model[0].bias, True)
    expected = expected.relu() if norm is BatchNormAct else expected
    changes = adapt.alpha_bn(model, source_weight=0)
    assert_near(model(x), expected, 1e-5)
    assert model(x).is_contiguous(memory_format=torch.channels_last)
    changes.undo()
    adapt.adabn(model.train(), list(x.split(4)))
    assert_near(model.eval()(x), expected, 1e-5)


class Masked(nn.Module):
    def __init__(self, method, passes_mask):
        super().__init__()
        self.norm, self.passes_mask = normkit.create(method, WIDTH), passes_mask

    def forward(self, x, attention_mask=None, real=None):
        return self.norm(x, real) if self.passes_mask else self.norm(x)


@pytest.mark.slow
@pytest.mark.parametrize(
    "method", ["masked_batchnorm", "repbn", "prepbn", "powernorm", "unifiednorm", "onlinenorm"]
)
@pytest.mark.parametrize("key", ["attention_mask", "real"])
def test_our_own_layers_pool_their_real_tokens(method, key):
    model, x = Masked(method, key == "real"), 2 + torch.randn(6, 5, WIDTH)
    mask = torch.arange(5) < torch.tensor([5, 4, 1, 2, 3, 5])[:, None]
    rows, x = x[mask], x.masked_fill(~mask[..., None], 1e4)
    adapt.adabn(model, [{"x": x[part], key: mask[part]} for part in (slice(2), slice(2, 6))])
    holder = getattr(model.norm, "repbn", model.norm)
    if hasattr(holder, "running_mean"):
        assert_near(
            [holder.running_var, holder.running_mean], torch.var_mean(rows, 0, correction=0)
        )
    else:
        rows = nn.functional.rms_norm(rows, (WIDTH,), eps=1e-5) if method == "powernorm" else rows
        assert_near(holder.running_var, rows.square().mean(0), 1e-5)


def with_running_statistics(family):
    names = [m.name for m in normkit.methods(family) if "batch_statistics" in m.traits]
    return [
        name for name in names if "running_" in str(list(normkit.create(name, 32).state_dict()))
    ]


@pytest.mark.slow
@pytest.mark.parametrize("method", with_running_statistics("feature_map"))
def test_our_feature_map_layers_get_their_inputs_statistics(method):
    model, x = nn.Sequential(normkit.create(method, 32)), 2 + 3 * torch.randn(6, 32, 3, 3)
    adapt.adabn(model, list(x.split(4)))
    variance, mean = torch.var_mean(x, (0, 2, 3), correction=0)
    kept = {key: values for key, values in model[0].named_buffers() if "running" in key}
    for key, values in kept.items():
        assert_near(values, {"running_mean": mean, "running_var": variance}[key], 1e-5)


def test_the_old_statistics_can_keep_a_share():
    model, (x, _) = nn.Sequential(nn.BatchNorm1d(WIDTH)), blobs()
    adapt.adabn(model, x, source_weight=0.25)
    assert_near(model[0].running_var, 0.25 + 0.75 * x.var(0, correction=0))


def test_domains_switch_and_are_stored(damaged):
    model, x, labels = damaged
    before, domains = snapshot(model), adapt.Domains(model)
    domains.add("shifted", x)
    assert snapshot(model) == before
    domains.use("shifted")
    assert accuracy(model, x, labels) > 0.95
    stored = safetensors.torch.load(safetensors.torch.save(domains.state_dict()))
    restored = adapt.Domains(fresh := classifier())
    restored.load_state_dict(stored)
    restored.use("shifted")
    assert torch.equal(fresh(x), model(x))
    restored.use("source")
    assert accuracy(fresh, *blobs()) > 0.95
    for call, message in [
        (lambda: domains.use("shiftd"), "Did you mean 'shifted'"),
        (lambda: domains.add("source", x), "name of its own"),
        (lambda: domains.add("bad", x * torch.nan), "inf or NaN"),
        (lambda: adapt.Domains(fresh, where="1").load_state_dict(stored), "differ in '4.running"),
    ]:
        with pytest.raises(normkit.NormkitError, match=message):
            call()
    domains.undo()
    assert snapshot(model) == before
    with pytest.raises(normkit.NormkitError, match="undone"):
        domains.use("shifted")


def test_bad_data_is_named_and_changes_nothing():
    model, (x, labels) = classifier(), blobs()
    before = snapshot(model)
    for data, message in [
        (None, "alpha_bn"),
        (iter([]), "empty"),
        (x[:1], "only one value"),
        ([x, x * torch.inf], "inf or NaN"),
        ([x, x[:, :3]], "fails on the example"),
        ((x, x), "two batches, or an input and its target"),
        (TensorDataset(x, labels), "DataLoader"),
    ]:
        with pytest.raises(normkit.NormkitError, match=message):
            adapt.adabn(model, data)
        assert snapshot(model) == before
    with pytest.raises(normkit.NormkitError, match="keeps no statistics"):
        adapt.adabn(classifier(nn.LayerNorm), x)
    with pytest.raises(normkit.NormkitError, match=r"torch\.nn\.Module"):
        adapt.adabn(x, model)


def test_a_norm_that_the_data_does_not_reach_is_skipped():
    model = Wired(lambda m, x: m.a(x), a=nn.BatchNorm1d(WIDTH), b=nn.BatchNorm1d(WIDTH))
    assert adapt.adabn(model, blobs()[0]).skipped == {"b": "the data does not reach it"}


def test_diagnose_points_at_adabn(damaged):
    model, x, _ = damaged
    calls = {finding.kind: finding.call for finding in normkit.diagnose(model, x).findings}
    assert calls["running_statistics"] == "normkit.adapt.adabn(model, example)"


def test_alpha_bn_is_torchs_batchnorm_at_both_ends():
    x = shifted(blobs(16)[0]).requires_grad_()
    for weight, reference in ((1, classifier()(x)), (0, on_batch_statistics(classifier(), x))):
        adapt.alpha_bn(model := classifier(), source_weight=weight)
        outputs = model(x), reference
        assert_near(*outputs, 1e-5)
        assert_near(*(torch.autograd.grad(y.square().sum(), x)[0] for y in outputs), 1e-4)


@pytest.mark.parametrize(("mix", "deviation"), [("std", 1.5), ("var", 3**0.5)])
def test_alpha_bn_mixes_in_either_mode_and_leaves_padding_out(mix, deviation):
    model, x = nn.Sequential(normkit.create("masked_batchnorm", 1, eps=0.0)), [[1.0], [7.0], [99]]
    adapt.alpha_bn(model, source_weight=0.75, mix=mix)
    with normkit.token_mask(model, [1, 1, 0]):
        assert model(torch.tensor(x))[1].item() == pytest.approx((7 - 1) / deviation)
    assert model[0].running_mean == 0


def test_alpha_bn_and_then_the_core_loss_repair_a_shifted_domain(damaged):
    model, x, labels = damaged
    before = snapshot(model)
    mixed = adapt.alpha_bn(model, source_weight=0.1)
    assert accuracy(model, x, labels) > 0.9
    mixed.undo()
    mixed, frozen = adapt.alpha_bn(model, source_weight=0.6), adapt.train_only_norms(model)
    start, optimizer = (
        accuracy(model, x, labels),
        torch.optim.Adam(normkit.param_groups(model), 0.02),
    )
    for batch in x.repeat(2, 1).split(32):
        adapt.core_loss(model(batch)).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert accuracy(model, x, labels) > start + 0.05
    frozen.undo()
    mixed.undo()
    assert snapshot(model) == before


def test_the_core_loss_sums_the_correlations_between_classes():
    logits = torch.randn(3, 5, 2, 4, dtype=torch.float64)
    rows = logits.softmax(1).movedim(1, -1).flatten(0, 2)
    assert_near(adapt.core_loss(logits), (rows.T @ rows).fill_diagonal_(0).sum())
    with pytest.raises(normkit.NormkitError, match="two or more classes"):
        adapt.core_loss(logits[:, :1])


def test_an_adapted_model_is_copied_and_stored_but_not_rewritten(damaged, tmp_path):
    model, x, _ = damaged
    adapt.adabn(model, x[:50])
    normkit.save(model, tmp_path / "adabn")
    assert torch.equal(normkit.load(tmp_path / "adabn", classifier())(x), model(x))
    changes = adapt.alpha_bn(model, source_weight=0.5, mix="var")
    expected, copies = model(x), [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    normkit.save(model, tmp_path / "alpha")
    with pytest.raises(normkit.NormkitError, match=r"alpha_bn.* is only in the file"):
        normkit.load(tmp_path / "alpha", classifier())
    adapt.alpha_bn(fresh := classifier())
    assert not normkit.fold(model, x).changed
    with pytest.raises(normkit.NormkitError, match="alpha_bn has adapted it already"):
        adapt.adabn(model, x)
    changes.undo()
    for other in (*copies, normkit.load(tmp_path / "alpha", fresh)):
        assert torch.equal(other(x), expected)


def test_one_value_a_channel_is_refused_online():
    adapt.alpha_bn(model := classifier(), source_weight=0)
    with pytest.raises(normkit.NormkitError, match=r"one value of an input of shape \(1, 8\)"):
        model(torch.randn(1, WIDTH))
    assert model(torch.randn(0, WIDTH)).shape == (0, 4)


def test_source_free_adaptation_repairs_a_shifted_domain(damaged):
    model, x, labels = damaged
    before, adaptation = snapshot(model), adapt.source_free_bn(model, steps=8, also="*")
    optimizer = torch.optim.Adam(normkit.param_groups(model), 1e-3)
    with normkit.attach(model, optimizer) as attached:
        for batch in x.split(32):
            (adaptation.entropy_loss(model(batch)) + attached.auxiliary_loss()).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert accuracy(model, x, labels) > 0.95
    with pytest.raises(normkit.NormkitError, match="inf or NaN"):
        adaptation.finish(x * torch.nan)
    assert accuracy(model, x, labels) > 0.95
    adaptation.finish(x)
    assert model.state_dict().keys() == classifier().state_dict().keys()
    assert accuracy(model, x[:1], labels[:1]) == 1
    assert accuracy(model, x, labels) > 0.95
    adaptation.undo()
    assert snapshot(model) == before


def test_source_free_formulas():
    norms = {name: nn.BatchNorm1d(WIDTH) for name in "ab"}
    model, x = ready(Wired(lambda m, x: m.a(x) + m.b(3 + x), **norms)), torch.randn(9, WIDTH)
    adaptation = adapt.source_free_bn(model, steps=4, time_constant=2)
    with pytest.raises(normkit.NormkitError, match="none is attached"):
        adaptation.entropy_loss(x)
    attached = normkit.attach(model, optimizer := torch.optim.SGD(model.parameters()))
    optimizer.step()
    model.a.weight.data += 0.5
    model.b.bias.data -= 2
    share, expected, closeness = math.exp(-1 / 2), 0, []
    for norm, inputs in ((model.a, x), (model.b, 3 + x)):
        (variance, mean), old = torch.var_mean(inputs, 0, correction=0), norm.running_mean
        mixed = mean.lerp(old, share), variance.lerp(norm.running_var, share)
        expected += nn.functional.batch_norm(inputs, *mixed, norm.weight, norm.bias)
        distance = old / (norm.running_var + 1e-5).sqrt() - mean / (variance + 1e-5).sqrt()
        closeness.append(1 / (1 + distance.abs()))
    assert_near(model(x), expected, 1e-5)
    a = 2 * WIDTH * torch.stack(closeness) / sum(closeness).sum()
    assert_near(attached.auxiliary_loss(), 0.5 * (1 + a[0]).sum() + 2 * (1 + a[1]).sum(), 1e-5)
    entropy = torch.distributions.Categorical(logits=x).entropy().mean()
    assert_near(adaptation.entropy_loss(x), 7.5 * entropy, 1e-5)


def test_conditional_layers_get_their_inputs_statistics():
    spade, x = normkit.create("spade", 4, cond_dim=2, hidden_dim=2), 2 + torch.randn(3, 4, 5, 4)
    adapt.adabn(spade, (x, torch.randn(3, 2, 5, 4)))
    assert_near(spade.running_mean, x.mean((0, 2, 3)), 1e-5)
    attentive, real = normkit.create("attentive_batchnorm", 4), torch.rand(3, 4) < 0.7
    adapt.adabn(attentive, (x[:, :, 0], real))
    assert_near(attentive.running_var, x[:, :, 0][real].var(0, correction=0), 1e-5)


def test_domains_refuse_to_switch_norms_that_are_gone(damaged):
    model, x, labels = damaged
    domains = adapt.Domains(model)
    domains.add("shifted", x)
    folding = normkit.fold(model, x)
    with pytest.raises(normkit.NormkitError, match="later rewrite replaced it"):
        domains.use("shifted")
    folding.undo()
    domains.use("shifted")
    assert accuracy(model, x, labels) > 0.95
