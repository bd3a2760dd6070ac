"""Moves waiting jobs between their sub-states (see `WaitState`), and keeps the pending queue consistent with them."""

from dataclasses import dataclass

from policies.placement.resource_request import ResourceRequest, ResourceRequestCache
from policies.planner.interface import Release
from policies.queueing import order
from policies.queueing.backlog import BacklogEstimator
from policies.queueing.maintenance import MaintenanceFilter
from policies.queueing.pending_jobs import PendingJobs
from policies.queueing.queues import Amounts, FairShareQueue, QueueTree
from policies.scheduler.charges import QuotaCharges
from policies.scheduler.context import CycleContext
from policies.scheduler.timers import TimerQueue
from policies.state.pool import PoolState
from policies.state.records import Job


@dataclass(eq=False)
class WaitingJobs:
    _context: CycleContext
    _state: PoolState
    _queues: QueueTree
    _requests: ResourceRequestCache
    _charges: QuotaCharges

    def __post_init__(self) -> None:
        self.queue = PendingJobs(self._queues, self._context.features.ranks_jobs)  # exactly the `queued` jobs
        self.backlog = BacklogEstimator()
        self.maintenance = MaintenanceFilter(self._state)
        self.timers = TimerQueue(self._state.jobs)
        self.unannounced: dict[str, Job] = {}  # queued jobs whose wait reason is to be computed in this cycle
        self._releases: dict[str, Release] = {}  # the planner's constraints on queued and preempting jobs

    def is_planned(self, job: Job) -> bool:
        """Return whether the planner has accepted `job`, whether or not `job` has been released."""
        return job.id in self._releases or self._state.wait_states.get(job.id) == "deferred"

    def accepts_planner_action(self, job: Job) -> bool:
        return self.is_planned(job) and self._state.wait_states[job.id] != "preempting"

    def block_job(self, job: Job) -> None:
        self.remove_job(job)
        self._state.set_wait_state(job, "blocked")

    def defer_job(self, job: Job) -> None:
        self.remove_job(job)
        self._state.set_wait_state(job, "deferred")

    def release_job(self, release: Release) -> None:
        """Queue `release.job` under the constraints of `release`."""
        self._releases[release.job.id] = release
        self.enqueue_job(release.job)

    def enqueue_job(self, job: Job) -> None:
        """Insert `job` in the queue at its current rank, replacing any previous entry."""
        queue, job_id = self.queue, job.spec.job
        if job.spec.external:  # another scheduler places it
            self.unannounced[job_id] = job
            self._state.set_wait_state(job, "blocked")
            return
        if job_id in queue.entries:
            queue.discard_job(job)
        request, fair_share_queue, charge, rank, runtime = self.build_queue_entry(job, self._releases.get(job_id))
        queue.add_job(job, request, fair_share_queue, charge, rank, runtime)
        self.unannounced[job_id] = job
        self._state.set_wait_state(job, "queued")

    def mark_preempting(self, job: Job) -> None:
        """Remove `job` from the queue. It retains its release and its share of the backlog."""
        self.queue.discard_job(job)
        self._state.set_wait_state(job, "preempting")

    def remove_job(self, job: Job) -> None:
        """Drop every reference to `job`, before the store changes its state."""
        job_id = job.spec.job
        self.queue.discard_job(job)
        if job_id in self.backlog.jobs:
            self.backlog.discard_job(job_id)
        if self._releases:
            self._releases.pop(job_id, None)
        self.unannounced.pop(job_id, None)

    def build_queue_entry(
        self, job: Job, release: Release | None
    ) -> tuple[ResourceRequest, FairShareQueue, Amounts, order.QueueRank, float]:
        """Return the request, queue, minimum charge, rank and maximum remaining runtime of `job` under `release`."""
        context, requests, charges = self._context, self._requests, self._charges
        request = requests.get_request(job, release.regions, release.spot) if release else requests.get_request(job)
        if self._state.maintenance_windows:
            excluded_nodes, change_time = self.maintenance.find_excluded_nodes(job, context.now)
            request = requests.exclude_nodes(request, excluded_nodes) if excluded_nodes else request
            self.timers.add_timer(change_time, job, "rank")
        runtime = order.get_max_remaining_runtime(job, context.scheduling.assumed_runtime)
        if context.features.ranks_jobs:
            pool_share, planned_order = charges.compute_pool_share(job), release.order if release else None
            rank = order.compute_rank(job, context.now, runtime, pool_share, planned_order, context.scheduling)
        else:
            rank = order.compute_fifo_rank(job)
        spec, queues = job.spec, self._queues
        is_charged_as_requested = not (charges.gpu_units or spec.gpu_memory or spec.tier == "bronze")
        charge = request.totals if is_charged_as_requested else charges.compute_min_charge(job)
        return request, queues.by_path.get(spec.queue) or queues.peek_queue(spec.queue), charge, rank, runtime

    def get_starvation_time(self, job: Job) -> float:
        return order.get_starvation_time(
            job, self._charges.compute_pool_share(job), self._context.scheduling.starve_after
        )
