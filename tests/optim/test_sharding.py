"""Two gloo ranks under DistributedDataParallel and FSDP2, against one process."""

import os
from pathlib import Path

import pytest
import torch
from support import assert_near, run_python
from support.optim import BUILDERS, build
from torch import distributed, nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import normkit
from normkit import optim

pytestmark = pytest.mark.slow  # its tests share a run on two processes

NAMES = [*BUILDERS, "tools"]


def set_up(name, mode):
    """No first axis splits evenly, and the head's leaves the second rank with nothing."""
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv1d(3, 5, 2, bias=False), nn.Flatten(), nn.LayerNorm(5), nn.Tanh()),
        *(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 1)),
    ).double()
    if mode == "fsdp":
        fully_shard(model, mesh=distributed.init_device_mesh("cpu", (2,)))
    # A norm makes a gradient's rank fall short, and there Conda divides rounding errors by eps.
    options = {"eps": 1e-4} if name == "conda" else {}
    optimizer = build("sgdp" if name == "tools" else name, normkit.param_groups(model), **options)
    if name == "tools":
        optim.NormalizeAndProject(optimizer, model[0].weight, [(model[2].weight, model[2].bias)])
    return model, optimizer


def state_of(model, optimizer):
    keys = ("model_state_dict", "optim_state_dict")
    return dict(zip(keys, get_state_dict(model, optimizer), strict=True))


def train(name, mode=None, rank=slice(None), folder=None, balances=False):
    model, optimizer = set_up(name, mode)
    wrapped = nn.parallel.DistributedDataParallel(model) if mode == "ddp" else model
    balance = optim.GradNorm(2).double()
    for step, batch in enumerate(torch.randn(4, 2, 8, 3, 2, dtype=torch.float64)):
        if step == 2 and folder and name in ("sinkgd", "gradnormlorp"):
            checkpoint.save(state_of(model, optimizer), checkpoint_id=f"{folder}/{name}")
            model, optimizer = set_up(name, mode)
            wrapped = model
            checkpoint.load(state := state_of(model, optimizer), checkpoint_id=f"{folder}/{name}")
            set_state_dict(model, optimizer, **state)
        optimizer.zero_grad()
        x = batch[rank].reshape(-1, 3, 2)
        errors = wrapped(x) - x[:, 0]
        losses = torch.stack([errors.square().mean(), errors.abs().mean()])
        total = balance(losses, model[4].weight) if balances and name == "tools" else losses.sum()
        total.backward()
        if name == "tools":
            optim.clip_grad_adaptive_(model.parameters(), clipping=0.1)
        optimizer.step()
    return model, optimizer


def outcome(model, optimizer):
    values = [getattr(x, "full_tensor", x.detach)().detach() for x in model.parameters()]
    return [*values, torch.tensor([*optim.effective_lr(model, optimizer).values()])]


def work(rank, folder):
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    outcomes = {}
    for name in NAMES:
        outcomes[name, "ddp"] = outcome(*train(name, "ddp", rank, balances=True))
        model, optimizer = train(name, "fsdp", rank, folder)
        outcomes[name, "fsdp"] = outcome(model, optimizer)
        if name == "adamp":
            moment = optimizer.state[model[4].weight]["exp_avg"].to_local()
            outcomes["values held"] = moment.untyped_storage().nbytes() // 8
    with pytest.raises(normkit.NormkitError, match="FSDP"):
        optim.GradNorm(1)([torch.ones(())], model[4].weight)
    torch.save(outcomes, f"{folder}/{rank}.pt")
    distributed.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder, here = tmp_path_factory.mktemp("ranks"), Path(__file__).parent
    source = f"""
        import sys
        sys.path[:0] = {[str(here), str(here.parent)]}
        import torch._dynamo, test_sharding  # once, where each rank's optimizer would import it
        torch.set_num_threads(1)
        torch.multiprocessing.start_processes(
            test_sharding.work, ({str(folder)!r},), nprocs=2, start_method="fork"
        )
    """
    loopback = "lo" if Path("/sys/class/net/lo").exists() else "lo0"
    run_python(source, env=os.environ | {"GLOO_SOCKET_IFNAME": loopback})
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("mode", ["ddp", "fsdp"])
@pytest.mark.parametrize("name", NAMES)
def test_two_ranks_agree_and_equal_one_process(ranks, name, mode):
    assert all(map(torch.equal, *(outcomes[name, mode] for outcomes in ranks)))
    assert_near(ranks[0][name, mode], outcome(*train(name, balances=mode == "ddp")), 1e-9)


def test_state_stays_sharded_between_steps(ranks):
    assert [outcomes["values held"] for outcomes in ranks] == [4 * 5, 3 * 5]
