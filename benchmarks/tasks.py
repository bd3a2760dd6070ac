"""Short commands on 8 slots, through `lowtide agent`, Slurm and HyperQueue: `python -m benchmarks.tasks`.

A rate runs from the first submit until the scheduler reports the last end. A start time runs from a submit on an idle
cluster until the command reads the clock. Slurm needs `.ci/servers-slurm.sh`, and HyperQueue `pip install hyperqueue`.
"""

import argparse
import importlib.util
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any, Protocol

from benchmarks.live.bench import open_cluster
from benchmarks.tables import print_table
from lowtide import Client
from streams.client.signing import KEY_VARIABLE
from streams.kafka.topics import Topics
from streams.settings.kafka import KafkaSettings
from tests.live import LOWTIDE, TopicReader, WorkerProcess, build_kafka_environment, wait_until
from tests.streams.executors.slurm.cluster import SlurmCluster

SLOT_COUNT, START_SAMPLE_COUNT, WARM_UP_TASK_COUNT = 8, 11, 16
SLURM_SECONDS = 35  # a longer run is cancelled, and its rate is that of the jobs that have ended by then
ROW_TITLES = ("Single jobs per second", "Array tasks per second", "Submit to start, median, ms")


class Scheduler(Protocol):
    def run_commands(self, count: int, is_array: bool) -> int:
        """Run `true` `count` times, and return the number that succeeded."""

    def submit_script(self, script: str) -> None: ...


class LowtideScheduler:
    def __init__(self, client: Client, decisions: TopicReader) -> None:
        self._client, self._decisions = client, decisions

    def run_commands(self, count: int, is_array: bool) -> int:
        fields: dict[str, Any] = {"payload": {"command": ["true"]}} | ({"array": {"count": count}} if is_array else {})
        jobs = {self._client.submit(**fields) for _ in range(1 if is_array else count)}

        def have_jobs_ended() -> bool:
            for decision in self._decisions.poll():
                if decision["type"] in ("end", "reject") and decision["job"] in jobs:
                    assert decision.get("outcome") == "finished", decision
                    jobs.remove(decision["job"])
            return not jobs

        wait_until(have_jobs_ended, interval_seconds=0)
        return count

    def submit_script(self, script: str) -> None:
        self._client.submit(payload={"command": script, "shell": True})


class SlurmScheduler:
    def __init__(self, cluster: SlurmCluster) -> None:
        self._cluster = cluster

    def run_commands(self, count: int, is_array: bool) -> int:
        deadline, name = time.monotonic() + SLURM_SECONDS, f"run-{time.time_ns()}"
        for _ in range(1 if is_array else count):
            if time.monotonic() < deadline:
                self._cluster.submit_job(f"--job-name={name}", *[f"--array=0-{count - 1}"] * is_array)
        while time.monotonic() < deadline and self._cluster.run_command("squeue", "--noheader", "--format=%i"):
            time.sleep(0.25)
        arguments = "--noheader", "--array", "--format=%i", "--states=COMPLETED", f"--name={name}"
        return len(self._cluster.run_command("squeue", *arguments).split())

    def submit_script(self, script: str) -> None:
        self._cluster.submit_job(script=script)


class HyperQueueScheduler:
    def __init__(self, client: Any) -> None:
        self._client = client

    def run_commands(self, count: int, is_array: bool) -> int:
        task_counts = [count] if is_array else [1] * count
        assert self._client.wait_for_jobs([self._submit_job(["true"], task_count) for task_count in task_counts])
        return count

    def submit_script(self, script: str) -> None:
        self._submit_job(["sh", "-c", script], 1)

    def _submit_job(self, argv: list[str], task_count: int) -> Any:
        from hyperqueue import Job

        job = Job()
        for _ in range(task_count):
            job.program(argv, stdout=None, stderr=None)
        return self._client.submit(job)


def measure_scheduler(scheduler: Scheduler, count: int, cancel_jobs: Callable[[], None] = lambda: None) -> list[float]:
    """Return the values of ROW_TITLES. `cancel_jobs` is called after each timed run."""
    scheduler.run_commands(WARM_UP_TASK_COUNT, is_array=True)
    rates = []
    for is_array in (False, True):
        start_time = time.perf_counter()
        rates.append(scheduler.run_commands(count, is_array) / (time.perf_counter() - start_time))
        cancel_jobs()
    return [*rates, measure_start_time(scheduler.submit_script)]


