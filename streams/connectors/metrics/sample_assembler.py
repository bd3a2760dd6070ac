"""Aggregates partial readings into samples: counters become rates, and per-device values become one value.

External topics need not be keyed by host, so readings arrive in any order. The readings of one node, rule and second
form a frame. Frames are buffered for `BUFFER_SECONDS`, and then processed in time order.
"""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from streams.connectors.dropped_samples import DROPPED_SAMPLES, DropCause, DroppedSampleCounter
from streams.connectors.metrics.readings import PARTIAL_COLUMN_PREFIX, MetricColumns, create_columns, divide_or_nan

BUFFER_SECONDS = 6.0  # longer than the 5 s that Prometheus may keep a sample for its next remote write
MIN_RATE_INTERVAL_SECONDS = 4.0  # some senders truncate timestamps to seconds, which distorts shorter intervals
MAX_RATE_INTERVAL_SECONDS = 3_600.0
MAX_BUFFERED_FRAMES = 200_000
MAX_SERIES = 800_000
MAX_PARTS = 2_048
MAX_CORES = 4_096
MAX_BYTES_PER_SECOND = 200e9
NAN = float("nan")

PartValues = dict[str, float]


@dataclass(frozen=True, slots=True)
class AggregationRule:
    metric: str
    combine: Callable[[PartValues], float]
    """Returns NaN if a required part is missing."""
    max_rate: float = 0
    """The maximum increase of one counter per second. 0 for a gauge."""
    max_value: float = 1


def _average_parts(parts: PartValues) -> float:
    return sum(parts.values()) / len(parts)


def _sum_parts(parts: PartValues) -> float:
    return sum(parts.values())


def _get_max_part(parts: PartValues) -> float:
    return max(parts.values())


def _compute_cpu_utilization(parts: PartValues) -> float:
    return 1 - divide_or_nan(parts.get("idle", NAN), parts.get("total", NAN))


def _compute_memory_utilization(parts: PartValues) -> float:
    return 1 - divide_or_nan(parts.get("available", NAN), parts.get("total", NAN))


def _compute_gpu_memory_utilization(parts: PartValues) -> float:
    used = [value for part, value in parts.items() if part.startswith("used")]
    return divide_or_nan(sum(used), _sum_parts(parts)) if 2 * len(used) == len(parts) else NAN


AGGREGATION_RULES = {
    "core_idle": AggregationRule("cpu", lambda parts: 1 - _average_parts(parts), max_rate=1),
    "cpu_time": AggregationRule("cpu", _compute_cpu_utilization, max_rate=MAX_CORES),
    "memory": AggregationRule("memory", _compute_memory_utilization),
    "gpu": AggregationRule("gpu", _average_parts),
    "gpu_memory": AggregationRule("gpu_memory", _compute_gpu_memory_utilization),
    "gpu_watts": AggregationRule("gpu_watts", _sum_parts, max_value=1e7),
    "net_in": AggregationRule("net_in", _sum_parts, max_rate=MAX_BYTES_PER_SECOND, max_value=1e15),
    "net_out": AggregationRule("net_out", _sum_parts, max_rate=MAX_BYTES_PER_SECOND, max_value=1e15),
    "disk_busy": AggregationRule("disk_busy", _get_max_part, max_rate=1),
    "net_in_rate": AggregationRule("net_in", _sum_parts, max_value=1e15),
    "net_out_rate": AggregationRule("net_out", _sum_parts, max_value=1e15),
    "disk_busy_rate": AggregationRule("disk_busy", _get_max_part),
}


@dataclass(slots=True)
class _SampleFrame:
    time: float
    parts: PartValues


@dataclass(slots=True)
class _SeriesState:
    node: str
    rule: AggregationRule
    frames: dict[int, _SampleFrame] = field(default_factory=dict)
    last_processed_time: float = 0.0
    """The worker's time at which a frame was last processed."""
    expected_part_count: int = 0
    """The number of parts in a complete frame."""
    incomplete_parts: frozenset[str] = frozenset()
    """The parts of the last frame, if it had fewer than `expected_part_count`."""
    baseline: _SampleFrame | None = None
    """The last accepted counter values."""
    outlier: _SampleFrame | None = None
    """Counter values inconsistent with `baseline`: either an outlier, or the first after a reset."""


