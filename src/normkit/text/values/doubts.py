"""Cells that read as numbers but may be something else, judged by their whole column."""

from normkit.text.values import headers
from normkit.text.values.evidence import Undecided
from normkit.text.values.profile import Profile
from normkit.text.values.units import MONEY

_QUESTIONS = {
    "suffix": "may be a number or a label",  # 401k, 4K, 0.5 M
    "exponent": "may be a number or a code",  # 4172e6
    "fraction": "may be a fraction, a date or a score",  # 3/4
    "brackets": "may or may not be negative",  # (1999), 1999-
    "plus": "may need its plus",  # +44, or +1.5 behind the winner
}


def shown_numbers(profile: Profile) -> set[str]:
    """Return the doubts that a column's other cells, or its name, remove."""
    first, words, header = profile.first, profile.words, headers.unit_in(profile.name)
    money = any(unit and unit.dimension == MONEY for unit in (header, *profile.units))
    signed = headers.SIGNED.search(words)
    large = money or headers.LARGE.search(words) or headers.scale_in(profile.name)
    labels = "label" in first
    # Brackets around every other number hold standard errors, shares or the like.
    alternating = 2 * profile.doubts["brackets"] >= max(profile.numbers, 4)
    shown = {
        "suffix": (large or "shows suffix" in first)
        and not (labels or headers.MEASURED.search(words)),
        "exponent": "shows exponent" in first and not labels,
        "fraction": "shows fraction" in first or profile.units or profile.settings.bare_unit,
        "brackets": (money or signed) and not (alternating or first.keys() & {"minus", "range"}),
        "plus": signed or "minus" in first,
    }
    return {doubt for doubt in _QUESTIONS if shown[doubt] or profile.settings.kind}


def check_numbers(profile: Profile, *, told: bool) -> None:
    """Raise Undecided unless a column's cells are surely numbers.

    ``told`` means that the user gave this column a setting that only numbers have.
    """
    first, fix = profile.first, "Pass --kind COLUMN=number or COLUMN=code."
    for doubt in sorted(profile.doubts.keys() - shown_numbers(profile)):
        raise Undecided(f"{first[doubt]!r} {_QUESTIONS[doubt]}. {fix}")
    if told or profile.settings.kind:
        return
    if 0 < profile.phones == profile.numbers:
        raise Undecided(f"{first['number']!r} may be a number or a code. {fix}")
    if "threes" in first and 4 * profile.numbers < 3 * profile.filled:
        raise Undecided(f"among other text, {first['threes']!r} may be several numbers. {fix}")
    plural = "whole" in first and headers.PLURAL.search(profile.words) and "no pair" not in first
    if "pair" in first and ("list" in first or plural) and not profile.settings.decimal:
        raise Undecided(f"{first['pair']!r} may be a number or a list of two. {fix}")
