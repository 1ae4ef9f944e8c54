"""The sentences, words and stems of English text, and the phrases that could be keyphrases."""

import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from normkit._extras import require
from normkit.text.cleaning import composed

WORD = re.compile(r"[^\W_](?:[^\W_]|[\u0300-\u036f]|[-'\u2019.&](?=[^\W_])|(?<=\d),(?=\d))*+")
POSSESSIVE = re.compile(r"['\u2019][sS]$")
LONGEST_WORD = 64

LONGEST_PHRASE = 4  # words


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


STOP_WORDS = _words("""
    a about above across after again against all almost along already also although always am among
    an and another any anyone anything are aren't around as at be because been before being below
    between both but by can can't cannot could couldn't did didn't do does doesn't doing don't down
    during each either else even ever every few for from further had hadn't has hasn't have haven't
    having he he'd he'll her here hers herself him himself his how however i i'd i'll i'm i've if in
    into is isn't it its itself just let many may me might more most much must my myself neither no
    nor not now of off often on once only onto or other others our ours ourselves out over own per
    said same say says shall she she'd she'll should shouldn't since so some something still such
    than that the their theirs them themselves then there these they they'd they'll they're they've
    this those though through thus to too toward towards under until up upon us very via was wasn't
    we we'd we'll we're we've were weren't what when where whether which while who whom whose why
    will with within without won't would wouldn't yet you you'd you'll you're you've your yours
""")
TITLES = _words("""
    capt col dr gen gov lt mr mrs ms prof rep rev sen sgt captain coach colonel director doctor
    governor judge justice mayor minister officer president professor secretary senator sir
    agent attorney chairman chief commissioner detective inspector representative sergeant sheriff
""")
_ABBREVIATIONS = _words("""
    capt col dr gen gov lt mr mrs ms prof rep rev sen sgt jr sr st mt inc corp co ltd vs no fig
    jan feb aug sept oct nov dec
""")
_STOP = re.compile(r"""(?<![.!?])[.!?]++["'\u2019\u201d)\]]*+\s++|\n\s*+""")
_LAST_WORD = re.compile(r"[^\W\d_]+$")
_NOT_ALPHANUMERIC = re.compile(r"[\W_]+")


def sentence_spans(text: str) -> Iterator[tuple[int, int]]:
    """Cut a text into sentences, each with the space after it.

    >>> text = "Dr. Lee left the U.S. on time. Why?"
    >>> [text[start:end] for start, end in sentence_spans(text)]
    ['Dr. Lee left the U.S. on time. ', 'Why?']
    """
    start = 0
    for stop in _STOP.finditer(text):
        before = _LAST_WORD.search(text[max(stop.start() - 6, 0) : stop.start()])
        short = before and (len(before[0]) == 1 or before[0].lower() in _ABBREVIATIONS)
        abbreviated = short and stop[0][0] == "." and "\n" not in stop[0]
        if not (abbreviated or text[stop.end() : stop.end() + 1].islower()):
            yield start, stop.end()
            start = stop.end()
    if start < len(text):
        yield start, len(text)


def is_stop_word(word: str) -> bool:
    """Whether a word means little alone. In capitals it may be a name, as are "US" and "WHO"."""
    plain = POSSESSIVE.sub("", word).lower().replace("\u2019", "'")
    return plain in STOP_WORDS and not (len(word) > 1 and word.isupper())


@functools.lru_cache(1 << 16)
def stem(word: str) -> str:
    """Return the Snowball stem of a word, without its case and punctuation.

    >>> stem("Anti-EPA"), stem("riders'"), stem("U.S.")
    ('antiepa', 'rider', 'us')
    """
    plain = composed(word.lower())[:LONGEST_WORD]
    return _stemmer()().stemWord(_NOT_ALPHANUMERIC.sub("", POSSESSIVE.sub("", plain)))


def phrase_key(phrase: str) -> str:
    """Return what the spellings and inflections of a phrase have in common."""
    return " ".join(map(stem, WORD.findall(phrase)))


@functools.cache
def _stemmer() -> Callable[[], Any]:
    """Return a maker of stemmers, since each keeps state and so cannot serve two threads."""
    snowball = require("snowballstemmer", extra="text", purpose="Finding keyphrases")
    return functools.partial(snowball.stemmer, "english")


class _Word(NamedTuple):
    start: int
    end: int
    stem: str
    stop: bool
    capital: bool


@dataclass(slots=True)
class Phrase:
    """A phrase as it is first written. The counts are of its occurrences."""

    text: str
    sentence: int  # the first that has it
    places: list[int] = field(default_factory=list)  # in words from the document's start
    before: list[str] = field(default_factory=list)  # the neighbour's stem, or "" at punctuation
    after: list[str] = field(default_factory=list)
    capitalized: int = 0  # other than as a sentence's first word
    opening: int = 0  # no content word stands right before it
    closing: int = 0
    within_name: int = 0


class Document(NamedTuple):
    phrases: dict[str, Phrase]  # by their stems
    words: int


def parsed(text: str) -> Document:
    """List the runs of up to four words, without punctuation or a stop word at either end."""
    phrases: dict[str, Phrase] = {}
    count = 0
    for sentence, span in enumerate(sentence_spans(text)):
        opened = count
        for run in _runs(text, *span):
            for first, last in _spans(run):
                words = run[first : last + 1]
                key = " ".join(word.stem for word in words)
                if (phrase := phrases.get(key)) is None:
                    written = POSSESSIVE.sub("", text[words[0].start : words[-1].end])
                    phrase = phrases[key] = Phrase(" ".join(written.split()), sentence)
                before = run[first - 1] if first else None
                after = run[last + 1] if last + 1 < len(run) else None
                capital = words[0].capital and words[-1].capital
                phrase.places.append(count + first)
                phrase.before.append(before.stem if before else "")
                phrase.after.append(after.stem if after else "")
                phrase.capitalized += capital and count + last > opened
                phrase.opening += not before or before.stop
                phrase.closing += not after or after.stop
                phrase.within_name += capital and any(
                    word and word.capital and not word.stop for word in (before, after)
                )
            count += len(run)
    return Document(phrases, count)


def _spans(run: list[_Word]) -> Iterator[tuple[int, int]]:
    for first, word in enumerate(run):
        if not word.stop:
            ends = range(first, min(first + LONGEST_PHRASE, len(run)))
            yield from ((first, last) for last in ends if not run[last].stop)


def _runs(text: str, start: int, end: int) -> Iterator[list[_Word]]:
    """Yield the stretches of a sentence that lie between punctuation."""
    run: list[_Word] = []
    for match in WORD.finditer(text, start, end):
        if run and not text[run[-1].end : match.start()].isspace():
            yield run
            run = []
        word = match[0]
        stop = is_stop_word(word) or not 1 < len(word) <= LONGEST_WORD
        run.append(_Word(*match.span(), stem(word), stop, word[0].isupper()))
    yield run
