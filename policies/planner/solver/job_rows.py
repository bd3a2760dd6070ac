"""Converts jobs to rows of the solver's arrays."""

import math

import numpy as np

from policies.accounting.power_limits import can_pause
from policies.contract.values import DAY, HOUR, MINUTE
from policies.planner.dependency_deadlines import get_start_limit
from policies.planner.interface import PlannedLimit
from policies.planner.power.options import LimitOptions, Limits
from policies.planner.power.selection import get_planned_watts
from policies.planner.solver.arrays import (
    EMPTY,
    EPSILON,
    FIXED,
    FLEXIBLE,
    INPUT_ROW,
    MAX_USES,
    MIN_COST,
    JobArrays,
    JobPlan,
)
from policies.planner.solver.capacity import JobDemand, RegionCapacity
from policies.queueing.order import TIER_LEVELS
from policies.queueing.runtime_prediction import RuntimePredictor
from policies.settings.policy import PolicySettings
from policies.state.pool import PoolState
from policies.state.records import Job

UNBOUNDED_SLOTS = 1e9  # from now; finite, so that times can be subtracted
SERVICE_RUNTIME_SECONDS = 5 * DAY  # the planned runtime of a job that never ends
SPOT_FAILOVER_SECONDS = 20 * MINUTE  # to detect the loss of a spot node and place the job again
MAX_WAIT_PRICE = 0.04  # per hour, as a fraction of the job's own objective
NEGLIGIBLE_KWH = 0.00025  # about a tenth of a gram
_EMPTY_ROW = JobArrays.create_empty(1, 0).rows[0]


def get_spot_slack_seconds(settings: PolicySettings) -> float:
    """Return the slack that a job needs on a spot node to meet its deadline after losing that node."""
    return SPOT_FAILOVER_SECONDS + 2 * settings.planner.restart


