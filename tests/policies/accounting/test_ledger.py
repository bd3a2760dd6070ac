from typing import Any

import pytest

from policies.contract.decisions import Defer, End
from policies.contract.values import DAY, HOUR
from tests.policies.planner.planner_driver import GridPoolDriver, build_grid_events
from tests.policies.pool_driver import build_event, build_job, build_node, parse_timestamp


def run_deferred_job(carbon: list[int]) -> GridPoolDriver:
    """Return a pool with hourly intensities `carbon` that has run a 1 kW, 2-hour job deferred for two hours."""
    pool = GridPoolDriver(build_node("a", region="A"), *build_grid_events("A", "carbon", carbon))
    pool.send_events(build_job("j", runtime="2h", watts=1000, home="A", deadline=5 * HOUR))
    pool.run_until(5 * HOUR)
    return pool


def test_savings_are_counted_over_the_whole_run() -> None:
    pool = run_deferred_job([400, 400, 100, 200])
    total = pool.get_savings()
    assert (total["carbon_kg"], total["baseline_carbon_kg"]) == pytest.approx((0.3, 0.8))
    assert (total["power"], total["intensity"]) == ("stated", "average")
    assert "300 g of CO2e, against 800 g" in pool.get_last_decision(End).reason


def test_late_grid_revision_turns_saving_into_loss() -> None:
    pool = run_deferred_job([400, 400, 100, 200])
    pool.send_events(*build_grid_events("A", "carbon", [700], start=2 * HOUR), now=DAY)
    total = pool.get_savings()
    assert (total["jobs"], total["carbon_saved_kg"], total["carbon_lost_kg"]) == pytest.approx((1, -0.1, 0.1))


def test_grid_replay_after_restart_preserves_totals() -> None:
    pool = run_deferred_job([400, 400, 100, 200])
    before = pool.get_savings()
    pool.restart_scheduler(now=DAY)
    for hour, carbon in enumerate([400, 400, 100, 200]):
        pool.send_events(*build_grid_events("A", "carbon", [carbon], start=hour * HOUR), now=DAY + 100 * hour)
        assert pool.get_savings()["carbon_kg"] == pytest.approx(before["carbon_kg"])
    assert pool.get_savings()["carbon_saved_kg"] == pytest.approx(before["carbon_saved_kg"])


def test_no_saving_is_claimed_where_there_is_no_data() -> None:
    pool = GridPoolDriver(build_node("b", region="B"), *build_grid_events("A", "carbon", [400]))
    pool.send_events(build_job("j", runtime="1h", watts=1000, home="A", regions=["B"]))
    pool.run_until(DAY)
    total = pool.get_savings()
    assert (total["carbon_saved_kg"], total["no_carbon_kwh"]) == (0, 1)


def test_pue_rent_and_transfers_are_charged() -> None:
    feeds = [*build_grid_events("A", "carbon", [400], price=100), *build_grid_events("B", "carbon", [100], price=-20)]
    pool = GridPoolDriver(
        build_node("b", region="B", price_per_hour=2), *feeds, regions={"A": {"egress_per_gb": 0.1}, "B": {"pue": 1.5}}
    )
    pool.send_events(build_job("j", runtime="1h", watts=1000, home="A", regions=["B"], data="10G", queue="ml"))
    pool.run_until(DAY)
    [line] = pool.get_savings()["queues"]
    expected = {
        "energy_kwh": 1.5,
        "carbon_kg": 0.15,
        "energy_cost": -0.03,
        "node_cost": 0.5,
        "transfer_cost": 1,
        "baseline_cost": 1.47,
    }
    assert {name: line[name] for name in expected} == pytest.approx(expected)


def test_rent_outside_home_region_is_negative_saving() -> None:
    feeds = [*build_grid_events("A", "carbon", [400]), *build_grid_events("B", "carbon", [100])]
    pool = GridPoolDriver(
        build_node("a", region="A"), build_node("b", region="B", price_per_hour=2), *feeds, objective={"cost": 0}
    )
    pool.send_events(build_job("j", runtime="1h", watts=1000, home="A", regions=["A", "B"]))
    pool.run_until(DAY)
    assert (pool.get_savings()["carbon_saved_kg"], pool.get_savings()["cost_saved"]) == pytest.approx((0.3, -0.5))


def test_each_month_is_charged_only_its_own_part_of_a_long_job() -> None:
    pool = GridPoolDriver(
        build_node("a", region="A"), *build_grid_events("A", "carbon", [1000], step=40 * DAY), now=30 * DAY
    )
    pool.send_events(build_job("j", runtime="25h", watts=1000))
    pool.run_until(33 * DAY)
    months = [(line["month"], line["jobs"], round(line["carbon_kg"])) for line in pool.get_savings()["months"]]
    assert months == [("1970-01", 1, 24), ("1970-02", 0, 1)]


def test_work_lost_to_preemption_is_charged_and_not_in_the_baseline() -> None:
    pool = GridPoolDriver(
        build_node("a", 1, region="A"),
        *build_grid_events("A", "carbon", [100] * 9),
        build_job("b", runtime="2h", watts=1000, tier="bronze"),
    )
    pool.send_events(build_job("g", runtime="1h", watts=0, tier="gold"), now=HOUR)
    pool.run_until(DAY)
    assert (pool.get_savings()["carbon_kg"], pool.get_savings()["baseline_carbon_kg"]) == pytest.approx((0.3, 0.2))


@pytest.mark.parametrize(
    ("fields", "measured", "kwh", "power"),
    [
        ({}, False, 0.029, "modelled"),
        ({"watts_idle": 100, "watts_max": 500}, False, 0.2, "modelled"),
        ({}, True, 0.15, "measured"),
    ],
)
def test_power_is_stated_fitted_or_assumed(fields: dict[str, Any], measured: bool, kwh: float, power: str) -> None:
    pool = GridPoolDriver(build_node("a", 8, **fields))
    for step in range(40 * measured):
        pool.scheduler.accounting.observe_watts("a", step / 40, 80 + 300 * step / 40)
    pool.send_events(build_job("j", cpu=4, runtime="1h"))
    pool.run_until(DAY)
    assert (pool.get_savings()["energy_kwh"], pool.get_savings()["power"]) == (pytest.approx(kwh), power)


def test_job_is_charged_for_the_cores_that_it_reports() -> None:
    pool = GridPoolDriver(build_node("a", 8, watts_idle=100, watts_max=500), build_job("j", cpu=4))
    pool.send_events(build_event("job.finished", "j", cpu_used=1), now=HOUR)
    assert pool.get_savings()["energy_kwh"] == pytest.approx(0.05)


def test_exhausted_budget_blocks_queue_until_next_month() -> None:
    pool = GridPoolDriver(
        build_node("a", region="A"),
        *build_grid_events("A", "carbon", [1000], step=40 * DAY),
        budgets={"ml": {"carbon_kg": 1}},
    )
    pool.send_events(
        *(build_job(name, runtime="1h", watts=1000, queue="ml/vision") for name in ("first", "second")),
        build_job("other"),
    )
    assert pool.get_running_jobs() == {"first", "other"}
    assert (pool.get_last_decision(Defer).code, parse_timestamp(pool.get_last_decision(Defer).until or "")) == (
        "budget",
        31 * DAY,
    )
    pool.send_events(build_event("job.finished", "other"))
    pool.run_until(32 * DAY)
    assert pool.get_start_time("second") == 31 * DAY
