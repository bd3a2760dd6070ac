"""Accepts the planner's pauses and migrations only if their jobs can resume on time."""

from dataclasses import dataclass

from policies.accounting.actions import Pause
from policies.placement.placer import NodePlacer, Placement
from policies.placement.reservation import find_earliest_window
from policies.placement.resource_request import ResourceRequestCache
from policies.scheduler.context import CycleContext
from policies.scheduler.deadline_reservations import DeadlineReservations
from policies.scheduler.planner_guard import GuardedPlanner
from policies.state.pool import PoolState
from policies.state.records import Job


@dataclass(eq=False)
class PauseReviewer:
    _context: CycleContext
    _state: PoolState
    _placer: NodePlacer
    _requests: ResourceRequestCache
    _planner: GuardedPlanner
    _reservations: DeadlineReservations

    def review_pauses(self, pauses: list[Pause], successors: list[Job]) -> list[Pause]:
        """Return the `pauses` to apply. `successors` are queued jobs that may use the freed capacity.

        Migrations are reviewed last, since the other pauses free capacity for them. A failed migration is tried twice.
        """
        accepted, trial_placements = list[Pause](), list[Placement]()
        stopping_ids = [job.id for job in self._state.preemptible_jobs.values() if job.state == "stopping"]
        pauses.sort(key=lambda pause: pause.cause == "migrated")
        for is_last_try in (False, True):
            remaining, pauses = pauses, []
            for pause in remaining:
                with self._placer.node_arrays.exclude_allocations([*stopping_ids, pause.job.id]):
                    can_resume = self._can_resume(pause, trial_placements)
                    is_accepted = can_resume and self._reserve_for_pause(pause, successors)
                if is_accepted:
                    accepted.append(pause)
                    stopping_ids.append(pause.job.id)
                elif can_resume or is_last_try:
                    failed_region = pause.resume[0] if pause.resume and not can_resume else None
                    self._planner.record_override(self._context.now, pause.job, failed_region)
                else:
                    pauses.append(pause)
        for placement in trial_placements:
            self._placer.release_placement(placement)
        return accepted

    def _can_resume(self, pause: Pause, trial_placements: list[Placement]) -> bool:
        """Return whether the job of `pause` fits in its planned region by the planned resume time.

        A migration appends its placement to `trial_placements`.
        """
        now, job = self._context.now, pause.job
        if pause.resume is None or pause.resume[0] == job.region:
            return True
        region, start_time = pause.resume
        request = self._requests.get_request(job, (region,))
        if pause.cause != "migrated":
            window = find_earliest_window(self._placer, request, now)
            return window is not None and window.start_time <= start_time + self._context.settings.planner.slot
        if placement := self._placer.find_placement(request, now):
            trial_placements.append(placement)
        return placement is not None

    def _reserve_for_pause(self, pause: Pause, successors: list[Job]) -> bool:
        job, pool = pause.job, self._reservations.sync_timeline()
        assert pause.window
        attempt = pool.timeline.remove_attempt(job.id)
        is_reserved = not job.spec.affinity and self._reservations.reserve_window(job, pause.window)
        if is_reserved and not self._would_restart(job, successors):
            self._reservations.mark_deferred(job, is_for_savings=True)
            return True
        self._reservations.remove_job(job.id)
        if attempt:
            pool.timeline.add_attempt(attempt)
        return False

    def _would_restart(self, job: Job, successors: list[Job]) -> bool:
        """Return whether one of `successors` fits only if `job` misses its deadline.

        In that case, `job` would resume immediately.
        """
        placer, pool = self._placer, self._reservations.sync_timeline()
        for successor in successors:
            if placement := placer.find_placement(self._requests.get_request(successor), self._context.now, job.region):
                placer.release_placement(placement)
                request = self._reservations.build_start_request(pool, successor, placement.allocation.slots)
                usage = pool.timeline.build_usage(request, pool.timeline.now_ms, placement.allocation.slots)
                if pool.timeline.find_blocked_job(usage) == job.id:
                    return True
        return job.id in self._reservations.expedited
