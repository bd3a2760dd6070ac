"""Adopts attempts that executors report and the pool has no record of, as after a restore from an old backup.

Heartbeats and attempt events with `node` locate replicas. Once every replica of an attempt is located, the job runs in
those slots with no `place` decision, and the buffered events are applied. An unknown job gets a placeholder record.
"""

import math
from dataclasses import dataclass, field
from functools import partial

from policies.contract.decisions import Slot
from policies.contract.events import AnyAttemptEvent, JobStarted, JobSubmitted, NodeUp, RunningAttempt
from policies.scheduler.admission import AdmissionControl
from policies.scheduler.context import CycleContext
from policies.scheduler.job_events import JobEventHandler
from policies.scheduler.output import RoundOutput
from policies.scheduler.transitions import JobTransitions
from policies.scheduler.work_budget import EVENT_WORK
from policies.state.attempt_times import extend_attempt
from policies.state.event_order import MAX_CLOCK_SKEW_SECONDS
from policies.state.pool import RETENTION_SECONDS, PoolState
from policies.state.records import Job

MAX_PENDING_ATTEMPTS = 100_000
EVENT_LAG_SECONDS = 2.0  # attempt events and heartbeats use different topics, so the events may arrive this much later
DEGRADED_MODE = "restore"


@dataclass(slots=True)
class PendingAttempt:
    number: int
    first_report_time: float
    slots: dict[int, Slot] = field(default_factory=dict)  # by replica
    events: dict[tuple[type, int | None], AnyAttemptEvent] = field(default_factory=dict)  # by type and replica
    report: RunningAttempt | None = None  # None until a heartbeat lists the attempt


