import pytest

from policies.contract.decisions import End, Place
from policies.contract.values import DAY, HOUR
from tests.policies.planner.planner_driver import GridPoolDriver, build_grid_events
from tests.policies.pool_driver import build_event, build_job, build_node, parse_timestamp

# The cleanest 5 hours are from 10:00 to 15:00, and the cleanest one is in their middle.
CARBON = [100 + 40 * abs(hour - 12) for hour in range(24)] * 2


def start_pool(*events, cpu=4):
    return GridPoolDriver(build_node("n", cpu, region="DE"), *build_grid_events("DE", "carbon", CARBON), *events)


def list_start_hours(pool):
    return [parse_timestamp(place.time) / HOUR for place in pool.get_decisions(Place)]


@pytest.mark.parametrize("limit", [{"deadline": DAY}, {"max_delay": "23h"}])
def test_an_array_under_max_running_is_centred_on_the_cleanest_hours(limit):
    pool = start_pool(build_job("a", runtime="30m", array={"count": 20, "max_running": 2}, **limit))
    pool.run_until(DAY)
    hours = list_start_hours(pool)
    assert (len(hours), min(hours), max(hours)) == (20, pytest.approx(10, abs=0.6), pytest.approx(14.5, abs=0.6))
    # At once, it would have run in the first 5 hours.
    totals = pool.scheduler.accounting.compute_totals(DAY)
    expected_ratio = sum(CARBON[:5]) / sum(CARBON[10:15]) - 1
    assert totals["carbon_saved_kg"] / totals["carbon_kg"] == pytest.approx(expected_ratio, rel=0.1)


def test_unexpanded_tasks_meet_the_deadline_although_later_hours_are_cleaner(monkeypatch):
    monkeypatch.setattr("policies.scheduler.batch.array_tracker.MAX_WAITING_FLEXIBLE_TASKS", 8)
    pool = start_pool(build_job("a", runtime="30m", deadline=12 * HOUR, pausable=True, array={"count": 40}))
    pool.run_until(3 * HOUR)
    pool.restart_scheduler()
    pool.send_events(*build_grid_events("DE", "carbon", CARBON))
    pool.run_until(DAY)
    assert min(list_start_hours(pool)) >= 5
    assert pool.get_end_time("a") <= 12 * HOUR
    assert not any(end.late_seconds for end in pool.get_decisions(End))


@pytest.mark.parametrize("parent_id", ["a", "a_2"])
def test_an_array_and_its_parent_leave_time_for_their_dependent_jobs(parent_id):
    pool = start_pool(
        build_job("first", runtime="1h", max_delay="20h"),
        build_job("a", runtime="1h", max_delay="20h", after=["first"], array={"count": 3, "max_running": 1}),
        build_job("last", runtime="1h", deadline=9 * HOUR, after=[parent_id]),
    )
    pool.run_until(DAY)
    assert pool.get_start_time("first") > 0
    assert pool.get_end_time("last") <= 9 * HOUR


def test_a_parent_leaves_time_for_every_task_to_start_within_max_delay():
    pool = start_pool(
        build_job("first", runtime="1h", max_delay="20h"),
        build_job("a", runtime="1h", max_delay="8h", after=["first"], array={"count": 3, "max_running": 1}),
    )
    pool.run_until(DAY)
    assert 0 < pool.get_start_time("first") < pool.get_start_time("a_2") <= 8 * HOUR


def test_a_nightly_job_runs_in_the_cleanest_part_of_its_window():
    template = {"cpu": 1, "time_limit": "1h", "runtime": "50m"}
    pool = start_pool(
        {"type": "schedule.updated", "schedule": "s", "cron": "0 6 * * *", "window": "9h", "template": template}
    )
    pool.run_until(2 * DAY)
    assert list_start_hours(pool) == [pytest.approx(12, abs=0.3), pytest.approx(36, abs=0.3)]


@pytest.mark.parametrize(("time_limit", "latest_hour"), [(None, 7), ("4h", 5)])
def test_a_job_is_not_deferred_into_a_maintenance_window(time_limit, latest_hour):
    window = build_event("node.drain", "n", start=9 * HOUR, end=20 * HOUR)
    pool = start_pool(window, build_job("a", runtime="2h", time_limit=time_limit, deadline=16 * HOUR))
    pool.run_until(DAY)
    assert latest_hour - 1 <= pool.get_start_time("a") / HOUR < latest_hour


def test_an_array_is_deferred_although_the_saving_of_each_task_is_negligible():
    pool = start_pool(build_job("a", runtime="1m", watts=5, deadline=DAY, array={"count": 30}))
    pool.run_until(DAY)
    assert min(list_start_hours(pool)) > 10
