"""Normalizing the values of a file."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Literal, TypeAlias

from normkit._files import check_destination
from normkit.errors import FileError, OptionError, unknown
from normkit.report.terminal import Progress
from normkit.tables import Layout
from normkit.tables.delimited import write_delimited
from normkit.tables.jsonl import recording
from normkit.tables.layout import Notify
from normkit.tables.reading import read_table, suffix_of
from normkit.tables.table import TableFile
from normkit.tables.writing import check_output, write_table
from normkit.text.values.rewriting import Rewriting
from normkit.text.values.settings import Settings
from normkit.text.values.summary import Summary

File: TypeAlias = str | os.PathLike[str]

TOTALS = ("auto", "drop", "keep")


def normalize_table(
    table: File | TableFile,
    output: File | IO[bytes],
    *,
    defaults: Settings | None = None,
    columns: Mapping[str | int, Settings] | None = None,
    totals: Literal["auto", "drop", "keep"] = "auto",
    edits: File | None = None,
    strict: bool = False,
    layout: Layout | None = None,
    encoding: str | None = None,
    overwrite: bool = False,
    progress: bool = True,
    notify: Notify = warnings.warn,
) -> Summary:
    """Write a table again with normalized values, as ``normkit text values`` does.

    These are the steps on values of NormTab (Nahid and Rafiei 2024), and its totals row, as rules
    where the paper prompts a language model. It does not transpose a table or split a compound
    cell. Rows are streamed, once to decide on each column and once to rewrite it.

    Args:
        table: A CSV, TSV, xlsx, JSON Lines or Parquet file. The command passes it opened.
        output: A file, whose extension picks the format, or a binary stream for CSV.
        defaults: For every column. An order or a decimal mark yields to what a column's cells show.
        columns: Settings by a column's name, or by its number from 1.
        totals: ``"auto"`` sets last rows aside if they are seen to hold totals. ``"drop"`` sets
            aside the labelled last rows, or else the very last.
        edits: A file for every change, as JSON Lines.
        strict: Write nothing if a column is ambiguous.
        layout: How to read the file, where that cannot be worked out.
        encoding: Of a file that is not UTF-8.
        overwrite: Replace the outputs, unless one is the input.
        progress: Show the progress of long work on standard error.
        notify: Is told of each guess about the file.
    """
    if totals not in TOTALS:
        raise unknown("rule for totals", totals, TOTALS)
    defaults, columns = defaults or Settings(), columns or {}
    if not all(isinstance(settings, Settings) for settings in (defaults, *columns.values())):
        raise OptionError('Give settings as Settings(unit="kg"), from normkit.text.values.')
    if not isinstance(table, TableFile):
        names = [name for name in columns if isinstance(name, str) and not name.isdecimal()]
        table = read_table(table, layout, encoding=encoding, expected=[names], notify=notify)
    if table.plain_lines:
        notify(f"{table.name} was read as lines. If it has columns, pass --header-row 1.")
    inputs = [table.name, table.name.rpartition(", sheet ")[0] or table.name]
    path = Path(output) if isinstance(output, str | os.PathLike) else None
    if path:
        check_output(path, overwrite=overwrite, inputs=inputs, source=table)
    if edits is not None:
        check_destination(Path(edits), overwrite=overwrite, inputs=inputs)
        if path and path.resolve() == Path(edits).resolve():
            raise FileError(f"{path} cannot hold both the table and the edits. Name two files.")

    with Progress(len(table), visible=progress) as bar:
        rewriting = Rewriting(table, defaults, _by_index(table, columns), totals, bar)
        undecided = [column for column in rewriting.summary.columns if column.step.problem]
        if strict and undecided:
            reasons = "".join(f"\n{c.name[:60]!r}: {c.step.problem}" for c in undecided[:20])
            raise FileError(f"Nothing was written, as {table.name} has undecided columns:{reasons}")
        suffix = suffix_of(path) if path else ".csv"
        with recording(None if edits is None else Path(edits), overwrite=overwrite) as record:
            header, rows = rewriting.columns(suffix), rewriting.rows(suffix, record)
            if isinstance(output, str | os.PathLike):
                write_table(output, header, rows, overwrite=overwrite, source=table)
            else:
                write_delimited(output, header, rows, ",", quoted=True)
    return rewriting.summary


def _by_index(table: TableFile, columns: Mapping[str | int, Settings]) -> dict[int, Settings]:
    found: dict[int, Settings] = {}
    for name, settings in columns.items():
        numbered = isinstance(name, int) and 1 <= name <= len(table.columns)
        index = int(name) - 1 if numbered else table.index(str(name))
        if found.setdefault(index, settings) is not settings:
            raise OptionError(f"Column {table.columns[index].name!r} is given twice. Give it once.")
    return found
