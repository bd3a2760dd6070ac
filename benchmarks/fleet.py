"""A worker's CPU and memory for 10,000 nodes that report every 10 s: `python -m benchmarks.fleet`.

The nodes are up in a pool, have an hour of history, and send cpu and memory, one sample to a record.
"""

import argparse
import random
import time

import orjson

from benchmarks.live.bench import GIB, BenchmarkCluster, ClusterStopwatch, open_cluster, print_table, produce_values
from tests.live import wait_until

SAMPLE_INTERVAL_SECONDS, HISTORY_MINUTES = 10, 60
rng = random.Random(0)


def build_sample(node: int, **fields: float) -> dict[str, object]:
    return {"node": f"n{node}", "cpu": round(0.3 + rng.random() / 5, 3), "memory": 0.5 + node % 7 / 20, **fields}


def send_samples(cluster: BenchmarkCluster, node_count: int, seconds: float) -> None:
    producer, start_time, sent_count = cluster.create_producer(), time.monotonic(), 0
    while (now := time.monotonic() - start_time) < seconds:
        while sent_count < now * node_count / SAMPLE_INTERVAL_SECONDS:
            producer.produce(cluster.topics.metrics, orjson.dumps(build_sample(sent_count % node_count)))
            sent_count += 1
        producer.poll(0)
        time.sleep(0.01)
    producer.flush()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=10_000)
    parser.add_argument("--seconds", type=float, default=60, help="a whole minute has each node forecast once")
    options = parser.parse_args()
    node_count, hybrid_metric = options.nodes, 'lowtide_forecasts_total{model="hybrid"}'
    with open_cluster() as cluster:
        cluster.start_workers()
        cluster.add_nodes(node_count)
        history_times = [time.time() - 60 * minute for minute in range(HISTORY_MINUTES, 0, -1)]
        produce_values(
            cluster.create_producer(),
            cluster.topics.metrics,
            (
                orjson.dumps([build_sample(index, time=sample_time) for sample_time in history_times])
                for index in range(node_count)
            ),
        )
        wait_until(lambda: cluster.sum_metric(hybrid_metric) >= node_count, 600, 0.5)
        initial_count, stopwatch = cluster.sum_metric(hybrid_metric), ClusterStopwatch(cluster)
        send_samples(cluster, node_count, options.seconds)
        wall_seconds, cpu_seconds = stopwatch.get_elapsed()
        rows = {
            "Cores": cpu_seconds / wall_seconds,
            "Memory, GiB": sum(process.memory_info().rss for process in cluster.list_processes()) / GIB,
            "Forecasts by the network, a minute": (cluster.sum_metric(hybrid_metric) - initial_count)
            * 60
            / wall_seconds,
        }
    print_table((f"{node_count:,} nodes", ""), rows.items())


if __name__ == "__main__":
    main()
