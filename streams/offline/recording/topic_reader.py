"""Reads the input topics and live decisions through the worker's intake code, without a consumer group or writes."""

from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

from aiokafka import TopicPartition

from policies.contract.decisions import AnyDecision, End, JobDecision, Place, decode_decision
from policies.contract.events import (
    AttemptEvent,
    BulkEvent,
    Grid,
    JobCancelled,
    JobQuery,
    JobSubmitted,
    JobUpdated,
    NodeEvent,
    NodeUp,
    PoolEvent,
    PoolSwitch,
    ScheduleEvent,
)
from policies.contract.parse import parse_event
from policies.contract.values import parse_time
from policies.evaluation.shadow.observed_outcomes import ObservedOutcome, convert_to_report
from policies.evaluation.simulation.executors import JobKey
from policies.grid.store import clamp_issue_time
from streams.kafka.batches import KafkaRecord, read_range
from streams.kafka.clients import BrokerError, create_admin_client, create_consumer, open_kafka_client
from streams.kafka.topics import Topics, fetch_partition_counts
from streams.offline.recording.batch_jobs import expand_bulk_event, generate_scheduled_submits, group_task_keys
from streams.offline.recording.nodes import NodeEventLog
from streams.runtime.clock import Clock
from streams.settings.loading import Settings
from streams.worker.context import WorkerContext
from streams.worker.intake.events import EventRouter, build_wrong_topic_error
from streams.worker.intake.records import EventOrigin, RecordRouter
from streams.worker.intake.teams import TeamRouter


