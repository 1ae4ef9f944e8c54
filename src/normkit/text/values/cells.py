"""From a table's cell to the text that is read, and what that text's shape says."""

import decimal
import math
import re
import unicodedata
from dataclasses import dataclass
from typing import Any, TypeAlias

from normkit.tables.cells import Formatted, cell_text, cell_value

REMEMBERED = 8192  # the latest texts that were read as dates, and as amounts
LONGEST_VALUE = 200  # characters; a longer cell is text, so no number is slow to work with

# Blank wherever they stand. "Nan" is a name and "Null" a surname, so the case matters for those.
_ALWAYS_BLANK = re.compile(
    r"(?i:#?n/a|n\.a\.|#na|<na>|\(blank\)|\(null\))|NULL|null|NaN|nan|NaT|\\N|-{1,4}|\.\.\.|…|"
)
# Blank among numbers and dates. Among words NA may be Namibia, and None an answer.
_MAYBE_BLANK = re.compile(
    r"na|n\.a|none|nil|null|nan|missing|unknown|not available|not applicable|no data|tb[acd]"
    r"|n/d|n\.d\.|k\.a\.|\?{1,3}|\.\.?|\*{2,}",
    re.IGNORECASE,
)
_CODE = re.compile(
    r"0\d[\d ./-]*+"  # 007, 020 7946 0958
    r"|\+(?![\d ]++\.\d++$)[1-9](?:[ ()./-]{0,3}+\d){8,}+"  # +44 20 7946 0958
    r"|\(\d{2,5}\) ?\d[\d .-]{4,}+|\d{3}-\d{4}"  # (555) 123-4567
    r"|v?\d++(?:[.-]\d++){2,}+"  # 1.2.3, 10.0.0.1, 978-3-16, if it is no number or date
)
_ONE_FORM = str.maketrans(
    dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212\uff0d", "-")
    | dict.fromkeys("\u2019\u2032\u02bc", "'")
    | dict.fromkeys("\u201d\u2033", '"')
    | dict.fromkeys("\u200b\u200e\u200f\u202a\u202c\u061c\ufeff", "")
    | {"\u2044": "/", "\u066b": ".", "\u066c": "'", "\u066a": "%", "\uff05": "%"}
    | {"\uff0c": ",", "\uff0e": "."}
    | {
        fraction: " " + unicodedata.normalize("NFKC", fraction).replace("\u2044", "/")
        for fraction in "¼½¾⅓⅔⅛⅜⅝⅞"
    }
)
_LOCALE_TAG = re.compile(r"\[\$([^\]-]{0,8})[^\]]{0,40}\]")
_SHOWN_CURRENCY = re.compile(r"[A-Z]{0,2}[$€£¥₹₩₽₺₪]|\b[A-Z]{3}\b|zł|Kč|kr")


@dataclass(frozen=True, slots=True)
class Stored:
    """A number that its file stores as one, so that its point is surely a decimal point."""

    text: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, slots=True)
class Dated:
    """A text, and the year that another cell of its row holds."""

    text: str
    year: int

    def __str__(self) -> str:
        return self.text


Cell: TypeAlias = str | Stored | Dated


def as_cell(cell: Any) -> Cell:
    """Return a cell's text. A sheet's number comes with the currency or percent that it shows."""
    if isinstance(cell, str):
        return cell
    value = cell_value(cell)
    if isinstance(value, bool) or not isinstance(value, int | float | decimal.Decimal):
        return cell_text(value)
    number = decimal.Decimal(str(value) if isinstance(value, float) else value)
    if not number.is_finite() or abs(number.adjusted()) > LONGEST_VALUE:
        return "" if isinstance(value, float) and math.isnan(value) else str(value)
    shown = cell.number_format.partition(";")[0] if isinstance(cell, Formatted) else ""
    shown = _LOCALE_TAG.sub(r" \1 ", re.sub(r"_.|\\", "", shown))
    if "%" in re.sub(r'"[^"]*"', "", shown):
        sign, digits, exponent = number.as_tuple()
        return Stored(f"{decimal.Decimal((sign, digits, int(exponent) + 2)):f}%")
    currency = _SHOWN_CURRENCY.search(shown)
    return Stored(f"{number:f} {currency[0]}" if currency else f"{number:f}")


def tidied(cell: Cell) -> str | None:
    """Return text with one kind of space, dash, quote and digit, or None if it is too long."""
    text = str(cell).strip()
    if len(text) > LONGEST_VALUE:
        return None
    if not text.isascii():
        text = re.sub(r"\d", lambda digit: str(int(digit[0])), text.translate(_ONE_FORM))
    return " ".join(text.split())


def is_blank(text: str) -> bool:
    return bool(_ALWAYS_BLANK.fullmatch(text))


def may_be_blank(text: str) -> bool:
    return bool(_MAYBE_BLANK.fullmatch(text))


def looks_like_code(text: str) -> bool:
    return bool(_CODE.fullmatch(text))
