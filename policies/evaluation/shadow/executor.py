"""Simulates executors for a shadow scheduler's attempts, using the runtimes of the real attempts.

Real reports refer to attempts that the shadow did not place, so they are not forwarded to its scheduler. They determine
a job's runtime, and the shadow attempt ends that long after its own start.
"""

import heapq
import math
from collections.abc import Iterable, Mapping

from msgspec import structs

from policies.contract.decisions import AnyDecision, End, Place, Reject, Stop
from policies.contract.events import (
    AttemptEvent,
    JobCancelled,
    JobProgress,
    JobStopped,
    JobSubmitted,
    NodeUp,
    PoolEvent,
    RunningAttempt,
    ScheduleUpdated,
)
from policies.contract.values import HOUR, MINUTE
from policies.evaluation.shadow.observed_outcomes import ObservedOutcome
from policies.state.pool import PoolState
from policies.state.records import Job

STALE_SUBMIT_SECONDS = 2 * MINUTE
ORPHAN_TTL_SECONDS = HOUR  # for reports on jobs with no submit
EMPTY_OUTCOME = ObservedOutcome()


class ShadowExecutor:
    def __init__(self, state: PoolState, outcomes: dict[str, ObservedOutcome]) -> None:
        self._state, self.outcomes = state, outcomes
        self._parent_job_ids: set[str] = set()
        self._changed: dict[str, ObservedOutcome | None] = {}
        self._checks = sorted((0.0, job.id) for job in state.jobs.values() if job.end_time is None)
        self._next_cleanup_time = 0.0

    def get_next_wake_time(self) -> float:
        return self._checks[0][0] if self._checks else math.inf

    def pop_changes(self) -> Mapping[str, ObservedOutcome | None]:
        """Return and clear the outcomes to journal, by job id. None marks a deletion."""
        changed, self._changed = self._changed, {}
        return changed

    def pop_due_events(self, now: float) -> list[PoolEvent]:
        """Return the simulated executor reports that are due at `now`."""
        if now >= self._next_cleanup_time:
            self._next_cleanup_time = now + ORPHAN_TTL_SECONDS
            self._parent_job_ids = {
                job_id for job in self._state.jobs.values() if job.end_time is None for job_id in job.pending_parents
            }
            for job_id, outcome in list(self.outcomes.items()):
                if not self._is_expected(job_id) and outcome.last_report_time < now - ORPHAN_TTL_SECONDS:
                    self._delete_outcome(job_id)
        job_ids: dict[str, None] = {}
        while self._checks and self._checks[0][0] <= now:
            job_ids[heapq.heappop(self._checks)[1]] = None
        jobs = filter(None, map(self._state.jobs.get, job_ids))
        return [event for job in jobs if job.end_time is None and (event := self._check_job(job, now))]

    def translate_event(self, now: float, event: PoolEvent, sent_time: float) -> PoolEvent | None:
        """Return the real `event` adapted for the shadow scheduler, or None if it must not be forwarded."""
        if isinstance(event, AttemptEvent):
            if type(event) is not JobProgress and (outcome := self._get_outcome_for_update(event.job, now)):
                outcome.record_report(event)
            return None
        if isinstance(event, JobSubmitted):
            self._parent_job_ids.update(event.parents)
            is_stale = now - sent_time > STALE_SUBMIT_SECONDS and self._state.find_job(event.job) is None
            if (is_stale or event.job in self.outcomes) and (outcome := self._get_outcome_for_update(event.job, now)):
                outcome.is_submit_stale |= is_stale
            return structs.replace(event, payload=None)  # so that its `place` cannot be executed
        if isinstance(event, ScheduleUpdated):
            return structs.replace(event, template=event.template | {"payload": None})
        if isinstance(event, NodeUp):
            # The runtime and draw under another GPU power limit are never observed, so the shadow sets none.
            event = structs.replace(event, gpu_power_limit_range=None)
            return event if event.running is None else self._translate_heartbeat(now, event)
        return event

    def apply_decisions(self, now: float, decisions: Iterable[AnyDecision]) -> None:
        """Schedule checks and delete outcomes according to the shadow scheduler's `decisions`."""
        for decision in decisions:
            if isinstance(decision, Place | Stop):
                heapq.heappush(self._checks, (now, decision.job))
            elif isinstance(decision, End | Reject) and decision.job in self.outcomes:
                self._delete_outcome(decision.job)

    def _is_expected(self, job_id: str) -> bool:
        """Return whether `job_id` is a job of the shadow, or a task that an unfinished array may still create."""
        array = self._state.jobs.get(job_id.rpartition("_")[0])
        return job_id in self._state.jobs or bool(array and array.array and array.end_time is None)

    def _translate_heartbeat(self, now: float, event: NodeUp) -> NodeUp:
        """Record the attempt starts that `event` implies, and return `event` with the shadow attempts in `running`."""
        for reported in event.running or ():
            attempt = self.outcomes.get(reported.job, EMPTY_OUTCOME).attempts.get(reported.attempt)
            is_new_start = reported.job in self._state.jobs and (attempt is None or attempt.start is None)
            if is_new_start and (outcome := self._get_outcome_for_update(reported.job, now)):
                outcome.get_attempt(reported.attempt).record_start(event.time)
        shadow_jobs = self._state.jobs_by_node.get(event.node, {}).values()
        return structs.replace(
            event, running=tuple(RunningAttempt(job=job.id, attempt=job.attempt) for job in shadow_jobs)
        )

    def _get_outcome_for_update(self, job_id: str, now: float) -> ObservedOutcome | None:
        """Return the outcome of `job_id` and mark it as changed, or return None if the shadow's job has ended."""
        if (job := self._state.find_job(job_id)) and job.end_time is not None:
            return None
        outcome = self._changed[job_id] = self.outcomes.setdefault(job_id, ObservedOutcome())
        outcome.last_report_time = now
        heapq.heappush(self._checks, (now, job_id))
        return outcome

    def _delete_outcome(self, job_id: str) -> None:
        del self.outcomes[job_id]
        self._changed[job_id] = None

    def _check_job(self, job: Job, now: float) -> PoolEvent | None:
        spec, outcome = job.spec, self.outcomes.get(job.id, EMPTY_OUTCOME)
        if job.state == "stopping":
            return JobStopped(time=now, pool=spec.pool, job=job.id, attempt=job.attempt)
        is_historical = outcome.is_submit_stale and outcome.has_finished(spec)  # finished while the shadow was offline
        # Cancelling a parent would reject its children, so a historical parent is placed and finishes at once.
        if outcome.has_failed(spec) or (
            is_historical and job.state == "waiting" and job.id not in self._parent_job_ids
        ):
            return JobCancelled(time=now, pool=spec.pool, job=job.id)
        if job.state != "running":
            return None
        end_time = now if is_historical else self._estimate_end_time(job, outcome, now)
        if end_time <= now:
            return outcome.build_finish_event(job, max(end_time, job.placement_time))
        if end_time < math.inf:
            heapq.heappush(self._checks, (end_time, job.id))
        return None

    def _estimate_end_time(self, job: Job, outcome: ObservedOutcome, now: float) -> float:
        if outcome.has_finished(job.spec):
            return job.placement_time + outcome.compute_work_seconds(job.spec, now) - job.progress_seconds
        remaining = math.inf if job.expected_runtime is None else job.expected_runtime - job.progress_seconds
        # Wait for a real attempt that lags by under half of the remaining runtime. Otherwise use the estimate.
        real_start_time = outcome.get_running_start_time(job.spec)
        return (
            math.inf
            if real_start_time is not None and real_start_time < job.placement_time + remaining / 2
            else job.placement_time + remaining
        )
