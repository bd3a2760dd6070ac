import csv
import io
import os
import subprocess
import sys
import time

import orjson
import pytest

from streams.settings.kafka import KafkaSettings
from tests.live import ContractClient, WorkerProcess, build_kafka_environment
from tests.streams.worker.test_commands import run_command


def test_a_finished_job_is_reported_as_a_table_as_csv_and_as_json(
    shared_worker: WorkerProcess, shared_client: ContractClient
) -> None:
    pool = ("--pool", shared_client.pool)
    shared_client.send_events(
        {"type": "node.up", "node": "report", "cpu": 4, "memory": "8Gi"},
        {"type": "job.submitted", "job": "j", "cpu": 1, "watts": 1e6, "queue": "=1+1"},
    )
    shared_client.wait_for_decision("place", "j")
    shared_client.send_events({"type": "job.finished", "job": "j"})
    shared_client.wait_for_decision("end", "j")
    total = orjson.loads(run_command(shared_worker, "report", *pool, "--json").output)
    [row] = csv.DictReader(io.StringIO(run_command(shared_worker, "report", *pool, "--csv").output))
    assert (row["queue"], row["power"], total["jobs"]) == ("'=1+1", "stated", 1)
    assert float(row["energy_kwh"]) == pytest.approx(total["energy_kwh"], abs=1e-8)
    assert total["energy_kwh"] > 0
    text = run_command(shared_worker, "report", *pool, "--job", "j").output
    assert text.startswith("JOB")
    assert "had no usable carbon value" in text


def test_missed_deadline_is_shown_by_every_command(shared_worker: WorkerProcess, shared_client: ContractClient) -> None:
    pool = ("--pool", shared_client.pool)
    shared_client.send_events(
        {"type": "node.up", "node": "late", "cpu": 4, "memory": "8Gi"},
        {"type": "job.submitted", "job": "j", "cpu": 1, "deadline": time.time() - 2 * 3600},
    )
    shared_client.wait_for_decision("place", "j")
    shared_client.send_events({"type": "job.finished", "job": "j"})
    shared_client.wait_for_decision("end", "j")
    assert "end late" in run_command(shared_worker, "watch", "j", *pool).output
    assert "finished (2 h late)" in run_command(shared_worker, "jobs", *pool).output
    assert "j has finished, 2 h late." in run_command(shared_worker, "explain", "j", *pool).output
    assert "Late: 1 of the jobs" in run_command(shared_worker, "report", *pool).output


@pytest.mark.slow
def test_watch_follows_a_reused_id_past_its_earlier_rejection(client: ContractClient, kafka: KafkaSettings) -> None:
    kinds = ("reject", "place", "end")
    decisions = [orjson.dumps({"type": kind, "id": f"default-{kind}", "job": "a"}) for kind in kinds]
    client.send_raw_records(client.topics.decisions, *decisions[:2], partition=0)
    with subprocess.Popen(
        [sys.executable, "-m", "streams.cli", "watch", "a", "--json"],
        env=os.environ | build_kafka_environment(kafka),
        stdout=subprocess.PIPE,
    ) as watch:
        lines = [watch.stdout.readline(), watch.stdout.readline()]
        client.send_raw_records(client.topics.decisions, decisions[2], partition=0)
        lines += watch.stdout.readlines()
    assert [line.strip() for line in lines] == decisions