class SampleAssembler:
    """Buffers partial readings and each counter's last value. It is not persisted: a restart loses one sample."""

    def __init__(self, drop_counter: DroppedSampleCounter = DROPPED_SAMPLES) -> None:
        self._drop_counter = drop_counter
        self._series: dict[str, dict[str, _SeriesState]] = {rule: {} for rule in AGGREGATION_RULES}
        self._buffered_frames = deque[tuple[float, _SeriesState, int]]()
        self._assembled = create_columns()
        self._last_eviction_time = 0.0

    def add_readings(
        self, column: str, nodes: Iterable[str], times: Iterable[float], values: Iterable[float], now: float
    ) -> None:
        name, _, part = column.removeprefix(PARTIAL_COLUMN_PREFIX).partition(" ")
        if (series_by_node := self._series.get(name)) is None:
            return  # from a newer worker, during an upgrade
        free_series_count = MAX_SERIES - sum(map(len, self._series.values()))
        for node, time, value in zip(nodes, times, values, strict=True):
            if (series := series_by_node.get(node)) is None and (free_series_count := free_series_count - 1) >= 0:
                series = series_by_node[node] = _SeriesState(node, AGGREGATION_RULES[name])
            if series is None:
                self._drop_counter.record_drop(DropCause.TOO_MANY_SERIES, node)
            elif (frame := series.frames.get(second := int(time))) is None:
                series.frames[second] = _SampleFrame(float(time), {part: float(value)})
                self._buffered_frames.append((now, series, second))
            elif len(frame.parts) < MAX_PARTS:
                frame.parts[part] = float(value)
            else:
                self._drop_counter.record_drop(DropCause.TOO_MANY_SERIES, node)
        while len(self._buffered_frames) > MAX_BUFFERED_FRAMES:
            self._process_oldest_frames(now)

    def flush_samples(self, now: float) -> MetricColumns:
        """Return the samples whose frames were buffered `BUFFER_SECONDS` before `now`. Call at approximately 1 Hz."""
        while self._buffered_frames and not 0 <= now - self._buffered_frames[0][0] < BUFFER_SECONDS:
            self._process_oldest_frames(now)
        if abs(now - self._last_eviction_time) > MAX_RATE_INTERVAL_SECONDS:
            self._last_eviction_time = now
            for name, series_by_node in self._series.items():
                self._series[name] = {
                    node: series
                    for node, series in series_by_node.items()
                    if series.frames or now - series.last_processed_time < MAX_RATE_INTERVAL_SECONDS
                }
        assembled, self._assembled = self._assembled, create_columns()
        return dict(assembled)

    def _process_oldest_frames(self, now: float) -> None:
        _, series, second = self._buffered_frames.popleft()
        if second not in series.frames:
            return
        series.last_processed_time = now
        # Processing half of a long backlog at once keeps the cost linear. Its newest frames may be incomplete.
        seconds = sorted(series.frames)
        for due_second in seconds[: max(seconds.index(second) + 1, len(seconds) // 2 if len(seconds) > 64 else 0)]:
            self._process_frame(series, series.frames.pop(due_second))

    def _process_frame(self, series: _SeriesState, frame: _SampleFrame) -> None:
        rule = series.rule
        if rule.max_rate and series.baseline and frame.time <= series.baseline.time:
            return self._drop_counter.record_drop(DropCause.LATE, series.node)
        if not _is_complete(series, frame):
            return self._drop_counter.record_drop(DropCause.INCOMPLETE, series.node)
        if not (parts := self._update_rates(series, frame) if rule.max_rate else frame.parts):
            return None
        value = rule.combine(parts)
        if not -0.01 < value < rule.max_value + 0.01:
            cause = DropCause.OUT_OF_RANGE if value == value else DropCause.INCOMPLETE
            return self._drop_counter.record_drop(cause, series.node)
        nodes, times, values = self._assembled[rule.metric]
        nodes.append(series.node)
        times.append(frame.time)
        return values.append(min(max(value, 0.0), rule.max_value))

    def _update_rates(self, series: _SeriesState, frame: _SampleFrame) -> PartValues | None:
        """Return per-second rates up to `frame`, or None, and update `series.baseline`.

        An outlier is distinguished from a counter reset by the next frame, which is consistent with `baseline` after an
        outlier and with `outlier` after a reset.
        """
        baseline, outlier = series.baseline, series.outlier
        if (
            baseline is None
            or frame.time - baseline.time > MAX_RATE_INTERVAL_SECONDS
            or baseline.parts.keys().isdisjoint(frame.parts)
        ):
            series.baseline, series.outlier = frame, None
            return None
        if frame.time - (outlier or baseline).time < MIN_RATE_INTERVAL_SECONDS:
            return None
        rates = _compute_rates(baseline, frame, series.rule.max_rate)
        if isinstance(rates, DropCause) and outlier:
            rates = _compute_rates(outlier, frame, series.rule.max_rate)
        if isinstance(rates, DropCause):
            series.outlier = frame
            self._drop_counter.record_drop(rates, series.node)
            return None
        series.baseline, series.outlier = frame, None
        return rates


def _is_complete(series: _SeriesState, frame: _SampleFrame) -> bool:
    """Return whether `frame` has all parts of `series`. Two consecutive equal subsets indicate a removed device."""
    if len(frame.parts) >= series.expected_part_count or frame.parts.keys() == series.incomplete_parts:
        series.expected_part_count, series.incomplete_parts = len(frame.parts), frozenset()
        return True
    series.incomplete_parts = frozenset(frame.parts)
    return False


def _compute_rates(previous: _SampleFrame, current: _SampleFrame, max_rate: float) -> PartValues | DropCause:
    elapsed_seconds = current.time - previous.time
    rates = {
        part: (value - previous.parts[part]) / elapsed_seconds
        for part, value in current.parts.items()
        if part in previous.parts
    }
    if not rates:
        return DropCause.INCOMPLETE
    if min(rates.values()) < 0:
        return DropCause.COUNTER_RESET
    if (highest_rate := max(rates.values())) > max_rate * (1.02 + 1 / elapsed_seconds):
        return DropCause.COUNTER_JUMP
    return rates if highest_rate <= max_rate else {part: min(rate, max_rate) for part, rate in rates.items()}
