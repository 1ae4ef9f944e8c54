"""Lithuanian numerals and the nouns that they count, in each case and gender.

CLDR gives the words below a thousand, in the nominative. It has no other case and no ordinals, and
its millions do not agree ("du milijonų"), so the rest is here.
"""

import enum
import re
from typing import NamedTuple

from normkit.text.spelling.rules import cldr_words

INTEGER = r"(?:[1-9]\d{0,2}(?: \d{3}){1,4}|[1-9]\d{0,8}|0)"
DECIMAL = rf"{INTEGER}(?:,\d{{1,9}})?"
SIGN = "[-\u2212\u2013+]"
DASH = "(?:[-\u2013]| [-\u2013] )"


class Case(enum.IntEnum):
    NOMINATIVE = 0
    GENITIVE = 1
    DATIVE = 2
    ACCUSATIVE = 3
    INSTRUMENTAL = 4
    LOCATIVE = 5


# By the nominative's ending: the six cases of the singular, then of the plural.
_ENDINGS = {
    "ius": "ius iaus iui ių iumi iuje iai ių iams ius iais iuose",
    "as": "as o ui ą u e ai ų ams us ais uose",
    "is": "is io iui į iu yje iai ių iams ius iais iuose",
    "a": "a os ai ą a oje os ų oms as omis ose",
    "ė": "ė ės ei ę e ėje ės ių ėms es ėmis ėse",
}
_FEMININE_IS = "is ies iai į imi yje ys ių ims is imis yse"


def joined(stem: str, ending: str) -> str:
    """Add an ending. A t or d softens before an i that only marks softness: minutė, minučių."""
    if re.match("i[aouųū]", ending):
        stem = re.sub("d$", "dž", re.sub("t$", "č", stem))
    return stem + ending


class Noun(NamedTuple):
    singular: tuple[str, ...]
    plural: tuple[str, ...]
    feminine: bool


def noun(phrase: str, *, feminine: bool = False) -> Noun:
    """Decline a phrase by its nominative. In a longer one, each word that declines has a star.

    >>> noun("kilometras* per valandą").plural[Case.GENITIVE]
    'kilometrų per valandą'
    """
    columns = []
    for word in (phrase if "*" in phrase else f"{phrase}*").split():
        if not word.endswith("*"):
            columns.append([word] * 12)
            continue
        ending = next(ending for ending in _ENDINGS if word.endswith(f"{ending}*"))
        endings = _FEMININE_IS if feminine and ending == "is" else _ENDINGS[ending]
        columns.append([joined(word[: -len(ending) - 1], each) for each in endings.split()])
        feminine |= ending in ("a", "ė")
    forms = tuple(map(" ".join, zip(*columns, strict=True)))
    return Noun(forms[:6], forms[6:], feminine)


def nouns(table: dict[str, str]) -> dict[str, Noun]:
    """Decline a table whose keys are symbols with commas between."""
    return {symbol: noun(name) for symbols, name in table.items() for symbol in symbols.split(",")}


SCALES = [noun(name) for name in ("tūkstantis", "milijonas", "milijardas", "trilijonas")]
_POWERS = {100: noun("šimtas")} | {1000**power: scale for power, scale in enumerate(SCALES, 1)}
_ZERO = noun("nulis")

# The masculine's six cases, then the feminine's.
_IRREGULAR = {
    1: "vienas vieno vienam vieną vienu viename viena vienos vienai vieną viena vienoje",
    2: "du dviejų dviem du dviem dviejuose dvi dviejų dviem dvi dviem dviejose",
    3: "trys trijų trims tris trimis trijuose trys trijų trims tris trimis trijose",
}
_UNITS = "i ių iems is iais iuose ios ių ioms ias iomis iose"
_COLLECTIVES = "i ių iems ius iais iuose ios ių ioms ias iomis iose"
_COLLECTIVE_STEMS = "viener dvej trej ketver penker šešer septyner aštuoner devyner"
_TEENS = "a os ai a a oje"
_TENS = ("", "ies", "iai", "", "ia", "yje")

_ORDINAL_STEMS = "nulint pirm antr treči ketvirt penkt šešt septint aštunt devint"
# By (definite, plural): the masculine's six cases, then the feminine's.
_ORDINAL_ENDINGS = {
    (False, False): "as o am ą u ame a os ai ą a oje",
    (False, True): "i ų iems us ais uose os ų oms as omis ose",
    (True, False): "asis ojo ajam ąjį uoju ajame oji osios ajai ąją ąja ojoje",
    (True, True): "ieji ųjų iesiems uosius aisiais uosiuose osios ųjų osioms ąsias osiomis osiose",
}
ORDINAL_ENDINGS = frozenset(" ".join(_ORDINAL_ENDINGS.values()).split())


