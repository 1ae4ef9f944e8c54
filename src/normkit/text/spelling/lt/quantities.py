"""Lithuanian money, percentages and measures, whose abbreviations decline with the number."""

from normkit.text.spelling.lt import numerals
from normkit.text.spelling.lt.agreement import governed_case, governor, is_name, is_time
from normkit.text.spelling.lt.numerals import (
    DASH,
    DECIMAL,
    SCALES,
    SIGN,
    Case,
    Form,
    Noun,
    noun,
    nouns,
)
from normkit.text.spelling.rules import (
    KEEP,
    Match,
    Reading,
    Rule,
    full_stop,
    one_of,
    words_after,
    words_before,
)

_CURRENCIES = nouns(
    {
        "€,Eur,EUR,eur.": "euras",
        "Lt,LTL": "litas",
        "$": "doleris",
        "USD": "JAV doleris*",
        "£,GBP": "svaras* sterlingų",
        "PLN": "zlotas",
        "ct": "centas",
    }
)
_PERCENT = nouns({"%,proc.": "procentas", "‰": "promilė"})
_UNITS = nouns(
    {
        "mm": "milimetras",
        "cm": "centimetras",
        "m": "metras",
        "km": "kilometras",
        "m²,m2,kv. m": "kvadratinis* metras*",
        "km²,km2,kv. km": "kvadratinis* kilometras*",
        "m³,m3,kub. m": "kubinis* metras*",
        "ha": "hektaras",
        "ml": "mililitras",
        "l": "litras",
        "mg": "miligramas",
        "g": "gramas",
        "kg": "kilogramas",
        "t": "tona",
        "s,sek.": "sekundė",
        "min,min.": "minutė",
        "h,val.": "valanda",
        "d.": "diena",
        "sav.": "savaitė",
        "mėn.": "mėnesis",
        "km/h,km/val.": "kilometras* per valandą",
        "m/s": "metras* per sekundę",
        "°": "laipsnis",
        "°C,° C,℃": "laipsnis* Celsijaus",
        "V": "voltas",
        "W": "vatas",
        "kW": "kilovatas",
        "MW": "megavatas",
        "kWh": "kilovatvalandė",
        "MB": "megabaitas",
        "GB": "gigabaitas",
        "vnt.": "vienetas",
    }
)
_UNITS["mėn."] = _UNITS["mėn."]._replace(singular=("mėnuo", *_UNITS["mėn."].singular[1:]))
_ALL = _CURRENCIES | _PERCENT | _UNITS
_SCALES = dict(zip(("tūkst", "mln", "mlrd", "trln"), SCALES, strict=True))
_CENT = noun("centas")

_SCALE = rf"(?P<scale>{one_of(_SCALES)})\.?"
_AMOUNT = rf"(?:(?P<first>{DECIMAL}){DASH})?(?P<number>{SIGN}?{DECIMAL})"
# "po" and "už" take the genitive of time and distance, but the accusative of a share and a price.
_DISTANCES = ("m", "km")


def _case(match: Match, symbol: str | None) -> Case:
    if governor(match) in ("po", "už"):
        elapsed = symbol and (symbol in _DISTANCES or is_time(_ALL[symbol].plural[Case.GENITIVE]))
        return Case.GENITIVE if elapsed else Case.ACCUSATIVE
    return governed_case(match)


def _counting(written: str, thing: Noun, case: Case) -> str:
    value = numerals.last_value(written)
    name = thing.singular[Case.GENITIVE] if value is None else numerals.counted(value, thing, case)
    return f"{numerals.number(written, Form(case, thing.feminine))} {name}"


def _is_ambiguous(match: Match, symbol: str | None) -> bool:
    """Say whether a count may be of years, or be an hour of the day or a day of the month."""
    value = numerals.last_value(match["number"])
    if match["scale"] or value is None:
        return False
    if symbol == "m" and match.string.startswith(".", match.end()):
        return True  # years, or metres at the end of a sentence
    if symbol in ("min", "min.") and words_before(match)[0] == "val.":
        return True  # it goes with the hours before it
    lasts = governor(match) in ("per", "kas", "trunka", "truko", "truks", "už", "prieš")
    return not lasts and value <= {"val.": 23, "d.": 31}.get(symbol or "", -1)


def _quantity(match: Match) -> Reading:
    found = match.groupdict()
    symbol, written = found.get("unit"), match["number"]
    if _is_ambiguous(match, symbol):
        return KEEP
    case = _case(match, symbol)
    thing = _SCALES[match["scale"]] if match["scale"] else _ALL[match["unit"]]
    whole, _, cents = written.partition(",")
    in_cents = symbol in _CURRENCIES and symbol not in ("£", "GBP", "PLN", "ct") and len(cents) == 2
    if in_cents and not (match["scale"] or match["first"]) and whole[0].isdigit():
        parts = [(whole, thing), (str(int(cents)), _CENT)]
        parts = [part for part in parts if part[0] != "0"] or parts[:1]
        spoken = " ".join(_counting(count, name, case) for count, name in parts)
    else:
        spoken = _counting(written, thing, case)
    if match["first"]:
        spoken = f"{numerals.number(match['first'], Form(case, thing.feminine))}\u2013{spoken}"
    if match["scale"] and symbol:
        spoken += f" {_ALL[symbol].plural[Case.GENITIVE]}"
    return spoken + _stop(match)


def _stop(match: Match) -> str:
    """Keep a final dot, but not that of "5 mln. JAV dolerių" or "30 proc. Lietuvos gyventojų"."""
    following = words_after(match)[0]
    return "" if is_name(following) and not following.endswith("e") else full_stop(match)


def _rule(name: str, symbols: dict[str, Noun]) -> Rule:
    return Rule(name, rf"{_AMOUNT}(?: {_SCALE})? ?(?P<unit>{one_of(symbols)})", _quantity)


RULES = [
    _rule("money", _CURRENCIES),
    Rule("money", rf"(?P<unit>[€$£]) ?{_AMOUNT}(?: {_SCALE})?", _quantity),
    _rule("percent", _PERCENT),
    _rule("measure", _UNITS),
    Rule("cardinal", rf"{_AMOUNT} {_SCALE}", _quantity),
]
