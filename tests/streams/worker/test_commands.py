import socket
import subprocess
from pathlib import Path
from typing import Any

import orjson
import pytest
from click.testing import CliRunner, Result

from policies.contract.values import parse_time
from policies.errors import InvalidEventError
from streams.cli.main import main
from streams.cli.submissions import build_submit_event
from streams.kafka.local import find_free_port
from streams.settings.kafka import KafkaSettings
from tests.live import LOWTIDE, ContractClient, WorkerProcess, build_kafka_environment

NODE = {"type": "node.up", "node": "n", "cpu": 4, "memory": "8Gi"}


def run_command(worker: WorkerProcess | None, *arguments: Any, input_bytes: bytes | None = None) -> Result:
    environment = build_kafka_environment(worker.kafka) | {"LOWTIDE_URL": worker.url} if worker else {}
    return CliRunner().invoke(
        main, list(map(str, arguments)), input=input_bytes, env=environment, catch_exceptions=False
    )


def test_a_job_is_submitted_explained_watched_and_cancelled(
    shared_worker: WorkerProcess, shared_client: ContractClient
) -> None:
    pool = ("--pool", shared_client.pool)
    assert (
        run_command(shared_worker, "submit", input_bytes=orjson.dumps(NODE | {"pool": pool[1]})).output
        == "Sent 1 event.\n"
    )
    shared_worker.wait_for_response(f"/nodes/n?pool={pool[1]}")
    assert '"would": "place"' in run_command(shared_worker, "submit", *pool, "--cpu", 3, "--dry-run", "--json").output
    submit_result = run_command(
        shared_worker, "submit", *pool, "--cpu", 3, "--json", "--", "python", "train.py", "--cpu", "x"
    )
    (job,) = orjson.loads(submit_result.output)["jobs"]
    assert shared_client.wait_for_decision("place", job)["payload"]["command"] == ["python", "train.py", "--cpu", "x"]
    run_command(shared_worker, "submit", *pool, "--job", "a/b", "--cpu", 3)
    shared_client.wait_for_decision("defer", "a/b")
    assert "a/b is waiting" in run_command(shared_worker, "explain", "a/b", *pool).output
    run_command(shared_worker, "cancel", *pool, "a/b")
    watch_output = run_command(shared_worker, "watch", "a/b", *pool, "--json").output
    assert [orjson.loads(line)["type"] for line in watch_output.splitlines()] == ["defer", "end"]


def test_watch_skips_records_that_are_not_decisions(client: ContractClient, kafka: KafkaSettings) -> None:
    end = orjson.dumps({"type": "end", "id": "default-1", "job": "a"})
    client.send_raw_records(client.topics.decisions, b"junk", b"[]", b"{}", end, partition=0)
    watch_output = CliRunner().invoke(
        main, ["watch", "a", "--json"], env=build_kafka_environment(kafka), catch_exceptions=False
    )
    assert (watch_output.stdout_bytes.strip(), watch_output.stderr.count("Skipped")) == (end, 3)


@pytest.mark.parametrize(("deadline", "time"), [("6h", 1_800_021_600), ("90", 1_800_000_090), ("1900000000", 19e8)])
def test_a_deadline_is_a_time_or_a_duration_from_now(deadline: str, time: float) -> None:
    assert parse_time(build_submit_event({"deadline": deadline}, ["true"], 18e8, "x")["deadline"]) == time


def test_deadline_without_a_utc_offset_is_rejected() -> None:
    with pytest.raises(InvalidEventError, match="offset"):
        build_submit_event({"deadline": "2027-01-05T08:00:00"}, ["true"], 18e8, "x")


def test_file_with_one_invalid_line_sends_no_events(tmp_path: Path) -> None:
    (file := tmp_path / "events.jsonl").write_bytes(orjson.dumps(NODE) + b"\n\n" + orjson.dumps(NODE | {"gpus": 1}))
    result = run_command(None, "submit", file, "--broker", f"127.0.0.1:{find_free_port()}")
    assert result.exit_code == 1
    assert "line 3: unknown field `gpus`: did you mean `gpu`? Nothing was sent." in result.output


@pytest.mark.parametrize("command", [("watch",), ("submit", "--cpu", "1"), ("serve", "--port", find_free_port())])
def test_unreachable_broker_prints_a_single_line_error(command: tuple[Any, ...]) -> None:
    address = f"127.0.0.1:{find_free_port()}"
    result = subprocess.run([*LOWTIDE, *map(str, command), "--broker", address], capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.startswith(f"Error: Cannot reach Kafka at {address}")
    assert result.stderr.count("\n") == 1


@pytest.mark.parametrize("command", ["serve", "kafka"])
def test_port_in_use_prints_a_single_line_error(command: str, tmp_path: Path) -> None:
    with socket.create_server(("127.0.0.1", 0)) as server_socket:
        port = str(server_socket.getsockname()[1])
        result = subprocess.run([*LOWTIDE, command, "--port", port], capture_output=True, text=True, cwd=tmp_path)
    assert result.stderr.startswith(f"Error: Cannot listen on port {port}")
    assert result.stderr.count("\n") == 1
