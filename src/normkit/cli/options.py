"""Options that more than one command has."""

from pathlib import Path
from typing import Annotated, Any

import typer

_READING = "Reading the table, if it is ambiguous"

# Those of ``normkit text``.
Source = Annotated[
    Path | None,
    typer.Argument(
        metavar="[FILE]", help="Lines of text. Without it, or as -, standard input.", readable=False
    ),
]
Output = Annotated[
    Path | None,
    typer.Option("--output", "-o", metavar="FILE", help="Write here, not to standard output."),
]
Edits = Annotated[
    Path | None,
    typer.Option("--edits", metavar="FILE", help="Record every change here, as JSON Lines."),
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace output files.")]
ModelOutput = Annotated[
    Path, typer.Option("--output", "-o", metavar="FILE", help="The model: .json or .json.gz.")
]
Seed = Annotated[int, typer.Option(min=0, metavar="N", help="For the ranker's initialization.")]


def option(description: str, panel: str | None, metavar: str | None = None, *names: str) -> Any:
    return typer.Option(*names, help=description, rich_help_panel=panel, metavar=metavar)


TrustRemoteCode = Annotated[
    bool, typer.Option("--trust-remote-code", help="Run code that comes with the model.")
]
Quiet = Annotated[bool, typer.Option("--quiet", help="Show no progress.")]
Encoding = Annotated[
    list[str] | None,
    option(
        "Of an input that is not UTF-8: cp1252. Repeat it as FILE=NAME for any other file.",
        None,
        "[FILE=]NAME",
        "--encoding",
    ),
]
FormulaGuard = Annotated[
    bool, typer.Option(help="In CSV and TSV, put an apostrophe before text such as =1+1.")
]

Sheet = Annotated[str | None, option("By name or number.", _READING, "NAME")]
Separator = Annotated[str | None, option("A character, tab or none.", _READING)]
HeaderRow = Annotated[int | None, option("From 1; 0 if there is no header.", _READING, "ROW")]
Quotes = Annotated[
    bool | None, option("Whether cells are quoted.", _READING, None, "--quotes/--no-quotes")
]
