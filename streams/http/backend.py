"""The protocols through which the HTTP API reads a worker."""

import asyncio
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import aiohttp

from policies.queries.archive_segments import SegmentStore
from policies.scheduler.cycle import Scheduler
from streams.connectors.status_report import WorkerSourceStatus
from streams.http.shapes.nodes import MetricAccuracy, NodeAccuracy
from streams.kafka.topics import Topics
from streams.runtime.clock import Clock
from streams.runtime.supervision import DegradedModes
from streams.settings.loading import Settings


class QueryContext(Protocol):
    """The worker's settings, clock and shard assignment."""

    settings: Settings
    clock: Clock
    topics: Topics
    partition_counts: dict[str, int]  # by topic
    shards: frozenset[int]  # those that this worker owns
    assignment_stable: asyncio.Event  # clear during a rebalance
    modes: DegradedModes

    def get_shard(self, name: str) -> int: ...

    async def yield_to_scheduler(self) -> None: ...


class JobArchive(SegmentStore, Protocol):
    async def wait_until_loaded(self) -> None:
        """Wait briefly for the local index, if it is being rebuilt."""


class QueryBackend(Protocol):
    """The state of this worker's own shards. The routes forward requests for other shards to their owners."""

    context: QueryContext
    url: str

    def is_ready(self) -> bool: ...

    def get_shard_owners(self) -> Mapping[int, str]:
        """Return the URL of the worker that owns each shard."""

    def get_http_session(self) -> aiohttp.ClientSession: ...

    def get_schedulers(self) -> Mapping[str, Scheduler]:
        """Return the schedulers of all recovered shards, by pool."""

    def get_shard_schedulers(self, shard: int) -> Mapping[str, Scheduler] | None:
        """Return the schedulers of an owned `shard` by pool, or None while it recovers."""

    def get_job_archive(self, shard: int) -> JobArchive:
        """Return the archived jobs of an owned `shard`."""

    def build_preview_scheduler(self, pool: str) -> Scheduler:
        """Return a scheduler that has the grid data but no jobs or nodes."""

    def is_load_history_ready(self, shard: int) -> bool: ...

    def get_forecast(self, node: str) -> bytes | None:
        """Return the newest load forecast of `node`, as JSON."""

    def iter_forecasts(self) -> Iterator[tuple[str, bytes]]:
        """Yield each node of the owned shards with its newest load forecast, as JSON."""

    async def get_accuracy(self) -> dict[str, MetricAccuracy]:
        """Return the forecast accuracy over the owned shards, by metric."""

    async def get_node_accuracy(self, node: str, metric: str | None) -> NodeAccuracy:
        """Return the accuracy of `node` and the history of `metric`. Raises UnknownSeriesError."""

    def describe_models(self) -> dict[str, Any] | None:
        """Return the load models and the version in use, or None until one is loaded."""

    async def get_source_status(self) -> WorkerSourceStatus: ...


class UnknownSeriesError(LookupError):
    """A node has no samples, or none of the requested metric. The argument names what is missing."""
