"""A cell as a date, a moment, a month or a span of two dates, in ISO 8601.

dateutil and its like fill in what is missing, and swap day and month when one order fails. Here
the order is an argument, and a cell either has a date under it or has none.
"""

import datetime
import functools
import re
from typing import NamedTuple

from normkit._extras import require
from normkit.text.values.cells import REMEMBERED

ORDERS = ("dmy", "mdy", "ymd")
LANGUAGES = ("en", "de", "fr", "es", "it", "pt", "nl", "sv", "da", "nb", "pl", "ru")

_ENGLISH = "january february march april may june july august september october november december"
_MONTHS = {
    name: number for number, month in enumerate(_ENGLISH.split(), 1) for name in (month, month[:3])
} | {"sept": 9}
_TIME = re.compile(
    r"(?:T|,? (?:at )?)(?P<hour>\d\d?)"
    r"(?::(?P<minute>\d\d)(?::(?P<second>\d\d)(?P<part>\.\d{1,9})?)?|(?= ?[ap]\.?m))"
    r"(?: ?(?P<half>[ap])\.?m\.?)?"
    r"(?: ?(?P<utc>Z|UTC|GMT)?(?:(?P<hours>[+-](?:0\d|1[0-4]))(?::?(?P<minutes>[0-5]\d))?)?)$",
    re.IGNORECASE,
)
_YEAR_FIRST = re.compile(
    r"(\d{4})(?:([-/])(\d\d?)\2(\d\d?)|(\. ?)(\d\d)\5(\d\d)\.?"
    r"| ?[年년] ?(\d\d?) ?[月월] ?(\d\d?) ?[日일])"
)
_YEAR_LAST = re.compile(r"(\d\d?)([-/]|\. ?)(\d\d?)\2(\d{4}|\d\d)")
_MONTH_ALONE = re.compile(r"(?P<year>\d{4})-(?P<month>\d\d)|(?P<month2>\d\d)/(?P<year2>\d{4})")
_SHORT_MONTH = re.compile(r"([^\W\d]{3,})\.?(?:[-/ ]| ?')(\d\d)")  # Sep-63
_NUMERIC_ORDER = re.compile(r"(?<![\d/.-])\d\d?[-/.] ?\d\d?[-/.] ?\d|/\d\d?[-/.]\d\d?[-/.]\d")
_COMPACT = re.compile(r"(\d{4})(\d\d)(\d\d)")
_SPAN = re.compile(r" (?:-|to) |(?<=\d{4}-\d\d-\d\d)/")
# A year, or two short numbers with a word or a third after the first.
_SHAPE = re.compile(r"(?=\w)\D*+(?:\d{4}(?!\d)|\d\d?(?!\d)(?![.,]\d{1,3}(?: \D*+)?$)\D++\d)")
_TOKEN = re.compile(r"(\d+)(?:st|nd|rd|th|er|º)?|([^\W\d]+)|[ ,./'-]|(.)")
_FILLERS = ("of", "the", "de", "del", "den", "feira", "\u0433", "r")  # the last two mean "year"


class Date(NamedTuple):
    """A date's ISO 8601 text, and whether its century had to be supplied."""

    text: str
    short_year: bool = False

    @property
    def year(self) -> int:
        return int(self.text[:4])


@functools.lru_cache(REMEMBERED)
def read_date(text: str, order: str, first_year: int, *, compact: bool = False) -> Date | None:
    """Read tidied text. ``order`` only matters if the cell does not show it.

    A year of two digits falls in the hundred years from ``first_year``. With ``compact``,
    ``20240131`` is a date.

    >>> [read_date("1/2/24 3:05 pm", order, 1969).text for order in ("dmy", "mdy")]
    ['2024-02-01T15:05', '2024-01-02T15:05']
    """
    if len(ends := _SPAN.split(text)) == 2:
        start, end = (read_date(side, order, first_year) for side in ends)
        if not (start and end and start.text <= end.text):
            return None
        return Date(f"{start.text}/{end.text}", start.short_year or end.short_year)
    clock = _TIME.search(text)
    if not (fields := _fields(text[: clock.start()] if clock else text, order, compact)):
        return None
    year, month, day, weekday = fields
    number = first_year + (int(year) - first_year) % 100 if len(year) == 2 else int(year)
    try:
        date = datetime.date(number, month, 1 if day is None else day)
        time = _time(clock) if clock else ""
    except ValueError:
        return None
    if number < 1000 or weekday not in (None, date.weekday()) or (clock and day is None):
        return None
    return Date(date.isoformat()[: 7 if day is None else 10] + time, len(year) == 2)


