"""Versioned JSON: the one reader of it, and the one writer of a folder that it describes."""

import contextlib
import dataclasses
import gzip
import hashlib
import io
import json
import math
import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from safetensors import SafetensorError

from normkit._files import replacing_folder, write_atomically
from normkit.errors import FileError

Document: TypeAlias = dict[str, Any]

# What the code that reads a file's content raises, when that is not what was written.
_DAMAGE = (
    *(ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError),
    *(EOFError, SafetensorError, gzip.BadGzipFile, zlib.error),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Format:
    """A JSON document with a ``format_version``, alone or as the manifest of a folder.

    Attributes:
        writer: What writes the format, for error messages.
        version: The version that is written. Every earlier one is read too.
        name: The document's file name, if it lives in a folder.
        migrations: For each earlier version, the function that turns such a document into the next
            version's, as in ``{1: lambda old: old | {"seeds": [old.pop("seed")]}}``.
        checksum: Computes the document's ``sha256`` from the rest of it and from its folder. It
            sees the document as it was stored, before any migration.
        lists_files: Whether the manifest lists its folder's ``files``, which a later write removes.
        indent: As `json.dumps` takes it.
        limit: The largest document that is read, in bytes.
        advice: What to do about damage.
    """

    writer: str
    version: int
    name: str = ""
    migrations: Mapping[int, Callable[[Document], Document]] = dataclasses.field(
        default_factory=dict
    )
    checksum: Callable[[Document, Path], str] | None = None
    lists_files: bool = False
    indent: int | None = 1
    limit: int = 1 << 30
    advice: str = "Copy it again."

    @contextlib.contextmanager
    def reading(self, path: str | os.PathLike[str]) -> Iterator[Document]:
        """Yield the document in a file or its folder, verified and in the current version.

        An error that the block runs into while it uses the document is reported as damage.
        """
        file = self._locate(Path(path))
        with self.reporting_damage(path):
            document = self._parse(file)
            self._check_version(document, file)  # first: a newer version may have another checksum
            if self.checksum and document.pop("sha256") != self.checksum(document, file.parent):
                raise ValueError("its checksum does not match")
            yield self.migrate(document, file)

    def migrate(self, document: Document, source: object) -> Document:
        """Return a document of any known version in the current one. ``source`` is its name."""
        for version in range(self._check_version(document, source), self.version):
            document = self.migrations[version](document) | {"format_version": version + 1}
        return document

    @contextlib.contextmanager
    def writing(self, folder: str | os.PathLike[str], manifest: Document) -> Iterator[Path]:
        """Yield an empty folder to fill, then add the manifest and put it in place in one step.

        The block may still add to ``manifest``. If it raises, ``folder`` stays as it was.
        """
        with replacing_folder(Path(folder), self._listed_files(Path(folder))) as staging:
            yield staging
            if self.lists_files:
                manifest = manifest | {"files": sorted(path.name for path in staging.iterdir())}
            self.add_manifest(staging, manifest)

    def add_manifest(self, folder: Path, manifest: Document) -> None:
        """Describe a folder that is already filled."""
        document = {"format_version": self.version, **manifest}
        if self.checksum:
            document["sha256"] = self.checksum(document, folder)
        write_atomically(folder / self.name, json.dumps(document, indent=self.indent) + "\n")

    @contextlib.contextmanager
    def reporting_damage(self, source: object) -> Iterator[None]:
        """Turn whatever goes wrong in reading stored content into one error."""
        try:
            yield
        except _DAMAGE as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
            raise FileError(
                f"{source} is damaged ({cause}), or was not written by {self.writer}. {self.advice}"
            ) from error
        except OSError as error:
            name, cause = error.filename or source, error.strerror or str(error)
            raise FileError(f"Cannot read {name}: {cause}. {self.advice}") from error

    def _locate(self, path: Path) -> Path:
        if not path.exists():
            raise FileError(f"{path} does not exist. Check the path.")
        if not (self.name and path.is_dir()):
            return path
        if not (path / self.name).is_file():
            raise FileError(f"{path} has no {self.name}. Name a folder that {self.writer} wrote.")
        return path / self.name

    def _parse(self, file: Path) -> Any:
        content = bytearray()
        with file.open("rb") as stored:
            is_packed = stored.peek(2)[:2] == b"\x1f\x8b"
            stream: io.BufferedIOBase = gzip.GzipFile(fileobj=stored) if is_packed else stored
            while chunk := stream.read(1 << 22):
                content += chunk
                if len(content) > self.limit:
                    raise ValueError(f"it is larger than the limit of {self.limit:,} bytes")
        if not content:
            raise ValueError("it is empty")
        return json.loads(content)

    def _check_version(self, document: Document, source: object) -> int:
        found = document["format_version"]
        if type(found) is not int or found < 1:
            raise ValueError(f"its format_version is {found!r:.20}")
        if found > self.version:
            raise FileError(
                f"{source} has format version {found}, and this normkit reads up to version "
                f"{self.version}. Upgrade normkit."
            )
        return found

    def _listed_files(self, folder: Path) -> list[str]:
        """Return what an earlier write left, even if its checksum no longer holds."""
        with contextlib.suppress(OSError, *_DAMAGE):
            return list(self._parse(folder / self.name)["files"]) if self.lists_files else []
        return []


def digest(value: object) -> str:
    """Of JSON's content and not of its layout, which an editor or git may change."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def finite_only(value: Any, instead: Callable[[float], object] = lambda number: None) -> Any:
    """Replace NaN and infinity, which JSON lacks, at any depth of lists and dicts."""
    match value:
        case float() if not math.isfinite(value):
            return instead(value)
        case list() | tuple():
            return [finite_only(item, instead) for item in value]
        case dict():
            return {key: finite_only(item, instead) for key, item in value.items()}
        case _:
            return value
