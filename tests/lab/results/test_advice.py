"""Trends, cost, and the recommendation."""

import pytest
from support.comparisons import bowl, simulate, steady, verdicts

POST = {"post": {"placement": "post"}}


def test_one_seed_recommends_nothing_firm():
    result = simulate({"a": steady(2), "b": steady(3)}, seeds=1)
    assert verdicts(result)["b"] == "cannot tell"
    assert "one seed cannot tell" in result.recommendation.headline


def test_the_result_opens_with_the_choice_its_code_and_its_scale():
    result = simulate({"last": steady(2.5), "second": steady(2.1), "first": steady(2)})
    headline, code, scale = str(result).splitlines()[:3]
    assert headline.startswith("Use first")
    assert "ahead of second" in headline
    assert code.strip() == result.recommendation.code == "use('first')"
    assert "1,000 parameters (4 blocks of width 64), trained for 100 steps under 3 seeds" in scale
    assert headline in result._repr_html_()


def test_a_model_is_not_changed_for_a_lead_within_the_noise():
    advice = simulate({"original": steady(2.003), "other": steady(2)}).recommendation
    assert (advice.variant, advice.code) == ("original", "")
    assert simulate({"original": steady(2.1), "other": steady(2)}).recommendation.variant == "other"


def test_a_shallow_model_does_not_judge_placements():
    formulas = {"post": steady(2), "pre": steady(2.1), "poor": steady(2.3)}
    shallow = simulate(formulas, described=POST)
    assert verdicts(shallow) == {"post": "lowest", "pre": "needs depth", "poor": "worse"}
    assert "blocks=4,16" in str(shallow)
    assert verdicts(simulate(formulas, described=POST, blocks=12))["pre"] == "worse"


@pytest.mark.parametrize(("higher_is_better", "named"), [(True, True), (False, False)])
def test_a_metric_is_read_in_its_direction(higher_is_better, named):
    result = simulate(
        {"a": steady(2), "b": steady(2.1)},
        data={"metric": {"name": "F1", "higher_is_better": higher_is_better}},
        fields=lambda entry: {"val_accuracy": {"a": 0.5, "b": 0.7}[entry.variant] + bowl(entry)},
    )
    assert ("b has the best F1" in str(result)) == named
    assert ("Use it if F1 is what counts" in str(result)) == named
    assert f"F1 {'↑' if higher_is_better else '↓'}" in str(result)
