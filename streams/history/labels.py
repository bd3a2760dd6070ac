"""Finds the label columns that identify the series of a load history."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from forecasting.load.dimensions import Ints, Times
from policies.errors import LowtideError
from streams.formats.tables import InputTable
from streams.formats.tables.cells import normalize_name, separate_words

ID_NAMES = ("unique_id", "node", "host", "hostname", "instance", "machine", "series", "id")
METRIC_NAMES = ("metric", "metric name", "__name__", "_field", "variable", "measurement")
MIN_REPEATED_FRACTION = 0.02  # of all rows; fewer duplicate timestamps indicate an error, not more series

_DEVICE = re.compile(r"(gpu|cpu|core|device|card|disk)?(index|idx|uuid)|(gpu|gpui|core|device|card|pcibus|gpubus)id")
_DEVICE_KINDS = ("gpu", "cpu", "core", "device", "card", "disk", "interface", "socket")
_IDENTIFIER = re.compile(r"(.* )?(id|index|idx|pid|serial)|minor number|rank|replica|shard|slot|core|card|device")
_NVIDIA_SMI_STATE = re.compile(r"pstate|clocks.*reasons.*|.+mode(current|pending)?|displayactive")


class SeriesLabels(NamedTuple):
    codes: Ints  # each row's index into `names`
    names: list[str]
    columns: list[str]  # those that `names` are built from


def is_identifier(table: InputTable, column: str) -> bool:
    """Return whether the numeric `column` contains labels, as `index` and `driver_version` do."""
    name = separate_words(column).casefold()
    if _IDENTIFIER.fullmatch(name) or _DEVICE.fullmatch(normalize_name(column)):
        return not (table.read_numbers(column) % 1 > 0).any()
    return name.endswith("version")


def find_labels(
    table: InputTable,
    id_column: str | None,
    label_columns: list[str],
    metric_columns: list[str],
    times: Times,
    groups: Ints,
) -> SeriesLabels:
    """Return each row's series, named by `id_column`, its device, and `label_columns` that separate equal `times`.

    Rows in different `groups` belong to different metrics.
    """
    codes, names = pd.factorize(table.read_text(id_column) if id_column else np.full(len(table), "", object))
    labels = SeriesLabels(codes, list(names), [])
    has_bursts = _has_bursts(times, codes * (groups.max() + 1) + groups)
    time_keys = pd.DataFrame({"group": groups, "time": np.floor(times) if has_bursts else times})
    devices = [
        name
        for name in label_columns
        if _DEVICE.fullmatch(normalize_name(name)) or normalize_name(name) in _DEVICE_KINDS
    ]
    # `gpu` and `cpu` may be a device index or a utilization. An explicit index column disambiguates them.
    if len(metric_columns) > 1 and not any(map(table.is_numeric, devices)):
        indexes = [column for column in metric_columns if _may_be_device_index(table, column)]
        labels = _separate_duplicates(table, labels, indexes, time_keys)
    for column in devices:
        refined = _add_label(table, labels, column)
        is_row_number = 2 * len(refined.names) > len(table) and time_keys["time"].nunique() > 2
        if not is_row_number and (len(refined.names) > len(labels.names) or not (id_column or labels.columns)):
            labels = refined
    other_columns = [
        name for name in label_columns if name not in devices and not _NVIDIA_SMI_STATE.fullmatch(normalize_name(name))
    ]
    labels = _separate_duplicates(table, labels, other_columns, time_keys)
    if id_column or labels.columns:
        return labels
    if has_bursts or any(
        table.get_distinct_text(name).size > 1 and not table.is_numeric(name) for name in other_columns
    ):
        raise LowtideError(
            f"{table.source} seems to hold several series, and needs a column called unique_id or index to tell "
            f"them apart. Its columns are: {', '.join(table.columns[:12])}."
        )
    return labels._replace(names=["series"])


def _may_be_device_index(table: InputTable, column: str) -> bool:
    """Return whether `column` is named after a device type and contains a nearly contiguous range of integers."""
    if normalize_name(column) not in _DEVICE_KINDS:
        return False
    values = pd.unique(table.read_numbers(column))
    return bool(((values % 1 == 0) & (values >= 0) & (values < 2 * len(values) + 8)).all())


def _separate_duplicates(
    table: InputTable, labels: SeriesLabels, columns: list[str], time_keys: pd.DataFrame
) -> SeriesLabels:
    """Return `labels` refined by each of `columns` that separates rows with the same series and time."""
    min_count = MIN_REPEATED_FRACTION * len(table)
    for column in columns:
        keys = time_keys.assign(series=labels.codes)
        if (duplicate_count := keys.duplicated().sum()) <= max(1, min_count):
            break
        refined = _add_label(table, labels, column)
        # A measurement also separates rows, but it has far more distinct values than there are rows at one time.
        max_series_count = 2 * keys.value_counts().groupby("series").max().sum()
        is_label = len(refined.names) <= max_series_count or not table.is_numeric(column)
        if is_label and duplicate_count - keys.assign(series=refined.codes).duplicated().sum() > min_count:
            labels = refined
    return labels


def _add_label(table: InputTable, labels: SeriesLabels, column: str) -> SeriesLabels:
    value_codes, values = pd.factorize(table.read_text(column))
    codes, pairs = pd.factorize(labels.codes * len(values) + value_codes)
    prefixes = [f"{name}/" if name else "" for name in labels.names]
    names = [
        f"{prefixes[pair // len(values)]}{column}={values[pair % len(values)].removesuffix('.0')}" for pair in pairs
    ]
    return SeriesLabels(codes, names, [*labels.columns, column])


def _has_bursts(times: Times, groups: Ints) -> bool:
    """Return whether many `times` in a group are milliseconds apart, as when one query reads several devices."""
    if not (times % 1 > 0).any():
        return False
    gaps = pd.Series(times).sort_values().groupby(pd.Series(groups)).diff().dropna()
    return bool(((gaps > 0) & (gaps < min(0.5, gaps.mean() / 10))).mean() > 1 / 3)
