"""The bridge as a process, between real Slurm and a real worker."""

import asyncio
import json
import os
import subprocess
import time
from pathlib import Path

import pytest

from policies.contract.values import HOUR, format_time
from streams.executors.slurm.cluster import LiveCluster
from streams.executors.slurm.commands import SlurmClient
from streams.executors.slurm.jobs import SlurmJob
from streams.executors.slurm.state import FORMAT_VERSION, BridgeState
from streams.kafka.local import find_free_port
from streams.settings.kafka import KafkaSettings
from tests.live import LOWTIDE, wait_until
from tests.streams.executors.harness import CliLauncher
from tests.streams.executors.slurm.cluster import DEFAULT_NODES, SlurmCluster
from tests.streams.executors.slurm.site import (
    DEFERRED_SECONDS,
    SlurmSite,
    hide_ended_jobs,
    list_carbon_values,
    wait_for_pool,
)

pytestmark = pytest.mark.slow


def test_only_jobs_that_opted_in_are_deferred_and_release_restores_them(site: SlurmSite):
    cluster, hostile_text = site.cluster, os.fsdecode(b'"; touch x | $(touch x)\n\xff')
    (site.cli.directory / "lowtide.toml").write_text('[slurm]\npartitions = { green = "12h" }\n')
    blocker = cluster.submit_job("--time=15", "--nodelist=node3", "--exclusive", script="sleep 900")
    cluster.wait_for_state(blocker, "RUNNING")
    by_partition = cluster.submit_job("--time=30", "--partition=green", "--nodelist=node3")
    own_time, slurm_deadline = int(time.time()) + HOUR, int(time.time()) + 9 * HOUR
    own_begin = site.submit_flexible_job(f"--begin=uts{own_time}")
    plain = site.submit_flexible_job("--gres=gpu:1", f"--job-name={hostile_text}")
    array, heterogeneous = site.submit_flexible_job("--array=1-5:2"), site.submit_flexible_job(":", "--gres=gpu:1")
    with_deadline = site.submit_flexible_job(f"--deadline=uts{slurm_deadline}")
    invalid = cluster.submit_job("--time=30", "--comment=lowtide:max_dealy=12h")
    bridge = site.start_bridge()

    tasks, components = [f"{array}_{index}" for index in (1, 3, 5)], [f"{heterogeneous}+{index}" for index in (0, 1)]
    deferred = [plain, by_partition, *tasks, *components]
    wait_until(lambda: all(0 <= each - site.cleanest_time < HOUR for each in site.wait_until_deferred(*deferred)))
    assert len(set(site.wait_until_deferred(*components))) == 1
    assert site.wait_until_deferred(with_deadline)[0] < slurm_deadline - 4 * HOUR
    assert "Deferred for lower carbon" in cluster.read_field(plain, "admin_comment")
    assert cluster.read_field(own_begin, "admin_comment") == "lowtide:begin=user"
    assert cluster.read_field(plain, "Comment") == "lowtide:max_delay=12h"
    for job_id in (plain, array):
        explanation = site.cli.run_command("explain", job_id, "--pool", site.pool, "--url", site.worker.url)
        assert "gCO2e/kWh" in explanation.stdout, explanation
    site.wait_for_reason(invalid, "max_dealy")
    assert site.wait_for_decision("end", invalid)["outcome"] == "finished"
    site.wait_for_reason(own_begin, "Its begin time was set in Slurm")
    assert not [*site.cli.directory.glob("x"), *cluster.directory.glob("x")]

    result = site.cli.run_command("slurm", "release", "--json")
    assert (result.returncode, len(json.loads(result.stdout)["released"])) == (0, len(deferred) + 1)
    cluster.run_command("scancel", blocker)
    for job_id in (plain, by_partition, with_deadline, *tasks, heterogeneous, components[1]):
        assert site.wait_for_decision("end", job_id)["outcome"] == "finished"
    assert site.wait_for_decision("end", blocker)["outcome"] == "cancelled"
    assert cluster.read_begin_times() == {str(own_begin): own_time}
    bridge.terminate()
    assert bridge.wait() == 0
    assert not [record for record in site.client.rejected.find_values() if site.pool in str(record)]


def test_edits_dependencies_requeues_and_cancels_are_followed(site: SlurmSite):
    cluster = site.cluster
    parent = cluster.submit_job("--time=15", "--nodes=2", "--account=physics", script="sleep 900")
    child = site.submit_flexible_job(f"--dependency=afterany:{parent}")
    overridden, shortened, opted_out, cancelled = (site.submit_flexible_job() for _ in range(4))
    failing = cluster.submit_job(script="exit 3")
    site.start_bridge()
    site.wait_until_deferred(overridden, shortened, opted_out, cancelled)
    wait_until(lambda: cluster.read_begin_times()[str(child)] > time.time() + 600)  # longer than the first delay
    assert site.wait_for_decision("end", failing)["exit_code"] == 3

    site.wait_for_poll()
    own_time = int(time.time()) + 20 * HOUR
    cluster.run_command("scontrol", "update", f"job={overridden}", f"StartTime=uts{own_time}")
    cluster.run_command("scontrol", "update", f"job={shortened}", "Comment=lowtide:max_delay=3h")
    cluster.run_command("scontrol", "update", f"job={opted_out}", "Comment=urgent")
    cluster.run_command("scancel", cancelled)
    assert site.wait_for_decision("end", opted_out)["outcome"] == "finished"
    assert site.wait_for_decision("end", cancelled)["outcome"] == "cancelled"
    wait_until(lambda: site.wait_until_deferred(shortened)[0] < time.time() + 3 * HOUR)

    assert len(site.wait_for_decision("place", parent)["slots"]) == 2
    cluster.run_command("scontrol", "requeue", parent)
    site.wait_for_reason(parent, "its begin time has not come")  # Slurm delays a requeued job by two minutes
    cluster.run_command("scancel", parent)
    assert site.wait_for_decision("end", parent)["outcome"] == "cancelled"
    site.wait_until_deferred(child)
    assert cluster.read_begin_times()[str(overridden)] == own_time
    assert "physics" in site.cli.run_command("report", "--pool", site.pool, "--url", site.worker.url).stdout


