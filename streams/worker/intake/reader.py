"""The input consumer loop. An offset is committed only after all records derived from it are durable."""

import asyncio
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import closing
from itertools import chain
from typing import Any, Protocol

from aiokafka import TopicPartition

from streams.kafka.aiokafka_internals import set_fetch_limits
from streams.kafka.batches import KAFKA_TIMEOUT_SECONDS, KafkaRecord, RecordsByPartition
from streams.kafka.clients import create_consumer, create_producer, open_kafka_client
from streams.worker import metrics
from streams.worker.context import WorkerContext
from streams.worker.intake.event_times import EventTimeCorrector
from streams.worker.intake.forwarder import RecordForwarder
from streams.worker.intake.offsets import OffsetCommitter

COMMIT_INTERVAL_SECONDS = 1.0
LINGER_SECONDS = 0.25  # batches samples at low rates, which reduces the cost per sample
POLL_TIMEOUT_MS = 200
# In a burst, aiokafka may wait this long on the idle partitions before it fetches a busy one again.
FETCH_MAX_WAIT_MS = 100
# While job events keep arriving, the broker collects them for this long. A fetch costs as much CPU as 50 events.
FETCH_LINGER_MS, FETCH_LINGER_BYTES = 3, 2**14
RECORDS_PER_POLL = 500
POLLS_PER_SEND = 40
EVENTS_PER_YIELD = 1_000


class Router(Protocol):
    """Converts input records to records for the internal and rejected topics."""

    event_times: EventTimeCorrector

    def route_records(self, records: list[KafkaRecord]) -> None:
        """Route `records`, which are consecutive records of one partition."""

    def route_objects(self, record: KafkaRecord) -> Iterator[None]:
        """Route the objects in `record`. This generator yields once after each object."""

    def flush_records(self) -> RecordsByPartition:
        """Return and clear the output records that have accumulated since the last call."""


