"""`lowtide agent` as a process, on real Kafka."""

import asyncio
import getpass
import shutil
import signal
import subprocess
import time
from contextlib import closing
from pathlib import Path

import pytest

from policies.contract.events import NodeUp
from policies.contract.values import format_time
from streams.client.signing import KEY_VARIABLE
from streams.executors.executor_client import run_with_reconnect
from streams.executors.host.agent import HostAgent
from streams.executors.host.authorization import CommandAuthorizer
from streams.executors.host.command import ProcessSpecBuilder
from streams.executors.host.machine import HostResources
from streams.executors.host.runner import AttemptRunner
from streams.kafka.local import LocalKafka
from streams.kafka.topics import Topics, ensure_topics
from streams.settings.kafka import KafkaSettings
from tests.live import wait_until
from tests.streams.executors.harness import CliLauncher, Json, StartWorker, TopicClient
from tests.streams.executors.host.test_runner import build_shell_place


def start_agent(cli: CliLauncher, *flags: str) -> subprocess.Popen[bytes]:
    return cli.start_command("agent", "--node", "h1", "--interval", 0.3, *flags)


def build_logging_payload(marker: str, next_command: str = "true") -> Json:
    return {"command": f"echo {marker} >> runs; {next_command}", "shell": True}


def build_wait_script(path: str) -> str:
    return f"for _ in $(seq 1200); do [ -e {path} ] && break; sleep 0.1; done"


def test_agent_reports_host_resources_and_skips_earlier_decisions(
    topic_client: TopicClient, cli: CliLauncher, tmp_path: Path
) -> None:
    old_place = topic_client.send_place(
        "old", "h1", payload=build_logging_payload("old"), time=format_time(time.time() - 3600)
    )
    process = start_agent(cli, "--region", "DE", "--label", "rack=r1")
    expected = {
        "cpu": HostResources().cpu,
        "memory": HostResources().memory_bytes,
        "region": "DE",
        "labels": {"rack": "r1"},
    }
    assert topic_client.wait_for_heartbeat("h1").items() >= (expected | {"running": []}).items()
    assert 0 < topic_client.wait_for_record("metric", node="h1")["memory"] < 1
    assert "Another agent is using" in cli.run_command("agent", "--node", "h1").stderr

    topic_client.publish_decision(old_place)  # as a worker may after a crash
    topic_client.send_place("elsewhere", "h2", payload=build_logging_payload("elsewhere"))
    topic_client.send_place("other pool", "h1", pool="other", payload=build_logging_payload("other"))
    shadow = {"v": 1, "shadow": True} | dict.fromkeys(("policy", "settings", "model", "prev", "hash"), "")
    topic_client.send_place("shadow", "h1", audit=shadow, payload=build_logging_payload("shadow"))
    topic_client.send_decision("not.yet.invented", "new")
    topic_client.publish_decision(topic_client.send_place("new", "h1", payload=build_logging_payload("new")))
    topic_client.wait_for_record("job.finished", job="new")
    assert "attempt 1 has already been placed" in topic_client.wait_for_record("job.failed", job="old")["reason"]
    process.terminate()
    assert process.wait(60) == 0
    topic_client.wait_for_record("node.down", node="h1")
    assert (tmp_path / "runs").read_text() == "new\n"


@pytest.mark.slow
def test_killed_agent_recovers_outcomes_and_missed_decisions(
    topic_client: TopicClient, cli: CliLauncher, tmp_path: Path
) -> None:
    process = start_agent(cli)
    topic_client.wait_for_heartbeat("h1")
    long_place = topic_client.send_place(
        "long", "h1", payload=build_logging_payload("long", build_wait_script("end-long"))
    )
    topic_client.send_place(
        "short", "h1", payload=build_logging_payload("short", f"{build_wait_script('end-short')}; exit 9")
    )
    topic_client.wait_for_record("job.started", job="long"), topic_client.wait_for_record("job.started", job="short")
    process.kill()
    process.wait()

    (tmp_path / "end-short").touch()
    topic_client.publish_decision(long_place)
    topic_client.send_place("withdrawn", "h1", payload=build_logging_payload("withdrawn"))
    topic_client.send_place("missed", "h1", payload=build_logging_payload("missed"))
    topic_client.send_stop("withdrawn", "h1")
    start_agent(cli)
    assert topic_client.wait_for_record("job.failed", job="short")["reason"].startswith(
        f"exit status 9; its logs are in {tmp_path}"
    )
    (
        topic_client.wait_for_record("job.stopped", job="withdrawn"),
        topic_client.wait_for_record("job.finished", job="missed"),
    )
    expected_attempts = [{"job": "long", "replica": 0, "cpu": 1, "gpu": 0}]
    wait_until(lambda: topic_client.wait_for_heartbeat("h1")["running"] == expected_attempts)
    topic_client.send_stop("long", "h1")
    topic_client.wait_for_record("job.stopped", job="long")
    assert sorted((tmp_path / "runs").read_text().split()) == ["long", "missed", "short"]


