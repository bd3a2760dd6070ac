import subprocess
import sys
from typing import Any

import msgspec
import numpy as np
import pytest

from policies.contract.decisions import Defer, Place, Stop
from policies.contract.events import JobSubmitted
from policies.contract.values import DAY, HOUR, MINUTE
from policies.planner.joint import JointPlanner
from policies.queries import entity_queries
from policies.settings.carbon import PlannerSettings
from tests.policies.planner.planner_driver import GridPoolDriver, build_grid_events
from tests.policies.pool_driver import build_event, build_job, build_node, parse_timestamp

CARBON_WITH_MINIMUM = [400, 400, 400, 100, 400, 400, 400, 400, 400, 400]


def build_flexible_job(name: str, hours: float = 1, deadline_hours: float = 9, **fields: Any) -> dict[str, Any]:
    return build_job(name, **{"runtime": hours * HOUR, "deadline": deadline_hours * HOUR, "watts": 1000} | fields)


def build_single_region_pool(carbon: list[int] = CARBON_WITH_MINIMUM, cpu: int = 4, **settings: Any) -> GridPoolDriver:
    return GridPoolDriver(build_node("a", cpu, region="A"), *build_grid_events("A", "carbon", carbon), **settings)


def test_job_is_deferred_to_lowest_carbon_hour_with_reason() -> None:
    pool = build_single_region_pool()
    pool.send_events(build_flexible_job("j"))
    defer = pool.get_last_decision(Defer, "j")
    assert (defer.code, parse_timestamp(defer.until or "")) == ("carbon", 3 * HOUR)
    assert all(part in defer.reason for part in ("100 gCO2e/kWh from 03:00", "400 gCO2e/kWh", "300 g", "5 h before"))
    pool.run_until(DAY)
    assert pool.get_start_time("j") == 3 * HOUR
    assert len(pool.get_decisions(Defer)) == 1


@pytest.mark.parametrize("fields", [{"runtime": "1h"}, {"deadline": 9 * HOUR}], ids=["no deadline", "no runtime"])
def test_inflexible_job_is_never_deferred(fields: dict[str, Any]) -> None:
    pool = build_single_region_pool()
    pool.send_events(build_job("j", watts=1000, **fields))
    assert pool.get_running_jobs() == {"j"}


@pytest.mark.parametrize("settings", [{"objective": {"carbon": 0, "cost": 0}}, {"planner": {"hold": False}}])
def test_settings_disable_deferral(settings: dict[str, Any]) -> None:
    pool = build_single_region_pool(**settings)
    pool.send_events(build_flexible_job("j"))
    assert pool.get_running_jobs() == {"j"}


def test_deferring_switch_releases_deferred_jobs() -> None:
    pool = build_single_region_pool()
    pool.send_events(build_flexible_job("j"))
    pool.send_events({"type": "pool.switch", "deferring": False}, now=60)
    assert pool.get_running_jobs() == {"j"}


@pytest.mark.parametrize(("carbon", "watts"), [([400, 400, 396, 400], 1000), ([400, 400, 100, 400], 0.1)])
def test_no_job_waits_for_a_negligible_gain(carbon: list[int], watts: int) -> None:
    pool = build_single_region_pool(carbon)
    pool.send_events(build_flexible_job("j", deadline_hours=4, watts=watts))
    assert pool.get_running_jobs() == {"j"}


def test_small_job_is_deferred_for_large_intensity_drop() -> None:
    pool = build_single_region_pool()
    pool.send_events(
        build_node("b", 64, region="B"),
        *build_grid_events("B", "carbon", [700] * 10),
        build_job("j", runtime="30m", deadline=9 * HOUR),
    )
    pool.run_until(DAY)
    assert pool.get_start_time("j") == 3 * HOUR


def test_update_weights_applies_to_new_jobs_and_preserves_plans() -> None:
    pool = build_single_region_pool()
    pool.send_events(build_flexible_job("before"))
    assert isinstance(pool.planner, JointPlanner)
    pool.planner.update_weights(PlannerSettings(min_saving=1))
    pool.send_events(build_flexible_job("after"), now=MINUTE)
    pool.run_until(DAY)
    assert (pool.get_start_time("before"), pool.get_start_time("after")) == (3 * HOUR, MINUTE)


