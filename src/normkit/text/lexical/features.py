"""Counts of the training pairs, and the features of each token's forms that follow from them."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from normkit.text.lexical.candidates import SOURCES, Candidate, Proposer
from normkit.text.lexical.pairs import Post
from normkit.text.lexical.words import (
    LONGEST_WORD,
    WordList,
    is_word,
    key_of,
    neighbour,
    squeezed,
    unaccented,
    with_case_of,
    words_of,
)
from normkit.text.ranking import Array
from normkit.text.stored import Counts

EDGE = ""  # the neighbour of a post's first and last token

FEATURES = 50

_WINDOW = 8  # tokens on each side, which tell how noisy or foreign a passage is
_EDGE_FRACTION = 1 / 16  # as if a post had 15 words
_CACHED = 100_000


@dataclass
class Memory(Counts):
    """Counts whose keys are words joined by tabs, as they are stored."""

    forms: Counter[str] = field(default_factory=Counter)  # token, form
    before: Counter[str] = field(default_factory=Counter)  # token, form, the token before
    after: Counter[str] = field(default_factory=Counter)  # token, form, the token after
    bigrams: Counter[str] = field(default_factory=Counter)  # two words of normalized text

    @classmethod
    def of(cls, posts: Iterable[Post]) -> Self:
        """Count posts that are `learnable`."""
        memory = cls()
        for post in posts:
            tokens = [EDGE, *(neighbour(token) for token, _ in post), EDGE]
            for place, (token, form) in enumerate(post):
                memory.forms[f"{token}\t{form}"] += 1
                memory.before[f"{token}\t{form}\t{tokens[place]}"] += 1
                memory.after[f"{token}\t{form}\t{tokens[place + 2]}"] += 1
            words = [EDGE, *(word for _, form in post for word in words_of(form)), EDGE]
            memory.bigrams.update(map("\t".join, itertools.pairwise(words)))
        return memory

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        memory = super().from_json(stored)
        pairs = [key.split("\t") for key in memory.forms]
        if not pairs or not all(len(pair) == 2 and all(pair) for pair in pairs):
            raise ValueError("its replacements are not tokens with their forms")
        return memory

    def replacements(self) -> dict[str, Counter[str]]:
        """Return each token's forms."""
        replacements: dict[str, Counter[str]] = {}
        for key, count in sorted(self.forms.items()):
            token, form = key.split("\t")
            replacements.setdefault(token, Counter())[form] = count
        return replacements


def learnable(post: Post) -> Iterator[tuple[str, str]]:
    """Yield a post's keys with their forms, less the capitals that a form takes from its token.

    Tokens that were merged or dropped count as unchanged, so that no text is ever lost.
    """
    for (raw, normal), (_, following) in zip(post, [*post[1:], ("", ".")], strict=False):
        raw, normal = " ".join(raw.split()), " ".join(normal.split())
        key, form = key_of(raw), key_of(normal)
        merged = not (normal and following.strip())
        recased = form == key != raw  # "HELLO" to "hello": a key cannot tell when to do that
        if merged or recased or len(raw) > LONGEST_WORD:
            yield key, key
        else:
            yield key, normal.lower() if with_case_of(raw, normal.lower()) == normal else normal


class Choice(NamedTuple):
    """The token at ``place`` has several ``candidates``, with a row of ``features`` each."""

    place: int
    candidates: Sequence[Candidate]
    features: Array


