"""Which measures of the signal a comparison keeps, and their plots. This needs no torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from normkit.report.plots import Series

# For each measure: its axis, and its caption.
BY_BLOCK = {
    "variance": ("variance", "The stream's variance after each block, before any norm"),
    "mean": ("mean", "The stream's mean"),
    "branch_ratio": ("branch / skip", "Each block's largest branch against its skip, in rms"),
    "angular_distance": ("angular distance", "How far each block turns the last token"),
    "influence": ("influence", "Each block's influence. Near zero, it does little"),
    "entropy": ("nats", "The entropy of attention's weights, where it has a softmax"),
    "gradient_norm": ("gradient norm", "Each block's gradient, before clipping"),
}
BY_STEP = {
    "peak": ("magnitude", "The stream's largest value"),
    "mean_fluctuation": ("deviations", "How much a channel's mean varies between batches"),
    "variance_fluctuation": ("relative deviation", "How much its variance does"),
    "mean_square_fluctuation": ("relative deviation", "How much its mean square does"),
}


def figures(draw: Callable[[str], Mapping[str, Series]]) -> dict[str, str]:
    """Plot the lines that ``draw`` gives for each curve, unless there are none."""
    from normkit.report import plots  # matplotlib takes a while to import

    drawn = {}
    for scope, x_label, measures in (("block", "block", BY_BLOCK), ("model", "step", BY_STEP)):
        for key, (y_label, caption) in measures.items():
            series = draw(f"{scope}/{key}")
            if any(line.x for line in series.values()):
                drawn[f"{caption}."] = plots.lines(
                    series, x_label=x_label, y_label=y_label, log_y=key != "mean", markers=True
                )
    return drawn
