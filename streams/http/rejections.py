"""Recently refused events, read from the rejected topic on request, so that they survive a worker restart."""

import asyncio
import math
import time
from collections import defaultdict, deque
from typing import Any

import msgspec
from aiohttp import web
from aiokafka import TopicPartition
from aiokafka.errors import KafkaError

from policies.contract.values import format_time, parse_time
from policies.queries.aggregate_queries import RECENT_SECONDS
from streams.http.backend import QueryContext
from streams.http.responses import build_http_error, build_json_response
from streams.http.shapes.common import RejectedEvent, RejectedEventList
from streams.kafka.batches import read_range
from streams.kafka.clients import BrokerError, create_consumer, open_kafka_client, translate_authorization_errors
from streams.runtime.supervision import describe_error

MAX_RECORDS_PER_PARTITION = 1_000
LATEST_COUNT = 20
CACHE_SECONDS = 5.0
TIMEOUT_SECONDS = 10.0
_decode_rejection = msgspec.json.Decoder(RejectedEvent).decode  # drops `original`, which can contain a payload


class RejectionRoutes:
    def __init__(self, context: QueryContext) -> None:
        self._context = context
        self._lock = asyncio.Lock()
        self._refresh_time = -math.inf
        self._error_message: str | None = None
        self._next_offsets: dict[int, int] = {}
        self._truncated_partitions: set[int] = set()
        self._records = defaultdict[int, deque[tuple[float, RejectedEvent]]](
            lambda: deque(maxlen=MAX_RECORDS_PER_PARTITION)
        )

    def get_routes(self) -> list[web.RouteDef]:
        return [web.get("/rejections", self.get_rejections)]

    async def get_rejections(self, _: web.Request) -> web.Response:
        async with self._lock:
            if time.monotonic() - self._refresh_time >= CACHE_SECONDS:
                await self._refresh_cache()
        if self._error_message:
            raise build_http_error(web.HTTPServiceUnavailable, self._error_message)
        now = self._context.clock.now()
        since = now - RECENT_SECONDS
        recent = [entry for records in self._records.values() for entry in reversed(records) if entry[0] >= since]
        recent.sort(key=lambda entry: entry[0], reverse=True)
        truncated = any(
            records
            and records[0][0] >= since
            and (index in self._truncated_partitions or len(records) == records.maxlen)
            for index, records in self._records.items()
        )
        latest = [rejection for _, rejection in recent[:LATEST_COUNT]]
        return build_json_response(RejectedEventList(format_time(now), len(recent), truncated, latest))

    async def _refresh_cache(self) -> None:
        kafka, topic = self._context.settings.kafka, self._context.topics.rejected
        try:
            with translate_authorization_errors(kafka):
                async with (
                    asyncio.timeout(TIMEOUT_SECONDS),
                    open_kafka_client(create_consumer(kafka), kafka) as consumer,
                ):
                    partitions = [
                        TopicPartition(topic, index) for index in range(self._context.partition_counts[topic])
                    ]
                    first_offsets = await consumer.beginning_offsets(partitions)
                    for partition, end in (await consumer.end_offsets(partitions)).items():
                        await self._read_partition(consumer, partition, first_offsets[partition], end)
        except (BrokerError, KafkaError, TimeoutError) as error:
            self._error_message = f"Cannot read the topic {topic}. {describe_error(error)}"
        else:
            self._error_message = None
        self._refresh_time = time.monotonic()

    async def _read_partition(self, consumer: Any, partition: TopicPartition, first_offset: int, end: int) -> None:
        """Read the unread records among the last `MAX_RECORDS_PER_PARTITION` offsets before `end`."""
        index = partition.partition
        start = max(self._next_offsets.get(index, 0), first_offset)
        if end - start > MAX_RECORDS_PER_PARTITION:
            start = end - MAX_RECORDS_PER_PARTITION
            self._records[index].clear()
            self._truncated_partitions.add(index)
        if start < end:
            async for records in read_range(consumer, partition.topic, index, start, end):
                rejections = (_decode_rejection(record.value) for record in records if record.value)
                self._records[index].extend((parse_time(rejection.time), rejection) for rejection in rejections)
                self._next_offsets[index] = records[-1].offset + 1
                await self._context.yield_to_scheduler()
        self._next_offsets[index] = end
