"""Applies the planner's GPU power limits, and lifts them in time, also while the planner has failed.

A limit is set only if the job's run at its lowest plausible speed displaces no deadline reservation. It is lifted at
the last moment at which the job still ends on time, had it run at that speed, or when a job outside the plan waits.
"""

import heapq
import math
from dataclasses import dataclass
from itertools import islice

from policies.accounting.gpu_limits import compute_min_speed
from policies.accounting.pool_accounting import Accounting
from policies.contract.values import MINUTE
from policies.planner.interface import PlannedLimit, SetGpuLimit
from policies.planner.power.allowance import compute_allowance
from policies.planner.power.learning import record_attempt
from policies.planner.power.options import find_workload
from policies.planner.power.selection import get_planned_watts
from policies.scheduler.context import CycleContext
from policies.scheduler.deadlines import DeadlineProtection
from policies.scheduler.output import RoundOutput
from policies.scheduler.planner_guard import GuardedPlanner
from policies.scheduler.waiting_jobs import WaitingJobs
from policies.state.pool import PoolState
from policies.state.records import Job
from policies.state.slowdown_records import Slowdown

MIN_LIMIT_SECONDS = MINUTE  # a limit that would be lifted sooner is not set
MAX_CHECKED_CLASSES = 64  # of queued jobs, for one that waits for a GPU
TIME_REASON = "It needs full speed to end on time."
DEFAULT_REASON = "A limit no longer saves more than the longer run costs in time, capacity or rent."


