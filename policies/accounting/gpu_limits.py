"""Sets the GPU power limits of running attempts. The lower of the planner's limit and a hard limit's applies."""

from collections.abc import Callable

from msgspec import UNSET

from policies.contract.decisions import PowerCap
from policies.state.attempt_energy import open_meter, start_interval
from policies.state.energy_records import GpuLimit
from policies.state.pool import PoolState
from policies.state.records import Job

MIN_FRACTION = 0.01  # of an estimated speed or draw


class GpuLimits:
    def __init__(self, state: PoolState) -> None:
        self._state = state
        # Set by the owner. The first returns whether hard limits let a job run at a speed; the second follows a change.
        self.is_speed_allowed: Callable[[float, Job, float], bool] = lambda now, job, speed: True
        self.on_change: Callable[[Job], None] = lambda job: None

    def get_range(self, job: Job) -> tuple[float, float] | None:
        """Return the limits that every node of the placed `job` accepts, or None if it may not be slowed there."""
        if not job.is_slowable:
            return None
        low, high = 0.0, float("inf")
        for slot in job.slots:
            if (node_range := self._state.get_node_spec(slot.node).gpu_power_limit_range) is None:
                return None
            low, high = max(low, node_range[0]), min(high, node_range[1])
        return (low, high) if low <= high else None

    def request_limit(
        self, now: float, job: Job, watts: float | None, speed: float, draw_ratio: float, reason: str
    ) -> PowerCap | None:
        """Set the planner's limit for the running `job`, or lift it if `watts` is None.

        `speed` and `draw_ratio` are the planner's estimates under the limit. Return the decision to emit, or None if
        the effective limit is unchanged. A limit that would extend the run past its `time_limit`, or into a region's
        `power_limit`, is not set. Raises ValueError if the validator refuses `watts`.
        """
        limit = None if watts is None else GpuLimit(watts, _clamp_fraction(speed), _clamp_fraction(draw_ratio))
        if limit and not (limit.speed >= compute_min_speed(job, now) and self.is_speed_allowed(now, job, limit.speed)):
            limit = None
        if job.state != "running" or limit == (job.meter and job.meter.planned_limit):
            return None
        self._validate_limit(job, limit)
        open_meter(self._state, job).planned_limit = limit
        return self._apply_limits(now, job, reason)

    def enforce_limit(self, now: float, job: Job, limit: GpuLimit | None, reason: str) -> PowerCap | None:
        """Like `request_limit`, for the `limit` that a region's `power_limit` requires."""
        self._validate_limit(job, limit)
        open_meter(self._state, job).enforced_limit = limit
        return self._apply_limits(now, job, reason)

    def _validate_limit(self, job: Job, limit: GpuLimit | None) -> None:
        if limit and (violation := find_gpu_limit_violation(self._state, job, limit.watts)):
            raise ValueError(f"the validator refused a GPU power limit of {limit.watts:g} W for {job.id}: {violation}")

    def _apply_limits(self, now: float, job: Job, reason: str) -> PowerCap | None:
        meter, previous_watts = open_meter(self._state, job), job.gpu_power_limit
        limit = min(filter(None, (meter.planned_limit, meter.enforced_limit)), default=None)
        watts, speed, draw_ratio = limit or (None, 1.0, 1.0)
        interval = meter.intervals[-1] if watts == previous_watts else start_interval(meter, now)
        interval.gpu_power_limit, interval.speed, interval.draw_ratio = watts, speed, draw_ratio
        self._state.update_job(job, gpu_power_limit=watts)
        self.on_change(job)
        if watts == previous_watts:
            return None
        if now > job.placement_time:
            self._state.append_timeline_entry(job, now, "power_cap", reason)
        trace = job.spec.traceparent or UNSET
        return PowerCap(
            job=job.id, attempt=job.attempt, slots=job.slots, gpu_power_limit=watts, reason=reason, traceparent=trace
        )


def compute_min_speed(job: Job, now: float) -> float:
    """Return the lowest speed from `now` at which the running `job` ends within its `time_limit`; 0 without one."""
    if job.spec.time_limit is None:
        return 0.0
    work_seconds = (job.runtime_bound or 0.0) - job.progress_seconds - job.get_work_seconds(now)
    available_seconds = job.attempt_start_time + job.spec.time_limit - now
    return work_seconds / available_seconds if 0 < work_seconds < available_seconds else 1.0


def find_gpu_limit_violation(state: PoolState, job: Job, watts: float) -> str | None:
    """Return the rule that a limit of `watts` on the placed `job` violates, or None.

    It reads only the records, and shares no code with `GpuLimits.get_range`, from which limits are chosen.
    """
    spec = job.spec
    if spec.tier == "gold":
        return "a gold job is never slowed"
    if spec.gpu < 1 or spec.gpu_memory:
        return "the job has no whole GPU"
    if spec.slowable is False or (spec.slowable is None and job.deadline is None):
        return "the job is not `slowable`"
    for slot in job.slots:
        if (limit_range := state.get_node_spec(slot.node).gpu_power_limit_range) is None:
            return f"{slot.node} has no `gpu_power_limit_range`"
        if not limit_range[0] <= watts <= limit_range[1]:
            return f"{slot.node} accepts {limit_range[0]:g} to {limit_range[1]:g} W"
    return None


def _clamp_fraction(value: float) -> float:
    return min(max(value, MIN_FRACTION), 1.0)
