"""Reading the table on one of a workbook's sheets, with what openpyxl's streaming leaves out."""

import contextlib
import datetime
import io
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any
from xml.parsers import expat

from openpyxl.reader.excel import ExcelReader
from openpyxl.utils import range_boundaries
from openpyxl.xml.constants import REL_NS, SHARED_STRINGS, SHEET_MAIN_NS
from openpyxl.xml.functions import iterparse

from normkit.errors import FileError, NormkitError
from normkit.tables import limits
from normkit.tables.cells import Formatted, Row, cell_value, is_blank
from normkit.tables.layout import (
    SAMPLE_ROWS,
    Expected,
    Merge,
    Notify,
    NumberedRow,
    Source,
    UnclearFileError,
    extent,
    holds_names,
)
from normkit.tables.number_formats import shown_string

_NOTES_TITLE = re.compile(
    r"\W*(read[ _-]?me|about|notes?|info(rmation)?|instructions?|intro(duction)?|cover( sheet)?"
    r"|(table of )?contents|legend|metadata|(data )?dictionary|codebook|sources?)( first)?\W*",
    re.IGNORECASE,
)
_SENTENCE = re.compile(r"(\S+ ){4}.*[.!]\s*", re.DOTALL)
_MOST_NOTES_ROWS = 30
_AMOUNT = re.compile(r"\W*+(?:[A-Z]{3} )?(?!0\d)\d[\d.,'\s]*+\W*+[^\s\d]*+\s*")  # $5, 5 kg; not 007

_ESCAPE = re.compile("_x([0-9A-Fa-f]{4})_")
# Strict OOXML is the same format under other namespaces, as far as cells go.
_STRICT_MAIN = b"http://purl.oclc.org/ooxml/spreadsheetml/main"
_STRICT_RELATIONS = b"http://purl.oclc.org/ooxml/officeDocument/relationships"


def open_xlsx(path: Path, sheet: str | None, expected: Expected, notify: Notify) -> Source:
    with opened(path) as book:
        if not book.worksheets:
            raise FileError(f"{path} has no sheet of cells. Give a workbook that holds a table.")
        title = _choose_sheet(path, book, sheet, expected, notify)
        name = f"{path}, sheet {title!r}" if len(book.worksheets) > 1 else str(path)
        outline = read_outline(book[title])
    if outline.hidden_rows:
        notify(f"Hidden rows of {name} were read like the others: {outline.hidden_rows:,}.")

    def rows() -> Iterator[NumberedRow]:
        return _filled_down(_rows(path, title, notify), outline.merges, name, notify)

    return Source(
        name, "row", rows, typed=True, merges=outline.merges, hidden=outline.hidden_columns
    )


def _cells(sheet: Any) -> Iterator[Any]:
    sheet.reset_dimensions()  # some programs declare a wrong size
    rows = sheet.iter_rows()
    while True:
        with warnings.catch_warnings(action="ignore"):
            some = list(itertools.islice(rows, SAMPLE_ROWS))
        if not some:
            return
        yield from some


def _choose_sheet(
    path: Path, book: Any, wanted: str | None, expected: Expected, notify: Notify
) -> str:
    titles = [sheet.title for sheet in book.worksheets]
    if wanted is not None:
        by_number = {str(number): title for number, title in enumerate(titles, 1)}
        known = by_number | {title.strip().casefold(): title for title in titles}
        if (title := known.get(wanted.strip().casefold())) is None:
            raise FileError(f"{path} has no sheet {wanted!r}. Choose from: {', '.join(titles)}.")
        return title

    samples = {
        sheet.title: [[c.value for c in r] for r in itertools.islice(_cells(sheet), SAMPLE_ROWS)]
        for sheet in book.worksheets
        if sheet.sheet_state == "visible"
    }
    filled = [title for title, rows in samples.items() if any(map(extent, rows))]
    named = [t for t in filled if any(holds_names(row, expected) for row in samples[t])]
    tabular = [t for t in filled if sum(extent(row) > 0 for row in samples[t]) > 1]
    data = [t for t in tabular if not _holds_notes(t, samples[t])]
    chosen = [t for t in named if t in data] or named or data or tabular or filled or titles[:1]
    if len(chosen) > 1:
        raise UnclearFileError(
            f"{path} has several sheets that could be meant: {', '.join(map(repr, chosen))}. "
            "Save the right one as a file of its own.",
            "sheet",
        )
    if len(filled) > 1:
        notify(f"Of the sheets in {path.name}, {chosen[0]!r} was read.")
    return chosen[0]


