"""Timers of live attempts: the end of a `time_limit`, and the end of a stop's grace period."""

import heapq
import math
from collections.abc import Callable, Mapping

from policies.state.records import Job

MIN_COMPACTED_ENTRIES = 1_000


class AttemptTimers:
    """A heap with one timer for each job, at `get_time(job)`. That time may increase, and is infinite once void."""

    def __init__(self, live_jobs: Mapping[str, Job], get_time: Callable[[Job], float]) -> None:
        self._live_jobs, self._get_time = live_jobs, get_time
        self.heap: list[tuple[float, str]] = []

    def add_job(self, job: Job) -> None:
        if len(self.heap) > 2 * len(self._live_jobs) + MIN_COMPACTED_ENTRIES:
            job_ids = {job_id for _, job_id in self.heap if job_id in self._live_jobs}
            self.heap = sorted((self._get_time(self._live_jobs[job_id]), job_id) for job_id in job_ids)
        heapq.heappush(self.heap, (self._get_time(job), job.id))

    def get_first_timer(self) -> tuple[float, Job | None]:
        """Return the time and job of the first valid timer, or infinity and None."""
        heap = self.heap
        while heap:
            time, job_id = heap[0]
            job = self._live_jobs.get(job_id)
            if job is None or (current_time := self._get_time(job)) == math.inf:
                heapq.heappop(heap)
            elif current_time > time:
                heapq.heapreplace(heap, (current_time, job_id))
            else:
                return current_time, job
        return math.inf, None


def get_time_limit_end(job: Job) -> float:
    """Return the time at which the running attempt of `job` exceeds its `time_limit`."""
    return job.attempt_start_time + job.spec.time_limit if job.spec.time_limit and job.state == "running" else math.inf
