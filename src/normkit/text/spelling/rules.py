# ruff: noqa: RUF001
"""Ordered rules, and the one pass that applies them.

A rule reads whole words only: its match has nothing but punctuation between it and the spaces
around it. That is what leaves URLs, addresses, versions and codes alone, without a list of them.

Every pattern has a longest match, and a reader sees ``WINDOW`` characters each way. So the work at
one place is bounded, and the time is linear in the text.
"""

import bisect
import enum
import functools
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Final, NamedTuple, TypeAlias

from normkit._extras import require
from normkit.text.steps import Edit, apply_edits, growth


class _Keep(enum.Enum):
    KEEP = enum.auto()


KEEP: Final = _Keep.KEEP
WINDOW = 60

Match: TypeAlias = re.Match[str]
# Words; or KEEP, which closes the span to later rules; or None, which passes it on to them.
Reading: TypeAlias = str | _Keep | None

_OPENERS = r"""[(\[{"'“‘„«*~≈©]"""
_CLOSERS = r"""[)\]}"'”’“»*]"""
_WORD_START = rf"(?<![^\s—]){_OPENERS}{{0,4}}"
WORD_END = rf"(?:[.,;:!?…]|{_CLOSERS}|\[\d{{1,3}}\]){{0,6}}(?:\s|\Z|—|--)"

_ODD_SPACES = re.compile("[\u00a0\u2007\u2009\u202f]")
_DECOMPOSED = re.compile(r"[A-Za-z][\u0300-\u036f]{1,3}")
_GROUP_NAME = re.compile(r"\(\?P<\w+>")
_NEXT_WORDS = re.compile(r"(?: {1,3}[^\W\d_]+\b){1,4}")
_NEXT_START = re.compile(rf"{_CLOSERS}{{0,3}}(?:\s*\Z|[ \t]*[\r\n]|\s+{_OPENERS}{{0,3}}(\w+))")
_SENTENCE_START = re.compile(rf"(?:\A|[.!?:]{_CLOSERS}?\s|\n)\s*{_OPENERS}*\Z")


class Rule(NamedTuple):
    """``read`` gives the words for a match of ``pattern``, which is of the class ``name``."""

    name: str
    pattern: str
    read: Callable[[Match], Reading]


class Grammar:
    """A language's rules. At each word the first that has a reading wins.

    ``prefix`` and ``suffix`` are what may be joined to a match, as in "mid-1990s" and "5-year".
    """

    def __init__(self, rules: Iterable[Rule], *, prefix: str = "", suffix: str = "") -> None:
        end = f"(?=(?:{suffix})?{WORD_END})"
        self._rules = [(rule, _compiled(f"(?:{rule.pattern}){end}")) for rule in rules]
        # One search skips the plain words, which are nearly all of a text.
        anything = "|".join(_GROUP_NAME.sub("(?:", rule.pattern) for rule, _ in self._rules)
        self._places = _compiled(f"{_WORD_START}(?:{prefix})?(?=(?:{anything}){end})")

    def edits(self, text: str) -> Iterator[Edit]:
        plain, in_original = _plain(text)
        position = 0
        while place := self._places.search(plain, position):
            position = place.end() + 1
            for rule, pattern in self._rules:
                match = pattern.match(plain, place.end())
                if match and (words := rule.read(match)):
                    position = match.end()
                    if words is not KEEP:
                        start, end = map(in_original, match.span())
                        yield Edit(start, end, words, rule.name)
                    break


def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern.replace(r"\d", "[0-9]"))


def _plain(text: str) -> tuple[str, Callable[[int], int]]:
    """Return text with ordinary spaces and composed letters, and the way back to its places."""
    letters = [
        Edit(*match.span(), unicodedata.normalize("NFC", match[0]), "")
        for match in _DECOMPOSED.finditer(text)
    ]
    ends, lost = [], [0]
    for letter in letters:
        lost.append(lost[-1] - growth(letter))
        ends.append(letter.end - lost[-1])
    plain = _ODD_SPACES.sub(" ", apply_edits(text, letters))
    return plain, lambda place: place + lost[bisect.bisect_right(ends, place)]


def keep(_: Match) -> Reading:
    return KEEP


def one_of(forms: Iterable[str]) -> str:
    """Return a pattern for any of these literal forms, the longest first."""
    return f"(?:{'|'.join(map(re.escape, sorted(forms, key=lambda form: (-len(form), form))))})"


def text_before(match: Match) -> str:
    return match.string[max(0, match.start() - WINDOW) : match.start()]


def text_after(match: Match) -> str:
    return match.string[match.end() : match.end() + WINDOW]


def words_before(match: Match) -> list[str]:
    """Return the words before a match, with their punctuation, the nearest first. At least two."""
    words = text_before(match).split()
    return [word.lstrip("([\"'“„") for word in reversed(words)] + ["", ""]


def words_after(match: Match) -> list[str]:
    """Return up to four words that follow a match with no punctuation between. At least one."""
    words = _NEXT_WORDS.match(text_after(match))
    return words[0].split() if words else [""]


def next_start(match: Match) -> str | None:
    """Return the word that would start a sentence after a match.

    It is empty at the end of a line, and None if punctuation carries the sentence on.
    """
    following = _NEXT_START.match(text_after(match))
    return (following[1] or "") if following else None


def starts_sentence(before: str) -> bool:
    return bool(_SENTENCE_START.search(before))


def full_stop(match: Match) -> str:
    """Return "." if the dot that ends an abbreviation ends its sentence too."""
    word = next_start(match)
    ends = match[0].endswith(".") and word is not None and (not word or word[0].isupper())
    return "." if ends else ""


def cased_like(written: str, words: str) -> str:
    return words[0].upper() + words[1:] if written[0].isupper() else words


def _digit_groups(match: Match) -> Reading:
    groups = re.findall("[0-9]+", match[0])
    return KEEP if sum(map(len, groups)) >= 7 or len(groups[1]) == 3 else None


DIGIT_GROUPS = Rule("code", r"\+?\d{1,5}\)?(?:[ -]\(?\d{2,7}\)?){1,8}", _digit_groups)
"""Telephone, card and account numbers, whose groups would each pass for a number."""

LIST_MARKER = Rule("code", r"(?<![^\n])\d{1,3}[.)](?= \S)", keep)


@functools.cache
def cldr_rules(language: str) -> Any:
    rbnf = require("unicode_rbnf", extra="text", purpose="Spelling out")
    return rbnf.RbnfEngine.for_language(language)


@functools.lru_cache(maxsize=4096)
def cldr_words(number: int, language: str, ruleset: str) -> str:
    """Return a number in words, by one of CLDR's rule-based number formats."""
    return cldr_rules(language).format_number(number, ruleset_names=[f"spellout-{ruleset}"]).text
