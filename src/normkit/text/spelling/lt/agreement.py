"""A numeral's case and gender, from the word that governs it and the noun that it counts."""

import re

from normkit.text.spelling.lt.numerals import Case, Form, takes_genitive
from normkit.text.spelling.rules import Match, words_after, words_before

NOM, GEN, DAT, ACC, INS, LOC = Case

_PREPOSITIONS = {
    GEN: "nuo|iki|ligi|iš|be|dėl|ant|prie|tarp|virš|arti|šalia|vietoje?|link|po",
    ACC: "apie|per|prieš|į|pagal|pro|pas|už|kas",
    INS: "su|sulig|ties",
}
# Verbs whose object is usually an amount, and words that are in the accusative themselves.
_BEFORE_ACCUSATIVE = re.compile(
    "kain(?:uoja|avo|uos|uoti)|sudar(?:o|ė|ys|yti)|siek(?:ia|ė|s|ti)|sv(?:eria|ėrė|ers)"
    "|(?:pa)?sk(?:iria|yrė|irs|irti)|(?:su|iš)?mok(?:a|ėjo|ės|ėti|ėjau)|ga(?:una|vo|us|uti|vau)"
    "|tur(?:i|iu|ėjo|ės|ėti)|tru(?:nka|ko|ks)|invest(?:uoja|avo|uos|uoti)|viršij[ao]|uždirb[ao]"
    "|nu(?:bėgo|ėjo|važiavo|bėgau|važiavau)|(?:nusi|nu)?pirk(?:o|au)|surinko|išleido|pelnė|laimėjo"
    "|(?:vis|nepiln|ištis|papildom)(?:us|as)|\\w+(?:uosius|ąsias)"
)
_HEDGES = re.compile("beveik|maždaug|net|tik|vos|dar|bent|jau|daugiau|mažiau|nei|kaip|negu")
_UNCOUNTED = re.compile(
    "ir|ar|arba|bei|o|bet|tačiau|nes|kad|kai|tai|jei|kaip|nei|yra|nėra|buvo|bus|būtų|jau|dar|tik"
    "|vis|jis|ji|jie|jos|jų|jo|mes|jūs|mūsų|jūsų|savo|kuri(?:s|e|os|ų)?|plius|minus|lygu|gali|turi"
    f"|{'|'.join(_PREPOSITIONS.values())}"
)

# Endings, the longest first, of a noun after 2 to 9, and after 1.
_PLURAL = [
    ("uose", Form(LOC)),
    ("[oėy]se", Form(LOC, feminine=True)),
    ("[oėi]mis", Form(INS, feminine=True)),
    ("ais", Form(INS)),
    ("(?:a|ie)ms", Form(DAT)),
    ("[oėi]ms", Form(DAT, feminine=True)),
    ("ai|ieji", Form(NOM)),
    ("[oėy]s", Form(NOM, feminine=True)),
    ("ūs", Form(NOM)),
    ("us", Form(ACC)),
    ("[aei]s", Form(ACC, feminine=True)),
    ("ų", Form(GEN)),
]
_SINGULAR = [
    ("[oė]je", Form(LOC, feminine=True)),
    ("[yu]je|ame", Form(LOC)),
    ("aus|o", Form(GEN)),
    ("os|ės|ies", Form(GEN, feminine=True)),
    ("ui|am", Form(DAT)),
    ("[ae]i", Form(DAT, feminine=True)),
    ("[ąęįų]", Form(ACC)),
    ("umi|u", Form(INS)),
    ("[aiyu]s", Form(NOM)),
    ("[aė]", Form(NOM, feminine=True)),
]
# Nouns whose endings are those of the other gender.
_MASCULINE = re.compile("žmon|asm(?:uo|en)|šun|dant|akmen|vanden|duomen|koleg|dėd|mėnuo")
_FEMININE = re.compile(
    "(?:šal|dal|nakt|ak|aus|žuv|stot|sutart|mint|pil|moter|sri[tč]|rūš|vali)(?:is|yje)|moteris"
)
_NO_SINGULAR = re.compile(
    "(?:met|marškini|rinkim|pietūs|akini)(?:ai|ų|ams|us|ais|uose)"
    "|(?:rungtyn|varžyb|keln|žirkl|dur|vestuv|lenktyn|atostog|žaidyn)"
    "(?:[oėyaei]s|i?ų|[oėi]mi?s|[oėy]se)"
)
# After these a genitive is the counted noun itself: "5 metų vaikai", but "2 vaikų darželiai".
_MEASURE = re.compile(
    r"(?:met|dien|valand|minuč|mėnes|savaič|eur|lit|doler|procent|tūkstanč|milij|laipsn|aukšt"
    r"|kambar|\w*metr|\w*gram|ton)\w{0,4}ų"
)
_NAME = re.compile(r"Nr|Lietuvo\w+|Europo\w+|Vilni\w+|Kaun[eo]|Tarybos|Seimo|\w+ijo(?:s|je)")


