"""Search and hubness corrections, against the papers' formulas on whole matrices."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics.pairwise import cosine_similarity

from normkit import NormkitError
from normkit.retrieval import (
    CSLS,
    CandidatePrior,
    DBNorm,
    QBNorm,
    evaluate,
    neighbours,
    search,
    top_k,
)

RNG = np.random.default_rng(0)
QUERIES, BANK, OTHERS, GALLERY = (RNG.normal(size=(rows, 6)) for rows in (80, 23, 17, 31))
SCORES, BANK_SCORES, OTHER_SCORES = (cosine_similarity(x, GALLERY) for x in (QUERIES, BANK, OTHERS))


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(neighbours, "_BLOCK_SCORES", 1)
    monkeypatch.setattr(neighbours, "_LEAST_ROWS", 7)


def inverted_softmax(bank, beta):
    return np.exp(beta * SCORES) / np.exp(beta * bank).sum(axis=0)


def best_is_a_hub(bank, k):
    hubs = np.isin(SCORES.argmax(axis=1), np.argsort(-bank, axis=1)[:, :k])[:, None]
    assert 0 < hubs.sum() < len(hubs)
    return hubs


@pytest.mark.parametrize("k", [1, 5, 99])
@pytest.mark.parametrize(("metric", "scores"), [("cosine", SCORES), ("dot", QUERIES @ GALLERY.T)])
def test_search_is_a_sort_of_the_whole_matrix(small_blocks, k, metric, scores):
    found = search(QUERIES, GALLERY, k, metric=metric)
    assert_array_equal(found.indices, np.argsort(-scores, axis=1)[:, :k])
    assert_allclose(found.scores, -np.sort(-scores, axis=1)[:, :k])


def test_search_takes_zero_vectors_and_no_queries():
    assert search([[0, 0], [-1, 0]], [[1, 0], [0, 0]], 2).scores.tolist() == [[0, 0], [0, -1]]
    assert search(np.empty((0, 6)), GALLERY, 3).indices.shape == (0, 3)


@settings(max_examples=50)
@given(arrays(float, (3, 7), elements=st.sampled_from([0, 1, 2, np.nan])), st.integers(1, 8))
def test_ties_keep_their_order_and_absent_items_pad(scores, k):
    for row, found in zip(scores, top_k(scores, k=k).indices, strict=True):
        ranked = sorted(np.flatnonzero(~np.isnan(row)), key=lambda item: -row[item])
        assert found.tolist() == [*ranked, *[-1] * 7][: min(k, 7)]


@pytest.mark.parametrize("k", [1, 2])
def test_querybank_normalization(small_blocks, k):
    expected = np.log(inverted_softmax(BANK_SCORES, 20))
    assert_allclose(QBNorm(dynamic=False).fit(BANK, GALLERY).apply(SCORES), expected)
    gated = np.where(best_is_a_hub(BANK_SCORES, k), expected, SCORES)
    assert_allclose(QBNorm(k=k).fit(BANK, GALLERY).apply(SCORES), gated)


def test_a_sharp_softmax_does_not_overflow():
    norm = QBNorm(1e4, dynamic=False).fit_scores(BANK_SCORES.astype(np.float32))
    assert_allclose(norm.apply(SCORES) / 1e4, SCORES - BANK_SCORES.max(axis=0), atol=1e-4)


def test_dual_bank_normalization(small_blocks):
    first, second = inverted_softmax(BANK_SCORES, 7), inverted_softmax(OTHER_SCORES, 3)
    norm = DBNorm(7, 3, dynamic=False).fit(BANK, GALLERY, gallery_bank=OTHERS)
    assert_allclose(np.exp(norm.apply(SCORES)), first * second)

    one, two = best_is_a_hub(BANK_SCORES, 1), best_is_a_hub(OTHER_SCORES, 1)
    product = np.where(one, first, SCORES) * np.where(two, second, SCORES)
    found = DBNorm(7, 3).fit(BANK, GALLERY, gallery_bank=OTHERS).apply(SCORES)
    corrected = (one | two)[:, 0]
    assert_allclose(np.exp(found[corrected]), product[corrected].clip(0), atol=1e-100)
    assert_array_equal(found[~corrected], SCORES[~corrected])


@pytest.mark.parametrize("k", [1, 10, 50])
def test_csls(small_blocks, k):
    expected = 2 * SCORES - np.sort(BANK_SCORES, axis=0)[-k:].mean(axis=0)
    assert_allclose(CSLS(k).fit(BANK, GALLERY).apply(SCORES), expected)


def test_the_full_prior_gives_pointwise_mutual_information():
    joint = np.random.default_rng(1).dirichlet(np.ones(12)).reshape(3, 4)
    queries, candidates = joint.sum(axis=1, keepdims=True), joint.sum(axis=0)
    conditional = np.log(joint / queries)
    found = CandidatePrior(1).fit(np.log(candidates)).apply(conditional)
    assert_allclose(found, np.log(joint / (queries * candidates)))
    assert_array_equal(CandidatePrior(0).fit(np.log(candidates)).apply(conditional), conditional)


@pytest.mark.parametrize(
    "norm",
    [
        QBNorm().fit(BANK, GALLERY),
        DBNorm().fit(BANK, GALLERY, gallery_bank=OTHERS),
        CSLS().fit(BANK, GALLERY),
        CandidatePrior(0.5).fit(-np.arange(31.0)),
    ],
    ids=lambda norm: type(norm).__name__,
)
def test_lists_get_the_scores_of_the_whole_matrix(norm):
    scores, indices = (part[:, ::-1].copy() for part in search(QUERIES, GALLERY, 5))
    expected = np.take_along_axis(norm.apply(SCORES), indices, 1)
    indices[:, 0], scores[:, 0], expected[:, 0] = -1, 3e38, -np.inf  # as FAISS pads
    assert_allclose(norm.apply(scores, indices), expected)
    assert_allclose(norm.apply((scores, indices)), expected)


@pytest.mark.parametrize("make", [QBNorm, CSLS])
@pytest.mark.parametrize("k", [2, 31])
def test_a_fit_on_lists_counts_the_unlisted_as_the_lowest_listed(make, k):
    lists = top_k(BANK_SCORES, k=k)
    listed = np.greater_equal(BANK_SCORES, lists.scores[:, -1:])
    expected = make().fit_scores(np.where(listed, BANK_SCORES, lists.scores.min())).apply(SCORES)
    blocks = (top_k(rows, k=k) for rows in np.array_split(BANK_SCORES, 4))
    assert_allclose(make().fit_scores(blocks, size=31).apply(SCORES), expected)
    assert_allclose(
        make().fit_scores(np.where(listed, BANK_SCORES, np.nan)).apply(SCORES), expected
    )


@pytest.mark.parametrize("make", [QBNorm, CSLS])
def test_a_planted_hub_stops_winning(make):
    rng = np.random.default_rng(2)
    gallery, shared = rng.normal(size=(60, 32)), rng.normal(size=32)
    bank, queries = (gallery + 1.5 * shared + 0.3 * rng.normal(size=(60, 32)) for _ in range(2))
    gallery = np.vstack([gallery, shared])
    found = search(queries, gallery, 5)
    corrected = top_k(make().fit(bank, gallery).apply(found), found.indices)
    assert evaluate(found, range(60))["acc@1"] < 0.5 < 0.9 < evaluate(corrected, range(60))["acc@1"]


@pytest.mark.slow
def test_no_queries_by_gallery_matrix_is_held(monkeypatch):
    monkeypatch.setattr(neighbours, "_BLOCK_SCORES", 1)
    x = np.random.default_rng(3).normal(size=(3000, 4)).astype(np.float32)
    tracemalloc.start()
    try:
        for norm in (QBNorm(), CSLS()):
            norm.fit(x, x).apply(search(x, x))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < len(x) ** 2 * 4 / 5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda norm: norm.apply(SCORES[:, :5]), "need their indices"),
        (lambda norm: norm.apply([[0.5]], [[31]]), "gallery has 31 items"),
        (lambda norm: norm.apply([[0.5]], [[-2]]), "-1 pads"),
        (lambda norm: norm.apply([[3]], [[0.5]]), "Scores come first"),
        (lambda norm: norm.apply([[np.inf]], [[0]]), r"\+inf"),
        (lambda norm: norm.fit(BANK[:0], GALLERY), "bank is empty"),
        (lambda norm: norm.fit(BANK[:, :3], GALLERY), "same encoder"),
        (lambda norm: norm.fit_scores(top_k(BANK_SCORES, k=2)), "size="),
        (lambda norm: CSLS().apply(SCORES), "not fitted"),
        (lambda norm: QBNorm(beta=0), "above 0"),
        (lambda norm: CSLS(metric="cos"), "Did you mean 'cosine'"),
        (lambda norm: search(QUERIES, GALLERY, 0), "whole number"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(NormkitError, match=message):
        call(CSLS().fit(BANK, GALLERY))
