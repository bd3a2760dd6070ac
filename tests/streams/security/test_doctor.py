import asyncio
import json
import time
from collections.abc import Callable
from typing import Any

import pytest
from confluent_kafka import Consumer, TopicPartition
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource, NewPartitions

from streams.cli.doctor import broker
from streams.cli.doctor.probes import PartitionMetadata, TopicMetadata
from streams.cli.doctor.topics import check_topic_health
from streams.kafka.local import HOST, LocalKafka, find_free_port
from streams.kafka.topics import Topics, ensure_topics
from streams.settings.kafka import KafkaSettings, SaslSettings
from tests.live import ContractClient, wait_until
from tests.streams.security.secured_broker import SecuredKafka, generate_prefix, invoke_cli


def run_doctor(kafka: KafkaSettings, *arguments: str) -> dict[str, list[str]]:
    """Run `lowtide doctor` and return its findings by level, each as one line."""
    result = invoke_cli(kafka, "doctor", "--json", *arguments)
    findings: dict[str, list[str]] = {}
    for finding in json.loads(result.stdout)["findings"]:
        findings.setdefault(finding["level"], []).append("{check}: {what} {fix}".format_map(finding))
    assert result.exit_code == ("problem" in findings)
    return findings


def build_finding_predicate(kafka: KafkaSettings, level: str, *texts: str) -> Callable[[], bool]:
    """Return a predicate for whether the findings at `level` contain all `texts`.

    Config changes apply asynchronously.
    """

    def has_findings() -> bool:
        lines = "\n".join(run_doctor(kafka).get(level, ()))
        return all(text in lines for text in texts)

    return has_findings


@pytest.fixture(scope="module")
def healthy_settings(secured_kafka: SecuredKafka) -> KafkaSettings:
    kafka = secured_kafka.build_admin_settings(generate_prefix())
    asyncio.run(ensure_topics(kafka))
    return kafka


def test_a_healthy_cluster_passes_every_check(healthy_settings: KafkaSettings) -> None:
    lines = [line.split()[:2] for line in invoke_cli(healthy_settings, "doctor").stdout.splitlines()]
    assert lines == [["ok", check] for check in ("broker", "topics", "retention", "permissions", "clock")]


def test_empty_cluster_passes_and_no_topic_is_created(secured_kafka: SecuredKafka) -> None:
    kafka = secured_kafka.build_admin_settings(generate_prefix())
    findings = run_doctor(kafka)
    assert "problem" not in findings
    assert "`lowtide serve` creates them" in findings["warning"][0]
    assert not [
        name for name in secured_kafka.create_admin_client().list_topics().topics if name.startswith(kafka.prefix)
    ]


def test_unreachable_broker_is_the_only_finding() -> None:
    (problem,) = run_doctor(KafkaSettings(broker=f"{HOST}:{find_free_port()}"))["problem"]
    assert problem.startswith("broker: Cannot reach Kafka")


def test_unsafe_topic_configs_are_reported_with_their_fix(secured_kafka: SecuredKafka) -> None:
    kafka, admin = secured_kafka.build_admin_settings(generate_prefix()), secured_kafka.create_admin_client()
    asyncio.run(ensure_topics(kafka))
    topics = Topics(kafka)
    changes = {
        topics.journal: ("retention.ms", "3600000"),
        topics.decisions: ("cleanup.policy", "compact"),
        topics.events: ("max.message.bytes", "100000"),
        topics.jobs: ("unclean.leader.election.enable", "true"),
        topics.nodes: ("retention.ms", "60000"),
    }
    for topic, change in changes.items():
        entry = ConfigEntry(*change, incremental_operation=AlterConfigOpType.SET)
        resource = ConfigResource("topic", topic, incremental_configs=[entry])
        admin.incremental_alter_configs([resource])[resource].result()
    admin.create_partitions([NewPartitions(topics.samples, 3)])[topics.samples].result()
    fixes = ["retention.ms=-1", "cleanup.policy=delete", "max.message.bytes=8388608", "unclean"]
    cli = [f"--topic {topic} --add-config {fix}" for topic, fix in zip(changes, fixes, strict=False)]
    wait_until(build_finding_predicate(kafka, "problem", *cli, f"{topics.samples} has 3"), 60)
    assert build_finding_predicate(kafka, "warning", f"{topics.nodes} has retention.ms=60000", "deleted after 1 min")()


