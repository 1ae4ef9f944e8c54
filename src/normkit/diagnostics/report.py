"""A diagnosis as tables, for a terminal and for a page."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from normkit.diagnostics.statistics.signal import Row
from normkit.diagnostics.structure.placement import PLACEMENTS
from normkit.report import page
from normkit.report.table import Table

if TYPE_CHECKING:
    from normkit.diagnostics.result import Diagnosis
    from normkit.report.terminal import Section

_BLOCK_COLUMNS = {
    "name": "Block",
    "variance": "Variance",
    "variance_without_first": "No 1st",
    "mean": "Mean",
    "peak": "Peak",
    "branch_ratio": "Branch",
    "angular_distance": "Angle",
    "influence": "Influence",
    "entropy": "Entropy",
    "gradient_norm": "Gradient",
}
_LEGEND = (
    "The stream after each block. No 1st: its variance without the first token. Branch: the "
    "largest branch over its skip, in rms. Angle: angular distance. Entropy: attention's, in nats."
)
_STREAM_COLUMNS = {
    "site": "Read at",
    "block": "After block",
    "variance": "Variance",
    "variance_without_first": "Without first",
    "mean": "Mean",
    "mean_without_first": "Mean without first",
    "peak": "Peak",
    "median": "Median",
    "branch_ratio": "Branch",
}
_NORM_COLUMNS = {
    "name": "Norm",
    "kind": "Kind",
    "eps": "Eps",
    "placement": "Placement",
    "foldable": "Folds",
    "convertible": "To RMS",
}
_NORM_MEASURES = {
    "variance": "Input variance",
    "float16_headroom": "float16 headroom",
    "eps_share": "Eps share",
    "dead_gains": "Dead gains",
    "running_mean_shift": "Mean shift",
    "running_variance_ratio": "Variance ratio",
    "time_share": "Time share",
}
_PLACE_COLUMNS = {"site": "Read at", "block": "After block"}


def _cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e3 <= abs(value) < 1e6 else f"{value:.3g}"
    return "" if value is None else str(value)


def _table(rows: Sequence[Row], columns: Mapping[str, str]) -> Table:
    """Lay records out, without the columns that none of them fills."""
    keys = [key for key in columns if any(row.get(key) is not None for row in rows)]
    numeric = [
        index
        for index, key in enumerate(keys)
        if not any(isinstance(row.get(key), str | bool) for row in rows)
    ]
    cells = [[_cell(row.get(key)) for key in keys] for row in rows]
    return Table([columns[key] for key in keys], cells, numeric)


def block_rows(diagnosis: Diagnosis) -> list[Row]:
    """Join each block's record with the stream that leaves it, and its attention."""

    def pick(choose: Callable[..., Any], rows: list[Row], index: int, key: str) -> Row:
        values = (row[key] for row in rows if row["block"] == index and row[key] is not None)
        return {key: choose(values, default=None)}

    leaving = {row["block"]: row for row in diagnosis.stream}
    return [
        leaving[index]
        | block
        | pick(max, diagnosis.stream, index, "branch_ratio")
        | pick(min, diagnosis.attention, index, "entropy")
        for index, block in enumerate(diagnosis.blocks)
    ]


def _depth_table(diagnosis: Diagnosis) -> Table:
    if diagnosis.blocks:
        return _table(block_rows(diagnosis), _BLOCK_COLUMNS)
    return _table(diagnosis.stream, _STREAM_COLUMNS)


def _alike_norms(diagnosis: Diagnosis) -> Table:
    """One row for all the norms that differ in nothing but their name."""
    groups: dict[tuple[Any, ...], list[Row]] = {}
    for row in diagnosis.norms:
        groups.setdefault(tuple(row.get(key) for key in _NORM_COLUMNS)[1:], []).append(row)
    rows = [
        first | {"count": 1 + len(others), "name": first["name"] + ", ..." * bool(others)}
        for first, *others in groups.values()
    ]
    return _table(rows, {"count": "Count", **_NORM_COLUMNS})


