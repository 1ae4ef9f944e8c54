"""Repairing mojibake and HTML entities, through ftfy (Speer, 2019)."""

import itertools
import operator
import re
from collections.abc import Iterator
from types import ModuleType

from normkit._extras import require
from normkit.text.edits import Edit
from normkit.text.steps import Step

_LINE = re.compile(r"[^\r\n]+")
_ENTITY = re.compile(r"&#?\w{1,24};")
_TAG = re.compile(r"<[/!]?[A-Za-z]")


class Entities(Step):
    """Turn ``&eacute;`` into ``é``, except on a line with a tag, where it is correct HTML."""

    def edits(self, text: str) -> Iterator[Edit]:
        for line in _LINE.finditer(text) if "&" in text else ():
            if _TAG.search(line[0]):
                continue
            for entity in _ENTITY.finditer(text, *line.span()):
                character = _ftfy().fixes.unescape_html(entity[0])
                # A line end would split the line, and U+FFFD stands for a number that is invalid.
                if character not in ("", "\r", "\n", "\ufffd"):
                    yield Edit(*entity.span(), character, "entity")


class Mojibake(Step):
    """Turn ``cafÃ©``, which is UTF-8 that was decoded as a code page, back into ``café``."""

    def edits(self, text: str) -> Iterator[Edit]:
        for line in () if text.isascii() else _LINE.finditer(text):
            if (repaired := _ftfy().fix_encoding(line[0])) != line[0]:
                yield from _differences(line[0], repaired, line.start())


def _differences(old_line: str, new_line: str, start: int) -> Iterator[Edit]:
    """ftfy judges a whole line. Narrow its answer down to the changed part of each word."""
    olds, news = old_line.split(" "), new_line.split(" ")
    if len(olds) != len(news):  # a space was the second byte of a character
        olds, news = [old_line], [new_line]
    for old, new in zip(olds, news, strict=True):
        if old != new:
            head = _shared_length(old, new)
            tail = _shared_length(old[head:][::-1], new[head:][::-1])
            replacement = new[head : len(new) - tail]
            yield Edit(start + head, start + len(old) - tail, replacement, "mojibake")
        start += len(old) + 1


def _shared_length(first: str, second: str) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, first, second)))


def _ftfy() -> ModuleType:
    return require("ftfy", extra="text", purpose="Repairing text")
