"""``normkit text evaluate-fold``."""

from pathlib import Path
from typing import Annotated

import typer

from normkit.cli.options import Encoding, Quiet
from normkit.cli.text.fold import Language
from normkit.cli.text.options import Output, Overwrite


def evaluate_fold(
    predictions: Annotated[
        Path, typer.Argument(help="A prediction a line. As -, standard input.", readable=False)
    ],
    references: Annotated[Path, typer.Argument(help="A reference a line.", readable=False)],
    language: Language,
    tokenize: Annotated[
        str, typer.Option(metavar="NAME", help="BLEU's tokenizer: 13a, intl, char or none.")
    ] = "13a",
    as_json: Annotated[bool, typer.Option("--json", help="Write JSON, not a table.")] = False,
    output: Output = None,
    encoding: Encoding = None,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
) -> None:
    """Score predictions against references, as written and with the same fold on both."""
    from normkit.cli.text.streaming import Streams
    from normkit.report import terminal
    from normkit.report.table import Table
    from normkit.tables.jsonl import json_line
    from normkit.text import score_folded

    streams = Streams(predictions, output, None, encoding, overwrite, quiet, inputs=[references])
    texts = []
    for side in (streams, Streams(references, encoding=encoding, quiet=quiet)):
        with side.lines() as lines:
            texts.append([line.text for line in lines])
    # Editors leave blank lines at the end. One that faces a text is an empty prediction.
    count = max(
        (at for side in texts for at, text in enumerate(side, 1) if text.strip()), default=0
    )
    result = score_folded(texts[0][:count], texts[1][:count], language, tokenize=tokenize)
    scores = {"written": result.written, "folded": result.folded}
    with streams.writing() as write:
        if as_json:
            record = {name: each._asdict() for name, each in scores.items()}
            write(json_line({"lines": count, **record, "signatures": result.signatures}))
            return
        rows = [[name, *(f"{score:.2f}" for score in each)] for name, each in scores.items()]
        table = Table([f"{count:,} lines", "exact", "chrF", "BLEU"], rows, numeric=(1, 2, 3))
        notes = [f"{name}: {signature}" for name, signature in result.signatures.items()]
        write(terminal.to_text(table, notes).rstrip("\n") + "\n")
