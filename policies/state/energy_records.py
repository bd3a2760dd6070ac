"""The journalled records of energy measurements and GPU power limits."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from msgspec import Struct

WATT_SECONDS_PER_KWH = 3.6e6


class GpuLimit(NamedTuple):
    """A limit in watts for each GPU, with the estimated speed and draw under it, as fractions of those without it."""

    watts: float
    speed: float
    draw_ratio: float


class PowerInterval(Struct, array_like=True, gc=False):
    """A part of an attempt under constant limits. It ends at the `start` of the next interval."""

    start: float
    gpu_power_limit: float | None = None
    speed: float = 1.0  # these two are estimates, as in `GpuLimit`
    draw_ratio: float = 1.0
    throttle_watts: float | None = None  # one replica's share of its node's `throttle`
    kwh: float = 0.0  # measured, summed over replicas
    measured_seconds: float = 0.0  # the time that `kwh` covers, summed over replicas

    @property
    def watts(self) -> float | None:
        """The measured mean draw of one replica, or None if no reading covers the interval."""
        return self.kwh * WATT_SECONDS_PER_KWH / self.measured_seconds if self.measured_seconds else None


class EnergyReading(NamedTuple):
    """The cumulative energy of one replica at `time`. `is_final` is true for the reading at its end."""

    time: float
    kwh: float
    is_final: bool = False


class AttemptMeter(Struct, omit_defaults=True, gc=False):
    """The measurements and power limits of a job's latest attempt. A job with neither has no meter."""

    intervals: list[PowerInterval]
    readings: dict[int, EnergyReading] = {}  # the latest of each replica; key -1 applies to every other replica
    reading_time: float = 0.0  # of the latest reading
    excluded_part: Literal["cpu", "gpu"] | None = None  # the part of the draw that the readings omit
    gpu_utilization: dict[int, float] = {}  # the mean since the start, with the same keys as `readings`
    predicted_max_watts: float | None = None  # of one replica without a limit, from earlier runs
    planned_limit: GpuLimit | None = None  # requested by the planner
    enforced_limit: GpuLimit | None = None  # required by the region's `power_limit`

    def iterate_intervals(self, start: float, end: float) -> Iterator[tuple[PowerInterval, float, float]]:
        """Yield each interval that overlaps the time from `start` to `end`, with the start and end of the overlap."""
        intervals = self.intervals
        for index, interval in enumerate(intervals):
            overlap_end = min(intervals[index + 1].start, end) if index + 1 < len(intervals) else end
            if overlap_end > start:
                yield interval, start, overlap_end
                start = overlap_end

    def get_lost_seconds(self, start: float, end: float) -> float:
        """Return the estimated seconds of work that GPU power limits cost between `start` and `end`."""
        return sum((1 - part.speed) * (last - first) for part, first, last in self.iterate_intervals(start, end))


class PowerSegment(Struct, frozen=True, array_like=True, gc=False):
    """A part of an attempt at constant draw. Every power is for all replicas, before PUE."""

    start: float
    end: float
    watts: float
    measured_watts: float = 0.0  # these two are subtotals of `watts`
    stated_watts: float = 0.0
    saved_watts: float = 0.0  # the estimated energy that slowing saves per second; negative if it costs energy
    speed: float = 1.0  # estimated


class DrawHistory(NamedTuple):
    """The measured draw of earlier runs without a limit, as fractions of their nominal draw."""

    run_count: int
    mean_ratio: float
    finished_count: int = 0  # of runs that finished and contributed to `peak_ratio`
    peak_ratio: float = 0.0