def _holds_notes(title: str, rows: Sequence[Row]) -> bool:
    """Tell a sheet about the data by its title, or as a few lines of prose."""
    lines = [cells for row in rows if (cells := [cell for cell in row if not is_blank(cell)])]
    is_short_list = len(lines) <= _MOST_NOTES_ROWS and all(len(cells) == 1 for cells in lines)
    is_prose = is_short_list and any(_SENTENCE.fullmatch(str(cells[0])) for cells in lines)
    return is_prose or bool(_NOTES_TITLE.fullmatch(title))


def _filled_down(
    rows: Iterator[NumberedRow], merges: Sequence[Merge], name: str, notify: Notify
) -> Iterator[NumberedRow]:
    """Give a merged label to each row that it spans. The file has it in the first alone.

    An amount stays there, so that its column has the sum that it has in Excel.
    """
    starting: dict[int, list[Merge]] = {}
    for merge in merges:
        starting.setdefault(merge.rows[0], []).append(merge)
    spanning: dict[int, tuple[Merge, Any]] = {}  # by column
    for number, row in rows:
        spanning = {index: span for index, span in spanning.items() if number in span[0].rows}
        if spanning and extent(row):  # a row with nothing of its own only makes a cell taller
            row += [None] * (max(spanning) + 1 - len(row))
            for index, (_, value) in spanning.items():
                row[index] = value if is_blank(row[index]) else row[index]
            notify(f"{name} has merged cells. Each row that a label spans was given that label.")
        for merge in starting.get(number, ()):
            if len(merge.rows) == 1 or (index := merge.columns[0]) >= extent(row):
                continue
            if _is_amount(cell_value(row[index])):
                notify(f"{name} has numbers merged across rows. Each is in its first row alone.")
            else:
                spanning[index] = merge, row[index]
        yield number, row


def _is_amount(value: Any) -> bool:
    if isinstance(value, str):
        return bool(_AMOUNT.fullmatch(value))
    return type(value) in (int, float, datetime.timedelta)


def _rows(path: Path, title: str, notify: Notify) -> Iterator[NumberedRow]:
    results = enumerate(_result_cells(path, title), 1)  # not opened until a formula turns up
    with opened(path) as book:
        for number, cells in enumerate(_cells(book[title]), 1):
            if number > limits.XLSX_ROWS:
                raise FileError(f"{path} has rows past Excel's limit of {limits.XLSX_ROWS:,}.")
            if any(cell.data_type == "f" for cell in cells):
                saved = next(row for place, row in results if place == number)
                pairs = list(zip(cells, saved, strict=True))
                cells = [
                    cell if _never_computed(cell, result) else result for cell, result in pairs
                ]
                if any(cell.data_type == "f" for cell in cells):
                    notify(
                        f"{path.name} has formulas without saved results, which were read as their "
                        "text. To compute them, open it in a spreadsheet and save it."
                    )
            yield number, [_read_cell(cell) for cell in cells]


def _result_cells(path: Path, title: str) -> Iterator[Any]:
    with opened(path, results=True) as book:
        yield from _cells(book[title])


def _never_computed(cell: Any, result: Any) -> bool:
    return cell.data_type == "f" and result.value is None and result.data_type != "str"


