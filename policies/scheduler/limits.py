"""Enforces queue limits and licence counts, and reserves quota for the first job that each one blocks."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from policies.accounting.actions import PlacementDenial
from policies.contract.values import MINUTE
from policies.placement.kernels import Ints
from policies.placement.placer import NodePlacer
from policies.queueing.order import get_max_remaining_runtime
from policies.queueing.pending_jobs import PendingEntry, PendingJobs
from policies.queueing.queues import RESOURCES, Amounts, FairShareQueue, QueueTree
from policies.scheduler.charges import QuotaCharges
from policies.scheduler.context import CycleContext
from policies.scheduler.reasons import describe_exceeded_limit
from policies.state.pool import PoolState
from policies.state.records import Job

WINDOW_TTL_SECONDS = 5 * MINUTE  # an early exit only makes a window earlier, so a cached one stays safe
ATTEMPTS_PER_WORK_UNIT = 10
QuotaKey = tuple[FairShareQueue, int] | str  # a queue's limit on one resource, or a licence


class QuotaRequest(NamedTuple):
    key: QuotaKey
    amount: float
    remaining: float
    limit: float


class QuotaWindow(NamedTuple):
    """The time at which a quota can admit the job that it is reserved for, and the amount that is then spare."""

    job: Job
    start_time: float
    spare_amount: float
    computed_time: float


@dataclass(eq=False)
class QuotaLimits:
    _context: CycleContext
    _state: PoolState
    _queues: QueueTree
    _pending_queue: PendingJobs
    _placer: NodePlacer
    _charges: QuotaCharges

    def __post_init__(self) -> None:
        self._reservations: dict[QuotaKey, tuple[PendingEntry, QuotaRequest]] = {}
        self._windows: dict[QuotaKey, QuotaWindow] = {}
        self._keys_by_scope = defaultdict[FairShareQueue | None, set[QuotaKey]](set)  # None for licences
        self._released_keys: list[QuotaKey] = []  # at the start of the latest pass

    def start_pass(self, changed_scopes: Iterable[FairShareQueue]) -> None:
        """Release the reservations of licences and of the limits in `changed_scopes`, for this pass to renew."""
        if self._reservations or self._windows:
            for key in self._released_keys:
                if key not in self._reservations:
                    self._windows.pop(key, None)
            self._released_keys = [
                key for scope in (None, *changed_scopes) for key in self._keys_by_scope.pop(scope, ())
            ]
            for key in self._released_keys:
                del self._reservations[key]

    def check_charge(self, entry: PendingEntry, charge: Amounts) -> PlacementDenial | None:
        """Return a denial if `charge` exceeds a limit, or uses quota reserved for a job that precedes `entry`."""
        if exceeded := self._queues.find_exceeded_limit(entry.equivalence_class.queue, charge):
            return PlacementDenial("quota", describe_exceeded_limit(*exceeded, charge))
        for request in self._iterate_requests(entry, charge):
            if request.amount > request.remaining:
                in_use = f"{request.limit - request.remaining:g} of the {request.limit:g} are in use"
                return PlacementDenial("quota", f"It needs {request.amount:g} of {request.key}, and {in_use}.")
            if (window := self._find_overlapped_window(entry, request)) and request.amount > window.spare_amount:
                quota = request.key if isinstance(request.key, str) else f"queue {entry.job.spec.queue}'s limit"
                return PlacementDenial(
                    "quota", f"The remainder of {quota} is reserved for {window.job.id}.", window.start_time
                )
        return None

    def record_start(self, entry: PendingEntry, charge: Amounts) -> None:
        for request in self._iterate_requests(entry, charge) if self._reservations else ():
            if window := self._find_overlapped_window(entry, request):
                self._windows[request.key] = window._replace(spare_amount=window.spare_amount - request.amount)

    def reserve_quota(self, entry: PendingEntry) -> tuple[float, float] | None:
        """Reserve the quota that blocks `entry`, unless it is reserved for a job that precedes `entry`.

        Return the share of the quota that the job requests and the time at which it is available, or None.
        """
        for request in self._iterate_requests(entry, entry.equivalence_class.amounts):
            holder, _ = self._reservations.get(request.key, (None, None))
            if request.amount <= request.remaining or (holder and not self._pending_queue.is_ahead_of(entry, holder)):
                continue
            if self._placer.can_ever_fit(entry.equivalence_class.request):
                self._reservations[request.key] = entry, request
                self._keys_by_scope[None if isinstance(request.key, str) else request.key[0].limit_scope].add(
                    request.key
                )
                return request.amount / request.limit, self._get_window(request.key).start_time
        return None

    def find_affordable_nodes(self, entry: PendingEntry) -> Ints | None:
        """Return a mask of the nodes on whose GPU model `entry` fits the remaining quota, or None for all nodes."""
        spec, units, job_class = entry.job.spec, self._charges.gpu_units, entry.equivalence_class
        if not (units and spec.gpu):
            return None
        remaining = min(queue.limit[2] - queue.usage[2] for queue in job_class.queue.lineage)
        gpu_millis, models = job_class.request.gpu_millis * spec.replicas, self._placer.node_arrays.model_indexes
        excluded = [index for name, index in models.items() if gpu_millis * units.get(name or "", 1) > remaining + 1e-6]
        return self._placer.filters.exclude_gpu_models(excluded) if excluded else None

    def _iterate_requests(self, entry: PendingEntry, charge: Amounts) -> Iterator[QuotaRequest]:
        spec = entry.job.spec
        for queue in reversed(entry.equivalence_class.queue.lineage):
            for resource in RESOURCES:
                if charge[resource] and (limit := queue.limit[resource]) < math.inf:
                    yield QuotaRequest((queue, resource), charge[resource], limit - queue.usage[resource], limit)
        for name, count in (spec.resources or {}).items():
            if count and (total := self._context.settings.licences.get(name)) is not None:
                yield QuotaRequest(name, count * spec.replicas, total - self._queues.licences_used[name], total)

    def _find_overlapped_window(self, entry: PendingEntry, request: QuotaRequest) -> QuotaWindow | None:
        """Return the window of a job that precedes `entry`, if `entry` would still be running at the window's start."""
        holder, _ = self._reservations.get(request.key, (entry, request))
        if holder is entry or holder.job.state != "waiting" or self._pending_queue.is_ahead_of(entry, holder):
            return None
        window = self._get_window(request.key)
        return window if window.start_time < self._context.now + entry.runtime else None

    def _get_window(self, key: QuotaKey) -> QuotaWindow:
        (entry, request), now, window = self._reservations[key], self._context.now, self._windows.get(key)
        if (
            window
            and window.job is entry.job
            and now < min(window.start_time, window.computed_time + WINDOW_TTL_SECONDS)
        ):
            return window
        start_time, spare_amount = now, request.remaining - request.amount
        for end_time, amount in sorted(self._iterate_releases(key)):
            if spare_amount >= 0 and end_time > start_time:
                break
            start_time, spare_amount = max(end_time, now + 1), spare_amount + amount
        window = self._windows[key] = QuotaWindow(entry.job, start_time, spare_amount, now)
        return window

    def _iterate_releases(self, key: QuotaKey) -> Iterator[tuple[float, float]]:
        """Yield the latest end time and the charged amount of each attempt that uses the quota `key`."""
        jobs = self._charges.jobs_by_quota[key if isinstance(key, str) else key[0]].values()
        self._context.budget.spent += len(jobs) // ATTEMPTS_PER_WORK_UNIT
        for job in jobs:
            spec = job.spec
            amount = (
                (spec.resources or {}).get(key, 0) * spec.replicas if isinstance(key, str) else job.quota_charge[key[1]]
            )
            if amount:
                runtime = get_max_remaining_runtime(job, self._context.scheduling.assumed_runtime)
                yield job.placement_time + runtime, amount
