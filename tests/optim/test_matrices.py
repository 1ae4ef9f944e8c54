"""The matrix methods on weights that are stored otherwise, start idle, or change from outside."""

import copy

import pytest
import torch
from support import assert_near
from torch import nn
from torch.distributed.checkpoint import state_dict as distributed

import normkit
from normkit import NormkitError, optim

METHODS = ["sinkgd", "swan", "conda", "gradnormlorp", "muon"]


class Conv1D(nn.Module):
    """As in transformers, its weight is ``(inputs, outputs)``."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(6, 10))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.randn(3, 10, 6))


def as_matrices(conv, experts):
    return [conv.T, *experts]


@pytest.mark.parametrize("name", METHODS)
def test_transposed_and_stacked_weights_step_as_plain_ones_and_resume(name):
    model = nn.ModuleList([Conv1D(), Experts()]).double()
    plain = [w.detach().contiguous().clone() for w in as_matrices(*model.parameters())]
    ours, reference = normkit.create(name, normkit.param_groups(model)), normkit.create(name, plain)
    for _ in range(3):
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)
        gradients = as_matrices(*(parameter.grad for parameter in model.parameters()))
        for weight, gradient in zip(plain, gradients, strict=True):
            weight.grad = gradient.contiguous()
        ours.step(), reference.step()
        saved, ours = ours.state_dict(), normkit.create(name, normkit.param_groups(model))
        ours.load_state_dict(saved)
    assert_near(as_matrices(*model.parameters()), plain)


def test_layouts_that_no_longer_fit_their_group_raise():
    (group,) = normkit.param_groups(nn.ModuleList([Conv1D(), Experts()]))
    group["params"].pop(0)
    with pytest.raises(NormkitError, match="one layout for each parameter"):
        optim.SWAN([group]).step()


@pytest.mark.parametrize("method", [optim.Conda, optim.GradNormLoRP])
def test_the_first_basis_waits_for_a_gradient(method):
    weights = [weight := torch.randn(12, 10, dtype=torch.float64), weight.clone()]
    late, prompt = (method([weight]) for weight in weights)
    weights[0].grad = torch.zeros_like(weight)
    late.step(), late.step()
    for _ in range(3):
        weights[0].grad = weights[1].grad = torch.randn_like(weight)
        late.step(), prompt.step()
    assert_near(*weights, 1e-9)


def test_gradnormlorp_keeps_a_rescaling_from_outside():
    weight = torch.randn(12, 10)
    weight.grad, optimizer = torch.randn(12, 10), optim.GradNormLoRP([weight], lr=1e-6)
    optimizer.step()
    expected = weight.mul_(3).clone()
    optimizer.step()
    assert_near(weight, expected, 1e-4)


def test_matrices_that_were_flattened_as_by_zero_raise():
    optimizer = optim.SinkGD([torch.randn(4, 4)])
    optimizer.param_groups[0]["params"] = [torch.randn(16)]
    with pytest.raises(NormkitError, match="DeepSpeed's ZeRO"):
        optimizer.step()


def test_projection_keeps_its_radius_through_a_distributed_checkpoint():
    def build():
        model = nn.Linear(4, 4)
        optimizer = torch.optim.Adam(model.parameters())
        optim.NormalizeAndProject(optimizer, [model.weight])
        return model, optimizer

    (first, optimizer), (second, resumed) = build(), build()
    weights, state = copy.deepcopy(distributed.get_state_dict(first, optimizer))
    distributed.set_state_dict(second, resumed, model_state_dict=weights, optim_state_dict=state)
    second(torch.randn(3, 4)).sum().backward()
    resumed.step()
    assert_near(second.weight.norm(), first.weight.norm())
