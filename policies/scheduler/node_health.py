"""Attributes failed attempts to nodes, and quarantines a node that causes several in a row (status `set aside`).

A failure is attributed to the node if its executor sets `node_fault`, or if a retry then finishes on another node.
"""

from collections.abc import Callable
from dataclasses import dataclass

from policies.contract.events import JobFailed
from policies.contract.values import MINUTE, format_time
from policies.scheduler.context import CycleContext
from policies.scheduler.output import RoundOutput
from policies.state.pool import PoolState
from policies.state.records import Job, Node

FAILURE_WEIGHT = 0.1  # of the latest attempt, in a node's failure rate
QUARANTINE_FAILURE_COUNT = 3  # distinct jobs, with no success in between
QUARANTINE_SECONDS = 15 * MINUTE
MAX_QUARANTINED_SHARE = 0.2  # of the pool: if more nodes fail jobs, the nodes are not the cause
MAX_UNATTRIBUTED_FAILURES = 20  # job ids retained per node
DEGRADED_MODE = "nodes-set-aside"


@dataclass(eq=False)
class NodeHealthTracker:
    _context: CycleContext
    _state: PoolState
    _output: RoundOutput
    _refresh_node: Callable[[Node], None]

    def __post_init__(self) -> None:
        self.quarantine_end_times: dict[str, float] = {}  # by node name

    def restore_node(self, node: Node) -> None:
        if node.quarantine_end_time > self._context.now:
            self.quarantine_end_times[node.name] = node.quarantine_end_time
            self._update_mode()

    def record_success(self, job: Job) -> None:
        state = self._state
        for slot in job.slots:
            if (node := state.nodes[slot.node]).failure_rate:
                rate = node.failure_rate * (1 - FAILURE_WEIGHT)
                rate = rate if rate > 0.001 else 0.0
                state.update_node(node, failure_rate=rate, failed_jobs=(), unattributed_failures=())
                self._refresh_node(node)
        for name in job.failed_nodes:
            if (failed_node := state.nodes.get(name)) and job.id in failed_node.unattributed_failures:
                self._count_fault(failed_node, job)
                self._refresh_node(failed_node)

    def record_failure(self, job: Job, replicas: frozenset[int], event: JobFailed) -> None:
        if event.node_fault is False or (event.cause and not event.node_fault):
            return
        state, names = self._state, sorted({job.slots[replica].node for replica in replicas})
        for name in names:
            node = state.nodes[name]
            increment = FAILURE_WEIGHT / len(names) * (1 - node.failure_rate)
            state.update_node(node, failure_rate=node.failure_rate + increment)
            if len(names) == 1 and event.node_fault:
                self._count_fault(node, job)
            elif len(names) == 1 and job.failure_count < job.spec.retries and name not in job.failed_nodes:
                state.update_job(job, failed_nodes=(*job.failed_nodes, name)[-MAX_UNATTRIBUTED_FAILURES:])
                job_ids = (*node.unattributed_failures, job.id)[-MAX_UNATTRIBUTED_FAILURES:]
                state.update_node(node, unattributed_failures=job_ids)
            self._refresh_node(node)

    def reset_node(self, node: Node) -> None:
        """Clear the failure history of `node`, and end its quarantine."""
        self._state.update_node(
            node, failure_rate=0.0, failed_jobs=(), unattributed_failures=(), quarantine_end_time=0.0
        )
        if self.quarantine_end_times.pop(node.name, None):
            self._update_mode()

    def end_quarantines(self) -> None:
        for name in [name for name, end_time in self.quarantine_end_times.items() if end_time <= self._context.now]:
            del self.quarantine_end_times[name]
            self._update_mode()
            self._refresh_node(self._state.nodes[name])

    def _count_fault(self, node: Node, job: Job) -> None:
        state = self._state
        if job.id not in node.failed_jobs:
            state.update_node(node, failed_jobs=(*node.failed_jobs, job.id)[-QUARANTINE_FAILURE_COUNT:])
        max_count = MAX_QUARANTINED_SHARE * (len(state.schedulable_nodes) - 1)
        if len(node.failed_jobs) == QUARANTINE_FAILURE_COUNT and len(self.quarantine_end_times) < max_count:
            end_time = self.quarantine_end_times[node.name] = self._context.now + QUARANTINE_SECONDS
            state.update_node(node, quarantine_end_time=end_time, failed_jobs=())
            self._update_mode()

    def _update_mode(self) -> None:
        end_times, modes = self.quarantine_end_times, self._output.degraded_modes
        if not end_times:
            modes.pop(DEGRADED_MODE, None)
            return
        name, end_time = next(reversed(end_times.items()))
        others = f", as are {len(end_times) - 1} more" if len(end_times) > 1 else ""
        modes[DEGRADED_MODE] = (
            f"node {name} is set aside until {format_time(end_time)}{others}: it caused {QUARANTINE_FAILURE_COUNT} "
            "jobs in a row to fail. `node.resume` readmits it"
        )
