"""Applies a cancel or an update to every unfinished job that matches a filter."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from itertools import chain

from policies.contract.events import BulkEvent, JobCancelled, JobsCancelled, JobsUpdated, JobUpdated
from policies.scheduler.context import CycleContext
from policies.scheduler.job_events import JobEventHandler
from policies.settings.queue_validation import is_within_queue
from policies.state.pool import PoolState
from policies.state.records import Job

JOBS_PER_TASK = 20  # jobs that one pending task tests


@dataclass(eq=False)
class BulkEventHandler:
    _context: CycleContext
    _state: PoolState
    _job_events: JobEventHandler

    def apply_event(self, event: JobsCancelled | JobsUpdated) -> None:
        """Add the pending tasks that apply `event`. They precede the rejections of the cancelled jobs' children."""
        job_ids = list(chain(self._state.wait_states, self._state.live_jobs))
        self._context.pending_tasks.extend(
            partial(self._apply_to_jobs, event, job_ids[start : start + JOBS_PER_TASK])
            for start in range(0, len(job_ids), JOBS_PER_TASK)
        )

    def _apply_to_jobs(self, event: JobsCancelled | JobsUpdated, job_ids: list[str]) -> None:
        for job_id in job_ids:
            job = self._state.jobs.get(job_id)
            if job is None or job.end_time is not None or not is_match(job, event):
                continue
            if isinstance(event, JobsCancelled):
                self._job_events.apply_event(JobCancelled(time=event.time, pool=event.pool, job=job_id))
                continue
            deadline = None if job.spec.runtime == "forever" else event.deadline
            if (event.priority, deadline, event.max_delay) != (None, None, None):
                update = partial(JobUpdated, priority=event.priority, deadline=deadline, max_delay=event.max_delay)
                self._job_events.apply_event(update(time=event.time, pool=event.pool, job=job_id))


def is_match(job: Job, event: BulkEvent) -> bool:
    """Return whether `event` applies to `job`. A later job is exempt, so that a redelivery does not affect it."""
    spec, match = job.spec, event.match
    return (
        job.submit_time <= event.time
        and all(is_within_queue(spec.queue, queue) for queue in (match.queue, event.within_queue) if queue)
        and match.user in (None, spec.user)
        and match.name in (None, spec.name)
        and (match.pattern is None or _matches_pattern(job, match.pattern))
    )


def _matches_pattern(job: Job, pattern: str) -> bool:
    """Return whether `pattern` matches the id of `job` or, like `ID_*`, the id of every task of that array."""
    return fnmatchcase(job.id, pattern) or (
        job.array is not None and pattern.endswith("*") and fnmatchcase(f"{job.id}_", pattern)
    )
