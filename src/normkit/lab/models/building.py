"""From a comparison's settings to its rows, and from a row to its model."""

import itertools
from typing import Any

from torch import nn

from normkit import catalog
from normkit._variant import Variant
from normkit.functional.backend import current_backend
from normkit.lab.config import Settings
from normkit.lab.models import design, resnet
from normkit.lab.models.architecture import Architecture
from normkit.lab.models.transformer import GPT, PATCHES, ViT
from normkit.lab.train.optimizers import OptimizerPlan
from normkit.lab.variants import Choice
from normkit.nn.placements.base import token_method


def choices(settings: Settings) -> dict[str, Choice]:
    """Return every combination by name. A name leaves out what the settings left at its default."""
    is_resnet = settings.model == "resnet"
    for name in settings.norms:  # a misspelt one is an error even where no placement takes it
        (resnet.norm_method if is_resnet else token_method)(Variant.parse(name).method)
    takes_a_norm = resnet.takes_a_norm if is_resnet else design.takes_a_norm
    axes = ("placements", "attentions", "optimizers")
    is_varied = [getattr(settings, axis) != getattr(Settings, axis) for axis in axes]
    named = {}
    for placement, attention, optimizer in itertools.product(*(getattr(settings, a) for a in axes)):
        varied = list(itertools.compress((placement, attention, optimizer), is_varied))
        for norm in settings.norms if takes_a_norm(placement) else [None]:
            name = "/".join(filter(None, [norm, *varied]))
            named[name] = Choice(norm, placement, None if is_resnet else attention, optimizer)
    return named


def build(
    choice: Choice,
    settings: Settings,
    outputs: int,
    seed: int,
    architecture: Architecture | None = None,
) -> nn.Module:
    if architecture:
        return architecture.build(str(choice.norm), seed)
    shared = {"placement": choice.placement, "blocks": settings.blocks, "width": settings.width}
    options: dict[str, Any] = shared | {"seed": seed}
    if settings.model == "resnet":
        return resnet.ResNet(choice.norm, num_classes=outputs, **options)
    options |= {"attention": choice.attention, "heads": settings.heads}
    if settings.model == "vit":
        return ViT(choice.norm, num_classes=outputs, image_size=settings.image_size, **options)
    return GPT(choice.norm, vocabulary=outputs, context=settings.context, **options)


def describe(
    choice: Choice, settings: Settings, architecture: Architecture | None
) -> dict[str, Any]:
    """Return a row's entry in ``results.json``. A row that cannot be built raises."""
    optimizer = OptimizerPlan(choice.optimizer, settings, architecture)
    if architecture:
        plan = architecture.plan(str(choice.norm))
        notes, layers = [plan.recipe.note], list(plan.layers.values())
    elif choice.attention is None:
        notes, layers = resnet.describe(choice.norm, choice.placement, settings.width)
    else:
        parts = design.design(
            choice.norm,
            choice.placement,
            choice.attention,
            for_images=settings.model == "vit",
            **{name: getattr(settings, name) for name in ("blocks", "width", "heads", "context")},
        )
        notes = [parts.recipe.note, parts.placement.setup.note]
        layers = list(parts.plan.layers.values()) if parts.plan else []
    has_kernels = all("fused" in catalog.lookup(layer).traits for layer in layers)
    uses_kernels = settings.device.startswith("cpu") and current_backend() != "reference"
    return {
        **choice._asdict(),
        **({"placement": None, "attention": None} if architecture else {}),  # it has its own
        "learning_rates": list(optimizer.learning_rates),
        "recipe": "; ".join(filter(None, [*notes, optimizer.note])),
        "fused": has_kernels and uses_kernels,
    }


def rough_bytes(settings: Settings, vocabulary: int, architecture: Architecture | None) -> int:
    """Estimate a training step's memory: four floats a weight, and what backward keeps."""
    blocks, width, batch = settings.blocks, settings.width, settings.batch_size
    if settings.model == "resnet":
        return 4 * blocks * width * (500 * width + batch * settings.image_size**2)
    tokens = batch * (PATCHES**2 if settings.model == "vit" else settings.context)
    weights = (12 * blocks * width + 2 * vocabulary) * width
    if architecture:
        blocks, width = architecture.blocks, architecture.width
        weights = architecture.count_parameters()
    return 4 * (4 * weights + (16 * blocks * width + 3 * vocabulary) * tokens)
