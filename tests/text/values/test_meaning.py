"""A cell changes only when the table shows what it means, and what it said stays in the file."""

import csv
import datetime
import json
import random
import re
from fractions import Fraction

import pytest

from normkit.errors import FileError
from normkit.text.values import Settings, fit_column, normalize_table


def normalized(name, cells, **options):
    """Return the column's new name and cells, written as the cells are given: with | between."""
    step = fit_column(cells.split("|"), name, Settings(**options))
    return step.name, "|".join(step(cell).text for cell in cells.split("|"))


@pytest.fixture
def cleaned(tmp_path):
    def run(table, **options):
        (tmp_path / "in.csv").write_text(table, "utf-8")
        quiet = {"overwrite": True, "progress": False, "notify": lambda _: None}
        normalize_table(tmp_path / "in.csv", tmp_path / "out.csv", **quiet, **options)
        return (tmp_path / "out.csv").read_text("utf-8")

    return run


@pytest.mark.parametrize(
    ("name", "cells", "option", "setting", "settled"),
    [
        (
            "Hired",
            "03/15/65|12/31/90",
            "--first-year",
            {"first_year": 1950},
            "1965-03-15|1990-12-31",
        ),
        ("", "31-Jan-24|5-Feb-24", "--first-year", {"first_year": 2000}, "2024-01-31|2024-02-05"),
        ("", "31/01/2024|15/03/55", "--first-year", {"first_year": 1950}, "2024-01-31|1955-03-15"),
        ("", "Sep-63|Jan-05", "--first-year", {"first_year": 1950}, "1963-09|2005-01"),
        ("", "24-01-15", "--date-order", {"date_order": "ymd", "first_year": 2000}, "2024-01-15"),
        ("year", "(1999)|(2005)", "--kind", {"kind": "number"}, "-1999|-2005"),
        ("Years", "1999-|2005", "--kind", {"kind": "number"}, "-1999|2005"),
        ("Income", "0.5|(0.1)|-0.2|(0.3)", "--kind", {"kind": "number"}, "0.5|-0.1|-0.2|-0.3"),
        ("plan", "401k|403b|401k", "--kind", {"kind": "number"}, "401000|403b|401000"),
        ("Amount", "401k|403b|401k", "--kind", {"kind": "number"}, "401000|403b|401000"),
        ("Race", "5k|10k", "--kind", {"kind": "number"}, "5000|10000"),
        ("Concentration", "1.5M|2M", "--kind", {"kind": "number"}, "1500000|2000000"),
        ("voucher", "4172e6|1.5|77fc01", "--kind", {"kind": "number"}, "4172000000|1.5|77fc01"),
        ("voucher", "4172e6|123456", "--kind", {"kind": "number"}, "4172000000|123456"),
        ("Time", "45.2|+1.3|+2.5", "--kind", {"kind": "number"}, "45.2|1.3|2.5"),
        ("Episodes", "1,2|3|4,5", "--kind", {"decimal": ","}, "1.2|3|4.5"),
        ("UTF-8", "208 156|1052|decimal", "--kind", {"kind": "number"}, "208156|1052|decimal"),
        ("dose", "5 mg|10 mg|2", "--bare-unit", {"bare_unit": "mg"}, "5|10|2"),
        ("Fuel", "1 gal|2 l|3 l", "--unit", {"unit": "l"}, "3.785411784|2|3"),
        ("Oil change", "212 °F|20 °C", "--unit", {"unit": "absolute °C"}, "100|20"),
        ("Rise", "9 °F|20 °C", "--unit", {"unit": "delta °C"}, "5|20"),
        ("RAM", "500 MB|2 GB", "--unit", {"unit": "GB"}, "0.5|2"),
    ],
)
def test_what_the_table_does_not_show_is_left_for_an_option(name, cells, option, setting, settled):
    assert option in fit_column(cells.split("|"), name).problem
    assert normalized(name, cells) == (name, cells)
    assert normalized(name, cells, **setting)[1] == settled


