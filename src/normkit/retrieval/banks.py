"""What a bank of queries says about each gallery item, gathered a block of scores at a time."""

from collections.abc import Iterable, Iterator

import numpy as np

from normkit._options import check_int
from normkit.errors import InputError
from normkit.retrieval.arrays import Array, Values
from normkit.retrieval.neighbours import best, read_lists, unpacked


class Bank:
    """One pass over a bank's scores: a matrix, top-k lists, or an iterator of either.

    Iterating yields ``(scores, items)``, with ``items`` as None for a block of whole rows.
    """

    def __init__(self, scores: Values | Iterable[Values], size: int | None) -> None:
        self._blocks = scores if isinstance(scores, Iterator) else [scores]
        self.size = 0 if size is None else check_int("size", size)
        self.rows = 0
        self.lowest = np.inf  # stands in for every score that is not listed

    def __iter__(self) -> Iterator[tuple[Array, Array | None]]:
        for block in self._blocks:
            scores, indices = unpacked(block)
            if indices is not None and not self.size:
                raise InputError("Top-k lists do not show the gallery's size. Pass size= too.")
            scores, items = read_lists(scores, indices, self.size or None)
            self.size = self.size or scores.shape[1]
            self.rows += len(scores)
            self.lowest = scores.min(where=scores > -np.inf, initial=self.lowest)
            if scores.size:
                yield scores, None if indices is None else items
        if self.lowest == np.inf:
            raise InputError("The bank is empty. Fit on at least one query with a score.")


def log_partition(bank: Bank, beta: float, k: int) -> tuple[Array, Array]:
    """Return each item's ``log sum exp(beta s)``, and whether some query has it in its top k."""
    total, listed, active = np.empty(0), np.empty(0), np.empty(0, bool)
    for scores, items in bank:
        if not len(total):
            total, listed = np.full(bank.size, -np.inf), np.zeros(bank.size)
            active = np.zeros(bank.size, bool)
        present = scores > -np.inf
        top, columns = best(scores, k)
        if items is None:
            peak = np.nan_to_num(scores.max(axis=0), neginf=0)
            with np.errstate(divide="ignore"):
                spread = np.log(np.exp(beta * (scores - peak)).sum(axis=0, dtype=np.float64))
            total = np.logaddexp(total, beta * peak.astype(np.float64) + spread)
            listed += present.sum(axis=0)
        else:
            np.logaddexp.at(total, items[present], beta * scores[present].astype(np.float64))
            np.add.at(listed, items[present], 1)
            columns = np.take_along_axis(items, columns, 1)
        active[columns[top > -np.inf]] = True
    with np.errstate(divide="ignore"):
        unlisted = np.log(np.maximum(bank.rows - listed, 0)) + beta * float(bank.lowest)
    return np.logaddexp(total, unlisted), active


def mean_of_nearest(bank: Bank, k: int) -> Array:
    """Return the mean of each item's ``k`` highest scores."""
    nearest = np.empty((0, k))
    for scores, items in bank:
        if not len(nearest):
            nearest = np.full((bank.size, k), -np.inf, scores.dtype)
        touched, added = (slice(None), scores.T) if items is None else _by_item(scores, items, k)
        merged = np.concatenate([nearest[touched], added], axis=1)
        nearest[touched] = np.partition(merged, -k, axis=1)[:, -k:]
    nearest = np.sort(nearest, axis=1)[:, -bank.rows :]
    return np.maximum(nearest, bank.lowest).mean(axis=1, dtype=np.float64)


def _by_item(scores: Array, items: Array, k: int) -> tuple[Array, Array]:
    """Return the items that are listed, and the ``k`` highest scores of each."""
    scores, items = scores[items >= 0], items[items >= 0]
    order = np.lexsort((-scores, items))
    touched, starts, rows = np.unique(items[order], return_index=True, return_inverse=True)
    places = np.arange(len(order)) - starts[rows]
    highest = np.full((len(touched), k), -np.inf, scores.dtype)
    highest[rows[places < k], places[places < k]] = scores[order][places < k]
    return touched, highest
