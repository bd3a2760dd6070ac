"""Finds the smallest and cheapest set of attempts whose preemption lets a job start."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from policies.placement import kernels as k
from policies.placement.kernels import Bools, Ints
from policies.placement.placer import NodePlacer
from policies.placement.resource_request import ResourceRequest
from policies.queueing.pending_jobs import EquivalenceClass
from policies.queueing.queues import FairShareQueue, QueueTree
from policies.scheduler.charges import QuotaCharges
from policies.scheduler.victim_index import NodeRanking, VictimIndex
from policies.scheduler.work_budget import COMPILED_ROWS_PER_UNIT, SEARCH_WORK, WorkBudget
from policies.state.records import Job

EXTRA_CANDIDATE_NODES = 48  # in addition to one for each missing replica
MAX_CACHED_OPTIONS = 100_000


class PreemptionOption(NamedTuple):
    """The victims on one node, and the number of replicas that fit in the capacity they free."""

    stops_per_replica: float
    cost_per_replica: float
    node_index: int
    replica_count: int
    victims: list[Job]


OptionCache = dict[tuple[object, ...], PreemptionOption]
"""The options computed in this dispatch pass, by request, node state and candidates."""


@dataclass(eq=False, slots=True)
class VictimSearch:
    _budget: WorkBudget
    _placer: NodePlacer
    _queues: QueueTree
    _charges: QuotaCharges
    _index: VictimIndex
    _cache: OptionCache
    _job_class: EquivalenceClass
    _is_migration: bool  # the victims move to other nodes, so any pausable one is eligible

    def find_victims(self, is_candidate: Bools) -> list[Job] | None:
        """Return victims among the attempts of the index that `is_candidate` selects, or None if no set suffices."""
        arrays = self._placer.node_arrays
        self._budget.spent += SEARCH_WORK + (5 * len(is_candidate) + 10 * len(arrays.specs)) // COMPILED_ROWS_PER_UNIT
        if not is_candidate.any() or (quota_victims := self._find_quota_victims(is_candidate)) is None:
            return None
        is_candidate = is_candidate.copy()
        is_candidate[[self._index.index_by_id[job.id] for job in quota_victims]] = False
        with arrays.exclude_allocations(job.id for job in quota_victims):
            capacity_victims = self._find_capacity_victims(self._job_class.request, is_candidate, not quota_victims)
        if capacity_victims is None:
            return None
        victims = quota_victims + capacity_victims
        return victims if self._may_preempt_all(victims) else None

    def _find_quota_victims(self, is_candidate: Bools) -> list[Job] | None:
        """Return the attempts to stop so that the job exceeds no queue limit, or None if no set suffices."""
        queues, index, job_queue, charge = self._queues, self._index, self._job_class.queue, self._job_class.amounts
        if queues.find_exceeded_limit(job_queue, charge) is None:
            return []
        top_queue = next(queue for queue in job_queue.lineage if queue.find_exceeded_resource(charge) is not None)
        is_descendant = np.array([top_queue in queue.lineage for queue in index.queues], np.bool_)
        self._budget.spent += len(index.queues) // 50
        victims = []
        for job in map(index.jobs.__getitem__, (is_candidate & is_descendant[index.queue_indexes]).nonzero()[0]):
            self._budget.spent += 1
            if (exceeded := queues.find_exceeded_limit(job_queue, charge)) is None:
                break
            (limiting_queue, resource), victim_queue = exceeded, queues.get_queue(job.spec.queue)
            if job.quota_charge[resource] and limiting_queue in victim_queue.lineage and self._may_preempt(job):
                victims.append(job)
                queues.charge_usage(victim_queue, job.quota_charge, -1)
        is_sufficient = queues.find_exceeded_limit(job_queue, charge) is None
        for job in victims:
            queues.charge_usage(queues.get_queue(job.spec.queue), job.quota_charge, 1)
        return victims if is_sufficient else None

    def _may_preempt(self, job: Job) -> bool:
        """Return whether `job` is preemptible by its tier or state, or runs on borrowed quota."""
        if job.spec.tier == "bronze" or job.state == "stopping":
            return True
        if job.spec.pausable and (self._is_migration or self._job_class.request.constraints.tier == "gold"):
            return True
        return is_borrowing(self._queues.get_queue(job.spec.queue), self._job_class.queue)

    def _may_preempt_all(self, victims: list[Job]) -> bool:
        """Return whether each of `victims` is preemptible once the previous ones have released their quota."""
        queues, is_allowed = self._queues, True
        for job in victims:
            is_allowed &= self._may_preempt(job)
            queues.charge_usage(queues.get_queue(job.spec.queue), job.quota_charge, -1)
        for job in victims:
            queues.charge_usage(queues.get_queue(job.spec.queue), job.quota_charge, 1)
        return is_allowed

    def _find_capacity_victims(
        self, request: ResourceRequest, is_candidate: Bools, may_cache: bool
    ) -> list[Job] | None:
        placer = self._placer
        free_counts = placer.count_replicas(request)
        if (region_counts := placer.sum_by_region(free_counts)).max() >= request.replicas:
            return []
        max_counts, nodes = self._rank_nodes(request, is_candidate, may_cache and request.is_simple)
        if not len(regions := np.nonzero(placer.sum_by_region(max_counts) >= request.replicas)[0]):
            return None
        nodes = nodes[max_counts[nodes] > free_counts[nodes]]
        victim_sets = []
        for region in regions:
            missing_count = request.replicas - int(region_counts[region])
            indexes = nodes[placer.node_arrays.nodes[k.REGION, nodes] == region][
                : missing_count + EXTRA_CANDIDATE_NODES
            ]
            gains = np.minimum(max_counts[indexes] - free_counts[indexes], missing_count)
            rows = zip(indexes.tolist(), free_counts[indexes].tolist(), gains.tolist(), strict=True)
            options = [self._get_option(request, is_candidate, *row) for row in rows]
            self._budget.spent += len(options) // 3
            victims: dict[str, Job] = {}
            for option in sorted(options, key=lambda option: option[:3]):
                if missing_count > 0:
                    missing_count -= option.replica_count
                    victims |= {job.id: job for job in option.victims}
            victim_sets.append(list(victims.values()))
        return min(victim_sets, key=self._compute_total_cost, default=None)

    def _rank_nodes(self, request: ResourceRequest, is_candidate: Bools, may_cache: bool) -> tuple[Ints, Ints]:
        """Return `_count_replicas_without` for `request`, and the nodes with candidates, best first.

        The previous result is reused if no attempt has started since, and candidates differ only on claimed nodes.
        """
        index, arrays = self._index, self._placer.node_arrays
        is_claimed, key = arrays.nodes[k.CLAIMS, : len(arrays.specs)] > 0, (request, len(arrays.allocations))
        if may_cache and (previous := index.node_ranking) and previous.key == key:
            changed_jobs = (index.jobs[job_index] for job_index in (previous.is_candidate ^ is_candidate).nonzero()[0])
            if all(is_claimed[arrays.index[slot.node]] for job in changed_jobs for slot in job.slots):
                index.node_ranking = previous._replace(is_candidate=is_candidate)
                return previous.max_counts * ~is_claimed, previous.nodes
        max_counts = self._count_replicas_without(request, is_candidate)
        nodes = index.rank_nodes(is_candidate, len(max_counts))
        index.node_ranking = NodeRanking(key, is_candidate, max_counts, nodes) if may_cache else None
        return max_counts, nodes

    def _count_replicas_without(self, request: ResourceRequest, is_candidate: Bools) -> Ints:
        """Return how many replicas of `request` fit on each node without the attempts in `is_candidate`."""
        arrays, index = self._placer.node_arrays, self._index
        # The kernel cannot release affinity groups or extended resources, which only a constrained request reads.
        is_constrained = is_candidate & index.is_constrained & (not request.is_simple)
        job_ids = [index.jobs[job_index].id for job_index in is_constrained.nonzero()[0].tolist()]
        self._budget.spent += len(job_ids)
        rows = index.allocation_rows[is_candidate & ~is_constrained]
        with arrays.exclude_allocations(job_ids):
            limits = self._placer.filters.get_replica_limits(request)
            return k.count_replicas_without(
                arrays.nodes, arrays.scores, arrays.devices, arrays.runs, rows, limits, request.vector
            )

    def _get_option(
        self, request: ResourceRequest, is_candidate: Bools, node_index: int, free_count: int, gain: int
    ) -> PreemptionOption:
        index, node_state = self._index, self._placer.node_arrays.nodes[:, node_index].tobytes()
        job_indexes = [job_index for job_index in index.indexes_by_node[node_index] if is_candidate[job_index]]
        key = index, request.is_simple, request.vector.tobytes(), node_index, free_count, gain, node_state, *job_indexes
        if (option := self._cache.get(key)) is None or not request.is_simple:  # `key` omits jobs on other nodes
            if len(self._cache) >= MAX_CACHED_OPTIONS:
                self._cache.clear()
            candidates = [index.jobs[job_index] for job_index in job_indexes]
            option = self._cache[key] = self._compute_option(request, node_index, candidates, free_count, gain)
            self._budget.spent += 2 * len(job_indexes)
        return option

    def _compute_option(
        self, request: ResourceRequest, node_index: int, candidates: list[Job], free_count: int, gain: int
    ) -> PreemptionOption:
        """Release all `candidates`, then reallocate each one while `free_count + gain` replicas of `request` still fit.

        Two orders are tried, highest cost first and smallest first, and the option with the lower cost is returned.
        """
        arrays, get_share, victim_sets = self._placer.node_arrays, self._charges.compute_pool_share, []
        smallest_first = sorted(candidates, key=lambda job: (job.state == "stopping", get_share(job)))
        for jobs in (candidates[::-1], smallest_first):
            victims = []
            for job in jobs:
                arrays.charge_allocation(job.id, -1)
            for job in jobs:
                arrays.charge_allocation(job.id, 1)
                if self._count_node_replicas(request, node_index) < free_count + gain:
                    arrays.charge_allocation(job.id, -1)
                    victims.append(job)
            for job in victims:
                arrays.charge_allocation(job.id, 1)
            victim_sets.append(victims)
        victims = min(victim_sets, key=self._compute_total_cost)
        silver_count, stop_count, cost = self._compute_total_cost(victims)
        return PreemptionOption((1000 * silver_count + stop_count) / gain, cost / gain, node_index, gain, victims)

    def _count_node_replicas(self, request: ResourceRequest, node_index: int) -> int:
        arrays, limit = self._placer.node_arrays, int(self._placer.filters.get_replica_limits(request)[node_index])
        return min(limit, k.count_node_replicas(arrays.nodes, arrays.devices, request.vector, False, node_index))

    def _compute_total_cost(self, victims: list[Job]) -> tuple[int, int, float]:
        """Return the number of running silver `victims`, the number of running `victims`, and the work lost."""
        tiers = Counter(job.spec.tier for job in victims if job.state == "running")
        return tiers["silver"], tiers.total(), sum(self._index.costs[job.id][2] for job in victims)


def is_borrowing(queue: FairShareQueue, lender: FairShareQueue) -> bool:
    """Return whether `queue` exceeds its guarantee at every level of the tree that it does not share with `lender`."""
    ancestors = [ancestor for ancestor in queue.lineage if ancestor not in lender.lineage]
    return bool(ancestors) and all(ancestor.compute_guarantee_usage() > 1 for ancestor in ancestors)
