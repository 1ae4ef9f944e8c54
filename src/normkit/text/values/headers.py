"""What a column's name says of its cells, and how it comes to state their unit."""

import re

from normkit.text.values.units import Unit, find_currency, find_unit

# Each is looked for in the name's words, in lower case and with single spaces.
CODES = re.compile(
    r"^(?!.* (?:of|per) )"  # Lines of code
    r"(?:.*\b(?:ids?|identifier|codes?|zip|zipcode|postcode|plz|phone|telephone|tel|mobile|fax"
    r"|version|sku|isbn|ean|upc|gtin|iban|ssn|ip|ipv4|hash|key|token|password|username)"
    r"(?: (?:number|no|nr|address|\d+))?$"
    r"|.*(?:part|serial|order|account|model|invoice|customer|item|card|stock|house|reference"
    r"|tracking) (?:number|no|nr)$|id )"
)
DATES = re.compile(r"\b(?:date|datum|dob|day|born|birthday)\b")
YEARS = re.compile(r"\b(?:year|yr|season|cycle|jahr|année|año|anno|ano|jaar)\b")
SIGNED = re.compile(  # where brackets are an accountant's minus, and a plus is only a sign
    r"^(?!.*\b(?:year|rank|note)s?\b).*\b(?:amount|balance|profit|loss|income|earnings|revenue"
    r"|price|cost|payment|expense|refund|sale|cash|net|debit|credit|change|growth|return|margin"
    r"|variance|diff|difference)s?\b"
)
LARGE = re.compile(  # where k and M are thousand and million
    r"\b(?:amount|salary|pay|price|cost|revenue|sales|budget|income|profit|funding|population"
    r"|count|followers|subscribers|views|likes|downloads|users|params|parameters)\b"
)
MEASURED = re.compile(  # where K may be kelvin, M molar and B bytes
    r"\b(?:temp|temperature|conc|concentration|molarity|resolution|size|memory|cache)\b"
)
PLURAL = re.compile(r"[^isu]s$")

_MONEY = r"(?:[$€£¥]|\b(?:usd|eur|gbp|chf))"
_SCALES = {
    power: re.compile(
        rf"(?<!per )\b(?:{words})\b|{_MONEY} ?(?:{letters})\b|\b(?:{letters}) ?{_MONEY}"
    )
    for power, words, letters in (
        (3, r"thousands?|(?<![\d,.])(?<!\d[ '])000s?|(?<=\()k(?=\))", "k"),
        (6, "millions?|mn|mio", "mm?|mn"),
        (9, "billions?|bn|mrd", "bn?"),
    )
}
_BRACKETED = re.compile(r"[(\[](?:in )?([^()\[\]]+)[)\]]\W*$")
_UNIT_PLACES = (
    _BRACKETED,
    re.compile(r"((?<!\d)(?<!\d )%|percent(?:age)?(?!ile)|pct(?!l|ile))", re.IGNORECASE),
    # The last word, unless it follows "per", is one letter, or is as in "birth_year".
    re.compile(r"(?<!(?i:per))[ _,](?!(?i:day|week|month|year)$)([^ _,]{2,}|[gml])$"),
    re.compile(r"((?:US)?[$€£¥]|(?<![A-Za-z])(?i:usd|eur|gbp|chf)(?![A-Za-z]))"),
)
_LONGEST = 200


def words(name: str) -> str:
    """Return a name's words: ``customer id`` for ``customerId`` and for ``Customer_ID``."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name[:_LONGEST])
    return " ".join(re.findall(r"[^\W_]+", spaced.lower()))


def scale_in(name: str) -> int:
    """Return the power of ten in ``Revenue ($m)`` or ``Sales, thousands``, or else 0."""
    name = name[-_LONGEST:].lower().replace("_", " ")
    return next((power for power, written in _SCALES.items() if written.search(name)), 0)


def unit_in(name: str) -> Unit | None:
    """Return the unit of ``Weight (kg)``, ``weight_kg``, ``Growth %`` or ``Revenue ($m)``."""
    return found[0] if (found := _find_unit(name)) else None


def without_unit(name: str) -> str:
    """Return ``Weight`` for ``Weight (kg)``, and a name with no unit in brackets as it is."""
    found = _find_unit(name)
    return name[: found[1].start()].rstrip() if found and found[1].re is _BRACKETED else name


def with_unit(name: str, unit: Unit, spelling: str) -> str:
    """Return a name that states a unit, in place of any other of the same dimension."""
    found = _find_unit(name)
    if not found or found[0].dimension != unit.dimension:
        return f"{name.rstrip()} ({spelling})".lstrip()
    stated, match = found
    if stated == unit or not unit.definition:  # a currency is never converted
        return name
    return name[: match.start(1)] + spelling + name[match.end(1) :]


def _find_unit(name: str) -> tuple[Unit, re.Match[str]] | None:
    name = name.rstrip()
    for place in _UNIT_PLACES:
        if match := place.search(name, max(len(name) - _LONGEST, 0)):
            text = match[1].strip()
            if unit := find_unit(text) or find_currency(text):
                return unit, match
    return None
