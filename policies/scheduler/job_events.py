"""Applies job events. Duplicate and stale events change nothing."""

from dataclasses import dataclass
from functools import partial

import msgspec

from policies.contract.events import (
    AnyJobEvent,
    AttemptEndEvent,
    AttemptEvent,
    InvalidSubmit,
    JobCancelled,
    JobFailed,
    JobFinished,
    JobProgress,
    JobStarted,
    JobSubmitted,
    JobUpdated,
)
from policies.contract.queries import hash_submit
from policies.contract.values import format_duration
from policies.placement.gpu_fragmentation import GpuFragmentationModel
from policies.placement.resource_request import ResourceRequestCache
from policies.scheduler.admission import AdmissionControl, AdmissionRejection
from policies.scheduler.context import CycleContext
from policies.scheduler.external_jobs import ExternalJobHandler
from policies.scheduler.node_events import NodeEventHandler
from policies.scheduler.output import RoundOutput
from policies.scheduler.transitions import JobTransitions, compact_spec
from policies.settings.queue_validation import is_within_queue
from policies.state.array_tasks import find_unexpanded_task
from policies.state.attempt_times import record_end, record_start
from policies.state.event_order import get_order_time
from policies.state.job_digest import hash_invalid_submit, matches_submit_digest
from policies.state.lifecycle import LIVE_STATES, TERMINAL_STATES
from policies.state.pool import PoolState
from policies.state.records import Job

MAX_JOBS_WITH_EARLY_EVENTS = 100_000
MAX_EARLY_EVENTS_PER_JOB = 100
FAILURE_DETAILS: dict[str | None, str] = {"time_limit": "it ran out of time", "out_of_memory": "it ran out of memory"}


