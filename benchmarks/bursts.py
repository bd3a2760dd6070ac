"""Latency of `/healthz` and of other pools during one pool's burst: `python -m benchmarks.bursts`.

One real worker gets each burst as one record. Until the burst is decided, `/healthz` is requested and a job is
submitted to a pool of the same shard and to one of another shard, each as soon as the previous one was answered.
"""

import argparse
import itertools
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec
import orjson

from benchmarks.live.bench import BenchmarkCluster, open_cluster, print_table
from streams.kafka.batches import compute_partition
from tests.live import TopicReader, WorkerProcess, wait_until
from tests.policies.bursts import BURSTS, BurstScenario
from tests.policies.pool_driver import build_job, build_node

PROBE_INTERVAL_SECONDS = 0.02
RECORD_BYTES = 8 * 2**20


class BurstRun:
    def __init__(self, cluster: BenchmarkCluster, burst: BurstScenario) -> None:
        cluster.reset_topics()
        config = msgspec.toml.encode(burst.settings).decode()
        self.worker = WorkerProcess(cluster.kafka, Path(tempfile.mkdtemp(dir=cluster.directory)), config)
        cluster.workers.append(self.worker)
        wait_until(lambda: "serves load forecasts" in self.worker.wait_until_ready().log_file.read_text(), 600)
        self.cluster, self.burst = cluster, burst
        self.producer = cluster.create_producer(**{"message.max.bytes": RECORD_BYTES, "compression.type": "zstd"})
        self.reader = TopicReader(cluster.broker, cluster.topics.decisions)
        self.decision_counts = Counter[str]()
        self.decision_times: dict[str, float] = {}

    def send_events(self, events: list[dict[str, Any]], pool: str = "default") -> None:
        for topic, group in itertools.groupby(events, lambda event: self.cluster.topics.get_input_topic(event["type"])):
            self.producer.produce(topic, orjson.dumps([event | {"pool": pool} for event in group]), partition=0)
            self.producer.flush()

    def poll_decisions(self) -> None:
        for decision in self.reader.poll(0.005):
            if decision["pool"] == "default":
                self.decision_counts[decision["type"]] += 1
            elif decision["type"] == "place":
                self.decision_times[decision["job"]] = time.perf_counter()
        self.reader.values.clear()

    def wait_until_idle(self) -> None:
        """Poll until the pool has made no decision for two seconds."""
        idle_since, total = time.monotonic(), -1
        while time.monotonic() - idle_since < 2:
            self.poll_decisions()
            if total != (total := self.decision_counts.total()):
                idle_since = time.monotonic()

    def request_health(self) -> None:
        assert self.worker.get("/healthz")[0] == 200

    def submit_job(self, pool: str) -> None:
        name = f"{pool}-{time.monotonic_ns()}"
        self.send_events([build_job(name, 0.001)], pool)
        wait_until(lambda: name in self.decision_times, interval_seconds=0.002)

    def measure_latencies(self) -> list[float]:
        """Return the burst's duration and each probe's maximum latency, in seconds."""
        shard_count = self.cluster.kafka.partitions
        pools_by_shard = {compute_partition(f"probe{index}", shard_count): f"probe{index}" for index in range(100)}
        pools = [pools_by_shard.pop(compute_partition("default", shard_count)), pools_by_shard.popitem()[1]]
        for pool in pools:
            self.send_events([build_node("probe")], pool)
        for kind in ("node", "job"):  # nodes must be registered before jobs
            self.send_events([event for event in self.burst.setup if (event["type"] == "node.up") == (kind == "node")])
            self.wait_until_idle()
        self.decision_counts.clear()
        probes = [self.request_health, *(lambda pool=pool: self.submit_job(pool) for pool in pools)]
        latencies, is_running = defaultdict[object, list[float]](list), True

        def repeat_probe(probe: Callable[[], None]) -> None:
            while is_running:
                start_time = time.perf_counter()
                probe()
                latencies[probe].append(time.perf_counter() - start_time)
                time.sleep(PROBE_INTERVAL_SECONDS)

        with ThreadPoolExecutor(len(probes)) as executor:
            start_time = time.perf_counter()
            self.send_events(self.burst.trigger)
            futures = [executor.submit(repeat_probe, probe) for probe in probes]
            try:
                wait_until(self.poll_completion, interval_seconds=0)
            finally:
                duration, is_running = time.perf_counter() - start_time, False
            wait_until(lambda: self.poll_decisions() or all(future.done() for future in futures), interval_seconds=0)
            for future in futures:
                future.result()
        self.reader.close()
        return [duration, *(max(latencies[probe]) for probe in probes)]

    def poll_completion(self) -> bool:
        self.poll_decisions()
        return self.decision_counts[self.burst.decision_type] >= self.burst.decision_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--bursts", nargs="+", choices=BURSTS, default=list(BURSTS))
    arguments = parser.parse_args()
    with open_cluster() as cluster:
        rows = [
            (name, *BurstRun(cluster, BURSTS[name](arguments.nodes)).measure_latencies()) for name in arguments.bursts
        ]
    print_table((f"{arguments.nodes:,} nodes", "burst, s", "/healthz, longest s", "same shard", "other shard"), rows)


if __name__ == "__main__":
    main()
