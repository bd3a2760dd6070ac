"""Admission control: a submitted job that could never run is rejected, and never left waiting."""

from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from policies.contract.convert import suggest_closest_match
from policies.contract.events import JobSubmitted
from policies.queueing.dependencies import DependencyGraph, describe_unmet_dependency
from policies.queueing.queues import MAX_QUEUES, QueueTree, format_amount
from policies.queueing.runtime_prediction import RuntimePredictor
from policies.scheduler.charges import QuotaCharges
from policies.scheduler.context import CycleContext
from policies.settings.policy import PolicySettings
from policies.state.array_tasks import format_task_id
from policies.state.batch_records import ArrayProgress
from policies.state.event_order import MAX_CLOCK_SKEW_SECONDS
from policies.state.lifecycle import TERMINAL_STATES
from policies.state.pool import PoolState
from policies.state.records import Job

MAX_CHECKED_TASK_IDS = 10_000  # a later task whose id is taken fails when it is expanded


class AdmissionRejection(NamedTuple):
    code: str
    reason: str


@dataclass(eq=False)
class AdmissionControl:
    _context: CycleContext
    _state: PoolState
    _queues: QueueTree
    _charges: QuotaCharges
    _dependencies: DependencyGraph
    _predictor: RuntimePredictor

    def build_job(self, spec: JobSubmitted, is_placeholder: bool = False, schedule: str | None = None) -> Job:
        """Return a record for `spec` with its predicted runtime. The record is not added to the store."""
        now, regions = self._context.now, compute_allowed_regions(spec, self._context.settings)
        job = Job(spec, min(spec.time, now), regions, spec.priority, spec.deadline, spec.max_delay)
        if is_placeholder or schedule:
            job.is_placeholder, job.schedule = is_placeholder, schedule
        if has_parents := bool(spec.after or spec.after_any or spec.after_failure):
            job.pending_parents = tuple(name for name in dict.fromkeys(spec.parents) if not self._is_met(spec, name))
        if spec.start_after is not None:
            job.not_before = spec.start_after
        if spec.array is not None:
            job.array = ArrayProgress(len(spec.array.task_indexes))
        # A slow clock must not consume a timeout. An older submit was delayed, so its timeout counts from `spec.time`.
        if (has_parents or spec.give_up_after is not None) and now - spec.time <= MAX_CLOCK_SKEW_SECONDS:
            job.received_time = now
        self._predictor.predict_job(job)
        if spec.time_limit is not None:
            _apply_time_limit(job, spec.time_limit)
        return job

    def build_task(self, array: Job, index: int) -> Job:
        """Return a record for the task `index` of `array`. The record is not added to the store."""
        # A task's wait counts from its expansion, so that an old array does not outrank all newer jobs as starving.
        submit_time = self._context.now if array.max_delay is None else array.submit_time
        spec = replace(
            array.spec,
            job=format_task_id(array.id, index),
            time=submit_time,
            array=None,
            after=(),
            after_any=(),
            after_failure=(),
            start_after=None,
            give_up_after=None,
        )
        task = self.build_job(spec)
        task.priority, task.deadline, task.max_delay = array.priority, array.deadline, array.max_delay
        task.array_index, task.schedule, task.update_times = index, array.schedule, array.update_times
        return task

    def find_rejection(self, job: Job) -> AdmissionRejection | None:
        spec, queues, max_jobs = job.spec, self._queues.by_path, self._context.scheduling.max_jobs
        if self._state.unfinished_count >= max_jobs:
            return AdmissionRejection("admission", f"The pool already has its limit of {max_jobs} unfinished jobs.")
        if (latency := spec.latency) and not job.regions:
            reason = f"None of its regions is known to be within {latency.max_ms:g} ms of {latency.to}."
            return AdmissionRejection("latency", reason)
        if job.array and (task_id := self._find_taken_task_id(job)):
            return AdmissionRejection("duplicate", f"Another job has the id of its task {task_id}: use a new id.")
        if job.pending_parents and (error := self._find_dependency_error(job)):
            return AdmissionRejection("dependency", error)
        if self._context.settings.queues:
            return self._find_queue_rejection(job) or self.find_quota_rejection(job)
        if spec.queue not in queues and len(queues) >= MAX_QUEUES:
            return AdmissionRejection("queue", f"The pool already has its limit of {MAX_QUEUES} queues.")
        return self.find_quota_rejection(job) if spec.resources else None

    def find_quota_rejection(self, job: Job) -> AdmissionRejection | None:
        """Return a rejection if `job` alone exceeds a queue limit or a licence count."""
        spec, queues, charge = job.spec, self._queues, self._charges.compute_min_charge(job)
        if exceeded := queues.find_exceeded_limit(queues.peek_queue(spec.queue), charge, ignore_usage=True):
            queue, resource = exceeded
            requested, maximum = (format_amount(resource, amounts[resource]) for amounts in (charge, queue.limit))
            reason = f"It needs {requested}, but queue {queue.path} has a hard limit of {maximum}."
            return AdmissionRejection("quota", reason)
        for name, count in (spec.resources or {}).items():
            if (limit := self._context.settings.licences.get(name)) is not None and count * spec.replicas > limit:
                reason = f"It needs {count * spec.replicas} of {name}, but the pool has a limit of {limit}."
                return AdmissionRejection("quota", reason)
        return None

    def _is_met(self, spec: JobSubmitted, parent_id: str) -> bool:
        parent_state = self._state.get_job_state(parent_id)
        return parent_state in TERMINAL_STATES and spec.accepts_parent_state(parent_id, parent_state)

    def _find_taken_task_id(self, array: Job) -> str | None:
        assert array.spec.array
        indexes = array.spec.array.task_indexes[:MAX_CHECKED_TASK_IDS]
        return next(filter(self._state.find_job, (format_task_id(array.id, index) for index in indexes)), None)

    def _find_dependency_error(self, job: Job) -> str | None:
        for parent_id in job.pending_parents:
            if (parent_state := self._state.get_job_state(parent_id)) in TERMINAL_STATES:
                return describe_unmet_dependency(job.spec, parent_id, parent_state)
        if cyclic_parent := self._dependencies.find_cyclic_parent(job):
            return f"`after` forms a cycle: {cyclic_parent} already waits for {job.id}."
        return None

    def _find_queue_rejection(self, job: Job) -> AdmissionRejection | None:
        spec, queue_settings = job.spec, self._context.settings.queues
        if spec.queue not in queue_settings:
            suggestion = suggest_closest_match(spec.queue, list(queue_settings))
            return AdmissionRejection("queue", f"There is no queue {spec.queue}{suggestion or '.'}")
        if spec.tier not in (tiers := queue_settings[spec.queue].tiers):
            reason = f"Queue {spec.queue} may use {' and '.join(tiers) or 'no tier'}, not {spec.tier}."
            return AdmissionRejection("tier", reason)
        for queue in self._queues.get_queue(spec.queue).lineage:
            if (limit := queue.settings.max_jobs) is not None and queue.unfinished_count >= limit:
                reason = f"Queue {queue.path} already has its limit of {limit} unfinished jobs."
                return AdmissionRejection("admission", reason)
            if (limit := queue.settings.max_jobs_per_user) is not None and queue.unfinished_by_user[spec.user] >= limit:
                reason = f"This user already has the limit of {limit} unfinished jobs in {queue.path}."
                return AdmissionRejection("admission", reason)
        return None