def test_job_with_overstated_runtime_and_no_slack_still_migrates() -> None:
    feeds = [
        *build_grid_events("A", "carbon", [100] * 3 + [600] * 20),
        *build_grid_events("B", "carbon", [600] * 3 + [100] * 20),
    ]
    pool = GridPoolDriver(
        build_node("a", 50, region="A"),
        build_node("b", 50, region="B"),
        *feeds,
        build_flexible_job("first", 9, deadline_hours=30),
    )
    pool.send_events(*(build_job(f"j{index}", runtime="3h") for index in range(20)))
    pool.send_events(*(build_event("job.finished", f"j{index}") for index in range(20)), now=1.5 * HOUR)
    pool.send_events(build_flexible_job("j", 12, deadline_hours=12, pausable=True))
    pool.run_until(4 * HOUR)
    assert pool.get_regions("j") == ["A", "B"]


def test_best_slots_are_allocated_by_job_power() -> None:
    pool = build_single_region_pool([500, 400, 200, 100, 300, 500, 500, 500, 500], cpu=1)
    pool.send_events(
        build_flexible_job("small", watts=500),
        build_flexible_job("large", watts=4000),
        build_flexible_job("middle", watts=2000),
    )
    pool.run_until(DAY)
    assert [pool.get_start_time(name) / HOUR for name in ("large", "middle", "small")] == [3, 2, 4]


def test_deferred_job_is_replanned_for_earlier_deadline() -> None:
    pool = build_single_region_pool([400, 100, 100, 200, 200, 400, 400, 400, 400], cpu=1)
    pool.send_events(build_flexible_job("relaxed", 2))
    pool.send_events(build_flexible_job("urgent", 2, deadline_hours=3.25), now=10 * MINUTE)
    pool.run_until(DAY)
    assert pool.get_end_time("urgent") <= 3.25 * HOUR
    assert pool.get_end_time("relaxed") <= 9 * HOUR


def test_deferred_job_does_not_block_inflexible_job() -> None:
    pool = build_single_region_pool(cpu=1)
    pool.send_events(build_flexible_job("deferred"))
    pool.send_events(build_job("now", runtime="5h"), now=HOUR)
    assert pool.get_running_jobs() == {"now"}
    pool.run_until(DAY)
    assert pool.get_end_time("deferred") <= 9 * HOUR


@pytest.mark.parametrize("limit", ["max_delay", "give_up_after"])
def test_job_starts_within_its_start_limit(limit: str) -> None:
    pool = build_single_region_pool([400, 300, 200, 100, 50, 50, 50, 50, 50])
    pool.send_events(build_flexible_job("j", **{limit: "150m"}))
    pool.run_until(DAY)
    assert 2 * HOUR <= pool.get_start_time("j") <= 2.5 * HOUR


def test_new_deadline_or_forecast_changes_the_plan() -> None:
    pool = build_single_region_pool()
    pool.send_events(build_flexible_job("expedited"), build_flexible_job("moved"))
    pool.send_events(build_event("job.updated", "expedited", deadline=70 * MINUTE), now=5 * MINUTE)
    assert pool.get_running_jobs() == {"expedited"}
    pool.send_events(*build_grid_events("A", "carbon", [20], start=6 * HOUR), now=20 * MINUTE)
    assert parse_timestamp(pool.get_last_decision(Defer, "moved").until or "") == 6 * HOUR


def test_parent_deferral_respects_child_deadline() -> None:
    pool = build_single_region_pool([400] * 6 + [50] + [400] * 3)
    pool.send_events(build_flexible_job("parent"), build_flexible_job("child", deadline_hours=5, after=["parent"]))
    pool.run_until(DAY)
    assert pool.get_end_time("child") <= 5 * HOUR


@pytest.mark.parametrize(
    ("extra", "fields", "settings"),
    [
        ([], {"queue": "q"}, {"queues": {"q": {"limit": {"cpu": 1}}}}),
        ([build_node("tagged", 1, region="A", labels={"disk": "ssd"})], {"selector": {"disk": "ssd"}}, {}),
        ([build_node("card", 8, region="A", resources={"fpga": 1})], {"resources": {"fpga": 1}}, {}),
    ],
    ids=["queue limit", "selector", "counted device"],
)
def test_plan_respects_job_specific_capacity_limits(
    extra: list[dict[str, Any]], fields: dict[str, Any], settings: dict[str, Any]
) -> None:
    pool = build_single_region_pool([400, 400, 400, 400, 100, 100], cpu=64, **settings)
    pool.send_events(*extra, *(build_flexible_job(f"j{index}", deadline_hours=5.5, **fields) for index in range(4)))
    pool.run_until(DAY)
    assert max(pool.get_end_time(f"j{index}") for index in range(4)) <= 5.5 * HOUR


