"""``normkit text clean``."""

from typing import Annotated

import typer

from normkit.cli.options import Encoding, Quiet
from normkit.cli.text.options import Edits, Output, Overwrite, Source


def clean(
    source: Source = None,
    form: Annotated[str, typer.Option(help="NFC, NFD, NFKC or NFKD.", metavar="NAME")] = "NFC",
    casefold: Annotated[bool, typer.Option("--casefold", help="Remove letter case.")] = False,
    whitespace: Annotated[
        bool, typer.Option(help="Make runs of spaces and tabs one space.")
    ] = True,
    repair: Annotated[bool, typer.Option(help="Undo mojibake and HTML entities.")] = True,
    output: Output = None,
    edits: Edits = None,
    encoding: Encoding = None,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
) -> None:
    """Repair mojibake and entities, and bring text to one normal form with single spaces."""
    from normkit.cli.text.streaming import Streams
    from normkit.text import Clean

    streams = Streams(source, output, edits, encoding, overwrite, quiet)
    streams.normalize(Clean(form, casefold=casefold, whitespace=whitespace, repair=repair))
