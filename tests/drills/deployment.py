"""The system under test in a drill: a Kafka cluster, two workers and a load generator."""

import random
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import Self

from streams.kafka.batches import compute_partition
from streams.kafka.local import LocalKafka
from streams.settings.kafka import KafkaSettings
from tests.drills.load_generator import DrillLoadGenerator
from tests.live import WorkerProcess, wait_until

SHARD_COUNT = 2
# The timeouts are shorter than a drill's outages, and snapshots are frequent enough to occur in every drill.
LOST_AFTER_SECONDS = 20
CONFIG = f"""
[scheduling]
silent_after = 10
lost_after = {LOST_AFTER_SECONDS}
[worker]
snapshot_bytes = 50_000
slow_round = 0.5
"""


def choose_pool_per_shard(shard_count: int) -> list[str]:
    return list(
        {compute_partition(name, shard_count): name for name in (f"pool{index}" for index in range(99))}.values()
    )


class DrillDeployment:
    def __init__(self, directory: Path, seed: int, broker_count: int = 1) -> None:
        self.directory, self.random, self._seed = directory, random.Random(seed), seed
        self.cluster = LocalKafka(directory / "kafka", broker_count=broker_count)
        self.kafka = KafkaSettings(broker=self.cluster.address, partitions=SHARD_COUNT)
        self.workers: list[WorkerProcess] = []
        self._worker_numbers = count(1)

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(self.cluster)
            stack.callback(lambda: [worker.kill() for worker in self.workers])
            self.restore_workers()
            self.load_generator = DrillLoadGenerator(self.kafka, choose_pool_per_shard(SHARD_COUNT), self._seed)
            stack.callback(self.load_generator.close)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def add_worker(self, *faults: str) -> WorkerProcess:
        directory = self.directory / f"worker-{next(self._worker_numbers)}"
        directory.mkdir(parents=True)
        for fault in faults:
            (directory / f"fault-{fault}").touch()
        self.workers.append(
            WorkerProcess(self.kafka, directory, CONFIG, {"TMPDIR": str(directory)}, "tests.drills.fault_injection")
        )
        return self.workers[-1]

    def restore_workers(self) -> None:
        """Replace exited workers, and wait until two are ready with one shard each."""
        self.workers = [worker for worker in self.workers if worker.process.poll() is None]
        while len(self.workers) < 2:
            self.add_worker()
        wait_until(
            lambda: sorted(worker.wait_for_response("/readyz")["shards"] for worker in self.workers) == [[0], [1]]
        )

    def choose_target_worker(self) -> WorkerProcess:
        return self.random.choice(self.workers)


def set_fault(worker: WorkerProcess, fault: str, enabled: bool = True) -> None:
    file = worker.directory / f"fault-{fault}"
    file.touch() if enabled else file.unlink()