@pytest.mark.parametrize(
    ("name", "cells", "new_name", "expected"),
    [
        ("dose", "5 mg|1 g|500 mcg|20 mg", "dose (mg)", "5|1000|0.5|20"),
        ("Price", "$5|$1,200.50", "Price ($)", "5|1200.50"),
        ("Price", "5 pounds|7 pounds", "Price (pounds)", "5|7"),
        ("Budget", "5m|12m", "Budget (m)", "5|12"),
        ("Stay", "1-5 years|Less than 1 year|10+ years", "Stay (years)", "1-5|<1|10+"),
        ("Price per kg", "$5|$6", "Price per kg ($)", "5|6"),
        ("hours_per_week", "40 h|30 h", "hours_per_week (h)", "40|30"),
        ("Revenue ($m)", "$1.2m|$3bn", "Revenue ($m)", "1.2|3000"),
        ("Percentage", "12.5%|3%", "Percentage", "12.5|3"),
        ("Top 10% share", "12.5%|3%", "Top 10% share", "0.125|0.03"),
        ("Income", "$0 - $24,999|$150,000+|$5k or less", "Income ($)", "0-24999|150000+|<=5000"),
        ("Age", "18 - 29|> 60|65 and up", "Age", "18-29|>60|>=65"),
        ("Temperature difference", "9 °F|2 °C|3 °C", "Temperature difference (°C)", "5|2|3"),
        ("ΔT (°C)", "9 °F|2", "ΔT (°C)", "5|2"),
        ("Troy weight", "1 oz|2 g|3 g", "Troy weight (g)", "31.1034768|2|3"),
        ("Fuel, imperial", "1 gal|2 l|3 l", "Fuel, imperial (l)", "4.54609|2|3"),
        ("p", "3 Mbar|2 bar|4 bar|5 mbar", "p (bar)", "3 Mbar|2|4|0.005"),
        ("m", "4 Mg|4 MG|2 KG|3 kg", "m (kg)", "4 Mg|4 MG|2|3"),
        ("d", "12 NM|20 km|30 Km", "d (km)", "12 NM|20|30"),
        ("v", "2 MV|5 ML|3 kV|4 kV", "v (kV)", "2 MV|5 ML|3|4"),
        ("Balance", "1,234.50|(2,000.00)|5-|7|8", "Balance", "1234.50|-2000.00|-5|7|8"),
        ("Salary", "50k|60k", "Salary", "50000|60000"),
        ("GD", "+23|\u20137|0", "GD", "23|-7|0"),
        ("", "31/01/2024|15/12/23", "", "2024-01-31|2023-12-15"),
        ("jobs", "120|**|80", "jobs", "120||80"),
        ("Children", "None|0|2", "Children", "|0|2"),
        ("Member", "yes|Y|true|No|NA|0", "Member", "true|true|true|false||false"),
        ("Member", "Yes|Yes |No|no|No", "Member", "Yes|Yes|No|No|No"),
        ("City", "Paris|paris| Paris|Oslo |OSLO|Oslo", "City", "Paris|Paris|Paris|Oslo|Oslo|Oslo"),
    ],
)
def test_what_the_table_shows_is_changed_once(name, cells, new_name, expected):
    assert normalized(name, cells) == (new_name, expected)
    assert normalized(new_name, expected) == (new_name, expected)


@pytest.mark.parametrize(
    "cells",
    [
        "2000\u201301|2001\u201302",  # seasons
        "14\u201327|20\u201321",  # games won and lost
        "1 - 3|3 - 1",
        "Sep-02|Mar-01",  # genes, or days
        "Under 17|Under 21",
        "None|1|2",
        "*|**|***",
        "N/A|N/A|N/A||||5",
        "AA|Aa|aa|AA",
        "AAA|Aaa|AAA",
        "TP53|Tp53|TP53",
        "MW|mW|MW",
        "T|F|t|N",
        "No|NO|SE",
        "Yes|No|Yes",
        "Total|  Men|  Other|Other",
    ],
)
def test_these_stay(cells):
    assert normalized("", cells) == ("", cells)


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("9/24/06,1906\n9/24/06,2006\n", "1906-09-24,1906\n2006-09-24,2006\n"),
        ("24-01-15,2024\n23-12-30,2023\n", "2024-01-15,2024\n2023-12-30,2023\n"),
        ("Sep-63,1963\nJan-05,2004-05\n", "1963-09,1963\n2005-01,2004-05\n"),
        ("9/24/06,1906\n6/17/47,1999\n", None),  # the year of something else
        ("9/24/06,1906\n6/17/47,\n", None),
    ],
)
def test_a_year_in_the_same_row_settles_century_and_order(cleaned, table, expected):
    assert cleaned(f"date,year\n{table}") == f"date,year\n{expected or table}"


def test_a_unit_alone_does_not_tell_temperatures_from_their_differences():
    assert normalized("Rise", "9 °F|18 °F", unit="°C") == ("Rise", "9 °F|18 °F")


