"""Comparisons whose losses come from a formula, so that the right verdict is known."""

import math

from normkit.lab import Comparison, Settings

GRID = [0.002, 0.006, 0.02]
UNTRAINED = 5.5
_DATA = {"sources": ["a formula"], "sha256": "0", "overlap": 0.0, "notices": []}
_DATA |= {"tokens": {"train": 10**6, "tune": 1000, "validation": 1000}}


def bowl(entry, best=0.006, steepness=0.1):
    """The loss that a learning rate gives up, with a little noise of seeds."""
    wobble = math.sin(sum(map(ord, entry.variant)) * (entry.seed + 1) ** 2)
    return steepness * math.log(entry.learning_rate / best) ** 2 + 0.002 * wobble


def finished_run(entry, losses, lengths, **fields):
    """``losses`` has a value for each length. The last is ``None`` if the run diverged."""
    stages = [{"steps": n, "val_loss": loss} for n, loss in zip(lengths, losses, strict=True)]
    curve = {"step": list(lengths), "value": list(losses)}
    return {
        **entry._asdict(),
        **dict.fromkeys(("val_loss", "tune_loss"), losses[-1]),
        **dict.fromkeys(("memory_bytes", "activation_bytes", "optimizer_bytes"), 1),
        **{"val_accuracy": None, "diverged": losses[-1] is None, "steps": lengths[-1]},
        **{"shorter": stages[:-1], "spikes": 0, "tokens_per_second": 1.0, "parameters": 1000},
        "curves": dict.fromkeys(("train_loss", "val_loss", "gradient_norm"), curve),
        **fields,
    }


def simulate(formulas, *, described=(), fields=lambda entry: {}, data=(), **settings):
    """Run a comparison in which each variant's loss is ``formula(entry, steps)``."""
    settings = Settings.from_mapping(settings)
    variants = {
        name: {"norm": name, "placement": "pre", "attention": "softmax", "optimizer": "adamw"}
        | {"learning_rates": list(settings.learning_rates or GRID), "recipe": "", "fused": True}
        | {"initial_loss": UNTRAINED, "step_seconds": 0.01, "apply": f"use({name!r})"}
        | dict(described).get(name, {})
        for name in formulas
    }
    comparison = Comparison(settings, _DATA | dict(data), variants, {})
    while entry := comparison.next_run():
        assert comparison.planned > len(comparison.finished)
        losses = [formulas[entry.variant](entry, steps) for steps in settings.lengths]
        comparison.finished.append(finished_run(entry, losses, settings.lengths, **fields(entry)))
    assert comparison.planned == len(comparison.finished)
    return comparison


def steady(loss, **shape):
    return lambda entry, steps: loss + bowl(entry, **shape)


def verdicts(comparison):
    return {row.variant: row.verdict for row in comparison.standings}
