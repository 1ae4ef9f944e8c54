"""What a column's cells become. Cells are written with | between them."""

import datetime
from decimal import Decimal
from fractions import Fraction

import pytest
from babel.dates import format_date
from babel.numbers import format_currency, format_decimal, format_percent
from hypothesis import given, settings
from hypothesis import strategies as st

from normkit.errors import InputError, OptionError
from normkit.text import Pipeline, apply_edits
from normkit.text.values import Settings, fit_column, units
from normkit.text.values.dates import LANGUAGES

quick = settings(max_examples=120, deadline=None, derandomize=True, database=None)


def normalized(cells, name="", **options):
    step = fit_column(cells, name, Settings(**options))
    return [step(cell).text for cell in cells]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ("31/01/2024|1/2/1999|31.12.99|5-Jan-24", "2024-01-31|1999-02-01|1999-12-31|2024-01-05"),
        ("01/31/2024|1/2/2024|Wed 1/31/2024", "2024-01-31|2024-01-02|2024-01-31"),
        ("01/01/2024|02/02/2024|TBD", "2024-01-01|2024-02-02|"),
        ("March 3rd, 2021|the 1st of May 2020|05JAN2024", "2021-03-03|2020-05-01|2024-01-05"),
        ("2024/1/5|2024年1月31日|Sept 2020|03/2021", "2024-01-05|2024-01-31|2020-09|2021-03"),
        ("Tue, 15 Nov 1994 08:12:31 GMT", "1994-11-15T08:12:31Z"),
        ("May 5 2020 at 12am|2024-01-31 2:05 PM +0100", "2020-05-05T00:00|2024-01-31T14:05+01:00"),
        ("1 Jan 2024 \u2013 5 Jan 2024", "2024-01-01/2024-01-05"),
        (
            "13/2/2024|1/3/2024|30/2/2024|Mon 1 May 2024",
            "2024-02-13|2024-03-01|30/2/2024|Mon 1 May 2024",
        ),
        ("1,234.50|1,234|−7|+4|.5", "1234.50|1234|-7|4|0.5"),
        ("$1,234.50|($2,000)|$5-", "1234.50|-2000|-5"),
        ("1.234,5|1.000|1 234|1\u202f234,25|0,5", "1234.5|1000|1234|1234.25|0.5"),
        ("12,34,567|1'234.5|-1 234 567|+1234567.891", "1234567|1234.5|-1234567|1234567.891"),
        ("1e3|1.25E-7|2E+2|\u0663\u066b\u0665|unknown|x", "1000|0.000000125|200|3.5||x"),
        ("1,234|950", "1234|950"),
        ("1,200|3|45,000", "1200|3|45000"),
        ("$1,200|($3)|-$5|$(6)|USD 7|$1.2M|$3 billion|8", "1200|-3|-5|-6|7|1200000|3000000000|8"),
        ("1.200 €|12,- €|3,50€|EUR 4", "1200|12|3.50|4"),
        ("Rs.500|Rs. 1,200.50", "500|1200.50"),
        ("1.2M|350K|12", "1200000|350000|12"),
        ("7%|0.7 %|-3%|0|10-20%", "0.07|0.007|-0.03|0|0.1-0.2"),
        ("1.5 kg|3KG|500 g|2 lb|6 lb 4 oz|5 m", "1.5|3|0.5|0.90718474|2.8349523125|5 m"),
        ('5\'11"|33-1/2"|1½ in|1 cm', "71|33.5|1.5|0.393700787402"),
        ("20 °C|212°F|-5 to 3 °C", "20|100|-5 to 3"),
        ("1h 30min|45 min|1 h 75 min", "90|45|1 h 75 min"),
        ("16GB|8 gb|1 GiB|8 Gb|40/80GB", "16|8|1.073741824|8 Gb|40/80GB"),
        ("5 m2|3 m²|1 acre", "5|3|4046.8564224"),
        ("10 \u2013 20|5 to 7|1k-2k|65+|1.5k", "10-20|5-7|1000-2000|65+|1500"),
        ("$10-20k|$500-2k|$1-2m", "10000-20000|500-2000|1000000-2000000"),
        ("1|2|3|4 kg", "1|2|3|4 kg"),
        ("US|NA|N/A|-| ", "US|NA|||"),
        ("None|Mild|null|Null|Nan|NaN", "None|Mild||Null|Nan|"),
        ("01234|90210|NA", "01234|90210|"),
    ],
)
def test_cells_are_normalized_with_no_settings(cells, expected):
    assert normalized(cells.split("|")) == expected.split("|")
    assert normalized(expected.split("|")) == expected.split("|")


