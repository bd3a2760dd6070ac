"""Deferral causes no missed deadline, and every query reports the same plan."""

import msgspec
import pytest

from policies.contract.decisions import Defer, End, Place, Stop
from policies.contract.values import DAY, HOUR, MINUTE
from policies.queries import entity_queries
from tests.policies.planner.planner_driver import GridPoolDriver, build_grid_events
from tests.policies.planner.random_pools import build_scenario, find_late_jobs, run_scenario
from tests.policies.pool_driver import build_event, build_job, build_node, parse_timestamp

MIN_CARBON_AT_NOON = [400] * 12 + [50] + [400] * 47


def build_gpu_node(name, region="A", **fields):
    return build_node(name, 64, region=region, gpu=8, **fields)


def build_deferred_pool(node_count=1, settings=None, **fields):
    """Return a pool in which a 1-hour, 8-GPU job with a deadline at hour 14 is deferred to hour 12."""
    nodes = (build_gpu_node(f"n{index}", resources={"fpga": 1}) for index in range(node_count))
    pool = GridPoolDriver(*nodes, *build_grid_events("A", "carbon", MIN_CARBON_AT_NOON), **(settings or {}))
    pool.send_events(
        build_job("deferred", **{"gpu": 8, "runtime": "1h", "deadline": 14 * HOUR, "watts": 2000} | fields)
    )
    assert parse_timestamp(pool.get_last_decision(Defer, "deferred").until) == 12 * HOUR
    pool.run_until(10 * HOUR)
    return pool


@pytest.mark.parametrize("tier", ["gold", "silver"])
@pytest.mark.parametrize("newcomer", [{"runtime": "24h"}, {"runtime": "24h", "tier": "gold"}, {"runtime": "forever"}])
def test_deferred_job_is_released_before_a_long_job_takes_its_node(tier, newcomer):
    pool = build_deferred_pool(tier=tier)
    pool.send_events(build_job("long", gpu=1, **newcomer))
    pool.run_until(3 * DAY)
    assert (pool.get_start_time("deferred"), pool.get_start_time("long")) == (10 * HOUR, 11 * HOUR)
    assert "reserved for deferred" in pool.get_decisions(Defer, "long")[0].reason


def test_job_of_unknown_runtime_counts_as_long():
    pool = build_deferred_pool()
    pool.send_events(build_job("unknown", gpu=1))
    assert pool.get_running_jobs() == {"deferred"}


def test_job_ending_before_reservation_does_not_change_plan():
    pool = build_deferred_pool()
    pool.send_events(build_job("short", gpu=1, runtime="90m"))
    pool.run_until(DAY)
    assert (pool.get_start_time("short"), pool.get_start_time("deferred")) == (10 * HOUR, 12 * HOUR)


def test_long_jobs_leave_one_whole_node_to_a_deferred_job():
    pool = build_deferred_pool(node_count=2)
    pool.send_events(*(build_job(f"long{index}", gpu=1, runtime="24h", group="g", spread="node") for index in range(4)))
    pool.run_until(2 * DAY)
    assert {pool.get_start_time(f"long{index}") for index in range(4)} == {10 * HOUR}
    assert pool.get_start_time("deferred") == 12 * HOUR


@pytest.mark.parametrize(
    ("fields", "newcomer", "settings"),
    [
        ({}, {"gpu": 1}, {"queues": {"default": {"limit": {"gpu": 8}}}}),
        ({"resources": {"solver": 1}}, {"resources": {"solver": 1}}, {"licences": {"solver": 1}}),
        ({"resources": {"fpga": 1}}, {"resources": {"fpga": 1}, "replicas": 2}, {}),
        ({}, {"isolation": "other", "replicas": 2, "cpu": 40}, {}),
        ({"group": "a", "anti_affinity": {"group": "b", "topology": "region"}}, {"group": "b"}, {}),
    ],
    ids=["queue limit", "licence", "counted device", "isolation", "anti-affinity"],
)
def test_every_kind_of_capacity_is_protected(fields, newcomer, settings):
    pool = build_deferred_pool(2, settings, **fields)
    pool.send_events(build_job("long", runtime="24h", **newcomer))
    pool.run_until(3 * DAY)
    assert pool.get_end_time("deferred") <= 14 * HOUR
    assert pool.get_job_state("long") == "finished"


def test_power_under_a_limit_is_protected():
    pool = build_deferred_pool(node_count=2)
    pool.send_events(*build_grid_events("A", "power_limit", [2500] * 50, start=10 * HOUR))
    pool.send_events(build_job("long", gpu=1, runtime="24h", watts=1000))
    pool.run_until(3 * DAY)
    assert pool.get_end_time("deferred") <= 14 * HOUR


def test_protection_holds_from_the_first_round_after_a_restart():
    pool = build_deferred_pool()
    pool.restart_scheduler()
    pool.send_events(build_job("long", gpu=1, runtime="24h"))
    assert pool.get_running_jobs() == {"deferred"}


