"""Text files of any size as one array of tokens, which is mapped from the disk."""

import contextlib
import hashlib
import json
import mmap
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import normkit
from normkit._files import write_atomically
from normkit.errors import FileError
from normkit.lab.data.tokenizing import Tokenizer
from normkit.report.terminal import Progress
from normkit.tables.decoding import Encoding
from normkit.tables.text import TextFile, explaining_failures

IDS_FILE, RECORD_FILE = "tokens.bin", "tokens.json"

_WORTH_KEEPING = 1 << 24  # bytes of files; less is read again in seconds
_CHUNK = 1 << 22


class Tokens(NamedTuple):
    ids: NDArray[Any]
    sha256: str
    keep: Callable[[], object] = lambda: None  # puts them in place of another text's


def read_tokens(
    files: Sequence[Path],
    tokenizer: Tokenizer,
    keep_in: Path | None,
    progress: bool,
    encoding: Encoding = None,
) -> Tokens:
    """Tokenize files, or without any the built-in text.

    The tokens of large files are kept in the folder ``keep_in``, and found there by a later call
    on the same content. Others go to a temporary file without a name, which no kill leaves behind.
    So do those that would replace another text's, until ``keep`` is called: the comparison in that
    folder may yet refuse to make way.
    """
    size = sum(map(_size, files))
    with Progress(size or None, visible=progress) as bar:
        pieces = _text(files, encoding, bar) if files else [_built_in_text()]
        arrays = tokenizer.encode(pieces)
        if keep_in is None or size < _WORTH_KEEPING or not all(map(Path.is_file, files)):
            with _writing(tempfile.gettempdir()), tempfile.TemporaryFile() as file:
                sha256 = _write(arrays, file)
                return Tokens(_mapped(file, tokenizer), sha256)

        origin = [
            normkit.__version__,
            tokenizer.fingerprint(),
            str(encoding),
            *_digests(files, bar),
        ]
        with _writing(keep_in):
            record = _kept(keep_in, origin)
            if record is None and (keep_in / RECORD_FILE).exists():
                with tempfile.TemporaryFile(dir=keep_in) as file:
                    sha256, ids = _write(arrays, file), _mapped(file, tokenizer)
                keep = _writing(keep_in)(lambda: _keep(keep_in, origin, [ids]))
                return Tokens(ids, sha256, keep)
            record = record or _keep(keep_in, origin, arrays)
            with (keep_in / IDS_FILE).open("rb") as kept:
                return Tokens(_mapped(kept, tokenizer), record["sha256"])


def _size(path: Path) -> int:
    with explaining_failures(path):  # a missing last file must show before the first is read
        return path.stat().st_size


def _text(files: Sequence[Path], encoding: Encoding, bar: Progress) -> Iterator[str]:
    before = 0
    for path in files:

        def on_read(done: int, before: int = before, name: str = path.name) -> None:
            bar.update(before + done, f"reading {name}, at {done >> 20:,} MiB")

        yield from _stripped(TextFile(path, encoding=encoding, on_read=on_read).pieces())
        yield "\n"
        before += _size(path)


def _stripped(pieces: Iterable[str]) -> Iterator[str]:
    """Yield the pieces of a text without the white space at its two ends."""
    begun, gap = False, list[str]()
    for whole in pieces:
        piece = whole if begun else whole.lstrip()
        if words := piece.rstrip():
            yield from (*gap, words)
            begun, gap = True, []
        gap.append(piece[len(words) :])


def _built_in_text() -> str:
    from pydoc_data.topics import topics

    # Many paragraphs stand under several topics, and would leak into the held-out splits.
    paragraphs = (part for topic in topics.values() for part in topic.split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs))


def _digests(files: Sequence[Path], bar: Progress) -> Iterator[str]:
    for path in files:
        digest = hashlib.sha256()
        with explaining_failures(path), path.open("rb") as file:
            while chunk := file.read(_CHUNK):
                digest.update(chunk)
                bar.update(0, f"hashing {path.name}, at {file.tell() >> 20:,} MiB")
        yield digest.hexdigest()


def _kept(folder: Path, origin: list[str]) -> dict[str, Any] | None:
    """Return the record of the tokens in a folder, if they are whole and of this origin."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        record = json.loads((folder / RECORD_FILE).read_bytes())
        if (record["origin"], record["bytes"]) == (origin, (folder / IDS_FILE).stat().st_size):
            return {"sha256": str(record["sha256"])}
    return None


def _keep(folder: Path, origin: list[str], arrays: Iterable[NDArray[Any]]) -> dict[str, Any]:
    """Write the tokens, and last the record that vouches for them."""
    folder.mkdir(exist_ok=True)
    for name in (RECORD_FILE, IDS_FILE):
        (folder / name).unlink(missing_ok=True)
    try:
        with (folder / IDS_FILE).open("xb") as file:
            sha256 = _write(arrays, file)
            os.fsync(file.fileno())
            record = {"origin": origin, "bytes": file.tell(), "sha256": sha256}
    except BaseException:
        (folder / IDS_FILE).unlink(missing_ok=True)
        raise
    write_atomically(folder / RECORD_FILE, json.dumps(record))
    return record


def _write(arrays: Iterable[NDArray[Any]], file: IO[bytes]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array.data)
        file.write(array.data)
    file.flush()
    return digest.hexdigest()


def _mapped(file: IO[bytes], tokenizer: Tokenizer) -> NDArray[Any]:
    if not os.fstat(file.fileno()).st_size:  # an empty file cannot be mapped
        return np.empty(0, tokenizer.dtype)
    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if sys.platform != "win32":
        mapping.madvise(mmap.MADV_RANDOM)  # or each short window would read far ahead
    return np.frombuffer(mapping, tokenizer.dtype)


@contextlib.contextmanager
def _writing(folder: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError(
            f"Cannot write the text's tokens in {folder}: {error.strerror}. Free some space there, "
            "or choose another disk for the output folder and TMPDIR."
        ) from error
