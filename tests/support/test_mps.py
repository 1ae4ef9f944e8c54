"""The imitation refuses what a Mac refuses, or the tests that use it would prove nothing."""

import copy

import pytest
import torch
from torch import nn

from support.mps import imitated_mps


def test_a_model_trains_there():
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)), torch.randn(2, 3, 5, 5)
    expected = model(x)
    with imitated_mps() as device:
        y = copy.deepcopy(model.to(device))(x.to(device))
        model(x.to(device)).square().sum().backward()
        assert y.device == model[0].weight.grad.device == device
        assert torch.equal(y.cpu().double(), expected.double())
        made = torch.ones(2, device=device), torch.tensor([1], device=device), y.new_zeros(2)
        assert {tensor.device for tensor in made} == {device}
    assert y.is_cpu


@pytest.mark.parametrize(
    "misuse",
    [
        lambda x: x.double(),
        lambda x: x.sum(dtype=torch.float64),
        lambda x: x.cpu().double().to(x.device),
        lambda x: torch.zeros(2, dtype=torch.float64, device=x.device),
        lambda x: x + torch.ones(2),
        lambda x: x.numpy(),
        lambda x: torch.mps.synchronize(x.device),
    ],
)
def test_it_refuses(misuse):
    with imitated_mps() as device:
        x = torch.ones(2).to(device)
        with pytest.raises((TypeError, RuntimeError), match=r"float64|mps:0|too many"):
            misuse(x)
