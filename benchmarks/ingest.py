"""Metric ingestion throughput, compared with Quix Streams and stock Faust: `python -m benchmarks.ingest`.

Each engine drains a backlog of the same records (node, time, cpu, memory; 1,000 nodes) from one local broker.
Lowtide's time covers the whole path: validation, the hop through the samples topic, and the write into history.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import orjson

from benchmarks.live.bench import BenchmarkCluster, open_cluster, produce_values
from benchmarks.tables import print_table
from benchmarks.versions import Figures, Version, add_version_options, compare_versions
from tests.live import wait_until

NODE_COUNT, SAMPLES_PER_RECORD = 1_000, 200


def generate_samples(count: int) -> Iterator[dict[str, object]]:
    rng, start_time = random.Random(0), int(time.time()) - count // NODE_COUNT
    for index in range(count):
        load = {"cpu": round(rng.random(), 4), "memory": round(rng.random(), 4)}
        yield {"node": f"node-{index % NODE_COUNT}", "time": start_time + index // NODE_COUNT, **load}


def measure_lowtide(cluster: BenchmarkCluster, count: int, samples_per_record: int) -> tuple[float, float]:
    rows, initial_count = generate_samples(count), cluster.sum_metric("lowtide_samples_total")
    records = rows if samples_per_record == 1 else iter(lambda: list(islice(rows, samples_per_record)), [])
    stopwatch = cluster.preload_backlog(cluster.topics.metrics, map(orjson.dumps, records))
    wait_until(lambda: cluster.sum_metric("lowtide_samples_total") >= initial_count + count, 600, 0.05)
    return stopwatch.get_elapsed()


def measure_peer(cluster: BenchmarkCluster, python: str, engine: str, topic: str, count: int) -> tuple[float, float]:
    script, directory = Path(__file__).parent / "live" / "peers.py", tempfile.mkdtemp(dir=cluster.directory)
    command = [python, "-P", str(script), engine, cluster.broker, topic, str(count), directory]
    wall_seconds, cpu_seconds = subprocess.run(command, capture_output=True, check=True, timeout=600).stdout.split()[
        -2:
    ]
    return float(wall_seconds), float(cpu_seconds)


def measure_version(cluster: BenchmarkCluster, options: argparse.Namespace, version: Version) -> Figures:
    cluster.reset_topics(version)
    cluster.start_workers(options.workers)
    measure_lowtide(cluster, 20_000, 1)  # warm up the broker's JIT
    figures = {}
    for count, samples_per_record in ((options.records, 1), (4 * options.records, SAMPLES_PER_RECORD)):
        wall_seconds, cpu_seconds = measure_lowtide(cluster, count, samples_per_record)
        figures[f"Samples/s, {samples_per_record} in a record"] = count / wall_seconds
        figures[f"Samples per CPU second, {samples_per_record} in a record"] = count / cpu_seconds
    return figures


def compare_peers(cluster: BenchmarkCluster, options: argparse.Namespace, lowtide_rate: float) -> None:
    topic = cluster.topics.jobs  # empty, with as many partitions
    cluster.reset_topics()
    produce_values(cluster.create_producer(), topic, map(orjson.dumps, generate_samples(options.records)))
    peers = {"Faust, with a table": (sys.executable, "faust", topic, min(options.records, 30_000))}
    if subprocess.run([options.quix_python, "-c", "import quixstreams"], capture_output=True).returncode:
        print("Quix Streams is left out: install quixstreams, or name a Python that has it with --quix-python.")
    else:
        peers["Quix Streams, with state"] = options.quix_python, "quix", topic, options.records
    rows = []
    for name, (python, engine, topic, count) in peers.items():
        wall_seconds, cpu_seconds = measure_peer(cluster, python, engine, topic, count)
        rows.append((name, count / wall_seconds, count / cpu_seconds, lowtide_rate * wall_seconds / count))
    print_table(("One sample in a record", "Samples/s", "Samples per CPU second", "Lowtide's ratio"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=500_000, help="of one sample; batches hold 4 times the samples")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--quix-python", default=sys.executable, help="a Python that has quixstreams")
    parser.add_argument("--no-peers", action="store_true")
    add_version_options(parser)
    options = parser.parse_args()
    with open_cluster() as cluster:
        figures = compare_versions(f"{NODE_COUNT:,} nodes", options, partial(measure_version, cluster, options))
        if not options.no_peers:
            compare_peers(cluster, options, figures["Samples/s, 1 in a record"])


if __name__ == "__main__":
    main()