class IntakeConsumer:
    """Consumes input partition N on the owner of shard N modulo the shard count, so it needs no group rebalancing."""

    def __init__(
        self,
        context: WorkerContext,
        name: str,
        topics: Collection[str],
        create_router: Callable[[], Router],
        is_high_priority: bool = False,
    ) -> None:
        self.context, self.name, self.topics, self.create_router, self.is_high_priority = (
            context,
            name,
            topics,
            create_router,
            is_high_priority,
        )
        self.component = f"{name}-intake"

    def get_assigned_partitions(self) -> list[TopicPartition]:
        context = self.context
        return [
            TopicPartition(topic, index)
            for topic in self.topics
            for index in range(context.partition_counts.get(topic, 0))
            if index % context.shard_count in context.shards
        ]

    async def run(self) -> None:
        """Consume the assigned partitions, and return when the assignment changes."""
        while not (partitions := self.get_assigned_partitions()):
            self.context.modes.leave_mode(self.component)
            await asyncio.sleep(0.05)
        kafka = self.context.settings.kafka
        # Small fetches bound memory use during a burst.
        group_id = self.context.topics.instance_prefix + self.component
        consumer = create_consumer(
            kafka, group_id=group_id, fetch_max_bytes=4 * 2**20, fetch_max_wait_ms=FETCH_MAX_WAIT_MS
        )
        async with open_kafka_client(consumer, kafka), open_kafka_client(create_producer(kafka), kafka) as producer:
            consumer.assign(partitions)
            await asyncio.wait_for(self._report_expired_records(consumer, partitions), KAFKA_TIMEOUT_SECONDS)
            try:
                await self._consume_partitions(consumer, producer, partitions)
            finally:
                self.context.lagging_intakes.discard(self.name)

    async def _report_expired_records(self, consumer: Any, partitions: list[TopicPartition]) -> None:
        """Enter a degraded mode if retention deleted unconsumed records. The mode lasts until the worker restarts."""
        beginning_offsets = await consumer.beginning_offsets(partitions)
        for partition, offset in zip(
            partitions, await asyncio.gather(*map(consumer.committed, partitions)), strict=True
        ):
            if offset is not None and beginning_offsets[partition] > offset:
                cause = f"Kafka deleted records of {partition.topic} before they were read: increase its retention."
                self.context.modes.enter_mode(f"{self.name}-expired", cause)

    async def _consume_partitions(self, consumer: Any, producer: Any, partitions: list[TopicPartition]) -> None:
        router, context, shards = self.create_router(), self.context, self.context.shards
        forwarder = RecordForwarder(context, producer)
        offsets = OffsetCommitter(consumer, forwarder)
        checkpoint_time, has_records = time.monotonic(), False
        with closing(offsets):
            while True:
                has_records = await self._poll_and_route_records(consumer, router, has_records)
                await forwarder.send_records(router.flush_records() if has_records else {})
                if not self.is_high_priority:
                    await self._linger_if_caught_up(consumer, partitions, has_records)
                if offsets.poll_commit():
                    context.modes.leave_mode(self.component)
                if shards is context.shards and time.monotonic() - checkpoint_time < COMMIT_INTERVAL_SECONDS:
                    continue
                positions, shards = await _get_positions(consumer, partitions), context.shards
                _mark_caught_up(consumer, positions, router.event_times)
                metrics.input_lag.labels(self.name).set(_compute_lag(consumer, positions))
                if self.get_assigned_partitions() != partitions:
                    return await offsets.commit_positions(positions)
                offsets.add_checkpoint(positions)
                checkpoint_time = time.monotonic()

    async def _linger_if_caught_up(self, consumer: Any, partitions: list[TopicPartition], has_records: bool) -> None:
        if has_records and _compute_lag(consumer, await _get_positions(consumer, partitions)):
            self.context.lagging_intakes.add(self.name)
            return
        self.context.lagging_intakes.discard(self.name)
        if has_records:
            await asyncio.sleep(LINGER_SECONDS / self.context.clock.speed)

    async def _poll_and_route_records(self, consumer: Any, router: Router, is_active: bool) -> bool:
        """Poll `consumer`, pass the records to `router`, and return whether there were any.

        `is_active` is the result of the previous call.
        """
        has_records = False
        for _ in range(4 if self.is_high_priority else POLLS_PER_SEND):
            timeout_ms = 2 * FETCH_LINGER_MS if is_active and self.is_high_priority else POLL_TIMEOUT_MS
            fetched = await consumer.getmany(timeout_ms=0 if has_records else timeout_ms, max_records=RECORDS_PER_POLL)
            if self.is_high_priority and not has_records:
                set_fetch_limits(
                    consumer, *((FETCH_LINGER_BYTES, FETCH_LINGER_MS) if fetched else (1, FETCH_MAX_WAIT_MS))
                )
            if not fetched:
                break
            has_records = True
            for partition, records in fetched.items():
                metrics.records.labels(partition.topic).inc(len(records))
                if self.is_high_priority:
                    self.context.record_job_activity()
                    await _route_high_priority_records(router, records)
                    continue
                for batch in _split_by_size(records):
                    router.route_records(batch)
                    await self.context.yield_to_scheduler()
        return has_records


async def _route_high_priority_records(router: Router, records: list[KafkaRecord]) -> None:
    """Route `records` through `router`, suspending every EVENTS_PER_YIELD events so that other tasks can run.

    One record may contain 100,000 events.
    """
    for count, _ in enumerate(chain.from_iterable(map(router.route_objects, records)), 1):
        if count % EVENTS_PER_YIELD == 0:
            await asyncio.sleep(0)


def _mark_caught_up(consumer: Any, positions: dict[TopicPartition, int], event_times: EventTimeCorrector) -> None:
    for partition, position in positions.items():
        highwater, fetch_ms = consumer.highwater(partition), consumer.last_poll_timestamp(partition)
        if highwater is not None and fetch_ms is not None and position >= highwater:
            event_times.mark_caught_up(partition.topic, partition.partition, fetch_ms / 1000)


async def _get_positions(consumer: Any, partitions: list[TopicPartition]) -> dict[TopicPartition, int]:
    """Return the next offset of `consumer` in each of `partitions`, after transaction markers and aborted records."""
    async with asyncio.timeout(KAFKA_TIMEOUT_SECONDS):
        return {partition: await consumer.position(partition) for partition in partitions}


def _compute_lag(consumer: Any, positions: dict[TopicPartition, int]) -> int:
    return sum(max(0, (consumer.highwater(partition) or 0) - offset) for partition, offset in positions.items())


def _split_by_size(records: list[KafkaRecord]) -> list[list[KafkaRecord]]:
    """Split `records` into batches of approximately 64 KiB, estimated from the size of the first record."""
    batch_size = max(1, 2**16 // max(1, len(records[0].value or b"")))
    return [records[start : start + batch_size] for start in range(0, len(records), batch_size)]
