"""Checks that topics exist, are healthy and have safe configurations."""

from collections.abc import Iterator, Mapping

from aiokafka import TopicPartition

from policies.contract.values import format_duration
from streams.cli.doctor.findings import DoctorFinding, format_names
from streams.cli.doctor.probes import PartitionMetadata, TopicMetadata
from streams.kafka.clients import MAX_REQUEST_BYTES, create_consumer, open_kafka_client
from streams.kafka.topic_admin import UNCLEAN_ELECTION
from streams.kafka.topics import Topics
from streams.settings.kafka import KafkaSettings

DEFAULT_MAX_RECORD_BYTES = 2**20  # the broker's default limit; only a few record types can exceed it


def check_topic_health(
    topics: Topics, metadata: Mapping[str, TopicMetadata], broker_count: int
) -> Iterator[DoctorFinding]:
    missing = [name for name, topic in metadata.items() if topic.authorized_operations and not topic.partitions]
    managed = [name for name in missing if name in topics.build_configs() or name == topics.submissions]
    if uncreated := [name for name in managed if "Create" in metadata[name].authorized_operations]:
        yield DoctorFinding("warning", f"Not yet created: {format_names(uncreated)}.", "`lowtide serve` creates them.")
    if uncreatable := [name for name in managed if name not in uncreated]:
        fix = "Start a worker that may create them, or create them yourself. Check `kafka.prefix` and `kafka.teams`."
        yield DoctorFinding("problem", f"Missing: {format_names(uncreatable)}.", fix)
    if external := [name for name in missing if name not in managed]:
        yield DoctorFinding("warning", f"Missing: {format_names(external)}.", "Check `connectors.metric_topics`.")
    partitions = {name: topic.partitions for name, topic in metadata.items() if topic.partitions}
    counts = {name: len(partitions[name]) for name in topics.sharded if name in partitions}
    if len(set(counts.values())) > 1:
        summary = ", ".join(f"{name} has {count}" for name, count in counts.items())
        yield DoctorFinding(
            "problem",
            f"The shards' topics differ in partitions: {summary}.",
            "To change the partition count, move to a new `kafka.instance`.",
        )
    if leaderless := [name for name in partitions if any(entry.leader < 0 for entry in partitions[name])]:
        fix = "Start the brokers that host them."
        yield DoctorFinding("problem", f"Partitions have no leader in {format_names(leaderless)}.", fix)
    if under_replicated := [name for name in partitions if any(map(_is_under_replicated, partitions[name]))]:
        fix = "Check for a stopped or slow broker."
        yield DoctorFinding("warning", f"Replicas are out of sync in {format_names(under_replicated)}.", fix)
    replica_counts = {name: _get_replication_factor(metadata[name]) for name in topics.critical if name in metadata}
    if broker_count > 1 and (single_replica := [name for name, count in replica_counts.items() if count == 1]):
        yield DoctorFinding(
            "warning", f"One lost disk loses jobs in {format_names(single_replica)}.", "Give each three replicas."
        )
    if broker_count > 2 and (two_replicas := [name for name, count in replica_counts.items() if count == 2]):
        effect = "one failure stops writes or leaves one copy"
        message = f"{format_names(two_replicas)}: 2 replicas on {broker_count} brokers, so {effect}."
        yield DoctorFinding("warning", message, "Give each three replicas, with kafka-reassign-partitions.sh.")


def check_topic_config(
    topics: Topics, name: str, topic: TopicMetadata, actual: Mapping[str, str]
) -> Iterator[DoctorFinding]:
    expected, is_critical = topics.build_configs()[name], name in topics.critical

    def build_finding(is_severe: bool, key: str, value: object, effect: str) -> DoctorFinding:
        argument = f"[{value}]" if "," in str(value) else value
        fix = f"Run kafka-configs.sh --alter --topic {name} --add-config {key}={argument}"
        return DoctorFinding(
            "problem" if is_severe else "warning", f"{name} has {key}={actual[key]}, so {effect}.", fix
        )

    policy = expected["cleanup.policy"]
    if set(map(str.strip, actual["cleanup.policy"].split(","))) != set(policy.split(",")):
        yield build_finding(name != topics.forecasts, "cleanup.policy", policy, "it deletes the wrong records")
    elif policy != "compact":
        retention_ms, required_ms = int(actual["retention.ms"]), int(expected["retention.ms"])
        if retention_ms >= 0 and (required_ms < 0 or retention_ms < required_ms):
            effect = f"records that may still be needed are deleted after {format_duration(retention_ms / 1000)}"
            yield build_finding(required_ms < 0, "retention.ms", required_ms, effect)
        if is_critical and int(actual["retention.bytes"]) >= 0:
            yield build_finding(required_ms < 0, "retention.bytes", -1, "a backlog can be deleted unread")
    max_message_bytes = int(actual["max.message.bytes"])
    replica_count = _get_replication_factor(topic)
    min_in_sync = int(actual["min.insync.replicas"])
    required_bytes = MAX_REQUEST_BYTES if name in (topics.decisions, topics.events) else DEFAULT_MAX_RECORD_BYTES
    if name not in topics.inputs and max_message_bytes < required_bytes:
        effect = "one large record can stop a shard until the limit is raised"
        yield build_finding(
            max_message_bytes < DEFAULT_MAX_RECORD_BYTES, "max.message.bytes", MAX_REQUEST_BYTES, effect
        )
    if min_in_sync > replica_count:
        effect = f"it requires more than its {replica_count} replicas"
        yield build_finding(False, "min.insync.replicas", max(1, replica_count - 1), effect)
    elif is_critical and min_in_sync == 1 and replica_count > 2:
        yield build_finding(False, "min.insync.replicas", 2, "an acknowledged record may be on one broker only")
    if actual.get(UNCLEAN_ELECTION) == "true":
        effect = "a broker's failure can lose " + ("or duplicate jobs" if is_critical else "acknowledged records")
        yield build_finding(is_critical, UNCLEAN_ELECTION, "false", effect)
    for key, effect in (
        ("message.timestamp.type", "producers set the timestamps"),
        ("compression.type", "a small batch can decompress to gigabytes in a worker"),
    ):
        if key in expected and actual.get(key, expected[key]) != expected[key]:
            yield build_finding(False, key, expected[key], effect)


async def check_unread_deletions(
    kafka: KafkaSettings, group: str, metadata: Mapping[str, TopicMetadata]
) -> list[DoctorFinding]:
    """Return a finding for each partition in `metadata` whose start offset exceeds the offset of `group`."""
    partitions = [
        TopicPartition(name, partition.partition_id)
        for name, topic in metadata.items()
        for partition in topic.partitions
    ]
    if not partitions:
        return []
    async with open_kafka_client(create_consumer(kafka, group_id=group), kafka) as consumer:
        consumer.assign(partitions)
        start_offsets = await consumer.beginning_offsets(partitions)
        committed = {partition: await consumer.committed(partition) for partition in partitions}
    return [
        DoctorFinding(
            "problem",
            f"{start_offsets[partition] - offset:,} records in partition {partition.partition} of {partition.topic} "
            "were deleted unread.",
            "Send those events again, which is safe for jobs, and keep the topic for longer than workers may be down.",
        )
        for partition, offset in committed.items()
        if offset is not None and offset < start_offsets[partition]
    ]


def _is_under_replicated(partition: PartitionMetadata) -> bool:
    return len(partition.in_sync_replicas) < len(partition.replicas)


def _get_replication_factor(topic: TopicMetadata) -> int:
    return min((len(partition.replicas) for partition in topic.partitions), default=0)
