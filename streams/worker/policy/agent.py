"""Runs one shard's pools: recovers their state, then schedules in rounds. An error restarts it."""

import asyncio
import time
from typing import Any

from aiokafka import TopicPartition

from streams.kafka.batches import KAFKA_TIMEOUT_SECONDS
from streams.kafka.clients import create_consumer, create_producer, open_kafka_client
from streams.kafka.serialization import unpack_record
from streams.runtime.supervision import log
from streams.worker import metrics
from streams.worker.context import WorkerContext
from streams.worker.inbox import MAX_BATCH_BYTES, ShardInbox
from streams.worker.intake.records import EventOrigin
from streams.worker.policy.archive_index import ArchiveIndex
from streams.worker.policy.archiver import ShardArchiver, open_archiver
from streams.worker.policy.committer import RoundCommitter
from streams.worker.policy.journal import ShardJournal, open_journal
from streams.worker.policy.pools import ShardPools
from streams.worker.policy.queries import PendingQueries, RoutedInput
from streams.worker.policy.signals import SignalCache
from streams.worker.policy.watchdog import RoundTimeoutError, limit_cpu_time
from streams.worker.shadow.pools import ShadowPools

TICK_SECONDS = 1.0
SIGNALS_TIMEOUT_SECONDS = 5.0
MAX_BACKLOG_SIZE = 500_000  # events in memory; further input waits in Kafka
# Between rounds with pending work. A Kafka response takes about this many turns to cause the commit's next request.
LOOP_TURNS_PER_ROUND = 16


