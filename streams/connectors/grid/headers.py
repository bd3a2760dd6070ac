"""Splits the name of a grid file's column into its signal, its unit and its region."""

import re
from dataclasses import dataclass

from streams.connectors.grid.regions import is_zone_code
from streams.formats.tables.cells import BRACKETED, separate_words
from streams.formats.units import CO2_PATTERN, find_unit

_CARBON_WORDS = rf"carbon|intensity|{CO2_PATTERN}|moer"
_PRICE_WORDS = r"prices?|preise?|prix|pris|prijs|precio|hinta|tariff|\blb?mp\b"
_SIGNAL_PATTERNS = {
    "carbon": re.compile(
        rf"(?!.*(free|(low|zero)\W?carbon|neutral|perc|pct|%|estimated|index|price|source|unit$)).*({_CARBON_WORDS})"
    ),
    "price": re.compile(rf"(?!.*(carbon|co2|estimated|source|unit$|(area|zone|type|currency)$)).*({_PRICE_WORDS})"),
}
_QUALIFIERS = re.compile(
    rf"\b(?:{_CARBON_WORDS}|{_PRICE_WORDS}|emissions?|factor|direct|life\W?cycle|lca|marginal|average|avg|mean|actual|"
    r"forecast|day\W?ahead|intraday|real\W?time|da|rt|auction|(?:el)?spot|wholesale|electricity|energy|grid|unit|value|"
    r"(?:in|ex)cl?\W+vat|gross|net|hourly|(?-i:in)(?= |$)|of|(?:original|calculated) resolutions?|"
    r"consumption|production|market|based|national|regional|total|final|retail|"
    r"(?:no|with|without) (?:vat|tax)|(?:original|berechnete )auflösungen)(?![^\W\d])",
    re.IGNORECASE,
)
_PER_ENERGY = re.compile(r"(.*?)\s*(?:/|per)?\s*((?:[km] ?|[gt])?wh[er]?(?![a-z])(?:/\S+)?)(.*)", re.IGNORECASE)
_UNSUPPORTED_UNIT = re.compile(r"therms?|(mm)?btu|[kmg]j|[kmg]w|mg|mills", re.IGNORECASE)
_MULTIPLIER = re.compile(r"10+|milli|kilo|mega|thousands?|millions?", re.IGNORECASE)
_RATIO = re.compile(r"(\S+)\s*(?:/|\bper\b)\s*\S+", re.IGNORECASE)


@dataclass(frozen=True)
class ColumnHeader:
    name: str
    signal: str | None
    unit: str
    """The unit as written, possibly unknown. It starts with `/` if only the energy unit is stated."""
    label: str
    """The name without the signal, the unit and known qualifiers. In a wide-format file, this is the region."""
    annotation: str
    """The part of `label` in brackets."""


def parse_header(name: str) -> ColumnHeader:
    text = separate_words(name[:200])
    unit, labels = "", []
    segments = [part for content in BRACKETED.findall(text) for part in content.split(",")]
    for index, segment in enumerate([*segments, BRACKETED.sub(" ", text)]):
        found_unit, remainder = _extract_unit(segment.strip(), is_bracketed=index < len(segments))
        if found_unit and (not unit or (unit.startswith("/") and "/" not in found_unit)):
            unit = found_unit + unit
        elif found_unit.startswith("/") and "/" not in unit:  # as in `Price per kWh (EUR)`
            unit += found_unit
        labels.append(" ".join(_QUALIFIERS.sub(" ", remainder).split()).strip(" -:,|"))
    parsed_unit = find_unit(unit)
    if parsed_unit and parsed_unit.dimension in _SIGNAL_PATTERNS:
        signal: str | None = parsed_unit.dimension
    else:
        signal = find_signal(text)
    return ColumnHeader(name, signal, unit, " ".join(filter(None, labels)), " ".join(filter(None, labels[:-1])))


def find_signal(text: str) -> str | None:
    words = separate_words(text).casefold()
    return next((signal for signal, pattern in _SIGNAL_PATTERNS.items() if pattern.match(words)), None)


def _extract_unit(segment: str, is_bracketed: bool) -> tuple[str, str]:
    """Return the unit text in `segment`, and the remainder of `segment`."""
    if match := _PER_ENERGY.fullmatch(segment):
        words = _QUALIFIERS.sub(" ", re.sub(CO2_PATTERN, " ", match[1], flags=re.IGNORECASE)).split()
        if is_bracketed:
            word_count = len(words)
        elif not words or (words[-1].isupper() and is_zone_code(words[-1])):
            word_count = 0
        else:
            is_compound = len(words) > 1 and (
                _is_money_or_mass(" ".join(words[-2:])) or _MULTIPLIER.fullmatch(words[-2])
            )
            word_count = 2 if is_compound else 1
        boundary = len(words) - word_count
        return f"{' '.join(words[boundary:])}/{match[2]}", " ".join([*words[:boundary], match[3]])
    if (match := _RATIO.search(segment)) and (_is_money_or_mass(match[1]) or _QUALIFIERS.fullmatch(match[1])):
        return match[0], segment.replace(match[0], " ")
    for word in segment.split():
        if _UNSUPPORTED_UNIT.fullmatch(word):
            return word, segment.replace(word, " ")
        if _is_money_or_mass(word) and not is_zone_code(word) and (is_bracketed or len(word) > 1 or not word.isalpha()):
            return word, segment.replace(word, " ")
    return "", segment


def _is_money_or_mass(text: str) -> bool:
    unit = find_unit(text)
    return unit is not None and unit.dimension in ("money", "grams")
