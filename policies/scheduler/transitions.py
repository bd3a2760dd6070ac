"""Job state transitions. Each updates the store and the allocations, runs the hooks and emits its decision."""

import hashlib
import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
from msgspec import UNSET

from policies.accounting.pool_accounting import Accounting
from policies.contract.decisions import Defer, End, Outcome, Place, Reject, Slot, Stop, StopCause, TaskCounts
from policies.contract.events import JobProgress, JobSubmitted
from policies.contract.values import HOUR, MINUTE, format_duration, format_time
from policies.placement.placer import Placement
from policies.queueing.dependencies import DependencyGraph, describe_unmet_dependency
from policies.queueing.queues import Amounts, QueueTree
from policies.queueing.runtime_prediction import RuntimePredictor
from policies.scheduler.allocations import AttemptAllocator
from policies.scheduler.batch.array_tracker import ArrayTracker
from policies.scheduler.batch.attempt_timers import AttemptTimers, get_time_limit_end
from policies.scheduler.context import CycleContext
from policies.scheduler.output import RoundOutput
from policies.scheduler.planner_guard import GuardedPlanner
from policies.scheduler.waiting_jobs import WaitingJobs
from policies.state.attempt_times import extend_attempt
from policies.state.lateness import describe_lateness, get_lateness
from policies.state.lifecycle import JobState, LifecycleAction
from policies.state.pool import PoolState
from policies.state.records import Job, PlannedRun

PARENTS_PER_WORK_UNIT = 500
MAX_BACKOFF_SECONDS = HOUR
MIN_START_CHANGE_SECONDS = 30 * MINUTE
FIRST_REPLICA = frozenset({0})
ACTION_BY_OUTCOME: dict[Outcome, LifecycleAction] = {"finished": "finish", "failed": "fail", "cancelled": "cancel"}


