"""Choosing among the readings of a column, such as day first or month first, by its cells."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self


class Undecided(Exception):
    """A column that can be read in several ways. The message says which option settles it."""


@dataclass
class Evidence:
    """The cells that bear on a choice among readings. Only the first of each sort is kept.

    Attributes:
        against: For a reading, a cell that it cannot read.
        between: For two readings, a cell to which they give different values.
    """

    against: dict[str, str] = field(default_factory=dict)
    between: dict[tuple[str, str], str] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.against or self.between)

    def __or__(self, other: Self) -> Self:
        return type(self)(other.against | self.against, other.between | self.between)

    def add(self, text: str, values: Mapping[str, object]) -> None:
        """Take note of a cell's value under each reading, which is falsy where it has none."""
        for reading, value in values.items():
            if not value:
                self.against.setdefault(reading, text)
        for one, other in itertools.combinations(values, 2):
            if values[one] and values[other] and values[one] != values[other]:
                self.between.setdefault((one, other), text)

    def settle(
        self, readings: Mapping[str, str], own: str | None, default: str | None, option: str
    ) -> list[str]:
        """Return the readings that remain. They agree on every cell that was seen.

        Args:
            readings: Each reading, with the words for it in a message.
            own: The column's own setting, which no cell overrules.
            default: The setting for all columns, which yields to what the cells show.
            option: The command-line option that makes these settings.
        """
        possible = [reading for reading in readings if reading not in self.against]
        if own or (default and (default in possible or not possible)):
            return [own or str(default)]
        if not possible:
            first, second = list(readings)[:2]
            raise Undecided(
                f"it contradicts itself: {self.against[first]!r} cannot have {readings[first]}, "
                f"and {self.against[second]!r} cannot have {readings[second]}. "
                f"Pass {option} {first!r} or {second!r}."
            )
        for (one, other), text in self.between.items():
            if one in possible and other in possible:
                raise Undecided(
                    f"it is ambiguous: {text!r} may have {readings[one]} or {readings[other]}. "
                    f"Pass {option} {' or '.join(map(repr, possible))}."
                )
        return possible
