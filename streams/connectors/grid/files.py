"""Carbon intensity and prices from a CSV or Parquet file, such as a market operator's export."""

import asyncio
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from policies.contract.values import HOUR, MINUTE, format_time
from policies.errors import LowtideError
from streams.connectors.grid import columns
from streams.connectors.grid.exports import normalize_export
from streams.connectors.grid.feed import GridSlot, ProviderFeed, build_slots_from_starts
from streams.connectors.grid.regions import is_zone_code, match_region
from streams.connectors.http_client import ServiceError
from streams.formats.tables import InputTable, ParseOptions, read_table
from streams.formats.tables.time_columns import DATE_NAMES, TimeColumns, select_time_columns
from streams.formats.tables.zones import Seconds, localize_ends

TIME_COLUMNS = ["time", "timestamp", "datetime", "ds", "point time", "mtu", "period", "interval", "zeit", "hour"]
START_COLUMNS = ["start", "start time", "start date", "delivery start", "interval start", "interval start time"]
START_COLUMNS += ["period start", "datetime start", "datetime beginning", "from", "valid from", "datum von", "von"]
VALUE_RANGES = {"carbon": (0, 1e5), "price": (-1e9, 1e9)}
MIN_PLAUSIBLE_MAXIMUM = 2  # a series that stays below this is probably in kg/kWh or per kWh


@dataclass(frozen=True)
class GridFile:
    region_names: list[str]
    """The region's names in the file, code first. Empty if the file names no region."""
    signals: dict[str, list[GridSlot]]
    kind: str
    notes: list[str]
    """Assumptions to show to the user."""

    @property
    def region(self) -> str | None:
        return next(iter(self.region_names), None)


def read_grid_file(
    path: Path,
    region: str | None,
    parse_options: ParseOptions | None = None,
    emissions: str = "lifecycle",
    signal: str | None = None,
) -> GridFile:
    """Read the slots of `region` from `path`, restricted to `signal` if that is given.

    A file with at most one region is read regardless of `region`.
    """
    table = read_table(path, [*TIME_COLUMNS, *START_COLUMNS, *DATE_NAMES], parse_options)
    normalize_export(table)
    region_names = columns.select_region_rows(table, region)
    time_columns = select_time_columns(table, START_COLUMNS + TIME_COLUMNS)
    headers, notes = columns.list_value_columns(table, time_columns.all_columns, region), []
    if headers and not any(header.signal for header in headers):
        headers, note = columns.infer_signals(table, headers, region, signal)
        notes += [note] if note else []
    present_signals = [name for name in columns.SIGNALS if any(header.signal == name for header in headers)]
    signals, kind = {}, "average"
    for name in [name for name in present_signals if signal in (None, name)]:
        candidates = [header for header in headers if header.signal == name]
        header, *fallbacks = columns.select_columns(table, candidates, region, emissions)
        values, currency = columns.read_values(table, header, region, len(present_signals) > 1)
        for fallback in fallbacks:
            values = np.where(np.isnan(values), columns.read_values(table, fallback, region, False)[0], values)
        if is_zone_code(header.label) or (region and match_region([header.label], region)):
            region_names.append(header.label)
        if name == "carbon" and re.search("marginal|moer", header.name, re.IGNORECASE):
            kind = "marginal"
        if slots := _build_slots(table, time_columns, name, values, currency):
            signals[name] = slots
            if 0 < (maximum := np.nanmax(np.abs(values))) < MIN_PLAUSIBLE_MAXIMUM:
                unit = "g/kWh" if name == "carbon" else "per MWh"
                notes.append(f"Check the unit of {header.name} in {path}: its maximum is only {maximum:g} {unit}.")
    if not signals:
        raise LowtideError(f"{path} has no {signal or 'carbon or price'} values{f' for {region}' if region else ''}.")
    return GridFile(region_names, signals, kind, notes)


