"""``normkit text values``, as an analyst meets it."""

import csv
import datetime
import gzip
import io
import json
import sys
from decimal import Decimal
from pathlib import Path

import openpyxl
import pyarrow as arrow
import pyarrow.parquet as parquet
import pytest

from normkit.errors import FileError
from normkit.tables import Layout
from normkit.text.values import normalize_table, rewriting

FORMATS = Path(__file__).parents[2] / "formats"
ORDERS = """\
Id,Country,Ordered,Shipped,Price,Weight,Phone
0012,NA,31/01/2024,01/02/2024,"$1,234.50",1.5 kg,+1 (555) 123-4567
0013,DE,2 Feb 2024,03/04/2024,($20.00),500 g,555-1234
0014,CÔ,03/02/2024,-,call us,2 kg,
Total,,,,"$1,214.50",4 kg,
"""
CLEAN = """\
Id,Country,Ordered,Shipped,Price ($),Weight (kg),Phone
0012,NA,2024-01-31,01/02/2024,1234.50,1.5,'+1 (555) 123-4567
0013,DE,2024-02-02,03/04/2024,-20.00,0.5,555-1234
0014,CÔ,2024-02-03,,call us,2,
"""


def test_the_table_is_printed_and_the_report_goes_to_standard_error(values):
    status, table, report = values(ORDERS)
    assert (status, table) == (0, CLEAN)
    for said in (
        "day first",
        "unit kg (from g)",
        "'Shipped': left unchanged, as it is ambiguous: '01/02/2024'",
        "'call us' in row 4",
        "'NA' in row 2",
        "Row 5 holds totals and was set aside: Total | $1,214.50 | 4 kg",
    ):
        assert said in report
    assert values(CLEAN)[1] == CLEAN


def test_the_edits_make_the_output_from_the_input(values, monkeypatch):
    monkeypatch.setattr(rewriting, "_BATCH_ROWS", 2)
    values(ORDERS, "-o out.csv --edits edits.jsonl")
    rows = list(csv.reader(io.StringIO(ORDERS)))
    edits = list(map(json.loads, Path("edits.jsonl").read_text("utf-8").splitlines()))
    names = rows[0].copy()
    for edit in edits:
        row, at = rows[edit["row"] - 1], edit["column_number"] - 1
        assert (row[at], names[at]) == (edit["original"], edit["column"])
        row[at] = edit["replacement"]
    assert list(filter(any, rows)) == list(csv.reader(io.StringIO(CLEAN.replace("'", ""))))
    assert Path("out.csv").read_text("utf-8") == CLEAN
    rules = {"date", "currency", "unit", "blank", "totals", "header"}
    assert {edit["rule"] for edit in edits} == rules


def test_the_last_row_can_settle_the_order(values, monkeypatch):
    monkeypatch.setattr(rewriting, "_BATCH_ROWS", 2)
    table = values("day\n" + "01/02/2024\n" * 5 + "12/31/2024\n")[1]
    assert table.split()[1:] == ["2024-01-02"] * 5 + ["2024-12-31"]


def test_a_default_order_yields_to_the_cells_and_a_columns_own_does_not(values):
    table = "a,b\n01/02/2024,01/02/2024\n12/31/2024,03/04/2024\n"
    _, result, report = values(table, "--date-order dmy")
    assert result.split()[1:] == ["2024-01-02,2024-02-01", "2024-12-31,2024-04-03"]
    assert "'12/31/2024' shows that the order is not dmy" in report
    result = values(table, "--date-order a=dmy")[1]
    assert result.split()[1:] == ["2024-02-01,01/02/2024", "12/31/2024,03/04/2024"]


