"""Derives the events that schedules, arrays and bulk events imply for single jobs."""

import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import takewhile
from operator import attrgetter

from policies.contract.cron import iterate_period_starts
from policies.contract.events import (
    BulkEvent,
    JobCancelled,
    JobSubmitted,
    JobsUpdated,
    JobUpdated,
    ScheduleEvent,
    ScheduleUpdated,
)
from policies.contract.parse import build_period_submit
from policies.evaluation.simulation.executors import JobKey
from policies.scheduler.batch.bulk_events import is_match
from policies.state.records import Job


def generate_scheduled_submits(events: Iterable[ScheduleEvent], until: float) -> Iterator[JobSubmitted]:
    """Yield the submit of each period up to `until`, including periods that the scheduler skipped."""
    next_change_times: dict[tuple[str, str], float] = {}
    for event in sorted(events, key=attrgetter("time"))[::-1]:
        end_time = min(next_change_times.get((event.pool, event.schedule), math.inf), until)
        next_change_times[event.pool, event.schedule] = event.time
        if isinstance(event, ScheduleUpdated):
            for start in takewhile(end_time.__ge__, iterate_period_starts(event, event.time)):
                yield build_period_submit(event, start)


def expand_bulk_event(event: BulkEvent, specs: Iterable[JobSubmitted]) -> Iterator[JobCancelled | JobUpdated]:
    """Yield the equivalent of `event` for each of `specs` that it matches."""
    for spec in specs:
        if spec.pool == event.pool and is_match(Job(spec, spec.time), event):
            if isinstance(event, JobsUpdated):
                changes = {"priority": event.priority, "deadline": event.deadline, "max_delay": event.max_delay}
                yield JobUpdated(time=event.time, pool=spec.pool, job=spec.job, **changes)  # type: ignore[arg-type]
            else:
                yield JobCancelled(time=event.time, pool=spec.pool, job=spec.job)


def group_task_keys(keys: Iterable[JobKey], specs: Mapping[JobKey, JobSubmitted]) -> dict[JobKey, dict[int, JobKey]]:
    """Return those of `keys` that are tasks of an array in `specs`, by the array's key and the task's index."""
    tasks: dict[JobKey, dict[int, JobKey]] = {}
    for pool, job_id in keys:
        array_id, _, index = job_id.rpartition("_")
        if index.isdecimal() and (pool, job_id) not in specs and (spec := specs.get((pool, array_id))) and spec.array:
            tasks.setdefault((pool, array_id), {})[int(index)] = pool, job_id
    return tasks
