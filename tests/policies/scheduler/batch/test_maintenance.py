from policies.contract.decisions import Defer, Stop
from policies.contract.values import DAY, HOUR
from tests.policies.pool_driver import PoolDriver, build_event, build_job, build_node, parse_timestamp

WINDOW = build_event("node.drain", "n", start=2 * HOUR, end=3 * HOUR)


def test_only_work_that_ends_before_the_window_is_placed_until_it_is_over():
    pool = PoolDriver(build_node("n", 8), WINDOW)
    pool.send_events(
        build_job("long", runtime="3h"),
        build_job("unknown"),
        build_job("may-overrun", runtime="1h", time_limit="4h"),
        build_job("short", runtime="2h"),
        build_job("limited", time_limit="1h"),
    )
    assert pool.get_running_jobs() == {"short", "limited"}
    defer = pool.get_last_decision(Defer, "long")
    assert ("maintenance" in defer.reason, parse_timestamp(defer.until)) == (True, 3 * HOUR)
    pool.run_until(2.5 * HOUR)
    pool.restart_scheduler()
    pool.send_events(build_job("during", runtime=1))
    pool.run_until(DAY)
    assert {pool.get_start_time(name) for name in ("long", "unknown", "may-overrun", "during")} == {3 * HOUR}


def test_a_queued_job_is_excluded_once_it_no_longer_fits_before_the_window():
    pool = PoolDriver(build_node("n", 1), build_job("first", runtime="90m"))
    pool.send_events(build_job("second", runtime="1h", priority=1), build_job("short", runtime="20m"))
    pool.send_events(WINDOW)
    pool.run_until(DAY)
    assert (pool.get_start_time("short"), pool.get_start_time("second")) == (1.5 * HOUR, 3 * HOUR)


def test_a_long_job_uses_another_node_and_preempts_nothing_on_the_drained_one():
    pool = PoolDriver(build_node("n", 1), WINDOW, build_job("bronze", tier="bronze", runtime="1h"))
    pool.send_events(build_job("gold", tier="gold", runtime="5h"))
    assert not pool.get_decisions(Stop)
    pool.send_events(build_node("other", 1))
    assert pool.get_node_names("gold") == ["other"]


def test_pausable_jobs_are_stopped_at_the_start_of_the_window_and_others_are_not():
    pool = PoolDriver(build_node("n"), build_job("pausable", pausable=True), build_job("fixed"))
    pool.send_events(WINDOW)
    pool.run_until(DAY)
    assert [(stop.job, parse_timestamp(stop.time)) for stop in pool.get_decisions(Stop)] == [("pausable", 2 * HOUR)]
    assert pool.get_running_jobs() == {"pausable", "fixed"}


def test_a_resume_ends_the_current_window_and_a_second_one_cancels_future_windows():
    pool = PoolDriver(build_node("n"), build_event("node.drain", "n", end=HOUR), WINDOW)
    pool.send_events(build_job("short", runtime=60), build_job("long", runtime="5h"))
    resume = build_event("node.resume", "n", time=10)
    pool.send_events(resume, resume, now=10)
    assert pool.get_running_jobs() == {"short"}
    pool.send_events(build_event("node.resume", "n"), now=20)
    assert pool.get_running_jobs() == {"short", "long"}


def test_overlapping_windows_merge_and_one_without_an_end_lasts_until_a_resume():
    pool = PoolDriver(build_node("n"), WINDOW, build_event("node.drain", "n", start=2.5 * HOUR))
    pool.send_events(build_job("a", runtime="5h"))
    pool.run_until(30 * DAY)
    pool.send_events(build_event("node.resume", "n"))
    assert pool.get_start_time("a") == 30 * DAY


def test_a_blocked_job_reserves_a_node_on_which_it_can_still_end_before_the_window():
    pool = PoolDriver(build_node("n", 2), WINDOW, build_job("on-n", runtime="90m"))
    pool.send_events(build_node("other", 2, labels={"name": "other"}))
    pool.send_events(build_job("on-other", runtime="100m", selector={"name": "other"}))
    pool.send_events(build_job("large", 2, runtime="1h", priority=1), build_job("long", runtime="10h"))
    pool.run_until(DAY)
    assert pool.get_start_time("large") == 100 * 60
