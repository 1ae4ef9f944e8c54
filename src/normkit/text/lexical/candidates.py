"""The forms that a token might stand for."""

import difflib
import functools
import heapq
import math
from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

from normkit.text.lexical.words import LONGEST_WORD, WordList, is_word, skeleton, words_of

SOURCES = ("keep", "seen", "respelled", "like seen", "rewritten", "split")

_SETTLED = 4  # a token seen this often gets no form but those that it was seen with
_MOST = 4  # forms from one source

_LONGEST = 3  # letters that a rewrite reads or writes
_UNSEEN = math.log(1e-3)  # the weight of any other edit of one letter
_ALPHABET = 40
_CONTINUED = 6  # the likeliest rewrites of a word, which a second one may follow


class Candidate(NamedTuple):
    """A form, with the weight that each of its sources gives it, the surest source first."""

    form: str
    sources: dict[str, float]


class Proposer:
    """Proposes forms, from the replacements that were seen and from a word list."""

    def __init__(self, replacements: dict[str, Counter[str]], words: WordList) -> None:
        self.replacements, self.words = replacements, words
        self.counts: Counter[str] = Counter()  # of the words of normalized text
        self._like_seen: dict[str, Counter[str]] = {}
        changes = []
        for token, forms in replacements.items():
            for form, count in forms.items():
                for word in words_of(form):
                    self.counts[word] += count
                if form != token and len(form) <= LONGEST_WORD:
                    changes.append((token, form))
                    self._like_seen.setdefault(skeleton(token), Counter())[form] += 1
        self._rewrites = Rewrites(
            [(skeleton(token), skeleton(form)) for token, form in changes if is_word(token + form)]
        )
        self._by_skeleton: dict[str, list[str]] = {}
        for word in filter(is_word, self.counts):
            self._by_skeleton.setdefault(skeleton(word), []).append(word)
        self._log_total = math.log10(self.counts.total() + 1)
        spaced = sum(form.count(" ") - form.count("_") for _, form in changes) >= 0
        self._joiner = " " if spaced else "_"

    def candidates(self, token: str) -> list[Candidate]:
        """Return the forms of a key, starting with itself."""
        seen = self.replacements.get(token, Counter())
        found: dict[str, dict[str, float]] = {token: {"keep": 0.0}}
        for form, _ in seen.most_common(2 * _MOST):
            found.setdefault(form, {})["seen"] = 0.0
        if seen.total() < _SETTLED and is_word(token):
            bare = skeleton(token)
            for source, forms in (
                ("respelled", ((0.0, word) for word in self._spellings(bare))),
                ("like seen", self._like(bare)),
                ("rewritten", self._rewritten(bare)),
                ("split", self._split(bare)),
            ):
                best = heapq.nlargest(_MOST, forms, key=self._priority)
                for weight, form in best:
                    if form != token:
                        found.setdefault(form, {}).setdefault(source, weight)
        return [Candidate(*item) for item in found.items()]

    def zipf(self, form: str) -> float:
        """Return how common the rarest word of a form is, in the list or else in the pairs."""
        return min(
            self.words.zipf(word)
            or max(8 + math.log10(self.counts[word] + 1e-9) - self._log_total, 0)
            for word in words_of(form)
        )

    def _priority(self, weighted: tuple[float, str]) -> float:
        return weighted[0] + self.zipf(weighted[1])

    def _spellings(self, bare: str) -> list[str]:
        known = self._by_skeleton.get(bare, []) + self.words.by_skeleton.get(bare, [])[:_MOST]
        return list(dict.fromkeys(known))

    def _like(self, bare: str) -> Iterator[tuple[float, str]]:
        return ((math.log(count), form) for form, count in self._like_seen.get(bare, {}).items())

    def _rewritten(self, bare: str) -> Iterator[tuple[float, str]]:
        for variant, weight in self._rewrites.variants(bare).items():
            if variant in self._by_skeleton or variant in self.words.by_skeleton:
                yield from ((weight, word) for word in self._spellings(variant))
            if variant in self._like_seen:
                yield weight - 1, self._like_seen[variant].most_common(1)[0][0]

    def _split(self, bare: str) -> Iterator[tuple[float, str]]:
        for cut in range(1, len(bare)):
            halves = [self._spellings(half) for half in (bare[:cut], bare[cut:])]
            if all(halves):
                first, second = (max(half, key=self.zipf) for half in halves)
                if self.counts[first] and self.counts[second]:
                    yield math.log(min(cut, len(bare) - cut)), first + self._joiner + second


class Rewrites:
    """Rewrites of skeletons, each with its log-probability of applying where it could.

    Args:
        changes: The skeletons of tokens that were changed, with those of their forms.
    """

    def __init__(self, changes: Collection[tuple[str, str]]) -> None:
        used = Counter(rewrite for change in changes for rewrite in _rewrites(*change))
        chances = Counter(piece for token, _ in changes for _, piece in _pieces(f"^{token}$"))
        self._rules: dict[str, list[tuple[float, str]]] = {}  # the likeliest first
        for (old, new), count in sorted(used.items(), key=lambda item: (-item[1], item[0])):
            weight = math.log((count - 0.7) / (chances[old] + 3))
            self._rules.setdefault(old, []).append((weight, new))
        letters = Counter("".join(form for _, form in sorted(changes)))
        self._letters = [letter for letter, _ in letters.most_common(_ALPHABET) if letter.isalpha()]

    def variants(self, word: str) -> dict[str, float]:
        """Return what one edit, or two learned ones, make of a skeleton, with their weights."""
        variants = dict.fromkeys(self._one_letter_off(word), _UNSEEN)
        once = sorted(self._rewritten(0, word), reverse=True)
        twice = [second for first in once[:_CONTINUED] for second in self._rewritten(*first)]
        variants.update((variant, weight) for weight, variant in sorted(once + twice))
        variants.pop(word, None)
        return variants

    def _rewritten(self, so_far: float, word: str) -> Iterator[tuple[float, str]]:
        marked = f"^{word}$"
        for start, old in _pieces(marked):
            for weight, new in self._rules.get(old, ()):
                if so_far + weight <= _UNSEEN:
                    break
                yield so_far + weight, (marked[:start] + new + marked[start + len(old) :])[1:-1]

    def _one_letter_off(self, word: str) -> Iterator[str]:
        for cut in range(len(word) + 1):
            head, tail = word[:cut], word[cut:]
            yield head + tail[1:]
            yield head + tail[1:2] + tail[:1] + tail[2:]
            for letter in self._letters:
                yield head + letter + tail
                yield head + letter + tail[1:]


def _pieces(word: str) -> Iterator[tuple[int, str]]:
    for start in range(len(word)):
        for end in range(start + 1, min(start + _LONGEST + 2, len(word)) + 1):
            yield start, word[start:end]


@functools.lru_cache(1 << 14)
def _rewrites(token: str, form: str) -> frozenset[tuple[str, str]]:
    """Return each difference with a letter of context on neither, either and both sides."""
    matcher = difflib.SequenceMatcher(None, token, form, autojunk=False)
    if matcher.ratio() < 0.5:  # another word, not another spelling
        return frozenset()
    marked = f"^{token}$"
    return frozenset(
        (left + token[start:end] + right, left + form[new_start:new_end] + right)
        for kind, start, end, new_start, new_end in matcher.get_opcodes()
        if kind != "equal" and max(end - start, new_end - new_start) <= _LONGEST
        for left in ("", marked[start])
        for right in ("", marked[end + 1])
        if left or right or start < end
    )