class Describer:
    """Proposes and describes forms, from counts of pairs and a word list."""

    def __init__(self, memory: Memory, words: WordList) -> None:
        self.replacements = memory.replacements()
        self._memory, self._words = memory, words
        self._proposer = Proposer(self.replacements, words)
        self._counts = self._proposer.counts
        self._total = self._counts.total() + 1
        self.usual = {
            token: forms.most_common(1)[0][0] for token, forms in self.replacements.items()
        }
        self._trigrams: dict[bool, Counter[str]] = {True: Counter(), False: Counter()}
        for token in filter(is_word, self.usual):
            self._trigrams[self.usual[token] != token].update(_trigrams(token))
        self._cache: dict[str, tuple[list[Candidate], list[list[float]]]] = {}

    def choices(self, tokens: Sequence[str]) -> Iterator[Choice]:
        """Yield a choice for each key of a post that has more than one candidate."""
        usual = [self.usual.get(token, token) for token in tokens]
        words = [[EDGE], *map(words_of, usual), [EDGE]]
        neighbours = [EDGE, *map(neighbour, tokens), EDGE]
        noisy = [token != form for token, form in zip(tokens, usual, strict=True)]
        strange = [token not in self.usual and is_word(token) for token in tokens]
        for place, token in enumerate(tokens):
            candidates, rows = self._described(token)
            if len(candidates) == 1:
                continue
            passage = [_fraction_around(noisy, place), _fraction_around(strange, place)]
            features = [
                row
                + self._seen_between(neighbours[place], token, form, neighbours[place + 2])
                + self._fit_between(words[place][-1], form, words[place + 2][0])
                + passage
                for (form, _), row in zip(candidates, rows, strict=True)
            ]
            yield Choice(place, candidates, np.array(features, np.float32))

    def _described(self, token: str) -> tuple[list[Candidate], list[list[float]]]:
        if (described := self._cache.get(token)) is None:
            if len(self._cache) >= _CACHED:
                self._cache.clear()
            candidates = self._proposer.candidates(token)
            rows = []
            if len(candidates) > 1:
                shared = self._of_token(token, candidates)
                rows = [self._of_form(token, *candidate) + shared for candidate in candidates]
            described = self._cache[token] = candidates, rows
        return described

    def _of_form(self, token: str, form: str, sources: dict[str, float]) -> list[float]:
        seen = self.replacements.get(token, Counter())
        words = words_of(form)
        zipf = min(map(self._words.zipf, words))
        count = min(self._counts[word] for word in words)
        bare_token, bare_form = unaccented(token), unaccented(form)
        return [
            # Before any learning: the most frequent replacement, and else the token as it is.
            math.log(seen[form] + (0.5 if form == token else 0.01)),
            math.log1p(seen[form]),
            seen[form] / (seen.total() + 0.5),
            *(source in sources for source in SOURCES),
            *(sources.get(source, 0) for source in ("like seen", "split")),
            sources.get("rewritten", -7) + 7,
            zipf,
            zipf > 0,
            zipf - self._words.zipf(token),
            math.log1p(count),
            count > 0,
            self.usual.get(form, form) != form,
            math.log1p(self._memory.bigrams["\t".join(words[:2])]),
            len(words) > 1,
            max(min(len(form) - len(token), 3), -3),
            form != token and bare_token == bare_form,
            form != token and token == form.replace("'", ""),
            len(form) < len(token) and squeezed(bare_token) == squeezed(bare_form),
            (form != bare_form) - (token != bare_token),
            _is_within(bare_token, bare_form),
            _is_within(bare_form, bare_token),
            bare_form[:1] == bare_token[:1],
            bare_form[-1:] == bare_token[-1:],
            self._noisiness(form)[0],
        ]

    def _of_token(self, token: str, candidates: Sequence[Candidate]) -> list[float]:
        seen = self.replacements.get(token, Counter())
        runs = [len(list(run)) for _, run in itertools.groupby(token)]
        respelled = [form for form, sources in candidates if "respelled" in sources]
        zipf = self._words.zipf(token)
        return [
            math.log1p(seen.total()),
            not seen,
            zipf,
            zipf > 0,
            max(map(self._words.zipf, respelled), default=zipf) - zipf,
            math.log(len(token)),
            max(runs) > 2,
            runs[-1] > 1,
            token.isalpha(),
            *self._noisiness(token),
        ]

    def _noisiness(self, word: str) -> list[float]:
        """Return the mean, largest and last log-odds that a word with such trigrams is changed."""
        changed, kept = self._trigrams[True], self._trigrams[False]
        odds = [math.log((changed[t] + 0.3) / (kept[t] + 1.5)) for t in _trigrams(word)]
        return [sum(odds) / len(odds), max(odds), odds[-1]]

    def _seen_between(self, before: str, token: str, form: str, after: str) -> list[float]:
        return [
            math.log1p(self._memory.before[f"{token}\t{form}\t{before}"]),
            math.log1p(self._memory.after[f"{token}\t{form}\t{after}"]),
        ]

    def _fit_between(self, before: str, form: str, after: str) -> list[float]:
        """Return for each side how often the two words met, and that against chance."""
        words, fit = words_of(form), []
        for first, second in (before, words[0]), (words[-1], after):
            met = self._memory.bigrams[f"{first}\t{second}"]
            chance = self._fraction(first) * self._fraction(second) * self._total
            fit += [math.log1p(met), math.log((met + 0.3) / (chance + 0.3))]
        return fit

    def _fraction(self, word: str) -> float:
        return _EDGE_FRACTION if word == EDGE else self._counts[word] / self._total


def _trigrams(word: str) -> list[str]:
    marked = f"^{word}$"
    return [marked[start : start + 3] for start in range(len(word))]


def _is_within(part: str, whole: str) -> bool:
    letters = iter(whole)
    return all(letter in letters for letter in part)


def _fraction_around(flags: Sequence[bool], place: int) -> float:
    """Return the fraction of the tokens nearby that have a flag, scaled like the other features."""
    nearby = flags[max(place - _WINDOW, 0) : place + _WINDOW + 1]
    return 4 * (sum(nearby) - flags[place]) / len(nearby)