@pytest.mark.parametrize(
    "cells",
    [
        "007|012|1 234",
        "+44 20 7946 0958|(555) 123-4567|+4915112345678|555.123.4567",
        "1.2.10|1.10|2.0.1|10.11.12",
        "1.10|1.9|2.0",
        "192.168.100.200|10.0.0.1",
        "12E3|14E5",
        "12A|14A",
        "1980s|1990s",
        "4K|8K",
        "1/2|3/4",
        "2019/20|2011/12",
        "20240131|20240201",
        "12345678901234567890123|98765432109876543210987",
        "+|-|++",
        "May|June|12 Main St",
    ],
)
def test_what_only_looks_like_values_stays(cells):
    assert normalized(cells.split("|")) == cells.split("|")


@pytest.mark.parametrize(
    ("cells", "cause", "setting", "settled"),
    [
        ("01/02/2024|3 May 2024", "ambiguous", {"date_order": "mdy"}, "2024-01-02|2024-05-03"),
        ("13/02/2024|03/14/2024", "contradicts", {"date_order": "dmy"}, "2024-02-13|03/14/2024"),
        ("1,234|12,500", "ambiguous", {"decimal": ","}, "1.234|12.500"),
        ("1,234|3", "ambiguous", {"decimal": "."}, "1234|3"),
        ("$1.200|$950", "ambiguous", {"decimal": ","}, "1200|950"),
        ("1,234.5|1,5", "contradicts", {"decimal": "."}, "1234.5|1,5"),
        ("$1,000.5|€6", "mixes currencies", {"keep_units": True}, "1000.5 $|6 EUR"),
        ("$5|CA$6", "mixes currencies", {"keep_units": True}, "5 $|6 CAD"),
        ("500 g|1 kg|2", "without a unit", {"bare_unit": "kg"}, "0.5|1|2"),
        ("12%|15", "without a unit", {"bare_unit": "%", "unit": "fraction"}, "0.12|0.15"),
        ("5 kg|3 m", "mixes kg, m", {"unit": "g"}, "5000|3 m"),
        ("612 345 678|555 123 456", "or a code", {"kind": "number"}, "612345678|555123456"),
    ],
)
def test_an_unclear_column_is_reported_and_a_setting_settles_it(cells, cause, setting, settled):
    cells = cells.split("|")
    assert cause in fit_column(cells).problem
    assert normalized(cells) == cells
    assert normalized(cells, **setting) == settled.split("|")


@pytest.mark.parametrize(
    ("name", "cells", "expected"),
    [
        ("Weight (kg)", "500 g|250 g|2", "0.5|0.25|2"),
        ("height_cm", "1.8 m|6 ft", "180|182.88"),
        ("Growth %", "12.5%|3", "12.5|3"),
        ("Price (EUR)", "$5|$6", "$5|$6"),
        ("Price (CAD)", "$5|$6", "5|6"),
        ("customerId", "1 234|+5", "1 234|+5"),
        ("Lines of code", "1 234|5", "1234|5"),
        ("Version", "10.11.12|10.13.16", "10.11.12|10.13.16"),
        ("Order date", "20240131|20240201", "2024-01-31|2024-02-01"),
    ],
)
def test_a_columns_name_counts(name, cells, expected):
    assert normalized(cells.split("|"), name) == expected.split("|")


