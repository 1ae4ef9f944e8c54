"""TOML files that people write by hand, and their mistakes, each with its line and key."""

import json
import re
import tomllib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, Self, TypeAlias

from normkit.errors import FileError, OptionError, unknown
from normkit.tables.decoding import Encoding
from normkit.tables.text import read_text

Place: TypeAlias = tuple[str | int, ...]  # the keys and list indices that lead to a value

FORMAT_VERSION = 1
MOST_BYTES = 32 << 20

_SHOWN_MISTAKES = 20
_DEEPEST_KEY = 100  # tomllib takes quadratic time over the parts of a dotted key
_KINDS = {bool: "true or false", str: "text in quotes", list: "a list", dict: "a table"}
_TOKEN = re.compile(
    r"""  \"{3} (?: [^"\\] | \\. | "(?!"") )*+ "{0,5}  |  '{3} (?: [^'] | '(?!'') )*+ '{0,5}
        | " (?: [^"\\\n] | \\. )*+ "?  |  ' [^'\n]*+ '?
        | \# [^\n]*+  |  [^\s"'\#=.,\[\]{}]++  |  [=.,\[\]{}\n]
    """,
    re.VERBOSE | re.DOTALL,
)


class RulesFile:
    """The ``content`` of a file, which collects complaints about it until ``check`` is called."""

    def __init__(
        self,
        content: Mapping[str, Any],
        name: str = "",
        source: str = "",
        newest: int = FORMAT_VERSION,
    ) -> None:
        self.content, self._name, self._source = content, name, source
        self._mistakes: dict[tuple[Place, str], None] = {}
        version = content.get("format_version", newest)
        if version not in range(1, newest + 1):
            newer = isinstance(version, int) and version > newest
            advice = "Upgrade normkit." if newer else f"Write {newest}, without quotes."
            found = f"This normkit reads version {newest}, not {version!r:.20}."
            self.complain(("format_version",), f"{found} {advice}")
            self.check()

    @classmethod
    def read(cls, path: Path, encoding: Encoding = None, newest: int = FORMAT_VERSION) -> Self:
        source = read_text(path, limit=MOST_BYTES, encoding=encoding)
        try:
            _refuse_deep_keys(source)
            return cls(tomllib.loads(source), str(path), source, newest)
        except RecursionError:
            raise FileError(f"{path} nests lists or tables too deeply. Flatten them.") from None
        except ValueError as error:
            raise FileError(_syntax_error(path, source, str(error))) from None

    def complain(self, place: Place, message: str) -> None:
        self._mistakes[place, message] = None

    def expect(self, place: Place, value: object, kind: type) -> bool:
        """Return whether a value is of a kind, and complain if it is not."""
        if not (fits := isinstance(value, kind)):
            self.complain(place, f"Write {_KINDS[kind]} here, not {value!r:.60}.")
        return fits

    def expect_keys(self, place: Place, table: Mapping[str, Any], known: Collection[str]) -> None:
        for key in table:
            if key not in known:
                self.complain((*place, key), str(unknown("key", str(key)[:80], known)))

    def check(self) -> None:
        """Raise one error that lists the complaints so far, if there are any."""
        if not self._mistakes:
            return
        lines = dict(reversed(list(_lines(self._source))))
        found = [(_line_of(place, lines), place, message) for place, message in self._mistakes]
        found.sort(key=lambda mistake: mistake[0])
        listed = []
        for line, place, message in found[:_SHOWN_MISTAKES]:
            where = [self._name, f"line {line:,}" if line else "", key_of(place)]
            listed.append(f"{', '.join(filter(None, where)) or 'The rules'}: {message}")
        if more := found[_SHOWN_MISTAKES:]:
            listed.append(f"And {len(more):,} more.")
        raise (FileError if self._name else OptionError)("\n".join(listed))


def key_of(place: Place) -> str:
    """Write a place as a dotted key, with a list's items counted from 1.

    >>> key_of(("classes", "action", "turn on", 0))
    'classes.action."turn on"[1]'
    """
    written = ""
    for part in place:
        if isinstance(part, int):
            written += f"[{part + 1}]"
        else:
            bare = re.fullmatch(r"[A-Za-z0-9_-]+", part)
            written += "." + (part[:80] if bare else json.dumps(part[:80], ensure_ascii=False))
    return written[1:]


def _line_of(place: Place, lines: Mapping[Place, int]) -> int:
    return next(filter(None, (lines.get(place[:n]) for n in range(len(place), 0, -1))), 0)


def _lines(source: str) -> Iterator[tuple[Place, int]]:
    """Yield the places in valid TOML with their lines, which tomllib does not keep."""
    repeats: dict[Place, int] = {}  # the latest index of each [[table]]
    nests: list[Place] = [()]  # the table, and within it each list or inline table that is open
    place: Place = ()
    line, in_key, header = 1, True, 0
    for token in _TOKEN.findall(source):
        if token == "\n" and len(nests) == 1:
            place, in_key, header = nests[0], True, 0
        elif token == "[" and in_key:
            place, header = (), header + 1
        elif token == "]" and header:
            if header == 2:
                repeats[place] = repeats.get(place, -1) + 1
                place += (repeats[place],)
                yield place, line
            nests, header = [place], 1
        elif token in ("[", "{"):
            yield place, line
            nests.append(place := (*place, 0) if token == "[" else place)
            in_key = token == "{"
        elif token in ("]", "}"):
            nests.pop()
            in_key = False
        elif token == ",":
            *outer, last = nests[-1]
            in_key = not isinstance(last, int) or _is_inline_table(nests)
            place = nests[-1] = nests[-1] if in_key else (*outer, int(last) + 1)
        elif token == "=":
            in_key = False
        elif token[0] not in "#.\n":
            if in_key:
                place += (repeats[place],) if header and place in repeats else ()
                place += (_unquoted(token),)
            yield place, line
        line += token.count("\n")


def _is_inline_table(nests: list[Place]) -> bool:
    """Tell a table that is a list's item from the list, whose place also ends in an index."""
    return len(nests) > 1 and nests[-1] == nests[-2]


def _unquoted(key: str) -> str:
    if key[0] == '"' and "\\" in key:
        return tomllib.loads(f"key = {key}")["key"]
    return key[1:-1] if key[0] in "\"'" else key


def _refuse_deep_keys(source: str) -> None:
    for number, line in enumerate(source.split("\n"), 1):
        if line.count(".") > _DEEPEST_KEY and _TOKEN.findall(line).count(".") > _DEEPEST_KEY:
            raise ValueError(f"A key has over {_DEEPEST_KEY} parts (at line {number}, column 1)")


def _syntax_error(path: Path, source: str, reason: str) -> str:
    lines = source.rstrip().split("\n")
    reason, _, where = reason.partition(" (at ")
    found = re.match(r"line (\d+)", where)
    number = min(int(found[1]), len(lines)) if found else len(lines)
    place = f"{path}, line {number:,}" if where else str(path)
    shown = f": {lines[number - 1].strip(' ')[:80]!r}" if where else ""
    advice = (
        "Give each key and table once."
        if re.match("Cannot (overwrite|declare)", reason)
        else "Put text, and any key with more than A-Z, digits, - and _, in straight quotes."
    )
    return f"{place} is not valid TOML ({reason:.200}){shown}. {advice}"
