"""Detects heartbeat timeouts, and reconciles attempts with each heartbeat's `running` list.

Silence is measured on the scheduler's clock and is not journalled, so scheduler downtime never counts against a node.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

from policies.contract.decisions import Slot
from policies.contract.events import NodeUp, RunningAttempt
from policies.contract.values import format_duration
from policies.scheduler.context import CycleContext
from policies.scheduler.node_events import NodeEventHandler, get_node_replicas
from policies.scheduler.output import RoundOutput
from policies.scheduler.transitions import JobTransitions
from policies.scheduler.work_budget import EVENT_WORK
from policies.state.lifecycle import LIVE_STATES
from policies.state.pool import PoolState
from policies.state.records import Job, Node

MIN_MASS_SILENCE_NODES = 3
# Multiples of `lost_after` that apply while most nodes are silent: if some node still reports, and if none does.
PARTIAL_SILENCE_FACTOR, TOTAL_SILENCE_FACTOR = 4, 24
DEGRADED_MODE = "nodes"

AttemptKey = tuple[str, int]  # job id and attempt


@dataclass(eq=False)
class HeartbeatMonitor:
    _context: CycleContext
    _state: PoolState
    _output: RoundOutput
    _transitions: JobTransitions
    _nodes: NodeEventHandler

    def __post_init__(self) -> None:
        # The arrival time of each node's latest heartbeat, oldest first. A lost node is in neither.
        self._active_nodes: dict[str, float] = {}
        self._silent_nodes: dict[str, float] = {}
        # When each mismatch was first seen. A heartbeat can overtake a job's events, so a mismatch must persist.
        self._missing_attempts: dict[tuple[str, str, int], float] = {}
        self._unexpected_attempts: dict[str, dict[AttemptKey, float]] = {}
        self._last_heartbeats: dict[str, tuple[float, Collection[AttemptKey]]] = {}  # by node: time and attempts
        self._last_listed_times: dict[str, dict[AttemptKey, float]] = {}  # by node, for attempts no longer listed
        self.clock_start_time = self._context.now  # events have been read without interruption since then

    def reset_timers(self) -> None:
        now = self.clock_start_time = self._context.now
        nodes = [node for node in self._state.nodes.values() if node.sends_heartbeats and node.is_up]
        self._active_nodes = {node.name: now for node in nodes if not (node.is_lost or node.is_silent)}
        self._silent_nodes = {node.name: now for node in nodes if node.is_silent and not node.is_lost}
        self._missing_attempts.clear()
        self._unexpected_attempts.clear()

    def record_heartbeat(self, event: NodeUp, was_down: bool) -> None:
        """Record the heartbeat `event`, after it is applied to its node. `was_down` is the node's previous state."""
        node = self._state.nodes[event.node]
        if not (node.is_up and node.sends_heartbeats):
            self.remove_node(node.name)
            return
        has_rejoined = was_down or node.is_lost
        self._end_silence(node)
        self._active_nodes[node.name] = self._context.now
        if event.running is not None and event.time >= node.up_change_time:
            self._reconcile_attempts(node, event, has_rejoined)

    def remove_node(self, name: str) -> None:
        self._drop_reports(name)
        self._end_silence(self._state.nodes[name])

    def find_listing_nodes(self, job: Job) -> dict[str, float]:
        """Return the nodes whose latest heartbeat lists the attempt of `job`, each with that heartbeat's time."""
        heartbeats = {slot.node: self._last_heartbeats.get(slot.node, (0.0, ())) for slot in job.slots}
        return {name: time for name, (time, attempts) in heartbeats.items() if (job.id, job.attempt) in attempts}

    def add_orphaned_attempt(self, node: Node, job_id: str, attempt: int) -> None:
        """Make `node` unschedulable while it lists `attempt`, for which `stop` has already been emitted."""
        self._nodes.update_node(node, orphaned_attempts=(*node.orphaned_attempts, (job_id, attempt)))

    def get_next_wake(self) -> float:
        if not (self._active_nodes or self._silent_nodes):
            return math.inf
        oldest_time = min(_get_oldest_time(self._active_nodes), _get_oldest_time(self._missing_attempts))
        loss_time = _get_oldest_time(self._silent_nodes) + self._get_loss_timeout()
        return min(oldest_time + self._context.scheduling.silent_after, loss_time)

    def fire_timers(self) -> None:
        """Mark nodes as silent or lost, and missing attempts as lost, until the work budget is exhausted."""
        if not (self._active_nodes or self._silent_nodes):
            self._output.degraded_modes.pop(DEGRADED_MODE, None)
            return
        now, budget, silent_after = self._context.now, self._context.budget, self._context.scheduling.silent_after
        while _get_oldest_time(self._active_nodes) + silent_after <= now:
            if budget.is_exhausted:
                return
            budget.spent += EVENT_WORK
            self._mark_node_silent(next(iter(self._active_nodes)))
        while _get_oldest_time(self._missing_attempts) + silent_after <= now and not budget.is_exhausted:
            name, job_id, attempt = key = next(iter(self._missing_attempts))
            del self._missing_attempts[key]
            if (job := self._state.live_jobs.get(job_id)) and job.attempt == attempt:
                reason = f"Node {name} no longer holds attempt {attempt}, and did not report how it ended."
                end_time = self._last_listed_times.get(name, {}).get((job_id, attempt), 0.0)
                replicas = get_node_replicas(job, name)
                self._transitions.mark_replicas_lost(job, replicas, reason, end_time, job.state == "running")
        self._detect_mass_silence()
        timeout_seconds = self._get_loss_timeout()
        while _get_oldest_time(self._silent_nodes) + timeout_seconds <= now:
            name = next(iter(self._silent_nodes))
            self._context.pending_tasks.append(partial(self._mark_node_lost, name, self._silent_nodes.pop(name)))
        self._detect_mass_silence()

    def _mark_node_silent(self, name: str) -> None:
        arrival_time = self._silent_nodes[name] = self._active_nodes.pop(name)
        heartbeat_time = self._last_heartbeats.get(name, (arrival_time,))[0]
        self._nodes.update_node(self._state.nodes[name], is_silent=True, last_heartbeat_time=heartbeat_time)

    def _mark_node_lost(self, name: str, silence_start_time: float) -> None:
        node, now = self._state.nodes[name], self._context.now
        self._drop_reports(name)
        self._nodes.update_node(node, is_lost=True, inactive_time=now)
        reason = f"Node {name} has been silent for {format_duration(now - silence_start_time)}."
        end_time = silence_start_time if node.last_heartbeat_time is None else node.last_heartbeat_time
        self._nodes.mark_attempts_lost(name, reason, end_time, uses_retry=True)

    def _drop_reports(self, name: str) -> None:
        for reports in (self._last_heartbeats, self._last_listed_times, self._unexpected_attempts):
            reports.pop(name, None)

    def _end_silence(self, node: Node) -> None:
        self._active_nodes.pop(node.name, None)
        self._silent_nodes.pop(node.name, None)
        if node.is_silent:
            self._nodes.update_node(node, is_silent=False, is_lost=False)

    def _get_loss_timeout(self) -> float:
        timeout_seconds = self._context.scheduling.lost_after
        if DEGRADED_MODE not in self._output.degraded_modes:
            return timeout_seconds
        return (PARTIAL_SILENCE_FACTOR if self._active_nodes else TOTAL_SILENCE_FACTOR) * timeout_seconds

    def _detect_mass_silence(self) -> None:
        """Set the degraded mode, which extends the loss timeout, while most nodes miss heartbeats (a network fault)."""
        modes, silent_count, active_count = (
            self._output.degraded_modes,
            len(self._silent_nodes),
            len(self._active_nodes),
        )
        if silent_count >= MIN_MASS_SILENCE_NODES and silent_count > active_count:
            counts = f"{silent_count} of {silent_count + active_count}"
            modes[DEGRADED_MODE] = (
                f"{counts} nodes are silent, so the timeout for declaring their jobs lost is extended"
            )
        elif modes.pop(DEGRADED_MODE, None):
            self._silent_nodes = dict.fromkeys(self._silent_nodes, self._context.now)

    def _reconcile_attempts(self, node: Node, event: NodeUp, has_rejoined: bool) -> None:
        """Compare `event.running` with the attempts placed on `node`, to find missing, unknown and orphaned ones."""
        now, timeout_seconds, name = self._context.now, self._context.scheduling.silent_after, node.name
        listed = dict.fromkeys((report.job, report.attempt) for report in event.running or ())
        previous_time, previously_listed = self._last_heartbeats.get(name, (self.clock_start_time, None))
        self._last_heartbeats[name] = min(event.time, now), listed
        listed_times = self._last_listed_times.pop(name, {})
        for job in self._state.jobs_by_node.get(name, {}).values():
            if (key := (job.id, job.attempt)) in listed:
                self._missing_attempts.pop((name, *key), None)
                continue
            was_listed = previously_listed is None or key in previously_listed
            last_listed_time = previous_time if was_listed else listed_times.get(key, 0.0)
            self._last_listed_times.setdefault(name, {})[key] = last_listed_time
            is_overdue = event.time > job.placement_time + timeout_seconds
            if is_overdue and not get_node_replicas(job, name) <= job.ended_replicas:
                self._missing_attempts.setdefault((name, *key), now)
        has_unknown_attempts = any(self._is_unknown_attempt(node, report) for report in event.running or ())
        if has_unknown_attempts != node.has_unknown_attempts:
            self._nodes.update_node(node, has_unknown_attempts=has_unknown_attempts)
        first_seen_times = self._unexpected_attempts.pop(name, {})
        if unexpected := {key: first_seen_times.get(key, now) for key in listed if self._has_ended(*key)}:
            self._unexpected_attempts[name] = unexpected
        orphans = tuple(
            key
            for key, first_seen_time in unexpected.items()
            if has_rejoined or key in node.orphaned_attempts or now - first_seen_time >= timeout_seconds
        )
        if orphans != node.orphaned_attempts:
            for key in orphans:
                if key not in node.orphaned_attempts:
                    self._stop_orphaned_attempt(name, *key)
            self._nodes.update_node(node, orphaned_attempts=orphans)

    def _is_unknown_attempt(self, node: Node, report: RunningAttempt) -> bool:
        """Return whether `report` may be an attempt of this pool whose record was lost, and not another system's."""
        if job := self._state.find_job(report.job):
            return report.attempt > job.attempt
        follows_restore = self._context.now < self._state.restore_time + self._context.scheduling.lost_after
        return report.cpu is not None or follows_restore or node.has_unknown_attempts

    def _has_ended(self, job_id: str, attempt: int) -> bool:
        """Return whether `attempt` of `job_id` is recorded as ended.

        False for an unknown job, which is never stopped.
        """
        job = self._state.find_job(job_id)
        return job is not None and (attempt < job.attempt or (attempt == job.attempt and job.state not in LIVE_STATES))

    def _stop_orphaned_attempt(self, node_name: str, job_id: str, attempt: int) -> None:
        job = self._state.jobs[job_id]
        slots = job.slots if attempt == job.attempt and get_node_replicas(job, node_name) else (Slot(node_name, ()),)
        reason = f"Node {node_name} still holds attempt {attempt}, which has ended."
        self._transitions.emit_stop(job, attempt, slots, "lost", reason)


def _get_oldest_time(times: dict[str, float] | dict[tuple[str, str, int], float]) -> float:
    return next(iter(times.values()), math.inf)
