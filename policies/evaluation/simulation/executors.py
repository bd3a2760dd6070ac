"""Simulated executors: an attempt starts when placed, runs for its remaining runtime, and stops immediately."""

import heapq
import math
from collections import Counter, deque
from collections.abc import Callable, Mapping

from msgspec import Struct, structs

from policies.contract.decisions import AnyDecision, End, JobDecision, Place, PowerCap, Reject, Slot, Stop
from policies.contract.events import (
    ActualJobBehavior,
    Event,
    JobFailed,
    JobFinished,
    JobProgress,
    JobStopped,
    JobSubmitted,
    NodeUp,
    ScheduleUpdated,
)
from policies.contract.parse import build_period_submit
from policies.contract.values import MINUTE
from policies.evaluation.simulation.power_profiles import SimulatedPower

JobKey = tuple[str, str]  # pool and id
DEFAULT_ACTUAL = ActualJobBehavior()
FIRST_READING_SECONDS = MINUTE  # after the start of an attempt without a GPU power limit
ExecutorEvent = JobStopped | JobFinished | JobFailed | JobProgress


class SimulatedAttempt(Struct, frozen=True, gc=False):
    attempt: int
    start: float
    end: float  # of its work, at the present speed
    cores: float
    slots: tuple[Slot, ...]
    exit_time: float  # before `end` if it fails
    will_fail: bool = False
    power: SimulatedPower | None = None  # set if the job has a `power_profile`

    def compute_energy_kwh(self, time: float) -> float | None:
        return self.power.compute_energy_kwh(time) if self.power else None


