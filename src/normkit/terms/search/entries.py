"""The texts that a linker searches: aliases and labelled examples, grouped by concept."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from normkit.terms.inputs import key_of
from normkit.terms.search.arrays import Flags, Floats, Integers, Sparse, sparse


@dataclass(frozen=True, eq=False)
class Entries:
    """One entry for each distinct text of each concept, its preferred name first.

    Concepts are numbered by size, so those of one size form a block that NumPy reduces at once.
    """

    ids: list[str]  # by concept
    sizes: Integers  # by concept
    texts: list[str]  # by entry
    listed: Flags  # by entry: an alias, as opposed to a text known only from examples
    counts: Integers  # by entry: how many examples have this text and concept

    @classmethod
    def collect(
        cls, aliases: Iterable[tuple[str, str]], labelled: Sequence[tuple[str, str]]
    ) -> "Entries":
        """Group ``(id, text)`` rows."""
        groups: dict[str, dict[str, tuple[str, bool]]] = {}
        for rows, listed in (aliases, True), (labelled, False):
            for id_, text in rows:
                groups.setdefault(id_, {}).setdefault(key_of(text), (text, listed))
        counts = Counter((id_, key_of(text)) for id_, text in labelled)
        ids = sorted(groups, key=lambda id_: len(groups[id_]))
        flat = [entry for id_ in ids for entry in groups[id_].values()]
        return cls(
            ids,
            np.array([len(groups[id_]) for id_ in ids]),
            [text for text, _ in flat],
            np.array([listed for _, listed in flat]),
            np.array([counts.get((id_, key), 0) for id_ in ids for key in groups[id_]]),
        )

    @functools.cached_property
    def keys(self) -> list[str]:
        return [key_of(text) for text in self.texts]

    @functools.cached_property
    def lengths(self) -> Integers:
        return np.array(list(map(len, self.keys)))

    @functools.cached_property
    def starts(self) -> Integers:
        """Each concept's first entry, and then the number of entries."""
        return np.concatenate([[0], self.sizes.cumsum()])

    @functools.cached_property
    def owners(self) -> Integers:
        """Each entry's concept."""
        return np.repeat(np.arange(len(self.ids)), self.sizes)

    @functools.cached_property
    def numbers(self) -> dict[str, int]:
        return {id_: number for number, id_ in enumerate(self.ids)}

    @functools.cached_property
    def spelled(self) -> dict[str, list[int]]:
        """The entries that have each key."""
        places: dict[str, list[int]] = {}
        for entry, key in enumerate(self.keys):
            places.setdefault(key, []).append(entry)
        return places

    @functools.cached_property
    def grouping(self) -> Sparse:
        """The matrix that adds up each concept's entries."""
        count = len(self.texts)
        arrays = np.arange(count, dtype=np.int32), self.starts.astype(np.int32)
        return sparse.csr_array((np.ones(count, np.float32), *arrays))

    def name(self, concept: int) -> str:
        return self.texts[self.starts[concept]]

    def aliases(self, concept: int) -> list[str]:
        start, end = self.starts[concept : concept + 2]
        return self.texts[start : start + self.listed[start:end].sum()]

    def exact(self, text: str) -> list[int]:
        """Return the entries that spell a text.

        An example overrules the vocabulary. Among aliases, letter case tells "Co" from "CO".
        """
        found = self.spelled.get(key_of(text), [])
        if len(found) < 2:
            return found
        labelled = [entry for entry in found if self.counts[entry]]
        return labelled or [entry for entry in found if self.texts[entry] == text] or found

    def members(self, concepts: Integers) -> tuple[Integers, Integers]:
        """Return the entries of ``concepts`` end to end, and where each concept's begin."""
        sizes = self.sizes[concepts]
        firsts = sizes.cumsum() - sizes
        return np.arange(sizes.sum()) + np.repeat(self.starts[concepts] - firsts, sizes), firsts

    def best(self, scores: Floats) -> Floats:
        """Reduce ``(entries, queries)`` to ``(concepts, queries)`` by the maximum."""
        best = np.empty((len(self.ids), scores.shape[1]), scores.dtype)
        for first, last in self._blocks:
            block = scores[self.starts[first] : self.starts[last]]
            block.reshape(last - first, -1, scores.shape[1]).max(axis=1, out=best[first:last])
        return best

    @functools.cached_property
    def _blocks(self) -> Sequence[tuple[int, int]]:
        edges = [0, *(np.flatnonzero(np.diff(self.sizes)) + 1).tolist(), len(self.sizes)]
        return list(itertools.pairwise(edges))
