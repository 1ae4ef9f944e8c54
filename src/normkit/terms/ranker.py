"""Ranking candidates by a weighted sum of their features, and saying how sure that is."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from normkit.terms.arrays import Flags, Floats, Integers
from normkit.terms.index import DEPTH, Candidates

Weights: TypeAlias = dict[str, float]

# How far a fit trusts its starting weights: as a Gaussian prior, this is the standard deviation
# of the change in a logit for a typical difference in one feature.
_PRIOR_SPREAD = 0.5

_NEARNESS = ("exact", "slip", "coverage", "lexical best", "dense best")


@dataclass(frozen=True)
class Mix:
    """Two linear models: a softmax over the candidates, and a logistic one for the winner.

    The softmax knows only that one candidate is better than the rest. The second model also sees
    how near the winner is, and so can tell that none is right.
    """

    ranking: Weights
    confidence: Weights

    def rank(self, found: Candidates) -> tuple[Integers, Floats]:
        """Return each row's columns, best first, and the probability that each is right."""
        order, shares = self._order(found)
        leaders = _leaders(found, order)
        lead = np.maximum(shares.sum(axis=1, where=leaders, keepdims=True), 1e-12)
        sure = 0.5 + 0.5 * np.tanh(_total(_signs(found, order, lead), self.confidence) / 2)
        # Namesakes divide that probability. The others keep their proportions, within what is left.
        others = np.minimum(sure / lead, (1 - sure) / np.maximum(1 - lead, 1e-12))
        scores = shares * np.where(leaders, sure / lead, others)
        return order, np.minimum.accumulate(scores, axis=1)

    def fit_ranking(
        self, found: Candidates, right: Flags, free: Collection[str] | None = None
    ) -> "Mix":
        """Refit the weights named in ``free``, or all, on rows that have a right candidate."""
        rows = right.any(axis=1)
        features = {name: values[rows] for name, values in found.features.items()}
        return Mix(_fit(features, right[rows], self.ranking, free), self.confidence)

    def fit_confidence(self, *trials: tuple[Candidates, Flags]) -> "Mix":
        columns, hits = [], []
        for found, right in trials:
            order, shares = self._order(found)
            leaders = _leaders(found, order)
            columns.append(_signs(found, order, shares.sum(axis=1, where=leaders, keepdims=True)))
            hits.append((np.take_along_axis(right, order, 1) & leaders).any(axis=1, keepdims=True))
        hit = np.concatenate(hits)
        # A logistic model is a softmax over two options, of which one has no features.
        signs = {name: np.concatenate([c[name] for c in columns]) * [1, 0] for name in columns[0]}
        return Mix(self.ranking, _fit(signs, np.hstack([hit, ~hit]), self.confidence))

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


def _signs(found: Candidates, order: Integers, lead: Floats) -> dict[str, Floats]:
    """Return what tells whether a leader is right, each as a column. ``lead`` is their share."""
    names = [name for name in _NEARNESS if name in found.features]
    signs = {name: np.take_along_axis(found.features[name], order[:, :1], 1) for name in names}
    return signs | {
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
    precision = np.maximum(flat.var(axis=0, dtype=np.float64), 1e-2) / _PRIOR_SPREAD**2
    target = right / right.sum(axis=1, keepdims=True)
    base = _total(features, start)

    def assess(change: Floats) -> tuple[float, Floats]:
        shares = softmax(base + x @ change.astype(x.dtype))
        return precision @ change**2 / 2 - (target * np.log(shares + 1e-300)).sum(), shares

    change = np.zeros(len(names))
    loss, shares = assess(change)
    for _ in range(30):
        gradient = (shares - target).ravel() @ flat + precision * change
        weighted = x * shares[..., None].astype(x.dtype)
        means = weighted.sum(axis=1)
        hessian = weighted.reshape(flat.shape).T @ flat - means.T @ means + np.diag(precision)
        step = np.linalg.solve(hessian, gradient)
        while gradient @ step > 1e-2 and (trial := assess(change - step))[0] > loss:
            step /= 2
        if gradient @ step <= 1e-2:
            break
        change, (loss, shares) = change - step, trial
    return start | {n: start.get(n, 0.0) + float(c) for n, c in zip(names, change, strict=True)}
