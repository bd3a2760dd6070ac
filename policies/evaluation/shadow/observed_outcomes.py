"""A job's observed outcome. Reports come from several topics, so merging them is order-independent."""

from typing import Literal

import msgspec
from msgspec import Struct

from policies.contract.decisions import AnyDecision, End, Place, Reject, Stop
from policies.contract.events import (
    MAX_REPLICAS,
    AttemptEndEvent,
    AttemptEvent,
    JobCancelled,
    JobFailed,
    JobFinished,
    JobStarted,
    JobStopped,
    JobSubmitted,
)
from policies.contract.values import parse_time
from policies.state.attempt_energy import ALL_REPLICAS
from policies.state.energy_records import WATT_SECONDS_PER_KWH
from policies.state.records import Job

FROM_DECISION = MAX_REPLICAS  # as `replica`: the report is inferred from a decision. No real replica has this index


class ObservedAttempt(Struct, omit_defaults=True):
    start: float | None = None
    end: float | None = None
    failed: bool = False
    finished: frozenset[int] = frozenset()  # replica indexes
    nodes: tuple[str, ...] = ()
    cpu_used: float | None = None
    # An executor's own times replace those of decisions and heartbeats, which include any outage in between.
    is_start_reported: bool = False
    is_end_inferred: bool = False
    energy_kwh: dict[int, float] = {}  # by replica, from the events that ended them
    energy_excludes: Literal["cpu", "gpu"] | None = None

    def compute_mean_watts(self, replica_count: int) -> float | None:
        """Return the measured draw of one replica, or None unless each one reported its energy at its end."""
        if self.start is None or self.end is None or self.end <= self.start:
            return None
        if ALL_REPLICAS not in self.energy_kwh and len(self.energy_kwh) < replica_count:
            return None
        kwh = self.energy_kwh.get(ALL_REPLICAS, sum(self.energy_kwh.values()))
        return kwh * WATT_SECONDS_PER_KWH / (self.end - self.start) / replica_count

    def record_start(self, time: float, is_reported: bool = False) -> None:
        if self.start is None or is_reported > self.is_start_reported:
            self.start, self.is_start_reported = time, is_reported
        elif is_reported == self.is_start_reported:
            self.start = min(self.start, time)

    def record_end(self, time: float, is_inferred: bool) -> None:
        if self.end is None or is_inferred < self.is_end_inferred:
            self.end, self.is_end_inferred = time, is_inferred
        elif is_inferred == self.is_end_inferred:
            self.end = max(self.end, time)


class ObservedOutcome(Struct, omit_defaults=True):
    last_report_time: float = msgspec.field(default=0.0, name="heard")
    is_submit_stale: bool = msgspec.field(default=False, name="seen_late")  # see STALE_SUBMIT_SECONDS
    attempts: dict[int, ObservedAttempt] = {}

    def get_attempt(self, attempt_number: int) -> ObservedAttempt:
        return self.attempts.setdefault(attempt_number, ObservedAttempt())

    def record_report(self, event: AttemptEvent) -> None:
        attempt = self.get_attempt(event.attempt)
        if isinstance(event, JobStarted):
            return attempt.record_start(event.time, is_reported=event.replica != FROM_DECISION)
        if not isinstance(event, AttemptEndEvent):
            return None
        attempt.record_end(event.time, is_inferred=event.replica == FROM_DECISION)
        if event.energy_kwh is not None:
            attempt.energy_kwh[ALL_REPLICAS if event.replica is None else event.replica] = event.energy_kwh
            attempt.energy_excludes = event.energy_excludes
        attempt.failed |= isinstance(event, JobFailed)
        if isinstance(event, JobFinished):
            attempt.finished |= {ALL_REPLICAS if event.replica is None else event.replica}
            attempt.cpu_used = attempt.cpu_used if event.cpu_used is None else event.cpu_used
        return None

    def record_heartbeat(self, attempt_number: int, node: str, time: float) -> bool:
        """Record that `node` listed the attempt at `time`. Return whether it is that node's first such heartbeat."""
        attempt = self.get_attempt(attempt_number)
        if is_new := node not in attempt.nodes:
            attempt.nodes += (node,)
            attempt.record_start(time)
        return is_new

    @property
    def last_attempt(self) -> ObservedAttempt:
        return self.attempts[max(self.attempts)] if self.attempts else ObservedAttempt()

    def has_finished(self, spec: JobSubmitted) -> bool:
        last = self.last_attempt
        return not last.failed and (ALL_REPLICAS in last.finished or len(last.finished) >= spec.replicas)

    def has_failed(self, spec: JobSubmitted) -> bool:
        return self.last_attempt.failed and sum(attempt.failed for attempt in self.attempts.values()) > spec.retries

    def get_running_start_time(self, spec: JobSubmitted) -> float | None:
        last = self.last_attempt
        has_ended = last.failed or self.has_finished(spec) or (last.end is not None and not last.finished)
        return None if has_ended else last.start

    def list_run_intervals(self, spec: JobSubmitted, now: float) -> list[tuple[float, float, ObservedAttempt]]:
        """Return (start, end, attempt) tuples. A missing start is inferred from `spec.runtime` or the previous end."""
        intervals, ready_time = [], spec.time
        for _, attempt in sorted(self.attempts.items()):
            is_running = attempt is self.last_attempt and self.get_running_start_time(spec) is not None
            if (end := now if is_running else attempt.end) is None:
                continue
            runtime = spec.runtime if isinstance(spec.runtime, float | int) else end - ready_time
            start = max(end - runtime, ready_time) if attempt.start is None else attempt.start
            intervals.append((min(start, end), end, attempt))
            ready_time = end
        return intervals

    def build_finish_event(self, job: Job, end_time: float) -> JobFinished:
        """Return the event with which the attempt of `job` would end at `end_time`, at the observed usage."""
        spec, last = job.spec, self.last_attempt
        watts, seconds = last.compute_mean_watts(spec.replicas), end_time - job.placement_time
        return JobFinished(
            time=end_time,
            pool=spec.pool,
            job=spec.job,
            attempt=job.attempt,
            cpu_used=last.cpu_used,
            energy_kwh=None if watts is None else watts * spec.replicas * seconds / WATT_SECONDS_PER_KWH,
            energy_excludes=last.energy_excludes,
        )

    def compute_work_seconds(self, spec: JobSubmitted, now: float) -> float:
        """Return the runtime up to `now`, excluding attempts whose progress was lost."""
        intervals = self.list_run_intervals(spec, now)
        retained = [interval for interval in intervals[:-1] if spec.pausable and not interval[2].failed]
        return sum(end - start for start, end, _ in retained + intervals[-1:])


def convert_to_report(decision: AnyDecision) -> JobStarted | JobStopped | JobCancelled | None:
    """Return the job event implied by a `decision` of the live scheduler, or None."""
    time, pool = parse_time(decision.time), decision.pool
    match decision:
        case Place():
            return JobStarted(time=time, pool=pool, job=decision.job, attempt=decision.attempt, replica=FROM_DECISION)
        case Stop(cause="lost"):
            return JobStopped(time=time, pool=pool, job=decision.job, attempt=decision.attempt, replica=FROM_DECISION)
        case End(outcome="failed", tasks=msgspec.UNSET) | Reject():  # an array fails through its tasks
            return JobCancelled(time=time, pool=pool, job=decision.job)
    return None