def _apply_time_limit(job: Job, time_limit: float) -> None:
    """Cap the runtime estimates of the new `job` at `time_limit`, which is also its bound if it has none."""
    job.runtime_bound = time_limit if job.runtime_bound is None else min(job.runtime_bound, time_limit)
    job.expected_runtime = time_limit if job.expected_runtime is None else min(job.expected_runtime, time_limit)
    job.runtime_low_estimate = job.runtime_low_estimate and min(job.runtime_low_estimate, time_limit)


def compute_allowed_regions(spec: JobSubmitted, settings: PolicySettings) -> tuple[str, ...] | None:
    """Return the regions that the `regions`, `home` and `latency` of `spec` allow, or None if all are allowed."""
    regions = spec.regions or ((spec.home,) if spec.home else None)
    if (limit := spec.latency) is None:
        return regions
    # A latency is symmetric, whichever region's settings state it.
    latencies_ms = {
        name: region.latency_ms[limit.to] for name, region in settings.regions.items() if limit.to in region.latency_ms
    }
    latencies_ms |= settings.regions[limit.to].latency_ms if limit.to in settings.regions else {}
    reachable = [name for name, latency_ms in ({limit.to: 0.0} | latencies_ms).items() if latency_ms <= limit.max_ms]
    return tuple(name for name in regions or reachable if name in reachable)
