"""TLS, mutual TLS and SASL on the real broker."""

import asyncio
from pathlib import Path
from typing import Any

import pytest
from msgspec.structs import replace

from policies.errors import LowtideError, SettingsError
from streams.kafka.clients import create_admin_client, open_kafka_client
from streams.kafka.topics import ensure_topics
from streams.settings.kafka import KafkaSettings, SaslSettings, TlsSettings
from tests.live import ContractClient, WorkerProcess
from tests.streams.security.secured_broker import PASSWORD, SecuredKafka, build_environment, generate_prefix, invoke_cli

LOGINS = [
    ("TLS", None),
    ("MUTUAL", None),
    ("SASL", "PLAIN"),
    ("SASL", "SCRAM-SHA-256"),
    ("SASL", "SCRAM-SHA-512"),
    ("CLEAR", "SCRAM-SHA-256"),
]


@pytest.fixture(scope="module")
def prefix(secured_kafka: SecuredKafka) -> str:
    admin_settings = secured_kafka.build_admin_settings(generate_prefix())
    asyncio.run(ensure_topics(admin_settings))
    secured_kafka.apply_acls(invoke_cli(admin_settings, "acls", "operator", "--principal", "User:worker").stdout)
    return admin_settings.prefix


@pytest.mark.parametrize(("listener", "mechanism"), LOGINS)
def test_commands_log_in(secured_kafka, prefix, listener, mechanism, monkeypatch):
    monkeypatch.setattr("streams.client.queries.REPLY_TIMEOUT_SECONDS", 1.0)  # no worker runs, so no reply comes
    result = invoke_cli(secured_kafka.build_settings("worker", prefix, listener, mechanism), "submit", "--job", "a")
    assert (result.exit_code, result.output[:11]) == (0, "Submitted a")


@pytest.mark.parametrize(("listener", "mechanism"), LOGINS)
def test_a_worker_logs_in(secured_kafka: SecuredKafka, tmp_path: Path, listener: str, mechanism: str | None) -> None:
    """Serving a forecast requires both Faust's own consumer and its producer to have authenticated."""
    kafka = secured_kafka.build_settings("worker", generate_prefix(), listener, mechanism)
    secured_kafka.apply_acls(invoke_cli(kafka, "acls", "worker", "--principal", "User:worker").stdout)
    worker = WorkerProcess(kafka, tmp_path, environment=build_environment(kafka))
    try:
        worker.wait_until_ready()
        with ContractClient(secured_kafka.build_admin_settings(kafka.prefix)) as client:
            client.send_events({"type": "node.up", "node": "n", "cpu": 4, "memory": "1Gi"})
            client.send_events(
                {"type": "metric", "node": "n", "cpu": 0.5}, {"type": "job.submitted", "job": "a", "cpu": 1}
            )
            assert client.wait_for_decision("place", "a")["slots"][0]["node"] == "n"
        assert worker.wait_for_response("/forecasts/n")["node"] == "n"
        assert worker.get("/readyz")[1]["degraded"] == []
    finally:
        worker.kill()
    assert PASSWORD not in worker.log_file.read_text()


async def get_connection_error(kafka: KafkaSettings) -> str:
    with pytest.raises(LowtideError) as raised:
        async with open_kafka_client(create_admin_client(kafka), kafka):
            pass
    assert PASSWORD not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize("mechanism", ["PLAIN", "SCRAM-SHA-512"])
async def test_a_wrong_password_is_reported(secured_kafka: SecuredKafka, mechanism: Any) -> None:
    sasl = SaslSettings(mechanism=mechanism, username="worker", password=f"{PASSWORD}!")
    assert "refuses the login" in await get_connection_error(
        replace(secured_kafka.build_settings("worker", ""), sasl=sasl)
    )


async def test_a_mechanism_that_is_not_offered_is_reported(secured_kafka: SecuredKafka) -> None:
    assert "does not offer SCRAM-SHA-512" in await get_connection_error(
        secured_kafka.build_settings("worker", "", "CLEAR", "SCRAM-SHA-512")
    )


async def test_broker_certificate_must_match_the_ca_and_host_name(secured_kafka: SecuredKafka) -> None:
    kafka = secured_kafka.build_settings("worker", "", "TLS")
    assert "not trusted" in await get_connection_error(
        replace(kafka, tls=TlsSettings(ca_file=secured_kafka.get_path("stranger.crt")))
    )
    assert "not trusted" in await get_connection_error(replace(kafka, tls=None))
    assert "mismatch" in await get_connection_error(replace(kafka, broker=f"localhost:{secured_kafka.ports['TLS']}"))


async def test_mutual_tls_needs_a_certificate_from_the_authority(secured_kafka: SecuredKafka) -> None:
    kafka, authority = secured_kafka.build_settings("worker", "", "MUTUAL"), secured_kafka.get_path("ca.crt")
    untrusted_tls = TlsSettings(
        ca_file=authority,
        cert_file=secured_kafka.get_path("stranger.crt"),
        key_file=secured_kafka.get_path("stranger.key"),
    )
    for tls in (TlsSettings(ca_file=authority), untrusted_tls):
        assert "kafka.tls.cert_file" in await get_connection_error(replace(kafka, tls=tls))


@pytest.mark.parametrize(
    ("client_listener", "listener"), [("CLEAR", "SASL"), ("TLS", "SASL"), ("SASL", "TLS"), ("TLS", "CLEAR")]
)
async def test_the_wrong_protocol_is_reported(secured_kafka: SecuredKafka, client_listener: str, listener: str) -> None:
    kafka = replace(
        secured_kafka.build_settings("worker", "", client_listener),
        broker=secured_kafka.build_settings("worker", "", listener).broker,
    )
    assert "check `kafka.protocol`" in await get_connection_error(kafka)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key_password": "wrong"}, "which `key_password` opens"),
        ({"key_password": None}, "which `key_password` opens"),
        ({"ca_file": __file__}, "PEM file of certificates"),
        ({"cert_file": "absent.crt"}, "absent.crt for TLS to Kafka: No such file"),
    ],
)
async def test_an_unusable_file_is_reported(secured_kafka: SecuredKafka, change: dict[str, Any], message: str) -> None:
    kafka = secured_kafka.build_settings("worker", "", "MUTUAL")
    with pytest.raises(SettingsError, match=message):
        create_admin_client(replace(kafka, tls=replace(kafka.tls, **change)))


async def test_a_renewed_file_is_read_for_the_next_client(secured_kafka: SecuredKafka, tmp_path: Path) -> None:
    authority = tmp_path / "ca.crt"
    kafka = replace(secured_kafka.build_settings("worker", "", "TLS"), tls=TlsSettings(ca_file=str(authority)))
    authority.write_text(Path(secured_kafka.get_path("stranger.crt")).read_text())
    assert "not trusted" in await get_connection_error(kafka)
    authority.write_text(Path(secured_kafka.get_path("ca.crt")).read_text())
    async with open_kafka_client(create_admin_client(kafka), kafka) as admin:
        assert (await admin.describe_cluster())["brokers"]
