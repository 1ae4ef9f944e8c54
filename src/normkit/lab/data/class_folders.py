"""Which files of a folder of images belong to which class, and which of them are held out."""

import unicodedata
from pathlib import Path

from normkit.errors import FileError
from normkit.tables.images import is_hidden, visible_files
from normkit.tables.layout import Notify

LAYOUT = "Give a folder with one folder of images for each class, as in pets/cat/1.jpg."

_TRAINING_FOLDERS = ("train", "training")
_HELD_OUT_FOLDERS = ("val", "valid", "validation", "dev", "test", "testing")  # by preference
_MOST_NAMED = 10


def find_parts(folder: Path, notify: Notify) -> tuple[Path, Path | None]:
    """Return the folder to train on, and the one to validate on if the user keeps one."""
    if not folder.is_dir():
        cause = "is not a folder" if folder.exists() else "does not exist"
        raise FileError(f"{folder} {cause}. {LAYOUT} Unpack any archive first.")
    inner = {path.name.lower(): path for path in _folders(folder)}
    training = next((inner[name] for name in _TRAINING_FOLDERS if name in inner), None)
    if training and _folders(training):  # else "train" is a class, beside "bus"
        named = (inner[name] for name in _HELD_OUT_FOLDERS if name in inner)
        held_out = next(filter(_folders, named), None)  # a test set may come without labels
        if others := [path.name for path in inner.values() if path not in (training, held_out)]:
            notify(f"Beside {training.name}, {some(others)} went unused.")
        return training, held_out
    return folder, None


def files_by_class(folder: Path, notify: Notify) -> dict[str, list[Path]]:
    classes = _folders(folder)
    if not classes:
        raise FileError(f"{folder} holds no folders. {LAYOUT} Unpack any archive first.")
    if loose := [p.name for p in folder.iterdir() if not p.is_dir() and not is_hidden(p.name)]:
        notify(f"In no class folder, and so left out: {some(sorted(loose))}.")
    first, *others = ([inner.name for inner in _folders(path)] for path in classes)
    if len(first) > 1 and others and all(names == first for names in others):
        notify(
            f"The classes are {some([path.name for path in classes])}, though each holds the "
            f"folders {some(first)}. If those are the classes, name the parts train and test."
        )
    return {unicodedata.normalize("NFC", path.name): visible_files(path) for path in classes}


def some(names: list[str]) -> str:
    """List the first few names, and count the rest."""
    rest = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {rest:,} more" if rest > 0 else "")


def _folders(folder: Path) -> list[Path]:
    try:
        return [p for p in sorted(folder.iterdir()) if p.is_dir() and not is_hidden(p.name)]
    except OSError as error:
        raise FileError(f"Cannot read {folder}: {error.strerror}.") from None
