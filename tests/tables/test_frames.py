"""A frame in, and a frame out."""

import dataclasses
import datetime

import numpy as np
import pandas as pd
import polars as pl
import polars.testing
import pytest

from normkit.errors import OptionError
from normkit.tables.cells import Column, cell_text
from normkit.tables.frames import is_frame, read_frame, write_frame

DAY = datetime.date(2024, 1, 31)


def changed(frame):
    """Parse the first column, add a column of dates, and leave out the last row."""
    table = read_frame(frame)
    first, *others = table.columns
    columns = [dataclasses.replace(first, type=int), *others, Column("day", datetime.date)]
    rows = [[row[0] and int(row[0]), *row[1:], DAY] for row in table]
    return write_frame(frame, table, columns, rows[:-1])


def test_pandas_keeps_its_index_labels_and_dtypes():
    frame = pd.DataFrame(
        {
            "pay": ["1", None, "3"],
            7: np.float32([19.99, np.nan, 1]),
            "mixed": [np.int64(1), "a", np.arange(2)],
            "size": pd.Categorical(["s", "l", None], ["s", "m", "l"], ordered=True),
            "when": pd.to_datetime([1, None, 3], utc=True),
            "share": pd.array([0.1, None, 1], "Float32"),
        }
    ).set_axis(["x", "x", "y"])
    before, rows = frame.copy(), [list(map(cell_text, row)) for row in read_frame(frame)]
    assert rows[0] == ["1", "19.99", "1", "s", "1970-01-01T00:00:00.000000001+00:00", "0.1"]
    assert rows[1] == ["", "", "a", "l", "", ""]
    expected = frame[:2].assign(pay=pd.array([1, None]), day=np.datetime64(DAY, "us"))
    pd.testing.assert_frame_equal(changed(frame), expected)
    pd.testing.assert_frame_equal(frame, before)


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame([[1, "a"]], columns=["x", "x"]),
        pd.DataFrame([[1, "a"]], columns=pd.MultiIndex.from_tuples([("x", 1), ("x", 2)])),
        pd.DataFrame({"x": pd.Series([], dtype="int8")}),
    ],
)
def test_an_unchanged_frame_comes_back_equal(frame):
    table = read_frame(frame)
    pd.testing.assert_frame_equal(write_frame(frame, table, table.columns, table), frame)


def test_polars_keeps_its_dtypes():
    frame = pl.DataFrame(
        {"pay": ["1", None, "3"], "price": [19.99, float("nan"), None], "size": ["s", "l", None]},
        {"pay": pl.String, "price": pl.Float32, "size": pl.Enum(["s", "m", "l"])},
    )
    assert next(iter(read_frame(frame))) == ["1", 19.99, "s"]
    expected = frame[:2].with_columns(pl.col("pay").cast(pl.Int64), day=DAY)
    polars.testing.assert_frame_equal(changed(frame), expected)


def test_anything_else_is_refused():
    assert not is_frame("staff.csv")
    with pytest.raises(OptionError, match="DataFrame, not a LazyFrame"):
        read_frame(pl.LazyFrame({"a": [1]}))
