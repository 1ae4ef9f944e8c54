"""Cosines between embeddings, whitened or not, searched exactly or through faiss."""

import functools
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from normkit._extras import require
from normkit.errors import InputError
from normkit.retrieval import CSLS, unit_length
from normkit.retrieval.whitening import principal_axes, project
from normkit.terms.search.arrays import Floats, Integers, Sparse, sample
from normkit.terms.search.encoders import Encoder
from normkit.terms.search.entries import Entries

APPROXIMATE_FROM = 250_000  # texts
_NPROBE = 32
_NEIGHBOURS = 256
_ROWS = 1 << 14  # copied at one time
_BANK = 1_500


class WhiteningMap(NamedTuple):
    """The map ``x -> unit((x - mean) projection)``."""

    mean: Floats
    projection: Floats

    def __call__(self, vectors: Floats) -> Floats:
        """Map the rows in place."""
        for start in range(0, len(vectors), _ROWS):
            rows = vectors[start : start + _ROWS]
            rows[:] = unit_length(project(rows, self.mean, self.projection))
        return vectors


def whiten_within(vectors: Floats, entries: Entries) -> WhiteningMap:
    """Return the space in which the names of one concept differ equally in every direction.

    With ``W`` the covariance within concepts, scaled to a mean variance of 1, the map is
    ``(W + 0.1 I)^(-1/2)`` and then ``T^(1/4)``, where ``T`` is the covariance of the result.
    The first factor shrinks what synonyms disagree on, such as gender and word order; the second
    stretches what tells concepts apart. Whitening the total covariance would shrink both.
    """
    members, firsts = entries.members(sample(len(entries.ids), _ROWS))
    rows = vectors[members]
    sizes = np.diff(firsts, append=len(rows))
    centres = np.add.reduceat(rows, firsts) / sizes[:, None].astype(np.float32)
    residuals = rows - centres.repeat(sizes, axis=0)
    mean = rows.sum(axis=0) / (len(rows) + 1)  # a lone name must not vanish
    rows -= mean
    variances, axes = _spectrum(residuals.T @ residuals)
    projection = axes / np.sqrt(variances + 0.1)
    variances, axes = _spectrum(projection.T @ (rows.T @ rows) @ projection)
    projection = projection @ axes * (variances + 1e-3) ** 0.25
    return WhiteningMap(mean.astype(np.float32), projection.astype(np.float32))


def _spectrum(scatter: Floats) -> tuple[Floats, Floats]:
    variances, axes = principal_axes(scatter.astype(np.float64))
    return np.maximum(variances, 0) / max(variances.mean(), 1e-12), axes


class EmbeddingView:
    """Cosines between queries and a fixed list of texts, under an encoder."""

    name = "dense"

    def __init__(
        self,
        encoder: Encoder,
        vectors: Floats,
        space: WhiteningMap | None,
        probe: str | None = None,
    ) -> None:
        """``probe`` is the first text. If given, the encoder must reproduce its vector."""
        self.encoder, self.vectors, self.space, self._probe = encoder, vectors, space, probe
        # Unrelated texts score 0.2 under one encoder and 0.8 under another. A few names say little
        # about that, so the estimate is shrunk.
        total = vectors.sum(axis=0, dtype=np.float64)
        self.chance = min(float(total @ total) / (len(vectors) + 10) ** 2, 0.95)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_ivf_index"}

    @property
    def _is_exact(self) -> bool:
        # On macOS, faiss and torch each bring an OpenMP library, and the second to start crashes.
        return len(self.vectors) < APPROXIMATE_FROM or sys.platform == "darwin"

    def embed(self, texts: Sequence[str]) -> Floats:
        if self._probe is not None:
            self._check_encoder(self._probe)
            self._probe = None
        vectors = self.encoder(texts)
        return vectors if self.space is None else self.space(vectors)

    def compare(self, queries: Floats) -> Floats:
        """Return the cosines, as ``(texts, queries)``. Of very many, all but the nearest are 0."""
        if self._is_exact:
            return self.vectors @ queries.T
        scores, texts = self._ivf_index.search(queries, _NEIGHBOURS)
        cosines = np.zeros((len(self.vectors), len(queries)), np.float32)
        found = texts >= 0
        cosines[texts[found], found.nonzero()[0]] = scores[found]
        return cosines

    def pick(
        self, cosines: Floats, queries: Floats, texts: Integers, query_rows: Integers
    ) -> Floats:
        """Return the exact cosine of each of ``texts`` with the query that ``query_rows`` names."""
        if self._is_exact:
            return cosines[texts, query_rows]
        groups = np.split(texts, np.searchsorted(query_rows, range(1, len(queries))))
        return np.concatenate([self.vectors[g] @ q for g, q in zip(groups, queries, strict=True)])

    def lengths(self, groups: Sparse) -> Floats:
        """Return the length of each sum of texts."""
        return np.maximum(np.linalg.norm(groups @ self.vectors, axis=1), 1e-6)

    def hubness(self, entries: Entries) -> Floats:
        """Return CSLS's term for each concept: how near its centroid is to others' names."""
        centroids = unit_length(entries.grouping @ self.vectors)

        def scores(bank: Integers) -> Floats:
            cosines = self.vectors[bank] @ centroids.T
            cosines[np.arange(len(bank)), entries.owners[bank]] = self.chance
            return cosines

        bank = sample(len(self.vectors), _BANK)
        csls = CSLS().fit_scores(scores(bank[i : i + 100]) for i in range(0, len(bank), 100))
        return -csls.apply(np.zeros((1, len(centroids)), np.float32))[0]

    @functools.cached_property
    def _ivf_index(self) -> Any:
        """An inverted file of 8-bit vectors. It builds far faster than a graph."""
        purpose = f"An encoder on {APPROXIMATE_FROM:,} aliases or more"
        faiss = require("faiss", extra="terms", purpose=purpose)
        count, width = self.vectors.shape
        cells = round(count**0.5)
        index: Any = faiss.index_factory(width, f"IVF{cells},SQ8", faiss.METRIC_INNER_PRODUCT)
        index.cp.min_points_per_centroid = 1  # or it warns on standard error
        index.train(self.vectors[sample(count, 40 * cells)])
        index.add(self.vectors)
        index.nprobe = _NPROBE
        return index

    def _check_encoder(self, probe: str) -> None:
        vector, stored = self.encoder([probe]), self.vectors[0]
        if vector.shape[1] != len(stored) or not np.allclose(
            vector if self.space is None else self.space(vector), stored, atol=0.03
        ):
            raise InputError(
                "This encoder is not the one that built the index: it gives other vectors. "
                "Pass that one, or build the index again."
            )
