"""Tokenizers and configurations, from the Hugging Face hub or a disk. Their code is never run."""

import json
from pathlib import Path
from types import ModuleType
from typing import Any

from normkit._extras import require
from normkit._model.inputs import summarize
from normkit.errors import FileError
from normkit.tables.text import read_text

_CONFIG_FILE, _MOST_CONFIG_BYTES = "config.json", 1 << 24


def transformers() -> ModuleType:
    return require("transformers", extra="hf", purpose="A Hugging Face tokenizer or model")


def load_tokenizer(name: str) -> Any:
    """Load a tokenizer, given its name on the hub, its folder or its ``tokenizer.json``."""
    library, path = transformers(), _local(name, "tokenizer")
    try:
        if path and path.is_file():
            tokenizer = library.PreTrainedTokenizerFast(tokenizer_file=name)
        else:
            tokenizer = library.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        # Without its files a tokenizer may still load, knowing little but its special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 2:
            raise ValueError("it has no vocabulary")
    except Exception as error:  # the hub, the network and each tokenizer have their own
        needs_code = "custom code" in str(error)
        cause = "it needs code of its own, which is never run" if needs_code else summarize(error)
        raise FileError(
            f"Cannot load the tokenizer {name!r} ({cause}). Give a name on the hub, such as "
            "openai-community/gpt2, a folder from save_pretrained, or a tokenizer.json."
        ) from error
    return tokenizer


def read_configuration(name: str) -> dict[str, Any]:
    """Return a model's ``config.json``, given its name on the hub, its folder or the file."""
    library, path = transformers(), _local(name, "model")
    if path is None:
        try:
            path = Path(library.utils.cached_file(name, _CONFIG_FILE))
        except Exception as error:
            raise FileError(
                f"Cannot fetch the configuration of {name!r} ({summarize(error)}). Give a name on "
                f"the hub, such as openai-community/gpt2, a model's folder, or its {_CONFIG_FILE}."
            ) from error
    file = path / _CONFIG_FILE if path.is_dir() else path
    text = read_text(file, limit=_MOST_CONFIG_BYTES)
    try:
        # Strict JSON has no Infinity, and this is how transformers writes it.
        configuration = json.loads(text, parse_constant=lambda word: {"__float__": word})
    except (ValueError, RecursionError) as error:
        raise FileError(f"{file} is not valid JSON: {error}.") from None
    if not isinstance(configuration, dict) or not isinstance(configuration.get("model_type"), str):
        raise FileError(
            f'{file} is no transformers configuration: it lacks a "model_type", such as "llama".'
        )
    return configuration


def _local(name: str, what: str) -> Path | None:
    """Return the path that a name stands for, or None if it is one on the hub."""
    path = Path(name)
    if path.exists():
        return path
    if name.startswith((".", "/", "~")) or name.endswith(".json") or name.count("/") > 1:
        raise FileError(f"The {what} {name} does not exist. Check the path.")
    return None
