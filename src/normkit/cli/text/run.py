"""``normkit text run``."""

from pathlib import Path
from typing import Annotated

import typer

from normkit.cli.options import Encoding, Quiet
from normkit.cli.text.options import Edits, Output, Overwrite, Source


def run(
    pipeline: Annotated[Path, typer.Option(metavar="FILE", help="A TOML file that lists steps.")],
    source: Source = None,
    output: Output = None,
    edits: Edits = None,
    encoding: Encoding = None,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
) -> None:
    """Run several steps in order. Their edits point into the original text."""
    from normkit.cli.text.streaming import Streams
    from normkit.tables.decoding import split_encodings
    from normkit.text import load_pipeline

    steps = load_pipeline(pipeline, encoding=split_encodings(encoding, source)[1])
    Streams(source, output, edits, encoding, overwrite, quiet, steps.files).normalize(steps)
