"""Reading the JSON records that experiments keep."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from normkit._formats import DAMAGE, check_version
from normkit.errors import FileError
from normkit.tables.text import read_text


@contextlib.contextmanager
def reading(
    path: str | os.PathLike[str], *, name: str, version: int, writer: str
) -> Iterator[dict[str, Any]]:
    """Yield the record in a file, or in a folder's file ``name``. A fault in its use is damage."""
    file = Path(path) / name if Path(path).is_dir() else Path(path)
    text = read_text(file, limit=1 << 30)
    try:
        document = json.loads(text)
        check_version(file, document["format_version"], version)
        yield document
    except DAMAGE as error:
        raise FileError(
            f"{file} is damaged, or was not written by {writer} ({type(error).__name__}: {error})."
        ) from None


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Say which settings have changed."""
    return [
        f"{name} was {before.get(name)} and is now {now.get(name)}"
        for name in {**now, **before}
        if before.get(name) != now.get(name)
    ]
