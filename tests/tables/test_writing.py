"""What is written, as other programs read it."""

import csv
import datetime
import decimal
import gzip
import json
import random
import subprocess
import sys

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from normkit.errors import FileError
from normkit.tables import limits
from normkit.tables.cells import cell_text
from normkit.tables.reading import read_table
from normkit.tables.writing import check_output, write_table

FORMATS = ["csv", "tsv", "tsv.gz", "jsonl", "xlsx", "parquet"]


def convert(path, suffix):
    table, output = read_table(path), path.with_name(f"out.{suffix}")
    write_table(output, table.columns, table, source=table)
    return output


def read_by_others(path):
    if path.suffix == ".xlsx":
        return [list(row) for row in openpyxl.load_workbook(path).active.values]
    if path.suffix == ".parquet":
        records = pq.ParquetFile(path).read().to_pylist()
    else:
        opener = gzip.open if path.suffix == ".gz" else open
        with opener(path, "rt", encoding="utf-8", newline="") as file:
            if path.suffix != ".jsonl":
                return list(csv.reader(file, "excel-tab" if ".tsv" in path.suffixes else "excel"))
            records = [json.loads(line) for line in file]
    return [list(records[0]), *(list(record.values()) for record in records)]


@pytest.mark.slow
@pytest.mark.parametrize("suffix", FORMATS)
def test_any_text_comes_back_unchanged(tmp_path, suffix):
    generator, pieces = random.Random(0), [*",;|\"\t\n '\\é日😀\u2028", "007", "NA", '""']
    for trial in range(3 if suffix == "xlsx" else 30):
        rows = [
            ["".join(generator.choices(pieces, k=generator.randint(1, 4))) for _ in "ab"] + ["x"]
            for _ in range(20)
        ]
        write_table(path := tmp_path / f"{trial}.{suffix}", ["a", "b", "c"], rows)
        assert read_by_others(path) == [["a", "b", "c"], *rows]
        assert list(read_table(path, expected=[["a"]], notify=lambda _: None)) == rows


@pytest.mark.parametrize("suffix", ["csv", "tsv", "xlsx"])
def test_no_text_becomes_a_formula_and_numbers_stay(tmp_path, suffix):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " =1", '"=1"', "-5+cmd|' /C calc'!A0"]
    harmless = ["-5", "+3.2", "-1.234,50", "-1e-5", "-12%", "-", "a=b", "#N/A"]
    write_table(path := tmp_path / f"a.{suffix}", ["=a"], [[text] for text in formulas + harmless])
    mark = "" if suffix == "xlsx" else "'"
    expected = [mark + text for text in ["=a", *formulas]] + harmless
    assert [text for (text,) in read_by_others(path)] == expected
    if suffix == "xlsx":
        assert {cell.data_type for cell in openpyxl.load_workbook(path).active["A"]} == {"s"}


@pytest.mark.parametrize("suffix", ["csv", "tsv"])
def test_our_readers_undo_the_apostrophe(tmp_path, suffix):
    generator = random.Random(0)
    rows = [["".join(generator.choices("'=-@ 1a", k=3)), "x"] for _ in range(300)]
    write_table(path := tmp_path / f"a.{suffix}", ["=a", "b"], rows)
    table = read_table(path)
    assert (table.columns[0].name, list(table)) == ("=a", rows)
    assert convert(path, suffix).read_bytes() == path.read_bytes()
    write_table(path, ["=a", "b"], rows, overwrite=True, formula_guard=False)
    assert read_by_others(path) == [["=a", "b"], *rows]


def test_a_tsv_without_quoting_stays_without(tmp_path):
    (path := tmp_path / "a.tsv").write_text('a\tb\n"x" y\t5" nail\n')
    assert convert(path, "tsv").read_text() == path.read_text()


