"""The planner's GPU power limits, on jobs whose true draw and speed only the simulated executors know."""

import random
from typing import Any

import pytest

from policies.accounting.power_model import WATTS_PER_CORE
from policies.contract.decisions import End, Place, PowerCap
from policies.contract.events import ActualJobBehavior
from policies.contract.parse import parse_event
from policies.contract.values import DAY, HOUR, MINUTE
from policies.evaluation.simulation.executors import SimulatedExecutors
from policies.evaluation.simulation.simulator import Simulator
from policies.planner.factory import build_planner
from policies.settings.policy import PolicySettings
from tests.policies.planner.planner_driver import GridPoolDriver, build_grid_events
from tests.policies.pool_driver import build_event, build_job, build_node, parse_timestamp

# Rows of limit, watts and speed. The least energy is used at 150 W.
TRAINING = ((100, 150, 0.55), (125, 175, 0.76), (150, 200, 0.90), (200, 250, 0.98), (250, 290, 1))
LIGHT = ((100, 90, 1), (250, 90, 1))
PROPORTIONAL = ((100, 150, 0.4), (250, 300, 1))  # every limit costs energy, since the host draws for longer
FLAT_GRID = build_grid_events("A", "carbon", [300] * 48)
JOB_IDS = [*"abc", *(f"j{index}" for index in range(40))]


def build_pool(profile: Any, *events: Any, node: dict[str, Any] | None = None, **settings: Any) -> GridPoolDriver:
    fields = {"region": "A", "gpu": 1, "gpu_model": "X1", "gpu_power_limit_range": [100, 250]} | (node or {})
    pool = GridPoolDriver(build_node("n", **fields), *(events or FLAT_GRID), **settings)
    actual = ActualJobBehavior(power_profile=profile)
    pool.executors = SimulatedExecutors({("default", job_id): actual for job_id in JOB_IDS})
    return pool


def submit_job(pool: GridPoolDriver, job_id: str, runtime: float, slack: float | None, **fields: Any) -> None:
    deadline = {} if slack is None else {"deadline": pool.now + runtime + slack}
    pool.send_events(build_job(job_id, **{"gpu": 1, "runtime": runtime, "name": "train"} | deadline | fields))


def run_short_jobs(pool: GridPoolDriver, count: int) -> None:
    for index in range(count):
        submit_job(pool, f"j{index}", 15 * MINUTE, 2 * HOUR)
        pool.run_until(pool.now + 45 * MINUTE)


def list_limits(pool: GridPoolDriver, job_id: str) -> list[float | None]:
    decisions = [*pool.get_decisions(Place, job_id), *pool.get_decisions(PowerCap, job_id)]
    return [decision.gpu_power_limit or None for decision in decisions]


def get_energy_kwh(pool: GridPoolDriver) -> float:
    return pool.scheduler.accounting.compute_totals(pool.now)["energy_kwh"]


def count_late_jobs(pool: GridPoolDriver) -> int:
    return sum(bool(decision.late_seconds) for decision in pool.get_decisions(End))


def test_first_run_is_limited_once_its_draw_is_measured() -> None:
    pool = build_pool(TRAINING)
    submit_job(pool, "a", 4 * HOUR, 8 * HOUR)
    pool.run_until(DAY)
    power_cap = pool.get_decisions(PowerCap, "a")[0]
    assert list_limits(pool, "a")[0] is None
    assert parse_timestamp(power_cap.time) < 2 * MINUTE
    assert "less energy" in power_cap.reason
    assert get_energy_kwh(pool) < 0.9 * 4 * 0.290
    assert count_late_jobs(pool) == 0


