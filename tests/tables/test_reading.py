"""A table, however it was saved."""

import csv
import datetime
import gzip
import io
import os
import random
import sys
import threading
import zipfile

import openpyxl
import pytest

from normkit.errors import NormkitError
from normkit.tables import Layout, limits
from normkit.tables.cells import cell_text
from normkit.tables.reading import read_table

TABLE = [["id", "job title"], ["007", "Café cook"], ["NA", 'nurse, "senior"'], ["9", ""]]


def saved(rows=TABLE, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return book


def rezipped(book, old, new):
    """Return a workbook's bytes, with a change in its XML that openpyxl cannot make."""
    before, after = io.BytesIO(), io.BytesIO()
    book.save(before)
    with zipfile.ZipFile(before) as source, zipfile.ZipFile(after, "w", zipfile.ZIP_DEFLATED) as to:
        for name in source.namelist():
            to.writestr(name, source.read(name).replace(old, new))
    return after.getvalue()


@pytest.fixture
def read(tmp_path):
    """Save some content and read it: the header and rows as text. ``read.notices`` has the rest."""

    def run(content, name="jobs.csv", expected=(), **layout):
        path = tmp_path / name
        if isinstance(content, openpyxl.Workbook):
            content.save(path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        run.notices = []
        table = read_table(path, Layout(**layout), expected=expected, notify=run.notices.append)
        rows = [[cell_text(cell) for cell in row] for row in table]
        assert len(rows) == len(table)
        return [[column.name for column in table.columns], *rows]

    return run


SAVED = {
    "semicolons.csv": saved(delimiter=";"),
    "pipes.csv": saved(delimiter="|"),
    "tabs.csv": saved(delimiter="\t"),
    "quoted.tsv": saved(delimiter="\t", quoting=csv.QUOTE_ALL),
    "bare.tsv": "".join("\t".join(row) + "\n" for row in TABLE),
    "unicode.txt": saved(delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "marked.CSV": saved(quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
    "mac.csv": saved(lineterminator="\r"),
    "dos.csv": saved() + "\x1a",
    "declared.csv": "sep=:\n" + saved(delimiter=":"),
    "packed.csv.gz": gzip.compress(saved().encode(), mtime=0),
    "spaced.csv": 'id, job title\n007, Café cook\nNA, "nurse, ""senior"""\n9, \n',
    "blanks.csv": saved([[], *TABLE, ["", " "], []]),
    "margins.csv": saved([["", *row, ""] for row in TABLE]),
    "short.csv": saved([*TABLE[:3], ["9"]]),
    "misnamed.xls": saved(delimiter="\t"),
    "records.jsonl": (
        '{"id": "007", "job title": "Caf\\u00e9 cook"}\n\n'
        '{"job title": "nurse, \\"senior\\"", "id": "NA"}\n{"id": 9}'
    ),
    "book.xlsx": workbook(jobs=TABLE, empty=[]),
    "offset.xlsx": workbook(jobs=[[], [], *([None, *row] for row in TABLE)]),
}


@pytest.mark.parametrize("name", SAVED)
def test_the_same_table_however_it_was_saved(read, name):
    assert read(SAVED[name], name) == TABLE
    assert read.notices == []


@pytest.mark.parametrize(
    ("above", "expected"),
    [
        ([["Staff, 2024"], []], ()),
        ([["Staff", ""]], ()),
        ([["# Exported: today"], ["# By: us"]], ()),
        ([["Exported", "today"]], [["Job_Title"]]),
        ([["Job title"], []], [["job title"]]),
    ],
)
def test_text_above_the_header_is_left_out_with_a_notice(read, above, expected):
    for content, name in (
        (saved(above + TABLE, delimiter=";"), "jobs.csv"),
        (workbook(jobs=above + TABLE), "jobs.xlsx"),
    ):
        assert read(content, name, expected) == TABLE
        (notice,) = read.notices
        assert f" {len(above) + 1}. The text above" in notice


@pytest.mark.parametrize(
    ("content", "name", "table"),
    [
        ("a\nb, c\n\nd\n\n", "one.csv", [["a"], ["b, c"], [""], ["d"]]),
        ('a\n"b, c"\n""\n', "one.csv", [["a"], ["b, c"], [""]]),
        ('a, b\n\n"c\n \n', "lines.txt", [["text"], ["a, b"], [""], ['"c']]),
        ('"a"\n{"text": null}\n', "bare.jsonl", [["text"], ["a"], [""]]),
        (",a\n0,b\n", "pandas.csv", [["", "a"], ["0", "b"]]),
        ("a,b,\n1,2,3\n", "unnamed.csv", [["a", "b", ""], ["1", "2", "3"]]),
        ("a;b\n1,5;2,5\n3,5;4,5\n", "decimals.csv", [["a", "b"], ["1,5", "2,5"], ["3,5", "4,5"]]),
        ('a\tb\n1\t"x\n2\ty"\n', "stray.tsv", [["a", "b"], ["1", '"x'], ["2", 'y"']]),
        ('a\tb\n"x\ty"\n', "stray.tsv", [["a", "b"], ['"x', 'y"']]),
        ('a\tb\n"x"\t5" nail\n', "stray.tsv", [["a", "b"], ['"x"', '5" nail']]),
        ('a\tb\n1\t"x" y\n', "stray.tsv", [["a", "b"], ["1", '"x" y']]),
        ('a\tb\n1\t"x\ny"\n', "excel.tsv", [["a", "b"], ["1", "x\ny"]]),
        ("a,,,d\nw,x,y,z\ns,t,u,v\n", "gaps.csv", [["a", "", "", "d"], list("wxyz"), list("stuv")]),
        ("a,b\n1,x\0\n", "padded.csv", [["a", "b"], ["1", "x\0"]]),
    ],
    ids=range(14),
)
def test_odd_shapes(read, content, name, table):
    assert read(content, name) == table


@pytest.mark.parametrize(
    ("content", "table", "notice"),
    [
        ("a,b\n1,x\n2,y,z\n", [["a", "b", ""], ["1", "x", ""], ["2", "y", "z"]], "3 has more"),
        ("Who,,,Pay\na,b,c,d\nx,y,z,1\n", [list("abcd"), list("xyz1")], "line 2. The text above"),
        ("a,b\n1,x\n\n, \n2,y\n", [["a", "b"], ["1", "x"], ["2", "y"]], "left out: 2."),
        ('a,b\n1,"x\n2,y"\n', [["a", "b"], ["1", "x\n2,y"]], "2 opens a quote"),
    ],
)
def test_a_suspect_row_is_reported(read, content, table, notice):
    assert read(content) == table
    assert [notice in message for message in read.notices] == [True]


def test_the_encoding_is_checked_to_the_last_byte(read, monkeypatch):
    monkeypatch.setattr("normkit.tables.text._CHUNK", 63)
    rows = [["a", "b"], *[["1", "plain"]] * 3000, ["2", "café"]]
    with pytest.raises(NormkitError, match="line 3,002 is not UTF-8"):
        read(saved(rows).encode("cp1252"))
    rows[1:] = [["é", "€€"]] * 100  # characters that straddle chunks
    assert (read(saved(rows)), read.notices) == (rows, [])


@pytest.mark.parametrize(
    ("content", "cause", "layout", "table"),
    [
        ("a,b;c\n1,2;3\n", "--separator", {"separator": ";"}, [["a,b", "c"], ["1,2", "3"]]),
        ('a,b\n1,"x\n', "line 2.*--no-quotes", {"quotes": False}, [["a", "b"], ["1", '"x']]),
        ("id\nшлюз".encode("cp1251"), "--encoding", {"encoding": "cp1251"}, [["id"], ["шлюз"]]),
        ("a\nb".encode("utf-16-le"), "--encoding", {"encoding": "utf-16-le"}, [["a"], ["b"]]),
        (workbook(a=TABLE, b=TABLE[:2]), "'a', 'b'.*--sheet", {"sheet": "B"}, TABLE[:2]),
        (workbook(a=TABLE, b=TABLE[:2]), "--sheet", {"sheet": "2"}, TABLE[:2]),
    ],
    ids=range(6),
)
def test_an_ambiguous_file_names_the_option_that_settles_it(read, content, cause, layout, table):
    with pytest.raises(NormkitError, match=cause):
        read(content)
    assert read(content, **layout) == table


def test_the_header_can_be_placed_or_denied(read):
    assert read("a,b\nc,d\n1,2\n", header_row=2) == [["c", "d"], ["1", "2"]]
    assert read("1,2\n", header_row=0) == [["column_1", "column_2"], ["1", "2"]]


@pytest.mark.parametrize(
    ("content", "name", "cause"),
    [
        (b"", "a.xlsx", "is empty"),
        (",,\n,,\n", "a.csv", "is empty"),
        (workbook(a=[]), "a.xlsx", "is empty"),
        (random.Random(0).randbytes(999), "a.csv", "binary"),
        ("<!DOCTYPE html>\n<p>Sign in", "a.csv", "web page"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1", "a.xls", "save it as xlsx"),
        (b"PK\x03\x04 and no more", "a.xlsx", "as an xlsx workbook"),
        (rezipped(workbook(a=TABLE), b"</sheetData>", b""), "a.xlsx", "as an xlsx workbook"),
        (b"PAR1\x15 and no more", "a.parquet", "as Parquet"),
        (gzip.compress(saved().encode())[:-9], "a.csv.gz", "damaged gzip"),
        ('{"a": 1}\n{"a": \n', "a.jsonl", "line 2 is not a JSON object"),
        ('[{"a": 1}]', "a.json", "array"),
        ('{"a": "\\ud83d"}', "a.jsonl", "line 1"),
        ("[" * 9999, "a.jsonl", "line 1"),
        ("a,b\n1," + "x" * 1_000_001, "a.csv", "line 2.*limit of 1,000,000"),
        ("a\n" + "x" * 1_000_001, "a.txt", "line 2.*limit of 1,000,000"),
        ("a," * 20_000, "a.csv", "16,384 columns"),
    ],
    ids=range(17),
)
def test_a_file_that_cannot_be_read_names_the_cause(read, content, name, cause):
    with pytest.raises(NormkitError, match=f"{name}.*{cause}"):
        read(content, name)


@pytest.mark.slow
def test_bombs_and_endless_lines_are_refused(read, monkeypatch):
    monkeypatch.setattr(limits, "_UNPACKED_BYTES", 1 << 20)
    monkeypatch.setattr(limits, "LINE_CHARACTERS", 1000)
    book = rezipped(workbook(a=TABLE), b"<sheetData>", b"<sheetData>" + b" " * 3_000_000)
    for content in (gzip.compress(b"a\n" * 1_000_000), book):
        with pytest.raises(NormkitError, match="200 times its size"):
            read(content)
    with pytest.raises(NormkitError, match="line 2 is longer than the limit"):
        read("a\n" + "x," * 501)
    monkeypatch.setattr(limits, "XLSX_ROWS", 1000)
    with pytest.raises(NormkitError, match="rows past Excel's limit"):
        read(rezipped(workbook(a=TABLE), b'r="4"', b'r="2000000000"'))


def test_a_sheets_cells_read_as_it_shows_them(read):
    day = datetime.datetime(2024, 1, 31)
    book = workbook(a=[list("abcdefg"), [7, 123456, 2.5, day.date(), day, True, "a_x000D_b"]])
    book["a"]["A2"].number_format, book["a"]["B2"].number_format = "000", r"00\-00"
    assert read(book)[1] == [
        *("007", "1234-56", "2.5", "2024-01-31", "2024-01-31T00:00:00", "true", "a\rb")
    ]


def test_a_formula_gives_its_saved_result_or_else_its_text(read):
    book = workbook(a=[["a", "b"], [1, 2], ["=A2+B2", 4]])
    assert read(book)[2] == ["=A2+B2", "4"]
    assert "without saved results" in read.notices[0]
    assert read(rezipped(book, b"</f>", b"</f><v>3</v>"))[2] == ["3", "4"]
    assert read.notices == []


def test_the_sheet_with_the_expected_columns_is_chosen(read):
    book = workbook(notes=[["About"], ["this"]], jobs=TABLE, hidden=TABLE)
    book["hidden"].sheet_state = "hidden"
    assert read(book, expected=[["ID"]]) == TABLE
    assert "'jobs' was read" in read.notices[0]


def test_columns_are_found_in_any_case_or_by_number(tmp_path):
    (tmp_path / "a.csv").write_text("Job Title ,code,CODE,x,x\n1,2,3,4,5\n")
    table = read_table(tmp_path / "a.csv")
    assert [table.index(name) for name in ("job_title", "code", "CODE", "5")] == [0, 1, 2, 4]
    with pytest.raises(NormkitError, match="2 columns named 'x': numbers 4 and 5"):
        table.index("x")
    with pytest.raises(NormkitError, match="Did you mean 'Job Title '"):
        table.index("jobtitel")


@pytest.mark.skipif(sys.platform == "win32", reason="needs named pipes")
def test_a_pipe_can_be_read_twice(tmp_path):
    os.mkfifo(pipe := tmp_path / "a.csv")
    threading.Thread(target=pipe.write_bytes, args=[saved().encode()], daemon=True).start()
    table = read_table(pipe)
    assert list(table) == list(table) == TABLE[1:]


def test_a_missing_library_names_its_extra(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(NormkitError, match=r"openpyxl\. Install the tables extra .*pip install"):
        read(b"PK\x03\x04", "a.xlsx")


@pytest.mark.parametrize("cell", ["1,5", "-1.234,5 €", "$1,200,000", "1,5-2,5 kg", "EUR 2,50"])
def test_one_column_of_numbers_is_not_cut_at_their_commas(tmp_path, cell):
    (path := tmp_path / "prices.csv").write_text(f"price\n{cell}\n{cell}\n", "utf-8")
    notices = []
    table = read_table(path, notify=notices.append)
    assert ([column.name for column in table.columns], list(table)) == (["price"], [[cell]] * 2)
    assert notices == [f"{path} was read as one column, whose commas belong to numbers."]


@pytest.mark.parametrize("header", ["2023,2024", "1,2,3", "Q1,2024"])
def test_numbers_below_a_title_may_still_name_columns(tmp_path, header):
    (path := tmp_path / "sales.csv").write_text(f"Sales\n{header}\n{header}\n")
    table = read_table(path, notify=lambda _: None)
    assert [column.name for column in table.columns] == header.split(",")
