"""A learned model as one JSON file, with its kind, its version and a checksum."""

import contextlib
import json
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from normkit._files import writing_file
from normkit._formats import check_digest, check_version, digest, reporting_damage
from normkit.errors import FileError
from normkit.tables.text import read_text

FORMAT_VERSION = 1
_LIMIT = 1 << 30


def save_model(
    path: str | os.PathLike[str], kind: str, model: dict[str, Any], *, overwrite: bool
) -> None:
    stored = {"format_version": FORMAT_VERSION, "kind": kind, "sha256": digest(model)}
    with writing_file(Path(path), overwrite=overwrite) as file:
        file.write(f"{json.dumps(stored | {'model': model}, separators=(',', ':'))}\n".encode())


@contextlib.contextmanager
def loading_model(path: str | os.PathLike[str], kind: str) -> Iterator[dict[str, Any]]:
    """Yield what was saved. Whatever the reader then finds amiss is reported as damage."""
    text = read_text(Path(path), limit=_LIMIT)
    with reporting_damage(path, f"Get a whole copy of the {kind}, or learn it again."):
        stored = json.loads(text)
        if not isinstance(stored, dict) or not {"format_version", "kind"} <= stored.keys():
            raise ValueError("it names no kind and format version")
        if stored["kind"] != kind:
            raise FileError(f"{path} holds a {stored['kind']!s:.40}. Name a {kind}'s file.")
        check_version(path, stored["format_version"], FORMAT_VERSION)
        check_digest(digest(stored["model"]), stored["sha256"])
        yield stored["model"]


def checked_counts(stored: dict[str, Any]) -> Counter[str]:
    if not all(type(count) is int and 0 < count < 1 << 53 for count in stored.values()):
        raise ValueError("a count is not a positive whole number")
    return Counter(stored)
