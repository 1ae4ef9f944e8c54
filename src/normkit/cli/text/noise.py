"""``normkit text noise``."""

from pathlib import Path
from typing import Annotated

import typer

from normkit.cli.options import Encoding, Quiet
from normkit.cli.text.options import Output, Overwrite, Source


def noise(
    table: Annotated[
        str,
        typer.Option(
            metavar="NAME|FILE",
            help="ckb-fa, ckb-ar, ks-ur; a language, to reverse its fold; or a TSV file.",
        ),
    ],
    source: Source = None,
    levels: Annotated[
        list[int] | None,
        typer.Option(
            "--level", metavar="PERCENT", help="May be repeated. Without it: 20, 40, 60, 80, 100."
        ),
    ] = None,
    seed: Annotated[int, typer.Option(help="Gives other noise and another split.")] = 0,
    output: Output = None,
    encoding: Encoding = None,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
) -> None:
    """Make noisy and clean training pairs, as JSON Lines, from sentences in their own spelling."""
    from normkit.cli.text.streaming import Streams
    from normkit.report import terminal
    from normkit.tables.jsonl import json_line
    from normkit.text.scripts.noise import LEVELS, noisy_pairs
    from normkit.text.scripts.stand_ins import TABLES, read_stand_ins

    path = Path(table)
    is_file = table not in TABLES and (bool(path.suffix) or path.exists())
    streams = Streams(source, output, None, encoding, overwrite, quiet, inputs=[path] * is_file)
    stand_ins = read_stand_ins(path, streams.other_encodings) if is_file else table
    changed = False
    with streams.writing() as write, streams.lines() as lines:
        sentences = (line.text for line in lines)
        for pair in noisy_pairs(sentences, stand_ins, levels=levels or LEVELS, seed=seed):
            changed |= pair.noisy != pair.clean
            write(json_line(pair._asdict()))
    if not changed:
        terminal.say("No sentence was changed. Check that the table is for the text's language.")
