"""Applies node events, and determines which nodes are schedulable."""

import heapq
import math
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Unpack

import msgspec

from policies.contract.convert import suggest_closest_match
from policies.contract.events import NodeDown, NodeDrain, NodeResume, NodeUp
from policies.contract.values import HOUR, format_duration
from policies.placement import kernels as k
from policies.placement.headroom import HeadroomTracker
from policies.placement.node_arrays import NodeArrays
from policies.placement.resource_request import ResourceRequestCache
from policies.planner.region_selection import compute_node_cost
from policies.scheduler.context import CycleContext
from policies.scheduler.node_health import NodeHealthTracker
from policies.scheduler.output import RoundOutput
from policies.scheduler.transitions import JobTransitions
from policies.scheduler.waiting_jobs import WaitingJobs
from policies.scheduler.work_budget import EVENT_WORK
from policies.state.batch_records import MaintenanceWindow, merge_windows
from policies.state.event_order import MAX_CLOCK_SKEW_SECONDS, get_order_time
from policies.state.pool import RETENTION_SECONDS, PoolState
from policies.state.record_updates import NodeUpdate
from policies.state.records import Job, Node

UNKNOWN_NODE_SECONDS = HOUR  # the retention of an event for a node that has never been up
IN_FLIGHT_SECONDS = 30.0  # a heartbeat and a `node.down` this close in time may arrive in either order
MIN_SCHEDULE_SECONDS = 1.0  # a drain or resume that is dated less far ahead applies immediately
MAX_SCHEDULED_DRAINS = 100  # drains and resumes, per node
MAX_SUGGESTION_CANDIDATES = 1_000


