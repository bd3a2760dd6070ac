"""Recent samples of every series, in ring buffers of one-minute bins by event time."""

from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from forecasting.load.dimensions import CONTEXT_STEPS, FRACTIONS, ContextWindows, Floats, Ints, Times
from forecasting.load.jit import compile_exact
from forecasting.load.series import LoadSeries

MAX_SERIES = 200_000
MAX_METRICS_PER_NODE = 512
MAX_MAGNITUDE = 1e30  # prevents float32 overflow in sums and differences

# Retention is a week, reduced to fit BUDGET_BYTES but never below a day.
MAX_RETENTION_MINUTES = 10_240
MIN_RETENTION_MINUTES = 1_536
BUDGET_BYTES = 256 * 2**20

OPEN_MINUTES = 32  # late samples are averaged into bins this recent; older bins accept one only if empty
MAX_STEP_MINUTES = 60
BACKFILL_MINUTES = 3

Scalar = TypeVar("Scalar", bound=np.generic)


def grow_array(array: NDArray[Scalar], rows: int, fill: float = 0) -> NDArray[Scalar]:
    """Return a copy of `array` extended to `rows` rows, with the new rows set to `fill`."""
    resized = np.zeros((rows, *array.shape[1:]), array.dtype)
    if fill:
        resized[len(array) :] = fill
    resized[: len(array)] = array
    return resized


