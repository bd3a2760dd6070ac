"""The load model registry, stored in a compacted topic that every worker consumes.

The key `weights/VERSION` holds a model's weights and `entry/VERSION` its state. The most recently accepted model is
served, or the bundled model if there is none. A rollback therefore only updates the serving entry.
"""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import asdict

from policies.contract.values import format_time
from streams.kafka.batches import KafkaRecord, KeyValue, read_range, send_records
from streams.kafka.clients import BrokerError, create_admin_client, create_consumer, create_producer, open_kafka_client
from streams.kafka.serialization import pack_record, unpack_record
from streams.kafka.topics import Topics, fetch_partition_counts
from streams.settings.kafka import KafkaSettings

MAX_ENTRY_COUNT = 20
BUNDLED_VERSION = "shipped"


class ModelEntry(Struct, frozen=True):
    version: str
    state: Literal["candidate", "accepted", "refused", "rolled-back"]
    time: float
    source: Literal["fine-tuning", "operator"]
    reason: str


class ModelRegistry:
    def __init__(self, settings: KafkaSettings) -> None:
        self.settings, self.topic = settings, Topics(settings).models
        self.entries: dict[str, ModelEntry] = {}  # in the order of their last change
        self.weights: dict[str, bytes] = {}
        self.position: int | None = None

    @property
    def accepted_entries(self) -> list[ModelEntry]:
        return [entry for entry in self.entries.values() if entry.state == "accepted" and entry.version in self.weights]

    @property
    def serving_version(self) -> str | None:
        """The version to serve, or None for the bundled model."""
        return accepted[-1].version if (accepted := self.accepted_entries) else None

    def apply_records(self, records: Iterable[KafkaRecord]) -> None:
        for record in records:
            key_type, _, version = (record.key or b"").decode().partition("/")
            if key_type == "entry":
                self.entries.pop(version, None)
                if record.value:
                    self.entries[version] = unpack_record(record.value, ModelEntry)
            elif record.value:
                self.weights[version] = record.value
            else:
                self.weights.pop(version, None)
            self.position = record.offset + 1

    async def read_to_end(self, consumer: Any) -> None:
        async for records in read_range(consumer, self.topic, 0, self.position):
            self.apply_records(records)

    async def write_entries(self, *entries: ModelEntry, weights: bytes | None = None) -> None:
        """Publish `entries`, and `weights` for `entries[0]`. Delete the oldest entries beyond MAX_ENTRY_COUNT."""
        records: list[KeyValue] = [(f"weights/{entries[0].version}".encode(), weights)] if weights else []
        records += [(f"entry/{entry.version}".encode(), pack_record(entry)) for entry in entries]
        retained_versions = {entry.version for entry in (*entries, *self.accepted_entries[-MAX_ENTRY_COUNT // 2 :])}
        for version in list(self.entries)[:-MAX_ENTRY_COUNT]:
            if version not in retained_versions:
                records += [(f"{key_type}/{version}".encode(), None) for key_type in ("entry", "weights")]
        async with open_kafka_client(create_producer(self.settings), self.settings) as producer:
            await send_records(producer, self.topic, 0, records)


def list_models(registry: ModelRegistry) -> list[dict[str, Any]]:
    """Return the entries of `registry` as dicts, newest first, followed by the bundled model."""
    models = [asdict(entry) | {"time": format_time(entry.time)} for entry in reversed(registry.entries.values())]
    models.append({"version": BUNDLED_VERSION, "state": "accepted", "time": None, "source": "package", "reason": ""})
    serving = registry.serving_version or BUNDLED_VERSION
    return [model | {"state": "serving"} if model["version"] == serving else model for model in models]


@asynccontextmanager
async def open_registry(settings: KafkaSettings) -> AsyncIterator[tuple[ModelRegistry, Any]]:
    """Yield the current registry and a consumer for reading later updates. Raises BrokerError."""
    registry = ModelRegistry(settings)
    async with open_kafka_client(create_admin_client(settings), settings) as admin:
        if registry.topic not in await fetch_partition_counts(admin):
            raise BrokerError(f"Kafka has no topic {registry.topic} that we may read: has `lowtide serve` run?")
    async with open_kafka_client(create_consumer(settings), settings) as consumer:
        await registry.read_to_end(consumer)
        yield registry, consumer
