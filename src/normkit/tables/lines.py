"""The lines of a file or of a stream, each with its number and its own line end."""

import contextlib
import io
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from normkit._files import scratch_folder
from normkit.tables.decoding import Encoding, decode
from normkit.tables.text import TextFile, explaining_failures, split_lines, unpacked_chunks

STREAM = "Standard input"


class Line(NamedTuple):
    """A line, counted from 1. ``end`` is as in the file, and empty if the last line has none."""

    number: int
    text: str
    end: str


def read_lines(source: Path | IO[bytes], *, encoding: Encoding = None) -> Iterator[Line]:
    """Yield the lines of a file, or of standard input as they arrive. Either may be gzipped."""
    if isinstance(source, Path):
        lines = TextFile(source, encoding=encoding).lines()
    else:
        lines = split_lines(decode(_chunks(source), Path(STREAM), encoding), Path(STREAM))
    for number, line in enumerate(lines, 1):
        text = line.rstrip("\r\n")
        yield Line(number, text, line[len(text) :])


def _chunks(stream: Any) -> Iterator[bytes]:
    with explaining_failures(Path(STREAM)):
        yield from unpacked_chunks(stream if hasattr(stream, "peek") else io.BufferedReader(stream))


@contextlib.contextmanager
def spooled(stream: IO[bytes]) -> Iterator[Path]:
    """Yield a temporary copy of standard input."""
    with scratch_folder(Path(tempfile.gettempdir()), 0o700) as folder:
        copy = folder / "piped.csv"  # as a table, it is taken to have a header
        with explaining_failures(Path(STREAM)), copy.open("wb") as file:
            shutil.copyfileobj(stream, file)
        yield copy
