"""The diagnostic curves of a comparison."""

import pytest
import torch
from torch import nn

import normkit
from normkit.lab import Comparison, compare
from normkit.lab.train import signals
from normkit.lab.train.history import Score
from normkit.lab.train.trainer import Trainer

pytestmark = pytest.mark.signals

SHAPE = {"blocks": 2, "width": 16, "context": 16, "batch_size": 8, "eval_tokens": 128}
QUICK = SHAPE | {"steps": 4, "seeds": 1, "learning_rates": 0.01, "progress": False}


def test_the_curves_are_those_of_the_trained_model_on_its_last_batch(monkeypatch, tmp_path):
    steps, real = [], Trainer.step

    def step(trainer, model, *rest):
        steps.append((model, rest[-1].inputs, real(trainer, model, *rest)[1]))
        return 1.0, steps[-1][2]

    monkeypatch.setattr(Trainer, "step", step)
    monkeypatch.setattr(Trainer, "evaluate", lambda *arguments: Score(1.0, 0.0))
    monkeypatch.setattr(Trainer, "_clip", 0.01)
    compare(norms="srmsnorm", **QUICK).to_json(tmp_path / "results.json")
    curves = Comparison.load(tmp_path).runs[0]["curves"]

    (model, tokens, gradient_norm), outputs = steps[-1], []
    for block in model.blocks:
        block.register_forward_hook(lambda module, args, y: outputs.append(y.double()))
    model(tokens)
    variances = [y.var(correction=0).item() for y in outputs]
    assert curves["block/variance"] == {"step": [1, 2], "value": pytest.approx(variances, rel=1e-4)}
    clipped = [nn.utils.get_total_norm([p.grad for p in b.parameters()]) for b in model.blocks]
    unclipped = [length.item() * gradient_norm / 0.01 for length in clipped]
    assert curves["block/gradient_norm"]["value"] == pytest.approx(unclipped, rel=1e-4)
    assert curves["model/variance_fluctuation"]["step"] == [1, 2, 3, 4]
    assert min(curves["model/variance_fluctuation"]["value"]) > 0


@pytest.mark.slow
def test_measuring_changes_no_run(monkeypatch):
    def losses():
        runs = compare(norms="unifiednorm,onlinenorm", **QUICK).runs
        return [(run["curves"]["train_loss"], run["val_loss"]) for run in runs]

    measured = losses()
    monkeypatch.setattr(signals.Signals, "measure", lambda *arguments: None)
    assert measured == losses()


def test_a_method_that_cannot_be_traced_is_still_compared(own_catalogue):
    @normkit.register("opaque")
    class Opaque(nn.Module):
        """Fails under a dispatch mode."""

        def __init__(self, dim):
            super().__init__()

        def forward(self, x):
            if torch._C._len_torch_dispatch_stack():
                raise RuntimeError("not under a mode")
            return x.tanh()

    (run,) = compare(norms="opaque", **QUICK).runs
    assert not run["diverged"]
    assert "block/variance" not in run["curves"]