def test_a_century_for_all_columns_yields_to_the_table(cleaned):
    table = "date,year,seen\n9/24/06,1906,9/24/99\n"
    with pytest.raises(FileError, match="century of '9/24/99'"):
        cleaned(table, strict=True)
    result = cleaned(table, defaults=Settings(first_year=1969))
    assert result.endswith("1906-09-24,1906,1999-09-24\n")


def test_a_second_run_reads_the_unit_from_the_name(cleaned):
    once = cleaned("dose,n\n5 mg,1\n1 g,2\n20 mg,3\n")
    assert once == "dose (mg),n\n5,1\n1000,2\n20,3\n"
    grams = "dose (g),n\n0.005,1\n1,2\n0.02,3\n"
    assert cleaned(once, defaults=Settings(unit="g")) == grams
    assert cleaned(once, columns={"dose": Settings(unit="g", bare_unit="kg")}) == grams


def test_the_unit_stays_in_the_cells_if_asked_or_if_the_name_is_taken(cleaned):
    assert cleaned("a,a (kg)\n2kg,1\n") == "a,a (kg)\n2 kg,1\n"
    assert cleaned("a,b\n2kg,1\n", defaults=Settings(keep_units=True)) == "a,b\n2 kg,1\n"
    assert cleaned("a,b\n2kg,1\n", keep_names=True) == "a,b\n2,1\n"


# Seeded tables whose true values are known. They are read back with none of normkit's parsers.

GRAMS = {"mg": Fraction(1, 1000), "g": 1, "kg": 1000, "lb": Fraction("453.59237"), "Mg": 10**6}
DATE_FORMATS = ["%d/%m/%Y", "%m/%d/%Y", "%m/%d/%y", "%d.%m.%y", "%y-%m-%d", "%d-%b-%y", "%B %d, %Y"]


def random_table(rng):
    """Return rows of (text, true value) under day, year, mass, price and flag."""
    date_format, comma = rng.choice(DATE_FORMATS), rng.random() < 0.5
    start, has_year = datetime.date(rng.randrange(1850, 2020), 1, 1), rng.random() < 0.5

    def written(number):
        text = f"{float(number):,.2f}"
        return text.translate(str.maketrans(",.", ".,")) if comma else text

    def row():
        day = start + datetime.timedelta(rng.randrange(40_000))
        amount, unit = Fraction(rng.randrange(1, 10**6), 100), rng.choice(list(GRAMS))
        price, flag = Fraction(rng.randrange(-(10**6), 10**6), 100), rng.random() < 0.5
        return [
            (day.strftime(date_format), day),
            (str(day.year) if has_year else "x", None),
            (f"{written(amount)} {unit}", amount * GRAMS[unit]),
            (f"(€{written(-price)})" if price < 0 else f"€{written(price)}", price),
            (rng.choice(["yes", "Y", "TRUE"] if flag else ["no", "N", "false"]), flag),
        ]

    return [row() for _ in range(rng.randrange(1, 8))]


def read_back(name, text):
    stem, unit = re.fullmatch(r"(\w+)(?: \((.+)\))?", name).groups()
    if stem == "day":
        return datetime.date.fromisoformat(text)
    if stem == "flag":
        return {"true": True, "false": False}[text]
    return Fraction(text) * (GRAMS | {"€": 1})[unit]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60))
def test_each_edit_reads_back_and_a_second_run_changes_nothing(cleaned, tmp_path, seed):
    rows = random_table(random.Random(seed))
    table = "day;year;mass;price;flag\n" + "".join(
        ";".join(text for text, _ in row) + "\n" for row in rows
    )
    once = cleaned(table, edits=tmp_path / "edits.jsonl")
    header, *written = csv.reader(once.splitlines())
    edits = list(map(json.loads, (tmp_path / "edits.jsonl").read_text("utf-8").splitlines()))
    edited = {(edit["row"] - 2, edit["column_number"] - 1): edit for edit in edits}
    assert edited
    for at, row in enumerate(rows):
        for column, (text, value) in enumerate(row):
            new = written[at][column]
            if edit := edited.get((at, column)):
                assert (edit["original"], edit["replacement"]) == (text, new)
                # Grams in pounds have no end, and get 12 significant digits.
                rounded = header[column] == "mass (lb)"
                expected = pytest.approx(value, rel=1e-11) if rounded else value
                assert read_back(header[column], new) == expected
            else:
                assert new == text
    assert cleaned(once) == once
