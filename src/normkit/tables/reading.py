"""Opening a table, in the format that its content or its name shows."""

import functools
import os
import re
import warnings
from pathlib import Path

from normkit._extras import require
from normkit.errors import FileError
from normkit.tables.decoding import Encoding
from normkit.tables.delimited import open_delimited
from normkit.tables.jsonl import open_jsonl
from normkit.tables.layout import Expected, Layout, Notify, Source, UnclearFileError
from normkit.tables.table import TableFile
from normkit.tables.text import TextFile, empty_file, explaining_failures

_LIBRARIES = {"xlsx": "openpyxl", "Parquet": "pyarrow.parquet"}
_MARKUP = re.compile(r"\s*<(\?xml|!doctype|html|table)\b", re.IGNORECASE)


def read_table(
    path: str | os.PathLike[str],
    layout: Layout | None = None,
    *,
    encoding: Encoding = None,
    expected: Expected = (),
    notify: Notify = warnings.warn,
) -> TableFile:
    """Open a CSV, TSV, xlsx, JSON Lines or Parquet file, or plain lines. Text may be gzipped.

    The whole file is checked here, so that a mistake in its last row stops no long job later.

    Args:
        path: The file. A pipe works too, for the text formats.
        layout: What the user said about the file. If it is given, the message for an ambiguous
            file also names the command-line option that would settle it.
        encoding: Of a text format, unless ``layout`` has one.
        expected: Sets of column names, such as ``[("id", "name")]``. A sheet, separator and header
            row that show one of the sets are preferred to any other.
        notify: Is told, once, of each guess that the user should know about.
    """
    notify, given = functools.cache(notify), layout or Layout()
    try:
        source = _open(Path(path), given, given.encoding or encoding, expected, notify)
        return TableFile(source, given.header_row, expected, notify)
    except UnclearFileError as error:
        if layout is None:
            raise
        raise FileError(f"{error} Or pass --{error.option}.") from None


def suffix_of(path: Path) -> str:
    """Return the extension that tells a file's format: ``.csv`` for ``JOBS.CSV.gz``."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def require_library(kind: str) -> None:
    """Say how to install the library that reads and writes a kind of file, if it is missing."""
    if kind in _LIBRARIES:
        require(_LIBRARIES[kind], extra="tables", purpose=f"Reading or writing {kind}")


def _open(
    path: Path, layout: Layout, encoding: Encoding, expected: Expected, notify: Notify
) -> Source:
    start, suffix = b"", suffix_of(path)
    with explaining_failures(path):
        if not path.is_fifo():
            with path.open("rb") as stream:
                start = stream.read(5)
    if start.startswith(b"\xd0\xcf\x11\xe0") or suffix in (".ods", ".xlsb", ".numbers", ".zip"):
        raise FileError(
            f"{path} is an archive, or a workbook that has a password or is not xlsx. "
            "Unpack it, or save it as xlsx or CSV without a password."
        )
    if start.startswith(b"PK\x03\x04"):
        require_library("xlsx")
        from normkit.tables.xlsx.reading import open_xlsx

        return open_xlsx(path, layout.sheet, expected, notify)
    if start == b"PAR1\x15" or suffix == ".parquet":
        require_library("Parquet")
        from normkit.tables.parquet import open_parquet

        return open_parquet(path)
    file = TextFile(path, encoding=encoding)
    first = next(filter(str.strip, file.lines()), None)
    if first is None:
        raise empty_file(path)
    if _MARKUP.match(first):
        raise FileError(f"{path} is a web page or XML. Download it again, or save it as CSV.")
    if suffix in (".jsonl", ".ndjson", ".json") or (first.startswith('{"') and suffix != ".txt"):
        return open_jsonl(file)
    return open_delimited(file, suffix, layout, expected, notify)
