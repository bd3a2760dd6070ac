"""Learns each workload's draw and duration under each GPU power limit from the attempts that end."""

import math
from collections import defaultdict

from policies.planner.power.workloads import (
    Samples,
    Workload,
    estimate_baseline,
    get_stated_runtime,
    measure_draws,
    read_pool_durations,
    read_samples,
)
from policies.state.pool import PoolState
from policies.state.records import Job
from policies.state.slowdown_records import NO_LIMIT, LimitSamples, SampleMoments

WORKLOAD_WEIGHT, POOL_WEIGHT = 20, 200  # the effective lengths of the moving averages, in runs
MAX_DRAW_CHANGE = 0.12  # a run that differs by more is another workload with the same name
MIN_DURATION_SECONDS = 60.0
MAX_OTHER_WORK = 0.25  # the fraction of a run's work that may be under other limits than the one that it measures
MAX_SHARED_VARIANCE = 0.05**2  # of a workload's result, for it to be added to its class
CONVERGED_WEIGHT, CONVERGED_DEVIATION = 4, 0.002  # such a sample changes no estimate, and is not journalled


def record_attempt(state: PoolState, workload: Workload, job: Job) -> None:
    """Add the latest attempt of `job` to `state.power_curves`. Its duration counts only if it did all the work."""
    previous = read_samples(state, workload.key) if workload.name else {}
    draws, samples = measure_draws(job), dict(previous)
    if any(_has_draw_changed(samples.get(limit), watts) for limit, watts in draws.items()):
        samples.clear()
    for limit, watts in draws.items():
        entry = samples.get(limit) or LimitSamples(limit)
        samples[limit] = entry._replace(draw=_add_sample(entry.draw, watts, watts))
    if job.state == "finished" and not job.progress_seconds:
        _record_duration(state, workload, job, samples)
    if workload.name and samples != previous:
        state.put_power_curve(workload.key, tuple(samples.values()))


def _has_draw_changed(entry: LimitSamples | None, watts: float) -> bool:
    return bool(entry and entry.draw.weight and abs(watts / entry.draw.mean - 1) > MAX_DRAW_CHANGE)


def _add_sample(moments: SampleMoments, value: float, scale: float) -> SampleMoments:
    tolerance = CONVERGED_DEVIATION * scale
    is_converged = moments.weight >= CONVERGED_WEIGHT and moments.variance <= tolerance**2
    return (
        moments
        if is_converged and abs(value - moments.mean) <= tolerance
        else moments.add_sample(value, WORKLOAD_WEIGHT)
    )


def _record_duration(state: PoolState, workload: Workload, job: Job, samples: Samples) -> None:
    """Add the duration that `job` would have had under only the limit under which it ran longest."""
    start, end, stated_runtime = job.attempt_start_time, job.attempt_end_time, get_stated_runtime(job.spec)
    if end is None or end - start < MIN_DURATION_SECONDS:
        return
    seconds, work = defaultdict[float, float](float), defaultdict[float, float](float)
    for interval, first, last in job.meter.iterate_intervals(start, end) if job.meter else ():
        if interval.throttle_watts is not None:
            return
        seconds[interval.gpu_power_limit or NO_LIMIT] += last - first
        work[interval.gpu_power_limit or NO_LIMIT] += (last - first) * interval.speed
    limit, pool = max(seconds, key=seconds.__getitem__, default=NO_LIMIT), read_pool_durations(state, workload)
    duration, other_work = seconds.get(limit, end - start), sum(work.values()) - work[limit]
    if other_work:
        baseline = estimate_baseline(workload, samples, pool)
        is_known = stated_runtime and baseline.variance <= MAX_SHARED_VARIANCE
        total_work = (stated_runtime or 0) * math.exp(baseline.mean) if is_known else sum(work.values())
        if limit == NO_LIMIT or other_work > MAX_OTHER_WORK * total_work:
            return
        duration *= total_work / (total_work - other_work)
    value, entry = math.log(duration / (stated_runtime or 1)), samples.get(limit) or LimitSamples(limit)
    samples[limit] = entry._replace(duration=_add_sample(entry.duration, value, 1.0))
    if limit != NO_LIMIT:
        _share_result(state, workload, samples, limit, pool)
    elif stated_runtime and (updated := pool.add_sample(value, POOL_WEIGHT)) != pool:
        state.put_power_curve(workload.pool_key, (LimitSamples(NO_LIMIT, duration=updated),))


def _share_result(state: PoolState, workload: Workload, samples: Samples, limit: float, pool: SampleMoments) -> None:
    """Add the effect of `limit` on `workload` to its class, once, when it is known precisely enough."""
    entry, unlimited = samples[limit], samples.get(NO_LIMIT)
    if entry.is_shared or not (entry.draw.weight and unlimited and unlimited.draw.weight):
        return
    baseline = estimate_baseline(workload, samples, pool)
    if baseline.variance + baseline.noise_variance / entry.duration.weight > MAX_SHARED_VARIANCE:
        return
    class_samples = read_samples(state, key := workload.get_class_key(unlimited.draw.mean))
    shared = class_samples.get(limit) or LimitSamples(limit)
    class_samples[limit] = LimitSamples(
        limit,
        shared.draw.add_sample(math.log(entry.draw.mean / unlimited.draw.mean), POOL_WEIGHT),
        shared.duration.add_sample(entry.duration.mean - baseline.mean, POOL_WEIGHT),
    )
    state.put_power_curve(key, tuple(class_samples.values()))
    samples[limit] = entry._replace(is_shared=True)
