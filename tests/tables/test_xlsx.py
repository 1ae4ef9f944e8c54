"""A workbook reads as Excel shows it."""

import datetime
import subprocess
import sys
import zipfile

import openpyxl
import pytest
import xlsxwriter  # it shares strings and escapes them, as Excel does

from normkit.errors import FileError
from normkit.tables.cells import Formatted, cell_text, cell_value
from normkit.tables.reading import read_table
from normkit.tables.writing import write_table


@pytest.fixture
def book(tmp_path):
    return xlsxwriter.Workbook(tmp_path / "book.xlsx")


def add_sheet(book, rows, title=None):
    sheet = book.add_worksheet(title)
    for number, row in enumerate(rows):
        sheet.write_row(number, 0, row)
    return sheet


def read(book):
    """Return the header and the rows as text, and the notices."""
    if not book.fileclosed:
        book.close()
    notices = []
    table = read_table(book.filename, notify=notices.append)
    rows = [list(map(cell_text, row)) for row in table]
    return [[column.name for column in table.columns], *rows], "\n".join(notices)


@pytest.mark.parametrize(
    ("number", "number_format", "shown"),
    [
        (5, r"0\%", "5%"),
        (12.5, r"0\ \%", "12.5 %"),
        (5, '0.0"%"', "5%"),
        (5, '0" kg"', "5 kg"),
        (-1234.56, '#,##0.0" kg"', "-1234.56 kg"),
        (1e-7, 'General" m"', "0.0000001 m"),
        (-5, '0" kg";[Red]0" kg"', "-5 kg"),
        (-5, '0" kg";-0" kg"', "-5 kg"),
        (-5, '0.00" CR";0.00" DR"', "5 DR"),
        (9, '[$€-407]0"/h"', "€9/h"),
        (42, '"ID"0000', "ID0042"),
        (42.0, r"\A\-000", "A-042"),
        (8.4, "000.00", "008.40"),
        (12345678, r"000\-00\-0000", "012-34-5678"),
        (5551234, r"[<=9999999]###\-####;\(###\)\ ###\-####", "555-1234"),
        (2125551234, r"[<=9999999]###\-####;\(###\)\ ###\-####", "(212) 555-1234"),
        (2, '[=1]0" day";0" days"', "2 days"),
        (0, '"Yes";"Yes";"No"', "No"),
        (datetime.timedelta(hours=26, seconds=5), "[h]:mm:ss", "26:00:05"),
    ],
)
def test_a_format_that_adds_meaning_gives_text(number, number_format, shown):
    assert cell_text(Formatted(number, number_format)) == shown


@pytest.mark.parametrize(
    "number_format",
    [
        *("0.00", "#,##0", r"#\ ##0.00", "0.0%", "0.00E+00", "# ?/?", "@", ";;;", '0.0,,"M"'),
        *('"$"#,##0.00', r"#,##0.00\ [$€-407]", r"0_);[Red]\(0\)", '[>9]"High";"Low"'),
        '_("$"* #,##0_);_("$"* \\(#,##0\\);_("$"* "-"??_);_(@_)',
    ],
)
@pytest.mark.parametrize("number", [1234.5, -7])
def test_any_other_format_leaves_the_number(number, number_format):
    assert cell_value(Formatted(number, number_format)) == number


def test_each_row_of_a_merged_cell_has_its_value(book):
    sheet = add_sheet(book, [[], ["job", "name", "city"], ["", "Ann", "Rome"], ["", "Bo", ""]])
    sheet.write_row("A5", ["nurse", "Cy", "Oslo"])
    sheet.merge_range("A1:C1", "Staff")
    sheet.merge_range("A3:A4", "cook")
    sheet.merge_range("A6:A7", "clerk")  # one tall row
    table, notices = read(book)
    assert table == [
        ["job", "name", "city"],
        ["cook", "Ann", "Rome"],
        ["cook", "Bo", ""],
        ["nurse", "Cy", "Oslo"],
        ["clerk", "", ""],
    ]
    assert "merged cells" in notices


@pytest.mark.parametrize(
    ("value", "is_repeated"),
    [(120, False), (0.5, False), ("$1,200", False), ("5 kg", False), ("007", True), ("A1", True)],
)
def test_a_merged_amount_counts_once(book, value, is_repeated):
    sheet = add_sheet(book, [["name", "shared"], ["Ann"], ["Bo"]])
    sheet.merge_range("B2:B3", value)
    table, notices = read(book)
    assert table[1:] == [["Ann", str(value)], ["Bo", str(value) if is_repeated else ""]]
    assert ("first row alone" in notices) != is_repeated


