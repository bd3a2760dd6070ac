"""A piecewise constant time series. Intervals arrive in any order, and the latest issue time takes precedence."""

import math
from array import array
from bisect import bisect_left, bisect_right

import numpy as np
from numpy.typing import NDArray

from policies.contract.values import DAY, HOUR

Floats = NDArray[np.float64]

RETENTION_SECONDS = 400 * DAY
MAX_INTERVALS = 200_000


class IntervalSeries:
    def __init__(self) -> None:
        self.starts, self.ends, self.values, self.issue_times = array("d"), array("d"), array("d"), array("d")
        self.version = 0
        self._hourly_means, self._first_hour = np.zeros(0), 0
        self._earliest_change_time = math.inf  # since `_hourly_means` was computed

    def put_interval(self, start: float, end: float, value: float, issue_time: float) -> None:
        """Set `value` from `start` to `end`, except where an interval has a later `issue_time`."""
        self.version += 1
        if start < self._earliest_change_time:
            self._earliest_change_time = start
        if not self.ends or start >= self.ends[-1]:
            self.starts.append(start)
            self.ends.append(end)
            self.values.append(value)
            self.issue_times.append(issue_time)
            return
        first, stop = bisect_right(self.ends, start), bisect_left(self.starts, end)
        pieces, remainder_start = [], start
        for old_index in range(first, stop):
            old = (self.starts[old_index], self.ends[old_index], self.values[old_index], self.issue_times[old_index])
            if old[3] > issue_time:
                pieces += [(remainder_start, old[0], value, issue_time), old]
                remainder_start = old[1]
            else:
                pieces += [(old[0], start, *old[2:]), (end, old[1], *old[2:])]
        pieces = sorted(piece for piece in (*pieces, (remainder_start, end, value, issue_time)) if piece[1] > piece[0])
        for index, column in enumerate(self._get_columns()):
            column[first:stop] = array("d", [piece[index] for piece in pieces])

    def drop_expired(self, now: float) -> None:
        if count := max(bisect_left(self.ends, now - RETENTION_SECONDS), len(self.ends) - MAX_INTERVALS):
            for column in self._get_columns():
                del column[:count]

    def get_latest_value(self, time: float) -> tuple[float, float] | None:
        """Return the value and end time of the last interval that starts at or before `time`, or None."""
        index = bisect_right(self.starts, time) - 1
        return (self.values[index], self.ends[index]) if index >= 0 else None

    def find_overlapping(self, start: float, end: float) -> range:
        """Return the indexes of the intervals that overlap `start` to `end`."""
        return range(bisect_right(self.ends, start), bisect_left(self.starts, end))

    def compute_integral(self, start: float, end: float, carry_seconds: float) -> tuple[float, float]:
        """Return the integral from `start` to `end` and the seconds missing. The last value extends `carry_seconds`."""
        total, missing_seconds = 0.0, end - start
        for index in self.find_overlapping(start, end):
            seconds = min(self.ends[index], end) - max(self.starts[index], start)
            total += self.values[index] * seconds
            missing_seconds -= seconds
        if (
            missing_seconds > 1e-3
            and self.ends
            and (seconds := min(end, self.ends[-1] + carry_seconds) - max(start, self.ends[-1])) > 0
        ):
            total += self.values[-1] * seconds
            missing_seconds -= seconds
        return total, missing_seconds if missing_seconds > 1e-3 else 0.0

    def compute_means(self, start: float, step: float, count: int) -> Floats:
        """Return the mean of the known values in each of `count` steps from `start`, or NaN if there are none."""
        first, stop = bisect_right(self.ends, start), bisect_left(self.starts, start + step * count)
        if first >= stop:
            return np.full(count, math.nan)
        starts, ends, values = (np.frombuffer(column[first:stop]) for column in self._get_columns()[:3])
        starts, ends = np.maximum(starts - start, 0), np.minimum(ends - start, step * count)
        lengths, edges = ends - starts, step * np.arange(count + 1)
        known_seconds = np.concatenate([[0.0], np.cumsum(lengths)])
        # Map each step edge to cumulative known seconds, which excludes gaps.
        index = np.maximum(np.searchsorted(starts, edges, "right") - 1, 0)
        offsets = np.clip(edges - starts[index], 0, lengths[index])
        seconds = np.diff(known_seconds[index] + offsets)
        total = np.diff(np.concatenate([[0.0], np.cumsum(lengths * values)])[index] + offsets * values[index])
        return np.asarray(total / np.where(seconds > 1e-6, seconds, math.nan))

    def get_hourly_means(self, first_hour: int, stop_hour: int) -> Floats:
        """Return the means from `first_hour` to `stop_hour`, recomputing only hours that may have changed."""
        cached = (
            self._hourly_means[first_hour - self._first_hour :]
            if first_hour >= self._first_hour
            else self._hourly_means[:0]
        )
        cached = cached[: max(int(min(self._earliest_change_time / HOUR, stop_hour)) - first_hour, 0)]
        computed = self.compute_means((first_hour + len(cached)) * HOUR, HOUR, stop_hour - first_hour - len(cached))
        self._hourly_means = np.concatenate([cached, computed])
        self._first_hour = first_hour
        self._earliest_change_time = math.inf
        return self._hourly_means

    def _get_columns(self) -> tuple["array[float]", ...]:
        return self.starts, self.ends, self.values, self.issue_times