def test_observe_mode_plans_deferrals_and_changes_nothing(site: SlurmSite):
    job_id = site.submit_flexible_job()
    begin_times = site.cluster.read_begin_times()
    site.start_bridge("--mode", "observe")
    site.wait_for_decision("defer", job_id, code="carbon")
    site.wait_for_poll()
    assert site.cluster.read_begin_times()[str(job_id)] == begin_times[str(job_id)]
    assert site.cluster.read_field(job_id, "admin_comment") == f"lowtide:begin={begin_times[str(job_id)]}"


def test_an_operator_defers_and_releases_the_jobs_of_other_users(site: SlurmSite):
    if os.getuid():
        pytest.skip("only root can change user")
    site.cluster.add_user("nobody", "physics", "adminlevel=operator")
    # The capability gives access to the test's files. Slurm sees only the user id.
    as_operator = "setpriv", "--reuid=65534", "--inh-caps=+dac_override", "--ambient-caps=+dac_override"
    job_id, options = site.submit_flexible_job(), {"env": site.cli.env, "cwd": site.cli.directory}
    with subprocess.Popen([*as_operator, *LOWTIDE, *map(str, site.list_bridge_arguments())], **options) as bridge:
        try:
            site.wait_until_deferred(job_id)
        finally:
            bridge.kill()
    assert "Deferred" not in site.cluster.read_field(job_id, "admin_comment")
    subprocess.run([*as_operator, *LOWTIDE, "slurm", "release"], check=True, **options)
    site.cluster.wait_for_state(job_id, "COMPLETED")


def test_a_job_that_ended_during_an_outage_is_read_from_accounting(
    cluster: SlurmCluster, monkeypatch: pytest.MonkeyPatch
):
    class ClientAfterPurge(SlurmClient):
        async def fetch_jobs(self) -> list[SlurmJob]:
            return []

    monkeypatch.setenv("SLURM_CONF", str(cluster.config_path))
    state, client = BridgeState(FORMAT_VERSION, poll_time=time.time() - HOUR), ClientAfterPurge()
    job_id = cluster.submit_job("--account=physics", "--gres=gpu:2", "--job-name=a|b\nc", script="exit 7")
    view, nodes = LiveCluster(client, asyncio.run(client.fetch_config()), state), asyncio.run(client.fetch_nodes())

    def find_job() -> SlurmJob | None:
        return next((job for job in asyncio.run(view.fetch_jobs(time.time(), nodes)) if job.id == str(job_id)), None)

    job = wait_until(find_job)
    assert (job.state, job.exit_code, job.account, job.resources.gpu) == ("FAILED", 7, "physics", 2)


def test_one_command_runs_kafka_a_worker_and_the_bridge(cluster: SlurmCluster, tmp_path: Path):
    cli, port = CliLauncher(KafkaSettings(), tmp_path), find_free_port()
    kafka_port = next(other for other in iter(find_free_port, None) if other != port)
    cli.env = {name: text for name, text in cli.env.items() if not name.startswith("LOWTIDE_KAFKA")}
    cli.env |= {"SLURM_CONF": str(cluster.config_path), "HOME": os.environ["HOME"], "XDG_STATE_HOME": str(tmp_path)}
    cli.env |= {name: text for name, text in os.environ.items() if name == "XDG_CACHE_HOME"}  # for Kafka's jars
    hide_ended_jobs(cluster, Path(cli.env.setdefault("LOWTIDE_SLURM_STATE_DIR", str(tmp_path / "state"))))
    rows = (f"{format_time(start)},{carbon}" for start, carbon in list_carbon_values(int(time.time()) // HOUR * HOUR))
    (tmp_path / "carbon.csv").write_text("\n".join(["time,carbon (gCO2eq/kWh)", *rows]))
    settings = '[connectors.grid]\nDE = { carbon = "csv:carbon.csv" }\n[slurm]\npoll_interval = 1\n'
    (tmp_path / "lowtide.toml").write_text(f"{settings}[kafka]\npartitions = 1\n")
    try:
        process = cli.start_command("slurm", "--region", "DE", "--port", port, "--kafka-port", kafka_port)
        wait_for_pool(f"http://127.0.0.1:{port}", "default", "DE", len(DEFAULT_NODES))
        job_id = cluster.submit_job("--time=30", "--comment=lowtide:max_delay=12h", "--hold")
        wait_until(lambda: cluster.read_begin_times()[str(job_id)] > time.time() + 600)
        cluster.run_command("scontrol", "release", job_id)
        wait_until(lambda: cluster.read_begin_times()[str(job_id)] > time.time() + DEFERRED_SECONDS)

        report = json.loads(cli.run_command("doctor", "--broker", f"127.0.0.1:{kafka_port}", "--json").stdout)
        assert [finding["level"] for finding in report["findings"] if finding["check"] == "slurm"] == ["ok"] * 4
        assert "already uses" in cli.run_command("slurm", "--region", "DE").stderr
        process.terminate()
        assert process.wait() == 0
    finally:
        cli.close()
