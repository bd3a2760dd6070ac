"""Prevents a deferral from causing a missed deadline.

Each waiting job that has a start window from the planner holds a reservation: nodes and a time at which it can still
run on time. A job is deferred or paused only while it holds one. Another placement may move a reservation, but not
remove it: the deferred job is then released ahead of its tier, and the other job waits if both do not fit.
"""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Protocol

import numpy as np

from policies.accounting.actions import Pause, PlacementDenial, StartWindow
from policies.accounting.pool_accounting import Accounting
from policies.contract.events import JobSubmitted
from policies.contract.values import HOUR, MINUTE
from policies.placement.capacity_timeline import TimelineRequest, convert_to_milliseconds
from policies.placement.kernels import Ints
from policies.placement.placer import NodePlacer, Placement
from policies.placement.resource_request import ResourceRequestCache
from policies.planner.interface import Hold, PlannerAction, Release
from policies.queueing.order import TIER_LEVELS, get_latest_start_time
from policies.queueing.pending_jobs import PendingEntry
from policies.scheduler.context import CycleContext
from policies.scheduler.deadline_reservations import RESERVATION_WORK, STARVING_ORDER_OFFSET, DeadlineReservations
from policies.scheduler.pause_review import PauseReviewer
from policies.scheduler.placement_search import PlacementSearch, SearchResult
from policies.scheduler.planner_guard import GuardedPlanner
from policies.scheduler.reservations import PlacementConstraints
from policies.scheduler.timeline_requests import PoolTimeline, get_max_duration
from policies.scheduler.waiting_jobs import WaitingJobs
from policies.state.pool import PoolState
from policies.state.records import Job

MIN_STARVATION_SECONDS = 6 * HOUR
MAX_SUCCESSORS = 8  # queued jobs that are tried on the capacity that a pause would free


class SlowedJobs(Protocol):
    """The running jobs that have a GPU power limit."""

    def get_next_wake(self) -> float: ...

    def free_capacity(self, waiting_job: Job, latest_start: float) -> bool: ...


