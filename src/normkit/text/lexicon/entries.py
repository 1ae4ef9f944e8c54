"""What a lexicon's file says, checked: a flat list of entries, and the layer of each class.

A form is written with words, ``{slots}`` and ``[optional parts]``.
"""

import graphlib
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from normkit.errors import unknown
from normkit.text.rules_file import Place, RulesFile

MOST_CHARACTERS = 500
MOST_OPTIONAL = 6  # each doubles the phrasings

_MARKUP = re.compile(r"[][{}]")
_PIECE = re.compile(r"\\(?P<escaped>[][{}])|\{(?P<slot>[^{}]*)\}|(?P<mark>[][{}])|.", re.DOTALL)
_SLOT = re.compile(r"\s*(?:([\w-]+)\s*:\s*)?([\w-]+)\s*")

NUMBER, TEXT = "number", "text"
MOST_LAYERS = 32
MOST_ENTRIES = 2_000_000

_SWITCHES = {"word_boundaries": True, "case_sensitive": False}
_KEYS = ("format_version", *_SWITCHES, "fillers", "keep", "classes", "commands")
_SHOWN_NAMES = 30

_Names: TypeAlias = Mapping[str, Collection[str]]  # of the "classes" and of the "commands"


class NotationError(ValueError):
    """A mistake in a form. Whoever catches it knows the place."""


class Slot(NamedTuple):
    """``{name:kind}``, where the kind is a class. ``{kind}`` is named after it."""

    name: str
    kind: str


Phrasing: TypeAlias = tuple[str | Slot, ...]


class Part(NamedTuple):
    pieces: Phrasing
    optional: bool


def read_form(form: str) -> list[Part]:
    if len(form) > MOST_CHARACTERS:
        raise NotationError(f"It is over the limit of {MOST_CHARACTERS} characters. Shorten it.")
    if not _MARKUP.search(form):
        return [Part((form,), False)]
    parts: list[Part] = []
    pieces: list[str | Slot] = []
    optional = False
    for piece in _PIECE.finditer(form):
        if piece["slot"] is not None:
            pieces.append(_read_slot(piece["slot"]))
        elif piece["mark"] == ("]" if optional else "["):
            parts.append(Part(tuple(pieces), optional))
            pieces, optional = [], not optional
        elif mark := piece["mark"]:
            raise NotationError(
                f"The {mark} at character {piece.end()} has no partner, or is nested. For the "
                f"character itself, write \\{mark} in single quotes."
            )
        else:
            pieces.append(piece["escaped"] or piece[0])
    if optional:
        raise NotationError("An optional part is not closed. Add its ].")
    if sum(part.optional for part in parts) > MOST_OPTIONAL:
        raise NotationError(f"It has over {MOST_OPTIONAL} optional parts. Write it as two forms.")
    names = [slot.name for part in (*parts, Part(tuple(pieces), False)) for slot in slots(part[0])]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise NotationError(f"Two slots are named {twice!r}. Name one, as in {{other:{twice}}}.")
    return [*parts, Part(tuple(pieces), False)]


def slots(pieces: Iterable[str | Slot]) -> list[Slot]:
    return [piece for piece in pieces if isinstance(piece, Slot)]


def phrasings(form: list[Part]) -> list[Phrasing]:
    """Return a form with and without each of its optional parts."""
    choices = [(part.pieces, ()) if part.optional else (part.pieces,) for part in form]
    return [_joined(chosen) for chosen in itertools.product(*choices)]


def template(canonical: list[Part], filled: Collection[Slot]) -> Phrasing:
    """Return a canonical form with those of its optional parts whose slots are ``filled``."""
    written = _joined(
        part.pieces
        for part in canonical
        if not part.optional or all(slot in filled for slot in slots(part.pieces))
    )
    for slot in filled:
        if slot not in written:
            raise NotationError(
                f"The canonical form would lose {_shown(slot)}. Add the slot there, in an "
                "optional part of its own if need be."
            )
    for slot in slots(written):
        if slot not in filled:
            raise NotationError(
                f"The canonical form needs {_shown(slot)}, which this may leave empty. Require "
                "it here, or put it in [brackets] there."
            )
    return written


def _read_slot(inside: str) -> Slot:
    if not (found := _SLOT.fullmatch(inside)):
        raise NotationError(
            f"Cannot read the slot {{{inside}}}. Write {{class}} or {{name:class}}."
        )
    return Slot(found[1] or found[2], found[2])


def _shown(slot: Slot) -> str:
    return f"{{{slot.name}}}" if slot.name == slot.kind else f"{{{slot.name}:{slot.kind}}}"


def _joined(parts: Iterable[Phrasing]) -> Phrasing:
    """Put parts end to end, without the spaces that a missing one leaves."""
    joined: list[str | Slot] = []
    for is_slot, group in itertools.groupby(itertools.chain(*parts), lambda p: isinstance(p, Slot)):
        run = list(group)
        joined += run if is_slot else [re.sub(r"\s+", " ", "".join(map(str, run)))]
    if joined and isinstance(joined[0], str):
        joined[0] = joined[0].lstrip()
    if joined and isinstance(joined[-1], str):
        joined[-1] = joined[-1].rstrip()
    return tuple(filter(None, joined))


