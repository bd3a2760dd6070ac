"""Memory, stalls, queries and recovery of a pool with 5 million ended and 100,000 running jobs.

    python -m benchmarks.recovery [--ended 5000000] [--jobs 100000]

The longest pause is that of /healthz while 2,000 jobs a second end and are replaced, until a snapshot is written.
Recovery is timed from `kill -9` to the next decision, which is for a job that depends on an archived one: first with a
second worker running, then with a new process. Both include the 6 s in which Kafka waits for the dead worker, and
neither worker has local data.
"""

import asyncio
import time
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

import click
import orjson
from confluent_kafka import TopicPartition

from benchmarks.endpoints import probe_health, time_request
from benchmarks.live.archived_jobs import POOL, format_archived_id, write_archived_jobs
from benchmarks.live.bench import BenchmarkCluster, open_cluster, print_table, produce_values
from benchmarks.placements import NODE_COUNT, create_decision_consumer, generate_job, measure_throughput
from policies.contract.values import HOUR
from streams.kafka.batches import compute_partition
from streams.kafka.topics import ensure_topics
from streams.worker.policy.job_archive import SEGMENT_JOB_COUNT
from tests.live import WorkerProcess, wait_until

CHURN_JOBS_PER_STEP, CHURN_STEP_SECONDS = 100, 0.05
TIMEOUT_SECONDS = 600
Row = tuple[str, float]


def measure_churn_pause(cluster: BenchmarkCluster, worker: WorkerProcess) -> float:
    """End and replace jobs until the journal is trimmed. Return the longest pause of `worker` in milliseconds."""
    producer, consumer = cluster.create_producer(), create_decision_consumer(cluster)
    journal = TopicPartition(cluster.topics.journal, compute_partition(POOL, cluster.kafka.partitions))
    first_offset, ended_count, start_time = consumer.get_watermark_offsets(journal)[0], 0, time.perf_counter()
    with probe_health(worker) as latencies:
        while ended_count < 5 * SEGMENT_JOB_COUNT or consumer.get_watermark_offsets(journal)[0] == first_offset:
            for index in range(ended_count, ended_count := ended_count + CHURN_JOBS_PER_STEP):
                producer.produce(cluster.topics.jobs, b'{"type":"job.finished","job":"job-%d"}' % index, partition=0)
                producer.produce(cluster.topics.jobs, generate_job(POOL)[1], partition=0)
            due_time = start_time + ended_count / CHURN_JOBS_PER_STEP * CHURN_STEP_SECONDS
            producer.flush()
            time.sleep(max(due_time - time.perf_counter(), 0))
    consumer.close()
    return max(latencies)


def measure_recovery(cluster: BenchmarkCluster, victim: WorkerProcess, archived_id: str) -> Iterator[Row]:
    consumer, producer = create_decision_consumer(cluster), cluster.create_producer()
    name, event = generate_job(POOL)
    start_time = time.perf_counter()
    victim.kill()
    cluster.workers.remove(victim)
    label = "Taken over" if cluster.workers else "Restarted"
    worker = cluster.workers[0] if cluster.workers else cluster.add_worker()
    producer.produce(cluster.topics.jobs, orjson.dumps(orjson.loads(event) | {"after": [archived_id]}))
    producer.flush()

    def poll_placement() -> bool:
        decision = orjson.loads(message.value() or b"{}") if (message := consumer.poll(0.05)) else {}
        return (decision.get("job"), decision.get("type")) == (name, "place")

    wait_until(poll_placement, TIMEOUT_SECONDS, interval_seconds=0)
    yield f"{label}: next decision, s", time.perf_counter() - start_time
    consumer.close()
    wait_until(lambda: worker.get(f"/jobs/{archived_id}/explain")[0] == 200, TIMEOUT_SECONDS)
    yield f"{label}: explain of the newest archived job, s", time.perf_counter() - start_time
    yield f"{label}: peak memory, MB", read_peak_megabytes(worker)


def read_peak_megabytes(worker: WorkerProcess) -> float:
    status = Path(f"/proc/{worker.process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def send_grid_values(cluster: BenchmarkCluster) -> None:
    now = time.time() // HOUR * HOUR
    values = (
        {"region": f"r{region}", "start": now + hour * HOUR, "carbon": 200 + hour % 24 * 10, "price": 80}
        for region in range(4)
        for hour in range(-9 * 24, 24)
    )
    produce_values(cluster.create_producer(), cluster.topics.grid, map(orjson.dumps, values))


@click.command(help=__doc__)
@click.option("--ended", default=5_000_000)
@click.option("--jobs", default=100_000)
def main(ended: int, jobs: int) -> None:
    segment_count = max(ended // SEGMENT_JOB_COUNT, 1)
    archived_id = format_archived_id(segment_count, 7)
    with open_cluster() as cluster:
        asyncio.run(ensure_topics(cluster.kafka))
        write_archived_jobs(cluster, segment_count)
        send_grid_values(cluster)
        cluster.start_workers(2)
        cluster.add_nodes(NODE_COUNT, cpu=128)
        measure_throughput(cluster, [POOL], jobs)
        owner_url = cluster.workers[0].wait_for_response("/pools")["pools"][0]["worker"]
        owner = next(worker for worker in cluster.workers if worker.url == owner_url)
        rows = [("Longest pause, ms", measure_churn_pause(cluster, owner))]
        duplicate = quote(f'{{"job":"{archived_id}","cpu":1}}')
        assert owner.wait_for_response(f"/preview?job={duplicate}")["code"] == "duplicate"
        assert owner.wait_for_response("/savings")["jobs"] >= ended + jobs
        paths = (
            *(f"/jobs/{archived_id}/explain", "/jobs?order=newest", "/jobs?q=matches+nothing"),
            *("/jobs?user=user-7&counts=true", "/overview", "/savings", "/report?by=user,month"),
        )
        rows += [(f"{path}, ms", time_request(owner, path)[0]) for path in paths]
        rows.append(("Peak memory, MB", read_peak_megabytes(owner)))
        rows += measure_recovery(cluster, owner, archived_id)
        rows += measure_recovery(cluster, cluster.workers[0], archived_id)
    print_table((f"{segment_count * SEGMENT_JOB_COUNT:,} ended and {jobs:,} running jobs", ""), rows)


if __name__ == "__main__":
    main()
