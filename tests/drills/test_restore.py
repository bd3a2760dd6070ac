"""The backup and restore procedure of docs/deployment.md, with a real broker, worker and agents."""

import json
import shutil
import time
from pathlib import Path

import pytest

from tests.installation import Installation

HOUR = 3600
JOB_FLAGS = ("--cpu", 2, "--runtime", "30m")  # a whole node


@pytest.mark.slow
def test_agents_reconcile_state_after_a_restore_without_duplicate_runs(tmp_path: Path) -> None:
    backup_directory, now = tmp_path / "backup", time.time()
    with Installation(tmp_path / "site") as installation:
        installation.start_server()
        for node in ("node-1", "node-2"):
            installation.start_agent(node, "--region", "DE", "--cpu", 2, "--gpu", 0, "--label", f"name={node}")
        installation.send_events(
            {"type": "grid", "region": "DE", "start": now - HOUR, "duration": "5h", "carbon": 500},
            {"type": "grid", "region": "DE", "start": now + 4 * HOUR, "duration": "20h", "carbon": 100},
        )
        for node in ("node-1", "node-2"):
            installation.wait_for_response(f"/nodes/{node}", status="up")
            installation.submit_job(f"running-on-{node}", *JOB_FLAGS, "--selector", f"name={node}", blocking=True)
            installation.wait_for_start(f"running-on-{node}")
        installation.submit_job("queued", *JOB_FLAGS)
        installation.submit_job("deferred", "--cpu", 2, "--runtime", "1h", "--max-delay", "12h", blocking=True)
        installation.wait_for_response("/jobs/deferred", code="carbon")
        installation.stop_process("server")
        shutil.copytree(installation.data_directory, backup_directory)

        # The backup does not contain the following events.
        installation.start_server()
        installation.finish_job("running-on-node-2")
        installation.wait_for_response("/jobs/queued", state="finished")
        installation.run_command("update", "deferred", "--now")
        installation.wait_for_start("deferred")
        installation.finish_job("running-on-node-1")
        installation.submit_job("unknown", *JOB_FLAGS, blocking=True)
        installation.wait_for_start("unknown")
        lost_decisions = installation.read_decisions("running-on-node-1")
        installation.stop_process("server")
        shutil.rmtree(installation.data_directory)
        shutil.copytree(backup_directory, installation.data_directory)

        installation.start_server()
        for job in ("running-on-node-1", "running-on-node-2", "queued"):
            installation.wait_for_response(f"/jobs/{job}", state="finished")
        assert installation.wait_for_response("/jobs/deferred", state="running")["slots"][0]["node"] == "node-2"
        installation.submit_job("new", *JOB_FLAGS)
        installation.wait_for_response("/jobs/new", code="capacity")
        assert "new" not in installation.count_runs()
        installation.finish_job("unknown")
        assert installation.wait_for_response("/jobs/new", state="finished")["slots"][0]["node"] == "node-1"
        installation.finish_job("deferred")
        installation.wait_for_response("/jobs/deferred", state="finished")

        jobs = ("running-on-node-1", "running-on-node-2", "queued", "deferred", "unknown", "new")
        assert installation.count_runs() == dict.fromkeys(jobs, 1)
        decisions, lost_by_id = installation.read_decisions("deferred"), {lost["id"]: lost for lost in lost_decisions}
        assert [decision for decision in decisions if lost_by_id.get(decision["id"], decision) != decision] == []
        assert json.loads(installation.run_command("audit", "verify", "--json"))["ok"]
