"""A comparison as one self-contained page."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from normkit.lab.results import presentation, signal_plots
from normkit.report import page
from normkit.report.table import Table

if TYPE_CHECKING:
    from normkit.lab.results.comparison import Comparison
    from normkit.lab.results.run import Run
    from normkit.report.plots import Series

_MOST_TICKS = 7


def render(comparison: Comparison) -> str:
    settings, data = comparison.settings, comparison.data
    headline, *remarks = presentation.notes(comparison)
    recipes = [
        [name, comparison.variants[name]["recipe"] or "the defaults"]
        for name in comparison.variants
    ]
    sizes = [f"{count:,} {split}" for split, count in presentation.sizes(comparison).items()]
    if settings.for_images:
        facts = {"folder": data["sources"], "images": sizes, "classes": len(data["classes"])}
    else:
        facts = {"text": data["sources"], f"{presentation.unit(comparison)}s": sizes}
    facts |= settings.to_dict()
    facts["learning_rates"] = facts["learning_rates"] or "each optimizer's own"
    if comparison.configuration:
        facts["configuration"] = [f"{k} {v}" for k, v in comparison.configuration.items()]
    facts["versions"] = [f"{name} {version}" for name, version in comparison.versions.items()]
    rows = [
        [name, ", ".join(map(str, value)) if isinstance(value, list) else str(value)]
        for name, value in facts.items()
    ]
    parts = [
        page.paragraph(headline),
        page.table(presentation.table(comparison)),
        page.bullets([*remarks, "Small, short runs say little about large models."]),
        page.heading("Plots"),
        page.figures(_figures(comparison)),
        *_signal_section(comparison),
        page.heading("Recipes"),
        page.paragraph("Options in a variant's name override its recipe."),
        page.table(Table(["Variant", "Set up with"], recipes)),
        page.heading("Settings"),
        page.table(Table(["Setting", "Value"], rows)),
    ]
    if skipped := data.get("skipped"):
        listed = Table(["File", "Cause"], list(skipped.items()))
        parts += [page.heading("Skipped files"), page.table(listed)]
    return page.document("Comparison of norms", parts)


def _figures(comparison: Comparison) -> dict[str, str]:
    from normkit.report import plots  # matplotlib takes a while to import

    names = [standing.variant for standing in comparison.standings]
    runs = comparison.runs
    sound = {
        name: [run for run in runs if run["variant"] == name and not run["diverged"]]
        for name in names
    }
    rates = sorted({rate for name in comparison.variants for rate in comparison.grid(name)})
    ticks = rates[:: -(-len(rates) // _MOST_TICKS)]
    tuning = {
        (run["variant"], run["learning_rate"]): run["tune_loss"]
        for run in comparison.finished
        if run["seed"] == 0 and run["tune_loss"] is not None
    }

    def over_steps(curve: str, label: str) -> str:
        series = {name: _mean_curve(sound[name], curve) for name in names}
        return plots.lines(series, x_label="step", y_label=label, markers=curve == "val_loss")

    losses = {name: [run["val_loss"] or 0.0 for run in sound[name]] for name in names}
    grids = {
        name: plots.Series(
            comparison.grid(name), [tuning.get((name, r), math.nan) for r in comparison.grid(name)]
        )
        for name in names
    }
    banded = "the mean over seeds, and their range. Diverged runs are left out."
    return {
        "Final validation loss: a dot for each seed, and a bar at the mean.": plots.dots(
            losses, x_label=f"validation loss ({presentation.loss_unit(comparison)})"
        ),
        "The choice of rate, on the tuning split. A missing point diverged.": plots.lines(
            grids, x_label="learning rate", y_label="tuning loss", log_x_ticks=ticks, markers=True
        ),
        f"Training loss: {banded}": over_steps("train_loss", "training loss"),
        f"Validation loss: {banded}": over_steps("val_loss", "validation loss"),
        f"Gradient norm before clipping: {banded}": over_steps("gradient_norm", "gradient norm"),
    }


def _signal_section(comparison: Comparison) -> list[page.Html]:
    def lines(curve: str) -> dict[str, Series]:
        runs = [run for run in comparison.runs if curve in run["curves"] and not run["diverged"]]
        return {
            name: _mean_curve([run for run in runs if run["variant"] == name], curve)
            for name in (standing.variant for standing in comparison.standings)
        }

    figures = signal_plots.figures(lines)
    explanation = (
        "Measured on a training batch, in eval mode: by block at the last step, and by step at "
        "each validation. Fluctuations are those of the median channel at a norm's input, averaged "
        "over the norms. The smaller they are, the better batch statistics would work there."
    )
    parts = [page.heading("Signal"), page.paragraph(explanation), page.figures(figures)]
    return parts if figures else []


def _mean_curve(runs: Sequence[Run], curve: str) -> Series:
    import numpy as np

    from normkit.report.plots import Series

    if not runs:
        return Series([], [])
    values = np.array([run["curves"][curve]["value"] for run in runs], dtype=float)
    band = (values.min(0).tolist(), values.max(0).tolist())
    return Series(runs[0]["curves"][curve]["step"], values.mean(0).tolist(), band)
