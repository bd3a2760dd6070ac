"""The GPU power limits that the planner may choose for each job."""

import math
from typing import NamedTuple

from policies.accounting.power_model import WATTS_PER_CORE, PowerModel
from policies.contract.events import NodeUp
from policies.contract.values import HOUR, MINUTE
from policies.planner.interface import PlannedLimit
from policies.planner.power.curves import select_limits
from policies.planner.power.workloads import (
    Workload,
    estimate_baseline,
    measure_draws,
    read_pool_durations,
    read_samples,
)
from policies.state.pool import PoolState
from policies.state.records import Job
from policies.state.slowdown_records import NO_LIMIT, LimitSamples

MAX_EXPLORATION_SECONDS = HOUR  # a longer job does not try a limit only because its effect is unknown
MEASUREMENT_TIMEOUT_SECONDS = 10 * MINUTE  # after this, an attempt with no reading is assumed to draw as predicted
MIN_STEADY_UTILIZATION = 0.8  # a reading at a lower one may include start-up, and understate the draw
MAX_BASELINE_VARIANCE = 0.03**2
MIN_RUNS_BEFORE_REFERENCE = 2  # under a limit, before one run without a limit measures the baseline
MAX_CACHED_WORKLOADS = 20_000
CACHE_SECONDS = 6 * HOUR  # for the measurements of other workloads; a workload's own apply at once
WATTS_RESOLUTION = 2  # of a draw that is not stored for the workload

Limits = tuple[PlannedLimit, ...]


class _CachedLimits(NamedTuple):
    limits: Limits
    reference_limits: Limits  # for a job that has no limit yet; empty if it is to measure the baseline
    samples: tuple[LimitSamples, ...] | None  # of the workload
    expiry_time: float


class LimitOptions:
    def __init__(self, state: PoolState, power: PowerModel) -> None:
        self._state, self._power = state, power
        self._cache: dict[tuple[Workload, bool, float, float], _CachedLimits] = {}

    def needs_measurement(self, now: float, job: Job) -> bool:
        """Return whether the running `job` must continue without a limit until a reading shows its draw."""
        if job.gpu_power_limit or job.spec.watts is not None or now >= job.placement_time + MEASUREMENT_TIMEOUT_SECONDS:
            return False
        if (workload := find_workload(self._state, job)) is None:
            return False
        if _get_unlimited_watts(self._state.power_curves.get(workload.key)):
            return False
        utilizations = job.meter.gpu_utilization.values() if job.meter else ()
        return NO_LIMIT not in measure_draws(job) or any(value < MIN_STEADY_UTILIZATION for value in utilizations)

    def list_running_limits(self, now: float, job: Job) -> Limits:
        """Return the limits for the running `job`, from the fastest. They are empty if it must not be slowed."""
        if not job.is_slowable or (workload := find_workload(self._state, job)) is None:
            return ()
        if self.needs_measurement(now, job):
            return ()
        return self._list_limits(now, job, workload, self._state.get_node_spec(job.slots[0].node))

    def list_waiting_limits(self, now: float, job: Job, node: NodeUp) -> Limits:
        """Return the limits for `job` if it is placed on nodes like `node`."""
        if node.gpu_power_limit_range is None or not job.is_slowable:
            return ()
        return self._list_limits(now, job, Workload.from_spec(job.spec, node, node.gpu_power_limit_range), node)

    def _list_limits(self, now: float, job: Job, workload: Workload, node: NodeUp) -> Limits:
        spec, entries = job.spec, self._state.power_curves.get(workload.key)
        if not (watts := _get_unlimited_watts(entries)):
            watts = measure_draws(job).get(NO_LIMIT, 0.0)
            watts = watts or self._power.estimate_draw(spec, job.expected_cores, [node])[0] / spec.gpu
            watts = WATTS_RESOLUTION * round(watts / WATTS_RESOLUTION)
        may_explore = (job.expected_runtime or math.inf) <= MAX_EXPLORATION_SECONDS
        key = (
            workload if entries else workload._replace(name=None),
            may_explore,
            watts,
            WATTS_PER_CORE * spec.cpu / spec.gpu,
        )
        cached = self._cache.get(key)
        if cached is None or cached.samples is not entries or now >= cached.expiry_time:
            if len(self._cache) >= MAX_CACHED_WORKLOADS:
                self._cache.clear()
            cached = self._cache[key] = _CachedLimits(*self._compute_limits(*key), entries, now + CACHE_SECONDS)
        return cached.limits if job.gpu_power_limit else cached.reference_limits

    def _compute_limits(
        self, workload: Workload, may_explore: bool, watts: float, host_watts: float
    ) -> tuple[Limits, Limits]:
        state = self._state
        samples, class_samples = read_samples(state, workload.key), read_samples(state, workload.get_class_key(watts))
        baseline = estimate_baseline(workload, samples, read_pool_durations(state, workload))
        limits = select_limits(workload, watts, host_watts, samples, class_samples, baseline, may_explore)
        run_counts = {limit: entry.duration.weight for limit, entry in samples.items()}
        min_run_count = MIN_RUNS_BEFORE_REFERENCE * (1 + run_counts.pop(NO_LIMIT, 0)) ** 2
        needs_reference = sum(run_counts.values()) >= min_run_count and baseline.variance > MAX_BASELINE_VARIANCE
        return limits, () if needs_reference else limits


def _get_unlimited_watts(entries: tuple[LimitSamples, ...] | None) -> float:
    """Return the measured watts per GPU without a limit, or 0 if there is no such measurement."""
    for entry in entries or ():
        if entry.limit == NO_LIMIT:
            return entry.draw.mean
    return 0.0


def find_workload(state: PoolState, job: Job) -> Workload | None:
    """Return the workload of the placed `job`, or None unless all its nodes have one GPU model and range of limits."""
    node = state.get_node_spec(job.slots[0].node)
    if (limit_range := node.gpu_power_limit_range) is None or job.spec.gpu < 1:
        return None
    for slot in job.slots[1:]:
        other = state.get_node_spec(slot.node)
        if other.gpu_power_limit_range != limit_range or other.gpu_model != node.gpu_model:
            return None
    return Workload.from_spec(job.spec, node, limit_range)
