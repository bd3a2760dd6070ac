"""Simulates a fleet over Kafka: sends its events at their times and runs the placed jobs."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec
import orjson

from policies.contract.decisions import AnyDecision, Defer, End, JobDecision, Reject
from policies.contract.events import ActualJobBehavior, Event, JobSubmitted, Metric
from policies.contract.queries import get_sequence
from policies.contract.values import HOUR, parse_time
from policies.evaluation.simulation.executors import JobKey, SimulatedExecutors
from streams.executors.executor_client import serialize_event
from streams.kafka.follow import EventSubmitter, TopicFollower
from streams.runtime.clock import Clock

MAX_POLL_SECONDS = 0.25
IDLE_TIMEOUT_SECONDS = 3.0  # real time without a decision, after which pending jobs count as unschedulable


class FleetSimulator:
    def __init__(self, events: Iterable[Event], actuals: Mapping[JobKey, ActualJobBehavior], clock: Clock) -> None:
        self._events, self._clock = iter(events), clock
        self._next_event = next(self._events, None)
        self._executors = SimulatedExecutors(actuals)
        self._decode = msgspec.json.Decoder(AnyDecision).decode
        self._seen_decision_ids: dict[str, None] = {}
        self._planned_starts: dict[JobKey, float] = {}  # jobs that have not ended, with their planned start
        self._last_activity_time = clock.now()
        self.sequences: dict[str, int] = {}  # by pool: the sequence number of the latest decision received
        self.unconfirmed_pools: set[str] = set()  # to which job events were sent; the caller removes entries

    async def send_history(self, producer: EventSubmitter) -> list[Event]:
        """Send the events that precede the first job through `producer`, and return them."""
        history = []
        while self._next_event and not isinstance(self._next_event, JobSubmitted):
            history.append(self._pop_event())
        await producer.send_events(map(self._build_record, history))
        return history

    async def run_fleet(
        self, producer: EventSubmitter, decisions: TopicFollower, on_decision: Callable[[dict[str, Any]], None]
    ) -> None:
        """Run until all events are sent and no job is running or can start.

        Sends the events through `producer`, and calls `on_decision` for each new decision in `decisions`.
        """
        while not self._is_finished():
            now, due_events = self._clock.now(), list[Event]()
            while self._next_event and self._next_event.time <= now:
                due_events.append(self._pop_event())
            records = [*map(self._build_record, due_events)]  # built first, since popping due events changes the load
            records += map(self._build_record, self._executors.pop_due_events(now))
            await producer.send_events(records)
            self.unconfirmed_pools.update(record.get("pool", "default") for record in records if "job" in record)
            next_event_time = self._next_event.time if self._next_event else math.inf
            next_time = min(next_event_time, self._executors.get_next_time() or math.inf)
            timeout_seconds = min(MAX_POLL_SECONDS, self._clock.get_seconds_until(next_time) + 0.002)
            for value in await decisions.poll_values(timeout_seconds):
                if self._apply_decision(self._decode(value)):
                    on_decision(orjson.loads(value))

    def _pop_event(self) -> Event:
        event, self._next_event = self._next_event, next(self._events, None)
        assert event is not None
        self._executors.observe_event(event)
        if isinstance(event, JobSubmitted):
            self._planned_starts.setdefault((event.pool, event.job), 0.0)
            self._last_activity_time = self._clock.now()
        return event

    def _build_record(self, event: Event) -> dict[str, Any]:
        body = serialize_event(event)
        if isinstance(event, Metric) and "cpu" in body:
            body["cpu"] = round(min(1.0, body["cpu"] + self._executors.get_added_load(event.node)), 6)
        return body

    def _apply_decision(self, decision: AnyDecision) -> bool:
        """Apply `decision` and return True, unless it is a duplicate or concerns a job outside this fleet."""
        if decision.id in self._seen_decision_ids:
            return False
        self._seen_decision_ids[decision.id] = None
        self.sequences[decision.pool] = max(self.sequences.get(decision.pool, 0), get_sequence(decision))
        if not isinstance(decision, JobDecision):
            return True
        if (key := (decision.pool, decision.job)) not in self._executors.specs:
            return False
        self._last_activity_time = self._clock.now()
        self._executors.apply_decision(parse_time(decision.time), decision)
        if isinstance(decision, End | Reject):
            self._planned_starts.pop(key, None)
        elif isinstance(decision, Defer):
            self._planned_starts[key] = parse_time(decision.until) if decision.until else 0.0
        return True

    def _is_finished(self) -> bool:
        if self._next_event or self._executors.get_next_time() is not None:
            return False
        idle_since = max([self._last_activity_time, *self._planned_starts.values()])
        timeout_seconds = max(HOUR, IDLE_TIMEOUT_SECONDS * self._clock.speed)
        return not self._planned_starts or self._clock.now() > idle_since + timeout_seconds
