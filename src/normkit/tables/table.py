"""A table whose header is found and whose rows are checked, whatever its format."""

import datetime
import difflib
import itertools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from normkit.errors import FileError
from normkit.tables import limits
from normkit.tables.cells import CELL_TYPES, Column, Row, cell_text, cell_value, is_blank
from normkit.tables.layout import (
    SAMPLE_ROWS,
    Expected,
    Notify,
    NumberedRow,
    Source,
    extent,
    find_header,
    fold_name,
    joined_header,
)
from normkit.tables.text import empty_file

_MOST_LISTED = 20


class TableFile:
    """A file's table. Iterating reads its rows afresh, each a list with one cell per column.

    Cells of a text format are strings. Others keep their types: use :func:`cell_text` on them.
    Blank rows are left out, except within a table of one column, where they are its empty cells.

    Attributes:
        name: The file, and its sheet, for messages.
        columns: As the header has them, without those that have neither a name nor a value.
        header_row: The number of the header's line or row, or 0 if none holds it.
        longest_cell: In characters.
        quoted: False for a TSV in which quotes are ordinary text.
        plain_lines: True if the file showed no columns, so that each line is a row.
        parquet: The file, if it is Parquet.
    """

    def __init__(
        self,
        source: Source,
        header_row: int | None = None,
        expected: Expected = (),
        notify: Notify = warnings.warn,
    ) -> None:
        self._source, self.name, self.quoted = source, source.name, source.quoted
        self.plain_lines, self.parquet = source.plain_lines, source.parquet
        self.header_row = 0
        if source.columns is not None:
            header = list(source.columns)
        elif header_row == 0:
            header = []
        else:
            header = self._find_header(header_row, expected, notify)
        self._survey(header, notify)
        if not self.columns:
            raise empty_file(self.name)
        if hidden := [repr(column.name[:60]) for column in self.columns if column.hidden]:
            notify(
                f"{self.name} has hidden columns, which only an xlsx output can keep hidden: "
                f"{', '.join(hidden[:_MOST_LISTED])}."
            )

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Row]:
        return (row for _, row in self.numbered())

    def numbered(self) -> Iterator[NumberedRow]:
        """Yield each row with the number of its line in the file, or of its row in the sheet."""
        kept, keeps_blanks = self._kept, self._keeps_blanks()
        whole = kept[-1] + 1 == len(kept)
        for number, row in self._body():
            if number > self._last_number:
                return
            if keeps_blanks or extent(row):
                if not whole or len(row) != len(kept):
                    row = [row[index] if index < len(row) else None for index in kept]
                yield number, row

    def place(self, number: int) -> str:
        """Say where a numbered row is, as in ``jobs.csv, line 7``."""
        return f"{self.name}, {self._source.unit} {number:,}"

    def find(self, name: str) -> int | None:
        """Return the index of the column of this name, in any letter case, or None."""
        for fold in (str.strip, fold_name):
            found = [i for i, column in enumerate(self.columns) if fold(column.name) == fold(name)]
            if len(found) > 1:
                raise FileError(
                    f"{self.name} has {len(found)} columns named {name!r}: numbers "
                    f"{' and '.join(str(index + 1) for index in found)}. Rename all but one."
                )
            if found:
                return found[0]
        return None

    def index(self, name: str) -> int:
        """Return the index of the column of this name, or of this number from 1."""
        if (found := self.find(name)) is not None:
            return found
        if name.isdecimal() and 1 <= int(name) <= len(self.columns):
            return int(name) - 1
        names = {fold_name(column.name): column.name for column in self.columns}
        nearest = difflib.get_close_matches(fold_name(name), names, n=1)
        suggestion = f" Did you mean {names[nearest[0]]!r}?" if nearest else ""
        raise FileError(f"{self.name} has no column {name!r}.{suggestion} {self.list_columns()}")

    def list_columns(self) -> str:
        """Return a sentence that names the columns."""
        names = ", ".join(repr(column.name[:60]) for column in self.columns[:_MOST_LISTED])
        return f"Its columns are {names}{' and more' * (len(self.columns) > _MOST_LISTED)}."

    def _body(self) -> Iterator[NumberedRow]:
        return itertools.dropwhile(lambda row: row[0] <= self.header_row, self._source.rows())

    def _check_width(self, width: int) -> None:
        if width > limits.COLUMNS:
            raise FileError(f"{self.name} has more than the limit of {limits.COLUMNS:,} columns.")

    def _keeps_blanks(self) -> bool:
        return self._source.columns is not None or len(self._kept) == 1

    def _find_header(
        self, header_row: int | None, expected: Expected, notify: Notify
    ) -> list[Column]:
        if header_row:
            found = next((row for row in self._source.rows() if row[0] >= header_row), None)
            if found is None or not extent(found[1]):
                raise FileError(f"{self.place(header_row)} is empty, so it cannot be the header.")
        else:
            rows = itertools.dropwhile(lambda row: not extent(row[1]), self._source.rows())
            sample = list(itertools.islice(rows, SAMPLE_ROWS))
            index = find_header([row for _, row in sample], expected)
            if index is None:
                return []
            levels, names = joined_header(sample, sample[index][0], self._source.merges)
            found = levels[-1], names
            if levels[0] > sample[0][0]:
                notify(f"The header is at {self.place(levels[0])}. The text above it was left out.")
        self.header_row = found[0]
        return [Column(cell_text(cell)) for cell in found[1]]

    def _survey(self, header: list[Column], notify: Notify) -> None:
        """Read every row, for the limits, the number of rows and the columns that are in use."""
        given = self._source.columns is not None
        used = {index for index, column in enumerate(header) if given or column.name.strip()}
        self._check_width(len(used))
        named = max(used, default=-1) + 1
        gaps, overflow = len(used) < named, 0
        types: dict[int, set[type]] = {}
        self.longest_cell = self._last_number = rows = filled_rows = 0
        for count, (number, row) in enumerate(self._body(), 1):
            length = extent(row)
            if length > named:
                self._check_width(length)
            if length or row == [""] or given:
                self._last_number, rows = number, count
            filled_rows += length > 0
            if gaps or length > named:
                used.update(index for index in range(length) if not is_blank(row[index]))
                overflow = overflow or (number if length > len(header) > 0 else 0)
            for cell in row:
                if isinstance(cell, str) and len(cell) > self.longest_cell:
                    self.longest_cell = len(cell)
            if self.longest_cell > limits.CELL_CHARACTERS:
                raise limits.overlong_cell(self.place(number))
            if self._source.typed:
                for index, cell in enumerate(row):
                    types.setdefault(index, set()).add(_type_of(cell_value(cell)))
        if overflow:
            notify(
                f"{self.place(overflow)} has more cells than the header. They are kept, in columns "
                "without a name. If a separator within a cell is the cause, quote that cell."
            )
        self._kept = sorted(used)
        self._length = rows if self._keeps_blanks() else filled_rows
        if self._length < rows:
            notify(f"Blank rows within {self.name} were left out: {rows - self._length:,}.")
        self.columns: Sequence[Column] = [
            replace(_column(header, index, types.get(index)), hidden=index in self._source.hidden)
            for index in self._kept
        ]


class _LongInteger:
    """Stands for the type of an integer that a float cannot hold exactly."""


def _type_of(value: Any) -> type:
    if type(value) is str:
        return str
    if type(value) is int and abs(value) > 2**53:
        return _LongInteger if abs(value) < 2**63 else str
    return next((kind for kind in (type(None), *CELL_TYPES) if isinstance(value, kind)), str)


def _column(header: list[Column], index: int, types: set[type] | None) -> Column:
    """Return a column, with the one type that holds all its cells: text, if no other does."""
    column = (
        header[index] if index < len(header) else Column("" if header else f"column_{index + 1}")
    )
    types = (types or set()) - {type(None)}
    if not types:
        return column
    for common, members in (
        (int, {int, _LongInteger}),
        (float, {int, float}),
        (datetime.date, {datetime.date}),
        (datetime.datetime, {datetime.date, datetime.datetime}),
    ):
        if types <= members:
            return Column(column.name, common)
    return Column(column.name, types.pop() if len(types) == 1 else str)
