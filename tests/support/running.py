"""Layers with running statistics, set so that a few steps pass through all their phases."""

import pytest
import torch

import normkit
from support import randomized

DIM = 12
OPTIONS = {
    "powernorm": {"warmup_steps": 3, "num_groups": 2},
    "unifiednorm": {"warmup_steps": 3, "window": 2, "rescale_after": 4, "outlier_filtration": True},
    "onlinenorm": {"momentum": 0.05, "clamp_value": 2.0},
    "masked_batchnorm": {},
    "repbn": {},
    "prepbn": {"warmup_steps": 1, "decay_steps": 4},
}
STEPS = 7

for_running = pytest.mark.parametrize("name", OPTIONS)
in_both_types = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def layer_of(name, dtype=torch.float32, seed=0, **options):
    torch.manual_seed(seed)
    return randomized(normkit.create(name, DIM, **OPTIONS[name] | options)).to(dtype)


def batches(dtype=torch.float32, steps=STEPS):
    """Return inputs ``(4, 5, DIM)``, gradients that are zero at padding, and masks."""
    torch.manual_seed(1)
    made = []
    for _ in range(steps):
        mask = torch.arange(5) < torch.randint(1, 6, (4, 1))
        x, dy = torch.randn(2, 4, 5, DIM, dtype=dtype)
        made.append((x * (1 + torch.rand(()) / 2) + 0.5, dy * mask[..., None], mask))
    return made


def step(layer, x, dy, *mask):
    """Return the output, and the gradients of the input and the parameters."""
    x = x.detach().requires_grad_()
    layer.zero_grad()
    y = layer(x, *mask)
    y.backward(dy)
    return [y.detach(), x.grad, *(parameter.grad for parameter in layer.parameters())]


def state(model):
    return [buffer.double().clone() for buffer in model.buffers()]
