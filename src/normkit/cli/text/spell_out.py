"""``normkit text spell-out``."""

from typing import Annotated

import typer

from normkit.cli.options import Encoding, Quiet
from normkit.cli.text.options import Edits, Output, Overwrite, Source

Language = Annotated[str, typer.Option("--language", metavar="CODE", help="en or lt.")]


def spell_out(
    language: Language,
    source: Source = None,
    output: Output = None,
    edits: Edits = None,
    encoding: Encoding = None,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
) -> None:
    """Write numbers, dates, times, money, measures and abbreviations in words."""
    from normkit.cli.text.streaming import Streams
    from normkit.text import SpellOut

    Streams(source, output, edits, encoding, overwrite, quiet).normalize(SpellOut(language))