def measure_start_time(submit_script: Callable[[str], object]) -> float:
    delays, rng = [], random.Random(0)
    with tempfile.TemporaryDirectory() as directory:
        for index in range(START_SAMPLE_COUNT):
            time.sleep(rng.uniform(0.1, 0.5))  # so that submits are not aligned with a scheduler's period
            path, submit_time = Path(directory, str(index)), time.time()
            submit_script(f"date +%s.%N > {path}")
            delays.append(float(wait_until(lambda path=path: path.exists() and path.read_text())) - submit_time)
    return 1000 * statistics.median(delays)


def measure_lowtide(kafka: KafkaSettings, worker: WorkerProcess, directory: Path, count: int) -> list[float]:
    """Return the values of ROW_TITLES through the Python client, and the start time through `lowtide submit`."""
    os.environ |= build_kafka_environment(kafka) | {KEY_VARIABLE: str(directory / "key")}
    flags = "--node", "node-1", "--cpu", str(SLOT_COUNT), "--gpu", "0", "--data-dir", directory / "agent"
    with (directory / "agent.log").open("wb") as log:
        agent = subprocess.Popen([*LOWTIDE, "agent", *flags], stdout=log, stderr=log)

    def submit_from_command_line(script: str) -> None:
        subprocess.run([*LOWTIDE, "submit", "--shell", "--", script], check=True, capture_output=True)

    try:
        worker.wait_for_response("/nodes/node-1")
        reader = TopicReader(kafka.broker, Topics(kafka).decisions, "read_committed")
        with Client() as client, closing(reader):
            values = measure_scheduler(LowtideScheduler(client, reader), count)
        return [*values, measure_start_time(submit_from_command_line)]
    finally:
        agent.terminate()
        agent.wait()


def measure_slurm(count: int) -> list[float]:
    settings = {"MaxArraySize": str(count + WARM_UP_TASK_COUNT)}
    with SlurmCluster({"node1": (SLOT_COUNT, 0)}, has_accounting=False, settings=settings) as cluster:
        return measure_scheduler(SlurmScheduler(cluster), count, cluster.cancel_jobs)


def measure_hyperqueue(count: int) -> list[float]:
    """Run this module again in a network namespace with only loopback, since HyperQueue listens on every address."""
    namespace = "unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"
    command = sys.executable, "-m", "benchmarks.tasks", "--count", str(count), "--in-namespace"
    result = subprocess.run([*namespace, *command], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    values: list[float] = json.loads(result.stdout.splitlines()[-1])
    return values


def print_hyperqueue_values(count: int) -> None:
    from hyperqueue.cluster import LocalCluster, WorkerConfig

    with tempfile.TemporaryDirectory() as directory, LocalCluster(directory, WorkerConfig(SLOT_COUNT)) as cluster:
        print(json.dumps(measure_scheduler(HyperQueueScheduler(cluster.client()), count)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=500, help="commands in each run")
    parser.add_argument("--in-namespace", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.in_namespace:
        return print_hyperqueue_values(options.count)
    with open_cluster() as cluster:
        cluster.start_workers()
        *values, command_line_time = measure_lowtide(
            cluster.kafka, cluster.workers[0], cluster.directory, options.count
        )
    columns = {"Lowtide": values}
    if shutil.which("slurmctld"):
        columns["Slurm"] = measure_slurm(options.count)
    if importlib.util.find_spec("hyperqueue"):
        columns["HyperQueue"] = measure_hyperqueue(options.count)
    rows = [*zip(ROW_TITLES, *columns.values(), strict=True), ("The same with `lowtide submit`, ms", command_line_time)]
    print_table((f"{options.count} commands, {SLOT_COUNT} slots", *columns), rows)
    if missing_names := sorted({"Slurm", "HyperQueue"} - columns.keys()):
        print(f"Not installed: {', '.join(missing_names)}.")
    return None


if __name__ == "__main__":
    main()
