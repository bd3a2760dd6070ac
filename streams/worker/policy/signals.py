"""Caches grid values and load forecast summaries. Every worker consumes both topics, and replays them on start."""

import asyncio
import time
from collections.abc import Callable
from itertools import islice
from typing import Any, NoReturn, Protocol

from aiokafka import TopicPartition

from policies.accounting.power_model import PowerReading
from policies.contract.events import Grid
from policies.contract.values import MINUTE
from policies.grid.store import clamp_issue_time
from policies.placement.load_forecast_summary import LoadForecastSummary
from streams.kafka.batches import KafkaRecord, read_range
from streams.kafka.clients import create_consumer, open_kafka_client
from streams.kafka.serialization import unpack_record
from streams.kafka.topics import GRID_RETENTION_SECONDS
from streams.runtime.supervision import log
from streams.worker.context import WorkerContext

MAX_GRID_VALUES = 2_000_000  # a year of hourly carbon and price for 100 regions
SUMMARY_TTL_SECONDS = 15 * MINUTE
SUMMARY_REPLAY_SECONDS = 2 * MINUTE  # each node's summary is published once a minute
POWER_READINGS_KEY = b"watts"


class SignalListener(Protocol):
    def observe_grid(self, events: list[Grid]) -> None: ...

    def observe_load(self, summaries: list[LoadForecastSummary]) -> None: ...

    def observe_power(self, readings: list[PowerReading]) -> None: ...


class SignalCache:
    def __init__(self, context: WorkerContext) -> None:
        self.context = context
        self.grid: dict[bytes | None, Grid] = {}  # in the order of arrival
        self.load_summaries: dict[str, LoadForecastSummary] = {}
        self.listeners: set[SignalListener] = set()
        self.grid_loaded, self.summaries_loaded = asyncio.Event(), asyncio.Event()
        self._next_offsets: dict[str, int] = {}

    async def follow_grid(self) -> NoReturn:
        await self._follow_topic(
            "grid", self.context.topics.grid_values, None, self._apply_grid_records, self.grid_loaded
        )

    async def follow_load_summaries(self) -> NoReturn:
        start_time = time.time() - SUMMARY_REPLAY_SECONDS
        await self._follow_topic(
            "outlooks",
            self.context.topics.load_summaries,
            start_time,
            self._apply_summary_records,
            self.summaries_loaded,
        )

    def remove_expired_values(self) -> None:
        now = self.context.clock.now()
        self.load_summaries = {
            node: summary
            for node, summary in self.load_summaries.items()
            if summary.issue_time > now - SUMMARY_TTL_SECONDS
        }
        newest_time = min(now, max((event.time for event in self.grid.values()), default=now))
        for key in [
            key
            for key, event in self.grid.items()
            if (event.start or event.time) < newest_time - GRID_RETENTION_SECONDS
        ]:
            del self.grid[key]

    async def _follow_topic(
        self,
        component: str,
        topic: str,
        start_time: float | None,
        apply_records: Callable[[list[KafkaRecord]], None],
        loaded: asyncio.Event,
    ) -> NoReturn:
        kafka = self.context.settings.kafka
        async with open_kafka_client(create_consumer(kafka), kafka) as consumer:
            start = self._next_offsets.get(topic)
            if start is None and start_time is not None:
                start = await _find_offset_for_time(consumer, topic, start_time)
            async for records in read_range(consumer, topic, 0, start):
                apply_records(records)
                self._next_offsets[topic] = records[-1].offset + 1
            loaded.set()
            self.context.modes.leave_mode(component)
            while True:
                for records in (await consumer.getmany(timeout_ms=1000, max_records=1000)).values():
                    apply_records(records)
                    self._next_offsets[topic] = records[-1].offset + 1
                await self.context.yield_to_scheduler()

    def _apply_grid_records(self, records: list[KafkaRecord]) -> None:
        events = []
        for record in records:
            event, cached = unpack_record(record.value, Grid), self.grid.get(record.key)
            if self.context.clock.speed == 1:  # earlier versions stored a `time` in the future as it was sent
                event = clamp_issue_time(event, record.timestamp / 1000)
            if cached is None or (cached.time <= event.time and cached != event):
                self.grid.pop(record.key, None)
                self.grid[record.key] = event
                events.append(event)
        if len(self.grid) > MAX_GRID_VALUES:
            log.warning("More than %d grid values are cached, so the oldest tenth is dropped.", MAX_GRID_VALUES)
            self.grid = dict(islice(self.grid.items(), MAX_GRID_VALUES // 10, None))
        for listener in self.listeners:
            listener.observe_grid(events)

    def _apply_summary_records(self, records: list[KafkaRecord]) -> None:
        summaries: list[LoadForecastSummary] = []
        readings: list[PowerReading] = []
        for record in records:
            if record.key == POWER_READINGS_KEY:
                readings += unpack_record(record.value, list[PowerReading])
            else:
                summaries += unpack_record(record.value, list[LoadForecastSummary])
        self.load_summaries.update((summary.node, summary) for summary in summaries)
        for listener in self.listeners:
            listener.observe_load(summaries)
            listener.observe_power(readings)


async def _find_offset_for_time(consumer: Any, topic: str, timestamp: float) -> int:
    partition = TopicPartition(topic, 0)
    match = (await consumer.offsets_for_times({partition: int(timestamp * 1000)}))[partition]
    offset: int = match.offset if match else (await consumer.end_offsets([partition]))[partition]
    return offset