def _read_cell(cell: Any) -> Any:
    value = cell.value
    if cell.data_type == "f":
        return getattr(value, "text", value)  # an array formula is an object
    if isinstance(value, str):
        return (
            value if cell.data_type == "e" else shown_string(unescaped(value), cell.number_format)
        )
    if value is None or (number_format := cell.number_format) == "General":
        return value
    timeless = isinstance(value, datetime.datetime) and value.time() == datetime.time()
    if timeless and "h" not in number_format.lower():
        value = value.date()
    return Formatted(value, number_format)


@contextlib.contextmanager
def opened(path: Path, *, results: bool = False) -> Iterator[Any]:
    """Open a workbook, with its formulas or with their saved results."""
    try:
        with path.open("rb") as file:
            reader = _Reader(file, read_only=True, data_only=results, keep_links=False)
            parts = reader.archive.infolist()  # no part is read beyond its declared size
            limits.check_unpacked(path, path.stat().st_size, sum(p.file_size for p in parts))
            relations = [part for part in parts if part.filename.endswith("workbook.xml.rels")]
            if any(_STRICT_RELATIONS in reader.archive.read(part) for part in relations):
                reader.archive = _StrictArchive(file)
            with warnings.catch_warnings(action="ignore"):  # about features that we do not read
                reader.read()
            yield reader.wb
    except NormkitError:
        raise
    except Exception as error:  # openpyxl passes on whatever a damaged part causes
        raise FileError(
            f"Cannot read {path} as an xlsx workbook ({error.__cause__ or error}). "
            "Save it again as xlsx or CSV."
        ) from None


def unescaped(text: str) -> str:
    """Undo the escapes of a workbook's text, such as ``_x00E9_``. Each is a UTF-16 unit."""
    if "_x" not in text:
        return text
    units = _ESCAPE.sub(lambda match: chr(int(match[1], 16)), text)
    return units.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


class _Reader(ExcelReader):  # type: ignore[misc]
    def read_strings(self) -> None:
        """Keep the escapes. openpyxl undoes ``_x005F_`` alone, which makes plain text an escape."""
        if (part := self.package.find(SHARED_STRINGS)) is None:
            return
        item, run, text = (f"{{{SHEET_MAIN_NS}}}{tag}" for tag in ("si", "r", "t"))
        with self.archive.open(part.PartName[1:]) as source:
            for _, node in iterparse(source):
                if node.tag == item:
                    runs = [node, *node.findall(run)]
                    self.shared_strings.append("".join(each.findtext(text, "") for each in runs))
                    node.clear()


class _StrictArchive(zipfile.ZipFile):
    def open(self, name: Any, *args: Any, **options: Any) -> IO[bytes]:
        with super().open(name, *args, **options) as part:
            content = part.read().replace(_STRICT_MAIN, SHEET_MAIN_NS.encode())
        return io.BytesIO(content.replace(_STRICT_RELATIONS, REL_NS.encode()))


@dataclass
class Outline:
    """A sheet's merged cells, its hidden columns, from 0, and how many rows it hides."""

    merges: list[Merge] = field(default_factory=list)
    hidden_columns: set[int] = field(default_factory=set)
    hidden_rows: int = 0


def read_outline(sheet: Any) -> Outline:
    outline = Outline()

    def on_element(name: str, attributes: dict[str, str]) -> None:
        if "ref" in attributes and name.endswith("mergeCell"):
            left, top, right, bottom = range_boundaries(attributes["ref"])
            if left and top:  # not a whole row or column
                outline.merges.append(Merge(range(top, bottom + 1), range(left - 1, right)))
        elif attributes.get("hidden") in ("1", "true"):
            outline.hidden_rows += name.endswith("row")
            if name.endswith("col"):
                last = min(int(attributes["max"]), limits.COLUMNS)
                outline.hidden_columns.update(range(max(int(attributes["min"]), 1) - 1, last))

    parser = expat.ParserCreate()
    parser.StartElementHandler = on_element
    with sheet._get_source() as source:
        parser.ParseFile(source)
    return outline
