"""A shard's background work: it archives ended jobs and writes snapshots, in short steps between rounds.

It has its own transactional producer, which each new owner fences before it fences the journal's. It stores only
state that the journal has committed. A segment leaves memory after Kafka has committed it, so a crash in between leaves
its jobs in both places, and the next owner only removes them.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from typing import Any, NoReturn

from policies.queries.job_search import update_search_chunks
from policies.scheduler.cycle import Scheduler
from policies.state.job_digest import SegmentDigest
from streams.kafka.batches import KAFKA_TIMEOUT_SECONDS, KeyValue, read_range, send_to_partitions
from streams.kafka.clients import MAX_RECORD_BYTES, create_consumer, create_producer, open_kafka_client
from streams.kafka.serialization import pack_record, unpack_record
from streams.worker import metrics
from streams.worker.context import WorkerContext
from streams.worker.policy import job_archive
from streams.worker.policy.archive_index import ArchiveIndex
from streams.worker.policy.committer import RoundCommitter
from streams.worker.policy.journal import TRANSACTION_TIMEOUT_MS, ShardJournal
from streams.worker.policy.journal_format import (
    build_manifest_record,
    build_piece_records,
    split_snapshot,
)
from streams.worker.policy.pools import ShardPools
from streams.worker.policy.record_parts import split_record

POLL_SECONDS = 0.1
SLICE_SECONDS = 0.002
MAX_REFRESH_SECONDS = 1.0
MIN_PREVIEW_NODE_COUNT = 2_000  # a smaller pool prepares a preview when it is requested
PREVIEW_INTERVAL_SECONDS = 10.0
EXPIRY_INTERVAL_SECONDS = 60.0
DIGEST_FETCH_BYTES = 8 * 2**20


class ShardArchiver:
    def __init__(self, context: WorkerContext, shard: int, producer: Any, index: ArchiveIndex) -> None:
        self._context, self._topics, self._shard = context, context.topics, shard
        self._producer, self.index = producer, index
        self._deleted_keys: list[bytes] = []
        self._preview_times: dict[str, float] = {}  # by pool: of the next preparation
        self._expiry_time = time.monotonic()

    async def read_digests(self) -> dict[bytes, bytes]:
        """Return the stored digests by key."""
        kafka, digests = self._context.settings.kafka, dict[bytes, bytes]()
        consumer = create_consumer(kafka, max_partition_fetch_bytes=DIGEST_FETCH_BYTES, fetch_max_wait_ms=20)
        async with open_kafka_client(consumer, kafka):
            async for records in read_range(consumer, self._topics.digests, self._shard):
                for record in records:
                    if record.value:
                        digests[record.key or b""] = record.value
                    else:
                        digests.pop(record.key or b"", None)
        return digests

    def load_digests(self, pools: ShardPools, digests: dict[bytes, bytes]) -> None:
        """Move `digests` into the replayed `pools`. It takes a second for millions of jobs, so call it in a thread."""
        segments_by_pool = defaultdict[str, list[SegmentDigest]](list)
        while digests:
            segment = unpack_record(digests.popitem()[1], SegmentDigest)
            segments_by_pool[segment.pool].append(segment)
        for pool, segments in segments_by_pool.items():
            numbers = job_archive.load_digests(pools.get_replayed_state(pool), segments, self._context.clock.now())
            self._deleted_keys += [build_digest_key(pool, number) for number in numbers]

    async def run(self, journal: ShardJournal, pools: ShardPools, committer: RoundCommitter) -> NoReturn:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            await self._prepare_queries(pools)
            await self._archive_ended_jobs(pools, committer)
            if time.monotonic() - self._expiry_time > EXPIRY_INTERVAL_SECONDS:
                await self._expire_segments(pools)
            if journal.is_snapshot_due:
                await self._write_snapshot(journal, pools, committer)

    async def _archive_ended_jobs(self, pools: ShardPools, committer: RoundCommitter) -> None:
        clock = self._context.clock
        due_states = [
            scheduler.state
            for scheduler in pools.schedulers.values()
            if job_archive.is_archiving_due(scheduler.state, clock.now())
        ]
        if not due_states:
            return
        selections, _ = await committer.commit_checkpoint(lambda: list(map(job_archive.select_ended_jobs, due_states)))
        for state, jobs in zip(due_states, selections, strict=True):
            for batch in job_archive.iter_archived_batches(state, jobs):
                job_archive.evict_jobs(pools.schedulers[state.name], clock.now(), batch)
                await asyncio.sleep(0)
            for pending in job_archive.build_segments(state, jobs):
                digest_record = build_digest_key(state.name, pending.digest.number), pack_record(pending.digest)
                await self._commit_records(
                    {
                        self._topics.archive: split_record(pack_record(pending.segment)),
                        self._topics.digests: [digest_record],
                    }
                )
                self.index.add_segment(pending.segment)
                job_archive.apply_segment(pools.schedulers[state.name], clock.now(), pending)
                await asyncio.sleep(0)
            state.archive_jobs(())  # drops replaced jobs from the front of `ended_jobs`

    async def _expire_segments(self, pools: ShardPools) -> None:
        self._expiry_time = time.monotonic()
        for pool, scheduler in pools.schedulers.items():
            if (digest := scheduler.state.digest).segments:
                numbers = digest.expire_segments(self._context.clock.now())
                self._deleted_keys += [build_digest_key(pool, number) for number in numbers]
                self.index.delete_segments(pool, digest.first_retained_number)
        if keys := self._deleted_keys:
            self._deleted_keys = []
            await self._commit_records({self._topics.digests: [(key, None) for key in keys]})

    async def _write_snapshot(self, journal: ShardJournal, pools: ShardPools, committer: RoundCommitter) -> None:
        def capture_state() -> tuple[Iterator[bytes], int]:
            journal.begin_snapshot()
            return split_snapshot(pools.build_snapshot()), pools.next_offset

        (pieces, events_offset), position = await committer.commit_checkpoint(capture_state)
        records: list[KeyValue] = []
        piece_count = total_bytes = sent_bytes = 0
        for piece in pieces:
            records += build_piece_records(piece, position)
            piece_count, total_bytes = piece_count + 1, total_bytes + len(piece)
            if total_bytes - sent_bytes >= MAX_RECORD_BYTES // 2:
                await self._commit_records({self._topics.journal: records})
                records, sent_bytes = [], total_bytes
            await asyncio.sleep(0)
        await committer.commit_checkpoint(lambda: None)  # the pieces may contain changes that were not journalled yet
        await self._commit_records({self._topics.journal: [*records, build_manifest_record(position, piece_count)]})
        journal.end_snapshot(total_bytes)
        metrics.journal_bytes.inc(total_bytes)
        await journal.trim_topics({self._topics.journal: position.offset, self._topics.events: events_offset})

    async def _prepare_queries(self, pools: ShardPools) -> None:
        """Refresh the caches of queries in slices, until a pool is busy, so that a first query is fast too."""
        start_time = time.perf_counter()
        slice_end_time = start_time + SLICE_SECONDS
        for scheduler in list(pools.schedulers.values()):
            for _ in self._refresh_caches(scheduler, self._context.clock.now()):
                if time.perf_counter() > slice_end_time:
                    if pools.has_pending_work or slice_end_time > start_time + MAX_REFRESH_SECONDS:
                        return
                    await self._context.yield_to_scheduler()
                    slice_end_time = time.perf_counter() + SLICE_SECONDS

    def _refresh_caches(self, scheduler: Scheduler, now: float) -> Iterator[None]:
        yield from update_search_chunks(scheduler.state)
        pool, is_large = scheduler.state.name, len(scheduler.state.nodes) >= MIN_PREVIEW_NODE_COUNT
        if is_large and time.monotonic() >= self._preview_times.get(pool, 0.0):
            self._preview_times[pool] = time.monotonic() + PREVIEW_INTERVAL_SECONDS
            with suppress(Exception):  # a fault of the planner must not stop the shard, and a preview reports it
                yield from scheduler.planner.prepare_explanations(now)
        yield from scheduler.accounting.open_usage.refresh_rows(now)

    async def _commit_records(self, records_by_topic: dict[str, list[KeyValue]]) -> None:
        await self._producer.begin_transaction()
        outgoing = {(topic, self._shard): records for topic, records in records_by_topic.items()}
        await send_to_partitions(self._producer, outgoing)
        async with asyncio.timeout(KAFKA_TIMEOUT_SECONDS):
            await self._producer.commit_transaction()


def build_digest_key(pool: str, number: int) -> bytes:
    return f"{pool}\t{number}".encode()


@asynccontextmanager
async def open_archiver(context: WorkerContext, shard: int, index: ArchiveIndex) -> AsyncIterator[ShardArchiver]:
    kafka, transactional_id = context.settings.kafka, f"{context.topics.instance_prefix}shard-{shard}-archive"
    options = {"transaction_timeout_ms": TRANSACTION_TIMEOUT_MS, "max_batch_size": MAX_RECORD_BYTES}
    async with open_kafka_client(
        create_producer(kafka, transactional_id=transactional_id, **options), kafka
    ) as producer:
        yield ShardArchiver(context, shard, producer, index)
