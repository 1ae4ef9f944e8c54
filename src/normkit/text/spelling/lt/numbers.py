"""Lithuanian numbers with no abbreviated unit: ordinals, fractions, ranges and cardinals."""

import re
import unicodedata

from normkit.text.spelling.lt import numerals
from normkit.text.spelling.lt.agreement import agreeing, candidates, governed_case
from normkit.text.spelling.lt.numerals import DASH, DECIMAL, INTEGER, SIGN, Case, Form, noun
from normkit.text.spelling.rules import (
    DIGIT_GROUPS,
    KEEP,
    Match,
    Reading,
    Rule,
    text_after,
    words_after,
    words_before,
)

_BEFORE_CODE = re.compile(r"(?:versij\w+|kod\w+|tel\.?|telefon\w+|faks\.|pin|isbn|iso|a\.k\.):?")
# A number before the singular of one of these says which, not how many: "5 straipsnis".
_NUMBERED = [
    *map(noun, ("straipsnis", "punktas", "skyrius", "priedas", "puslapis", "aukštas", "kursas")),
    *map(noun, ("etapas", "turas", "amžius", "klasė", "vieta", "lentelė", "pastraipa")),
    noun("dalis", feminine=True),
]
# "Klasės" is a plural too, but "5 klasės mokinys" is in the fifth.
_PUPILS = re.compile(" klasės (?:mokin|moksleiv|mokytoj|auklėtoj|vadovėl)")


def _suffixed(match: Match) -> Reading:
    """Read "5-asis", whose ending gives the form, and the genitive of a cardinal, "5-ių"."""
    value, ending = int(match["number"]), match["ending"]
    plain = [ending, *([re.sub("^č?i", "", ending)] if value % 10 == 3 else [])]
    readings = {
        numerals.ordinal_with(value, each) for each in plain if each in numerals.ORDINAL_ENDINGS
    }
    for collective in (False, True):
        genitive = numerals.cardinal(value, Form(Case.GENITIVE, collective=collective))
        wanted = collective == (ending in ("ejų", "erių") or words_after(match)[0] == "metų")
        if wanted and len(ending) > 1 and genitive.endswith(ending):
            readings.add(genitive)
    return readings.pop() if len(readings) == 1 else KEEP


def _numbered(match: Match) -> Reading:
    value, word = int(match[0]), words_after(match)[0]
    if _PUPILS.match(text_after(match)):
        return numerals.ordinal(value, Form(Case.GENITIVE, feminine=True))
    for thing in _NUMBERED:
        if word in thing.singular and word not in thing.plural:
            return numerals.ordinal(value, Form(Case(thing.singular.index(word)), thing.feminine))
    return None


def _fraction(match: Match) -> Reading:
    above, below = map(int, re.findall(r"\d+", unicodedata.normalize("NFKC", match["fraction"])))
    if above >= below or below > 10:
        return KEEP
    form = Form(governed_case(match), feminine=True)
    part = numerals.ordinal(below, form, definite=True, plural=above > 1)
    whole = f"{numerals.number(match['whole'], Form(form.case))} ir " if match["whole"] else ""
    return f"{whole}{numerals.cardinal(above, form)} {part}"


def _form(match: Match, written: str) -> Form | None:
    """Return the form of a number, or None if it is a code, a bare year, or has no clear form."""
    value, previous = numerals.last_value(written), words_before(match)[0]
    if _BEFORE_CODE.fullmatch(previous.lower()):
        return None
    if value is None or previous.lower() == "nr.":
        return Form()
    if re.match(r" \w{1,4}\.(?! [A-ZĄČĘĖĮŠŲŪŽ]|$)| \w\.", text_after(match)):
        return None  # an abbreviation that no rule knew hides the noun
    words = candidates(match)
    if not words and (len(previous) > 1 and previous.isupper()):
        return None
    if re.fullmatch(r"1[5-9]\d\d|20\d\d", written) and previous and not words:
        return None
    return agreeing(match, value)


def _range(match: Match) -> Reading:
    first, last = (
        float(match[end].replace(" ", "").replace(",", ".")) for end in ("first", "last")
    )
    form = _form(match, match["last"])
    if first >= last or form is None or not candidates(match):
        return KEEP
    return f"{numerals.number(match['first'], form)}\u2013{numerals.number(match['last'], form)}"


def _number(match: Match) -> Reading:
    form = _form(match, match[0])
    return KEEP if form is None else numerals.number(match[0], form)


RULES = [
    Rule("ordinal", r"(?P<number>[1-9]\d{0,3})-(?P<ending>[a-ząčęėįšųūž]{1,9})", _suffixed),
    Rule("ordinal", r"[1-9]\d{0,2}", _numbered),
    Rule(
        "fraction",
        r"(?:(?P<whole>[1-9]\d{0,2})(?: |(?=[¼-¾⅐-⅞])))?(?P<fraction>[¼-¾⅐-⅞]|[1-9]/[1-9]\d?)",
        _fraction,
    ),
    Rule("range", rf"(?P<first>{DECIMAL}){DASH}(?P<last>{DECIMAL})", _range),
    Rule("decimal", rf"{SIGN}?{INTEGER},\d{{1,9}}", _number),
    Rule("cardinal", rf"(?!\+370){SIGN}?[1-9]\d{{0,2}}(?: \d{{3}}){{1,4}}(?! \d)", _number),
    DIGIT_GROUPS,
    Rule("cardinal", rf"{SIGN}?(?:[1-9]\d{{0,7}}|0)", _number),
]
