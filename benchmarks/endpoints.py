"""Latency of each endpoint and command for a large pool, and the time that each blocks the worker.

    python -m benchmarks.endpoints [--nodes 10000] [--jobs 100000]

Half of the jobs have finished, three in ten run, and the rest wait. "First" has no recent result to reuse. "Longest
pause" is the maximum concurrent latency of /healthz, which shares the event loop with the scheduling rounds.
"""

import math
import os
import resource
import statistics
import subprocess
import threading
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

import click
import orjson

from benchmarks.live.bench import BenchmarkCluster, open_cluster, print_table, produce_values
from policies.contract.values import HOUR
from tests.live import LOWTIDE, WorkerProcess, build_kafka_environment, wait_until

REPEAT_COUNT = 5
EVENTS_PER_RECORD = 500


def populate_pool(cluster: BenchmarkCluster, node_count: int, job_count: int) -> None:
    worker, now = cluster.workers[0], time.time()
    finished, running = job_count // 2, job_count * 3 // 10

    def send_events(topic: str, events: list[dict[str, Any]]) -> None:
        produce_values(
            cluster.create_producer(),
            topic,
            (
                orjson.dumps(events[index : index + EVENTS_PER_RECORD])
                for index in range(0, len(events), EVENTS_PER_RECORD)
            ),
        )

    def submit_jobs(indexes: range, **fields: Any) -> None:
        shared = {"type": "job.submitted", "cpu": 4, "runtime": "2h"} | fields
        owners = (
            {"job": f"job-{index}", "user": f"user-{index % 300}", "queue": f"team-{index % 40}"} for index in indexes
        )
        send_events(cluster.topics.jobs, [shared | owner for owner in owners])

    def wait_for_jobs(state: str, count: int) -> None:
        wait_until(lambda: worker.wait_for_response("/overview")["jobs"][state] == count, 1800, interval_seconds=1)

    hours = [(f"r{region}", hour, math.sin(hour / 4 + region)) for region in range(4) for hour in range(-72, 48)]
    grid = [
        {"region": name, "start": now + hour * HOUR, "carbon": 300 + 150 * wave, "price": 80 + 30 * wave}
        for name, hour, wave in hours
    ]
    send_events(cluster.topics.grid, grid)
    cluster.add_nodes(node_count)
    submit_jobs(range(finished + running))
    wait_for_jobs("running", finished + running)
    send_events(cluster.topics.jobs, [{"type": "job.finished", "job": f"job-{index}"} for index in range(finished)])
    submit_jobs(range(finished + running, job_count), selector={"rack": "none"})
    wait_for_jobs("finished", finished)
    wait_for_jobs("waiting", job_count - finished - running)
    send_events(
        cluster.topics.metrics, [{"node": f"n{index}", "cpu": (index * 37 % 100) / 100} for index in range(node_count)]
    )
    worker.wait_for_response(f"/forecasts/n{node_count - 1}")


def list_paths(job_count: int) -> list[str]:
    preview = quote('{"job":"new","cpu":4,"runtime":"2h","max_delay":"12h"}')
    return [
        *("/", "/pools", "/overview", "/jobs", "/jobs?order=newest", "/jobs?limit=1000", "/jobs?state=waiting"),
        *(
            "/jobs?q=user-17&order=newest",
            "/jobs?q=matches+nothing",
            "/jobs/job-1",
            f"/jobs/job-{job_count - 1}/explain",
        ),
        *(f"/preview?job={preview}", "/nodes", "/nodes?limit=1000", "/nodes?q=nothing", "/nodes/n1", "/fleet"),
        *("/queues", "/savings", "/savings/history", "/grid/r1", "/forecasts", "/forecasts/n1", "/accuracy"),
        *("/accuracy/n1", "/models", "/sources", "/metrics", "/openapi.json"),
    ]


def time_request(worker: WorkerProcess, path: str) -> tuple[float, int]:
    """GET `path`, and return the latency in milliseconds and the response size in bytes."""
    start_time = time.perf_counter()
    with urllib.request.urlopen(worker.url + path, timeout=300) as response:
        size = len(response.read())
    return 1000 * (time.perf_counter() - start_time), size


@contextmanager
def probe_health(worker: WorkerProcess) -> Iterator[list[float]]:
    latencies, stop_event = [0.0], threading.Event()

    def poll_health() -> None:
        while not stop_event.wait(0.002):
            latencies.append(time_request(worker, "/healthz")[0])

    (thread := threading.Thread(target=poll_health)).start()
    try:
        yield latencies
    finally:
        stop_event.set()
        thread.join()


def time_endpoint(worker: WorkerProcess, path: str) -> tuple[str, float, float, float, float]:
    with probe_health(worker) as health_latencies:
        (first, size), *later = (time_request(worker, path) for _ in range(1 + REPEAT_COUNT))
    return (
        path.partition("%")[0],
        first,
        statistics.median(duration for duration, _ in later),
        max(health_latencies),
        size / 1000,
    )


def time_command(worker: WorkerProcess, *arguments: str) -> tuple[str, float]:
    environment, durations = os.environ | build_kafka_environment(worker.kafka) | {"LOWTIDE_URL": worker.url}, []
    environment |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(worker.directory / "bytecode")}
    for _ in range(4):  # the first compiles the bytecode, as an install does
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        subprocess.run([*LOWTIDE, *arguments], env=environment, check=True, capture_output=True)
        durations.append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before)
    return f"lowtide {' '.join(arguments)}", statistics.median(durations[1:])


@click.command(help=__doc__)
@click.option("--nodes", default=10_000)
@click.option("--jobs", default=100_000)
def main(nodes: int, jobs: int) -> None:
    with open_cluster() as cluster:
        cluster.start_workers()
        populate_pool(cluster, nodes, jobs)
        worker = cluster.workers[0]
        with probe_health(worker) as idle:
            time.sleep(3)
        rows = [("(no request)", "", "", max(idle), ""), *(time_endpoint(worker, path) for path in list_paths(jobs))]
        print_table(("GET", "first, ms", "again, ms", "longest pause, ms", "kB"), rows)
        commands = [("--help",), ("submit", "--cpu", "1"), ("explain", f"job-{jobs - 1}"), ("jobs",), ("nodes",)]
        print_table(("command", "CPU, s"), [time_command(worker, *arguments) for arguments in commands])


if __name__ == "__main__":
    main()
