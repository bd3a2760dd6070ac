"""Shared logic of the deferring planners: tracking and release of flexible jobs, and spot node admission."""

import math
from collections.abc import Iterator
from itertools import compress

from policies.accounting.actions import PlacementDenial
from policies.accounting.power_limits import can_pause
from policies.accounting.power_model import compute_hourly_rent
from policies.accounting.reasons import format_clock_time, format_money
from policies.contract.decisions import Slot
from policies.contract.events import NodeUp
from policies.contract.values import MINUTE
from policies.placement.eligibility import EligibilityConstraints, NodeEligibility
from policies.planner.context import PlannerContext, build_planned_capacity
from policies.planner.interface import JobChange, PlannedCapacity, PlannerAction, Release
from policies.planner.solver.job_rows import get_spot_slack_seconds
from policies.queueing.order import get_latest_start_time
from policies.state.records import Job

GRID_RELOAD_SECONDS = MINUTE  # after a restart, deferred jobs stay deferred for this long while the grid is replayed


class DeferralTracker:
    def __init__(self, context: PlannerContext) -> None:
        self._context, jobs = context, context.state.jobs
        self.flexible_jobs = {
            job_id: job
            for job_id, job in jobs.items()
            if job.is_flexible and job.end_time is None and job.state != "waiting"
        }
        self.pending_jobs: dict[str, Job] = {}  # those that wait for a `Hold` or a `Release`
        self.is_deferring = False  # as of the latest `begin_step`
        self._restored_ids = {
            job_id for job_id, job in jobs.items() if job.state == "waiting" and job.code in ("carbon", "price")
        }
        self._reloading_jobs: dict[str, Job] = {}  # they become pending at `_reload_end_time`
        self._reload_end_time = self._retry_time = math.inf
        self._on_demand_releases: list[tuple[float, Release]] = []  # since the latest step, with their times
        self._spot_nodes: tuple[int, list[NodeUp]] = -1, []
        self._spot_eligibility = NodeEligibility([])

    def can_defer(self, now: float) -> bool:
        """Return whether the settings and switches allow deferral, and at least one region has a usable grid signal."""
        context = self._context
        if not (context.settings.planner.hold and context.state.switches.deferring) or context.store.is_empty:
            return False
        return bool(context.get_objective(now).has_signal.any())

    def add_job(self, now: float, job: Job) -> bool:
        """Track the ready `job` if it is flexible, and return whether it is flexible."""
        if (job.deadline is None and job.max_delay is None) or not job.is_flexible:
            if self.flexible_jobs:
                self._remove_job(job)
            return False
        self.flexible_jobs[job.id] = job
        if job.id in self._restored_ids and (start_time := job.expected_start_time or 0) > now:
            self._reloading_jobs[job.id] = job
            self._reload_end_time = min(self._reload_end_time, now + GRID_RELOAD_SECONDS, start_time)
        else:
            self._reloading_jobs.pop(job.id, None)
            self.pending_jobs[job.id] = job
        self._restored_ids.discard(job.id)
        return True

    def observe_change(self, change: JobChange) -> None:
        job = change.job
        if change.kind == "started" and (job.deadline is not None or job.max_delay is not None):
            self._remove_job(job)
            if job.is_flexible:
                self.flexible_jobs[job.id] = job
        elif change.kind == "ended" and self.flexible_jobs:
            self._remove_job(job)

    def begin_step(self, now: float) -> list[PlannerAction]:
        """Update `pending_jobs` and `is_deferring`. Return a spot `Release` for each job that found no other node."""
        actions: list[PlannerAction] = [
            release._replace(spot=True, options=())
            for _, release in self._on_demand_releases
            if release.job.id not in self.pending_jobs
        ]
        self._on_demand_releases, self._retry_time = [], math.inf
        if now >= self._reload_end_time:
            self.pending_jobs = self._reloading_jobs | self.pending_jobs
            self._reloading_jobs, self._reload_end_time = {}, math.inf
        was_deferring, self.is_deferring = self.is_deferring, bool(self.flexible_jobs) and self.can_defer(now)
        if self.is_deferring != was_deferring:
            self.mark_all_pending()
        return actions

    def mark_all_pending(self) -> None:
        self.pending_jobs |= {
            job_id: job
            for job_id, job in self.flexible_jobs.items()
            if job.state == "waiting" and job_id not in self._reloading_jobs
        }

    def pop_pending_jobs(self) -> dict[str, Job]:
        jobs, self.pending_jobs = self.pending_jobs, {}
        return jobs

    def release_pending_jobs(self, now: float) -> list[Release]:
        return [self.restrict_spot(now, Release(job)) for job in self.pop_pending_jobs().values()]

    def restrict_spot(self, now: float, release: Release) -> Release:
        """Return `release`, with `spot=False` if its job has insufficient slack to recover from a node loss."""
        job = release.job
        if (
            job.deadline is not None
            and can_pause(job)
            and self._get_spot_nodes()
            and get_latest_start_time(job) - now < get_spot_slack_seconds(self._context.settings)
        ):
            self._on_demand_releases.append((now, release))
            return release._replace(spot=False)
        return release

    def get_wake_time(self) -> float:
        retry_times = [time for time, release in self._on_demand_releases if release.job.state == "waiting"]
        return min(self._retry_time, self._reload_end_time, *retry_times)

    def get_planned_runs(self, now: float, include_running: bool) -> Iterator[PlannedCapacity]:
        if include_running:
            yield from self._context.iterate_live_runs(now)
        max_start_time = math.inf if include_running else now + self._context.settings.scaling.lead
        for job in [job for job in self.flexible_jobs.values() if job.plan and job.plan[0].start <= max_start_time]:
            yield from (build_planned_capacity(job, run.region, run.start, run.end) for run in job.plan)

    def check_admission(self, now: float, job: Job, slots: tuple[Slot, ...]) -> PlacementDenial | None:
        """Return a denial if `slots` are on rented on-demand nodes and `job` can wait for a cheaper spot node."""
        spec, state, settings = job.spec, self._context.state, self._context.settings
        if not (spec.pausable and spec.job in self.flexible_jobs and can_pause(job)):
            return None
        if not (settings.objective.cost and settings.planner.hold and state.switches.deferring):
            return None
        latest_start_time = min(get_latest_start_time(job), math.inf if job.attempt else job.start_timeout_time)
        until = latest_start_time - 2 * get_spot_slack_seconds(settings)
        nodes = [state.get_node_spec(slot.node) for slot in slots]
        if not now < until < math.inf or any(node.spot for node in nodes):
            return None
        rent = compute_hourly_rent(spec, nodes)
        if not rent or (spot_rent := self._get_min_spot_rent(job)) >= (1 - settings.planner.min_saving) * rent:
            return None
        prices = (format_money(amount, self._context.store.currency) for amount in (spot_rent, rent))
        reason = "It waits for a spot node at {} an hour, against {} for an on-demand node".format(*prices)
        self._retry_time = min(self._retry_time, until)
        return PlacementDenial(
            "price", f"{reason}, which it uses from {format_clock_time(until, now)} at the latest.", until
        )

    def _get_min_spot_rent(self, job: Job) -> float:
        """Return the hourly rent of `job` on the cheapest spot node that can run it; infinite if there is none."""
        spec = job.spec
        spot_nodes, selector = self._get_spot_nodes(), tuple((spec.selector or {}).items())
        constraints = EligibilityConstraints(spec.tier, job.regions, True, spec.queue, spec.gpu_models, 0, selector)
        nodes = [
            node
            for node in compress(spot_nodes, self._spot_eligibility.get_mask(constraints).tolist())
            if node.cpu >= spec.cpu and node.memory >= spec.memory and node.gpu >= (spec.gpu or bool(spec.gpu_memory))
        ]
        return min((compute_hourly_rent(spec, [node]) * spec.replicas for node in nodes), default=math.inf)

    def _get_spot_nodes(self) -> list[NodeUp]:
        """Return the spot nodes that are not drained, including those that are down."""
        state = self._context.state
        if self._spot_nodes[0] != state.nodes_version:
            nodes = (node.spec for node in state.nodes.values() if not node.is_drained)
            self._spot_nodes = state.nodes_version, [node for node in nodes if node and node.spot]
            self._spot_eligibility = NodeEligibility(self._spot_nodes[1])
        return self._spot_nodes[1]

    def _remove_job(self, job: Job) -> None:
        for jobs in (self.flexible_jobs, self.pending_jobs, self._reloading_jobs):
            jobs.pop(job.spec.job, None)
