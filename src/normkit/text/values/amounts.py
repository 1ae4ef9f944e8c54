"""A cell as an amount, a range or an open band: sign, number, scale, and unit or currency."""

import functools
import re
from fractions import Fraction
from typing import NamedTuple, TypeAlias

from normkit.text.values.cells import REMEMBERED
from normkit.text.values.decimals import NUMERAL, Number, read_number
from normkit.text.values.units import MONEY, RATIO, Unit, conversion, find_currency, find_unit

_SCALES = {
    **dict.fromkeys(("k", "K", "thousand"), 3),
    **dict.fromkeys(("m", "M", "mn", "Mio", "Mio.", "million", "Million"), 6),
    **dict.fromkeys(("b", "B", "bn", "Bn", "Mrd", "Mrd.", "billion", "Billion"), 9),
    **dict.fromkeys(("tn", "trillion"), 12),
}
_SCALE = re.compile("|".join(sorted(map(re.escape, _SCALES), key=len, reverse=True)))
_BETWEEN = re.compile(r" to |[-~]")
_POWER = re.compile(r"(?:(?<=m)|(?<=ft))\^?([23])$")
_BOUNDS_BEFORE = {
    **dict.fromkeys(("<=", "≤", "up to ", "at most "), "<="),
    **dict.fromkeys((">=", "≥", "at least "), ">="),
    **dict.fromkeys(("<", "less than ", "fewer than ", "under ", "below "), "<"),
    **dict.fromkeys((">", "more than ", "greater than ", "over ", "above "), ">"),
}
_BOUND = re.compile(
    rf"^(?P<before>{'|'.join(_BOUNDS_BEFORE)})|(?<=[^\s+-]) ?(?P<plus>\+)(?= [^\W\d]|$)"
    r"| (?:or|and|&) (?:(?P<more>more|over|up|above|older|higher)|less|fewer|under|below|younger)$",
    re.IGNORECASE,
)
_NO_CENTS = re.compile(r"(?<=\d)[.,]--?(?= ?[^\d ]|$)")  # 12,- €
_COUNT_WORDS = "one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
_COUNTS = {word: count for count, word in enumerate(_COUNT_WORDS, 1)}
_COUNTS |= {"single": 1, "dual": 2, "double": 2, "triple": 3, "quad": 4, "hexa": 6, "octa": 8}


class Amount(NamedTuple):
    """A number with its unit.

    Attributes:
        scale: The power of ten that a suffix such as ``k`` stood for. It is part of the number.
        spelling: The unit as it was written.
        bound: For a band, ``"<"``, ``"<="``, ``">"``, ``">="``, or the ``"+"`` of ``65+``.
        doubt: What about it may not be a number's: the ``"suffix"`` of ``401k``, the
            ``"exponent"`` of ``4172e6``, a ``"fraction"``, ``"brackets"`` or a ``"plus"``.
        shows: The doubt that it removes from its column, as ``1.2M`` does for ``350K``.
    """

    number: Number
    unit: Unit | None = None
    scale: int = 0
    spelling: str = ""
    bound: str = ""
    doubt: str = ""
    shows: str = ""

    def to(self, unit: Unit | None) -> Number:
        """Return the number in another unit of the same dimension."""
        if self.unit is None or unit is None or self.unit == unit or not unit.definition:
            return self.number
        factor, offset = conversion(self.unit, unit)
        return Number(self.number.value * factor + offset)


Amounts: TypeAlias = tuple[Amount, ...]  # one, or the two ends of a range; none if it is neither


@functools.lru_cache(REMEMBERED)
def read_amounts(text: str, mark: str) -> Amounts:
    """Read tidied text, given the decimal mark.

    >>> [(str(end.number.value), end.unit.symbol) for end in read_amounts("1,5 to 2 kg", ",")]
    [('3/2', 'kg'), ('2', 'kg')]
    """
    # Most amounts end in a digit and start with no word or bound, and the search is slow.
    usual = text[-1].isdecimal() and not (text[0].isalpha() or text[0] in "<>≤≥")
    if usual or not (found := _BOUND.search(text)):
        return _read_closed(text, mark)
    amounts = _read_closed((text[: found.start()] + text[found.end() :]).strip(), mark)
    after = found["plus"] or (">=" if found["more"] else "<=")
    bound = _BOUNDS_BEFORE.get(found["before"].lower()) if found["before"] else after
    return (amounts[0]._replace(bound=bound),) if bound and len(amounts) == 1 else ()


def _read_closed(text: str, mark: str) -> Amounts:
    if "-" in text:
        text = _NO_CENTS.sub("", text)
    if "m" in text or "ft" in text:
        text = _POWER.sub(lambda power: "²³"[power[1] == "3"], text)
    pieces = NUMERAL.split(text)  # the numerals are at the odd places
    if not 3 <= len(pieces) <= 9:
        return ()
    for at in range(2, len(pieces) - 1, 2):
        if between := _BETWEEN.search(pieces[at]):
            low = _read_end([*pieces[:at], pieces[at][: between.start()]], mark)
            high = _read_end([pieces[at][between.end() :], *pieces[at + 1 :]], mark)
            return _joined(low, high) if low and high else ()
    return (amount,) if (amount := _read_end(pieces, mark)) else ()