def may_be_date(text: str, *, compact: bool) -> bool:
    """Rule out, quickly, most cells that are no dates."""
    shaped = _SHAPE.match(text) or _SHORT_MONTH.fullmatch(text)
    return bool(shaped or (compact and _COMPACT.match(text)))


def has_numeric_order(text: str) -> bool:
    """Whether text has three numbers like ``01/02/03``, which do not say which is which."""
    return bool(_NUMERIC_ORDER.search(text))


def _fields(text: str, order: str, compact: bool) -> tuple[str, int, int | None, int | None] | None:
    """Return the year as it is written, the month, the day and the weekday."""
    if match := _YEAR_FIRST.fullmatch(text) or (compact and _COMPACT.fullmatch(text)):
        year, month, day = filter(str.isdecimal, filter(None, match.groups()))
        return year, int(month), int(day), None
    if match := _YEAR_LAST.fullmatch(text):
        first, separator, second, last = match.groups()
        if separator == "." and len(text) < 8 and len(last) == 2:
            return None  # 1.2.10 is a version
        if order == "ymd":
            return (first, int(second), int(last), None) if len(first) == len(last) else None
        day, month = (first, second) if order == "dmy" else (second, first)
        return last, int(month), int(day), None
    if match := _MONTH_ALONE.fullmatch(text):
        year, month = match["year"] or match["year2"], match["month"] or match["month2"]
        season = match["year"] and int(month) == (int(year) + 1) % 100  # 2004-05
        return (year, int(month), None, None) if 1800 <= int(year) < 2200 and not season else None
    if match := _SHORT_MONTH.fullmatch(text):
        number = _MONTHS.get(match[1].lower()) or _names("months").get(match[1].lower())
        return (match[2], number, None, None) if number else None
    tokens = _TOKEN.findall(text.lower())
    numbers = [number for number, _, _ in tokens if number]
    words = [word for _, word, _ in tokens if word and word not in _FILLERS]
    if any(other for _, _, other in tokens) or not 0 < len(words) <= 2 or not numbers:
        return None
    if len(numbers) == 3 and len(words) == 1:  # Wed 31/01/2024
        rest = re.sub(r"^[^\W\d]+[., ]+", "", text)
        fields = _fields(rest, order, compact) if rest != text else None
        weekday = _names("days").get(words[0]) if fields else None
        return (*fields[:3], weekday) if fields and weekday is not None else None
    return _named_fields(numbers, words, order) if " " in text or len(numbers) == 2 else None


def _named_fields(
    numbers: list[str], words: list[str], order: str
) -> tuple[str, int, int | None, int | None] | None:
    if len(numbers) == 1:
        year, day = numbers[0], None
    elif len(numbers) == 2:
        year_first = len(numbers[0]) == 4 or (order == "ymd" and len(numbers[1]) < 4)
        year, day = numbers if year_first else reversed(numbers)
    else:
        return None
    if len(year) not in ((4, 2) if day else (4,)) or len(day or "") > 2:
        return None
    month = _MONTHS.get(words[-1]) or _names("months").get(words[-1])
    weekday = _names("days").get(words[0]) if month and len(words) == 2 else None
    if not month or (len(words) == 2 and (weekday is None or not day)):
        return None
    return year, month, int(day) if day else None, weekday


def _time(clock: re.Match[str]) -> str:
    hour, minute = int(clock["hour"]), int(clock["minute"] or 0)
    if clock["half"]:
        if not 1 <= hour <= 12:
            raise ValueError(hour)
        hour = hour % 12 + 12 * (clock["half"].lower() == "p")
    time = datetime.time(hour, minute, int(clock["second"] or 0))
    text = time.isoformat("seconds" if clock["second"] else "minutes") + (clock["part"] or "")
    if clock["hours"]:
        return f"T{text}{clock['hours']}:{clock['minutes'] or '00'}"
    return f"T{text}{'Z' * bool(clock['utc'])}"


@functools.cache
def _names(kind: str) -> dict[str, int]:
    """Return CLDR's names of months or days, without those that two languages dispute."""
    babel = require("babel", extra="text", purpose="Reading the names of months and days")
    meanings: dict[str, set[int]] = {}
    for language in LANGUAGES:
        for widths in getattr(babel.Locale(language), kind).values():
            for number, name in (*widths["wide"].items(), *widths["abbreviated"].items()):
                meanings.setdefault(
                    name.lower().removesuffix(".").removesuffix("-feira"), set()
                ).add(number)
    names = {name: numbers.pop() for name, numbers in meanings.items() if len(numbers) == 1}
    return names | ({"mrz": 3} if kind == "months" else {"tues": 1, "thur": 3, "thurs": 3})