@dataclass(eq=False)
class JobTransitions:
    _context: CycleContext
    _state: PoolState
    _output: RoundOutput
    _waiting_jobs: WaitingJobs
    _allocator: AttemptAllocator
    _queues: QueueTree
    _dependencies: DependencyGraph
    _predictor: RuntimePredictor
    _accounting: Accounting
    _planner: GuardedPlanner

    def __post_init__(self) -> None:
        self.arrays = ArrayTracker(self._state)
        self.time_limit_timers = AttemptTimers(self._state.live_jobs, get_time_limit_end)
        self.grace_timers = AttemptTimers(self._state.live_jobs, self.get_grace_end)
        self.ended_schedule_names: dict[str, None] = {}  # schedules of which a job has just ended

    def get_grace(self, job: Job) -> float:
        return self._context.scheduling.grace if job.spec.grace is None else job.spec.grace

    def get_grace_end(self, job: Job) -> float:
        return job.stop_request_time + self.get_grace(job) if job.state == "stopping" else math.inf

    def register_job(self, job: Job) -> None:
        """Count an admitted or restored `job` in its queue, and register its dependencies and timers."""
        if job.array or job.array_index is not None:
            self.arrays.register_job(job)
        if job.state != "waiting":
            (self.time_limit_timers if job.state == "running" else self.grace_timers).add_job(job)
        self._queues.count_unfinished_job(job.spec.queue, job.spec.user, 1)
        if job.pending_parents:
            self._dependencies.add_job(job)
            # Pending tasks are not journalled, so the updates from ended parents are repeated after a restart.
            for parent in map(self._state.find_job, job.pending_parents):
                if parent is not None and parent.end_time is not None:
                    self._notify_children(parent.id, parent.state)
        if job.spec.give_up_after is not None and not job.attempt:
            self._waiting_jobs.timers.add_timer(job.start_timeout_time, job, "give_up")

    def route_job(self, job: Job) -> None:
        """Choose the sub-state of a waiting `job`: blocked, deferred or queued. A preempting job is unchanged."""
        state, waiting_jobs, spec = self._state, self._waiting_jobs, job.spec
        now, queue_settings, parents = self._context.now, self._context.settings.queues, job.pending_parents
        if (wait_state := state.wait_states[spec.job]) != "blocked":
            if wait_state == "preempting":
                return
            waiting_jobs.block_job(job)
        if (
            (spec.after or spec.after_any or spec.after_failure or spec.start_after)
            and not parents
            and job.not_before <= now
        ):
            self._accounting.record_ready(now, job)
        if queue_settings and spec.queue not in queue_settings:
            self.announce_wait(job, "queue", None, f"Its queue {spec.queue} is no longer in the settings.")
        elif parents:
            others = f" and {len(parents) - 1} more" if len(parents) > 1 else ""
            unknown = "" if self._dependencies.find_parent_record(parents[0]) else ", which has not been submitted yet"
            self.announce_wait(job, "dependency", None, f"It depends on {parents[0]}{unknown}{others}.")
        elif job.not_before > now:
            waiting_jobs.timers.add_timer(job.not_before, job, "back_off")
            delay = format_duration(job.not_before - now)
            if job.attempt:
                reason = f"Retry {job.failure_count} of {spec.retries} starts in {delay}."
            else:
                reason = f"Its start_after is {format_time(job.not_before)}, in {delay}."
            self.announce_wait(job, "backoff" if job.attempt else "start_after", job.not_before, reason)
        elif job.array:
            self.arrays.mark_ready(job, now)
        elif state.switches.deferring and self._planner.should_plan_job(now, job):
            waiting_jobs.defer_job(job)
        else:
            waiting_jobs.enqueue_job(job)

    def reroute_waiting_jobs(self) -> None:
        """Add a pending task that calls `route_job` for each waiting job."""
        jobs = [job for job in self._state.jobs.values() if job.state == "waiting"]
        self._context.pending_tasks.extend(partial(self._route_if_waiting, job) for job in jobs)

    def announce_wait(
        self, job: Job, code: str, start_time: float | None, reason: str, plan: tuple[PlannedRun, ...] = ()
    ) -> None:
        """Emit `defer` for `job` if `code` or the first run of `plan` changed.

        Without `plan`, `start_time` is an estimate, and a change of it is emitted only if it exceeds both
        `MIN_START_CHANGE_SECONDS` and 25% of the remaining wait time.
        """
        state, now, previous_time = self._state, self._context.now, job.expected_start_time
        if plan and job.plan and (code, start_time, plan[0].region) == (job.code, previous_time, job.plan[0].region):
            state.update_job(job, plan=plan)
            return
        if not (plan or job.plan) and code == job.code and (start_time is None) == (previous_time is None):
            remaining_seconds = max((previous_time or 0) - now, 0)
            if abs((start_time or 0) - (previous_time or 0)) <= max(MIN_START_CHANGE_SECONDS, remaining_seconds / 4):
                return
        state.update_job(job, code=code, expected_start_time=start_time, plan=plan)
        state.append_timeline_entry(job, now, "deferred", reason)
        until, region = None if start_time is None else format_time(start_time), plan[0].region if plan else None
        traceparent = job.spec.traceparent or UNSET
        self._output.emit_decision(
            Defer(job=job.spec.job, code=code, until=until, region=region, reason=reason, traceparent=traceparent)
        )

    def start_job(self, job: Job, placement: Placement, charge: Amounts, reason: str) -> None:
        """Start the next attempt of `job` on `placement`, which the validator has admitted, and emit `place`."""
        state, spec, now = self._state, job.spec, self._context.now
        self._waiting_jobs.remove_job(job)
        state.start_attempt(job, job.attempt + 1, placement.region, placement.allocation.slots, now, charge)
        self._allocator.record_attempt(job, placement.allocation)
        self._accounting.record_start(now, job)
        if spec.time_limit or job.array_index is not None or job.attempt > 1:
            self._register_attempt(job)
        if planner_reason := self._planner.record_start(now, job):
            reason = f"{reason} {planner_reason}"
        state.append_timeline_entry(job, now, "placed", reason)
        gpu = spec.gpu
        if spec.gpu_memory:  # the share of the smallest GPU among the replicas
            gpu = spec.gpu_memory / min(state.get_node_spec(slot.node).gpu_memory or 1 for slot in job.slots)
        self._output.emit_decision(
            Place(
                job=spec.job,
                attempt=job.attempt,
                region=job.region,
                cpu=spec.cpu,
                memory=spec.memory,
                gpu=gpu,
                slots=job.slots,
                resources=spec.resources or UNSET,
                time_limit=spec.time_limit or UNSET,
                grace=UNSET if spec.grace is None else spec.grace,
                array_index=UNSET if job.array_index is None else job.array_index,
                schedule=job.schedule or UNSET,
                gpu_power_limit=job.gpu_power_limit or UNSET,
                signature=spec.signature or UNSET,
                payload=spec.payload,
                reason=reason,
                traceparent=spec.traceparent or UNSET,
            )
        )

    def adopt_attempt(self, job: Job, attempt: int, slots: tuple[Slot, ...], start_time: float) -> None:
        """Record `attempt`, which already runs in `slots`. It replaces any live one. Only `external` emits `place`."""
        state, now, is_cancelled = self._state, self._context.now, job.stop_cause == "cancelled"
        if job.state != "waiting":
            elapsed_seconds = job.get_work_seconds(self._release_attempt(job))
            state.requeue_job(job)
            state.update_job(job, progress_seconds=job.progress_seconds + elapsed_seconds * job.spec.pausable)
        self._dependencies.remove_job(job)
        self._waiting_jobs.remove_job(job)
        state.update_job(job, pending_parents=())
        state.start_attempt(job, attempt, state.get_node_spec(slots[0].node).region, slots, start_time, (0, 0, 0))
        self._allocator.restore_attempt(job)  # sets the charge
        self._accounting.record_start(now, job)
        self._register_attempt(job)
        self._planner.record_start(now, job, is_adopted=True)
        reason = f"Node {slots[0].node} reported attempt {attempt}, of which the pool had no record."
        if external := (spec := job.spec).external:
            reason = f"{external.scheduler} started it on {slots[0].node}."
            sizes: dict[str, Any] = {"cpu": spec.cpu, "memory": spec.memory, "gpu": spec.gpu, "slots": slots}
            self._output.emit_decision(Place(job=job.id, attempt=attempt, region=job.region, reason=reason, **sizes))
        state.append_timeline_entry(job, now, "placed", reason)
        if is_cancelled:
            self.stop_job(job, "cancelled", "It was cancelled.")

    def record_update(self, job: Job) -> None:
        self._planner.record_update(self._context.now, job)

    def record_progress(self, job: Job, event: JobProgress) -> None:
        self._accounting.record_progress(self._context.now, job, event)

    def stop_job(self, job: Job, cause: StopCause, reason: str, uses_retry: bool = False) -> None:
        self._state.request_stop(job, cause, self._context.now, uses_retry)
        self.grace_timers.add_job(job)
        self.emit_stop(job, job.attempt, job.slots, cause, reason)

    def emit_stop(self, job: Job, attempt: int, slots: tuple[Slot, ...], cause: StopCause, reason: str) -> None:
        """Emit `stop` for `attempt`, with no change to the state of `job`."""
        self._state.append_timeline_entry(job, self._context.now, "stopping", reason)
        grace, trace = self.get_grace(job), job.spec.traceparent or UNSET
        self._output.emit_decision(
            Stop(job=job.id, attempt=attempt, slots=slots, grace=grace, cause=cause, reason=reason, traceparent=trace)
        )

    def finish_job(self, job: Job) -> None:
        duration = format_duration(self._release_attempt(job) - job.attempt_start_time)
        self.end_job(job, "finished", f"Attempt {job.attempt} finished after {duration}.")
        self._predictor.record_finished_job(job)

    def mark_replicas_lost(
        self, job: Job, replicas: frozenset[int], reason: str, end_time: float, uses_retry: bool
    ) -> None:
        """End `replicas`, which are last known to have run at `end_time`, and stop the other replicas of `job`."""
        if replicas <= job.ended_replicas:
            return
        extend_attempt(self._state, job, end_time, self._context.now)
        if job.state == "running":
            self.stop_job(job, "lost", reason, uses_retry)
        elif uses_retry:  # the replicas may still be running, so only a retry may run the job again
            self._state.update_job(job, uses_retry=True)
        self.end_replicas(job, replicas, reason)

    def end_replicas(self, job: Job, replicas: frozenset[int], reason: str) -> None:
        """Record that `replicas` have ended. If they were the last, `job` is requeued or ends with `reason`."""
        self._state.update_job(job, ended_replicas=job.ended_replicas | replicas)
        if len(job.ended_replicas) == job.spec.replicas:
            self._requeue_or_end_job(job, reason)

    def _requeue_or_end_job(self, job: Job, reason: str) -> None:
        """Handle an attempt whose replicas have all ended without finishing `job`."""
        state, spec, now = self._state, job.spec, self._context.now
        end_time = self._release_attempt(job)
        state.update_job(job, failure_count=job.failure_count + job.uses_retry)
        if job.stop_cause == "cancelled":
            return self.end_job(job, "cancelled", "It was cancelled, and has stopped.")
        if job.is_placeholder:
            return self.end_job(job, "failed", f"{reason} Its submit was lost in a restore, so it cannot run again.")
        if job.failure_count > spec.retries:
            retries = f"All {spec.retries} retries are used." if spec.retries else "It has no retries."
            return self.end_job(job, "failed", f"{reason} {retries}")
        state.requeue_job(job)
        if job.uses_retry:
            backoff_seconds = self._context.scheduling.retry_backoff * 2 ** min(job.failure_count - 1, 20)
            state.update_job(job, not_before=now + min(backoff_seconds, MAX_BACKOFF_SECONDS))
        elif spec.pausable:
            elapsed_seconds = max(job.get_work_seconds(min(end_time, job.stop_request_time)), 0)
            state.update_job(job, progress_seconds=job.progress_seconds + elapsed_seconds)
        state.append_timeline_entry(job, now, "requeued", reason)
        return self.route_job(job)

    def end_job(self, job: Job, outcome: Outcome, reason: str) -> None:
        reason = self._close_job(job, ACTION_BY_OUTCOME[outcome], reason, is_registered=True)
        decision = End(job=job.spec.job, outcome=outcome, reason=reason, traceparent=job.spec.traceparent or UNSET)
        if job.exit_code or (job.exit_code == 0 and outcome == "finished"):
            decision.exit_code = job.exit_code
        if job.failure_cause and outcome == "failed":
            decision.cause = job.failure_cause
        if progress := job.array:
            decision.tasks = TaskCounts(progress.finished_count, progress.failed_count, progress.cancelled_count)
        if lateness := get_lateness(job, self._context.now):
            decision.late_seconds = round(lateness.seconds, 3)
        self._output.emit_decision(decision)

    def reject_job(self, job: Job, code: str, reason: str, is_registered: bool = True) -> None:
        """Reject a waiting `job`. `is_registered` is false if `register_job` was not called for it."""
        if job.array:  # none of its tasks has started
            for task in list(self.arrays.get_tasks(job).values()):
                self.reject_job(task, code, reason)
        self._state.update_job(job, code=code)
        reason = self._close_job(job, "reject", reason, is_registered)
        traceparent = job.spec.traceparent or UNSET
        self._output.emit_decision(Reject(job=job.spec.job, code=code, reason=reason, traceparent=traceparent))

    def _register_attempt(self, job: Job) -> None:
        if job.attempt > 1:
            self._state.update_job(job, exit_code=None, failure_cause=None)
        if job.spec.time_limit:
            self.time_limit_timers.add_job(job)
        if job.array_index is not None:
            self.arrays.record_start(job, self._context.now)

    def _route_if_waiting(self, job: Job) -> None:
        if job.state == "waiting":
            self.route_job(job)

    def _close_job(self, job: Job, action: LifecycleAction, reason: str, is_registered: bool) -> str:
        """Apply the terminal `action`. Return `reason` with the job's energy usage and lateness appended."""
        state, now = self._state, self._context.now
        if job.state == "waiting":
            self._waiting_jobs.remove_job(job)
        state.end_job(job, action, now)
        if is_registered:
            self._queues.count_unfinished_job(job.spec.queue, job.spec.user, -1)
            if job.pending_parents:
                self._dependencies.remove_job(job)
            if usage := self._accounting.record_end(now, job):
                reason = f"{reason} {usage}"
            if job.array is None:
                self._planner.record_end(now, job)
            if job.array or job.array_index is not None or job.schedule:
                self._record_batch_end(job)
        if job.spec.payload is not None or job.spec.signature is not None:
            state.update_job(job, spec=compact_spec(job.spec))
        if (job.deadline is not None or job.max_delay is not None) and (lateness := describe_lateness(job, now)):
            reason = f"{reason} {lateness}"
        state.append_timeline_entry(job, now, job.state, reason)
        self._notify_children(job.spec.job, job.state)
        return reason

    def _record_batch_end(self, job: Job) -> None:
        """Record the end of `job`, which is an array, a task or a scheduled job."""
        if job.array or job.array_index is not None:
            self.arrays.record_end(job)
        if job.schedule and job.array_index is None:
            self.ended_schedule_names[job.schedule] = None
        if job.array:
            for task_id in self._dependencies.list_awaited_tasks(job.id):
                if task_id not in self._state.jobs:  # it was never expanded
                    self._notify_children(task_id, "cancelled" if job.state == "cancelled" else "rejected")

    def _notify_children(self, parent_id: str, parent_state: JobState) -> None:
        """Add a pending task for each child of `parent_id`, so that a fan-out spans rounds and needs no recursion."""
        if self._dependencies.has_children(parent_id):
            update_child = partial(self._update_child, parent_id, parent_state)
            children = self._dependencies.pop_children(parent_id)
            self._context.pending_tasks.extend(partial(update_child, child) for child in children)

    def _update_child(self, parent_id: str, parent_state: JobState, child: Job) -> None:
        parents = child.pending_parents
        try:
            index = parents.index(parent_id)
        except ValueError:
            return
        if child.state != "waiting":
            return
        if not child.spec.accepts_parent_state(parent_id, parent_state):
            self.reject_job(child, "dependency", describe_unmet_dependency(child.spec, parent_id, parent_state))
            return
        self._context.budget.spent += len(parents) // PARENTS_PER_WORK_UNIT
        self._state.update_job(child, pending_parents=parents[:index] + parents[index + 1 :])
        if not child.pending_parents:
            self.route_job(child)

    def _release_attempt(self, job: Job) -> float:
        """Release the resources of the live attempt of `job`, and return the attempt's end time."""
        now = self._context.now
        end_time = now if job.reported_end_time is None else job.reported_end_time
        replicas = FIRST_REPLICA if job.spec.replicas == 1 else frozenset(range(job.spec.replicas))
        self._state.set_attempt_end(job, end_time, replicas)
        self._accounting.record_stop(now, job)
        self._planner.record_stop(now, job)
        self._allocator.release_attempt(job)
        if job.array_index is not None:
            self.arrays.record_stop(job, now)
        return end_time


def compact_spec(spec: JobSubmitted) -> JobSubmitted:
    """Return `spec` without its signature and with a digest as its payload, which suffices to detect a duplicate."""
    if spec.payload is None:
        return spec if spec.signature is None else msgspec.structs.replace(spec, signature=None)
    digest = hashlib.sha256(msgspec.json.encode(spec.payload, order="sorted")).hexdigest()
    return msgspec.structs.replace(spec, payload=digest, signature=None)
