"""The denials that currently keep queued jobs from starting, although nodes have the capacity."""

import math
from collections.abc import Iterable

from policies.accounting.actions import PlacementDenial
from policies.placement.node_arrays import NodeArrays
from policies.queueing.class_index import SKIPPED
from policies.queueing.pending_jobs import PendingEntry, PendingJobs
from policies.queueing.queues import FairShareQueue


class PlacementDenials:
    def __init__(self, queue: PendingJobs, node_arrays: NodeArrays) -> None:
        self._queue, self._node_arrays = queue, node_arrays
        self._denials: dict[str, PlacementDenial] = {}  # by job id
        self._power_denials: dict[tuple[object, ...], PlacementDenial] = {}  # for the jobs that were not tried

    def __contains__(self, job_id: str) -> bool:
        return job_id in self._denials

    def start_pass(self, changed_scopes: Iterable[FairShareQueue]) -> None:
        """Expire the denials of the previous pass, except those of queue limits that are not in `changed_scopes`."""
        for entry in self._queue.start_pass(changed_scopes):
            self._denials.pop(entry.job.id, None)
        self._power_denials.clear()

    def add_denial(self, entry: PendingEntry, denial: PlacementDenial) -> None:
        """Store `denial`, and skip the class of `entry` and the classes to which `denial` also applies."""
        job, job_class = entry.job, entry.equivalence_class
        self._denials[job.id] = denial
        is_quota_reserved = denial.code == "quota" and denial.until is not None and not job.spec.resources
        self._queue.skip_class(entry, job_class.queue.limit_scope if is_quota_reserved else None)
        if denial.code == "power_limit":
            self._skip_larger_draws(entry, denial)
            reason = f"It would draw at least as much as {job.id}, which a power limit blocks."
            self._power_denials[_get_draw_key(entry)] = PlacementDenial(denial.code, reason, denial.until)

    def get_denial(self, entry: PendingEntry) -> PlacementDenial | None:
        denial = self._denials.get(entry.job.spec.job)
        if denial is None and self._power_denials and entry.equivalence_class.row:
            return self._power_denials.get(_get_draw_key(entry)) if self._queue.get_status(entry) == SKIPPED else None
        return denial

    def _skip_larger_draws(self, entry: PendingEntry, denial: PlacementDenial) -> None:
        request, min_memory_bytes = entry.equivalence_class.request, 0
        min_runtime = math.nextafter(denial.seconds_until_limit, math.inf)
        # In another region, a job with less memory may fit, and a shorter job may end before a limit begins.
        if len(request.constraints.regions or self._node_arrays.region_indexes) > 1:
            min_memory_bytes, min_runtime = request.memory_bytes, max(min_runtime, entry.runtime)
        self._queue.skip_larger_draws(entry, min_memory_bytes, min_runtime)


def _get_draw_key(entry: PendingEntry) -> tuple[object, ...]:
    return entry.equivalence_class.request.static_key, entry.equivalence_class.admission
