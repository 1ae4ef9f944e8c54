"""A list of correctly spelled words with their frequencies, from outside the training pairs."""

import math
import numbers
import os
from collections.abc import Mapping
from pathlib import Path

from normkit._extras import require
from normkit.errors import FileError, OptionError, unknown
from normkit.tables.decoding import Encoding
from normkit.tables.lines import read_lines
from normkit.tables.text import empty_file
from normkit.text.lexical.spelling import is_word, key_of, skeleton

MOST_WORDS = 100_000


class WordList:
    """Words with their frequency in hundredths of a Zipf unit: 300 is once in a million words."""

    def __init__(self, centizipfs: Mapping[str, int]) -> None:
        self.centizipfs = centizipfs
        self.by_skeleton: dict[str, list[str]] = {}
        for word in sorted(centizipfs, key=lambda word: (-centizipfs[word], word)):
            self.by_skeleton.setdefault(skeleton(word), []).append(word)

    def zipf(self, word: str) -> float:
        return self.centizipfs.get(word, 0) / 100


def word_list(words: str | Mapping[str, float] | None) -> WordList:
    """Take the most frequent of some counted words, or of a language in the wordfreq package."""
    if isinstance(words, str):
        wordfreq = require("wordfreq", extra="text", purpose="A language's word list")
        if words not in wordfreq.available_languages():
            raise unknown("language", words, wordfreq.available_languages())
        words = wordfreq.get_frequency_dict(words)
    if not isinstance(words, Mapping | None):
        raise OptionError(
            f"words is a {type(words).__name__}. Give a language such as 'en', or a dict from each "
            "word to its count: dict.fromkeys(words, 1) if you have no counts."
        )
    counts: dict[str, float] = {}
    for word, count in (words or {}).items():
        if not (isinstance(word, str) and isinstance(count, numbers.Real) and 0 < count < math.inf):
            raise OptionError(f"words maps {word!r} to {count!r}. Give each word a count above 0.")
        if is_word(key := key_of(word)):
            counts[key] = counts.get(key, 0) + count
    total = math.fsum(counts.values())
    kept = sorted(counts, key=counts.__getitem__, reverse=True)[:MOST_WORDS]
    zipfs = {word: 9 + math.log10(counts[word]) - math.log10(total) for word in kept}
    return WordList({word: max(round(100 * zipf), 1) for word, zipf in zipfs.items()})


def read_words(path: str | os.PathLike[str], *, encoding: Encoding = None) -> dict[str, float]:
    """Read a word a line, each with its count after a space or a tab, or all without."""
    counts: dict[str, float] = {}
    for number, line, _ in read_lines(Path(path), encoding=encoding):
        if not (cells := line.split()):
            continue
        try:
            count = float(cells[1]) if len(cells) > 1 else 1.0
        except ValueError:
            count = math.nan
        if len(cells) > 2 or not 0 < count < math.inf:
            raise FileError(
                f"{path}, line {number:,} is not a word with its count: {line[:60]!r}. "
                "Write it as in 'tomorrow 1520', or give the word alone."
            )
        counts[cells[0]] = counts.get(cells[0], 0) + count
    if not any(map(is_word, counts)):
        raise empty_file(Path(path), "a word a line, with its count after a space or a tab")
    return counts
