"""Training only the norms, and continual learning through them."""

import copy

import pytest
import torch
import transformers
from support import assert_near
from support.adapt import WIDTH, BatchNormAct, accuracy, blobs, classifier, fit, shifted, stack
from support.rewrite import Wired, ready, snapshot
from torch import nn
from torch.utils.checkpoint import checkpoint

import normkit
from normkit import adapt


def test_training_only_the_norms_repairs_scrambled_gains():
    model, data = classifier(nn.LayerNorm), blobs()
    model[4].weight.data.normal_()
    model[4].weight.data[:4] = 0
    assert accuracy(model, *data) < 0.6
    before, changes = snapshot(model), adapt.train_only_norms(model)
    assert changes.notes[0].startswith("32 of 212 parameters")
    assert changes.notes[1].startswith("25.0% of their gains")
    assert accuracy(fit(model, *data), *data) > 0.95
    assert torch.equal(model[0].weight, classifier(nn.LayerNorm)[0].weight)
    changes.undo()
    assert snapshot(model) == before
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_nothing_to_train_is_an_error():
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8, elementwise_affine=False))
    with pytest.raises(normkit.NormkitError, match="has no parameters"):
        adapt.train_only_norms(model)
    with pytest.raises(normkit.NormkitError, match="also="):
        adapt.train_only_norms(model := classifier(), also="head")
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_adab2n_equals_batchnorm_on_samples_repeated_by_their_weights():
    model, x = ready(nn.Sequential(BatchNormAct(WIDTH))).train(), torch.randn(3, WIDTH, 2, 2)
    model[0].drop.eval()
    peer = copy.deepcopy(model)
    adapt.adab2n(model, 3, auxiliary_weight=2.0)
    adapt.end_task(model), adapt.end_task(model)
    model[0].adab2n.task_weight.data = torch.tensor([2.0, 50.0, 2.0]).log()  # task 1 is absent
    attached = normkit.attach(model, torch.optim.SGD(model.parameters()))
    with adapt.task_ids(model, [0, 2, 2]):  # shares of 2 + 1 and 2 + 2
        y = model(x)
    repeated, old = x[[0, 1, 2, 0, 0, 1, 2]], model[0].running_var.clone()
    assert_near(y, peer(repeated)[:3], 1e-5)
    assert_near(model[0].running_mean, peer[0].running_mean, 1e-5)
    variance, mean = torch.var_mean(repeated, (0, 2, 3), correction=0)
    loss = (mean - model[0].running_mean).square().mean() + (variance - old).square().mean()
    assert_near(actual := attached.auxiliary_loss(), 2 * loss, 1e-5)
    actual.backward()
    assert model[0].adab2n.task_weight.grad.ne(0).tolist() == [True, False, True]
    model(x)
    assert attached.auxiliary_loss() == 0  # nothing was replayed


@pytest.mark.slow
def test_adab2n_repairs_the_recency_bias_of_running_statistics():
    (x, labels), scores = blobs(), []
    for kappa in (1.0, 0.0):
        adapt.adab2n(model := classifier().train(), 2, kappa=kappa)
        for _ in range(90):
            model(x)
        adapt.end_task(model)
        with adapt.task_ids(model, [0] * 8 + [1] * 56):
            for _ in range(10):
                model(torch.cat([x[:8], 2 * shifted(x[:56])]))
        scores.append(accuracy(model.eval(), x, labels))
    assert scores[0] < 0.8
    assert scores[1] > 0.95


def test_adab2n_resumes_its_average_and_passes_over_nan(tmp_path):
    models, data = [nn.Sequential(nn.BatchNorm1d(WIDTH)) for _ in "ab"], torch.randn(3, 5, WIDTH)
    for model in models:
        adapt.adab2n(model, 2, kappa=0.0)
    models[0](data[0]), models[0](data[1] * torch.nan), models[0](data[1])
    normkit.save(models[0], tmp_path)
    normkit.load(tmp_path, models[1])(data[2])
    assert_near(models[1][0].running_mean, data.mean((0, 1)), 1e-5)


@pytest.mark.parametrize("method", ["adab2n", "per_task_norms"])
def test_checkpointing_changes_nothing(method):
    results, x = [], torch.randn(6, WIDTH)
    for run in (lambda f, x: f(x), lambda f, x: checkpoint(f, x, use_reentrant=False)):
        model = Wired(lambda m, x, run=run: run(m.inner, x), inner=classifier()[:6]).train()
        torch.manual_seed(0)
        getattr(adapt, method)(model, 2, x)
        adapt.end_task(model)
        attached = normkit.attach(model, torch.optim.SGD(model.parameters()))
        with adapt.task_ids(model, [0, 1, 1, 0, 1, 1]):
            loss = model(x).square().sum() + attached.auxiliary_loss()
        loss.backward()
        results.append(
            [*model.buffers(), *(p.grad for p in model.parameters() if p.grad is not None)]
        )
    torch.testing.assert_close(*results)


