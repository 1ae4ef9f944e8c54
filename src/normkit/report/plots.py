"""Plots as SVG text. They use no pyplot, so they need no screen and change no global state."""

import io
import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter, NullLocator

from normkit.report.table import printable

_STYLE: Any = {
    "text.parse_math": False,  # a "$" in a name is a dollar sign
    "svg.hashsalt": "normkit",  # the same results give the same file
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e9ee",
    "legend.frameon": False,
    "legend.fontsize": 9,
    "lines.linewidth": 1.3,
}
_COLOURS = [f"C{index}" for index in range(10)]
_MARKERS = "os^Dv<P>X*h"  # as colours alone do not tell ten lines apart
_DASHES = ("-", "--", ":", "-.")
_MOST_BANDS, _MOST_TICKS = 4, 8
_LEGEND_CHARACTERS = 76  # in a row


class Series(NamedTuple):
    """A line, with an optional band around it. NaN leaves a gap."""

    x: Sequence[float]
    y: Sequence[float]
    band: tuple[Sequence[float], Sequence[float]] | None = None


def lines(
    series: Mapping[str, Series],
    *,
    x_label: str,
    y_label: str,
    log_x_ticks: Sequence[float] = (),
    log_y: bool = False,
    markers: bool = False,
    joined: bool = True,
) -> str:
    """Draw one line per name. A name's colour follows its position, so that plots agree.

    Bands are left out among more than four lines, where they would hide each other.
    """
    labels = [_label(name) for name in series]
    columns = max(1, _LEGEND_CHARACTERS // (max(map(len, labels), default=0) + 7))
    with matplotlib.rc_context(_STYLE):
        figure, axes = _canvas(3.4 + 0.19 * math.ceil(len(labels) / columns))
        handles = []
        for index, (x, y, band) in enumerate(series.values()):
            cycle, position = divmod(index, len(_COLOURS))
            colour, dashes = _COLOURS[position], _DASHES[cycle % len(_DASHES)] * joined
            marker = _MARKERS[index % len(_MARKERS)] if markers or len(x) == 1 else None
            handles += axes.plot(x, y, color=colour, linestyle=dashes, marker=marker, markersize=4)
            if band and len(series) <= _MOST_BANDS:
                axes.fill_between(x, *band, color=colour, alpha=0.15, linewidth=0)
        if log_x_ticks:
            axes.set_xlim(min(log_x_ticks) / 1.3, max(log_x_ticks) * 1.3)
            axes.set_xscale("log")
            ticks = log_x_ticks[:: math.ceil(len(log_x_ticks) / _MOST_TICKS)]
            axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
            axes.xaxis.set_minor_locator(NullLocator())
        elif all(isinstance(value, int) for one in series.values() for value in one.x):
            axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
        if log_y:
            _use_log_y(axes, [value for one in series.values() for value in one.y])
        axes.set(xlabel=_label(x_label, 60), ylabel=_label(y_label, 40))
        figure.legend(handles, labels, loc="outside lower center", ncols=columns)
        return _to_svg(figure)


def intervals(values: Mapping[str, tuple[float | None, float | None]], *, x_label: str) -> str:
    """Draw each name's value and its ± interval in a row, in the colours that `lines` gives."""
    with matplotlib.rc_context(_STYLE):
        figure, axes = _canvas(max(2.0, 0.9 + 0.32 * len(values)))
        axes.axvline(0, color="#4a5568", linewidth=1)
        for index, (value, error) in enumerate(values.values()):
            if value is not None:
                colour, marker = _COLOURS[index % len(_COLOURS)], _MARKERS[index % len(_MARKERS)]
                axes.errorbar(value, index, xerr=error, color=colour, marker=marker, capsize=3)
        axes.set_yticks(range(len(values)), [_label(name) for name in values])
        axes.set(xlabel=_label(x_label, 60), ylim=(len(values) - 0.5, -0.5))
        return _to_svg(figure)


def thumbnails(series: Mapping[str, Series], *, columns: int = 6) -> str:
    """Draw each name's points small, around an origin and on a scale of their own."""
    rows = -(-len(series) // columns)
    with matplotlib.rc_context(_STYLE):
        # All on one canvas: matplotlib takes a tenth of a second for each pair of axes.
        figure = Figure(figsize=(1.8 * columns, 1.7 * rows))
        axes = figure.add_axes((0, 0, 1, 1), xlim=(-0.5, columns - 0.5), ylim=(0.6 - rows, 0.6))
        axes.set_axis_off()
        for index, (name, (x, y, _)) in enumerate(series.items()):
            across, up = index % columns, -(index // columns)
            wide, high = (max(map(abs, values), default=0) or 1 for values in (x, y))
            cross_x = [across - 0.42, across + 0.42, math.nan, across, across]
            axes.plot(cross_x, [up, up, math.nan, up - 0.3, up + 0.3], color="#dde1e8", linewidth=1)
            points = [across + 0.42 * v / wide for v in x], [up + 0.3 * v / high for v in y]
            axes.plot(*points, "o", color="C0", markersize=2)
            ranges = (f"±{end:,.0f}" if end > 100 else f"±{end:.3g}" for end in (wide, high))
            label = "\n".join([*textwrap.wrap(_label(name, 60), 30), " to ".join(ranges)])
            axes.text(across, up + 0.32, label, fontsize=7, horizontalalignment="center")
        return _to_svg(figure)


def _use_log_y(axes: Axes, values: Sequence[float]) -> None:
    """Take a logarithmic axis if the values span enough for one to help."""
    positive = [value for value in values if 0 < value < math.inf]
    if positive and max(positive) > 100 * min(positive):
        axes.set_yscale("log", nonpositive="mask")
        # The default labels are set as mathematics, which is turned off.
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())


def _label(name: str, longest: int = 30) -> str:
    half = longest // 2
    return printable(name if len(name) <= longest else f"{name[: half - 1]}…{name[-half:]}")


def _canvas(height: float) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(6.0, height), layout="constrained")
    return figure, figure.add_subplot()


def _to_svg(figure: Figure) -> str:
    buffer = io.StringIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return buffer.getvalue()