def test_simulated_job_without_a_profile_saves_no_energy_under_a_limit() -> None:
    totals = []
    for slowable in (False, True):
        node = build_node("n", region="A", gpu=1, gpu_model="X1", gpu_power_limit_range=[100, 250])
        job = build_job("a", gpu=1, runtime=4 * HOUR, deadline=DAY, watts=290, slowable=slowable)
        events = [parse_event(event, 0) for event in (node, *FLAT_GRID, job)]
        simulator = Simulator(sorted(events, key=lambda event: event.time), {}, PolicySettings(), build_planner)
        decisions = [decision for result in simulator.run_rounds() for decision in result.decisions]
        assert any(getattr(decision, "gpu_power_limit", None) for decision in decisions) == slowable
        totals.append(simulator.build_report()["energy_kwh"])
    assert totals[1] == pytest.approx(totals[0])


def send_reading(pool: GridPoolDriver, now: float, watts: float, **fields: Any) -> None:
    event = build_event("job.progress", "a", time=now, energy_kwh=watts / 1000 * now / HOUR, **fields)
    pool.send_events(event, now=now)
    pool.run_until(now + 2 * MINUTE)


def test_reading_that_excludes_the_host_gives_the_limit_of_one_that_includes_it() -> None:
    reasons = []
    for watts, excluded_part in ((230, "cpu"), (230 + 16 * WATTS_PER_CORE, None)):
        pool = build_pool(None, node={"cpu": 16})
        submit_job(pool, "a", 4 * HOUR, 8 * HOUR, cpu=16)
        send_reading(pool, MINUTE, watts, energy_excludes=excluded_part)
        reasons.append(pool.get_last_decision(PowerCap, "a").reason)
    assert reasons[0] == reasons[1]


def test_reading_during_start_up_sets_no_limit() -> None:
    pool = build_pool(None)
    submit_job(pool, "a", 4 * HOUR, 8 * HOUR)
    send_reading(pool, MINUTE, 170, gpu_utilization=0.5)
    assert list_limits(pool, "a") == [None]
    send_reading(pool, 6 * MINUTE, 240, gpu_utilization=0.9)
    assert list_limits(pool, "a")[-1]


def test_best_limit_is_learned_and_survives_a_restart() -> None:
    pool = build_pool(TRAINING)
    run_short_jobs(pool, 14)
    pool.restart_scheduler()
    pool.send_events(*FLAT_GRID)
    submit_job(pool, "a", 10 * HOUR, 10 * HOUR)
    pool.run_until(pool.now + DAY)
    assert list_limits(pool, "a") == [150]
    assert "150 W" in pool.get_last_decision(Place, "a").reason


def test_workload_that_loses_energy_under_every_limit_is_left_alone() -> None:
    pool = build_pool(PROPORTIONAL)
    run_short_jobs(pool, 14)
    submit_job(pool, "a", 10 * HOUR, 10 * HOUR)
    pool.run_until(pool.now + DAY)
    assert list_limits(pool, "a") == [None]
    assert count_late_jobs(pool) == 0


@pytest.mark.parametrize(
    ("profile", "job_fields", "node_fields", "settings"),
    [
        (LIGHT, {}, {}, {}),
        (TRAINING, {"slowable": False}, {}, {}),
        (TRAINING, {"tier": "gold"}, {}, {}),
        (TRAINING, {"gpu": 0.5}, {}, {}),
        (TRAINING, {"time_limit": "4h"}, {}, {}),
        (TRAINING, {}, {"gpu_power_limit_range": None}, {}),
        (TRAINING, {}, {"price_per_hour": 3}, {"objective": {"carbon": 0}}),
        (TRAINING, {}, {}, {"planner": {"hold": False}}),
        (TRAINING, {}, {}, {"policy": "best-window"}),
        (TRAINING, {}, {}, {"policy": "run-at-once"}),
    ],
)
def test_job_is_not_limited(profile: Any, job_fields: Any, node_fields: Any, settings: Any) -> None:
    prices = build_grid_events("A", "price", [100] * 48)
    pool = build_pool(profile, *FLAT_GRID, *prices, node=node_fields, **settings)
    submit_job(pool, "a", 4 * HOUR, 8 * HOUR, **job_fields)
    pool.run_until(DAY)
    assert list_limits(pool, "a") == [None]


