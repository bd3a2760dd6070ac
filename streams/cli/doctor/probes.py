"""Read-only broker requests for which aiokafka has no method."""

from typing import Any, NamedTuple

from aiokafka.errors import (
    GroupAuthorizationFailedError,
    TopicAuthorizationFailedError,
    TransactionalIdAuthorizationFailed,
)
from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.group import HeartbeatRequest
from aiokafka.protocol.transaction import EndTxnRequest
from aiokafka.protocol.types import Array, Boolean, Int16, Int32, Schema, String

from streams.kafka.aiokafka_internals import send_admin_request

OPERATION_BITS = {"Read": 3, "Write": 4, "Create": 5, "Delete": 6, "Describe": 8, "DescribeConfigs": 10}
UNUSED_PRODUCER_ID = 2**63 - 1
_STRING = String("utf-8")


class PartitionMetadata(NamedTuple):
    error_code: int
    partition_id: int
    leader: int
    leader_epoch: int
    replicas: list[int]
    in_sync_replicas: list[int]
    offline_replicas: list[int]


class TopicMetadata(NamedTuple):
    authorized_operations: frozenset[str]  # empty without the Describe permission
    partitions: list[PartitionMetadata]  # empty if the topic does not exist


class _MetadataResponse(Response):  # type: ignore[misc]
    API_KEY, API_VERSION = 3, 8
    SCHEMA = Schema(
        ("throttle_time_ms", Int32),
        ("brokers", Array(("node_id", Int32), ("host", _STRING), ("port", Int32), ("rack", _STRING))),
        ("cluster_id", _STRING),
        ("controller_id", Int32),
        (
            "topics",
            Array(
                ("error_code", Int16),
                ("name", _STRING),
                ("is_internal", Boolean),
                (
                    "partitions",
                    Array(*zip(PartitionMetadata._fields, [Int16, *[Int32] * 3, *[Array(Int32)] * 3], strict=True)),
                ),
                ("authorized_operations", Int32),
            ),
        ),
        ("cluster_authorized_operations", Int32),
    )


class _MetadataStruct(RequestStruct):  # type: ignore[misc]
    """Metadata request version 8, the first to return a topic's authorized operations."""

    API_KEY, API_VERSION, RESPONSE_TYPE = 3, 8, _MetadataResponse
    SCHEMA = Schema(
        ("topics", Array(_STRING)),
        ("allow_auto_topic_creation", Boolean),
        ("include_cluster_authorized_operations", Boolean),
        ("include_topic_authorized_operations", Boolean),
    )


class _MetadataRequest(Request[_MetadataStruct]):  # type: ignore[misc]
    API_KEY = 3

    def __init__(self, names: list[str]) -> None:
        self._names = names

    def build(self, struct: Any) -> Any:
        return struct(self._names, False, False, True)


async def describe_topics(admin: Any, names: list[str]) -> dict[str, TopicMetadata]:
    topics = {}
    for error_code, name, _, partitions, bits in (await send_admin_request(admin, _MetadataRequest(names))).topics:
        is_denied = error_code == TopicAuthorizationFailedError.errno
        operations = (operation for operation, bit in OPERATION_BITS.items() if bits >> bit & 1 and not is_denied)
        topics[name] = TopicMetadata(frozenset(operations), [PartitionMetadata(*partition) for partition in partitions])
    return {name: topics[name] for name in names}


async def is_group_authorized(admin: Any, group: str) -> bool:
    """Return whether `admin` may use `group`. The broker checks the ACL before it rejects the unknown member id."""
    response = await send_admin_request(admin, HeartbeatRequest(group, -1, "lowtide-doctor"))
    return bool(response.error_code != GroupAuthorizationFailedError.errno)


async def is_transactional_id_authorized(admin: Any, name: str) -> bool:
    """Return whether `admin` may use the transactional id `name`, without fencing the producer that uses it."""
    response = await send_admin_request(admin, EndTxnRequest(name, UNUSED_PRODUCER_ID, 0, False))
    return bool(response.error_code != TransactionalIdAuthorizationFailed.errno)
