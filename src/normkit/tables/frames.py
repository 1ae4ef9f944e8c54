"""A pandas or Polars frame as a table, and a table as such a frame. Neither library is required."""

import datetime
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from normkit.errors import OptionError
from normkit.tables.cells import Column, Row, distinct_names, shortest_floats, typed_cell
from normkit.tables.layout import NumberedRow, Source
from normkit.tables.table import TableFile


class _Pandas:
    def __init__(self, frame: Any) -> None:
        self._pandas, self._frame = sys.modules["pandas"], frame
        self.series = [frame.iloc[:, index] for index in range(frame.shape[1])]

    def cells(self, series: Any) -> list[Any]:
        dtype = getattr(series.dtype, "numpy_dtype", series.dtype)  # under a nullable one
        if str(dtype) in ("float16", "float32"):
            cells = shortest_floats(series.to_numpy(dtype, na_value=float("nan")))
        else:  # a column of objects may hold NumPy's numbers and arrays
            cells = [cell.tolist() if hasattr(cell, "tolist") else cell for cell in series.tolist()]
        missing = series.isna().tolist()
        return [
            None if is_missing else cell for cell, is_missing in zip(cells, missing, strict=True)
        ]

    def new_series(self, values: list[Any], kind: Any) -> Any:
        dtypes = {int: "Int64", float: "float64", bool: "boolean"}
        dtypes |= dict.fromkeys([datetime.date, datetime.datetime], "datetime64[us]")
        return self._pandas.Series(values, dtype=dtypes.get(kind))

    def new_frame(self, columns: Sequence[Column], series: Sequence[Any]) -> Any:
        old = self._frame
        numbered = {index: each.reset_index(drop=True) for index, each in enumerate(series)}
        new = self._pandas.DataFrame(numbered)
        labels = {str(label): label for label in old.columns}  # they may be numbers or tuples
        new.columns = [labels.get(column.name, column.name) for column in columns]
        if list(new.columns) == list(old.columns):
            new.columns = old.columns
        if len(new) <= len(old):
            new.index = old.index[: len(new)]
        new.attrs = old.attrs
        return new


class _Polars:
    def __init__(self, frame: Any) -> None:
        self._polars, self.series = sys.modules["polars"], frame.get_columns()

    def cells(self, series: Any) -> list[Any]:
        if series.dtype == self._polars.Float32:  # by way of its shortest digits
            series = series.cast(str).cast(float)
        return series.to_list()

    def new_series(self, values: list[Any], kind: Any) -> Any:
        return self._polars.Series(values=values, dtype=kind)

    def new_frame(self, columns: Sequence[Column], series: Sequence[Any]) -> Any:
        return self._polars.DataFrame(dict(zip(distinct_names(columns), series, strict=True)))


def is_frame(value: object) -> bool:
    """Whether this is a pandas or Polars DataFrame."""
    return _library_of(value) is not None


def read_frame(frame: Any) -> TableFile:
    """Return a frame's table, without pandas' index. Its rows are numbered from 1."""
    adapter = _adapter(frame)
    cells = [adapter.cells(series) for series in adapter.series]

    def rows() -> Iterator[NumberedRow]:
        return enumerate(map(list, zip(*cells, strict=True)), 1)

    columns = [Column(str(label)) for label in frame.columns]
    return TableFile(Source("the frame", "row", rows, columns, typed=True))


def write_frame(
    frame: Any, table: TableFile, columns: Sequence[Column], rows: Iterable[Row]
) -> Any:
    """Return a new frame of the same library as ``frame``, which is left as it was.

    Args:
        frame: What ``table`` was read from. The result keeps its index.
        table: Those of its columns whose cells are unchanged keep their dtype.
        columns: Of the result.
        rows: In the order of the table's. The last may be left out.
    """
    adapter, rows = _adapter(frame), list(rows)
    old_rows = list(table)[: len(rows)]
    places = {id(column): index for index, column in enumerate(table.columns)}
    series = []
    for index, column in enumerate(columns):
        cells, place = [row[index] for row in rows], places.get(id(column))
        if place is not None and cells == [row[place] for row in old_rows]:
            series.append(adapter.series[place].head(len(rows)))
        else:
            values = [typed_cell(cell, column.type) for cell in cells]
            series.append(adapter.new_series(values, column.type))
    return adapter.new_frame(columns, series)


def _library_of(value: object) -> type[_Pandas | _Polars] | None:
    for name, adapter in (("pandas", _Pandas), ("polars", _Polars)):
        if isinstance(value, getattr(sys.modules.get(name), "DataFrame", ())):
            return adapter
    return None


def _adapter(frame: Any) -> _Pandas | _Polars:
    if (adapter := _library_of(frame)) is None:
        raise OptionError(f"Give a pandas or Polars DataFrame, not a {type(frame).__name__}.")
    return adapter(frame)
