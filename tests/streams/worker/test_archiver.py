"""Archived jobs and snapshots, on a real broker and worker."""

import csv
import io
from collections.abc import Callable

import pytest
from confluent_kafka import Consumer, TopicPartition

from streams.kafka.batches import compute_partition
from streams.settings.kafka import KafkaSettings
from streams.worker.policy.job_archive import SEGMENT_JOB_COUNT
from tests.live import ContractClient, WorkerProcess, wait_until
from tests.streams.worker.test_commands import run_command

CONFIG = "[worker]\nsnapshot_bytes = 1\n"
SUBMIT = {"type": "job.submitted", "cpu": 0.01, "user": "ada", "payload": {"command": ["true"]}}

pytestmark = pytest.mark.slow


def get_offset_range(kafka: KafkaSettings, topic: str) -> tuple[int, int]:
    """Return the first and the next offset of the default pool's partition of `topic`."""
    consumer = Consumer({"bootstrap.servers": kafka.broker, "group.id": "unused", "log_level": 0})
    try:
        return consumer.get_watermark_offsets(TopicPartition(topic, compute_partition("default", kafka.partitions)))
    finally:
        consumer.close()


def test_a_worker_without_local_data_serves_archived_jobs(
    kafka: KafkaSettings, client: ContractClient, start_worker: Callable[..., WorkerProcess]
) -> None:
    job_ids = [f"j{index}" for index in range(SEGMENT_JOB_COUNT + 1)]
    worker = start_worker(CONFIG)
    client.send_events({"type": "node.up", "node": "n", "cpu": 64, "memory": "8Gi"})
    client.send_events(*(SUBMIT | {"job": job_id} for job_id in job_ids))
    client.decisions.wait_for_values(len(job_ids), type="place")
    client.send_events(*({"type": "job.finished", "job": job_id} for job_id in job_ids[:-1]))
    client.decisions.wait_for_values(SEGMENT_JOB_COUNT, type="end")
    explanation = worker.wait_for_response("/jobs/j7/explain")
    wait_until(lambda: get_offset_range(kafka, client.topics.digests)[1] > 1)  # its record and commit marker
    wait_until(lambda: get_offset_range(kafka, client.topics.journal)[0] > 0)
    worker.kill()

    worker = start_worker(CONFIG)
    client.send_events(SUBMIT | {"job": "j7"}, SUBMIT | {"job": "j8", "cpu": 2})
    client.send_events(SUBMIT | {"job": "child", "after": ["j9"], "user": "bob"})
    client.wait_for_decision("place", "child")
    assert "j8 is taken" in client.rejected.wait_for_values()[0]["reason"]
    assert worker.wait_for_response("/jobs/j7/explain")["timeline"] == explanation["timeline"]
    page = worker.wait_for_response("/jobs?q=j100&counts=true")
    assert ([job["job"] for job in page["jobs"]], page["counts"]) == (
        ["j100", "j1000"],
        {"finished": 1, "running": 1},
    )
    rows = csv.DictReader(io.StringIO(run_command(worker, "report", "--by", "user,region", "--csv").output))
    assert [(row["user"], row["region"], row["jobs"]) for row in rows] == [
        ("ada", "default", str(len(job_ids))),
        ("bob", "default", "1"),
    ]
    assert "CORE-H" in run_command(worker, "report", "--by", "month,user", "--since", "2020-01").output
    assert worker.get("/report?since=yesterday")[0] == worker.get("/report?by=colour")[0] == 400
    assert len(client.decisions.find_values(type="place", job="j7")) == 1
