"""Seeded fuzzing. Each parser accepts its input or reports a cause, and never outputs a payload or a secret."""

import logging
import sys
from functools import reduce
from pathlib import Path

import msgspec
import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from policies.contract.convert import convert_value
from policies.contract.events import Grid, Metric
from policies.contract.parse import parse_event
from policies.errors import InvalidEventError, SettingsError
from streams.formats.event_files import read_events
from streams.runtime.log_formatting import JsonLogFormatter, TextLogFormatter
from streams.settings.kafka import KafkaSettings, TeamSettings
from streams.settings.loading import Settings, iterate_setting_fields, load_settings
from streams.worker.intake.events import EventRouter, GridRouter
from streams.worker.intake.metrics import MetricRouter
from streams.worker.intake.teams import TeamRouter
from tests.policies.pool_driver import PoolDriver, build_job, build_node
from tests.streams.connectors.fuzzing import EDGE_CASE_VALUES, mutate_bytes, mutate_json
from tests.streams.worker.conftest import FakeKafkaRecord, create_worker_context
from tests.streams.worker.test_routing import count_samples, get_rejections, get_routed_events

deterministic_settings = settings(derandomize=True, database=None, deadline=None, max_examples=200)
CONTEXT = create_worker_context(KafkaSettings(partitions=2, teams={"ml": TeamSettings()}))
TOPICS, SECRET = CONTEXT.topics, "hidden-3e1a"
TIMESTAMP = "2027-01-05T08:00:00Z"
EVENTS = [
    build_job(
        "a", "500m", memory="4.1Gi", gpu=0.5, runtime="1h30m", deadline=TIMESTAMP, payload={"env": [SECRET]}, time=5
    ),
    build_job(
        "b", replicas=2, after=["a"], regions=["DE"], selector={"k": "v"}, max_delay="2d", queue="ml/x", priority=1
    ),
    build_job(
        "c", home="DE", data="1G", latency={"to": "DE", "max_ms": 5}, resources={"fpga": 1}, give_up_after=9, watts=5
    ),
    build_job(
        "d", gpu_memory="8Gi", tier="bronze", pausable=True, retries=1, affinity={"group": "g"}, runtime="forever"
    ),
    build_node("n", gpu=2, gpu_memory="40Gi", reserved={"cpu": "1", "gpu": 1}, running=[{"job": "x", "attempt": 1}]),
    build_node(
        "m", region="DE", watts_idle=10, watts_max=90, price_per_hour=1, labels={"k": "v"}, resources={"fpga": 2}
    ),
    {"type": "job.finished", "job": "x", "attempt": 1, "replica": 0, "cpu_used": "250m", "time": TIMESTAMP},
    {"type": "job.updated", "job": "x", "priority": 1, "deadline": TIMESTAMP, "max_delay": "5m"},
    {"type": "metric", "node": "n", "cpu": 0.5, "watts": 120, "time": TIMESTAMP},
    {"type": "grid", "region": "DE", "start": TIMESTAMP, "duration": "15m", "carbon": 212, "price": -4.1},
    {"specversion": "1.0", "id": "1", "source": "x", "type": "job.submitted", "data": build_job("e", payload=SECRET)},
]
OBJECTS = list(map(orjson.dumps, EVENTS))
RECORDS = [*OBJECTS, orjson.dumps(EVENTS), b"\n".join(OBJECTS)]
SETTINGS_TOML = f"""
objective = {{ carbon = 1.0, cost = 0 }}
[queues.ml]
limit = {{ cpu = "500m", memory = "4Gi" }}
guarantee.gpu = 1
[scheduling]
grace = "30s"
[worker]
token = "{SECRET}-{SECRET}"
[kafka]
broker = "a:1,b:2"
sasl = {{ username = "u", password = "{SECRET}" }}
teams.ml = {{ tiers = ["gold"], pools = ["p"] }}
[connectors]
host_pattern = "(a)"
watttime.password = "{SECRET}"
""".encode()


