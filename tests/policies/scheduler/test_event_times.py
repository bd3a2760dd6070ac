"""Outcomes must not depend on when a report arrives, or on a producer's clock."""

import pytest

from policies.contract.decisions import End, Place, Reject, Stop
from policies.contract.values import DAY, HOUR, MINUTE
from tests.policies.planner.planner_driver import GridPoolDriver, build_grid_events
from tests.policies.pool_driver import PoolDriver, build_event, build_job, build_node, parse_timestamp
from tests.policies.scheduler.test_nodes import build_heartbeat

T0 = 10 * DAY


def create_pool(*events):
    pool = PoolDriver()
    pool.send_events(*events, now=T0)
    return pool


def get_attempt_seconds(pool, job_id):
    record = pool.scheduler.state.jobs[job_id]
    return record.attempt_end_time - record.attempt_start_time


@pytest.mark.parametrize("skew", [0, -5 * MINUTE, 2 * MINUTE, DAY])
@pytest.mark.parametrize(("start_delay", "end_delay"), [(0, 0), (0, 300), (320, 300)])
def test_runtime_is_independent_of_report_delay_and_clock_skew(skew, start_delay, end_delay):
    pool = create_pool(build_node("n"), build_job("a"))
    pool.send_events(build_event("job.started", "a", time=T0 + 1 + skew), now=T0 + 1 + start_delay)
    pool.restart_scheduler()
    pool.send_events(build_event("job.finished", "a", time=T0 + 21 + skew), now=T0 + 21 + end_delay)
    assert "finished after 20 s" in pool.get_last_decision(End).reason


def test_outage_is_not_billed_to_the_job():
    pool = GridPoolDriver(build_node("n"), *build_grid_events("default", "carbon", [400]), build_job("a", watts=36_000))
    pool.restart_scheduler(now=320)
    pool.send_events(build_event("job.started", "a", time=0), build_event("job.finished", "a", time=20))
    assert pool.scheduler.accounting.compute_totals(pool.now)["energy_kwh"] == pytest.approx(0.2, rel=0.01)


def test_end_without_a_start_report_counts_from_the_placement():
    pool = create_pool(build_node("n"), build_job("a", deadline=T0 + 60, runtime=20))
    pool.send_events(
        build_event("job.finished", "a", time=T0 + 20), build_event("job.started", "a", time=T0 + 1), now=T0 + 300
    )
    assert pool.get_last_decision(End).reason.startswith("Attempt 1 finished after 20 s.")
    assert "late" not in pool.get_last_decision(End).reason


def test_gang_runtime_spans_first_start_to_last_end_despite_clock_skew():
    pool = create_pool(build_node("n"), build_job("a", replicas=2))
    pool.send_events(
        build_event("job.started", "a", replica=0), build_event("job.started", "a", replica=1, time=T0 - 500)
    )
    ends = (
        build_event("job.finished", "a", replica=1, time=T0 - 410),
        build_event("job.finished", "a", replica=0, time=T0 + 60),
    )
    pool.send_events(*ends, now=T0 + HOUR)
    assert get_attempt_seconds(pool, "a") == 90


def test_runtime_predictions_exclude_outages():
    pool = create_pool(build_node("n"), *(build_job(name, name="train") for name in "abc"))
    pool.send_events(*(build_event("job.finished", name, time=T0 + 20) for name in "abc"), now=T0 + HOUR)
    pool.send_events(build_job("next", name="train"))
    assert pool.scheduler.state.jobs["next"].expected_runtime == 20


def test_pause_progress_excludes_time_before_the_reported_start():
    pool = create_pool(build_node("n"), build_job("a", pausable=True))
    pool.send_events(build_event("job.started", "a"), now=T0 + 600)
    pool.send_events(build_event("node.drain", "n"), now=T0 + 700)
    pool.send_events(build_event("job.stopped", "a", time=T0 + 705), now=T0 + 1000)
    assert pool.scheduler.state.jobs["a"].progress_seconds == 100


@pytest.mark.parametrize("is_node_alive", [False, True])
def test_lost_attempt_ends_at_the_last_heartbeat_that_listed_it(is_node_alive):
    pool = create_pool(build_heartbeat("n"), build_job("a"))
    pool.send_events(build_heartbeat("n", "a"), now=T0 + 100)
    for minute in range(2, 20):
        pool.send_events(*[build_heartbeat("n")] * is_node_alive, now=T0 + minute * MINUTE)
    assert (pool.get_job_state("a"), get_attempt_seconds(pool, "a")) == ("failed", 100)


def test_job_is_retained_for_seven_days_after_its_end_decision():
    pool = create_pool(build_node("n"), build_job("a"))
    pool.send_events(build_event("job.finished", "a", time=T0 + 1), now=T0 + 8 * DAY)
    pool.send_events(build_job("a"), now=T0 + 9 * DAY)
    assert len(pool.get_decisions(Place)) == 1


def test_job_released_with_a_max_delay_of_zero_is_not_late():
    pool = create_pool(build_job("a", max_delay="12h"))
    pool.send_events(build_event("job.updated", "a", max_delay=0), build_node("n"), now=T0 + HOUR)
    pool.send_events(build_event("job.finished", "a"), now=T0 + 2 * HOUR)
    assert "no longer" not in pool.get_last_decision(Place).reason
    assert not pool.get_last_decision(End).late_seconds


