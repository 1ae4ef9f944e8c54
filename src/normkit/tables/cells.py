"""What a cell can hold, and how it reads as text."""

import datetime
import decimal
import json
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from normkit.tables.number_formats import shown_text

Row: TypeAlias = list[Any]

# A subclass comes before its base.
CELL_TYPES = bool, int, float, datetime.datetime, datetime.date, datetime.time, datetime.timedelta
_BATCH_BYTES = 32 << 20


@dataclass(frozen=True)
class Column:
    """A column's name, the Python or Arrow type of its cells, and whether a sheet hides it."""

    name: str
    type: Any = str
    hidden: bool = False


@dataclass(frozen=True, slots=True)
class Formatted:
    """A spreadsheet's number or date, with the format that the sheet shows it in."""

    value: Any
    number_format: str


@dataclass(frozen=True, slots=True)
class PreciseTime:
    """A timestamp, time or duration that is finer than the microseconds of Python's own."""

    nanoseconds: int
    text: str

    def __str__(self) -> str:
        return self.text


def cell_value(cell: Any) -> Any:
    """Return a cell without its format. A number shown as ``007`` or ``5 kg`` is that text."""
    if not isinstance(cell, Formatted):
        return cell
    if type(cell.value) not in (int, float):
        return cell.value
    return shown_text(cell.value, cell.number_format) or cell.value


def typed_cell(cell: Any, kind: Any) -> Any:
    """Return a cell's value for a column whose cells must all be of one type."""
    value = cell_value(cell)
    if value is None:
        return None
    if kind is str:
        return cell_text(value)
    if isinstance(value, PreciseTime):
        return value.nanoseconds
    if kind is datetime.datetime and type(value) is datetime.date:
        return datetime.datetime.combine(value, datetime.time())
    return float(value) if kind is float else value


def shortest_floats(array: Any) -> list[float]:
    """Return NumPy's float32 or float16 as the shortest decimals that read back as them.

    Widened as it is, the float32 19.99 would be 19.989999771118164.
    """
    return array.astype(str).astype(float).tolist()


def cell_text(cell: Any) -> str:
    """Return a cell as text: dates in ISO 8601, lists as JSON, and nothing for a missing value.

    Example:
        >>> [cell_text(cell) for cell in ("007", 2.5, None, datetime.date(2024, 1, 31), ["a"])]
        ['007', '2.5', '', '2024-01-31', '["a"]']
    """
    if isinstance(cell, str):
        return cell
    match value := cell_value(cell):
        case None:
            return ""
        case float() if math.isnan(value):
            return ""
        case bool() | list() | dict():
            return json.dumps(value, ensure_ascii=False, default=cell_text)
        case int() | float():
            return str(value)
        case datetime.date() | datetime.time():
            return value.isoformat()
        case datetime.timedelta():  # in hours, as a sheet shows it
            hours, rest = divmod(abs(value), datetime.timedelta(hours=1))
            return f"{'-' * (value.days < 0)}{hours}{str(rest)[1:]}"
        case decimal.Decimal():
            return f"{value:f}"  # and not 0E-18
        case bytes():
            return value.decode(errors="backslashreplace")
        case _:
            return str(value)


def is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def distinct_names(columns: Sequence[Column]) -> list[str]:
    """Name the columns for a format in which a name is a key: ``a``, ``a_2``, ``column_3``."""
    given = {column.name for column in columns}
    names: dict[str, None] = {}
    for number, column in enumerate(columns, 1):
        name = column.name
        while not name or name in names or (name != column.name and name in given):
            name = f"{name or 'column'}_{number}"
        names[name] = None
    return list(names)


def batched(rows: Iterable[Row], most: int) -> Iterator[list[Row]]:
    """Yield lists of at most ``most`` rows, and fewer if they are wide or their cells long."""
    batch: list[Row] = []
    size = 0
    for row in rows:
        batch.append(row)
        size += sum(map(sys.getsizeof, row))
        if len(batch) == most or size > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
