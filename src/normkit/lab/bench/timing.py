"""Timing rivals in turns, and the times as a table and as JSON. This module needs no torch."""

import math
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from normkit.report import terminal
from normkit.report.table import Table

FORMAT_VERSION = 1
RIVALS = ("eager", "compile", "onnx", "copy")

_WARM_UP_ROUNDS = 2
_SHORTEST_TURN = 1e-3  # seconds; a shorter call is repeated, or the clock's own cost would show


def take_turns(
    calls: Mapping[str, Callable[[], Any]], rounds: int, wait: Callable[[], Any] = lambda: None
) -> dict[str, list[float]]:
    """Return each call's seconds in every round. In turns, all of them see the same machine.

    ``wait`` returns once a device is idle.
    """

    def turn(name: str, repeats: int = 1) -> float:
        call, start = calls[name], time.perf_counter()
        for _ in range(repeats):
            call()
        wait()
        return (time.perf_counter() - start) / repeats

    for name in _WARM_UP_ROUNDS * list(calls):
        turn(name)
    repeats = {name: math.ceil(_SHORTEST_TURN / max(turn(name), 1e-6)) for name in calls}
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    order, shuffler = list(calls), random.Random(0)
    for _ in range(rounds):
        shuffler.shuffle(order)  # each call leaves the caches warm or cold for the next
        for name in order:
            seconds[name].append(turn(name, repeats[name]))
    return seconds


class Setup(NamedTuple):
    """What one row times."""

    layer: str
    shape: tuple[int, ...]
    dtype: str
    channels_last: bool
    backward: bool

    def __str__(self) -> str:
        shape = "x".join(map(str, self.shape)) + " channels-last" * self.channels_last
        return f"{self.layer} {shape} {self.dtype} {'training' if self.backward else 'forward'}"


class Spread(NamedTuple):
    """A median between its quartiles."""

    low: float
    median: float
    high: float


def spread(values: Sequence[float]) -> Spread:
    return Spread(*statistics.quantiles(values, n=4, method="inclusive"))


@dataclass(frozen=True)
class Timing:
    """The seconds of ``"normkit"`` and of each rival, round by round."""

    setup: Setup
    seconds: Mapping[str, Sequence[float]]

    @property
    def ratios(self) -> dict[str, Spread]:
        """Each rival's time over ours in the same round. Above 1, normkit is faster."""
        ours = self.seconds["normkit"]
        return {
            rival: spread([theirs / own for theirs, own in zip(times, ours, strict=True)])
            for rival, times in self.seconds.items()
            if rival != "normkit"
        }

    @property
    def lead(self) -> float | None:
        """The ratio to the faster of eager and compiled PyTorch, if both were timed."""
        ratios = self.ratios
        if not {"eager", "compile"} <= ratios.keys():
            return None
        return min(ratios["eager"].median, ratios["compile"].median)


@dataclass(frozen=True)
class Benchmark:
    """The result of :func:`normkit.lab.bench`. It prints as a table."""

    timings: Sequence[Timing]
    versions: Mapping[str, str]
    notices: Sequence[str]

    def to_dict(self) -> dict[str, Any]:
        rows = [
            timing.setup._asdict()
            | {
                "seconds": {name: spread(each)._asdict() for name, each in timing.seconds.items()},
                "ratios": {name: ratio._asdict() for name, ratio in timing.ratios.items()},
            }
            for timing in self.timings
        ]
        return {
            "format_version": FORMAT_VERSION,
            "versions": dict(self.versions),
            "notices": list(self.notices),
            "timings": rows,
        }

    def table(self) -> Table:
        rivals = [r for r in RIVALS if any(r in timing.seconds for timing in self.timings)]
        rows = [
            [
                str(timing.setup),
                _cell(spread([1e6 * each for each in timing.seconds["normkit"]]), ",.0f"),
                *(_cell(timing.ratios.get(rival), ".2f") for rival in rivals),
            ]
            for timing in self.timings
        ]
        header = ["Case", "µs", *(f"vs {rival}" for rival in rivals)]
        return Table(header, rows, range(1, len(header)))

    def notes(self) -> list[str]:
        notes = [
            f"On {self.versions['hardware']}, torch {self.versions['torch']}. Medians, ± half the "
            "distance between the quartiles. Above 1, normkit is faster."
        ]
        leads = {t.setup: t.lead for t in self.timings if t.setup.backward and t.lead}
        if len(leads) > 1:
            worst = min(leads, key=leads.__getitem__)
            notes.append(
                "In training, against the faster of eager and compile: "
                f"{statistics.geometric_mean(leads.values()):.2f} in the geometric mean, and "
                f"{leads[worst]:.2f} at worst ({worst})."
            )
        return [*notes, *self.notices]

    def __str__(self) -> str:
        return terminal.to_text(self.table(), self.notes())


def _cell(value: Spread | None, style: str) -> str:
    return (
        "" if value is None else f"{value.median:{style}} ±{(value.high - value.low) / 2:{style}}"
    )