class PolicyAgent:
    def __init__(self, context: WorkerContext, signals: SignalCache, shard: int) -> None:
        self.context, self.signals, self.shard = context, signals, shard
        self.component = f"shard-{shard}"
        self.pools: ShardPools | None = None  # None until recovered
        self.archive_index = ArchiveIndex(context, shard)  # replaced by each recovery
        self.commit_lock = asyncio.Lock()  # graceful shutdown acquires it, to avoid republishing
        self._has_round_failed = False
        self._isolate_until_offset = 0  # exclusive
        self._may_backlog_hold_poison = False  # a round failed, and events from before then may be in a backlog
        self._poison_origins: set[EventOrigin] = set()
        self._round_timed_out = False

    async def run(self) -> None:
        # A fenced owner that restarted before the rebalance completed would fence its successor.
        await self.context.assignment_stable.wait()
        kafka = self.context.settings.kafka
        pools = (ShadowPools if self.context.topics.is_shadow else ShardPools)(self.context, self.signals)
        consumer = create_consumer(kafka, isolation_level="read_uncommitted", max_partition_fetch_bytes=MAX_BATCH_BYTES)
        self.archive_index = ArchiveIndex(self.context, self.shard)
        try:
            async with (
                open_archiver(self.context, self.shard, self.archive_index) as archiver,
                open_journal(self.context, self.shard) as journal,
                open_kafka_client(consumer, kafka),
                open_kafka_client(create_producer(kafka), kafka) as producer,
            ):
                await self._recover_pools(journal, archiver, pools)
                await self._seek_events(consumer, pools.next_offset)
                await self._serve_pools(journal, archiver, pools, consumer, producer)
        finally:
            pools.close()

    async def _recover_pools(self, journal: ShardJournal, archiver: ShardArchiver, pools: ShardPools) -> None:
        async for entry in journal.recover_entries():
            pools.replay_entry(entry)
            await asyncio.sleep(0)
        await asyncio.to_thread(archiver.load_digests, pools, await archiver.read_digests())
        await pools.prebuild_schedulers()
        # Deferred jobs stay deferred for a further minute and power limits are journalled, so a short wait is enough.
        try:
            async with asyncio.timeout(SIGNALS_TIMEOUT_SECONDS):
                await self.signals.grid_loaded.wait()
                await self.signals.summaries_loaded.wait()
        except TimeoutError:
            log.warning("Shard %d starts before all grid values and load forecasts are read again.", self.shard)
        pools.start_schedulers()
        if self._round_timed_out:
            self._round_timed_out = False
            for scheduler in pools.schedulers.values():
                scheduler.report_planner_failure(self.context.clock.now(), "a round timed out")

    async def _seek_events(self, consumer: Any, offset: int) -> None:
        partition = TopicPartition(self.context.topics.events, self.shard)
        if self._has_round_failed:  # intake has since sent the round's direct deliveries to the topic
            end_offsets = await asyncio.wait_for(consumer.end_offsets([partition]), KAFKA_TIMEOUT_SECONDS)
            self._isolate_until_offset, self._has_round_failed = end_offsets[partition], False
        consumer.assign([partition])
        consumer.seek(partition, offset)

    async def _serve_pools(
        self, journal: ShardJournal, archiver: ShardArchiver, pools: ShardPools, consumer: Any, producer: Any
    ) -> None:
        """Run rounds while other tasks fetch their input, commit their output and archive, until any of them fails."""
        inbox = self.context.inboxes[self.shard] = ShardInbox(pools.next_offset)
        committer = RoundCommitter(self.context, journal, pools, inbox, producer)
        coroutines = (
            inbox.follow_partition(consumer),
            committer.run(self.commit_lock, self.component),
            self.archive_index.run(
                any(scheduler.state.digest.has_retained_jobs for scheduler in pools.schedulers.values())
            ),
            archiver.run(journal, pools, committer),
        )
        tasks = list(map(asyncio.create_task, coroutines))
        for task in tasks:
            task.add_done_callback(lambda _: inbox.wake_reader())
        try:
            self.pools = pools
            while not (done_tasks := [task for task in tasks if task.done()]):
                self._run_round(pools, inbox, committer.queries)
                committer.add_round()
                await self._wait_for_next_round(pools, inbox, committer)
            await done_tasks[0]
        finally:
            self.pools, inbox.is_closed = None, True
            if self.context.inboxes.get(self.shard) is inbox:
                del self.context.inboxes[self.shard]
            for task in tasks:
                task.cancel()

    async def _wait_for_next_round(self, pools: ShardPools, inbox: ShardInbox, committer: RoundCommitter) -> None:
        if pools.has_pending_work:
            await committer.wait_for_capacity()
            for _ in range(LOOP_TURNS_PER_ROUND):
                await asyncio.sleep(0)
        else:
            await asyncio.sleep(0)
            await inbox.wait_for_records(self._get_poll_timeout(pools))

    def _run_round(self, pools: ShardPools, inbox: ShardInbox, queries: PendingQueries) -> None:
        """Run one round on the next records of `inbox`.

        After an exception, events are applied one at a time to identify the failing event, which is then rejected.
        """
        backlog_size = pools.backlog_size
        inbox.is_congested = backlog_size >= MAX_BACKLOG_SIZE // 2
        values = inbox.take_values() if backlog_size < MAX_BACKLOG_SIZE else []
        inputs = [routed_input for value in values for routed_input in unpack_record(value, list[RoutedInput])]
        events = queries.extract_queries(inputs)
        if inbox.has_offset_gap:
            topic, inbox.has_offset_gap = self.context.topics.events, False
            cause = f"Kafka deleted records of {topic} before they were read: it needs retention.ms=-1."
            self.context.modes.enter_mode("events-expired", cause)
        isolate_events = pools.next_offset < self._isolate_until_offset
        self._may_backlog_hold_poison &= isolate_events or backlog_size > 0
        isolate_events |= self._may_backlog_hold_poison
        was_busy = pools.has_pending_work
        start_time = time.perf_counter()
        try:
            with limit_cpu_time(6 * self.context.settings.worker.slow_round):
                pools.run_round(events, isolate_events, self._poison_origins if isolate_events else ())
        except RoundTimeoutError:
            self._round_timed_out = True
            raise
        except Exception:
            self._has_round_failed = self._may_backlog_hold_poison = True
            if pools.failed_origin:
                self._poison_origins.add(pools.failed_origin)
            raise
        pools.next_offset = inbox.taken_offset
        if values or was_busy:
            metrics.round_seconds.observe(time.perf_counter() - start_time)
            self.context.record_job_activity()

    def _get_poll_timeout(self, pools: ShardPools) -> float:
        """Return the wall-clock seconds to wait for events before the next round."""
        clock, wake_time = self.context.clock, pools.get_next_wake_time()
        tick_seconds = max(0.02, TICK_SECONDS / clock.speed) if pools.schedulers else TICK_SECONDS
        return tick_seconds if wake_time is None else min(tick_seconds, clock.get_seconds_until(wake_time) + 0.002)