def read_count(text: str, mark: str) -> Amounts:
    """Read the only number among words: ``100/Box``, ``Pack of 12``, ``Quad-core``."""
    numerals = NUMERAL.findall(text)
    words = [_COUNTS[word] for word in re.findall(r"[a-z]+", text.lower()) if word in _COUNTS]
    if len(numerals or words) != 1:
        return ()
    number = read_number(numerals[0], mark) if numerals else Number(Fraction(words[0]))
    return (Amount(number),) if number else ()


def _read_end(pieces: list[str], mark: str) -> Amount | None:
    """Read one amount, which may come in parts, as ``5 ft 11 in`` does."""
    total = _read_single(pieces[0], pieces[1], pieces[2], mark)
    for numeral, after in zip(pieces[3::2], pieces[4::2], strict=True):
        part = _read_single("", numeral, after, mark)
        if not (total and part and total.unit and part.unit and total.unit.definition):
            return None
        if total.unit.dimension != part.unit.dimension or pieces[0].strip():
            return None
        factor, offset = conversion(total.unit, part.unit)
        if offset or factor.denominator != 1 or factor <= 1 or factor <= part.number.value:
            return None  # "10 kg 22 lb" says one thing twice
        total = Amount(Number(total.number.value * factor + part.number.value), part.unit)
    return total


def _read_single(before: str, numeral: str, after: str, mark: str) -> Amount | None:
    if not ((around := _read_around(before, after)) and (number := read_number(numeral, mark))):
        return None
    sign, suffix, unit, spelling = around
    scale, negative = _SCALES.get(suffix, 0), sign not in ("", "+")
    if scale or negative:
        value = number.value * 10**scale
        number = Number(-value if negative else value, max(number.places - scale, 0))
    dimension = unit.dimension if unit else None
    doubt = shows = ""
    if sign in ("(", "trailing -") and dimension != MONEY:
        doubt = "brackets"
    elif sign == "+" and dimension not in (MONEY, RATIO):
        doubt = "plus"
    elif unit:
        pass
    elif len(suffix) == 1:  # 273.15 K is a temperature, and 0.5M a concentration
        doubt = "suffix"
        shows = doubt * (mark in numeral and numeral[0] != "0" and after == suffix)
    elif suffix:
        shows = "suffix"
    elif "/" in numeral:
        doubt, shows = ("", "fraction") if re.search("[ -]", numeral) else ("fraction", "")
    elif "e" in numeral.lower():
        doubt, shows = ("exponent", "") if numeral.isalnum() else ("", "exponent")
    return Amount(number, unit, scale, spelling, "", doubt, shows)


@functools.lru_cache(1024)
def _read_around(before: str, after: str) -> tuple[str, str, Unit | None, str] | None:
    """Return what stands around a numeral: a sign, a scale's suffix, a unit and its spelling."""
    attached = after[:1].isalpha()
    signs = [sign for sign in before if sign in "+-("]
    signs += ["trailing -"] * after.rstrip().endswith("-")
    if len(signs) > 1 or after.count(")") != signs.count("("):
        return None
    spelling = re.sub(r"[+(-]", "", before).strip()
    after = after.replace(")", "").strip().removesuffix("-").removeprefix("-").strip()
    unit = find_currency(spelling) if spelling else None
    if spelling and not unit:
        return None
    suffix = ""
    if after and not unit and (unit := _find(after, attached=attached)):
        spelling, after = after, ""
    if after:
        if not (found := _SCALE.match(after)):
            return None
        suffix, rest = found[0], after[found.end() :]
        if rest and (unit or rest[0].isalpha() or not (unit := _find(rest.strip()))):
            return None
        if suffix == "b" and not unit:
            return None
        spelling = spelling or rest.strip()
    return "".join(signs), suffix, unit, spelling


def _find(text: str, *, attached: bool = False) -> Unit | None:
    return find_unit(text, attached=attached) or find_currency(text)


def _joined(low: Amount, high: Amount) -> Amounts:
    """Share what only one end says, as in ``$10-20k``. A range rises, which 3-1 does not."""
    if low.unit and not low.unit.definition and high.unit and high.unit.symbol == "m":
        high = Amount(Number(high.number.value * 10**6), scale=6)  # $1-2m
    scaled = low.number.value * 10**high.scale
    if high.scale and not low.scale and scaled <= high.number.value:
        low = low._replace(number=Number(scaled), scale=high.scale)
    first, second = low.unit or high.unit, high.unit or low.unit
    low, high = low._replace(unit=first), high._replace(unit=second)
    if first and first.dimension == MONEY:
        low, high = low._replace(doubt=""), high._replace(doubt="")
    convertible = first and second and first.definition and first.dimension == second.dimension
    if first != second and not convertible:
        return ()
    return (low, high) if low.to(second).value <= high.number.value else ()
