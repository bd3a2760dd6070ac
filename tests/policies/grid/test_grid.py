import math
from typing import Any

import pytest
from hypothesis import given
from hypothesis import strategies as st

from policies.contract.decisions import Place
from policies.contract.values import DAY, HOUR
from policies.errors import LowtideError
from policies.grid.interval_series import IntervalSeries
from policies.queries.carbon_queries import build_grid_forecast
from tests.policies.planner.planner_driver import GridPoolDriver, build_grid_events
from tests.policies.pool_driver import build_job, build_node, parse_timestamp


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(1, 8), st.integers(-5, 5), st.integers(0, 4)), max_size=12))
def test_latest_issue_time_wins_in_any_insertion_order(intervals: list[tuple[int, int, int, int]]) -> None:
    series, latest = IntervalSeries(), dict[int, tuple[int, int]]()
    for start, length, value, issue_time in intervals:
        series.put_interval(start * HOUR, (start + length) * HOUR, value, issue_time)
        series.get_hourly_means(issue_time, 20)
        latest |= {
            index: (issue_time, value)
            for index in range(start, start + length)
            if issue_time >= latest.get(index, (0,))[0]
        }
    expected = [latest[index][1] if index in latest else math.nan for index in range(30)]
    assert series.get_hourly_means(4, 30).tolist() == pytest.approx(expected[4:], nan_ok=True)
    total = sum(value for _, value in latest.values())
    assert series.compute_integral(0, 30 * HOUR, 0) == (total * HOUR, (30 - len(latest)) * HOUR)


@pytest.mark.parametrize(
    ("midnight", "slot_count"), [("2026-10-25T00:00:00+02:00", 100), ("2026-03-29T00:00:00+01:00", 92)]
)
def test_daylight_saving_day_uses_its_cheapest_hour_once(midnight: str, slot_count: int) -> None:
    start = parse_timestamp(midnight)
    cheapest = parse_timestamp(f"{midnight[:10]}T01:00:00Z")
    prices = [-5 if 0 <= start + 900 * index - cheapest < HOUR else 90 for index in range(slot_count)]
    pool = GridPoolDriver(
        build_node("a", region="DE"), *build_grid_events("DE", "price", prices, start, 900), now=start
    )
    pool.send_events(build_job("j", runtime="1h", watts=1000, deadline=start + 900 * slot_count))
    pool.run_until(start + 2 * DAY)
    assert [parse_timestamp(place.time) for place in pool.get_decisions(Place)] == [cheapest]


@pytest.mark.parametrize(("day", "utc_hour"), [("2026-10-23", 20), ("2026-10-26", 21)])
def test_tariff_uses_local_time(day: str, utc_hour: int) -> None:
    tariff = [{"price": 300}, {"price": 100, "start": "22:00", "end": "06:00"}]
    noon = parse_timestamp(f"{day}T12:00:00Z")
    pool = GridPoolDriver(
        build_node("a", region="DE"), now=noon, regions={"DE": {"timezone": "Europe/Berlin", "tariff": tariff}}
    )
    pool.send_events(build_job("j", runtime="1h", watts=1000, deadline=noon + DAY))
    pool.run_until(noon + DAY)
    assert pool.get_start_time("j") == noon + (utc_hour - 12) * HOUR
    assert pool.get_savings()["cost_saved"] == pytest.approx(0.2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"regions": {"A": {"tariff": [{"price": 1, "days": ["mon"]}]}}}, "no price for tue 00:00"),
        ({"regions": {"A": {"tariff": [{"price": 1, "start": "7am"}]}}}, "quarter of an hour"),
        ({"regions": {"A": {"timezone": "Berlin"}}}, "not a time zone"),
        ({"rates": {"EUR": 1.1}}, "needs a `currency`"),
        ({"planner": {"slot": "7m"}}, "divide an hour"),
    ],
)
def test_invalid_settings_raise_with_their_cause(settings: dict[str, Any], message: str) -> None:
    with pytest.raises((LowtideError, ValueError), match=message):
        GridPoolDriver(**settings)


@pytest.mark.parametrize("field", ["carbon", "price"])
def test_low_final_value_is_not_extrapolated(field: str) -> None:
    pool = GridPoolDriver(build_node("a", region="A"), *build_grid_events("A", field, [300] * 95 + [50], step=1800))
    pool.send_events(build_job("j", runtime="3h", watts=1000, deadline=4 * DAY))
    pool.run_until(4 * DAY)
    assert pool.get_start_time("j") <= 45 * HOUR


def create_three_region_pool(*feeds: dict[str, Any], **settings: Any) -> GridPoolDriver:
    return GridPoolDriver(*(build_node(name, region=name) for name in "CBA"), *feeds, now=2 * DAY, **settings)


