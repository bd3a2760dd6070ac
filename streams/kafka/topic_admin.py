"""Creates topics and corrects their configuration, so that Kafka keeps every record that it has acknowledged."""

import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from aiokafka.admin import NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.errors import (
    InvalidConfigurationError,
    PolicyViolationError,
    TopicAlreadyExistsError,
    for_code,
)
from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.types import Array, Boolean, Int8, Int16, Int32, Schema, String

from streams.kafka.aiokafka_internals import send_admin_request
from streams.kafka.clients import MAX_REQUEST_BYTES, BrokerError

log = logging.getLogger("lowtide")

DEFAULT_REPLICATION = 3
UNCLEAN_ELECTION = "unclean.leader.election.enable"
# Managed services bound or forbid these. `disable_unclean_election` checks the last one after creation.
OPTIONAL_CONFIGS = ("segment.ms", "segment.bytes", "compression.type", UNCLEAN_ELECTION)
BROKER_REPLICATION_CONFIGS = (
    "default.replication.factor",
    "offsets.topic.replication.factor",
    "transaction.state.log.replication.factor",
)
_SET_OPERATION = 0
_TEXT = String("utf-8")


class TopicSpec(NamedTuple):
    name: str
    partition_count: int
    configs: Mapping[str, str]


async def create_topics(admin: Any, specs: Sequence[TopicSpec], replication: int | None) -> None:
    """Create the topics of `specs`. If `replication` is None, it is derived from the cluster size.

    Raises BrokerError with the broker's error message.
    """
    replication = replication or await _choose_replication(admin, specs[0].name)
    common_configs = {
        "min.insync.replicas": str(max(1, replication - 1)),
        "max.message.bytes": str(MAX_REQUEST_BYTES),
        UNCLEAN_ELECTION: "false",
    }
    pending = {
        spec.name: NewTopic(
            spec.name, spec.partition_count, replication, topic_configs=common_configs | dict(spec.configs)
        )
        for spec in specs
    }
    while pending:
        for name, code, explanation in (await admin.create_topics(list(pending.values()))).topic_errors:
            if code in (0, TopicAlreadyExistsError.errno):  # another worker may be starting too
                del pending[name]
                continue
            error_message = _describe_error(code, explanation)
            is_config_error = code in (PolicyViolationError.errno, InvalidConfigurationError.errno)
            if not (is_config_error and (key := _find_rejected_key(pending[name].topic_configs, error_message))):
                raise BrokerError(
                    f"Kafka refuses to create the topic {name} ({error_message}). "
                    "Create it yourself, or check `kafka.replication` and the broker's ACLs."
                )
            del pending[name].topic_configs[key]
            log.info("Kafka refuses the topic %s (%s). Trying again without %s.", name, error_message, key)


def _find_rejected_key(configs: Mapping[str, str], error_message: str) -> str | None:
    """Return the first key of OPTIONAL_CONFIGS that `error_message` names or, if it names no key, that is set."""
    candidate_keys = [key for key in configs if key in error_message] or configs
    return next((key for key in OPTIONAL_CONFIGS if key in candidate_keys), None)


async def _choose_replication(admin: Any, topic_name: str) -> int:
    """Return the cluster size, including offline brokers, capped at DEFAULT_REPLICATION.

    Metadata lists only live brokers, but a KRaft controller accepts replicas on every registered broker. Other topics'
    replica counts and the broker's replication factors reveal brokers that are unusable or not yet registered.
    """
    broker_ids = [broker["node_id"] for broker in (await admin.describe_cluster())["brokers"]]
    for replication in range(DEFAULT_REPLICATION, len(broker_ids), -1):
        response = await admin.create_topics([NewTopic(topic_name, 1, replication)], validate_only=True)
        if response.topic_errors[0][1] == 0:
            return replication
    if len(broker_ids) >= DEFAULT_REPLICATION:
        return DEFAULT_REPLICATION
    broker_configs = await _fetch_configs(admin, ConfigResourceType.BROKER, [str(broker_ids[0])])
    factors = [int(configs.get(key) or 1) for configs in broker_configs.values() for key in BROKER_REPLICATION_CONFIGS]
    factors += (await _fetch_replica_counts(admin)).values()
    return min(DEFAULT_REPLICATION, max([len(broker_ids), *factors]))


