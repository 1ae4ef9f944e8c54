"""The steps for yes and no, and for categories that differ only in case or padding."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Set

from normkit.text.values.cells import Cell
from normkit.text.values.columns import ColumnStep, Outcome
from normkit.text.values.profile import Profile

_BOOLEANS = dict.fromkeys(("true", "yes", "y", "t", "1"), "true")
_BOOLEANS |= dict.fromkeys(("false", "no", "n", "f", "0"), "false")
_FEW_CATEGORIES = 5  # more than these must each occur twice on average


class BooleanStep(ColumnStep):
    """Writes ``true`` and ``false``."""

    def __init__(self, profile: Profile) -> None:
        super().__init__(profile, "boolean")

    def _read(self, cell: Cell) -> Outcome:
        value = _BOOLEANS.get(_folded(str(cell)))
        return Outcome(value, "boolean") if value else Outcome(str(cell), None)


class CategoryStep(ColumnStep):
    """Gives each category its most frequent spelling, without padding.

    Unless the kind was stated, case is only changed in ordinary words: ``AA`` and ``Aa`` are
    genotypes, and ``MW`` and ``mW`` units.
    """

    def __init__(self, profile: Profile) -> None:
        super().__init__(profile, "category", among_values=False)
        self._usual: dict[str, str] = {}
        categories = _categories(profile)
        answers = "yes" in categories or categories.keys() == {"y", "n"}
        for key, counts in categories.items():
            if self._settings.kind or (answers and key in _BOOLEANS) or _is_word(key, counts):
                self._usual[key] = max(counts, key=lambda s: (counts[s], _is_mixed_case(s), s))
            elif len(counts) > 1 and not self.notes:
                self.notes.append(
                    f"case may tell {' from '.join(map(repr, sorted(counts)[:2]))}. "
                    "Pass --kind COLUMN=category if it does not."
                )

    def _read(self, cell: Cell) -> Outcome:
        text = _unpadded(str(cell))
        return Outcome(self._usual.get(text.lower(), text), "category")


def mixes_booleans(profile: Profile) -> bool:
    """Whether a column says only yes and no, and one of them in several words."""
    keys = _categories(profile).keys()
    return _are_booleans(keys) and len(keys) > len({_BOOLEANS[key] for key in keys})


def mixes_spellings(profile: Profile) -> bool:
    """Whether a column repeats a few categories, and one of them in several spellings."""
    categories, spellings = _categories(profile), set(profile.spellings or ())
    indented = any(
        text.startswith(("  ", "\t")) and text.strip() not in spellings for text in spellings
    )
    repeats = len(categories) <= max(_FEW_CATEGORIES, profile.filled / 2)
    return repeats and not indented and len(categories) < len(spellings)


def _categories(profile: Profile) -> dict[str, Counter[str]]:
    categories: dict[str, Counter[str]] = defaultdict(Counter)
    for text, count in (profile.spellings or {}).items():
        categories[_folded(text)][_unpadded(text)] += count
    return categories


def _are_booleans(keys: Set[str]) -> bool:
    """``T`` and ``F`` alone may be codes, ``No`` and ``NO`` Norway, ``No`` and ``1`` counts."""
    if not (keys <= _BOOLEANS.keys() and keys & {"true", "false", "yes", "no"}):
        return False
    return any(_BOOLEANS[key] == "true" for key in keys - {"1"})


def _is_word(key: str, spellings: Iterable[str]) -> bool:
    """Whether case says nothing: every word is in one case or capitalized, and none is a symbol."""
    plain = all(
        word in (word.lower(), word.upper(), word.capitalize(), word.title())
        and (word.isdecimal() or not any(map(str.isdecimal, word)))
        for spelling in spellings
        for word in spelling.split()
    )
    letters = max(("".join(filter(str.isalpha, word)) for word in key.split()), key=len)
    return plain and len(letters) > 2 and len(set(letters)) > 1 and not key[0].isdecimal()


def _is_mixed_case(text: str) -> bool:
    return not (text.islower() or text.isupper())


def _unpadded(text: str) -> str:
    return text.strip() if "\n" in text else " ".join(text.split())


def _folded(text: str) -> str:
    return _unpadded(text).lower()
