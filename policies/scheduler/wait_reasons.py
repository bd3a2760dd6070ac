"""Explains why a queued job has not started, and estimates its start time."""

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from policies.accounting.actions import PlacementDenial
from policies.contract.values import DAY, MINUTE, format_duration, format_time
from policies.placement.headroom import LoadMargins
from policies.placement.placer import NodePlacer
from policies.placement.reservation import find_earliest_window
from policies.placement.resource_request import ResourceRequest
from policies.queueing.order import get_urgency_time
from policies.queueing.pending_jobs import PendingEntry
from policies.queueing.queues import FairShareQueue, QueueTree
from policies.scheduler.charges import QuotaCharges
from policies.scheduler.context import CycleContext
from policies.scheduler.denials import PlacementDenials
from policies.scheduler.reasons import describe_exceeded_limit, describe_request
from policies.scheduler.reservations import BackfillReservations
from policies.scheduler.transitions import JobTransitions
from policies.scheduler.waiting_jobs import WaitingJobs
from policies.state.pool import PoolState
from policies.state.records import Job

BATCH_SIZE = 250  # jobs that are announced between two checks of the work budget
MAX_SEARCHES_PER_BATCH = 8  # further requests reuse the latest start time found
ESTIMATE_GRACE_SECONDS = 30 * MINUTE  # an estimated start is announced again once it is this far in the past
MAX_BACKLOG_RUNTIME_SECONDS = 30 * DAY  # the runtime that a service counts for in the backlog

StartTimeCache = dict[ResourceRequest, float | None]


