import pytest

from policies.contract.decisions import Defer, Place
from policies.contract.values import DAY, HOUR, MINUTE
from tests.policies.pool_driver import PoolDriver, build_job, build_node, parse_timestamp


@pytest.mark.parametrize(
    "job_fields", [{"tier": "gold"}, {"priority": 1}, {"runtime": "10m"}, {"deadline": HOUR + 600}, {"max_delay": 60}]
)
def test_newer_job_overtakes_by_tier_priority_size_or_urgency(job_fields):
    pool = PoolDriver(build_job("older", 4, runtime="1h"), build_job("newer", 4, runtime="1h") | job_fields)
    pool.send_events(build_node("n"))
    assert pool.get_running_jobs() == {"newer"}


def test_job_becomes_urgent_near_its_deadline():
    pool = PoolDriver(
        build_node("n", 1),
        build_job("due", runtime="2h", deadline=6 * HOUR),
        *(build_job(f"s{index}", runtime="20m") for index in range(30)),
    )
    pool.run_until(DAY)
    assert 3 * HOUR < pool.get_start_time("due") <= 4 * HOUR


def test_long_job_does_not_starve():
    pool = PoolDriver(
        build_node("n", 1),
        build_job("long", runtime="9h"),
        *(build_job(f"s{index}", runtime="2h", priority=9) for index in range(99)),
    )
    pool.run_until(10 * DAY)
    assert pool.get_start_time("long") < 2 * DAY


@pytest.mark.parametrize("gang_runtime", [{}, {"runtime": "10m"}, {"runtime": "2d"}])
@pytest.mark.parametrize("small_runtime_minutes", [30, 5])
def test_small_jobs_do_not_starve_a_gang(gang_runtime, small_runtime_minutes):
    pool = PoolDriver(*(build_node(name, 64, gpu=8) for name in "abcd"))
    pool.send_events(*(build_job(f"old{index}", gpu=1, runtime=MINUTE * (1 + index * 59 // 31)) for index in range(32)))
    pool.send_events(build_job("gang", gpu=8, replicas=4, **gang_runtime))
    assert parse_timestamp(pool.get_last_decision(Defer, "gang").until) == HOUR
    for minute in range(1, 60):
        pool.run_until(minute * MINUTE)
        pool.send_events(build_job(f"new{minute}", gpu=1, runtime=small_runtime_minutes * MINUTE))
    pool.run_until(HOUR)
    starts = [parse_timestamp(place.time) for place in pool.get_decisions(Place) if place.job.startswith("new")]
    assert pool.get_start_time("gang") == HOUR
    assert len(starts) >= 10
    assert max(starts) <= HOUR - small_runtime_minutes * MINUTE


def test_long_job_backfills_into_unreserved_capacity():
    pool = PoolDriver(build_node("n", 10), build_job("running", 6, runtime="1h"))
    pool.send_events(
        build_job("blocked", 8, runtime="1h", priority=1),
        build_job("fits", 2, runtime="5h"),
        build_job("delays", 2, runtime="5h"),
    )
    assert pool.get_running_jobs() == {"running", "fits"}
    pool.run_until(HOUR)
    assert pool.get_start_time("blocked") == HOUR


def test_infeasible_job_does_not_block_the_queue():
    pool = PoolDriver(
        build_node("n"), *(build_job(f"huge{index}", 99 - index, priority=9) for index in range(9)), build_job("small")
    )
    assert pool.get_running_jobs() == {"small"}


def test_every_waiting_job_has_an_estimated_start():
    pool = PoolDriver(build_node("n", 1), *(build_job(f"j{index}", runtime="1h") for index in range(4)))
    assert [parse_timestamp(defer.until) for defer in pool.get_decisions(Defer)] == [HOUR, 2 * HOUR, 3 * HOUR]


def test_defer_is_not_repeated_every_round():
    pool = PoolDriver(build_node("n", 1), build_job("a", runtime="9h"), build_job("b", runtime="9h"))
    for minute in range(100):
        pool.send_events(now=minute * MINUTE)
    assert len(pool.get_decisions(Defer)) == 1


@pytest.mark.parametrize(
    ("policy", "expected_started"), [("fifo", set()), ("easy", {"short"}), ("best-fit", {"short", "long"})]
)
def test_baselines_differ_in_backfill_behaviour(policy, expected_started):
    pool = PoolDriver(build_node("n"), build_job("running", 2, runtime="1h"), policy=policy)
    pool.send_events(build_job("blocked", 4), build_job("long", runtime="2h"), build_job("short", runtime="10m"))
    assert pool.get_running_jobs() == {"running"} | expected_started


def test_runtime_is_predicted_from_finished_jobs_of_the_same_name():
    pool = PoolDriver(
        build_node("n"), *(build_job(f"past{index}", name="etl", runtime=100 * index) for index in (1, 2, 3))
    )
    pool.run_until(1000)
    pool.restart_scheduler()
    pool.send_events(build_job("known", name="etl"), build_job("unknown", name="other"))
    known, unknown = (pool.scheduler.state.jobs[name] for name in ("known", "unknown"))
    assert (known.expected_runtime, known.runtime_bound, unknown.runtime_bound) == (200, pytest.approx(400), None)
