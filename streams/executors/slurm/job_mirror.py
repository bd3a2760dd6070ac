"""Compares each poll of Slurm's jobs with what was reported before, and emits the difference as events."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from msgspec import structs

from policies.contract.events import (
    FailureCause,
    JobCancelled,
    JobEvent,
    JobFailed,
    JobFinished,
    JobStarted,
    JobStopped,
    JobSubmitted,
)
from policies.contract.values import MAX_DURATION_SECONDS, MINUTE
from policies.queueing.begin_times import QueueWaitEstimator
from streams.executors.slurm.job_specs import build_job_spec, find_deadline_ancestors, list_parent_selectors
from streams.executors.slurm.jobs import SlurmJob
from streams.executors.slurm.nodes import SlurmNode
from streams.executors.slurm.ranges import expand_hosts
from streams.executors.slurm.state import TrackedJob
from streams.settings.slurm import SlurmSettings

MAX_PARENTS = 200  # with more, the job is reported as blocked, and its limits do not constrain its parents
MISSING_TIMEOUT_SECONDS = MINUTE  # for the accounting record of a job that is no longer listed
ENDED_RETENTION_SECONDS = 10 * MINUTE  # after Slurm last listed an ended job
FAILURE_CAUSES: dict[str, FailureCause] = {"TIMEOUT": "time_limit", "OUT_OF_MEMORY": "out_of_memory"}


class JobMirror:
    def __init__(self, tracked_jobs: dict[str, TrackedJob], settings: SlurmSettings) -> None:
        """`tracked_jobs` is updated in place. Each unfinished job is reported again, which the pool ignores."""
        self._tracked_jobs, self._settings = tracked_jobs, settings
        self.queue_waits = QueueWaitEstimator()
        self.specs: dict[str, JobSubmitted] = {}  # as last sent, of unfinished jobs
        self._records: dict[str, SlurmJob] = {}  # of unfinished jobs, at the previous poll
        self._nodes: Mapping[str, SlurmNode] = {}
        self._unfinished_ids: dict[str, list[str]] = {}  # by each selector that a dependency can use
        self._missing_times: dict[str, float] = {}
        self._deadline_ancestor_ids: set[str] = set()

    def collect_events(self, now: float, jobs: Sequence[SlurmJob], nodes: Mapping[str, SlurmNode]) -> list[JobEvent]:
        self._nodes, self._unfinished_ids = nodes, _index_unfinished_jobs(jobs)
        ancestor_ids = find_deadline_ancestors(jobs)
        changed_base_ids, self._deadline_ancestor_ids = ancestor_ids ^ self._deadline_ancestor_ids, ancestor_ids
        pending_counts = Counter(job.record_id for job in jobs if job.max_running)
        events: list[JobEvent] = []
        # Ends go first, so that the pool frees their capacity before it adopts the attempts that took it.
        for job in sorted(jobs, key=lambda job: (job.phase != "ended", job.start_time or math.inf, job.submit_time)):
            tracked = self._tracked_jobs.get(job.id)
            if tracked is None or _is_id_reused(job, tracked):
                tracked = self._tracked_jobs[job.id] = TrackedJob.create_for(job)
                self._records.pop(job.id, None)
                if job.max_running:
                    wave_count = math.ceil(pending_counts[job.record_id] / job.max_running)
                    tracked.array_wait = (wave_count - 1) * (job.time_limit or MAX_DURATION_SECONDS)
            tracked.last_seen_time = int(now)
            if tracked.is_ended or job.phase == "completing":
                continue
            if self._may_have_changed(job) or (changed_base_ids and job.base_id in changed_base_ids):
                events += self._sync_job(now, job, tracked)
        events += self._expire_missing_jobs(now)
        return events

    def _may_have_changed(self, job: SlurmJob) -> bool:
        if job != self._records.get(job.id):
            return True
        external = self.specs[job.id].external
        return job.phase == "pending" and bool(job.dependency or (external and external.blocked_by))

    def _sync_job(self, now: float, job: SlurmJob, tracked: TrackedJob) -> Iterator[JobEvent]:
        previous, self._records[job.id] = self._records.get(job.id), job
        # An accounting record has no restart count.
        attempt = job.restart_count + 1 if job.record_id else tracked.attempt + (not tracked.is_running)
        attempt *= job.has_started
        if job.phase == "pending":
            tracked.observe_begin_time(now, job.begin_time)
        is_resent = job.id not in self.specs and job.phase == "running"  # in case the pool is new
        if tracked.is_running and attempt != tracked.attempt:
            tracked.is_running, tracked.is_overridden = False, True
            yield JobStopped(time=min(job.submit_time, now), job=job.id, attempt=tracked.attempt)  # the requeue's time
        if not tracked.is_running or is_resent:
            if (spec := self._build_spec(now, job, tracked, previous)) != self.specs.get(job.id):
                self.specs[job.id] = spec
                yield spec
            if attempt > tracked.attempt or is_resent:
                tracked.attempt, tracked.is_running = attempt, True
                yield from self._report_start(job, spec, attempt)
        if job.phase == "ended":
            yield from self._report_end(job, tracked)
            self._mark_ended(job.id, tracked)

    def _build_spec(self, now: float, job: SlurmJob, tracked: TrackedJob, previous: SlurmJob | None) -> JobSubmitted:
        if previous and not job.record_id:  # an accounting record, which lacks the comment and other fields
            job = structs.replace(previous, resources=job.resources if job.has_started else previous.resources)
        selectors = list_parent_selectors(job) if job.dependency and job.phase == "pending" else []
        groups = [self._unfinished_ids.get(selector, []) for selector in selectors]
        parents = tuple(parent for group in groups for parent in group) if sum(map(len, groups)) <= MAX_PARENTS else ()
        spec = build_job_spec(job, tracked, self._settings, parents, job.base_id in self._deadline_ancestor_ids, now)
        if spec.external is None or (spec.max_delay is None and spec.deadline is None):
            return spec
        if tracked.queue_wait is None:
            tracked.queue_wait = self.queue_waits.estimate_wait(now, job.partition, spec)
        queue_wait = min(spec.external.queue_wait + tracked.queue_wait, MAX_DURATION_SECONDS)
        return structs.replace(spec, external=structs.replace(spec.external, queue_wait=queue_wait))

    def _report_start(self, job: SlurmJob, spec: JobSubmitted, attempt: int) -> Iterator[JobStarted]:
        self.queue_waits.record_start(job.partition, spec, job.begin_time, job.start_time)
        # The pool adopts an attempt only on nodes that it knows, and a node can be deleted while the bridge is down.
        names = [name for name in expand_hosts(job.nodes) if name in self._nodes] or [next(iter(self._nodes))]
        for replica in range(spec.replicas):
            node = names[replica % len(names)]
            yield JobStarted(time=job.start_time, job=job.id, attempt=attempt, replica=replica, node=node)

    def _report_end(self, job: SlurmJob, tracked: TrackedJob) -> Iterator[JobEvent]:
        if not tracked.is_running or job.state == "CANCELLED":
            yield JobCancelled(time=job.end_time, job=job.id)
        if not tracked.is_running:
            return
        fields: dict[str, Any] = {"time": job.end_time, "job": job.id, "attempt": tracked.attempt}
        fields |= {"exit_code": job.exit_code, "energy_kwh": job.energy_kwh}
        if job.state in ("COMPLETED", "CANCELLED"):
            yield (JobFinished if job.state == "COMPLETED" else JobStopped)(**fields)
        else:
            reason = f"its state in Slurm is {job.state}"
            yield JobFailed(reason=reason, node_fault=False, cause=FAILURE_CAUSES.get(job.state), **fields)

    def _expire_missing_jobs(self, now: float) -> Iterator[JobEvent]:
        """End the jobs that Slurm has no record of, and forget ended ones."""
        missing_jobs = {key: job for key, job in self._tracked_jobs.items() if job.last_seen_time != int(now)}
        self._missing_times = {job_id: self._missing_times.get(job_id, now) for job_id in missing_jobs}
        for job_id, tracked in missing_jobs.items():
            missing_seconds = now - self._missing_times[job_id]
            if tracked.is_ended and missing_seconds > ENDED_RETENTION_SECONDS:
                del self._tracked_jobs[job_id]
            elif not tracked.is_ended and missing_seconds > MISSING_TIMEOUT_SECONDS:
                self._mark_ended(job_id, tracked)
                end_time, reason = tracked.last_seen_time, "Slurm no longer has a record of it"
                if tracked.is_running:
                    yield JobFailed(time=end_time, job=job_id, attempt=tracked.attempt, reason=reason, node_fault=False)
                else:
                    yield JobCancelled(time=now, job=job_id)

    def _mark_ended(self, job_id: str, tracked: TrackedJob) -> None:
        tracked.is_ended, tracked.owned_times, tracked.is_overridden = True, (), True
        self.specs.pop(job_id, None)
        self._records.pop(job_id, None)


def _is_id_reused(job: SlurmJob, tracked: TrackedJob) -> bool:
    """Return whether `job` is not the one in `tracked`, as after a controller has lost its latest submits."""
    is_first_run = job.record_id and not job.restart_count and job.phase != "completing"
    return bool(is_first_run) and job.submit_time != tracked.submit_time


def _index_unfinished_jobs(jobs: Sequence[SlurmJob]) -> dict[str, list[str]]:
    index = defaultdict[str, list[str]](list)
    for job in jobs if any(job.dependency for job in jobs) else ():
        if job.phase != "ended":
            index[job.leader_id].append(job.id)
            if "_" in job.id:
                index[f"{job.id.partition('_')[0]}_*"].append(job.id)
    return index