@dataclass(eq=False)
class JobEventHandler:
    """A method that returns a string returns the reason for refusing its event."""

    _context: CycleContext
    _state: PoolState
    _output: RoundOutput
    _transitions: JobTransitions
    _admission: AdmissionControl
    _nodes: NodeEventHandler
    _requests: ResourceRequestCache
    _fragmentation: GpuFragmentationModel
    _external_jobs: ExternalJobHandler

    def apply_event(self, event: AnyJobEvent | InvalidSubmit) -> str | None:
        job = self._state.find_job(event.job)
        if job is None and "_" in event.job and (task := find_unexpanded_task(self._state.jobs, event.job)):
            return self._apply_to_unexpanded_task(event, *task)
        if type(event) is JobSubmitted:
            return self._submit_job(event) if job is None else self._resubmit_job(job, event)
        if job is None or (type(event) is InvalidSubmit and _needs_new_reject(job, event)):
            return self._apply_without_job(event)
        if event.within_queue and (reason := _check_queue(job, event)):
            return reason
        if isinstance(event, AttemptEvent):
            return self._apply_attempt_event(job, event)
        if isinstance(event, JobUpdated):
            return self._apply_update(job, event)
        if isinstance(event, JobCancelled):
            self.cancel_job(job)
        return None

    def add_task(self, task: Job) -> None:
        """Admit the new `task`. Its array has passed admission, so only a limit that has since changed rejects it."""
        rejection = self._admission.find_quota_rejection(task) if self._has_quotas() else None
        if rejection:
            self._state.add_job(task)
            self._transitions.register_job(task)
            self._transitions.reject_job(task, *rejection)
        else:
            self._add_job(task, None)

    def submit_period(self, spec: JobSubmitted, schedule: str, rejection: AdmissionRejection | None) -> str | None:
        """Admit `spec` as a job of `schedule`, unless there is a `rejection`. Return the reason if its id is taken."""
        if self._state.find_job(spec.job):
            return f"job id {spec.job} is taken, so schedule {schedule} does not submit it"
        job = self._admission.build_job(spec, schedule=schedule)
        self._add_job(job, rejection or self._admission.find_rejection(job))
        return None

    def _has_quotas(self) -> bool:
        return bool(self._context.settings.queues or self._context.settings.licences)

    def _apply_to_unexpanded_task(self, event: AnyJobEvent | InvalidSubmit, array: Job, index: int) -> str | None:
        if isinstance(event, JobSubmitted | InvalidSubmit):
            return f"job id {event.job} is taken by a task of the array {array.id}: use a new id"
        if reason := _check_queue(array, event):
            return reason
        if not isinstance(event, JobCancelled):
            return self._apply_without_job(event)
        task = self._admission.build_task(array, index)
        self._state.add_job(task)
        self._transitions.register_job(task)
        self.cancel_job(task)
        return None

    def _resubmit_job(self, job: Job, spec: JobSubmitted) -> str | None:
        """Ignore a duplicate `spec`. A corrected `spec` replaces `job` if `job` was rejected before it ran.

        Return the reason for refusing `spec`, or None.
        """
        is_duplicate = job.array_index is None and _is_same_submit(job, spec)
        if job.is_replaceable:
            is_corrected = not is_duplicate or job.code == "invalid" or self._is_cause_resolved(job, spec)
            return self._submit_job(spec) if is_corrected else None
        if not is_duplicate and spec.external and job.spec.external and not spec.within_queue:
            return self._external_jobs.replace_spec(job, spec)
        if not is_duplicate:
            owner = "a job that ran before a restore" if job.is_placeholder else "another submit"
            return f"job id {spec.job} is taken by {owner} (now {job.state}) until 7 days after it ends: use a new id"
        is_in_queue = not spec.within_queue or is_within_queue(job.spec.queue, spec.within_queue)
        if spec.signature and not job.spec.signature and job.end_time is None and is_in_queue:
            self._state.update_job(job, spec=msgspec.structs.replace(job.spec, signature=spec.signature))
        return None

    def _is_cause_resolved(self, job: Job, spec: JobSubmitted) -> bool:
        """Return whether the unchanged `spec` of the rejected `job` is now admissible."""
        if job.code == "dependency":
            states = ((name, self._state.get_job_state(name)) for name in spec.parents)
            return all(
                state is not None and (state not in TERMINAL_STATES or spec.accepts_parent_state(name, state))
                for name, state in states
            )
        if job.code == "gave_up" or spec.time <= job.close_time:  # a redelivery of the rejected submit
            return False
        return self._admission.find_rejection(self._admission.build_job(spec)) is None

    def _submit_job(self, spec: JobSubmitted) -> str | None:
        if spec.within_queue and not is_within_queue(spec.queue, spec.within_queue):
            return f"queue {spec.queue} is outside {spec.within_queue}, to which this topic is bound"
        if spec.job in self._state.jobs:
            self._state.remove_job(spec.job)
        job = self._admission.build_job(spec)
        self._add_job(job, self._admission.find_rejection(job))
        return None

    def _add_job(self, job: Job, rejection: AdmissionRejection | None) -> None:
        state, transitions, spec = self._state, self._transitions, job.spec
        state.add_job(job)
        early_events = state.pop_early_events(spec.job) if state.early_events else ()
        if rejection:
            transitions.reject_job(job, *rejection, is_registered=False)
            return
        transitions.register_job(job)
        if spec.gpu:
            self._fragmentation.observe_request(self._requests.get_request(job))
        for event in early_events:
            if reason := self.apply_event(event):
                self._output.result.refused_events.append((event, reason))
        if job.state == "waiting":
            transitions.route_job(job)

    def _apply_without_job(self, event: AnyJobEvent | InvalidSubmit) -> str | None:
        early_events = self._state.early_events
        if isinstance(event, InvalidSubmit):
            queue = event.within_queue or "default"
            spec = JobSubmitted(time=event.time, pool=event.pool, job=event.job, cpu=0, queue=queue)
            self._state.add_job(job := Job(spec, min(event.time, self._context.now)))
            self._transitions.reject_job(job, "invalid", _describe_invalid_submit(event), is_registered=False)
        elif not isinstance(event, JobCancelled | JobUpdated):
            return f"pool {event.pool} has no job {event.job}"
        elif (
            len(early_events) >= MAX_JOBS_WITH_EARLY_EVENTS
            or len(early_events.get(event.job, ())) >= MAX_EARLY_EVENTS_PER_JOB
        ):
            return f"pool {event.pool} has no job {event.job}, and too many events already wait for their submit"
        else:
            self._state.add_early_event(event)
        return None

    def cancel_job(self, job: Job) -> None:
        if job.array and job.state == "waiting":
            self._transitions.arrays.cancel_array(job, self._context.now)
        elif job.state == "waiting":
            self._transitions.end_job(job, "cancelled", "It was cancelled while it waited.")
        elif job.state == "running":
            self._transitions.stop_job(job, "cancelled", "It was cancelled.")
        elif job.state == "stopping" and job.stop_cause != "cancelled":
            self._state.update_job(job, stop_cause="cancelled")
            reason = "It was cancelled while it was being stopped."
            self._state.append_timeline_entry(job, self._context.now, "stopping", reason)

    def _apply_update(self, job: Job, event: JobUpdated) -> str | None:
        if event.deadline is not None and job.spec.runtime == "forever":
            return "a service never finishes, so it cannot have a `deadline`"
        state, now, changed_fields = self._state, self._context.now, []
        for field in ("priority", "deadline", "max_delay"):
            value, update_times = getattr(event, field), job.update_times or {}
            time = get_order_time(event.time, update_times.get(field, 0.0), now)
            if value is not None and job.end_time is None and time is not None:
                state.update_job(job, update_times=update_times | {field: time})
                if value != getattr(job, field):
                    state.update_job(job, **{field: value})
                    changed_fields.append(field)
        if changed_fields:
            state.append_timeline_entry(job, now, "updated", f"It has a new {' and '.join(changed_fields)}.")
            if job.state == "waiting":
                self._transitions.route_job(job)
            elif job.gpu_power_limit:
                self._transitions.record_update(job)
        if job.array:
            tasks = self._transitions.arrays.get_tasks(job).values()
            self._context.pending_tasks.extend(partial(self._apply_update, task, event) for task in tasks)
        return None

    def _apply_attempt_event(self, job: Job, event: AttemptEvent) -> str | None:
        state, now = self._state, self._context.now
        if event.attempt > job.attempt:
            return f"attempt {event.attempt} of job {event.job} has not been placed"
        if event.replica is not None and event.replica >= job.spec.replicas:
            return f"job {event.job} has no replica {event.replica}: they count from 0"
        if event.attempt < job.attempt or job.state not in LIVE_STATES:
            if not isinstance(event, JobStarted | JobProgress):
                self._nodes.remove_orphaned_attempt(event.job, event.attempt)
        elif isinstance(event, JobFinished):
            if event.replica not in job.finished_replicas:
                self._record_end(job, event)
            self._apply_finish(job, event)
        elif isinstance(event, JobStarted):
            record_start(state, job, event, now)
            if job.timeline[-1].kind == "placed":
                state.append_timeline_entry(job, now, "started", f"Attempt {job.attempt} started.")
        elif event.replica in job.ended_replicas:
            pass
        elif isinstance(event, JobProgress):
            self._transitions.record_progress(job, event)
        elif job.state == "stopping":
            self._record_end(job, event)
            self._transitions.end_replicas(job, _get_replicas(job, event), _describe_stop(job))
        elif isinstance(event, JobFailed):
            self._record_end(job, event)
            self._apply_failure(job, event)
        elif job.spec.external:
            self._external_jobs.requeue_job(job, event)
        elif event.node is not None:  # the pool lost its own stop decision in a restore
            self._record_end(job, event)
            reason = (
                f"Attempt {job.attempt} was stopped on {event.node}, by a decision of which the pool has no record."
            )
            replicas = _get_replicas(job, event)
            self._transitions.mark_replicas_lost(job, replicas, reason, 0.0, uses_retry=not job.spec.pausable)
        else:
            return f"no stop was ordered for job {event.job}: if it ended by itself, send job.failed or job.finished"
        return None

    def _record_end(self, job: Job, event: AttemptEvent) -> None:
        """Store the end time, the exit code and the cause in `event`. A gang keeps those of its first failure."""
        assert isinstance(event, AttemptEndEvent)
        record_end(self._state, job, event, self._context.now)
        if event.exit_code is not None and not job.exit_code:
            self._state.update_job(job, exit_code=event.exit_code)
        if type(event) is JobFailed and event.cause and job.state == "running":
            self._state.update_job(job, failure_cause=event.cause)

    def _apply_finish(self, job: Job, event: JobFinished) -> None:
        if event.cpu_used is not None:
            self._state.update_job(job, cpu_used=max(event.cpu_used, job.cpu_used or 0))
        if event.replica is not None or job.uses_retry:
            replicas = _get_replicas(job, event)
            self._state.update_job(job, finished_replicas=job.finished_replicas | replicas)
            # A command that exits with status 0 on SIGTERM has still exceeded its limit.
            is_timed_out = job.stop_cause == "time_limit" and (job.reported_end_time or 0.0) > job.stop_request_time
            if is_timed_out:
                self._transitions.end_replicas(job, replicas, _describe_stop(job))
                return
            if len(job.finished_replicas) < job.spec.replicas or (job.uses_retry and job.stop_cause == "failed"):
                reason = f"Not all replicas of attempt {job.attempt} finished."
                self._transitions.end_replicas(job, replicas, reason)
                return
        if job.failure_cause:  # it had finished before the stop for its `time_limit`
            self._state.update_job(job, failure_cause=None)
        self._nodes.health.record_success(job)
        self._transitions.finish_job(job)

    def _apply_failure(self, job: Job, event: JobFailed) -> None:
        replicas = _get_replicas(job, event)
        is_whole_attempt = event.replica is None or job.spec.replicas == 1
        subject = "Attempt" if is_whole_attempt else f"Replica {event.replica} of attempt"
        detail = (
            event.reason or FAILURE_DETAILS.get(event.cause) or (event.exit_code and f"exit status {event.exit_code}")
        )
        reason = f"{subject} {job.attempt} failed{f': {detail}' if detail else ''}."
        self._nodes.health.record_failure(job, replicas, event)
        if len(job.ended_replicas | replicas) < job.spec.replicas:
            self._transitions.stop_job(job, "failed", f"{reason} A gang needs all of its replicas.", uses_retry=True)
        self._state.update_job(job, uses_retry=True)
        self._transitions.end_replicas(job, replicas, reason)


