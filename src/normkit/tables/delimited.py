"""CSV, TSV and plain lines."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import IO, Any

from normkit.errors import OptionError
from normkit.tables import limits
from normkit.tables.cells import Column, Row, cell_text, cell_value
from normkit.tables.layout import (
    SAMPLE_ROWS,
    Expected,
    Layout,
    Notify,
    NumberedRow,
    Source,
    UnclearFileError,
    extent,
    find_header,
    holds_names,
)
from normkit.tables.text import TextFile

_NO_SEPARATOR = "\ud800"  # decoded text never holds a lone surrogate
_SEPARATORS = ("\t", ",", ";", "|")
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".xls", ".xlsx")  # exports are often misnamed
_SPELLED = {"tab": "\t", "\\t": "\t", "none": _NO_SEPARATOR}
_DECLARATION = re.compile(r'"?sep=(.)"?[,;\t]*\s*', re.IGNORECASE)
_COMMA_NUMBER = re.compile(  # 1,5 or $1,200,000 or 1,5-2,5 kg; but two years are two names
    r"(?!\d{4},\d{4}$)[^\w,]{0,3}(?:[A-Z]{3} ?)?(?:\d{1,20}(?:-| - | to ))?"
    r"(?:\d[\d.'\s]*+(?:(?:,\d\d\d?(?=,))++,\d{3}(?!\d)|,\d++)[^,]{0,20}){1,2}"
)

_FORMULA = re.compile(r'[\s"]*+[=+\-@]')
_HARMLESS = re.compile(  # a number with its sign, or dashes that stand for a blank
    r"\s*+(?:[+-][$€£]?[.,]?\d[\d.,' \xa0\u202f]*+(?:[eE][+-]?\d++)?[%€]?|-++|[+=@])\s*+"
)


@dataclass(frozen=True)
class _Dialect:
    separator: str
    quoted: bool = True
    spaced: bool = False  # a space follows each separator
    declared: bool = False  # by a first line such as "sep=;"

    def parse(self, lines: Iterator[str], *, strict: bool = True) -> Any:
        # The module's limit is global, so it is only ever raised.
        csv.field_size_limit(max(csv.field_size_limit(), limits.CELL_CHARACTERS))
        return csv.reader(
            itertools.islice(lines, self.declared, None),
            delimiter=self.separator,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            skipinitialspace=self.spaced,
            strict=strict,
        )


@dataclass(frozen=True)
class _Trial:
    """How a file's first rows look when they are cut at one separator."""

    separator: str
    header: Row
    named: bool  # the header has the names that were expected
    titled: bool  # there is text above it
    rows: int  # from the header on, without blank ones
    regular: int  # those that are as long as the header
    split_numbers: bool = False  # commas would cut a column of numbers in two

    @property
    def plausible(self) -> bool:
        if len(self.header) < 2:
            return False
        return self.named or not self.titled or self.regular >= max(2, 0.8 * self.rows)

    @property
    def rank(self) -> tuple[int, ...]:
        return self.named, self.regular, self.separator == "\t", len(self.header)


def open_delimited(
    file: TextFile, suffix: str, layout: Layout, expected: Expected, notify: Notify
) -> Source:
    """Open separated cells. Unless its suffix says so, a file must show that it has columns."""
    name, plain = str(file.path), suffix not in _TABLE_SUFFIXES
    declared = _DECLARATION.fullmatch(next(file.lines(), ""))
    separator = layout.separator or (declared and declared[1])
    dialect = _Dialect(_NO_SEPARATOR, layout.quotes is not False, declared=bool(declared))
    if separator:
        best = _try(file, replace(dialect, separator=_checked(separator)), layout, expected)
    else:
        best = _choose_separator(file, dialect, layout, expected)
        tabbed = best.separator == "\t" and best.regular == best.rows > 1 and not best.titled
        if plain and not (best.named or tabbed or layout.header_row):
            return Source(
                name, "line", lambda: _plain_rows(file), [Column("text")], plain_lines=True
            )
        if best.split_numbers:
            notify(f"{name} was read as one column, whose commas belong to numbers.")

    spaced = len(best.header) > 1 and all(cell.startswith(" ") for cell in best.header[1:])
    dialect = replace(dialect, separator=best.separator, spaced=spaced)
    if layout.quotes is None and (best.separator == "\t" or suffix != ".csv"):
        dialect = replace(dialect, quoted=_uses_quotes(file, dialect, len(best.header)))
    return Source(name, "line", lambda: _rows(file, dialect, notify), quoted=dialect.quoted)


def _checked(separator: str) -> str:
    separator = _SPELLED.get(separator, separator)
    if len(separator) != 1 or separator in '"\r\n':
        raise OptionError(f"A separator is one character, 'tab' or 'none'; not {separator!r}.")
    return separator


def _choose_separator(
    file: TextFile, dialect: _Dialect, layout: Layout, expected: Expected
) -> _Trial:
    whole = _try(file, dialect, layout, expected)
    trials = [_try(file, replace(dialect, separator=s), layout, expected) for s in _SEPARATORS]
    if blank := [trial for trial in trials if not trial.rows]:  # nothing but separators
        return blank[0]
    trials = sorted((t for t in trials if t.plausible), key=lambda t: t.rank, reverse=True)
    if not trials or whole.named > trials[0].named:
        return whole
    best = trials[0]
    below_one_name = best.titled and not best.named and "," not in "".join(whole.header)
    if below_one_name and best.separator == "," and _COMMA_NUMBER.fullmatch(",".join(best.header)):
        return replace(whole, split_numbers=True)
    if len(trials) > 1 and trials[0].rank == trials[1].rank:
        raise UnclearFileError(
            f"{file.path} splits into columns at {trials[0].separator!r} as well as at "
            f"{trials[1].separator!r}. Add a first line such as sep={trials[1].separator} to say "
            "which is the separator.",
            "separator",
        )
    return trials[0]


