"""Parses numbers with a decimal point or comma, digit grouping and a unit suffix."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from streams.formats.tables.cells import CellError, is_missing
from streams.formats.units import find_unit

GROUPING_CHARACTERS = "[\\s\u00a0\u202f'\u2019]"
AMBIGUOUS_NUMBER = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"  # 1.234 or 1,234
NUMBER_PATTERNS = {
    ".": r"[+-]?(?:[1-9]\d{0,2}(?:,\d{2,3})*,\d{3}|\d*)(?:\.\d*)?(?:[eE][+-]?\d+)?",
    ",": r"[+-]?(?:[1-9]\d{0,2}(?:\.\d{3})+|\d*)(?:,\d*)?(?:[eE][+-]?\d+)?",
}
_SIGNS = "+\u2212\u2013-"
_PLAIN_NUMBER = rf"[\d.,'\s(){_SIGNS}]*(?:\d[eE][+-]?\d+)?"
_QUANTITY = (
    rf"^(?P<sign>[({_SIGNS}]?)(?P<prefix>[^\d\s.,({_SIGNS}]*)\s*"
    rf"(?P<number>[{_SIGNS}]?[.,]?\d(?:[\d.,'\u2019\s]*\d)?(?:[eE][+-]?\d+)?-?)"
    r"(?P<space>\s*)(?P<suffix>(?:[^\W\d]|[%/°$€£¢])[^()]*|)(?P<close>\)?)$"
)


def split_units(cells: "pd.Series[str]") -> tuple["pd.Series[str]", "pd.Series[str]"]:
    """Split `cells` into number and unit texts: `$85/MWh` becomes `85` and `$/MWh`. Other text is not split."""
    numbers, units = cells.copy(), pd.Series("", cells.index, "string[pyarrow]")
    candidates = cells[~cells.str.fullmatch(_PLAIN_NUMBER) & (cells.str.len() < 64)]
    parts = candidates.astype(object).str.extract(_QUANTITY).dropna()
    if not parts.empty:
        unit_texts = parts["prefix"] + parts["suffix"]
        dimensions = unit_texts.map({text: getattr(find_unit(text), "dimension", "") for text in set(unit_texts)})
        # An unknown word is a unit only after a space, so that `P8` and `2xlarge` remain text.
        has_suffix = (dimensions != "") | (parts["space"] != "") | parts["suffix"].str.contains("/")
        has_currency = dimensions.isin(["money", "price"]) & ~parts["prefix"].str.fullmatch("[A-Za-z]{1,2}")
        is_quantity = has_currency | ((parts["prefix"] == "") & has_suffix)
        parts = parts[is_quantity]
        numbers[parts.index] = parts["sign"] + parts["number"] + parts["close"]
        units[parts.index] = unit_texts[is_quantity]
    return numbers, units


def is_number(cells: "pd.Series[str]") -> "pd.Series[bool]":
    """Return whether each of `cells`, which have no units, is a number with either decimal mark."""
    normalized = _normalize_numbers(cells)
    return (
        normalized.str.fullmatch(NUMBER_PATTERNS["."]) | normalized.str.fullmatch(NUMBER_PATTERNS[","])
    ) & normalized.str.contains(r"\d")


def _normalize_numbers(cells: "pd.Series[str]") -> "pd.Series[str]":
    normalized = cells.str.replace(GROUPING_CHARACTERS, "", regex=True).str.replace("^[\u2212\u2013]", "-", regex=True)
    return normalized.str.replace(r"^\((.+)\)$", r"-\1", regex=True).str.replace(r"^([\d.,]+)-$", r"-\1", regex=True)


def detect_decimal_mark(cells: "pd.Series[str]") -> str | None:
    """Return the decimal mark of the majority of unambiguous `cells`, or None if there are none."""
    normalized = _normalize_numbers(cells)
    point, comma = (normalized.str.fullmatch(NUMBER_PATTERNS[decimal_mark]) for decimal_mark in ".,")
    point_count, comma_count = int((point & ~comma).sum()), int((comma & ~point).sum())
    if point_count or comma_count:
        return "." if point_count >= comma_count else ","
    return None


def parse_numbers(cells: "pd.Series[str]", decimal_mark: str | None) -> NDArray[np.float64]:
    """Parse `cells` with `decimal_mark`, which is None if unknown. Missing cells become NaN."""
    missing, normalized = is_missing(cells), _normalize_numbers(cells)
    if decimal_mark is None and (is_ambiguous := normalized.str.fullmatch(AMBIGUOUS_NUMBER)).any():
        problem = "may have a decimal mark or a thousands separator. Say which with --decimal . or --decimal ,"
        raise CellError(None, problem, int(is_ambiguous.idxmax()))
    decimal_mark = decimal_mark or "."
    missing |= normalized.str.fullmatch(r"[+-]?inf(?:inity)?", case=False)
    is_valid = normalized.str.fullmatch(NUMBER_PATTERNS[decimal_mark]) & normalized.str.contains(r"^[^eE]*\d")
    if (is_invalid := ~missing & ~is_valid).any():
        problem = "is not a number" + (" with a decimal comma" if decimal_mark == "," else "")
        raise CellError(None, problem, int(is_invalid.idxmax()))
    canonical = normalized.str.replace("," if decimal_mark == "." else ".", "").str.replace(",", ".")
    return canonical.mask(missing, "nan").to_numpy(object).astype(np.float64)
