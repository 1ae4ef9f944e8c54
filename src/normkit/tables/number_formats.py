"""What a spreadsheet's number format adds to a cell's meaning: a unit, a prefix or zeros."""

import decimal
import functools
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass

_TOKEN = re.compile(r'"[^"]*"|[\\_*].|\[[^\]]*\]|General|E[+-]|.', re.IGNORECASE | re.DOTALL)
_CONDITION = re.compile(r"\[([<>=]=?|<>)(-?\d+(?:\.\d+)?)\]")
_COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    "=": operator.eq,
    "==": operator.eq,
    "<>": operator.ne,
    ">=": operator.ge,
    ">": operator.gt,
}
_PLACEHOLDERS = ("0", "#", "?", "General")
# A sign and a currency leave a number a number, and so does a mark between thousands.
_DECORATION = re.compile(r"(?:[\s()+\-−]|[A-Z]{0,2}[$¢-¥\u20a0-\u20bf]|kr\.?|zł|Kč)*+")
_GROUPING = re.compile(r"[\s,']*")


@dataclass(frozen=True)
class _Section:
    """One of a format's parts, such as ``"ID"000-00``. They are separated by semicolons."""

    condition: tuple[str, float] | None
    literals: Sequence[str]  # the text before each whole digit, and then after the number
    least_digits: int  # before the point
    least_places: int  # after it, in a code such as 008.40
    adds_meaning: bool

    def show(self, magnitude: float) -> str:
        *before, after = self.literals
        if not before:
            return after
        whole, _, places = f"{decimal.Decimal(str(magnitude)):f}".partition(".")
        digits = list(whole.zfill(self.least_digits))
        pieces = [literal + (digits.pop() if digits else "") for literal in before[:0:-1]]
        places = places.rstrip("0").ljust(self.least_places, "0")
        return "".join([before[0], *digits, *reversed(pieces), places and f".{places}", after])


def shown_text(number: float, number_format: str) -> str | None:
    r"""Return a number as a sheet shows it, but unrounded; or None if it is just the number.

    Example:
        >>> shown_text(12.5, r"0\%"), shown_text(42, '"ID"0000'), shown_text(0.5, "0%")
        ('12.5%', 'ID0042', None)
    """
    sections = _sections(number_format)
    if not any(section.adds_meaning for section in sections):
        return None
    section = _section_for(number, sections)
    # Words alone may stand for 0 or 1, as "Yes" does. For any other number they would hide it.
    if not section.adds_meaning or (len(section.literals) == 1 and number not in (0, 1)):
        return None
    text = section.show(abs(number)).strip()
    shows_sign = "".join(section.literals).strip() != "".join(sections[0].literals).strip()
    return f"-{text}" if number < 0 and (section.condition or not shows_sign) else text


def shown_string(text: str, number_format: str) -> str:
    """Return a text cell as a sheet shows it. In its format, ``@`` stands for the text.

    Example:
        >>> shown_string("7a", '"ID"@'), shown_string("7a", "0.00;-0.00;0;_(@_)")
        ('ID7a', '7a')
    """
    tokens = _split(number_format)[-1]
    if "@" not in tokens or not text.strip():
        return text
    shown = "".join(text if token == "@" else _literal(token) for token in tokens)
    return text if shown.strip() == text.strip() else shown


def _section_for(number: float, sections: Sequence[_Section]) -> _Section:
    """Without conditions, the sections are for positive numbers, negative ones and zero."""
    usual = [(">=" if len(sections) == 2 else ">", 0), ("<", 0)]
    for section, default in zip(sections[:-1], usual, strict=False):
        comparison, bound = section.condition or default
        if _COMPARISONS[comparison](number, bound):
            return section
    return sections[-1]


@functools.lru_cache(maxsize=1024)
def _sections(number_format: str) -> list[_Section]:
    return [_parse(tokens) for tokens in _split(number_format)[:3]]  # a fourth is for text


@functools.lru_cache(maxsize=1024)
def _split(number_format: str) -> list[list[str]]:
    """Return the tokens of each section."""
    groups: list[list[str]] = [[]]
    for token in _TOKEN.findall(number_format):
        if token == ";":
            groups.append([])
        else:
            groups[-1].append("General" if token.lower() == "general" else token)
    return groups


def _parse(tokens: Sequence[str]) -> _Section:
    condition, literals, code = None, [""], ""
    for token in tokens:
        if found := _CONDITION.fullmatch(token):
            condition = found[1], float(found[2])
        elif token in _PLACEHOLDERS or token.upper() in (".", ",", "%", "/", "@", "E+", "E-"):
            code += "#" if token == "General" else token
            if token in _PLACEHOLDERS and "." not in code:
                literals.append("")
        else:
            literals[-1] += _literal(token)
    whole, _, places = code.partition(".")
    # A percentage, an exponent, a fraction, or a comma that divides by 1,000: the digits that are
    # shown are then not those of the number.
    rescaled = re.search(r"[%/@Ee]|,(?![0#?])", code)
    is_padded = whole.count("0") > 1 and "," not in whole
    is_plain = (
        not is_padded
        and _DECORATION.fullmatch(literals[0] + literals[-1])
        and _GROUPING.fullmatch("".join(literals[1:-1]))
    )
    adds_meaning = not (rescaled or is_plain)
    least_places = places.count("0") if is_padded else 0
    return _Section(condition, literals, whole.count("0"), least_places, adds_meaning)


def _literal(token: str) -> str:
    if token.startswith("[$"):  # a currency and a locale, as in [$€-407]
        return token[2:-1].partition("-")[0]
    if token[0] in "[_*":  # a colour, or padding
        return ""
    return token[1:-1] if token[0] == '"' else token[-1]