def overview(diagnosis: Diagnosis) -> str:
    kinds = Counter({row["name"]: row["kind"] for row in diagnosis.norms}.values())
    listing = ", ".join(f"{count} {kind}" for kind, count in kinds.most_common()) or "no norms"
    blocks = _count(len(diagnosis.blocks), "residual block")
    batches = _count(diagnosis.batches, "batch", "batches")
    mode = "training" if diagnosis.training else "eval"
    text = f"{listing} and {blocks}, on {batches} in {mode} mode."
    headrooms = [row.get("float16_headroom") for row in (*diagnosis.norms, *diagnosis.stream)]
    least = min((room for room in headrooms if room is not None and room >= 0), default=math.inf)
    if 0 < least < math.inf:
        text += f" Headroom to float16's limit: {_cell(least)} times."
    if diagnosis.time:
        text += f" Time in norms: {diagnosis.time['norm_share']:.1%}."
    return text


def _count(number: int, singular: str, plural: str = "") -> str:
    return f"{number or 'no'} {singular if number == 1 else plural or singular + 's'}"


def sections(diagnosis: Diagnosis) -> list[Section]:
    """Return what a terminal shows. The findings come last, where the eye ends up."""
    findings = diagnosis.findings
    parts: list[Section] = [f"{diagnosis.model}: {overview(diagnosis)}", *diagnosis.notes]
    parts += [*([_alike_norms(diagnosis)] if diagnosis.norms else []), _depth_table(diagnosis)]
    parts += [_LEGEND, ""] if diagnosis.blocks else []
    parts.append(f"{_count(len(findings), 'finding').capitalize()}{':' if findings else '.'}")
    for number, finding in enumerate(findings, 1):
        parts += ["", f"{number}. {finding.summary}", f"   {finding.evidence}"]
        parts += [f"   {finding.advice}", f"   {finding.call}"]
    return parts


def report(diagnosis: Diagnosis) -> tuple[str, list[page.Html]]:
    """Return a page's title and parts."""
    from normkit.diagnostics.figures import curves, figures  # matplotlib is slow to import

    findings = diagnosis.findings
    cards = [page.card(f.summary, [f.evidence, f.advice], f.call) for f in findings]
    reasons = {"why_not_foldable": "Why it does not fold", "why_not_convertible": "Why not to RMS"}
    massive = {
        key: key.capitalize() for key in ("sample", "position", "channel", "value", "median")
    }
    outliers = {"channel": "Channel", "ratio": "Times the median", "token_share": "Share of tokens"}
    entropies = {
        "site": "Attention",
        "block": "Block",
        "entropy": "Entropy",
        "lowest_head_entropy": "Lowest head",
        "uniform_entropy": "If even",
    }
    placements = {row["placement"] for row in diagnosis.norms}
    obstacles = [row for row in diagnosis.norms if any(row.get(key) for key in reasons)]
    details = {
        "Every norm": (diagnosis.norms, _NORM_COLUMNS | _NORM_MEASURES),
        "Obstacles to rewrites": (obstacles, {"name": "Norm", **reasons}),
        "The stream after every sum": (diagnosis.stream, _STREAM_COLUMNS),
        "Massive activations": (diagnosis.massive_activations, _PLACE_COLUMNS | massive),
        "Outlier channels": (diagnosis.outlier_channels, _PLACE_COLUMNS | outliers),
        "Attention": (diagnosis.attention, entropies),
    }
    parts = [
        *map(page.paragraph, [overview(diagnosis), *diagnosis.notes]),
        page.heading("Findings"),
        *(cards or [page.paragraph("None.")]),
        page.heading("Plots"),
        page.figures(figures(diagnosis)),
        page.heading("Norms"),
        page.table(_alike_norms(diagnosis)),
        page.bullets(f"{name}: {text}" for name, text in PLACEMENTS.items() if name in placements),
        page.figures(curves(diagnosis), wide=True),
        page.heading("By depth"),
        page.table(_depth_table(diagnosis)),
        *([page.bullets([_LEGEND])] if diagnosis.blocks else []),
        page.heading("Details"),
        *(
            page.folded(f"{title} ({len(rows)})", [page.table(_table(rows, columns))])
            for title, (rows, columns) in details.items()
            if rows
        ),
    ]
    return f"Diagnosis of {diagnosis.model}", parts
