"""An executor's Kafka client, which consumes decisions and produces events."""

import asyncio
import logging
import time
import zlib
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any

import msgspec
from aiokafka import TopicPartition
from aiokafka.errors import KafkaError

from policies.contract.decisions import Audit, JobDecision, decode_decision
from policies.contract.events import Event, JobEvent, Metric, NodeEvent
from policies.errors import SettingsError
from streams.kafka.batches import KafkaRecord, read_range
from streams.kafka.clients import BrokerError, create_consumer, create_producer, open_kafka_client
from streams.kafka.topics import Topics
from streams.runtime.error_logs import filter_library_record
from streams.runtime.retry import retry_until_success
from streams.runtime.signals import run_until_signal
from streams.settings.kafka import KafkaSettings

log = logging.getLogger(__name__)

RECONNECT_DELAY_SECONDS = 5
SHUTDOWN_TIMEOUT_SECONDS = 5
CATCH_UP_POLL_SECONDS = 0.01
MAX_FETCH_AGE_SECONDS = 2.0
Offsets = dict[int, int]
RecordChecksums = dict[int, tuple[int, int]]
"""The offset and CRC-32 of one record in each partition."""
ExecutorEvent = JobEvent | NodeEvent | Metric


class ExecutorClient:
    """Assigns itself every partition of the decisions topic, so that executors need no consumer group rebalance."""

    def __init__(self, settings: KafkaSettings, pool: str, producer: Any, consumer: Any) -> None:
        self.pool, self.settings, self.producer = pool, settings, producer
        self.offsets: Offsets = {}  # of the next decision in each partition
        self.checksums: RecordChecksums = {}  # of the last decision read
        self._topics, self._consumer = Topics(settings), consumer
        self._poll_time = 0.0

    async def wait_for_topics(self) -> None:
        required_topics = {self._topics.decisions, self._topics.jobs, self._topics.nodes}
        while missing := required_topics - await self._consumer.topics():
            log.warning("Waiting for %s: start `lowtide serve`, or check the ACLs.", ", ".join(sorted(missing)))
            await asyncio.sleep(RECONNECT_DELAY_SECONDS)
        await self.producer.partitions_for(self._topics.decisions)

    async def seek_offsets(self, offsets: Mapping[int, int] | None) -> None:
        """Seek to `offsets` by partition, or to the end of the topic if `offsets` is None."""
        partitions = await self._assign_partitions()
        if offsets is None:
            offsets = _key_by_index(await self._consumer.end_offsets(partitions))
        self.offsets = {partition.partition: offsets.get(partition.partition, 0) for partition in partitions}
        for partition in partitions:
            self._consumer.seek(partition, self.offsets[partition.partition])

    async def poll_decisions(self, on_decision: Callable[[JobDecision], None], timeout_seconds: float) -> None:
        """Wait up to `timeout_seconds` for a decision, then pass the pool's decisions to `on_decision`.

        Reads to the end of the topic, so that a `place` is never delivered without a `stop` that already follows it.
        """
        if len(await self._list_partitions()) != len(self.offsets):
            await self.seek_offsets(self.offsets)
        previous_poll_time, has_fetched = self._poll_time, await self._fetch_decisions(on_decision, timeout_seconds)
        self._poll_time = time.time()  # the wall clock also advances during a suspend
        if has_fetched and self._poll_time - previous_poll_time > MAX_FETCH_AGE_SECONDS:
            await self.read_to_end(on_decision)
        elif has_fetched:
            # A recent fetch response has the end offset. A request for it would wait behind the next long fetch.
            for partition in self._consumer.assignment():
                end_offset = self._consumer.last_stable_offset(partition) or 0
                while await self._consumer.position(partition) < end_offset:
                    await self._fetch_decisions(on_decision, CATCH_UP_POLL_SECONDS)

    async def read_to_end(
        self, on_decision: Callable[[JobDecision], object], end_offsets: Offsets | None = None
    ) -> None:
        """Pass the pool's decisions to `on_decision`, up to `end_offsets` (exclusive) or the end of the topic."""
        for partition, end in (await self._consumer.end_offsets(list(self._consumer.assignment()))).items():
            limit = end if end_offsets is None else min(end, end_offsets.get(partition.partition, 0))
            while await self._consumer.position(partition) < limit:
                await self._fetch_decisions(on_decision, CATCH_UP_POLL_SECONDS, end_offsets)

    async def get_offset_range(self) -> tuple[Offsets, Offsets]:
        """Return the start offsets and the end offsets of the decisions topic."""
        partitions = await self._assign_partitions()
        starts, ends = await self._consumer.beginning_offsets(partitions), await self._consumer.end_offsets(partitions)
        return _key_by_index(starts), _key_by_index(ends)

    async def contains_records(self, checksums: RecordChecksums) -> bool:
        """Return whether each record in `checksums` is unchanged or was deleted by retention.

        The result is False after a restore from a backup. This moves the consumer, so call `seek_offsets` next.
        """
        start_offsets, end_offsets = await self.get_offset_range()
        for partition, (offset, checksum) in checksums.items():
            if offset >= end_offsets.get(partition, 0):
                return False
            if offset >= start_offsets[partition]:
                batches = read_range(self._consumer, self._topics.decisions, partition, offset, offset + 1)
                if [_get_checksum(records[0]) async for records in batches] != [checksum]:
                    return False
        return True

    async def send_events(self, events: Iterable[ExecutorEvent]) -> list[tuple[int, int]]:
        """Produce `events` and return the partition and offset of each, once all are acknowledged."""
        deliveries = []
        for event in events:
            body = serialize_event(event) | {"pool": self.pool}
            key = event.node if isinstance(event, NodeEvent | Metric) else self.pool  # keeps job events in order
            topic = self._topics.get_input_topic(body["type"])
            deliveries.append(await self.producer.send(topic, msgspec.json.encode(body), key.encode()))
        return [(metadata.partition, metadata.offset) for metadata in await asyncio.gather(*deliveries)]

    async def fetch_committed_offsets(self) -> Offsets | None:
        """Return the offsets committed for this client's consumer group, or None if there are none."""
        partitions = await self._assign_partitions()
        committed = _key_by_index({partition: await self._consumer.committed(partition) for partition in partitions})
        return {index: offset for index, offset in committed.items() if offset is not None} or None

    async def commit_offsets(self, offsets: Offsets) -> None:
        topic = self._topics.decisions
        await self._consumer.commit({TopicPartition(topic, index): offset for index, offset in offsets.items()})

    async def _assign_partitions(self) -> list[TopicPartition]:
        self._consumer.assign(partitions := await self._list_partitions())
        return partitions

    async def _list_partitions(self) -> list[TopicPartition]:
        topic = self._topics.decisions
        return [TopicPartition(topic, index) for index in await self.producer.partitions_for(topic)]

    async def _fetch_decisions(
        self, on_decision: Callable[[JobDecision], object], timeout_seconds: float, end_offsets: Offsets | None = None
    ) -> bool:
        fetched = await self._consumer.getmany(timeout_ms=timeout_seconds * 1000)
        for partition, records in fetched.items():
            if end_offsets is not None:
                records = [record for record in records if record.offset < end_offsets.get(partition.partition, 0)]
            for record in records:
                try:
                    decision = decode_decision(record.value or b"")
                except (ValueError, RecursionError) as error:
                    if not str(error).endswith("`$.type`"):  # an unknown decision type is not an error
                        log.warning("Skipped an invalid decision at offset %d of %s-%d.", record.offset, *partition)
                    continue
                is_shadow = isinstance(decision.audit, Audit) and decision.audit.shadow is True
                if isinstance(decision, JobDecision) and decision.pool == self.pool and not is_shadow:
                    on_decision(decision)
            if records:
                self.offsets[partition.partition] = records[-1].offset + 1
                self.checksums[partition.partition] = records[-1].offset, _get_checksum(records[-1])
        return bool(fetched)