def _build_slots(
    table: InputTable, time_columns: TimeColumns, signal: str, values: NDArray[np.float64], currency: str | None
) -> list[GridSlot]:
    starts, ends = _read_intervals(table, time_columns, ~np.isnan(values))
    min_value, max_value = VALUE_RANGES[signal]
    first_rows: dict[float, int] = {}
    for row in np.flatnonzero(~np.isnan(values)).tolist():
        start, value = float(starts[row]), float(values[row])
        if not 1e8 <= start <= 1e10:
            raise LowtideError(f"{table.format_location(row)}: the time is missing, or is not a date.")
        if ends[row] <= start:
            raise LowtideError(f"{table.format_location(row)}: the interval does not end after its start.")
        if not min_value <= value <= max_value:
            raise LowtideError(f"{table.format_location(row)}: {value:g} cannot be a {signal} value.")
        if values[first_row := first_rows.setdefault(start, row)] != value:
            raise LowtideError(
                f"{table.format_location(row)}: a second {signal} value for {format_time(start)}, {value:g} after "
                f"{values[first_row]:g}. Keep one series in the file. If clocks changed then, name the zone in the "
                "header, as in 'time (Europe/Berlin)', or write the times with their offset."
            )
    # Rows with empty cells also determine the slot duration.
    distinct_starts = np.unique(starts[~np.isnan(starts)]).tolist()
    gaps = np.diff(distinct_starts)
    max_duration_seconds = max(HOUR, float(gaps.min())) if len(distinct_starts) > 2 else HOUR
    slot_values = [float(values[first_rows[start]]) if start in first_rows else None for start in distinct_starts]
    slots = build_slots_from_starts(distinct_starts, slot_values, currency, max_duration_seconds)
    max_durations = dict(zip(distinct_starts, [*gaps.tolist(), np.inf], strict=False))
    for index, slot in enumerate(slots):
        if not np.isnan(duration := float(ends[first_rows[slot.start]]) - slot.start):
            if duration > 4 * MINUTE and -duration % (5 * MINUTE) <= MINUTE:  # an inclusive end, such as 00:59
                duration += -duration % (5 * MINUTE)
            slots[index] = slot._replace(duration=min(duration, max_durations[slot.start]))
    return slots


def _read_intervals(
    table: InputTable, time_columns: TimeColumns, has_value: NDArray[np.bool_]
) -> tuple[Seconds, Seconds]:
    """Return each row's start and end in Unix seconds. An end is NaN unless `table` states it."""
    wall_starts, wall_ends = table.read_wall_times(time_columns.start)
    end_column = time_columns.end
    if end_column:
        wall_ends, _ = table.read_wall_times(end_column)
    # Exports have empty rows for the hour that does not exist when clocks go forward.
    starts = table.localize_times(time_columns.start, wall_starts, is_optional=~has_value)
    if wall_ends.is_absolute.all() or pd.isna(wall_ends.seconds).all():
        return starts, wall_ends.seconds
    return starts, localize_ends(wall_ends, table.get_zone(time_columns.start), starts)


class FileFeed(ProviderFeed):
    """A feed that reloads its file when the modification time or size changes."""

    poll_interval_seconds = MINUTE

    def __init__(self, path: Path, region: str, signal: str, emissions: str) -> None:
        self._path, self._region, self._signal, self._emissions = path, region, signal, emissions
        self._version: tuple[int, int] | None = None
        self._slots: list[GridSlot] = []

    async def fetch_range(self, start: float, end: float) -> list[GridSlot]:
        await asyncio.to_thread(self._reload_if_changed)
        return [slot for slot in self._slots if slot.start + slot.duration > start and slot.start < end]

    def _reload_if_changed(self) -> None:
        try:
            file_stat = self._path.stat()
            if (version := (file_stat.st_mtime_ns, file_stat.st_size)) != self._version:
                grid_file = read_grid_file(self._path, self._region, emissions=self._emissions, signal=self._signal)
                self._version, self._slots, self.kind = version, grid_file.signals[self._signal], grid_file.kind
                self.notice = " ".join(grid_file.notes)
        except OSError as error:
            raise ServiceError(f"Cannot read {self._path}: {error.strerror}.") from None
