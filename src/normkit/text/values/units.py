"""The units and currencies that a cell may name, and exact conversion between units.

A cell's text never reaches pint, whose parser evaluates expressions and finds a unit in most short
words. Spellings are looked up here, and pint supplies the factors.
"""

import functools
import re
from fractions import Fraction
from typing import Any, NamedTuple

from normkit._extras import require
from normkit.errors import unknown

MONEY, RATIO = "money", "ratio"

# A line a unit: its symbol, pint's name for it, and other spellings. "(s)" is an optional plural.
_TABLE = {
    RATIO: """
        fraction | dimensionless
        % | percent | percent, percentage, per cent, pct
        ‰ | permille""",
    "length": """
        m | meter | meter(s), metre(s)
        cm | centimeter | centimeter(s), centimetre(s)
        mm | millimeter | millimeter(s), millimetre(s)
        km | kilometer | kms, kilometer(s), kilometre(s)
        µm | micrometer | μm, um, micron(s)
        nm | nanometer
        in | inch | inch, inches, ", ''
        ft | foot | foot, feet, '
        yd | yard | yds, yard(s)
        mi | mile | mile(s)""",
    "mass": """
        kg | kilogram | kgs, kilo(s), kilogram(s)
        g | gram | gram(s), gramme(s)
        mg | milligram | milligram(s)
        µg | microgram | μg, ug, mcg, microgram(s)
        t | metric_ton | tonne(s)
        lb | pound | lbs, pound(s)
        oz | ounce | ounce(s)""",
    "volume": """
        l | liter | L, ltr, liter(s), litre(s)
        ml | milliliter | mL, cc, cm³, milliliter(s), millilitre(s)
        cl | centiliter | cL
        dl | deciliter | dL
        m³ | meter ** 3
        ft³ | foot ** 3 | cu ft
        gal | US_liquid_gallon | gallon(s)
        fl oz | US_fluid_ounce | floz
        US gal | US_liquid_gallon
        US fl oz | US_fluid_ounce""",
    "area": """
        m² | meter ** 2 | sqm, sq m
        cm² | centimeter ** 2
        mm² | millimeter ** 2
        km² | kilometer ** 2 | sq km
        ha | hectare | hectare(s)
        ft² | foot ** 2 | sqft, sq ft
        mi² | mile ** 2 | sq mi
        acre | international_acre | acres""",
    "time": """
        s | second | sec(s), second(s)
        ms | millisecond | millisecond(s)
        µs | microsecond | μs, microsecond(s)
        min | minute | mins, minute(s)
        h | hour | hr(s), hour(s)
        day | day | d, days
        week | week | weeks, wk(s)""",
    "calendar time": """
        month | month | months
        year | year | years, yr(s)""",
    "temperature": """
        °C | degC | ℃, ºC, ° C, degC, deg C, celsius
        °F | degF | ℉, ºF, ° F, degF, deg F, fahrenheit
        kelvin | kelvin""",
    "speed": """
        km/h | kilometer / hour | kph, kmh
        m/s | meter / second
        mph | mile / hour
        knot | knot | knots""",
    "data size": """
        byte | byte | bytes
        kB | kilobyte | KB, kb, kilobyte(s)
        MB | megabyte | mb, megabyte(s)
        GB | gigabyte | gb, gigabyte(s)
        TB | terabyte | terabyte(s)
        KiB | kibibyte
        MiB | mebibyte
        GiB | gibibyte
        TiB | tebibyte""",
    # People write Gb for gigabytes and for gigabases too, so bits never become bytes.
    "bits": """
        kbit | kilobit | Kb
        Mbit | megabit | Mb
        Gbit | gigabit | Gb""",
    "data rate": """
        kbps | kilobit / second | kbit/s
        Mbps | megabit / second | Mbit/s, Mb/s, mbps
        Gbps | gigabit / second | Gbit/s, Gb/s
        MB/s | megabyte / second | MBps
        GB/s | gigabyte / second | GBps""",
    "frequency": """
        Hz | hertz
        kHz | kilohertz
        MHz | megahertz
        GHz | gigahertz""",
    "rotation": "rpm | rpm",
    "power": """
        W | watt | watt(s)
        kW | kilowatt | kilowatt(s)
        MW | megawatt
        mW | milliwatt
        hp | horsepower""",
    "energy": """
        J | joule | joule(s)
        kJ | kilojoule
        Wh | watt_hour
        kWh | kilowatt_hour
        MWh | megawatt_hour
        kcal | kilocalorie""",
    "pressure": """
        Pa | pascal
        hPa | hectopascal
        kPa | kilopascal
        MPa | megapascal
        bar | bar
        mbar | millibar
        psi | psi
        mmHg | mmHg""",
    "voltage": """
        V | volt | volt(s)
        mV | millivolt
        kV | kilovolt""",
    "current": """
        A | ampere | amp(s)
        mA | milliampere""",
    "charge": """
        mAh | milliampere * hour
        Ah | ampere * hour""",
}
_POWER = re.compile(r"(?<=[mti])\^?([23])$")
_NEVER_ATTACHED = frozenset("AJsdt")  # 12A is a seat, and 1990s a decade
_CASED_PREFIXES = ("milli", "mega", "nano", "pascal")  # Mg, mHz, NM and pA are other units

