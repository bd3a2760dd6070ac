"""The preemptible attempts, sorted and indexed once for all victim searches of a dispatch pass."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from policies.contract.values import MINUTE
from policies.placement.kernels import Bools, Ints
from policies.placement.node_arrays import NodeArrays
from policies.queueing.queues import QueueTree
from policies.scheduler.charges import QuotaCharges
from policies.state.records import Job

CHECKPOINT_COST_SECONDS = 5 * MINUTE  # the work that is assumed lost when a pausable job is stopped


class NodeRanking(NamedTuple):
    key: tuple[object, ...]
    is_candidate: Bools
    max_counts: Ints  # the replicas that fit on each node without its candidates
    nodes: Ints


class VictimIndex:
    """Each array has one element for each of `jobs`, which are sorted by cost. No attempt ends during a pass."""

    def __init__(
        self, jobs: list[Job], now: float, node_arrays: NodeArrays, queues: QueueTree, charges: QuotaCharges
    ) -> None:
        self.costs = {job.id: _compute_cost(job, now, charges) for job in jobs}
        self.jobs = jobs = sorted(jobs, key=lambda job: self.costs[job.spec.job])
        self.is_unclaimed: Bools = np.ones(len(jobs), np.bool_)
        self.is_running = np.array([job.state == "running" for job in jobs], np.bool_)
        self.is_bronze = np.array([job.spec.tier == "bronze" for job in jobs], np.bool_)
        self.is_pausable = np.array([job.spec.pausable for job in jobs], np.bool_)
        self.placement_times = np.array([job.placement_time for job in jobs], float)
        allocations = [node_arrays.allocations[job.spec.job] for job in jobs]
        self.allocation_rows = np.array([allocation.row for allocation in allocations], np.int64)
        self.is_constrained = np.array([not allocation.request.is_simple for allocation in allocations], np.bool_)
        paths: dict[str, int] = {}
        self.queue_indexes = np.array([paths.setdefault(job.spec.queue, len(paths)) for job in jobs], np.int64)
        self.queues = [queues.get_queue(path) for path in paths]
        self.index_by_id = {job.spec.job: index for index, job in enumerate(jobs)}
        self.indexes_by_node = defaultdict[int, list[int]](list)
        self.node_ranking: NodeRanking | None = None  # of the latest search
        pairs = []
        for index, job in enumerate(jobs):
            for node_index in dict.fromkeys(node_arrays.index[slot.node] for slot in job.slots):
                self.indexes_by_node[node_index].append(index)
                pairs.append((index, node_index))
        self._pair_jobs, self._pair_nodes = np.array(pairs, np.int64).reshape(-1, 2).T.copy()

    def mark_claimed(self, victims: Iterable[Job]) -> None:
        for victim in victims:
            if (index := self.index_by_id.get(victim.id)) is not None:
                self.is_unclaimed[index] = False

    def rank_nodes(self, is_candidate: Bools, node_count: int) -> Ints:
        """Return the indexes of the nodes with an attempt in `is_candidate`, by candidate count, then lowest cost."""
        nodes = self._pair_nodes[is_candidate[self._pair_jobs]]
        counts, first_pair = np.bincount(nodes, minlength=node_count), np.full(node_count, len(nodes))
        np.minimum.at(first_pair, nodes, np.arange(len(nodes)))
        order = np.argsort(counts * (len(nodes) + 1) + first_pair, kind="stable")
        return order[counts[order] > 0]


def _compute_cost(job: Job, now: float, charges: QuotaCharges) -> tuple[int, int, float]:
    """Return the sort key of `job`: stopping attempts first, then bronze, then by priority, then by the work lost."""
    if job.state == "stopping":
        return 0, 0, 0.0
    elapsed_seconds = now - job.placement_time
    lost_seconds = min(elapsed_seconds, CHECKPOINT_COST_SECONDS) if job.spec.pausable else elapsed_seconds
    return 1 if job.spec.tier == "bronze" else 2, job.priority, (lost_seconds + 1) * charges.compute_pool_share(job)
