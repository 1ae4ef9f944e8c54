"""A finding, and what the rules that make findings share.

A fault gives one finding, however many layers have it. The rules' limits are rules of thumb.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from normkit.diagnostics.statistics.signal import Row


@dataclass(frozen=True)
class Finding:
    """Something that deserves a look.

    Attributes:
        kind: A fixed name, such as ``"massive_activations"``.
        summary: What is wrong, and why it matters.
        evidence: The numbers behind it.
        advice: What to do.
        call: The normkit call for that, given ``model`` and ``example``.
        sites: Where it shows, the worst first.
    """

    kind: str
    summary: str
    evidence: str
    advice: str
    call: str
    sites: list[str]


def worst_first(rows: Iterable[Row], badness: Callable[[Row], float], limit: float) -> list[Row]:
    return sorted((row for row in rows if badness(row) > limit), key=badness, reverse=True)


def number(row: Row, key: str) -> float:
    """Return a number, or NaN for none, which is over no limit."""
    return math.nan if row.get(key) is None else row[key]


def names(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(row["site"] if "site" in row else row["name"] for row in rows))


def where(rows: list[Row]) -> str:
    first, *others = names(rows)
    return f"{first or 'the model'!r}" + (f" (and {len(others)} more)" if others else "")
