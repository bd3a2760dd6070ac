"""Validation of job ids and pool names, for a client that can reach only Kafka."""

import orjson
import pytest
from click.testing import CliRunner, Result

from policies.contract.decisions import End
from streams.cli.main import main
from streams.client import Client, DuplicateJobIdError, queries
from streams.kafka.local import find_free_port
from tests.live import TIMEOUT_SECONDS, build_kafka_environment

NODE = {"type": "node.up", "node": "n", "cpu": 4, "memory": "8Gi"}


@pytest.fixture(autouse=True)
def shorten_arrival_wait(monkeypatch):
    monkeypatch.setattr(queries, "ARRIVAL_TIMEOUT_SECONDS", 0.1)


@pytest.fixture
def connect_client(monkeypatch):
    def set_variables(kafka, pool="default"):
        for name, value in (build_kafka_environment(kafka) | {"LOWTIDE_URL": f"127.0.0.1:{find_free_port()}"}).items():
            monkeypatch.setenv(name, value)
        return Client(pool=pool)

    return set_variables


def run_command(*arguments: object) -> Result:
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def finish_job(client, job):
    client.wait_for_decision("place", job)
    client.send_events({"type": "job.finished", "job": job})
    client.wait_for_decision("end", job)


def test_conflicting_job_id_is_an_error_and_an_identical_resubmit_is_not(connect_client, shared_worker, shared_client):
    shared_client.send_events(NODE)
    fields = {"job": "ok1", "memory": "1Gi", "runtime": "1h", "payload": {"command": ["true"]}}
    with connect_client(shared_worker.kafka, shared_client.pool) as client:
        client.submit(**fields)
        client.submit(**fields)
        finish_job(shared_client, "ok1")
        assert client.wait(client.submit(**fields), TIMEOUT_SECONDS).outcome == "finished"
        with pytest.raises(DuplicateJobIdError, match=r"ok1 \(finished\)"):
            client.submit(**fields | {"payload": {"command": ["false"]}})
        client.send({"type": "job.submitted", "job": "ok1", "cpu": 2})
        with pytest.raises(DuplicateJobIdError):
            client.wait("ok1", TIMEOUT_SECONDS)
    result = run_command("submit", "--pool", shared_client.pool, "--job", "ok1", "--", "false")
    assert (result.exit_code, result.stdout, "taken by another submit" in result.stderr) == (1, "", True)


def test_wait_follows_the_corrected_submit_and_not_the_invalid_one(connect_client, shared_worker, shared_client):
    shared_client.send_events(NODE, {"type": "job.submitted", "job": "a", "cpu": -1})
    shared_client.wait_for_decision("reject", "a")
    with connect_client(shared_worker.kafka, shared_client.pool) as client:
        client.submit(job="a")
        finish_job(shared_client, "a")
        assert isinstance(client.wait("a", TIMEOUT_SECONDS), End)
    with connect_client(shared_worker.kafka, shared_client.pool) as other_client:
        assert isinstance(other_client.wait("a", TIMEOUT_SECONDS), End)


@pytest.mark.parametrize("arguments", [("submit", "--cpu", 1), ("switch", "placing", "off"), ("update", "a", "--now")])
def test_a_misspelt_pool_is_an_error_and_is_not_created(connect_client, shared_worker, arguments):
    connect_client(shared_worker.kafka).close()
    result = run_command(*arguments, "--pool", "defalt")
    assert (result.exit_code, "Pool defalt" in result.stderr) == (1, True)
    assert "defalt" not in str(shared_worker.wait_for_response("/pools"))


def test_a_cancel_of_an_unknown_id_fails_and_does_not_cancel_a_later_job(connect_client, shared_worker, shared_client):
    connect_client(shared_worker.kafka).close()
    pool = ("--pool", shared_client.pool)
    assert run_command("submit", *pool, "--new-pool", "--job", "sw-1").exit_code == 0
    result = run_command("cancel", *pool, "--json", "sw-*", "sw-1", "sw-2")
    assert (result.exit_code, "not patterns" in result.stderr) == (1, True)
    assert [job["was"] for job in orjson.loads(result.stdout)["jobs"]] == ["unknown", "waiting", "unknown"]
    assert shared_client.wait_for_decision("end", "sw-1")["outcome"] == "cancelled"
    assert "sw-1 is cancelled" in run_command("update", *pool, "sw-1", "--now").stderr
    assert run_command("submit", *pool, "--job", "sw-2").exit_code == 0
    shared_client.wait_for_decision("defer", "sw-2")


@pytest.mark.slow
def test_with_no_worker_events_are_sent_with_a_warning_and_wait_returns_no_earlier_result(
    connect_client, kafka, client, caplog
):
    end = {"type": "end", "id": "default-1", "pool": "default", "job": "a", "outcome": "finished", "reason": ""}
    client.send_raw_records(client.topics.decisions, orjson.dumps(end))
    with connect_client(kafka) as lowtide:
        job = lowtide.submit(job="a")
        assert "No worker replied" in caplog.text
        with pytest.raises(TimeoutError):
            lowtide.wait(job, timeout=2)
    result = run_command("submit", "--job", "b")
    assert (result.exit_code, "not checked" in result.stderr) == (0, True)
    assert run_command("cancel", "sw-*").exit_code == 1
