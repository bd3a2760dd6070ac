"""Missing-value markers, name normalization and `CellError`, shared by the number and time parsers."""

import re
import unicodedata

import pandas as pd

MISSING_VALUES = frozenset(
    {"", "na", "n/a", "#n/a", "n/e", "nan", "nat", "null", "none", "nil", "undefined", "-", "--", "\u2013", "\u2014"}
    | {"?", "[n/a]", "[not supported]", "[unknown error]", "[gpu is lost]", "[insufficient permissions]"}
)
BRACKETED = re.compile(r"[(\[]([^()\[\]]*)[)\]]")


class CellError(Exception):
    """An unparsable cell value. `InputTable` adds the file, line and column to the message."""

    def __init__(self, value: object, problem: str, row: int | None = None) -> None:
        self.value, self.problem, self.row = value, problem, row


def is_missing(cells: "pd.Series[str]") -> "pd.Series[bool]":
    return cells.str.lower().isin(MISSING_VALUES)


def normalize_name(name: str) -> str:
    """Return `name` in lower case without spaces and punctuation: `Unique ID` becomes `uniqueid`."""
    return re.sub(r"[\W_]+", "", name.casefold())


def separate_words(name: str) -> str:
    """Insert spaces between the words of a snake_case or CamelCase `name`. Symbols such as kWh are not split."""
    return re.sub(r"(?<=[a-z]{3})(?=[A-Z])(?!Wh)|_", " ", unicodedata.normalize("NFKC", name))
