"""A classifier to damage, and BatchNorms as other libraries write them."""

import copy
import functools

import torch
from torch import nn

WIDTH, CLASSES = 8, 4


def blobs(count=256, seed=1):
    """Return points around one centre for each class, and their labels."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(CLASSES, (count,), generator=generator)
    centres = 3 * torch.eye(WIDTH)[:CLASSES]
    return centres[labels] + 0.5 * torch.randn(count, WIDTH, generator=generator), labels


def shifted(x):
    return 0.5 * x + 4 * torch.linspace(-1, 1, WIDTH)


def stack(norm=nn.BatchNorm1d):
    layers = [m for _ in "ab" for m in (nn.Linear(WIDTH, WIDTH), norm(WIDTH), nn.ReLU())]
    return nn.Sequential(*layers, nn.Dropout(0.1), nn.Linear(WIDTH, CLASSES))


def fit(model, x, labels, steps=60, rate=0.03):
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], rate)
    for _ in range(steps):
        nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@functools.cache
def _trained(norm):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return fit(stack(norm), *blobs(seed=0)).eval()


def classifier(norm=nn.BatchNorm1d):
    return copy.deepcopy(_trained(norm))


def accuracy(model, x, labels):
    with torch.no_grad():
        return (model(x).argmax(1) == labels).float().mean().item()


def rounding(bits):
    """Return a quantizer with one symmetric grid for each weight."""

    def quantize(module):
        for weight in (p for p in module.parameters() if p.dim() > 1):
            step = weight.abs().max() / (2 ** (bits - 1) - 1)
            weight.data.copy_((weight / step).round() * step)

    return quantize


class BatchNormAct(nn.BatchNorm2d):
    """As timm's: a subclass with a dropout and an activation inside."""

    def __init__(self, dim):
        super().__init__(dim)
        self.drop, self.act = nn.Dropout(0.5), nn.ReLU(inplace=True)

    def forward(self, x):
        return self.act(self.drop(super().forward(x)))


class FrozenBatchNorm(nn.Module):
    """As DETR's: buffers only, and the same in both modes."""

    def __init__(self, dim):
        super().__init__()
        for name, start in {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}.items():
            self.register_buffer(name, torch.full((dim,), float(start)))

    def forward(self, x):
        scale = self.weight * (self.running_var + 1e-5).rsqrt()
        return x * scale.view(-1, 1, 1) + (self.bias - self.running_mean * scale).view(-1, 1, 1)
