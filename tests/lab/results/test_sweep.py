"""The search for a learning rate, and stability."""

import math

import pytest
from support.comparisons import GRID, bowl, simulate, steady, verdicts


@pytest.mark.parametrize("best", [2e-5, 0.002, 0.006, 0.2, 6])
def test_the_search_goes_on_until_the_best_lies_inside_the_grid(best):
    result = simulate({"usual": steady(2.1), "unusual": steady(2, best=best)})
    grid = result.grid("unusual")
    assert grid[0] < result.standings[0].learning_rate == best < grid[-1]
    assert verdicts(result) == {"unusual": "lowest", "usual": "worse"}
    assert result.grid("usual") == [*GRID, 0.06, 0.2]


def test_a_fixed_grid_is_kept_and_its_edge_is_not_called_worse():
    formulas = {"usual": steady(2), "beyond": steady(1.9, best=0.2), "behind": steady(2.2)}
    result = simulate(formulas, learning_rates=GRID)
    assert {run["learning_rate"] for run in result.finished} == set(GRID)
    assert verdicts(result) == {"usual": "lowest", "behind": "worse", "beyond": "at grid edge"}
    assert "beyond did best at the grid's highest learning rate, 0.02" in str(result)


def test_the_search_ends_where_the_learning_rate_changes_nothing_or_never_helps():
    result = simulate(
        {
            "flat": lambda entry, steps: 2.0,
            "hopeless": lambda entry, steps: None,
            "endless": lambda entry, steps: 3 + entry.learning_rate,
        }
    )
    assert [len(result.grid(name)) for name in result.variants] == [5, 11, 11]
    assert verdicts(result) == {"flat": "lowest", "endless": "at grid edge", "hopeless": "diverged"}


def test_a_variant_that_bears_high_learning_rates_is_more_stable():
    def fragile(entry, steps):
        return None if entry.learning_rate > 0.02 else 2.3 + bowl(entry)

    formulas = {"usual": steady(2), "twin": steady(2.05), "robust": steady(2.1, steepness=0.01)}
    result = simulate(formulas | {"fragile": fragile})
    assert [(row.stability, row.highest_learning_rate) for row in result.standings] == [
        (None, 0.02),
        ("alike", 0.02),
        ("more stable", 0.2),
        ("less stable", 0.02),
    ]
    expected = sum(0.1 * math.log(rate / 0.006) ** 2 for rate in (0.02, 0.06, 0.2)) / 5
    assert result.standings[0].sensitivity == pytest.approx(expected)
    assert "consider robust: it is more stable, and trains at a learning rate of 0.2" in str(result)


def test_spikes_under_every_seed_are_less_stable():
    counts = {"calm": [0, 0, 0], "once": [0, 2, 0], "always": [1, 3, 2]}
    result = simulate(
        {name: steady(2 + 0.1 * place) for place, name in enumerate(counts)},
        fields=lambda entry: {"spikes": counts[entry.variant][entry.seed]},
    )
    assert [row.stability for row in result.standings] == [None, "alike", "less stable"]
    assert result.standings[2].spikes == 2
