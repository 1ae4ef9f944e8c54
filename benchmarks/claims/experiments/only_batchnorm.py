"""A random ResNet in which only BatchNorm's gains and biases learn, or as many other weights."""

from functools import partial
from pathlib import Path

import torch
from torch import nn

import normkit
from normkit.lab.data.images import Images

from ..experiment import Findings
from ..training import accuracy, fit, mean_loss
from ..tuning import add_tuned


def trade_for_random_weights(model: nn.Module, seed: int) -> None:
    """Freeze the parameters that learn now, and let as many entries of the others learn."""
    count = sum(p.numel() for p in model.parameters() if p.requires_grad)
    for parameter in model.parameters():
        parameter.requires_grad_(not parameter.requires_grad)
    others = [parameter for parameter in model.parameters() if parameter.requires_grad]
    sizes = [parameter.numel() for parameter in others]
    chosen = torch.randperm(sum(sizes), generator=torch.Generator().manual_seed(seed)) < count
    for parameter, mask in zip(others, chosen.split(sizes), strict=True):
        parameter.register_hook(partial(torch.mul, mask.view(parameter.shape)))


def only_batchnorm(folder: Path, seeds: int, *, blocks: int, steps: int, start: float) -> Findings:
    findings, images = Findings(), Images(folder, progress=True)

    def train(rate: float, seed: int, *, at_random: bool) -> nn.Module:
        model = normkit.lab.ResNet(blocks=blocks, num_classes=len(images.classes), seed=seed)
        normkit.adapt.train_only_norms(model)
        if at_random:
            trade_for_random_weights(model, seed)
        # Without weight decay, an entry whose gradient is masked never moves.
        optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], rate)
        return fit(model, optimizer, images.training_batches(32, seed), steps)

    for row, at_random in [("Only BatchNorm", False), ("Random weights", True)]:
        add_tuned(
            findings,
            row,
            train=partial(train, at_random=at_random),
            development_loss=lambda model: mean_loss(model, images.held_out("tune", 100)),
            measure=lambda model: {"accuracy": accuracy(model, images.held_out("validation", 100))},
            start=start,
            seeds=seeds,
        )
    return findings
