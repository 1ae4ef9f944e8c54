# ruff: noqa: RUF001
"""English, spelled out. The sentences are model-labelled; the number words come from num2words."""

import random
import re

import pytest
from num2words import num2words

from normkit.errors import OptionError
from normkit.text import SpellOut, apply_edits

spell = SpellOut("en")

READINGS = {
    "score": [
        "She won [7-5, 6-7, 7-5|seven to five, six to seven, seven to five].",
        "He lost [4–6 3–6|four to six, three to six] today",
        "[6-7(5), 7-6 (10-8)|six to seven (five), seven to six (ten to eight)]",
        "a [3-0|three to zero] win, a [1-1|one to one] draw and a [50-50|fifty-fifty] chance",
        "[6-7 (8-10)|six to seven (eight to ten)]",
        "The Bulls led [102-98|one hundred two to ninety-eight].",
    ],
    "cardinal": [
        "It fell to [-5|minus five].",
        "([1,234,567|one million two hundred thirty-four thousand five hundred sixty-seven])",
        "a [10|ten]-year-old",
        "more than [1200|one thousand two hundred] soldiers",
        "the [#1|number one] hit",
    ],
    "decimal": ["Add [2.50|two point five zero] cups", "[.5|point five] or [0.5|zero point five]"],
    "ordinal": ["the [21st|twenty-first] and [112th|one hundred twelfth]"],
    "fraction": [
        "[3/4|three quarters], [1½|one and a half] or [2 1/8|two and an eighth]",
        "[7/10|seven tenths] of them",
    ],
    "range": [
        "aged [15-44|fifteen to forty-four]",
        "aged [1-5|one to five], [6-10|six to ten]",
        "between [5–10|five and ten] days",
        "the [1914–18|nineteen fourteen to eighteen] war",
        "[1999-00|nineteen ninety-nine to two thousand]",
    ],
    "year": [
        "In [1984|nineteen eighty-four] people left",
        "the mid-[1990s|nineteen nineties], her [30s|thirties]",
        "in [44 B.C.|forty-four B C.]",
    ],
    "date": [
        "on [Jan. 5, 2024|January fifth, twenty twenty-four].",
        "on [5 May 1905|the fifth of May nineteen oh-five]",
        "the [3rd of June|third of June]",
        "[2024-02-29|February twenty-ninth, twenty twenty-four]",
        "[13/02/2001|February thirteenth, two thousand one]",
        "[March 3-5|March third to fifth] and [SEPT. 2010|September twenty ten]",
    ],
    "time": [
        "at [3:05 p.m.|three oh five p m] Monday",
        "at [5 p.m.|five p m.] Then we left",
        "[9am-5pm|nine a m to five p m]",
        "[7:00|seven o'clock], [17:00|seventeen hundred], [23:59|twenty-three fifty-nine]",
    ],
    "money": [
        "[$1|one dollar], [$0.01|one cent], [-€2.00|minus two euros], [5 USD|five U S dollars]",
        "[£1,000.50|one thousand pounds and fifty pence]",
        "a [$1.5 million|one point five million dollar] deal for [$2bn|two billion dollars]",
        "[$5-$10|five to ten dollars] or [$9/month|nine dollars per month]",
        "a [$5|five dollar] T-shirt",
    ],
    "percent": ["[1%|one percent] or [2.5-3 %|two point five to three percent]"],
    "measure": [
        "[1 ft|one foot], [2ft|two feet], [1.0 kg|one point zero kilograms]",
        "a [5 km|five kilometer] race at [-3 °C|minus three degrees Celsius]",
        "[60\u00a0km/h|sixty kilometers per hour], [½ oz|one half of an ounce]",
        "It weighs [5 lbs.|five pounds.]",
    ],
    "abbreviation": [
        "[Dr.|Doctor] Lee of [St.|Saint] Paul lives on Elm [St.|Street.] He is out.",
        "I saw the [Dr.|Doctor.] She was in.",
        "figs, [etc.|et cetera], [e.g.|for example] Spain, [etc.|et cetera.]",
        '"and so on, [etc.|et cetera.]" Then',
        "Acme [Inc.|Incorporated] rose",
    ],
}


@pytest.mark.parametrize(
    ("rule", "case"), [(rule, case) for rule, cases in READINGS.items() for case in cases]
)
def test_reading(rule, case):
    written, spoken = (re.sub(r"\[(.*?)\|(.*?)\]", group, case) for group in (r"\1", r"\2"))
    result = spell(written)
    assert result.text == spoken
    assert {edit.rule for edit in result.edits} == {rule}


