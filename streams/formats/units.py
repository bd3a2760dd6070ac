"""Parses units for all file and feed readers, by whole-word lookup in explicit tables."""

import re
import unicodedata
from dataclasses import dataclass, field
from functools import lru_cache

from policies.errors import LowtideError


@dataclass(frozen=True, slots=True)
class Unit:
    """A value in this unit, multiplied by `scale`, is in the base unit of `dimension`.

    The base unit of `carbon` is gCO2e/kWh, and that of `price` is one major currency unit per MWh. Other dimensions
    are named after their base unit, such as `bytes` and `watts`.
    """

    dimension: str
    scale: float = 1.0
    currency: str | None = None
    numerator_scale: float = field(default=1.0, compare=False)  # of the mass or the money in `carbon` and `price`


class UnitError(LowtideError):
    """The unit is not in the tables, or has another dimension than the caller requires."""


_CURRENCY_CODES = (
    "EUR USD GBP CHF SEK NOK DKK ISK PLN CZK HUF RON BGN HRK RSD MKD BAM UAH TRY RUB GEL "
    "CAD AUD NZD JPY CNY KRW INR SGD HKD TWD PHP MYR THB VND IDR BRL MXN CLP COP ARS PEN ZAR ILS AED SAR"
)
_CURRENCY_ALIASES = {
    "EUR": "€ euro euros",
    "USD": "$ us$ dollar dollars",
    "GBP": "£",
    "AUD": "a$ au$",
    "CAD": "c$ ca$",
    "NZD": "nz$",
    "BRL": "r$",
    "PLN": "zł",
    "CZK": "kč",
    "INR": "₹",
    None: "kr ¥ currency",
}
_MINOR_CURRENCY_UNITS = {
    "EUR": "snt c€ €c ct€ €ct €cent eurct eurcent eurcents eurocent eurocents",
    "USD": "usc uscent uscents usdcent usdcents",
    "GBP": "p pence gbx",
    "NOK": "nokøre",
    "DKK": "dkkøre",
    "SEK": "öre seköre",
    "CHF": "rp rappen",
    "PLN": "gr",
    None: "c ct cts cent cents ¢ øre ore",
}
_POUND_GRAMS = 453.59237
_DECIMAL_PREFIXES = {prefix: 1000.0**power for power, prefix in enumerate(["", *"kMGTP"])}
_BINARY_PREFIXES = {f"{prefix}i": 1024.0**power for power, prefix in enumerate("KMGTP", 1)}
_SIZE_PREFIXES = _DECIMAL_PREFIXES | _BINARY_PREFIXES
_SCALES: dict[str, dict[str, float]] = {
    "grams": {
        "g gram grams": 1,
        "kg kilogram kilograms": 1e3,
        "t tonne tonnes ton tons metricton metrictons": 1e6,
        "lb lbs pound pounds": _POUND_GRAMS,
        "shortton shorttons": 2000 * _POUND_GRAMS,
    },
    "kilowatt-hours": {"Wh": 1e-3, "kWh kWhe kWhr": 1, "MWh MWhe MWhr": 1e3, "GWh": 1e6, "TWh": 1e9},
    "bytes": {"byte bytes": 1} | {f"{prefix}B": scale for prefix, scale in _SIZE_PREFIXES.items()} | _BINARY_PREFIXES,
    "bytes/s": {f"{prefix}bps": scale / 8 for prefix, scale in _DECIMAL_PREFIXES.items()},
    "watts": {"W watt watts": 1, "kW": 1e3, "MW": 1e6, "GW": 1e9},
    "hertz": {f"{prefix}Hz": scale for prefix, scale in _DECIMAL_PREFIXES.items()},
    "seconds": {
        "ns": 1e-9,
        "μs us": 1e-6,
        "ms": 1e-3,
        "s sec second seconds": 1,
        "min mins minute minutes": 60,
        "h hour hours": 3600,
        "day days": 86400,
    },
    "celsius": {"°C": 1},
    "cores": {"core cores": 1, "millicores": 1e-3},
    # K to Tri are Grafana's `short` format.
    "number": {"% percent": 0.01, "ratio fraction count": 1, "K": 1e3, "Mil": 1e6, "Bil": 1e9, "Tri": 1e12},
    "operations": {"req ops io rd wr": 1},
}
_UNITS = {
    name.casefold(): Unit(dimension, scale)
    for dimension, scales in _SCALES.items()
    for names, scale in scales.items()
    for name in names.split()
}
_UNITS |= {code.casefold(): Unit("money", 1, code) for code in _CURRENCY_CODES.split()}
_UNITS |= {
    name: Unit("money", scale, currency)
    for scale, aliases in ((1, _CURRENCY_ALIASES), (0.01, _MINOR_CURRENCY_UNITS))
    for currency, names in aliases.items()
    for name in names.split()
}
# Symbols whose letter case distinguishes them from an entry of `_UNITS`.
_CASE_SENSITIVE_UNITS = {"mW": Unit("watts", 1e-3), "Kb": Unit("bytes", 125), "mHz": Unit("hertz", 1e-3)}
_CASE_SENSITIVE_UNITS |= {"GBp": _UNITS["pence"], "C": _UNITS["°c"]}
_CASE_SENSITIVE_UNITS |= {
    f"{prefix}{name}": Unit("bytes", scale / 8) for prefix, scale in _SIZE_PREFIXES.items() for name in ("b", "bit")
}
_CASE_SENSITIVE_UNITS |= {f"{prefix}Bps": Unit("bytes/s", scale) for prefix, scale in _DECIMAL_PREFIXES.items()}

CO2_PATTERN = r"co2(?:[ .-]?(?:equivalents?|equiv|eq|e)(?![a-z]))?"
"""The optional suffix of a mass unit, as in gCO2eq."""
_DESCRIPTIONS = {"carbon": "carbon intensity, such as g/kWh or lbs/MWh", "price": "price, such as EUR/MWh or ct/kWh"}


def parse_unit(text: str, dimension: str | None = None) -> Unit:
    """Parse `text`, such as `öre/kWh` or `MiB`. Raises UnitError if it is unknown or not of `dimension`."""
    unit = find_unit(text)
    if unit is None or dimension not in (None, unit.dimension):
        expected = f"a unit of {_DESCRIPTIONS.get(dimension, dimension)}" if dimension else "a known unit"
        raise UnitError(f"{text[:40]!r} is not {expected}.")
    return unit


@lru_cache(1024)
def find_unit(text: str) -> Unit | None:
    """Return the unit that `text` names, or None if it is unknown."""
    normalized = unicodedata.normalize("NFKC", text).replace("_", " ")
    normalized = re.sub(rf"(?:of )?{CO2_PATTERN}", " ", normalized, flags=re.IGNORECASE)
    terms = [re.sub(r"[\s.]", "", term) for term in re.split(r"/|\bper\b", normalized, flags=re.IGNORECASE)]
    match [_CASE_SENSITIVE_UNITS.get(term) or _UNITS.get(term.casefold()) for term in terms]:
        case [unit]:
            return unit
        case [Unit("grams", grams), Unit("kilowatt-hours", energy)]:
            return Unit("carbon", grams / energy, None, grams)
        case [Unit("money", money, currency), Unit("kilowatt-hours", energy)]:
            return Unit("price", money * 1000 / energy, currency, money)
        case [Unit("bytes" | "operations" as dimension, amount), Unit("seconds", seconds)]:
            return Unit(f"{dimension}/s", amount / seconds)
    return None
