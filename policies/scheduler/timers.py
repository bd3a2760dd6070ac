"""Timers of waiting jobs."""

import heapq
import math
from typing import Literal

from policies.state.records import Job

# Simultaneous timers of one job fire in alphabetical order.
TimerKind = Literal["back_off", "claim", "give_up", "rank"]


class TimerQueue:
    """A heap of timers. None is ever cancelled, so each handler checks that its condition still holds."""

    def __init__(self, jobs: dict[str, Job]) -> None:
        self._jobs = jobs
        self._heap: list[tuple[float, str, TimerKind]] = []
        self._entries: set[tuple[float, str, TimerKind]] = set()

    def add_timer(self, time: float, job: Job, kind: TimerKind) -> None:
        if time < math.inf and (entry := (time, job.spec.job, kind)) not in self._entries:
            self._entries.add(entry)
            heapq.heappush(self._heap, entry)

    def get_next_time(self) -> float:
        """Return the time of the first timer whose job is waiting, or infinity. Earlier timers are dropped."""
        heap = self._heap
        while heap and not ((job := self._jobs.get(heap[0][1])) and job.state == "waiting"):
            self._entries.remove(heapq.heappop(heap))
        return heap[0][0] if heap else math.inf

    def pop_timer(self) -> tuple[Job, TimerKind]:
        _, job_id, kind = entry = heapq.heappop(self._heap)
        self._entries.remove(entry)
        return self._jobs[job_id], kind