def _check_queue(job: Job, event: AnyJobEvent | InvalidSubmit) -> str | None:
    """Return the reason for refusing `event` if `job` is outside its `within_queue`."""
    if event.within_queue and not is_within_queue(job.spec.queue, event.within_queue):
        return f"job {event.job} is not in queue {event.within_queue}, to which this topic is bound"
    return None


def _describe_stop(job: Job) -> str:
    if job.stop_cause == "time_limit":
        return f"Attempt {job.attempt} ran out of time: its time_limit is {format_duration(job.spec.time_limit or 0)}."
    return f"Attempt {job.attempt} stopped ({job.stop_cause})."


def _get_replicas(job: Job, event: AttemptEvent) -> frozenset[int]:
    return frozenset(range(job.spec.replicas) if event.replica is None else (event.replica,))


def _describe_invalid_submit(event: InvalidSubmit) -> str:
    return f"The submit is invalid: {event.cause}"


def _needs_new_reject(job: Job, event: InvalidSubmit) -> bool:
    """Return whether `event` resubmits the rejected `job` and is invalid for a different cause."""
    reason = _describe_invalid_submit(event)
    if job.submit_digest is not None:
        return job.is_replaceable and job.submit_digest != hash_invalid_submit(reason)
    return job.is_replaceable and job.timeline[-1].reason != reason


def _is_same_submit(job: Job, spec: JobSubmitted) -> bool:
    """Return whether `spec` equals `job.spec`, ignoring `time`, `traceparent`, `signature` and `within_queue`."""
    if job.submit_digest is not None:
        return matches_submit_digest(job.submit_digest, hash_submit(spec))
    known = job.spec
    normalized = msgspec.structs.replace(
        spec, time=known.time, traceparent=known.traceparent, signature=known.signature, within_queue=known.within_queue
    )
    return (normalized if job.end_time is None else compact_spec(normalized)) == known
