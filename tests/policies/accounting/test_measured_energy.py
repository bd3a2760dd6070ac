"""The ledger's use of measured energy and utilization."""

import random
from typing import Any

import numpy as np
import pytest

from policies.contract.decisions import End, Place, PowerCap, Stop
from policies.contract.events import ActualJobBehavior
from policies.contract.values import DAY, HOUR, MINUTE
from policies.evaluation.simulation.executors import SimulatedExecutors
from policies.state.attempt_energy import MAX_INTERVALS
from tests.policies.accounting.test_gpu_power_limits import GPU_NODE, build_gpu_job, build_limit, run_measured_job
from tests.policies.planner.planner_driver import GridPoolDriver, build_grid_events
from tests.policies.pool_driver import build_event, build_job, build_node, parse_timestamp


def get_energy(pool: GridPoolDriver) -> tuple[Any, Any]:
    savings = pool.get_savings()
    return pytest.approx(savings["energy_kwh"]), pytest.approx(savings["measured_share"])


def get_warnings(pool: GridPoolDriver) -> str:
    return " ".join(pool.scheduler.accounting.draws.describe_attempt(pool.scheduler.state.jobs["j"], pool.now))


@pytest.mark.parametrize("outcome", ["job.finished", "job.failed"])
def test_measured_energy_replaces_stated_watts_and_is_multiplied_by_pue(outcome: str) -> None:
    pool = GridPoolDriver(GPU_NODE, build_gpu_job("j", watts=900), regions={"A": {"pue": 1.5}})
    pool.send_events(*[build_event(outcome, "j", energy_kwh=0.1)] * 2, now=HOUR)
    assert get_energy(pool) == (0.15, 1)


def test_energy_of_an_attempt_with_no_duration_is_counted() -> None:
    pool = GridPoolDriver(GPU_NODE, build_gpu_job("j"))
    pool.send_events(build_event("job.finished", "j", energy_kwh=2))
    assert get_energy(pool) == (2, 1)


def test_energy_is_charged_in_the_hour_in_which_it_was_used() -> None:
    pool = GridPoolDriver(GPU_NODE, *build_grid_events("A", "carbon", [100, 1000, 0]), build_gpu_job("j"))
    pool.send_events(build_event("job.progress", "j", energy_kwh=0.3), now=HOUR)
    pool.restart_scheduler()
    pool.send_events(*build_grid_events("A", "carbon", [100, 1000, 0]))
    pool.send_events(build_event("job.finished", "j", energy_kwh=0.35), now=2 * HOUR)
    assert pool.get_savings()["carbon_kg"] == pytest.approx(0.3 * 0.1 + 0.05 * 1)


def test_time_after_the_last_reading_is_extrapolated_and_not_counted_as_measured() -> None:
    pool = GridPoolDriver(GPU_NODE, build_gpu_job("j"))
    pool.send_events(build_event("job.progress", "j", energy_kwh=0.1), now=HOUR)
    pool.send_events(build_event("job.progress", "j", energy_kwh=0.01, time=MINUTE), now=4 * HOUR)
    assert get_energy(pool) == (0.4, 0.25)
    pool.send_events(build_event("node.down", "a"))
    assert get_energy(pool) == (0.4, 0.25)
    pool.send_events(build_event("job.progress", "j", energy_kwh=9))
    assert (get_energy(pool), pool.refusals) == ((0.4, 0.25), [])


def test_replicas_are_summed_and_one_without_a_reading_is_extrapolated() -> None:
    pool = GridPoolDriver(GPU_NODE, build_gpu_job("j", replicas=3))
    ends = [build_event("job.finished", "j", replica=replica) for replica in range(3)]
    pool.send_events(ends[0] | {"energy_kwh": 0.1}, ends[1] | {"energy_kwh": 0.2}, ends[2], now=HOUR)
    assert get_energy(pool) == (0.45, 2 / 3)


def test_part_that_a_reading_excludes_is_modelled() -> None:
    pool = GridPoolDriver(GPU_NODE, build_job("j", 8, gpu=1))
    pool.send_events(build_event("job.finished", "j", energy_kwh=0.1, energy_excludes="cpu", cpu_used=4), now=HOUR)
    assert get_energy(pool) == (0.129, 0.1 / 0.129)


def test_unmeasured_run_is_charged_the_draw_of_earlier_runs_for_each_gpu() -> None:
    pool = GridPoolDriver(GPU_NODE)
    run_measured_job(pool, "first", 100)
    pool.restart_scheduler()
    pool.send_events(build_gpu_job("second", name="train", gpu=4, runtime="1h"))
    pool.run_until(DAY)
    assert get_energy(pool) == (0.5, 0.2)


@pytest.mark.parametrize("source", ["event", "metric"])
def test_idle_gpu_is_charged_its_idle_draw_and_explained(source: str) -> None:
    pool = GridPoolDriver(GPU_NODE, build_gpu_job("j"))
    if source == "metric":
        pool.scheduler.accounting.observe_watts("a", None, None, 0.0)
    pool.send_events(build_event("job.finished", "j", gpu_utilization=0 if source == "event" else None), now=HOUR)
    pool.restart_scheduler()
    assert get_energy(pool) == (0.045, 0)
    assert "GPU was allocated and idle: 0% utilization" in get_warnings(pool)


@pytest.mark.parametrize(("gpu", "utilization", "is_idle"), [(1, 0.25, False), (4, 0.25, True), (4, 0.9, False)])
def test_job_that_uses_one_of_its_gpus_is_explained(gpu: int, utilization: float, is_idle: bool) -> None:
    pool = GridPoolDriver(GPU_NODE, build_gpu_job("j", gpu=gpu))
    pool.send_events(build_event("job.progress", "j", gpu_utilization=utilization), now=HOUR)
    assert ("allocated and idle" in get_warnings(pool)) == is_idle


