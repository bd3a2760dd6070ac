"""Resampling, gap filling and moving averages of hourly series."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indexes = NDArray[np.int64]

HOUR_SECONDS = 3600
DAY_HOURS = 24
WEEK_HOURS = 7 * DAY_HOURS


def resample_hourly(values: Floats, start: float, step_seconds: float) -> Floats:
    """Return the mean of the finite `values` in each clock hour, from the hour that contains `start`."""
    offset = start % HOUR_SECONDS
    if step_seconds == HOUR_SECONDS and offset == 0:
        return values
    edges = offset + step_seconds * np.arange(len(values) + 1)
    hours = HOUR_SECONDS * np.arange(np.ceil(edges[-1] / HOUR_SECONDS) + 1)
    is_finite = np.isfinite(values)

    def sum_by_hour(series: Floats) -> Floats:
        return np.asarray(np.diff(np.interp(hours, edges, np.r_[0.0, np.cumsum(series)])))

    coverage = sum_by_hour(is_finite.astype(np.float64))
    return sum_by_hour(np.where(is_finite, values, 0.0)) / np.where(coverage > 1e-9, coverage, np.nan)


def slice_with_padding(values: Floats | None, first: int, stop: int) -> Floats:
    """Return `values[first:stop]`, with NaN at indices outside the array."""
    padded = np.full(stop - first, np.nan)
    if values is not None:
        part = values[max(first, 0) : max(stop, 0)]
        padded[max(-first, 0) :][: len(part)] = part
    return padded


def get_known_length(values: Floats) -> int:
    """Return the length of `values` without trailing NaNs."""
    is_finite = np.isfinite(values)
    return len(values) - int(is_finite[::-1].argmax()) if is_finite.any() else 0


def fill_gaps(values: Floats) -> Floats:
    """Return `values` with NaNs replaced by the mean daily profile plus an interpolated offset."""
    is_finite = np.isfinite(values)
    if is_finite.all():
        return values
    indices = np.flatnonzero(is_finite)
    counts = np.bincount(indices % DAY_HOURS, minlength=DAY_HOURS)
    observed_hours = np.flatnonzero(counts)
    means = np.bincount(indices % DAY_HOURS, values[indices], DAY_HOURS)[observed_hours] / counts[observed_hours]
    profile = np.resize(np.interp(np.arange(DAY_HOURS), observed_hours, means, period=DAY_HOURS), len(values))
    return profile + np.interp(np.arange(len(values)), indices, (values - profile)[indices])


def reshape_by_period(values: Floats, period: int) -> Floats:
    """Return `values` as rows of length `period`, padded with the last value."""
    rows = np.empty(-(-len(values) // period) * period)
    rows[: len(values)] = values
    rows[len(values) :] = values[-1]
    return rows.reshape(-1, period)


@lru_cache(maxsize=32)
def _get_decay_matrix(rows: int, half_life: float) -> Floats:
    age = np.arange(rows)[:, None] - np.arange(rows)
    weights = np.tril(0.5 ** (np.abs(age) / half_life))
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))


def compute_seasonal_mean(values: Floats, half_life: float, period: int = DAY_HOURS) -> Floats:
    """Return the exponentially weighted mean of `values` at lags of whole periods; `half_life` is in periods."""
    rows = reshape_by_period(values, period)
    return (_get_decay_matrix(len(rows), half_life) @ rows).ravel()[: len(values)]


def compute_trailing_mean(values: Floats, hours: int) -> Floats:
    total = np.cumsum(values)
    total[hours:] = total[hours:] - total[:-hours]
    total[:hours] /= np.arange(1, min(hours, len(values)) + 1)
    total[hours:] /= hours
    return total


def standardize_series(values: Floats) -> Floats:
    """Return robust z-scores of `values`, using the median and quantile range of the preceding days."""
    days = reshape_by_period(values, DAY_HOURS)
    low, median, high = np.sort(days, axis=1)[:, [3, 12, 20]].T
    past_weights = _get_decay_matrix(len(days), 5.0)[np.maximum(np.arange(len(days)) - 1, 0)]
    level = past_weights @ median
    spread = past_weights @ (high - low + np.abs(median - level) + 0.05 * np.abs(median)) + 1e-6
    return np.asarray((days - level[:, None]) / spread[:, None]).ravel()[: len(values)]
