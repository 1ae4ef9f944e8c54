"""Normalize-and-Project, effective rates, adaptive clipping and GradNorm."""

import copy
import io

import pytest
import torch
from support.optim import assert_same, build, give_gradients, take_steps, weights
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from normkit import NormkitError
from normkit.optim import GradNorm, NormalizeAndProject, clip_grad_adaptive_, effective_lr


def normalized_network():
    first, second = (nn.Linear(6, 6, bias=False) for _ in range(2))
    return nn.Sequential(first, nn.LayerNorm(6, 0), nn.ReLU(), second, nn.LayerNorm(6, 0)).double()


def test_projection_holds_the_rate_and_keeps_the_function():
    free, x = normalized_network(), torch.randn(8, 6, dtype=torch.float64)
    held = copy.deepcopy(free)
    optimizers = {model: torch.optim.Adam(model.parameters(), lr=0.2) for model in (free, held)}
    start, pair = effective_lr(held, optimizers[held]), (held[1].weight, held[1].bias)
    projection = NormalizeAndProject(optimizers[held], [held[0].weight, held[3].weight], [pair], 3)
    for step in range(1, 4):
        for model, optimizer in optimizers.items():
            take_steps(optimizer, list(model.parameters()), [0])
        assert torch.equal(held[0].weight, free[0].weight) == (step < 3)
    torch.testing.assert_close(held(x), free(x))
    assert effective_lr(held, optimizers[held]) == pytest.approx(start)
    assert effective_lr(free, optimizers[free])["0.weight"] < start["0.weight"] / 2
    assert torch.cat(pair).square().sum().item() == pytest.approx(6)
    projection.remove()
    take_steps(optimizers[held], list(held.parameters()), range(3))
    assert effective_lr(held, optimizers[held]) != pytest.approx(start)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_projections_resume_with_their_optimizer(dtype):
    def set_up(parameters):
        optimizer = build("adamp", parameters, lr=0.3)
        NormalizeAndProject(optimizer, parameters[0], every=2)
        NormalizeAndProject(optimizer, parameters[1:3], affine=[(parameters[3], None)], every=3)
        return optimizer

    parameters, file = weights(dtype), io.BytesIO()
    take_steps(optimizer := set_up(parameters), parameters, [0])
    torch.save((parameters, optimizer.state_dict()), file)
    loaded, saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    (resumed := set_up(loaded)).load_state_dict(saved)
    assert_same(take_steps(resumed, loaded, [1, 2]), take_steps(optimizer, parameters, [1, 2]))


def test_a_weight_that_reaches_zero_is_left_there():
    weight = torch.ones(2, 2)
    weight.grad, optimizer = weight.clone(), torch.optim.SGD([weight], lr=1.0)
    NormalizeAndProject(optimizer, weight)
    optimizer.step()
    assert_same(weight, torch.zeros(2, 2))


@pytest.mark.parametrize("name", ["SGD", "Adam", "sgdp", "adamp", "sinkgd", "auon", "conda"])
def test_a_rescaled_weight_turns_in_proportion_to_its_effective_rate(name):
    def turn_over_rate(scale):
        torch.manual_seed(0)
        model = normalized_network()
        weight, kind = model[0].weight, getattr(torch.optim, name, None)
        weight.data *= scale
        optimizer = kind([weight], lr=1e-5) if kind else build(name, [weight], lr=1e-5)
        before, (rate,) = weight / weight.norm(), effective_lr(model, optimizer).values()
        model(torch.randn(8, 6).double()).sin().sum().backward()
        optimizer.step()
        return (weight / weight.norm() - before).norm().item() / rate

    assert turn_over_rate(7) == pytest.approx(turn_over_rate(1), rel=1e-2)


def test_effective_rates_by_row_and_under_a_methods_scale():
    layer = nn.Linear(2, 2)
    layer.weight.data = torch.tensor([[3.0, 4.0], [0.0, 0.5]])
    rates = effective_lr(layer, build("sinkgd", layer.parameters(), lr=1, scale=0.5), per_row=True)
    assert rates == {"weight": pytest.approx([0.1, 1.0])}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16])
def test_clipping_follows_the_formula_unit_by_unit(dtype):
    parameters = [x.detach() for x in weights(dtype)]
    parameters[1] = parameters[1].contiguous(memory_format=torch.channels_last)
    give_gradients(parameters, 0)
    parameters[0][0], parameters[0].grad[1], parameters[0].grad[2] = 0, 0, 6e4
    expected = [x.grad.to(torch.float64, copy=True) for x in parameters]
    for x, gradient in zip(parameters, expected, strict=True):
        for unit, slope in zip(x, gradient, strict=True) if x.dim() > 1 else [(x, gradient)]:
            limit = 0.9 * max(unit.double().norm(), 1e-3)
            if slope.norm() > limit:
                slope *= limit / slope.norm()
    clip_grad_adaptive_(iter([*parameters, torch.ones(2)]), clipping=0.9)
    torch.testing.assert_close([x.grad for x in parameters], [x.to(dtype) for x in expected])


