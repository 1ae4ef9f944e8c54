"""A lexicon, compiled: what each phrase may stand for, and a tree of patterns for each layer.

A pattern is a sequence of symbols. A symbol is a token's key, or a class's name in braces.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from normkit.text.lexicon import entries as reading
from normkit.text.lexicon.entries import NUMBER, TEXT, Entry, Phrasing, Slot, slots
from normkit.text.lexicon.words import MOST_WORDS, Phrases, Words
from normkit.text.rules_file import Place, RulesFile, key_of

MOST_SYMBOLS = 100  # in a phrase or a pattern
MOST_TEXT_PATTERNS = 1_000  # each may cost one pass over a line
MOST_MEANINGS = 100  # of one phrase or pattern: all are tried wherever it stands

_TOO_MANY_MEANINGS = (
    f"It is in over {MOST_MEANINGS} classes, which is the limit. Join some of them."
)


class Form(NamedTuple):
    """What a match means. ``pieces`` has, for each symbol of a pattern, its slot if it is one."""

    entry: Entry
    pieces: tuple[Slot | None, ...] = ()
    order: int = 0


class Match(NamedTuple):
    """``length`` tokens, of which ``free`` are free text. Without a form they stay as written."""

    length: int
    free: int = 0
    form: Form | None = None
    parts: tuple["Match", ...] = ()

    @property
    def name(self) -> str:
        return self.form.entry.name if self.form else ""

    @property
    def is_command(self) -> bool:
        return self.form is not None and self.form.entry.is_command


Readings: TypeAlias = dict[str, Match]  # the longest match of each symbol, from one token on

AS_WRITTEN = Match(1)


@dataclass(slots=True, eq=False)
class Node:
    """A place in a tree of patterns. After free text, each pattern has a branch of its own."""

    children: dict[str, "Node"] = field(default_factory=dict)
    after_text: list["Node"] = field(default_factory=list)
    forms: list[Form] = field(default_factory=list)

    def add(self, symbols: Sequence[str], form: Form) -> None:
        node = self
        for step in symbols:
            if step == symbol(TEXT):
                node.after_text.append(Node())
                node = node.after_text[-1]
            else:
                node = node.children.setdefault(step, Node())
        node.forms.append(form)


def symbol(kind: str) -> str:
    return f"{{{kind}}}"


class Grammar:
    """A file's rules. Making one reports all that is wrong with them."""

    def __init__(self, rules: RulesFile) -> None:
        self._rules = rules
        self.words = Words(**reading.read_switches(rules))
        entries = reading.read_entries(rules)
        layers = reading.find_layers(rules, entries)
        self.fillers = dict(self._listed("fillers"))
        kept = dict(self._listed("keep"))

        self.readings: dict[str, Readings] = {}
        self._add_phrases([entry for entry in entries if not _is_pattern(entry)], kept)
        try:
            self.phrases = Phrases([*self.fillers, *kept, *self.readings], self.words)
        except OverflowError:
            rules.complain((), f"The phrases pass the limit of {MOST_WORDS:,} different words.")
        rules.check()
        if not (entries or self.fillers):
            rules.complain((), "There are no rules. Add fillers, [classes] or [commands].")

        self.layers = [Node() for _ in range(max(layers.values(), default=0))]
        self.commands = Node()
        for symbols, form in self._patterns([entry for entry in entries if _is_pattern(entry)]):
            entry = form.entry
            tree = self.commands if entry.is_command else self.layers[layers[entry.name] - 1]
            tree.add(symbols, form)
            for step, slot in zip(symbols, form.pieces, strict=True):
                if slot is None:
                    self.readings.setdefault(step, {}).setdefault(step, AS_WRITTEN)
        rules.check()
        for key, readings in self.readings.items():
            if self.words.is_number(key):
                readings[symbol(NUMBER)] = AS_WRITTEN

    def _listed(self, name: str) -> Iterator[tuple[str, Place]]:
        listed = self._rules.content.get(name, [])
        for place, phrase in reading.read_strings(self._rules, (name,), listed):
            if key := self._key(place, phrase):
                yield key, place

    def _key(self, place: Place, phrase: str) -> str:
        key = self.words.key(phrase)
        if not key:
            self._rules.complain(place, "It is empty, or all optional. Give it a word.")
        elif key.count("\n") >= MOST_SYMBOLS:
            self._rules.complain(place, f"It is over the limit of {MOST_SYMBOLS} words.")
            return ""
        return key

    def _add_phrases(self, entries: Sequence[Entry], kept: dict[str, Place]) -> None:
        """Let each phrase be read as itself, as its classes, and as its canonical forms."""
        complain = self._rules.complain
        for key in kept.keys() & self.fillers.keys():
            complain(kept[key], f"It is also {key_of(self.fillers[key])}. Remove one of the two.")
        claims: dict[str, dict[str, Entry]] = {}
        rewrites: dict[str, dict[str, Place]] = {}
        for (_, template), group in itertools.groupby(entries, lambda e: (e.name, e.template)):
            members = list(group)
            match, canonical = Match(1, 0, Form(members[0])), self.words.key(_text(template))
            for entry in members:
                if not (key := self._key(entry.place, _text(entry.phrasing))):
                    continue
                readings = self.readings.setdefault(key, {key: AS_WRITTEN})
                readings[canonical] = AS_WRITTEN
                readings[symbol(entry.name)] = match
                classes = claims.setdefault(key, {})
                if (earlier := classes.setdefault(entry.name, entry)).template != template:
                    complain(entry.place, _taken(earlier))
                if len(classes) > MOST_MEANINGS:
                    complain(entry.place, _TOO_MANY_MEANINGS)
                if other := self.fillers.get(key) or kept.get(key):
                    complain(entry.place, f"It is also {key_of(other)}. Remove one of the two.")
                if key != canonical:
                    rewrites.setdefault(key, {})[canonical] = entry.place
        chained = rewrites.keys() & {end for ends in rewrites.values() for end in ends}
        graph = {key: ends for key, ends in rewrites.items() if key in chained}
        reading.in_order(self._rules, graph, "Choose one of these as the canonical form.")

    def _patterns(self, entries: Sequence[Entry]) -> Iterator[tuple[tuple[str, ...], Form]]:
        """Yield each distinct pattern, cut into tokens just as a line will be."""
        claims: dict[tuple[str, ...], dict[str, Form]] = {}
        with_text = 0
        for order, entry in enumerate(entries):
            steps = list(self._symbols(entry.phrasing))
            symbols = tuple(step for step, _ in steps)
            form = Form(entry, tuple(slot for _, slot in steps), order)
            classes = claims.setdefault(symbols, {})
            earlier = classes.setdefault("" if entry.is_command else entry.name, form)
            if len(classes) > MOST_MEANINGS:
                self._rules.complain(entry.place, _TOO_MANY_MEANINGS)
            elif mistake := _pattern_mistake(symbols, form, earlier):
                self._rules.complain(entry.place, mistake)
            elif earlier is form:
                yield symbols, form
                with_text += symbol(TEXT) in symbols
                if with_text > MOST_TEXT_PATTERNS:
                    limit = f"{MOST_TEXT_PATTERNS:,} patterns with free text"
                    self._rules.complain(entry.place, f"It passes the limit of {limit}.")
                    return

    def _symbols(self, phrasing: Phrasing) -> Iterator[tuple[str, Slot | None]]:
        for piece in phrasing:
            if isinstance(piece, Slot):
                yield symbol(piece.kind), piece
            else:
                yield from ((key, None) for key in self.phrases(piece, self.fillers).keys)


def _is_pattern(entry: Entry) -> bool:
    return entry.is_command or bool(slots(entry.phrasing))


def _text(phrasing: Phrasing) -> str:
    return "".join(map(str, phrasing))


def _taken(earlier: Entry) -> str:
    return f"It reads the same as {key_of(earlier.place)}, with another meaning. Keep one of them."


def _pattern_mistake(symbols: Sequence[str], form: Form, earlier: Form) -> str | None:
    text = symbol(TEXT)
    if all(step == text for step in symbols):
        return "It has only fillers, free text or optional parts. Require a word or a class."
    if (text, text) in itertools.pairwise(symbols):
        return "Two slots of free text meet. Put a word between them that is no filler."
    if len(symbols) > MOST_SYMBOLS:
        return f"It is over the limit of {MOST_SYMBOLS} words and slots."
    meanings = {(f.entry.name, f.entry.template, f.pieces) for f in (form, earlier)}
    return _taken(earlier.entry) if len(meanings) > 1 else None