@pytest.mark.parametrize(
    ("options", "cells", "expected"),
    [
        ({"date_order": "ymd", "first_year": 2000}, "24/01/31|24/02/01", "2024-01-31|2024-02-01"),
        ({"first_year": 1925}, "31/01/50|31/01/24", "1950-01-31|2024-01-31"),
        ({"places": 1}, "0.25|0.35|-0.04|2", "0.2|0.4|0.0|2.0"),
        ({"ranges": "middle"}, "1-2 kg|500 g - 1 kg|3 kg", "1.5|0.75|3"),
        ({"ranges": "low"}, "1-2|3", "1|3"),
        ({"ranges": "high"}, "1-2|3", "2|3"),
        ({"kind": "count"}, "100/Box|Quad-core|Pack of 12|2 x 4", "100|4|12|2 x 4"),
        ({"kind": "keep"}, "N/A|$5", "N/A|$5"),
        ({"blanks": ["-999"], "keep": ["None"]}, "-999|None|.5", "|None|0.5"),
        ({"case": "upper", "alphanumeric": True}, "ab-12/é|n/a", "AB12É|"),
    ],
)
def test_settings(options, cells, expected):
    assert normalized(cells.split("|"), **options) == expected.split("|")


@pytest.mark.parametrize("locale", ["en_US", "de_DE", "fr_FR", "de_CH", "en_IN", "sv_SE", "pt_BR"])
def test_numbers_as_cldr_writes_them_are_read_back(locale):
    values = [Decimal(text) for text in ("1234567.25", "-1234.50", "1000.00", "0.07", "-12.30")]
    for write in (
        lambda value: format_decimal(value, locale=locale),
        lambda value: format_currency(value, "EUR", locale=locale, format_type="accounting"),
        lambda value: format_currency(value, "GBP", locale=locale),
        lambda value: format_percent(value, locale=locale),
    ):
        assert list(map(Decimal, normalized([write(value) for value in values]))) == values


@pytest.mark.parametrize("language", LANGUAGES)
def test_dates_as_cldr_writes_them_are_read_back(language):
    dates = [datetime.date(2019, month, 2 * month) for month in range(1, 13)]
    for length in ("short", "medium", "long", "full"):
        cells = [format_date(date, length, locale=language) for date in dates]
        # Without it, a short format such as 24/12/19 has two readings.
        order = {"en": "mdy"}.get(language, "dmy")
        assert normalized(cells, date_order=order, first_year=2000) == [
            date.isoformat() for date in dates
        ]


def test_every_unit_converts_within_its_dimension_and_back():
    first = {}
    for unit in units.UNITS:
        other = first.setdefault(unit.dimension, unit)
        (a, b), (c, d) = units.conversion(unit, other), units.conversion(other, unit)
        assert c * (a * Fraction(7, 3) + b) + d == Fraction(7, 3)
        assert normalized([f"7 {unit.symbol}"], unit=unit.symbol) == ["7"]


def test_a_fitted_step_does_not_guess_about_cells_unlike_its_own():
    dates, prices = fit_column(["2024-01-31"]), fit_column(["$5"])
    assert [dates(text).text for text in ("01/02/2024", "13/02/2024")] == [
        "01/02/2024",
        "13/02/2024",
    ]
    assert [Pipeline(prices)(text).text for text in ("$7", "€7", "$1,234")] == ["7", "€7", "$1,234"]


