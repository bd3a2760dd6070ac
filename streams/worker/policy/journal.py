"""A shard's journal, and the commit protocol that keeps decisions from being lost or duplicated.

1. Starting the producer under the shard's fixed id fences the previous owner.
2. A barrier record marks the end of that owner's writes. Recovery applies the newest snapshot and later entries.
3. An entry has the changes, decisions and next input offset of one or more rounds. It is final once acknowledged.
4. Only then are its decisions published, and the transaction that holds both is committed.
5. If the last entry's transaction did not commit, the next owner publishes its decisions again, unchanged.

An entry counts even when its transaction aborts, since clients that read uncommitted records may have acted on it.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from aiokafka import TopicPartition
from aiokafka.admin import RecordsToDelete
from aiokafka.errors import KafkaError

from policies.errors import LowtideError
from streams.kafka.aiokafka_internals import add_partition_to_transaction, wait_for_added_partitions
from streams.kafka.batches import (
    KAFKA_TIMEOUT_SECONDS,
    RecordsByPartition,
    read_range,
    send_records,
    send_to_partitions,
)
from streams.kafka.clients import (
    MAX_RECORD_BYTES,
    create_admin_client,
    create_consumer,
    create_producer,
    open_kafka_client,
)
from streams.kafka.serialization import StoredFormatError
from streams.runtime.supervision import describe_error
from streams.worker import metrics
from streams.worker.context import WorkerContext
from streams.worker.policy.journal_format import (
    BARRIER_KEY,
    JournalContents,
    JournalEntry,
    JournalPosition,
    pack_entry,
    unpack_entry,
)
from streams.worker.policy.record_parts import split_record

SNAPSHOT_INTERVAL_SECONDS = 3600.0
TRANSACTION_TIMEOUT_MS = 60_000


class ShardJournal:
    def __init__(self, context: WorkerContext, shard: int, producer: Any) -> None:
        self._context, self._shard, self._producer = context, shard, producer
        self._topics = context.topics
        self._sequence = 0
        self._is_transaction_open = False
        self._snapshot_bytes = self._bytes_since_snapshot = 0
        self._last_snapshot_time = time.monotonic()

    async def recover_entries(self) -> AsyncIterator[JournalEntry]:
        """Yield the entries to replay, in order. Then republish the last entry's outputs if they were not committed."""
        async with self._open_transaction():
            barrier_offset = await send_records(self._producer, self._topics.journal, self._shard, [(BARRIER_KEY, b"")])
        contents = await self._read_contents(barrier_offset)
        self._sequence, self._snapshot_bytes = contents.snapshot_sequence, sum(map(len, contents.snapshot_pieces))
        for piece in contents.snapshot_pieces:
            yield unpack_entry(piece)
        if not contents.entries:
            return
        for _, packed in contents.entries:
            if (last_entry := unpack_entry(packed)).is_snapshot:  # of format 1
                self._sequence = last_entry.sequence - 1
            if last_entry.sequence != self._sequence + 1:
                raise self._build_missing_records_error()
            self._sequence, self._bytes_since_snapshot = last_entry.sequence, self._bytes_since_snapshot + len(packed)
            yield last_entry
        offset = contents.entries[-1][0]
        if (last_entry.decisions or last_entry.rejected) and not await self._is_committed(offset, barrier_offset):
            await self.commit_entry(
                JournalEntry(
                    next_offset=last_entry.next_offset, decisions=last_entry.decisions, rejected=last_entry.rejected
                )
            )

    async def commit_entry(self, entry: JournalEntry) -> JournalPosition:
        """Write `entry` and publish its outputs. After an error, the shard must be recovered."""
        entry.sequence = self._sequence = self._sequence + 1
        packed = pack_entry(entry)
        async with self._open_transaction():
            for topic, partition in self._group_outputs(entry):  # adds all partitions in one request
                add_partition_to_transaction(self._producer, topic, partition)
            offset = await self._write_entry(packed)
            await self._publish_outputs(entry)
        self._bytes_since_snapshot += len(packed)
        metrics.journal_bytes.inc(len(packed))
        return JournalPosition(entry.sequence, offset)

    async def prepare_transaction(self) -> None:
        """Begin the next entry's transaction, which takes that round trip out of its commit. Nothing is written."""
        await self._begin_transaction()
        for topic in (self._topics.journal, self._topics.decisions):
            add_partition_to_transaction(self._producer, topic, self._shard % self._context.partition_counts[topic])
        async with asyncio.timeout(KAFKA_TIMEOUT_SECONDS):
            await wait_for_added_partitions(self._producer)

    @property
    def is_snapshot_due(self) -> bool:
        """Whether a snapshot must be written, because of the bytes journaled or the time since the last one.

        The size threshold is at least the last snapshot's size, so recovery decodes at most about twice that size.
        """
        if self._bytes_since_snapshot > max(self._snapshot_bytes, self._context.settings.worker.snapshot_bytes):
            return True
        return (
            self._bytes_since_snapshot > 0 and time.monotonic() - self._last_snapshot_time > SNAPSHOT_INTERVAL_SECONDS
        )

    def begin_snapshot(self) -> None:
        self._bytes_since_snapshot, self._last_snapshot_time = 0, time.monotonic()

    def end_snapshot(self, size_bytes: int) -> None:
        self._snapshot_bytes = size_bytes

    async def trim_topics(self, offsets: dict[str, int]) -> None:
        kafka, modes = self._context.settings.kafka, self._context.modes
        records_to_delete = {
            TopicPartition(topic, self._shard): RecordsToDelete(offset) for topic, offset in offsets.items()
        }
        try:
            async with open_kafka_client(create_admin_client(kafka), kafka) as admin:
                await admin.delete_records(records_to_delete)
        except (KafkaError, OSError, LowtideError) as error:
            modes.enter_mode(
                "journal-trim", f"The journal grows until its old records can be deleted. {describe_error(error)}"
            )
        else:
            modes.leave_mode("journal-trim")

    @asynccontextmanager
    async def _open_transaction(self) -> AsyncIterator[None]:
        # No explicit abort: after an error the producer is discarded, and starting its successor aborts the
        # transaction.
        await self._begin_transaction()
        yield  # sends must be awaited in the block, since the commit succeeds even after a failed send
        await self._commit_transaction()

    async def _begin_transaction(self) -> None:
        if not self._is_transaction_open:
            await self._producer.begin_transaction()
            self._is_transaction_open = True

    async def _commit_transaction(self) -> None:
        self._is_transaction_open = False
        async with asyncio.timeout(KAFKA_TIMEOUT_SECONDS):
            await self._producer.commit_transaction()

    async def _write_entry(self, packed: bytes) -> int:
        return await send_records(self._producer, self._topics.journal, self._shard, split_record(packed))

    async def _publish_outputs(self, entry: JournalEntry) -> None:
        await send_to_partitions(self._producer, self._group_outputs(entry))

    def _group_outputs(self, entry: JournalEntry) -> RecordsByPartition:
        """Return the outputs of `entry` by partition. One partition per shard keeps each pool's decisions in order."""
        outgoing = {self._topics.decisions: entry.decisions, self._topics.rejected: entry.rejected}
        partition_counts = self._context.partition_counts
        return {
            (topic, self._shard % partition_counts[topic]): records for topic, records in outgoing.items() if records
        }

    async def _read_contents(self, barrier_offset: int) -> JournalContents:
        kafka, contents = self._context.settings.kafka, JournalContents()
        consumer = create_consumer(kafka, isolation_level="read_uncommitted", max_partition_fetch_bytes=16 * 2**20)
        async with open_kafka_client(consumer, kafka):
            async for records in read_range(consumer, self._topics.journal, self._shard, end=barrier_offset):
                for record in records:
                    contents.add_record(record)
            partition = TopicPartition(self._topics.journal, self._shard)
            if contents.has_missing_records or (
                not contents.entries and (await consumer.beginning_offsets([partition]))[partition] > 0
            ):
                raise self._build_missing_records_error()
        return contents

    async def _is_committed(self, offset: int, barrier_offset: int) -> bool:
        kafka = self._context.settings.kafka
        async with open_kafka_client(create_consumer(kafka), kafka) as consumer:
            async for records in read_range(consumer, self._topics.journal, self._shard, offset, barrier_offset + 1):
                return records[0].offset == offset
        return False

    def _build_missing_records_error(self) -> StoredFormatError:
        return StoredFormatError(
            f"Records are missing from partition {self._shard} of {self._topics.journal}, so its pools stay stopped "
            "rather than place a job twice. That topic needs retention.ms=-1 and cleanup.policy=delete."
        )


@asynccontextmanager
async def open_journal(context: WorkerContext, shard: int) -> AsyncIterator[ShardJournal]:
    kafka = context.settings.kafka
    transactional_id = f"{context.topics.instance_prefix}shard-{shard}"
    producer = create_producer(
        kafka,
        transactional_id=transactional_id,
        transaction_timeout_ms=TRANSACTION_TIMEOUT_MS,
        max_batch_size=MAX_RECORD_BYTES,
    )
    async with open_kafka_client(producer, kafka):
        yield ShardJournal(context, shard, producer)
