"""A table whose columns are read on request as text, quantities or times."""

import re
from collections import Counter
from dataclasses import dataclass
from datetime import UTC, tzinfo
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.types import is_datetime64_any_dtype, is_numeric_dtype

from policies.errors import LowtideError
from streams.formats.tables import times, zones
from streams.formats.tables.cells import CellError, is_missing, normalize_name
from streams.formats.tables.numbers import detect_decimal_mark, is_number, parse_numbers, split_units
from streams.formats.tables.zones import Seconds, WallTimes
from streams.formats.units import Unit, UnitError, find_unit, parse_unit

SAMPLE_ROWS = 2000
UNIT_NAMES = ("unit", "units", "uom", "unit of measure", "unit of measurement", "measure unit", "einheit", "unité")


@dataclass(frozen=True, slots=True)
class ParseOptions:
    """Parsing options for formats that a file leaves ambiguous."""

    day_first: bool | None = None  # 01/02/2027
    decimal: str | None = None  # "." or ","
    timezone: str | None = None  # of times without an offset, unless the file names a zone; None is UTC


class QuantityColumn(NamedTuple):
    """Row `i` holds `values[i]` in the unit `units[unit_codes[i]]`, which is None if the row states no unit."""

    values: NDArray[np.float64]
    unit_codes: NDArray[np.intp]
    units: list[Unit | None]

    def convert_to_base_unit(self, default_scale: float = 1.0) -> NDArray[np.float64]:
        scales: NDArray[np.float64] = np.array([unit.scale if unit else default_scale for unit in self.units])
        return self.values * scales[self.unit_codes]


