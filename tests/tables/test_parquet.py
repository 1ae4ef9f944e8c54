"""A Parquet column that is not changed comes out as it went in."""

import dataclasses
import decimal
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from normkit.tables import parquet
from normkit.tables.cells import Column, cell_text
from normkit.tables.reading import read_table
from normkit.tables.writing import write_table
from normkit.text.values import normalize_table

NOON = 1_706_702_400 * 10**9  # of 31 January 2024, in nanoseconds
CASES = [
    (19.99, pa.float32(), "19.99"),
    (-np.inf, pa.float32(), "-inf"),
    (3.4e38, pa.float32(), "3.4e+38"),
    (np.float16(0.1), pa.float16(), "0.1"),
    ([0.1, None], pa.list_(pa.float32()), "[0.1, null]"),
    ([0.1, 0.7], pa.large_list(pa.float32()), "[0.1, 0.7]"),
    ({"x": 0.1}, pa.struct([("x", pa.float32())]), '{"x": 0.1}'),
    ([("x", 0.1)], pa.map_(pa.string(), pa.float32()), '[["x", 0.1]]'),
    (decimal.Decimal(0), pa.decimal128(38, 18), "0.000000000000000000"),
    (NOON, pa.timestamp("ns"), "2024-01-31T12:00:00"),
    (NOON + 1, pa.timestamp("ns", "+01:00"), "2024-01-31T13:00:00.000000001+01:00"),
    ([-1], pa.list_(pa.timestamp("ns")), '["1969-12-31T23:59:59.999999999"]'),
    (1001, pa.time64("ns"), "00:00:00.000001001"),
    (10**9 + 1, pa.duration("ns"), "0:00:01.000000001"),
    (-1, pa.duration("ns"), "-0:00:00.000000001"),
    (2**64 - 1, pa.uint64(), "18446744073709551615"),
]


@pytest.mark.parametrize(("value", "kind", "text"), CASES, ids=[str(case[1]) for case in CASES])
def test_a_cell_reads_as_it_was_written(tmp_path, monkeypatch, value, kind, text):
    written = pa.table({"a": pa.array([None, value], kind)})
    pq.write_table(written, tmp_path / "in.parquet")
    monkeypatch.setitem(sys.modules, "pandas", None)
    table = read_table(tmp_path / "in.parquet")
    assert [cell_text(cell) for (cell,) in table] == ["", text]
    write_table(tmp_path / "out.parquet", table.columns, table, source=table)
    assert pq.ParquetFile(tmp_path / "out.parquet").read() == written
    if not pa.types.is_nested(kind):  # the cells alone hold every digit
        write_table(tmp_path / "cells.parquet", table.columns, table)
        assert pq.ParquetFile(tmp_path / "cells.parquet").read() == written


def test_normalizing_one_column_leaves_the_others(tmp_path):
    columns = {
        f"c{i}": pa.array([value, None, value], kind) for i, (value, kind, _) in enumerate(CASES)
    }
    columns["mixed"] = pa.array([NOON, NOON + 1, None], pa.timestamp("ns"))
    columns["zoned"] = pa.array([NOON, 0, None], pa.timestamp("ns", "Europe/Paris"))
    columns["flag"], columns["blob"] = [True, False, None], [b"\xff", b"", None]
    pq.write_table(
        written := pa.table({"pay": ["1,200.5", "3", "4"], **columns}), tmp_path / "in.parquet"
    )
    normalize_table(tmp_path / "in.parquet", tmp_path / "out.parquet", progress=False)
    result = pq.ParquetFile(tmp_path / "out.parquet").read()
    assert result["pay"].to_pylist() == [1200.5, 3, 4]
    assert [name for name in columns if result[name] != written[name]] == []


@pytest.fixture
def frame(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_READ_ROWS", 3)
    monkeypatch.setattr(parquet, "_GROUP_ROWS", 2)
    sizes = pd.CategoricalDtype(["small", "medium", "large"], ordered=True)
    frame = pd.DataFrame(
        {
            "count": pd.array([1, None, 3, 2**60, 5], "Int64"),
            "size": pd.Series(["large", "small", None, "large", "small"], dtype=sizes),
            "month": pd.period_range("2024-01", periods=5, freq="M"),
            "pay": list("12345"),
        }
    ).set_axis(pd.Index(list("vwxyz"), name="key"))
    frame.to_parquet(tmp_path / "in.parquet")
    return frame


def test_pandas_gets_its_index_and_dtypes_back(tmp_path, frame):
    table = read_table(tmp_path / "in.parquet")
    columns = [*table.columns, Column("new", float)]
    columns[3] = dataclasses.replace(columns[3], type=int)
    rows = [[*row[:3], int(row[3]), row[4], 0.5] for row in table][:4]
    write_table(tmp_path / "out.parquet", columns, rows, source=table)
    expected = frame.assign(pay=range(1, 6), new=0.5)[:4]
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "out.parquet"), expected)


def test_rows_in_another_order_are_not_taken_from_the_source(tmp_path, frame):
    table = read_table(tmp_path / "in.parquet")
    write_table(tmp_path / "out.parquet", table.columns, list(table)[::-1], source=table)
    assert list(read_table(tmp_path / "out.parquet")) == list(table)[::-1]


def test_metadata_is_kept_unless_it_describes_the_old_columns(tmp_path):
    field = pa.field("a", pa.int8(), nullable=False, metadata={"unit": "kg"})
    metadata = {"owner": "us", "org.apache.spark.sql.parquet.row.metadata": "{}"}
    pq.write_table(pa.table([[1]], schema=pa.schema([field], metadata)), tmp_path / "in.parquet")
    table = read_table(tmp_path / "in.parquet")
    write_table(tmp_path / "out.parquet", [*table.columns, "b"], [[1, "x"]], source=table)
    schema = pq.read_schema(tmp_path / "out.parquet")
    assert schema.metadata == {b"owner": b"us"}
    assert schema.field("a").equals(field, check_metadata=True)