_COMMON_CURRENCIES = {"€": "EUR", "£": "GBP", "US$": "USD", "$": "$", "¥": "¥", "￥": "¥"}
_COMMON_CURRENCIES |= {code: code for code in ("USD", "EUR", "GBP", "JPY", "CHF")}
_LOCAL_CURRENCIES = {
    **{
        "usd": "USD",
        "eur": "EUR",
        "gbp": "GBP",
        "chf": "CHF",
        "euro": "EUR",
        "euros": "EUR",
        "Euro": "EUR",
    },
    **{"dollar": "$", "dollars": "$", "C$": "CAD", "AU$": "AUD", "S$": "SGD", "zł": "PLN"},
    **{"Kč": "CZK", "₽": "RUB", "₺": "TRY", "₴": "UAH", "₦": "NGN", "฿": "THB", "円": "JPY"},
    **{"Eur": "EUR", "元": "CNY", "kr": "kr", "$US": "USD", "$CA": "CAD", "£GB": "GBP", "Rs": "Rs"},
}
_MORE_OFTEN_WORDS = ("ALL", "AMD", "BOB", "CUP", "GEL", "MOP", "PHP", "SOS", "TOP")


class Unit(NamedTuple):
    """A unit of measure, or a currency, which converts to nothing else."""

    symbol: str
    dimension: str
    definition: str = ""


def _spellings() -> dict[str, Unit]:
    spellings = {}
    for dimension, lines in _TABLE.items():
        for line in lines.strip().splitlines():
            symbol, definition, *others = (field.strip() for field in line.split("|"))
            for spelling in (symbol, *(others[0].split(", ") if others else ())):
                for form in (spelling.replace("(s)", ""), spelling.replace("(s)", "s")):
                    spellings[form] = Unit(symbol, dimension, definition)
    return spellings


def _in_any_case(spellings: dict[str, Unit]) -> dict[str, Unit]:
    """Return the spellings whose case says nothing: KG is kg, but mW is not MW, nor 5G a mass."""
    meanings: dict[str, set[Unit]] = {}
    for spelling, unit in spellings.items():
        meanings.setdefault(spelling.lower(), set()).add(unit)
    return {key: units.pop() for key, units in meanings.items() if len(units) == 1 < len(key)}


_SPELLINGS = _spellings()
_FOLDED = _in_any_case(_SPELLINGS)
UNITS = tuple(dict.fromkeys(_SPELLINGS.values()))  # within a dimension, metric ones come first
FRACTION = _SPELLINGS["fraction"]


def find_unit(text: str, *, attached: bool = False) -> Unit | None:
    """Return the unit of measure that ``text`` spells. ``attached`` means right after a digit."""
    if attached and text in _NEVER_ATTACHED:
        return None
    text = _POWER.sub(lambda power: "²³"[power[1] == "3"], text.replace(". ", " ").rstrip("."))
    if unit := _SPELLINGS.get(text):
        return unit
    if not (unit := _FOLDED.get(text.lower())) or text.lower() != unit.symbol.lower():
        return unit  # a word, such as Miles or LBS
    other_prefix = unit.definition.startswith(_CASED_PREFIXES) and text[0] != unit.symbol[0]
    other_base = len(text) == 2 and text[0].islower() and text[1].isupper()  # mM, mS
    return None if other_prefix or other_base else unit


def find_currency(text: str) -> Unit | None:
    """Return the currency of a sign or an ISO 4217 code. A sign that many share stays a sign."""
    text = text.removesuffix(".")
    code = _COMMON_CURRENCIES.get(text) or _LOCAL_CURRENCIES.get(text)
    if not code and 0 < len(text) <= 4 and not text.islower():
        code = _currencies().get(text)
    return Unit(code, MONEY) if code else None


def named_unit(name: str) -> Unit:
    """Return the unit or currency that a setting names, as in ``kg``, ``EUR`` or ``delta °C``."""
    if unit := find_unit(re.sub("^(?:delta|absolute) ", "", name)) or find_currency(name):
        return unit
    raise unknown("unit", name[:40], [unit.symbol for unit in UNITS])


@functools.cache
def conversion(source: Unit, target: Unit) -> tuple[Fraction, Fraction]:
    """Return the exact a and b of ``value in target = a * value in source + b``."""
    if source.dimension == RATIO:  # a column of percents should not wait for pint
        parts = {"fraction": 1, "%": 100, "‰": 1000}
        return Fraction(parts[target.symbol], parts[source.symbol]), Fraction(0)
    zero, one = (
        Fraction(_registry().Quantity(Fraction(x), source.definition).m_as(target.definition))
        for x in (0, 1)
    )
    return one - zero, zero


@functools.cache
def _registry() -> Any:
    pint = require("pint", extra="text", purpose="Converting units")
    registry = pint.UnitRegistry(non_int_type=Fraction)
    registry.define("international_acre = 4840 * yard ** 2")  # pint's acre is of survey feet
    return registry


@functools.cache
def _currencies() -> dict[str, str]:
    """Return CLDR's codes of the currencies in use, and their signs in English."""
    core = require("babel.core", extra="text", purpose="Reading currencies")
    histories = core.get_global("territory_currencies").values()
    codes = {
        code for history in histories for code, _, end, tender in history if tender and not end
    }
    signs = {sign: code for code, sign in core.Locale("en").currency_symbols.items()}
    return signs | {code: code for code in codes.difference(_MORE_OFTEN_WORDS)}
