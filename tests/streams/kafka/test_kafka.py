import asyncio
import signal
import socket
import subprocess
from pathlib import Path
from typing import Any

import pytest
from aiokafka.admin import NewTopic

from policies.errors import LowtideError, SettingsError
from streams.kafka import jars
from streams.kafka.clients import BrokerError, create_admin_client, open_kafka_client
from streams.kafka.local import LocalKafka, find_free_port
from streams.kafka.topics import Topics, ensure_topics
from streams.settings.kafka import KafkaSettings
from streams.settings.loading import load_settings
from tests.live import LOWTIDE, ContractClient, TopicReader, wait_until


async def create_test_topics(kafka: KafkaSettings, **partitions: int) -> None:
    async with open_kafka_client(create_admin_client(kafka), kafka) as admin:
        await admin.create_topics(
            [NewTopic(getattr(Topics(kafka), name), count, 1) for name, count in partitions.items()]
        )
        while not {getattr(Topics(kafka), name) for name in partitions} <= set(await admin.list_topics()):
            await asyncio.sleep(0.05)


async def test_existing_topics_keep_their_partition_counts(kafka: KafkaSettings) -> None:
    await create_test_topics(kafka, jobs=5, journal=3)
    counts, topics = await ensure_topics(kafka), Topics(kafka)
    assert (counts[topics.jobs], counts[topics.nodes]) == (5, 2)
    assert {counts[name] for name in topics.sharded} == {3}


async def test_mismatched_shard_partition_counts_raise_an_error(kafka: KafkaSettings) -> None:
    await create_test_topics(kafka, events=2, journal=3)
    with pytest.raises(BrokerError, match="same number of partitions"):
        await ensure_topics(kafka)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"kafka.broker": "kafka://host:9092"}, "HOST:PORT"),
        ({"kafka.protocol": "SASL_SSL"}, "needs a"),
        ({"kafka.protocol": "PLAINTEXT", "kafka.tls.ca_file": "ca.pem"}, "takes no"),
    ],
)
def test_invalid_connection_settings_raise_an_error(flags: dict[str, Any], message: str) -> None:
    with pytest.raises(SettingsError, match=message):
        load_settings(flags=flags)


def test_sasl_defaults_to_tls_and_repr_hides_the_password() -> None:
    kafka = load_settings(flags={"kafka.sasl.username": "me", "kafka.sasl.password": "hunter2"}).kafka
    assert kafka.security_protocol == "SASL_SSL"
    assert "hunter2" not in repr(kafka)


def test_jar_with_a_hash_mismatch_is_not_installed(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    (jar := tmp_path / "kafka-clients-4.1.2.jar").write_bytes(b"tampered")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("jgo.build", lambda *_, **__: type("Environment", (), {"all_jars": [jar]}))
    with pytest.raises(LowtideError, match="pinned hash"):
        jars.ensure_kafka_jars()
    assert not list(tmp_path.glob("lowtide/*/*.jar"))


@pytest.mark.slow
def test_local_kafka_persists_data_and_exits_with_its_parent(tmp_path: Path) -> None:
    port = find_free_port()
    kafka = KafkaSettings(broker=f"127.0.0.1:{port}")

    def is_listening() -> bool:
        with socket.socket() as client_socket:
            return client_socket.connect_ex(("127.0.0.1", port)) == 0

    for count, signal_number in enumerate((signal.SIGKILL, signal.SIGINT, signal.SIGTERM), 1):
        with subprocess.Popen(
            [*LOWTIDE, "kafka", "--port", str(port)], cwd=tmp_path, stdout=subprocess.PIPE
        ) as process:
            try:
                assert process.stdout
                assert b"ready" in process.stdout.readline()
                with (
                    pytest.raises(LowtideError, match="Another Kafka"),
                    LocalKafka(tmp_path / "lowtide-data" / "kafka"),
                ):
                    pass
                with ContractClient(kafka) as client:
                    client.send_events({"type": "job.cancelled", "job": "a"})
                jobs = TopicReader(kafka.broker, client.topics.jobs)
                jobs.wait_for_values(count)
                jobs.close()
            finally:
                process.send_signal(signal_number)
            assert process.wait() == (-signal_number if signal_number == signal.SIGKILL else 0)
        assert signal_number == signal.SIGKILL or not is_listening()
        wait_until(lambda: not is_listening())