def test_pausable_job_migrates_only_within_allowed_regions() -> None:
    hours = {"A": [100] * 3 + [600] * 9, "B": [600] * 3 + [100] * 9, "C": [10] * 12}
    events = [
        event
        for name, carbon in hours.items()
        for event in (build_node(name, region=name), *build_grid_events(name, "carbon", carbon))
    ]
    pool = GridPoolDriver(
        *events,
        build_flexible_job("j", 6, deadline_hours=7.5, pausable=True, regions=["A", "B"]),
        build_flexible_job("gold", 6, deadline_hours=7.5, pausable=True, regions=["A", "B"], tier="gold"),
    )
    pool.run_until(DAY)
    assert pool.get_regions("j") == ["A", "B"]
    assert [(stop.job, stop.cause, parse_timestamp(stop.time)) for stop in pool.get_decisions(Stop)] == [
        ("j", "migrated", 3 * HOUR)
    ]


def test_pausable_job_is_paused_during_high_carbon_hours() -> None:
    pool = build_single_region_pool([100, 100, 900, 900, 100, 100, 900, 900, 900])
    pool.send_events(build_flexible_job("j", 3.75, pausable=True))
    pool.run_until(DAY)
    assert pool.get_last_decision(Stop, "j").cause == "paused"
    assert pool.get_savings()["carbon_kg"] == pytest.approx(0.375)


@pytest.mark.parametrize(("data", "region"), [("1Mi", "B"), ("5Ti", "A")])
@pytest.mark.parametrize("deadline", [{}, {"deadline": 3 * HOUR}], ids=["now", "flexible"])
def test_moving_data_is_weighed_against_the_gain(data: str, region: str, deadline: dict[str, Any]) -> None:
    feeds = [
        *build_grid_events("A", "carbon", [400] * 4, price=100),
        *build_grid_events("B", "carbon", [100] * 4, price=50),
    ]
    pool = GridPoolDriver(build_node("a", region="A"), build_node("b", region="B"), *feeds)
    pool.send_events(build_job("j", runtime="1h", watts=1000, home="A", regions=["A", "B"], data=data, **deadline))
    assert pool.get_regions("j") == [region]


@pytest.mark.parametrize(("objective", "hour"), [({"cost": 0}, 1), ({"carbon": 0}, 2), ({}, 3)])
def test_objective_weighs_carbon_against_cost(objective: dict[str, int], hour: int) -> None:
    feeds = [
        *build_grid_events("A", "carbon", [400, 50, 600, 100, 400, 400]),
        *build_grid_events("A", "price", [80, 120, -10, 5, 80, 80]),
    ]
    pool = GridPoolDriver(
        build_node("a", region="A"), *feeds, build_flexible_job("j", deadline_hours=6), objective=objective
    )
    pool.run_until(DAY)
    assert pool.get_start_time("j") == hour * HOUR


def test_forecast_from_history_finds_low_carbon_hours() -> None:
    day = [100 if 11 <= hour < 14 else 450 for hour in range(24)]
    pool = GridPoolDriver(build_node("a", region="A"), *build_grid_events("A", "carbon", day * 3), now=3 * DAY)
    pool.send_events(build_flexible_job("j", 2, deadline_hours=3 * 24 + 20))
    assert 11 * HOUR <= parse_timestamp(pool.get_last_decision(Defer, "j").until or "") - 3 * DAY <= 12 * HOUR


