"""GPU power limits under a region's `power_limit`, and the draw that such a limit counts for a job."""

import random
from typing import Any

import pytest

from policies.contract.decisions import Place, PowerCap, Stop
from policies.contract.values import DAY, HOUR, MINUTE
from tests.policies.planner.planner_driver import GridPoolDriver
from tests.policies.pool_driver import build_event, build_job, build_node

GPU_NODE = build_node("a", 8, region="A", gpu=8, gpu_model="V100", gpu_power_limit_range=[100, 300])
NO_PLANNED_LIMITS = {"hold": False}


def build_limit(watts: float, start: float = 0, duration: float = DAY) -> dict[str, Any]:
    return {"type": "grid", "region": "A", "power_limit": watts, "start": start, "duration": duration}


def build_gpu_job(job_id: str, **fields: Any) -> dict[str, Any]:
    """Return a job with one GPU and no cores, whose modelled draw is 300 W."""
    return build_job(job_id, 0, **{"gpu": 1} | fields)


def get_limits(pool: GridPoolDriver) -> dict[str, float | None]:
    return {decision.job: decision.gpu_power_limit for decision in pool.get_decisions(PowerCap)}


def run_measured_job(pool: GridPoolDriver, job_id: str, watts: float, outcome: str = "job.finished") -> None:
    pool.send_events(build_gpu_job(job_id, name="train"))
    pool.send_events(build_event(outcome, job_id, energy_kwh=watts / 1000), now=pool.now + HOUR)


def test_jobs_are_slowed_before_any_is_paused_and_limits_are_lifted_afterwards() -> None:
    jobs = [build_gpu_job(name, slowable=True, pausable=True) for name in "xy"]
    pool = GridPoolDriver(GPU_NODE, *jobs, planner=NO_PLANNED_LIMITS)
    pool.send_events(build_limit(400, HOUR, HOUR))
    pool.run_until(HOUR)
    assert (get_limits(pool), pool.get_decisions(Stop)) == ({"x": 200, "y": 200}, [])
    pool.restart_scheduler()
    pool.send_events(build_limit(400, HOUR, HOUR))
    pool.run_until(3 * HOUR)
    assert [decision.gpu_power_limit for decision in pool.get_decisions(PowerCap)] == [200, 200, None, None]
    pool.assert_store_is_consistent()


def test_job_is_paused_only_if_the_lowest_limits_do_not_suffice() -> None:
    pool = GridPoolDriver(GPU_NODE, *(build_gpu_job(name, slowable=True, pausable=True) for name in "xyz"))
    pool.send_events(build_limit(250), now=HOUR)
    pool.run_until(2 * HOUR)
    assert len(pool.get_decisions(Stop)) == 1
    assert get_limits(pool) == dict.fromkeys(pool.get_running_jobs(), 120)


def test_limit_rises_when_another_job_ends() -> None:
    jobs = build_gpu_job("slowable", slowable=True), build_gpu_job("other")
    pool = GridPoolDriver(GPU_NODE, *jobs, planner=NO_PLANNED_LIMITS)
    pool.send_events(build_limit(450), now=HOUR)
    assert get_limits(pool) == {"slowable": 150}
    pool.send_events(build_event("job.finished", "other"), now=2 * HOUR)
    assert get_limits(pool) == {"slowable": None}


def test_job_is_not_slowed_past_its_time_limit() -> None:
    timed_job = build_gpu_job("timed", slowable=True, runtime="3h", time_limit="4h")
    pool = GridPoolDriver(GPU_NODE, timed_job, build_gpu_job("other", slowable=True))
    pool.send_events(build_limit(360), now=1)
    assert get_limits(pool) == {"timed": 260, "other": 100}


def test_job_starts_in_the_power_that_slowing_left_unused() -> None:
    pool = GridPoolDriver(GPU_NODE, build_limit(1000, 0, HOUR), build_gpu_job("x", gpu=2, slowable=True))
    pool.send_events(build_limit(419, HOUR, HOUR))
    pool.run_until(HOUR + MINUTE)
    pool.send_events(build_job("small", watts=15))
    assert (get_limits(pool), pool.get_running_jobs()) == ({"x": 200}, {"x", "small"})


