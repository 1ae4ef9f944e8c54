"""``normkit text fold``."""

from typing import Annotated

import typer

from normkit.cli.options import Encoding, Quiet
from normkit.cli.text.options import Edits, Output, Overwrite, Source

Language = Annotated[
    str,
    typer.Option(
        "--language", metavar="CODE", help="ar, fa, ur, ckb, ps, sd, ks, ug, am, ti or gez."
    ),
]


def fold(
    language: Language,
    source: Source = None,
    output: Output = None,
    edits: Edits = None,
    encoding: Encoding = None,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
) -> None:
    """Fold one language's Perso-Arabic variants or Ge'ez homophones."""
    from normkit.cli.text.streaming import Streams
    from normkit.text import FoldScript

    Streams(source, output, edits, encoding, overwrite, quiet).normalize(FoldScript(language))
