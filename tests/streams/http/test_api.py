"""The OpenAPI document and the schemas, checked against a real worker."""

import copy
import re
from types import SimpleNamespace
from typing import Any
from urllib.parse import quote

import orjson
import pytest
from aiohttp import web
from jsonschema import Draft202012Validator
from openapi_spec_validator import validate
from prometheus_client.parser import text_string_to_metric_families

from streams.http import openapi, routes
from streams.http.gauges import GAUGES
from streams.settings.loading import Settings
from tests.live import wait_until
from tests.streams.http.sample_pool import HTML_INJECTION, TERMINAL_ESCAPES

PATH_PARAMETER_VALUES = {
    "job": ["done", "runs", "held", "misspelt", HTML_INJECTION, "unknown"],
    "node": ["site-node", HTML_INJECTION, "never-up", "unknown"],
    "region": ["site-region", TERMINAL_ESCAPES],
}
PREVIEW_JOBS = [
    {"job": "p", "cpu": 1},
    {"job": "p", "cpu": 1, "runtime": "1h", "max_delay": "12h", "home": "site-region"},
]


def forbid_additional_properties(document: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of `document` whose schemas reject undeclared fields."""
    document = copy.deepcopy(document)
    for schema in document["components"]["schemas"].values():
        if "properties" in schema:
            schema.setdefault("additionalProperties", False)
    return document


def build_request_paths(path: str) -> list[str]:
    if path == "/preview":
        return [
            f"/preview?pool=site&job={quote(orjson.dumps(job))}"
            for job in (*PREVIEW_JOBS, {"job": "done", "cpu": 1}, {})
        ]
    parameter = next(iter(re.findall(r"{(\w+)}", path)), "")
    paths = [
        path.replace(f"{{{parameter}}}", quote(name, safe="")) for name in PATH_PARAMETER_VALUES.get(parameter, [""])
    ]
    return [
        *(f"{concrete_path}?pool=site" for concrete_path in paths),
        *(paths[0] + query for query in ("", "?pool=none", "?limit=0")),
    ]


def test_the_document_is_valid_and_names_every_route(shared_worker):
    validate(shared_worker.wait_for_response("/openapi.json"))
    backend = SimpleNamespace(context=SimpleNamespace(settings=Settings()))
    routes.add_routes(app := web.Application(), backend)
    served = {resource.canonical for resource in app.router.resources()}
    assert {path for path in served if not path.startswith("/assets/")} == set(openapi.ENDPOINTS)


@pytest.mark.parametrize("path", openapi.ENDPOINTS)
def test_every_response_matches_its_schema_and_contains_no_payload(shared_worker, site, path):
    document, statuses = forbid_additional_properties(shared_worker.wait_for_response("/openapi.json")), set()
    if path in ("/models", "/sources", "/accuracy", "/forecasts"):
        shared_worker.wait_for_response(path)
    for request in build_request_paths(path):
        status, body = shared_worker.get(request)
        (content,) = document["paths"][path]["get"]["responses"][str(status)]["content"].values()
        Draft202012Validator(content["schema"] | {"components": document["components"]}).validate(body)
        assert "secret-payload" not in str(body)
        statuses.add(status)
    assert 200 in statuses or path == "/canary"


def test_published_decisions_match_the_served_schema(shared_worker, site):
    decisions = site.decisions.find_values(pool="site")
    assert {decision["type"] for decision in decisions} >= {"place", "defer", "end", "reject"}
    validator = Draft202012Validator(shared_worker.wait_for_response("/schemas/decisions.json"))
    for decision in decisions:
        validator.validate(decision)


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("order=newest&limit=2", ["misspelt", HTML_INJECTION]),
        ("order=newest&after=held", ["runs", "done"]),
        ("state=running,finished", ["done", "runs"]),
        ("q=ADA+vision", ["runs"]),
        ("queue=ml", ["runs"]),
        ("state=waiting&code=capacity", [HTML_INJECTION]),
    ],
)
def test_jobs_are_filtered_and_ordered(shared_worker, site, query, expected):
    assert [job["job"] for job in shared_worker.wait_for_response(f"/jobs?pool=site&{query}")["jobs"]] == expected


def test_counts_follow_every_filter_except_the_state(shared_worker, site):
    body = shared_worker.wait_for_response("/jobs?pool=site&q=n&state=running&counts=true&limit=1")
    assert (body["counts"]["finished"], body["counts"]["running"]) == (1, 1)
    assert shared_worker.wait_for_response("/jobs?pool=site&queue=ml&counts=true")["counts"] == {"running": 1}
    assert shared_worker.wait_for_response("/nodes?pool=site&q=site-node&status=down&counts=true")["counts"] == {
        "up": 1
    }


def test_a_refused_event_is_listed_with_its_reason(shared_worker, site):
    assert wait_until(lambda: shared_worker.wait_for_response("/rejections")["latest"])[0]["reason"]


@pytest.mark.parametrize(
    "query",
    ["state=runing", "order=old", "order=newest&after=gone", "q=" + "x" * 201, "limit=²", "late=1", "since=today"],
)
def test_the_error_names_the_invalid_parameter(shared_worker, site, query):
    status, body = shared_worker.get(f"/jobs?pool=site&{quote(query, safe='=&')}")
    assert status == 400
    assert f"`{query.split('&')[-1].split('=')[0]}`" in body["error"]


def test_a_deferred_job_is_planned_in_the_low_carbon_hours(shared_worker, site):
    grid = shared_worker.wait_for_response("/grid/site-region?pool=site")
    levels = zip(grid["booked"]["cpu"], grid["running"]["cpu"], grid["carbon"]["p50"], strict=True)
    assert {carbon for total, running, carbon in levels if total > running} == {100}
    assert grid["carbon"]["past"][-1] == 500
    assert [run["job"] for run in grid["planned_runs"]] == ["held"]
    assert (max(grid["planned"]["cpu"]), grid["planned"]["cpu"][0]) == (2, 0)


def test_metrics_describe_the_pool(shared_worker, site):
    families = text_string_to_metric_families(shared_worker.wait_for_response("/metrics"))
    samples = [sample for family in families for sample in family.samples if sample.labels.get("pool") == "site"]

    def sum_samples(name: str, **labels: str) -> float:
        return sum(
            sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items()
        )

    expected = GAUGES.keys() - {"scale_nodes", "wanted_nodes"}  # these exist only after a `scale` decision
    assert {sample.name for sample in samples} >= {f"lowtide_{name}" for name in expected}
    assert (sum_samples("lowtide_jobs", state="waiting"), sum_samples("lowtide_wait_seconds_count")) == (2, 2)
    assert sum_samples("lowtide_allocated", region="site-region", resource="gpu") == 1
    assert sum_samples("lowtide_energy_kwh") > 0


def test_a_trace_context_reaches_the_decisions_from_a_field_or_a_header(shared_client):
    field, header = (f"00-{digit * 32}-{digit * 16}-01" for digit in "ab")
    contexts_by_job = {"both": ({"traceparent": field}, header), "header": ({}, header), "broken": ({}, "00-zz")}
    for job, (fields, header_value) in contexts_by_job.items():
        event = {"type": "job.submitted", "pool": shared_client.pool, "job": job, "cpu": 1} | fields
        shared_client.send_raw_records(
            shared_client.topics.jobs, orjson.dumps(event), headers={"traceparent": header_value}
        )
    assert [shared_client.wait_for_decision("defer", job).get("traceparent") for job in contexts_by_job] == [
        field,
        header,
        None,
    ]
