"""A variant is a method with options, written ``name:option=value:option=value``."""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from normkit.catalog import registered_name
from normkit.errors import OptionError

_WORDS = {"true": True, "false": False, "none": None}


@dataclass(frozen=True)
class Variant:
    method: str
    options: Mapping[str, Any]

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read a variant. A known method gets the name that the catalogue has for it.

        >>> Variant.parse("DyT:alpha_init=0.5:bias=false")
        Variant(method='dyt', options={'alpha_init': 0.5, 'bias': False})
        """
        if not isinstance(text, str):
            raise OptionError(
                f"A method is given by its name, but got {text!r}. "
                "To compare a class of your own, name it with normkit.register first."
            )
        method, *pairs = (part.strip() for part in text.split(":"))
        options = {}
        for pair in pairs:
            name, _, value = (part.strip() for part in pair.partition("="))
            if not name or not value or name in options:
                raise OptionError(
                    f"Cannot read {pair!r} in {text!r}. Write each option once, as in "
                    "seednorm:num_heads=4."
                )
            options[name] = _literal(value)
        method = re.sub(r"\*$", "_star", method)  # papers write HybridNorm*
        return cls(registered_name(method), options)

    def leaving(self, *decided: str) -> Self:
        """Return the variant, unless it sets an option that is the comparison's to decide."""
        if clashes := sorted(self.options.keys() & {"name", "dim", "device", "dtype", *decided}):
            raise OptionError(
                f"{str(self)!r} sets {clashes[0]}, which the comparison decides. Leave it out."
            )
        return self

    def __str__(self) -> str:
        pairs = (f"{name}={value}" for name, value in sorted(self.options.items()))
        return ":".join([self.method, *pairs])


def _literal(text: str) -> Any:
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return _WORDS.get(text.lower(), text)
