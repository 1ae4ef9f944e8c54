"""A row of numbers for each phrase: from its document, and from the labelled documents."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from normkit.text.keyphrases.phrases import Document, Phrase
from normkit.text.ranking import Array
from normkit.text.stored import Counts

FEATURES = 33

_DOCUMENTS = "documents"  # a mark that each document has once


@dataclass
class Statistics(Counts):
    """How often each mark of a phrase, such as its stems or its ending, was seen and chosen."""

    seen: Counter[str] = field(default_factory=Counter)
    chosen: Counter[str] = field(default_factory=Counter)

    @classmethod
    def of(cls, labelled: Iterable[tuple[Document, Collection[str]]]) -> Self:
        statistics = cls()
        for document, keys in labelled:
            statistics.seen[_DOCUMENTS] += 1
            for key, phrase in document.phrases.items():
                marks = _marks(key, phrase)
                statistics.seen.update(marks)
                if key in keys:
                    statistics.chosen.update(marks)
        return statistics

    @property
    def documents(self) -> int:
        return self.seen[_DOCUMENTS]

    def rarity(self, key: str) -> float:
        """Return the inverse document frequency, which is 1 without any documents."""
        return 1 + math.log((self.documents + 1) / (self.seen.get(f"={key}", 0) + 1))

    def lifts(self, size: str, marks: Sequence[str]) -> list[float]:
        """Return the log of how much likelier each mark makes a phrase of its size to be chosen."""
        rate = (self.chosen[size] + 1) / (self.seen[size] + 2)
        return [
            math.log((self.chosen.get(mark, 0) + 0.5) / (rate * self.seen.get(mark, 0) + 0.5))
            for mark in marks
        ]


def features(document: Document, statistics: Statistics) -> Array:
    rows = [_row(key, phrase, document, statistics) for key, phrase in document.phrases.items()]
    return np.array(rows, np.float32).reshape(len(rows), FEATURES)


def _marks(key: str, phrase: Phrase) -> list[str]:
    """Endings and neighbours stand in for parts of speech."""
    stems, text = key.split(), phrase.text.lower()
    size = min(len(stems), 2)
    return [
        f"{size} words",
        f"={key}",
        f"{size} starts {stems[0]}" if size > 1 else f"1 starts {text[:4]}",
        f"{size} ends {stems[-1]}" if size > 1 else f"1 is {text}",
        f"{size} ends -{text[-2:]}",
        f"{size} ends -{text[-3:]}",
        f"{size} after {phrase.before[0]}",
        f"{size} before {phrase.after[0]}",
    ]


def _row(key: str, phrase: Phrase, document: Document, statistics: Statistics) -> list[float]:
    stems, count = key.split(), len(phrase.places)
    first, last = phrase.places[0], phrase.places[-1]
    size, *marks = _marks(key, phrase)
    # The phrase's content words, each a phrase itself.
    parts = [stem for stem in stems if stem in document.phrases]
    counts = [len(document.phrases[stem].places) for stem in parts]
    rarities = [statistics.rarity(stem) for stem in parts]
    appeal = statistics.lifts("1 words", [f"={stem}" for stem in parts])
    return [
        _untrained_score(phrase, len(stems)),
        math.log(count),
        count == 1,
        statistics.rarity(key),
        math.log(count * statistics.rarity(key)),
        math.log1p(first),
        3 * first / document.words,
        3 * last / document.words,
        phrase.sentence == 0,
        math.log(document.words),
        len(stems) == 1,
        len(stems) == 2,
        len(stems) > len(parts),
        math.log(len(phrase.text)),
        phrase.text[0].isupper(),
        phrase.text.isupper(),
        any(map(str.isdigit, phrase.text)),
        phrase.capitalized / count,
        phrase.opening / count,
        phrase.closing / count,
        phrase.within_name / count,
        math.log(min(counts)),
        math.log(max(counts)),
        min(rarities),
        min(appeal),
        max(appeal),
        *statistics.lifts(size, marks),
    ]


def _untrained_score(phrase: Phrase, words: int) -> float:
    """Favour what is frequent, early, long in letters and short in words."""
    return (
        math.log(len(phrase.places))
        - 0.2 * math.log1p(phrase.places[0])
        + 0.5 * math.log(len(phrase.text))
        - (words - 1)
    )
