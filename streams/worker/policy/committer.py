"""Commits a shard's rounds to its journal, concurrently with later rounds."""

import asyncio
import time
from collections.abc import Callable
from typing import Any, TypeVar

from streams.formats.sample_records import SampleRecord
from streams.kafka.batches import RecordsByPartition, send_to_partitions
from streams.kafka.serialization import pack_record
from streams.worker import metrics
from streams.worker.context import WorkerContext
from streams.worker.inbox import ShardInbox
from streams.worker.policy.journal import ShardJournal
from streams.worker.policy.journal_format import JournalEntry, JournalPosition
from streams.worker.policy.pools import ShardPools
from streams.worker.policy.queries import PendingQueries

T = TypeVar("T")

# A periodic commit, even if empty, detects fencing or a broker outage well before any heartbeat timeout. It also ends
# a transaction that was opened in advance, before the broker would abort it.
KEEPALIVE_INTERVAL_SECONDS = 10.0
MAX_BUSY_ROUNDS_PER_ENTRY = 12  # bounds the size of an entry, and the delay of its first decision


class RoundCommitter:
    """One commit is in flight at a time. The next entry holds all rounds that ran in the meantime."""

    def __init__(
        self, context: WorkerContext, journal: ShardJournal, pools: ShardPools, inbox: ShardInbox, producer: Any
    ) -> None:
        self._context, self._journal, self._pools = context, journal, pools
        self._inbox, self._producer = inbox, producer
        self.queries = PendingQueries()
        self._round_event = asyncio.Event()
        self._capacity_event = asyncio.Event()
        self._busy_round_count = 0
        self._commit_time = time.monotonic()
        self._checkpoint: tuple[Callable[[], object], asyncio.Future[tuple[Any, JournalPosition]]] | None = None

    def add_round(self) -> None:
        """Schedule the commit of the round that has just ended."""
        self._busy_round_count += self._pools.has_pending_work
        self._round_event.set()

    async def wait_for_capacity(self) -> None:
        """Return once the next entry can take another round."""
        if self._busy_round_count >= MAX_BUSY_ROUNDS_PER_ENTRY:
            self._capacity_event.clear()
            await self._capacity_event.wait()

    async def commit_checkpoint(self, capture: Callable[[], T]) -> tuple[T, JournalPosition]:
        """Call `capture` when the next entry is taken. Return its result once that entry is committed."""
        future: asyncio.Future[tuple[T, JournalPosition]] = asyncio.get_running_loop().create_future()
        self._checkpoint = capture, future
        self._round_event.set()
        return await future

    async def run(self, lock: asyncio.Lock, component: str) -> None:
        """Commit rounds while holding `lock`, until the inbox is closed. Each success ends the mode `component`."""
        try:
            while True:
                await self._round_event.wait()
                async with lock:
                    if self._inbox.is_closed:  # a failed round may have left the pools inconsistent
                        return
                    entry = await self._commit_rounds()
                self._context.modes.leave_mode(component)
                if entry.decisions:  # more are likely to follow
                    await self._journal.prepare_transaction()
        finally:
            self._capacity_event.set()

    async def _commit_rounds(self) -> JournalEntry:
        """Commit the rounds since the previous call, send the outputs that depend on them, and return their entry."""
        pools, journal, record_count = self._pools, self._journal, self._inbox.taken_count
        self._round_event.clear()
        self._capacity_event.set()
        self._busy_round_count = 0
        # `entry` aliases live records, so there must be no suspension until the journal has encoded it.
        entry, outgoing = pools.take_entry(), self._take_outputs()
        is_keepalive_due = pools.schedulers and time.monotonic() - self._commit_time > KEEPALIVE_INTERVAL_SECONDS
        checkpoint, self._checkpoint = self._checkpoint, None
        captured = checkpoint[0]() if checkpoint else None
        if entry.has_content or is_keepalive_due or checkpoint:
            with metrics.commit_seconds.time():
                position = await journal.commit_entry(entry)
            self._commit_time = time.monotonic()
            if checkpoint and not checkpoint[1].cancelled():
                checkpoint[1].set_result((captured, position))
        self._inbox.mark_committed(record_count)
        await send_to_partitions(self._producer, outgoing)
        return entry

    def _take_outputs(self) -> RecordsByPartition:
        """Return the replies to queries, and the harvested load for the forecaster."""
        context, pools = self._context, self._pools
        changes_by_shard: dict[int, list[tuple[str, float, float]]] = {}
        for change in pools.harvested:
            changes_by_shard.setdefault(context.get_shard(change[0]), []).append(change)
        pools.harvested = []
        outgoing: RecordsByPartition = {
            (context.topics.samples, shard): [(None, pack_record(SampleRecord(harvested=changes)))]
            for shard, changes in changes_by_shard.items()
        }
        if replies := self.queries.take_replies(pools):
            outgoing[context.topics.replies, 0] = replies
        return outgoing
