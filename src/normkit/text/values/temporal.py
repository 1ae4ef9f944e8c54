"""The step for a column of dates: the order of their fields, and the century of short years."""

import re
from collections.abc import Iterable

from normkit.text.values.cells import Cell, Dated, tidied
from normkit.text.values.columns import ColumnStep, Outcome
from normkit.text.values.dates import ORDERS
from normkit.text.values.evidence import Evidence, Undecided
from normkit.text.values.profile import Profile
from normkit.text.values.settings import Settings

_ORDERS = {"dmy": "the day first", "mdy": "the month first", "ymd": "the year first"}
_YEAR = re.compile(r"\s*([12]\d{3})(?!\d)")
_SLACK = 1  # years, since a season or a fiscal year runs into the next


class DateStep(ColumnStep):
    """Writes dates in ISO 8601. No century is assumed: the table or a setting must give it."""

    def __init__(self, profile: Profile, own: Settings) -> None:
        super().__init__(profile, "date")
        stated = self._settings.date_order
        self._orders = profile.order.settle(_ORDERS, own.date_order, stated, "--date-order")
        if len(self._orders) == 1 and profile.order:
            self.reading.append(_ORDERS[self._orders[0]].removeprefix("the "))
        if stated and stated not in self._orders:
            proof = profile.order.against[stated]
            self.notes.append(f"{proof!r} shows that the order is not {stated}.")
        self._first_year = self._settings.first_year
        if profile.year_column:
            self.reading.append(f"centuries from {profile.year_column[:40]!r}")
        elif short := profile.first.get("short year"):
            if "maybe day" in profile.first and not (own.first_year or "no day" in profile.first):
                raise Undecided(
                    f"the number in {profile.first['maybe day']!r} may be a day or a year. "
                    "Pass --first-year COLUMN=YEAR if it is a year."
                )
            self._first_year = own.first_year or self._shown_first_year() or self._first_year
            if not self._first_year:
                raise Undecided(
                    f"nothing shows the century of {short!r}. Pass --first-year YEAR, or "
                    "COLUMN=YEAR, with the earliest year that it may hold."
                )
            self.reading.append(f"short years from {self._first_year}")

    def _shown_first_year(self) -> int | None:
        """Return where the column's full years start, if all its short ones lie among them."""
        full, short = self._profile.full_years, self._profile.short_years[self._orders[0]]
        if not full:
            return None
        first, last = min(full) - _SLACK, max(full) + _SLACK
        among = all(first + (year - first) % 100 <= last for year in short)
        return first if among and last - first < 100 else None

    def _read(self, cell: Cell) -> Outcome:
        text = tidied(cell) or ""
        first_year = cell.year - 50 if isinstance(cell, Dated) else self._first_year
        date, *others = {self._profile.date(text, order, first_year) for order in self._orders}
        if not date or others or (date.short_year and not first_year):
            return Outcome(str(cell), None)
        return Outcome(date.text, "date")


class YearColumn:
    """Checks that another column holds, row by row, the years of a column's short dates.

    Attributes:
        order: What the years show of the order, as 2024 does beside ``24-01-15``.
    """

    def __init__(self, profile: Profile) -> None:
        self._profile, self.order = profile, Evidence()

    @property
    def agrees(self) -> bool:
        return len(self.order.against) < len(ORDERS)

    def add(self, dates: Iterable[Cell], years: Iterable[Cell]) -> None:
        for cell in dict.fromkeys(map(dated, dates, years)):
            text = tidied(cell) or ""
            year = cell.year if isinstance(cell, Dated) else 0
            found = {order: self._profile.date(text, order, year and year - 50) for order in ORDERS}
            if any(date and date.short_year for date in found.values()):
                near = {
                    order: date if date and abs(date.year - year) <= _SLACK else None
                    for order, date in found.items()
                }
                self.order.add(text, near)


def dated(cell: Cell, year: Cell) -> Cell:
    """Return a cell together with the year that another cell of its row starts with, if any."""
    match = _YEAR.match(str(year))
    return Dated(cell, int(match[1])) if match and isinstance(cell, str) else cell