@pytest.mark.parametrize(
    ("fields", "watts", "violation"),
    [
        ({"slowable": True}, 99, "accepts 100 to 300 W"),
        ({"slowable": True}, 301, "accepts 100 to 300 W"),
        ({"slowable": True, "tier": "gold"}, 200, "gold"),
        ({"slowable": True, "gpu": 0.5}, 200, "no whole GPU"),
        ({"slowable": False, "deadline": DAY}, 200, "not `slowable`"),
        ({}, 200, "not `slowable`"),
    ],
)
def test_validator_refuses_limit(fields: dict[str, Any], watts: float, violation: str) -> None:
    pool = GridPoolDriver(GPU_NODE, build_gpu_job("j", **fields))
    job = pool.scheduler.state.jobs["j"]
    with pytest.raises(ValueError, match=violation):
        pool.scheduler.accounting.gpu_limits.request_limit(0, job, watts, 0.9, 0.8, "")
    assert job.gpu_power_limit is None


def test_planner_cannot_lift_a_limit_that_the_region_requires() -> None:
    pool = GridPoolDriver(GPU_NODE, build_gpu_job("j", slowable=True))
    pool.send_events(build_limit(200), now=HOUR)
    limits, job = pool.scheduler.accounting.gpu_limits, pool.scheduler.state.jobs["j"]
    decisions = [limits.request_limit(HOUR, job, watts, 0.9, 0.8, "") for watts in (250, 150, None)]
    assert [decision and decision.gpu_power_limit for decision in decisions] == [None, 150, 200]


def test_unpausable_job_is_not_slowed_into_a_future_power_limit() -> None:
    pool = GridPoolDriver(GPU_NODE, build_limit(0, 1.2 * HOUR), build_gpu_job("j", slowable=True, runtime="1h"))
    limits, job = pool.scheduler.accounting.gpu_limits, pool.scheduler.state.jobs["j"]
    assert limits.request_limit(0, job, 150, 0.7, 0.6, "") is None
    assert limits.request_limit(0, job, 250, 0.9, 0.8, "")


@pytest.mark.parametrize(("outcome", "name", "expected_count"), [
    ("job.finished", "train", 4), ("job.finished", "other", 1), ("job.failed", "train", 1)
])  # fmt: skip
def test_power_limit_counts_the_draw_of_finished_runs_after_restart(
    outcome: str, name: str, expected_count: int
) -> None:
    pool = GridPoolDriver(GPU_NODE)
    run_measured_job(pool, "first", 100, outcome)
    pool.restart_scheduler()
    pool.send_events(build_limit(500), *(build_gpu_job(f"j{index}", name=name) for index in range(8)))
    assert len(pool.get_running_jobs()) == expected_count


def test_one_light_run_does_not_lower_the_counted_draw_of_a_heavy_name() -> None:
    pool = GridPoolDriver(GPU_NODE)
    run_measured_job(pool, "heavy", 280)
    run_measured_job(pool, "light", 40)
    pool.send_events(build_limit(500), *(build_gpu_job(name, name="train") for name in "xyz"))
    assert len(pool.get_running_jobs()) == 1


def test_job_that_draws_more_than_predicted_is_paused() -> None:
    pool = GridPoolDriver(GPU_NODE)
    run_measured_job(pool, "first", 100)
    pool.send_events(build_limit(400), *(build_gpu_job(name, name="train", pausable=True) for name in "xy"))
    assert pool.get_running_jobs() == {"x", "y"}
    pool.send_events(build_event("job.progress", "x", energy_kwh=0.29 / 60), now=pool.now + MINUTE)
    assert [stop.job for stop in pool.get_decisions(Stop)] == ["x"]


@pytest.mark.parametrize("seed", range(10))
def test_draw_never_exceeds_the_power_limit(seed: int) -> None:
    rng, pool = random.Random(seed), GridPoolDriver(GPU_NODE)
    limits = [rng.randrange(150, 2000) for _ in range(8)]
    pool.send_events(*(build_limit(watts, hour * HOUR, HOUR) for hour, watts in enumerate(limits)))
    for step in range(8 * 4):
        fields = {"gpu": rng.choice((1, 2)), "slowable": rng.random() < 0.7, "runtime": rng.randrange(600, 9000)}
        pool.send_events(build_gpu_job(f"j{step}", pausable=True, **fields))
        pool.run_until((step + 1) * 15 * MINUTE - 1)
        job_limits = {}
        for decision in pool.decisions:
            if isinstance(decision, Place | PowerCap):
                job_limits[decision.job] = decision.gpu_power_limit or 300
        watts = sum(job_limits[name] * pool.get_last_decision(Place, name).gpu for name in pool.get_running_jobs())
        assert watts <= limits[step // 4]
    assert pool.scheduler.modes == {}