def test_outsize_cells_are_left_alone():
    wild = ["1e999999999", "1e-999", "9" * 500_000, "1," * 200_000, "5 m**9**9**9", "9**9**9 kg"]
    wild += ["(" * 199, "1 " * 99, "1/0 kg", "1 Jan " + "9" * 190, "²", "+1" + "-" * 190]
    assert normalized(wild, unit="kg", bare_unit="g") == wild
    assert normalized(wild, kind="date") == wild


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"unit": "9**9**9"}, "Unknown unit"),
        ({"unit": "kg", "bare_unit": "cm"}, "does not convert"),
        ({"places": 10**9}, "from 0 to 30"),
        ({"kind": "dates"}, "Did you mean 'date'"),
        ({"blanks": "NA"}, "a list of texts"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(OptionError, match=message):
        Settings(**options)


def test_one_string_is_not_a_column():
    with pytest.raises(InputError, match="list"):
        fit_column("1,234")


NUMERALS = st.sampled_from(
    [
        "0",
        "5",
        "950",
        "1234",
        "1,234",
        "1.234",
        "2,5",
        "2.50",
        "1 234",
        "1,234.5",
        "007",
        "1/2",
        "1e3",
    ]
)
AMOUNTS = st.builds(
    "{}{}{}{}".format,
    st.sampled_from(["", "", "", "-", "$", "€", "+"]),
    NUMERALS,
    st.just("") | st.just("") | NUMERALS.map("-{}".format),
    st.sampled_from(["", "", "", " kg", " g", " lb", " m", "%", "k", "K", " °C"]),
)
OTHERS = st.sampled_from(
    [
        "1/2/2024",
        "13/2/24",
        "2/13/2024",
        "May 2020",
        "Sep-63",
        "(5)",
        "<5",
        "$9+",
        "Yes",
        "y",
        "X ",
        "",
        "NA",
        "-",
        "+",
        "None",
        "x",
    ]
)
NOISE = st.text("0123456789 .,-/+()$%'\"eEkm:T½²\u0663", max_size=12)


@quick
@given(
    st.lists(AMOUNTS | OTHERS | NOISE, max_size=6), st.sampled_from(["", "a (kg)", "b %", "date"])
)
def test_twice_is_once_and_the_edits_give_the_result(cells, name):
    step = fit_column(cells, name)
    once = [step(cell).text for cell in cells]
    assert [apply_edits(cell, step.edits(cell)) for cell in cells] == once
    assert normalized(once, step.name) == once
    assert fit_column(once, step.name).name == step.name
    assert normalized(cells[::-1], name) == once[::-1]


@pytest.mark.parametrize(
    ("name", "cells", "expected"),
    [
        ("Revenue ($m)", "1.2|$3bn|500k", "1.2|3000|0.5"),
        ("Revenue (m)", "$1.2m|$3bn", "1.2|3000"),
        ("sales ('000)", "1.2M|3", "1200|3"),
        ("cost_usd_k", "12|$2-3k", "12|2-3"),
        ("Cases per million", "1.2k|3", "1200|3"),
        ("Cases per 100,000", "1.2k|3", "1200|3"),
        ("Oven (°C)", "20|300 K|68 °F", "20|300 K|68 °F"),
        ("", "273.15 K|300 K", "273.15 K|300 K"),
        ("", "5 mHz|1 Hz|2 khz", "5 mHz|1|2000"),
        ("", "5 mM|10 µM|3 Nm", "5 mM|10 µM|3 Nm"),
        ("", "1,50 Eur|2 Eur", "1.50|2"),
    ],
)
def test_no_value_is_off_by_a_power_of_ten(name, cells, expected):
    assert normalized(cells.split("|"), name) == expected.split("|")


@pytest.mark.parametrize(
    ("name", "cells", "setting", "settled"),
    [
        ("People", ["1.2m", "850000"], {"bare_unit": "m"}, ["1.2", "850000"]),
        ("Run (m)", ["800", "5k"], {"kind": "text"}, ["800", "5k"]),
        ("DOB", ["15/03/68", "1/1/85"], {"first_year": 1925}, ["1968-03-15", "1985-01-01"]),
    ],
)
def test_a_million_a_metre_and_a_century_of_birth_are_not_guessed(name, cells, setting, settled):
    assert fit_column(cells, name).problem
    assert normalized(cells, name) == cells
    assert normalized(cells, name, **setting) == settled
