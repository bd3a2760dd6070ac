"""Tracks the running slowable jobs, and chooses the GPU power limit of those that the solver does not plan.

Such a job has no deadline, or the pool has no grid signal. It gets the limit with the lowest objective at average
prices, and keeps it only while no job waits for a GPU.
"""

import heapq
import math
from collections.abc import Callable

from policies.accounting.power_model import compute_hourly_rent
from policies.contract.values import MINUTE
from policies.grid.objective_forecast import DEFAULT_PRICE_PER_MWH
from policies.planner.context import PlannerContext
from policies.planner.dependency_deadlines import DependencyDeadlines
from policies.planner.interface import JobChange, PlannedLimit, SetGpuLimit
from policies.planner.power.allowance import compute_allowance
from policies.planner.power.options import MEASUREMENT_TIMEOUT_SECONDS, LimitOptions, Limits, find_workload
from policies.state.records import Job

FIRST_READING_SECONDS = 1.5 * MINUTE  # an agent reports one minute after a start


class LimitSelector:
    def __init__(self, context: PlannerContext, dependencies: DependencyDeadlines, may_slow: bool) -> None:
        self._context, self._dependencies, self._may_slow = context, dependencies, may_slow
        self.options = LimitOptions(context.state, context.power)
        self.running_jobs: dict[str, Job] = {}
        self._measurement_timers: list[tuple[float, str, int]] = []  # a heap of times, jobs and attempts
        self._reviewed_slot = -1
        for job in context.state.live_jobs.values():
            self.observe_change(JobChange("started", job.placement_time, job))

    @property
    def is_enabled(self) -> bool:
        settings = self._context.settings
        has_objective = self._may_slow and bool(settings.objective.carbon or settings.objective.cost)
        return has_objective and settings.planner.hold and self._context.state.switches.deferring

    def observe_change(self, change: JobChange) -> None:
        job = change.job
        if change.kind == "stopped":
            self.running_jobs.pop(job.spec.job, None)
        elif (
            change.kind == "started" and self._may_slow and find_workload(self._context.state, job) and job.is_slowable
        ):
            self.running_jobs[job.id] = job
            if self.options.needs_measurement(change.time, job):
                heapq.heappush(self._measurement_timers, (change.time + FIRST_READING_SECONDS, job.id, job.attempt))

    def get_wake_time(self) -> float:
        if not self.running_jobs:
            return math.inf
        review_time = (self._reviewed_slot + 1) * self._context.settings.planner.slot
        return min(review_time, self._measurement_timers[0][0]) if self._measurement_timers else review_time

    def pop_measured_jobs(self, now: float) -> list[Job]:
        """Return the running jobs whose first reading has arrived or timed out since the previous call."""
        jobs, timers = [], self._measurement_timers
        while timers and timers[0][0] <= now:
            _, job_id, attempt = heapq.heappop(timers)
            if (job := self.running_jobs.get(job_id)) is None or job.attempt != attempt:
                continue
            if self.options.needs_measurement(now, job):
                retry_time = min(now + FIRST_READING_SECONDS, job.placement_time + MEASUREMENT_TIMEOUT_SECONDS)
                heapq.heappush(timers, (retry_time, job_id, attempt))
            else:
                jobs.append(job)
        return jobs

    def review_jobs(self, now: float, jobs: list[Job], is_planned: Callable[[Job], bool]) -> list[SetGpuLimit]:
        """Return the changes for `jobs`, and once in each slot for every running job, except those that are planned."""
        if (slot := int(now // self._context.settings.planner.slot)) != self._reviewed_slot:
            self._reviewed_slot, jobs = slot, list(self.running_jobs.values())
        jobs = [job for job in jobs if job.state == "running" and not is_planned(job)]
        actions = (self.choose_average_limit(now, job) for job in jobs)
        return [action for action in actions if (action.limit and action.limit.watts) != get_planned_watts(action.job)]

    def choose_average_limit(self, now: float, job: Job) -> SetGpuLimit:
        """Return the limit with the lowest objective among those at which the running `job` ends on time."""
        context, limits = self._context, self.options.list_running_limits(now, job) if self.is_enabled else ()
        if not limits:
            return SetGpuLimit(job, None)
        finish_time = self._dependencies.compute_finish_time(job)
        allowance = compute_allowance(context.state, context.settings.planner, now, job, finish_time)
        slack_seconds, weights = allowance.get_slack_seconds(now), context.settings.objective
        nodes = context.power.list_job_nodes(job)
        kilowatts = context.power.estimate_draw(job.spec, job.expected_cores, nodes)[0] / 1000
        price = None if context.store.is_empty else context.get_objective(now).price.mean_magnitude
        rent = compute_hourly_rent(job.spec, nodes)
        rent_share = rent and rent / (rent + kilowatts * (price or DEFAULT_PRICE_PER_MWH) / 1000)

        def compute_objective(limit: PlannedLimit | None) -> float:
            speed, draw_ratio = (limit.speed, limit.cost_ratio) if limit else (1.0, 1.0)
            return (weights.carbon * draw_ratio + weights.cost * (rent_share + (1 - rent_share) * draw_ratio)) / speed

        feasible = [limit for limit in limits if allowance.work_seconds * (1 / limit.min_speed - 1) <= slack_seconds]
        return SetGpuLimit(job, min((None, *feasible), key=compute_objective), finish_time, is_planned=False)


def match_planned_limit(planned: PlannedLimit, planned_limits: Limits, limits: Limits) -> PlannedLimit | None:
    """Return the one of `limits` that replaces `planned`, since a job's nodes or curve may differ from the plan's.

    If the plan chose the most efficient of `planned_limits`, that is the most efficient one. Otherwise it is the most
    efficient one that is at least as fast.
    """
    if planned is not planned_limits[-1]:
        limits = tuple(limit for limit in limits if limit.watts == planned.watts or limit.speed >= planned.speed)
    return limits[-1] if limits else None


def get_planned_watts(job: Job) -> float | None:
    """Return the limit that the planner has set for the running `job`. A region's `power_limit` may lower it."""
    return job.meter.planned_limit.watts if job.meter and job.meter.planned_limit else None
