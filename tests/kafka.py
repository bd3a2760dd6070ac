"""A pytest plugin: one real broker per session, isolated topics per test, and worker processes."""

import asyncio
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest

from streams.kafka.local import LocalKafka
from streams.kafka.topics import Topics, ensure_topics
from streams.settings.kafka import KafkaSettings
from tests.live import ContractClient, WorkerProcess


def create_isolated_settings(broker: str, partitions: int = 2) -> KafkaSettings:
    return KafkaSettings(broker=broker, prefix=f"test-{uuid.uuid4().hex[:8]}.", partitions=partitions)


@pytest.fixture(scope="session")
def broker(tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
    """Yield the broker's `HOST:PORT`. A test that stops or reconfigures a broker starts its own LocalKafka."""
    with LocalKafka(tmp_path_factory.mktemp("kafka")) as kafka:
        yield kafka.address
        kafka.brokers[0].kill()


@pytest.fixture
def kafka(broker: str) -> KafkaSettings:
    """Return Kafka settings for `broker` with a prefix that is unique to the test. No topic exists yet."""
    return create_isolated_settings(broker)


@pytest.fixture
def topics(kafka: KafkaSettings) -> Topics:
    """Return the topic names under the prefix of `kafka`. The topics exist."""
    asyncio.run(ensure_topics(kafka))
    return Topics(kafka)


@pytest.fixture
def start_worker(kafka: KafkaSettings, tmp_path: Path) -> Iterator[Callable[..., WorkerProcess]]:
    """Yield a function that starts `lowtide serve` on `kafka` with the settings text `config` and waits until ready."""
    workers: list[WorkerProcess] = []

    def start_process(
        config: str = "", wait: bool = True, flags: tuple[str, ...] = (), **environment: str
    ) -> WorkerProcess:
        workers.append(WorkerProcess(kafka, tmp_path / f"worker-{len(workers)}", config, environment, flags=flags))
        return workers[-1].wait_until_ready() if wait else workers[-1]

    yield start_process
    for worker in workers:
        worker.kill()


@pytest.fixture
def client(kafka: KafkaSettings, topics: Topics) -> Iterator[ContractClient]:
    """Yield a client that sends events to `kafka` and reads its decisions."""
    with ContractClient(kafka) as client:
        yield client


@pytest.fixture(scope="session")
def shared_worker(broker: str, tmp_path_factory: pytest.TempPathFactory) -> Iterator[WorkerProcess]:
    """Yield one worker with default settings per session, since startup is slow. Each test must use its own pool."""
    worker = WorkerProcess(create_isolated_settings(broker), tmp_path_factory.mktemp("worker"))
    try:
        yield worker.wait_until_ready()
    finally:
        worker.kill()


@pytest.fixture
def shared_client(shared_worker: WorkerProcess) -> Iterator[ContractClient]:
    """Yield a client of `shared_worker` with a unique pool, `.pool`."""
    with ContractClient(shared_worker.kafka, f"pool-{uuid.uuid4().hex[:8]}") as client:
        yield client
