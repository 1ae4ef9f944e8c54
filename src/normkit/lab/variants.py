"""What a row of a comparison is built with."""

import inspect
from typing import Any, NamedTuple

from normkit.catalog import Method


class Choice(NamedTuple):
    """What one row of a comparison is built with. Each part is a variant's text."""

    norm: str | None  # None where the placement leaves no choice
    placement: str
    attention: str | None  # None in a ResNet
    optimizer: str


def accepted(method: Method, **offered: Any) -> dict[str, Any]:
    """Return those of the comparison's facts that the method has an option for."""
    options = inspect.signature(method.build).parameters
    return {name: value for name, value in offered.items() if name in options}
