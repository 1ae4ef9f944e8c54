"""Posts whose tokens are paired with their normal forms, and MultiLexNorm's files of them."""

import itertools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, TypeAlias

from normkit.errors import FileError, InputError
from normkit.tables.decoding import Encoding
from normkit.tables.lines import STREAM, read_lines
from normkit.tables.text import empty_file
from normkit.text.composing import composed

Post: TypeAlias = Sequence[tuple[str, str]]

_FORMAT = "a token, a tab and its normal form on each line, and a blank line after each post"


def read_token_pairs(
    path: str | os.PathLike[str] | IO[bytes], *, encoding: Encoding = None
) -> list[list[tuple[str, str]]]:
    """Read a MultiLexNorm file: ``raw<TAB>normal`` a line, and a blank line between posts.

    A normal form may be several words, or empty if the token was merged into the one before.
    ``path`` may also be standard input's binary stream.
    """
    posts: list[list[tuple[str, str]]] = [[]]
    source = Path(path) if isinstance(path, str | os.PathLike) else path
    name = source if isinstance(source, Path) else STREAM
    for number, line, _ in read_lines(source, encoding=encoding):
        raw, *cells = (" ".join(cell.split()) for cell in composed(line).split("\t"))
        if not line.strip():
            posts.append([])
        elif raw and cells and not any(cells[1:]):
            posts[-1].append((raw, cells[0]))
        else:
            fault = "no tab" if not cells else "more than two columns" if raw else "no token"
            raise FileError(f"{name}, line {number:,} has {fault}: {line[:60]!r}. Put {_FORMAT}.")
    if not any(posts):
        raise empty_file(name, _FORMAT)
    return [post for post in posts if post]


def aligned_forms(posts: Sequence[Post], predicted: Sequence[Post], name: Path) -> list[list[str]]:
    """Return the forms in a file of predictions, which must have the tokens of ``posts``."""
    for number, both in enumerate(itertools.zip_longest(posts, predicted, fillvalue=()), 1):
        for wanted, found in itertools.zip_longest(*both, fillvalue=(None, None)):
            if wanted[0] != found[0]:
                tokens = [repr(raw[:60]) if raw else "no token" for raw, _ in (found, wanted)]
                raise FileError(
                    f"{name}, post {number:,} has {tokens[0]} where the gold file has {tokens[1]}. "
                    "Give predictions for the same posts and tokens, in the same order."
                )
    return [[form for _, form in post] for post in predicted]


def checked_posts(posts: Iterable[Post]) -> list[Post]:
    checked: list[Post] = [list(post) if isinstance(post, Iterable) else [post] for post in posts]
    for number, post in enumerate(checked, 1):
        for pair in post:
            match pair:
                case (str(raw), str()) if raw.strip():
                    continue
            raise InputError(
                f"Post {number:,} holds {pair!r:.60}, which is not a token with its normal form. "
                'Give a list of posts, each like [("u", "you"), ("there", "there")].'
            )
    return checked