class Entry(NamedTuple):
    """One ``phrasing`` of a class or command, and the ``template`` that it is rewritten to."""

    place: Place
    phrasing: Phrasing
    template: Phrasing

    @property
    def name(self) -> str:
        return str(self.place[1])

    @property
    def is_command(self) -> bool:
        return self.place[0] == "commands"


def read_switches(rules: RulesFile) -> dict[str, bool]:
    rules.expect_keys((), rules.content, _KEYS)
    switches = {name: rules.content.get(name, default) for name, default in _SWITCHES.items()}
    return {name: rules.expect((name,), on, bool) and on for name, on in switches.items()}


def read_strings(rules: RulesFile, place: Place, value: object) -> Iterator[tuple[Place, str]]:
    if rules.expect(place, value, list):
        assert isinstance(value, list)
        for index, item in enumerate(value):
            if rules.expect((*place, index), item, str):
                yield (*place, index), item


def read_entries(rules: RulesFile) -> list[Entry]:
    entries: list[Entry] = []
    tables = {section: dict(_tables(rules, section)) for section in ("classes", "commands")}
    for section, named in tables.items():
        for name, table in named.items():
            for canonical, others in table.items():
                entries += _entries(rules, (section, name, canonical), others, tables)
                if len(entries) > MOST_ENTRIES:
                    limit = f"This passes the limit of {MOST_ENTRIES:,} phrasings. Use fewer."
                    rules.complain((section, name, canonical), limit)
                    rules.check()
    return entries


def find_layers(rules: RulesFile, entries: Sequence[Entry]) -> dict[str, int]:
    """Put each class one layer above the highest that its patterns name."""
    uses: dict[str, dict[str, Place]] = {}
    for entry in entries:
        for slot in () if entry.is_command else slots(entry.phrasing):
            uses.setdefault(entry.name, {}).setdefault(slot.kind, entry.place)
    layers: dict[str, int] = {}
    for name in in_order(rules, uses, "A class cannot be made of itself: remove one of the slots."):
        layers[name] = max((layers[used] + 1 for used in uses.get(name, ())), default=0)
        if layers[name] == MOST_LAYERS + 1:
            rules.complain(("classes", name), f"It lies above the limit of {MOST_LAYERS} layers.")
    return layers


def in_order(rules: RulesFile, graph: Mapping[str, Mapping[str, Place]], advice: str) -> list[str]:
    """Return a graph's nodes, each after those that it leads to, or complain of a cycle."""
    try:
        return list(graphlib.TopologicalSorter(graph).static_order())
    except graphlib.CycleError as error:
        cycle = error.args[1][::-1]
        shown = " > ".join(cycle[:_SHOWN_NAMES]).replace("\n", " ")
        more = " > ..." * (len(cycle) > _SHOWN_NAMES)
        rules.complain(graph[cycle[0]][cycle[1]], f"This is a cycle: {shown}{more}. {advice}")
        return []


def _tables(rules: RulesFile, section: str) -> Iterator[tuple[str, dict[str, Any]]]:
    tables = rules.content.get(section, {})
    for name, table in tables.items() if rules.expect((section,), tables, dict) else ():
        place = section, name
        if not (isinstance(name, str) and re.fullmatch(r"[\w-]+", name)):
            rules.complain(place, "A name has only letters, digits, - and _. Rename it.")
        elif section == "classes" and name in (NUMBER, TEXT):
            rules.complain(place, f"The class {name!r} is built in. Choose another name.")
        elif not (isinstance(table, dict) and table):
            example = '"canonical form" = ["another phrasing"]'
            rules.complain(place, f"Write [{section}.{name}], and under it lines like {example}.")
            yield name, {}  # so that its uses are not mistakes too
        else:
            yield name, table


def _entries(rules: RulesFile, place: Place, others: object, names: _Names) -> Iterator[Entry]:
    canonical = None
    for at, written in [(place, str(place[-1])), *read_strings(rules, place, others)]:
        try:
            form = read_form(written)
            for slot in slots(piece for part in form for piece in part.pieces):
                _check_kind(slot.kind, place, names)
            canonical = canonical or form
            for phrasing in phrasings(form):
                yield Entry(at, phrasing, template(canonical, slots(phrasing)))
        except NotationError as error:
            rules.complain(at, str(error))
            if canonical is None:
                return


def _check_kind(kind: str, place: Place, names: _Names) -> None:
    classes = names["classes"]
    if kind == TEXT and place[0] != "commands":
        raise NotationError("Only a command can have a slot of free text. Move it to [commands].")
    if kind in classes or kind in (NUMBER, TEXT):
        return
    if kind in names["commands"]:
        raise NotationError(f"{kind!r} is a command, and a slot takes a class. Define one.")
    if len(classes) > _SHOWN_NAMES:
        raise NotationError(f"Unknown class {kind!r}. Define it as [classes.{kind}].")
    raise NotationError(str(unknown("class", kind, [NUMBER, TEXT, *classes])))
