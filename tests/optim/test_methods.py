"""What is particular to one optimizer, against peers and the properties that it promises."""

import io

import adamp
import numpy as np
import pytest
import scipy.linalg
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from support.optim import assert_same, build, take_steps, weights
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import normkit
from normkit import optim

sides = st.integers(2, 9)


def direction(kind, gradient, **options):
    weight = torch.zeros_like(gradient)
    weight.grad = gradient
    kind([weight], lr=1.0, scale=1.0, **options).step()
    return -weight


def polar(x):
    return torch.from_numpy(scipy.linalg.polar(x.numpy())[0]) * max(x.shape) ** 0.5


def test_adamp_follows_the_authors_package_and_grows_less_than_adam():
    def train(kind, handover=None):
        torch.manual_seed(0)
        model = nn.Sequential(
            *(nn.Conv1d(3, 6, 2, bias=False), nn.BatchNorm1d(6), nn.Flatten()),  # free by row
            *(nn.Linear(12, 8, bias=False), nn.LayerNorm(8), nn.Linear(8, 2)),  # as a whole; not
        ).double()
        optimizer = kind(model.parameters(), lr=0.1, weight_decay=0.01)
        for step, x in enumerate(torch.randn(20, 8, 3, 3, dtype=torch.float64)):
            if step == 2 and handover:
                saved, optimizer = optimizer.state_dict(), handover(model.parameters())
                optimizer.load_state_dict(saved)
            optimizer.zero_grad()
            (model(x) - x[:, 0, :2]).square().mean().backward()
            optimizer.step()
        return [model[0].weight, model[3].weight, model[5].weight]

    ours, plain = train(adamp.AdamP, handover=optim.AdamP), train(torch.optim.AdamW)
    torch.testing.assert_close(ours, train(adamp.AdamP), rtol=1e-9, atol=1e-10)
    assert ours[0].norm() < 0.9 * plain[0].norm()
    assert ours[1].norm() < 0.9 * plain[1].norm()


@settings(max_examples=20)
@given(sides, sides)
def test_sinkgd_balances_rows_and_columns_whatever_the_rows_scales(rows, columns):
    gradient = torch.rand(rows, columns, dtype=torch.float64) + 0.2
    x = direction(optim.SinkGD, gradient, iterations=40)
    for axis in (0, 1):
        assert (x.square().mean(axis) - 1).abs().max() < 1e-6
    rescaled = gradient * torch.randn(rows, 1).mul(3).exp()
    torch.testing.assert_close(direction(optim.SinkGD, rescaled), direction(optim.SinkGD, gradient))
    gradient[0] = 0
    assert not direction(optim.SinkGD, gradient)[0].any()


@pytest.mark.parametrize("name", ["sinkgd", "multinorm", "swan"])
def test_no_state_is_kept_for_matrices(name):
    parameters = weights()
    take_steps(optimizer := build(name, parameters), parameters, range(2))
    assert [x.dim() for x in optimizer.state] == [1, 0]


@pytest.mark.parametrize("name", ["sinkgd", "swan", "hybrid", "muon", "conda", "gradnormlorp"])
def test_other_groups_take_adamw(name):
    ours, theirs = weights(torch.float64), weights(torch.float64)
    options = {"betas": (0.9, 0.95), "eps": 1e-8}
    if name in ("conda", "gradnormlorp"):  # theirs differs in where it decays and adds eps
        options |= {"weight_decay": 0, "eps": 1e-14}
    own = {"lr": 0.04} if name == "hybrid" else options
    take_steps(build(name, [{"params": ours, "matrix": False}], **own), ours, range(3))
    take_steps(torch.optim.AdamW(theirs, 0.02, **{"weight_decay": 0.1} | options), theirs, range(3))
    torch.testing.assert_close(ours, theirs, rtol=1e-9, atol=1e-9)


def test_muon_is_torchs():
    ours, theirs = weights()[:1], weights()[:1]
    take_steps(torch.optim.Muon(theirs, lr=0.02, adjust_lr_fn="match_rms_adamw"), theirs, range(3))
    assert_same(take_steps(build("muon", ours), ours, range(3)), theirs)


