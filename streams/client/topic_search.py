"""Reads a topic from its newest records to its oldest, so that a search for a recent record is fast."""

import sys
from collections.abc import AsyncGenerator, Sequence

from aiokafka import TopicPartition

from streams.kafka.batches import KafkaRecord, read_range
from streams.kafka.clients import (
    BrokerError,
    create_admin_client,
    create_consumer,
    open_kafka_client,
    translate_authorization_errors,
)
from streams.kafka.topics import fetch_partition_counts
from streams.settings.kafka import KafkaSettings

MIN_WINDOW_OFFSETS, MAX_WINDOW_OFFSETS = 256, 65_536


async def search_backwards(
    kafka: KafkaSettings, topic: str, substrings: Sequence[bytes], max_offsets: int = sys.maxsize
) -> AsyncGenerator[KafkaRecord]:
    """Yield the records of `topic` whose value contains one of `substrings`, newest first within each partition.

    It reads the last `max_offsets` offsets of each partition. Raises BrokerError if the topic cannot be read.
    """
    async with open_kafka_client(create_admin_client(kafka), kafka) as admin:
        partition_count = (await fetch_partition_counts(admin)).get(topic, 0)
    if not partition_count:
        raise BrokerError(f"Kafka has no topic {topic} that we may read: check the prefix, or run `lowtide serve`.")
    partitions = [TopicPartition(topic, index) for index in range(partition_count)]
    # A fetch that waits at the end of one window would delay the first fetch of the next.
    async with open_kafka_client(create_consumer(kafka, fetch_max_wait_ms=10), kafka) as consumer:
        with translate_authorization_errors(kafka):
            beginnings, ends = await consumer.beginning_offsets(partitions), await consumer.end_offsets(partitions)
            first_offsets = {
                partition: max(beginnings[partition], end - max_offsets) for partition, end in ends.items()
            }
            window_size = MIN_WINDOW_OFFSETS
            while partitions := [partition for partition in partitions if ends[partition] > first_offsets[partition]]:
                for partition in partitions:
                    start = max(ends[partition] - window_size, first_offsets[partition])
                    matches = [
                        record
                        async for records in read_range(consumer, topic, partition.partition, start, ends[partition])
                        for record in records
                        if record.value and any(substring in record.value for substring in substrings)
                    ]
                    for record in reversed(matches):
                        yield record
                    ends[partition] = start
                window_size = min(4 * window_size, MAX_WINDOW_OFFSETS)
