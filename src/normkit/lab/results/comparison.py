"""A comparison's results: which run comes next, which rate won, and the stored format."""

import dataclasses
import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from normkit._files import write_atomically
from normkit._storage import Format
from normkit.lab.config import Settings
from normkit.lab.results import presentation, report_page
from normkit.lab.results.run import Entry, Run, check_run
from normkit.lab.results.summary import Standing, summarize
from normkit.report import terminal

FORMAT_VERSION = 1
RESULTS_FILE, REPORT_FILE = "results.json", "report.html"
_FORMAT = Format(writer="normkit compare", version=FORMAT_VERSION, name=RESULTS_FILE)


@dataclass(repr=False)
class Comparison:
    """The results of :func:`normkit.lab.compare`. It prints as a table.

    Every variant runs its whole grid of rates under seed 0. The rate with the lowest loss on the
    tuning split then runs under the other seeds.
    """

    settings: Settings
    data: dict[str, Any]
    variants: dict[str, dict[str, Any]]
    versions: dict[str, str]
    notices: list[str] = field(default_factory=list)
    finished: list[Run] = field(default_factory=list)
    configuration: dict[str, Any] = field(default_factory=dict)  # of a transformers model

    @property
    def runs(self) -> list[Run]:
        """One run for each variant and seed, at the variant's chosen rate."""
        return [
            run
            for variant, rate in self._chosen_rates().items()
            for run in self.finished
            if (run["variant"], run["learning_rate"]) == (variant, rate)
        ]

    @property
    def trials(self) -> list[Run]:
        """The runs at other rates, and those of a variant whose grid is unfinished."""
        chosen = self._chosen_rates()
        return [run for run in self.finished if run["learning_rate"] != chosen.get(run["variant"])]

    @property
    def standings(self) -> list[Standing]:
        """The rows of the table, best first."""
        return summarize(self.runs)

    @property
    def planned(self) -> int:
        """How many runs the whole comparison takes."""
        return sum(len(self.grid(name)) + self.settings.seeds - 1 for name in self.variants)

    def grid(self, variant: str) -> list[float]:
        """Return the learning rates that a variant is tuned on, rising."""
        return self.variants[variant]["learning_rates"]

    def next_run(self) -> Entry | None:
        """Return the variant, seed and rate to run next, if any is left.

        Variants take turns, so that a machine whose speed drifts favours none.
        """
        settings, chosen = self.settings, self._chosen_rates()
        plan = [(name, 0, rate) for name in self.variants for rate in self.grid(name)]
        plan.sort(key=lambda entry: self.grid(entry[0]).index(entry[2]))
        plan += [(name, seed, chosen[name]) for seed in range(1, settings.seeds) for name in chosen]
        done = {(run["variant"], run["seed"], run["learning_rate"]) for run in self.finished}
        return next((Entry(*entry) for entry in plan if entry not in done), None)

    def _chosen_rates(self) -> dict[str, float]:
        def merit(run: Run) -> tuple[float, float]:  # if all diverge, the lowest rate stands
            return math.inf if run["tune_loss"] is None else run["tune_loss"], run["learning_rate"]

        chosen = {}
        for variant in self.variants:
            grid = [run for run in self.finished if run["variant"] == variant and run["seed"] == 0]
            if len(grid) == len(self.grid(variant)):
                chosen[variant] = min(grid, key=merit)["learning_rate"]
        return chosen

    def to_dict(self) -> dict[str, Any]:
        """Return what ``results.json`` holds."""
        return {
            "format_version": FORMAT_VERSION,
            "complete": self.next_run() is None,
            "settings": self.settings.to_dict(),
            **({"configuration": self.configuration} if self.configuration else {}),
            "data": self.data,
            "variants": self.variants,
            "versions": self.versions,
            "notices": self.notices,
            "summary": [dataclasses.asdict(standing) for standing in self.standings],
            "runs": self.runs,
            "trials": self.trials,
        }

    def to_json(self, path: str | os.PathLike[str]) -> None:
        write_atomically(Path(path), json.dumps(self.to_dict(), indent=1, allow_nan=False) + "\n")

    def to_html(self, path: str | os.PathLike[str]) -> None:
        """Write the table and the plots as one self-contained page."""
        write_atomically(Path(path), report_page.render(self))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a ``results.json``, given the file or its folder."""
        with _FORMAT.reading(path) as stored:
            comparison = cls._from_dict(stored)
            str(comparison)  # reads every field that a report needs
        return comparison

    @classmethod
    def _from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Undo :meth:`to_dict`."""
        return cls(
            Settings.from_mapping(stored["settings"]),
            dict(stored["data"]),
            dict(stored["variants"]),
            dict(stored["versions"]),
            list(stored["notices"]),
            [check_run(run) for run in (*stored["runs"], *stored["trials"])],
            dict(stored.get("configuration", {})),
        )

    def __repr__(self) -> str:
        return terminal.to_text(presentation.table(self), presentation.notes(self))
