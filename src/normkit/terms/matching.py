"""From candidates to matches, with composite mentions taken apart."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from normkit.terms.index import DEPTH, Index, Query
from normkit.terms.mentions import split_composite
from normkit.terms.ranker import Mix
from normkit.terms.results import Match


def match(index: Index, mix: Mix, queries: Sequence[Query], k: int) -> list[list[Match]]:
    """Return up to ``k`` matches for each query.

    A coordination is taken as its parts if it is no alias itself, and each part has a surer match
    than the whole. Those matches then lead its list.
    """
    lists = _ranked(index, mix, queries, k)
    parts = {
        row: split
        for row, (text, _) in enumerate(queries)
        if lists[row] and not index.entries.exact(text) and (split := split_composite(text))
    }
    # One part of each at a time, since most coordinations drop out at their first.
    found: dict[int, list[Match]] = {row: [] for row in parts}
    while found:
        asked = [(parts[row][len(best)], queries[row][1]) for row, best in found.items()]
        for row, matches in zip(list(found), _ranked(index, mix, asked, 1), strict=True):
            found[row] += matches
            if not matches or matches[0].score <= lists[row][0].score:
                del found[row]
            elif len(found[row]) == len(parts[row]):
                lists[row] = _joined(found.pop(row), lists[row])[:k]
    return lists


def _ranked(index: Index, mix: Mix, queries: Sequence[Query], k: int) -> list[list[Match]]:
    found = index.search(queries, max(k, DEPTH))
    order, scores = mix.rank(found)
    concepts = np.take_along_axis(found.concepts, order[:, :k], 1)
    # A text that has nothing in common with any name would get the first concept by chance.
    evidence = ("exact", "lexical best", "dense best")
    related = np.any([found.features[n] != 0 for n in evidence if n in found.features], axis=(0, 2))
    ids, name = index.entries.ids, index.entries.name
    return [
        [Match(ids[c], name(c), score) for c, score in zip(*row, strict=True)] if keep else []
        for keep, *row in zip(related, concepts.tolist(), scores[:, :k].tolist(), strict=True)
    ]


def _joined(parts: list[Match], whole: list[Match]) -> list[Match]:
    leading = sorted(parts, key=lambda match: -match.score)
    if len({match.id for match in parts}) > 1:
        leading[0] = dataclasses.replace(leading[0], parts=tuple(parts))
    distinct: dict[str | None, Match] = {}
    for match in leading + whole:
        distinct.setdefault(match.id, match)
    return list(distinct.values())
