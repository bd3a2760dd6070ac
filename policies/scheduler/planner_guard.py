"""The scheduler's side of the planner interface: isolates exceptions, and writes the planner's results to records."""

import math
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar, TypeVarTuple

from msgspec import structs

from policies.accounting.actions import PlacementDenial
from policies.accounting.pool_accounting import Accounting
from policies.contract.decisions import Slot
from policies.contract.events import Grid
from policies.contract.values import MINUTE
from policies.planner.canary.split import CanaryPlanner
from policies.planner.interface import (
    Hold,
    JobChange,
    PlannedCapacity,
    Planner,
    PlannerInputs,
    PoolPlan,
    Release,
    SetGpuLimit,
)
from policies.settings.policy import PolicySettings, build_canary_settings, compute_digest
from policies.state.canary_records import CanaryTrial
from policies.state.pool import PoolState
from policies.state.records import Job

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")
RETRY_SECONDS = 5 * MINUTE
FALLBACK_PLANNER = Planner()
EMPTY_PLAN = PoolPlan()
# The scheduler then runs another cycle immediately, with `FALLBACK_PLANNER`.
PLANNER_FAILED: PlacementDenial | None = PlacementDenial(
    "capacity", "The planner failed while it checked the placement."
)


def start_canary(
    state: PoolState,
    settings: PolicySettings,
    planner: Planner,
    planner_factory: Callable[[PoolState, PolicySettings], Planner],
    now: float,
) -> CanaryPlanner | None:
    """Start or end the trial in `state` to match `settings`. Return a canary that wraps `planner` if a trial runs."""
    canary, trial = settings.canary, state.canary_trial
    if canary is None:
        if trial and trial.end_time is None:
            state.canary_trial = structs.replace(trial, end_time=now)
        return None
    trial_id = compute_digest(canary)
    if trial is None or trial.id != trial_id or (trial.end_time is not None and not trial.rollback_reason):
        enrollment_time = now if state.jobs else 0.0
        trial = state.canary_trial = CanaryTrial(
            id=trial_id, name=canary.name, share=canary.share, start_time=now, enrollment_start_time=enrollment_time
        )
    if trial.rollback_reason:
        return None
    return CanaryPlanner(state, settings, planner, planner_factory(state, build_canary_settings(settings)))


class SlowdownHooks(Protocol):
    """The calls that keep GPU power limits consistent with the transitions of jobs with whole GPUs."""

    def limit_new_attempt(self, job: Job) -> str: ...

    def record_stop(self, job: Job) -> None: ...

    def record_end(self, job: Job) -> None: ...

    def record_update(self, job: Job) -> None: ...


