"""Batched produce and fetch operations."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, Protocol

from aiokafka import TopicPartition
from aiokafka.partitioner import murmur2

from streams.kafka.clients import MAX_RECORD_BYTES

KAFKA_TIMEOUT_SECONDS = 15.0  # aiokafka retries indefinitely, so every call needs this timeout

KeyValue = tuple[bytes | None, bytes | None]
"""A record's key and value."""
RecordsByPartition = dict[tuple[str, int], list[KeyValue]]
"""Records by topic and partition."""


class KafkaRecord(Protocol):
    """The attributes of a record that a consumer returns."""

    topic: str
    partition: int
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    headers: Sequence[tuple[str, bytes]]


@lru_cache(2**18)
def compute_partition(key: str, partition_count: int) -> int:
    """Return the partition of `key`, using the murmur2 hash of Kafka's Java client and Faust's tables."""
    key_hash: int = murmur2(key.encode())
    return (key_hash & 0x7FFFFFFF) % partition_count


async def send_records(producer: Any, topic: str, partition: int, records: Iterable[KeyValue]) -> int:
    """Send `records` in order, and return the first offset once all are acknowledged. Stops at the first error."""
    first_offset = -1
    for batch in _build_batches(producer, records):
        async with asyncio.timeout(KAFKA_TIMEOUT_SECONDS):
            metadata = await (await producer.send_batch(batch, topic, partition=partition))
        first_offset = metadata.offset if first_offset < 0 else first_offset
    return first_offset


async def send_to_partitions(producer: Any, records_by_partition: Mapping[tuple[str, int], Iterable[KeyValue]]) -> None:
    """Send `records_by_partition` through `producer`, concurrently for all partitions."""
    await gather_sends([send_records(producer, *key, records) for key, records in records_by_partition.items()])


async def gather_sends(sends: Sequence[Awaitable[object]]) -> None:
    """Run `sends` concurrently. Raises the first error after all of them have completed."""
    if len(sends) <= 1:
        for send in sends:
            await send
        return
    for result in await asyncio.gather(*sends, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result


def _build_batches(producer: Any, records: Iterable[KeyValue]) -> Iterator[Any]:
    batch = producer.create_batch()
    for key, value in records:
        if batch.append(key=key, value=value, timestamp=None) is None:
            yield batch
            batch = producer.create_batch()
            batch.append(key=key, value=value, timestamp=None)
    if batch.record_count():
        yield batch


def split_into_chunks(items: Iterable[bytes]) -> Iterator[list[bytes]]:
    """Yield `items` in order, in chunks whose total size fits in one Kafka record."""
    chunk: list[bytes] = []
    size_bytes = 0
    for item in items:
        if chunk and size_bytes + len(item) > MAX_RECORD_BYTES - 1000:
            yield chunk
            chunk, size_bytes = [], 0
        chunk.append(item)
        size_bytes += len(item) + 8
    if chunk:
        yield chunk


async def read_range(
    consumer: Any, topic: str, partition: int, start: int | None = None, end: int | None = None
) -> AsyncIterator[list[KafkaRecord]]:
    """Yield batches of the records in [`start`, `end`), by default from the earliest to the current end offset.

    `consumer` stays assigned to the partition, positioned at `end`. Raises TimeoutError if the position stalls.
    """
    topic_partition = TopicPartition(topic, partition)
    consumer.assign([topic_partition])
    if start is not None:
        consumer.seek(topic_partition, start)
    async with asyncio.timeout(KAFKA_TIMEOUT_SECONDS):
        end = (await consumer.end_offsets([topic_partition]))[topic_partition] if end is None else end
        position = await consumer.position(topic_partition)
    loop = asyncio.get_running_loop()
    deadline = loop.time() + KAFKA_TIMEOUT_SECONDS
    while position < end:
        fetched = (await consumer.getmany(timeout_ms=100)).get(topic_partition, ())
        if records := [record for record in fetched if record.offset < end]:
            yield records
        previous_position, position = (
            position,
            await asyncio.wait_for(consumer.position(topic_partition), KAFKA_TIMEOUT_SECONDS),
        )
        if position > previous_position:
            deadline = loop.time() + KAFKA_TIMEOUT_SECONDS
        elif loop.time() > deadline:
            raise TimeoutError
    consumer.seek(topic_partition, end)
