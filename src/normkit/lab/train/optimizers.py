"""The optimizer of one row of a comparison."""

from typing import cast

import torch
from torch import nn

from normkit import catalog
from normkit._variant import Variant
from normkit.errors import unknown
from normkit.functional.ranks import is_sharded
from normkit.lab.config import Settings
from normkit.lab.models.architecture import Architecture
from normkit.lab.variants import accepted
from normkit.optim import param_groups
from normkit.weights import FixupBlock, fixup_param_groups

_BETAS = (0.9, 0.95)

# The optimizers' own grids suit the GPT. The other models do best at these multiples of them.
_RATE_FACTORS = {"gpt": 1, "resnet": 0.5, "vit": 0.25}


class OptimizerPlan:
    """An optimizer with its paper's options, under the user's own, and its grid of rates."""

    def __init__(
        self, optimizer: str, settings: Settings, architecture: Architecture | None = None
    ) -> None:
        variant = Variant.parse(optimizer).leaving("lr", "params", "weight_decay")
        known = {method.name: method for method in catalog.methods("optimizer")}
        if variant.method not in known:
            raise unknown("optimizer", variant.method, known)
        self._method, self._weight_decay = known[variant.method], settings.weight_decay
        catalog.check_options(self._method, variant.options)
        width = architecture.width if architecture else settings.width
        recipe = self._method.recipe(width)
        self.note = recipe.note
        self._device_fuses = settings.device.startswith(("cpu", "cuda"))
        self._options = accepted(self._method, betas=_BETAS)
        self._options |= {**recipe.options.get("optimizer", {}), **variant.options}
        own = self._method.learning_rates or known["adamw"].learning_rates
        if architecture:  # the best rate falls about as the width grows
            rates = [float(f"{rate * min(1, Settings.width / width):.2g}") for rate in own]
        else:
            rates = [rate * _RATE_FACTORS[settings.model] for rate in own]
        self.learning_rates = settings.learning_rates or sorted(set(rates))

    def build(self, model: nn.Module, learning_rate: float) -> torch.optim.Optimizer:
        groups = param_groups(model, self._weight_decay)
        if any(isinstance(module, FixupBlock) for module in model.modules()):
            _, scalars = fixup_param_groups(model, learning_rate)
            slow = set(scalars["params"])
            for group in groups:
                group["params"] = [p for p in group["params"] if p not in slow]
            groups.append(scalars | {"weight_decay": 0.0})
        # Of torch's fused steps, only Adam's take shards.
        takes = self._method.name == "adamw" or not any(map(is_sharded, model.parameters()))
        fused = accepted(self._method, fused=(self._device_fuses and takes) or None)
        optimizer = self._method.build(groups, lr=learning_rate, **fused | self._options)
        return cast("torch.optim.Optimizer", optimizer)
