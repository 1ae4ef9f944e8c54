# ruff: noqa: RUF001
"""What is typed for a language's letters by someone who writes in another's script."""

import re
from pathlib import Path

from normkit.errors import FileError, unknown
from normkit.tables.decoding import Encoding
from normkit.tables.lines import read_lines
from normkit.text.scripts.folding import LANGUAGES, folded_letters
from normkit.text.scripts.perso_arabic import AE, FARSI_YEH, HEH, KAF, KEHEH, OE, YEH, YEH_BARREE

_QUOTED = re.compile(r'^"(.*)"$')

# An empty stand-in drops the letter, as Arabic and Persian drop short vowels. A letter that is
# among its own stand-ins is sometimes typed rightly.
_SORANI = {
    "ئا": ["ا", "آ"],
    "ئە": ["ا", "أ"],
    "ئێ": ["ا", "إ"],
    "ت": ["ت", "ط"],
    "ز": ["ز", "ذ", "ض", "ظ"],
    "س": ["س", "ث", "ص"],
    "ڕ": ["ر"],
    "ڵ": ["ل"],
    "و": ["و", ""],
    "وو": ["و"],
}
_DOMINATED = {
    "ckb-fa": _SORANI
    | {"ڤ": ["و"], OE: ["و", ""], AE: [HEH, f"{HEH}\u200c", ""], "ێ": [FARSI_YEH, YEH, ""]},
    "ckb-ar": _SORANI
    | {"ڤ": ["و", "ف"], OE: ["و", "ؤ", ""], AE: [HEH, "ة"], "ێ": [YEH, "ئ", ""]}
    | {FARSI_YEH: [YEH], KEHEH: [KAF], "پ": ["پ", "ب"], "چ": ["چ", "ج"]}
    | {"گ": ["گ", KAF], "ژ": ["ژ", "ز"]},
    "ks-ur": {"ۄ": ["و"], OE: ["و"], "ٲ": ["ا"], "ٳ": ["ا", "إ"], "ؠ": [YEH_BARREE]}
    | {"و\u0657": ["و"], f"{YEH_BARREE}\u065a": [YEH_BARREE]},
}
TABLES = (*_DOMINATED, *(language for language in LANGUAGES if folded_letters(language)))


def built_in(name: str) -> dict[str, list[str]]:
    """Return a table for two languages, or for one the reverse of its fold."""
    if name not in TABLES:
        raise unknown("table", name, TABLES)
    if name in _DOMINATED:
        return _DOMINATED[name]
    table: dict[str, list[str]] = {}
    for variant, letter in folded_letters(name).items():
        table.setdefault(letter, []).append(variant)
    return table


def read_stand_ins(path: Path, encoding: Encoding = None) -> dict[str, list[str]]:
    """Read rows of a letter and its stand-ins, with tabs between. ``NULL`` drops the letter.

    Spaces beside a stand-in count, since it may end its word. The first row may be a header.
    """
    table: dict[str, list[str]] = {}
    rows = (line for line in read_lines(path, encoding=encoding) if line.text.strip())
    for index, line in enumerate(rows):
        first, *cells = (_QUOTED.sub(r"\1", cell) for cell in line.text.split("\t"))
        letter = first.strip()
        stand_ins = ["" if cell.strip() == "NULL" else cell for cell in cells if cell.strip()]
        if not (letter and stand_ins):
            raise FileError(
                f"{path}, line {line.number}: a row needs a letter and then its stand-ins, with "
                "tabs between. Write NULL for a stand-in that drops the letter."
            )
        if index or not (letter.isascii() and len(letter) > 3):
            table[letter] = list(dict.fromkeys(table.get(letter, []) + stand_ins))
    if not table:
        raise FileError(f"{path} has no letters. Give a row for each: a letter, a tab, a stand-in.")
    return table
