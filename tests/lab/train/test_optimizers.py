"""``compare --optimizers``."""

import pytest
import torch

import normkit
from normkit import NormkitError
from normkit.lab import GPT, Comparison, compare

SHAPE = {"blocks": 1, "width": 16, "context": 16}
QUICK = SHAPE | {"batch_size": 4, "eval_tokens": 64, "steps": 2, "seeds": 1, "progress": False}


@pytest.mark.slow
def test_each_optimizer_has_its_own_grid_and_its_state_is_counted(tmp_path):
    result = compare(optimizers="adamw,sinkgd", output=tmp_path, **QUICK)
    for name in ("adamw", "sinkgd"):
        tried = [r["learning_rate"] for r in result.finished if r["variant"] == f"layernorm/{name}"]
        assert set(tried) >= set(normkit.catalog.lookup(name).learning_rates)
    parameters = dict(GPT(**SHAPE).named_parameters())
    hidden = [p for name, p in parameters.items() if "blocks" in name and p.dim() == 2]
    moments = 2 * sum(parameter.nbytes for parameter in parameters.values())
    expected = [moments, moments - 2 * sum(matrix.nbytes for matrix in hidden)]
    counters = 8 * len(parameters)
    assert [run["optimizer_bytes"] for run in result.runs] == pytest.approx(expected, abs=counters)
    assert f"{result.runs[1]['optimizer_bytes']:,}" in str(Comparison.load(tmp_path))


@pytest.mark.slow
def test_every_optimizer_runs():
    names = [method.name for method in normkit.methods("optimizer")]
    result = compare(optimizers=names, learning_rates=0.01, **QUICK)
    assert len({run["val_loss"] for run in result.runs if not run["diverged"]}) == len(names)


def test_a_users_optimizer_gets_the_schedule_and_its_options(own_catalogue):
    steps = []

    @normkit.register("mine", family="optimizer", learning_rates=[0.5])
    class Mine(torch.optim.SGD):
        def __init__(self, params, lr, momentum=0.0):
            super().__init__(params, lr, momentum)

        def step(self):
            steps.append([self.param_groups[0][key] for key in ("lr", "momentum")])

    compare(optimizers="mine:momentum=0.25", **QUICK)
    assert steps[1:3] == [[0.5, 0.25], [pytest.approx(0.05), 0.25]]  # after the dry run


@pytest.mark.parametrize(
    ("optimizers", "message"),
    [
        ("sinkdg", "Did you mean 'sinkgd'"),
        ("rmsnorm", "Unknown optimizer"),
        ("adamp:lr=1", "the comparison decides"),
        ("adamp:delt=1", "Did you mean 'delta'"),
        ("sinkgd:iterations=-1", "iterations"),
    ],
)
def test_a_bad_optimizer_is_refused_before_any_run(optimizers, message, tmp_path):
    with pytest.raises(NormkitError, match=message):
        compare(optimizers=optimizers, output=tmp_path / "out", **QUICK)
    assert not (tmp_path / "out").exists()
