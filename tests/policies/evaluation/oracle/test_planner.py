"""Compares the production planner with the oracle, on cases in which both have complete information."""

import random

import pytest

from policies.contract.convert import convert_value
from policies.contract.parse import parse_event
from policies.contract.values import HOUR
from policies.evaluation.oracle.lower_bound import LowerBound, compute_lower_bound
from policies.evaluation.oracle.realized_run import RealizedJobs
from policies.evaluation.simulation.simulator import Simulator
from policies.planner.factory import build_planner
from policies.settings.policy import PolicySettings
from tests.policies.planner.planner_driver import build_grid_events
from tests.policies.pool_driver import build_event, build_job, build_node

NO_MARGINS = {"margin": 0, "margin_share": 0, "wait_price": 0, "min_saving": 0}


def simulate_and_bound(
    events: list[dict], policy: str = "lowtide", signal: str = "carbon", **overrides: object
) -> LowerBound | None:
    parsed = sorted((parse_event(event, 0) for event in events), key=lambda event: event.time)
    settings = convert_value({"policy": policy, "planner": NO_MARGINS} | overrides, PolicySettings)
    simulator, realized_jobs = Simulator(parsed, {}, settings, build_planner), RealizedJobs()
    for result in simulator.run_rounds():
        realized_jobs.record_decisions(simulator, result.decisions)
    return compute_lower_bound(parsed, settings, realized_jobs, signal)


def generate_congested_day(seed: int, pausable: bool = False) -> list[dict]:
    rng, events = random.Random(seed), []
    for region in "AB":
        events += [
            build_node(region, 4, region=region),
            *build_grid_events(region, "carbon", rng.choices(range(50, 500), k=30)),
        ]
    for index in range(8):
        hours, cores = rng.randint(1, 4), rng.randint(1, 3)
        times = {"runtime": hours * HOUR, "deadline": (hours + rng.randint(6, 16)) * HOUR}
        events.append(build_job(f"j{index}", cores, watts=500 * cores, pausable=pausable, **times))
    return events


@pytest.mark.parametrize("pausable", [False, True])
def test_planner_achieves_most_of_the_possible_saving(pausable):
    shares = []
    for seed in range(5):
        planned, immediate = (
            simulate_and_bound(generate_congested_day(seed, pausable), policy) for policy in ("lowtide", "run-at-once")
        )
        assert planned.is_exact != pausable
        assert planned.minimum <= planned.actual + 1e-6
        shares.append((immediate.actual - planned.actual) / (immediate.actual - planned.minimum))
    assert min(shares) > 0.7, shares
    assert sum(shares) / len(shares) > 0.85, shares


@pytest.mark.parametrize("seed", range(3))
def test_planner_is_optimal_with_unlimited_capacity(seed):
    bound = simulate_and_bound(
        [event | {"cpu": 99} if event["type"] == "node.up" else event for event in generate_congested_day(seed)]
    )
    assert bound.actual == pytest.approx(bound.minimum)


def build_day_events(*events: dict) -> list[dict]:
    return [build_node("a", 1, region="A"), *build_grid_events("A", "carbon", [400, 400, 100, 500, 500, 500]), *events]


def build_one_hour_job(name: str = "j", **fields: object) -> dict:
    return build_job(name, runtime="1h", watts=1000, **fields)


def test_job_without_a_time_limit_is_not_deferred():
    assert simulate_and_bound(build_day_events(build_one_hour_job()))[:2] == pytest.approx((0.4, 0.4))


def test_bound_allows_the_lateness_of_the_run():
    bound = simulate_and_bound(
        build_day_events(*(build_one_hour_job(name, deadline=HOUR) for name in "abc")), "run-at-once"
    )
    assert bound[:2] == pytest.approx((0.9, 0.9))


def test_oracle_does_not_use_a_node_while_it_is_down():
    outage = build_event("node.down", "a", time=1.5 * HOUR), build_node("a", 1, region="A", time=3 * HOUR)
    assert simulate_and_bound(
        build_day_events(build_one_hour_job(deadline=6 * HOUR), *outage), "run-at-once"
    ).minimum == pytest.approx(0.4)


def test_oracle_can_start_a_job_when_a_node_joins_inside_a_slot():
    events = (
        build_node("a", 1, region="A", time=HOUR / 2),
        *build_grid_events("A", "carbon", [100, 500, 500]),
        build_one_hour_job(deadline=3 * HOUR),
    )
    assert simulate_and_bound(list(events), "run-at-once")[:2] == pytest.approx((0.3, 0.3))


@pytest.mark.parametrize("seed", range(3))
def test_random_run_never_beats_its_lower_bound(seed):
    rng, events = (
        random.Random(seed),
        [event for event in generate_congested_day(seed) if event["type"] != "job.submitted"],
    )
    for index in range(20):
        time, runtime = rng.uniform(0, 8 * HOUR), rng.expovariate(1 / HOUR)
        time_limit = rng.choice([{}, {"max_delay": 5_000}, {"deadline": time + rng.uniform(0, 12 * HOUR)}])
        job_fields = {"pausable": rng.random() < 0.5, "tier": rng.choice(["gold", "silver"])}
        events.append(
            build_job(f"j{index}", rng.choice([0, 0.5, 3]), time=time, runtime=runtime, **time_limit, **job_fields)
        )
    bound = simulate_and_bound(
        [*events, build_event("node.down", "B", time=9_999), build_node("B", 4, region="B", time=20_000)]
    )
    assert 0.3 * bound.actual < bound.minimum <= bound.actual


def test_region_without_a_feed_is_excluded():
    bound = simulate_and_bound(
        build_day_events(build_node("b", 1, region="B", time=1), build_one_hour_job(max_delay="4h")), "run-at-once"
    )
    assert bound[:2] == pytest.approx((0.1, 0.4))


def test_oracle_respects_job_regions_and_pue():
    events = build_day_events(
        build_node("b", 1, region="B"),
        *build_grid_events("B", "carbon", [10] * 6),
        build_one_hour_job(deadline=6 * HOUR, regions=["A"]),
    )
    assert simulate_and_bound(events, regions={"A": {"pue": 1.5}}).minimum == pytest.approx(0.15)


def test_cost_bound_requires_a_price_feed():
    events = build_day_events(build_one_hour_job(deadline=6 * HOUR))
    assert simulate_and_bound(events, signal="price") is None
    assert simulate_and_bound(
        events + build_grid_events("A", "price", [90, -20, 90, 90, 90, 90]), signal="price"
    ).minimum == pytest.approx(-0.02)
