"""The Faust app, which assigns shards to workers and hosts the forecast agent, its table and the web server."""

import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import faust
from faust.transport.utils import DefaultSchedulingStrategy
from faust.types import TP

from streams.kafka.clients import MAX_REQUEST_BYTES, build_faust_credentials
from streams.kafka.faust_internals import PatchedFaustApp
from streams.worker.context import WorkerContext

TABLE_RECOVERY_WINDOW_MS = 120_000


def _build_scheduling_strategy(changelog: str) -> type[DefaultSchedulingStrategy]:
    class RecentChangelogStrategy(DefaultSchedulingStrategy):
        """Skips changelog records older than TABLE_RECOVERY_WINDOW_MS, since Faust restores one record at a time."""

        def iterate(self, records: Mapping[TP, list[Any]]) -> Iterator[tuple[TP, Any]]:
            cutoff_ms = time.time() * 1000 - TABLE_RECOVERY_WINDOW_MS
            for partition, fetched in records.items():
                recent = [
                    record for record in fetched[:-1] if partition.topic != changelog or record.timestamp > cutoff_ms
                ]
                yield from ((partition, record) for record in recent + fetched[-1:])

    return RecentChangelogStrategy


def build_app(context: WorkerContext, url: str, data_directory: Path) -> faust.App:
    kafka, worker = context.settings.kafka, context.settings.worker
    return PatchedFaustApp(
        f"{context.topics.instance_prefix}workers",
        broker=[f"kafka://{server}" for server in kafka.servers],
        broker_credentials=build_faust_credentials(kafka),
        broker_client_id="lowtide",
        broker_session_timeout=worker.session_timeout,
        broker_request_timeout=max(40, 2 * worker.session_timeout),
        broker_rebalance_timeout=max(20, worker.session_timeout),
        broker_heartbeat_interval=0.5,
        broker_max_poll_interval=10**6,  # a blocked forecaster must not trigger a rebalance
        producer_request_timeout=20,
        producer_max_request_size=MAX_REQUEST_BYTES,
        producer_max_batch_size=256 * 1024,
        key_serializer="raw",
        value_serializer="raw",
        stream_buffer_maxsize=64,
        stream_recovery_delay=0,
        stream_wait_empty=False,
        topic_allow_declare=False,
        topic_disable_leader=True,
        topic_partitions=context.shard_count,
        table_standby_replicas=0,
        ConsumerScheduler=_build_scheduling_strategy(context.topics.forecast_changelog),
        datadir=str(data_directory),  # all state is in Kafka
        canonical_url=url,
        web_bind=worker.bind,
        web_port=worker.port,
    )


def create_forecast_table(app: faust.App, context: WorkerContext) -> Any:
    """Register and return the table that maps each node to its latest forecast, as JSON."""
    bytes_types: dict[str, Any] = {"key_type": bytes, "value_type": bytes}
    changelog = app.topic(
        context.topics.forecast_changelog, **bytes_types, acks=False, allow_empty=True, maxsize=131072
    )

    class ShardedTable(faust.Table[bytes, bytes]):
        def partition_for_key(self, key: bytes) -> int:
            """Return the shard of `key`. Faust's partitioner raises until its producer has the topic's metadata."""
            return context.get_shard(key.decode())

    return app.tables.add(ShardedTable(app, name="forecasts", **bytes_types, changelog_topic=changelog))


def get_shard_owners(app: faust.App, context: WorkerContext) -> dict[int, str]:
    """Return the URL of the worker that owns each shard."""
    owners = app.assignor.table_metadata(context.topics.forecast_changelog)
    return {shard: url for url, topics in owners.items() for shard in topics.get(context.topics.forecast_changelog, ())}
