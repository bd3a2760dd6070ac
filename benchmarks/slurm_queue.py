"""The bridge's load on a real controller with a long queue: `python -m benchmarks.slurm_queue`.

It needs the programs of `.ci/servers-slurm.sh` on PATH. Each job has its own record, and a tenth opt in.
"""

import argparse
import os
import re
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from streams.client.signing import KEY_VARIABLE
from streams.kafka.local import LocalKafka
from tests.kafka import create_isolated_settings
from tests.live import ROOT, ContractClient, WorkerProcess, wait_until
from tests.streams.executors.harness import CliLauncher
from tests.streams.executors.slurm.cluster import SlurmCluster
from tests.streams.executors.slurm.site import DEFERRED_SECONDS, SlurmSite

TASKS_PER_ARRAY = 1_000
TIMEOUT_SECONDS = 900


def fill_queue(site: SlurmSite, job_count: int) -> int:
    """Submit `job_count` pending jobs, and return how many opted in."""
    array_count = job_count // TASKS_PER_ARRAY
    flexible_count, tasks = max(array_count // 10, 1), f"--array=1-{TASKS_PER_ARRAY}"
    for index in range(array_count):
        if index < flexible_count:
            array = site.submit_flexible_job(tasks)
        else:
            array = site.cluster.submit_job(tasks, "--begin=now+2days")
        site.cluster.run_command("scontrol", "update", f"job={array}_[2-{TASKS_PER_ARRAY}]", "Nice=1")  # splits it
    return flexible_count * TASKS_PER_ARRAY


def count_requests(cluster: SlurmCluster) -> tuple[Counter[str], float]:
    """Return the controller's count of each request type, and its total seconds for them."""
    rows = re.findall(r"(REQUEST_\w+) +\( *\d+\) count:(\d+) .*total_time:(\d+)", cluster.run_command("sdiag"))
    return Counter({name: int(count) for name, count, _ in rows}), sum(int(row[2]) for row in rows) / 1e6


def measure_bridge(site: SlurmSite, job_count: int) -> None:
    cluster = site.cluster
    cluster.run_command("scontrol", "update", "PartitionName=batch", "State=DOWN")  # so that no job starts meanwhile
    flexible_count = fill_queue(site, job_count)
    del site.cli.env["LOWTIDE_SLURM_POLL_INTERVAL"]
    requests_before, seconds_before = count_requests(cluster)
    start_time, bridge, check_count = time.monotonic(), psutil.Process(site.start_bridge().pid), 0

    def are_all_deferred() -> bool:
        nonlocal check_count
        check_count += 1
        offsets = (begin_time - time.time() for begin_time in cluster.read_begin_times().values())
        return sum(DEFERRED_SECONDS < offset < 86_400 for offset in offsets) == flexible_count

    wait_until(are_all_deferred, TIMEOUT_SECONDS, interval_seconds=10)
    requests, seconds = count_requests(cluster)
    requests -= requests_before + Counter(REQUEST_JOB_INFO=check_count)
    cpu = bridge.cpu_times()
    print(
        f"{flexible_count:,} of {job_count:,} jobs were deferred {time.monotonic() - start_time:.0f} s after the start."
    )
    print(f"Queue listings: {requests['REQUEST_JOB_INFO']}. Update requests: {requests['REQUEST_UPDATE_JOB']:,}.")
    print(f"The controller spent {seconds - seconds_before:.1f} s on requests, this script's {check_count} included.")
    print(f"The bridge used {cpu.user + cpu.system:.1f} s of CPU and {bridge.memory_info().rss / 2**20:.0f} MiB.")
    print(f"Slurm's commands used {cpu.children_user + cpu.children_system:.1f} s of CPU.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=20_000)
    job_count = parser.parse_args().jobs
    settings = {"MaxJobCount": str(2 * job_count), "SchedulerParameters": "bf_interval=30", "MessageTimeout": "60"}
    with (
        tempfile.TemporaryDirectory() as name,
        SlurmCluster({"node1": (1024, 0)}, False, ROOT / "compose/slurm/job_submit.lua", settings) as cluster,
        LocalKafka(Path(name, "kafka")) as broker,
    ):
        kafka = create_isolated_settings(broker.address)
        os.environ[KEY_VARIABLE] = str(Path(name, "key"))
        cli, worker = CliLauncher(kafka, Path(name)), WorkerProcess(kafka, Path(name, "worker"))
        try:
            with ContractClient(worker.wait_until_ready().kafka) as client:
                measure_bridge(SlurmSite(cluster, worker, client, cli), job_count)
        finally:
            cli.close()
            worker.kill()


if __name__ == "__main__":
    main()
