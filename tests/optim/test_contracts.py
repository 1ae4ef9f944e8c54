"""What holds for every optimizer."""

import copy
import inspect
import io

import pytest
import torch
from support.optim import (
    assert_same,
    build,
    for_optimizers,
    give_gradients,
    take_steps,
    weights,
)
from torch.distributed.fsdp import FlatParameter
from torch.optim import lr_scheduler

import normkit
from normkit import NormkitError, optim


def stepped(name, dtype=torch.float32, steps=2, **options):
    parameters = weights(dtype)
    return take_steps(build(name, parameters, **options), parameters, range(steps))


@pytest.mark.slow
@for_optimizers
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_reloaded_optimizer_continues_bit_for_bit(name, dtype):
    parameters, file = weights(dtype), io.BytesIO()
    optimizer = build(name, parameters)
    take_steps(optimizer, parameters, range(2))
    torch.save((parameters, optimizer.state_dict()), file)
    twin = copy.deepcopy(optimizer)
    take_steps(optimizer, parameters, range(2, 5))

    loaded, saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    resumed = build(name, loaded, lr=5.0)
    resumed.load_state_dict(saved)
    assert_same(take_steps(resumed, loaded, range(2, 5)), parameters)
    assert_same(resumed.state_dict()["state"], optimizer.state_dict()["state"])
    assert_same(take_steps(twin, twin.param_groups[0]["params"], range(2, 5)), parameters)


@for_optimizers
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_half_weight_takes_the_float32_step_rounded_once(name, dtype):
    halves = weights(dtype)
    give_gradients(halves, 0, scale=300)  # its square overflows float16
    wides = [x.detach().float() for x in halves]
    for wide, half in zip(wides, halves, strict=True):
        wide.grad = half.grad.float()
    build(name, halves).step()
    with torch.autocast("cpu"):  # which must not lower a step's precision
        build(name, wides).step()
    assert_same(halves, [x.to(dtype) for x in wides])


@for_optimizers
def test_channels_last_weights_step_alike_and_stay_so(name):
    parameters = weights()
    parameters[1] = parameters[1].detach().contiguous(memory_format=torch.channels_last)
    assert_same(take_steps(build(name, parameters), parameters, range(2)), stepped(name))
    assert parameters[1].is_contiguous(memory_format=torch.channels_last)


@for_optimizers
def test_each_group_follows_its_own_options(name):
    parameters, own = weights(), {"lr": 0.1, "weight_decay": 0.0}
    optimizer = build(name, [{"params": parameters[:1], **own}])
    optimizer.add_param_group({"params": parameters[1:]})
    take_steps(optimizer, parameters, range(2))
    assert_same(parameters, stepped(name, **own)[:1] + stepped(name)[1:])


@for_optimizers
def test_a_parameter_without_a_gradient_waits(name):
    parameters = weights()
    optimizer = build(name, parameters)
    optimizer.step()
    assert not optimizer.state
    take_steps(optimizer, parameters[:1], [0])
    assert_same(parameters[1:], weights()[1:])
    assert_same(take_steps(optimizer, parameters, [0])[1:], stepped(name, steps=1)[1:])


@for_optimizers
def test_schedulers_set_the_rate_and_cycle_the_momentum(name):
    parameters = weights()
    optimizer = build(name, parameters)
    lr_scheduler.OneCycleLR(optimizer, max_lr=0.5, total_steps=9, div_factor=4, max_momentum=0.7)
    has_betas = name not in ("sgdp", "auon", "hybrid")
    cycled = {"betas": (0.7, 0.999)} if has_betas else {"momentum": 0.7}
    assert_same(take_steps(optimizer, parameters, range(2)), stepped(name, lr=0.125, **cycled))


def test_a_schedule_may_round_to_just_below_zero():
    parameters = weights()
    optimizer = build("sinkgd", parameters, lr=0.01)
    schedule = lr_scheduler.LinearLR(optimizer, end_factor=0, total_iters=10)
    for seed in range(10):
        before = copy.deepcopy(take_steps(optimizer, parameters, [seed]))
        schedule.step()
    assert optimizer.param_groups[0]["lr"] < 0
    assert_same(take_steps(optimizer, parameters, [0]), before)


@for_optimizers
def test_closures_and_loss_scaling(name):
    def loss_of(parameters):
        return sum(x.sin().sum() for x in parameters)

    def closure():
        (loss := loss_of(plain)).backward()
        return loss

    plain, scaled, scaler = weights(), weights(), torch.amp.GradScaler("cpu")
    assert build(name, plain).step(closure) == loss_of(scaled)
    optimizer = build(name, scaled)
    for overflow in (torch.inf, 1.0):
        optimizer.zero_grad()
        scaler.scale(loss_of(scaled) * overflow).backward()
        scaler.step(optimizer)
        scaler.update()
    assert_same(scaled, plain)


