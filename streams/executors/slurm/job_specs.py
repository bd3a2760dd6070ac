"""Builds the `job.submitted` that mirrors a Slurm job."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable

from msgspec import structs

from policies.contract.events import MAX_GPUS_PER_NODE, MAX_REPLICAS, ExternalScheduling, JobSubmitted
from policies.contract.values import MAX_DURATION_SECONDS, round_up_memory
from streams.executors.slurm.jobs import SlurmJob
from streams.executors.slurm.nodes import PARTITION_LABEL_PREFIX
from streams.executors.slurm.opt_in import NO_FIELDS, OptIn, read_opt_in
from streams.executors.slurm.state import TrackedJob
from streams.runtime.text import escape_control_characters
from streams.settings.slurm import SlurmSettings

MAX_TEXT_LENGTH = 200
USABLE_DEADLINE_SLACK = 0.5  # Slurm cancels a job that misses `--deadline`, so the rest is left for its queue
# A parent's id, or the id of its array and the task's index or `*`.
_PARENT = re.compile(r"\bafter(?:ok|any|notok):(\d+(?:_(?:\d+|\*))?)\(unfulfilled\)")
_PARENT_BASE_ID = re.compile(r":(\d+)")  # in a dependency of any type


def list_parent_selectors(job: SlurmJob) -> list[str]:
    """Return the jobs that must all end before `job` can start. A list with `?` needs only one, so it gives none."""
    return [] if "?" in job.dependency else _PARENT.findall(job.dependency)


def find_deadline_ancestors(jobs: Iterable[SlurmJob]) -> set[str]:
    """Return the `base_id` of each job on which a pending job with `--deadline` depends, directly or transitively."""
    parent_ids, stack = defaultdict[str, set[str]](set), list[str]()
    for job in jobs:
        if job.dependency and job.phase == "pending":
            base_ids = _PARENT_BASE_ID.findall(job.dependency)
            parent_ids[job.base_id].update(base_ids)
            stack += base_ids if job.deadline else ()
    ancestor_ids = set(stack)
    while stack:
        stack += (new_ids := parent_ids[stack.pop()] - ancestor_ids)
        ancestor_ids |= new_ids
    return ancestor_ids


def is_blocked(job: SlurmJob) -> bool:
    return job.is_held or bool(job.dependency)


def build_job_spec(
    job: SlurmJob,
    tracked: TrackedJob,
    settings: SlurmSettings,
    parents: tuple[str, ...],
    is_deadline_ancestor: bool,
    now: float,
) -> JobSubmitted:
    """Return the submit for `job`. It has a `deadline` or `max_delay` only if Lowtide may defer `job`."""
    try:
        opt_in, note = read_opt_in(job, settings), None
    except ValueError as error:
        opt_in, note = NO_FIELDS, f"Its Slurm comment is invalid: {_clean_text(str(error)).rstrip('.')}."
    node_count, cpu, memory, gpu, gpu_model = job.resources
    replicas = min(node_count, MAX_REPLICAS)
    gpu_share = min(gpu / replicas, MAX_GPUS_PER_NODE)
    blocked_by = _describe_blocker(job, tracked, now) if job.phase == "pending" and not parents else None
    spec = JobSubmitted(
        time=tracked.submit_time,
        job=job.id,
        replicas=replicas,
        cpu=cpu / replicas,
        memory=round_up_memory(int(memory / replicas)),
        gpu=gpu_share if gpu_share < 1 else math.ceil(gpu_share),
        gpu_models=(gpu_model,) if gpu_model else None,
        selector={PARTITION_LABEL_PREFIX + job.partition.partition(",")[0]: "true"},
        runtime=opt_in.runtime or job.time_limit,
        watts=opt_in.watts,
        queue=_clean_text(job.account).replace("/", "_") or "default",
        user=_clean_text(job.user) or None,
        name=_clean_text(job.name) or None,
        after_any=parents,
    )
    queue_wait = 0.0
    if opt_in.max_delay or opt_in.deadline:
        note = _find_refusal(job, tracked, spec, opt_in, is_deadline_ancestor)
        if note is None:
            spec, queue_wait = _add_limits(job, spec, opt_in)
            queue_wait = min(queue_wait + tracked.array_wait, MAX_DURATION_SECONDS)
    external = ExternalScheduling(scheduler="Slurm", queue_wait=queue_wait, blocked_by=blocked_by, note=note)
    return structs.replace(spec, external=external)


def _find_refusal(
    job: SlurmJob, tracked: TrackedJob, spec: JobSubmitted, opt_in: OptIn, is_deadline_ancestor: bool
) -> str | None:
    """Return why `job` cannot be deferred although it opted in, or None."""
    if tracked.is_overridden:
        return "Its begin time was set in Slurm, and Lowtide leaves it."
    if is_deadline_ancestor:
        return "A job with `--deadline` depends on it, and a deferral could make Slurm cancel that job."
    if job.reservation:
        return "It runs in a reservation, which a deferral could outlast."
    if job.time_limit is None and job.deadline:
        return "It has `--deadline` but no time limit."
    if spec.runtime is None and opt_in.deadline is not None:
        return "A deadline needs a time limit, or `runtime` in the comment."
    return None


def _add_limits(job: SlurmJob, spec: JobSubmitted, opt_in: OptIn) -> tuple[JobSubmitted, float]:
    """Return `spec` with the limits of `opt_in` and `--deadline`, and the seconds of slack that must stay unused."""
    spec = structs.replace(spec, max_delay=opt_in.max_delay, deadline=opt_in.deadline)
    if not (job.deadline and job.time_limit and isinstance(spec.runtime, int | float)):
        return spec, 0.0
    spec = structs.replace(spec, deadline=min(opt_in.deadline or math.inf, job.deadline))
    assert spec.deadline is not None
    assert isinstance(spec.runtime, int | float)
    max_delay = math.inf if spec.max_delay is None else spec.max_delay
    own_slack = min(max_delay, spec.deadline - spec.runtime - spec.time)
    return spec, max(own_slack - USABLE_DEADLINE_SLACK * (job.deadline - job.time_limit - spec.time), 0.0)


def _describe_blocker(job: SlurmJob, tracked: TrackedJob, now: float) -> str | None:
    if job.is_held:
        return "it is held"
    if job.dependency:
        return f"it depends on {_clean_text(job.dependency)}"
    return "its begin time has not come" if tracked.is_overridden and job.begin_time > now else None


def _clean_text(text: str) -> str:
    return escape_control_characters(text[:MAX_TEXT_LENGTH])[:MAX_TEXT_LENGTH]
