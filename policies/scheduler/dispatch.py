"""Starts queued jobs in order. The first that does not fit gets a reservation, and later jobs backfill around it."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from policies.accounting.actions import PlacementDenial
from policies.contract.values import DAY, HOUR, MINUTE, format_duration
from policies.placement import kernels as k
from policies.placement.placer import NodePlacer
from policies.queueing.class_index import BLOCKED, INFEASIBLE, READY
from policies.queueing.order import NORMAL, URGENCY_COUNT
from policies.queueing.pending_jobs import PendingEntry
from policies.queueing.queues import QueueTree
from policies.scheduler.context import CycleContext
from policies.scheduler.deadlines import DeadlineProtection
from policies.scheduler.denials import PlacementDenials
from policies.scheduler.limits import QuotaLimits
from policies.scheduler.output import RoundOutput
from policies.scheduler.preemption import Preemptor
from policies.scheduler.reasons import PlacementReasons
from policies.scheduler.reservations import UNCONSTRAINED, BackfillReservations, PlacementConstraints
from policies.scheduler.transitions import JobTransitions
from policies.scheduler.validator import PlacementValidator
from policies.scheduler.waiting_jobs import WaitingJobs
from policies.scheduler.work_budget import COMPILED_ROWS_PER_UNIT, SEARCH_WORK
from policies.state.pool import PoolState

MAX_RESERVATION_TRIES = 32  # per pass
LIMIT_CHECK_WORK = 5
MIN_DEFRAGMENT_WAIT_SECONDS = 15 * MINUTE  # a shorter wait does not justify migrations
# While short jobs are frequent, a new long job may not use the last `spare` share of the pool.
SHORT_JOB_SECONDS = HOUR
MIN_SHORT_STARTS_PER_DAY = 10
MAX_SPARE_WAIT_SECONDS = 3 * HOUR


@dataclass(eq=False)
class Dispatcher:
    _context: CycleContext
    _state: PoolState
    _output: RoundOutput
    _transitions: JobTransitions
    _waiting_jobs: WaitingJobs
    _placer: NodePlacer
    _queues: QueueTree
    _limits: QuotaLimits
    _reservations: BackfillReservations
    _preemptor: Preemptor
    _deadlines: DeadlineProtection
    _validator: PlacementValidator
    _reasons: PlacementReasons

    def __post_init__(self) -> None:
        self.denials = PlacementDenials(self._waiting_jobs.queue, self._placer.node_arrays)
        self._queue, self._node_arrays = self._waiting_jobs.queue, self._placer.node_arrays
        self._short_start_times = [deque[float](maxlen=MIN_SHORT_STARTS_PER_DAY) for _ in ("cpu", "gpu")]
        self._remaining_tries, self._nodes_version = 0, self._node_arrays.version

    def run_pass(self) -> Iterator[None]:
        """Make one pass over the queue. Yield between jobs whenever the work budget is exhausted."""
        queue, queues, arrays, reservations = self._queue, self._queues, self._node_arrays, self._reservations
        budget = self._context.budget
        if queues.has_limits:
            queues.refresh_tables(arrays.capacity)
        changed_scopes = queues.pop_changed_scopes()
        self.denials.start_pass(changed_scopes)
        self._limits.start_pass(changed_scopes)
        if arrays.changed_tenants:
            queue.update_tenants(arrays.pop_changed_tenants())
        for job in self._preemptor.resolve_claims():
            reservations.release_all()
            self._try_start(queue.entries[job.id], has_priority=True)
            if budget.is_exhausted:
                yield
        if not (queue.entries or reservations.active):
            return
        queues.refresh_tables(arrays.capacity)
        pinned_entries, self._remaining_tries = reservations.start_pass(), MAX_RESERVATION_TRIES
        if (freed_nodes := arrays.pop_freed_nodes()) is None or self._nodes_version != arrays.version:
            self._nodes_version = arrays.version
            queue.unblock_classes()
        elif freed_nodes:
            queue.unblock_nodes(freed_nodes, self._placer.filters.get_static_limits)
        for entry in pinned_entries:
            self._start_or_reserve(entry, has_priority=True)
        if changed_scopes and self._context.features.reserves_capacity:
            for entry in queue.list_first_over_limit(changed_scopes):
                self._handle_exceeded_limit(entry)
                budget.spent += LIMIT_CHECK_WORK
                if budget.is_exhausted:
                    yield
        while queue.entries:
            budget.spent += 1 + queue.tree_count // COMPILED_ROWS_PER_UNIT
            if budget.spent >= budget.limit:
                yield
            queues.refresh_tables(arrays.capacity)
            first = queue.select_next_entry(BLOCKED if self._remaining_tries and not reservations.is_full else READY)
            if first is None or not self._start_or_reserve(first, False):
                return

    def _start_or_reserve(self, entry: PendingEntry, has_priority: bool) -> bool:
        """Start `entry`, or try to reserve capacity for it. Return whether subsequent jobs may still start."""
        queue = self._queue
        if not queue.is_blocked(entry) and self._try_start(entry, has_priority):
            return True
        if queue.entries.get(entry.job.spec.job) is not entry or not queue.is_blocked(entry):
            return True
        if not self._remaining_tries or self._reservations.is_full:
            return True
        self._remaining_tries -= 1
        self._context.budget.spent += SEARCH_WORK + 10 * len(self._node_arrays.runs) // COMPILED_ROWS_PER_UNIT
        return self._try_reserve(entry)

    def _try_start(self, entry: PendingEntry, has_priority: bool) -> bool:
        """Return whether `entry` started. If not, its class is blocked or skipped, or the job is preempting.

        `has_priority` exempts a pinned job, or one whose victims have stopped, from the spare-capacity rule.
        """
        now, queue, job, reservations = self._context.now, self._queue, entry.job, self._reservations.active
        constraints = self._reservations.get_constraints(entry) if reservations else UNCONSTRAINED
        denial = self._check_spare_capacity(entry) if entry.runtime > SHORT_JOB_SECONDS and not has_priority else None
        result = denial or self._deadlines.find_placement(entry, constraints)
        if result is None or isinstance(result, PlacementDenial):
            self._handle_unplaced_job(entry, result, constraints)
            return False
        placement, charge = result
        if violation := self._validator.admit_placement(now, job, placement.region, placement.allocation.slots):
            self._placer.release_placement(placement)
            self._output.degraded_modes["check"] = f"the validator refused to place {job.id}: {violation}"
            denial = PlacementDenial("check", f"The validator refused its placement: {violation}.")
            self._handle_unplaced_job(entry, denial, constraints)
            return False
        if self._queues.has_limits or job.spec.resources:
            self._limits.record_start(entry, charge)
        reserved_job = self._reservations.find_backfilled_job(entry) if reservations else None
        reason = self._reasons.describe_placement(job, placement, reserved_job)
        self._transitions.start_job(job, placement, charge, reason)
        if entry.runtime <= SHORT_JOB_SECONDS:
            self._short_start_times[job.spec.gpu > 0].append(now)
        if group := entry.equivalence_class.request.constraints.group:
            queue.unblock_affinity(group)
        if self._node_arrays.changed_tenants:
            queue.update_tenants(self._node_arrays.pop_changed_tenants())
        return True

    def _handle_unplaced_job(
        self, entry: PendingEntry, denial: PlacementDenial | None, constraints: PlacementConstraints
    ) -> None:
        job_class, preemptor = entry.equivalence_class, self._preemptor
        may_preempt = preemptor.may_preempt(job_class) and not self._deadlines.is_blocked(entry.job)
        if may_preempt and (denial is None or denial.code == "quota") and preemptor.preempt_victims(entry):
            self._reservations.release_all()
        elif denial:
            self.denials.add_denial(entry, denial)
            if denial.code == "quota":
                self._reserve_quota(entry)
        else:
            limits, largest_free = self._placer.filters.get_static_limits(job_class.request.constraints), None
            if not may_preempt:
                is_bronze = job_class.request.constraints.tier == "bronze"
                largest_free = k.find_largest_free(self._node_arrays.nodes, limits, is_bronze)
            self._queue.block_class(entry, BLOCKED, constraints.min_runtime_seconds, limits, largest_free)

    def _handle_exceeded_limit(self, entry: PendingEntry) -> None:
        if self._preemptor.may_preempt(entry.equivalence_class) and self._preemptor.preempt_for_quota(entry):
            self._reservations.release_all()
        else:
            self._reserve_quota(entry)

    def _reserve_quota(self, entry: PendingEntry) -> None:
        may_reserve = self._context.features.reserves_capacity and _may_reserve(entry)
        if may_reserve and (share_and_time := self._limits.reserve_quota(entry)):
            self._reservations.pin_if_large(entry.job, *share_and_time)

    def _try_reserve(self, entry: PendingEntry) -> bool:
        """Reserve capacity for `entry`, or defragment for it. Return whether subsequent jobs may still start."""
        features, reservations = self._context.features, self._reservations
        node_mask = reservations.find_reservable_nodes(entry) if _may_reserve(entry) else None
        if node_mask is None:
            self._queue.mark_reservation_tried(entry, include_similar=entry.job.spec.give_up_after != 0)
            return True
        window = reservations.find_window(entry, node_mask)
        if window and not features.backfills:
            return False
        wait_seconds = window.start_time - self._context.now if window else math.inf
        may_defragment = features.ranks_jobs and wait_seconds > MIN_DEFRAGMENT_WAIT_SECONDS
        if may_defragment and not self._deadlines.is_blocked(entry.job) and self._preemptor.defragment_nodes(entry):
            return True
        if window:
            reservations.add_reservation(entry, window, node_mask)
            self._queue.mark_reservation_tried(entry, include_similar=False)
        else:
            reservations.unpin_reservation(entry.job)
            limits = self._placer.filters.get_static_limits(entry.equivalence_class.request.constraints)
            self._queue.block_class(entry, INFEASIBLE, -1.0, limits)
        return True

    def _check_spare_capacity(self, entry: PendingEntry) -> PlacementDenial | None:
        """Return a denial if the long job `entry` would use the spare capacity for short jobs, else None."""
        context, job, request = self._context, entry.job, entry.equivalence_class.request
        end_time = job.submit_time + MAX_SPARE_WAIT_SECONDS
        start_times = self._short_start_times[bool(request.gpu_millis)]
        if not (context.features.ranks_jobs and context.now < end_time and job.runtime_bound):
            return None
        if len(start_times) < MIN_SHORT_STARTS_PER_DAY or context.now - start_times[0] >= DAY:
            return None
        if entry.equivalence_class.level != URGENCY_COUNT + NORMAL or job.priority > 0 or not self._state.live_jobs:
            return None
        if job.deadline is not None or job.max_delay is not None or job.spec.give_up_after is not None:
            return None
        resource, amount = (2, request.gpu_millis) if request.gpu_millis else (0, request.cpu_millis)
        remaining = int(self._node_arrays.sum_free_capacity()[resource]) - amount * request.replicas
        spare_share = context.scheduling.spare * math.sqrt(min(entry.runtime / DAY, 1))
        if not 0 <= remaining < spare_share * self._node_arrays.capacity[resource]:
            return None
        self._waiting_jobs.timers.add_timer(end_time, job, "rank")
        duration = format_duration(MAX_SPARE_WAIT_SECONDS)
        reason = f"The last {spare_share:.0%} of the pool is reserved for short jobs for {duration}."
        return PlacementDenial("capacity", reason, end_time)


def _may_reserve(entry: PendingEntry) -> bool:
    """Return whether `entry` may reserve capacity.

    Headroom is unpredictable, so a bronze job may reserve only if it is urgent or starving.
    """
    spec = entry.job.spec
    if spec.tier == "bronze" and entry.equivalence_class.level % URGENCY_COUNT == NORMAL:
        return False
    return spec.give_up_after != 0 or entry.job.attempt > 0