class TopicHistory:
    """The inputs that had arrived by `until`, optionally restricted to `pool`."""

    def __init__(self, context: WorkerContext, consumer: Any, since: float, until: float, pool: str | None) -> None:
        self.context, self.partitions, self._consumer = context, context.partition_counts, consumer
        self.since, self.until, self._pool = since, until, pool
        self.submits: dict[JobKey, tuple[JobSubmitted, float]] = {}  # with the record timestamp
        self.changes: defaultdict[JobKey, list[JobUpdated | JobCancelled]] = defaultdict(list)
        self.outcomes: defaultdict[JobKey, ObservedOutcome] = defaultdict(ObservedOutcome)
        self.abandon_times: dict[JobKey, float] = {}  # when the pool rejected or failed a job, or ended an array
        self.tasks: dict[JobKey, dict[int, JobKey]] = {}  # those with an outcome, by array and index
        self._schedule_events: list[ScheduleEvent] = []
        self._bulk_events: list[BulkEvent] = []
        self._decided_jobs: set[JobKey] = set()
        self.nodes = NodeEventLog(since)
        self.grid: list[Grid] = []
        self.invalid_count = 0

    async def read_inputs(self) -> None:
        topics = self.context.topics
        await self.replay_topics(self.build_reader(TeamRouter), *topics.teams.values())
        await self.replay_topics(self.build_reader(EventRouter), topics.jobs, topics.nodes)
        await self.replay_topics(self.build_reader(RecordRouter, self._handle_grid_event), topics.grid)
        async for decision in self.read_decisions(topics.live_decisions):
            self._handle_decision(decision)
        self._derive_batch_jobs()

    def _derive_batch_jobs(self) -> None:
        """Add the submits of schedules and the changes of bulk events, and group the tasks of arrays."""
        for spec in generate_scheduled_submits(self._schedule_events, self.until):
            if (key := (spec.pool, spec.job)) in self._decided_jobs:
                self.submits.setdefault(key, (spec, spec.time))
        specs = {key: spec for key, (spec, _) in self.submits.items()}
        for event in self._bulk_events:
            for change in expand_bulk_event(event, specs.values()):
                self.changes[change.pool, change.job].append(change)
        self.tasks = group_task_keys(self.outcomes, specs)

    async def read_records(self, topic: str, since: float | None = None) -> AsyncIterator[list[KafkaRecord]]:
        """Yield record batches of `topic` from `since`, one partition at a time."""
        for partition in range(self.partitions.get(topic, 0)):
            start, topic_partition = None, TopicPartition(topic, partition)
            if since:
                self._consumer.assign([topic_partition])
                if (
                    position := (await self._consumer.offsets_for_times({topic_partition: int(since * 1000)}))[
                        topic_partition
                    ]
                ) is None:
                    continue
                start = position.offset
            async for records in read_range(self._consumer, topic, partition, start):
                yield [record for record in records if record.timestamp <= self.until * 1000]

    async def read_decisions(self, topic: str) -> AsyncIterator[AnyDecision]:
        async for records in self.read_records(topic):
            for record in records:
                with suppress(ValueError):  # skip unknown decision types
                    decision = decode_decision(record.value or b"")
                    if self._pool in (None, decision.pool):
                        yield decision

    async def replay_topics(self, reader: RecordRouter, *topics: str, since: float | None = None) -> None:
        for topic in topics:
            async for records in self.read_records(topic, since):
                reader.route_records(records)

    def build_reader(
        self, reader_class: type[RecordRouter], handle_object: Callable[[Any, float], None] | None = None
    ) -> RecordRouter:
        """Return a `reader_class` instance that routes events to this object, or raw objects to `handle_object`."""
        history = self

        class ReplayReader(reader_class):  # type: ignore[valid-type,misc]
            def route_object(self, record: KafkaRecord, event_index: int, data: Any) -> None:
                if handle_object:
                    handle_object(data, self.get_record_time(record))
                else:
                    super().route_object(record, event_index, data)

            def _route_event(self, event: PoolEvent, origin: EventOrigin) -> None:
                history._handle_event(event, origin.timestamp / 1000)

            def reject_record(self, *_: Any) -> None:
                history.invalid_count += 1

        return ReplayReader(self.context)

    def _handle_event(self, event: PoolEvent, sent_time: float) -> None:
        if self._pool not in (None, event.pool) or isinstance(event, JobQuery):
            return
        if isinstance(event, NodeEvent | PoolSwitch):
            self.nodes.add_event(event)
            if isinstance(event, NodeUp):
                for running_attempt in event.running or ():
                    self.outcomes[event.pool, running_attempt.job].record_heartbeat(
                        running_attempt.attempt, event.node, event.time
                    )
            return
        if isinstance(event, ScheduleEvent):
            self._schedule_events.append(event)
            return
        if isinstance(event, BulkEvent):
            self._bulk_events.append(event)
            return
        key = event.pool, event.job
        if isinstance(event, AttemptEvent):
            self.outcomes[key].record_report(event)
        elif isinstance(event, JobUpdated | JobCancelled):
            self.changes[key].append(event)
        elif isinstance(event, JobSubmitted) and (key not in self.submits or sent_time < self.submits[key][1]):
            self.submits[key] = event, sent_time

    def _handle_grid_event(self, data: Any, time: float) -> None:
        event = parse_event(data, time, "grid")
        if not isinstance(event, Grid):
            raise build_wrong_topic_error(self.context, event)
        self.grid.append(clamp_issue_time(event, time))

    def _handle_decision(self, decision: AnyDecision) -> None:
        report = convert_to_report(decision)
        if isinstance(decision, JobDecision) and self._schedule_events:
            self._decided_jobs.add((decision.pool, decision.job))
        if isinstance(decision, Place):
            attempt = self.outcomes[decision.pool, decision.job].get_attempt(decision.attempt)
            attempt.record_start(parse_time(decision.time))
            attempt.nodes = tuple(slot.node for slot in decision.slots)
        elif isinstance(decision, End) and decision.tasks:
            self.abandon_times[decision.pool, decision.job] = parse_time(decision.time)
        elif isinstance(report, JobCancelled):
            self.abandon_times[report.pool, report.job] = report.time
        elif report:
            self.outcomes[report.pool, report.job].record_report(report)


@asynccontextmanager
async def open_topic_history(
    settings: Settings, since: float, until: float, pool: str | None = None
) -> AsyncIterator[TopicHistory]:
    kafka, topics = settings.kafka, Topics(settings.kafka)
    async with open_kafka_client(create_admin_client(kafka), kafka) as admin:
        partitions = await fetch_partition_counts(admin)
    if missing_topics := [topic for topic in (topics.jobs, topics.nodes) if topic not in partitions]:
        raise BrokerError(
            f"Kafka has no topic {missing_topics[0]} that we may read: check the prefix and the broker's ACLs."
        )
    async with open_kafka_client(create_consumer(kafka), kafka) as consumer:
        yield TopicHistory(
            WorkerContext(settings, Clock(), {topics.journal: 1} | partitions), consumer, since, until, pool
        )
