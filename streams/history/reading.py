"""Converts a table of samples to regularly spaced series."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from forecasting.load.dimensions import CONTEXT_STEPS, FRACTIONS, Ints, Times
from forecasting.load.history import MAX_MAGNITUDE
from forecasting.load.series import LoadSeries
from policies.errors import LowtideError
from streams.formats.tables import InputTable, ParseOptions, build_table, read_table
from streams.formats.tables.cells import BRACKETED
from streams.formats.tables.table import UNIT_NAMES, QuantityColumn
from streams.formats.tables.time_columns import select_time_columns
from streams.formats.tables.zones import WallTimes
from streams.formats.units import Unit, UnitError, find_unit
from streams.history.labels import ID_NAMES, METRIC_NAMES, SeriesLabels, find_labels, is_identifier

TIME_NAMES = ("ds", "timestamp", "datetime", "time", "date", "ts")
FRACTION_COLUMN_NAMES = FRACTIONS | {"mem"}
EARLIEST_UNIX_TIME = 1e8  # smaller numbers are elapsed time or step numbers
MIN_ELAPSED_SPACING_SECONDS = 10  # small numbers that are closer than this are taken for step numbers
LATEST_TIME = 9e9  # the year 2255, about where pandas' timestamps end
MAX_STEPS_PER_SAMPLE = 20  # limits the series length when an outlier timestamp long precedes the rest

HistoryInput = Path | str | pd.DataFrame


@dataclass(frozen=True, slots=True)
class LoadHistory:
    series: list[LoadSeries]
    skipped_columns: list[str]  # label columns that identify no series, such as a region
    converted_units: dict[str, str] = field(default_factory=dict)  # the unit of each metric that was rescaled


def read_history(
    source: HistoryInput, parse_options: ParseOptions | None = None, metric_names: Sequence[str] = ()
) -> LoadHistory:
    """Read the series in `source`, restricted to `metric_names` if given.

    `source` has the columns `unique_id`, `ds` and one per metric. Rows may be unordered, and may have gaps and exact
    duplicates.
    """
    if isinstance(source, pd.DataFrame):
        table = build_table(source, "The history", parse_options)
    else:
        table = read_table(Path(source), TIME_NAMES + ID_NAMES, parse_options)
    if not len(table):
        raise LowtideError(f"{table.source} has a header but no rows.")
    id_column, time_columns = table.find_column(*ID_NAMES), select_time_columns(table, TIME_NAMES)
    other_columns = [column for column in table.columns if column not in (id_column, *time_columns.all_columns)]
    value_columns = [column for column in other_columns if _is_metric(table, column)]
    name_column = table.find_column(*METRIC_NAMES) if _has_one_value_column(value_columns) else None
    unit_columns = {column: _find_unit_column(table, column, value_columns) for column in value_columns}
    unit_names = [name for name in unit_columns.values() if name]
    label_columns = [column for column in other_columns if column not in (*value_columns, name_column, *unit_names)]
    wall_times = _read_wall_times(table, time_columns.start)
    groups, group_names = pd.factorize(table.read_text(name_column) if name_column else np.zeros(len(table), np.intp))
    labels = find_labels(table, id_column, label_columns, value_columns, wall_times.seconds, groups)
    value_columns = [column for column in value_columns if column not in labels.columns]
    _reject_unknown_units(table, labels, groups, unit_names)
    if metric_names and not name_column:
        value_columns = [table.require_column(name) for name in metric_names]
    if missing := [name for name in metric_names if name_column and name not in group_names]:
        raise LowtideError(f"{table.source} has no {name_column} called {missing[0]}.")
    times = table.localize_times(time_columns.start, wall_times, labels.codes * len(group_names) + groups)
    quantities = {column: _read_quantities(table, column, unit_columns.get(column)) for column in value_columns}
    values_by_column = {column: cells.values for column, cells in quantities.items()}
    usable_rows = _select_usable_rows(table, id_column, times, values_by_column)

    skipped_columns = [column for column in label_columns if column not in labels.columns]
    history = LoadHistory([], [] if metric_names else skipped_columns)
    row_names = np.array(labels.names, object)[labels.codes]
    for _, group in pd.Series(usable_rows).groupby(groups[usable_rows]):
        rows, metrics = group.to_numpy(), {}
        for column, cells in quantities.items():
            name = group_names[groups[rows[0]]] if name_column else column
            name = name.lower() if name.lower() in FRACTION_COLUMN_NAMES else name
            if not (metric_names and name_column and group_names[groups[rows[0]]] not in metric_names):
                metrics[name], unit_name = _convert_units(table, name, cells, rows)
                history.converted_units.update({name: unit_name} if unit_name else {})
        codes, names = pd.factorize(row_names[rows], sort=True)
        _reject_conflicts(table, rows, codes, times[rows], metrics)
        history.series.extend(_build_series(list(names), codes, times[rows], metrics))
    return history


def _is_metric(table: InputTable, column: str) -> bool:
    if column.lower() in FRACTION_COLUMN_NAMES - {"cpu", "gpu"}:  # those two may also be device indexes
        return True
    return table.is_numeric(column) and not is_identifier(table, column)


def _has_one_value_column(value_columns: list[str]) -> bool:
    return len([column for column in value_columns if column.lower() not in ("cpu", "gpu")] or value_columns) == 1


def _find_unit_column(table: InputTable, column: str, value_columns: list[str]) -> str | None:
    """Return the unit column of `column`, or None. A `unit` column with no known unit is a label, as in systemd."""
    if own_column := table.find_own_unit_column(column):
        return own_column
    if not (shared_column := table.find_column(*UNIT_NAMES)):
        return None
    units = set(filter(None, map(find_unit, table.get_distinct_text(shared_column))))
    if _has_one_value_column(value_columns):
        return shared_column if units else None
    if len(units) > 1 and not any(map(table.find_own_unit_column, value_columns)):
        raise UnitError(
            f"{table.source}: column {shared_column} has several units, and may apply to any of "
            f"{', '.join(value_columns[:12])}. Name it after its metric, as in '{column}_unit'."
        )
    return None


def _reject_unknown_units(table: InputTable, labels: SeriesLabels, groups: Ints, used_unit_columns: list[str]) -> None:
    """Raise UnitError if an unused `unit` column varies within a series and contains an unknown unit."""
    column = table.find_column(*UNIT_NAMES)
    if column and column not in used_unit_columns:
        cells = pd.Series(table.read_text(column)).replace("", None)
        if cells.groupby([labels.codes, groups]).nunique().max() > 1:
            table.read_units(column)


def _read_wall_times(table: InputTable, column: str) -> WallTimes:
    times, _ = table.read_wall_times(column)
    if (np.abs(times.seconds) >= EARLIEST_UNIX_TIME).any() or not table.is_numeric(column):
        return times
    if (unit := _find_header_unit(column)) and unit.dimension == "seconds":
        return times._replace(seconds=times.seconds * unit.scale)
    interval_seconds = _get_median_interval(np.unique(times.seconds[~np.isnan(times.seconds)]))
    if interval_seconds and interval_seconds < MIN_ELAPSED_SPACING_SECONDS:
        raise LowtideError(
            f"{table.source}: column {column} holds step numbers, which do not say how long a step is. Write times "
            f"like 2027-01-31T14:05:00Z, or state the unit in the header, as in '{column} (min)'."
        )
    return times


def _find_header_unit(column: str) -> Unit | None:
    return next(filter(None, map(find_unit, BRACKETED.findall(column))), None)


def _read_quantities(table: InputTable, column: str, unit_column: str | None) -> QuantityColumn:
    cells = table.read_quantities(column)
    if unit_column is None:
        return cells
    codes, units = table.read_units(unit_column)
    has_own_unit = np.array([unit is not None for unit in cells.units])[cells.unit_codes]
    codes = np.where(has_own_unit, cells.unit_codes, codes + len(cells.units))
    return QuantityColumn(cells.values, codes, cells.units + units)


def _convert_units(table: InputTable, metric: str, cells: QuantityColumn, rows: Ints) -> tuple[Times, str | None]:
    """Convert `rows` of `cells` to the unit in the name `metric`, or else to the base unit.

    Return the values, and the base unit's name in the second case.
    """
    cells = QuantityColumn(cells.values[rows], cells.unit_codes[rows], cells.units)
    if not any(cells.units):
        return cells.values, None
    codes, first_indexes = np.unique(np.where(np.abs(cells.values) > 0, cells.unit_codes, -1), return_index=True)
    header_unit = _find_header_unit(metric)
    # A cell with no unit is in the header's unit, or else a plain number. Zero is the same in every unit.
    dimensions = {
        int(index): (cells.units[code] or header_unit or Unit("number")).dimension
        for code, index in zip(codes, first_indexes, strict=True)
        if code >= 0
    }
    expected = header_unit.dimension if header_unit else dimensions[min(dimensions)] if dimensions else "number"
    for index, dimension in dimensions.items():
        if dimension != expected:
            raise UnitError(
                f"{table.format_location(int(rows[index]))}: {metric} mixes units of {expected} and {dimension}."
            )
    if not header_unit and find_unit("%") in [cells.units[code] for code in codes if code >= 0]:
        is_ambiguous = np.array([unit is None for unit in cells.units])[cells.unit_codes] & (cells.values > 1)
        if is_ambiguous.any():
            row = int(rows[is_ambiguous.argmax()])
            raise UnitError(
                f"{table.format_location(row)}: {metric} has no % here, unlike other rows. Add it to the header."
            )
    scale = header_unit.scale if header_unit else 1.0
    return cells.convert_to_base_unit(scale) / scale, None if header_unit or expected == "number" else expected


def _select_usable_rows(table: InputTable, id_column: str | None, times: Times, metrics: dict[str, Times]) -> Ints:
    """Return the indexes of rows with an id and a time. Raises LowtideError if a row with a value lacks either."""
    has_value = np.zeros(len(table), np.bool_)
    for values in metrics.values():
        has_value |= ~np.isnan(values)
    if not has_value.any():
        raise LowtideError(f"{table.source} has no column of numbers to forecast, such as cpu.")
    has_no_id = table.read_text(id_column) == "" if id_column else np.zeros(len(table), np.bool_)
    has_no_time = ~(np.abs(times) < LATEST_TIME)
    for is_lacking, field_name in ((has_no_time, "usable time"), (has_no_id, "unique_id")):
        if (is_lacking & has_value).any():
            raise LowtideError(
                f"{table.format_location(int((is_lacking & has_value).argmax()))}: the row has no {field_name}."
            )
    return np.flatnonzero(~has_no_id & ~has_no_time)


def _reject_conflicts(table: InputTable, rows: Ints, codes: Ints, times: Times, metrics: dict[str, Times]) -> None:
    """Raise LowtideError if `metrics` exceed `MAX_MAGNITUDE`, or have two values for one series and time."""
    order = np.lexsort((times, codes))
    for name, values in metrics.items():
        if (is_too_large := np.abs(values) > MAX_MAGNITUDE).any():
            raise LowtideError(
                f"{table.format_location(int(rows[is_too_large.argmax()]))}: {name} is beyond {MAX_MAGNITUDE:g}."
            )
        valid_rows = order[~np.isnan(values[order])]
        is_conflict = (
            (np.diff(codes[valid_rows]) == 0) & (np.diff(times[valid_rows]) == 0) & (np.diff(values[valid_rows]) != 0)
        )
        if is_conflict.any():
            first, second = valid_rows[is_conflict.argmax() :][:2]
            raise LowtideError(
                f"{table.format_location(int(rows[second]))} has a second {name} value for one series and time: "
                f"{values[second]:g} after {values[first]:g}. If these are different series, the file needs a column "
                "called unique_id or index that tells them apart. If clocks changed then, give --timezone."
            )


def _build_series(nodes: list[str], codes: Ints, times: Times, metrics: dict[str, Times]) -> list[LoadSeries]:
    order = np.lexsort((times, codes))
    groups = np.split(order, np.flatnonzero(np.diff(codes[order])) + 1)
    intervals = [_get_median_interval(times[rows]) for rows in groups]
    default_interval = float(np.median(list(filter(None, intervals)) or [60]))
    # A `cpu` column in per cent or in cores is not a share of the node.
    fractions = {
        name for name, values in metrics.items() if name in FRACTION_COLUMN_NAMES and not (values > 1.05).any()
    }
    series = []
    for node, rows, interval_seconds in zip(nodes, groups, intervals, strict=True):
        step_indexes, step_seconds, end = _assign_steps(times[rows], interval_seconds or default_interval)
        for name, column in metrics.items():
            is_valid = (step_indexes >= 0) & ~np.isnan(column[rows])
            if is_valid.any():
                first = step_indexes[is_valid][0]
                offsets, length = step_indexes[is_valid] - first, step_indexes[-1] - first + 1
                with np.errstate(invalid="ignore"):
                    sums = np.bincount(offsets, column[rows][is_valid], length)
                    means = sums / np.bincount(offsets, minlength=length)
                series.append(LoadSeries(node, name, means.astype(np.float32), step_seconds, name in fractions, end))
    return series


def _get_median_interval(times: Times) -> float | None:
    gaps = np.diff(times)
    return float(np.quantile(gaps[gaps > 0], 0.5, method="lower")) if gaps.any() else None


def _assign_steps(times: Times, interval_seconds: float) -> tuple[Ints, float, float]:
    """Return the step index of each of `times` (negative if too old), the step in seconds, and the end time."""
    minutes = max(round(interval_seconds / 60), 1)
    step_seconds = (
        minutes * 60.0
        if interval_seconds < 60 or abs(interval_seconds / 60 / minutes - 1) < 0.05
        else float(round(interval_seconds))
    )
    if interval_seconds < 45:
        times = times // 60 * 60
    steps_before_end = np.round((times[-1] - times) / step_seconds).astype(np.int64)
    last_index = min(steps_before_end[0], MAX_STEPS_PER_SAMPLE * len(times) + CONTEXT_STEPS)
    return last_index - steps_before_end, step_seconds, float(times[-1])
