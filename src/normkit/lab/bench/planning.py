"""From a user's lists of layers, shapes and types to the rows of a benchmark."""

import itertools
import math
import re
from collections.abc import Collection, Sequence
from typing import TypeAlias

from normkit.errors import OptionError, unknown
from normkit.lab.bench.cases import CASES, case_named
from normkit.lab.bench.results import Setup
from normkit.lab.config import PRECISIONS

Names: TypeAlias = str | Sequence[str]

_MOST_VALUES = 2**28
_TOKENS, _MAPS = ((512, 768), (4096, 1024)), ((32, 64, 56, 56),)


def listed(what: str, names: Names, choices: Collection[str] | None = None) -> list[str]:
    """Return the distinct names of a list, or of one string with commas."""
    parts = names.split(",") if isinstance(names, str) else names
    distinct = list(dict.fromkeys(filter(None, (str(part).strip() for part in parts))))
    for name in distinct:
        if choices is not None and name not in choices:
            raise unknown(what, name, choices)
    return distinct


def plan(layers: Names, shapes: Names, dtypes: Names, passes: Names) -> list[Setup]:
    """Pair token norms with the shapes of two or three axes, and other norms with the rest."""
    given = [_shape(text) for text in listed("shape", shapes)]
    names = listed("layer", layers)
    types = listed("type", dtypes, PRECISIONS)
    backward = [name == "training" for name in listed("pass", passes, ("forward", "training"))]
    setups = []
    for name in CASES if names == ["all"] else names:
        maps = case_named(name).takes_maps
        fitting = [s for s in given or (*_TOKENS, *_MAPS) if (len(s) > 3) == maps]
        if not fitting and names != ["all"]:
            wanted = "32x64x56x56" if maps else "512x768"
            raise OptionError(f"None of the shapes suits {name}. Add one such as {wanted}.")
        layouts = [False, True] if maps else [False]
        setups += [
            Setup(name, *row) for row in itertools.product(fitting, types, layouts, backward)
        ]
    if not setups:
        raise OptionError("There is nothing to time. Give at least one layer, type and pass.")
    return setups


def _shape(text: str) -> tuple[int, ...]:
    sizes = re.split(r"\s*[x×]\s*", text.lower())
    if not 2 <= len(sizes) <= 5 or not all(re.fullmatch("[1-9][0-9]{0,9}", size) for size in sizes):
        raise OptionError(f"Cannot read the shape {text!r}. Write 2 to 5 sizes, as in 512x768.")
    shape = tuple(map(int, sizes))
    if math.prod(shape) > _MOST_VALUES:
        raise OptionError(f"{text} has over {_MOST_VALUES:,} values. Choose a smaller shape.")
    return shape
