"""Reads the output of a job, an array or a task from the logs topic."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import AsyncExitStack, suppress
from typing import Any, NamedTuple

import msgspec
from aiokafka import TopicPartition
from aiokafka.errors import KafkaError

from policies.errors import LowtideError
from streams.client.log_records import LOG_FORMAT_VERSION, LogDecryptor, LogRecord, StreamName, build_record_key
from streams.client.queries import ACTIVE_STATES, KafkaSession, NoReplyError
from streams.client.signing import KEY_VARIABLE, MAX_SKEW_SECONDS, get_key_path, load_key
from streams.kafka.batches import KafkaRecord, compute_partition, read_range
from streams.kafka.clients import (
    BrokerError,
    create_admin_client,
    create_consumer,
    open_kafka_client,
    translate_authorization_errors,
)
from streams.kafka.topics import Topics, fetch_partition_counts
from streams.settings.kafka import KafkaSettings

POLL_SECONDS = 0.1
MAX_QUERY_INTERVAL_SECONDS = 5.0
# Output can arrive after the job's end. Reading stops when no record has arrived for one of these durations.
CLOSED_IDLE_SECONDS = 1.5  # every replica that was seen has sent its last record
OPEN_IDLE_SECONDS = 10.0  # a last record is missing, as after the loss of a node
OMISSION_NOTICE = b"lowtide: some output is omitted here, since it exceeded a log limit or its retention.\n"


class LogAccessError(LowtideError):
    """The job's output is not encrypted to the caller's key."""


class LogChunk(NamedTuple):
    """Consecutive bytes that one replica wrote to one stream. They may end within a line or a character."""

    job: str
    attempt: int
    replica: int
    replicas: int
    stream: StreamName
    data: bytes


class LogAssembler:
    """Decrypts the records of one job or array, removes repeated output, and tracks whether more is due."""

    def __init__(self, pool: str, job: str, attempt: int | None = None, replica: int | None = None) -> None:
        self.record_key = build_record_key(pool, job)
        self.record_count = 0
        self.has_succeeded = False  # every replica of a successful attempt has sent its last record
        self._job, self._attempt, self._replica = job, attempt, replica
        self._decryptor = LogDecryptor(load_key(get_key_path())) if get_key_path().exists() else None
        self._has_readable_record = self._has_unreadable_record = False
        self._next_offsets: dict[tuple[object, ...], int] = {}
        self._open_replicas: set[tuple[object, ...]] = set()
        self._finished_replicas: dict[str, set[int]] = {}  # by decision key

    @property
    def has_open_replicas(self) -> bool:
        return bool(self._open_replicas)

    def extract_chunks(self, kafka_records: Iterable[KafkaRecord]) -> Iterator[LogChunk]:
        key = self.record_key.encode()
        for value in (kafka_record.value for kafka_record in kafka_records if kafka_record.key == key):
            try:
                record = msgspec.msgpack.decode(value or b"", type=LogRecord)
            except (ValueError, RecursionError):
                continue
            if record.version == LOG_FORMAT_VERSION and self._job in (record.job, record.array):
                yield from self._apply_record(record)

    def check_access(self) -> None:
        """Raise LogAccessError if there has been output, and none of it could be decrypted."""
        if self._has_unreadable_record and not self._has_readable_record:
            raise LogAccessError(
                f"Only the owner of {self._job} and its nodes' operators can read its output, and {get_key_path()} "
                f"is not one of their keys: set {KEY_VARIABLE} to the key that submitted it."
            )

    def _apply_record(self, record: LogRecord) -> Iterator[LogChunk]:
        self.record_count += 1
        source = record.job, record.decision_key, record.replica
        if record.outcome:
            self._open_replicas.discard(source)
            if record.outcome == "finished" and record.job == self._job:
                (finished := self._finished_replicas.setdefault(record.decision_key, set())).add(record.replica)
                self.has_succeeded = len(finished) == record.replicas
            return
        self._open_replicas.add(source)
        self.has_succeeded = False
        if self._attempt not in (None, record.attempt) or self._replica not in (None, record.replica):
            return
        if (data := self._decryptor.decrypt_data(record) if self._decryptor else None) is None:
            self._has_unreadable_record = True
            return
        self._has_readable_record = True
        fields = record.job, record.attempt, record.replica, record.replicas
        next_offset = self._next_offsets.get((source, record.stream), 0)
        self._next_offsets[source, record.stream] = max(next_offset, record.offset + len(data))
        if record.offset > next_offset:
            yield LogChunk(*fields, "stderr", OMISSION_NOTICE)
        if new_data := data[max(next_offset - record.offset, 0) :]:
            yield LogChunk(*fields, record.stream, new_data)


async def read_logs(
    kafka: KafkaSettings,
    pool: str,
    job: str,
    *,
    attempt: int | None = None,
    replica: int | None = None,
    follow: bool = False,
    since: float | None = None,
) -> AsyncGenerator[LogChunk, None]:
    """Yield the output of `job`, which may be an array or a task, for every `attempt` and `replica` by default.

    With `follow`, continue until the job has ended and its output has arrived. `since` is a time before which the job
    wrote nothing, and shortens the search. Raises LowtideError for an unknown job, and LogAccessError.
    """
    assembler, topic = LogAssembler(pool, job, attempt, replica), Topics(kafka).logs
    async with AsyncExitStack() as connections:
        connections.enter_context(translate_authorization_errors(kafka))
        partition = TopicPartition(topic, compute_partition(assembler.record_key, await _count_partitions(kafka)))
        consumer = create_consumer(kafka, fetch_max_wait_ms=200, max_partition_fetch_bytes=2**23)
        await connections.enter_async_context(open_kafka_client(consumer, kafka))
        start_offset = await _find_start_offset(consumer, partition, since)
        async for chunk in _read_to_end(consumer, partition, start_offset, assembler):
            yield chunk
        if not follow and assembler.record_count and not assembler.has_open_replicas:
            return
        end_task = asyncio.create_task(_wait_for_end(KafkaSession(kafka, connections), pool, job, assembler, follow))
        connections.push_async_callback(asyncio.wait, [end_task])
        connections.callback(end_task.cancel)
        while not end_task.done():
            fetched = await consumer.getmany(timeout_ms=POLL_SECONDS * 1000)
            for chunk in assembler.extract_chunks(fetched.get(partition, ())):
                yield chunk
            assembler.check_access()
        end_task.result()
        # A slow caller may have left records unread.
        async for chunk in _read_to_end(consumer, partition, await consumer.position(partition), assembler):
            yield chunk


async def _read_to_end(
    consumer: Any, partition: TopicPartition, start_offset: int | None, assembler: LogAssembler
) -> AsyncGenerator[LogChunk, None]:
    try:
        async for records in read_range(consumer, partition.topic, partition.partition, start_offset):
            for chunk in assembler.extract_chunks(records):
                yield chunk
    except TimeoutError:
        raise BrokerError(f"Kafka stopped responding while {partition.topic} was read: try again.") from None
    assembler.check_access()


async def _count_partitions(kafka: KafkaSettings) -> int:
    topic = Topics(kafka).logs
    async with open_kafka_client(create_admin_client(kafka), kafka) as admin:
        if partition_count := (await fetch_partition_counts(admin)).get(topic):
            return partition_count
    raise BrokerError(f"Cannot read the topic {topic}: start or upgrade the workers, and apply `lowtide acls`.")


async def _find_start_offset(consumer: Any, partition: TopicPartition, since: float | None) -> int | None:
    if since is None:
        return None
    consumer.assign([partition])
    end_offset: int = (await consumer.end_offsets([partition]))[partition]
    found = (await consumer.offsets_for_times({partition: max(int(since - MAX_SKEW_SECONDS), 0) * 1000}))[partition]
    return found.offset if found else end_offset


async def _wait_for_end(session: KafkaSession, pool: str, job: str, assembler: LogAssembler, follow: bool) -> None:
    """Return once `job` has ended and its output has arrived or, without `follow`, if it is not known to have ended."""
    interval_seconds = POLL_SECONDS
    while (state := await _query_state(session, pool, job, assembler)) is None or state in ACTIVE_STATES:
        if not follow:
            return
        interval_seconds = min(2 * interval_seconds, MAX_QUERY_INTERVAL_SECONDS)
        deadline, record_count = time.monotonic() + interval_seconds, assembler.record_count
        while time.monotonic() < deadline:
            await asyncio.sleep(POLL_SECONDS)
            if assembler.record_count > record_count and not assembler.has_open_replicas:  # an attempt has just ended
                interval_seconds = POLL_SECONDS
                deadline = min(deadline, time.monotonic() + interval_seconds)
    record_count, arrival_time = assembler.record_count, time.monotonic()
    while not (assembler.has_succeeded and not assembler.has_open_replicas):
        if assembler.record_count > record_count:
            record_count, arrival_time = assembler.record_count, time.monotonic()
        is_record_due = assembler.has_open_replicas or (follow and not record_count and state in ("finished", "failed"))
        if time.monotonic() - arrival_time > (OPEN_IDLE_SECONDS if is_record_due else CLOSED_IDLE_SECONDS):
            return
        await asyncio.sleep(POLL_SECONDS)


async def _query_state(session: KafkaSession, pool: str, job: str, assembler: LogAssembler) -> str | None:
    """Return the state of `job`, or None if no worker replies. Raises LowtideError if it is unknown and has no logs."""
    with suppress(NoReplyError, BrokerError, KafkaError, TimeoutError):
        try:
            state = (await session.get_states(pool, [job]))[job]
        except LowtideError as error:
            if isinstance(error, NoReplyError | BrokerError) or not assembler.record_count:
                raise
            return "unknown"  # another team's job, which this key can read
        if state is None and not assembler.record_count:
            raise LowtideError(f"Pool {pool} knows no job {job}: check the id and the pool.")
        return state or "unknown"
    return None