@pytest.mark.parametrize(
    "data", [ORDERS.encode("utf-16"), gzip.compress(ORDERS.replace("\n", "\r\n").encode())]
)
def test_standard_input(command, monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    _, table, report = command("text values")
    assert table == CLEAN
    assert "piped" not in report


def test_one_column_with_decimal_commas_is_not_two_columns(values):
    assert values("price\n1,5\n2,75\n3,1\n")[1] == "price\n1.5\n2.75\n3.1\n"
    assert values("Sales\n2020,2021\n1,2\n3,4\n")[1] == "2020,2021\n1,2\n3,4\n"


@pytest.mark.parametrize(
    ("end", "options", "kept"),
    [
        ("Total,UK,300", "", 3),  # the company
        ("Total,,300", "", 2),
        ("Total,,999", "", 3),  # it says what no other row does
        ("Total sales,,300", "", 2),
        ("Total Recall,,999", "", 3),
        ("Total,,300\nAverage,,150", "", 2),
        ("Total,,300", "--totals keep", 3),
        ("Everything,,300", "--totals drop", 2),
    ],
)
def test_totals(values, end, options, kept):
    table = values(f"firm,country,sales\nShell,UK,100\nBP,UK,200\n{end}\n", options)[1]
    assert len(table.splitlines()) == 1 + kept


def test_a_labelled_row_that_does_not_add_up_is_data(values):
    _, table, report = values("firm,sales\nShell,$100\nBP,$200\nTotal,€150\n")
    assert table.endswith("BP,$200\nTotal,€150\n")
    assert "--totals drop" in report
    assert "mixes currencies" in report


def test_totals_are_found_below_an_ambiguous_column_and_as_formulas(values):
    assert "Total" not in values("a;b\nx;1,200\ny;2,300\nTotal;3,500\n")[1]
    assert "Total" not in values("a,b\nx,1\ny,2\nTotal,=SUM(B2:B3)\n")[1]


def test_subtotals_are_kept_and_do_not_count_twice(values):
    _, table, report = values("a,b\nx,1\ny,2\nSubtotal,3\nz,4\nTotal,7\n")
    assert table == "a,b\nx,1\ny,2\nSubtotal,3\nz,4\n"
    assert "Row 4 may hold subtotals" in report


def test_ranges_split_once(values):
    once = values("age,n\n18 to 24,1\n30,2\nold,3\n", "--ranges split")[1]
    assert once == "age,n,age_low,age_high\n18-24,1,18,24\n30,2,30,30\nold,3,,\n"
    assert values(once, "--ranges split")[1] == once


def test_a_band_has_one_end(values):
    once = values("pay,n\n$5-9,1\n$10+,2\nUnder $5,3\n", "--ranges split")[1]
    assert once == "pay ($),n,pay_low ($),pay_high ($)\n5-9,1,5,9\n10+,2,10,\n<5,3,,5\n"
    assert values(once, "--ranges split")[1] == once


def test_typed_formats_get_numbers_and_dates(values):
    for suffix in ("xlsx", "parquet", "jsonl"):
        assert values(ORDERS, f"-o out.{suffix}")[0] == 0
    row = openpyxl.load_workbook("out.xlsx").active[2]
    assert [row[at].value for at in (0, 2, 4)] == ["0012", datetime.datetime(2024, 1, 31), 1234.5]
    assert row[4].number_format == "0.00"
    stored = parquet.read_table("out.parquet").to_pydict()
    assert stored["Weight (kg)"] == [1.5, 0.5, 2]
    assert stored["Ordered"][0] == datetime.date(2024, 1, 31)
    assert stored["Price ($)"][2] == "call us"
    record = json.loads(Path("out.jsonl").read_text("utf-8").splitlines()[2])
    assert [record[key] for key in ("Ordered", "Shipped", "Weight (kg)")] == ["2024-02-03", None, 2]


def test_a_sheets_numbers_are_not_ambiguous_and_keep_their_currencies(command):
    book = openpyxl.Workbook()
    for row in (["x", "share", "price", "id"], [1.234, 0.07, 5, 1], [1e-7, 0.5, 6, 2]):
        book.active.append(row)
    formats = {"B2": "0%", "B3": "0%", "C2": '"$"#,##0', "C3": "#,##0 [$€-407]", "D2": "0"}
    for place, number_format in formats.items():
        book.active[place].number_format = number_format
    book.save("in.xlsx")
    _, table, report = command("text values in.xlsx")
    assert table == "x,share,price,id\n1.234,0.07,5 $,1\n0.0000001,0.5,6 €,2\n"
    assert "mixes currencies" in report
    command("text values in.xlsx -o out.parquet")
    stored = parquet.read_table("out.parquet").to_pydict()
    assert (stored["price"], stored["id"]) == (["5 $", "6 €"], [1, 2])


def test_parquet_columns_that_need_nothing_keep_their_types(tmp_path):
    table = arrow.table(
        {
            "exact": [Decimal("1.234"), None],
            "big": [2**62, 1],
            "list": [[1], []],
            "flag": [True, False],
            "count": arrow.array(["1 000", "5"]).dictionary_encode(),
        }
    )
    parquet.write_table(table, tmp_path / "in.parquet")
    normalize_table(tmp_path / "in.parquet", tmp_path / "out.parquet")
    result = parquet.read_table(tmp_path / "out.parquet")
    assert result.drop_columns("count").equals(table.drop_columns("count"))
    assert result["count"].to_pylist() == [1000, 5]


def test_names_come_from_a_vocabulary_from_examples_or_from_a_lexicon(values):
    Path("rules").mkdir()
    Path("rules/makers.csv").write_text("id,name\n1,Hewlett-Packard\n1,HP\n2,Namibia\n2,NA\n")
    Path("rules/words.toml").write_text('[classes.word]\n"Generation 5" = ["G5"]\n')
    Path("rules/rules.toml").write_text(
        'blanks = ["gone"]\n[columns.maker]\nvocabulary = "makers.csv"\n'
        '[columns.model]\nlexicon = "words.toml"\n'
    )
    Path("colours.csv").write_text("text,name\nnavy,Blue\nazure,Blue\ncrimson,Red\n")
    options = "--rules rules/rules.toml --examples colour=colours.csv --encoder none"
    _, once, report = values(
        "maker,colour,model\nhp,NAVY,DL G5\nNA,crimson,gone\nzzz,-,x\n", options
    )
    assert once.splitlines()[1:] == [
        "Hewlett-Packard,Blue,DL Generation 5",
        "Namibia,Red,",
        "zzz,,x",
    ]
    assert "(no sure match): 'zzz' in row 4" in report
    assert values(once, options)[1] == once


def test_a_version_1_rules_file_is_read(values):
    Path("rules.toml").write_text((FORMATS / "values-v1.toml").read_text("utf-8"))
    table = values("day;Width\n01/02/2024;10\n-999;2 ft\n", "--rules rules.toml --places Width=2")[
        1
    ]
    assert table == "day,Width (cm)\n2024-02-01,25.40\n,60.96\n"
    assert values(table, "--rules rules.toml --places Width=2")[1] == table


def test_a_version_2_rules_file_is_read(values):
    Path("rules.toml").write_text((FORMATS / "values-v2.toml").read_text("utf-8"))
    table = "Day,Member,State,Fee\n3/15/65,Y,NY,5\n3/16/05,N,ny,6 €\n,,NY,\n"
    assert values(table, "--rules rules.toml")[1].splitlines()[:3] == [
        "Day,Member,State,Fee (€)",
        "1965-03-15,true,NY,5",
        "2005-03-16,false,NY,6",
    ]


def test_the_apostrophe_can_be_turned_off(values):
    assert values(ORDERS, "--no-formula-guard")[1] == CLEAN.replace("'", "")


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ('[columns.Weight]\n\nunit = "kgg"', "line 3, columns.Weight.unit: Unknown unit 'kgg'"),
        ("places = 1\ndecimals = 2", "line 2, decimals: Unknown key 'decimals'. Did you mean"),
        ('\n[columns.Wieght]\nunit = "g"', "line 2, columns.Wieght: in.csv has no column"),
        ('[columns.Id]\nvocabulary = "no.csv"', "line 2, columns.Id.vocabulary: 'no.csv' does not"),
        ("kind = [1]", "line 1, kind: Unknown kind"),
        ("columns = 3", "line 1, columns: Write a table"),
        ("unit = kg", "line 1 is not valid TOML"),
    ],
)
def test_a_mistake_in_the_rules_is_reported_with_its_place(values, rules, message):
    Path("rules.toml").write_text(rules)
    status, table, report = values(ORDERS, "--rules rules.toml")
    assert (status, table) == (1, "")
    assert f"rules.toml, {message}" in report


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-o in.csv --overwrite", "is an input"),
        ("--edits in.csv --overwrite", "is an input"),
        ("-o out.csv --edits out.csv", "both"),
        ("-o out.doc", "Cannot tell a format"),
        ("-o out.csv --edits edits.jsonl --strict", "'Shipped': it is ambiguous"),
        ("--places two", "whole number"),
        ("--vocabulary in.csv", "COLUMN=in.csv"),
        ("--totals yes", "auto, drop, keep"),
    ],
)
def test_a_refused_run_writes_nothing(values, options, message):
    status, table, report = values(ORDERS, options)
    assert (status, table) == (1, "")
    assert message in report
    assert [path.name for path in Path().iterdir()] == ["in.csv"]
    assert Path("in.csv").read_text("utf-8") == ORDERS


def test_python_does_not_replace_an_input_either(tmp_path):
    path = tmp_path / "in.csv"
    path.write_text("a\n1\n")
    with pytest.raises(FileError, match="is an input"):
        normalize_table(path, path, overwrite=True)


def test_python_takes_a_layout_as_the_command_does(tmp_path):
    (tmp_path / "in.csv").write_bytes("miasto;masa\nŁódź;1,5 kg\n".encode("cp1250"))
    normalize_table(tmp_path / "in.csv", tmp_path / "out.csv", layout=Layout(encoding="cp1250"))
    assert (tmp_path / "out.csv").read_text("utf-8") == "miasto,masa (kg)\nŁódź,1.5\n"


@pytest.mark.parametrize("end", ["Total,30,USD\n", "Total,30,\nSource: the ledger,,\n"])
def test_totals_that_cannot_be_set_aside_are_reported(values, end):
    table = f"item,price,currency\na,10,USD\nb,20,USD\n{end}"
    _, written, report = values(table)
    assert written == table
    assert "Row 4 may hold totals" in report


def test_the_century_is_an_option(values):
    assert values("born\n15/03/55\n", "--first-year born=1925")[1] == "born\n1955-03-15\n"
