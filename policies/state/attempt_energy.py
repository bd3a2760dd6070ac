"""Writes energy readings and changes of power limits to an attempt's meter.

A reading is cumulative, so a duplicate or a lost one changes no total. Its increase over the previous reading is
divided among the intervals that it spans.
"""

import math
from collections import Counter

from msgspec.structs import replace

from policies.contract.events import EnergyEvent
from policies.contract.values import MINUTE
from policies.state.energy_records import WATT_SECONDS_PER_KWH, AttemptMeter, EnergyReading, PowerInterval
from policies.state.pool import PoolState
from policies.state.records import Job

ALL_REPLICAS = -1  # the key, in a mapping by replica, for an event without `replica`
MAX_INTERVALS = 100
MIN_SPLIT_SECONDS = 10 * MINUTE  # a change of draw starts a new interval only after this time
MIN_SPLIT_CHANGE = 0.05  # of the interval's mean draw
MIN_READING_SECONDS = 1e-3


def open_meter(state: PoolState, job: Job) -> AttemptMeter:
    """Return the meter of `job` for writing. It is created if missing, and is part of the next journal entry."""
    meter = job.meter or AttemptMeter([PowerInterval(job.placement_time)])
    state.update_job(job, meter=meter)
    return meter


def start_interval(meter: AttemptMeter, time: float) -> PowerInterval:
    """Return an interval that begins at `time`, with the limits of the latest one, for the caller to change."""
    intervals, latest = meter.intervals, meter.intervals[-1]
    if time > latest.start:
        if len(intervals) >= MAX_INTERVALS:
            _merge_shortest_intervals(intervals)
        intervals.append(replace(latest, start=time, kwh=0.0, measured_seconds=0.0))
    return intervals[-1]


def record_progress(state: PoolState, job: Job, event: EnergyEvent, now: float) -> None:
    """Apply the `job.progress` `event`, whose time is corrected as that of the replica's `job.started` was."""
    offsets = job.clock_offsets or {}
    time = event.time + offsets.get(event.replica or 0, offsets.get(ALL_REPLICAS, 0.0))
    record_reading(state, job, event, time if job.placement_time <= time <= now else now, is_final=False)


def record_reading(state: PoolState, job: Job, event: EnergyEvent, time: float, is_final: bool) -> None:
    """Apply `energy_kwh` and `gpu_utilization` of `event`, which were measured at `time` on the scheduler's clock."""
    meter, key = open_meter(state, job), ALL_REPLICAS if event.replica is None else event.replica
    previous = meter.readings.get(key) or meter.readings.get(ALL_REPLICAS)
    if previous and (previous.is_final or (not is_final and time <= previous.time)):
        return
    if event.gpu_utilization is not None:
        meter.gpu_utilization[key] = event.gpu_utilization
    if event.energy_kwh is None:
        return
    if event.replica is None:
        groups = count_readings(job, meter)
        meter.readings.clear()
    else:
        groups = Counter([previous or EnergyReading(job.attempt_start_time, 0.0)])
    replica_count, previous_kwh = groups.total(), sum(reading.kwh * count for reading, count in groups.items())
    kwh = max(event.energy_kwh, previous_kwh)
    open_groups = [(reading.time, count) for reading, count in groups.items() if not reading.is_final]
    spans = [(min(start, time - MIN_READING_SECONDS), count) for start, count in open_groups]
    if spans:
        watts = (kwh - previous_kwh) * WATT_SECONDS_PER_KWH / sum((time - start) * count for start, count in spans)
        _split_if_draw_changed(meter, watts)
        _distribute_energy(meter, spans, time, kwh - previous_kwh)
    meter.readings[key] = EnergyReading(time, kwh / replica_count, is_final)
    meter.reading_time, meter.excluded_part = max(meter.reading_time, time), event.energy_excludes


def count_readings(job: Job, meter: AttemptMeter) -> Counter[EnergyReading]:
    """Return the number of replicas with each latest reading. A replica with none has 0 kWh at the start."""
    counts = Counter(reading for key, reading in meter.readings.items() if key != ALL_REPLICAS)
    if other_count := job.spec.replicas - counts.total():
        counts[meter.readings.get(ALL_REPLICAS) or EnergyReading(job.attempt_start_time, 0.0)] += other_count
    return counts


def _split_if_draw_changed(meter: AttemptMeter, watts: float) -> None:
    latest = meter.intervals[-1]
    is_splittable = latest.watts is not None and meter.reading_time >= latest.start + MIN_SPLIT_SECONDS
    if is_splittable and not math.isclose(watts, latest.watts or 0.0, rel_tol=MIN_SPLIT_CHANGE):
        start_interval(meter, meter.reading_time)


def _distribute_energy(meter: AttemptMeter, spans: list[tuple[float, int]], end: float, kwh: float) -> None:
    """Divide `kwh` among the intervals by time and expected draw. `spans` holds start times and replica counts."""
    parts = [
        (interval, (last - first) * count)
        for start, count in spans
        for interval, first, last in meter.iterate_intervals(start, end)
    ]
    total_weight = sum(seconds * interval.draw_ratio for interval, seconds in parts)
    for interval, seconds in parts:
        interval.kwh += kwh * seconds * interval.draw_ratio / total_weight
        interval.measured_seconds += seconds


def _merge_shortest_intervals(intervals: list[PowerInterval]) -> None:
    """Merge the two adjacent closed intervals with the shortest total duration. Energy and work are conserved."""
    index = min(range(len(intervals) - 2), key=lambda index: intervals[index + 2].start - intervals[index].start)
    first, second = intervals[index], intervals.pop(index + 1)
    weight = (second.start - first.start) / (intervals[index + 1].start - first.start)
    intervals[index] = replace(
        first if weight >= 0.5 else second,
        start=first.start,
        speed=weight * first.speed + (1 - weight) * second.speed,
        draw_ratio=weight * first.draw_ratio + (1 - weight) * second.draw_ratio,
        kwh=first.kwh + second.kwh,
        measured_seconds=first.measured_seconds + second.measured_seconds,
    )
