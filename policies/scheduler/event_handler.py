"""The scheduler's entry point for events, and for the timeouts that cover missing events."""

from dataclasses import dataclass

from msgspec.structs import replace

from policies.contract.events import (
    AttemptEvent,
    BulkEvent,
    JobEvent,
    JobProgress,
    NodeDown,
    NodeUp,
    PoolEvent,
    PoolSwitch,
    ScheduleEvent,
)
from policies.contract.values import HOUR
from policies.scheduler.batch.bulk_events import BulkEventHandler
from policies.scheduler.batch.schedules import ScheduleRunner
from policies.scheduler.context import CycleContext
from policies.scheduler.heartbeats import HeartbeatMonitor
from policies.scheduler.job_events import JobEventHandler
from policies.scheduler.node_events import NodeEventHandler
from policies.scheduler.recovery import AttemptRecovery
from policies.scheduler.timeouts import WaitTimeouts
from policies.scheduler.transitions import JobTransitions
from policies.state.event_order import get_order_time
from policies.state.pool import RETENTION_SECONDS, PoolState


@dataclass(eq=False)
class EventHandler:
    _context: CycleContext
    _state: PoolState
    _transitions: JobTransitions
    _jobs: JobEventHandler
    _nodes: NodeEventHandler
    _heartbeats: HeartbeatMonitor
    _recovery: AttemptRecovery
    _timeouts: WaitTimeouts
    _bulk: BulkEventHandler
    _schedules: ScheduleRunner

    def __post_init__(self) -> None:
        self._next_expiry_time = self._context.now

    def apply_event(self, event: PoolEvent) -> str | None:
        """Apply `event`, or return the reason for refusing it."""
        if isinstance(event, JobEvent):
            if isinstance(event, AttemptEvent) and event.node is not None and not event.within_queue:
                is_unknown = self._recovery.is_unknown_attempt(event.job, event.attempt)
                if is_unknown and (type(event) is JobProgress or self._recovery.buffer_event(event)):
                    return None
            return self._jobs.apply_event(event)
        if isinstance(event, PoolSwitch):
            self._apply_switch(event)
            return None
        if isinstance(event, BulkEvent):
            self._bulk.apply_event(event)
            return None
        if isinstance(event, ScheduleEvent):
            return self._schedules.apply_event(event)
        known_node = self._state.nodes.get(event.node)
        was_down = known_node is not None and not known_node.is_up
        if reason := self._nodes.apply_event(event):
            return reason
        is_up = self._state.nodes[event.node].is_up
        if isinstance(event, NodeUp):
            if is_up and event.running is not None:
                self._recovery.record_heartbeat(event)
            self._heartbeats.record_heartbeat(event, was_down)
        elif isinstance(event, NodeDown) and not is_up:
            self._heartbeats.remove_node(event.node)
        return None

    def fire_timers(self) -> None:
        """Fire due timers until the work budget is exhausted. Call it after a cycle's events, before pending tasks."""
        state, budget, expiry_time = self._state, self._context.budget, self._context.now - RETENTION_SECONDS
        self._recovery.reconcile_attempts()
        self._heartbeats.fire_timers()
        self._timeouts.fire_timers()
        self._nodes.fire_timers()
        while state.ended_jobs and state.ended_jobs[0].close_time < expiry_time and not budget.is_exhausted:
            state.expire_oldest_ended_job()
            budget.spent += 1
        if self._context.now >= self._next_expiry_time:
            self._next_expiry_time = self._context.now + HOUR
            for job_id in [job_id for job_id, events in state.early_events.items() if events[-1].time < expiry_time]:
                state.pop_early_events(job_id)

    def get_next_wake(self) -> float:
        return min(
            self._heartbeats.get_next_wake(),
            self._timeouts.get_next_wake(),
            self._nodes.get_next_wake(),
            self._recovery.get_next_wake(),
        )

    def _apply_switch(self, event: PoolSwitch) -> None:
        previous = switches = self._state.switches
        for name, value in (("deferring", event.deferring), ("placing", event.placing)):
            time = get_order_time(event.time, getattr(switches, f"{name}_changed"), self._context.now)
            if value is not None and time is not None:
                switches = replace(switches, **{name: value, f"{name}_changed": time})
        self._state.switches = switches
        if (previous.deferring, previous.placing) != (switches.deferring, switches.placing):
            self._transitions.reroute_waiting_jobs()
