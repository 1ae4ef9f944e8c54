"""Lithuanian dates, years, centuries and times, which are ordinals."""

import calendar
import re

from normkit.text.spelling.lt import numerals
from normkit.text.spelling.lt.agreement import governor, is_name, preposition_case
from normkit.text.spelling.lt.numerals import DASH, Case, Form, Noun, noun
from normkit.text.spelling.rules import (
    KEEP,
    Match,
    Reading,
    Rule,
    full_stop,
    next_start,
    one_of,
    starts_sentence,
    text_after,
    text_before,
    words_after,
    words_before,
)

_MONTHS = (
    *("sausio", "vasario", "kovo", "balandžio", "gegužės", "birželio"),
    *("liepos", "rugpjūčio", "rugsėjo", "spalio", "lapkričio", "gruodžio"),
)
_YEARS, _DAY, _CENTURY, _HOUR, _MINUTE = map(
    noun, ("metas", "diena", "amžius", "valanda", "minutė")
)
_ROMAN_UNITS = ("", "I", "II", "III", "IV", "V", "VI", "VII", "VIII", "IX")
_ROMAN = ["X" * (value // 10) + _ROMAN_UNITS[value % 10] for value in range(22)]

# A date before one of these is its attribute, in the genitive: "2024 m. biudžetas".
_DATED = re.compile(
    "saus[iį]|vasar|kov[oąa]|baland|geguž|biržel|liep[oąa]|rugpjū|rugsėj|spal[iį]|lapkri|gruod"
    "|pavasar|rud[eu]|žiem|pradži|pabaig|vidur|ketvir[tč]|pusme[tč]|laikotarp|sezon|ryt[ąo]"
    "|vakar[eo]|biudžet|duomen|rinkim|ataskait|nutarim|įsakym|įstatym|sprendim|reglament"
    "|direktyv|rašt|posėd"
)
_GENITIVE = re.compile("(?:o|os|ės|ų|aus|[A-Z])$")
_LAST_PLACE = re.compile(r" \w+(?:se|je|e)(?:\.|$)")  # "Gimė gegužės 5 d. Šiauliuose."
_BEFORE_SCORE = re.compile("rezultat|santyk|mastel|laimė|pralaimė|įveik|nugalė")
_BEFORE_HOUR = re.compile(r"d\.|dieną|šiandien|rytoj|vakar|poryt|\w+dienį|\w+dieniais|pradžia")

_YEAR = r"(?:1\d{3}|20\d\d|2100)"
_MONTH = one_of([*_MONTHS, *map(str.capitalize, _MONTHS), *map(str.upper, _MONTHS)])
_YEAR_WORD = rf"(?:m\.|{one_of(_YEARS.plural)})"
_DAY_NUMBER = r"(?:[12]\d|3[01]|0?[1-9])"
_HOUR_NUMBER = r"(?:[01]?\d|2[0-4])"
_HOUR_WORD = r" val\."


def _case(match: Match, alone: Case) -> Case:
    """Return the case of a date. ``alone`` is the one that answers "when?" with no preposition."""
    if _is_attribute(match):
        return Case.GENITIVE
    if (case := preposition_case(match)) is not None:
        return case
    heading = next_start(match) == "" and starts_sentence(text_before(match))
    named = governor(match) in ("yra", "šiandien", "dabar") and next_start(match) == ""
    return Case.NOMINATIVE if heading or named else alone


def _is_attribute(match: Match) -> bool:
    """Look past a name in the genitive, as in "2004 m. Tarybos reglamentas"."""
    words = (word for word in words_after(match) if word.islower() or not _GENITIVE.search(word))
    return bool(_DATED.match(next(words, "")))


def _written_case(word: str | None, forms: tuple[str, ...]) -> Case | None:
    return Case(forms.index(word)) if word in forms else None


def _stop(match: Match) -> str:
    """Keep a final dot. A date that opens a sentence, as in "2020 m. Lietuva", does not end it."""
    before = text_before(match).rstrip()
    if preposition_case(match) is not None:
        before = before.removesuffix(words_before(match)[0])
    following = next_start(match)
    if following and (starts_sentence(before + " ") or not before or is_name(following)):
        return ""
    return "" if _LAST_PLACE.match(text_after(match)) else full_stop(match)


def _year_words(value: int, case: Case) -> str:
    return numerals.ordinal(value, Form(case), definite=True, plural=True)


def _date(match: Match) -> Reading:
    found = match.groupdict()
    name = match["month"]
    month = int(name) if name.isdigit() else _MONTHS.index(name.lower()) + 1
    days = [int(day) for day in (match["day"], found.get("last")) if day]
    year = int(match["year"] or 2000)
    if not (1 <= month <= 12 and 1 <= days[-1] <= calendar.monthrange(year, month)[1]):
        return KEEP
    case = _written_case(found.get("word"), _DAY.singular)
    case = _case(match, Case.ACCUSATIVE) if case is None else case
    form, definite = Form(case, feminine=True), case == Case.NOMINATIVE
    words = [_year_words(year, Case.GENITIVE), "metų"] if match["year"] else []
    words.append(_MONTHS[month - 1] if name.isdigit() else name)
    words += ["mėnesio"] * bool(found.get("of_month"))
    words.append("\u2013".join(numerals.ordinal(day, form, definite=definite) for day in days))
    if found.get("word") or name.isdigit():
        words.append(_DAY.singular[case])
    return " ".join(words) + _stop(match)


def _years(match: Match) -> Reading:
    years = [int(year) for year in (match["first"], match["year"]) if year]
    may_count = years[-1] % 100 == 0 and match["word"] == "metų" and not _is_attribute(match)
    if may_count and governor(match) not in ("nuo", "iki"):
        return None if governor(match) in ("prieš", "per") else KEEP  # "prieš 2000 metų"
    if years[-1] % 500 == 0 and years[-1] != 2000 and match["word"] == "m." and _stop(match):
        return KEEP  # "Nubėgo 1500 m."
    case = _written_case(match["word"], _YEARS.plural)
    case = _case(match, Case.INSTRUMENTAL) if case is None else case
    link = " iki " if match["link"] == " iki " else "\u2013"
    spoken = link.join(_year_words(year, case) for year in years)
    return f"{spoken} {_YEARS.plural[case]}{_stop(match)}"


def _century(match: Match) -> Reading:
    case = _written_case(match["word"], _CENTURY.singular)
    case = _case(match, Case.LOCATIVE) if case is None else case
    if match["word"] == "a." and _ROMAN.index(match["roman"]) < 6 and case != Case.GENITIVE:
        return KEEP  # "II a." is more often a storey
    return _ordinal_of(_ROMAN.index(match["roman"]), _CENTURY, case) + _stop(match)


def _ordinal_of(value: int, thing: Noun, case: Case) -> str:
    return f"{numerals.ordinal(value, Form(case, thing.feminine))} {thing.singular[case]}"


def _clock(written: str, case: Case) -> str:
    hour, minutes = [*map(int, re.split("[:.]", written)), 0][:2]
    spoken = _ordinal_of(hour, _HOUR, case) if hour else "nulis valandų"
    if minutes:
        count = numerals.cardinal(minutes, Form(case, feminine=True))
        spoken += f" {count} {numerals.counted(minutes, _MINUTE, case)}"
    return spoken


def _time(match: Match) -> Reading:
    if any(_BEFORE_SCORE.match(word.lower()) for word in words_before(match)[:3]):
        return KEEP
    return _clock(match["time"], _case(match, Case.ACCUSATIVE)) + _stop(match)


def _hours(match: Match) -> Reading:
    if match["link"] == " iki " and governor(match) != "nuo":
        return None
    first, last = (_clock(match[end], Case.GENITIVE) for end in ("first", "last"))
    if match["link"] == " iki ":
        return f"{first} iki {last}{_stop(match)}"
    if not re.search("[:.]", match["first"]):
        return KEEP  # "2-3 val." is as likely a duration
    return f"{'' if governor(match) == 'nuo' else 'nuo '}{first} iki {last}{_stop(match)}"


def _hour(match: Match) -> Reading:
    return _time(match) if _BEFORE_HOUR.fullmatch(words_before(match)[0].lower()) else None


_ANY_TIME = rf"{_HOUR_NUMBER}(?:[:.][0-5]\d)?"
_COLON_TIME = rf"{_HOUR_NUMBER}:[0-5]\d"
RULES = [
    Rule("date", rf"(?P<year>{_YEAR})[-. ](?P<month>\d\d)[-. ](?P<day>\d\d)(?: d\.)?", _date),
    Rule(
        "date",
        rf"(?:(?P<year>{_YEAR}) ?(?:m\.|metų) )?(?P<month>{_MONTH})"
        rf"(?P<of_month> mėn\.)? (?P<day>{_DAY_NUMBER})(?:{DASH}(?P<last>{_DAY_NUMBER}))?"
        rf"(?: ?(?P<word>d\.|{one_of(_DAY.singular)})|(?! ?%| proc))",
        _date,
    ),
    Rule(
        "year",
        rf"(?:(?P<first>{_YEAR})(?P<link>{DASH}| iki ))?(?P<year>{_YEAR}) ?(?P<word>{_YEAR_WORD})",
        _years,
    ),
    Rule(
        "date",
        rf"(?P<roman>{one_of(_ROMAN[1:])}) (?P<word>a\.|{one_of(_CENTURY.singular)})",
        _century,
    ),
    Rule(
        "time",
        rf"(?P<first>{_ANY_TIME})(?:{_HOUR_WORD})?(?P<link>{DASH}| iki )"
        rf"(?P<last>{_ANY_TIME}){_HOUR_WORD}",
        _hours,
    ),
    Rule("time", rf"(?P<first>{_COLON_TIME})(?P<link>{DASH})(?P<last>{_COLON_TIME})", _hours),
    Rule(
        "time",
        rf"(?P<time>{_COLON_TIME}|{_HOUR_NUMBER}\.[0-5]\d(?= val\.))(?:{_HOUR_WORD})?",
        _time,
    ),
    Rule("time", rf"(?P<time>{_HOUR_NUMBER}){_HOUR_WORD}", _hour),
]
