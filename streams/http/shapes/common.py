"""Response types that describe a worker or a whole pool."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from policies.queries.read_models.common import *  # noqa: F403
from policies.queries.read_models.common import PoolCounts, Timestamp

MAX_SEARCH_LENGTH = 200


class ErrorResponse(Struct):
    error: str


class HealthResponse(Struct):
    status: Literal["ok"]


class ReadinessResponse(Struct):
    ready: bool
    shards: list[int]
    degraded: list[str]


class PoolSummary(Struct):
    pool: str
    worker: str
    nodes: int
    degraded: dict[str, str]


class WorkerSummary(Struct):
    worker: str
    degraded: dict[str, str]


class PoolList(Struct):
    pools: list[PoolSummary]
    workers: list[WorkerSummary] = []


class RejectedEvent(Struct):
    """A record of the rejected topic, without `original`. `topic`, `partition` and `offset` locate the input."""

    time: Timestamp
    reason: str
    topic: str
    partition: int
    offset: int


class RejectedEventList(Struct):
    """`latest` has the newest 20. If `truncated`, `count` is a lower bound."""

    now: Timestamp
    count: int
    truncated: bool
    latest: list[RejectedEvent]


class PoolOverview(PoolCounts, kw_only=True):
    """`now` is the worker's clock. Jobs are counted by state and waiting ones by `code`, and nodes by status."""

    pool: str
    now: Timestamp
    policy: str
    deferring: bool
    placing: bool
    shadow: bool
    canary: Annotated[bool, Meta(description="Whether the latest canary is running, or was rolled back.")]
    degraded: dict[str, str]
