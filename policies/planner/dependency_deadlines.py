"""Propagates deadlines from dependent jobs to their parents, so that deferral causes no deadline miss."""

import math

from policies.queueing.order import get_max_remaining_runtime
from policies.state.array_tasks import find_unexpanded_task
from policies.state.pool import PoolState
from policies.state.records import Job

HANDOVER_SECONDS = 15 * 60  # allowed between the end of a parent and the start of its child


def get_start_limit(job: Job) -> float:
    """Return the latest first start time of `job` under `max_delay` and `give_up_after`; infinite if both are unset."""
    return min(job.start_timeout_time, math.inf if job.max_delay is None else job.submit_time + job.max_delay)


class DependencyDeadlines:
    def __init__(self, state: PoolState) -> None:
        self._state = state
        self._children: dict[str, Job] = {}
        self._newest_job: Job | None = None
        self._version = -1  # `PoolState.dependency_version` when `finish_times` was computed
        self._changed_ids: dict[str, None] = {}  # since the latest `update_finish_times`
        self.finish_times: dict[str, float] = {}  # the latest end time of each parent

    def scan_new_jobs(self) -> bool:
        """Register the dependent jobs submitted since the previous call, and return whether there were any."""
        previous_count = len(self._children)
        for job in reversed(self._state.jobs.values()):
            if job is self._newest_job:
                break
            if job.pending_parents and job.end_time is None:
                self._children[job.id], self._version = job, -1
        self._newest_job = next(reversed(self._state.jobs.values()), None)
        return len(self._children) > previous_count

    def compute_finish_time(self, job: Job) -> float:
        """Return the latest end time that the children of `job` allow, and include recent submits."""
        self.scan_new_jobs()
        self._compute_finish_times()
        return self.finish_times.get(job.id, math.inf)

    def update_finish_times(self) -> list[str]:
        """Update `finish_times`, and return the ids whose value changed since the previous call."""
        self._compute_finish_times()
        changed_ids, self._changed_ids = self._changed_ids, {}
        return list(changed_ids)

    def _compute_finish_times(self) -> None:
        """Recompute `finish_times` in reverse topological order, if a dependency or a deadline has changed."""
        if self._version == self._state.dependency_version:
            return  # a parent's end changes no value of the remaining jobs
        self._version = self._state.dependency_version
        self._children = children = {
            job_id: job for job_id, job in self._children.items() if job.pending_parents and job.end_time is None
        }
        child_counts: dict[str, int] = {}
        for job in children.values():
            for parent in self._list_parents(job):
                child_counts[parent] = child_counts.get(parent, 0) + 1
        finish_times: dict[str, float] = {}
        leaf_jobs = [job for job_id, job in children.items() if job_id not in child_counts]
        while leaf_jobs:
            job = leaf_jobs.pop()
            finish_time = min(finish_times.get(job.id, math.inf), job.planning_deadline)
            start_time = min(
                finish_time - get_max_remaining_runtime(job, math.inf) if finish_time < math.inf else finish_time,
                get_start_limit(job),
            )
            for parent in self._list_parents(job):
                finish_times[parent] = min(finish_times.get(parent, math.inf), max(start_time - HANDOVER_SECONDS, 0))
                child_counts[parent] -= 1
                if not child_counts[parent] and parent in children:
                    leaf_jobs.append(children[parent])
        self._changed_ids = {
            job_id: None
            for job_id in finish_times | self.finish_times
            if job_id in self._changed_ids or finish_times.get(job_id) != self.finish_times.get(job_id)
        }
        self.finish_times = finish_times

    def _list_parents(self, job: Job) -> list[str]:
        """Return the pending parents of `job`. An array stands for each of its unexpanded tasks."""
        jobs = self._state.jobs
        return [task[0].id if (task := find_unexpanded_task(jobs, name)) else name for name in job.pending_parents]
