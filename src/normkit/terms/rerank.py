"""Handing a linker's candidates to a reranker."""

import dataclasses
import os
from typing import Any, Protocol, TypeAlias

import numpy as np

from normkit.errors import InputError, OptionError
from normkit.terms.ranker import softmax
from normkit.terms.results import Match
from normkit.terms.search.arrays import Floats

RERANKED = 16  # candidates for each text


class RerankerLike(Protocol):
    def score(
        self, texts: list[str], contexts: list[str], candidates: list[list[list[str]]], /
    ) -> Any:
        """Return ``(texts, k + 1)`` logits for each text's k lists of aliases, and for NIL."""


RerankerSource: TypeAlias = RerankerLike | str | os.PathLike[str]


def as_reranker(source: RerankerSource | None) -> RerankerLike | None:
    if isinstance(source, str | os.PathLike):
        from normkit.terms.cross_encoder import Reranker  # which loads torch

        return Reranker.load(source)
    if source is not None and not callable(getattr(source, "score", None)):
        raise OptionError(
            f"The reranker is a {type(source).__name__}. Give a folder that train_reranker wrote, "
            "or an object with score(texts, contexts, candidates)."
        )
    return source


def read_logits(output: Any, candidates: list[list[list[str]]]) -> list[Floats]:
    """Return each text's logits, with NIL's last."""
    logits = np.asarray(output, np.float64)
    shape = len(candidates), max(map(len, candidates)) + 1
    if logits.shape == shape:
        rows = [row[[*range(len(c)), -1]] for row, c in zip(logits, candidates, strict=True)]
        if all(np.isfinite(row).all() for row in rows):
            return rows
    raise InputError(
        f"The reranker returned shape {logits.shape}. It must return {shape} finite logits: one "
        "for each candidate, and then NIL's."
    )


def reorder(matches: list[Match], logits: Floats, exact: set[str]) -> list[Match]:
    """Sort the leading matches by their logits, though an exact alias still wins.

    Rank regularization holds a logit ``z`` near the first stage's probability ``c``, so its softmax
    is no probability. The new score is ``c exp(z - c)``, normalized with NIL's: ``c`` itself where
    the reranker agrees, and moved as far as it dissents.
    """
    count = len(logits) - 1
    first = np.array([match.score for match in matches[:count]])
    first = np.append(first, max(1 - first.sum(), 0))
    updated = softmax((np.log(first + 1e-4) + logits - first)[None])[0]
    order = sorted(range(count), key=lambda place: (matches[place].id not in exact, -logits[place]))
    scores = np.minimum.accumulate([*updated[order], *(match.score for match in matches[count:])])
    ordered = [matches[place] for place in order] + matches[count:]
    return [dataclasses.replace(m, score=s) for m, s in zip(ordered, scores.tolist(), strict=True)]
