"""The ACLs that `lowtide acls` prints are sufficient and minimal for each role."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import pytest
from aiokafka.errors import MessageSizeTooLargeError, TopicAuthorizationFailedError
from msgspec.structs import replace

from streams.cli.doctor.probes import describe_topics
from streams.executors.executor_client import ExecutorClient, run_with_reconnect
from streams.kafka.clients import create_admin_client, create_producer, open_kafka_client
from streams.kafka.topics import Topics, ensure_topics
from streams.settings.kafka import KafkaSettings, TeamSettings
from tests.live import LOWTIDE, TIMEOUT_SECONDS, ContractClient, WorkerProcess, wait_until
from tests.streams.security.secured_broker import PASSWORD, SecuredKafka, build_environment, generate_prefix, invoke_cli

CONFIG = "[worker]\nsnapshot_bytes = 1\n[kafka.teams.ml]\n"
TOKEN, PAYLOAD = "token-7c1e-7c1e-7c1e", "payload-b52d"
PATHS = ["/jobs/theirs", "/jobs/theirs/explain", "/jobs/ml-broken", "/jobs/ml-broken/explain", "/jobs/ml-gilded"]
PATHS += ["/jobs", "/nodes", "/nodes/n", "/queues", "/savings", "/pools", "/forecasts", "/sources", "/metrics"]
# By role, the topics that it may write to and read.
PERMISSIONS = {
    "submitter": ("jobs", "internal.replies logs"),
    "ml": ("jobs-ml", "internal.replies logs"),
    "executor": (
        "jobs nodes metrics internal.clock internal.leases internal.rendezvous logs",
        "decisions internal.leases internal.rendezvous",
    ),
    "collector": ("metrics grid", ""),
    "reader": ("", "decisions forecasts"),
    "operator": ("jobs nodes internal.models", "decisions rejected internal.models internal.replies logs"),
    "nobody": ("", ""),
}


def grant_each_role(secured_kafka: SecuredKafka, directory: Path) -> KafkaSettings:
    admin_settings = secured_kafka.build_admin_settings(generate_prefix(), teams={"ml": TeamSettings()})
    (config := directory / "acls.toml").write_text(CONFIG)
    requests = [(role, "--principal", f"User:{role}") for role in {"worker", *PERMISSIONS} - {"ml", "nobody"}]
    kafka = replace(admin_settings, teams={})
    for request in (*requests, ("submitter", "--team", "ml")):
        secured_kafka.apply_acls(invoke_cli(kafka, "acls", *request, "--config", str(config)).stdout)
    return admin_settings


@pytest.fixture(scope="module")
def granted_settings(secured_kafka: SecuredKafka, tmp_path_factory: pytest.TempPathFactory) -> KafkaSettings:
    admin_settings = grant_each_role(secured_kafka, tmp_path_factory.mktemp("acls"))
    asyncio.run(
        ensure_topics(
            replace(secured_kafka.build_settings("worker", admin_settings.prefix), teams=admin_settings.teams)
        )
    )
    return admin_settings


async def fetch_permissions(kafka: KafkaSettings, names: list[str]) -> list[set[str]]:
    async with open_kafka_client(create_admin_client(kafka), kafka) as admin:
        metadata = await describe_topics(admin, names)
    return [
        {
            name.removeprefix(kafka.prefix)
            for name, topic in metadata.items()
            if operation in topic.authorized_operations
        }
        for operation in ("Write", "Read")
    ]


@pytest.mark.parametrize("user", PERMISSIONS)
async def test_role_has_exactly_its_permissions(
    secured_kafka: SecuredKafka, granted_settings: KafkaSettings, user: str
) -> None:
    permissions = await fetch_permissions(
        secured_kafka.build_settings(user, granted_settings.prefix), list(Topics(granted_settings).build_configs())
    )
    assert permissions == [set(names.split()) for names in PERMISSIONS[user]]


async def test_a_worker_cannot_write_to_the_inputs(
    secured_kafka: SecuredKafka, granted_settings: KafkaSettings
) -> None:
    writable, readable = await fetch_permissions(
        secured_kafka.build_settings("worker", granted_settings.prefix), list(Topics(granted_settings).inputs)
    )
    assert (writable, len(readable)) == (set(), 5)


async def test_an_executor_cannot_forge_a_decision(
    secured_kafka: SecuredKafka, granted_settings: KafkaSettings
) -> None:
    kafka = secured_kafka.build_settings("executor", granted_settings.prefix)
    async with open_kafka_client(create_producer(kafka), kafka) as producer:
        with pytest.raises(TopicAuthorizationFailedError):
            await producer.send_and_wait(Topics(kafka).decisions, b"{}")


async def test_team_topic_overrides_timestamps_and_rejects_oversized_compressed_batches(
    secured_kafka: SecuredKafka, granted_settings: KafkaSettings
) -> None:
    kafka, topic = secured_kafka.build_settings("ml", granted_settings.prefix), Topics(granted_settings).teams["ml"]
    async with open_kafka_client(
        create_producer(kafka, compression_type="gzip", max_request_size=2**25), kafka
    ) as producer:
        assert (await producer.send_and_wait(topic, b"{}", timestamp_ms=1)).timestamp > 1
        with pytest.raises(MessageSizeTooLargeError):
            await producer.send_and_wait(topic, b" " * 9 * 2**20)


async def test_kubernetes_executor_can_commit_offsets(
    secured_kafka: SecuredKafka, granted_settings: KafkaSettings
) -> None:
    async def commit_offsets(client: ExecutorClient) -> None:
        await client.seek_offsets(None)
        await client.commit_offsets({0: 0})
        assert await client.fetch_committed_offsets() == {0: 0}

    await run_with_reconnect(
        secured_kafka.build_settings("executor", granted_settings.prefix),
        "p",
        commit_offsets,
        f"{granted_settings.prefix}kubernetes.p.c",
    )


@pytest.mark.parametrize("role", ["submitter", "executor", "collector", "reader", "operator"])
def test_doctor_passes_for_each_role(secured_kafka: SecuredKafka, granted_settings: KafkaSettings, role: str) -> None:
    result = invoke_cli(secured_kafka.build_settings(role, granted_settings.prefix), "doctor", "--role", role, "--json")
    assert {finding["level"] for finding in json.loads(result.stdout)["findings"]} == {"ok", "skipped"}


@pytest.mark.parametrize(
    ("user", "command"),
    [("ml", "submit --job a"), ("reader", "submit --job a"), ("submitter", "watch"), ("reader", "watch --rejected")],
)
def test_unauthorized_command_reports_the_acl_error(
    secured_kafka: SecuredKafka, granted_settings: KafkaSettings, user: str, command: str
) -> None:
    result = invoke_cli(secured_kafka.build_settings(user, granted_settings.prefix), *command.split())
    assert result.exit_code == 1
    assert "ACLs" in result.stderr or "that we may read" in result.stderr


def test_connectors_add_only_the_permissions_that_they_use(tmp_path: Path) -> None:
    def get_granted_topics(text: str, operation: str) -> set[str]:
        (config := tmp_path / "lowtide.toml").write_text(text)
        grants = json.loads(invoke_cli(KafkaSettings(), "acls", "worker", "--json", "--config", str(config)).stdout)
        return {name for grant in grants["grants"] if operation in grant["operations"] for name in grant["names"]}

    text = '[connectors]\nmetric_topics = ["own"]\ngrid.GB.carbon = "neso"\ninfluxdb.url = "http://influx.invalid"'
    assert get_granted_topics(text, "Write") - get_granted_topics("", "Write") == {"lowtide.grid", "lowtide.metrics"}
    added = {"own", "lowtide.decisions", "lowtide.forecasts", "lowtide.influxdb"}
    assert get_granted_topics(text, "Read") - get_granted_topics("", "Read") == added


def test_jobs_run_end_to_end_under_the_acls_without_leaking_secrets(
    secured_kafka: SecuredKafka, tmp_path: Path
) -> None:
    admin_settings = grant_each_role(secured_kafka, tmp_path)
    settings_by_user = {
        user: secured_kafka.build_settings(user, admin_settings.prefix) for user in ("worker", *PERMISSIONS)
    }
    settings_by_user["ml"] = replace(settings_by_user["ml"], team="ml")
    variables = build_environment(settings_by_user["worker"]) | {"LOWTIDE_WORKER_TOKEN": TOKEN}
    workers = [WorkerProcess(settings_by_user["worker"], tmp_path / name, CONFIG, variables) for name in "ab"]
    command = [*LOWTIDE, "agent", "--node", "n", "--data-dir", str(tmp_path / "agent")]
    with (tmp_path / "agent.log").open("wb") as log:
        agent = subprocess.Popen(
            command, env=os.environ | build_environment(settings_by_user["executor"]), stdout=log, stderr=log
        )
    try:
        wait_until(lambda: all(len(worker.wait_for_response("/readyz")["shards"]) == 1 for worker in workers))
        with ContractClient(admin_settings) as client:
            submit_job(settings_by_user["submitter"], "--job", "theirs", "--cpu", "1000", "--", "echo", PAYLOAD)
            client.wait_for_decision("defer", "theirs")
            submit_job(settings_by_user["ml"], input='{"type":"job.cancelled","job":"theirs"}')
            result = invoke_cli(settings_by_user["ml"], "submit", "--job", "nightly")
            assert (result.exit_code, "must begin with `ml-`" in result.stderr) == (1, True)
            assert (
                invoke_cli(
                    settings_by_user["ml"], "submit", "--job", "ml-gilded", "--tier", "gold", "--", PAYLOAD
                ).exit_code
                == 1
            )
            submit_job(settings_by_user["ml"], "--job", "ml-broken", "--name", "x", "--cpu", "0.1", "--", PAYLOAD)
            submit_job(
                settings_by_user["ml"], "--job", "ml-ours", "--cpu", "0.1", "--", sys.executable, "-c", f"'{PAYLOAD}'"
            )
            assert "not gold" in client.wait_for_decision("reject", "ml-gilded")["reason"]
            assert [client.wait_for_decision("end", job)["outcome"] for job in ("ml-ours", "ml-broken")] == [
                "finished",
                "failed",
            ]
            assert "not in queue ml" in str(
                client.rejected.wait_for_values(2, topic=Topics(admin_settings).teams["ml"])
            )
        assert " end " in invoke_cli(settings_by_user["reader"], "watch", "ml-ours").stdout
        assert (
            invoke_cli(settings_by_user["worker"], "doctor", "--config", str(workers[0].config_file)).stdout.count(
                "ok "
            )
            == 5
        )
        for worker in workers:
            responses = [wait_for_response(worker, path) for path in PATHS]
            assert responses[0]["state"] == "waiting"
            assert worker.get("/readyz")[1]["degraded"] == []
            assert {worker.get(path)[0] for path in PATHS} == {401}
            output = str(responses) + worker.log_file.read_text() + (tmp_path / "agent.log").read_text()
            assert [secret for secret in (PAYLOAD, PASSWORD, TOKEN) if secret in output] == []
    finally:
        agent.terminate()
        for worker in workers:
            worker.kill()
        agent.wait(TIMEOUT_SECONDS)


def submit_job(kafka: KafkaSettings, *arguments: str, **options: Any) -> None:
    result = invoke_cli(kafka, "submit", *arguments, **options)
    assert result.exit_code == 0, result.output


def wait_for_response(worker: WorkerProcess, path: str) -> Any:
    def get_body() -> Any:
        status, body = worker.get(path, Authorization=f"Bearer {TOKEN}")
        return status == 200 and body

    return wait_until(get_body)
