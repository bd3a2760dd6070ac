"""Stops running attempts: for higher tiers, to reclaim a queue's guarantee, to defragment, and on overloaded nodes."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from policies.accounting.actions import PlacementDenial
from policies.contract.decisions import StopCause
from policies.contract.values import MINUTE
from policies.placement import kernels as k
from policies.placement.headroom import HeadroomTracker
from policies.placement.kernels import Bools
from policies.placement.placer import NodePlacer, Placement
from policies.queueing.pending_jobs import EquivalenceClass, PendingEntry
from policies.queueing.queues import FairShareQueue, QueueTree
from policies.scheduler.charges import QuotaCharges
from policies.scheduler.context import CycleContext
from policies.scheduler.placement_search import PlacementSearch
from policies.scheduler.transitions import JobTransitions
from policies.scheduler.victim_index import VictimIndex
from policies.scheduler.victims import OptionCache, VictimSearch, is_borrowing
from policies.scheduler.waiting_jobs import WaitingJobs
from policies.state.pool import PoolState
from policies.state.records import Job

CONFIRMATION_TIMEOUT_SECONDS = 2 * MINUTE  # after the grace period; a slower stop no longer counts as free capacity


class PreemptionClaim(NamedTuple):
    """Nodes that are closed to other jobs while `job` waits for its victims to stop."""

    job: Job
    victims: list[tuple[Job, int]]  # each with its attempt
    node_indexes: list[int]
    expiry_time: float


@dataclass(eq=False)
class Preemptor:
    _context: CycleContext
    _state: PoolState
    _transitions: JobTransitions
    _waiting_jobs: WaitingJobs
    _placer: NodePlacer
    _queues: QueueTree
    _charges: QuotaCharges
    _search: PlacementSearch

    def __post_init__(self) -> None:
        self.claims: dict[str, PreemptionClaim] = {}
        self.retry_time: float | None = None  # when `min_runtime` or the rate limit stops preventing a preemption
        self._quota_searches: set[str] = set()  # job ids, since `reset_retries`
        self._recent_stop_times: deque[float] = deque()  # of silver victims
        # These last for one pass. The key is `includes_all`, and each index has the number of live jobs at its build.
        self._indexes: dict[bool, tuple[VictimIndex, int]] = {}
        self._options: OptionCache = {}

    def reset_retries(self) -> None:
        self.retry_time = None
        self._quota_searches.clear()

    def may_preempt(self, job_class: EquivalenceClass) -> bool:
        if job_class.request.constraints.tier == "bronze" or not self._context.features.ranks_jobs:
            return False
        return bool(self._state.preemptible_jobs or self._find_lenders(job_class))

    def preempt_victims(self, entry: PendingEntry) -> bool:
        """Stop victims for `entry`. Return whether its job is now in the `preempting` sub-state."""
        job_class, job = entry.equivalence_class, entry.job
        lenders = self._find_lenders(job_class)
        index = self._get_index(includes_all=bool(lenders))
        is_candidate = self._select_candidates(index, job_class, lenders)
        victims = self._find_victims(index, job_class, is_candidate, is_migration=False)
        if not victims or not (node_indexes := self._simulate_placement(entry, victims, is_migration=False)):
            return False
        if job_class.request.constraints.tier == "gold" or all(victim.spec.tier == "bronze" for victim in victims):
            reason = f"It is preempted for {job.id}, a {job.spec.tier} job."
        else:
            reason = f"It ran on quota borrowed from queue {job.spec.queue}, which reclaims it for {job.id}."
        return self._claim_nodes(job, victims, node_indexes, "preempted", reason)

    def preempt_for_quota(self, entry: PendingEntry) -> bool:
        """Call `preempt_victims` for `entry` at most once between calls of `reset_retries`, since it is expensive."""
        if entry.job.id in self._quota_searches:
            return False
        self._quota_searches.add(entry.job.id)
        return self.preempt_victims(entry)

    def defragment_nodes(self, entry: PendingEntry) -> bool:
        """Migrate pausable jobs that fit on other nodes, if `entry` can then start. Return whether any was stopped."""
        request = entry.equivalence_class.request
        totals = [
            amount * request.replicas for amount in (request.cpu_millis, request.memory_bytes, request.gpu_millis)
        ]
        if not self._state.preemptible_jobs or (self._placer.node_arrays.sum_free_capacity() < totals).any():
            return False
        index = self._get_index(includes_all=False)
        is_movable = self._exclude_protected(index, index.is_unclaimed & index.is_running & index.is_pausable)
        victims = self._find_victims(index, entry.equivalence_class, is_movable, is_migration=True)
        if not victims or any(victim.deadline is not None for victim in victims):
            return False  # only the planner moves a job with a deadline, since it accounts for the restart
        if not (node_indexes := self._simulate_placement(entry, victims, is_migration=True)):
            return False
        reason = f"It fits elsewhere, and migrating it defragments the capacity that {entry.job.id} needs."
        return self._claim_nodes(entry.job, victims, node_indexes, "migrated", reason)

    def resolve_claims(self) -> Iterator[Job]:
        """Start a pass. Remove the satisfied, obsolete and expired claims, and requeue and yield their waiting jobs."""
        arrays = self._placer.node_arrays
        if self._indexes:
            self._indexes, self._options = {}, {}
        for job_id, claim in list(self.claims.items()):
            is_preempting = self._state.wait_states.get(job_id) == "preempting"
            is_stopping = any(job.state == "stopping" and job.attempt == attempt for job, attempt in claim.victims)
            if is_preempting and is_stopping and self._context.now < claim.expiry_time:
                continue
            del self.claims[job_id]
            for node_index in claim.node_indexes:
                arrays.nodes[k.CLAIMS, node_index] -= 1
                arrays.mark_freed(node_index)
            if is_preempting:
                self._waiting_jobs.enqueue_job(claim.job)
                yield claim.job

    def evict_bronze_jobs(self, headroom: HeadroomTracker) -> Iterator[None]:
        """Stop bronze attempts, newest first, on the nodes in `headroom.nodes_to_check` that exceed their limit."""
        budget = self._context.budget
        nodes, headroom.nodes_to_check = headroom.nodes_to_check, {}
        for node in nodes:
            budget.spent += 1
            if budget.is_exhausted:
                yield
            jobs = [job for job in self._state.jobs_by_node.get(node, {}).values() if job.spec.tier == "bronze"]
            millis_by_job = {
                job.id: 1000 * job.expected_cores * sum(slot.node == node for slot in job.slots)
                for job in jobs
                if job.state == "running"
            }
            limit_millis, load_millis = max(headroom.get_bronze_limit(node), 0), sum(millis_by_job.values())
            for job in sorted(jobs, key=lambda job: (job.placement_time, -job.priority), reverse=True):
                if load_millis > limit_millis + 1e-6 and millis_by_job.get(job.id):
                    limit, load = f"{limit_millis / 1000:.3g}", f"{load_millis / 1000:.3g}"
                    reason = f"Node {node} has headroom for {limit} bronze cores, and holds {load}."
                    self._transitions.stop_job(job, "preempted", reason)
                    load_millis -= millis_by_job[job.id]

    def _find_lenders(self, job_class: EquivalenceClass) -> list[FairShareQueue]:
        """Return the queues in the lineage of `job_class` whose unused guarantee covers its charge."""
        if not self._queues.has_guarantees:
            return []
        return [queue for queue in job_class.queue.lineage if queue.is_within_guarantee(job_class.amounts)]

    def _get_index(self, includes_all: bool) -> VictimIndex:
        """Return the index of this pass. Without `includes_all`, it covers only `state.preemptible_jobs`."""
        context, live_jobs = self._context, self._state.live_jobs
        if cached := self._indexes.get(includes_all):
            index, live_count = cached
            if live_count != len(live_jobs):  # attempts that started in this pass become candidates later
                self._schedule_retry(context.now + context.scheduling.min_runtime)
            return index
        claimed_ids = {job.id for claim in self.claims.values() for job, _ in claim.victims}
        overdue_time, get_grace = context.now - CONFIRMATION_TIMEOUT_SECONDS, self._transitions.get_grace
        jobs = [
            job
            for job in (live_jobs if includes_all else self._state.preemptible_jobs).values()
            if (job.spec.tier != "gold" and job.state == "running")
            or (
                job.state == "stopping"
                and job.id not in claimed_ids
                and job.stop_request_time + get_grace(job) > overdue_time
            )
        ]
        context.budget.spent += len(jobs)
        index = VictimIndex(jobs, context.now, self._placer.node_arrays, self._queues, self._charges)
        self._indexes[includes_all] = index, len(live_jobs)
        return index

    def _find_victims(
        self, index: VictimIndex, job_class: EquivalenceClass, is_candidate: Bools, is_migration: bool
    ) -> list[Job] | None:
        budget, placer, queues = self._context.budget, self._placer, self._queues
        search = VictimSearch(budget, placer, queues, self._charges, index, self._options, job_class, is_migration)
        return search.find_victims(is_candidate)

    def _select_candidates(
        self, index: VictimIndex, job_class: EquivalenceClass, lenders: list[FairShareQueue]
    ) -> Bools:
        is_always_eligible = ~index.is_running | index.is_bronze
        may_stop = index.is_pausable & (job_class.request.constraints.tier == "gold")
        if lenders:
            self._context.budget.spent += len(index.queues) // 3
            has_borrowed = [
                any(lender not in queue.lineage for lender in lenders) and is_borrowing(queue, job_class.queue)
                for queue in index.queues
            ]
            may_stop |= np.array(has_borrowed, np.bool_)[index.queue_indexes]
        is_candidate = self._exclude_protected(index, index.is_unclaimed & ~is_always_eligible & may_stop)
        is_candidate |= index.is_unclaimed & is_always_eligible
        return is_candidate

    def _exclude_protected(self, index: VictimIndex, is_selected: Bools) -> Bools:
        """Return `is_selected` without the attempts that have run for less than `min_runtime`.

        Schedule a retry for the oldest excluded attempt.
        """
        end_times = index.placement_times + self._context.scheduling.min_runtime
        is_protected = is_selected & (end_times > self._context.now)
        if is_protected.any():
            self._schedule_retry(float(end_times[is_protected].min()))
        is_unprotected: Bools = is_selected & ~is_protected
        return is_unprotected

    def _schedule_retry(self, time: float) -> None:
        self.retry_time = min(time, self.retry_time or time)

    def _simulate_placement(self, entry: PendingEntry, victims: list[Job], is_migration: bool) -> list[int]:
        """Return the indexes of the nodes allocated to `entry` without `victims`, or [] if it would not start.

        With `is_migration`, each victim retains its quota and must also fit in another placement.
        """
        placer, arrays, now = self._placer, self._placer.node_arrays, self._context.now
        placements: list[Placement] = []
        migrating, preempted = (victims, []) if is_migration else ([], victims)
        for job in preempted:
            self._charges.charge_quota(job, -1)
        with arrays.exclude_allocations(job.id for job in victims):
            if (result := self._search.find_placement(entry)) and not isinstance(result, PlacementDenial):
                placements.append(result[0])
                requests = (arrays.allocations[job.id].request for job in migrating)
                placements += filter(None, (placer.find_placement(request, now) for request in requests))
            for placement in placements:
                placer.release_placement(placement)
        for job in preempted:
            self._charges.charge_quota(job, 1)
        if len(placements) <= len(migrating):
            return []
        return sorted({arrays.index[slot.node] for slot in placements[0].allocation.slots})

    def _claim_nodes(
        self, job: Job, victims: list[Job], node_indexes: list[int], cause: StopCause, reason: str
    ) -> bool:
        """Stop `victims` and claim `node_indexes` for `job`. Return False if that would exceed `max_preemptions`."""
        now, scheduling, stop_times = self._context.now, self._context.scheduling, self._recent_stop_times
        running_victims = [victim for victim in victims if victim.state == "running"]
        silver_count = sum(victim.spec.tier == "silver" for victim in running_victims)
        while stop_times and stop_times[0] <= now - MINUTE:
            stop_times.popleft()
        # A job that alone exceeds the rate limit waits for a minute with no other preemption.
        exceeds_limit = silver_count and len(stop_times) + silver_count > scheduling.max_preemptions
        if exceeds_limit and (stop_times or not scheduling.max_preemptions):
            if stop_times:
                self._schedule_retry(stop_times[0] + MINUTE)
            return False
        stop_times.extend([now] * silver_count)
        for index, _ in self._indexes.values():
            index.mark_claimed(victims)
        for victim in running_victims:
            self._transitions.stop_job(victim, cause, reason)
        stop_time = now + max(map(self._transitions.get_grace, victims))
        expiry_time = stop_time + CONFIRMATION_TIMEOUT_SECONDS
        attempts = [(victim, victim.attempt) for victim in victims]
        self.claims[job.id] = PreemptionClaim(job, attempts, node_indexes, expiry_time)
        self._placer.node_arrays.nodes[k.CLAIMS, node_indexes] += 1
        self._waiting_jobs.timers.add_timer(expiry_time, job, "claim")
        self._waiting_jobs.mark_preempting(job)
        names = ", ".join(victim.id for victim in victims[:3]) + (f" and {len(victims) - 3} more" * (len(victims) > 3))
        self._transitions.announce_wait(job, "preemption", stop_time, f"It waits for {names} to stop.")
        return True
