"""A run of a user's model leaves no trace."""

import random

import numpy as np
import pytest
import torch
from support import run_python
from torch import nn

import normkit


class Restless(nn.Module):
    """It counts its calls, draws from every generator, and grows a cache, all in eval."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.length = nn.Linear(4, 4), nn.LayerNorm(4), 0
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("cache", torch.zeros(0, 1))

    def forward(self, x):
        self.calls += 1
        if len(x) > self.length:
            self.length, self.cache = len(x), torch.arange(len(x))[:, None]
        noise = random.random() + np.random.rand() + torch.rand(())
        return self.norm(self.linear(x + self.cache[: len(x)] + noise))


def draws():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()


@pytest.mark.parametrize(
    "call", [normkit.find, normkit.fold, normkit.diagnose, normkit.adapt.train_only_norms]
)
def test_modes_buffers_and_generators_stay(call):
    model, x = Restless(), torch.randn(3, 4)
    model.norm.eval()
    before = draws()
    call(model, x)
    assert draws() == before
    assert (model.training, model.norm.training, model.calls, model.length) == (True, False, 0, 0)
    assert model(x).shape == (3, 4)


def test_an_initialization_follows_the_users_seed():
    def drawn(seed):
        torch.manual_seed(seed)
        return normkit.weights.lsuv(nn.Linear(4, 4), torch.eye(4)).weight

    assert torch.equal(drawn(1), drawn(1))
    assert not torch.allclose(drawn(1), drawn(2))


@pytest.mark.slow
def test_frozen_channels_last_input_does_not_crash_group_norm():
    source = """
        import torch, normkit
        from torch import nn
        x = torch.rand(2, 8, 8, 3).permute(0, 3, 1, 2)
        def net(): return nn.Sequential(nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8))
        from normkit.adapt import per_task_norms, train_only_norms
        for adapt in (train_only_norms, lambda model: per_task_norms(model, 2, x)):
            adapt(model := net())
            model(x).square().sum().backward()
        (model := net())[0].requires_grad_(False)
        print(normkit.diagnose(model, x, loss=lambda y, _: y.square().sum()).gradient_norm > 0)
    """
    assert run_python(source) == "True\n"
