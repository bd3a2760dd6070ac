"""The reference pages, checked against the code."""

import re
from pathlib import Path
from typing import get_args

import orjson
import pytest
from jsonschema import Draft202012Validator
from prometheus_client import REGISTRY

import streams.worker.worker  # noqa: F401  (it registers every metric)
from policies.contract import events, parse
from policies.contract.decisions import AnyDecision, decode_decision
from policies.contract.schemas import build_event_schema
from policies.queries.entity_queries import REMEDY_BY_WAIT_CODE
from policies.queueing.queues import MAX_DEPTH, MAX_QUEUES
from streams.http.gauges import PoolGauges
from streams.http.openapi import ENDPOINTS
from streams.http.responses import MAX_PAGE_SIZE
from streams.http.shapes.common import MAX_SEARCH_LENGTH
from streams.http.shapes.nodes import NodeStatus
from streams.kafka.topics import Topics
from streams.settings.kafka import KafkaSettings
from streams.worker.intake.records import MAX_EVENTS_PER_RECORD, MAX_INPUT_BYTES

DOCS_DIRECTORY = Path(__file__).parents[3] / "docs"


def read_section(page: str, title: str) -> str:
    return (DOCS_DIRECTORY / page).read_text().split(f"\n## {title}\n")[1].split("\n## ")[0]


def build_endpoint_rows() -> list[str]:
    return [
        f"| `{path}` | {endpoint.summary} | {', '.join(f'`{name}`' for name in endpoint.parameters.split())} |"
        for path, endpoint in ENDPOINTS.items()
    ]


def find_table_row(text: str, name: str) -> str:
    return next(line for line in text.splitlines() if line.startswith("|") and f"`{name}`" in line.split("|")[1])


def test_the_endpoint_table_matches_the_openapi_endpoints():
    assert [
        line for line in read_section("api.md", "HTTP").splitlines() if line.startswith("| `/")
    ] == build_endpoint_rows()


def test_every_public_topic_is_listed():
    public_topics = {name for name in Topics(KafkaSettings()).build_configs() if ".internal." not in name}
    assert set(re.findall(r"^\| `(\S+)`", read_section("api.md", "Topics"), re.MULTILINE)) == public_topics


@pytest.mark.parametrize("name", parse.EVENT_TYPES)
def test_every_event_is_listed_with_its_fields(name):
    text = (
        read_section("api.md", "Job fields")
        if name == "job.submitted"
        else find_table_row(read_section("api.md", "Events"), name)
    )
    fields = set(parse.EVENT_TYPES[name].__struct_fields__) - {"time", "pool", "values", "within_queue"}
    assert fields <= set(re.findall(r"`(\w+)`", text))


@pytest.mark.parametrize("decision_type", get_args(AnyDecision))
def test_every_decision_is_listed_with_its_fields(decision_type):
    text = read_section("api.md", "Decisions")
    introduction = text.partition("\n|")[0]
    assert set(decision_type.__struct_fields__) <= set(
        re.findall(r"`(\w+)`", introduction + find_table_row(text, decision_type.__struct_config__.tag))
    )


def test_every_cause_of_waiting_is_listed():
    assert REMEDY_BY_WAIT_CODE.keys() <= set(
        re.findall(r"`(\w+)`", find_table_row(read_section("api.md", "Decisions"), "defer"))
    )


def test_the_examples_are_valid():
    submits, decisions = (
        re.findall(r"^\{.*", read_section("api.md", title), re.MULTILINE) for title in ("Events", "Decisions")
    )
    for event in map(orjson.loads, submits):
        Draft202012Validator(build_event_schema()).validate(event)
        parse.parse_event(event, 0)
    assert len(submits) > 1
    assert len([decode_decision(line.encode()) for line in decisions]) > 1


@pytest.mark.parametrize(
    ("item", "limit"),
    [
        ("A record", f"{MAX_INPUT_BYTES // 2**20} MiB and {MAX_EVENTS_PER_RECORD:,} events"),
        ("A payload", f"{parse.MAX_PAYLOAD_BYTES // 1024} KiB, nested {parse.MAX_PAYLOAD_DEPTH} deep"),
        ("A gang", f"{events.MAX_REPLICAS:,} replicas"),
        ("A node", f"{events.MAX_GPUS_PER_NODE} GPUs"),
        (
            "A sample",
            f"{events.MAX_METRICS_PER_SAMPLE:,} metrics, with names of {parse.MAX_METRIC_NAME_LENGTH} characters",
        ),
        ("Queues", f"{MAX_QUEUES:,} in a pool, {MAX_DEPTH} deep"),
        ("An HTTP list", f"{MAX_PAGE_SIZE:,} items a page, and a search of {MAX_SEARCH_LENGTH} characters"),
    ],
)
def test_the_documented_limits_match_the_constants(item, limit):
    assert f"| {item} | {limit} |" in read_section("api.md", "Limits")


def test_the_metrics_table_matches_the_registered_metrics():
    families = [
        family for family in (*REGISTRY.collect(), *PoolGauges().collect()) if family.name.startswith("lowtide")
    ]
    names = {family.name + {"counter": "_total", "info": "_info"}.get(family.type, "") for family in families}
    assert set(re.findall(r"`(lowtide_\w+)`", read_section("operations.md", "Metrics"))) == names


def test_the_dashboard_defines_every_node_status_and_cause_of_waiting():
    assets = DOCS_DIRECTORY.parent / "streams/http/dashboard/assets"
    for file_name, keys in (("terms.js", get_args(NodeStatus)), ("components.js", REMEDY_BY_WAIT_CODE)):
        assert set(keys) <= set(re.findall(r'^  "?([\w ]+)"?: "', (assets / file_name).read_text(), re.MULTILINE))