@pytest.mark.parametrize("deadline", [{}, {"deadline": 3 * DAY}], ids=["now", "flexible"])
def test_region_with_a_stale_or_missing_feed_is_not_selected(deadline: dict[str, Any]) -> None:
    pool = create_three_region_pool(
        *build_grid_events("A", "carbon", [200], 2 * DAY), *build_grid_events("B", "carbon", [50], 17 * HOUR)
    )
    pool.send_events(build_job("j", runtime="1h", watts=1000, **deadline))
    assert pool.get_regions("j") == ["A"]
    assert "the carbon feed of B is stale (its last value ended 30 h ago)" in pool.get_last_decision(Place).reason
    assert "C has no carbon feed" in pool.get_last_decision(Place).reason


def test_jobs_start_immediately_if_all_feeds_are_stale() -> None:
    pool = create_three_region_pool(*build_grid_events("B", "carbon", [500, 50] * 9))
    pool.send_events(build_job("j", runtime="1h", watts=1000, deadline=3 * DAY))
    assert "stale" in pool.get_last_decision(Place, "j").reason


def test_marginal_intensity_is_not_ranked_against_average() -> None:
    pool = create_three_region_pool(
        *build_grid_events("A", "carbon", [300], 2 * DAY),
        *build_grid_events("B", "carbon", [10], 2 * DAY, kind="marginal"),
    )
    pool.send_events(build_job("j"))
    assert pool.get_regions("j") == ["A"]
    assert "B reports marginal intensity" in pool.get_last_decision(Place).reason


@pytest.mark.parametrize(("rates", "region"), [({}, "A"), ({"GBP": 1.2}, "B"), ({"GBP": 2.5}, "A")])
def test_prices_are_compared_only_with_an_exchange_rate(rates: dict[str, float], region: str) -> None:
    feeds = [
        *build_grid_events("A", "price", [100], 2 * DAY, currency="EUR"),
        *build_grid_events("B", "price", [50], 2 * DAY, currency="GBP"),
    ]
    pool = create_three_region_pool(*feeds, currency="EUR", rates=rates)
    pool.send_events(build_job("j"))
    assert pool.get_regions("j") == [region]


def test_grid_query_returns_the_forecast_and_planned_runs() -> None:
    pool = GridPoolDriver(build_node("a", region="A"), *build_grid_events("A", "carbon", [400, 100, 400]))
    pool.send_events(build_job("j", cpu=2, runtime="1h", watts=1000, deadline=3 * HOUR))
    view = build_grid_forecast(pool.scheduler, 0, "A")
    assert view
    assert view.carbon.p50[:9] == [400] * 4 + [100] * 4 + [400]
    runs = pool.planner.get_planned_runs(pool.now, include_running=True)
    assert [(run.start, run.end, run.cpu) for run in runs] == [(HOUR, 2 * HOUR, 2)]
    assert view.price is None
    assert build_grid_forecast(pool.scheduler, 0, "nowhere") is None


@pytest.mark.parametrize("field", ["carbon", "price", "power_limit"])
def test_value_with_a_future_timestamp_can_be_corrected(field: str) -> None:
    pool = GridPoolDriver(build_node("a", region="A"), *build_grid_events("A", field, [100], step=DAY, time=365 * DAY))
    pool.send_events(*build_grid_events("A", field, [5000], step=DAY), now=60)
    view = build_grid_forecast(pool.scheduler, 60, "A")
    assert view
    assert (view.power_limit[0] if field == "power_limit" else getattr(view, field).now) == 5000


@pytest.mark.parametrize(
    ("field", "values", "warning"),
    [("carbon", [0.7], "looks like kg/kWh"), ("carbon", [700, 0.7], "looks like kg/kWh"), ("price", [0.3], "per kWh")],
)
def test_feed_in_another_unit_is_excluded_and_reported(field: str, values: list[float], warning: str) -> None:
    start = 2 * DAY - HOUR * (len(values) - 1)
    pool = create_three_region_pool(
        *build_grid_events("A", field, [100], 2 * DAY), *build_grid_events("B", field, values, start)
    )
    pool.send_events(build_job("j"))
    assert pool.get_regions("j") == ["A"]
    assert warning in pool.get_last_decision(Place).reason
    assert warning in pool.scheduler.modes["grid-units"]
    pool.send_events(*build_grid_events("B", field, [50], 2 * DAY), build_job("corrected"))
    assert (pool.get_regions("corrected"), pool.scheduler.modes) == (["B"], {})


def test_tariff_per_kwh_is_excluded() -> None:
    pool = create_three_region_pool(
        *build_grid_events("A", "price", [100], 2 * DAY), regions={"B": {"tariff": [{"price": 0.3}]}}
    )
    pool.send_events(build_job("j"))
    assert pool.get_regions("j") == ["A"]


@pytest.mark.parametrize(("carbon", "settings"), [(0, {}), (1, {}), (0.5, {"regions": {"B": {"check_units": False}}})])
def test_region_with_near_zero_carbon_can_be_selected(carbon: float, settings: dict[str, Any]) -> None:
    pool = create_three_region_pool(
        *build_grid_events("A", "carbon", [100], 2 * DAY),
        *build_grid_events("B", "carbon", [carbon], 2 * DAY),
        **settings,
    )
    pool.send_events(build_job("j"))
    assert (pool.get_regions("j"), pool.scheduler.modes) == (["B"], {})
