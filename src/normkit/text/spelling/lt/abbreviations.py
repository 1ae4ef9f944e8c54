"""Lithuanian abbreviations: those that never decline, and titles, which agree with a name."""

import re

from normkit.text.spelling.lt.numerals import Case, noun
from normkit.text.spelling.rules import (
    KEEP,
    Match,
    Reading,
    Rule,
    cased_like,
    full_stop,
    next_start,
    one_of,
    text_after,
)

# These lead on to something, so a capital after them starts no sentence.
_LEADING = {
    "pvz.": "pavyzdžiui",
    "t. y.": "tai yra",
    "t.y.": "tai yra",
    "žr.": "žiūrėkite",
    "plg.": "palyginkite",
    "angl.": "angliškai",
    "lot.": "lotyniškai",
    "nr.": "numeris",
}
_TRAILING = {
    "ir t. t.": "ir taip toliau",
    "ir t.t.": "ir taip toliau",
    "ir pan.": "ir panašiai",
    "ir kt.": "ir kita",
    "pr. Kr.": "prieš Kristų",
    "po Kr.": "po Kristaus",
}
_TITLES = {
    "dr.": (noun("daktaras"), noun("daktarė")),
    "prof.": (noun("profesorius"), noun("profesorė")),
    "doc.": (noun("docentas"), noun("docentė")),
}
# A name's ending, with whether it is a woman's and its case. An -ą may be either's.
_NAME_ENDINGS = [
    ("aus|o", False, Case.GENITIVE),
    ("[aiyu]s", False, Case.NOMINATIVE),
    ("ui", False, Case.DATIVE),
    ("[įų]", False, Case.ACCUSATIVE),
    ("umi|u", False, Case.INSTRUMENTAL),
    ("ė", True, Case.NOMINATIVE),
    ("ės", True, Case.GENITIVE),
    ("ei", True, Case.DATIVE),
    ("ę", True, Case.ACCUSATIVE),
    ("(?:ien|yt|ait|ūt)e", True, Case.INSTRUMENTAL),
]
_NAME = re.compile(r"(?: (?:dr\.|\w\.))*((?: [A-ZĄČĘĖĮŠŲŪŽ][^\W\d_]+){1,2})")


def _leading(match: Match) -> Reading:
    stop = full_stop(match) if next_start(match) == "" else ""
    words = _LEADING[match[0].lower()]
    if match[0] == "Nr.":  # it has a capital anywhere in a sentence
        return words if re.match(r" [1-9]\d*\b(?![-/.]\w)", text_after(match)) else KEEP
    return cased_like(match[0], words) + stop


def _trailing(match: Match) -> Reading:
    return _TRAILING[match[0]] + full_stop(match)


def _title(match: Match) -> Reading:
    name = _NAME.match(text_after(match))
    for word in name[1].split() if name else ():
        for ending, feminine, case in _NAME_ENDINGS:
            if re.search(f"(?:{ending})$", word):
                return cased_like(match[0], _TITLES[match[0].lower()][feminine].singular[case])
    return KEEP


RULES = [
    Rule("abbreviation", one_of([*_LEADING, *map(str.capitalize, _LEADING)]), _leading),
    Rule("abbreviation", one_of(_TRAILING), _trailing),
    Rule("abbreviation", one_of([*_TITLES, *map(str.capitalize, _TITLES)]), _title),
]
