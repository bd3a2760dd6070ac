"""A model of Slurm's backfill scheduler for one cluster. It shares no code with Lowtide's placement.

Eligible jobs are considered by priority and then by submit order, as under `priority/basic` or `ACCRUE_ALWAYS`. One
that cannot start reserves whole nodes, at the earliest time that the time limits of running jobs allow. A later job
starts only if it disturbs no reservation. A job whose begin time has not come reserves nothing.
"""

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from policies.contract.events import JobSubmitted, NodeUp
from policies.contract.values import DAY, convert_to_millis

MAX_TESTED_JOBS = 500  # Slurm's default `bf_max_job_test`
BACKFILL_WINDOW_SECONDS = DAY  # Slurm's default `bf_window`: no later start is reserved
UNLIMITED_SECONDS = 365 * DAY

Amounts = tuple[int, int, int]  # millicores, bytes and thousandths of a GPU


class PendingJob(NamedTuple):
    rank: tuple[int, int]
    spec: JobSubmitted
    amounts: Amounts  # of one replica
    time_limit: float


@dataclass(eq=False)
class ModelNode:
    spec: NodeUp
    free: list[int]
    is_up: bool = True
    allocations: list[tuple[float, Amounts, str]] = field(default_factory=list)  # by the end of their time limit
    reservations: list[tuple[float, float]] = field(default_factory=list)  # of the current pass, by start

    def accepts_job(self, spec: JobSubmitted) -> bool:
        has_labels = not spec.selector or spec.selector.items() <= self.spec.labels.items()
        return self.is_up and has_labels and (not spec.gpu_models or self.spec.gpu_model in spec.gpu_models)

    def list_start_times(self, job: PendingJob, earliest_time: float) -> Iterator[float]:
        """Yield the first time, from `earliest_time` on, at which each further replica of `job` fits."""
        free, replica_count = self.free, 0
        for end_time, amounts, _ in ((earliest_time, (0, 0, 0), ""), *self.allocations):
            free = [free[0] + amounts[0], free[1] + amounts[1], free[2] + amounts[2]]
            for _ in range(replica_count, count := _count_replicas(free, job)):
                yield self.find_unreserved_time(max(end_time, earliest_time), job.time_limit)
            if (replica_count := count) == job.spec.replicas:
                return

    def find_unreserved_time(self, time: float, duration: float) -> float:
        for start, end in self.reservations:
            if start < time + duration and time < end:
                time = end
        return time

    def add_amounts(self, amounts: Amounts, sign: int) -> None:
        self.free = [free + sign * amount for free, amount in zip(self.free, amounts, strict=True)]


def _count_replicas(free: list[int], job: PendingJob) -> int:
    (cpu, memory, gpu), count = job.amounts, job.spec.replicas
    if cpu > free[0] or memory > free[1] or gpu > free[2]:
        return 0
    return count if count == 1 else min([count, *(a // b for a, b in zip(free, job.amounts, strict=True) if b)])


class BackfillCluster:
    def __init__(self) -> None:
        self._nodes: dict[str, ModelNode] = {}
        self._eligible: dict[str, PendingJob] = {}
        self._running: dict[str, list[ModelNode]] = {}
        self.needs_pass = False

    def put_node(self, spec: NodeUp) -> None:
        reserved = spec.reserved
        cpu, gpu = convert_to_millis(spec.cpu - reserved.cpu), convert_to_millis(spec.gpu - reserved.gpu)
        node = self._nodes.setdefault(spec.node, ModelNode(spec, []))
        node.spec, node.free, node.is_up = spec, [cpu, spec.memory - reserved.memory, gpu], spec.schedulable
        for _, amounts, _ in node.allocations:
            node.add_amounts(amounts, -1)
        self.needs_pass = True

    def set_node_state(self, name: str, is_up: bool) -> None:
        if node := self._nodes.get(name):
            node.is_up, self.needs_pass = is_up, True

    def add_eligible_job(self, spec: JobSubmitted, submit_index: int) -> None:
        amounts = convert_to_millis(spec.cpu), spec.memory, convert_to_millis(spec.gpu)
        time_limit = UNLIMITED_SECONDS if isinstance(spec.runtime, str | None) else spec.runtime
        self._eligible[spec.job] = PendingJob((-spec.priority, submit_index), spec, amounts, time_limit)
        self.needs_pass = True

    def remove_job(self, job_id: str) -> None:
        """Remove `job_id` from the queue, or free its allocation."""
        nodes = self._running.pop(job_id, [])
        for node in nodes:
            index = next(index for index, allocation in enumerate(node.allocations) if allocation[2] == job_id)
            node.add_amounts(node.allocations.pop(index)[1], 1)
        self.needs_pass |= self._eligible.pop(job_id, None) is not None or bool(nodes)

    def run_pass(self, now: float) -> Iterator[tuple[JobSubmitted, list[str]]]:
        """Start the jobs that may start at `now`. Yield each with the node of each replica."""
        self.needs_pass = False
        queue = heapq.nsmallest(MAX_TESTED_JOBS, self._eligible.values(), key=lambda job: job.rank)
        for node in self._nodes.values():
            node.reservations = []
        while queue:
            # A reservation matters only if a later job could otherwise start.
            while queue and not self._find_free_nodes(now, queue[-1]):
                queue.pop()
            if not queue:
                return
            job = queue.pop(0)
            if nodes := self._find_free_nodes(now, job):
                self._start_job(now, job, nodes)
                yield job.spec, [node.spec.node for node in nodes]
            else:
                self._reserve_nodes(now, job)

    def _find_free_nodes(self, now: float, job: PendingJob) -> list[ModelNode]:
        """Return a node for each replica of `job`, the fullest first, or an empty list."""
        nodes: list[ModelNode] = []
        for node in self._nodes.values():
            count = _count_replicas(node.free, job)
            if count and node.accepts_job(job.spec) and node.find_unreserved_time(now, job.time_limit) == now:
                nodes += [node] * count
        if len(nodes) < job.spec.replicas:
            return []
        return sorted(nodes, key=lambda node: (node.free[2], node.free[0]))[: job.spec.replicas]

    def _start_job(self, now: float, job: PendingJob, nodes: list[ModelNode]) -> None:
        del self._eligible[job.spec.job]
        self._running[job.spec.job] = nodes
        for node in nodes:
            node.add_amounts(job.amounts, -1)
            node.allocations = sorted([*node.allocations, (now + job.time_limit, job.amounts, job.spec.job)])

    def _reserve_nodes(self, now: float, job: PendingJob) -> None:
        nodes = [node for node in self._nodes.values() if node.accepts_job(job.spec)]
        start_time = math.nextafter(now, math.inf)  # also covers a running job that is past its time limit
        while start_time <= now + BACKFILL_WINDOW_SECONDS:
            times = (
                (time, index) for index, node in enumerate(nodes) for time in node.list_start_times(job, start_time)
            )
            earliest = heapq.nsmallest(job.spec.replicas, times)
            if len(earliest) < job.spec.replicas:
                return
            if earliest[-1][0] == earliest[0][0]:
                start_time = earliest[0][0]
                for index in {index for _, index in earliest} if start_time <= now + BACKFILL_WINDOW_SECONDS else ():
                    node = nodes[index]
                    node.reservations = sorted([*node.reservations, (start_time, start_time + job.time_limit)])
                return
            start_time = earliest[-1][0]
