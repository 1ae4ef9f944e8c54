"""The step for a column of numbers: its decimal mark, and how each amount is written."""

import functools
import operator
import re
from collections.abc import Sequence

from normkit.text.values import headers
from normkit.text.values.amounts import Amount, Amounts
from normkit.text.values.cells import Cell, Stored, tidied
from normkit.text.values.column_unit import ColumnUnit
from normkit.text.values.columns import ColumnStep, Outcome
from normkit.text.values.decimals import Number, plain
from normkit.text.values.doubts import check_numbers, shown_numbers
from normkit.text.values.profile import PLAIN, Profile
from normkit.text.values.settings import Settings
from normkit.text.values.units import FRACTION, MONEY, RATIO

_MARKS = {".": "a decimal point", ",": "a decimal comma"}
_SCALES = {3: "thousands", 6: "millions", 9: "billions"}
_PLAIN_PAIR = re.compile(r"\d+-\d+")
_RULES = {MONEY: "currency", RATIO: "percent"}
_WRITTEN_WITH_A_POINT = {"$", "USD", "GBP", "¥", "JPY", "CNY", "INR", "KRW", "AUD", "NZD", "HKD"}


class NumberStep(ColumnStep):
    """Writes plain decimals in one unit, which moves into the column's name."""

    def __init__(self, profile: Profile, own: Settings) -> None:
        super().__init__(profile, "number")
        check_numbers(profile, told=own._describe_numbers())
        self._shown = shown_numbers(profile)
        self._unit = unit = ColumnUnit(profile, own)
        self.notes += unit.notes
        self._marks = self._choose_marks(own)
        self.reading += unit.reading()
        if unit.scale:
            self.reading.append(f"in {_SCALES[unit.scale]}, as named")
        if target := unit.target:
            stale = unit.header and unit.header.dimension == target.dimension
            if stale or not (self._settings.keep_units or target == FRACTION):
                self.name = headers.with_unit(self.name, target, unit.spelling())

    def _choose_marks(self, own: Settings) -> list[str]:
        profile, stated, target = self._profile, self._settings.decimal, self._unit.target
        dimensions = ["", *sorted({unit.dimension for unit in self._unit.sources})]
        evidence = functools.reduce(operator.or_, map(profile.marks.__getitem__, dimensions))
        unclear = evidence.between.get((".", ","))
        # Only a comma is taken for grouping on indirect signs, since 1.234 may be our own output.
        if unclear and not (stated or evidence.against or "open point" in profile.first):
            usual = target and target.symbol in _WRITTEN_WITH_A_POINT
            # Whoever writes 3 for 3,000 writes 1,2 for 1,200. And 950 does not stand beside 1.234.
            whole = profile.first.get("whole") if "open zero" in profile.first else None
            if (beside := profile.first.get("hundreds", whole)) or usual:
                why = "in this currency" if usual else f"beside {beside!r}"
                self.notes.append(f"{why}, the comma in {unclear!r} marks thousands.")
                stated = "."
        marks = evidence.settle(_MARKS, own.decimal, stated, "--decimal")
        if evidence:
            self.reading.append(_MARKS[marks[0]].removeprefix("a "))
        if stated and stated not in marks:
            self.notes.append(
                f"{evidence.against[stated]!r} shows that the mark is not {stated!r}."
            )
        return marks

    def _read(self, cell: Cell) -> Outcome:
        if not (text := tidied(cell)):
            return Outcome(str(cell), None)
        has_mark = not isinstance(cell, Stored) and ("." in text or "," in text)
        marks, bare = self._marks if has_mark else ["."], self._unit.bare
        if self._settings.places is None and not bare and marks == ["."] and PLAIN.fullmatch(text):
            return Outcome(text, "number", (text,))
        amounts, *others = (self._profile.amounts(text, mark) for mark in marks)
        if others not in ([], [amounts]) or not amounts or not all(map(self._accepts, amounts)):
            return Outcome(str(cell), None)
        if len(amounts) == 2 and self._is_plain_pair(text):
            ends = tuple(plain(amount.number) for amount in amounts)
            return Outcome(str(cell), "range", ends)
        if bare:
            amounts = tuple(end._replace(unit=end.unit or bare) for end in amounts)
        return self._written(amounts)

    def _is_plain_pair(self, text: str) -> bool:
        """Whether to leave a pair as it is. With an en dash it may be a score, and is no date."""
        asked = self._settings.ranges or self._settings.places is not None or self._unit.bare
        return not asked and bool(_PLAIN_PAIR.fullmatch(text))

    def _accepts(self, amount: Amount) -> bool:
        return (not amount.doubt or amount.doubt in self._shown) and self._unit.accepts(amount)

    def _written(self, amounts: Amounts) -> Outcome:
        settings, source, bound = self._settings, amounts[0].unit, amounts[0].bound
        numbers = list(map(self._unit.convert, amounts))
        if self._unit.scale and any(amount.scale for amount in amounts):
            numbers = [Number(number.value / 10**self._unit.scale) for number in numbers]
        if bound and settings.ranges == ("high" if bound[0] == "<" else "low"):
            bound = ""  # the end that was asked for is the one that it has
        ends = tuple(plain(number, settings.places) for number in _picked(numbers, settings.ranges))
        text = (" to " if ends[0].startswith("-") else "-").join(ends)
        if bound:
            text, ends = text + bound if bound == "+" else bound + text, ("", text)
            ends = ends if bound[0] == "<" else ends[::-1]
        unit = self._unit.target or source
        if settings.keep_units and source and unit and unit != FRACTION:
            text += f" {unit.symbol}"
        if amounts[0].bound or len(amounts) == 2:
            return Outcome(text, "band" if amounts[0].bound else "range", ends)
        return Outcome(text, _RULES.get(source.dimension, "unit") if source else "number", ends)


def _picked(ends: Sequence[Number], ranges: str | None) -> Sequence[Number]:
    if ranges == "middle" and len(ends) == 2:
        return [Number((ends[0].value + ends[1].value) / 2)]
    return ends[:1] if ranges == "low" else ends[-1:] if ranges == "high" else ends