def test_a_sheet_keeps_its_types_and_number_formats(tmp_path):
    book, noon = openpyxl.Workbook(), datetime.datetime(2024, 1, 31, 12)
    for row in (["code", "share", "when", "mixed", "mixed"], [7, 0.25, noon, 1, True]):
        book.active.append(row)
    book.active.append([8, 1, noon.date(), "x", False])
    book.active["A2"].number_format, book.active["B2"].number_format = "000", "0%"
    book.save(path := tmp_path / "a.xlsx")

    def cells(path):
        return [
            [(c.value, c.number_format) for c in r] for r in openpyxl.load_workbook(path).active
        ]

    assert cells(convert(path, "xlsx")) == cells(path)
    assert read_by_others(convert(path, "parquet")) == [
        ["code", "share", "when", "mixed", "mixed_5"],
        ["007", 0.25, noon, "1", True],
        ["8", 1.0, noon.replace(hour=0), "x", False],
    ]


def test_parquet_keeps_its_schema_and_other_formats_lose_no_digit(tmp_path):
    moment = datetime.datetime(2024, 1, 31, tzinfo=datetime.UTC)
    table = pa.table(
        {
            "long": [2**60, None],
            "price": pa.array([decimal.Decimal("1.10"), None], pa.decimal128(5, 2)),
            "moment": [moment, None],
            "tags": [["a", "b"], None],
            "ratio": pa.array([float("inf"), None], pa.float32()),
            "kind": pa.array(["x\x01_x0001_", None]).dictionary_encode(),
        }
    )
    pq.write_table(table, path := tmp_path / "a.parquet")
    assert pq.ParquetFile(convert(path, "parquet")).read() == pq.ParquetFile(path).read()
    texts = [str(2**60), "1.10", moment.isoformat(), '["a", "b"]', "inf", "x\x01_x0001_"]
    assert read_by_others(convert(path, "csv"))[1:] == [texts, [""] * 6]
    assert read_by_others(convert(path, "jsonl"))[1] == [2**60, *texts[1:3], ["a", "b"], *texts[4:]]
    (row,) = read_table(convert(path, "xlsx"))
    assert list(map(cell_text, row)) == [texts[0], "1.1", *texts[2:]]


def test_xlsx_refuses_what_it_has_no_room_for(tmp_path, monkeypatch):
    (path := tmp_path / "a.csv").write_text("a\n" + "x" * 32_768)
    with pytest.raises(FileError, match=r"32,768 characters.*32,767"):
        check_output(tmp_path / "b.xlsx", source=read_table(path))
    with pytest.raises(FileError, match="32,768 characters"):
        write_table(tmp_path / "b.xlsx", ["a"], read_table(path))
    monkeypatch.setattr(limits, "XLSX_ROWS", 3)
    with pytest.raises(FileError, match="4 rows"):
        write_table(tmp_path / "b.xlsx", ["a"], [["x"]] * 3)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_failure_midway_keeps_the_old_file(tmp_path, suffix):
    def rows():
        yield from [["x"]] * 200
        raise KeyboardInterrupt

    (path := tmp_path / f"a.{suffix}").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_table(path, ["a"], rows(), overwrite=True)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_a_killed_process_leaves_nothing(tmp_path, monkeypatch, suffix):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    script = """if True:
        import os, signal, sys
        from normkit.tables.writing import write_table

        def rows():
            yield from [["x" * 100]] * 1000
            os.kill(os.getpid(), signal.SIGKILL)

        write_table(sys.argv[1], ["a"], rows())
    """
    command = [sys.executable, "-c", script, tmp_path / f"a.{suffix}"]
    assert subprocess.run(command).returncode == -9
    assert list(tmp_path.iterdir()) == []


@pytest.mark.skipif(sys.platform == "win32", reason="needs links and POSIX permissions")
def test_overwriting_spares_inputs_and_keeps_permissions(tmp_path):
    (path := tmp_path / "a.csv").touch(0o600)
    (tmp_path / "link.csv").symlink_to(path)
    with pytest.raises(FileError, match="is an input"):
        check_output(tmp_path / "link.csv", overwrite=True, inputs=[path])
    with pytest.raises(FileError, match="--overwrite"):
        write_table(path, ["a"], [])
    write_table(path, ["a"], [], overwrite=True)
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("a\n", 0o600)
