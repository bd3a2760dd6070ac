"""Runs the checks for one role, with that role's credentials."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any

from aiokafka.errors import KafkaError

from policies.contract.convert import suggest_closest_match
from policies.errors import LowtideError
from policies.settings.queue_validation import is_within_queue
from streams.cli.doctor import broker, probes
from streams.cli.doctor.findings import DoctorFinding, format_names
from streams.cli.doctor.topics import check_topic_config, check_topic_health, check_unread_deletions
from streams.kafka.acls import AclGrant, build_acl_grants
from streams.kafka.aiokafka_internals import get_broker_addresses
from streams.kafka.clients import create_admin_client, open_kafka_client
from streams.kafka.topic_admin import fetch_topic_configs
from streams.kafka.topics import Topics
from streams.settings.loading import Settings

CHECK_TIMEOUT_SECONDS = 45
Check = Callable[[], Awaitable[list[DoctorFinding]]]


async def run_checks(settings: Settings, role: str) -> AsyncIterator[tuple[str, DoctorFinding]]:
    """Run the checks for `role`, and yield each check's name with each of its findings."""
    kafka, required_grants = settings.kafka, build_acl_grants(role, settings)
    for finding in _check_teams(settings):
        yield "settings", finding
    try:
        async with open_kafka_client(create_admin_client(kafka), kafka) as admin:
            checker = RoleChecker(settings, role, required_grants, admin)
            for name, check in checker.get_checks().items():
                for finding in await _run_check(check):
                    yield name, finding
                if not checker.topic_metadata:  # the brokers are unreachable
                    return
    except LowtideError as error:
        yield "broker", DoctorFinding("problem", str(error))


async def _run_check(check: Check) -> list[DoctorFinding]:
    try:
        async with asyncio.timeout(CHECK_TIMEOUT_SECONDS):
            return await check()
    except (KafkaError, OSError, NotImplementedError) as error:
        fix = "Fix the other problems first, then check the broker's log."
        return [DoctorFinding("problem", f"Kafka did not respond to this check ({type(error).__name__}).", fix)]


