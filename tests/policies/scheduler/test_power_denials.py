"""A job that a power limit denies does not block other jobs that can start within the limit."""

from policies.contract.values import DAY, HOUR
from tests.policies.planner.planner_driver import GridPoolDriver, build_grid_events
from tests.policies.pool_driver import build_job, build_node


def test_a_job_with_less_memory_starts_in_a_region_without_a_limit() -> None:
    nodes = build_node("large", region="A"), build_node("small", region="B", memory="4Gi")
    pool = GridPoolDriver(*nodes, *build_grid_events("A", "power_limit", [100], step=DAY))
    pool.send_events(
        build_job("first", memory="32Gi", watts=1000, priority=1), build_job("second", memory="1Gi", watts=1000)
    )
    assert pool.get_running_jobs() == {"second"}


def test_a_job_that_ends_before_a_limit_starts_after_a_job_of_unknown_runtime_is_denied() -> None:
    pool = GridPoolDriver(build_node("n", region="A"), *build_grid_events("A", "power_limit", [100], start=5 * HOUR))
    pool.send_events(build_job("first", watts=1000, priority=1), build_job("second", watts=1000, runtime="2h"))
    assert pool.get_running_jobs() == {"second"}
