"""Commits intake's offsets in the background, once the records derived from the input before them are durable."""

import asyncio
import time
from typing import Any

from aiokafka import TopicPartition

from streams.kafka.batches import KAFKA_TIMEOUT_SECONDS
from streams.worker.intake.forwarder import RecordForwarder

RECOMMIT_INTERVAL_SECONDS = 3600.0  # Kafka expires an offset that is not recommitted within a week

Positions = dict[TopicPartition, int]


class OffsetCommitter:
    def __init__(self, consumer: Any, forwarder: RecordForwarder) -> None:
        self._consumer, self._forwarder = consumer, forwarder
        self._checkpoint: tuple[Positions, int] | None = None  # with the forwarder's `send_count`
        self._task: asyncio.Task[None] | None = None
        self._committed: Positions = {}
        self._commit_time = time.monotonic()

    def add_checkpoint(self, positions: Positions) -> None:
        """Schedule the commit of `positions`, unless a checkpoint is pending. All prior input must be forwarded."""
        self._checkpoint = self._checkpoint or (positions, self._forwarder.send_count)
        self._start_commit()

    def poll_commit(self) -> bool:
        """Return whether a commit has completed since the previous call, and start the next. Raises its error."""
        is_complete = False
        if self._task and self._task.done():
            self._task.result()
            self._task, is_complete = None, True
        self._start_commit()
        return is_complete

    async def commit_positions(self, positions: Positions) -> None:
        """Wait until all forwarded records are durable, and commit `positions`."""
        await self._forwarder.flush_deliveries()
        if self._task:
            await self._task
        await self._send_commit(positions)

    def close(self) -> None:
        if self._task:
            self._task.cancel()

    def _start_commit(self) -> None:
        if self._checkpoint and not self._task and self._forwarder.is_durable(self._checkpoint[1]):
            self._task, self._checkpoint = asyncio.create_task(self._send_commit(self._checkpoint[0])), None

    async def _send_commit(self, positions: Positions) -> None:
        if positions != self._committed or time.monotonic() - self._commit_time > RECOMMIT_INTERVAL_SECONDS:
            await asyncio.wait_for(self._consumer.commit(positions), KAFKA_TIMEOUT_SECONDS)
            self._committed, self._commit_time = positions, time.monotonic()