def serialize_event(event: Event) -> dict[str, Any]:
    """Return the JSON object for `event`, with the `values` of a metric as top-level fields."""
    body: dict[str, Any] = msgspec.to_builtins(event)
    if isinstance(event, Metric):
        body |= body.pop("values")
    return body


def _key_by_index(offsets: Mapping[TopicPartition, int]) -> Offsets:
    return {partition.partition: offset for partition, offset in offsets.items()}


def _get_checksum(record: KafkaRecord) -> int:
    return zlib.crc32(record.value or b"")


async def run_with_reconnect(
    settings: KafkaSettings,
    pool: str,
    run_session: Callable[[ExecutorClient], Awaitable[None]],
    group: str | None = None,
) -> None:
    """Call `run_session` until it returns, with a new client after each Kafka failure.

    Raises BrokerError if the first connection fails or an ACL denies access.
    """
    if Topics(settings).is_shadow:
        raise SettingsError("An executor cannot serve a shadow: unset `kafka.instance` and LOWTIDE_KAFKA_INSTANCE.")
    has_connected = False

    async def connect_and_run() -> None:
        nonlocal has_connected
        async with (
            open_kafka_client(create_producer(settings), settings) as producer,
            open_kafka_client(create_consumer(settings, group_id=group), settings) as consumer,
        ):
            has_connected = True
            client = ExecutorClient(settings, pool, producer, consumer)
            await client.wait_for_topics()
            await run_session(client)

    def handle_error(error: BaseException, _failure_count: int) -> float:
        if isinstance(error, KafkaError) and "Authorization" in type(error).__name__:
            raise BrokerError(f"Kafka denied access ({error}): check the broker's ACLs.") from None
        if not has_connected or not isinstance(error, KafkaError | BrokerError | TimeoutError):
            raise error
        log.warning("Kafka failed (%s). Running jobs are unaffected. Reconnecting.", error)
        return RECONNECT_DELAY_SECONDS

    await retry_until_success(connect_and_run, handle_error)


async def require_topic(producer: Any, topic: str) -> int:
    """Return the partition count of `topic`, without causing its automatic creation. Raises BrokerError."""
    if partitions := (await producer.client.fetch_all_metadata()).partitions_for_topic(topic):
        return len(partitions)
    raise BrokerError(f"Kafka has no topic {topic} that we may use: upgrade the workers, and apply `lowtide acls`")


async def retry_auxiliary_task(description: str, run_task: Callable[[], Awaitable[None]]) -> None:
    """Call `run_task` again after each failure, which is logged with `description` and does not end the session."""

    def handle_error(error: BaseException, failure_count: int) -> float:
        if failure_count == 1 or failure_count % 100 == 0:
            cause = error if isinstance(error, BrokerError) else type(error).__name__
            log.warning("%s failed (%s). Running jobs are unaffected. Retrying.", description, cause)
        return RECONNECT_DELAY_SECONDS

    await retry_until_success(run_task, handle_error)


def run_executor_process(main: Callable[[asyncio.Event], Awaitable[None]]) -> None:
    """Configure logging and run `main(stop_event)`, which is cancelled SHUTDOWN_TIMEOUT_SECONDS after a signal."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("aiokafka").setLevel(logging.ERROR)
    for handler in logging.getLogger().handlers:
        handler.addFilter(filter_library_record)
    # The cancellation is repeated, since a closing producer also blocks on an unavailable broker.
    asyncio.run(run_until_signal(main, SHUTDOWN_TIMEOUT_SECONDS, cancel_interval_seconds=0.5))