class SampleStore:
    """One ring buffer of minute bins per (node, metric), addressed by row index."""

    def __init__(self) -> None:
        self.rows: dict[str, dict[str, int]] = {}  # metric, node
        self.nodes: dict[str, dict[str, int]] = {}  # node, metric
        self.refused_samples = 0
        self.bins = np.empty((0, MAX_RETENTION_MINUTES), np.float32)
        self.seconds = np.empty((0, OPEN_MINUTES), np.int64)  # bitmask of the seconds that have a sample
        self.oldest = np.empty(0, np.int64)
        self.newest = np.empty(0, np.int64)  # -1 while the row is empty
        self.last = np.empty(0, np.float32)
        self.seen = np.empty(0, np.float64)
        self.fraction = np.empty(0, np.bool_)
        self.new_bin_counts = np.empty(0, np.int64)  # bins filled since the row was last forecast
        self.node_by_row: dict[int, str] = {}
        self._free_rows: list[int] = []

    def add_samples(
        self, metric: str, nodes: Sequence[str], times: Times, values: NDArray[Any], node_indexes: Ints | None = None
    ) -> None:
        """Add `values` of `metric`, in any order. Only the first sample per node and second is used.

        `node_indexes` has the index in `nodes` of each value. By default, `nodes` has one item for each value.
        """
        node_indexes = np.arange(len(nodes)) if node_indexes is None else node_indexes
        times, values = np.asarray(times, np.float64), np.asarray(values, np.float64)
        if not len(node_indexes) == len(times) == len(values):
            raise ValueError("nodes, times and values must have one length")
        is_valid = (np.abs(values) <= MAX_MAGNITUDE) & (times >= 0) & (times < 1e11)
        row_by_node = self.rows.get(metric, {})
        node_rows = np.fromiter(map(row_by_node.get, nodes, repeat(-1)), np.int64, len(nodes))
        for index in dict.fromkeys(node_indexes[is_valid & (node_rows[node_indexes] < 0)].tolist()):
            node_rows[index] = self.get_or_create_row(nodes[index], metric)
        rows = np.where(is_valid, node_rows[node_indexes], -1)
        self.refused_samples += int((rows < 0).sum())
        state = self.bins, self.seconds, self.oldest, self.newest, self.last, self.seen, self.new_bin_counts
        _add_samples(*state, rows, np.array(times), values.astype(np.float32))

    def get_or_create_row(self, node: str, metric: str) -> int:
        """Return the row of (`node`, `metric`), allocating it if necessary, or -1 if a series limit is reached."""
        metrics = self.nodes.get(node, {})
        if metric in metrics:
            return metrics[metric]
        if not self._free_rows:
            self._grow_arrays()
        if not self._free_rows or len(metrics) >= MAX_METRICS_PER_NODE:
            return -1
        row = self._free_rows.pop()
        self.nodes.setdefault(node, metrics)[metric] = row
        self.rows.setdefault(metric, {})[node] = row
        self.fraction[row], self.node_by_row[row] = metric in FRACTIONS, node
        return row

    def get_rows_by_metric(self, nodes: Iterable[str]) -> dict[str, dict[str, int]]:
        """Return row indices by metric and node, restricted to `nodes`."""
        rows_by_metric: dict[str, dict[str, int]] = {}
        for node in nodes:
            for metric, row in self.nodes.get(node, {}).items():
                rows_by_metric.setdefault(metric, {})[node] = row
        return rows_by_metric

    def copy_row(self, source: int, target: int) -> None:
        for array in (self.bins, self.seconds, self.oldest, self.newest, self.last, self.seen):
            array[target] = array[source]

    def remove_nodes(self, nodes: Iterable[str]) -> list[int]:
        """Remove `nodes`, and return the freed rows."""
        freed = []
        for node in list(nodes):
            for metric, row in self.nodes.pop(node, {}).items():
                del self.rows[metric][node], self.node_by_row[row]
                if not self.rows[metric]:
                    del self.rows[metric]
                freed.append(row)
        self.bins[freed], self.seconds[freed], self.newest[freed], self.new_bin_counts[freed] = np.nan, 0, -1, 0
        self._free_rows += freed
        return freed

    def read_bins(self, rows: Ints, first: Ints, count: int) -> Floats:
        """Return `count` bins of each of `rows`, starting at minute `first`, with NaN for missing bins."""
        minutes = first[:, None] + np.arange(count)
        in_range = (minutes >= self.oldest[rows, None]) & (minutes <= self.newest[rows, None])
        return np.where(in_range, self.bins[rows[:, None], minutes % self.bins.shape[1]], np.float32("nan"))

    def restore_bins(self, rows: Ints, first: Ints, bins: Floats) -> None:
        """Write `bins`, as returned by `read_bins`, to `rows` starting at minute `first`."""
        _restore_bins(self.bins, self.seconds, self.oldest, self.newest, rows, first, np.array(bins))

    def build_windows(self, rows: Ints) -> ContextWindows:
        """Return the context windows of `rows`, each resampled to its sampling step in whole minutes."""
        values, start, end, stride = _build_windows(self.bins, self.oldest, self.newest, rows)
        return ContextWindows(values, start, end, stride.astype(np.float64) * 60, self.fraction[rows])

    def get_series(self, node: str, metric: str) -> LoadSeries:
        """Return the `metric` series of `node` at its sampling step, with NaN for missing values."""
        row = self.nodes[node][metric]
        stride = int(_estimate_stride(self.bins[row], self.oldest[row], self.newest[row]))
        steps = (self.newest[row] - self.oldest[row] + stride // 2) // stride + 1
        first = self.newest[[row]] + stride // 2 + 1 - steps * stride
        bins = self.read_bins(np.array([row]), first, steps * stride).reshape(steps, stride)
        counts = (~np.isnan(bins)).sum(1)
        values = np.where(counts, np.nansum(bins, 1) / np.maximum(counts, 1), np.nan).astype(np.float32)
        end = float(self.newest[row] * 60)
        return LoadSeries(node, metric, values[(counts > 0).argmax() :], stride * 60.0, bool(self.fraction[row]), end)

    def count_samples_per_minute(self, rows: Ints) -> Ints:
        """Return the sample count in the last complete minute of each of `rows`, with a minimum of 1."""
        bits = self.seconds[rows, (self.newest[rows] - 1) % OPEN_MINUTES]
        return np.maximum(np.bitwise_count(bits), 1).astype(np.int64)

    def find_updated_nodes(self, urgent_only: bool) -> set[str]:
        """Return the nodes with bins added since their last forecast.

        `urgent_only` excludes series with several samples per minute and fewer than `BACKFILL_MINUTES` new bins.
        """
        rows = np.flatnonzero(self.new_bin_counts)
        if urgent_only:
            rows = rows[(self.count_samples_per_minute(rows) == 1) | (self.new_bin_counts[rows] >= BACKFILL_MINUTES)]
        return {self.node_by_row[row] for row in rows.tolist()}

    def _grow_arrays(self) -> None:
        old_row_count = len(self.newest)
        rows = min(max(32, old_row_count * 3 // 2), MAX_SERIES)
        if rows == old_row_count:
            return
        self.seconds, self.oldest = grow_array(self.seconds, rows), grow_array(self.oldest, rows)
        self.newest, self.last = grow_array(self.newest, rows, -1), grow_array(self.last, rows)
        self.seen, self.fraction = grow_array(self.seen, rows), grow_array(self.fraction, rows)
        self.new_bin_counts = grow_array(self.new_bin_counts, rows)
        minutes = min(max(BUDGET_BYTES // (4 * rows), MIN_RETENTION_MINUTES), MAX_RETENTION_MINUTES)
        bins = np.full((rows, minutes), np.nan, np.float32)
        _copy_rings(self.bins, bins, self.oldest, self.newest)
        self.bins = bins
        self._free_rows += range(rows - 1, old_row_count - 1, -1)


@compile_exact
def _extend_ring(bins: Floats, seconds: Ints, oldest: Ints, newest: Ints, row: int, minute: int) -> bool:
    """Extend the ring buffer of `row` to include `minute`. Return False if `minute` is older than its retention."""
    size = bins.shape[1]
    if newest[row] < 0:
        oldest[row] = newest[row] = minute
    if minute > newest[row]:
        for skipped_minute in range(max(newest[row] + 1, minute - size + 1), minute + 1):
            bins[row, skipped_minute % size] = np.nan
            seconds[row, skipped_minute % OPEN_MINUTES] = 0
        newest[row] = minute
    oldest[row] = max(min(oldest[row], minute), newest[row] - size + 1)
    return bool(minute >= oldest[row])


@compile_exact
def _add_samples(
    bins: Floats,
    seconds: Ints,
    oldest: Ints,
    newest: Ints,
    last: Floats,
    seen: Times,
    new_bin_counts: Ints,
    rows: Ints,
    times: Times,
    values: Floats,
) -> None:
    for index in range(len(rows)):
        row, time, value = rows[index], times[index], values[index]
        if row < 0:
            continue
        if newest[row] < 0 or time > seen[row]:
            last[row], seen[row] = value, time
        minute, second = divmod(int(time), 60)
        if not _extend_ring(bins, seconds, oldest, newest, row, minute):
            continue
        slot = minute % bins.shape[1]
        is_open = minute > newest[row] - OPEN_MINUTES
        second_mask = seconds[row, minute % OPEN_MINUTES]
        if np.isnan(bins[row, slot]):
            bins[row, slot] = value
            new_bin_counts[row] += 1
        elif is_open and not (second_mask >> second) & 1:
            count, remaining_bits = 1, second_mask
            while remaining_bits:
                count, remaining_bits = count + 1, remaining_bits & (remaining_bits - 1)
            bins[row, slot] += (value - bins[row, slot]) / count
        if is_open:
            seconds[row, minute % OPEN_MINUTES] = second_mask | (1 << second)


@compile_exact
def _restore_bins(
    bins: Floats, seconds: Ints, oldest: Ints, newest: Ints, rows: Ints, first: Ints, saved: Floats
) -> None:
    for index in range(len(rows)):
        for offset in range(saved.shape[1]):
            value, minute = saved[index, offset], first[index] + offset
            if not np.isnan(value) and _extend_ring(bins, seconds, oldest, newest, rows[index], minute):
                bins[rows[index], minute % bins.shape[1]] = value


@compile_exact
def _copy_rings(source: Floats, target: Floats, oldest: Ints, newest: Ints) -> None:
    for row in range(len(source)):
        if newest[row] >= 0:
            oldest[row] = max(oldest[row], newest[row] - target.shape[1] + 1)
            for minute in range(oldest[row], newest[row] + 1):
                target[row, minute % target.shape[1]] = source[row, minute % source.shape[1]]


@compile_exact
def _estimate_stride(ring: Floats, oldest: int, newest: int) -> int:
    """Return the sampling step of `ring` in minutes: the median of its last nine sample intervals."""
    interval_counts = np.zeros(MAX_STEP_MINUTES + 1, np.int64)
    count, next_minute = 0, newest
    for minute in range(newest - 1, max(oldest, newest - 10 * MAX_STEP_MINUTES) - 1, -1):
        if not np.isnan(ring[minute % len(ring)]):
            interval_counts[min(next_minute - minute, MAX_STEP_MINUTES)] += 1
            count, next_minute = count + 1, minute
            if count == 9:
                break
    for interval in range(1, len(interval_counts)):
        count -= 2 * interval_counts[interval]
        if count <= 0:
            return interval
    return 1


@compile_exact
def _build_windows(bins: Floats, oldest: Ints, newest: Ints, rows: Ints) -> tuple[Floats, Ints, Ints, Ints]:
    size = bins.shape[1]
    values = np.empty(len(rows) * CONTEXT_STEPS, np.float32)
    start, end = np.empty(len(rows), np.int64), np.empty(len(rows), np.int64)
    strides = np.empty(len(rows), np.int64)
    offset = 0
    for index in range(len(rows)):
        ring, first, last = bins[rows[index]], oldest[rows[index]], newest[rows[index]]
        stride = _estimate_stride(ring, first, last)
        # Steps are centered on the newest sample, so that jitter cannot move a sample into an adjacent step.
        lead = stride // 2
        steps = min((last - first + lead) // stride + 1, CONTEXT_STEPS)
        minute = last - (steps - 1) * stride - (stride - 1 - lead)
        slot, window_start = minute % size, offset
        for _ in range(steps):
            total, count = np.float32(0), 0
            for _ in range(stride):
                if first <= minute <= last and not np.isnan(ring[slot]):
                    total, count = total + ring[slot], count + 1
                minute, slot = minute + 1, slot + 1 if slot + 1 < size else 0
            if count:
                values[offset] = total if count == 1 else total / count
                offset += 1
            elif offset > window_start:
                values[offset] = values[offset - 1]
                offset += 1
        start[index], end[index], strides[index] = window_start, offset, stride
    return values, start, end, strides
