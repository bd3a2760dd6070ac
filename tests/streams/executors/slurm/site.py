"""A Slurm cluster, a worker and a grid feed, between which tests run the bridge as a process."""

import subprocess
import time
from pathlib import Path
from typing import Any

import orjson

from policies.contract.values import HOUR
from policies.errors import LowtideError
from streams.executors.executor_client import serialize_event
from streams.executors.slurm.jobs import parse_queue
from streams.executors.slurm.nodes import SINFO_FORMAT, NodeMirror, parse_nodes
from streams.executors.slurm.state import FORMAT_VERSION, BridgeState, TrackedJob, get_state_path, save_state
from streams.http.client import get_json
from tests.live import ContractClient, WorkerProcess, wait_until
from tests.streams.executors.harness import CliLauncher
from tests.streams.executors.slurm.cluster import SlurmCluster

CLEANEST_HOUR = 8
DEFERRED_SECONDS = HOUR + 600  # a later begin time than this is neither a first delay nor that of a blocked job


def list_carbon_values(start_time: int) -> list[tuple[int, int]]:
    """Return the start and intensity of each hour. It falls until CLEANEST_HOUR, and is high afterwards."""
    return [(start_time + hour * HOUR, 900 - 100 * hour if hour <= CLEANEST_HOUR else 900) for hour in range(48)]


def hide_ended_jobs(cluster: SlurmCluster, directory: Path) -> None:
    """Record the jobs of earlier tests as reported, in the state `directory`.

    A pool would otherwise learn that jobs end within seconds, and that deferring them saves nothing.
    """
    jobs = parse_queue(cluster.run_command("squeue", "--json"))
    state = BridgeState(FORMAT_VERSION, jobs={job.id: TrackedJob(job.submit_time, is_ended=True) for job in jobs})
    directory.mkdir()
    for mode in ("live", "observe"):
        save_state(get_state_path(directory, mode), state)


def wait_for_pool(url: str, pool: str, region: str, node_count: int) -> None:
    """Wait until `pool` has `node_count` nodes, and the values of `list_carbon_values` for `region`."""

    def is_ready() -> bool:
        try:
            grid, page = get_json(url, f"/grid/{region}", pool=pool), get_json(url, "/nodes", pool=pool)
        except LowtideError:
            return False
        known_hours = (grid["carbon"] or {}).get("known_steps", 0) * grid["step_seconds"] / HOUR
        return known_hours > 40 and len(page["nodes"]) == node_count

    wait_until(is_ready)


class SlurmSite:
    def __init__(self, cluster: SlurmCluster, worker: WorkerProcess, client: ContractClient, cli: CliLauncher) -> None:
        self.cluster, self.worker, self.client, self.cli, self.pool = cluster, worker, client, cli, client.pool
        cli.env |= {"SLURM_CONF": str(cluster.config_path), "LOWTIDE_SLURM_POLL_INTERVAL": "0.3"}
        cli.env["LOWTIDE_SLURM_STATE_DIR"] = str(cli.directory / "state")
        hide_ended_jobs(cluster, cli.directory / "state")
        start_time = int(time.time()) // HOUR * HOUR
        self.cleanest_time = start_time + CLEANEST_HOUR * HOUR
        values = [{"start": start, "carbon": carbon} for start, carbon in list_carbon_values(start_time)]
        events = [{"type": "grid", "region": self.pool} | value for value in values]
        client.send_raw_records(client.topics.grid, orjson.dumps(events))
        self._wait_for_nodes_and_grid()

    def _wait_for_nodes_and_grid(self) -> None:
        """Send the nodes, and wait until the pool has them and the grid values. Their topics have no common order."""
        nodes = parse_nodes(self.cluster.run_command("sinfo", "--Node", "--noheader", f"--format={SINFO_FORMAT}"))
        events = NodeMirror(self.pool, set()).collect_events(time.time(), nodes, {})
        self.client.send_events(*map(serialize_event, events))
        wait_for_pool(self.worker.url, self.pool, self.pool, len(nodes))

    def list_bridge_arguments(self, *flags: object) -> list[object]:
        return ["slurm", "--region", self.pool, "--pool", self.pool, *flags]

    def start_bridge(self, *flags: object) -> subprocess.Popen[bytes]:
        return self.cli.start_command(*self.list_bridge_arguments(*flags))

    def submit_flexible_job(self, *flags: object, max_delay: str = "12h", script: str = "true") -> int:
        return self.cluster.submit_job("--time=30", f"--comment=lowtide:max_delay={max_delay}", *flags, script=script)

    def wait_until_deferred(self, *job_ids: object) -> list[int]:
        """Wait until each of `job_ids` has a planned begin time, and return those times."""

        def read_times() -> list[int] | None:
            begin_times = self.cluster.read_begin_times()
            times = [begin_times[str(job_id)] for job_id in job_ids]
            return times if min(times) > time.time() + DEFERRED_SECONDS else None

        return wait_until(read_times)

    def wait_for_poll(self) -> None:
        """Return once the bridge has completed a poll, with its updates, that began after this call."""
        for _ in range(2):
            self.wait_for_decision("defer", self.cluster.submit_job("--hold"))

    def wait_for_decision(self, decision_type: str, job_id: object, **fields: Any) -> Any:
        return self.client.wait_for_decision(decision_type, str(job_id), **fields)

    def wait_for_reason(self, job_id: object, text: str) -> None:
        decisions = self.client.decisions
        wait_until(
            lambda: any(text in value["reason"] for value in decisions.find_values(job=str(job_id), pool=self.pool))
        )
