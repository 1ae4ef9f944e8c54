"""The arguments that the subcommands share. Each defaults to None, or to False if it is a flag."""

from pathlib import Path
from typing import Annotated

import typer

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
Seed = Annotated[int, typer.Option(min=0, metavar="N", help="Of the ranker's random start.")]
