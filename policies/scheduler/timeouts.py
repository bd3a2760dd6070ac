"""Timeouts for events that may never arrive: an attempt's end, a stop's confirmation, and a parent job's submit.

The last two exclude time during which the scheduler could not read events, since the event may be unread in Kafka.
"""

import heapq
import math
from dataclasses import dataclass

from policies.contract.values import format_duration
from policies.queueing.dependencies import DependencyGraph
from policies.scheduler.context import CycleContext
from policies.scheduler.heartbeats import HeartbeatMonitor
from policies.scheduler.transitions import JobTransitions
from policies.scheduler.work_budget import EVENT_WORK
from policies.state.pool import PoolState
from policies.state.records import Job


@dataclass(eq=False)
class WaitTimeouts:
    _context: CycleContext
    _state: PoolState
    _transitions: JobTransitions
    _dependencies: DependencyGraph
    _heartbeats: HeartbeatMonitor

    def get_next_wake(self) -> float:
        time_limits = self._transitions.time_limit_timers
        if not (self._transitions.grace_timers.heap or self._dependencies.timeouts or time_limits.heap):
            return math.inf
        return min(self._find_expiring_stop()[0], self._get_parent_expiry_time(), time_limits.get_first_timer()[0])

    def fire_timers(self) -> None:
        context, state, dependencies = self._context, self._state, self._dependencies
        if self.get_next_wake() > context.now:
            return
        for find_timer, handle_job in (
            (self._transitions.time_limit_timers.get_first_timer, self._enforce_time_limit),
            (self._find_expiring_stop, self._expire_stop),
        ):
            while (timer := find_timer())[0] <= context.now and timer[1] and not context.budget.is_exhausted:
                context.budget.spent += EVENT_WORK
                handle_job(timer[1])
        while self._get_parent_expiry_time() <= context.now and not context.budget.is_exhausted:
            job = state.jobs[heapq.heappop(dependencies.timeouts)[1]]
            timeout = format_duration(context.scheduling.dependency_timeout)
            reason = f"It depends on {dependencies.find_unknown_parent(job)}, which was not submitted within {timeout}."
            self._transitions.reject_job(job, "dependency", reason)

    def _enforce_time_limit(self, job: Job) -> None:
        reason = f"Attempt {job.attempt} reached its time_limit of {format_duration(job.spec.time_limit or 0)}."
        self._state.update_job(job, failure_cause="time_limit")
        self._transitions.stop_job(job, "time_limit", reason, uses_retry=True)

    def _find_expiring_stop(self) -> tuple[float, Job | None]:
        grace_end_time, job = self._transitions.grace_timers.get_first_timer()
        scheduling = self._context.scheduling
        return max(grace_end_time, self._heartbeats.clock_start_time + scheduling.grace) + scheduling.lost_after, job

    def _get_parent_expiry_time(self) -> float:
        if not self._dependencies.timeouts:
            return math.inf
        scheduling = self._context.scheduling
        expiry_time = self._dependencies.get_first_wait_time() + scheduling.dependency_timeout
        return max(expiry_time, self._heartbeats.clock_start_time + scheduling.lost_after)

    def _expire_stop(self, job: Job) -> None:
        """Mark the attempt of `job` as lost, consuming a retry. Nodes that still list it become unschedulable."""
        attempt, replicas = job.attempt, frozenset(range(job.spec.replicas))
        elapsed = format_duration(self._context.now - job.stop_request_time)
        reason = f"No executor confirmed the stop of attempt {attempt} within {elapsed}."
        listing_nodes = self._heartbeats.find_listing_nodes(job)
        end_time = max([self._transitions.get_grace_end(job), *listing_nodes.values()])
        self._transitions.mark_replicas_lost(job, replicas, reason, end_time, uses_retry=True)
        for name in listing_nodes:
            self._heartbeats.add_orphaned_attempt(self._state.nodes[name], job.id, attempt)
