"""The accuracy that AdaBN and alpha-BN win back on noisy test images.

The reference ResNet trains on clean images. A tenth of them is held out, to choose alpha-BN's
source weight and the Core loss's rate.
"""

import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

import normkit
from normkit import adapt
from normkit.lab.data.images import Images
from normkit.report.terminal import say

from ..experiment import Findings
from ..training import Batch, accuracy, fit

NOISE = (0.0, 0.04, 0.08, 0.16)  # deviations, as shares of the pixels' range
SOURCE_WEIGHTS, CORE_RATES, TUNING_NOISE = (0.3, 0.5, 0.7, 0.9), (1e-4, 1e-3, 1e-2), 0.08
BATCH_SIZE = 50

Method = Callable[[nn.Module, list[Batch]], float]


def trained(images: Images, steps: int, seed: int) -> nn.Module:
    model = normkit.lab.ResNet(num_classes=len(images.classes), seed=seed)
    groups = normkit.param_groups(model.to(memory_format=torch.channels_last), weight_decay=0.05)
    optimizer = torch.optim.AdamW(groups, 0.01, fused=True)
    return fit(model, optimizer, images.training_batches(64, seed), steps)


def noisy(images: Images, split: str, deviation: float, seed: int) -> list[Batch]:
    pixels, labels = images.splits[split]
    noise = torch.randn(pixels.shape, generator=torch.Generator().manual_seed(seed))
    inputs = images.standardize((pixels + 255 * deviation * noise).clamp(0, 255))
    return list(zip(inputs.split(BATCH_SIZE), labels.split(BATCH_SIZE), strict=True))


def with_adabn(model: nn.Module, data: list[Batch]) -> float:
    changes = adapt.adabn(model, data)
    result = accuracy(model, data)
    changes.undo()
    return result


def with_alpha_bn(model: nn.Module, data: list[Batch], weight: float) -> float:
    changes = adapt.alpha_bn(model, source_weight=weight)
    result = accuracy(model, data)
    changes.undo()
    return result


def with_core(model: nn.Module, data: list[Batch], weight: float, rate: float) -> float:
    """Each batch is scored before the step that it gives."""
    frozen, mixed = adapt.train_only_norms(model), adapt.alpha_bn(model, source_weight=weight)
    optimizer = torch.optim.Adam(normkit.param_groups(model), rate)

    @torch.enable_grad()
    def predict(inputs: Tensor) -> Tensor:
        logits = model(inputs)
        adapt.core_loss(logits).backward()
        optimizer.step()
        optimizer.zero_grad()
        return logits

    result = accuracy(predict, data)
    mixed.undo()
    frozen.undo()
    return result


def noisy_images(folder: Path, seeds: int, *, steps: int) -> Findings:
    images = Images(folder, progress=True)
    models = [trained(images, steps, seed) for seed in range(seeds)]

    def scores(method: Method, split: str, deviation: float) -> list[float]:
        return [method(m, noisy(images, split, deviation, seed)) for seed, m in enumerate(models)]

    def merit(method: Method) -> float:
        return statistics.fmean(scores(method, "tune", TUNING_NOISE))

    weight = max(SOURCE_WEIGHTS, key=lambda w: merit(partial(with_alpha_bn, weight=w)))
    rate = max(CORE_RATES, key=lambda r: merit(partial(with_core, weight=weight, rate=r)))
    methods: dict[str, Method] = {
        "Unadapted": accuracy,
        "AdaBN": with_adabn,
        "Online AdaBN": partial(with_alpha_bn, weight=0.0),
        "Alpha-BN at 0.9": partial(with_alpha_bn, weight=0.9),
        "Alpha-BN": partial(with_alpha_bn, weight=weight),
        "Alpha-BN with Core": partial(with_core, weight=weight, rate=rate),
    }
    findings = Findings(chosen={"Alpha-BN": weight, "Alpha-BN with Core": rate})
    for row, method in methods.items():
        say(row)
        for each in zip(*(scores(method, "validation", level) for level in NOISE), strict=True):
            levels = {f"noise {level:g}": value for level, value in zip(NOISE, each, strict=True)}
            findings.add(row, levels | {"accuracy": statistics.fmean(each[1:])})  # on noisy images
    return findings
