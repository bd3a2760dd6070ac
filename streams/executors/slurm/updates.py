"""Chooses each job's begin time, and groups the changes into few `scontrol` commands."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from policies.contract.events import JobSubmitted
from policies.contract.values import HOUR, MINUTE, format_time
from policies.queueing.begin_times import compute_latest_begin, should_change_begin
from streams.executors.slurm.job_mirror import JobMirror
from streams.executors.slurm.job_specs import is_blocked
from streams.executors.slurm.jobs import SlurmJob
from streams.executors.slurm.opt_in import COMMENT_PREFIX, MARKER_PREFIX, read_marked_time
from streams.executors.slurm.state import TrackedJob

MAX_JOBS_PER_COMMAND = 500
MAX_COMMANDS_PER_POLL = 100
FIRST_DELAY_SECONDS = 2 * MINUTE  # as in compose/slurm/job_submit.lua
# A blocked job would start as soon as it is unblocked, before it has a plan, so its begin time is kept ahead.
BLOCKED_LEAD_SECONDS = HOUR
MIN_BLOCKED_LEAD_SECONDS = 10 * MINUTE


class BeginTimeUpdate(NamedTuple):
    """One `scontrol update`."""

    begin_time: int
    admin_comment: str | None
    selectors: list[str]
    jobs: list[SlurmJob]


class BeginTimeChange(NamedTuple):
    begin_time: int
    reason: str
    jobs: list[SlurmJob]  # one job or array task, or all components of a heterogeneous job


def list_changes(
    now: int, jobs: Iterable[SlurmJob], tracked: Mapping[str, TrackedJob], mirror: JobMirror, plans: Mapping[str, float]
) -> Iterator[BeginTimeChange]:
    """Yield the changes that `plans` require. `plans` has the planned start of each job that has one, or 0 for now."""
    components = defaultdict[str, list[SlurmJob]](list)
    for job in jobs:
        if job.phase == "pending" and job.id in mirror.specs:
            components[job.leader_id].append(job)
    for group in components.values():
        if any(tracked[job.id].is_overridden for job in group):
            continue
        targets = []
        for job in group if len(group) == 1 or _can_defer_components(group, mirror.specs) else ():
            if (spec := mirror.specs[job.id]).max_delay is None and spec.deadline is None:
                continue
            learned_wait = mirror.queue_waits.estimate_wait(now, job.partition, spec)
            increase = max(learned_wait - (tracked[job.id].queue_wait or 0), 0)
            targets.append(_choose_begin_time(now, job, spec, plans.get(job.id), increase))
        if not (targets or any(len(tracked[job.id].owned_times) > 1 or read_marked_time(job) for job in group)):
            continue  # it has not opted in, and has no delay of Lowtide's to undo
        target, reason, limit = min(targets, default=(0.0, "", 0.0))
        begin_time = max(job.begin_time for job in group)
        if should_change_begin(now, begin_time, target) or begin_time > max(limit, now + 1):
            is_release = target <= now
            yield BeginTimeChange(max(math.ceil(target), now), "Not deferred." if is_release else reason, group)


def _can_defer_components(components: Sequence[SlurmJob], specs: Mapping[str, JobSubmitted]) -> bool:
    """Return whether each of `components` is flexible, or has no constraint and follows another one's comment."""
    has_comment = any(COMMENT_PREFIX in job.comment for job in components)
    return all(
        has_comment and not (job.deadline or job.reservation or COMMENT_PREFIX in job.comment)
        for job in components
        if specs[job.id].max_delay is None and specs[job.id].deadline is None
    )


def _choose_begin_time(
    now: int, job: SlurmJob, spec: JobSubmitted, planned_start: float | None, wait_increase: float
) -> tuple[float, str, float]:
    """Return the target begin time of `job`, the reason for it, and the begin time that it must never exceed."""
    assert spec.external
    limit = compute_latest_begin(spec, spec.external.queue_wait)
    latest_begin = compute_latest_begin(spec, spec.external.queue_wait + wait_increase)
    if is_blocked(job):
        has_lead = job.begin_time > now + MIN_BLOCKED_LEAD_SECONDS
        target = min(job.begin_time, now + BLOCKED_LEAD_SECONDS) if has_lead else now + BLOCKED_LEAD_SECONDS
        reason = "It is planned once nothing else blocks it."
    elif planned_start is None:
        target, reason = min(job.begin_time, now + FIRST_DELAY_SECONDS), "It is being planned."
    else:
        return min(planned_start, latest_begin), "Deferred for lower carbon or cost.", limit
    return min(target, latest_begin), reason, limit


def batch_changes(
    changes: Iterable[BeginTimeChange], jobs: Sequence[SlurmJob], can_comment: bool
) -> list[BeginTimeUpdate]:
    """Group `changes` by begin time, with the most urgent first. `jobs` are all of the cluster's."""
    task_counts = Counter(job.id.partition("_")[0] for job in jobs if "_" in job.id and job.phase == "pending")
    groups = defaultdict[tuple[int, str | None], list[BeginTimeChange]](list)
    for change in changes:
        time = change.begin_time
        comment = f"{MARKER_PREFIX}{time} ({format_time(time)}) {change.reason} See `lowtide explain JOB_ID`."
        # A comment from the site's own tools is never overwritten.
        is_free = all(not job.admin_comment or job.admin_comment.startswith(MARKER_PREFIX) for job in change.jobs)
        groups[time, comment if can_comment and is_free else None].append(change)
    updates = [
        BeginTimeUpdate(begin_time, admin_comment, selectors, batch)
        for (begin_time, admin_comment), group in groups.items()
        for selectors, batch in _split_into_commands(group, task_counts)
    ]
    return sorted(updates, key=lambda update: min(update.begin_time, *(job.begin_time for job in update.jobs)))


def limit_updates(updates: Sequence[BeginTimeUpdate], max_count: int) -> Iterator[BeginTimeUpdate]:
    """Yield the first of `updates` until they have changed `max_count` records. The next poll gets the others."""
    for update in updates[:MAX_COMMANDS_PER_POLL]:
        if max_count > 0:
            yield update
        selected_count = sum(selector.count(",") + 1 for selector in update.selectors)
        max_count -= max(selected_count, len({job.record_id for job in update.jobs}))


def _split_into_commands(
    changes: list[BeginTimeChange], task_counts: Mapping[str, int]
) -> Iterator[tuple[list[str], list[SlurmJob]]]:
    """Yield the selectors and the jobs of each command for `changes`, which have the same begin time."""
    by_id = defaultdict[str, list[SlurmJob]](list)
    for change in changes:
        by_id[change.jobs[0].base_id] += change.jobs
    whole_ids = []
    for job_id, jobs in by_id.items():
        if job_id not in task_counts or len(jobs) == task_counts[job_id]:
            whole_ids.append(job_id)  # an update by task would make the controller split an array into records
            continue
        for start in range(0, len(jobs), MAX_JOBS_PER_COMMAND):
            tasks = jobs[start : start + MAX_JOBS_PER_COMMAND]
            yield [f"{job_id}_[{','.join(task.id.partition('_')[2] for task in tasks)}]"], tasks
    for start in range(0, len(whole_ids), MAX_JOBS_PER_COMMAND):
        selectors = whole_ids[start : start + MAX_JOBS_PER_COMMAND]
        yield selectors, [job for job_id in selectors for job in by_id[job_id]]
