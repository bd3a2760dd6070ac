"""Determines the nodes that a job may not start on, because it would not end before their maintenance window."""

import math
from bisect import bisect_left

from policies.contract.values import DAY
from policies.queueing.order import get_max_remaining_runtime
from policies.state.pool import PoolState
from policies.state.records import Job

UNKNOWN_RUNTIME_SECONDS = 7 * DAY  # assumed for a job with no `time_limit` and no stated or predicted runtime
TIMER_RESOLUTION_SECONDS = 0.001


class MaintenanceFilter:
    def __init__(self, state: PoolState) -> None:
        self._state, self._version = state, -1
        self._starts: list[float] = []  # of each node's next window, ascending
        self._names: list[str] = []
        self._prefixes: dict[int, frozenset[str]] = {}  # of `_names` by length; shared, since a set caches its hash

    def find_excluded_nodes(self, job: Job, now: float) -> tuple[frozenset[str], float]:
        """Return the nodes that `job` may not start on at `now`, and the time at which that set next grows."""
        if self._version != self._state.maintenance_version:
            self._version, self._prefixes = self._state.maintenance_version, {}
            nodes = sorted((windows[0].start, name) for name, windows in self._state.maintenance_windows.items())
            self._starts, self._names = [start for start, _ in nodes], [name for _, name in nodes]
        duration = job.spec.time_limit or get_max_remaining_runtime(job, UNKNOWN_RUNTIME_SECONDS)
        count = bisect_left(self._starts, now + duration)
        if count not in self._prefixes:
            self._prefixes[count] = frozenset(self._names[:count])
        next_time = self._starts[count] - duration + TIMER_RESOLUTION_SECONDS if count < len(self._starts) else math.inf
        return self._prefixes[count], next_time
