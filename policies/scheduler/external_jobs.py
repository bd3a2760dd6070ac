"""Jobs that another scheduler starts. They are planned, never placed, and their reported attempts are adopted."""

from dataclasses import dataclass

from policies.contract.events import AttemptEvent, JobSubmitted
from policies.queueing.dependencies import DependencyGraph
from policies.queueing.queues import QueueTree
from policies.scheduler.admission import AdmissionControl
from policies.scheduler.context import CycleContext
from policies.scheduler.transitions import JobTransitions
from policies.scheduler.waiting_jobs import WaitingJobs
from policies.state.attempt_times import record_end
from policies.state.pool import PoolState
from policies.state.records import Job

EDITABLE_FIELDS = (
    *("spec", "regions", "priority", "deadline", "max_delay", "pending_parents"),
    *("expected_runtime", "runtime_bound", "runtime_low_estimate", "expected_cores"),
)


@dataclass(eq=False)
class ExternalJobHandler:
    _context: CycleContext
    _state: PoolState
    _transitions: JobTransitions
    _admission: AdmissionControl
    _waiting_jobs: WaitingJobs
    _queues: QueueTree
    _dependencies: DependencyGraph

    def replace_spec(self, job: Job, spec: JobSubmitted) -> str | None:
        """Apply an edit in the other scheduler to `job`, unless it has started. Return the reason for a refusal."""
        if job.state != "waiting":
            return None
        edited = self._admission.build_job(spec)
        if rejection := self._admission.find_rejection(edited):
            return rejection.reason
        self._queues.count_unfinished_job(job.spec.queue, job.spec.user, -1)
        self._dependencies.remove_job(job)
        self._waiting_jobs.block_job(job)
        self._state.update_job(job, **{name: getattr(edited, name) for name in EDITABLE_FIELDS})
        self._state.update_job(job, code="", plan=(), expected_start_time=None)  # so that a new `defer` is emitted
        self._transitions.register_job(job)
        self._transitions.route_job(job)
        return None

    def requeue_job(self, job: Job, event: AttemptEvent) -> None:
        """End the running attempt of `job` at the time of `event`, and requeue `job` without using a retry."""
        record_end(self._state, job, event, self._context.now)
        reason = f"Attempt {job.attempt} was requeued by its own scheduler."
        self._transitions.end_replicas(job, frozenset(range(job.spec.replicas)), reason)