@pytest.mark.slow
def test_each_task_is_repaired_and_found_by_its_key_and_none_is_forgotten(tmp_path):
    model, (x, labels) = classifier(nn.LayerNorm), blobs()
    before, inputs = snapshot(model), [x, x + 6 * torch.linspace(-1, 1, WIDTH)]
    assert accuracy(model, inputs[1], labels) < 0.6
    tasks = adapt.per_task_norms(model, 2, x, features="0", scaled_keys=True)
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)  # whose decay would move old rows
    first_tasks_outputs = []
    with normkit.attach(model, optimizer) as attached:
        for task, batch in enumerate(inputs):
            for _ in range(60):
                with adapt.task_ids(model, task):
                    loss = nn.functional.cross_entropy(model(batch), labels)
                optimizer.zero_grad(set_to_none=False)
                (loss + attached.auxiliary_loss()).backward()
                optimizer.step()
            adapt.end_task(model)
            with adapt.task_ids(model, 0):
                first_tasks_outputs.append(model(x))
    assert torch.equal(*first_tasks_outputs)
    mixed = torch.cat(inputs)
    assert (tasks.infer(mixed) == torch.arange(2).repeat_interleave(256)).float().mean() > 0.95
    assert accuracy(model, mixed, labels.repeat(2)) > 0.9

    normkit.save(model, tmp_path)
    with pytest.raises(normkit.NormkitError, match="per_task_norms"):
        normkit.load(tmp_path, fresh := stack(nn.LayerNorm).eval())
    adapt.per_task_norms(fresh, 2, x, features="0", scaled_keys=True)
    expected, twin = model(mixed), copy.deepcopy(model)
    tasks.undo()
    assert snapshot(model) == before
    assert torch.equal(normkit.load(tmp_path, fresh)(mixed), expected)
    assert torch.equal(twin(mixed), expected)


def gemma():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "head_dim": 4, "vocab_size": 20}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.GemmaConfig(num_hidden_layers=1, **sizes, **heads)
    return transformers.GemmaModel(config), torch.randint(20, (4, 5))


@pytest.mark.parametrize(
    "build",
    [
        gemma,
        lambda: (nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), torch.randn(4, 5, 8)),
        lambda: (nn.Sequential(BatchNormAct(WIDTH)), torch.randn(4, WIDTH, 2, 2)),
    ],
)
def test_a_mixed_batch_equals_copies_of_the_model_with_each_tasks_rows(build):
    model, x = build()
    peers = [ready(copy.deepcopy(ready(model))) for _ in range(2)]
    changes, ids = adapt.per_task_norms(model, 2, x).changes, torch.tensor([1, 0, 0, 1])
    state = model.state_dict()
    adapt.end_task(model)
    for task, peer in enumerate(peers):
        for name, tensor in peer.state_dict().items():
            owner, _, key = name.rpartition(".")
            if owner in changes.changed and key in ("weight", "bias"):
                state[f"{owner}.per_task_norms.{key}.{task}"].copy_(tensor)
            else:
                tensor.copy_(state[name])
    with torch.no_grad(), adapt.task_ids(model, ids):
        actual, *expected = (getattr(y := m(x), "last_hidden_state", y) for m in (model, *peers))
    assert_near(actual, torch.stack(expected)[ids, torch.arange(4)], 1e-5)


def test_misused_tasks_are_named():
    model, x = classifier(), torch.randn(3, WIDTH)
    with pytest.raises(normkit.NormkitError, match="knows of no tasks"):
        adapt.end_task(model)
    tasks = adapt.per_task_norms(model, 2, x, keys=False)
    adapt.end_task(model)
    for ids, message in [
        (2, "only tasks 0 to 1"),
        ([0.5], "whole numbers"),
        ([0, 1], r"shape \(2,\), but a norm got shape \(3, 8\)"),
    ]:
        with pytest.raises(normkit.NormkitError, match=message), adapt.task_ids(model, ids):
            model(x)
    adapt.end_task(model)
    for call, message in [
        (lambda: adapt.end_task(model), "All 2 tasks"),
        (lambda: tasks.infer(x), "no keys"),
        (lambda: adapt.per_task_norms(nn.TransformerEncoderLayer(8, 2, 8), 2, x), "batch_first"),
    ]:
        with pytest.raises(normkit.NormkitError, match=message):
            call()
