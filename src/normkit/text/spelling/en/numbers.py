# ruff: noqa: RUF001
"""English numbers with no unit: scores, ordinals, fractions, ranges, years and plain numbers."""

import re

from normkit.text.spelling.en import words
from normkit.text.spelling.en.words import (
    DASH,
    DECIMAL,
    FRACTION,
    FUNCTION_WORDS,
    INTEGER,
    PLURAL,
    SIGN,
)
from normkit.text.spelling.rules import (
    DIGIT_GROUPS,
    KEEP,
    Match,
    Reading,
    Rule,
    starts_sentence,
    text_after,
    text_before,
    words_after,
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

_YEAR = r"(?:1\d{3}|20\d\d)"
_BEFORE_CODE = re.compile(
    r"(?:version|ver\.|v\.?|release|build|firmware|code|pin|zip|id|isbn|issn|iso|rfc|doi|port"
    r"|tel\.?|phone|fax|ext\.|serial):?"
)
_BEFORE_LONG_CODE = re.compile("call|dial|flight|room|suite|box|model|error|route|highway")
_SOFTWARE = re.compile(
    "python|java|ruby|php|perl|windows|android|ios|macos|os|linux|ubuntu|debian|firefox|chrome"
    "|cuda|pytorch|http|html|tls|usb|bluetooth|web"
)
_BEFORE_DATE = re.compile("on|by|until|till|since|due|dated|before|after")
_BEFORE_YEAR = re.compile(
    "in|since|until|till|during|before|after|from|by|between|through|year|early|late|circa|c\\."
    "|the|a|an|his|her|its|their|our|spring|summer|autumn|fall|winter|fiscal"
)
_BEFORE_COUNT = re.compile(
    "than|some|nearly|almost|approximately|roughly|least|estimated|only|exactly|totall?ing"
)
_TIMES = ("x", "\u00d7")
_BEFORE_DECADE = re.compile("the|his|her|their|my|your|our|(?:early|mid|late)-?|low|high")


def _score(match: Match) -> Reading:
    """Read a score or a vote with "to", as a range is read, so that a list is read one way."""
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


def _ordinal(match: Match) -> Reading:
    value = words.integer(match["number"])
    spoken = words.ordinal(value)
    return spoken if spoken.endswith(match["ending"].lower()) else None


def _fraction(match: Match) -> Reading:
    certain = words_after(match)[0] == "of"
    dated = _BEFORE_DATE.fullmatch(words_before(match)[0].lower())
    if dated and not certain and re.fullmatch(r"\d+/\d+", match[0]):
        return KEEP
    return words.fraction(match[0], certain=certain) or KEEP


def _decade(match: Match) -> Reading:
    value = int(match["number"])
    # "30s" is also thirty seconds, but an apostrophe or the word before settles it.
    elided = text_before(match).endswith(("'", "\u2018")) or not match[0][0].isdigit()
    if value < 100 and not (elided or _BEFORE_DECADE.fullmatch(words_before(match)[0].lower())):
        return KEEP
    return re.sub("y$", "ie", words.year(value)) + "s"


def _years(match: Match) -> Reading:
    first, written = int(match["first"]), match["last"]
    last = int(match["first"][: -len(written)] + written)
    if len(written) == 2 and last == first - 99:  # 1999-00
        last += 100
    may_be_month = len(written) == 2 and int(written) <= 12 and "-" in match[0] and last > first + 1
    if last <= first or may_be_month:
        return KEEP
    if _counts(match, first):
        return None
    short = len(written) == 2 and int(written) >= 10
    spoken = words.cardinal(int(written)) if short else words.year(last)
    return f"{words.year(first)} {words.connective(words_before(match)[0])} {spoken}"


def _range(match: Match) -> Reading:
    first, last = (float(match[end].replace(",", "")) for end in ("first", "last"))
    telephone = re.fullmatch(r"\d{3}-\d{4}|\d{5}-\d{4}", match[0]) and (first % 50 or last % 50)
    # A pitcher's "(0-1)" is a record, and his "6 2-3 innings" a fraction.
    score = "-" in match[0] and re.search(r"(?:\(|\b\d )\Z", text_before(match))
    if first >= last or telephone or (score and last < 100):
        return KEEP
    if _is_code(match):
        return KEEP
    between = words.connective(words_before(match)[0])
    return f"{words.number(match['first'])} {between} {words.number(match['last'])}"


def _counts(match: Match, value: int) -> bool | None:
    """Say whether four digits count something rather than name a year. None if it is unclear."""
    previous, following = words_before(match)[0].lower(), words_after(match)[0]
    if previous in _TIMES or text_after(match)[:3].strip() in _TIMES:
        return True  # 1920 x 1080
    if _BEFORE_COUNT.fullmatch(previous) or re.match("-[a-z]", text_after(match)):
        return value < 1900 or value % 100 == 0 or None
    if following in FUNCTION_WORDS or not PLURAL.fullmatch(following):
        return False
    if _BEFORE_YEAR.fullmatch(previous):
        return False
    return value < 1500 or value % 100 == 0 or None


def _year(match: Match) -> Reading:
    value = int(match[0])
    if _is_code(match, may_be_year=True):
        return KEEP
    counts = _counts(match, value)
    if counts is None:
        return KEEP
    return None if counts else words.year(value)


def _is_code(match: Match, *, may_be_year: bool = False) -> bool:
    """Say whether the word before makes a number a name, as in "version 2" and "CA 90210"."""
    previous = words_before(match)[0]
    if _BEFORE_CODE.fullmatch(previous.lower()):
        return True
    if not re.fullmatch(r"\d{3,}", match[0]):
        return False
    capitals = len(previous) > 1 and previous.isalpha() and previous.isupper() and not may_be_year
    return capitals or bool(_BEFORE_LONG_CODE.fullmatch(previous.lower()))


def _decimal(match: Match) -> Reading:
    previous = words_before(match)[0]
    before_it = text_before(match).rstrip().removesuffix(previous)
    named = previous.isalpha() and not previous.islower() and not starts_sentence(before_it)
    if _is_code(match) or _SOFTWARE.fullmatch(previous.lower()):
        return KEEP
    return KEEP if named and not PLURAL.fullmatch(words_after(match)[0]) else words.number(match[0])


def _cardinal(match: Match) -> Reading:
    return KEEP if _is_code(match) else words.number(match[0])


RULES = [
    Rule("score", rf"{_SET}(?:(?: ?[,;])? {_SET}){{0,8}}", _score),
    Rule("ordinal", rf"(?P<number>{INTEGER})(?P<ending>(?ai:st|nd|rd|th))", _ordinal),
    Rule("fraction", FRACTION, _fraction),
    Rule("year", "\u2019?(?P<number>(?:1\\d|20)\\d0|[1-9]0)['\u2019]?s", _decade),
    Rule("range", rf"(?P<first>{_YEAR}){DASH}(?P<last>{_YEAR}|\d\d)", _years),
    Rule("range", rf"(?P<first>{DECIMAL}){DASH}(?P<last>{DECIMAL})", _range),
    DIGIT_GROUPS,
    Rule("year", _YEAR, _year),
    Rule("decimal", rf"{SIGN}?{INTEGER}?\.\d{{1,20}}", _decimal),
    Rule("cardinal", rf"{SIGN}?{INTEGER}", _cardinal),
    Rule("cardinal", r"#(?P<rank>[1-9]\d?)", lambda match: f"number {words.number(match['rank'])}"),
]