def task_losses(trunk):
    outputs = trunk(torch.randn(8, 4, dtype=torch.float64))
    return outputs.square().mean(0) * torch.tensor([1.0, 5.0, 0.3])


def test_gradnorm_descends_the_balancing_loss_and_resumes():
    trunk, balance, first = nn.Linear(4, 3).double(), GradNorm(3, lr=0.3).double(), None
    w = torch.ones(3, dtype=torch.float64, requires_grad=True)
    adam, shared = torch.optim.Adam([w], lr=0.3), list(trunk.parameters())
    for _ in range(8):
        losses = task_losses(trunk)
        total = balance(losses, trunk.parameters())
        assert trunk.weight.grad is None
        torch.testing.assert_close(
            *(torch.autograd.grad(y, shared, retain_graph=True) for y in (total, w @ losses))
        )
        first = losses.detach() if first is None else first
        each = [torch.autograd.grad(y, shared, create_graph=True) for y in w * losses]
        pulls = torch.stack([torch.cat([x.flatten() for x in parts]).norm() for parts in each])
        target = pulls.mean() * (losses / first / (losses / first).mean()) ** 1.5
        (w.grad,) = torch.autograd.grad((pulls - target.detach()).abs().sum(), w)
        adam.step()
        w.data = 3 * w.data.clamp_min(1e-4) / w.data.clamp_min(1e-4).sum()
        torch.testing.assert_close(balance.weights, w)
        saved, balance = balance.state_dict(), GradNorm(3, lr=0.3).double()
        balance.load_state_dict(saved)


def test_gradnorm_still_learns_in_a_model_that_is_cast_to_bfloat16():
    trunk, plain = nn.Linear(4, 3).double(), GradNorm(3, lr=1e-3)
    cast, losses = copy.deepcopy(plain).bfloat16(), task_losses(trunk)
    for balance in (plain, cast):
        balance(losses, trunk.weight)
    assert_same(cast.weights, plain.weights)
    assert (cast.weights != 1).any()


def test_gradnorm_learns_nothing_in_eval_or_from_an_overflow():
    trunk, balance = nn.Linear(4, 3).double(), GradNorm(3)
    balance(list(task_losses(trunk)), trunk.weight)
    before, losses = copy.deepcopy(list(balance.buffers())), task_losses(trunk)
    balance(losses * torch.tensor([1, torch.inf, 1]), trunk.weight)
    balance(-losses, trunk.weight)
    torch.testing.assert_close(balance.eval()(losses, trunk.weight), (before[0] * losses).sum())
    assert_same(list(balance.buffers()), before)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, o: NormalizeAndProject(o, [m]), "layer.weight"),
        (lambda m, o: NormalizeAndProject(o, weight_norm(m).weight), "parametrized"),
        (lambda m, o: NormalizeAndProject(o, []), "nothing to project"),
        (lambda m, o: NormalizeAndProject(o, torch.zeros(2, 2)), "length is zero"),
        (lambda m, o: NormalizeAndProject(o, [], (m.weight, m.bias)), "must be pairs"),
        (lambda m, o: NormalizeAndProject(o, m.weight, every=0), "every"),
        (lambda m, o: NormalizeAndProject(m, m.weight), "torch optimizer"),
        (lambda m, o: NormalizeAndProject(o, m.weight).load_state_dict({"radius": []}), "0 radii"),
        (lambda m, o: effective_lr(o, m), "model first"),
        (lambda m, o: effective_lr(m, torch.optim.LBFGS(m.parameters())), "power=2"),
        (lambda m, o: clip_grad_adaptive_(m.parameters(), clipping=0), "above 0"),
        (lambda m, o: GradNorm(2)(m.bias, m.bias), "needs 2 losses"),
        (lambda m, o: GradNorm(3)(-m.bias.abs(), m.bias), "must be positive"),
        (lambda m, o: GradNorm(3)(m.bias.abs(), m.weight), "no gradient on shared_params"),
        (lambda m, o: GradNorm(3, alpha=-1), "alpha"),
    ],
)
def test_mistakes_name_their_fix(call, message):
    model = nn.Linear(4, 3)
    with pytest.raises(NormkitError, match=message):
        call(model, torch.optim.SGD(model.parameters()))


def test_clipping_refuses_a_sparse_gradient_before_it_clips_any():
    give_gradients(parameters := weights(), 0)
    before, parameters[2].grad = parameters[0].grad.clone(), parameters[2].grad.to_sparse()
    with pytest.raises(NormkitError, match="sparse"):
        clip_grad_adaptive_(parameters)
    assert_same(parameters[0].grad, before)
