"""Only a deferral, a pause or a choice of region counts as a saving."""

from typing import Any

import pytest

from policies.contract.decisions import End, Stop
from policies.contract.values import DAY, HOUR
from tests.policies.planner.planner_driver import GridPoolDriver, build_grid_events
from tests.policies.pool_driver import build_event, build_job, build_node

FALLING_CARBON = [400, 400, 300, 300, 200, 200, 100, 100, 100, 500, 500, 500]


def build_pool(*events: dict[str, Any], **settings: Any) -> GridPoolDriver:
    return GridPoolDriver(
        build_node("a", 8, region="A", gpu=1), *build_grid_events("A", "carbon", FALLING_CARBON), *events, **settings
    )


def build_gpu_job(name: str, runtime: str = "1h", **fields: Any) -> dict[str, Any]:
    return build_job(name, **{"gpu": 1, "runtime": runtime, "watts": 1000} | fields)


def get_saved_kg(pool: GridPoolDriver) -> float:
    pool.run_until(DAY)
    assert {record.state for record in pool.scheduler.state.jobs.values()} == {"finished"}
    return pool.get_savings()["carbon_saved_kg"]


def test_queueing_for_capacity_saves_nothing() -> None:
    assert get_saved_kg(build_pool(build_gpu_job("first", "2h"), build_gpu_job("second", "2h"))) == pytest.approx(0)


def test_waiting_for_quota_or_a_dependency_saves_nothing() -> None:
    jobs = [build_gpu_job(name, "2h", gpu=0, queue="q") for name in ("first", "second")]
    pool = build_pool(
        *jobs, build_gpu_job("child", gpu=0, queue="q", after=["second"]), queues={"q": {"limit": {"cpu": 1}}}
    )
    assert get_saved_kg(pool) == pytest.approx(0)
    assert pool.get_start_time("child") == 4 * HOUR


@pytest.mark.parametrize("fields", [{}, {"deadline": 10 * HOUR}], ids=["urgent", "flexible"])
def test_waiting_while_placement_is_paused_saves_nothing(fields: dict[str, Any]) -> None:
    pool = build_pool({"type": "pool.switch", "placing": False}, build_gpu_job("j", **fields))
    pool.run_until(7 * HOUR)
    pool.send_events({"type": "pool.switch", "placing": True})
    assert get_saved_kg(pool) == pytest.approx(0)


def test_retry_backoff_saves_nothing() -> None:
    pool = build_pool(build_gpu_job("j", "2h", retries=1), scheduling={"retry_backoff": "1h"})
    pool.send_events(build_event("job.failed", "j"), now=HOUR)
    assert get_saved_kg(pool) == pytest.approx(0)
    assert pool.get_end_time("j") == 4 * HOUR


def test_pause_for_a_power_limit_saves_nothing() -> None:
    pool = build_pool(build_gpu_job("j", "3h", pausable=True))
    pool.send_events(*build_grid_events("A", "power_limit", [10], start=HOUR, step=5 * HOUR), now=60)
    assert get_saved_kg(pool) == pytest.approx(0)
    assert pool.get_decisions(Stop)


def test_deferral_is_credited_from_the_moment_at_which_capacity_was_free() -> None:
    pool = build_pool(build_gpu_job("blocker", "2h"), build_gpu_job("j", deadline=10 * HOUR))
    assert get_saved_kg(pool) == pytest.approx(0.2)
    assert "100 g of CO2e, against 300 g" in pool.get_last_decision(End, "j").reason


@pytest.mark.parametrize("restarts", [False, True])
def test_deferred_jobs_do_not_all_claim_the_same_idle_capacity(restarts: bool) -> None:
    pool = build_pool(*(build_gpu_job(f"j{index}", deadline=10 * HOUR) for index in range(3)))
    if restarts:
        pool.run_until(0.5 * HOUR)
        pool.restart_scheduler()
        pool.send_events(*build_grid_events("A", "carbon", FALLING_CARBON))
    assert get_saved_kg(pool) == pytest.approx(0.4 + 0.4 + 0.3 - 3 * 0.1)


def test_deferred_jobs_do_not_all_claim_the_same_quota() -> None:
    jobs = [build_gpu_job(f"j{index}", gpu=0, queue="q", deadline=10 * HOUR) for index in range(3)]
    assert get_saved_kg(build_pool(*jobs, queues={"q": {"limit": {"cpu": 1}}})) == pytest.approx(1.1 - 0.3)


def test_pause_by_the_planner_is_credited_net_of_its_restart() -> None:
    pool = GridPoolDriver(
        build_node("a", region="A", gpu=1), *build_grid_events("A", "carbon", [100, 100, 900, 900, 100, 100, 100, 900])
    )
    pool.send_events(build_gpu_job("j", "4h", pausable=True, deadline=7.5 * HOUR))
    saved_kg = get_saved_kg(pool)
    assert len(pool.get_decisions(Stop)) == 1
    restart_hours = pool.settings.planner.restart / HOUR
    assert saved_kg == pytest.approx(2.0 - 0.9 * restart_hours - 0.4)


@pytest.mark.parametrize(("is_home_full", "expected_kg"), [(False, 0.3), (True, 0)])
def test_another_region_is_a_saving_only_if_home_had_capacity(is_home_full: bool, expected_kg: float) -> None:
    pool = build_pool(build_node("b", region="B", gpu=1), *build_grid_events("B", "carbon", [100] * 12))
    pool.send_events(
        *[build_gpu_job("blocker", home="A")] * is_home_full, build_gpu_job("j", home="A", regions=["A", "B"])
    )
    assert get_saved_kg(pool) == pytest.approx(expected_kg)
    assert pool.get_regions("j") == ["B"]


def test_outage_before_the_report_of_its_end_is_not_billed_to_the_job() -> None:
    pool = build_pool(build_job("j", watts=36_000), budgets={"default": {"carbon_kg": 1}})
    pool.restart_scheduler(now=320)
    pool.send_events(*build_grid_events("A", "carbon", FALLING_CARBON))
    pool.send_events(build_event("job.started", "j", time=5), build_event("job.finished", "j", time=25))
    pool.run_until(500)
    savings = pool.get_savings()
    assert (savings["energy_kwh"], savings["budgets"][0]["carbon_kg"]) == pytest.approx((0.2, 0.08))


def test_small_saving_reports_limiting_factors() -> None:
    queued = build_pool(build_gpu_job("first", "2h"), build_gpu_job("second", "2h"))
    queued.run_until(12 * HOUR)
    assert [sentence.partition(":")[0] for sentence in queued.get_savings()["limits"]] == ["Load", "Slack"]
    assert "Load: 50% of the energy" in queued.get_savings()["limits"][0]
    flat = GridPoolDriver(
        build_node("a", region="A", gpu=1),
        *build_grid_events("A", "carbon", [300] * 24),
        build_gpu_job("j", max_delay="12h"),
    )
    flat.run_until(12 * HOUR)
    assert flat.get_savings()["limits"] == [
        "Flat grid: an average day's best hour is 0% below its mean carbon intensity."
    ]


def test_late_job_with_an_understated_runtime_is_counted() -> None:
    pool = build_pool(build_gpu_job("j", deadline=HOUR + 60))
    pool.send_events(build_event("job.finished", "j"), now=3 * HOUR)
    assert (pool.get_savings()["late_jobs"], pool.get_savings()["understated_jobs"]) == (1, 1)