@pytest.mark.parametrize(("user", "waits"), [("overstates", True), ("unknown", False)])
def test_user_who_always_overstates_is_planned_for_the_real_runtime(user: str, waits: bool) -> None:
    pool = build_single_region_pool([400, 400, 100, 400], cpu=200)
    pool.send_events(
        build_flexible_job("deferred", deadline_hours=4),
        *(build_job(f"j{index}", runtime="2h", user="overstates") for index in range(100)),
    )
    pool.send_events(*(build_event("job.finished", f"j{index}") for index in range(100)), now=HOUR / 2)
    pool.send_events(build_flexible_job("j", 2, deadline_hours=3, user=user))
    assert (
        pool.get_job_state("j") == "waiting"
        and parse_timestamp(pool.get_last_decision(Defer, "j").until or "") == 2 * HOUR
    ) == waits


def test_restart_keeps_jobs_deferred_during_grid_replay() -> None:
    pool = build_single_region_pool()
    pool.send_events(build_flexible_job("j"))
    pool.restart_scheduler(now=HOUR)
    pool.send_events()
    pool.send_events(*build_grid_events("A", "carbon", CARBON_WITH_MINIMUM, time=0), now=HOUR + 5)
    pool.run_until(DAY)
    assert pool.get_start_time("j") == 3 * HOUR


def test_preview_returns_plan_and_counterfactual_without_side_effects() -> None:
    pool = build_single_region_pool([400, 300, 400, 100, 400, 400])
    view = msgspec.to_builtins(
        entity_queries.preview_job(
            pool.scheduler, 0, JobSubmitted(time=0, job="j", cpu=1, runtime=HOUR, deadline=2.5 * HOUR, watts=1000)
        )
    )
    assert (view["would"], parse_timestamp(view["until"])) == ("defer", HOUR)
    assert {option["label"]: option["carbon_kg"] for option in view["plan"]["options"]} == {"chosen": 0.3, "now": 0.4}
    assert view["plan"]["counterfactual"] == "With 2 h more slack it saves about 200 g."
    assert pool.scheduler.state.take_changes() is None
    pool.send_events(build_flexible_job("j", deadline_hours=2.5))
    assert (
        msgspec.to_builtins(entity_queries.explain_job(pool.scheduler, 0, pool.scheduler.state.jobs["j"]))["plan"][
            "options"
        ]
        == view["plan"]["options"]
    )


def test_long_queue_is_planned_in_steps_between_which_urgent_jobs_start() -> None:
    pool = build_single_region_pool(cpu=10_000)
    pool.send_events(*(build_flexible_job(f"j{index}") for index in range(2_100)), build_job("urgent"), now=1)
    assert pool.get_running_jobs() == {"urgent"}
    assert len(pool.get_decisions(Defer)) < 2_100
    pool.run_until(1)
    assert len(pool.get_decisions(Defer)) == 2_100


@pytest.mark.parametrize("policy", ["lowtide", "threshold", "best-window", "cleanest-region"])
def test_days_of_random_jobs_all_end_and_save_carbon(policy: str) -> None:
    random, hours = np.random.default_rng(1), np.arange(5 * 24)
    events = [build_node(region, 12, region=region) for region in "AB"]
    for shift, region in enumerate("AB"):
        events += build_grid_events(region, "carbon", (300 + 200 * np.sin(2 * np.pi * hours / 24 + shift)).tolist())
    pool = GridPoolDriver(*events, policy=policy)
    for index, time in enumerate(np.sort(random.uniform(0, 1.5 * DAY, 60)).tolist()):
        pool.run_until(time)
        runtime, regions = float(random.uniform(0.1, 6)), ["A", "B"][: 1 + index % 2]
        fields = {"cpu": 1 + index % 3, "pausable": index % 4 < 2, "home": "A", "regions": regions}
        pool.send_events(
            build_flexible_job(
                f"j{index}", runtime, deadline_hours=time / HOUR + runtime + float(random.uniform(3, 20)), **fields
            )
        )
    pool.run_until(5 * DAY)
    jobs = pool.scheduler.state.jobs.values()
    assert all(record.state == "finished" for record in jobs)
    assert all(placement.region == "A" for placement in pool.get_decisions(Place) if int(placement.job[1:]) % 2 == 0)
    assert pool.get_savings()["carbon_saved_pct"] > (20 if policy == "lowtide" else 0)
    assert policy != "lowtide" or all((record.end_time or 0) <= (record.deadline or 0) for record in jobs)
    pool.assert_no_allocations()


def test_numba_is_not_imported_for_the_planner_until_it_is_needed() -> None:
    code = "import sys, policies.planner.factory; sys.exit('policies.planner.solver.kernels' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