def test_job_is_deferred_and_limited_together() -> None:
    pool = build_pool(TRAINING, *build_grid_events("A", "carbon", [500] * 4 + [100] * 6 + [500] * 38))
    submit_job(pool, "a", 3 * HOUR, 20 * HOUR)
    pool.run_until(DAY)
    assert pool.get_start_time("a") >= 4 * HOUR
    assert pool.get_end_time("a") <= 10 * HOUR
    assert any(list_limits(pool, "a"))


def test_job_runs_at_full_speed_to_stay_within_clean_hours() -> None:
    pool = build_pool(TRAINING, *build_grid_events("A", "carbon", [5] * 4 + [900] * 44))
    submit_job(pool, "a", 4 * HOUR, 20 * HOUR)
    pool.run_until(DAY)
    assert pool.get_end_time("a") < 4 * HOUR + MINUTE


def test_limit_is_lifted_for_an_earlier_deadline() -> None:
    pool = build_pool(PROPORTIONAL)
    submit_job(pool, "a", 10 * HOUR, 20 * HOUR)
    pool.run_until(HOUR)
    assert list_limits(pool, "a")[-1]
    pool.send_events(build_event("job.updated", "a", deadline=10.5 * HOUR))
    pool.run_until(DAY)
    assert list_limits(pool, "a")[-1] is None
    assert count_late_jobs(pool) == 0


def test_limit_is_lifted_when_the_planner_fails() -> None:
    pool = build_pool(TRAINING)
    submit_job(pool, "a", 10 * HOUR, 20 * HOUR)
    pool.run_until(HOUR)
    pool.scheduler.report_planner_failure(pool.now, "injected")
    decisions = pool.scheduler.run_until_idle(pool.now).decisions
    assert [decision.gpu_power_limit for decision in decisions if isinstance(decision, PowerCap)] == [None]


@pytest.mark.parametrize("slack", [None, 3.5 * HOUR])
def test_limit_is_lifted_for_a_job_that_needs_the_gpu(slack: float | None) -> None:
    pool = build_pool(PROPORTIONAL)
    submit_job(pool, "a", 4 * HOUR, 20 * HOUR)
    pool.run_until(HOUR)
    assert list_limits(pool, "a")[-1]
    submit_job(pool, "b", HOUR, slack, slowable=False)
    pool.run_until(DAY)
    assert pool.get_start_time("b") <= 4.5 * HOUR
    assert count_late_jobs(pool) == 0


def test_slowable_job_without_a_deadline_is_limited_only_while_no_job_waits() -> None:
    pool = build_pool(TRAINING, *build_grid_events("other", "carbon", [300]))
    submit_job(pool, "a", 4 * HOUR, None, slowable=True)
    pool.run_until(HOUR)
    assert list_limits(pool, "a")[-1]
    submit_job(pool, "b", HOUR, None)
    pool.run_until(HOUR + 1)
    assert list_limits(pool, "a")[-1] is None
    assert "b waits for a GPU" in pool.get_last_decision(PowerCap, "a").reason


@pytest.mark.parametrize("seed", range(2))
def test_slowing_makes_no_job_late_across_restarts(seed: int) -> None:
    rng = random.Random(seed)
    grid = build_grid_events("A", "carbon", [rng.uniform(100, 500) for _ in range(48)])
    pool = build_pool(rng.choice([TRAINING, PROPORTIONAL]), *grid, node={"gpu": 16, "cpu": 16})
    for index in range(16):
        runtime, slack = rng.choice([0.25, 1, 8]) * HOUR, rng.choice([0.2, 2, 12]) * HOUR
        submit_job(pool, f"j{index}", runtime, slack, name=rng.choice(["x", "y", None]), pausable=rng.random() < 0.5)
        pool.run_until(pool.now + rng.uniform(0, 1) * HOUR)
        if index % 5 == 4:
            pool.restart_scheduler()
            pool.send_events(*grid)
    pool.run_until(4 * DAY)
    assert len(pool.get_decisions(End)) == 16
    assert count_late_jobs(pool) == 0
    assert any(decision.gpu_power_limit for decision in pool.get_decisions(PowerCap))
    pool.assert_store_is_consistent()