def _try(file: TextFile, dialect: _Dialect, layout: Layout, expected: Expected) -> _Trial:
    lines = file.lines()
    if layout.header_row:
        lines = itertools.islice(lines, layout.header_row - 1, None)
        dialect = replace(dialect, declared=False)
    sample: list[Row] = []
    try:
        for row in itertools.islice(dialect.parse(lines, strict=False), SAMPLE_ROWS):
            sample.append(row)
    except csv.Error:  # reading the whole file will report it, if this is the separator
        pass
    start = (layout.header_row is None and find_header(sample, expected)) or 0
    body = [row for row in sample[start:] if extent(row)]
    header = body[0] if body else []
    return _Trial(
        dialect.separator,
        header,
        named=holds_names(header, expected),
        titled=any(map(extent, sample[:start])),
        rows=len(body),
        regular=sum(len(row) == len(header) for row in body),
    )


def _uses_quotes(file: TextFile, dialect: _Dialect, width: int) -> bool:
    """Tell a spreadsheet's TSV, which quotes, from a database's, in which a quote is just text.

    The evidence, strongest first: quotes that do not pair up; quotes that rejoin broken lines into
    a row; quotes that would swallow whole cells; a cell that needed its quotes; a bare quote.
    """
    record: list[str] = []

    def recorded() -> Iterator[str]:
        for line in file.lines():
            record.append(line)
            yield line

    rejoined = swallowed = bare = needed = False
    try:
        for row in dialect.parse(recorded()):
            if '"' in record[0]:
                whole = all(line.count(dialect.separator) + 1 == width for line in record)
                rejoined |= not whole and len(row) == width
                swallowed |= whole and width > 1 and (len(record) > 1 or len(row) < width)
                as_written = set(record[0].rstrip("\r\n").split(dialect.separator))
                for cell in row:
                    bare |= '"' in cell and cell in as_written
                    needed |= cell not in as_written and any(mark in cell for mark in '"\t\r\n')
            record.clear()
    except csv.Error:
        return False
    return rejoined or (not swallowed and (needed or not bare))


def _rows(file: TextFile, dialect: _Dialect, notify: Notify) -> Iterator[NumberedRow]:
    reader = dialect.parse(file.lines())
    line, warned = 1 + dialect.declared, False
    try:
        for row in reader:
            breaks = reader.line_num + dialect.declared - line
            if breaks and not warned and _looks_like_rows(row, breaks, dialect.separator):
                warned = True
                notify(
                    f"{file.path}, line {line:,} opens a quote, so {breaks + 1:,} lines that look "
                    "like rows were read as one. If it is a stray quote, remove it."
                )
            yield line, list(map(_unguarded, row)) if "'" in "".join(row) else row
            line += breaks + 1
    except csv.Error as error:
        place = f"{file.path}, line {line:,}"
        if "field limit" in str(error):
            raise limits.overlong_cell(place) from None
        raise UnclearFileError(
            f"{place} has a quote that is never closed, or has text after its closing quote. "
            'Within a quoted cell, write a quote twice ("").',
            "no-quotes",
        ) from None


def _looks_like_rows(row: Row, breaks: int, separator: str) -> bool:
    return sum(cell.count(separator) for cell in row) == breaks * (len(row) - 1)


def _plain_rows(file: TextFile) -> Iterator[NumberedRow]:
    """Yield every line as a row, up to the last that holds text."""
    last = max((number for number, line in enumerate(file.lines(), 1) if line.strip()), default=0)
    for number, line in enumerate(itertools.islice(file.lines(), last), 1):
        yield number, [line.rstrip("\r\n")]


def would_run(text: str) -> bool:
    """Whether a spreadsheet would take a CSV cell for a formula."""
    return bool(_FORMULA.match(text) and not _HARMLESS.fullmatch(text))


def _guarded(text: str) -> str:
    """Text that looks guarded already gets an apostrophe too, so that it reads back as it was."""
    return f"'{text}" if would_run(text.lstrip("'")) else text


def _unguarded(text: str) -> str:
    return text[1:] if text.startswith("'") and would_run(text.lstrip("'")) else text


def write_delimited(
    file: IO[bytes],
    columns: Sequence[Column],
    rows: Iterable[Row],
    separator: str,
    *,
    quoted: bool,
    formula_guard: bool = True,
) -> None:
    """Write CSV or TSV. A TSV cell is quoted only if it must be, since many readers never unquote.

    Without ``quoted``, even a cell that starts with a quote is written to a TSV as it is.
    With ``formula_guard``, text that a spreadsheet would run gets an apostrophe in front.
    """
    special = '[,"\r\n]' if separator == "," else '[\t\r\n]|^"' if quoted else "[\t\r\n]"
    needs_quotes = re.compile(special).search

    def written(cell: Any) -> str:
        if type(cell) is str and cell[:1].isalnum() and not needs_quotes(cell):
            return cell  # as nearly all are
        text = cell_text(cell)
        if formula_guard and isinstance(cell_value(cell), str):
            text = _guarded(text)
        return '"' + text.replace('"', '""') + '"' if needs_quotes(text) else text

    for row in itertools.chain([[column.name for column in columns]], rows):
        line = separator.join(map(written, row)) or '""'  # an empty line would be no row at all
        file.write(f"{line}\n".encode(errors="backslashreplace"))
