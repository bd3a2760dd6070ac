"""Feeds the decisions of a file or of the decisions topic to a `HashChainVerifier`."""

from collections.abc import Iterable

from aiokafka import TopicPartition

from streams.formats.audit.verify import HashChainVerifier
from streams.kafka.batches import read_range
from streams.kafka.clients import BrokerError, create_admin_client, create_consumer, open_kafka_client
from streams.kafka.topics import Topics, fetch_partition_counts
from streams.settings.kafka import KafkaSettings


def read_file(lines: Iterable[str], verifier: HashChainVerifier) -> None:
    for line_number, line in enumerate(lines, 1):
        if line.strip():
            verifier.verify_record(line.encode(), f"line {line_number}")


async def read_topic(kafka: KafkaSettings, verifier: HashChainVerifier) -> bool:
    """Pass each record of the decisions topic to `verifier`, and return whether retention has deleted any."""
    topic, is_truncated = Topics(kafka).decisions, False
    async with open_kafka_client(create_admin_client(kafka), kafka) as admin:
        partition_count = (await fetch_partition_counts(admin)).get(topic)
    if partition_count is None:
        raise BrokerError(f"Kafka has no topic {topic} that we may read: check the prefix, or run `lowtide serve`.")
    # An executor may have acted on a record whose transaction was aborted, so those are checked too.
    async with open_kafka_client(create_consumer(kafka, isolation_level="read_uncommitted"), kafka) as consumer:
        for partition in range(partition_count):
            async for records in read_range(consumer, topic, partition):
                for record in records:
                    verifier.verify_record(record.value or b"", f"partition {partition}, offset {record.offset}")
            topic_partition = TopicPartition(topic, partition)
            is_truncated |= (await consumer.beginning_offsets([topic_partition]))[topic_partition] > 0
    return is_truncated
