"""From bytes to text: by their byte-order mark, or else as the user says, or else as UTF-8."""

import codecs
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import webencodings

from normkit.errors import FileError, OptionError

# A name such as "cp1251", names by the path of their file, or the values of --encoding.
Encoding: TypeAlias = str | Mapping[Any, str] | Sequence[str] | None

_CONTAINERS = re.compile(r"%PDF-\d|PK\x03\x04|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|\x89PNG|PAR1\x15")
_CONTROLS = re.compile(r"[\x00-\x07\x0e-\x1a\x1c-\x1f]")  # white space and escape are text
_EXCERPT_BYTES = 40  # on each side of the byte that does not decode


def split_encodings(
    given: Encoding, main: str | os.PathLike[str] | None
) -> tuple[str | None, dict[Path, str]]:
    """Return the encoding of a job's ``main`` input, and those of its other files by path.

    Each value of ``--encoding`` is ``NAME`` or ``FILE=NAME``. A bare name is for the main input
    alone, since it would silently garble a UTF-8 vocabulary.

    >>> split_encodings(["cp1251", "jobs.csv=cp1252"], "staff.csv")[0]
    'cp1251'
    """
    if not isinstance(given, Mapping):
        values = [given] if isinstance(given, str) else given or ()
        given = dict(value.rpartition("=")[::2] for value in values)
    by_path = {Path(file).resolve(): name for file, name in given.items() if file}
    own = by_path.get(Path(main).resolve()) if main else None
    return own or given.get(""), by_path


def decode(chunks: Iterable[bytes], path: Path, encoding: Encoding) -> Iterator[str]:
    """Yield the text of a file's bytes, or raise an error that says where it does not decode."""
    name = split_encodings(encoding, path)[0] or "utf-8"
    size = lines = 0
    try:
        for text in webencodings.iter_decode(chunks, _codec(name), errors="strict")[0]:
            if not size:
                _refuse_binary(text, path)
            size += len(text)
            lines += _line_ends(text)
            yield text
    except UnicodeDecodeError as error:
        if not size and name == "utf-8" == error.encoding:
            _refuse_binary(error.object.decode("latin-1"), path)
        lines += _line_ends(error.object[: error.start].decode(error.encoding, "ignore"))
        file = f"{path}=" if isinstance(encoding, Mapping) else ""
        raise FileError(f"{path}, line {lines + 1:,} {_advice(error, name, file)}") from None
    except UnicodeError:  # "utf-16" does not say in which order the bytes are
        raise OptionError(
            f"{path} has no byte-order mark. Name its encoding as {name}-le or {name}-be."
        ) from None


def binary_file(path: Path) -> FileError:
    return FileError(
        f"{path} is a binary file, or text in UTF-32 or in UTF-16 without a byte-order mark. "
        "Save it as UTF-8 text. For UTF-16, you can pass --encoding utf-16-le instead."
    )


def _codec(name: str) -> Any:
    """Look a name up among Python's codecs, which are more than the web's."""
    try:
        "a".encode(name)
    except (LookupError, TypeError, ValueError):
        raise OptionError(
            f"Unknown encoding {name!r}. Give one such as utf-8, cp1252, cp1251 or shift_jis."
        ) from None
    return webencodings.Encoding(name, codecs.lookup(name))


def _line_ends(text: str) -> int:
    return text.count("\n") or text.removesuffix("\r").count("\r")


def _refuse_binary(start: str, path: Path) -> None:
    if _CONTAINERS.match(start) or len(_CONTROLS.findall(start)) > 1 + len(start) // 100:
        raise binary_file(path)


def _advice(error: UnicodeDecodeError, name: str, file: str) -> str:
    if not name == error.encoding == "utf-8":
        codec = name if error.encoding == "charmap" else error.encoding
        return f"is not valid {codec}. The file is damaged there, or in another encoding."
    before = error.object[max(error.start - _EXCERPT_BYTES, 0) : error.start]
    after = error.object[error.start : error.start + _EXCERPT_BYTES]
    excerpt = re.split(b"[\r\n]", before)[-1] + after.splitlines()[0]
    return (
        f"is not UTF-8. In cp1252, which Excel usually saves, it would read "
        f"{excerpt.decode('cp1252', 'replace')!r}. If that is right, pass --encoding "
        f"{shlex.quote(f'{file}cp1252')}. If not, name another, such as cp1251 or shift_jis, or "
        "save the file as UTF-8. In Python, the option is encoding=."
    )
