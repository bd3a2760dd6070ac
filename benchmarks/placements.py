"""Placement throughput and submit-to-decision latency over Kafka: `python -m benchmarks.placements`.

The client is confluent-kafka in this process, one job to a record. It reads only committed decisions. With several
workers, each has a pool of its own, since one pool has one owner.
"""

import argparse
import random
import time
from collections import deque
from collections.abc import Sequence
from functools import partial
from itertools import count

import numpy as np
import orjson
from confluent_kafka import OFFSET_END, Consumer, TopicPartition

from benchmarks.live.bench import GIB, BenchmarkCluster, open_cluster
from benchmarks.versions import Figures, Version, add_version_options, compare_versions
from streams.kafka.batches import compute_partition
from tests.live import wait_until

NODE_COUNT, JOBS_PER_SECOND, WARM_UP_SECONDS, RUN_SECONDS = 1_000, 500, 3, 2
rng, job_counter = random.Random(0), count()


def generate_job(pool: str) -> tuple[str, bytes]:
    """Return the id and encoded submit of a random job in `pool`. Jobs are small enough that 50,000 fit."""
    name, cpu = f"job-{next(job_counter)}", rng.choice((0.25, 0.5, 1, 2))
    shape = {"cpu": cpu, "memory": int(cpu * rng.choice((1, 2, 4)) * GIB), "gpu": 0.25 * (rng.random() < 0.1)}
    team = {"queue": f"team-{rng.randrange(20)}", "runtime": rng.randrange(60, 3600)}
    return name, orjson.dumps({"type": "job.submitted", "pool": pool, "job": name} | shape | team)


def create_decision_consumer(cluster: BenchmarkCluster) -> Consumer:
    options = {"group.id": "unused", "enable.auto.commit": False, "queued.max.messages.kbytes": 2**20}
    consumer = Consumer({"bootstrap.servers": cluster.broker, "queued.min.messages": 10**7} | options)
    consumer.assign(
        [
            TopicPartition(cluster.topics.decisions, partition, OFFSET_END)
            for partition in range(cluster.kafka.partitions)
        ]
    )
    consumer.poll(1)
    return consumer


def measure_throughput(cluster: BenchmarkCluster, pools: Sequence[str], job_count: int) -> tuple[float, float]:
    consumer, placed_count = create_decision_consumer(cluster), 0
    stopwatch = cluster.preload_backlog(
        cluster.topics.jobs, (generate_job(pool)[1] for _ in range(job_count) for pool in pools)
    )
    while placed_count < job_count * len(pools):
        placed_count += sum(b'"type":"place"' in (message.value() or b"") for message in consumer.consume(10_000, 0.05))
        assert stopwatch.get_elapsed()[0] < 600, f"only {placed_count} jobs were placed"
    wall_seconds, cpu = stopwatch.get_elapsed()
    consumer.close()
    return placed_count / wall_seconds, placed_count / cpu


def measure_latency(cluster: BenchmarkCluster, pools: Sequence[str], seconds: float) -> list[float]:
    """Return submit-to-decision latencies in seconds, for `seconds` of open-loop arrivals in `pools`.

    Each node sends a sample every 10 s.
    """
    producer, consumer = cluster.create_producer(**{"linger.ms": 0}), create_decision_consumer(cluster)
    submit_times: dict[str, float] = {}
    pending_finishes = deque[tuple[float, bytes]]()
    delays: list[float] = []
    start_time, sent_count, total = time.perf_counter(), 0, int((WARM_UP_SECONDS + seconds) * JOBS_PER_SECOND)
    while sent_count < total or submit_times:
        now = time.perf_counter() - start_time
        assert now < seconds + 600, f"{len(submit_times)} jobs got no decision"
        while sent_count < min(total, now * JOBS_PER_SECOND):
            name, event = generate_job(pools[sent_count % len(pools)])
            producer.produce(cluster.topics.jobs, event)
            if sent_count % (10 * JOBS_PER_SECOND // NODE_COUNT) == 0:
                sample = {
                    "node": f"n{sent_count * NODE_COUNT // (10 * JOBS_PER_SECOND) % NODE_COUNT}",
                    "cpu": rng.random() / 4,
                    "memory": 0.3,
                }
                producer.produce(cluster.topics.metrics, orjson.dumps(sample))
            submit_times[name], sent_count = sent_count / JOBS_PER_SECOND, sent_count + 1
        while pending_finishes and pending_finishes[0][0] < now:
            producer.produce(cluster.topics.jobs, pending_finishes.popleft()[1])
        producer.poll(0)
        if (message := consumer.poll(0.001)) and (decision := orjson.loads(message.value() or b"{}")).get(
            "job"
        ) in submit_times:
            if (submitted := submit_times.pop(decision["job"])) >= WARM_UP_SECONDS:
                delays.append(time.perf_counter() - start_time - submitted)
            finished = {"type": "job.finished", "pool": decision["pool"], "job": decision["job"]}
            pending_finishes.append((now + RUN_SECONDS, orjson.dumps(finished)))
    producer.flush()
    consumer.close()
    return delays


def select_pool_per_worker(cluster: BenchmarkCluster) -> list[str]:
    shards = [
        wait_until(lambda worker=worker: worker.wait_for_response("/readyz")["shards"]) for worker in cluster.workers
    ]
    names = [f"pool-{index}" for index in range(999)]
    return [
        next(name for name in names if compute_partition(name, cluster.kafka.partitions) in worker_shards)
        for worker_shards in shards
    ]


def measure_version(cluster: BenchmarkCluster, options: argparse.Namespace, version: Version) -> Figures:
    cluster.reset_topics(version)
    cluster.start_workers(options.workers)
    cluster.add_nodes(NODE_COUNT, pools := select_pool_per_worker(cluster))
    cpu_seconds = cluster.get_cpu_seconds()
    delays = 1000 * np.array(measure_latency(cluster, pools, options.seconds))
    cores = (cluster.get_cpu_seconds() - cpu_seconds) / (options.seconds + WARM_UP_SECONDS)
    rate, cpu_rate = measure_throughput(cluster, pools, options.jobs)
    quantiles = {
        f"Submit to decision at {JOBS_PER_SECOND} jobs/s, p{q}, ms": np.percentile(delays, q) for q in (50, 90, 99)
    }
    return {"Placements/s": rate, "Placements per CPU second": cpu_rate, **quantiles, "Cores used meanwhile": cores}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=40_000, help="in each pool's backlog")
    parser.add_argument("--seconds", type=float, default=15, help="of timed arrivals")
    parser.add_argument("--workers", type=int, default=1)
    add_version_options(parser)
    options = parser.parse_args()
    with open_cluster() as cluster:
        compare_versions(
            f"{options.workers} x {NODE_COUNT:,} nodes", options, partial(measure_version, cluster, options)
        )


if __name__ == "__main__":
    main()
