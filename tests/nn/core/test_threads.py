"""Threads and ``nn.DataParallel`` replicas each keep their own padding mask."""

import copy
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import assert_near
from support.running import DIM, for_running, layer_of
from torch import nn

import normkit
from normkit.errors import InputError

MASKS = [(torch.arange(6) < real).expand(2, 6) for real in (2, 4)]


@pytest.fixture
def replicate(monkeypatch):
    """torch's own replication, with copies on the CPU standing in for two devices."""
    module = sys.modules["torch.nn.parallel.replicate"]

    def broadcast(tensors, devices, detach=False):
        return [[tensor.clone() for tensor in tensors] for _ in devices]

    monkeypatch.setattr(module, "_broadcast_coalesced_reshape", broadcast)
    monkeypatch.setattr(module, "_get_device_index", lambda device, optional=False: device)
    return lambda model: module.replicate(model, [0, 1])


def in_threads(models, masks, x):
    """Run each model under its mask, one at a time but while all masks are entered."""
    all_entered, turn = threading.Barrier(len(models), timeout=600), threading.Lock()

    def run(model, mask):
        with normkit.use_backend("reference"), normkit.token_mask(model, mask):
            all_entered.wait()
            try:
                with turn:
                    return model(x)
            finally:
                all_entered.wait()

    with ThreadPoolExecutor(len(models)) as pool:
        return list(pool.map(run, models, masks))


@for_running
def test_each_replica_has_its_own_mask(name, replicate):
    layer, x = layer_of(name, torch.float64), torch.randn(2, 6, DIM, dtype=torch.float64)
    expected = [copy.deepcopy(layer)(x, mask) for mask in MASKS]
    assert_near(in_threads(replicate(layer), MASKS, x), expected)


@pytest.mark.parametrize("masks", [MASKS, [MASKS[0], None]])
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_threads_that_share_a_layer_have_their_own_masks(masks, compiled):
    layer, x = normkit.nn.MaskedBatchNorm(DIM).double(), torch.randn(2, 6, DIM).double()
    expected = [layer(x, mask) for mask in masks]
    model = torch.compile(layer, backend="eager", fullgraph=True) if compiled else layer
    assert_near(in_threads([model, model], masks, x), expected)
    assert_near(model(x), layer(x, torch.ones(2, 6)))  # neither thread left its mask behind


def test_a_mask_around_data_parallel_is_not_lost_in_silence(replicate):
    model = nn.Sequential(normkit.nn.MaskedBatchNorm(DIM))
    with normkit.token_mask(model, MASKS[0]), ThreadPoolExecutor(1) as pool:
        call = pool.submit(replicate(model)[0], torch.randn(1, 6, DIM))
        with pytest.raises(InputError, match="inside its forward"):
            call.result()


def test_an_auxiliary_loss_is_the_mean_of_the_replicas(replicate):
    model, x = nn.Sequential(nn.Linear(DIM, DIM), nn.LayerNorm(DIM)), torch.randn(2, 2, 6, DIM)
    normkit.adapt.replace_gradually(model, "frozennorm", x[0], steps=4)
    with normkit.attach(model, torch.optim.SGD(model.parameters())) as attached:
        expected = []
        for half in x:
            model(half)
            expected.append(attached.auxiliary_loss())
        for _ in range(2):  # nobody asks for the first pass's
            replicas = replicate(model)
            for replica, half in zip(replicas, x, strict=True):
                replica(half)
        loss = attached.auxiliary_loss()
        assert_near(loss, sum(expected) / 2, 1e-6)
        assert torch.autograd.grad(loss, model[0].weight)[0].any()
        assert attached.auxiliary_loss() == 0