@pytest.mark.parametrize(
    ("number_format", "shown"),
    [
        ('"ID"@', "ID7a"),
        (r"0;-0;0;@\ \k\g", "7a kg"),
        *[(plain, "7a") for plain in ("@", '0" kg"', '0"@"', "0;0;0;_(@_)", '"  "@', ";;;")],
    ],
)
def test_a_text_cell_has_the_literals_of_its_format(book, number_format, shown):
    add_sheet(book, [["code"]]).write("A2", "7a", book.add_format({"num_format": number_format}))
    assert read(book)[0] == [["code"], [shown]]


def test_a_header_of_two_levels_is_joined(book):
    sheet = add_sheet(book, [[], ["", "Q1", "Q2"], ["tea", 1, 2]])
    sheet.merge_range("A1:A2", "Item")
    sheet.merge_range("B1:D1", "Sales")
    assert read(book)[0] == [["Item", "Sales Q1", "Sales Q2"], ["tea", "1", "2"]]


def test_hidden_columns_stay_hidden(book, tmp_path):
    sheet = add_sheet(book, [["", "name", "pay", "bonus", "city"], ["", "Ann", 9, 1, "Rome"]])
    sheet.set_column("C:D", options={"hidden": True})
    sheet.set_row(1, options={"hidden": True})
    rows, notices = read(book)
    assert rows[1] == ["Ann", "9", "1", "Rome"]
    assert "hidden: 'pay', 'bonus'." in notices
    assert "Hidden rows" in notices
    table = read_table(book.filename, notify=lambda _: None)
    write_table(tmp_path / "out.xlsx", table.columns, table)
    dimensions = openpyxl.load_workbook(tmp_path / "out.xlsx").active.column_dimensions
    assert [dimensions[letter].hidden for letter in "ABCD"] == [False, True, True, False]


def rewrite(book, changes):
    book.close()
    with zipfile.ZipFile(book.filename) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    with zipfile.ZipFile(book.filename, "w") as archive:
        for name, xml in parts.items():
            for old, new in changes.items():
                xml = xml.replace(old, new)
            archive.writestr(name, xml)


def test_escapes_are_undone_once(book):
    add_sheet(book, [["text"], ["café"], ["😀"], ["_x00E9_"], ["ax005F_b"]])
    rewrite(book, {"é": "_x00E9_", "😀": "_xD83D__xDE00_"})
    assert read(book)[0] == [["text"], ["café"], ["😀"], ["_x00E9_"], ["ax005F_b"]]


def test_strict_ooxml_reads_like_any_workbook(book):
    add_sheet(book, [["id", "name"], [1, "cook"]])
    usual, strict = "schemas.openxmlformats.org/{}/2006/", "purl.oclc.org/ooxml/{}/"
    rewrite(book, {usual.format(p): strict.format(p) for p in ("spreadsheetml", "officeDocument")})
    assert read(book) == ([["id", "name"], ["1", "cook"]], "")


@pytest.mark.parametrize(
    ("title", "notes"),
    [
        ("Read me", [["Source", "HR"], ["Year", 2024]]),
        ("Lisez-moi", [["Personnel"], ["Ces chiffres viennent du service du personnel."]]),
    ],
)
def test_a_sheet_of_notes_is_passed_over(book, title, notes):
    add_sheet(book, notes, title)
    add_sheet(book, [["job"], ["cook"]], "Staff")
    table, notices = read(book)
    assert table == [["job"], ["cook"]]
    assert "'Staff' was read" in notices


def test_a_workbook_of_charts_is_refused(book):
    chart = book.add_chart({"type": "line"})
    chart.add_series({"values": "={1,2}"})
    book.add_chartsheet().set_chart(chart)
    with pytest.raises(FileError, match="no sheet of cells"):
        read(book)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on a file's size")
@pytest.mark.parametrize("rows", [1, 40, 5000])
def test_a_full_disk_gives_one_message(tmp_path, rows):
    script = f"""if True:
        import resource, sys
        from normkit.errors import FileError
        from normkit.tables.writing import write_table

        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
        try:
            write_table("out.xlsx", ["a"], ([str(row)] for row in range({rows})))
        except FileError as error:
            print(error)
    """
    command = [sys.executable, "-B", "-c", script]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (run.stdout[:37], run.stderr) == ("Cannot write out.xlsx: File too large", "")
    assert list(tmp_path.iterdir()) == []
