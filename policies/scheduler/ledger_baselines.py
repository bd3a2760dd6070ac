"""Finds each job's baseline for the savings ledger: when and where it could first have started.

A job that the planner defers gets its baseline at the first time at which a trial placement succeeds, within its
quota, budget and power limit, beside the baseline runs of the jobs deferred before it. A job placed outside its
`home` gets `home` as its baseline if it would have fitted there. Any other attempt is its own baseline, so waiting for
capacity saves nothing. Nothing here changes a decision, and a skipped check can only shorten a recorded deferral.
"""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from policies.accounting.actions import Pause
from policies.accounting.baseline_usage import compute_amounts
from policies.accounting.pool_accounting import Accounting
from policies.contract.decisions import Slot
from policies.placement import kernels as k
from policies.placement.placer import NodePlacer
from policies.placement.resource_request import ResourceRequest, ResourceRequestCache
from policies.planner.interface import Hold, PlannerAction, Release
from policies.queueing.order import get_expected_remaining_runtime, get_max_remaining_runtime
from policies.queueing.queues import QueueTree
from policies.scheduler.charges import QuotaCharges
from policies.scheduler.context import CycleContext
from policies.scheduler.planner_guard import GuardedPlanner
from policies.scheduler.waiting_jobs import WaitingJobs
from policies.scheduler.work_budget import COMPILED_ROWS_PER_UNIT
from policies.state.pool import PoolState
from policies.state.records import Job

MAX_GROUPS_PER_CHECK = 64
MAX_PAST_CHECKS = 16  # per cycle, at the ends of the baseline runs since the previous cycle
MIN_CHECK_INTERVAL_SECONDS = 1.0  # a busy pool runs hundreds of cycles in this time
TRIAL_WORK = 3

GroupKey = tuple[ResourceRequest, str, str | None]  # the request, the queue and `home`
TrialCache = dict[str, tuple[Slot, ...] | None]  # by region, the slots of one request's trial placement