@dataclass(eq=False)
class DeadlineProtection:
    _context: CycleContext
    _state: PoolState
    _waiting_jobs: WaitingJobs
    _placer: NodePlacer
    _requests: ResourceRequestCache
    _search: PlacementSearch
    _accounting: Accounting
    _planner: GuardedPlanner
    _build_timeline: Callable[[list[str]], PoolTimeline]  # takes the names of the extended resources to track

    def __post_init__(self) -> None:
        context, state, planner = self._context, self._state, self._planner
        self._jobs = state.jobs
        self._reservations = DeadlineReservations(context, state, self._waiting_jobs, planner, self._build_timeline)
        self._pauses = PauseReviewer(context, state, self._placer, self._requests, planner, self._reservations)
        self._needs_retry = False
        self.slowdown_controller: SlowedJobs | None = None

    def restore_job(self, job: Job) -> None:
        """Reserve capacity for `job` if it was deferred before a restart, until the planner has planned it again."""
        if job.state == "waiting" and job.is_flexible and (job.plan or job.code in ("carbon", "price")):
            self._reservations.mark_deferred(job, is_for_savings=True)
            duration = get_max_duration(self._context.settings, job, job.attempt)
            self._reservations.reserve_window(job, StartWindow(get_latest_start_time(job), duration))

    def update_timeline(self) -> Iterator[None]:
        """Update the timeline. Call it before `review_actions`.

        It spans rounds, since a new power limit can displace every reservation.
        """
        budget = self._context.budget
        for _ in self._reservations.apply_changes() if self._reservations.pool else ():
            budget.spent += RESERVATION_WORK
            if budget.is_exhausted:
                yield

    def review_actions(self, actions: Iterable[PlannerAction]) -> list[PlannerAction]:
        """Return the `actions` to apply.

        Without a reservation, a `Hold` becomes a `Release` and a `Pause` is dropped.
        """
        self._needs_retry = False
        if self._reservations.pool:
            self._reservations.release_due_jobs()
        reviewed: list[PlannerAction] = []
        pauses = []
        for action in actions:
            if isinstance(action, Pause) and action.window and action.job.state == "running":
                pauses.append(action)
            elif isinstance(action, Hold | Release) and action.window and self._waiting_jobs.is_planned(action.job):
                reviewed.append(self._review_waiting_job(action, action.window))
            else:
                reviewed.append(action)
        if pauses:
            successors = [action.job for action in reviewed if isinstance(action, Release)][:MAX_SUCCESSORS]
            classes = self._waiting_jobs.queue.equivalence_classes
            first_classes = heapq.nsmallest(MAX_SUCCESSORS, classes, key=lambda job_class: job_class.level)
            successors += (job_class.entries[0].job for job_class in first_classes)
            reviewed += self._pauses.review_pauses(pauses, successors)
        return reviewed

    def find_placement(self, entry: PendingEntry, constraints: PlacementConstraints) -> SearchResult:
        """Like `PlacementSearch.find_placement`, but the placement causes no other job to miss its deadline.

        The caller must start the job of `entry` on the returned placement.
        """
        job, search, reservations = entry.job, self._search, self._reservations
        result = search.find_placement(entry, constraints)
        if reservations.pool is None or result is None or isinstance(result, PlacementDenial):
            is_protected = job.id in reservations.expedited and job.id in reservations.ever_deferred
            if is_protected and job.id not in reservations.deferred_for_savings:
                reservations.ever_deferred.remove(job.id)  # it has waited only for capacity
                self._needs_retry = True
            return result
        if (late_job := self._admit_placement(job, result[0])) is None:
            return result
        self._placer.release_placement(result[0])
        node_mask = self._find_unreserved_nodes(job)
        if node_mask.any():
            node_mask = node_mask * (1 if constraints.node_mask is None else constraints.node_mask)
            alternative = search.find_placement(entry, constraints._replace(node_mask=node_mask))
            if alternative and not isinstance(alternative, PlacementDenial):
                if self._admit_placement(job, alternative[0]) is None:
                    return alternative
                self._placer.release_placement(alternative[0])
        reservation = reservations.sync_timeline().timeline.reservations.get(job.id)
        if reservation and reservation.start_ms <= convert_to_milliseconds(self._context.now):
            result = search.find_placement(entry, constraints)  # its own reservation is due, so it is not denied
            if result and not isinstance(result, PlacementDenial):
                self._admit_placement(job, result[0], is_due=True)
            return result
        self._needs_retry |= late_job.id not in reservations.expedited
        reservations.expedite_job(late_job)
        reservations.blockers[job.id] = late_job.id
        reason = f"The free capacity is reserved for {late_job.id}, which would otherwise miss its deadline."
        return PlacementDenial("capacity", reason)  # the reservation is at the latest start, so its end is no estimate

    def is_blocked(self, job: Job) -> bool:
        """Return whether `job` waits for another job's reservation, in which case preemption cannot start it."""
        return self._reservations.blockers.get(job.id) in self._reservations.windows

    def get_next_wake(self) -> float:
        wake_time = self.slowdown_controller.get_next_wake() if self.slowdown_controller else math.inf
        if self._reservations.pool is None:
            return wake_time
        return (
            self._context.now if self._needs_retry else min(wake_time, self._reservations.get_first_timer_ms() / 1000)
        )

    def move_end(self, job: Job, end_time: float) -> bool:
        """Let the running `job` hold its capacity until `end_time`, unless another job would then miss its deadline."""
        if self._reservations.pool is None:
            return True
        self._context.budget.spent += RESERVATION_WORK
        is_moved = self._reservations.sync_timeline().move_end(job.id, end_time)
        self._reservations.handle_moved_reservations()
        return is_moved

    def _admit_placement(self, job: Job, placement: Placement, is_due: bool = False) -> Job | None:
        """Add `placement` of `job` to the timeline and return None, or return a job that would miss its deadline."""
        pool, slots = self._reservations.sync_timeline(), placement.allocation.slots
        self._context.budget.spent += 2 * RESERVATION_WORK
        request = self._reservations.build_start_request(pool, job, slots)
        if (
            self._reservations.grouped_specs
            and not is_due
            and (other := self._find_affinity_conflict(job.spec, pool, request))
        ):
            return other
        usage = pool.timeline.build_usage(request, pool.timeline.now_ms, slots)
        if job_id := pool.timeline.start_attempt(usage, lambda other_id: is_due or self._may_displace(job, other_id)):
            return self._jobs[job_id]
        pool.track_end_time(usage)
        self._reservations.remove_job(job.id)
        self._reservations.handle_moved_reservations()
        if self._state.job_feed is not None:
            self._state.job_feed[job.id] = job  # the validator may still refuse the placement
        return None

    def _find_unreserved_nodes(self, job: Job) -> Ints:
        """Return 1 for each node whose free capacity `job` can use without moving a reservation."""
        pool = self._reservations.sync_timeline()
        request = self._reservations.build_start_request(pool, job, ())
        unreserved_counts = pool.timeline.count_unreserved_replicas(request)
        free_counts = self._placer.count_replicas(request.resource_request)
        return ((free_counts > 0) & (unreserved_counts >= np.minimum(free_counts, job.spec.replicas))).astype(np.int64)

    def _review_waiting_job(self, action: Hold | Release, window: StartWindow) -> Hold | Release:
        job, reservations = action.job, self._reservations
        if window.latest_start > reservations.windows.get(job.id, window).latest_start + MINUTE:
            reservations.expedited.discard(job.id)  # its deadline was extended
        is_reserved = reservations.reserve_window(job, window)
        if (
            not is_reserved
            and self.slowdown_controller
            and self.slowdown_controller.free_capacity(job, window.latest_start)
        ):
            is_reserved = reservations.reserve_window(job, window)
        if not is_reserved and self._context.now >= _get_deadline_starvation_time(job):
            reservations.starving[job.id] = job
            return Release(job, order=STARVING_ORDER_OFFSET + job.submit_time)
        reservations.starving.pop(job.id, None)
        if isinstance(action, Release):
            return reservations.build_expedited_release(job) if job.id in reservations.expedited else action
        # The affinity group of a job may have ended by its planned start.
        may_wait = not job.spec.affinity and (
            job.id in reservations.ever_deferred or not self._competes_with_starving_job(job)
        )
        if is_reserved and may_wait and job.id not in reservations.expedited:
            reservations.mark_deferred(job, is_for_savings=action.code != "capacity")
            return action
        self._planner.record_override(self._context.now, job)
        return (
            reservations.build_expedited_release(job)
            if job.id in reservations.expedited
            else Release(job, order=self._context.now)
        )

    def _competes_with_starving_job(self, job: Job) -> bool:
        """Return whether deferring `job` would prevent a region from draining for a starving job that fits there."""
        return any(
            (job.regions is None or other.regions is None or not set(job.regions).isdisjoint(other.regions))
            and self._placer.can_ever_fit(self._requests.get_request(other))
            for other in islice(self._reservations.starving.values(), MAX_SUCCESSORS)
            if other.code == "capacity"
        )

    def _may_displace(self, job: Job, other_id: str) -> bool:
        """Return whether `job` may remove the reservation of `other_id`.

        A job that has waited only for capacity can be displaced by a job of a higher tier, and by an older job of the
        same tier that is past its latest start time or its starvation time.
        """
        other = self._jobs[other_id]
        if self._is_over_budget(other):
            return True
        level, other_level = TIER_LEVELS[job.spec.tier], TIER_LEVELS[other.spec.tier]
        if job.id in self._reservations.starving and other_id not in self._reservations.deferred_for_savings:
            return level <= other_level
        if other_id in self._reservations.ever_deferred:
            # On its first try, an inflexible job precedes those submitted after it, as it would without deferral.
            is_first_try = not (job.timeline or job.is_flexible)
            return is_first_try and level <= other_level and self._is_submitted_before(job, other)
        is_overdue = min(get_latest_start_time(job), self._waiting_jobs.get_starvation_time(job)) <= self._context.now
        return level < other_level or (level == other_level and job.submit_time < other.submit_time and is_overdue)

    def _is_submitted_before(self, job: Job, other: Job) -> bool:
        if job.submit_time != other.submit_time:
            return job.submit_time < other.submit_time
        return next(newer for newer in reversed(self._jobs.values()) if newer is job or newer is other) is other

    def _is_over_budget(self, job: Job) -> bool:
        """Return whether a budget blocks `job` until after its latest start time, so its reservation cannot be used."""
        denial = self._accounting.check_admission(self._context.now, job, region="", slots=())
        return denial is not None and (denial.until or 0.0) > get_latest_start_time(job)

    def _find_affinity_conflict(self, spec: JobSubmitted, pool: PoolTimeline, request: TimelineRequest) -> Job | None:
        """Return a deferred job that has anti-affinity with `spec` and a reservation before `request` ends."""
        end_ms, wait_states = pool.timeline.now_ms + request.duration_ms, self._state.wait_states
        for job_id, other in self._reservations.grouped_specs.items() if spec.group or spec.anti_affinity else ():
            usage = pool.timeline.reservations.get(job_id)
            if usage and usage.start_ms < end_ms and job_id != spec.job and wait_states.get(job_id) == "deferred":
                pairs = (spec.anti_affinity, other.group), (other.anti_affinity, spec.group)
                if any(rule and rule.group == group for rule, group in pairs):
                    return self._jobs[job_id]
        return None


def _get_deadline_starvation_time(job: Job) -> float:
    """Return the latest start time of `job` plus its initial slack.

    After that time, jobs with newer deadlines cannot take precedence over `job`.
    """
    latest_start = get_latest_start_time(job)
    return max(latest_start, job.submit_time) + max(latest_start - job.submit_time, MIN_STARVATION_SECONDS)
