"""Drives one pool's scheduler with events in their JSON form, on a simulated clock that starts at 0."""

from datetime import datetime
from typing import Any, TypeVar

import msgspec

from policies.contract.convert import convert_value
from policies.contract.decisions import AnyDecision, Decision, Defer, Place
from policies.contract.parse import parse_event
from policies.evaluation.simulation.executors import SimulatedExecutors
from policies.placement.load_forecast_summary import LoadForecastSummary
from policies.planner.interface import Planner
from policies.scheduler.cycle import Scheduler
from policies.settings.policy import PolicySettings
from policies.state.pool import PoolState
from policies.state.records import StateChanges

D = TypeVar("D", bound=Decision)


def build_node(name: str, cpu: Any = 4, **fields: Any) -> dict[str, Any]:
    return {"type": "node.up", "node": name, "cpu": cpu, "memory": "64Gi", **fields}


def build_job(name: str, /, cpu: Any = 1, **fields: Any) -> dict[str, Any]:
    return {"type": "job.submitted", "job": name, "cpu": cpu, **fields}


def build_event(kind: str, name: str, **fields: Any) -> dict[str, Any]:
    """Return an event of type `kind` for the job or node `name`, as in `build_event("job.finished", "a")`."""
    return {"type": kind, kind.split(".")[0]: name, **fields}


def parse_timestamp(time: str) -> float:
    return datetime.fromisoformat(time).timestamp()


class PoolDriver:
    """With `send_events` the test sends the executors' events. With `run_until`, simulated executors send them."""

    def __init__(self, *events: dict[str, Any], planner: Planner | None = None, **settings: Any) -> None:
        self.settings = convert_value({"scaling": {"enabled": False}} | settings, PolicySettings)
        self.now = 0.0
        self.planner = planner or Planner()
        self.scheduler = Scheduler(PoolState("default"), self.settings, self.planner, self.now)
        self.executors = SimulatedExecutors({})
        self.decisions: list[AnyDecision] = []
        self.refusals: list[str] = []
        self.journal: list[bytes] = []
        self.send_events(*events)

    def send_events(self, *events: Any, now: float | None = None) -> list[AnyDecision]:
        self.now = self.now if now is None else now
        parsed = [parse_event(event, self.now) if isinstance(event, dict) else event for event in events]
        for event in parsed:
            self.executors.observe_event(event)
        result = self.scheduler.run_until_idle(self.now, parsed)
        assert "check" not in self.scheduler.modes
        if changes := self.scheduler.state.take_changes():
            self.journal.append(msgspec.msgpack.encode(changes))
        for decision in result.decisions:
            self.executors.apply_decision(self.now, decision)
        self.decisions += result.decisions
        self.refusals += [reason for _, reason in result.refused_events]
        return result.decisions

    def run_until(self, end_time: float) -> None:
        while True:
            times = [
                time for time in (self.executors.get_next_time(), self.scheduler.get_next_wake()) if time is not None
            ]
            if not times or min(times) > end_time:
                break
            time = max(min(times), self.now)
            self.send_events(*self.executors.pop_due_events(time), now=time)
        self.now = end_time

    def restart_scheduler(self, now: float | None = None) -> None:
        """Replace the scheduler by one that is recovered from the journal."""
        self.now = self.now if now is None else now
        self.scheduler = Scheduler(self.replay_journal(), self.settings, self.planner, self.now)

    def replay_journal(self) -> PoolState:
        state = PoolState("default")
        for entry in self.journal:
            state.apply_changes(msgspec.msgpack.decode(entry, type=StateChanges))
        return state

    def set_load_forecast(self, name: str, load: float, peak: float | None = None) -> None:
        """Forecast `load` for the node `name` with zero variance, so that the margin is under 2% of its cores."""
        summary = LoadForecastSummary(
            name, self.now, self.now, load, load, load, load if peak is None else peak, "test"
        )
        self.scheduler.observe_load(self.now, [summary])

    def get_decisions(self, kind: type[D], name: str | None = None) -> list[D]:
        return [
            decision
            for decision in self.decisions
            if isinstance(decision, kind) and name in (None, getattr(decision, "job", None))
        ]

    def get_last_decision(self, kind: type[D], name: str | None = None) -> D:
        return self.get_decisions(kind, name)[-1]

    def get_node_names(self, name: str) -> list[str]:
        return sorted(slot.node for slot in self.get_last_decision(Place, name).slots)

    def get_start_time(self, name: str) -> float:
        return parse_timestamp(self.get_decisions(Place, name)[0].time)

    def get_job_state(self, name: str) -> str:
        return self.scheduler.state.jobs[name].state

    def get_defer_reason(self, name: str) -> str:
        return self.get_last_decision(Defer, name).reason

    def get_running_jobs(self) -> set[str]:
        return {name for name, job in self.scheduler.state.live_jobs.items() if job.state == "running"}

    def assert_no_allocations(self) -> None:
        scheduler, state, arrays = self.scheduler, self.scheduler.state, self.scheduler.node_arrays
        assert arrays.sum_free_capacity().tolist() == arrays.capacity
        assert scheduler.validator.is_empty()
        assert not any([arrays.allocations, scheduler.pending_queue.entries, state.wait_states, state.unfinished_count])
        assert not any([state.live_jobs, state.preemptible_jobs, state.stopping_jobs])
        assert not any([arrays.groups, arrays.anti_affinity_nodes, +scheduler.queues.licences_used])
        queues = scheduler.queues.by_path.values()
        assert all(queue.usage == [0, 0, 0] and not queue.unfinished_count for queue in queues)

    def assert_store_is_consistent(self) -> None:
        """Assert that the indexes match the records, and that the journal reproduces every job."""
        state = self.scheduler.state
        assert set(state.wait_states) == {job.id for job in state.jobs.values() if job.state == "waiting"}
        queued_ids = {job_id for job_id, wait_state in state.wait_states.items() if wait_state == "queued"}
        assert queued_ids == set(self.scheduler.pending_queue.entries)
        assert state.unfinished_count == len(state.wait_states) + len(state.live_jobs)
        live_records, replayed_records = (
            msgspec.to_builtins(jobs, order="deterministic") for jobs in (state.jobs, self.replay_journal().jobs)
        )
        assert live_records == replayed_records
