"""The current code reads all state that the released version stored, and resumes from it."""

import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import optuna
import pytest
from confluent_kafka import OFFSET_END, TopicPartition
from confluent_kafka.admin import AdminClient

from tests.installation import JOB_SCRIPT, Installation
from tests.live import ROOT, wait_until
from tests.streams.offline.tuning.histories import write_week_workload

RELEASED_COMMIT = "135635e1f7514f9feb24b69328e26358c5186917"
HOUR = 3600
CONFIG = """
[worker]
snapshot_bytes = 1
[forecasts]
checkpoint_every = 1
[audit]
secret = "the-same-before-and-after"
"""
FLEXIBLE_FLAGS = ("--runtime", "1h", "--max-delay", "12h")
WAITING_SUBMIT = {
    "type": "job.submitted",
    "job": "deferred-and-signed",
    "cpu": 1,
    "runtime": "1h",
    "max_delay": "12h",
    "payload": {"command": ["sh", "-c", JOB_SCRIPT, "sh", "0"]},
}
AGENT_FLAGS = ("--region", "DE", "--cpu", 8, "--gpu", 0)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def released_directory() -> Path:
    """Return the directory of the released source and its compiled kernels. It uses this environment's libraries."""
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lowtide" / "released"
    directory = cache_directory / RELEASED_COMMIT
    if not directory.exists():
        if subprocess.run(["git", "cat-file", "-e", RELEASED_COMMIT], cwd=ROOT, capture_output=True).returncode:
            pytest.skip(f"needs the released commit {RELEASED_COMMIT[:7]} in git's history: `git fetch --unshallow`")
        cache_directory.mkdir(parents=True, exist_ok=True)
        extracted = tempfile.mkdtemp(dir=cache_directory)
        archive = subprocess.check_output(["git", "archive", RELEASED_COMMIT], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", extracted], input=archive, check=True)
        os.rename(extracted, directory)
    subprocess.run([sys.executable, "-m", "streams.precompile"], cwd=directory, check=True)
    return directory


def write_load_history(file: Path) -> None:
    rows = (f"web-1,{1_800_000_000 + 60 * minute},{0.4 + 0.1 * math.sin(minute / 9)}" for minute in range(3_000))
    file.write_text("\n".join(["unique_id,ds,cpu", *rows]))


def get_queue_totals(installation: Installation, queue: str) -> dict[str, float]:
    (totals,) = (line for line in installation.wait_for_response("/savings")["queues"] if line["queue"] == queue)
    return {key: totals[key] for key in ("jobs", "energy_kwh", "carbon_kg", "cost", "baseline_carbon_kg")}


def delete_checkpointed_samples(installation: Installation) -> None:
    """Delete the samples topic's records after a checkpoint, so that history can be restored only from checkpoints."""
    checkpoint_count = installation.read_metric("lowtide_history_checkpoints_total")
    wait_until(lambda: installation.read_metric("lowtide_history_checkpoints_total") >= checkpoint_count + 3)
    admin = AdminClient({"bootstrap.servers": installation.broker, "log_level": 0})
    (deletion,) = admin.delete_records([TopicPartition("lowtide.internal.samples", 0, OFFSET_END)]).values()
    deletion.result()


def test_a_running_installation_survives_the_upgrade(released_directory: Path, tmp_path: Path) -> None:
    now = time.time()
    with Installation(tmp_path, CONFIG) as installation:
        installation.source_directory = released_directory
        installation.start_server()
        installation.start_agent("node-1", *AGENT_FLAGS)
        installation.send_events(
            {"type": "grid", "region": "DE", "start": now - HOUR, "duration": "5h", "carbon": 500, "price": 90},
            {"type": "grid", "region": "DE", "start": now + 4 * HOUR, "duration": "20h", "carbon": 90, "price": 40},
            *({"type": "metric", "node": "web-1", "time": now - 60 * age, "cpu": 0.25} for age in range(90)),
        )
        installation.wait_for_response("/nodes/node-1", status="up")
        for job in ("finished", "running", "ends-during-upgrade"):
            installation.submit_job(job, "--queue", job, "--watts", 36_000, blocking=True)
            installation.wait_for_start(job)
        installation.submit_job("failed", exit_code=3)
        installation.submit_job("deferred", *FLEXIBLE_FLAGS)
        installation.send_events(WAITING_SUBMIT)
        write_load_history(tmp_path / "history.csv")
        installation.run_command("train", "history.csv", "--steps", 3, "--out", "model.safetensors")
        installation.run_command("model", "promote", "model.safetensors", "--force")
        installation.finish_job("finished")
        ended_jobs = [installation.wait_for_response(f"/jobs/{state}", state=state) for state in ("finished", "failed")]
        installation.wait_for_response("/jobs/deferred", code="carbon")
        installation.wait_for_response("/forecasts/web-1")
        installation.stop_process("node-1")
        delete_checkpointed_samples(installation)
        released_totals = get_queue_totals(installation, "finished")
        released_models = json.loads(installation.run_command("model", "list", "--json"))["models"]
        (released_chain,) = json.loads(installation.run_command("audit", "verify", "--json"))["pools"]
        installation.stop_process("server")
        installation.finish_job("ends-during-upgrade")

        installation.source_directory = ROOT
        installation.start_server()
        for job in ended_jobs:
            installation.wait_for_response(
                f"/jobs/{job['job']}", **{key: job[key] for key in ("state", "started", "ended")}
            )
        assert min(released_totals.values()) > 0
        assert get_queue_totals(installation, "finished") == pytest.approx(released_totals)
        (row,) = (row for row in installation.wait_for_response("/report")["rows"] if row["queue"] == "finished")
        assert {key: row[key] for key in released_totals} == pytest.approx(released_totals)
        assert row["core_hours"] > 0
        assert installation.wait_for_response("/jobs/deferred", code="carbon")["until"]
        wait_until(lambda: installation.wait_for_response("/jobs/deferred/explain")["plan"]["pieces"])
        assert installation.wait_for_response("/accuracy/web-1")["history"]["values"].count(pytest.approx(0.25)) >= 89
        assert json.loads(installation.run_command("model", "list", "--json"))["models"] == released_models
        (promoted_version,) = (model["version"] for model in released_models if model["source"] == "operator")
        wait_until(lambda: installation.read_metric(f'lowtide_model_info{{version="{promoted_version}"}}'))

        installation.start_agent("node-1", *AGENT_FLAGS)
        installation.wait_for_response("/jobs/ends-during-upgrade", state="finished")
        installation.wait_for_response("/jobs/running", state="running")
        installation.finish_job("running")
        installation.wait_for_response("/jobs/running", state="finished", attempt=1)
        assert get_queue_totals(installation, "running")["energy_kwh"] > released_totals["energy_kwh"]

        # The released client signed nothing. A waiting command runs only if the same event is sent again.
        installation.send_events(WAITING_SUBMIT)
        installation.run_command("update", "deferred", "deferred-and-signed", "--now")
        installation.wait_for_response("/jobs/deferred-and-signed", state="finished")
        assert "sign" in installation.wait_for_response("/jobs/deferred", state="failed")["reason"]
        started_jobs = ("finished", "failed", "running", "ends-during-upgrade", "deferred-and-signed")
        assert installation.count_runs() == dict.fromkeys(started_jobs, 1)
        (chain,) = json.loads(installation.run_command("audit", "verify", "--json", "--head", released_chain["head"]))[
            "pools"
        ]
        assert chain["decisions"] > released_chain["decisions"]
        assert (
            len(installation.run_command("forecast", "history.csv", "--model", "model.safetensors").splitlines()) == 16
        )


def test_released_policy_and_tuning_study_are_readable(released_directory: Path, tmp_path: Path) -> None:
    def count_stored_trials() -> list[int]:
        summaries = optuna.get_all_study_summaries(f"sqlite:///{tmp_path}/lowtide-tuning/searches.db")
        return [summary.n_trials for summary in summaries]

    events = write_week_workload(tmp_path / "events.jsonl")
    tune_arguments = ("tune", events, "--workers", 1, "--vary", "objective.carbon=0..1", "--out", "tuned", "--json")
    with Installation(tmp_path) as installation:
        installation.source_directory = released_directory
        shutil.copy(released_directory / "streams/learning/policy.safetensors", tmp_path)  # as `lowtide learn` wrote it
        installation.run_command(*tune_arguments, "--trials", 2)
        (released_trial_count,) = count_stored_trials()

        installation.source_directory = ROOT
        policy_flags = ("--policy", "learned", "--set", "policy_file=policy.safetensors")
        installation.run_command("simulate", events, *policy_flags, "--out", "decisions.jsonl")
        decisions = (tmp_path / "decisions.jsonl").read_text()
        assert '"code":"carbon"' in decisions
        assert "policy failed" not in decisions
        assert json.loads(installation.run_command(*tune_arguments, "--trials", 3, "--overwrite"))["trials"] == 3
        assert count_stored_trials()[0] >= released_trial_count
