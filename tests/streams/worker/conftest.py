import asyncio
from collections.abc import Callable
from typing import Any, NamedTuple

import pytest

from streams.kafka.topics import Topics
from streams.runtime.clock import Clock
from streams.settings.kafka import KafkaSettings
from streams.settings.loading import Settings
from streams.worker.context import WorkerContext

RECORD_TIME = 1_800_000_000


class FakeKafkaRecord(NamedTuple):
    topic: str
    value: bytes | None
    offset: int = 0
    partition: int = 0
    timestamp: int = RECORD_TIME * 1000
    key: bytes | None = None
    headers: tuple[tuple[str, bytes], ...] = ()


def create_worker_context(kafka: KafkaSettings | None = None, **settings: Any) -> WorkerContext:
    """Return the context of a worker that owns every shard."""
    kafka = kafka or KafkaSettings(partitions=2)
    topics = Topics(kafka)
    partitions = dict.fromkeys(topics.build_configs(), kafka.partitions) | {topics.grid: 1}
    context = WorkerContext(Settings(kafka=kafka, **settings), Clock(), partitions)
    context.shards = frozenset(range(kafka.partitions))
    context.assignment_stable.set()
    return context


@pytest.fixture
def context(kafka: KafkaSettings, topics: Topics) -> WorkerContext:
    return create_worker_context(kafka)


async def wait_for_condition(condition: Callable[[], object]) -> None:
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0.02)
