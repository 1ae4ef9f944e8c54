"""``normkit text lexicon``, ``parse`` and ``example``."""

from typing import Annotated

import typer

from normkit.cli.options import Encoding, Quiet
from normkit.cli.text.options import Edits, Output, Overwrite, Source

Rules = Annotated[
    str,
    typer.Option("--rules", metavar="FILE", help="A TOML lexicon, or example:en or example:zh."),
]


def lexicon(
    rules: Rules,
    source: Source = None,
    output: Output = None,
    edits: Edits = None,
    encoding: Encoding = None,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
) -> None:
    """Rewrite synonyms and patterns to their canonical forms, and drop fillers."""
    from normkit.cli.text.streaming import Streams
    from normkit.text.lexicon.step import Lexicon, rules_path

    streams = Streams(source, output, edits, encoding, overwrite, quiet, [rules_path(rules)])
    streams.normalize(Lexicon.load(rules, encoding=streams.other_encodings))


def parse(
    rules: Rules,
    source: Source = None,
    output: Output = None,
    encoding: Encoding = None,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
) -> None:
    """Find a lexicon's commands and their slots. Each line becomes one JSON object."""
    from normkit.cli.text.streaming import Streams
    from normkit.tables.jsonl import json_line
    from normkit.text.lexicon.step import Lexicon, rules_path

    streams = Streams(source, output, None, encoding, overwrite, quiet, [rules_path(rules)])
    parser = Lexicon.load(rules, encoding=streams.other_encodings)
    with streams.writing() as write, streams.lines() as lines:
        for line in lines:
            text, found, unparsed = parser.parse(line.text)
            commands = [{"name": c.name, "slots": c.slots, "span": [c.start, c.end]} for c in found]
            record = {"line": line.number, "text": text, "commands": commands, "unparsed": unparsed}
            write(json_line(record))


def example(
    language: Annotated[str, typer.Argument(help="en or zh.")],
    output: Output = None,
    overwrite: Overwrite = False,
) -> None:
    """Print an example lexicon, to start your own from."""
    from normkit.cli.text.streaming import Streams
    from normkit.text.lexicon.step import EXAMPLE, rules_path

    path = rules_path(EXAMPLE + language)
    with Streams(path, output, overwrite=overwrite).writing() as write:
        write(path.read_text("utf-8"))
