"""The OpenAPI document, generated from `ENDPOINTS`."""

import re
from functools import cache
from importlib.metadata import version
from typing import Any, NamedTuple, get_args

import msgspec

from policies.queries.read_models.canary import CanaryReport
from policies.state.lifecycle import JobState
from streams.http.responses import DEFAULT_PAGE_SIZE, MAX_PAGE_SIZE
from streams.http.shapes import carbon, common, jobs, nodes, schedules

JsonObject = dict[str, Any]
STRING_SCHEMA = {"type": "string"}
PARAMETERS: dict[str, tuple[str, JsonObject]] = {
    "pool": ("The pool.", STRING_SCHEMA | {"default": "default"}),
    "limit": (
        "The page size.",
        {"type": "integer", "minimum": 1, "maximum": MAX_PAGE_SIZE, "default": DEFAULT_PAGE_SIZE},
    ),
    "after": ("The `next` of the previous page.", STRING_SCHEMA),
    "q": ("Words that must all occur, ignoring case.", STRING_SCHEMA | {"maxLength": common.MAX_SEARCH_LENGTH}),
    "state": ("Comma-separated states.", {"type": "array", "items": {"enum": get_args(JobState)}}),
    "queue": ("Only this queue and its descendants.", STRING_SCHEMA),
    "user": ("Only this user's jobs.", STRING_SCHEMA),
    "name": ("Only jobs with this name.", STRING_SCHEMA),
    "pattern": ("Only jobs whose id matches this shell-style pattern.", STRING_SCHEMA),
    "array": ("Only the tasks of this array.", STRING_SCHEMA),
    "by": ("Comma-separated groupings.", {"type": "array", "items": {"enum": ["queue", "user", "region", "month"]}}),
    "until": ("The first date after the period, in UTC.", STRING_SCHEMA | {"format": "date"}),
    "code": ("Only jobs that are waiting or were rejected with this code.", STRING_SCHEMA),
    "late": ("Only jobs that missed their `deadline` or `max_delay`.", {"type": "boolean"}),
    "since": ("Exclude jobs that ended before this time or, for a report, usage before this date.", STRING_SCHEMA),
    "counts": ("Also count the matches in each state or status, whichever is selected.", {"type": "boolean"}),
    "order": ("Sort by id, or by descending submit time.", {"enum": ["id", "newest"], "default": "id"}),
    "region": ("Nodes in this region.", STRING_SCHEMA),
    "status": ("Nodes with this status.", {"enum": get_args(nodes.NodeStatus)}),
    "metric": ("The metric whose history is shown. Default: `cpu`.", STRING_SCHEMA),
    "job": ("A `job.submitted` event, as JSON.", STRING_SCHEMA),
}


class Endpoint(NamedTuple):
    summary: str
    response_type: Any  # a type, or the media type of a response that is not JSON
    parameters: str = ""
    needs_token: bool = True


