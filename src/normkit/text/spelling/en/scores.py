# ruff: noqa: RUF001
"""English scores and votes. They are read with "to", as ranges are, so a list is read one way."""

import re

from normkit.text.spelling.en import words
from normkit.text.spelling.rules import (
    KEEP,
    Match,
    Reading,
    Rule,
    text_after,
    text_before,
    words_before,
)

_POINTS = r"(?:[1-4]\d\d|[1-9]?\d)"
_PAIR = rf"{_POINTS}(?:[-–]| – ){_POINTS}"
_SET = rf"{_PAIR}(?: ?\( ?(?:{_PAIR}|\d\d?) ?\))?"  # with its tie-break
_BEFORE_LABEL = re.compile(
    r"(?:fig|figure|table|section|chapter|article|rule|exhibit|item|part|step|page|pp?|no|vol"
    r"|version|model|type|room|gate|box|code|id|tel|phone|ext|on|dated|due)s?[.:]?|§"
)
_IDIOMS = {"50-50": "fifty-fifty", "20-20": "twenty-twenty", "24-7": "twenty-four seven"}


def _score(match: Match) -> Reading:
    written = match[0]
    points = list(map(int, re.findall(r"\d+", written)))
    are_ranges = points == sorted(set(points)) and "(" not in written  # 1-5, 6-10
    if are_ranges or _BEFORE_LABEL.fullmatch(words_before(match)[0].lower()):
        return None
    if re.search(r"\d \d", written) and max(points) > 30:
        return KEEP  # a telephone number
    if len(points) == 2:
        is_record = text_before(match).endswith("(")  # a pitcher's (3-1)
        is_height = re.match(r",? (?:and )?\d{3}[ -](?:pound|lb)", text_after(match))
        are_pages = points[0] > max(99, 2 * points[1])  # 123-45
        if is_record or is_height or are_pages:
            return None
        if idiom := _IDIOMS.get(f"{points[0]}-{points[1]}"):
            return idiom
    spoken = re.sub(r" ?[-–] ?", " to ", written)
    spoken = re.sub(r"(?<=\d)\(", " (", spoken)
    spoken = re.sub(r"(?<=[\d)]) (?=\d)", ", ", spoken)  # a pause between sets
    return re.sub(r"\d+", lambda number: words.cardinal(int(number[0])), spoken)


RULES = [Rule("score", rf"{_SET}(?:(?: ?[,;])? {_SET}){{0,8}}", _score)]