class Form(NamedTuple):
    """What a numeral agrees in. A noun with no singular, such as "metai", takes a collective."""

    case: Case = Case.NOMINATIVE
    feminine: bool = False
    collective: bool = False

    def pick(self, forms: str) -> str:
        return forms.split()[self.case + 6 * self.feminine]


_PLAIN = Form()


def integer(written: str) -> int:
    return int(written.replace(" ", ""))


def takes_genitive(value: int) -> bool:
    """Say whether a number is followed by the genitive plural, whatever its own case."""
    return value % 10 == 0 or 10 < value % 100 < 20


def counted(value: int, thing: Noun, case: Case) -> str:
    """Return the form of a noun after a number: 21 euras, 22 eurai, 20 eurų."""
    if takes_genitive(value):
        return thing.plural[Case.GENITIVE]
    return (thing.singular if value % 10 == 1 else thing.plural)[case]


def cardinal(value: int, form: Form = _PLAIN) -> str:
    """Return a number in words. Only the last word declines, with its multiplier if it has one.

    >>> cardinal(125, Form(Case.DATIVE, feminine=True)), cardinal(2000, Form(Case.GENITIVE))
    ('šimtas dvidešimt penkioms', 'dviejų tūkstančių')
    """
    if value == 0:
        return _ZERO.singular[form.case]
    for power, scale in reversed(_POWERS.items()):
        count, rest = divmod(value, power)
        if count and rest:
            return f"{cardinal(count * power)} {cardinal(rest, form)}"
        if count:
            name = counted(count, scale, form.case)
            unsaid = count == 1 and power <= 1000
            return name if unsaid else f"{cardinal(count, Form(form.case))} {name}"
    *tens, last = cldr_words(value, "lt", "cardinal-masculine").split()
    return " ".join([*tens, _declined(value, last, form)])


def _declined(value: int, word: str, form: Form) -> str:
    digit = value % 10
    if digit == 0:
        return joined(word, _TENS[form.case])
    if 10 < value < 20:
        return word[:-1] + _TEENS.split()[form.case]
    if form.collective:
        word = _COLLECTIVE_STEMS.split()[digit - 1] + form.pick(_COLLECTIVES)
        return re.sub("ji(?=[aouų])", "j", word)
    return form.pick(_IRREGULAR[digit]) if digit < 4 else word[:-1] + form.pick(_UNITS)


def ordinal_with(value: int, ending: str) -> str:
    """Return an ordinal below a million with a given ending: 21 and "ojo", dvidešimt pirmojo."""
    *first, last = cardinal(value).split()
    if value % 1000 == 0 and value:
        count = value // 1000
        # The multiplier joins the word: dutūkstantieji.
        stem = "tūkstant" if count == 1 else f"{cardinal(count)}tūkstant"
        return stem + ending
    if value % 100 == 0 and value:
        stem = f"{first.pop()}šimt" if value % 1000 > 100 else "šimt"
    elif value % 10 == 0 and value:
        stem = last
    elif 10 < value % 100 < 20:
        stem = f"{last[:-1]}t"
    else:
        stem = _ORDINAL_STEMS.split()[value % 10]
    if stem == "treči" and ending.startswith("i"):
        stem = "tret"
    return " ".join([*first, stem + ending])


def ordinal(value: int, form: Form, *, definite: bool = False, plural: bool = False) -> str:
    # "šimtas" would be the cardinal, so round hundreds are always definite.
    definite |= value % 100 == 0 and value > 0
    return ordinal_with(value, form.pick(_ORDINAL_ENDINGS[definite, plural]))


def number(written: str, form: Form = _PLAIN) -> str:
    """Return the words for a ``DECIMAL``, which may have a sign. One with a comma is not declined.

    >>> number("-2,05")
    'minus du kablelis nulis penki'
    """
    if not written[0].isdigit():
        return f"{'plius' if written[0] == '+' else 'minus'} {number(written[1:], form)}"
    whole, comma, digits = written.partition(",")
    if not comma:
        return cardinal(integer(whole), form)
    significant = digits.lstrip("0")
    words = [cardinal(integer(whole)), "kablelis", *["nulis"] * (len(digits) - len(significant))]
    return " ".join([*words, cardinal(int(significant))] if significant else words)


def last_value(written: str) -> int | None:
    """Return the whole number that a noun agrees with, or None if there is a decimal part."""
    return None if "," in written else integer(re.sub(SIGN, "", written))
