"""Publishes connector events, and stores each connector's read cursor."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any, Protocol

import orjson

from streams.kafka.batches import KAFKA_TIMEOUT_SECONDS, read_range, send_records, split_into_chunks
from streams.kafka.clients import create_consumer, create_producer, open_kafka_client
from streams.kafka.serialization import pack_record, unpack_record
from streams.kafka.topics import Topics
from streams.settings.kafka import KafkaSettings

PUBLISH_BATCH_SIZE = 250


class EventPublisher(Protocol):
    async def publish_events(self, event_type: str, events: Sequence[dict[str, Any]]) -> None:
        """Publish `events` to the topic of `event_type`, and wait for the broker's acknowledgement."""

    def get_cursor(self, name: str) -> float | None:
        """Return the Unix time that any worker last saved for the cursor `name`, or None."""

    async def save_cursor(self, name: str, position: float) -> None: ...


class KafkaEventPublisher:
    """Publishes events to the public input topics, and cursors to the connectors topic."""

    def __init__(self, topics: Topics, producer: Any, cursors: dict[str, float]) -> None:
        self._topics, self._producer, self._cursors = topics, producer, cursors

    async def publish_events(self, event_type: str, events: Sequence[dict[str, Any]]) -> None:
        topic = self._topics.get_input_topic(event_type)
        for offset in range(0, len(events), PUBLISH_BATCH_SIZE):
            for batch in split_into_chunks(map(orjson.dumps, events[offset : offset + PUBLISH_BATCH_SIZE])):
                async with asyncio.timeout(KAFKA_TIMEOUT_SECONDS):
                    await self._producer.send_and_wait(topic, b"[%b]" % b",".join(batch))

    def get_cursor(self, name: str) -> float | None:
        return self._cursors.get(name)

    async def save_cursor(self, name: str, position: float) -> None:
        await send_records(self._producer, self._topics.connectors, 0, [(name.encode(), pack_record(float(position)))])
        self._cursors[name] = position


@asynccontextmanager
async def open_event_publisher(settings: KafkaSettings) -> AsyncIterator[KafkaEventPublisher]:
    topics, cursors = Topics(settings), dict[str, float]()
    async with open_kafka_client(create_consumer(settings), settings) as consumer:
        async for records in read_range(consumer, topics.connectors, 0):
            cursors |= {record.key.decode(): unpack_record(record.value, float) for record in records if record.key}
    async with open_kafka_client(create_producer(settings), settings) as producer:
        yield KafkaEventPublisher(topics, producer, cursors)