class GuardedPlanner:
    """After a `fault`, `FALLBACK_PLANNER` decides until `retry_time`. The failed planner still receives changes."""

    def __init__(self, state: PoolState, planner: Planner, canary: CanaryPlanner | None) -> None:
        self._state, self._canary = state, canary
        self._planner = self._active_planner = canary or planner
        self.fault: Exception | None = None
        self.retry_time: float | None = None
        self.slowdown_controller: SlowdownHooks | None = None
        self._is_dormant = False  # see `PoolPlan.is_dormant`

    def is_exempt(self, job: Job) -> bool:
        """Return whether the planner neither tracks the attempts of `job` nor affects their placement."""
        if not self._is_dormant:
            return False
        self._is_dormant = not job.spec.data
        return self._is_dormant and job.deadline is None and job.max_delay is None and job.spec.gpu < 1

    def record_failure(self, error: Exception) -> None:
        self.fault, self._active_planner = error, FALLBACK_PLANNER

    def update_status(self, now: float) -> bool:
        """Return whether the planner failed or recovered since the previous call, so waiting jobs must be rerouted."""
        if self.fault and self.retry_time is None:
            self.retry_time = now + RETRY_SECONDS
            return True
        if self.retry_time is not None and now >= self.retry_time:
            self.fault, self.retry_time, self._active_planner = None, None, self._planner
            return True
        return False

    def configure(self, settings: PolicySettings, accounting: Accounting) -> None:
        self._is_dormant = False
        inputs = PlannerInputs(settings, accounting.store, accounting.power, accounting.power_limits)
        self._call_planner(None, self._planner.configure, inputs)

    def observe_grid(self, now: float, events: Sequence[Grid]) -> None:
        self._is_dormant = False
        if self._canary:
            self._canary.observe_grid(now, events)

    def should_plan_job(self, now: float, job: Job) -> bool:
        return self._call_planner(False, self._active_planner.should_plan_job, now, job)

    def record_start(self, now: float, job: Job, is_adopted: bool = False) -> str:
        """Report the new attempt of `job`, set its GPU power limit, and return the text for its `place` reason."""
        if self.is_exempt(job):
            return ""
        limit_text = ""
        if job.spec.gpu >= 1 and self.slowdown_controller and not is_adopted:
            limit_text = self._call_planner("", self.slowdown_controller.limit_new_attempt, job)
        self._call_planner(None, self._planner.observe_change, JobChange("started", now, job))
        text = self._call_planner("", self._planner.describe_start, now, job)
        return f"{text} {limit_text}".lstrip() if limit_text else text

    def choose_gpu_limit(self, now: float, job: Job) -> SetGpuLimit | None:
        return self._call_planner(None, self._active_planner.choose_gpu_limit, now, job)

    def record_limit_change(self, now: float, job: Job) -> None:
        self._call_planner(None, self._planner.observe_change, JobChange("limited", now, job))

    def record_update(self, now: float, job: Job) -> None:
        """Report a new deadline or priority of `job`, which runs under a GPU power limit."""
        if self.slowdown_controller:
            self.slowdown_controller.record_update(job)
        self.record_limit_change(now, job)

    def record_stop(self, now: float, job: Job) -> None:
        if self.is_exempt(job):
            return
        if job.meter and self.slowdown_controller:
            self._call_planner(None, self.slowdown_controller.record_stop, job)
        self._call_planner(None, self._planner.observe_change, JobChange("stopped", now, job))

    def record_end(self, now: float, job: Job) -> None:
        if self.is_exempt(job):
            return
        if job.spec.gpu >= 1 and self.slowdown_controller:
            self._call_planner(None, self.slowdown_controller.record_end, job)
        self._call_planner(None, self._planner.observe_change, JobChange("ended", now, job))
        if self._canary:
            self._state.canary_trial = self._canary.trial

    def record_override(self, now: float, job: Job, region: str | None = None) -> None:
        """Report that `job` was released early or not paused.

        `region` is the region of a failed trial placement, if any.
        """
        self._call_planner(None, self._planner.observe_change, JobChange("overridden", now, job, region))
        if job.state == "waiting" and job.account and job.account.options:
            self._state.update_account(job, options=())  # the start that they mark as chosen no longer applies

    def plan(self, now: float) -> PoolPlan:
        """Run a planning step, and store its start options and the canary trial in the records."""
        plan = self._call_planner(EMPTY_PLAN, self._active_planner.plan, now)
        self._is_dormant = plan.is_dormant and not self._canary
        for action in plan.actions:
            if isinstance(action, Hold | Release) and action.options:
                self._state.update_account(action.job, options=action.options)
        if self._canary:
            self._state.canary_trial = self._canary.trial
        return plan

    def get_wake_time(self) -> float:
        return self._call_planner(math.inf, self._active_planner.get_wake_time) or math.inf

    def rank_regions(self, now: float, job: Job) -> Sequence[str] | None:
        return self._call_planner(None, self._active_planner.rank_regions, now, job)

    def check_admission(self, now: float, job: Job, region: str, slots: tuple[Slot, ...]) -> PlacementDenial | None:
        return self._call_planner(PLANNER_FAILED, self._active_planner.check_admission, now, job, region, slots)

    def get_planned_runs(self, now: float) -> list[PlannedCapacity]:
        return self._call_planner(list[PlannedCapacity](), lambda: list(self._active_planner.get_planned_runs(now)))

    def _call_planner(self, default: T, method: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """Return `method(*arguments)`. If it raises, record the failure and return `default`."""
        try:
            return method(*arguments)
        except Exception as error:
            self.record_failure(error)
            return default