class SimulatedExecutors:
    """A job with neither a stated nor an actual runtime runs until an event ends it."""

    def __init__(self, actuals: Mapping[JobKey, ActualJobBehavior]) -> None:
        """`actuals` is not copied, so the caller may add a job's entry at any time before its start."""
        self._actuals = actuals
        self._inherited_actuals: dict[JobKey, ActualJobBehavior] = {}  # of tasks and scheduled jobs
        # Maps a job and attempt to the fraction of its runtime after which it fails, or None.
        self.failure_injector: Callable[[JobKey, int], float | None] | None = None
        self.specs: dict[JobKey, JobSubmitted] = {}
        self._schedule_specs: dict[JobKey, JobSubmitted] = {}  # by pool and schedule name
        self._resubmits: dict[JobKey, JobSubmitted] = {}  # the latest repeated submit of each id
        self._replaceable: set[JobKey] = set()  # rejected jobs, whose next submit replaces the spec
        self.runs: dict[JobKey, SimulatedAttempt] = {}
        self._remaining_seconds: dict[JobKey, float] = {}  # of paused jobs
        self._end_heap: list[tuple[float, int, JobKey, int]] = []
        self._sequence = 0
        self._replies: list[JobStopped | JobProgress] = []  # to decisions of the latest round
        self._reading_times = deque[tuple[float, JobKey, int]]()
        self._node_cores: dict[str, float] = {}
        self._busy_millis: Counter[str] | None = None  # by node; built on first use

    def observe_event(self, event: Event) -> None:
        """Track submits, nodes and failures. Call this for every `event` sent to the scheduler."""
        if type(event) is JobSubmitted:
            if self.specs.setdefault(key := (event.pool, event.job), event) is not event:
                self._resubmits[key] = event
        elif type(event) is ScheduleUpdated:
            self._schedule_specs[event.pool, event.schedule] = build_period_submit(event, event.time)
        elif type(event) is NodeUp:
            self._node_cores[event.node] = event.cpu
        elif type(event) is JobFailed:
            key = event.pool, event.job
            if (run := self.runs.get(key)) and run.attempt == event.attempt:
                self._remove_attempt(key)

    def get_runtime(self, key: JobKey) -> float:
        runtime = self._get_actual(key).runtime
        stated = self.specs[key].runtime if runtime is None else runtime
        return math.inf if stated is None or isinstance(stated, str) else stated

    def apply_decision(self, now: float, decision: AnyDecision) -> None:
        if type(decision) is Reject:
            self._replaceable.add((decision.pool, decision.job))
        elif self._replaceable and isinstance(decision, JobDecision):
            self._replace_spec((decision.pool, decision.job))
        if type(decision) is Place:
            self._start_attempt(now, decision)
        elif type(decision) is Stop:
            self._stop_attempt(now, decision)
        elif type(decision) is PowerCap:
            self._set_power_limit(now, decision)
        elif type(decision) is End and (key := (decision.pool, decision.job)) in self.runs:
            self._remove_attempt(key)

    def get_next_time(self) -> float | None:
        """Return the time of the next event from `pop_due_events`, or None."""
        if self._replies:
            return self._replies[0].time
        ends = self._end_heap
        while ends and not self._get_exiting_attempt(ends[0]):
            heapq.heappop(ends)
        if self._reading_times and not (ends and ends[0][0] < self._reading_times[0][0]):
            return self._reading_times[0][0]
        return ends[0][0] if ends else None

    def pop_due_events(self, now: float) -> list[ExecutorEvent]:
        events: list[ExecutorEvent] = [*self._replies]
        self._replies.clear()
        while self._reading_times and self._reading_times[0][0] <= now:
            time, key, attempt = self._reading_times.popleft()
            if (run := self.runs.get(key)) and run.attempt == attempt and time < run.exit_time:
                events.append(_build_progress(time, key, run))
        while self._end_heap and self._end_heap[0][0] <= now:
            time, _, key, attempt = entry = heapq.heappop(self._end_heap)
            if not (run := self._get_exiting_attempt(entry)):
                continue
            self._remove_attempt(key)
            (pool, job), kwh = key, run.compute_energy_kwh(time)
            if run.will_fail:
                event = JobFailed(time=time, pool=pool, job=job, attempt=attempt, reason="injected", energy_kwh=kwh)
                events.append(event)
                continue
            cpu_used = self._get_actual(key).cpu
            events.append(
                JobFinished(time=time, pool=pool, job=job, attempt=attempt, cpu_used=cpu_used, energy_kwh=kwh)
            )
        return events

    def get_added_load(self, node: str) -> float:
        """Return the fraction of the CPU of `node` that running attempts actually use."""
        if self._busy_millis is None:
            self._busy_millis = Counter()
            for run in self.runs.values():
                _add_cpu_usage(self._busy_millis, run, 1)
        return self._busy_millis[node] / 1000 / cores if (cores := self._node_cores.get(node)) else 0.0

    def _get_actual(self, key: JobKey) -> ActualJobBehavior:
        return self._inherited_actuals.get(key) or self._actuals.get(key, DEFAULT_ACTUAL)

    def _replace_spec(self, key: JobKey) -> None:
        if key in self._replaceable:
            self._replaceable.remove(key)
            if spec := self._resubmits.pop(key, None):
                self.specs[key] = spec

    def _inherit_spec(self, key: JobKey, decision: Place) -> None:
        """Give a task or a scheduled job, which has no submit, the spec and actual behaviour of its source."""
        source = decision.pool, decision.schedule or decision.job.rpartition("_")[0]
        spec = (self._schedule_specs if decision.schedule else self.specs)[source]
        self.specs[key] = structs.replace(spec, job=decision.job, array=None)
        if source in self._actuals:
            self._inherited_actuals[key] = self._actuals[source]

    def _start_attempt(self, now: float, decision: Place) -> None:
        key = decision.pool, decision.job
        if key in self.runs:
            self._remove_attempt(key)
        if decision.attempt == 1 and (decision.schedule or type(decision.array_index) is int):
            self._inherit_spec(key, decision)
        actual = self._get_actual(key)
        remaining_seconds = self._remaining_seconds[key] if key in self._remaining_seconds else self.get_runtime(key)
        end, power = now + remaining_seconds + (actual.resume if decision.attempt > 1 else 0), None
        if actual.power_profile:
            power = SimulatedPower(actual.power_profile, len(decision.slots), now, decision.gpu_power_limit or None)
            end = now + (end - now) / power.speed
            if not decision.gpu_power_limit:
                self._reading_times.append((now + FIRST_READING_SECONDS, key, decision.attempt))
        failure_fraction = (
            self.failure_injector(key, decision.attempt) if self.failure_injector and end < math.inf else None
        )
        cores = decision.cpu if actual.cpu is None else actual.cpu
        exit_time = end if failure_fraction is None else now + failure_fraction * (end - now)
        will_fail = failure_fraction is not None
        run = SimulatedAttempt(decision.attempt, now, end, cores, decision.slots, exit_time, will_fail, power)
        if self._busy_millis is not None:
            _add_cpu_usage(self._busy_millis, run, 1)
        self._put_attempt(key, run)

    def _stop_attempt(self, now: float, decision: Stop) -> None:
        key, kwh = (decision.pool, decision.job), None
        if (run := self.runs.get(key)) and run.attempt == decision.attempt:
            if self.specs[key].pausable:
                work_seconds = max(run.end - now, 0) * (run.power.speed if run.power else 1)
                self._remaining_seconds[key] = min(
                    self._remaining_seconds.get(key, self.get_runtime(key)), work_seconds
                )
            kwh = run.compute_energy_kwh(now)
            self._remove_attempt(key)
        self._replies.append(JobStopped(time=now, pool=key[0], job=key[1], attempt=decision.attempt, energy_kwh=kwh))

    def _set_power_limit(self, now: float, decision: PowerCap) -> None:
        """Apply `decision`, and report the energy until `now`. It has no effect on a job without a `power_profile`."""
        key = decision.pool, decision.job
        if (run := self.runs.get(key)) and run.attempt == decision.attempt and run.power:
            previous_speed = run.power.speed
            run.power.set_limit(now, decision.gpu_power_limit)
            end, exit_time = (
                now + (time - now) * previous_speed / run.power.speed for time in (run.end, run.exit_time)
            )
            self._put_attempt(key, structs.replace(run, end=end, exit_time=exit_time))
            self._replies.append(_build_progress(now, key, run))

    def _put_attempt(self, key: JobKey, run: SimulatedAttempt) -> None:
        self.runs[key] = run
        if run.exit_time < math.inf:
            self._sequence += 1
            heapq.heappush(self._end_heap, (run.exit_time, self._sequence, key, run.attempt))

    def _get_exiting_attempt(self, entry: tuple[float, int, JobKey, int]) -> SimulatedAttempt | None:
        """Return the attempt of the heap `entry`, or None if it was stopped or its exit time has changed."""
        run = self.runs.get(entry[2])
        return run if run and run.attempt == entry[3] and run.exit_time == entry[0] else None

    def _remove_attempt(self, key: JobKey) -> SimulatedAttempt:
        run = self.runs.pop(key)
        if self._busy_millis is not None:
            _add_cpu_usage(self._busy_millis, run, -1)
        return run


def _build_progress(time: float, key: JobKey, run: SimulatedAttempt) -> JobProgress:
    kwh = run.compute_energy_kwh(time)
    return JobProgress(time=time, pool=key[0], job=key[1], attempt=run.attempt, energy_kwh=kwh)


def _add_cpu_usage(busy_millis: Counter[str], run: SimulatedAttempt, sign: int) -> None:
    for slot in run.slots:
        busy_millis[slot.node] += sign * round(run.cores * 1000)
