"""Client-side consumption of the output topics and production to the input topics."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from typing import Any

import orjson
from aiokafka import TopicPartition

from streams.kafka.batches import RecordsByPartition, compute_partition, send_to_partitions, split_into_chunks
from streams.kafka.clients import (
    BrokerError,
    create_admin_client,
    create_consumer,
    create_producer,
    open_kafka_client,
    translate_authorization_errors,
)
from streams.kafka.topics import Topics, ensure_topics, fetch_partition_counts
from streams.settings.kafka import KafkaSettings


class TopicFollower:
    def __init__(self, consumer: Any) -> None:
        self._consumer = consumer

    async def poll_values(self, timeout_seconds: float = 1.0) -> list[bytes]:
        """Return the values of the next fetched records, or an empty list after `timeout_seconds`."""
        fetched = await self._consumer.getmany(timeout_ms=timeout_seconds * 1000)
        return [record.value for records in fetched.values() for record in records if record.value]

    async def read_backlog(self) -> AsyncIterator[list[bytes]]:
        """Yield batches of values up to the topic's current end offsets. A batch may include later values."""
        for partition, end in (await self._consumer.end_offsets(list(self._consumer.assignment()))).items():
            while await self._consumer.position(partition) < end:
                yield await self.poll_values(0.05)


@asynccontextmanager
async def follow_topic(
    settings: KafkaSettings, topic: str, from_start: bool, **options: Any
) -> AsyncIterator[TopicFollower]:
    """Yield a follower that is assigned every partition of `topic`, without a consumer group. Raises BrokerError."""
    async with open_kafka_client(create_admin_client(settings), settings) as admin:
        partition_count = (await fetch_partition_counts(admin)).get(topic)
    if partition_count is None:
        raise BrokerError(f"Kafka has no topic {topic} that we may read: check the prefix, or run `lowtide serve`.")
    offset_reset = "earliest" if from_start else "latest"
    async with open_kafka_client(
        create_consumer(settings, auto_offset_reset=offset_reset, **options), settings
    ) as consumer:
        consumer.assign(partitions := [TopicPartition(topic, index) for index in range(partition_count)])
        with translate_authorization_errors(settings):
            await asyncio.gather(*map(consumer.position, partitions))
            yield TopicFollower(consumer)


class EventSubmitter:
    def __init__(self, producer: Any, topics: Topics, partitions: Mapping[str, int]) -> None:
        self._producer, self._topics, self._partitions = producer, topics, partitions

    async def send_events(self, events: Iterable[Mapping[str, Any]]) -> None:
        """Send `events` and wait for acknowledgement. A pool's job events keep their order, after its node events."""
        encoded_events: dict[tuple[str, int], list[bytes]] = {}
        for event in events:
            topic = self._topics.get_input_topic(event["type"])
            topic = self._topics.submissions if topic == self._topics.jobs else topic
            if topic not in self._partitions:
                raise BrokerError(f"Kafka has no topic {topic} that we may write to: check `kafka.team` and the ACLs.")
            key = event["node"] if topic == self._topics.metrics else event.get("pool", "default")
            encoded_events.setdefault((topic, compute_partition(key, self._partitions[topic])), []).append(
                orjson.dumps(event)
            )
        for is_job_topic in (False, True):
            outgoing: RecordsByPartition = {
                destination: [
                    (None, chunk[0] if len(chunk) == 1 else b"[%b]" % b",".join(chunk))
                    for chunk in split_into_chunks(values)
                ]
                for destination, values in encoded_events.items()
                if (destination[0] == self._topics.submissions) == is_job_topic
            }
            await send_to_partitions(self._producer, outgoing)


@asynccontextmanager
async def open_submitter(settings: KafkaSettings) -> AsyncIterator[EventSubmitter]:
    topics = Topics(settings)
    async with open_kafka_client(create_admin_client(settings), settings) as admin:
        partitions = await fetch_partition_counts(admin)
    # A user's ACL may expose only one input topic. If none is visible, no worker has created the topics yet.
    if not settings.team and not partitions.keys() & topics.inputs:
        partitions = await ensure_topics(settings)
    async with open_kafka_client(create_producer(settings), settings) as producer:
        with translate_authorization_errors(settings):
            yield EventSubmitter(producer, topics, partitions)
