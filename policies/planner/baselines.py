"""Baseline planners, which reproduce the strategies of other schedulers for comparison."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from policies.accounting.actions import Pause, PlacementDenial
from policies.accounting.power_limits import can_pause
from policies.contract.decisions import Slot
from policies.contract.values import DAY, HOUR
from policies.grid.objective_forecast import ObjectiveForecast
from policies.planner.context import PlannerContext
from policies.planner.deferral import DeferralTracker
from policies.planner.interface import (
    Hold,
    JobChange,
    PlannedCapacity,
    Planner,
    PlannerAction,
    PlannerInputs,
    PoolPlan,
    Release,
)
from policies.planner.region_selection import RegionSelector
from policies.queueing.order import get_latest_start_time
from policies.state.records import Job

PERCENTILE = 30
DUE_WITHIN_SECONDS = 2 * HOUR


class ImmediatePlanner(Planner):
    """Defers no job. If `selects_region`, it prefers the region with the lowest objective in the current slot."""

    def __init__(self, context: PlannerContext, selects_region: bool = False) -> None:
        self._context = context
        self._selector = RegionSelector(context, uses_forecast=False) if selects_region else None

    def configure(self, inputs: PlannerInputs) -> None:
        self.forecasts = self._context.configure(inputs)

    def observe_change(self, change: JobChange) -> None:
        if self._selector:
            self._selector.observe_change(change)

    def rank_regions(self, now: float, job: Job) -> Sequence[str] | None:
        return self._selector.rank_regions(now, job) if self._selector else None

    def describe_start(self, now: float, job: Job) -> str:
        return self._selector.describe_start(now, job) if self._selector else ""

    def get_planned_runs(self, now: float, include_running: bool = False) -> Iterable[PlannedCapacity]:
        return self._context.iterate_live_runs(now) if include_running else ()


class ThresholdPlanner(Planner):
    """Runs a job while its region is within `PERCENTILE` of the next day's objective, or once the job is due."""

    def __init__(self, context: PlannerContext) -> None:
        self._context, self._deferral = context, DeferralTracker(context)
        self._selector = RegionSelector(context, uses_forecast=False)
        self._objective: ObjectiveForecast | None = None
        self._regions_below_threshold: list[str] = []

    def configure(self, inputs: PlannerInputs) -> None:
        self.forecasts = self._context.configure(inputs)

    def should_plan_job(self, now: float, job: Job) -> bool:
        return self._deferral.add_job(now, job)

    def observe_change(self, change: JobChange) -> None:
        self._deferral.observe_change(change)
        self._selector.observe_change(change)

    def plan(self, now: float) -> PoolPlan:
        actions = self._deferral.begin_step(now)
        if not self._deferral.is_deferring:
            return PoolPlan([*actions, *self._deferral.release_pending_jobs(now)])
        objective, jobs = self._context.get_objective(now), self._deferral.pop_pending_jobs()
        if objective is not self._objective:
            thresholds = np.percentile(objective.signal[:, : int(DAY / objective.slot_seconds)], PERCENTILE, axis=1)
            indexes = np.flatnonzero(objective.signal[:, 0] <= thresholds)
            self._regions_below_threshold = [objective.regions[index] for index in indexes]
            self._objective, jobs = objective, self._deferral.flexible_jobs
        return PoolPlan(actions + [action for job in jobs.values() if (action := self._plan_job(now, objective, job))])

    def get_wake_time(self) -> float:
        objective = self._objective if self._deferral.is_deferring else None
        slot_end_time = (objective.first_slot + 1) * objective.slot_seconds if objective else math.inf
        return min(self._deferral.get_wake_time(), slot_end_time)

    def rank_regions(self, now: float, job: Job) -> Sequence[str] | None:
        return self._selector.rank_regions(now, job)

    def check_admission(self, now: float, job: Job, region: str, slots: tuple[Slot, ...]) -> PlacementDenial | None:
        return self._deferral.check_admission(now, job, slots)

    def describe_start(self, now: float, job: Job) -> str:
        return self._selector.describe_start(now, job)

    def get_planned_runs(self, now: float, include_running: bool = False) -> Iterable[PlannedCapacity]:
        return self._deferral.get_planned_runs(now, include_running)

    def _plan_job(self, now: float, objective: ObjectiveForecast, job: Job) -> PlannerAction | None:
        regions = tuple(name for name in self._regions_below_threshold if job.regions is None or name in job.regions)
        reason = f"The grid is outside the best {PERCENTILE}% of the next day."
        if job.state == "running":
            is_due = job.deadline is None or get_latest_start_time(job) - job.placement_time <= DUE_WITHIN_SECONDS
            return None if is_due or job.region in regions or not can_pause(job) else Pause(job, "paused", reason)
        if job.state != "waiting":
            return None
        timeout_time = math.inf if job.attempt else job.start_timeout_time
        if not now < min(get_latest_start_time(job), timeout_time) - DUE_WITHIN_SECONDS < math.inf:
            return self._deferral.restrict_spot(now, Release(job))
        if regions:
            return self._deferral.restrict_spot(now, Release(job, regions))
        return Hold(job, None, "carbon" if objective.carbon_weight else "price", reason)
