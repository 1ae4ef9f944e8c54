"""Every optimizer, with options that reach all of its branches in a few steps."""

from functools import partial

import pytest
import torch

from normkit import catalog, optim

BUILDERS = {
    "adamp": partial(optim.AdamP, nesterov=True, delta=1.0),
    "sgdp": partial(optim.SGDP, momentum=0.9, delta=1.0),
    "sinkgd": optim.SinkGD,
    "multinorm": partial(optim.MultiNorm, norms=["max", "rows", "spectral"], iterations=1),
    "swan": partial(optim.SWAN, center=True),
    "conda": partial(optim.Conda, update_proj_gap=3),
    "auon": optim.AuON,
    "hybrid": partial(optim.AuON, ns_steps=1, adamw_scale=0.5),
    "gradnormlorp": partial(optim.GradNormLoRP, rank=2, update_proj_gap=3),
    "muon": catalog.lookup("muon").build,
}
SHAPES = [(5, 3), (4, 3, 2, 2), (4, 4), (6,), ()]

for_optimizers = pytest.mark.parametrize("name", BUILDERS)


def build(name, params, **options):
    return BUILDERS[name](params, **{"lr": 0.02, "weight_decay": 0.1} | options)


def drawn(seed, shapes=SHAPES):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def weights(dtype=torch.float32, shapes=SHAPES):
    return [x.to(dtype).requires_grad_() for x in drawn(1000, shapes)]


def give_gradients(parameters, seed, scale=1.0):
    for x, gradient in zip(parameters, drawn(seed, [x.shape for x in parameters]), strict=True):
        x.grad = torch.empty_like(x).copy_(gradient * scale)


def take_steps(optimizer, parameters, seeds):
    for seed in seeds:
        give_gradients(parameters, seed)
        optimizer.step()
    return parameters


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