@pytest.mark.parametrize("shape", [(4, 9), (9, 4)])
def test_each_norm_gives_its_steepest_direction(shape):
    x = torch.randn(shape, dtype=torch.float64)
    expected = {
        "spectral": polar(x),
        "max": x.sign(),
        "frobenius": x / x.square().mean().sqrt(),
        "columns": x / x.square().mean(0).sqrt(),
    }
    for norm, value in expected.items():
        torch.testing.assert_close(direction(optim.MultiNorm, x, norms=[norm]), value)
    low_rank = torch.outer(x[:, 0], x[0])
    assert torch.linalg.matrix_rank(direction(optim.MultiNorm, low_rank, norms=["spectral"])) == 1


def test_a_users_own_norm_is_applied_and_survives_a_checkpoint():
    x, file = torch.randn(3, 4), io.BytesIO()
    found = direction(optim.MultiNorm, x, norms=[torch.tanh, torch.Tensor.neg_], iterations=1)
    assert_same(found, -x.tanh())
    optimizer = optim.MultiNorm([x], lr=np.float64(0.1), norms=["rows", lambda x: x / 2])
    torch.save(optimizer.state_dict(), file)
    optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert optimizer.param_groups[0]["norms"][1](4) == 2


def test_a_function_that_measures_and_does_not_normalize_is_refused():
    with pytest.raises(normkit.NormkitError, match=r"x / length\(x\)"):
        direction(optim.MultiNorm, torch.randn(3, 4), norms=[torch.linalg.matrix_norm])


@pytest.mark.parametrize("name", ["sinkgd", "swan"])
def test_distributed_checkpoints_take_whole_matrices_without_state(name):
    model = nn.Linear(3, 4)
    saved, loaded = (build(name, model.parameters()) for _ in range(2))
    take_steps(saved, [*model.parameters()], range(2))
    set_optimizer_state_dict(model, loaded, get_optimizer_state_dict(model, saved))
    assert_same(loaded.state_dict()["state"], saved.state_dict()["state"])


@pytest.mark.parametrize("center", [False, True])
def test_swan_takes_the_polar_factor_of_the_normalized_rows(center):
    gradient = (torch.randn(6, 20, dtype=torch.float64) + 0.5) * torch.randn(6, 1).exp()
    x = gradient - center * gradient.mean(1, keepdim=True)
    expected = polar(x / x.norm(dim=1, keepdim=True))
    torch.testing.assert_close(direction(optim.SWAN, gradient, center=center), expected)
    torch.testing.assert_close(direction(optim.SWAN, gradient.T, center=center), expected.T)


def test_swan_survives_a_gradient_of_low_rank():
    x = direction(optim.SWAN, torch.randn(16, 2) @ torch.randn(2, 32), ns_steps=40)
    assert x.square().mean().item() == pytest.approx(1, rel=1e-5)


def test_a_large_step_has_its_length_in_float32():
    x = direction(optim.MultiNorm, torch.randn(2000, 2000), norms=["frobenius"], iterations=1)
    assert x.double().square().mean().item() == pytest.approx(1, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adamp", "sinkgd", "conda"])
def test_transformers_trainer_trains_and_resumes_bit_for_bit(name, tmp_path):
    def train(checkpoint=None):
        torch.manual_seed(0)
        config = transformers.GPT2Config(
            vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1
        )
        model = transformers.GPT2LMHeadModel(config)
        data = [{"input_ids": x, "labels": x} for x in torch.randint(4, (16, 8))]
        optimizer = build(name, normkit.param_groups(model))
        optim.NormalizeAndProject(optimizer, model.transformer.wpe.weight, every=3)
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=4, save_steps=2, logging_steps=1, use_cpu=True, disable_tqdm=True
        )
        trainer = transformers.Trainer(
            model, arguments, train_dataset=data, optimizers=(optimizer, None)
        )
        trainer.train(resume_from_checkpoint=checkpoint)
        assert trainer.state.log_history[3]["loss"] < trainer.state.log_history[0]["loss"]
        return list(model.parameters())

    assert_same(train(), train(str(tmp_path / "checkpoint-2")))