class JobTable:
    def __init__(
        self,
        state: PoolState,
        settings: PolicySettings,
        capacity: RegionCapacity,
        predictor: RuntimePredictor,
        limit_options: LimitOptions | None,
    ) -> None:
        """Without `limit_options`, no job is slowed."""
        self._limit_options = limit_options
        self.limits: dict[int, Limits] = {}  # by row, in the order of its levels; only for jobs that may have some
        self._state, self.settings, self._capacity, self._predictor = state, settings, capacity, predictor
        self.jobs = JobArrays.create_empty(128, len(capacity.regions))
        self.rows: dict[str, int] = {}
        self.jobs_by_row: dict[int, Job] = {}
        self._free_rows = list(reversed(range(len(self.jobs.rows))))
        self._size_sum = self._size_weight = 0.0

    def resize_regions(self) -> None:
        if self.jobs.kilowatts.shape[1] != len(self._capacity.regions):
            self.jobs = self.jobs.copy_resized(len(self.jobs.rows), len(self._capacity.regions))

    def add_to_mean_size(self, job: Job) -> None:
        """Add the flexible `job` to the exponentially weighted mean of job sizes."""
        self._size_sum = 0.9998 * self._size_sum + self._get_size(job, self._capacity.get_demand(job))
        self._size_weight = 0.9998 * self._size_weight + 1

    def get_plans(self, rows: list[int]) -> list[JobPlan]:
        return JobPlan.read_rows(self.jobs, rows)

    def list_due_rows(self, slot: float) -> list[int]:
        """Return the flexible rows whose plan starts, pauses or ends by `slot`, or does not match their state."""
        rows = self.jobs.rows
        has_started = rows["starts"][:, 0] <= slot + EPSILON
        continues = (
            has_started & (rows["stops"][:, 0] > slot + EPSILON) & (rows["regions"][:, 0] == rows["current_region"])
        )
        is_valid = np.where(rows["current_region"] < 0, ~has_started, continues)
        is_valid &= (rows["outcome"] == MIN_COST) & (rows["piece_count"] > 0)
        return np.flatnonzero((rows["role"] == FLEXIBLE) & ~is_valid).tolist()

    def remove_job(self, job_id: str) -> None:
        if (row := self.rows.pop(job_id, None)) is not None:
            self.jobs.rows["role"][row] = EMPTY
            del self.jobs_by_row[row]
            self.limits.pop(row, None)
            self._free_rows.append(row)

    def put_job(self, job: Job, now: float, finish_time: float, allow_pauses: bool) -> int:
        """Write the row of `job`, keep its existing plan, and return the row index."""
        row = self.rows.get(job.id)
        if row is None:
            if not self._free_rows:
                size = len(self.jobs.rows)
                self.jobs = self.jobs.copy_resized(2 * size, len(self._capacity.regions))
                self._free_rows = list(reversed(range(size, 2 * size)))
            row = self.rows[job.id] = self._free_rows.pop()
            self.jobs_by_row[row] = job
            self.jobs.rows[row] = _EMPTY_ROW
        if (limits := self.write_row(self.jobs, row, job, now, finish_time, allow_pauses)) is None:
            self.limits.pop(row, None)
        else:
            self.limits[row] = limits
        return row

    def list_outdated_jobs(self, now: float) -> list[Job]:
        """Return the jobs whose GPU power limits or estimates have changed since their row was written."""
        jobs = ((self.jobs_by_row[row], limits) for row, limits in self.limits.items())
        return [job for job, limits in jobs if job.end_time is None and self._list_limits(job, now) != limits]

    def get_planned_limit(self, row: int) -> PlannedLimit | None:
        level = self.jobs.rows["level"][row]
        return self.limits[row][level - 1] if 0 < level <= len(self.limits.get(row, ())) else None

    def restrict_row(self, row: int, excluded_region: str | None) -> None:
        """Exclude `excluded_region` for `row`. If it is None, forbid deferrals and pauses instead."""
        record = self.jobs.rows[row]
        if excluded_region is not None:
            self.jobs.kilowatts[row, self._capacity.regions[excluded_region]] = -1
        elif record["current_region"] >= 0:
            record["role"] = FIXED
        else:
            record["is_urgent"], record["pausable"] = True, False

    def write_row(
        self, jobs: JobArrays, row: int, job: Job, now: float, finish_time: float, allow_pauses: bool
    ) -> Limits | None:
        """Write `job` to `row` of `jobs`. `finish_time` is the deadline that its dependent jobs impose.

        Return the GPU power limits of its levels, or None if it is never slowed.
        """
        spec, settings, demand = job.spec, self.settings.planner, self._capacity.get_demand(job)
        slot, is_running = settings.slot, job.state != "waiting"
        scale, shares = self._predictor.predict_distribution(job)
        runtime = self._get_runtime(job)
        runtime = min(runtime * scale, max(runtime, spec.time_limit or math.inf))
        limits = self._list_limits(job, now, demand)
        progress = job.progress_seconds - settings.restart * max(job.attempt - 1, 0) * spec.pausable
        unbounded_time = now + UNBOUNDED_SLOTS * slot
        finish_by = min(unbounded_time, finish_time, job.planning_deadline)
        start_by = unbounded_time if job.attempt else min(unbounded_time, get_start_limit(job))
        # Without a deadline, nothing bounds the deferral of a job that has already started.
        is_urgent = not job.is_flexible or (job.deadline is None and job.attempt > 0)
        pausable = allow_pauses and can_pause(job) and job.deadline is not None and not is_urgent
        slack = max(min(start_by, finish_by - runtime) - job.submit_time, 0)
        margin = min(settings.margin + settings.margin_share * runtime * (finish_by < unbounded_time), slack / 2)
        if spec.external and allow_pauses:  # the `best-window` baseline ignores the other scheduler's queue
            margin = min(margin + spec.external.queue_wait, slack)
        size = self._get_size(job, demand)
        mean_size = self._size_sum / self._size_weight if self._size_weight else size
        current_region = self._capacity.regions.get(job.region, -1) if is_running else -1
        kinds, amounts = self._get_uses(job, demand)
        # A job with little slack gains nothing from a margin for spot nodes.
        spot_slack = get_spot_slack_seconds(self.settings)
        margin += spot_slack * (demand.has_spot and slack > 2 * spot_slack)
        array = None if job.array_index is None else self._state.jobs[job.array_id or ""].array
        negligible_kwh = NEGLIGIBLE_KWH / (array.task_count if array else 1)  # an array's saving counts as a whole
        min_gain = max(settings.min_saving * min(size, mean_size), negligible_kwh * HOUR / slot)
        jobs.rows.view(INPUT_ROW)[row] = (
            FIXED if is_running and not pausable else FLEXIBLE,
            TIER_LEVELS[spec.tier],
            is_urgent,
            pausable,
            job.attempt > 0 and spec.pausable,
            0.0,
            start_by / slot,
            finish_by / slot,
            margin / slot,
            min(slack, SERVICE_RUNTIME_SECONDS) / slot / (1 + size / (mean_size or 1)),
            max(runtime / slot, 1e-3),
            shares,
            *_get_progress_fields(job, progress, now, slot),
            current_region,
            min(settings.wait_price * mean_size, MAX_WAIT_PRICE * size) * slot / HOUR,
            min_gain,
            1.0,
            demand.main_kind,
            len(kinds),
            kinds + [0] * (MAX_USES - len(kinds)),
            amounts + [0.0] * (MAX_USES - len(kinds)),
            len(limits or ()),
            _find_level(job, limits or ()) if is_running else -1,
        )
        if limits:
            record = jobs.rows[row]
            _, speeds, min_speeds, _, cost_ratios = zip(*limits, strict=True)
            for name, values in (("speeds", speeds), ("min_speeds", min_speeds), ("draw_ratios", cost_ratios)):
                record[name][: len(limits)] = values
        jobs.kilowatts[row] = demand.kilowatts
        if current_region >= 0 and demand.kilowatts[current_region] < 0:
            jobs.kilowatts[row, current_region] = demand.mean_kilowatts
        jobs.transfer_cost[row] = jobs.transfer_slots[row] = 0
        if spec.data and spec.home:
            origin = job.region if job.attempt else spec.home
            needs_transfer = np.array([region not in (origin, spec.home) for region in self._capacity.regions])
            source = self.settings.get_region(origin)
            jobs.transfer_cost[row] = needs_transfer * spec.data / 1e9 * source.egress_per_gb
            jobs.transfer_slots[row] = needs_transfer * spec.data / source.egress_per_second / slot
        return limits

    def _list_limits(self, job: Job, now: float, demand: JobDemand | None = None) -> Limits | None:
        """Return the GPU power limits under which `job` stays within its `time_limit`; None if it is never slowed."""
        if self._limit_options is None or not (job.is_slowable and job.is_flexible):
            return None
        if job.state != "waiting":
            if self._state.get_node_spec(job.slots[0].node).gpu_power_limit_range is None:
                return None
            limits = self._limit_options.list_running_limits(now, job)
        elif (node := (demand or self._capacity.get_demand(job)).node) and node.gpu_power_limit_range:
            limits = self._limit_options.list_waiting_limits(now, job, node)
        else:
            return None
        if (time_limit := job.spec.time_limit) is None:
            return limits
        work_seconds = self._get_runtime(job) - job.progress_seconds + self.settings.planner.margin
        return tuple(limit for limit in limits if work_seconds <= time_limit * limit.min_speed)

    def _get_uses(self, job: Job, demand: JobDemand) -> tuple[list[int], list[float]]:
        """Return the kinds and amounts of `demand`, plus the node subsets that contain a running job's node."""
        if job.state == "waiting" or (node := self._state.schedulable_nodes.get(job.slots[0].node)) is None:
            return demand.kinds, demand.amounts
        subsets = [subset for subset in self._capacity.list_node_subsets(node) if subset[0] not in demand.kinds]
        subsets = subsets[: MAX_USES - len(demand.kinds)]
        amounts = [demand.amounts[use] for _, use in subsets]
        return demand.kinds + [kind for kind, _ in subsets], demand.amounts + amounts

    def _get_runtime(self, job: Job) -> float:
        if job.runtime_bound is None:
            return self.settings.scheduling.assumed_runtime
        return SERVICE_RUNTIME_SECONDS if job.runtime_bound == math.inf else job.runtime_bound

    def _get_size(self, job: Job, demand: JobDemand) -> float:
        return demand.mean_kilowatts * min(self._get_runtime(job), SERVICE_RUNTIME_SECONDS) / self.settings.planner.slot


def _get_progress_fields(job: Job, earlier_seconds: float, now: float, slot: float) -> tuple[float, ...]:
    """Return the row fields from `progress` to `progress_error_rate`. `earlier_seconds` is past attempts' work."""
    error, error_rate = (job.slowdown.get_error_seconds(now), job.slowdown.error_rate) if job.slowdown else (0.0, 0.0)
    if job.state == "waiting" or job.meter is None:
        error *= bool(job.progress_seconds)
        return earlier_seconds / slot, job.placement_time / slot, 1.0, error / slot, 0.0
    seconds = earlier_seconds + now - job.placement_time - job.meter.get_lost_seconds(job.placement_time, now)
    return seconds / slot, now / slot, job.meter.intervals[-1].speed, error / slot, error_rate


def _find_level(job: Job, limits: Limits) -> int:
    """Return the level of the limit that the planner has set for the running `job`, or -1 if it is not in `limits`."""
    if (watts := get_planned_watts(job)) is None:
        return 0
    return next((level for level, limit in enumerate(limits, 1) if limit.watts == watts), -1)