@dataclass(eq=False)
class BaselineTracker:
    _context: CycleContext
    _state: PoolState
    _waiting_jobs: WaitingJobs
    _placer: NodePlacer
    _requests: ResourceRequestCache
    _queues: QueueTree
    _charges: QuotaCharges
    _accounting: Accounting
    _planner: GuardedPlanner

    def __post_init__(self) -> None:
        self._usage = self._accounting.ledger.baseline_usage
        self._groups: dict[GroupKey, deque[tuple[Job, int]]] = {}  # jobs without a baseline, and their attempt
        self._tracked_attempts: dict[str, int] = {}
        self._free_capacity: list[list[float]] | None = None  # by region index; valid during one check
        self._next_check_time = -math.inf
        self._skipped_check_time: float | None = None

    def observe_action(self, action: PlannerAction) -> None:
        """Update the baselines for `action`. Call it before `action` is applied."""
        if isinstance(action, Pause):
            if action.job.state == "running" and action.job.spec.pausable:
                self._state.update_account(action.job, is_paused_by_planner=True)
        # While any job is deferred, the plan also determines how long released jobs wait.
        elif isinstance(action, Hold) or (isinstance(action, Release) and not self._usage.is_empty):
            job = action.job
            if self._tracked_attempts.get(job.id) != job.attempt and self._needs_baseline(job, job.attempt):
                self._tracked_attempts[job.id] = job.attempt
                key = self._requests.get_request(job), job.spec.queue, job.spec.home
                self._groups.setdefault(key, deque()).append((job, job.attempt))

    def advance_time(self) -> Iterator[None]:
        """Run the checks that became due since the previous cycle. Call it before a cycle's events."""
        now = self._context.now
        is_due = now >= self._next_check_time
        if is_due and self._skipped_check_time is not None:
            skipped_time, self._skipped_check_time = self._skipped_check_time, None
            yield from self._check_waiting_jobs(skipped_time)
        for index, end_time in enumerate(self._usage.expire_baseline_runs(now)):
            if is_due and self._groups and index < MAX_PAST_CHECKS and end_time < now:
                yield from self._check_waiting_jobs(end_time)

    def update_baselines(self) -> Iterator[None]:
        """Update the ledger baselines. Call it after a cycle's placements."""
        context, placed_jobs = self._context, self._usage.placed_away_from_home
        if placed_jobs:
            self._usage.placed_away_from_home, self._free_capacity = [], None
            for job in placed_jobs:
                self._check_home(job)
                if context.budget.is_exhausted:
                    yield
        if self._groups and context.now < self._next_check_time:
            self._skipped_check_time = context.now
        elif self._groups:
            self._next_check_time = context.now + MIN_CHECK_INTERVAL_SECONDS
            yield from self._check_waiting_jobs(context.now)

    def _needs_baseline(self, job: Job, attempt: int) -> bool:
        if job.account is not None and job.account.baseline_region is not None:
            return False
        return job.state == "waiting" and job.attempt == attempt and self._waiting_jobs.is_planned(job)

    def _check_home(self, job: Job) -> None:
        home = job.spec.home
        if home is None or job.state != "running" or (job.regions is not None and home not in job.regions):
            return
        has_ranked_regions = self._planner.rank_regions(self._context.now, job) is not None
        if has_ranked_regions and self._fits_region(job, self._requests.get_request(job), home, {}):
            self._set_baseline(job, home, job.placement_time)

    def _check_waiting_jobs(self, time: float) -> Iterator[None]:
        budget, groups = self._context.budget, self._groups
        if not self._state.switches.placing:
            return
        self._free_capacity = None
        for key in list(islice(groups, MAX_GROUPS_PER_CHECK)):
            entries, trials = groups[key], TrialCache()
            while entries:
                job, attempt = entries[0]
                budget.spent += 1
                if self._needs_baseline(job, attempt):
                    if (region := self._find_region(job, key[0], trials)) is None:
                        break
                    self._set_baseline(job, region, time)
                entries.popleft()
                if self._tracked_attempts.get(job.id) == attempt:
                    del self._tracked_attempts[job.id]
                if budget.is_exhausted:
                    yield
            if not entries:
                del groups[key]
            elif len(groups) > MAX_GROUPS_PER_CHECK:
                groups[key] = groups.pop(key)
            if budget.is_exhausted:
                yield

    def _find_region(self, job: Job, request: ResourceRequest, trials: TrialCache) -> str | None:
        """Return `home` if `job` fits there, else the highest-ranked region in which it fits, or None.

        Preferring `home` prevents the ledger from crediting a region change.
        """
        if not self._is_within_quota(job):
            return None
        home, regions = job.spec.home, job.regions or list(self._placer.node_arrays.region_indexes)
        if home in regions and self._fits_region(job, request, home or "", trials):
            return home
        candidates = [name for name in regions if name != home and self._fits_region(job, request, name, trials)]
        ranking = self._planner.rank_regions(self._context.now, job) or () if len(candidates) > 1 else ()
        return next((region for region in (*ranking, *candidates) if region in candidates), None)

    def _is_within_quota(self, job: Job) -> bool:
        queues, spec = self._queues, job.spec
        for name, count in (spec.resources or {}).items():
            limit = self._context.settings.licences.get(name)
            if limit is not None and queues.licences_used[name] + count * spec.replicas > limit:
                return False
        if not queues.has_limits:
            return True
        charge = self._charges.compute_min_charge(job)
        return all(
            not amount or amount + used + max(excess, 0) <= limit
            for queue in queues.peek_queue(spec.queue).lineage
            for amount, used, excess, limit in zip(
                charge, queue.usage, self._usage.get_queue_excess(queue.path), queue.limit, strict=True
            )
        )

    def _fits_region(self, job: Job, request: ResourceRequest, region: str, trials: TrialCache) -> bool:
        placer, arrays, now = self._placer, self._placer.node_arrays, self._context.now
        if (region_index := arrays.region_indexes.get(region)) is None:
            return False
        free, excess = self._get_free_capacity()[region_index], self._usage.get_region_excess(region)
        for amount, free_amount, excess_amount in zip(compute_amounts(job), free, excess, strict=True):
            if amount and amount > free_amount - max(excess_amount, 0):
                return False
        if region not in trials:
            self._context.budget.spent += TRIAL_WORK + request.replicas * len(arrays.specs) // COMPILED_ROWS_PER_UNIT
            if placement := placer.find_placement(request, now, region):
                placer.release_placement(placement)
            trials[region] = placement.allocation.slots if placement else None
        slots = trials[region]
        return slots is not None and self._accounting.check_admission(now, job, region, slots) is None

    def _get_free_capacity(self) -> list[list[float]]:
        if self._free_capacity is None:
            arrays = self._placer.node_arrays
            nodes = arrays.nodes[:, : len(arrays.specs)]
            free = np.maximum(nodes[k.FREE_CPU : k.FREE_GPU + 1], 0) * nodes[k.SCHEDULABLE]
            self._free_capacity = np.array([self._placer.sum_by_region(row) for row in free]).T.tolist()
        return self._free_capacity

    def _set_baseline(self, job: Job, region: str, start_time: float) -> None:
        max_runtime = get_max_remaining_runtime(job, self._context.scheduling.assumed_runtime)
        end_time = start_time + get_expected_remaining_runtime(job, max_runtime)
        self._state.update_account(
            job, baseline_region=region, baseline_start_time=start_time, baseline_end_time=end_time
        )
        self._usage.add_baseline_run(job)
