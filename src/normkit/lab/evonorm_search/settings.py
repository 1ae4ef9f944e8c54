"""Every number of a search."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from normkit._options import check_bool, check_float, check_fraction, check_int
from normkit.errors import OptionError, unknown
from normkit.lab.evonorm_search.anchors import ANCHORS
from normkit.nn.vision.evonorm_graph import MAX_NODES

_MAY_BE_ZERO = ("seed", "stability_steps", "weight_decay")
_SHARES = ("tournament_share", "fresh_share")


@dataclass(frozen=True)
class SearchSettings:
    """The keyword arguments of ``search_evonorm``. The manual explains each."""

    candidates: int = 500
    nodes: int = 10
    batch_statistics: bool = True
    seed: int = 0

    anchors: tuple[str, ...] = tuple(ANCHORS)
    image_size: int = 32
    width: int = 16
    num_groups: int = 4
    batch_size: int = 64
    steps: int = 300
    learning_rate: float = 0.1
    momentum: float = 0.9
    weight_decay: float = 1e-4
    device: str = "cpu"

    quality_steps: int = 100
    min_accuracy: float | None = None
    stability_steps: int = 100
    ascent_rate: float = 0.01
    max_gradient: float = 1e8

    random_start: int = 20
    window: int = 2500
    tournament_share: float = 0.05
    mutations: int = 2
    fresh_share: float = 0.5

    finalists: int = 10
    final_steps: int = 1000
    final_seeds: int = 2

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, _clean(field, getattr(self, field.name)))
        rules = {
            f"nodes must be {MAX_NODES} or fewer": self.nodes <= MAX_NODES,
            "quality_steps must not exceed steps": self.quality_steps <= self.steps,
            "num_groups must divide width": self.width % self.num_groups == 0,
            "image_size must be 9 or more, to leave 2 x 2 positions": self.image_size >= 9,
            "momentum must be below 1": self.momentum < 1,
        }
        for rule, holds in rules.items():
            if not holds:
                raise OptionError(f"{rule}, but got {getattr(self, rule.split()[0])}.")

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        names = {field.name for field in dataclasses.fields(cls)}
        if strangers := sorted(values.keys() - names):
            raise unknown("search setting", strangers[0], names)
        return cls(**values)


def _clean(field: dataclasses.Field[Any], value: Any) -> Any:
    name = field.name
    if name == "anchors":
        return _anchors(value)
    if name == "min_accuracy" or name in _SHARES:
        return None if value is None and name == "min_accuracy" else check_fraction(name, value)
    if field.type is int:
        return check_int(name, value, at_least=int(name not in _MAY_BE_ZERO))
    if field.type is float:
        return (
            check_float(name, value, at_least=0)
            if name in _MAY_BE_ZERO
            else check_float(name, value, above=0)
        )
    return check_bool(name, value) if field.type is bool else str(value)


def _anchors(value: Any) -> tuple[str, ...]:
    names = [name.strip() for name in value.split(",")] if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or not names:
        raise OptionError(f"anchors lists some of {', '.join(ANCHORS)}, but got {value!r}.")
    for name in names:
        if str(name) not in ANCHORS:
            raise unknown("anchor", name, ANCHORS)
    return tuple(dict.fromkeys(names))