def governor(match: Match) -> str:
    """Return the word that governs a number, past any such as "almost" and "more than"."""
    words = (word.lower() for word in words_before(match))
    return next(word for word in words if not _HEDGES.fullmatch(word))


def preposition_case(match: Match) -> Case | None:
    word = governor(match)
    return next((case for case, words in _PREPOSITIONS.items() if re.fullmatch(words, word)), None)


def governed_case(match: Match) -> Case:
    """Return the case that the words before a number ask for, or else the nominative."""
    case = preposition_case(match)
    if case is not None:
        return case
    return ACC if _BEFORE_ACCUSATIVE.fullmatch(governor(match)) else NOM


def candidates(match: Match) -> list[str]:
    """Return the words after a number that may be its noun, or stand before that noun."""
    words = []
    for word in words_after(match):
        if not word or _UNCOUNTED.fullmatch(word):
            break
        if word.islower():  # "3 Europos šalys"
            words.append(word)
    return words


def _form_of(word: str, value: int) -> Form | None:
    collective = bool(_NO_SINGULAR.fullmatch(word))
    endings = _SINGULAR if value % 10 == 1 and not collective else _PLURAL
    for ending, form in endings:
        if re.search(f"..(?:{ending})$", word):
            feminine = form.feminine or bool(_FEMININE.fullmatch(word))
            return Form(form.case, feminine and not _MASCULINE.match(word), collective)
    return None


def agreeing(match: Match, value: int) -> Form | None:
    """Return the form of a whole number in its place, or None if its neighbours disagree."""
    case, words = governed_case(match), candidates(match)
    required = preposition_case(match)
    either = governor(match) in ("po", "už", "kas")  # "po 5 dienų", but "po 5 eurus"
    if takes_genitive(value):
        if governor(match) == "po" and not (words and is_time(words[0])):
            case = ACC
        return Form(GEN if governor(match) == "už" and words and is_time(words[0]) else case)
    if not words:
        return Form(case)
    forms = [form for word in words[:3] if (form := _form_of(word, value))]
    if required is not None and not either:
        # In "su 2 įmonių vadovais" the number may count either noun.
        unclear = value % 10 != 1 and forms and forms[0].case == GEN != required
        return None if unclear else next((form for form in forms if form.case == required), None)
    if not forms:
        return None
    if forms[0].case == GEN and not either and value % 10 != 1:
        modified = any(form.case != GEN for form in forms[1:2])
        if modified and not _MEASURE.fullmatch(words[0]):
            return None
    return forms[0]


def is_time(word: str) -> bool:
    return word.startswith(("metų", "mėn", "savai", "dien", "parų", "valand", "minu", "sekund"))


def is_name(word: str) -> bool:
    """Say whether a capital more likely starts a place or an institution than a sentence."""
    return (len(word) > 1 and word.isupper()) or bool(_NAME.fullmatch(word))
