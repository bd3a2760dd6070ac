"""Queue order: by tier, then urgency, starvation, fair share, priority and size.

A rank is constant between known times, at which the job is ranked again.
"""

import math

from msgspec import Struct

from policies.contract.values import MINUTE
from policies.settings.policy import SchedulingSettings
from policies.state.records import Job

URGENT, STARVING, NORMAL, URGENCY_COUNT = range(4)
TIER_LEVELS = {"gold": 0, "silver": URGENCY_COUNT, "bronze": 2 * URGENCY_COUNT}
URGENCY_WINDOW_SECONDS = 30 * MINUTE  # of the latest start, or a quarter of the runtime if that is longer
CORES_PER_GPU = 8
# A job that needs most of the pool starts only after a drain, which restarts whenever a new job overtakes it.
DRAINING_SHARE, DRAINING_WEIGHT = 0.75, 0.4
MIN_STARVATION_FRACTION = 0.5  # of `starve_after`, for a job as large as the pool


class QueueRank(Struct, frozen=True, gc=False):
    level: int
    priority: int
    key: float
    is_runtime_ordered: bool  # whether `key` orders equal jobs by their runtime


def get_max_remaining_runtime(job: Job, assumed_runtime: float) -> float:
    """Return an upper bound on the next attempt's runtime in seconds, or `assumed_runtime` if `job` has none."""
    bound = job.runtime_bound
    if bound is None:
        return assumed_runtime
    return max(bound - job.progress_seconds, min(bound, MINUTE)) if job.progress_seconds else bound


def get_expected_remaining_runtime(job: Job, max_runtime: float) -> float:
    expected, progress = job.expected_runtime, job.progress_seconds
    return expected - progress if expected is not None and 0 < expected - progress < max_runtime else max_runtime


def get_latest_start_time(job: Job) -> float:
    deadline = job.planning_deadline
    latest = math.inf if deadline == math.inf else deadline - get_max_remaining_runtime(job, 0)
    return latest if job.max_delay is None or job.attempt else min(latest, job.submit_time + job.max_delay)


def get_urgency_time(job: Job) -> float:
    if job.deadline is None and job.max_delay is None:
        return math.inf
    return get_latest_start_time(job) - max(
        URGENCY_WINDOW_SECONDS, 0 if job.deadline is None else get_max_remaining_runtime(job, 0) / 4
    )


def get_starvation_time(job: Job, pool_share: float, starve_after: float) -> float:
    return job.submit_time + starve_after * (1 - (1 - MIN_STARVATION_FRACTION) * pool_share)


def compute_rank(
    job: Job,
    now: float,
    runtime: float,
    pool_share: float,
    planned_start_time: float | None,
    settings: SchedulingSettings,
) -> QueueRank:
    spec, starvation_time = job.spec, get_starvation_time(job, pool_share, settings.starve_after)
    tier = TIER_LEVELS[spec.tier]
    has_time_constraint = job.deadline is not None or job.max_delay is not None
    if planned_start_time is not None or (has_time_constraint and now >= get_urgency_time(job)):
        start_time = get_latest_start_time(job) if planned_start_time is None else planned_start_time
        return QueueRank(tier + URGENT, job.priority, start_time, False)
    if now >= starvation_time:
        return QueueRank(tier + STARVING, job.priority, starvation_time, False)
    width = spec.replicas * (spec.cpu + CORES_PER_GPU * spec.gpu) + 0.001
    size = min(runtime, 1e9) * (DRAINING_WEIGHT if pool_share >= DRAINING_SHARE else width**settings.width_weight)
    if job.runtime_low_estimate is None or not job.runtime_bound:
        return QueueRank(tier + NORMAL, job.priority, size, True)
    size *= (job.runtime_low_estimate / job.runtime_bound) ** settings.history_weight
    return QueueRank(tier + NORMAL, job.priority, size, False)


def compute_fifo_rank(job: Job) -> QueueRank:
    """Return the rank of `job` under the baseline policies: tier, priority, then submit time."""
    return QueueRank(TIER_LEVELS[job.spec.tier] + NORMAL, job.priority, job.submit_time, False)
