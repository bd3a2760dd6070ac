"""Every wait state has a timeout, and a job without retries never runs twice."""

import msgspec
import pytest

from policies.contract.decisions import End, Place, Reject
from policies.contract.parse import parse_event
from policies.contract.values import DAY, HOUR, MINUTE
from tests.policies.pool_driver import PoolDriver, build_event, build_job, build_node, parse_timestamp
from tests.policies.scheduler.test_nodes import build_heartbeat


def run_timers(pool, until):
    """Advance `pool` to `until`, firing timers without any executor reports."""
    while (wake_time := pool.scheduler.get_next_wake()) is not None and wake_time <= until:
        pool.send_events(now=max(wake_time, pool.now))
    pool.now = until


def test_jobs_on_a_failed_majority_of_nodes_are_lost_within_an_hour():
    pool = PoolDriver(*map(build_heartbeat, "abc"), build_job("retryable", 4, retries=1), build_job("once", 4))
    for minute in range(62):
        survivors = [build_heartbeat(name, *pool.scheduler.state.jobs_by_node.get(name, ())) for name in "de"]
        pool.send_events(*survivors, now=minute * MINUTE)
        if minute == 59:
            assert len(pool.get_decisions(Place)) == 2
    assert (pool.get_last_decision(Place, "retryable").attempt, pool.get_node_names("retryable")[0] in "de") == (
        2,
        True,
    )
    assert (pool.get_job_state("once"), len(pool.get_decisions(Place, "once"))) == ("failed", 1)
    assert "nodes" not in pool.scheduler.modes


def test_pool_wide_heartbeat_loss_times_out_after_six_hours():
    pool = PoolDriver(*map(build_heartbeat, "abc"), build_job("a"))
    pool.run_until(DAY)
    assert (parse_timestamp(pool.get_last_decision(End).time), pool.scheduler.modes) == (6 * HOUR, {})


def test_unconfirmed_cancel_frees_its_capacity():
    pool = PoolDriver(build_node("n"), build_job("a", 4), build_job("b", 4))
    pool.send_events(build_event("job.cancelled", "a"))
    run_timers(pool, DAY)
    assert (pool.get_job_state("a"), pool.get_start_time("b")) == ("cancelled", 15 * MINUTE + 30)


@pytest.mark.parametrize(("retries", "state", "attempt_count"), [(0, "failed", 1), (1, "running", 2)])
def test_unconfirmed_stop_consumes_a_retry(retries, state, attempt_count):
    pool = PoolDriver(build_node("old"), build_job("a", pausable=True, retries=retries))
    pool.send_events(build_node("new"), build_event("node.drain", "old"))
    run_timers(pool, DAY)
    assert (pool.get_job_state("a"), len(pool.get_decisions(Place))) == (state, attempt_count)


def test_node_that_lists_an_unstopped_attempt_is_unschedulable():
    pool = PoolDriver(build_heartbeat("n"), build_job("a", 4), build_job("b", 4))
    pool.send_events(build_event("job.cancelled", "a"))
    for minute in range(30):
        pool.send_events(build_heartbeat("n", "a"), now=minute * MINUTE)
    assert (pool.get_job_state("a"), pool.get_job_state("b")) == ("cancelled", "waiting")
    pool.send_events(build_event("job.stopped", "a"))
    assert pool.get_running_jobs() == {"b"}


def test_scheduler_outage_does_not_expire_timeouts():
    pool = PoolDriver(build_node("n"), build_job("a", pausable=True), build_job("child", after=["parent"]))
    pool.send_events(build_event("node.drain", "n"))
    pool.restart_scheduler(now=3 * DAY)
    pool.send_events()
    pool.send_events(build_event("job.stopped", "a"), build_job("parent"), now=3 * DAY + 5)
    assert (pool.get_job_state("a"), pool.get_job_state("child")) == ("waiting", "waiting")


@pytest.mark.parametrize(("event_type", "child_state"), [("job.finished", "running"), ("job.failed", "rejected")])
def test_child_uses_the_outcome_of_an_evicted_parent(event_type, child_state):
    pool = PoolDriver(build_node("n"), build_job("parent"))
    pool.send_events(build_event(event_type, "parent"))
    pool.send_events(now=8 * DAY)
    pool.restart_scheduler()
    assert not pool.scheduler.state.jobs
    pool.send_events(build_job("child", after=["parent"]))
    assert pool.get_job_state("child") == child_state


def test_only_an_unsubmitted_parent_times_out():
    pool = PoolDriver(
        build_node("n"),
        build_job("orphan", after=["typo"]),
        build_job("child", after=["slow"]),
        build_job("slow", runtime="3d"),
    )
    pool.run_until(4 * DAY)
    reject = pool.get_last_decision(Reject, "orphan")
    assert (parse_timestamp(reject.time), reject.code, "typo" in reject.reason) == (DAY, "dependency", True)
    assert pool.get_start_time("child") == 3 * DAY


def test_children_are_released_after_a_restart_during_a_fan_out():
    pool = PoolDriver(
        build_node("n"), build_job("parent"), *(build_job(f"c{index}", 0, after=["parent"]) for index in range(50))
    )
    pool.scheduler.run_round(1, [parse_event(build_event("job.finished", "parent"), 1)], work_limit=20)
    pool.journal.append(msgspec.msgpack.encode(pool.scheduler.state.take_changes()))
    assert any(record.pending_parents for record in pool.scheduler.state.jobs.values())
    pool.restart_scheduler(now=2)
    pool.send_events()
    assert len(pool.get_running_jobs()) == 50


def test_timed_out_node_is_eventually_evicted():
    pool = PoolDriver(build_heartbeat("vanished"))
    pool.run_until(8 * DAY)
    pool.restart_scheduler()
    assert not pool.scheduler.state.nodes


def test_timed_out_node_is_evicted_at_max_nodes():
    pool = PoolDriver(build_heartbeat("vanished"), build_node("alive"), scheduling={"max_nodes": 2})
    pool.run_until(HOUR)
    pool.send_events(build_node("new"), build_node("surplus"))
    assert (set(pool.scheduler.state.nodes), len(pool.refusals)) == ({"alive", "new"}, 1)
