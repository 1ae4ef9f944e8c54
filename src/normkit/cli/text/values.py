"""``normkit text values``."""

from pathlib import Path
from typing import Annotated, Any

import typer

from normkit.cli.options import (
    Edits,
    Encoding,
    FormulaGuard,
    HeaderRow,
    Overwrite,
    Quiet,
    Quotes,
    Separator,
    Sheet,
    option,
)

_VALUES = "Values: for every column, or for one as COLUMN=VALUE. Each may be repeated"
_NAMES = "Names"

Repeated = list[str] | None


def values(
    table: Annotated[
        Path | None,
        typer.Argument(
            metavar="[TABLE]",
            help="CSV, TSV, xlsx, JSON Lines or Parquet. Without it, or as -, standard input.",
            readable=False,
        ),
    ] = None,
    output: Annotated[
        Path | None,
        option(
            "Its extension picks the format. Without it, CSV is printed.",
            None,
            "FILE",
            "--output",
            "-o",
        ),
    ] = None,
    edits: Edits = None,
    rules: Annotated[Path | None, option("Settings by column, in TOML.", None, "FILE")] = None,
    totals: Annotated[str, option("A last row of totals.", None, "auto|drop|keep")] = "auto",
    transpose: Annotated[
        str, option("Make the first column the header.", None, "never|auto|always")
    ] = "never",
    split: Annotated[
        Repeated, option("Add a column for each part of cells like 'a (b)'.", None, "COLUMN")
    ] = None,
    keep_names: Annotated[
        bool, option("Do not move units into column names.", None, None, "--keep-names")
    ] = False,
    strict: Annotated[
        bool, option("Fail if a column is ambiguous.", None, None, "--strict")
    ] = False,
    formula_guard: FormulaGuard = True,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
    date_order: Annotated[Repeated, option("Of 01/02/03.", _VALUES, "dmy|mdy|ymd")] = None,
    first_year: Annotated[
        Repeated, option("The earliest that a year of two digits means.", _VALUES, "YEAR")
    ] = None,
    decimal: Annotated[Repeated, option("The decimal mark.", _VALUES, ".|,")] = None,
    unit: Annotated[
        Repeated, option("To convert to, such as kg or %.", _VALUES, "UNIT", "--unit")
    ] = None,
    bare_unit: Annotated[Repeated, option("Of numbers without one.", _VALUES, "UNIT")] = None,
    places: Annotated[Repeated, option("Round to these decimal places.", _VALUES, "N")] = None,
    ranges: Annotated[Repeated, option("join, split, low, high or middle.", _VALUES, "HOW")] = None,
    kind: Annotated[
        Repeated,
        option(
            "date, number, count, boolean, category, code, text or keep.", _VALUES, "KIND", "--kind"
        ),
    ] = None,
    blank: Annotated[Repeated, option("Also means no value.", _VALUES, "TEXT")] = None,
    keep: Annotated[Repeated, option("Is never changed.", _VALUES, "TEXT")] = None,
    keep_units: Annotated[
        bool, option("Write the unit or currency in each cell.", _VALUES, None, "--keep-units")
    ] = False,
    vocabulary: Annotated[
        Repeated, option("Columns id and name, one row an alias.", _NAMES, "COLUMN=FILE")
    ] = None,
    examples: Annotated[
        Repeated, option("Columns text and id, which may be the name.", _NAMES, "COLUMN=FILE")
    ] = None,
    threshold: Annotated[
        Repeated, option("Leave a text whose match scores below it (0.5).", _NAMES, "SCORE")
    ] = None,
    encoder: Annotated[
        str | None, option("As for link. none compares spelling alone.", _NAMES, "NAME|none")
    ] = None,
    sheet: Sheet = None,
    separator: Separator = None,
    header_row: HeaderRow = None,
    encoding: Encoding = None,
    quotes: Quotes = None,
) -> None:
    """Give a table's columns ISO dates, plain decimals, one unit each, and empty blanks.

    A unit moves into its column's name. An ambiguous column is reported and left unchanged.
    """
    from normkit.cli.text.values_job import Job
    from normkit.tables import Layout

    given = {
        "date_order": date_order,
        "first_year": first_year,
        "decimal": decimal,
        "unit": unit,
        "bare_unit": bare_unit,
        "places": places,
        "ranges": ranges,
        "kind": kind,
        "blanks": blank,
        "keep": keep,
        "vocabulary": vocabulary,
        "examples": examples,
        "threshold": threshold,
    }
    job = Job(rules, given, encoding, keep_units=keep_units)
    layout = Layout(separator, quotes, sheet=sheet, header_row=header_row)
    shape: dict[str, Any] = {"totals": totals, "transpose": transpose, "split": split or ()}
    job.run(
        table, output, edits, layout, encoder, overwrite, quiet,
        keep_names=keep_names, strict=strict, formula_guard=formula_guard, **shape,
    )  # fmt: skip