@pytest.mark.slow
@for_optimizers
@pytest.mark.parametrize(("size", "slope"), [(1, 0), (0, 1), (0, 0), (1, 1e-30)])
def test_zeros_give_no_nan(name, size, slope):
    parameters = [x.detach() * size for x in weights()]
    optimizer = build(name, parameters, weight_decay=0)
    for seed in range(4):
        give_gradients(parameters, seed, slope)
        if name == "gradnormlorp" and size == 0:
            with pytest.raises(NormkitError, match="matrix=False"):
                optimizer.step()
        else:
            optimizer.step()
    assert all(x.isfinite().all() for x in parameters)
    if slope == 0:
        torch.testing.assert_close(parameters, [x * size for x in weights()])


@for_optimizers
def test_a_diverged_run_goes_on_to_nan_without_an_error(name):
    parameters = weights()
    give_gradients(parameters, 0, torch.nan)
    build(name, parameters).step()
    assert all(x.isnan().all() for x in parameters)


@pytest.mark.slow
@for_optimizers
def test_no_step_reads_a_value_back(name):
    """A meta tensor has no values, so any reading of one raises."""
    real, parameters = weights(), [x.detach().to("meta") for x in weights()]
    first, optimizer = build(name, real), build(name, parameters)
    take_steps(first, real, [0])  # GradNormLoRP looks for zero rows, once
    optimizer.load_state_dict(first.state_dict())
    take_steps(optimizer, parameters, range(3))
    assert {state.get("step", 4) for state in optimizer.state.values()} == {4}


@for_optimizers
@pytest.mark.parametrize("fault", ["sparse", "complex", "fully_shard", "lr must be 0 or more"])
def test_a_refused_step_changes_nothing(name, fault):
    parameters, last = weights(), torch.ones(3, 3)
    if fault == "complex":
        last = last.cfloat()
    elif fault == "fully_shard":
        last = FlatParameter(last.flatten())
    optimizer = build(name, [{"params": parameters}, {"params": [last]}])
    give_gradients([*parameters, last], 0)
    if fault == "sparse":
        last.grad = last.grad.to_sparse()
    optimizer.param_groups[1]["lr"] = -1 if fault.startswith("lr") else 1
    with pytest.raises(NormkitError, match=fault):
        optimizer.step()
    assert_same(parameters, weights())
    assert not optimizer.state


@for_optimizers
def test_every_option_is_checked_in_every_group(name):
    optimizer = build(name, weights())
    for option in list(inspect.signature(type(optimizer)).parameters)[1:]:
        for value in (-1, float("nan"), "0.1"):
            with pytest.raises(NormkitError, match=option):
                build(name, weights(), **{option: value})
            with pytest.raises(NormkitError, match=option):
                optimizer.add_param_group({"params": [torch.ones(1)], option: value})
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (optim.AdamP, {"betas": (0.9, 1.0)}, r"betas\[1\] must be below 1"),
        (optim.AdamP, {"eps": 0}, "above 0"),
        (optim.SGDP, {"momentum": 1}, "below 1"),
        (optim.SinkGD, {"iterations": 0}, "1 or more"),
        (optim.MultiNorm, {"norms": ["row"]}, "Did you mean 'rows'"),
        (optim.SWAN, {"ns_beta": 1}, "under 0.866"),
        (optim.GradNormLoRP, {"rank": 2.5}, "whole number"),
    ],
)
def test_limits_are_named(kind, options, message):
    with pytest.raises(NormkitError, match=message):
        kind(weights(), **options)


@pytest.mark.slow
@pytest.mark.parametrize("method", normkit.methods("optimizer"), ids=lambda method: method.name)
def test_each_record_trains_the_reference_model_at_its_middle_rate(method):
    model, tokens = normkit.lab.GPT(blocks=1, width=16), torch.randint(8, (4, 9))
    low, middle, high = method.learning_rates
    options = method.recipe(16).options.get("optimizer", {})
    optimizer, losses = method.build(normkit.param_groups(model, 0.1), lr=middle, **options), []
    for _ in range(6):
        optimizer.zero_grad()
        losses.append(torch.nn.functional.cross_entropy(model(tokens).mT, tokens))
        losses[-1].backward()
        optimizer.step()
    assert low < middle < high
    assert losses[-1] < losses[0] - 0.2
