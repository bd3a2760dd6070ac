"""Runs two planners. Both plan every job, so each sees the full demand, and a hash selects whose actions apply."""

import hashlib
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from msgspec import structs

from policies.accounting.actions import PlacementDenial
from policies.contract.decisions import Rollback, Scale, Slot, Throttle
from policies.contract.events import Grid
from policies.contract.values import MINUTE, format_duration
from policies.grid.store import GridStore
from policies.planner.canary.outcomes import EMPTY_SUMS, add_job_outcome
from policies.planner.canary.sequential_tests import compute_lateness_log_evalue, compute_wait_log_evalue
from policies.planner.interface import (
    JobChange,
    PlannedCapacity,
    Planner,
    PlannerAction,
    PlannerInputs,
    PoolPlan,
    SetGpuLimit,
)
from policies.settings.policy import PolicySettings, build_canary_settings
from policies.state.canary_records import CanaryArm, CanaryTrial, SampleSums
from policies.state.pool import PoolState
from policies.state.records import Job

T = TypeVar("T")
REVIEW_INTERVAL_SECONDS = MINUTE
JOBS_REVIEWED_PER_SECOND = 100  # lengthens the interval for a long queue


def is_in_canary_arm(trial: CanaryTrial, job: Job) -> bool:
    if job.submit_time < trial.enrollment_start_time:
        return False
    digest = hashlib.blake2b(f"{trial.name}\n{job.spec.job}".encode(), digest_size=8).digest()
    return int.from_bytes(digest) < trial.share * 2**64


