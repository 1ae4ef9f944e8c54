"""Opening a workbook, and reading what openpyxl's streaming mode leaves out."""

import contextlib
import io
import re
import warnings
import zipfile
from collections.abc import Iterator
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
from normkit.tables.layout import Merge

_ESCAPE = re.compile("_x([0-9A-Fa-f]{4})_")
# Strict OOXML is the same format under other namespaces, as far as cells go.
_STRICT_MAIN = b"http://purl.oclc.org/ooxml/spreadsheetml/main"
_STRICT_RELATIONS = b"http://purl.oclc.org/ooxml/officeDocument/relationships"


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