def test_end_reason_states_lateness_and_understated_runtime():
    pool = create_pool(build_node("n"), build_job("a", runtime="1h", deadline=T0 + 2 * HOUR))
    pool.send_events(build_event("job.finished", "a"), now=T0 + 3 * HOUR)
    assert pool.get_last_decision(End).late_seconds == HOUR
    assert "1 h past its deadline" in pool.get_last_decision(End).reason
    assert "understated" in pool.get_last_decision(End).reason


def test_node_down_older_than_the_last_heartbeat_still_applies():
    pool = create_pool(build_heartbeat("n"), build_job("a"))
    pool.send_events(build_heartbeat("n", "a"), now=T0 + 60)
    down = build_event("node.down", "n", time=T0 + 45)
    pool.send_events(down, now=T0 + 61)
    assert pool.get_job_state("a") == "waiting"
    pool.send_events(build_heartbeat("n"), now=T0 + 75)
    pool.send_events(down)
    assert (pool.get_job_state("a"), pool.get_last_decision(Place).attempt) == ("running", 2)


@pytest.mark.parametrize("is_restarted", [False, True])
@pytest.mark.parametrize("is_node_alive", [False, True])
def test_stale_node_down_requeues_a_job_without_retries_only_if_heartbeats_stop(is_node_alive, is_restarted):
    pool = create_pool(build_heartbeat("n"), build_job("once"), build_job("again", retries=1))
    pool.send_events(
        build_heartbeat("n", "once", "again"),
        build_node("spare"),
        build_event("node.down", "n", time=T0 - 300),
        now=T0 + 10,
    )
    assert (pool.get_node_names("once"), pool.get_node_names("again")) == (["n"], ["spare"])
    if is_restarted:
        pool.restart_scheduler()
    for minute in range(1, 5):
        pool.send_events(*[build_heartbeat("n", "once")] * is_node_alive, now=T0 + minute * MINUTE)
        pool.run_until(pool.now + 59)
    start_times = [parse_timestamp(place.time) for place in pool.get_decisions(Place, "once")]
    assert (start_times, pool.get_job_state("once")) == ([T0] if is_node_alive else [T0, T0 + 130], "running")


def test_in_transit_heartbeat_from_a_slow_clock_does_not_undo_node_down():
    pool = create_pool(build_heartbeat("n") | {"time": T0 - 300})
    pool.send_events(
        build_event("node.down", "n"), build_heartbeat("n") | {"time": T0 - 291}, build_job("a"), now=T0 + 10
    )
    assert pool.get_job_state("a") == "waiting"
    pool.send_events(build_heartbeat("n") | {"time": T0 - 240}, now=T0 + 60)
    assert pool.get_job_state("a") == "running"


def test_future_timestamps_do_not_block_corrections():
    pool = create_pool(build_node("n"), build_job("a", 8))
    future_events = [
        build_event("job.updated", "a", priority=1),
        {"type": "pool.switch", "placing": False},
        build_event("node.down", "n"),
        build_event("node.drain", "n"),
    ]
    pool.send_events(*(event | {"time": T0 + 2 * HOUR} for event in future_events), now=T0 + 10)
    corrections = [
        build_event("job.updated", "a", priority=2),
        {"type": "pool.switch", "placing": True},
        build_node("n"),
        build_event("node.resume", "n"),
    ]
    pool.send_events(*(event | {"time": T0 + 9} for event in corrections))
    pool.send_events(build_job("b"), now=T0 + 3 * HOUR)
    assert (pool.scheduler.state.jobs["a"].priority, pool.get_running_jobs()) == (2, {"b"})


def test_slow_clock_does_not_consume_give_up_after():
    pool = create_pool(build_node("n"), *(build_job(name, 4, give_up_after="2m", time=T0 - 300) for name in "ab"))
    pool.restart_scheduler()
    pool.run_until(T0 + HOUR)
    assert (pool.get_running_jobs(), parse_timestamp(pool.get_last_decision(Reject, "b").time)) == ({"a"}, T0 + 120)


def test_delivery_latency_does_not_extend_give_up_after():
    pool = create_pool(build_job("a", give_up_after="2m", time=T0 - 30))
    pool.send_events(build_node("n"), now=T0 + 100)
    assert pool.get_job_state("a") == "rejected"


def test_submit_delayed_past_give_up_after_is_rejected():
    pool = create_pool(build_node("n"), build_job("a", give_up_after="2m", time=T0 - HOUR))
    assert pool.get_last_decision(Reject).code == "gave_up"


def test_future_drain_and_resume_apply_at_their_timestamps():
    pool = create_pool(build_node("n"), build_job("a", pausable=True))
    pool.send_events(
        build_event("node.resume", "n", time=T0 + 8 * HOUR), build_event("node.drain", "n", time=T0 + 6 * HOUR)
    )
    pool.restart_scheduler()
    pool.run_until(T0 + DAY)
    assert [parse_timestamp(stop.time) for stop in pool.get_decisions(Stop)] == [T0 + 6 * HOUR]
    assert [parse_timestamp(place.time) for place in pool.get_decisions(Place)] == [T0, T0 + 8 * HOUR]