@pytest.fixture(scope="module")
def input_path(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return tmp_path_factory.mktemp("fuzz") / "input"


@deterministic_settings
@given(mutate_bytes(RECORDS) | mutate_json(RECORDS[:-1]))
def test_a_record_is_routed_or_rejected_with_a_cause(value: bytes) -> None:
    routers = {TOPICS.jobs: EventRouter, TOPICS.nodes: EventRouter, TOPICS.teams["ml"]: TeamRouter}
    for topic, router_type in (routers | {TOPICS.grid: GridRouter, TOPICS.metrics: MetricRouter}).items():
        router = router_type(CONTEXT)
        router.route_records([FakeKafkaRecord(topic, value)])
        outgoing = router.flush_records()
        assert outgoing or orjson.loads(value) == []
        reasons = [rejection["reason"] for rejection in get_rejections(outgoing)]
        assert not [reason for reason in reasons if "unreadable" in reason or SECRET in reason]
        count_samples(outgoing)
        for event in get_routed_events(outgoing):  # which the pool's owner can decode
            assert router_type is not TeamRouter or event.within_queue.split("/")[0] == "ml"


@settings(deterministic_settings, max_examples=100)
@given(st.lists(mutate_json(OBJECTS[:-1]) | st.sampled_from(OBJECTS), min_size=1, max_size=8))
def test_valid_event_is_scheduled_and_journalled_without_error(values: list[bytes]) -> None:
    pool = PoolDriver(build_node("first"), build_job("x"))
    for value in values:
        try:
            event = parse_event(orjson.loads(value), 1.0)
        except InvalidEventError:
            continue
        if not isinstance(event, Metric | Grid):
            msgspec.json.encode(pool.send_events(event))
    running = pool.get_running_jobs()
    pool.restart_scheduler()
    assert pool.get_running_jobs() == running


@deterministic_settings
@given(
    mutate_bytes([*RECORDS[-2:], orjson.dumps(build_job("a", actual={"runtime": "1h"}))]) | mutate_json(RECORDS[-2:-1])
)
def test_an_event_file_gives_events_in_order_or_a_cause(input_path: Path, content: bytes) -> None:
    input_path.write_bytes(content)
    try:
        event_file = read_events(input_path)
        message, times = " ".join(event_file.problems), [event.time for event in event_file.events]
    except InvalidEventError as error:
        message, times = str(error), []
    assert times == sorted(times)
    assert SECRET not in message


def describe_settings(input_path: Path | None) -> str:
    try:
        return repr(load_settings(input_path))
    except SettingsError as error:
        return str(error)


@deterministic_settings
@given(mutate_bytes([SETTINGS_TOML]))
def test_a_settings_file_loads_or_names_a_cause(input_path: Path, content: bytes) -> None:
    input_path.write_bytes(content)
    assert SECRET not in describe_settings(input_path)


def test_every_setting_accepts_or_rejects_edge_case_values_by_name(input_path: Path) -> None:
    input_path.write_bytes(SETTINGS_TOML)
    assert describe_settings(input_path).startswith("Settings(")
    for key, _ in iterate_setting_fields():
        for value in (*EDGE_CASE_VALUES, float("nan"), {"a": {"b": 1}}, "a{99999999999}(b)"):
            try:
                convert_value(reduce(lambda inner, name: {name: inner}, reversed(key.split(".")), value), Settings)
            except ValueError as error:
                assert "`" in str(error), (key, value)  # noqa: PT017


@pytest.mark.parametrize("text", ["[" * 5_000, "9" * 5_000, "1\nother = 2", "{a = "], ids=range(4))
def test_malformed_environment_variable_is_rejected(text: str, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("LOWTIDE_KAFKA_PARTITIONS", text)
    assert "`kafka.partitions`" in describe_settings(None)


@pytest.mark.parametrize("formatter", [TextLogFormatter(), JsonLogFormatter()])
def test_traceback_shows_frames_and_redacts_library_messages(formatter: logging.Formatter) -> None:
    def raise_chained_error() -> None:
        try:
            int(SECRET)
        except ValueError as error:
            raise InvalidEventError("safe text") from error

    try:
        raise_chained_error()
    except InvalidEventError:
        output = formatter.format(
            logging.makeLogRecord({"name": "lowtide", "msg": "A fault.", "exc_info": sys.exc_info()})
        )
    assert all(text in output for text in ("in raise_chained_error", "ValueError", "InvalidEventError: safe text"))
    assert SECRET not in output
