"""A comparison's settings from a TOML file."""

import os
import tomllib
from pathlib import Path
from typing import Any

from normkit.errors import FileError
from normkit.lab.config import MODELS
from normkit.tables.text import read_text


def read_config(path: Path) -> dict[str, Any]:
    """Return the settings in a TOML file. Its paths are relative to that file."""
    try:
        document = tomllib.loads(read_text(path, limit=1 << 20))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise FileError(f"{path} is not valid TOML: {error}.") from None
    values = {name.replace("-", "_"): value for name, value in document.items()}
    if len(values) < len(document):
        raise FileError(f"{path} gives a setting twice, with '-' and with '_'. Keep one.")
    for name, value in values.items():
        if isinstance(value, dict):
            raise FileError(f"{path} has a table [{name}]. Put all settings at the top level.")
    given = [key for key in ("text", "images") if key in values]
    if len(given) > 1 or "data" in values:
        raise FileError(
            f'In {path}, give the data as either text = ["a.txt"] or images = "folder".'
        )
    for key in given:
        names = values.pop(key)
        names = names if isinstance(names, list) else [names]
        if not names or not all(isinstance(name, str) and "\0" not in name for name in names):
            raise FileError(f'In {path}, {key} must name files, as in text = ["corpus.txt"].')
        values["data"] = [path.parent / Path(name).expanduser() for name in names]
    for setting in ("model", "tokenizer"):
        source = values.get(setting)
        beside = isinstance(source, str) and source not in ("", *MODELS) and path.parent / source
        if beside and os.path.lexists(beside):  # or else it is a name on the hub
            values[setting] = beside
    return values