@dataclass(eq=False)
class AttemptRecovery:
    _context: CycleContext
    _state: PoolState
    _output: RoundOutput
    _transitions: JobTransitions
    _admission: AdmissionControl
    _job_events: JobEventHandler

    def __post_init__(self) -> None:
        self._pending: dict[str, PendingAttempt] = {}  # by job id, oldest first
        self._changed_job_ids: dict[str, None] = {}

    @property
    def is_paused(self) -> bool:
        return self._state.restore_end_time is not None

    def pause_placement(self, now: float) -> None:
        """Pause placement until every node that sends heartbeats has reported, for at most `silent_after`."""
        state = self._state
        state.restore_time = now
        state.unreported_nodes = {name for name, node in state.nodes.items() if node.sends_heartbeats and node.is_up}
        if state.unreported_nodes:
            state.restore_end_time = now + self._context.scheduling.silent_after

    def get_next_wake(self) -> float:
        if (end_time := self._state.restore_end_time) is not None:
            return end_time
        if not self._pending:
            return math.inf
        return next(iter(self._pending.values())).first_report_time + self._context.scheduling.silent_after

    def is_unknown_attempt(self, job_id: str, attempt: int) -> bool:
        """Return whether the pool has no record of having placed `attempt` of `job_id`."""
        return (job := self._state.find_job(job_id)) is None or attempt > job.attempt

    def record_heartbeat(self, event: NodeUp) -> None:
        state = self._state
        if state.restore_end_time is not None and event.time >= state.restore_time:
            state.unreported_nodes.discard(event.node)
            if not state.unreported_nodes:
                state.restore_end_time = min(state.restore_end_time, self._context.now + EVENT_LAG_SECONDS)
        for report in event.running or ():
            is_foreign = report.cpu is None and state.find_job(report.job) is None
            if is_foreign or not self.is_unknown_attempt(report.job, report.attempt):
                continue
            if pending := self._track_attempt(report.job, report.attempt):
                pending.report, pending.slots[report.replica or 0] = report, Slot(event.node, report.gpus)
                self._try_adopt(report.job)

    def buffer_event(self, event: AnyAttemptEvent) -> bool:
        """Buffer `event` of an unknown attempt. Return false if it belongs to an earlier job with the same id."""
        assert event.node is not None
        if job := self._state.find_job(event.job):
            if event.time < job.submit_time - (MAX_CLOCK_SKEW_SECONDS if self.is_paused else 0):
                return False
        elif event.time < self._context.now - RETENTION_SECONDS:
            return False
        if not (pending := self._track_attempt(event.job, event.attempt)):
            return False
        pending.events.setdefault((type(event), event.replica), event)
        is_external = bool(job and job.spec.external)
        if is_external or not isinstance(event, JobStarted):
            for replica in range(job.spec.replicas if job else 1) if event.replica is None else (event.replica,):
                pending.slots.setdefault(replica, Slot(event.node, ()))
        self._changed_job_ids[event.job] = None
        if is_external:  # immediately, since the same cycle may also end or requeue the attempt
            self._try_adopt(event.job)
        return True

    def reconcile_attempts(self) -> None:
        """Adopt or expire pending attempts. Call it after a cycle's events, so that their order is irrelevant."""
        state, now, tasks, budget = self._state, self._context.now, self._context.pending_tasks, self._context.budget
        if state.restore_end_time is not None and state.restore_end_time > now:
            description = "placement is paused after a restore, until the nodes have reported their work"
            self._output.degraded_modes[DEGRADED_MODE] = description
        elif state.restore_end_time is not None:
            state.restore_end_time = None
            self._output.degraded_modes.pop(DEGRADED_MODE, None)
            tasks.extend(partial(self._try_adopt, job_id, is_final=True) for job_id in self._pending)
        if self._changed_job_ids:
            tasks.extend(partial(self._try_adopt, job_id) for job_id in self._changed_job_ids)
            self._changed_job_ids = {}
        while self._pending and not (self.is_paused or budget.is_exhausted) and self.get_next_wake() <= now:
            budget.spent += EVENT_WORK
            self._try_adopt(job_id := next(iter(self._pending)), is_final=True)
            if pending := self._pending.pop(job_id, None):
                attempt = f"attempt {pending.number} of job {job_id}"
                reason = f"{attempt} has not been placed, and not all of its replicas were reported"
                self._output.result.refused_events.extend((event, reason) for event in pending.events.values())

    def _track_attempt(self, job_id: str, number: int) -> PendingAttempt | None:
        """Return the entry for attempt `number`, or None unless it is the highest of an unfinished or unknown job."""
        job, pending = self._state.find_job(job_id), self._pending.get(job_id)
        if (job and job.end_time is not None) or (pending is None and len(self._pending) >= MAX_PENDING_ATTEMPTS):
            return None
        if pending is None or pending.number < number:
            first_report_time = pending.first_report_time if pending else self._context.now
            pending = self._pending[job_id] = PendingAttempt(number, first_report_time)
        return pending if pending.number == number else None

    def _try_adopt(self, job_id: str, is_final: bool = False) -> None:
        """Adopt the pending attempt of `job_id` if all of its replicas are located.

        With `is_final`, an unknown job that no heartbeat lists is assumed to have only the reported replicas.
        """
        state, pending = self._state, self._pending.get(job_id)
        job = state.find_job(job_id)
        if pending is None:
            return
        if job and (job.end_time is not None or job.attempt >= pending.number):
            del self._pending[job_id]
            for event in pending.events.values():
                self._job_events.apply_event(event)
            return
        if not (job or pending.report or (is_final and pending.slots)):
            return
        replica_count = job.spec.replicas if job else pending.report.replicas if pending.report else len(pending.slots)
        if len(pending.slots) < replica_count:
            return
        slots = [slot for replica in range(replica_count) if (slot := pending.slots.get(replica))]
        if len(slots) < replica_count or not all((node := state.nodes.get(slot.node)) and node.spec for slot in slots):
            return
        del self._pending[job_id]
        self._adopt_attempt(job or self._add_placeholder(job_id, pending, replica_count), pending, slots)

    def _adopt_attempt(self, job: Job, pending: PendingAttempt, slots: list[Slot]) -> None:
        now = self._context.now
        start_time = max(_get_start_time(pending, now), job.submit_time)
        if job.state != "waiting":
            extend_attempt(self._state, job, start_time, now)
        for index, slot in enumerate(slots):  # no heartbeat names the devices of an external job's replicas
            slots[index] = self._assign_gpus(job, slot, slots[:index] if job.spec.external and job.spec.gpu else [])
        self._transitions.adopt_attempt(job, pending.number, tuple(slots), start_time)
        for event in sorted(pending.events.values(), key=lambda event: not isinstance(event, JobStarted)):
            self._job_events.apply_event(event)

    def _assign_gpus(self, job: Job, slot: Slot, sibling_slots: list[Slot]) -> Slot:
        """Return `slot`. If it lacks the devices of `job`, assume those that no other attempt uses."""
        gpu_count = 1 if job.spec.gpu_memory else math.ceil(job.spec.gpu)
        if len(slot.gpus) == gpu_count:
            return slot
        others = [other for other in self._state.jobs_by_node.get(slot.node, {}).values() if other is not job]
        used_gpus = {gpu for other in others for used in other.slots if used.node == slot.node for gpu in used.gpus}
        used_gpus.update(gpu for used in sibling_slots if used.node == slot.node for gpu in used.gpus)
        gpus = sorted(range(self._state.get_node_spec(slot.node).gpu), key=used_gpus.__contains__)
        return Slot(slot.node, tuple(sorted(gpus[:gpu_count])))

    def _add_placeholder(self, job_id: str, pending: PendingAttempt, replica_count: int) -> Job:
        """Add a record for an unknown job. Its tier is gold, since it cannot be restarted after a preemption."""
        report = pending.report or RunningAttempt(job=job_id)
        spec = JobSubmitted(
            time=_get_start_time(pending, self._context.now),
            pool=self._state.name,
            job=job_id,
            cpu=report.cpu or 0.0,
            memory=report.memory,
            gpu=report.gpu if report.gpu <= 1 else float(math.ceil(report.gpu)),
            replicas=replica_count,
            tier="gold",
        )
        job = self._admission.build_job(spec, is_placeholder=True)
        self._state.add_job(job)
        self._transitions.register_job(job)
        return job


def _get_start_time(pending: PendingAttempt, now: float) -> float:
    return min([now, *(event.time for event in pending.events.values())])
