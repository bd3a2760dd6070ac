"""The worker's implementation of the HTTP API's `QueryBackend`."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import aiohttp
import msgspec

from policies.scheduler.cycle import Scheduler
from policies.state.pool import PoolState
from streams.connectors.status_report import WorkerSourceStatus
from streams.http.backend import JobArchive, QueryContext
from streams.http.shapes.nodes import MetricAccuracy, NodeAccuracy
from streams.worker.forecast.accuracy import build_node_accuracy
from streams.worker.forecast.models.registry import list_models
from streams.worker.policy.pools import build_preview_scheduler

if TYPE_CHECKING:
    from streams.worker.worker import Worker


class WorkerQueryBackend:
    def __init__(self, worker: "Worker") -> None:
        self.context: QueryContext = worker.context
        self.url = worker.url
        self._worker, self._forecasts = worker, worker.forecasts

    def is_ready(self) -> bool:
        return self._worker.is_ready

    def get_shard_owners(self) -> Mapping[int, str]:
        return self._worker.owners

    def get_http_session(self) -> aiohttp.ClientSession:
        return self._worker.app.http_client

    def get_schedulers(self) -> Mapping[str, Scheduler]:
        return self._worker.get_schedulers()

    def get_shard_schedulers(self, shard: int) -> Mapping[str, Scheduler] | None:
        pools = self._worker.agents[shard].pools
        return None if pools is None else pools.schedulers

    def get_job_archive(self, shard: int) -> JobArchive:
        return self._worker.agents[shard].archive_index

    def build_preview_scheduler(self, pool: str) -> Scheduler:
        return build_preview_scheduler(self._worker.context, self._worker.signals, PoolState(pool))

    def is_load_history_ready(self, shard: int) -> bool:
        return self._forecasts.is_shard_ready(shard)

    def get_forecast(self, node: str) -> bytes | None:
        document: bytes | None = self._worker.table.get(node.encode())
        return document

    def iter_forecasts(self) -> Iterator[tuple[str, bytes]]:
        for key, document in self._worker.table.items():
            if document and self.context.get_shard(node := key.decode()) in self.context.shards:
                yield node, document

    async def get_accuracy(self) -> dict[str, MetricAccuracy]:
        reports = await self._forecasts.thread.call_function(self._forecasts.state.get_accuracy, self.context.shards)
        return msgspec.convert(reports, dict[str, MetricAccuracy])

    async def get_node_accuracy(self, node: str, metric: str | None) -> NodeAccuracy:
        return await self._forecasts.thread.call_function(build_node_accuracy, self._forecasts.forecaster, node, metric)

    def describe_models(self) -> dict[str, Any] | None:
        model, server = self._forecasts.forecaster.model, self._forecasts.model_server
        if model is None or not server.loaded.is_set():
            return None
        return {"serving": model.version, "models": list_models(server.registry)}

    async def get_source_status(self) -> WorkerSourceStatus:
        return await self._worker.connectors.get_status()
