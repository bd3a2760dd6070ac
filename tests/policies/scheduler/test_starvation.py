"""A large job starts once the jobs that held its resources at submission have ended."""

import pytest

from policies.contract.decisions import Place
from policies.contract.values import HOUR, MINUTE
from tests.policies.pool_driver import PoolDriver, build_job, build_node

QUEUE_LIMIT_SETTINGS = {"queues": {"default": {"limit": {"cpu": 4}}}}


def measure_large_job_start(pool, large_fields, small_fields):
    """Submit a 150-minute job with `small_fields` hourly, and a job with `large_fields` after the third.

    Return the large job's start time in minutes, or None if it is never placed.
    """
    for hour in range(60):
        pool.run_until(hour * HOUR)
        pool.send_events(build_job(f"small{hour}", runtime="150m", **small_fields))
        if hour == 2:
            pool.send_events(build_job("big", runtime=60, **large_fields))
        if pool.get_decisions(Place, "big"):
            return pool.get_start_time("big") / MINUTE
    return None


@pytest.mark.parametrize(
    ("settings", "node_fields", "large_fields", "small_fields"),
    [
        pytest.param({}, {"cpu": 4}, {"cpu": 4}, {}, id="cores"),
        pytest.param(QUEUE_LIMIT_SETTINGS, {}, {"cpu": 4}, {}, id="its queue's limit"),
        pytest.param({"licences": {"l": 4}}, {}, {"resources": {"l": 4}}, {"resources": {"l": 1}}, id="licences"),
        pytest.param({}, {"resources": {"f": 4}}, {"resources": {"f": 4}}, {"resources": {"f": 1}}, id="devices"),
        pytest.param({}, {}, {}, {"isolation": "x"}, id="a node without isolated jobs"),
        pytest.param({}, {}, {"isolation": "x"}, {}, id="a node of its own"),
        pytest.param({}, {}, {"anti_affinity": {"group": "x"}}, {"group": "x"}, id="a node without a group"),
    ],
)
def test_small_jobs_do_not_starve_a_large_job(settings, node_fields, large_fields, small_fields):
    assert (
        measure_large_job_start(
            PoolDriver(build_node("n", **{"cpu": 64} | node_fields), **settings), large_fields, small_fields
        )
        == 270
    )


def test_each_region_has_its_own_reservation():
    pool = PoolDriver(
        build_node("a", region="A"), build_node("b", region="B"), build_job("long", 4, regions=["B"], runtime="30d")
    )
    pool.send_events(build_job("first", 4, regions=["B"], runtime=30))
    assert measure_large_job_start(pool, {"cpu": 4, "regions": ["A"]}, {"regions": ["A"]}) == 270


def test_infeasible_jobs_do_not_consume_reservations():
    pool = PoolDriver(
        build_node("n"),
        *(build_job(f"huge{index}", 8 + index, memory=f"{20 - index}Gi", runtime=1) for index in range(10)),
    )
    assert measure_large_job_start(pool, {"cpu": 4}, {}) == 270


def test_infeasible_job_reserves_no_quota():
    pool = PoolDriver(build_node("n", 64), build_job("a", runtime="1h"), **QUEUE_LIMIT_SETTINGS)
    pool.send_events(build_job("impossible", 4, gpu=1, runtime=1), build_job("b", runtime="5h"))
    assert pool.get_running_jobs() == {"a", "b"}


def test_short_jobs_backfill_into_reserved_quota():
    pool = PoolDriver(build_node("n", 64), build_job("a", runtime="2h"), **QUEUE_LIMIT_SETTINGS)
    pool.send_events(build_job("big", 4, runtime=1), build_job("short", runtime="1h"), build_job("long", runtime="3h"))
    assert pool.get_running_jobs() == {"a", "short"}
    assert "reserved for big" in pool.get_defer_reason("long")


def test_starving_bronze_job_blocks_other_bronze_jobs():
    start = measure_large_job_start(PoolDriver(build_node("n")), {"cpu": 4, "tier": "bronze"}, {"tier": "bronze"})
    assert 40 * 60 < start < 45 * 60


@pytest.mark.parametrize(("replicas", "is_restarted", "due_minutes"), [(4, True, 60), (1, False, 15), (1, True, 15)])
def test_whole_node_reservation_is_pinned_against_shorter_jobs(replicas, is_restarted, due_minutes):
    running = (build_job(f"old{index}", gpu=1, runtime=60 * (1 + 59 * index / 31)) for index in range(32))
    pool = PoolDriver(*(build_node(f"n{index}", 64, gpu=8) for index in range(4)), *running)
    pool.send_events(build_job("big", gpu=8, replicas=replicas, runtime="1h"))
    for minute in range(1, due_minutes + 2):
        pool.run_until(minute * MINUTE)
        if is_restarted and minute == due_minutes * 3 // 4:
            pool.restart_scheduler()
        pool.send_events(build_job(f"new{minute}", gpu=1, runtime="30m"))
    assert pool.get_start_time("big") <= due_minutes * MINUTE


def test_short_job_reserve_leaves_no_gpu_idle():
    pool = PoolDriver(
        build_node("n", 64, gpu=8),
        build_job("service", runtime="forever"),
        *(build_job(f"s{index}", runtime=60) for index in range(10)),
    )
    pool.run_until(HOUR)
    pool.send_events(build_job("train", 8, gpu=8, runtime="2h"))
    assert "train" in pool.get_running_jobs()


@pytest.mark.parametrize("scale", [2, 3, 10])
def test_pool_sized_gang_starts_on_time_at_any_time_scale(scale):
    running = (
        build_job(f"old{index}", gpu=1, runtime=scale * 60 * (1 + 59 * index / 31), priority=1) for index in range(32)
    )
    pool = PoolDriver(*(build_node(f"n{index}", 64, gpu=8) for index in range(4)), *running)
    pool.send_events(build_job("gang", gpu=8, replicas=4, runtime=scale * HOUR))
    for step in range(1, 62):
        pool.run_until(step * scale * MINUTE)
        pool.send_events(build_job(f"new{step}", gpu=1, runtime=scale * 30 * MINUTE))
    assert pool.get_start_time("gang") <= scale * HOUR
