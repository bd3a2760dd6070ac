"""A local Kafka, real workers with default settings, and a stopwatch that also counts their CPU time."""

import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import orjson
import psutil
from confluent_kafka import Producer

from benchmarks.tables import print_table
from benchmarks.versions import CURRENT, Version
from streams.kafka.local import LocalKafka
from streams.kafka.topics import Topics
from streams.settings.kafka import KafkaSettings
from tests.kafka import create_isolated_settings
from tests.live import WorkerProcess, wait_until

__all__ = ["GIB", "BenchmarkCluster", "ClusterStopwatch", "open_cluster", "print_table", "produce_values"]

GIB = 2**30


class BenchmarkCluster:
    def __init__(self, directory: Path, broker: str) -> None:
        self.directory, self.broker = directory, broker
        self.workers: list[WorkerProcess] = []
        self.reset_topics()

    def reset_topics(self, version: Version = CURRENT) -> None:
        """Kill all workers and switch to a new topic prefix. Later workers run `version`."""
        while self.workers:
            self.workers.pop().kill()
        self.kafka = create_isolated_settings(self.broker, KafkaSettings().partitions)
        self.topics, self.version = Topics(self.kafka), version

    def add_worker(self) -> WorkerProcess:
        directory, version = Path(tempfile.mkdtemp(dir=self.directory)), self.version
        self.workers.append(
            WorkerProcess(self.kafka, directory, environment=version.environment, python=version.python)
        )
        return self.workers[-1]

    def start_workers(self, count: int = 1) -> None:
        """Start `count` workers, and wait until the shards are balanced and the forecast model is loaded."""
        for _ in range(count):
            self.add_worker()
        shard_count = self.kafka.partitions
        wait_until(
            lambda: all(
                len(worker.wait_for_response("/readyz")["shards"]) <= -(-shard_count // count)
                for worker in self.workers
            )
        )
        wait_until(lambda: all("serves load forecasts" in worker.log_file.read_text() for worker in self.workers), 600)

    def sum_metric(self, series: str) -> float:
        return sum(worker.read_metric(series) for worker in self.workers)

    def list_processes(self) -> list[psutil.Process]:
        """Return the processes of the workers, and their children."""
        workers = [psutil.Process(worker.process.pid) for worker in self.workers]
        return [process for worker in workers for process in (worker, *worker.children())]

    def get_cpu_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self.list_processes())

    def create_producer(self, **options: Any) -> Producer:
        return Producer({"bootstrap.servers": self.broker, "log_level": 0} | options)

    def add_nodes(self, count: int, pools: Sequence[str] = ("default",), cpu: int = 64) -> None:
        """Register `count` nodes in each of `pools`, over four regions. A third of them have GPUs."""
        producer = self.create_producer()
        for pool in pools:
            for index in range(count):
                node = {"type": "node.up", "pool": pool, "node": f"n{index}", "region": f"r{index % 4}"}
                capacity = {"cpu": cpu, "memory": 4 * cpu * GIB, "gpu": 8 * (index % 3 == 0)}
                producer.produce(self.topics.nodes, orjson.dumps(node | capacity))
        producer.flush()
        wait_until(
            lambda: (
                sum(summary["nodes"] for summary in self.workers[0].wait_for_response("/pools")["pools"])
                == count * len(pools)
            )
        )

    def preload_backlog(self, topic: str, values: Iterable[bytes]) -> "ClusterStopwatch":
        """Write `values` to `topic` in one transaction, and return a stopwatch started just before the commit."""
        producer = self.create_producer(**{"transactional.id": self.kafka.prefix, "transaction.timeout.ms": 600_000})
        producer.init_transactions()
        producer.begin_transaction()
        produce_values(producer, topic, values)
        stopwatch = ClusterStopwatch(self)
        producer.commit_transaction()
        return stopwatch


class ClusterStopwatch:
    def __init__(self, cluster: BenchmarkCluster) -> None:
        self._cluster = cluster
        self._start_cpu_seconds = cluster.get_cpu_seconds()
        self._start_time = time.perf_counter()

    def get_elapsed(self) -> tuple[float, float]:
        """Return the wall-clock seconds and the workers' CPU seconds since this stopwatch was started."""
        return time.perf_counter() - self._start_time, self._cluster.get_cpu_seconds() - self._start_cpu_seconds


def produce_values(producer: Producer, topic: str, values: Iterable[bytes]) -> None:
    for count, value in enumerate(values):
        producer.produce(topic, value, key=b"%d" % (count % 1000))
        if count % 20_000 == 0:
            producer.flush()
    producer.flush()


@contextmanager
def open_cluster() -> Iterator[BenchmarkCluster]:
    with tempfile.TemporaryDirectory() as directory, LocalKafka(Path(directory) / "kafka") as kafka:
        cluster = BenchmarkCluster(Path(directory), kafka.address)
        try:
            yield cluster
        finally:
            cluster.reset_topics()
            kafka.brokers[0].kill()