@pytest.mark.parametrize(
    "text",
    [
        *("https://a.org/2024/01/05?n=5", "www.3m.com/a(5)", "bob.5@x.org", "5-star@hotel.com"),
        *("v1.2", "1.2.3", "version 2.5", "Python 3.11", "192.168.0.1", "f(3)", "a[0]"),
        *("COVID-19", "B2B", "5G", "007", "CA 90210", "ISO 9001", "1234567890"),
        *("(555) 123-4567", "555-1234", "+1 555 123 4567", "4111 1111 1111 1111", "12 500"),
        *("01/02/2024", "2023-02-29", "February 30", "2010-12", "on 3/4", "9/11", "24/7"),
        *(
            "5m",
            "30s",
            "1,23",
            "2th",
            "Figure 3-1",
            "pages 123-45",
            "12-05",
            "45-12 33-10",
            "16:9",
            "a 1:50 scale",
            "¥500",
            "1. First",
        ),
        *("Acme Inc. Shares", "Main St. Louis", "It has 1984 pages", "She said no.", "9" * 5000),
    ],
    ids=lambda text: text[:20],
)
def test_left_alone(text):
    assert spell(text).edits == ()


def test_number_words_agree_with_num2words():
    def plain(words):
        return [word for word in re.findall(r"\w+", words) if word != "and"]

    draws = random.Random(0)
    for value in [*range(130), *(draws.randrange(10 ** draws.randint(3, 15)) for _ in range(300))]:
        assert plain(spell(f"{value:,}").text) == plain(num2words(value))
        written = f"{value:,}{num2words(value, to='ordinal_num')[-2:]}"
        assert plain(spell(written).text) == plain(num2words(value, to="ordinal"))
    for year in range(1010, 2100, 7):
        assert plain(spell(f"in {year}").text)[1:] == plain(num2words(year, to="year"))


@pytest.mark.parametrize("language", ["en", "lt"])
def test_any_text_gives_edits_that_make_the_output(language):
    pieces = "0 1 2 5 12 30 00 000 2024 , . - – / : % $ € ½ ( ) m km th s May Dr. p.m. m. d. val."
    pieces = [*pieces.split(), *" " * 12, "\n", "nuo ", "sausio", "mln.", "-asis", "e\u0307", "ſ"]
    draws, step, count = random.Random(0), SpellOut(language), 0
    for _ in range(3000):
        text = "".join(draws.choices(pieces, k=draws.randint(1, 9)))
        result = step(text)
        assert apply_edits(text, result.edits) == result.text
        assert not any(re.search("[0-9]", edit.replacement) for edit in result.edits)
        count += len(result.edits)
    assert count > 500


def test_a_list_of_scores_is_read_one_way():
    draws = random.Random(0)
    for _ in range(300):
        sets = [draws.choices(range(8), k=2) for _ in range(draws.randint(1, 5))]
        dash, comma = draws.choice("-–"), draws.choice([", ", "; ", " and "])
        written = comma.join(f"{ours}{dash}{theirs}" for ours, theirs in sets)
        spoken = comma.join(" to ".join(map(num2words, pair)) for pair in sets)
        assert spell(f"It ended {written}.").text == f"It ended {spoken}."


def test_an_unknown_language_names_the_known():
    with pytest.raises(OptionError, match="en, lt"):
        SpellOut("de")


@pytest.mark.parametrize(
    ("written", "spoken"),
    [
        ("Mr. West met Prof. Dr. He.", "Mister West met Professor Doctor He."),
        ("I saw the Dr. He left.", "I saw the Doctor. He left."),
        ("It is on Elm Dr. He left.", "It is on Elm Drive. He left."),
        ("Jones (3-1) fell on 12-05", "Jones (3-1) fell on 12-05"),
        ("At 6-4, 310 pounds", "At 6-4, three hundred ten pounds"),
        ("$2 billion dollars", "two billion dollars"),
        ("1600 x 1200", "one thousand six hundred x one thousand two hundred"),
        ("In May 5 people died. Scale 1:50", "In May 5 people died. Scale 1:50"),
    ],
)
def test_neighbours_that_mislead(written, spoken):
    assert spell(written).text == spoken