def test_jobs_deleted_before_intake_read_them_are_counted(secured_kafka: SecuredKafka) -> None:
    kafka = secured_kafka.build_admin_settings(generate_prefix())
    asyncio.run(ensure_topics(kafka))
    topics, admin = Topics(kafka), secured_kafka.create_admin_client()
    with ContractClient(kafka) as client:
        client.send_raw_records(topics.jobs, *[b"{}"] * 5, partition=0)
    intake = Consumer(
        {"bootstrap.servers": kafka.broker, "group.id": f"{topics.instance_prefix}jobs-intake", "log_level": 0}
    )
    intake.commit(offsets=[TopicPartition(topics.jobs, 0, 1)], asynchronous=False)
    intake.close()
    for deleted in admin.delete_records([TopicPartition(topics.jobs, 0, 4)]).values():
        deleted.result()
    assert build_finding_predicate(kafka, "problem", f"3 records in partition 0 of {topics.jobs} were deleted unread")()


@pytest.mark.parametrize(
    ("skew_seconds", "level", "text"), [(600, "problem", " min ahead of"), (-40, "warning", " s behind")]
)
def test_clock_skew_is_reported(
    healthy_settings: KafkaSettings, monkeypatch: pytest.MonkeyPatch, skew_seconds: float, level: str, text: str
) -> None:
    monkeypatch.setattr(broker, "time", type("Wrong", (), {"time": lambda: time.time() + skew_seconds}))
    (finding,) = run_doctor(healthy_settings)[level]
    assert text in finding


def test_each_missing_permission_is_reported(secured_kafka: SecuredKafka, healthy_settings: KafkaSettings) -> None:
    kafka, topics = secured_kafka.build_settings("nobody", healthy_settings.prefix), Topics(healthy_settings)
    acl_commands = invoke_cli(kafka, "acls", "worker", "--principal", "User:nobody").stdout
    retained_lines = [
        line for line in acl_commands.splitlines() if "Delete" not in line and "--transactional-id" not in line
    ]
    secured_kafka.apply_acls("\n".join(retained_lines).replace(f"--group {topics.instance_prefix}grid-intake", ""))
    shard_ids = f"{topics.instance_prefix}shard-0, {topics.instance_prefix}shard-1"
    fix = "Grant what `lowtide acls worker` prints."
    assert run_doctor(kafka)["problem"] == [
        f"permissions: This login lacks Delete on the topic {topics.events}, {topics.journal}. {fix}",
        f"permissions: This login lacks Read on the group {topics.instance_prefix}grid-intake. {fix}",
        f"permissions: This login lacks Write on the transactional-id {shard_ids}. {fix}",
    ]
    secured_kafka.apply_acls(acl_commands)
    assert run_doctor(kafka).keys() == {"ok"}
    assert f"may also write to {topics.decisions}" in run_doctor(kafka, "--role", "reader")["warning"][0]


def test_team_with_an_unknown_queue_is_reported(healthy_settings: KafkaSettings, tmp_path: Any) -> None:
    (config := tmp_path / "lowtide.toml").write_text("[kafka.teams.visoin]\n[queues.vision]\n")
    assert "did you mean `vision`" in run_doctor(healthy_settings, "--config", str(config))["problem"][0]


def test_unencrypted_password_is_a_warning() -> None:
    sasl = SaslSettings(mechanism="PLAIN", username="a", password="b")
    (finding,) = broker.check_encryption(
        KafkaSettings(broker="kafka.invalid:9092", protocol="SASL_PLAINTEXT", sasl=sasl)
    )
    assert "the password" in finding.what
    assert not list(broker.check_encryption(KafkaSettings(broker="kafka.invalid:9092", sasl=sasl)))


def test_leaderless_and_under_replicated_partitions_are_reported() -> None:
    topics = Topics(KafkaSettings())
    partitions = {topics.jobs: (-1, 0, [1], []), topics.nodes: (1, 0, [1, 2], [1])}
    metadata = {
        name: TopicMetadata(frozenset({"Read"}), [PartitionMetadata(0, 0, *fields, [])])
        for name, fields in partitions.items()
    }
    assert [finding.what for finding in check_topic_health(topics, metadata, broker_count=2)] == [
        "Partitions have no leader in lowtide.jobs.",
        "Replicas are out of sync in lowtide.jobs, lowtide.nodes.",
        "One lost disk loses jobs in lowtide.jobs.",
    ]


@pytest.mark.slow
def test_misconfigured_broker_is_reported(tmp_path: Any) -> None:
    inner, outer, closed = (f"{HOST}:{find_free_port()}" for _ in range(3))
    properties = {
        "transaction.state.log.replication.factor": "3",
        "listeners": f"PLAINTEXT://{inner},OUTER://{outer},CONTROLLER://{HOST}:{{controller_port}}",
        "advertised.listeners": f"PLAINTEXT://{inner},OUTER://{closed}",
        "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,OUTER:PLAINTEXT,CONTROLLER:PLAINTEXT",
    }
    with LocalKafka(tmp_path, properties=properties) as kafka:
        assert "`transaction.state.log.replication.factor`" in run_doctor(KafkaSettings(broker=inner))["problem"][0]
        assert f"advertises {closed}" in run_doctor(KafkaSettings(broker=outer))["problem"][0]
        kafka.brokers[0].kill()