def test_reservation_moves_after_node_loss():
    pool = build_deferred_pool(node_count=2)
    pool.send_events(build_event("node.down", "n0"))
    pool.send_events(build_job("long", gpu=1, runtime="24h"))
    pool.run_until(2 * DAY)
    assert pool.get_end_time("deferred") <= 14 * HOUR


def test_newer_jobs_with_deadlines_do_not_pass_a_wide_job_for_ever():
    pool = GridPoolDriver(build_node("a", 4, region="A"), *build_grid_events("A", "carbon", [400] * 100))
    for hour in range(60):
        pool.run_until(hour * HOUR)
        wide = [build_job("wide", 4, runtime="1h", max_delay="1h")] if hour == 2 else []
        pool.send_events(*wide, build_job(f"narrow{hour}", runtime="150m", max_delay="30m"))
    assert pool.get_start_time("wide") <= 14 * HOUR


def test_simultaneous_trial_placements_leak_no_capacity():
    scenario = build_scenario(126)
    decisions = run_scenario(scenario, "lowtide")
    ended_jobs = {decision.job for _, decision in decisions if isinstance(decision, End)}
    assert ended_jobs == {event["job"] for event in scenario.events if event["type"] == "job.submitted"}


@pytest.mark.parametrize("order", [("long", "flexible"), ("flexible", "long")])
def test_first_of_two_conflicting_jobs_in_one_record_starts(order):
    pool = GridPoolDriver(build_gpu_node("n0"), *build_grid_events("A", "carbon", MIN_CARBON_AT_NOON))
    jobs = {
        "long": build_job("long", gpu=1),
        "flexible": build_job("flexible", gpu=8, runtime="1h", deadline=14 * HOUR),
    }
    pool.send_events(*(jobs[name] for name in order))
    assert pool.get_running_jobs() == {order[0]}


def test_cancelled_job_reserves_nothing():
    pool = build_deferred_pool()
    pool.send_events(build_event("job.cancelled", "deferred"), build_job("long", gpu=1, runtime="24h"))
    assert pool.get_running_jobs() == {"long"}


@pytest.mark.parametrize(
    ("resident", "fields"),
    [
        ({"gpu": 4}, {"gpu": 8}),
        ({"gpu": 1, "isolation": "other"}, {"gpu": 4}),
        ({"gpu": 1, "group": "web"}, {"gpu": 4, "anti_affinity": {"group": "web"}}),
        ({"gpu": 1}, {"gpu": 4, "affinity": {"group": "data"}}),
    ],
    ids=["half-full nodes", "isolation", "anti-affinity", "affinity"],
)
def test_job_is_not_stopped_for_infeasible_migration(resident, fields):
    nodes = [build_gpu_node(name, name[0].upper(), labels={"host": name}) for name in ("a1", "c1", "c2")]
    pool = GridPoolDriver(
        *nodes, *build_grid_events("A", "carbon", [600] * 60), *build_grid_events("C", "carbon", [50] * 60)
    )
    pool.send_events(build_job("data", runtime="forever", group="data", regions=["A"]))
    pool.send_events(*(build_job(name, runtime="50h", selector={"host": name}, **resident) for name in ("c1", "c2")))
    pool.send_events(build_job("j", runtime="12h", deadline=30 * HOUR, pausable=True, **fields))
    pool.run_until(2 * DAY)
    assert pool.get_decisions(Stop) == []
    assert pool.get_end_time("j") <= 12.5 * HOUR


def test_defer_decision_explain_and_the_planned_runs_give_one_plan():
    scenario = build_scenario(7)
    pool = GridPoolDriver(now=scenario.events[0]["time"], **scenario.settings)
    planned_count = 0
    for event in scenario.events:
        pool.run_until(event["time"])
        pool.send_events(event)
        waiting = [record for record in pool.scheduler.state.jobs.values() if record.state == "waiting"]
        runs = sorted(pool.planner.get_planned_runs(pool.now, include_running=True), key=lambda run: run.start)
        for record in waiting if event["type"] == "job.submitted" else ():
            view, defer = (
                msgspec.to_builtins(entity_queries.explain_job(pool.scheduler, pool.now, record)),
                pool.get_last_decision(Defer, record.id),
            )
            own_runs = [(run.region, run.start) for run in runs if run.job == record.id]
            assert [(piece["region"], parse_timestamp(piece["start"])) for piece in view["plan"]["pieces"]] == own_runs
            assert own_runs[:1] == ([(defer.region, parse_timestamp(defer.until))] if defer.region else [])
            assert view["code"] != defer.code or view["until"] == defer.until
            assert view["code"] in ("carbon", "price") or view["nodes"]["left"] == 0
            planned_count += bool(own_runs)
    assert planned_count > 50