class CanaryPlanner(Planner):
    """Routes each job to `control` or `candidate`. The scheduler copies `trial` to the pool's records."""

    def __init__(self, state: PoolState, settings: PolicySettings, control: Planner, candidate: Planner) -> None:
        assert settings.canary
        assert state.canary_trial
        self.trial, self._pool_name, self._settings = state.canary_trial, state.name, settings.canary
        self._control = control
        self._candidate: Planner | None = candidate  # None after a rollback
        self._store: GridStore | None = None  # the candidate's, since its settings can select other feeds
        self._next_review_time = -math.inf
        self._enrolled: dict[str, tuple[Job, bool]] = {}  # unfinished jobs, and whether each is in the canary arm
        for job in state.jobs.values():
            if job.end_time is None and not job.pending_parents:
                self._enroll_job(job)

    def is_canary_job(self, job: Job) -> bool:
        """Return whether the candidate's actions apply to `job`."""
        return (entry := self._enrolled.get(job.spec.job)) is not None and entry[1]

    def compute_arms(self, now: float) -> tuple[CanaryArm, CanaryArm]:
        """Return the control and canary arms. Unfinished jobs are included, so that starvation is measured."""
        return self._add_outcomes(now, self._enrolled.values())

    def observe_grid(self, now: float, events: Sequence[Grid]) -> None:
        if store := self._store:
            self._call_candidate(None, lambda _: store.add_events(now, events))

    def configure(self, inputs: PlannerInputs) -> None:
        self._control.configure(inputs)
        self._call_candidate(None, lambda candidate: self._configure_candidate(candidate, inputs))

    def should_plan_job(self, now: float, job: Job) -> bool:
        self._enroll_job(job)
        return self._call_both(job, lambda planner: planner.should_plan_job(now, job))

    def observe_change(self, change: JobChange) -> None:
        if change.kind == "started":
            self._enroll_job(change.job)
        self._call_both(change.job, lambda planner: planner.observe_change(change))
        if change.kind == "ended" and (entry := self._enrolled.pop(change.job.spec.job, None)):
            control, canary = self._add_outcomes(change.time, [(change.job, entry[1])])
            self.trial = structs.replace(self.trial, control=control, canary=canary)

    def plan(self, now: float) -> PoolPlan:
        plan = self._control.plan(now)
        actions = [action for action in plan.actions if not self._is_canary_action(action)]
        candidate_plan = self._call_candidate(PoolPlan(), lambda candidate: candidate.plan(now))
        actions += filter(self._is_canary_action, candidate_plan.actions)
        if self._candidate and (cause := self._find_rollback_cause(now)):
            actions.append(self._roll_back(now, cause))
        return PoolPlan(actions, plan.scheduling)

    def get_wake_time(self) -> float:
        if self.handled_error and self._candidate:
            return self.trial.start_time  # in the past, so immediately
        # Waits grow without any event, so reviews need a timer.
        review_time = max(self._next_review_time, self.trial.start_time) if self._enrolled else math.inf
        candidate_time = self._call_candidate(math.inf, lambda candidate: candidate.get_wake_time())
        return min(self._control.get_wake_time(), candidate_time, review_time)

    def rank_regions(self, now: float, job: Job) -> Sequence[str] | None:
        self._enroll_job(job)
        return self._call_owner(job, lambda planner: planner.rank_regions(now, job))

    def check_admission(self, now: float, job: Job, region: str, slots: tuple[Slot, ...]) -> PlacementDenial | None:
        return self._call_owner(job, lambda planner: planner.check_admission(now, job, region, slots))

    def choose_gpu_limit(self, now: float, job: Job) -> SetGpuLimit | None:
        self._enroll_job(job)
        return self._call_owner(job, lambda planner: planner.choose_gpu_limit(now, job))

    def describe_start(self, now: float, job: Job) -> str:
        return self._call_both(job, lambda planner: planner.describe_start(now, job))

    def get_planned_runs(self, now: float, include_running: bool = False) -> Iterable[PlannedCapacity]:
        return self._control.get_planned_runs(now, include_running)  # the job records have the plans of both arms

    def _configure_candidate(self, candidate: Planner, inputs: PlannerInputs) -> None:
        settings = build_canary_settings(inputs.settings)
        if self._store is None:
            self._store = GridStore(self._pool_name, settings, inputs.store.currency)
        else:
            self._store.apply_settings(settings)
        candidate.configure(inputs._replace(settings=settings, store=self._store, is_canary=True))

    def _enroll_job(self, job: Job) -> None:
        if self._candidate and job.id not in self._enrolled and job.submit_time >= self.trial.enrollment_start_time:
            self._enrolled[job.id] = job, is_in_canary_arm(self.trial, job)

    def _is_canary_action(self, action: PlannerAction) -> bool:
        return not isinstance(action, Throttle | Scale | Rollback) and self.is_canary_job(action.job)

    def _add_outcomes(self, now: float, entries: Iterable[tuple[Job, bool]]) -> tuple[CanaryArm, CanaryArm]:
        """Return copies of the trial's control and canary arms, with the outcomes of `entries` added."""
        arms = dict(self.trial.control), dict(self.trial.canary)
        for job, is_canary in entries:
            add_job_outcome(arms[is_canary], job, now, is_canary * self._settings.extra_wait)
        return arms

    def _call_candidate(self, default: T, method: Callable[[Planner], T]) -> T:
        """Return `method(candidate)`, or `default` if the candidate has failed. An exception causes a rollback."""
        if self._candidate is None or self.handled_error:
            return default
        try:
            return method(self._candidate)
        except Exception as error:
            self.handled_error = error
            return default

    def _call_both(self, job: Job, method: Callable[[Planner], T]) -> T:
        """Call `method` on both planners, and return the result for the arm of `job`."""
        control_result = method(self._control)
        candidate_result = self._call_candidate(control_result, method)
        return candidate_result if self.is_canary_job(job) else control_result

    def _call_owner(self, job: Job, method: Callable[[Planner], T]) -> T:
        """Call `method` on the planner for the arm of `job`, or on the control if the candidate fails."""
        results = self._call_candidate(list[T](), lambda planner: [method(planner)]) if self.is_canary_job(job) else []
        return results[0] if results else method(self._control)

    def _find_rollback_cause(self, now: float) -> str | None:
        if self.handled_error:
            return f"its planner failed with {type(self.handled_error).__name__}"
        if now < self._next_review_time:
            return None
        self._next_review_time = now + max(REVIEW_INTERVAL_SECONDS, len(self._enrolled) / JOBS_REVIEWED_PER_SECOND)
        (control_arm, canary_arm), share = self.compute_arms(now), self.trial.share
        threshold = math.log(2 / self._settings.false_alarm)  # Bonferroni correction for two tests

        def get_sums(measure: str) -> tuple[SampleSums, SampleSums]:
            return canary_arm.get(measure, EMPTY_SUMS), control_arm.get(measure, EMPTY_SUMS)

        canary, control = get_sums("late")
        if compute_lateness_log_evalue(share, canary.total, control.total) >= threshold:
            return (
                f"{canary.total:.0f} of its {canary.size} jobs with a time limit are late, "
                f"against {control.total:.0f} of the other {control.size}"
            )
        if compute_wait_log_evalue(share, *get_sums("unforgiven_s")) >= threshold:
            canary_wait, control_wait = (format_duration(sums.total / (sums.size or 1)) for sums in get_sums("wait_s"))
            return f"its jobs wait {canary_wait} on average, against {control_wait} for the others"
        return None

    def _roll_back(self, now: float, cause: str) -> Rollback:
        (control, canary), reason = self.compute_arms(now), f"Canary {self.trial.name} is rolled back: {cause}."
        self.trial = structs.replace(self.trial, control=control, canary=canary, end_time=now, rollback_reason=reason)
        self._candidate, self._store, self._enrolled = None, None, {}
        return Rollback(canary=self.trial.name, reason=reason)