@dataclass(eq=False)
class WaitReasons:
    _context: CycleContext
    _state: PoolState
    _transitions: JobTransitions
    _waiting_jobs: WaitingJobs
    _placer: NodePlacer
    _margins: LoadMargins
    _queues: QueueTree
    _charges: QuotaCharges
    _reservations: BackfillReservations
    _denials: PlacementDenials

    def __post_init__(self) -> None:
        self._entries = self._waiting_jobs.queue.entries
        self._nodes_version = -1
        self._expiry_heap: list[tuple[float, str]] = []  # the times at which announced estimates expire
        self._expiry_times: dict[str, float] = {}

    def get_next_wake(self) -> float:
        while self._expiry_heap:
            time, job_id = self._expiry_heap[0]
            if self._expiry_times.get(job_id) == time:
                if job_id in self._entries:
                    return time
                del self._expiry_times[job_id]
            heapq.heappop(self._expiry_heap)
        return math.inf

    def have_nodes_changed(self) -> bool:
        return self._nodes_version != self._state.nodes_version

    def refresh_missing_estimates(self) -> None:
        """After a node change, mark for `announce_waits` the queued jobs that have no estimated start time."""
        if self.have_nodes_changed():
            self._nodes_version = self._state.nodes_version
            jobs = (entry.job for entry in self._entries.values())
            self._waiting_jobs.unannounced |= {job.id: job for job in jobs if job.expected_start_time is None}

    def collect_expired_estimates(self) -> None:
        """Mark for `announce_waits` the queued jobs whose estimated start time has expired."""
        now = self._context.now
        while self._expiry_heap and self._expiry_heap[0][0] <= now and self.get_next_wake() <= now:
            job_id = heapq.heappop(self._expiry_heap)[1]
            del self._expiry_times[job_id]
            self._waiting_jobs.unannounced[job_id] = self._entries[job_id].job

    def announce_waits(self) -> Iterator[None]:
        """Call `announce_wait` for each marked job that is still queued.

        Yield whenever the work budget is exhausted.
        """
        budget = self._context.budget
        jobs, self._waiting_jobs.unannounced = list(self._waiting_jobs.unannounced.values()), {}
        for start in range(0, len(jobs), BATCH_SIZE):
            batch, start_times = jobs[start : start + BATCH_SIZE], StartTimeCache()
            if budget.is_exhausted:
                yield
            budget.spent += len(batch)
            for job in batch:
                if entry := self._entries.get(job.spec.job):
                    self._announce_wait(job, entry, start_times)
                elif job.spec.external and job.state == "waiting":
                    code, reason = job.spec.external.describe_wait()
                    self._transitions.announce_wait(job, code, None, reason)

    def explain_wait(self, entry: PendingEntry, start_times: StartTimeCache | None = None) -> PlacementDenial:
        """Return the code, reason and estimated start of `entry`. `start_times` caches searches within a batch."""
        job, job_class, now, reservations = entry.job, entry.equivalence_class, self._context.now, self._reservations
        if not self._state.switches.placing:
            return PlacementDenial("paused", "An operator has paused placement in this pool.")
        if exceeded := self._queues.find_exceeded_limit(job_class.queue, job_class.amounts):
            reason = describe_exceeded_limit(*exceeded, job_class.amounts)
            return PlacementDenial("quota", reason, self._estimate_quota_time(entry, *exceeded))
        if denial := self._denials.get_denial(entry):
            return denial
        request = describe_request(job.spec)
        if reservation := reservations.get_reservation(job.id):
            window = reservation.window
            wait = format_duration(window.start_time - now)
            reason = f"It needs {request}; capacity in {window.region} is reserved for it in {wait}."
            return PlacementDenial("capacity", reason, window.start_time)
        start_time = self._find_start_time(job_class.request, {} if start_times is None else start_times)
        if start_time is None and (denial := _describe_maintenance_wait(self._state, self._placer, job_class.request)):
            return denial
        if job.spec.tier == "bronze" and (start_time is not None or self._margins.summaries):
            reason = f"It is bronze and needs {request}, and no node has that much headroom now."
            return PlacementDenial("headroom", reason, start_time)
        if start_time is None:
            cause = self._describe_infeasibility(job_class.request)
            return PlacementDenial(
                "capacity", f"It needs {request}, and {cause}. It waits for a node that can hold it."
            )
        if start_time <= now and reservations.active:
            holder, window, _ = reservations.active[0]
            cause, start_time = f"the free capacity is reserved for {holder.job.id}", window.start_time
        else:
            cause = "jobs ahead of it go first" if start_time <= now else "no node has that much free capacity"
        start_time = max(start_time, now) + self._waiting_jobs.backlog.get_work_ahead(
            job.id, job_class.level, entry.key
        )
        reason = f"It needs {request}, and {cause}; expect a start in {format_duration(start_time - now)}."
        return PlacementDenial("capacity", reason, start_time)

    def describe_cause(self, entry: PendingEntry) -> str:
        """Return the reason that `entry` has not started, without searching for a start time."""
        job, job_class = entry.job, entry.equivalence_class
        if exceeded := self._queues.find_exceeded_limit(job_class.queue, job_class.amounts):
            return describe_exceeded_limit(*exceeded, job_class.amounts)
        denial = self._denials.get_denial(entry)
        return denial.reason if denial else f"No eligible node could provide {describe_request(job.spec)}."

    def _announce_wait(self, job: Job, entry: PendingEntry, start_times: StartTimeCache) -> None:
        now, job_id, waiting_jobs = self._context.now, job.spec.job, self._waiting_jobs
        work_seconds = self._charges.compute_pool_share(job) * _get_backlog_runtime(entry)
        waiting_jobs.backlog.add_job(job_id, entry.equivalence_class.level, entry.key, work_seconds)
        denial = self.explain_wait(entry, start_times)
        self._transitions.announce_wait(job, denial.code, denial.until, denial.reason)
        start_time = job.expected_start_time
        if start_time is not None and self._expiry_times.get(job_id, -math.inf) < start_time:
            # The interval grows with the wait, which bounds the number of decisions for a long wait.
            grace_seconds = max(ESTIMATE_GRACE_SECONDS + 1, (now - job.submit_time) / 4)
            self._expiry_times[job_id] = expiry_time = max(start_time, now) + grace_seconds
            heapq.heappush(self._expiry_heap, (expiry_time, job_id))
        rerank_times = [time for time in (get_urgency_time(job), waiting_jobs.get_starvation_time(job)) if time > now]
        waiting_jobs.timers.add_timer(min(rerank_times, default=math.inf), job, "rank")

    def _find_start_time(self, request: ResourceRequest, start_times: StartTimeCache) -> float | None:
        if request not in start_times:
            placer = self._placer
            if len(start_times) >= MAX_SEARCHES_PER_BATCH:
                if not placer.can_ever_fit(request):
                    return start_times.setdefault(request, None)
                if times := [time for time in islice(start_times.values(), MAX_SEARCHES_PER_BATCH) if time is not None]:
                    return start_times.setdefault(request, max(times))
            window = find_earliest_window(placer, request, self._context.now) if placer.node_arrays.specs else None
            start_times[request] = window.start_time if window else None
        return start_times[request]

    def _estimate_quota_time(self, entry: PendingEntry, queue: FairShareQueue, resource: int) -> float:
        """Return the time at which `queue` has `resource` quota for `entry`.

        This assumes that its waiting jobs equal `entry` and end at a constant rate.
        """
        waiting_count = queue.unfinished_count - queue.running_count
        batch_count = waiting_count * entry.equivalence_class.amounts[resource] / max(queue.limit[resource], 1)
        return self._context.now + _get_backlog_runtime(entry) * batch_count

    def _describe_infeasibility(self, request: ResourceRequest) -> str:
        if not self._state.schedulable_nodes:
            return "the pool has no schedulable node"
        for rule, passes in self._placer.filters.apply_static_filters(request.constraints):
            if not passes.any():
                return f"no node passes its `{rule}` rule"
        return "no eligible node would have enough capacity, even after running jobs end"


def _get_backlog_runtime(entry: PendingEntry) -> float:
    return min(entry.job.expected_runtime or entry.runtime, MAX_BACKLOG_RUNTIME_SECONDS)


def _describe_maintenance_wait(
    state: PoolState, placer: NodePlacer, request: ResourceRequest
) -> PlacementDenial | None:
    """Return the wait of `request` for the first of its excluded nodes that could hold a replica, or None."""
    if not (names := request.constraints.excluded_nodes & state.maintenance_windows.keys()):
        return None
    constraints = request.constraints._replace(excluded_nodes=frozenset())
    amounts = request.cpu_millis, request.memory_bytes, request.gpu_millis, request.replicas
    counts = placer.count_replicas_when_empty(ResourceRequest(constraints, *amounts, tenant=0))
    indexes = placer.node_arrays.index
    windows = [
        (state.maintenance_windows[name][0], name) for name in names if name in indexes and counts[indexes[name]]
    ]
    if not windows:
        return None
    (start, end), name = min(windows, key=lambda entry: (entry[0].end or math.inf, entry[1]))
    period = f"from {format_time(start)}" + ("" if end is None else f" to {format_time(end)}")
    reason = f"Node {name} has maintenance {period}, and its time_limit or runtime does not end before that."
    return PlacementDenial("capacity", reason, end)
