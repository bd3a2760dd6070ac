"""The difference in allocated capacity between the actual schedule and the baseline schedule.

Without it, ten deferred jobs would each claim the same idle GPU as the moment at which they could have started.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from policies.contract.values import convert_to_millis
from policies.queueing.queues import Amounts
from policies.state.pool import PoolState
from policies.state.records import Job

NO_AMOUNTS = (0, 0, 0)


class _BaselineAllocation(NamedTuple):
    region: str
    queue: str
    amounts: Amounts


def compute_amounts(job: Job) -> Amounts:
    """Return millicores, bytes and thousandths of a GPU over all replicas. A bronze job requests no cores."""
    spec = job.spec
    cpu = 0 if spec.tier == "bronze" else convert_to_millis(spec.cpu)
    return cpu * spec.replicas, spec.memory * spec.replicas, convert_to_millis(spec.gpu) * spec.replicas


class BaselineUsage:
    """Tracks only jobs with a `baseline_region`. Every other job has the same usage in both schedules."""

    def __init__(self, state: PoolState) -> None:
        self._state = state
        self._region_excess: defaultdict[str, list[float]] = defaultdict(lambda: [0, 0, 0])
        self._queue_excess: defaultdict[str, list[float]] = defaultdict(lambda: [0, 0, 0])
        self._baseline_allocations: dict[str, _BaselineAllocation] = {}
        self._actual_allocations: dict[str, _BaselineAllocation] = {}
        self._end_times: list[tuple[float, str]] = []
        self.placed_away_from_home: list[Job] = []  # the scheduler's baseline tracker consumes this list
        for job in state.jobs.values():
            if job.end_time is None and job.account and job.account.baseline_region is not None:
                self.add_baseline_run(job)

    @property
    def is_empty(self) -> bool:
        return not (self._baseline_allocations or self._actual_allocations)

    def get_region_excess(self, region: str) -> Amounts | list[float]:
        """Return the baseline's usage in `region` minus the actual usage."""
        return self._region_excess.get(region, NO_AMOUNTS)

    def get_queue_excess(self, queue: str) -> Amounts | list[float]:
        """Return the baseline's usage minus the actual usage, for `queue` and its descendants."""
        return self._queue_excess.get(queue, NO_AMOUNTS)

    def add_baseline_run(self, job: Job) -> None:
        """Count `job` in its `baseline_region` until its `baseline_end_time`."""
        account = job.account
        assert account
        assert account.baseline_region is not None
        self._add_allocation(self._baseline_allocations, job, account.baseline_region, 1)
        if account.baseline_end_time < math.inf:
            heapq.heappush(self._end_times, (account.baseline_end_time, job.id))
        if job.state != "waiting":
            self._add_allocation(self._actual_allocations, job, job.region, -1)

    def record_start(self, job: Job) -> None:
        if job.account and job.account.baseline_region is not None:
            self._add_allocation(self._actual_allocations, job, job.region, -1)
        elif job.spec.home not in (None, job.region):
            self.placed_away_from_home.append(job)

    def record_stop(self, job: Job) -> None:
        self._remove_allocation(self._actual_allocations, job.id, -1)

    def remove_baseline_run(self, job: Job) -> None:
        self._remove_allocation(self._baseline_allocations, job.id, 1)

    def expire_baseline_runs(self, now: float) -> Iterator[float]:
        """Remove the runs that end before or at `now`. Yield each distinct end time once its runs are removed."""
        end_times = self._end_times
        while end_times and (end_time := end_times[0][0]) <= now:
            while end_times and end_times[0][0] == end_time:
                job = self._state.jobs.get(heapq.heappop(end_times)[1])
                if job and job.account and job.account.baseline_end_time == end_time:
                    self.remove_baseline_run(job)
            yield end_time

    def _add_allocation(self, allocations: dict[str, _BaselineAllocation], job: Job, region: str, sign: int) -> None:
        self._remove_allocation(allocations, job.id, sign)
        allocation = allocations[job.id] = _BaselineAllocation(region, job.spec.queue, compute_amounts(job))
        self._update_excess(allocation, sign)

    def _remove_allocation(self, allocations: dict[str, _BaselineAllocation], job_id: str, sign: int) -> None:
        if allocation := allocations.pop(job_id, None):
            self._update_excess(allocation, -sign)

    def _update_excess(self, allocation: _BaselineAllocation, sign: int) -> None:
        totals, path = [self._region_excess[allocation.region]], allocation.queue
        while path:
            totals.append(self._queue_excess[path])
            path = path.rpartition("/")[0]
        cpu, memory, gpu = allocation.amounts
        for total in totals:
            total[0] += sign * cpu
            total[1] += sign * memory
            total[2] += sign * gpu
