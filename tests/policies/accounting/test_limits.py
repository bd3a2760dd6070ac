from pathlib import Path

import pandas as pd
import pytest

from policies.contract.decisions import Defer, End, Place, Scale, Stop, Throttle
from policies.contract.values import DAY, HOUR
from tests.policies.planner.planner_driver import GridPoolDriver, build_grid_events
from tests.policies.pool_driver import build_event, build_job, build_node, parse_timestamp

POWER_LIMIT = build_grid_events("A", "power_limit", [1000], start=2 * HOUR)


def test_start_above_power_limit_is_denied() -> None:
    pool = GridPoolDriver(
        build_node("a", 8, region="A", watts_idle=100), *build_grid_events("A", "power_limit", [1000], step=DAY)
    )
    pool.send_events(*(build_job(f"j{index}", runtime="1h", watts=400) for index in range(3)))
    assert len(pool.get_running_jobs()) == 2
    assert pool.get_last_decision(Defer).code == "power_limit"
    assert "400 W to 900 W in A, whose power limit is 1,000 W" in pool.get_last_decision(Defer).reason
    pool.run_until(HOUR)
    assert len(pool.get_decisions(Place)) == 3


def test_power_limit_of_another_pool_is_ignored() -> None:
    pool = GridPoolDriver(
        build_node("a", region="A"),
        *build_grid_events("A", "power_limit", [0], pool="other"),
        build_job("j", watts=400),
    )
    assert pool.get_running_jobs() == {"j"}


def test_non_pausable_job_does_not_overlap_power_limit() -> None:
    pool = GridPoolDriver(
        build_node("a", region="A"),
        *POWER_LIMIT,
        build_job("long", runtime="4h", watts=1500),
        build_job("short", runtime="1h", watts=1500),
    )
    pool.run_until(DAY)
    assert (pool.get_start_time("short"), pool.get_start_time("long")) == (0, 3 * HOUR)


def test_pausable_job_is_paused_during_power_limit() -> None:
    pool = GridPoolDriver(
        build_node("a", region="A"), *POWER_LIMIT, build_job("j", runtime="4h", watts=1500, pausable=True)
    )
    pool.run_until(DAY)
    assert 1.9 * HOUR < parse_timestamp(pool.get_last_decision(Stop).time) < 2 * HOUR
    assert [parse_timestamp(placement.time) for placement in pool.get_decisions(Place)] == [0, 3 * HOUR]


def test_plan_avoids_power_limit_in_lowest_carbon_hour() -> None:
    pool = GridPoolDriver(
        build_node("a", region="A"), *POWER_LIMIT, *build_grid_events("A", "carbon", [400, 200, 100, 400, 400])
    )
    pool.send_events(build_job("j", runtime="1h", watts=1500, deadline=5 * HOUR))
    pool.run_until(DAY)
    assert pool.get_start_time("j") == HOUR


def test_unannounced_limit_throttles_and_unthrottles_nodes() -> None:
    pool = GridPoolDriver(
        build_node("a", region="A", watts_idle=200, throttle=True), build_job("j", runtime="4h", watts=1500)
    )
    pool.send_events(*POWER_LIMIT, now=HOUR)
    pool.run_until(DAY)
    assert [(item.watts, parse_timestamp(item.time)) for item in pool.get_decisions(Throttle)] == [
        (1000, 2 * HOUR - 60),
        (None, 3 * HOUR),
    ]


def test_idle_nodes_are_recommended_for_power_down_when_nothing_else_meets_the_limit() -> None:
    pool = GridPoolDriver(build_node("a", region="A"), build_job("j", runtime="4h", watts=900))
    pool.send_events(build_node("spare", region="A", watts_idle=300), *POWER_LIMIT)
    pool.run_until(DAY)
    assert [item.idle for item in pool.get_decisions(Scale)] == [("spare",)]


@pytest.mark.parametrize("regions", ["AA", "AB"])
def test_owned_nodes_fill_before_rented_nodes(regions: str) -> None:
    feeds = [*build_grid_events("A", "carbon", [300], price=80), *build_grid_events("B", "carbon", [280], price=80)]
    pool = GridPoolDriver(
        build_node("rented", 1, region=regions[1], price_per_hour=1), build_node("own", 1, region=regions[0]), *feeds
    )
    pool.send_events(build_job("first"))
    pool.send_events(build_job("second"))
    assert (pool.get_node_names("first"), pool.get_node_names("second")) == (["own"], ["rented"])


def test_spot_job_falls_back_to_on_demand_before_deadline() -> None:
    spot = build_node("spot", spot=True, price_per_hour=1)
    pool = GridPoolDriver(
        spot, build_node("on-demand", price_per_hour=3), build_job("j", runtime="4h", deadline=10 * HOUR, pausable=True)
    )
    for hour, event in enumerate([build_event("node.down", "spot"), spot, build_event("node.down", "spot")], 1):
        pool.run_until(hour * HOUR)
        pool.send_events(event)
    pool.run_until(DAY)
    assert [placement.slots[0].node for placement in pool.get_decisions(Place)] == ["spot", "spot", "on-demand"]
    assert 8 * HOUR < pool.get_end_time("j") <= 10 * HOUR


@pytest.mark.slow
def test_spot_trace_meets_all_deadlines_at_lower_rent(shared: Path) -> None:
    trace, rents = pd.read_parquet(shared / "data/grid/spot_v100_1node.parquet"), []
    spot = build_node("spot", 1, spot=True, price_per_hour=1)
    for _, zone in trace[trace.offset_s < 10 * DAY].groupby("zone"):
        changes = zone[zone.instances_available.diff() != 0]
        events = [
            (float(time), spot if is_available else build_event("node.down", "spot"))
            for time, is_available in zip(changes.offset_s, changes.instances_available, strict=True)
        ]
        for day in range(10):
            events.append((day * DAY, build_job(f"j{day}", runtime="12h", deadline=(day + 1) * DAY, pausable=True)))
        pool = GridPoolDriver(spot, build_node("on-demand", 1, price_per_hour=3))
        for time, event in sorted(events, key=lambda item: item[0]):
            pool.run_until(time)
            pool.send_events(event)
        pool.run_until(11 * DAY)
        assert all(parse_timestamp(pool.get_last_decision(End, f"j{day}").time) <= (day + 1) * DAY for day in range(10))
        rents.append(pool.get_savings()["node_cost"] / (10 * 12 * 3))
    assert max(rents) <= 1
    assert sum(rents) / len(rents) < 0.7


@pytest.mark.parametrize(("nodes", "expected_node"), [(["spot", "on-demand"], "on-demand"), (["spot"], "spot")])
def test_low_slack_job_uses_spot_node_only_as_fallback(nodes: list[str], expected_node: str) -> None:
    pool = GridPoolDriver(*(build_node(name, spot=name == "spot") for name in nodes))
    pool.send_events(build_job("j", runtime="1h", deadline=1.1 * HOUR, pausable=True), now=1)
    pool.run_until(1)
    assert pool.get_node_names("j") == [expected_node]
