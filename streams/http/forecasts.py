"""Routes for load forecasts, their accuracy, the load models, and the status of metric sources."""

from collections.abc import Sequence
from typing import Any

import msgspec
from aiohttp import web

from streams.connectors.status_report import WorkerSourceStatus, build_sources_report
from streams.http.backend import QueryBackend, UnknownSeriesError
from streams.http.peers import FORWARDED_HEADER, PeerClient
from streams.http.responses import (
    build_json_response,
    build_not_found_error,
    build_recovering_error,
    get_page_size,
    select_page,
)
from streams.http.shapes.nodes import AccuracyReport, ForecastPage, MetricAccuracy


class ForecastRoutes:
    def __init__(self, backend: QueryBackend, peers: PeerClient) -> None:
        self._backend, self._context, self._peers = backend, backend.context, peers

    def get_routes(self) -> list[web.RouteDef]:
        return [
            web.get("/forecasts", self.list_forecasts),
            web.get("/forecasts/{node:.+}", self.get_forecast),
            web.get("/accuracy", self.get_fleet_accuracy),
            web.get("/accuracy/{node:.+}", self.get_node_accuracy),
            web.get("/models", self.list_models),
            web.get("/sources", self.get_sources),
        ]

    async def get_forecast(self, request: web.Request) -> web.Response:
        node = request.match_info["node"]
        if (shard := self._context.get_shard(node)) not in self._context.shards:
            return await self._peers.forward_request(request, shard)
        if document := self._backend.get_forecast(node):
            return build_json_response(msgspec.Raw(document))
        if not self._backend.is_load_history_ready(shard):
            raise build_recovering_error()
        raise build_not_found_error("node, or none with a forecast yet")

    async def list_forecasts(self, request: web.Request) -> web.Response:
        if not (self._context.assignment_stable.is_set() and self._is_load_history_ready()):
            raise build_recovering_error()
        documents: dict[str, Any] = {node: msgspec.Raw(document) for node, document in self._backend.iter_forecasts()}
        peer_pages = await self._peers.gather_responses(request, request.raw_path, dict[str, Any])
        documents |= {document["node"]: document for page in peer_pages for document in page["forecasts"]}
        rows, cursor = select_page(request, documents)
        # If one peer filled the whole page, only its cursor shows that more items follow.
        cursor = cursor or next((page["next"] for page in peer_pages if page["next"]), None)
        return build_json_response(ForecastPage(rows, cursor))

    async def get_fleet_accuracy(self, request: web.Request) -> web.Response:
        if not self._is_load_history_ready():
            raise build_recovering_error()
        peer_reports = await self._peers.gather_responses(request, "/accuracy", AccuracyReport)
        return build_json_response(
            merge_accuracy_reports([AccuracyReport(await self._backend.get_accuracy()), *peer_reports])
        )

    async def get_node_accuracy(self, request: web.Request) -> web.Response:
        node = request.match_info["node"]
        if (shard := self._context.get_shard(node)) not in self._context.shards:
            return await self._peers.forward_request(request, shard)
        if not self._backend.is_load_history_ready(shard):
            raise build_recovering_error()
        try:
            return build_json_response(await self._backend.get_node_accuracy(node, request.query.get("metric")))
        except UnknownSeriesError as error:
            raise build_not_found_error(str(error)) from None

    async def list_models(self, _: web.Request) -> web.Response:
        if (models := self._backend.describe_models()) is None:
            raise build_recovering_error()
        return build_json_response(models)

    async def get_sources(self, request: web.Request) -> web.Response:
        if not (self._backend.is_ready() and self._is_load_history_ready()):
            raise build_recovering_error()
        status = await self._backend.get_source_status()
        if FORWARDED_HEADER in request.headers:
            return build_json_response(status)
        statuses = [status, *await self._peers.gather_responses(request, "/sources", WorkerSourceStatus)]
        return build_json_response(build_sources_report(statuses, self._context.clock.now(), get_page_size(request)))

    def _is_load_history_ready(self) -> bool:
        return all(map(self._backend.is_load_history_ready, self._context.shards))


def merge_accuracy_reports(reports: Sequence[AccuracyReport]) -> AccuracyReport:
    """Return the accuracy over all `reports`: counts are summed, and means are weighted by `windows`."""
    metrics = sorted({metric for report in reports for metric in report.metrics})
    return AccuracyReport(
        {
            metric: _merge_scores([report.metrics[metric] for report in reports if metric in report.metrics])
            for metric in metrics
        }
    )


def _merge_scores(scores: Sequence[MetricAccuracy]) -> MetricAccuracy:
    window_count = sum(score.windows for score in scores)

    def compute_weighted_mean(values: list[float | None]) -> float | None:
        total = sum((value or 0) * score.windows for value, score in zip(values, scores, strict=True))
        return total / window_count if window_count else None

    return MetricAccuracy(
        series=sum(score.series for score in scores),
        windows=window_count,
        mae={model: compute_weighted_mean([score.mae[model] for score in scores]) for model in scores[0].mae},
        in_band=compute_weighted_mean([score.in_band for score in scores]),
        above_peak=compute_weighted_mean([score.above_peak for score in scores]),
        served_by_baseline=sum(score.served_by_baseline for score in scores),
        drifting=sum(score.drifting for score in scores),
        anomalous=sum(score.anomalous for score in scores),
    )