class RoleChecker:
    def __init__(self, settings: Settings, role: str, required_grants: list[AclGrant], admin: Any) -> None:
        self._kafka, self._role, self._required_grants, self._admin = settings.kafka, role, required_grants, admin
        self._topics = Topics(settings.kafka)
        self._broker_count = len(get_broker_addresses(admin))
        self._operations: dict[str, set[str]] = {}  # that the role needs on each topic
        for grant in required_grants:
            for name in self._expand_grant(grant) if grant.resource_type == "topic" else ():
                self._operations.setdefault(name, set()).update(grant.operations)
        self.topic_metadata: dict[str, probes.TopicMetadata] = {}

    def get_checks(self) -> dict[str, Check]:
        return {
            "broker": self._check_broker,
            "topics": self._check_topics,
            "retention": self._check_retention,
            "permissions": self._check_permissions,
            "clock": self._check_clock,
        }

    async def _check_broker(self) -> list[DoctorFinding]:
        kafka, admin = self._kafka, self._admin
        if unreachable := await broker.check_advertised_addresses(admin, kafka):
            return unreachable
        self.topic_metadata = await probes.describe_topics(admin, list(self._operations | self._topics.build_configs()))
        coordinator_findings = await broker.check_coordinators(admin, kafka) if self._role == "worker" else []
        broker_summary = f"{self._broker_count} broker{'s' * (self._broker_count > 1)} at {', '.join(kafka.servers)}"
        findings = [*coordinator_findings, *broker.check_encryption(kafka)]
        return _default_to_ok(findings, f"Reached {broker_summary} over {kafka.security_protocol}.")

    async def _check_topics(self) -> list[DoctorFinding]:
        metadata = self.topic_metadata
        visible_topics = {name: metadata[name] for name in self._operations if metadata[name].authorized_operations}
        if not visible_topics:
            return [DoctorFinding("skipped", "This login cannot describe any of its topics.")]
        findings = check_topic_health(self._topics, visible_topics, self._broker_count)
        return _default_to_ok(findings, "Each visible topic exists and is healthy.")

    async def _check_retention(self) -> list[DoctorFinding]:
        topics, metadata = self._topics, self.topic_metadata
        if self._role != "worker":
            return [DoctorFinding("skipped", "This check applies only to the worker role.")]
        names = [name for name in topics.build_configs() if metadata[name].partitions]
        properties = await fetch_topic_configs(self._admin, names) if names else {}
        if not properties:
            return [DoctorFinding("skipped", "There is no topic whose properties this login may read.")]
        findings: list[DoctorFinding] = []
        for name, config in properties.items():
            findings += check_topic_config(topics, name, metadata[name], config)
        for intake, inputs in (("jobs", (topics.jobs, topics.nodes)), ("teams", topics.teams.values())):
            if await probes.is_group_authorized(self._admin, group := f"{topics.instance_prefix}{intake}-intake"):
                findings += await check_unread_deletions(self._kafka, group, {name: metadata[name] for name in inputs})
        return _default_to_ok(findings, f"{len(properties)} topics have safe retention settings.")

    async def _check_permissions(self) -> list[DoctorFinding]:
        missing: dict[str, list[str]] = {}
        for name, operations in self._operations.items():
            for operation in sorted(operations - self.topic_metadata[name].authorized_operations - {"Create"}):
                missing.setdefault(f"{operation} on the topic", []).append(name)
        for grant in self._required_grants:
            is_authorized = (
                probes.is_group_authorized if grant.resource_type == "group" else probes.is_transactional_id_authorized
            )
            for name in self._expand_grant(grant) if grant.resource_type != "topic" else ():
                if not await is_authorized(self._admin, name):
                    missing.setdefault(f"{grant.operations[0]} on the {grant.resource_type}", []).append(name)
        team = f" --team {self._kafka.team}" if self._kafka.team else ""
        fix = f"Grant what `lowtide acls {self._role}{team}` prints"
        findings = [
            DoctorFinding(
                "warning" if "Configs" in description else "problem",
                f"This login lacks {description} {format_names(names)}.",
                f"{fix}.",
            )
            for description, names in missing.items()
        ]
        if excess_topics := self._find_excess_write_access():
            description = f"This login may also write to {format_names(excess_topics)}."
            findings.append(
                DoctorFinding("warning", description, f"{fix} and no more, with the broker's authorizer on.")
            )
        return _default_to_ok(findings, f"This login has every permission that the {self._role} needs.")

    async def _check_clock(self) -> list[DoctorFinding]:
        topic = self.topic_metadata[name := self._topics.clock]
        if not topic.partitions or "Write" not in topic.authorized_operations:
            return [DoctorFinding("skipped", f"It needs the topic {name}, and Write on it.")]
        return [await broker.check_clock_skew(self._kafka)]

    def _expand_grant(self, grant: AclGrant) -> list[str]:
        """Return the topic, group or transactional id names that `grant` covers."""
        if not grant.prefixed:
            return list(grant.names)
        if grant.resource_type == "topic":
            return [name for name in self._topics.build_configs() if name.startswith(grant.names)]
        if grant.resource_type == "group":
            return [f"{grant.names[0]}default"]
        shard_count = len(self.topic_metadata[self._topics.journal].partitions) or self._kafka.partitions
        return [f"{grant.names[0]}{shard}" for shard in range(shard_count)]

    def _find_excess_write_access(self) -> list[str]:
        """Return the topics that the login can write to but the role does not need. Empty for the local broker."""
        if broker.is_local(self._kafka) and self._kafka.security_protocol == "PLAINTEXT":
            return []
        writable = (name for name, topic in self.topic_metadata.items() if "Write" in topic.authorized_operations)
        return [name for name in writable if "Write" not in self._operations.get(name, ())]


def _check_teams(settings: Settings) -> Iterable[DoctorFinding]:
    for name, team in settings.kafka.teams.items():
        queue = team.queue or name
        if settings.queues and not any(is_within_queue(path, queue) for path in settings.queues):
            message = f"Team {name} is bound to the queue {queue}, which is not in [queues]"
            fix = f"Add that queue, or set `kafka.teams.{name}.queue`."
            yield DoctorFinding("problem", message + (suggest_closest_match(queue, list(settings.queues)) or "."), fix)


def _default_to_ok(findings: Iterable[DoctorFinding], ok_message: str) -> list[DoctorFinding]:
    return list(findings) or [DoctorFinding("ok", ok_message)]
