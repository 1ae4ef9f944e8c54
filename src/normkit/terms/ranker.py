"""From candidates to matches: ranking by a weighted sum of features, with calibrated scores."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from normkit.terms.results import Match
from normkit.terms.search.arrays import Flags, Floats, Integers
from normkit.terms.search.index import DEPTH, Candidates, Index, Query
from normkit.terms.search.mentions import split_composite

Weights: TypeAlias = dict[str, float]

# How far a fit trusts its starting weights: as a Gaussian prior, this is the standard deviation
# of the change in a logit for a typical difference in one feature.
_PRIOR_STD = 0.5

_SIMILARITIES = ("exact", "slip", "coverage", "lexical best", "dense best")


@dataclass(frozen=True)
class Ranker:
    """Two linear models: a softmax over the candidates, and a logistic one for the winner.

    The softmax knows only that one candidate is better than the rest. The second model also sees
    how near the winner is, and so can tell that none is right.
    """

    ranking: Weights
    confidence: Weights

    def rank(self, found: Candidates) -> tuple[Integers, Floats]:
        """Return each row's columns, best first, and the probability that each is right."""
        order, probabilities = self._order(found)
        leaders = _leaders(found, order)
        lead = np.maximum(probabilities.sum(axis=1, where=leaders, keepdims=True), 1e-12)
        sure = 0.5 + 0.5 * np.tanh(
            _total(_confidence_features(found, order, lead), self.confidence) / 2
        )
        # Namesakes divide that probability. The others keep their proportions, within what is left.
        others = np.minimum(sure / lead, (1 - sure) / np.maximum(1 - lead, 1e-12))
        scores = probabilities * np.where(leaders, sure / lead, others)
        return order, np.minimum.accumulate(scores, axis=1)

    def fit_ranking(
        self, found: Candidates, right: Flags, free: Collection[str] | None = None
    ) -> "Ranker":
        """Refit the weights named in ``free``, or all, on rows that have a right candidate."""
        rows = right.any(axis=1)
        features = {name: values[rows] for name, values in found.features.items()}
        return Ranker(_fit(features, right[rows], self.ranking, free), self.confidence)

    def fit_confidence(self, *trials: tuple[Candidates, Flags]) -> "Ranker":
        columns, hits = [], []
        for found, right in trials:
            order, probabilities = self._order(found)
            leaders = _leaders(found, order)
            columns.append(
                _confidence_features(
                    found, order, probabilities.sum(axis=1, where=leaders, keepdims=True)
                )
            )
            hits.append((np.take_along_axis(right, order, 1) & leaders).any(axis=1, keepdims=True))
        hit = np.concatenate(hits)
        # A logistic model is a softmax over two options, of which one has no features.
        features = {
            name: np.concatenate([c[name] for c in columns]) * [1, 0] for name in columns[0]
        }
        return Ranker(self.ranking, _fit(features, np.hstack([hit, ~hit]), self.confidence))

    def _order(self, found: Candidates) -> tuple[Integers, Floats]:
        logits = _total(found.features, self.ranking)
        # Rounded, so that concepts with the same names tie whatever the order of the additions.
        order = np.lexsort((-logits.round(3), ~found.exact))
        return order, np.take_along_axis(softmax(logits), order, 1)


def softmax(logits: Floats) -> Floats:
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return odds / odds.sum(axis=1, keepdims=True)


def _total(features: Mapping[str, Floats], weights: Weights) -> Floats:
    return np.sum([weights.get(name, 0.0) * x for name, x in features.items()], 0, np.float64)


def _leaders(found: Candidates, order: Integers) -> Flags:
    """Mark, in ranked order, the winner and any other concept that the text spells exactly."""
    leaders = np.take_along_axis(found.exact, order, 1)
    leaders[:, 0] = True
    return leaders


def _confidence_features(found: Candidates, order: Integers, lead: Floats) -> dict[str, Floats]:
    """Return the columns that tell whether a leader is right. ``lead`` is their probability."""
    names = [name for name in _SIMILARITIES if name in found.features]
    features = {name: np.take_along_axis(found.features[name], order[:, :1], 1) for name in names}
    return features | {
        "bias": np.ones_like(lead),
        "few rivals": np.full_like(lead, np.log(max(DEPTH / order.shape[1], 1))),
        "log share": np.log(lead + 1e-3),
        "log rest": np.log(1 - lead + 1e-2),
    }


def _fit(
    features: Mapping[str, Floats],
    right: Flags,
    start: Weights,
    free: Collection[str] | None = None,
) -> Weights:
    """Minimize the softmax cross-entropy and the distance from ``start``, by Newton's method."""
    names = [name for name in features if free is None or name in free]
    if not names or not len(right):
        return start
    x = np.stack([features[name] for name in names], axis=-1)
    x -= x.mean(axis=1, keepdims=True)
    flat = x.reshape(-1, len(names))
    precision = np.maximum(flat.var(axis=0, dtype=np.float64), 1e-2) / _PRIOR_STD**2
    target = right / right.sum(axis=1, keepdims=True)
    base = _total(features, start)

    def assess(change: Floats) -> tuple[float, Floats]:
        probabilities = softmax(base + x @ change.astype(x.dtype))
        return precision @ change**2 / 2 - (
            target * np.log(probabilities + 1e-300)
        ).sum(), probabilities

    change = np.zeros(len(names))
    loss, probabilities = assess(change)
    for _ in range(30):
        gradient = (probabilities - target).ravel() @ flat + precision * change
        weighted = x * probabilities[..., None].astype(x.dtype)
        means = weighted.sum(axis=1)
        hessian = weighted.reshape(flat.shape).T @ flat - means.T @ means + np.diag(precision)
        step = np.linalg.solve(hessian, gradient)
        while gradient @ step > 1e-2 and (trial := assess(change - step))[0] > loss:
            step /= 2
        if gradient @ step <= 1e-2:
            break
        change, (loss, probabilities) = change - step, trial
    return start | {n: start.get(n, 0.0) + float(c) for n, c in zip(names, change, strict=True)}


def match(index: Index, ranker: Ranker, queries: Sequence[Query], k: int) -> list[list[Match]]:
    """Return up to ``k`` matches for each query.

    A coordination is taken as its parts if it is no alias itself, and each part has a surer match
    than the whole. Those matches then lead its list.
    """
    lists = _ranked(index, ranker, queries, k)
    parts = {
        row: split
        for row, (text, _) in enumerate(queries)
        if lists[row] and not index.entries.exact(text) and (split := split_composite(text))
    }
    # One part of each at a time, since most coordinations drop out at their first.
    found: dict[int, list[Match]] = {row: [] for row in parts}
    while found:
        asked = [(parts[row][len(best)], queries[row][1]) for row, best in found.items()]
        for row, matches in zip(list(found), _ranked(index, ranker, asked, 1), strict=True):
            found[row] += matches
            if not matches or matches[0].score <= lists[row][0].score:
                del found[row]
            elif len(found[row]) == len(parts[row]):
                lists[row] = _joined(found.pop(row), lists[row])[:k]
    return lists


def _ranked(index: Index, ranker: Ranker, queries: Sequence[Query], k: int) -> list[list[Match]]:
    found = index.search(queries, max(k, DEPTH))
    order, scores = ranker.rank(found)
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