@dataclass(eq=False)
class NodeEventHandler:
    _context: CycleContext
    _state: PoolState
    _output: RoundOutput
    _transitions: JobTransitions
    _waiting_jobs: WaitingJobs
    _node_arrays: NodeArrays
    _requests: ResourceRequestCache
    _headroom: HeadroomTracker

    def __post_init__(self) -> None:
        self.health = NodeHealthTracker(self._context, self._state, self._output, self._refresh_node)
        self._nodes_with_orphans: dict[str, Node] = {}
        self._inactive_nodes: dict[str, Node] = {}  # down, lost or never up
        self._timers: list[tuple[float, str]] = []  # a heap of scheduled drains and expiry times, some of them stale
        self._creation_time = self._context.now
        self._window_timers: dict[str, float] = {}  # by node: the latest timer for a maintenance window
        self._maintenance_version = self._state.maintenance_version  # when the queued jobs were last filtered

    def apply_event(self, event: NodeUp | NodeDown | NodeDrain | NodeResume) -> str | None:
        """Apply `event`, or return the reason for refusing it."""
        if (node := self._state.nodes.get(event.node)) is None:
            max_count = self._context.scheduling.max_nodes
            if len(self._state.nodes) >= max_count and not (isinstance(event, NodeUp) and self._evict_inactive_node()):
                return f"pool {event.pool} already has its limit of {max_count} nodes"
            self._state.add_node(node := Node(event.node, inactive_time=self._context.now))
        if isinstance(event, NodeUp):
            self._apply_up(node, event)
        elif isinstance(event, NodeDown):
            self._apply_down(node, event)
        else:
            return self._apply_drain(node, event)
        return None

    def register_node(self, node: Node) -> None:
        """Load the spec of a new, changed or restored `node` into the node arrays, and start its timers."""
        if node.spec is not None:
            self._node_arrays.put_node(node.spec)
            self._headroom.apply_forecast(node.name)
            self._state.increment_nodes_version()
            if node.spec.queues and not self._requests.is_keyed_by_queue:
                self._requests.is_keyed_by_queue = True
                for entry in list(self._waiting_jobs.queue):
                    self._waiting_jobs.enqueue_job(entry.job)
        for time, _ in node.scheduled_drains:
            heapq.heappush(self._timers, (time, node.name))
        if node.maintenance_windows:
            heapq.heappush(self._timers, (self._context.now, node.name))
        if not node.is_up:
            heapq.heappush(self._timers, (self._get_confirmation_time(node), node.name))
        self.health.restore_node(node)
        self._refresh_node(node)

    def update_node(self, node: Node, **fields: Unpack[NodeUpdate]) -> None:
        """Write `fields` to `node`, and recompute whether it is schedulable."""
        self._state.update_node(node, **fields)
        self._refresh_node(node)

    def get_status(self, node: Node) -> str:
        if not node.is_up:
            return "down"
        if node.is_silent:
            return "silent"
        if node.is_drained or self._is_in_maintenance(node):
            return "drained"
        if node.is_cordoned:
            return "cordoned"
        if node.has_unknown_attempts:
            return "unknown work"
        if node.orphaned_attempts:
            return "stopping strays"
        return "set aside" if node.name in self.health.quarantine_end_times else "up"

    def get_next_wake(self) -> float:
        wake_time, end_times = self._timers[0][0] if self._timers else math.inf, self.health.quarantine_end_times
        return min(wake_time, *end_times.values()) if end_times else wake_time

    def fire_timers(self) -> None:
        """End quarantines, apply due drains and resumes, confirm a stale `node.down`, and remove expired nodes."""
        now, budget, timers = self._context.now, self._context.budget, self._timers
        if self.health.quarantine_end_times:
            self.health.end_quarantines()
        while timers and timers[0][0] <= now and not budget.is_exhausted:
            budget.spent += EVENT_WORK
            if (node := self._state.nodes.get(heapq.heappop(timers)[1])) is None:
                continue
            while node.scheduled_drains and node.scheduled_drains[0][0] <= now:
                time, is_drained = node.scheduled_drains[0]
                self._state.update_node(node, scheduled_drains=node.scheduled_drains[1:])
                self._set_drained(node, is_drained, time)
            if node.maintenance_windows:
                self._set_windows(node, node.maintenance_windows)
            if not node.is_up and self._get_confirmation_time(node) <= now:
                self._confirm_down(node)
            if node.name not in self._inactive_nodes or _get_expiry_time(node) > now:
                continue
            if self._state.jobs_by_node.get(node.name):  # a replica of a gang that is still stopping
                heapq.heappush(timers, (now + HOUR, node.name))
            else:
                self._remove_node(node)
        if self._maintenance_version != self._state.maintenance_version:
            self._maintenance_version = self._state.maintenance_version
            jobs = [entry.job for entry in self._waiting_jobs.queue.entries.values()]
            self._context.pending_tasks.extend(partial(self._enqueue_again, job) for job in jobs)

    def mark_attempts_lost(
        self, name: str, reason: str, end_time: float, uses_retry: bool, placed_before: float = math.inf
    ) -> None:
        """Mark as lost the replicas on the node `name`, of the attempts placed before `placed_before`."""
        jobs = self._state.jobs_by_node.get(name, {}).values()
        for job in [job for job in jobs if job.placement_time < placed_before]:
            self._transitions.mark_replicas_lost(job, get_node_replicas(job, name), reason, end_time, uses_retry)

    def remove_orphaned_attempt(self, job_id: str, attempt: int) -> None:
        key = job_id, attempt
        for node in [node for node in self._nodes_with_orphans.values() if key in node.orphaned_attempts]:
            self.update_node(node, orphaned_attempts=tuple(other for other in node.orphaned_attempts if other != key))

    def _refresh_node(self, node: Node) -> None:
        """Recompute the index entries, the schedulability and the score bias of `node`."""
        arrays, name = self._node_arrays, node.name
        self._state.index_maintenance_windows(name, node.maintenance_windows)
        self._nodes_with_orphans.pop(name, None)
        if node.orphaned_attempts:
            self._nodes_with_orphans[name] = node
        if node.is_up and not node.is_lost:
            self._inactive_nodes.pop(name, None)
        else:
            self._inactive_nodes[name] = node
            heapq.heappush(self._timers, (_get_expiry_time(node), name))
        if node.spec is not None:
            is_schedulable, index = self.get_status(node) == "up", arrays.index[name]
            self._state.set_schedulable(node.spec, is_schedulable)
            arrays.set_schedulable(index, is_schedulable)
            cost = compute_node_cost(node.spec)
            arrays.set_bias(index, k.MILLIS_PER_GPU * (cost + node.failure_rate))

    def _apply_up(self, node: Node, event: NodeUp) -> None:
        now = self._context.now
        if (time := get_order_time(event.time, node.up_change_time, now)) is None:
            # A heartbeat that arrives long after `node.down` comes from a live node with a slow clock.
            is_in_flight = now < max(node.inactive_time, self._creation_time) + IN_FLIGHT_SECONDS
            if node.is_up or event.running is None or is_in_flight or now - event.time > MAX_CLOCK_SKEW_SECONDS:
                return
            time = event.time
        if not node.is_up and event.running is None:
            self._confirm_down(node)
        self._state.set_up_change_time(node, time)
        spec = msgspec.structs.replace(event, time=0.0, running=None, schedulable=True)
        sends_heartbeats = event.running is not None or (node.sends_heartbeats and node.is_up)
        has_new_spec, is_cordoned = spec != node.spec, not event.schedulable
        if has_new_spec or (True, sends_heartbeats, is_cordoned) != (
            node.is_up,
            node.sends_heartbeats,
            node.is_cordoned,
        ):
            self._state.update_node(
                node, spec=spec, is_up=True, sends_heartbeats=sends_heartbeats, is_cordoned=is_cordoned
            )
            if has_new_spec:
                self.register_node(node)
                self._node_arrays.mark_freed(self._node_arrays.index[node.name])
            self._refresh_node(node)

    def _apply_down(self, node: Node, event: NodeDown) -> None:
        now = self._context.now
        down_time = min(event.time, now)
        if (time := get_order_time(event.time, node.up_change_time, now)) is None:
            if down_time <= node.down_time:
                return
            if not (node.sends_heartbeats and node.up_change_time - down_time <= MAX_CLOCK_SKEW_SECONDS):
                self._state.update_node(node, down_time=down_time)
                reason = f"Node {node.name} went down, and has come back."
                self.mark_attempts_lost(node.name, reason, down_time, uses_retry=False, placed_before=down_time)
                return
            # The sender's clock may be slower than the node's, so arrival order applies. A heartbeat reverts this.
            time = node.up_change_time
        end_time = node.last_heartbeat_time if node.is_silent and node.last_heartbeat_time else max(down_time, time)
        self._state.update_node(node, up_change_time=time, down_time=down_time, inactive_time=now)
        self.update_node(node, is_up=False, orphaned_attempts=(), has_unknown_attempts=False)
        is_stale = time - down_time > IN_FLIGHT_SECONDS
        for job in list(self._state.jobs_by_node.get(node.name, {}).values()):
            # A delayed `node.down` does not apply to a later attempt, which must not run twice.
            if is_stale and job.placement_time > down_time and not _may_run_again(job):
                heapq.heappush(self._timers, (self._get_confirmation_time(node), node.name))
            else:
                replicas, reason = get_node_replicas(job, node.name), f"Node {node.name} is down."
                self._transitions.mark_replicas_lost(job, replicas, reason, end_time, uses_retry=False)

    def _get_confirmation_time(self, node: Node) -> float:
        """Return the time at which a stale `node.down` is accepted, unless a heartbeat arrives from `node` first."""
        return max(node.inactive_time, self._creation_time) + self._context.scheduling.silent_after

    def _confirm_down(self, node: Node) -> None:
        self.mark_attempts_lost(node.name, f"Node {node.name} is down.", node.up_change_time, uses_retry=False)

    def _apply_drain(self, node: Node, event: NodeDrain | NodeResume) -> str | None:
        now, is_drained = self._context.now, isinstance(event, NodeDrain)
        if isinstance(event, NodeDrain) and (event.start is not None or event.end is not None):
            if reason := self._add_window(node, event):
                return reason
        elif event.time > now + MIN_SCHEDULE_SECONDS:
            if len(node.scheduled_drains) >= MAX_SCHEDULED_DRAINS:
                return f"node {node.name} already has its limit of {MAX_SCHEDULED_DRAINS} scheduled drains and resumes"
            drains = dict(node.scheduled_drains) | {event.time: is_drained}
            heapq.heappush(self._timers, (event.time, node.name))
            self.update_node(node, scheduled_drains=tuple(sorted(drains.items())))
        elif (time := get_order_time(event.time, node.drain_change_time, now)) is not None:
            self._state.update_node(node, scheduled_drains=())
            # A redelivered resume finds the node up, and must not cancel the windows that the first one kept.
            is_redelivered = 0 < time == node.drain_change_time
            if not (is_drained or is_redelivered) and self.get_status(node) == "up":
                self._state.update_node(node, maintenance_windows=())
            self._set_drained(node, is_drained, time)
        if node.spec is not None:
            return None
        names = [other.name for other in islice(self._state.nodes.values(), MAX_SUGGESTION_CANDIDATES) if other.spec]
        return (
            f"pool {event.pool} has no node {node.name}, so this applies only if it joins within "
            f"{format_duration(UNKNOWN_NODE_SECONDS)}{suggest_closest_match(node.name, names)}"
        )

    def _add_window(self, node: Node, event: NodeDrain) -> str | None:
        now = self._context.now
        if get_order_time(event.time, node.drain_change_time, now) is None:
            return None
        if event.end is not None and event.end <= event.time:
            return f"`end` of the maintenance window of node {node.name} is not after the event's `time`"
        window = MaintenanceWindow(event.time if event.start is None else event.start, event.end)
        if len(windows := merge_windows((*node.maintenance_windows, window))) > MAX_SCHEDULED_DRAINS:
            return f"node {node.name} already has its limit of {MAX_SCHEDULED_DRAINS} maintenance windows"
        self._set_windows(node, windows)
        return None

    def _set_windows(self, node: Node, windows: tuple[MaintenanceWindow, ...]) -> None:
        """Store those of `windows` that have not ended, apply the first if it has started, and set the next timer."""
        now = self._context.now
        windows = tuple(window for window in windows if window.end is None or window.end > now)
        self.update_node(node, maintenance_windows=windows)
        if self._is_in_maintenance(node):
            self._migrate_pausable_jobs(node)
        change_time = (windows[0].start if windows[0].start > now else windows[0].end) if windows else None
        if change_time is not None and self._window_timers.get(node.name) != change_time:
            self._window_timers[node.name] = change_time
            heapq.heappush(self._timers, (change_time, node.name))

    def _is_in_maintenance(self, node: Node) -> bool:
        return bool(node.maintenance_windows) and node.maintenance_windows[0].start <= self._context.now

    def _enqueue_again(self, job: Job) -> None:
        if job.id in self._waiting_jobs.queue.entries:
            self._waiting_jobs.enqueue_job(job)

    def _set_drained(self, node: Node, is_drained: bool, time: float) -> None:
        if not is_drained:
            if self._is_in_maintenance(node):
                self._set_windows(node, node.maintenance_windows[1:])
            self.health.reset_node(node)
            self._state.update_node(node, has_unknown_attempts=False)
        self.update_node(node, is_drained=is_drained, drain_change_time=time)
        if is_drained:
            self._migrate_pausable_jobs(node)

    def _migrate_pausable_jobs(self, node: Node) -> None:
        for job in list(self._state.jobs_by_node.get(node.name, {}).values()):
            if job.state == "running" and job.spec.pausable and job.spec.tier != "gold":
                self._transitions.stop_job(job, "migrated", f"Node {node.name} is being drained.")

    def _evict_inactive_node(self) -> bool:
        """Remove one inactive node that has no attempt. Return whether there was one."""
        jobs_by_node = self._state.jobs_by_node
        node = next((node for node in self._inactive_nodes.values() if not jobs_by_node.get(node.name)), None)
        if node is not None:
            self._remove_node(node)
        return node is not None

    def _remove_node(self, node: Node) -> None:
        self.health.reset_node(node)
        del self._inactive_nodes[node.name]
        self._nodes_with_orphans.pop(node.name, None)
        self._window_timers.pop(node.name, None)
        self._state.index_maintenance_windows(node.name, ())
        self._state.remove_node(node.name)
        if node.spec is not None:
            self._node_arrays.remove_node(node.name)


def _may_run_again(job: Job) -> bool:
    return job.spec.pausable or job.failure_count < job.spec.retries


def _get_expiry_time(node: Node) -> float:
    """Return the time at which the inactive `node` is removed from the store."""
    retention_seconds = UNKNOWN_NODE_SECONDS if node.spec is None else RETENTION_SECONDS
    return max(node.inactive_time, node.up_change_time, node.drain_change_time) + retention_seconds


def get_node_replicas(job: Job, node_name: str) -> frozenset[int]:
    return frozenset(replica for replica, slot in enumerate(job.slots) if slot.node == node_name)