ENDPOINTS = {
    "/": Endpoint("The dashboard.", "text/html", needs_token=False),
    "/healthz": Endpoint("Liveness probe.", common.HealthResponse, needs_token=False),
    "/readyz": Endpoint(
        "Readiness probe: whether the worker has recovered its pools.", common.ReadinessResponse, needs_token=False
    ),
    "/metrics": Endpoint("This worker's Prometheus metrics.", "text/plain"),
    "/openapi.json": Endpoint("This API, as OpenAPI 3.1.", JsonObject),
    "/schemas/events.json": Endpoint("The JSON Schema of events.", JsonObject),
    "/schemas/decisions.json": Endpoint("The JSON Schema of decisions.", JsonObject),
    "/pools": Endpoint("Every pool, and its worker.", common.PoolList),
    "/overview": Endpoint("A pool's job and node counts, regions and switches.", common.PoolOverview, "pool"),
    "/jobs": Endpoint(
        "A page of jobs.",
        jobs.JobPage,
        "pool q state queue user name pattern array code late since counts order limit after",
    ),
    "/jobs/{job}": Endpoint("A job and its timeline.", jobs.JobDetail, "pool"),
    "/jobs/{job}/explain": Endpoint("A job, its cause of waiting and its evaluated options.", jobs.Explanation, "pool"),
    "/preview": Endpoint("The decision that a job would get (dry run).", jobs.Preview, "pool job"),
    "/nodes": Endpoint("A page of nodes.", nodes.NodePage, "pool q region status counts limit after"),
    "/nodes/{node}": Endpoint("A node and the attempts assigned to it.", nodes.NodeDetail, "pool"),
    "/fleet": Endpoint("The load and allocation of every node.", nodes.FleetUtilization, "pool"),
    "/queues": Endpoint("Queues, with share and usage.", jobs.QueuePage, "pool queue limit after"),
    "/schedules": Endpoint("A page of schedules.", schedules.SchedulePage, "pool limit after"),
    "/report": Endpoint("Usage and savings by group, for a period.", carbon.UsageReport, "pool by since until"),
    "/savings": Endpoint("Energy, carbon and cost against the baseline.", carbon.SavingsReport, "pool queue"),
    "/savings/history": Endpoint("Savings over time, for the retained jobs.", carbon.SavingsHistory, "pool"),
    "/grid/{region}": Endpoint(
        "Carbon and price for 48 hours, and the planned jobs.", carbon.RegionGridDetail, "pool limit"
    ),
    "/canary": Endpoint("The latest canary's A/B report.", CanaryReport, "pool"),
    "/rejections": Endpoint("Events refused in the last 24 hours, in all pools.", common.RejectedEventList),
    "/forecasts": Endpoint("Each node's load forecast.", nodes.ForecastPage, "limit after"),
    "/forecasts/{node}": Endpoint("One node's load forecast.", nodes.Forecast),
    "/accuracy": Endpoint("The accuracy of load forecasts, by metric.", nodes.AccuracyReport),
    "/accuracy/{node}": Endpoint(
        "One node's accuracy, history and forecast attribution.", nodes.NodeAccuracy, "metric"
    ),
    "/models": Endpoint("The load models, and the one in use.", JsonObject),
    "/sources": Endpoint("The status of each connector.", JsonObject, "limit"),
}


@cache
def build_openapi_document() -> JsonObject:
    json_types = {
        path: endpoint.response_type
        for path, endpoint in ENDPOINTS.items()
        if not isinstance(endpoint.response_type, str)
    }
    (error, *response_schemas), components = msgspec.json.schema_components(
        [common.ErrorResponse, *json_types.values()], ref_template="#/components/schemas/{name}"
    )
    schemas, forecast = dict(zip(json_types, response_schemas, strict=True)), components["Forecast"]
    forecast["additionalProperties"] = forecast["properties"].pop("metrics")["additionalProperties"]
    forecast["required"].remove("metrics")
    forecast["description"] = "Each further field is a metric, such as `cpu`."
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "Lowtide",
            "version": version("lowtide"),
            "description": "Read-only, from any worker. Clients must ignore unknown fields.",
        },
        "paths": {
            path: {"get": _build_operation(path, endpoint, schemas.get(path), error)}
            for path, endpoint in ENDPOINTS.items()
        },
        "components": {"schemas": components, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    }


def _build_operation(path: str, endpoint: Endpoint, schema: JsonObject | None, error: JsonObject) -> JsonObject:
    path_parameters, query_parameters = re.findall(r"{(\w+)}", path), endpoint.parameters.split()
    responses = {
        "200": _build_response(
            endpoint.summary, schema or STRING_SCHEMA, "application/json" if schema else endpoint.response_type
        )
    }
    if query_parameters:
        responses["400"] = _build_response("A parameter is invalid.", error)
    if path_parameters or "pool" in query_parameters:
        responses["404"] = _build_response("Not found.", error)
    if endpoint.needs_token:
        responses["401"] = _build_response("The worker has a token, and the request lacks it.", error)
    if endpoint.needs_token or path == "/readyz":
        responses["503"] = _build_response("Still recovering.", error if endpoint.needs_token else schema)
    return {
        "operationId": "_".join(["get", *re.findall(r"[a-z]+", path)]) if path != "/" else "get_dashboard",
        "summary": endpoint.summary,
        "security": [{"token": []}, {}] if endpoint.needs_token else [],
        "parameters": [
            *({"name": name, "in": "path", "required": True, "schema": STRING_SCHEMA} for name in path_parameters),
            *map(_build_query_parameter, query_parameters),
        ],
        "responses": responses,
    }


def _build_query_parameter(name: str) -> JsonObject:
    description, schema = PARAMETERS[name]
    parameter = {"name": name, "in": "query", "description": description, "schema": schema}
    return parameter | {"required": name == "job", "explode": False}


def _build_response(description: str, schema: object, media_type: str = "application/json") -> JsonObject:
    return {"description": description, "content": {media_type: {"schema": schema}}}
