"""A diagnosis in plots."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from normkit.diagnostics.report import block_rows
from normkit.diagnostics.statistics.signal import Row
from normkit.report import plots

if TYPE_CHECKING:
    from normkit.diagnostics.result import Diagnosis


def figures(diagnosis: Diagnosis) -> dict[str, str]:
    """Return SVG pictures by caption, leaving out those with nothing to show."""
    stream, blocks = diagnosis.stream, block_rows(diagnosis)
    norms = [row for row in diagnosis.norms if row.get("call") is not None]
    along = "place in the stream" if blocks else "norm"
    is_sequence = any(row["variance_without_first"] is not None for row in stream)
    propagation = {
        "channel_squared_mean": "squared mean",
        "channel_variance": "variance",
        "branch_variance": "branch variance",
    }
    fluctuations = {
        "mean_fluctuation": "mean",
        "variance_fluctuation": "variance",
        "mean_square_fluctuation": "mean square",
    }
    entropies = {"entropy": "all heads", "lowest_head_entropy": "lowest", "uniform_entropy": "even"}
    drawn = {
        "The stream's variance.": _by_depth(
            stream, along, "variance", _both("variance"), log_y=True
        ),
        "The stream's mean.": _by_depth(stream, along, "mean", _both("mean")),
        "Signal Propagation Plot: each channel's statistics, averaged over the channels.": (
            None if is_sequence else _by_depth(stream, along, "", propagation, log_y=True)
        ),
        "The stream's largest and median magnitude. float16 ends at 65,504.": _by_depth(
            stream, along, "magnitude", {"peak": "largest", "median": "median"}, log_y=True
        ),
        "Each branch against the stream that it is added to, in root mean square.": _by_depth(
            stream, along, "ratio", {"branch_ratio": "branch / skip"}, log_y=True
        ),
        "How far each block turns the stream. Near zero, it does little.": _by_depth(
            blocks, "block", "", {"angular_distance": "angular distance", "influence": "influence"}
        ),
        "The gradient of each block's parameters.": _by_depth(
            blocks, "block", "norm", {"gradient_norm": "gradient"}, log_y=True
        ),
        "The entropy of attention's weights, and what even weights would have.": _by_depth(
            diagnosis.attention, "attention layer", "nats", entropies
        ),
        "How much a channel's statistics vary between batches, at each norm's input.": _by_depth(
            norms, "norm", "relative deviation", fluctuations, log_y=True
        ),
        "Running statistics against the data, beyond chance. A fit has 0 and 1.": _by_depth(
            norms,
            "norm",
            "",
            {"running_mean_shift": "mean shift", "running_variance_ratio": "variance ratio"},
        ),
    }
    return {caption: svg for caption, svg in drawn.items() if svg}


def _both(key: str) -> dict[str, str]:
    return {key: "all", f"{key}_without_first": "without the first"}


def _by_depth(
    rows: Sequence[Row],
    x_label: str,
    y_label: str,
    names: Mapping[str, str],
    *,
    log_y: bool = False,
) -> str | None:
    series = {}
    for key, name in names.items():
        x: list[int] = []
        y: list[float] = []
        for index, row in enumerate(rows):
            if index and row.get("stream") != rows[index - 1].get("stream"):
                x, y = [*x, index], [*y, math.nan]  # a gap between an encoder and its decoder
            value = row.get(key)
            x.append(index)
            y.append(value if value is not None and math.isfinite(value) else math.nan)
        if not all(map(math.isnan, y)):
            series[name] = plots.Series(x, y)
    if not series:
        return None
    return plots.lines(series, x_label=x_label, y_label=y_label, log_y=log_y, markers=True)


def curves(diagnosis: Diagnosis) -> dict[str, str]:
    """Return one picture of every norm's curve, by its caption."""
    series = {
        curve["site"] + f" ({curve['call'] + 1})" * bool(curve["call"]): plots.Series(
            curve["input"], curve["output"]
        )
        for curve in diagnosis.curves
    }
    caption = (
        "Each norm's mean output, before gain and bias, against its input. An S shape means that "
        "it squashes large values, as DyT does. Below each name: the range of input and output."
    )
    return {caption: plots.thumbnails(series)} if series else {}