class InputTable:
    """A parsed CSV or Parquet table. `frame` is indexed by line number, which error messages include."""

    def __init__(
        self,
        source: str,
        frame: pd.DataFrame,
        parse_options: ParseOptions,
        separator: str | None = None,
        title: str = "",
    ) -> None:
        self.title = title  # the lines above the header
        self.source, self.frame, self.parse_options, self.separator = source, frame, parse_options, separator
        name_counts = Counter(name.casefold() for name in self.columns)
        if duplicate := next((name for name in self.columns if name_counts[name.casefold()] > 1), None):
            raise LowtideError(f"{source} has two columns called {duplicate!r}. Rename or remove one.")

    @property
    def columns(self) -> list[str]:
        return list(self.frame.columns)

    def __len__(self) -> int:
        return len(self.frame)

    def find_column(self, *names: str) -> str | None:
        """Return the first column that matches `names` in order, ignoring case and punctuation, or None."""
        columns_by_name = {normalize_name(column): column for column in reversed(self.columns)}
        return next(
            (columns_by_name[normalize_name(name)] for name in names if normalize_name(name) in columns_by_name), None
        )

    def find_own_unit_column(self, *names: str) -> str | None:
        """Return the unit column specific to one of `names`, such as `price_unit`, or None."""
        return self.find_column(*(f"{name} {unit_name}" for name in names for unit_name in UNIT_NAMES))

    def find_column_of_units(self, dimension: str) -> str | None:
        """Return the first column whose first non-empty cell is a unit of `dimension`, or None."""
        for column in self.columns:
            cells = (str(cell).strip() for cell in self.frame[column].dropna().head(SAMPLE_ROWS))
            if (unit := find_unit(next(filter(None, cells), ""))) and unit.dimension == dimension:
                return column
        return None

    def require_column(self, *names: str) -> str:
        if (column := self.find_column(*names)) is None:
            column_list = ", ".join(self.columns[:12])
            raise LowtideError(f"{self.source} needs a column called {names[0]}. Its columns are: {column_list}.")
        return column

    def format_location(self, row: int) -> str:
        """Return the source name and line number of the row at index `row`, for an error message."""
        return f"{self.source}, {'line' if self.separator else 'row'} {self.frame.index[row]}"

    def read_text(self, column: str) -> NDArray[Any]:
        """Return the cells of `column` as stripped strings. An empty cell is an empty string."""
        codes, cells = self._factorize_column(column)
        return np.asarray(cells.to_numpy(object)[codes])

    def get_distinct_text(self, column: str) -> "pd.Series[str]":
        """Return the distinct non-missing cells of `column`, in order of first occurrence."""
        _, cells = self._factorize_column(column)
        return cells[~is_missing(cells)].drop_duplicates()

    def is_numeric(self, column: str) -> bool:
        """Return whether most non-missing cells of `column` are numbers, with or without a unit."""
        if is_numeric_dtype(self.frame[column]):
            return True
        codes, cells = self._factorize_column(column)
        filled_count = (~is_missing(cells)).to_numpy(bool)[codes].sum()
        return bool(2 * is_number(split_units(cells)[0]).to_numpy(bool)[codes].sum() > filled_count)

    def read_quantities(self, column: str) -> QuantityColumn:
        """Return the values and units of `column`, with NaN for an empty cell. Raises UnitError for an unknown unit."""
        if is_numeric_dtype(self.frame[column]):
            values = self.frame[column].to_numpy(np.float64, na_value=np.nan)
            return QuantityColumn(np.where(np.isfinite(values), values, np.nan), np.zeros(len(self), np.intp), [None])
        codes, cells = self._factorize_column(column)
        numbers, unit_cells = split_units(cells)
        try:
            decimal_mark = self.parse_options.decimal or detect_decimal_mark(numbers) or self._default_decimal_mark
            values = parse_numbers(numbers, decimal_mark)
        except CellError as error:
            raise self._locate_error(column, CellError(cells[error.row or 0], error.problem)) from None
        unit_codes, unit_texts = pd.factorize(unit_cells)
        return QuantityColumn(
            values[codes], unit_codes[codes], self._parse_units(column, unit_codes[codes], unit_texts)
        )

    def read_units(self, column: str) -> tuple[NDArray[np.intp], list[Unit | None]]:
        """Return each row's index into a list of the units in `column`, and that list. An empty cell has unit None."""
        codes, cells = self._factorize_column(column)
        return codes, self._parse_units(column, codes, cells.mask(is_missing(cells), ""))

    def read_numbers(self, column: str) -> NDArray[np.float64]:
        """Return the values of `column` converted to base units: `42%` becomes 0.42."""
        return self.read_quantities(column).convert_to_base_unit()

    def read_wall_times(self, column: str) -> tuple[WallTimes, WallTimes]:
        """Return the start and end times in `column`, before localization. An end is NaN unless the cell is a range."""
        no_ends = WallTimes(np.full(len(self), np.nan), np.ones(len(self), np.bool_))
        if is_datetime64_any_dtype(timestamps := self.frame[column]):
            return WallTimes(times.to_seconds(timestamps), np.full(len(self), timestamps.dt.tz is not None)), no_ends
        codes, cells = self._factorize_column(column)
        filled = cells[~is_missing(cells)]
        is_numeric = filled.str.fullmatch(r"-?[\d\s,']*[.,]?\d+(?:[eE]\+?\d+)?").all()
        if filled.empty or (is_numeric and not filled.str.fullmatch(times.COMPACT_TIMESTAMP).all()):
            return times.parse_numeric_times(self.read_numbers(column)), no_ends
        try:
            parsed = times.parse_ranges(filled, self.parse_options.day_first)
        except CellError as error:
            raise self._locate_error(column, error) from None
        indexes = filled.index.get_indexer(pd.Index(codes))  # -1 selects the appended value
        starts, ends = (
            WallTimes(np.append(part.seconds, np.nan)[indexes], np.append(part.is_absolute, True)[indexes])
            for part in parsed
        )
        return starts, ends

    def localize_times(
        self,
        column: str,
        starts: WallTimes,
        series_codes: NDArray[np.intp] | None = None,
        is_optional: NDArray[np.bool_] | bool = False,
    ) -> Seconds:
        """Convert `starts` to Unix seconds in the zone of `column`. See `zones.localize_starts`."""
        if starts.is_absolute.all():
            return starts.seconds
        try:
            return zones.localize_starts(starts, self.get_zone(column), series_codes, is_optional)
        except CellError as error:
            raise self._locate_error(column, error) from None

    def read_times(self, column: str) -> Seconds:
        """Return `column` as Unix seconds, with NaN for an empty cell."""
        return self.localize_times(column, self.read_wall_times(column)[0])

    def get_zone(self, column: str) -> tzinfo:
        """Return the time zone stated by the name `column`, else by the parse options, else by the title, else UTC."""
        if zone := zones.find_zone(column):
            return zone
        if self.parse_options.timezone:
            return zones.load_zone(self.parse_options.timezone)
        statement = re.search(r"(?:time ?zone|times (?:are )?in)\W+([^\n,;]+)", self.title, re.IGNORECASE)
        if statement and (zone := zones.find_zone(statement[1])):
            return zone
        if statement or zones.has_unresolved_zone(column):
            raise LowtideError(
                f"{self.source}: {statement[0] if statement else column!r} does not identify a time zone. "
                "Name it in the header, as in 'time (Europe/Berlin)', or with the command's timezone option."
            )
        return UTC

    def _factorize_column(self, column: str) -> tuple[NDArray[np.intp], "pd.Series[str]"]:
        """Return each row's index into the distinct cells of `column`, and those cells, so that each is parsed once."""
        codes, values = pd.factorize(self.frame[column], use_na_sentinel=False)
        cells = pd.Series(values).astype("string[pyarrow]").fillna("")
        return codes, cells.str.strip()

    def _parse_units(self, column: str, codes: NDArray[np.intp], unit_texts: Any) -> list[Unit | None]:
        units: list[Unit | None] = []
        try:
            for text in unit_texts:
                units.append(parse_unit(text) if text else None)
        except UnitError as error:
            row = int((codes == len(units)).argmax())
            raise UnitError(f"{self.format_location(row)}, column {column}: {error}") from None
        return units

    @cached_property
    def _default_decimal_mark(self) -> str | None:
        """The decimal mark inferred from all columns and the separator, or None if it is ambiguous."""
        cells = pd.Series(self.frame.head(SAMPLE_ROWS).to_numpy(object).ravel()).astype("string[pyarrow]")
        sample, _ = split_units(cells.dropna().drop_duplicates())
        if decimal_mark := detect_decimal_mark(sample):
            return decimal_mark
        has_commas = sample.str.fullmatch(r"[+-]?\d+,\d{3}").any()
        return None if self.separator == ";" or has_commas else "."

    def _locate_error(self, column: str, error: CellError) -> LowtideError:
        """Return `error` as a LowtideError with the file, line and `column` of its value or row."""
        cells = self.read_text(column)
        row = int((cells == error.value).argmax()) if error.value is not None else error.row or 0
        return LowtideError(f"{self.format_location(row)}: {cells[row][:60]!r} in column {column} {error.problem}.")
