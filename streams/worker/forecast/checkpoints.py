"""Checkpoints a shard's load history in a compacted topic, which outlasts the samples topic and restores quickly.

Each record holds one hour of a group of nodes, under the key `HOUR/OFFSET/PART`. Only hours with new samples are
rewritten, and their old records are deleted after all new ones are acknowledged. A final record stores the samples
topic offset that the checkpoint covers. Later samples are replayed and ingestion is idempotent, so a crash at any point
is safe.
"""

from typing import Any

from forecasting.errors import ForecastError
from policies.contract.values import HOUR
from streams.kafka.batches import read_range, send_records
from streams.kafka.serialization import pack_record, unpack_record
from streams.runtime.supervision import log
from streams.worker.context import WorkerContext
from streams.worker.forecast.state import ForecastState
from streams.worker.forecast.thread import ForecastThread

POSITION_KEY = b"position"
SERIES_PER_RECORD = 500  # fits in one record even with maximum name lengths and metric counts


class HistoryCheckpointer:
    def __init__(self, context: WorkerContext, state: ForecastState, thread: ForecastThread, shard: int) -> None:
        self._context, self._state, self._thread, self._shard = context, state, thread, shard
        self._hours_by_key: dict[bytes, int] = {}
        self._saved_position: int | None = None
        self._pending_hours: set[int] = set()  # retained until a save succeeds

    async def restore_history(self, consumer: Any) -> int | None:
        """Load the checkpoint, and return the samples offset from which to replay, or None if there is none."""
        async for records in read_range(consumer, self._context.topics.history, self._shard):
            for record in records:
                if record.key == POSITION_KEY:
                    self._saved_position = unpack_record(record.value, int)
                elif record.key and record.value:
                    await self._load_record(record.key, record.value)
                elif record.key:
                    self._hours_by_key.pop(record.key, None)
        return self._saved_position

    async def save_history(self, producer: Any, position: int) -> None:
        """Checkpoint the hours that have new samples through `producer`.

        All samples before the offset `position` must be queued in the thread.
        """
        if position == self._saved_position:
            return
        hours, groups = await self._thread.call_function(self._collect_unsaved_hours)
        topic, written_keys = self._context.topics.history, set()
        for hour in sorted(hour for hour in hours if hour > self._get_last_expired_hour(max(hours))):
            for group_index, nodes in enumerate(groups):
                key = b"%d/%d/%d" % (hour, position, group_index)
                data = await self._thread.call_function(
                    self._state.fleet.dump_state, nodes, hour * HOUR, (hour + 1) * HOUR
                )
                self._hours_by_key[key] = hour
                await send_records(producer, topic, self._shard, [(key, data)])
                written_keys.add(key)
                await self._context.yield_to_scheduler()
        last_expired_hour = self._get_last_expired_hour(max(self._hours_by_key.values(), default=0))
        stale_keys = [
            key
            for key, hour in self._hours_by_key.items()
            if hour <= last_expired_hour or (hour in hours and key not in written_keys)
        ]
        await send_records(
            producer, topic, self._shard, [*((key, None) for key in stale_keys), (POSITION_KEY, pack_record(position))]
        )
        for key in stale_keys:
            del self._hours_by_key[key]
        self._saved_position, self._pending_hours = position, set()

    def _collect_unsaved_hours(self) -> tuple[set[int], list[list[str]]]:
        self._pending_hours |= self._state.unsaved_hours.pop(self._shard, set())
        return self._pending_hours, self._state.group_nodes(
            self._state.get_shard_nodes([self._shard]), SERIES_PER_RECORD
        )

    def _get_last_expired_hour(self, newest_hour: int) -> int:
        return newest_hour - self._state.fleet.history.bins.shape[1] // 60 - 2

    async def _load_record(self, key: bytes, data: bytes) -> None:
        try:
            await self._thread.call_function(self._state.restore_history, data)
        except ForecastError as error:  # partial history is better than none
            log.warning("An hour of the history of shard %d is skipped. %s", self._shard, error)
        self._hours_by_key[key] = int(key.partition(b"/")[0])
        await self._context.yield_to_scheduler()
