"""The queue of a shard's routed events: records of the events topic, and records from this worker's own intake."""

import asyncio
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NoReturn

from streams.kafka.batches import KafkaRecord

MAX_UNCOMMITTED_BYTES = 4 * 2**20
MAX_BATCH_BYTES = 2**20  # of one round, unless a single record is larger


class ShardInbox:
    """Records are numbered from 1 in arrival order. An inbox belongs to one run of a policy agent."""

    def __init__(self, next_offset: int) -> None:
        self.fetch_offset = next_offset  # of the next record of the events topic to be queued
        self.taken_offset = next_offset  # of the next record of the events topic to be taken
        self.received_count = self.taken_count = self.committed_count = 0
        self.has_offset_gap = False
        self.is_congested = False  # the shard has a large backlog, so further events should wait in Kafka
        self.is_closed = False  # records after `committed_count` are lost
        self._records: deque[tuple[bytes, int]] = deque()  # each with the `fetch_offset` that follows it
        self._uncommitted_sizes: deque[int] = deque()
        self._uncommitted_bytes = 0
        self._wake_event, self._capacity_event = asyncio.Event(), asyncio.Event()

    @property
    def is_full(self) -> bool:
        return self._uncommitted_bytes >= MAX_UNCOMMITTED_BYTES

    def put_values(self, values: Iterable[bytes | None]) -> int:
        """Queue the record `values`, and return the number of the last one."""
        for value in values:
            self._records.append((value := value or b"", self.fetch_offset))
            self._uncommitted_sizes.append(len(value))
            self._uncommitted_bytes += len(value)
            self.received_count += 1
        self.wake_reader()
        return self.received_count

    def put_records(self, records: list[KafkaRecord]) -> None:
        """Queue `records` of the events topic."""
        for record in records:
            self.has_offset_gap |= record.offset > self.fetch_offset
            self.fetch_offset = record.offset + 1
            self.put_values([record.value])

    async def follow_partition(self, consumer: Any) -> NoReturn:
        """Queue the records of `consumer`, which is positioned at `fetch_offset` in the shard's partition."""
        while True:
            while self.is_full:
                self._capacity_event.clear()
                await self._capacity_event.wait()
            for records in (await consumer.getmany(timeout_ms=10_000)).values():
                self.put_records(records)

    async def wait_for_records(self, timeout_seconds: float) -> None:
        """Return once a record is queued, `wake_reader` is called, or `timeout_seconds` have passed."""
        if not self._records:
            self._wake_event.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout_seconds):
                    await self._wake_event.wait()

    def wake_reader(self) -> None:
        self._wake_event.set()

    def take_values(self) -> list[bytes]:
        values, size_bytes = [], 0
        while self._records and size_bytes < MAX_BATCH_BYTES:
            value, self.taken_offset = self._records.popleft()
            values.append(value)
            size_bytes += len(value)
        self.taken_count += len(values)
        return values

    def mark_committed(self, count: int) -> None:
        """Record that the effects of the first `count` records are in the journal."""
        for _ in range(count - self.committed_count):
            self._uncommitted_bytes -= self._uncommitted_sizes.popleft()
        self.committed_count = count
        self._capacity_event.set()
