"""Writing a table as a workbook of one sheet."""

import contextlib
import datetime
import decimal
import itertools
import math
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, Any

import openpyxl
from openpyxl.utils import get_column_letter
from openpyxl.worksheet._writer import WorksheetWriter
from openpyxl.writer.excel import ExcelWriter

from normkit.tables.cells import Column, Formatted, Row, cell_text
from normkit.tables.layout import SAMPLE_ROWS
from normkit.tables.limits import check_xlsx_capacity

# XML cannot hold these characters, so a workbook escapes them, and any text that looks escaped.
_TO_ESCAPE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_EXACT_DIGITS = decimal.Context(prec=15)
_WIDTHS = (10, 50)


def write_xlsx(file: IO[bytes], path: Path, columns: Sequence[Column], rows: Iterable[Row]) -> None:
    """Write one sheet, with a bold header that stays in view and filters on it."""
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("Sheet1")

    def written(cell: Any) -> Any:
        value = _storable(cell.value if isinstance(cell, Formatted) else cell)
        result = openpyxl.cell.WriteOnlyCell(sheet, value)
        if isinstance(value, str):
            check_xlsx_capacity(path, longest_cell=len(value))  # openpyxl would cut it short
            result.data_type = "s"  # even if it starts with "="
        elif isinstance(cell, Formatted):
            result.number_format = cell.number_format
        return result

    rows = iter(rows)
    sample = list(itertools.islice(rows, SAMPLE_ROWS))
    for index, column in enumerate(columns):
        width = max([len(column.name) + 2, *(len(cell_text(row[index])) for row in sample)]) + 2
        dimension = sheet.column_dimensions[get_column_letter(index + 1)]
        dimension.width, dimension.hidden = min(max(width, _WIDTHS[0]), _WIDTHS[1]), column.hidden
    sheet.freeze_panes = "A2"
    header = [written(column.name) for column in columns]
    for cell in header:
        cell.font = openpyxl.styles.Font(name="Calibri", size=11, bold=True)

    # openpyxl's own temporary file has a name, so a kill would leave the rows behind in it.
    with tempfile.TemporaryFile() as xml:
        sheet._writer = WorksheetWriter(sheet, out=xml)
        try:
            sheet._writer.write_top()
            sheet.append(header)
            count = 0
            for count, row in enumerate(itertools.chain(sample, rows), 1):
                check_xlsx_capacity(path, count, len(columns))
                sheet.append([None if cell in (None, "") else written(cell) for cell in row])
            sheet.auto_filter.ref = f"A1:{get_column_letter(len(columns))}{count + 1}"
        except BaseException:
            with contextlib.suppress(Exception):  # on a full disk, closing fails as well
                sheet.close()  # or its XML writer complains when it is collected
            raise
        sheet.close()
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            _Packer(book, archive).save()


class _Packer(ExcelWriter):  # type: ignore[misc]
    def write_worksheet(self, sheet: Any) -> None:
        """Pack a sheet whose XML is in an open file."""
        xml = sheet._writer.out
        is_large = xml.tell() > zipfile.ZIP64_LIMIT
        xml.seek(0)
        with self._archive.open(sheet.path[1:], "w", force_zip64=is_large) as part:
            shutil.copyfileobj(xml, part)
        self.manifest.append(sheet)


def _storable(value: Any) -> Any:
    """Return a value if a sheet can hold it exactly, and else its text."""
    match value:
        case bool() | datetime.timedelta():
            fits = True
        case int():
            fits = abs(value) < 10**_EXACT_DIGITS.prec
        case decimal.Decimal():
            fits = abs(value) < 10**_EXACT_DIGITS.prec and _EXACT_DIGITS.plus(value) == value
        case float():
            fits = math.isfinite(value)
        case datetime.date() | datetime.time():
            fits = getattr(value, "tzinfo", None) is None and getattr(value, "year", 1900) >= 1900
        case _:
            fits = False
    return value if fits else _TO_ESCAPE.sub(lambda m: f"_x{ord(m[0]):04X}_", cell_text(value))
