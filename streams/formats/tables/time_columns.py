"""Finds the columns that hold a table's times, and joins a date with a clock time, an hour or a zone."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC
from typing import NamedTuple

import pandas as pd

from policies.errors import LowtideError
from streams.formats.tables.table import SAMPLE_ROWS, InputTable
from streams.formats.tables.times import CLOCK, ZONE_OFFSETS
from streams.formats.tables.zones import find_zone, get_base_name

DATE_NAMES = ("date", "datum", "delivery date", "delivery day", "opr dt", "day")
HOUR_ENDING_NAMES = ("hour ending", "he", "opr hr")
CLOCK_NAMES = ("time of day", "uhrzeit", "anfang", "hour", "hours", "hour beginning", *HOUR_ENDING_NAMES)
END_NAMES = ["end", "to", "valid to", "end time", "end date", "delivery end", "interval end", "interval end time"]
END_NAMES += ["period end", "datetime end", "datum bis", "ende", "bis"]

_HOUR_RANGE = r"^(\d\d?)\s*[-\u2013]\s*(\d\d?)$"
_MIDNIGHT = r"[ T]00:00(?::00)?$"


class TimeColumns(NamedTuple):
    start: str
    end: str | None
    all_columns: list[str]  # every column that describes time, and so is neither a value nor a label


def select_time_columns(table: InputTable, start_names: Sequence[str]) -> TimeColumns:
    """Return the time columns of `table`, selecting the start among `start_names` and preferring UTC.

    Separate date and clock columns are joined into a new column of `table`.
    """
    dates, ends = _find_columns(table, DATE_NAMES), _find_columns(table, END_NAMES)
    candidates = [column for column in _find_columns(table, [*start_names, *CLOCK_NAMES]) if column not in dates]
    clocks = [column for column in candidates if _has_only_clock_times(table, column)]
    timestamps = [
        column
        for column in candidates
        if column not in clocks and _sample_cells(table, column).str.contains(r"\d{4}|\d[./-]\d").any()
    ]
    start_columns = timestamps + dates + _find_columns(table, start_names)
    start = next(iter(start_columns), None) or table.require_column(*start_names)
    end = next((column for column in ends if table.get_distinct_text(column).size), None)
    end_clock = end if end and _has_only_clock_times(table, end) else None
    if start in dates and clocks:
        date_cells = pd.Series(table.read_text(start)).str.replace(_MIDNIGHT, "", regex=True)
        if not date_cells.str.contains(":").any():
            joined = date_cells + " " + _read_clock_times(table, clocks[0])
            if end_clock:
                joined += " - " + _read_clock_times(table, end_clock)
            start = f"{start} {clocks[0]}"
            table.frame = table.frame.assign(**{start: joined.where(date_cells != "", "").to_numpy()})
    zone_columns = _find_columns(table, ["time zone", "tz"])
    if zone_columns and not find_zone(start):
        _apply_zone_column(table, start, zone_columns[0])
    columns = [start, *dates, *ends, *candidates, *zone_columns]
    return TimeColumns(start, None if end_clock else end, columns)


def _find_columns(table: InputTable, names: Sequence[str]) -> list[str]:
    """Return the columns of `table` that match `names`: UTC columns first, then in the order of `names`."""
    ranks = {get_base_name(name): rank for rank, name in reversed(list(enumerate(names)))}
    columns = [column for column in table.columns if get_base_name(column) in ranks]
    return sorted(columns, key=lambda column: (str(find_zone(column)) != str(UTC), ranks[get_base_name(column)]))


def _sample_cells(table: InputTable, column: str) -> "pd.Series[str]":
    return table.frame[column].dropna().head(SAMPLE_ROWS).astype(str).str.strip()


def _has_only_clock_times(table: InputTable, column: str) -> bool:
    return bool(_sample_cells(table, column).str.fullmatch(rf"{CLOCK}.*|\d\d?(?:\.0)?|{_HOUR_RANGE}|").all())


def _read_clock_times(table: InputTable, column: str) -> "pd.Series[str]":
    """Return the cells of `column` as clock times or ranges. An hour number becomes that hour's start."""
    cells = pd.Series(table.read_text(column)).str.replace(_HOUR_RANGE, r"\1:00 - \2:00", regex=True)
    is_hour_ending = column in _find_columns(table, HOUR_ENDING_NAMES)
    hours = pd.to_numeric(cells.str.removesuffix(":00") if is_hour_ending else cells, errors="coerce")
    if hours.isna().all():
        if is_hour_ending:
            raise LowtideError(f"{table.source}: column {column} must hold hours from 1 to 24.")
        return cells
    is_hour_ending |= hours.min() > 0 and hours.max() >= 24
    if not is_hour_ending and hours.min() > 0 and get_base_name(column) != "hourbeginning":
        raise LowtideError(
            f"{table.source}: column {column} may count hours from 0 or from 1. "
            "Rename it to 'hour beginning' or 'hour ending'."
        )
    return pd.Series([f"{hour - is_hour_ending:g}:00" for hour in hours])


def _apply_zone_column(table: InputTable, time_column: str, zone_column: str) -> None:
    names = list(table.get_distinct_text(zone_column))
    if len(names) == 1 and "/" in names[0]:
        table.parse_options = replace(table.parse_options, timezone=str(find_zone(names[0]) or names[0]))
    elif names in (["CET"], ["EET"], ["WET"]):  # European exports use these for summer time too
        table.parse_options = replace(table.parse_options, timezone=str(find_zone(names[0])))
    elif unknown_names := [
        name for name in names if name not in ZONE_OFFSETS and not name.startswith(("+", "-", "UTC"))
    ]:
        raise LowtideError(f"{table.source}: {unknown_names[0]!r} in column {zone_column} is not a known time zone.")
    else:
        cells = pd.Series(table.read_text(time_column))
        is_local = cells.str.fullmatch(rf".*[ T]{CLOCK}") & ~cells.str.contains(r"T.*[+-]")
        joined = cells.mask(is_local, cells + " " + table.read_text(zone_column))
        table.frame = table.frame.assign(**{time_column: joined.to_numpy()})