@pytest.mark.slow
def test_forged_and_replayed_commands_fail_on_every_agent(
    topic_client: TopicClient, cli: CliLauncher, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    process = start_agent(cli, "--data-dir", "first")
    topic_client.wait_for_heartbeat("h1")
    signature = topic_client.send_place("signed", "h1", payload=build_logging_payload("signed"))["signature"]
    topic_client.wait_for_record("job.finished", job="signed")
    topic_client.send_place("signed", "h1", attempt=2, payload=build_logging_payload("signed"), signature=signature)
    topic_client.send_place("unsigned", "h1", payload=build_logging_payload("unsigned"), signature="")
    topic_client.send_place("copied", "h1", payload=build_logging_payload("signed"), signature=signature)
    monkeypatch.setenv(KEY_VARIABLE, str(tmp_path / "other-key"))
    topic_client.send_place("untrusted", "h1", payload=build_logging_payload("untrusted"))
    causes = {"signed": "already finished", "unsigned": "lowtide submit", "copied": "not match", "untrusted": "trust"}
    for job, cause in causes.items():
        assert cause in topic_client.wait_for_record("job.failed", job=job, node_fault=False)["reason"]
    topic_client.send_decision("end", "signed", outcome="finished")  # sent sooner, it could cancel the replayed `place`

    (keys_path := tmp_path / ".config/lowtide/authorized_keys").parent.mkdir(parents=True)
    keys_path.touch(0o644)
    keys_path.write_text(f'user="{getpass.getuser()}" {(tmp_path / "other-key.pub").read_text()}')
    topic_client.send_place("admitted", "h1", payload=build_logging_payload("admitted"))
    topic_client.wait_for_record("job.finished", job="admitted")

    process.terminate()
    assert process.wait(60) == 0
    shutil.rmtree(tmp_path / "first")
    start_agent(cli, "--data-dir", "first")
    topic_client.wait_for_heartbeat("h1")
    topic_client.send_place("signed", "h1", attempt=3, payload=build_logging_payload("signed"), signature=signature)
    assert "already ended" in topic_client.wait_for_record("job.failed", job="signed", attempt=3)["reason"]
    assert (tmp_path / "runs").read_text() == "signed\nadmitted\n"


@pytest.mark.slow
def test_a_second_agent_with_the_same_node_name_exits_with_an_error(
    topic_client: TopicClient, cli: CliLauncher, tmp_path: Path
) -> None:
    processes = [start_agent(cli, "--data-dir", name) for name in ("first", "second")]
    exited = wait_until(lambda: next((process for process in processes if process.poll() is not None), None))
    [holder] = [process for process in processes if process is not exited]
    assert exited.returncode == 1
    topic_client.wait_for_heartbeat("h1")
    third_agent = cli.run_command("agent", "--node", "h1", "--data-dir", "third")
    assert (third_agent.returncode, "is running as node h1" in third_agent.stderr) == (1, True)

    holder.send_signal(signal.SIGSTOP)  # its lease expires, as on a suspended host
    start_agent(cli, "--data-dir", "fourth", "--region", "FR")
    topic_client.wait_for_record("node.up", region="FR")
    topic_client.send_place("once", "h1", payload=build_logging_payload("once"))
    topic_client.wait_for_record("job.finished", job="once")
    holder.send_signal(signal.SIGCONT)
    assert holder.wait(60) == 1
    assert (tmp_path / "runs").read_text() == "once\n"
    assert topic_client.find_records("node.down") == []


@pytest.mark.slow
def test_stopped_agent_gets_no_jobs_until_it_restarts(
    start_worker: StartWorker, topic_client: TopicClient, cli: CliLauncher, tmp_path: Path
) -> None:
    worker = start_worker()
    process = start_agent(cli, "--cpu", "4")
    topic_client.send_event(
        {
            "type": "job.submitted",
            "job": "long",
            "cpu": 1,
            "payload": build_logging_payload("long", build_wait_script("end")),
        }
    )
    topic_client.wait_for_record("job.started", job="long")
    process.terminate()
    assert process.wait(60) == 0
    wait_until(lambda: worker.wait_for_response("/nodes/h1")["status"] != "up")
    topic_client.send_event(
        {"type": "job.submitted", "job": "next", "cpu": 1, "payload": build_logging_payload("next")}
    )
    topic_client.wait_for_record("defer", job="next")
    assert topic_client.find_records("place", job="next") == []
    (tmp_path / "end").touch()
    start_agent(cli, "--cpu", "4")
    assert [topic_client.wait_for_record("end", job=job)["outcome"] for job in ("long", "next")] == [
        "finished",
        "finished",
    ]


@pytest.mark.slow
def test_submitted_commands_run_through_a_real_worker(
    start_worker: StartWorker, topic_client: TopicClient, cli: CliLauncher, tmp_path: Path
) -> None:
    start_worker()
    process = start_agent(cli, "--gpu", "2", "--region", "DE")
    (tmp_path / "train.sh").write_text(f'echo "$CUDA_VISIBLE_DEVICES" >> trained; {build_wait_script("end")}')
    submitted = cli.run_command("submit", "--deadline", "6h", "--gpu", 1, "--", "sh", "train.sh")
    assert submitted.returncode == 0, submitted.stderr
    job = topic_client.wait_for_record("job.started")["job"]
    process.kill()
    process.wait()
    (tmp_path / "end").touch()
    start_agent(cli, "--gpu", "2", "--region", "DE")
    assert topic_client.wait_for_record("end", job=job)["outcome"] == "finished"
    [slot] = topic_client.wait_for_record("place", job=job)["slots"]
    assert (tmp_path / "trained").read_text() == f"{slot['gpus'][0]}\n"

    topic_client.send_event(
        {
            "type": "job.submitted",
            "job": "endless",
            "cpu": 1,
            "payload": build_logging_payload("endless", build_wait_script("never")),
        }
    )
    wait_until((tmp_path / "runs").exists)
    topic_client.send_event({"type": "job.cancelled", "job": "endless"})
    assert topic_client.wait_for_record("end", job="endless")["outcome"] == "cancelled"
    assert topic_client.rejected == []


@pytest.mark.slow
def test_flexible_command_is_deferred_to_the_lowest_carbon_hour(
    start_worker: StartWorker, topic_client: TopicClient, cli: CliLauncher, tmp_path: Path
) -> None:
    hour = time.time() // 3600 * 3600
    for hour_offset in range(-48, 12):
        carbon = 50 if hour_offset == 3 else 500
        topic_client.send_event({"type": "grid", "region": "DE", "start": hour + hour_offset * 3600, "carbon": carbon})
    worker = start_worker()
    start_agent(cli, "--region", "DE")
    wait_until(lambda: min((worker.wait_for_response("/grid/DE")["carbon"] or {"p50": [0]})["p50"]) == 50)
    topic_client.send_event(
        {"type": "job.submitted", "job": "urgent", "cpu": 1, "payload": build_logging_payload("urgent")}
    )
    topic_client.wait_for_record("end", job="urgent")
    cli.run_command("submit", "--deadline", "6h", "--runtime", "30m", "--watts", 300, "--", "touch", "trained")
    deferred = topic_client.wait_for_record("defer", code="carbon")
    assert format_time(hour + 3 * 3600) <= deferred["until"] < format_time(hour + 4 * 3600)
    topic_client.wait_for_heartbeat("h1")
    assert not (tmp_path / "trained").exists()
    assert cli.run_command("update", deferred["job"], "--now").returncode == 0
    assert topic_client.wait_for_record("end", job=deferred["job"])["outcome"] == "finished"
    assert (tmp_path / "trained").exists()


@pytest.mark.slow
def test_outcome_is_reported_after_a_broker_outage(tmp_path: Path) -> None:
    with LocalKafka(tmp_path / "kafka") as local:
        kafka = KafkaSettings(broker=local.address, partitions=2)
        asyncio.run(ensure_topics(kafka))
        with closing(TopicClient(kafka, Topics(kafka))) as topic_client, closing(CliLauncher(kafka, tmp_path)) as cli:
            process = start_agent(cli)
            topic_client.wait_for_heartbeat("h1")
            topic_client.send_place(
                "during", "h1", payload=build_logging_payload("during", f"{build_wait_script('end')}; touch ended")
            )
            topic_client.wait_for_record("job.started", job="during")
            local.brokers[0].kill()
            (tmp_path / "end").touch()
            wait_until((tmp_path / "ended").exists)
            local.brokers[0].start()
            topic_client.wait_for_record("job.finished", job="during")
            topic_client.send_place("after", "h1", payload=build_logging_payload("after"))
            topic_client.wait_for_record("job.finished", job="after")
            assert (tmp_path / "runs").read_text() == "during\nafter\n"

            local.brokers[0].kill()
            process.terminate()
            assert process.wait(60) == 0


@pytest.mark.slow
async def test_agent_that_is_stopped_during_startup_skips_decisions_before_its_cursor(
    topic_client: TopicClient, kafka: KafkaSettings, tmp_path: Path
) -> None:
    topic_client.send_place("old", "here", payload=build_logging_payload("old"))
    spec_builder, node = ProcessSpecBuilder(tmp_path, []), NodeUp(time=0, node="here", cpu=1, memory=2**30)
    AttemptRunner(tmp_path / "attempts", "here", spec_builder).start_attempt(build_shell_place("true", job="active"))
    authorizer = CommandAuthorizer(None, tmp_path / "key", tmp_path / "operator_keys")
    agent = HostAgent(node, HostResources(), spec_builder, tmp_path, 1, authorizer, 2**20)
    (stop_event := asyncio.Event()).set()
    await run_with_reconnect(kafka, "default", lambda client: agent.run_session(client, stop_event))
    topic_client.wait_for_record("node.up", node="here", schedulable=False)
    assert list(tmp_path.glob("attempts/old.*")) == []
