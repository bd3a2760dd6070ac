"""The dependency graph of waiting jobs."""

import heapq
import math
from collections.abc import Iterable, Mapping

from policies.contract.events import JobSubmitted
from policies.state.array_tasks import find_unexpanded_task, parse_task_id
from policies.state.records import Job


class DependencyGraph:
    def __init__(self, jobs: Mapping[str, Job]) -> None:
        self._jobs = jobs
        self._children: dict[str, dict[str, None]] = {}  # a parent need not have been submitted yet
        self._task_parents: dict[str, dict[str, None]] = {}  # the keys of `_children` of the form `ID_n`, by `ID`
        self.timeouts: list[tuple[float, str]] = []  # a heap of wait start times of jobs with an unknown parent

    def add_job(self, job: Job) -> None:
        for parent in job.pending_parents:
            self._children.setdefault(parent, {})[job.id] = None
            if parsed := parse_task_id(parent):
                self._task_parents.setdefault(parsed[0], {})[parent] = None
        if self.find_unknown_parent(job):
            heapq.heappush(self.timeouts, (_get_wait_start_time(job), job.id))

    def remove_job(self, job: Job) -> None:
        for parent in job.pending_parents:
            children = self._children.get(parent, {})
            children.pop(job.id, None)
            if not children:
                self._remove_parent(parent)

    def find_unknown_parent(self, job: Job) -> str | None:
        return next((parent for parent in job.pending_parents if self.find_parent_record(parent) is None), None)

    def find_parent_record(self, parent: str) -> Job | None:
        """Return the record of `parent`, or that of its array if it is an unexpanded task."""
        if (job := self._jobs.get(parent)) is not None:
            return job
        return task[0] if (task := find_unexpanded_task(self._jobs, parent)) else None

    def list_awaited_tasks(self, array_id: str) -> list[str]:
        """Return the ids of the form of a task of `array_id` that have children."""
        return list(self._task_parents.get(array_id, ()))

    def get_first_wait_time(self) -> float:
        """Drop stale entries from the top of `timeouts`, and return the time of the first valid entry."""
        while self.timeouts:
            time, job_id = self.timeouts[0]
            job = self._jobs.get(job_id)
            if job and job.state == "waiting" and _get_wait_start_time(job) == time and self.find_unknown_parent(job):
                return time
            heapq.heappop(self.timeouts)
        return math.inf

    def has_children(self, parent: str) -> bool:
        return parent in self._children

    def pop_children(self, parent: str) -> Iterable[Job]:
        return [self._jobs[child] for child in self._remove_parent(parent)]

    def _remove_parent(self, parent: str) -> Iterable[str]:
        if self._task_parents and (parsed := parse_task_id(parent)):
            tasks = self._task_parents.get(parsed[0], {})
            tasks.pop(parent, None)
            if not tasks:
                self._task_parents.pop(parsed[0], None)
        return self._children.pop(parent, ())

    def find_cyclic_parent(self, job: Job) -> str | None:
        """Return a parent of the new `job` that transitively depends on `job`, or None."""
        parents = {
            job_id
            for job_id in job.pending_parents
            if job_id == job.id
            or ((parent := self.find_parent_record(job_id)) and parent.pending_parents)
            or (job.array and _is_task(job_id, job.id))
        }
        visited, frontier = {job.id}, [job.id] if parents else []
        while frontier:
            if (job_id := frontier.pop()) in parents:
                return job_id
            children = list(self._children.get(job_id, ()))
            if (record := job if job_id == job.id else self._jobs.get(job_id)) and record.array:
                # An array's tasks wait for the array.
                children += (name for name in (*self.list_awaited_tasks(job_id), *parents) if _is_task(name, job_id))
            unvisited = [child for child in children if child not in visited]
            visited.update(unvisited)
            frontier += unvisited
        return None


def describe_unmet_dependency(spec: JobSubmitted, parent_id: str, parent_state: str) -> str:
    outcome = parent_state if parent_state in ("failed", "finished") else f"was {parent_state}"
    if parent_id in spec.after_failure:
        return f"It runs only if {parent_id} fails, and that job {outcome}."
    return f"It depends on {parent_id}, which {outcome}."


def _is_task(job_id: str, array_id: str) -> bool:
    return (parsed := parse_task_id(job_id)) is not None and parsed[0] == array_id


def _get_wait_start_time(job: Job) -> float:
    return job.submit_time if job.received_time is None else job.received_time
