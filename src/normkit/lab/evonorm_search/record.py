"""What a search has done so far: its result, and the file that it resumes from."""

import dataclasses
import json
import os
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from normkit._files import write_atomically
from normkit._options import check_fraction
from normkit._storage import Format
from normkit.errors import OptionError
from normkit.lab.evonorm_search.breeding import Candidate
from normkit.lab.evonorm_search.settings import SearchSettings
from normkit.nn.vision.evonorm_graph import S0, Graph, Node
from normkit.report.table import Table
from normkit.report.terminal import to_text

SEARCH_FILE = "search.json"
FORMAT_VERSION = 1
_FORMAT = Format(writer="search_evonorm", version=FORMAT_VERSION, name=SEARCH_FILE)


@dataclass(repr=False)
class Search:
    """The result of :func:`normkit.lab.search_evonorm`. Print it for a table.

    Attributes:
        candidates: All that were proposed, in order.
        baselines: The verdict on BatchNorm with ReLU and on EvoNorm-S0, by the same tests: each
            variant's fitness, or why it was rejected.
        finals: For the finalists and the baselines, by variant: the accuracies after longer
            training, by split, seed and anchor.
    """

    settings: SearchSettings
    data: dict[str, Any]
    candidates: list[Candidate] = field(default_factory=list)
    baselines: dict[str, tuple[float, ...] | str] = field(default_factory=dict)
    finals: dict[str, dict[str, list[list[float]]]] = field(default_factory=dict)

    def variant(self, graph: str) -> str:
        """Return a graph as ``compare`` and the reference models take it."""
        return f"evonorm:graph={graph}:num_groups={self.settings.num_groups}"

    @property
    def references(self) -> dict[str, str]:
        """The baselines' variants, by name."""
        return {"BatchNorm-ReLU": "batchnorm", "EvoNorm-S0": self.variant(S0)}

    @property
    def finalists(self) -> dict[str, tuple[float, ...]]:
        """The fitness of the graphs whose mean fitness is highest, best first."""
        survivors = {str(c.graph): c.fitness for c in self.candidates if not c.rejected}
        ranked = sorted(survivors.items(), key=lambda item: -fmean(item[1]))
        return dict(ranked[: self.settings.finalists])

    @property
    def winner(self) -> str | None:
        """The finalist that did best on the tuning split, for ``create("evonorm", graph=...)``.

        It is None if every candidate was rejected, or the search is unfinished.
        """
        graphs = list(self.finalists)
        finished = len(self.candidates) == self.settings.candidates
        if not (graphs and finished and all(self.variant(g) in self.finals for g in graphs)):
            return None
        return max(graphs, key=lambda g: fmean(map(fmean, self.finals[self.variant(g)]["tune"])))

    def __repr__(self) -> str:
        header = ["layer", *self.settings.anchors, "final: tune", "validation", "over seeds"]
        rows = [self._row(g, self.variant(g), fitness) for g, fitness in self.finalists.items()]
        rows += [self._row(n, v, self.baselines.get(v, "")) for n, v in self.references.items()]
        fates = Counter(candidate.rejected or "survived" for candidate in self.candidates)
        notes = [
            f"{len(self.candidates)} of {self.settings.candidates} candidates: "
            f"{', '.join(f'{fate} {count}' for fate, count in fates.most_common()) or 'none'}.",
            f"Winner: {self.winner}" if self.winner else "There is no winner yet.",
        ]
        if self.candidates and not self.finalists:
            notes.append("Try more candidates or quality_steps, or a lower min_accuracy.")
        return to_text(Table(header, rows, range(1, len(header))), notes)

    def _row(self, name: str, variant: str, fitness: tuple[float, ...] | str) -> list[str]:
        if isinstance(fitness, str):
            cells = [fitness and f"rejected: {fitness}", *[""] * (len(self.settings.anchors) - 1)]
        else:
            cells = [f"{a:.1%}" for a, _ in zip(fitness, self.settings.anchors, strict=True)]
        if variant not in self.finals:
            return [name, *cells, "", "", ""]
        tune, held = (list(map(fmean, self.finals[variant][s])) for s in ("tune", "validation"))
        spread = f"{min(held):.1%} to {max(held):.1%}"
        return [name, *cells, f"{fmean(tune):.1%}", f"{fmean(held):.1%}", spread]

    def to_json(self, path: str | os.PathLike[str]) -> None:
        candidates = [
            {**vars(c), "graph": str(c.graph), "nodes": [[o, *i] for o, i in c.graph.nodes]}
            for c in self.candidates
        ]
        document = {
            "format_version": FORMAT_VERSION,
            "winner": self.winner,
            **vars(self),
            "settings": dataclasses.asdict(self.settings),
            "candidates": candidates,
        }
        write_atomically(Path(path), json.dumps(document) + "\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a ``search.json``, given the file or its folder."""
        with _FORMAT.reading(path) as stored:
            settings = SearchSettings.from_mapping(stored["settings"])
            search = cls(
                settings,
                dict(stored["data"]),
                [_candidate(entry, settings) for entry in stored["candidates"]],
                {k: v if isinstance(v, str) else tuple(v) for k, v in stored["baselines"].items()},
                dict(stored["finals"]),
            )
            repr(search)  # reads all that is left
        return search


def _candidate(entry: dict[str, Any], settings: SearchSettings) -> Candidate:
    graph = Graph(tuple(Node(operation, tuple(inputs)) for operation, *inputs in entry["nodes"]))
    fitness = tuple(check_fraction("an accuracy", accuracy) for accuracy in entry["fitness"])
    if not entry["rejected"] and len(fitness) != len(settings.anchors):
        raise OptionError(f"{graph} lacks an accuracy for each anchor")
    return Candidate(graph, entry["parent"], fitness, str(entry["rejected"]))