@dataclass(eq=False)
class SlowdownController:
    _context: CycleContext
    _state: PoolState
    _output: RoundOutput
    _waiting_jobs: WaitingJobs
    _deadlines: DeadlineProtection
    _accounting: Accounting
    _planner: GuardedPlanner

    def __post_init__(self) -> None:
        self._limited_jobs = {job.id: job for job in self._state.live_jobs.values() if get_planned_watts(job)}
        self._unplanned_jobs = dict(self._limited_jobs)  # those whose longer run is not in the solver's plan
        self._finish_times: dict[str, float] = {}  # by which a limited job must end for its children's deadlines
        self._lift_times: dict[str, float] = {}
        self._timers: list[tuple[float, str]] = []  # a heap; an entry is valid if it equals that in `_lift_times`
        self._nodes_version = -1
        self._checked_jobs: list[Job] = []  # the result of `_list_waiting_jobs` at the latest `lift_due_limits`
        self._planner.slowdown_controller = self._deadlines.slowdown_controller = self

    def limit_new_attempt(self, job: Job) -> str:
        """Set the planner's limit for `job`, before its `place` is emitted. Return the text for that decision."""
        if job.slowdown and not job.progress_seconds:
            self._state.update_job(job, slowdown=None)
        if not (self._state.get_node_spec(job.slots[0].node).gpu_power_limit_range and job.is_slowable):
            return ""
        action = self._planner.choose_gpu_limit(self._context.now, job)
        if action and action.limit and self._set_limit(action, is_new_attempt=True):
            return _describe_limit(action.limit)
        return ""

    def record_stop(self, job: Job) -> None:
        self._forget_job(job.spec.job)
        if job.slowdown:
            self._state.update_job(job, slowdown=self._close_slowdown(job, job.attempt_end_time or self._context.now))
        if job.stop_cause in ("paused", "migrated", "preempted") and (workload := find_workload(self._state, job)):
            record_attempt(self._state, workload, job)

    def record_end(self, job: Job) -> None:
        if job.state == "finished" and job.slots and (workload := find_workload(self._state, job)):
            record_attempt(self._state, workload, job)

    def record_update(self, job: Job) -> None:
        """Set the lift time of `job` again, after a change of its deadline."""
        if job.id in self._limited_jobs and job.slowdown:
            finish_time = self._finish_times.get(job.id, math.inf)
            self._set_timer(job, self._compute_times(job, job.slowdown.min_speed, finish_time)[0])

    def apply_action(self, action: SetGpuLimit) -> None:
        job = action.job
        if job.state != "running":
            return
        if action.limit is None:
            self._lift_limit(job, DEFAULT_REASON)
        elif not self._set_limit(action, is_new_attempt=False):
            self._planner.record_limit_change(self._context.now, job)

    def get_next_wake(self) -> float:
        if not self._limited_jobs:
            return math.inf
        timers = self._timers
        while timers and self._lift_times.get(timers[0][1]) != timers[0][0]:
            heapq.heappop(timers)
        if any(job not in self._checked_jobs for job in self._list_waiting_jobs()):
            return self._context.now
        return timers[0][0] if timers else math.inf

    def lift_due_limits(self) -> None:
        if not self._limited_jobs:
            return
        if self._planner.fault or not self._state.switches.deferring:
            for job in list(self._limited_jobs.values()):
                self._lift_limit(job, "The planner has failed or is switched off, so jobs run at full speed.")
        if self._nodes_version != self._state.nodes_version:  # a node may have a new maintenance window
            self._nodes_version = self._state.nodes_version
            for job in self._limited_jobs.values():
                self.record_update(job)
        checked_jobs, self._checked_jobs = self._checked_jobs, self._list_waiting_jobs()
        if new_jobs := [job for job in self._checked_jobs if job not in checked_jobs]:
            for job in list(self._limited_jobs.values()):
                if other := _find_delayed_job(job, job.id not in self._unplanned_jobs, new_jobs):
                    self._lift_limit(job, f"{other.id} waits for a GPU, so it runs at full speed.")
        while self._timers and self._timers[0][0] <= self._context.now:
            time, job_id = heapq.heappop(self._timers)
            if self._lift_times.get(job_id) == time:
                self._lift_limit(self._limited_jobs[job_id], TIME_REASON)

    def free_capacity(self, waiting_job: Job, latest_start: float) -> bool:
        """Lift each limit that keeps a job running past `latest_start` in the regions of `waiting_job`.

        Return whether there was any.
        """
        now, regions, is_lifted = self._context.now, waiting_job.regions, False
        for job in list(self._limited_jobs.values()) if latest_start > now else ():
            is_in_region = regions is None or job.region in regions
            if is_in_region and job.slowdown and job.slowdown.max_end_time > latest_start:
                allowance = compute_allowance(self._state, self._context.settings.planner, now, job)
                if now + allowance.work_seconds <= latest_start:
                    self._lift_limit(job, f"{waiting_job.id} needs its GPUs to meet a deadline.")
                    is_lifted = True
        return is_lifted

    def _set_limit(self, action: SetGpuLimit, is_new_attempt: bool) -> bool:
        now, job, limit = self._context.now, action.job, action.limit
        assert limit
        lift_time, max_end_time = self._compute_times(job, limit.min_speed, action.finish_time)
        if lift_time < now + MIN_LIMIT_SECONDS:
            return False
        if _find_delayed_job(job, action.is_planned, self._list_waiting_jobs(include_flexible=not action.is_planned)):
            return False
        gpu_limits = self._accounting.gpu_limits
        is_allowed = limit.speed >= compute_min_speed(job, now) and gpu_limits.is_speed_allowed(now, job, limit.speed)
        if not (is_allowed and self._deadlines.move_end(job, max_end_time)):
            return False
        reason = _describe_limit(limit)
        decision = gpu_limits.request_limit(now, job, limit.watts, limit.speed, limit.draw_ratio, reason)
        error_seconds = self._close_slowdown(job, now).error_seconds
        slowdown = Slowdown(now, error_seconds, limit.speed - limit.min_speed, limit.min_speed, max_end_time)
        self._state.update_job(job, slowdown=slowdown)
        self._forget_job(job.id)
        self._limited_jobs[job.id], self._finish_times[job.id] = job, action.finish_time
        if not action.is_planned:
            self._unplanned_jobs[job.id] = job
        self._set_timer(job, lift_time)
        if not is_new_attempt:
            self._planner.record_limit_change(now, job)
            if decision:
                self._output.emit_decision(decision)
        return True

    def _lift_limit(self, job: Job, reason: str) -> None:
        now = self._context.now
        self._forget_job(job.id)
        if job.state == "running" and get_planned_watts(job):
            if decision := self._accounting.gpu_limits.request_limit(now, job, None, 1.0, 1.0, reason):
                self._output.emit_decision(decision)
            slowdown = self._close_slowdown(job, now)
            allowance = compute_allowance(self._state, self._context.settings.planner, now, job)
            self._state.update_job(job, slowdown=slowdown)
            self._deadlines.move_end(job, now + max(allowance.work_seconds, MINUTE))
            self._planner.record_limit_change(now, job)

    def _compute_times(self, job: Job, min_speed: float, finish_time: float) -> tuple[float, float]:
        """Return the time at which a limit of `min_speed` must be lifted, and the latest end of `job` under it.

        A job that has an end time and exceeds its runtime bound also needs full speed, since its work is unknown.
        """
        now = self._context.now
        allowance = compute_allowance(self._state, self._context.settings.planner, now, job, finish_time)
        max_end_time = now + max(allowance.work_seconds, 0.0) / min_speed
        if allowance.end_time == math.inf:
            return math.inf, max_end_time
        lift_time = now + allowance.get_slack_seconds(now) / max(1 - min_speed, 1e-3)
        return min(lift_time, max_end_time + MINUTE), min(max_end_time, allowance.end_time)

    def _list_waiting_jobs(self, include_flexible: bool = False) -> list[Job]:
        """Return the first job of each class that waits for a GPU. Flexible ones affect only unplanned limits."""
        classes = islice(self._waiting_jobs.queue.equivalence_classes, MAX_CHECKED_CLASSES)
        include_flexible |= bool(self._unplanned_jobs)
        return [
            job
            for job_class in classes
            if (job := job_class.entries[0].job).code == "capacity"
            and (job.spec.gpu or job.spec.gpu_memory)
            and (include_flexible or not job.is_flexible)
        ]

    def _close_slowdown(self, job: Job, time: float) -> Slowdown:
        return Slowdown(time, job.slowdown.get_error_seconds(time) if job.slowdown else 0.0)

    def _set_timer(self, job: Job, lift_time: float) -> None:
        if len(self._timers) > 2 * len(self._lift_times) + 1_000:
            self._timers = sorted((time, job_id) for job_id, time in self._lift_times.items())
        self._lift_times[job.id] = lift_time
        heapq.heappush(self._timers, (lift_time, job.id))

    def _forget_job(self, job_id: str) -> None:
        if self._limited_jobs.pop(job_id, None):
            self._unplanned_jobs.pop(job_id, None)
            self._finish_times.pop(job_id, None)
            self._lift_times.pop(job_id, None)


def _find_delayed_job(job: Job, is_planned: bool, waiting_jobs: list[Job]) -> Job | None:
    """Return one of `waiting_jobs` that a longer run of `job` may delay, unless the plan covers both."""
    for other in waiting_jobs:
        if not (is_planned and other.is_flexible) and (other.regions is None or job.region in other.regions):
            return other
    return None


def _describe_limit(limit: PlannedLimit) -> str:
    saving, delay = 1 - limit.draw_ratio / limit.speed, 1 / limit.speed - 1
    if saving < 0.005:
        return f"Its GPUs are limited to {limit.watts:g} W, to measure whether that saves energy."
    effect = f"{saving:.0%} less energy and {delay:.0%} more time"
    return f"Its GPUs are limited to {limit.watts:g} W, for an estimated {effect}."
