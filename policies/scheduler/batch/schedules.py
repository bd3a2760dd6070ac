"""Submits one job for each period of each schedule.

A job and the schedule's `next_start_time` are written in the same journal entry, so no restart repeats or drops a
period. After an outage, the periods that were missed are handled in order, under the schedule's overlap rule.
"""

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from policies.contract.convert import suggest_closest_match
from policies.contract.cron import find_recent_period_start, iterate_period_starts
from policies.contract.events import ScheduleDeleted, ScheduleUpdated
from policies.contract.parse import build_period_submit
from policies.contract.values import format_time
from policies.scheduler.admission import AdmissionControl, AdmissionRejection
from policies.scheduler.context import CycleContext
from policies.scheduler.job_events import JobEventHandler
from policies.scheduler.output import RoundOutput
from policies.scheduler.transitions import JobTransitions
from policies.scheduler.work_budget import EVENT_WORK
from policies.settings.queue_validation import is_within_queue
from policies.state.batch_records import Schedule
from policies.state.event_order import get_order_time
from policies.state.pool import RETENTION_SECONDS, PoolState

MAX_SCHEDULES = 1_000
MAX_DUE_PERIODS = 100  # for each schedule; older periods are skipped
PERMANENT_REJECTION_CODES = frozenset({"queue", "tier", "quota", "latency"})
PERIOD_WORK = 10 * EVENT_WORK


@dataclass(eq=False)
class ScheduleRunner:
    _context: CycleContext
    _state: PoolState
    _output: RoundOutput
    _transitions: JobTransitions
    _admission: AdmissionControl
    _job_events: JobEventHandler

    def __post_init__(self) -> None:
        self.max_period_start = math.inf  # a simulation handles no period that starts later
        self._timers: list[tuple[float, str]] = []  # a heap, with stale entries
        for name in self._state.schedules:
            self._add_timer(name)

    def get_next_wake(self) -> float:
        if self._transitions.ended_schedule_names:
            return self._context.now
        return self._timers[0][0] if self._timers and self._timers[0][0] <= self.max_period_start else math.inf

    def apply_event(self, event: ScheduleUpdated | ScheduleDeleted) -> str | None:
        """Apply `event`, or return the reason for refusing it."""
        state, name, now = self._state, event.schedule, self._context.now
        previous = state.schedules.get(name) or Schedule(None, 0.0)
        for spec in (previous.spec, event if isinstance(event, ScheduleUpdated) else None):
            if spec and event.within_queue and not is_within_queue(spec.queue, event.within_queue):
                return f"schedule {name} is not in queue {event.within_queue}, to which this topic is bound"
        if (time := get_order_time(event.time, previous.change_time, now)) is None:
            return None
        if isinstance(event, ScheduleDeleted) and name not in state.schedules:
            names = [other for other, schedule in state.schedules.items() if schedule.spec]
            return f"pool {event.pool} has no schedule {name}{suggest_closest_match(name, names)}"
        if isinstance(event, ScheduleDeleted):
            state.put_schedule(name, replace(previous, spec=None, change_time=time, next_start_time=None))
            return None
        if previous.spec is None and self._count_schedules() >= MAX_SCHEDULES:
            return f"pool {event.pool} already has its limit of {MAX_SCHEDULES} schedules"
        rejection = self._admission.find_rejection(self._admission.build_job(build_period_submit(event, now)))
        if rejection and rejection.code in PERMANENT_REJECTION_CODES:
            return f"every job of schedule {name} would be rejected: {rejection.reason}"
        start_time = previous.next_start_time
        if previous.spec is None or (previous.spec.cron, previous.spec.time_zone) != (event.cron, event.time_zone):
            # A period that starts at the event's own time is included.
            after_time = max(min(event.time, now) - 0.001, previous.last_start_time or -math.inf)
            start_time = next(iterate_period_starts(event, after_time), None)
        state.put_schedule(name, replace(previous, spec=event, change_time=time, next_start_time=start_time))
        if previous.spec is None or (start_time, event.overlap) != (previous.next_start_time, previous.spec.overlap):
            self._add_timer(name)
        return None

    def submit_due_jobs(self) -> Iterator[None]:
        """Handle each period that has started. Yield whenever the work budget is exhausted."""
        context, timers, ended_names = self._context, self._timers, self._transitions.ended_schedule_names
        while ended_names:
            self._add_timer(ended_names.popitem()[0], only_if_due=True)
        while timers and timers[0][0] <= min(context.now, self.max_period_start):
            start_time, name = heapq.heappop(timers)
            schedule = self._state.schedules.get(name)
            if schedule and schedule.spec and schedule.next_start_time == start_time:
                context.budget.spent += PERIOD_WORK
                self._start_period(schedule, schedule.spec, start_time)
            if context.budget.is_exhausted:
                yield

    def _start_period(self, schedule: Schedule, spec: ScheduleUpdated, start_time: float) -> None:
        """Submit or reject the job for the period at `start_time`, unless it must wait for the previous job."""
        now, previous_job = self._context.now, self._state.jobs.get(schedule.last_job or "")
        is_overlapping = previous_job is not None and previous_job.end_time is None
        if is_overlapping and spec.overlap == "wait":
            return  # `ended_schedule_names` restarts the timer
        next_time, rejection = next(iterate_period_starts(spec, start_time), None), None
        if next_time is not None and next_time <= now:
            oldest_time = find_recent_period_start(spec, now, 1 if spec.overlap == "skip" else MAX_DUE_PERIODS)
            if oldest_time > start_time:
                next_time = oldest_time
                reason = f"The periods from {format_time(start_time)} until {format_time(next_time)} were missed."
                rejection = AdmissionRejection("overlap", f"{reason} They are skipped in favour of later ones.")
        if rejection is None and is_overlapping and spec.overlap == "skip":
            rejection = AdmissionRejection("overlap", f"It is skipped, since {schedule.last_job} has not ended.")
        submit = replace(build_period_submit(spec, start_time), time=now)
        if refusal := self._job_events.submit_period(submit, spec.schedule, rejection):
            self._output.result.refused_events.append((spec, refusal))
        is_unfinished = (job := self._state.jobs.get(submit.job)) is not None and job.end_time is None
        last_job = submit.job if is_unfinished and job and job.schedule == spec.schedule else schedule.last_job
        schedule = replace(schedule, next_start_time=next_time, last_start_time=start_time, last_job=last_job)
        self._state.put_schedule(spec.schedule, schedule)
        self._add_timer(spec.schedule)

    def _add_timer(self, name: str, only_if_due: bool = False) -> None:
        schedule = self._state.schedules.get(name)
        start_time = schedule.next_start_time if schedule else None
        if start_time is not None and not (only_if_due and start_time > self._context.now):
            heapq.heappush(self._timers, (start_time, name))

    def _count_schedules(self) -> int:
        """Remove the expired tombstones, and return the number of schedules."""
        state, expiry_time = self._state, self._context.now - RETENTION_SECONDS
        is_oversized = len(state.schedules) >= 2 * MAX_SCHEDULES
        for name, schedule in list(state.schedules.items()):
            if schedule.spec is None and (is_oversized or schedule.change_time < expiry_time):
                state.put_schedule(name, None)
        return sum(schedule.spec is not None for schedule in state.schedules.values())
