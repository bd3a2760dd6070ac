"""Topic and consumer group names, topic configurations, and creation of missing topics."""

import asyncio
from typing import Any

from policies.contract.values import DAY, HOUR, MINUTE
from streams.kafka.clients import BrokerError, create_admin_client, open_kafka_client
from streams.kafka.topic_admin import TopicSpec, create_topics, disable_unclean_election
from streams.settings.kafka import KafkaSettings

GRID_RETENTION_SECONDS = 400 * DAY
SHADOW_INSTANCE = "shadow"  # an instance with this name, or `shadow-NAME`, publishes decisions that are not executed


class Topics:
    """Topic names. All instances with the same prefix share the input topics; other topics belong to one instance."""

    def __init__(self, settings: KafkaSettings) -> None:
        prefix = settings.prefix
        self.instance_prefix = instance_prefix = f"{prefix}{settings.instance}." if settings.instance else prefix
        self.metrics, self.jobs = f"{prefix}metrics", f"{prefix}jobs"
        self.nodes, self.grid = f"{prefix}nodes", f"{prefix}grid"
        self.teams = {team: f"{self.jobs}-{team}" for team in settings.teams}
        self.submissions = f"{self.jobs}-{settings.team}" if settings.team else self.jobs  # this client's job topic
        self.decisions, self.forecasts, self.rejected = (
            f"{instance_prefix}decisions",
            f"{instance_prefix}forecasts",
            f"{instance_prefix}rejected",
        )
        self.is_shadow = settings.instance.partition("-")[0] == SHADOW_INSTANCE
        self.live_decisions = f"{prefix}decisions" if self.is_shadow else self.decisions
        # Partition N of these seven topics belongs to shard N, which one worker owns.
        self.samples = f"{instance_prefix}internal.samples"
        self.history = f"{instance_prefix}internal.history"
        self.forecast_changelog = f"{instance_prefix}internal.forecasts"
        self.events = f"{instance_prefix}internal.events"
        self.journal = f"{instance_prefix}internal.journal"
        self.archive = f"{instance_prefix}internal.archive"  # the records of ended jobs
        self.digests = f"{instance_prefix}internal.digests"  # their ids and outcomes
        # Every worker consumes these two topics in full.
        self.grid_values = f"{instance_prefix}internal.grid"
        self.load_summaries = f"{instance_prefix}internal.outlooks"
        self.models = f"{instance_prefix}internal.models"
        self.connectors = f"{instance_prefix}internal.connectors"  # connector cursors and status
        self.replies = f"{instance_prefix}internal.replies"  # replies to `job.query` events
        self.leases = f"{instance_prefix}internal.leases"  # the agent that owns each node name
        self.rendezvous = f"{instance_prefix}internal.rendezvous"  # the address and port of each gang's rank 0
        self.logs = f"{instance_prefix}logs"  # jobs' encrypted output
        self.clock = f"{instance_prefix}internal.clock"  # `lowtide doctor` reads the broker's time from it

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.metrics, self.jobs, self.nodes, self.grid, *self.teams.values()

    @property
    def sharded(self) -> tuple[str, ...]:
        return (
            self.samples,
            self.history,
            self.forecast_changelog,
            self.events,
            self.journal,
            self.archive,
            self.digests,
        )

    @property
    def critical(self) -> tuple[str, ...]:
        """The topics in which the loss of a record can cause a job to be lost or to run twice."""
        return self.jobs, *self.teams.values(), self.nodes, self.events, self.journal, self.digests, self.decisions

    def get_input_topic(self, event_type: str) -> str:
        """Return the input topic for `event_type`, such as `job.finished`."""
        category = event_type.partition(".")[0]
        return {"metric": self.metrics, "grid": self.grid, "node": self.nodes, "pool": self.nodes}.get(
            category, self.jobs
        )

    def build_configs(self) -> dict[str, dict[str, str]]:
        """Return the creation-time configuration of each topic, by name."""
        compacted = {"cleanup.policy": "compact", "segment.ms": str(HOUR * 1000)}
        unlimited_retention = {"cleanup.policy": "delete", "retention.ms": "-1", "retention.bytes": "-1"}
        unlimited_retention |= {"segment.bytes": str(64 * 2**20)}
        log_append_time = {"message.timestamp.type": "LogAppendTime"}
        log_size_limit = {"retention.bytes": str(512 * 2**20), "segment.bytes": str(64 * 2**20)}  # of each partition
        # These prevent a team from backdating a job and from sending a batch that decompresses to gigabytes.
        team_config = _build_retention_config(7 * DAY) | log_append_time | {"compression.type": "uncompressed"}
        return {
            self.metrics: _build_retention_config(DAY),
            self.jobs: _build_retention_config(7 * DAY),
            self.nodes: _build_retention_config(7 * DAY),
            self.grid: _build_retention_config(GRID_RETENTION_SECONDS),
            self.decisions: _build_retention_config(7 * DAY),
            self.forecasts: compacted,
            self.rejected: _build_retention_config(7 * DAY),
            self.samples: _build_retention_config(DAY),
            self.history: compacted,
            self.forecast_changelog: _build_retention_config(10 * MINUTE),
            self.events: unlimited_retention,
            self.journal: unlimited_retention,
            self.archive: _build_retention_config(8 * DAY),
            self.digests: compacted,
            self.grid_values: _build_retention_config(GRID_RETENTION_SECONDS) | {"cleanup.policy": "compact,delete"},
            self.load_summaries: _build_retention_config(HOUR),
            self.connectors: compacted,
            self.models: compacted,
            self.replies: _build_retention_config(10 * MINUTE),
            self.leases: compacted,
            self.rendezvous: _build_retention_config(HOUR),
            self.logs: _build_retention_config(7 * DAY) | log_size_limit,
            self.clock: _build_retention_config(10 * MINUTE) | log_append_time,
            **dict.fromkeys(self.teams.values(), team_config),
        }