def test_estimated_start_that_has_passed_is_announced_again():
    pool = GridPoolDriver(build_node("a", 1))
    pool.send_events(build_job("overruns"), build_job("queued"))
    pool.run_until(6 * HOUR)
    assert parse_timestamp(pool.get_last_decision(Defer, "queued").until) >= pool.now - 90 * MINUTE
    assert len(pool.get_decisions(Defer, "queued")) < 10


def count_outcomes(seeds):
    """Return four counts, summed over the scenarios of `seeds`.

    They are: flexible jobs, those that miss their deadlines only under Lowtide, stops, and stops with no effect.
    """
    flexible_count = late_count = stop_count = futile_count = 0
    for scenario in map(build_scenario, seeds):
        flexible, late_in_baseline = find_late_jobs(scenario, run_scenario(scenario, "run-at-once"))
        decisions, stops = run_scenario(scenario, "lowtide"), {}
        flexible_count += len(flexible)
        late_count += len(find_late_jobs(scenario, decisions)[1] - late_in_baseline)
        for time, decision in decisions:
            if isinstance(decision, Stop) and decision.cause in ("paused", "migrated"):
                stops[decision.job] = time, decision.slots
                stop_count += 1
            elif isinstance(decision, Place) and decision.job in stops:
                futile_count += stops.pop(decision.job) == (time, decision.slots)
    return flexible_count, late_count, stop_count, futile_count


def test_job_that_run_at_once_finishes_on_time_is_on_time():
    flexible_count, late_count, _, _ = count_outcomes(range(3))
    assert (flexible_count > 50, late_count) == (True, 0)


@pytest.mark.slow
def test_few_jobs_of_many_random_pools_are_late_only_under_lowtide():
    flexible_count, late_count, stop_count, futile_count = count_outcomes(range(200))
    assert late_count <= 0.005 * flexible_count
    assert futile_count <= 0.02 * stop_count


def test_job_waits_without_an_estimate_behind_a_deferred_job_of_unknown_runtime():
    pool = GridPoolDriver(
        build_gpu_node("n"),
        *build_grid_events("A", "carbon", MIN_CARBON_AT_NOON),
        build_job("deferred", gpu=8, max_delay="14h"),
    )
    pool.send_events(build_job("long", gpu=1, runtime="24h"), now=HOUR)
    assert (pool.get_running_jobs(), pool.get_last_decision(Defer, "long").until) == ({"deferred"}, None)


def test_node_joins_while_a_job_with_counted_resources_is_deferred():
    pool = build_deferred_pool(resources={"fpga": 1})
    pool.send_events(build_gpu_node("second"))
    pool.send_events(build_gpu_node("third"))
    pool.run_until(DAY)
    assert pool.get_start_time("deferred") == 12 * HOUR


def test_over_budget_job_reserves_no_capacity():
    pool = GridPoolDriver(
        build_gpu_node("n"), *build_grid_events("A", "carbon", MIN_CARBON_AT_NOON), budgets={"q": {"carbon_kg": 0}}
    )
    pool.send_events(build_job("over-budget", gpu=8, runtime="1h", deadline=20 * DAY, queue="q"))
    pool.send_events(build_job("unknown", gpu=1), now=HOUR)
    assert pool.get_running_jobs() == {"unknown"}


def test_gold_job_passes_a_flexible_job_that_has_waited_only_for_capacity():
    pool = GridPoolDriver(
        build_gpu_node("n"),
        *build_grid_events("A", "carbon", MIN_CARBON_AT_NOON),
        build_job("running", gpu=4, runtime="72h"),
    )
    pool.send_events(build_job("flexible", gpu=8, runtime="1h", deadline=20 * DAY))
    pool.send_events(build_job("gold", gpu=1, tier="gold"), now=HOUR)
    pool.run_until(HOUR + MINUTE)
    assert pool.get_running_jobs() == {"running", "gold"}


def test_infeasible_migrations_are_not_replanned_repeatedly():
    regions = {"A": 600, "B": 50, "C": 50}
    pool = GridPoolDriver(
        *(value for name, carbon in regions.items() for value in build_grid_events(name, "carbon", [carbon] * 48))
    )
    for region in "BC":
        for name in (f"{region}1", f"{region}2"):
            pool.send_events(build_gpu_node(name, region, labels={"name": name}))
            pool.send_events(build_job(f"on-{name}", gpu=4, runtime="40h", selector={"name": name}))
    pool.send_events(build_gpu_node("A1"), build_job("mobile", gpu=8, runtime="12h", deadline=13 * HOUR, pausable=True))
    round_count = 0
    while (wake_time := pool.scheduler.get_next_wake()) < 2 * HOUR and round_count < 200:
        pool.send_events(*pool.executors.pop_due_events(wake_time), now=wake_time)
        round_count += 1
    assert (pool.get_regions("mobile"), pool.get_decisions(Stop)) == (["A"], [])
    assert round_count < 200
