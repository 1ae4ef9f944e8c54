"""Verdicts against the noise of seeds."""

import itertools

import numpy as np
import pytest
import scipy.stats
from false_verdicts import rate_of_false_verdicts, runs_of

from normkit.lab.results.stats import noise_of_gap, paired_interval
from normkit.lab.results.summary import summarize


def test_the_interval_of_one_pair_is_that_of_a_paired_t_test():
    left, right = np.random.default_rng(0).normal(size=(2, 5))
    low, high = scipy.stats.ttest_rel(left, right).confidence_interval()
    assert paired_interval(list(left - right)) == pytest.approx((high - low) / 2)


def test_the_margin_between_two_variants_is_that_of_a_paired_t_test():
    losses = np.random.default_rng(0).normal(size=(2, 5))
    low, high = scipy.stats.ttest_rel(*losses).confidence_interval(0.965)
    assert noise_of_gap(losses, 1).margin(5) == pytest.approx((high - low) / 2, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "deviations", [[1] * 8, [1] * 7 + [30], np.geomspace(1, 10, 8), [1, 1, 30]]
)
def test_equal_variants_get_a_false_verdict_in_at_most_one_comparison_of_twenty(deviations):
    assert rate_of_false_verdicts(deviations, seeds=3, comparisons=400) <= 0.05


@pytest.mark.slow
def test_a_real_gap_is_found_even_above_an_erratic_variant():
    random, found = np.random.default_rng(0), 0
    means, deviations = np.array([[2] * 6 + [2.1, 3], [0.015] * 7 + [0.3]])[..., None]
    for _ in range(100):
        standings = summarize(runs_of(random.normal(means, deviations, (8, 3))))
        found += {row.variant: row.verdict for row in standings}["6"] == "worse"
    assert found >= 85


def test_no_variant_is_a_tie_below_one_that_is_worse():
    random = np.random.default_rng(0)
    for _ in range(40):
        deviations = random.choice([0.005, 0.2], (8, 1))
        losses = random.normal(random.uniform(2, 2.4, (8, 1)), deviations, (8, 3))
        words = [row.verdict for row in summarize(runs_of(losses))]
        assert "within noise" not in itertools.dropwhile(lambda word: word != "worse", words)


def test_the_seeds_that_are_asked_for_settle_the_pair():
    def standing(seeds):  # a gap of 0.01, with a standard deviation of exactly 0.01
        noise = scipy.stats.zscore(np.arange(seeds), ddof=1)
        return summarize(runs_of([[2.0] * seeds, 2.01 + 0.01 * noise]))[1]

    total = 3 + standing(3).more_seeds
    assert (standing(total - 1).verdict, standing(total).verdict) == ("within noise", "worse")
    assert standing(total).more_seeds is None


@pytest.mark.parametrize("scale", [1, 1e-6])
def test_verdicts_at_any_scale_of_the_loss(scale):
    losses = [
        [2.0, 2.1, 2.2],
        [2.00001, 2.10001, 2.20001],  # the same function, up to rounding
        [2.02, 2.121, 2.219],
        [2.3, 1.9, 2.4],
        [1.0, None, 1.0],
        [None, None, None],
    ]
    runs = runs_of([[loss and loss * scale for loss in row] for row in losses])
    standings = summarize(runs[::-1])
    assert [row.variant for row in standings] == list("012345")
    expected = ["lowest", "within noise", "worse", "cannot tell", "diverged", "diverged"]
    assert [row.verdict for row in standings] == expected
    assert standings[0].spread == pytest.approx(0.1 * scale)
    assert summarize([runs[0], runs[6]])[1].verdict == "cannot tell"
