"""The minimal Kafka ACLs of each client role."""

import shlex
from typing import Literal, NamedTuple

from policies.errors import SettingsError
from streams.kafka.topics import Topics
from streams.settings.loading import Settings

AclResourceType = Literal["topic", "group", "transactional-id"]
INTAKE_NAMES = ("jobs", "grid", "metrics")


class AclGrant(NamedTuple):
    """One ACL binding. The operations Read, Write and Delete each imply Describe."""

    resource_type: AclResourceType
    names: tuple[str, ...]
    operations: tuple[str, ...]
    prefixed: bool = False


def build_acl_grants(role: str, settings: Settings) -> list[AclGrant]:
    topics = Topics(settings.kafka)
    if settings.kafka.team and role != "submitter":
        raise SettingsError(f"Only a submitter belongs to a team: leave out --team and `kafka.team` for the {role}.")
    match role:
        case "worker":
            return _build_worker_grants(settings, topics)
        case "submitter":
            return [
                _build_topic_grant("Write", topics.submissions),
                _build_topic_grant("Read", topics.replies, topics.logs),
            ]
        case "executor":
            return [
                _build_topic_grant("Read", topics.decisions, topics.leases, topics.rendezvous),
                _build_topic_grant("Write", topics.jobs, topics.nodes, topics.metrics, topics.clock, topics.leases),
                _build_topic_grant("Write", topics.logs, topics.rendezvous),
                AclGrant("group", (f"{topics.instance_prefix}kubernetes.",), ("Read",), prefixed=True),
            ]
        case "collector":
            return [_build_topic_grant("Write", topics.metrics, topics.grid)]
        case "reader":
            return [_build_topic_grant("Read", topics.decisions, topics.forecasts)]
    return [
        _build_topic_grant("Write", topics.jobs, topics.nodes, topics.models),
        _build_topic_grant("Read", topics.decisions, topics.rejected, topics.models, topics.replies, topics.logs),
    ]


def _build_worker_grants(settings: Settings, topics: Topics) -> list[AclGrant]:
    """Return the worker's grants: no Write on the jobs or nodes topics, and only what configured connectors need."""
    connectors, internal_prefix = settings.connectors, f"{topics.instance_prefix}internal."
    public_topics = [name for name in topics.build_configs() if not name.startswith(internal_prefix)]
    read_topics, write_topics = (
        [*topics.inputs, *connectors.metric_topics],
        [name for name in public_topics if name not in topics.inputs],
    )
    groups = ["workers", *(f"{name}-intake" for name in (*INTAKE_NAMES, *["teams"] * bool(topics.teams)))]
    if topics.is_shadow:
        read_topics.append(topics.live_decisions)
        groups.append("decisions-intake")
    read_topics.append(topics.rejected)  # for GET /rejections
    write_topics += [topics.grid] * bool(connectors.grid)
    write_topics += [topics.metrics] * bool(connectors.prometheus.url or connectors.influxdb.url)
    if connectors.influxdb.url:
        read_topics += [topics.decisions, topics.forecasts]
        groups.append("influxdb")
    return [
        _build_topic_grant("Read", *read_topics),
        _build_topic_grant("Write", *write_topics),
        AclGrant("topic", tuple(public_topics), ("Create", "DescribeConfigs")),
        AclGrant("topic", (internal_prefix,), ("Read", "Write", "Create", "DescribeConfigs"), prefixed=True),
        _build_topic_grant("Delete", topics.journal, topics.events),
        AclGrant("group", tuple(topics.instance_prefix + group for group in groups), ("Read",)),
        AclGrant("transactional-id", (f"{topics.instance_prefix}shard-",), ("Write",), prefixed=True),
    ]


def _build_topic_grant(operation: str, *names: str) -> AclGrant:
    return AclGrant("topic", names, (operation,))


def format_acl_command(grant: AclGrant, principal: str, servers: list[str]) -> str:
    """Return the `kafka-acls.sh` command line that gives `grant` to `principal`."""
    arguments = ["kafka-acls.sh", "--bootstrap-server", ",".join(servers), "--command-config", "admin.properties"]
    arguments += ["--add", "--allow-principal", principal]
    arguments += [argument for operation in grant.operations for argument in ("--operation", operation)]
    arguments += [argument for name in grant.names for argument in (f"--{grant.resource_type}", name)]
    return shlex.join(arguments + ["--resource-pattern-type", "prefixed"] * grant.prefixed)
