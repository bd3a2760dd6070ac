"""A simulation in which Lowtide sets only begin times, and a model of Slurm in each region starts the jobs."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from msgspec import structs

from policies.contract.decisions import AnyDecision, Defer, End, Reject
from policies.contract.events import (
    AttemptEndEvent,
    Event,
    ExternalScheduling,
    JobStarted,
    JobSubmitted,
    NodeDown,
    NodeDrain,
    NodeResume,
    NodeUp,
    PoolEvent,
)
from policies.errors import LowtideError
from policies.evaluation.simulation.executors import JobKey
from policies.evaluation.simulation.simulator import Simulator
from policies.evaluation.simulation.slurm_backfill import BackfillCluster
from policies.queueing.begin_times import (
    QueueWaitEstimator,
    compute_latest_begin,
    get_planned_start,
    should_change_begin,
)
from policies.scheduler.cycle import RoundResult

READY_CODES = ("capacity", "carbon", "price")  # any other `defer` is for a parent, a back-off or `start_after`


@dataclass(eq=False)
class SubmittedJob:
    spec: JobSubmitted
    index: int
    region: str
    begin_time: float = math.inf
    attempt: int = 0

    @property
    def is_flexible(self) -> bool:
        return self.spec.deadline is not None or self.spec.max_delay is not None


def convert_to_slurm_jobs(events: Sequence[Event]) -> list[Event]:
    """Return `events` with each job fixed to one region, its `home` if it has one, and never paused or slowed."""
    first_regions = {event.pool: event.region for event in reversed(events) if type(event) is NodeUp}

    def convert_job(spec: JobSubmitted) -> JobSubmitted:
        if spec.array:
            raise LowtideError(f"The model of Slurm takes no arrays: submit each task of {spec.job} as a job.")
        region = spec.home or (spec.regions[0] if spec.regions else first_regions.get(spec.pool, "default"))
        fields: dict[str, Any] = {"pausable": False, "slowable": None, "time_limit": None, "latency": None}
        runtime = spec.time_limit if spec.runtime is None else spec.runtime
        external = ExternalScheduling(scheduler="Slurm")
        return structs.replace(spec, regions=(region,), runtime=runtime, external=external, **fields)

    return [convert_job(event) if type(event) is JobSubmitted else event for event in events]


class SlurmSimulator(Simulator):
    """Its events must come from `convert_to_slurm_jobs`. Polls take no time."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._clusters = defaultdict[tuple[str, str], BackfillCluster](BackfillCluster)  # by pool and region
        self._jobs: dict[JobKey, SubmittedJob] = {}
        self._begin_heap: list[tuple[float, JobKey]] = []
        self._queue_waits = QueueWaitEstimator()
        # The baselines stand for tools that choose a start time and know nothing of Slurm's queue.
        self._learns_waits = all(each.settings.policy in ("lowtide", "learned") for each in self.schedulers.values())
        self._update_count = 0
        self._inflexible_waits: list[float] = []

    def run_rounds(self, until: float = math.inf) -> Iterator[RoundResult]:
        for result in super().run_rounds(until):
            for decision in result.decisions:
                self._apply_decision(decision)
            yield result

    def build_report(self) -> dict[str, float]:
        waits = {"inflexible_mean_wait_s": fmean(self._inflexible_waits)} if self._inflexible_waits else {}
        return super().build_report() | waits | {"begin_time_updates": self._update_count}

    def _get_next_time(self) -> float:
        if any(cluster.needs_pass for cluster in self._clusters.values()):
            return self.now
        heap = self._begin_heap
        while heap and self._jobs[heap[0][1]].begin_time != heap[0][0]:
            heapq.heappop(heap)
        if not heap:
            return super()._get_next_time()
        return min(super()._get_next_time(), heap[0][0])

    def _pop_inputs(self) -> Mapping[str, list[PoolEvent]]:
        inputs = {pool: list(map(self._observe_event, events)) for pool, events in super()._pop_inputs().items()}
        while self._begin_heap and self._begin_heap[0][0] <= self.now:
            begin_time, key = heapq.heappop(self._begin_heap)
            if (job := self._jobs[key]).begin_time == begin_time:
                self._clusters[key[0], job.region].add_eligible_job(job.spec, job.index)
        for (pool, _), cluster in self._clusters.items():
            for spec, nodes in cluster.run_pass(self.now) if cluster.needs_pass else ():
                inputs.setdefault(pool, []).extend(self._start_job(self._jobs[pool, spec.job], nodes))
        return inputs

    def _observe_event(self, event: PoolEvent) -> PoolEvent:
        """Apply `event` to the model, and return it as the bridge would send it."""
        if type(event) is JobSubmitted and event.regions and event.external:
            job = SubmittedJob(event, len(self._jobs), event.regions[0])
            if self._learns_waits and job.is_flexible:
                queue_wait = self._queue_waits.estimate_wait(self.now, job.region, event)
                job.spec = structs.replace(event, external=structs.replace(event.external, queue_wait=queue_wait))
            return self._jobs.setdefault((event.pool, event.job), job).spec
        if type(event) is NodeUp:
            self._clusters[event.pool, event.region].put_node(event)
        elif isinstance(event, NodeDown | NodeResume) or (type(event) is NodeDrain and event.start is None):
            for (pool, _), cluster in self._clusters.items():
                if pool == event.pool:
                    cluster.set_node_state(event.node, type(event) is NodeResume)
        elif isinstance(event, AttemptEndEvent):
            ended = self._jobs.get((event.pool, event.job))
            if ended and ended.attempt == event.attempt and ended.begin_time == math.inf:
                self._clusters[event.pool, ended.region].remove_job(event.job)
        return event

    def _start_job(self, job: SubmittedJob, nodes: list[str]) -> Iterator[JobStarted]:
        spec, now = job.spec, self.now
        self._queue_waits.record_start(job.region, spec, job.begin_time, now)
        if not (job.is_flexible or job.attempt):
            self._inflexible_waits.append(now - job.begin_time)
        job.begin_time, job.attempt = math.inf, job.attempt + 1
        for replica, node in enumerate(nodes):
            yield JobStarted(time=now, pool=spec.pool, job=spec.job, attempt=job.attempt, replica=replica, node=node)

    def _apply_decision(self, decision: AnyDecision) -> None:
        if not isinstance(decision, Defer | End | Reject):
            return
        if (job := self._jobs.get(key := (decision.pool, decision.job))) is None:
            return
        begin_time = math.inf
        if isinstance(decision, Defer) and decision.code in READY_CODES:
            begin_time = max(self._choose_begin_time(job, decision), self.now)
            if job.begin_time < math.inf and not should_change_begin(self.now, job.begin_time, begin_time):
                return
            self._update_count += begin_time > self.now or job.begin_time < math.inf
            heapq.heappush(self._begin_heap, (begin_time, key))
        job.begin_time = begin_time
        self._clusters[decision.pool, job.region].remove_job(decision.job)

    def _choose_begin_time(self, job: SubmittedJob, decision: Defer) -> float:
        assert job.spec.external
        queue_wait = job.spec.external.queue_wait
        if self._learns_waits:
            queue_wait = max(queue_wait, self._queue_waits.estimate_wait(self.now, job.region, job.spec))
        return min(get_planned_start(decision), compute_latest_begin(job.spec, queue_wait))
