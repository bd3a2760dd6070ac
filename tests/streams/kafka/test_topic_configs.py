"""Topic creation and durability settings on clusters with unsafe defaults or a restrictive topic policy."""

import asyncio
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource
from msgspec.structs import replace

from streams.kafka import local
from streams.kafka.clients import BrokerError
from streams.kafka.jars import build_java_command
from streams.kafka.local import LocalKafka
from streams.kafka.topics import Topics, ensure_topics, prepare_worker_topics
from streams.settings.kafka import KafkaSettings, TeamSettings
from tests.live import wait_until

UNCLEAN_ELECTION = "unclean.leader.election.enable"
MANAGED_SERVICE_POLICY = """
import java.util.Map;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.server.policy.*;

public class ManagedPolicy implements CreateTopicPolicy, AlterConfigPolicy {
    public void validate(AlterConfigPolicy.RequestMetadata request) {
        boolean isNewTopic = request.configs().containsKey("cleanup.policy");
        if (!isNewTopic && "false".equals(request.configs().get("unclean.leader.election.enable")))
            throw new PolicyViolationException("Ask the platform team.");
    }
    public void validate(CreateTopicPolicy.RequestMetadata request) {
        Map<String, String> configs = request.configs();
        if (request.topic().startsWith("quota."))
            throw new PolicyViolationException("You may not create more than 7 new partitions.");
        if (Long.parseLong(configs.getOrDefault("segment.ms", "604800000")) < 14400000)
            throw new PolicyViolationException("Config property 'segment.ms' is lower than the minimum allowed value.");
        if (request.topic().startsWith("lowtide.") && configs.containsKey("compression.type"))
            throw new PolicyViolationException("Altering config property 'compression.type' is disallowed.");
    }
    public void configure(Map<String, ?> configs) {}
    public void close() {}
}
"""


@pytest.fixture
def policy_class(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> str:
    """Return the name of MANAGED_SERVICE_POLICY's class, which is then on the class path of new brokers."""
    if not shutil.which("javac"):
        pytest.skip("needs javac, to compile the broker's policy")
    java, option, classpath = build_java_command()
    (source := tmp_path / "ManagedPolicy.java").write_text(MANAGED_SERVICE_POLICY)
    subprocess.run(["javac", "--release", "17", option, classpath, source], check=True)
    monkeypatch.setattr(local, "build_java_command", lambda: [java, option, f"{classpath}{os.pathsep}{tmp_path}"])
    return "ManagedPolicy"


def connect_admin(kafka: KafkaSettings) -> AdminClient:
    return AdminClient({"bootstrap.servers": kafka.broker, "log_level": 0})


def get_config(admin: AdminClient, topic: str, key: str) -> str:
    wait_until(lambda: topic in admin.list_topics(timeout=30).topics)
    resource = ConfigResource("topic", topic)
    return str(admin.describe_configs([resource])[resource].result()[key].value)


def allow_unclean_election(admin: AdminClient, topic: str) -> None:
    entry = ConfigEntry(UNCLEAN_ELECTION, "true", incremental_operation=AlterConfigOpType.SET)
    resource = ConfigResource("topic", topic, incremental_configs=[entry])
    admin.incremental_alter_configs([resource])[resource].result()
    wait_until(lambda: get_config(admin, topic, UNCLEAN_ELECTION) == "true")


def test_a_worker_disables_unclean_election_on_existing_topics(kafka: KafkaSettings, topics: Topics) -> None:
    admin = connect_admin(kafka)
    allow_unclean_election(admin, topics.journal)
    asyncio.run(prepare_worker_topics(kafka))
    wait_until(lambda: get_config(admin, topics.journal, UNCLEAN_ELECTION) == "false", 30)
    assert get_config(admin, topics.journal, "retention.ms") == "-1"


async def test_creation_error_includes_the_broker_message(kafka: KafkaSettings) -> None:
    with pytest.raises(BrokerError, match=r"only 1 broker\(s\) are registered"):
        await ensure_topics(replace(kafka, replication=2))


@pytest.mark.slow
def test_topics_ignore_unsafe_defaults_and_a_stopped_broker(tmp_path: Path, policy_class: str) -> None:
    properties = {UNCLEAN_ELECTION: "true", "alter.config.policy.class.name": policy_class}
    with LocalKafka(tmp_path / "kafka", broker_count=3, properties=properties) as cluster:
        cluster.brokers[2].stop()
        kafka = KafkaSettings(broker=cluster.address.rpartition(",")[0], partitions=1)
        admin, topics = connect_admin(kafka), Topics(kafka)
        wait_until(lambda: len(admin.list_topics(timeout=30).brokers) == 2)
        asyncio.run(ensure_topics(kafka))
        for topic in (topics.jobs, topics.journal, topics.decisions):
            assert wait_until(lambda topic=topic: get_config(admin, topic, "min.insync.replicas")) == "2"
            assert get_config(admin, topic, UNCLEAN_ELECTION) == "false"
            assert len(admin.list_topics(timeout=30).topics[topic].partitions[0].replicas) == 3

        allow_unclean_election(admin, topics.journal)
        time.sleep(1)  # the other broker may apply the change a moment later
        with pytest.raises(BrokerError, match=f"Ask the platform team.*kafka-configs.sh.* for {topics.journal}"):
            asyncio.run(prepare_worker_topics(kafka))


@pytest.mark.slow
def test_topic_creation_fails_until_enough_brokers_have_registered(tmp_path: Path) -> None:
    with LocalKafka(tmp_path, properties={"offsets.topic.replication.factor": "3"}) as cluster:
        with pytest.raises(BrokerError, match="replication factor of 3 cannot be reached"):
            asyncio.run(ensure_topics(KafkaSettings(broker=cluster.address)))
        cluster.brokers[0].kill()


@pytest.mark.slow
def test_topics_are_created_under_a_managed_services_policy(tmp_path: Path, policy_class: str) -> None:
    with LocalKafka(tmp_path / "kafka", properties={"create.topic.policy.class.name": policy_class}) as cluster:
        kafka = KafkaSettings(broker=cluster.address, partitions=1, teams={"ml": TeamSettings()})
        admin, topics = connect_admin(kafka), Topics(kafka)
        assert asyncio.run(prepare_worker_topics(kafka)).keys() == topics.build_configs().keys()
        assert get_config(admin, topics.history, "cleanup.policy") == "compact"
        assert get_config(admin, topics.teams["ml"], "message.timestamp.type") == "LogAppendTime"
        with pytest.raises(BrokerError, match="You may not create more than 7 new partitions"):
            asyncio.run(ensure_topics(replace(kafka, prefix="quota.")))
        cluster.brokers[0].kill()
