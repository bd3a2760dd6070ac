"""Converts an executor's event times to an attempt's start and end on the scheduler's clock.

Both are clamped between `Job.placement_time` and `now`. If the time of `job.started` was clamped, the same offset is
added to that replica's end, which preserves a duration that was measured on one skewed clock.
"""

from policies.contract.events import AttemptEvent, EnergyEvent
from policies.state.attempt_energy import ALL_REPLICAS, record_reading
from policies.state.pool import PoolState
from policies.state.records import Job


def record_start(state: PoolState, job: Job, event: AttemptEvent, now: float) -> None:
    """Apply the time of the `job.started` `event` to `job`. A gang starts with its first replica."""
    start_time = max(min(event.time, now), job.placement_time)
    key, offsets = ALL_REPLICAS if event.replica is None else event.replica, job.clock_offsets or {}
    if start_time != event.time and key not in offsets:
        offsets[key] = start_time - event.time
        state.update_job(job, clock_offsets=offsets)
    if job.reported_start_time is None or start_time < job.reported_start_time:
        state.update_job(job, reported_start_time=start_time)


def record_end(state: PoolState, job: Job, event: AttemptEvent, now: float) -> None:
    """Apply the time of `event` (`job.finished`, `job.failed` or `job.stopped`) to `job`.

    A gang ends with its last replica. The event's measurements are written to the attempt's meter.
    """
    _record_end_time(state, job, event, now)
    if isinstance(event, EnergyEvent) and (event.energy_kwh is not None or event.gpu_utilization is not None):
        record_reading(state, job, event, job.reported_end_time or now, is_final=True)


def _record_end_time(state: PoolState, job: Job, event: AttemptEvent, now: float) -> None:
    end_time = event.time
    if end_time == now and not job.clock_offsets:
        state.set_attempt_end(job, now, job.ended_replicas)
        return
    if offsets := job.clock_offsets:
        key = ALL_REPLICAS if event.replica is None else event.replica
        end_time += offsets.get(key, offsets.get(ALL_REPLICAS, offsets.get(0, 0.0) if event.replica is None else 0.0))
    if end_time < job.placement_time:  # the clock is slow by an unknown amount, so only the arrival time is usable
        end_time = now
    elif end_time > now and job.reported_start_time is not None:  # the clock is fast, so the start was earlier too
        state.update_job(job, reported_start_time=max(job.reported_start_time - (end_time - now), job.placement_time))
    extend_attempt(state, job, end_time, now)


def extend_attempt(state: PoolState, job: Job, end_time: float, now: float) -> None:
    """Record that a replica ran until `end_time`, clamped to the attempt's start and `now`."""
    end_time = max(min(end_time, now), job.attempt_start_time, job.reported_end_time or 0.0)
    state.set_attempt_end(job, end_time, job.ended_replicas)
