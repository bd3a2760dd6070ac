"""Registers all routes, and serves the probes, the metrics and the schemas."""

from collections.abc import Callable
from functools import cache

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from policies.contract.schemas import build_decision_schema, build_event_schema
from streams.http import dashboard, openapi
from streams.http.authentication import build_auth_middleware
from streams.http.backend import QueryBackend
from streams.http.forecasts import ForecastRoutes
from streams.http.gauges import PoolGauges
from streams.http.peers import PeerClient
from streams.http.pools import PoolRoutes
from streams.http.rejections import RejectionRoutes
from streams.http.responses import build_http_error, build_json_response
from streams.http.shapes.common import ErrorResponse, HealthResponse, ReadinessResponse
from streams.http.time_slicing import QueryRunner

DOCUMENT_BUILDERS = {
    "/openapi.json": openapi.build_openapi_document,
    "/schemas/events.json": cache(build_event_schema),
    "/schemas/decisions.json": cache(build_decision_schema),
}


def add_routes(app: web.Application, backend: QueryBackend) -> None:
    context, peers, runner = backend.context, PeerClient(backend), QueryRunner(backend.context)

    async def get_health(_: web.Request) -> web.Response:
        return build_json_response(HealthResponse("ok"))

    async def get_readiness(_: web.Request) -> web.Response:
        readiness = ReadinessResponse(backend.is_ready(), sorted(context.shards), sorted(context.modes.causes))
        return build_json_response(readiness, 200 if readiness.ready else 503)

    async def get_metrics(_: web.Request) -> web.Response:
        await (gauges := PoolGauges()).measure_pools(backend.get_schedulers(), runner, context.clock.now())
        body = generate_latest() + generate_latest(gauges)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    app.add_routes(
        [web.get("/healthz", get_health), web.get("/readyz", get_readiness), web.get("/metrics", get_metrics)]
    )
    app.add_routes([web.get(path, _build_document_handler(builder)) for path, builder in DOCUMENT_BUILDERS.items()])
    app.add_routes(dashboard.get_routes())
    app.add_routes(ForecastRoutes(backend, peers).get_routes())
    app.add_routes(PoolRoutes(backend, peers, runner).get_routes())
    app.add_routes(RejectionRoutes(context).get_routes())
    app.on_response_prepare.append(_add_headers)
    app.middlewares.append(build_auth_middleware(context.settings.worker))
    app.middlewares.append(_convert_routing_errors)


def _build_document_handler(build_document: Callable[[], object]) -> Handler:
    async def get_document(_: web.Request) -> web.Response:
        return build_json_response(build_document())

    return get_document


@web.middleware
async def _convert_routing_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Replace the router's plain-text 404 and 405 responses with JSON errors."""
    if (routing_error := request.match_info.http_exception) is None:
        return await handler(request)
    if routing_error.status == web.HTTPNotFound.status_code:
        raise build_http_error(web.HTTPNotFound, "No such path: /openapi.json lists them.")
    response = build_json_response(ErrorResponse("HTTP is read-only: events go to Kafka."), routing_error.status)
    response.headers["Allow"] = "GET, HEAD"
    return response


async def _add_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.setdefault("Cache-Control", "no-store")
    response.headers["X-Content-Type-Options"] = "nosniff"
