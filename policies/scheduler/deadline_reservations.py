"""The reservations of waiting flexible jobs: nodes and a time at which each can still run on time.

A job whose reservation becomes due or is removed is expedited: it is released ahead of its tier.
"""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from policies.accounting.actions import StartWindow
from policies.contract.decisions import Slot
from policies.contract.events import JobSubmitted
from policies.contract.values import DAY, MINUTE
from policies.placement.capacity_profiles import MAX_DEVICE_COLUMNS
from policies.placement.capacity_timeline import TimelineRequest, convert_to_milliseconds
from policies.planner.interface import Release
from policies.scheduler.context import CycleContext
from policies.scheduler.planner_guard import GuardedPlanner
from policies.scheduler.timeline_requests import PoolTimeline, get_max_duration
from policies.scheduler.waiting_jobs import WaitingJobs
from policies.state.pool import PoolState
from policies.state.records import Job

START_MARGIN_SECONDS = MINUTE  # before a latest start, for the latency of decisions and stops
# Added to a time, each of these sorts before every planned start.
DEFERRED_ORDER_OFFSET, STARVING_ORDER_OFFSET, EXPEDITED_ORDER_OFFSET = -3e10, -2e10, -1e10
RESERVATION_WORK = 8
IDLE_TIMEOUT_SECONDS = DAY  # the timeline is dropped after this long with no job to protect