async def disable_unclean_election(admin: Any, names: Sequence[str], critical_names: Collection[str]) -> None:
    """Disable unclean leader election on the topics `names`.

    Raises BrokerError if a replicated topic in `critical_names` has it enabled and cannot be altered.
    """
    configs = await fetch_topic_configs(admin, names)
    if unchecked_names := [name for name in critical_names if name not in configs]:
        log.warning("Cannot check %s on %s: grant DescribeConfigs.", UNCLEAN_ELECTION, ", ".join(unchecked_names))
    unclean_names = [name for name in configs if configs[name].get(UNCLEAN_ELECTION) == "true"]
    if not unclean_names:
        return
    replica_counts, error_messages = await _fetch_replica_counts(admin), {}
    request = _IncrementalAlterConfigsRequest(unclean_names, UNCLEAN_ELECTION, "false")
    for code, explanation, _, name in (await send_admin_request(admin, request)).responses:
        if not code:
            log.info("Set %s=false on %s, so that it keeps acknowledged records.", UNCLEAN_ELECTION, name)
        elif name in critical_names and replica_counts[name] > 1:
            error_messages[name] = _describe_error(code, explanation)
    if error_messages:
        raise BrokerError(
            f"{UNCLEAN_ELECTION}=true lets a broker's failure lose jobs or run them twice, and Kafka refuses to change "
            f"it ({next(iter(error_messages.values()))}). As an administrator, run `kafka-configs.sh --alter "
            f"--topic TOPIC --add-config {UNCLEAN_ELECTION}=false` for {', '.join(error_messages)}."
        )


async def fetch_topic_configs(admin: Any, names: Sequence[str]) -> dict[str, dict[str, str]]:
    """Return the effective configuration of each topic in `names` on which the principal has DescribeConfigs."""
    return await _fetch_configs(admin, ConfigResourceType.TOPIC, names)


async def _fetch_configs(admin: Any, resource_type: Any, names: Sequence[str]) -> dict[str, dict[str, str]]:
    responses = await admin.describe_configs([ConfigResource(resource_type, name) for name in names])
    return {
        name: {entry[0]: entry[1] for entry in entries}
        for response in responses
        for error, _, _, name, entries in response.resources
        if not error
    }


async def _fetch_replica_counts(admin: Any) -> dict[str, int]:
    return {
        topic["topic"]: max((len(partition["replicas"]) for partition in topic["partitions"]), default=0)
        for topic in await admin.describe_topics()
    }


def _describe_error(code: int, explanation: str | None) -> str:
    name: str = for_code(code).__name__
    return f"{name}: {explanation.rstrip('.')}" if explanation else name


class _IncrementalAlterConfigsResponse(Response):  # type: ignore[misc]
    API_KEY, API_VERSION = 44, 0
    SCHEMA = Schema(
        ("throttle_time_ms", Int32),
        ("responses", Array(("error_code", Int16), ("error_message", _TEXT), ("type", Int8), ("name", _TEXT))),
    )


class _IncrementalAlterConfigsStruct(RequestStruct):  # type: ignore[misc]
    API_KEY, API_VERSION, RESPONSE_TYPE = 44, 0, _IncrementalAlterConfigsResponse
    SCHEMA = Schema(
        (
            "resources",
            Array(
                ("type", Int8),
                ("name", _TEXT),
                ("configs", Array(("name", _TEXT), ("operation", Int8), ("value", _TEXT))),
            ),
        ),
        ("validate_only", Boolean),
    )


class _IncrementalAlterConfigsRequest(Request[_IncrementalAlterConfigsStruct]):  # type: ignore[misc]
    """Sets one key on topics. aiokafka has only AlterConfigs, which resets every key that it is not given."""

    API_KEY = 44

    def __init__(self, names: Sequence[str], key: str, value: str) -> None:
        self._resources = [(ConfigResourceType.TOPIC, name, [(key, _SET_OPERATION, value)]) for name in names]

    def build(self, struct: Any) -> Any:
        return struct(self._resources, False)
