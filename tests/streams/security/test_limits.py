"""Each documented limit accepts a value at the limit and rejects one above it."""

from collections.abc import Callable
from typing import Any

import pytest

from forecasting.load.fleet import FleetForecaster
from policies.contract.parse import parse_event
from policies.errors import InvalidEventError
from streams.worker.intake.events import EventRouter
from tests.policies.pool_driver import PoolDriver, build_job, build_node
from tests.streams.worker.test_routing import TOPICS, get_rejections, get_routed_events, route_values


def build_nested_list(depth: int) -> Any:
    return [build_nested_list(depth - 1)] if depth else 1


def build_sample(**values: float) -> dict[str, Any]:
    return {"type": "metric", "node": "n", **values}


@pytest.mark.parametrize(
    ("build_event", "limit", "expected_message"),
    [
        (lambda size: build_job("a", payload=build_nested_list(size)), 64, "nested"),
        (lambda size: build_job("a", payload="x" * (size * 1024 - 8)), 256, "256 KiB"),
        (lambda size: build_job("a", replicas=size), 10_000, "replicas"),
        (lambda size: build_job("a" * size), 512, "job"),
        (lambda size: build_job("a", after=["b"] * size), 10_000, "after"),
        (lambda size: build_node("n", labels=dict.fromkeys(map(str, range(size)), "")), 1_000, "labels"),
        (lambda size: build_sample(**{"m" * size: 1}), 128, "name"),
        (lambda size: build_sample(**{f"m{index}": 1 for index in range(size)}), 1_000, "1000"),
    ],
)
def test_an_events_size_is_limited(build_event: Callable[[int], Any], limit: int, expected_message: str) -> None:
    parse_event(build_event(limit), 0)
    with pytest.raises(InvalidEventError, match=expected_message):
        parse_event(build_event(limit + 1), 0)


@pytest.mark.parametrize("depth", [300, 1_020, 50_000])
@pytest.mark.parametrize("field", [b"payload", b"selector", b"unknown"])
def test_deep_nesting_rejects_only_that_event(field: bytes, depth: int) -> None:
    nested_record = b'{"type":"job.submitted","job":"a","cpu":1,"%b":%b}' % (field, b"[" * depth + b"]" * depth)
    outgoing = route_values(EventRouter, TOPICS.jobs, nested_record + b'\n{"type":"job.cancelled","job":"b"}')
    (rejection,) = get_rejections(outgoing)
    assert "unreadable" not in rejection["reason"]
    assert get_routed_events(outgoing)[-1].job == "b"


def test_a_pools_nodes_are_limited() -> None:
    pool = PoolDriver(
        build_node("a"), build_node("b"), build_node("c"), build_node("a", cpu=8), scheduling={"max_nodes": 2}
    )
    assert pool.refusals == ["pool default already has its limit of 2 nodes"]


def test_a_nodes_metric_names_are_limited() -> None:
    fleet = FleetForecaster(lazy=True)
    for index in range(513):
        fleet.observe(f"m{index}", ["n"], [60.0], [1.0])
    assert (len(fleet.history.nodes["n"]), fleet.history.refused_samples) == (512, 1)
