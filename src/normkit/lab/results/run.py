"""A run: which one, and its result exactly as ``results.json`` stores it."""

import math
from typing import Any, NamedTuple, TypedDict


class Entry(NamedTuple):
    """Which run of a comparison."""

    variant: str
    seed: int
    learning_rate: float

    def __str__(self) -> str:
        return f"{self.variant}, seed {self.seed}, rate {self.learning_rate:g}"


class Curve(TypedDict):
    step: list[int]  # or, for a curve by depth, the block
    value: list[float | None]  # None where it was not finite


class Run(TypedDict):
    variant: str
    seed: int
    learning_rate: float
    val_loss: float | None
    tune_loss: float | None
    val_accuracy: float | None
    diverged: bool
    steps: int
    tokens_per_second: float  # an image counts as one token
    parameters: int
    memory_bytes: int
    activation_bytes: int
    optimizer_bytes: int
    curves: dict[str, Curve]


def storable(*values: float | None) -> list[float | None]:
    """Return values as a curve holds them: JSON has no inf or NaN."""
    return [float(v) if v is not None and math.isfinite(v) else None for v in values]


def check_run(stored: Any) -> Run:
    """Return a run read from a file. If it lacks a part, raise ``KeyError`` or ``TypeError``."""
    for name, kind in Run.__annotations__.items():
        if name != "curves" and not isinstance(stored[name], kind):
            raise TypeError(f"a run has the {name} {stored[name]!r}")
    for name in ("train_loss", "gradient_norm", "val_loss", *stored["curves"]):
        steps, values = stored["curves"][name]["step"], stored["curves"][name]["value"]
        numeric = all(isinstance(number, int | float | None) for number in (*steps, *values))
        if len(steps) != len(values) or not numeric:
            raise TypeError(f"a run has a broken {name} curve")
    return stored