def test_idle_replica_is_explained_after_the_job_ends() -> None:
    pool = GridPoolDriver(GPU_NODE, build_gpu_job("j", replicas=2))
    pool.scheduler.accounting.observe_watts("a", None, None, 0.1)
    ends = [build_event("job.finished", "j", replica=replica, gpu_utilization=replica) for replica in range(2)]
    pool.send_events(*ends, now=HOUR)
    assert "1 of its replicas were allocated and idle" in get_warnings(pool)


def test_cpu_load_alone_does_not_fit_the_draw_of_gpus() -> None:
    pool = GridPoolDriver(build_node("a", 64, gpu=1, gpu_model="V100"))
    for step in range(40):
        pool.scheduler.accounting.observe_watts("a", step / 40, 40 + step / 40, 0.0)
    pool.send_events(build_gpu_job("j", runtime="1h"))
    pool.run_until(DAY)
    assert get_energy(pool) == (0.3, 0)


def test_throttled_job_is_charged_its_throttled_draw() -> None:
    pool = GridPoolDriver(build_node("a", region="A", throttle=True), build_job("j", watts=1000, runtime="3h"))
    pool.send_events(build_limit(400, HOUR, HOUR), now=HOUR)
    pool.run_until(DAY)
    assert pool.get_savings()["energy_kwh"] == pytest.approx(2.4)


@pytest.mark.parametrize(("watts", "expected_kwh"), [(200, 0.2 * (0.9 / 0.75 - 1)), (60, 0)])
def test_slowing_saves_energy_only_if_the_job_reached_its_limit(watts: float, expected_kwh: float) -> None:
    pool = GridPoolDriver(GPU_NODE, build_gpu_job("j", slowable=True))
    pool.scheduler.accounting.gpu_limits.request_limit(0, pool.scheduler.state.jobs["j"], 200, 0.9, 0.75, "")
    pool.send_events(build_event("job.finished", "j", energy_kwh=watts / 1000), now=HOUR)
    assert pool.get_savings()["slowing_saved_kwh"] == pytest.approx(expected_kwh)


@pytest.mark.parametrize("seed", range(5))
def test_total_equals_the_final_readings_whatever_the_limits_and_order_of_reports(seed: int) -> None:
    rng, pool = random.Random(seed), GridPoolDriver(GPU_NODE, build_gpu_job("j", replicas=2, slowable=True))
    job, totals, reports = pool.scheduler.state.jobs["j"], [0.0, 0.0], []
    for _ in range(3 * MAX_INTERVALS):
        now, replica = pool.now + rng.uniform(1, 900), rng.randrange(2)
        totals[replica] += rng.uniform(0, 0.05)
        reports.append(build_event("job.progress", "j", time=now, replica=replica, energy_kwh=totals[replica]))
        pool.send_events(*rng.choices(reports[-3:], k=2), now=now)
        pool.scheduler.accounting.gpu_limits.request_limit(now, job, rng.choice((None, 150, 200)), 0.9, 0.7, "")
    ends = [build_event("job.finished", "j", replica=replica, energy_kwh=kwh) for replica, kwh in enumerate(totals)]
    pool.send_events(*(ends if seed % 2 else [build_event("job.finished", "j", energy_kwh=sum(totals))]), now=now + 9)
    assert get_energy(pool) == (sum(totals), 1)
    assert len(job.meter.intervals) <= MAX_INTERVALS


@pytest.mark.parametrize("seed", range(3))
def test_ledger_equals_the_integral_of_the_true_draw_under_changing_limits(seed: int) -> None:
    rng, profile = random.Random(seed), ((100.0, 95.0, 0.5), (200.0, 190.0, 0.9), (300.0, 240.0, 1.0))
    intensities, specs = [rng.randrange(50, 900) for _ in range(48)], [f"j{index}" for index in range(6)]
    pool = GridPoolDriver()
    pool.executors = SimulatedExecutors({("default", job): ActualJobBehavior(power_profile=profile) for job in specs})
    limits = [build_limit(rng.randrange(300, 1800), step * 2500, 2500) for step in range(1, 12)]
    jobs = [build_gpu_job(job, slowable=True, pausable=True, runtime=rng.uniform(2, 6) * HOUR) for job in specs]
    pool.send_events(GPU_NODE, *build_grid_events("A", "carbon", intensities), *limits, *jobs)
    pool.run_until(2 * DAY)
    edges = np.arange(49) * HOUR
    cumulative_grams, watts, expected_kg = np.cumsum([0, *intensities]) / 1000, dict.fromkeys(specs, 0.0), 0.0
    for decision in pool.decisions:  # a step in the draw adds its size times the remaining integral of the intensity
        if isinstance(decision, Place | PowerCap | Stop | End):
            limit = (decision.gpu_power_limit or 300) if isinstance(decision, Place | PowerCap) else None
            new_watts = np.interp(limit, *list(zip(*profile, strict=True))[:2]) if limit else 0.0
            grams = cumulative_grams[-1] - np.interp(parse_timestamp(decision.time), edges, cumulative_grams)
            expected_kg += (new_watts - watts[decision.job]) * grams / 1000
            watts[decision.job] = new_watts
    assert (len(pool.get_decisions(End)), len(pool.get_decisions(PowerCap)) > 6) == (6, True)
    assert pool.get_savings()["carbon_kg"] == pytest.approx(expected_kg, rel=1e-5)
