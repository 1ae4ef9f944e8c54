"""A learned model as one JSON file, with its kind, its version and a checksum."""

import contextlib
import json
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from normkit._files import writing_file
from normkit._storage import Format, digest
from normkit.errors import FileError

FORMAT_VERSION = 1
_FORMAT = Format(
    writer="a text model's save",
    version=FORMAT_VERSION,
    checksum=lambda stored, folder: digest(stored["model"]),
    advice="Get a whole copy, or learn the model again.",
)


def save_model(
    path: str | os.PathLike[str], kind: str, model: dict[str, Any], *, overwrite: bool
) -> None:
    stored = {"format_version": FORMAT_VERSION, "kind": kind, "sha256": digest(model)}
    with writing_file(Path(path), overwrite=overwrite) as file:
        file.write(f"{json.dumps(stored | {'model': model}, separators=(',', ':'))}\n".encode())


@contextlib.contextmanager
def loading_model(path: str | os.PathLike[str], kind: str) -> Iterator[dict[str, Any]]:
    """Yield what was saved. Whatever the reader then finds amiss is reported as damage."""
    with _FORMAT.reading(path) as stored:
        if stored["kind"] != kind:
            raise FileError(f"{path} holds a {stored['kind']!s:.40}. Name a {kind}'s file.")
        yield stored["model"]


class Counts:
    """Base of a dataclass of counters. Subtracting those of a fold holds that fold out."""

    def __sub__(self, other: Self) -> Self:
        return type(self)(*(mine - vars(other)[name] for name, mine in vars(self).items()))

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return cls(*(checked_counts(stored[name]) for name in cls.__annotations__))


def checked_counts(stored: dict[str, Any]) -> Counter[str]:
    if not all(type(count) is int and 0 < count < 1 << 53 for count in stored.values()):
        raise ValueError("a count is not a positive whole number")
    return Counter(stored)