def _build_retention_config(retention_seconds: int) -> dict[str, str]:
    segment_seconds = min(retention_seconds // 4, DAY)
    return {
        "cleanup.policy": "delete",
        "retention.ms": str(retention_seconds * 1000),
        "segment.ms": str(segment_seconds * 1000),
    }


async def ensure_topics(settings: KafkaSettings, extra: dict[str, dict[str, str]] | None = None) -> dict[str, int]:
    """Create the missing topics, including those in `extra`, and return each topic's partition count.

    Raises BrokerError.
    """
    topics = Topics(settings)
    configs = (extra or {}) | topics.build_configs()
    async with open_kafka_client(create_admin_client(settings), settings) as admin:
        counts = await fetch_partition_counts(admin)
        shard_count = next((counts[name] for name in topics.sharded if name in counts), settings.partitions)
        if missing_names := [name for name in configs if name not in counts]:
            partition_counts = dict.fromkeys(topics.sharded, shard_count)
            partition_counts |= dict.fromkeys(
                (
                    topics.grid,
                    topics.grid_values,
                    topics.load_summaries,
                    topics.connectors,
                    topics.models,
                    topics.clock,
                    topics.rendezvous,
                ),
                1,
            )
            partition_counts[topics.replies] = 1
            specs = [
                TopicSpec(name, partition_counts.get(name, settings.partitions), configs[name])
                for name in missing_names
            ]
            await create_topics(admin, specs, settings.replication)
            counts = await _wait_for_topics(admin, missing_names)
    if len({counts[name] for name in topics.sharded}) > 1:
        details = ", ".join(f"{name} has {counts[name]}" for name in topics.sharded)
        raise BrokerError(f"These topics must have the same number of partitions, but {details}.")
    return {name: counts[name] for name in configs}


async def prepare_worker_topics(settings: KafkaSettings) -> dict[str, int]:
    """Call `ensure_topics`, disable unclean leader election, and return the partition counts. Raises BrokerError."""
    counts, topics = await ensure_topics(settings), Topics(settings)
    async with open_kafka_client(create_admin_client(settings), settings) as admin:
        await disable_unclean_election(admin, list(counts), topics.critical)
    return counts


async def _wait_for_topics(admin: Any, names: list[str]) -> dict[str, int]:
    for _ in range(300):
        counts = await fetch_partition_counts(admin)
        if all(name in counts for name in names):
            return counts
        await asyncio.sleep(0.1)
    raise BrokerError("Kafka does not list the topics that it has just created: check the cluster's health.")


async def fetch_partition_counts(admin: Any) -> dict[str, int]:
    # Requesting all topics, unlike requesting them by name, never triggers automatic topic creation.
    return {topic["topic"]: len(topic["partitions"]) for topic in await admin.describe_topics() if topic["partitions"]}
