"""Telling a last row of totals from a last row about a company called Total."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction

from normkit.text.values.cells import Cell, is_blank, may_be_blank, tidied
from normkit.text.values.columns import Outcome

MOST_ROWS = 5  # of totals, averages and the like below one table

_LABEL = re.compile(
    r"(?:(?:grand|sub|overall)[ -]?)?"
    r"(?:totals?|totale|totaal|totalt|sum|summe|suma|gesamt|gesamtsumme|insgesamt|razem|итого|всего"
    r"|iš viso|合计|合計|总计|(?P<mean>average|avg|mean|durchschnitt|moyenne))\b\.?(?P<rest>.*)",
    re.IGNORECASE,
)
_FORMULA = re.compile(r"=(?:SUM|SUBTOTAL|AVERAGE)\(")
_TOLERANCE = Fraction(1, 1000)  # of the sum, for totals that were taken before rounding


@dataclass(frozen=True)
class Label:
    """The first cell of a row that may hold totals."""

    column: int
    mean: bool
    alone: bool  # the word has nothing after it, unlike in "Total Recall"


def starts_with_label(row: Sequence[Cell]) -> bool:
    """Whether a row's first filled cell is such a label alone, whatever follows it."""
    first = next((cell for cell in row if str(cell).strip()), "")
    match = _LABEL.fullmatch((tidied(first) or "").strip("*"))
    return bool(match and match["rest"].strip() in ("", ":"))


def find_label(row: Sequence[Cell]) -> Label | None:
    """Return a row's label, if it starts with one and goes on with numbers alone."""
    label = None
    figures = 0
    for column, cell in enumerate(row):
        if (text := tidied(cell)) is None:
            return None
        if is_blank(text) or may_be_blank(text):
            continue
        if label is None:
            if not (match := _LABEL.fullmatch(text.strip("*"))):
                return None
            label = Label(column, bool(match["mean"]), match["rest"].strip() in ("", ":"))
        elif not re.search(r"\d|^=", text):  # a formula may have no saved result
            return None
        else:
            figures += 1
    return label if figures else None


class Sums:
    """Each column's sum, and how many numbers it has."""

    def __init__(self, width: int) -> None:
        self._sums, self._counts = [Fraction(0)] * width, [0] * width

    def add(self, column: int, outcomes: Iterable[tuple[Outcome, int]]) -> None:
        for outcome, count in outcomes:
            if len(outcome.ends) == 1:
                self._sums[column] += count * Fraction(outcome.ends[0])
                self._counts[column] += count

    def confirm(self, label: Label, row: Sequence[Outcome]) -> bool:
        """Whether all of a row's figures follow from the rows above, so that it says no more."""
        return all(
            _FORMULA.match(outcome.text) or self._follows(column, outcome, label)
            for column, outcome in enumerate(row)
            if column > label.column and re.search(r"\d|^=", outcome.text)
        )

    def _follows(self, column: int, outcome: Outcome, label: Label) -> bool:
        if len(outcome.ends) != 1 or self._counts[column] <= (not label.alone):
            return False
        expected = self._sums[column] / (self._counts[column] if label.mean else 1)
        last_place = Fraction(1, 10 ** len(outcome.ends[0].partition(".")[2]))
        slack = max(_TOLERANCE * abs(expected), last_place / 2)
        return abs(Fraction(outcome.ends[0]) - expected) <= slack