@dataclass(eq=False)
class DeadlineReservations:
    """`pool` is None while no job needs protection."""

    _context: CycleContext
    _state: PoolState
    _waiting_jobs: WaitingJobs
    _planner: GuardedPlanner
    _build_timeline: Callable[[list[str]], PoolTimeline]  # takes the names of the extended resources to track

    def __post_init__(self) -> None:
        self._jobs = self._state.jobs
        self._state.job_feed = None
        self.pool: PoolTimeline | None = None
        self.windows: dict[str, StartWindow] = {}
        self.ever_deferred: set[str] = set()  # jobs that the planner has deferred since their last start
        self.deferred_for_savings: set[str] = set()  # those of them that were paused, or waited for carbon or price
        self.expedited: set[str] = set()  # jobs that were released to meet their deadline
        self.grouped_specs: dict[str, JobSubmitted] = {}  # of jobs with `group` or `anti_affinity`
        self.starving: dict[str, Job] = {}  # jobs that are far past their latest start
        self.blockers: dict[str, str] = {}  # for a denied job, the job that it would have made late
        self._device_names: list[str] = []
        self._timers: list[tuple[int, str]] = []  # a heap of the reservations' starts, in milliseconds
        self._last_active_time = self._context.now

    def mark_deferred(self, job: Job, is_for_savings: bool) -> None:
        self.ever_deferred.add(job.spec.job)
        if is_for_savings:
            self.deferred_for_savings.add(job.spec.job)

    def get_first_timer_ms(self) -> float:
        reservations, timers = self.pool.timeline.reservations if self.pool else {}, self._timers
        while timers and not ((usage := reservations.get(timers[0][1])) and usage.start_ms <= timers[0][0]):
            heapq.heappop(timers)
        return timers[0][0] if timers else math.inf

    def reserve_window(self, job: Job, window: StartWindow) -> bool:
        """Reserve capacity for `job` in `window`, unless it has a reservation there. Return whether it then has one."""
        spec = job.spec
        self._context.budget.spent += RESERVATION_WORK
        has_free_columns = len(self._device_names) < MAX_DEVICE_COLUMNS
        if spec.resources and has_free_columns and (names := sorted(spec.resources.keys() - self._device_names)):
            self._device_names, self.pool = [*self._device_names, *names][:MAX_DEVICE_COLUMNS], None
        pool = self.sync_timeline()
        self.windows[spec.job] = window
        if spec.group or spec.anti_affinity:
            self.grouped_specs[spec.job] = spec
        request, usage = self._build_request(pool, job), pool.timeline.reservations.get(spec.job)
        if usage and usage.request.duration_ms >= request.duration_ms and usage.start_ms <= request.latest_start_ms:
            pool.timeline.set_latest_start(spec.job, request.latest_start_ms)
            return True
        is_reserved = pool.timeline.reserve_capacity(request)
        if not is_reserved:
            pool.timeline.changed_job_ids.pop(spec.job, None)
        self.handle_moved_reservations()
        return is_reserved

    def build_start_request(self, pool: PoolTimeline, job: Job, slots: tuple[Slot, ...]) -> TimelineRequest:
        window = StartWindow(self._context.now, get_max_duration(self._context.settings, job, job.attempt))
        return pool.build_request(job, window, slots)

    def sync_timeline(self) -> PoolTimeline:
        if (pool := self.pool) and not self._state.job_feed and pool.is_current():
            return pool
        for _ in self.apply_changes():
            pass
        assert self.pool
        return self.pool

    def apply_changes(self) -> Iterator[None]:
        """Apply the changes to jobs, nodes and limits since the previous call. Yield after each new reservation."""
        state, pool = self._state, self.pool
        if pool is None or pool.is_outdated():
            pool, displaced_ids = self._build_timeline(self._device_names), list(self.windows)
            self.pool, state.job_feed = pool, {}
            for job_id in displaced_ids:
                if (job := self._jobs.get(job_id)) is None or not _is_awaiting_start(job):
                    self.remove_job(job_id)
        else:
            pool.timeline.now_ms = convert_to_milliseconds(self._context.now)
            if changed_jobs := state.job_feed:
                state.job_feed = {}
                self._apply_job_changes(pool, changed_jobs.values())
            displaced_ids = pool.advance_time()
        for job_id in displaced_ids:
            if job_id in self.windows:
                self._renew_reservation(pool, job_id)
                yield
        if displaced_ids:
            self.handle_moved_reservations()

    def release_due_jobs(self) -> None:
        """Move each due reservation to a later time if possible, and otherwise release its job."""
        pool, now = self.sync_timeline(), self._context.now
        while self.get_first_timer_ms() <= pool.timeline.now_ms:
            self._renew_reservation(pool, heapq.heappop(self._timers)[1])
            self.handle_moved_reservations()
        if self.windows:
            self._last_active_time = now
        elif now > self._last_active_time + IDLE_TIMEOUT_SECONDS:
            self.pool = self._state.job_feed = None

    def handle_moved_reservations(self) -> None:
        """Set a timer for each changed reservation, and expedite the jobs whose reservation is due or was removed."""
        assert self.pool
        timeline, now_ms = self.pool.timeline, self.pool.timeline.now_ms
        job_ids, timeline.changed_job_ids = timeline.changed_job_ids, {}
        for job_id in job_ids:
            if usage := timeline.reservations.get(job_id):
                time_ms = now_ms + 1000 * START_MARGIN_SECONDS if usage.start_ms <= now_ms else usage.start_ms
                heapq.heappush(self._timers, (time_ms, job_id))
            if job_id in self.windows and (usage is None or usage.start_ms <= now_ms):
                self.expedite_job(self._jobs[job_id])
        if len(self._timers) > 4 * len(timeline.reservations) + 1_000:
            reservations = timeline.reservations.items()
            self._timers = sorted((max(usage.start_ms, now_ms + 1), job_id) for job_id, usage in reservations)

    def expedite_job(self, job: Job) -> None:
        """Queue `job` at the front of its tier, for all of its regions."""
        if job.id not in self.expedited:
            self.expedited.add(job.id)
            if self._waiting_jobs.accepts_planner_action(job):
                self._waiting_jobs.release_job(self.build_expedited_release(job))
                self._planner.record_override(self._context.now, job)

    def build_expedited_release(self, job: Job) -> Release:
        offset = DEFERRED_ORDER_OFFSET if job.id in self.deferred_for_savings else EXPEDITED_ORDER_OFFSET
        return Release(job, order=offset + self.windows[job.id].latest_start)

    def remove_job(self, job_id: str) -> None:
        if self.windows.pop(job_id, None):
            self.ever_deferred.discard(job_id)
            self.starving.pop(job_id, None)
            self.deferred_for_savings.discard(job_id)
            self.expedited.discard(job_id)
            self.grouped_specs.pop(job_id, None)
            if self.pool:
                self.pool.timeline.cancel_reservation(job_id)

    def _build_request(self, pool: PoolTimeline, job: Job) -> TimelineRequest:
        latest_start, duration = self.windows[job.spec.job]
        latest_start = max(latest_start - START_MARGIN_SECONDS, min(latest_start, self._context.now))
        return pool.build_request(job, StartWindow(latest_start, duration))

    def _apply_job_changes(self, pool: PoolTimeline, jobs: Iterable[Job]) -> None:
        for job in jobs:
            job_id = job.spec.job
            if job.state != "running":
                pool.timeline.remove_attempt(job_id)
            elif job_id not in pool.timeline.attempts:
                pool.add_attempt(job)
            if job.state != "waiting":
                self.blockers.pop(job_id, None)
            if job_id in self.windows and not _is_awaiting_start(job):
                self.remove_job(job_id)

    def _renew_reservation(self, pool: PoolTimeline, job_id: str) -> None:
        pool.timeline.reserve_capacity(self._build_request(pool, self._jobs[job_id]))
        pool.timeline.changed_job_ids[job_id] = None


def _is_awaiting_start(job: Job) -> bool:
    return job.state == "waiting" or (job.state == "stopping" and job.stop_cause in ("paused", "migrated"))
