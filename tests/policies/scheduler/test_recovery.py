"""After a restore from an old backup, executors' reports repair the pool's state."""

import pytest

from policies.contract.decisions import End, Place, Stop
from policies.contract.values import HOUR, MINUTE
from tests.policies.planner.planner_driver import GridPoolDriver, build_grid_events
from tests.policies.pool_driver import PoolDriver, build_event, build_job, build_node
from tests.policies.scheduler.test_nodes import build_heartbeat


def restore_pool(*events):
    """Apply `events` to a new pool, and return the pool as recovered from its journal one hour later."""
    pool = PoolDriver(*events)
    pool.restart_scheduler(now=HOUR)
    pool.scheduler.pause_after_restore(HOUR)
    pool.send_events()
    pool.decisions.clear()
    return pool


def build_run_reports(job_id, node_name, start_time, end_time, end_type="job.finished", **fields):
    return [
        build_event("job.started", job_id, node=node_name, time=start_time, **fields),
        build_event(end_type, job_id, node=node_name, time=end_time, **fields),
    ]


def test_jobs_that_ran_since_the_backup_are_finished_and_not_placed_again():
    pool = restore_pool(
        build_heartbeat("n1"),
        build_heartbeat("n2"),
        *(build_job(name, 4) for name in "abc"),
        build_job("child", after=["c"]),
    )
    (node_of_a,), (node_of_b,) = ([slot.node for slot in pool.scheduler.state.jobs[name].slots] for name in "ab")
    pool.send_events(*build_run_reports("a", node_of_a, 0, 100), build_heartbeat(node_of_a))
    assert (pool.get_decisions(Place), "restore" in pool.scheduler.modes) == ([], True)
    pool.send_events(build_heartbeat(node_of_b), now=HOUR + 10)
    pool.send_events(
        *build_run_reports("b", node_of_b, 0, 50), *build_run_reports("c", node_of_b, 50, 80), now=HOUR + 11
    )
    pool.run_until(HOUR + 20)
    assert [(end.job, end.outcome) for end in pool.get_decisions(End)] == [(name, "finished") for name in "abc"]
    assert "finished after 30 s" in pool.get_last_decision(End, "c").reason
    assert ([place.job for place in pool.get_decisions(Place)], pool.scheduler.modes) == (["child"], {})


def test_deferred_jobs_that_were_released_since_the_backup_are_adopted_and_billed():
    deferred_jobs = [build_job(name, runtime="1h", max_delay="12h", watts=1000) for name in ("done", "running")]
    pool = GridPoolDriver(
        build_heartbeat("n"), *build_grid_events("default", "carbon", [400] * 6 + [50] * 18), *deferred_jobs
    )
    assert pool.get_decisions(Place) == []
    pool.restart_scheduler(now=3 * HOUR)
    pool.scheduler.pause_after_restore(pool.now)
    pool.send_events(*build_run_reports("done", "n", HOUR, 2 * HOUR), build_heartbeat("n", "running"))
    pool.send_events(build_event("job.finished", "running"), now=3 * HOUR + MINUTE)
    pool.run_until(24 * HOUR)
    assert (pool.get_decisions(Place), pool.get_job_state("done"), pool.get_job_state("running")) == (
        [],
        "finished",
        "finished",
    )
    assert pool.scheduler.accounting.compute_totals(pool.now)["energy_kwh"] == pytest.approx(1 + 1 / 60, rel=0.01)


def test_restore_pause_ends_if_a_node_never_reports():
    pool = restore_pool(build_heartbeat("dead"), build_node("n"))
    pool.send_events(build_job("a"))
    pool.run_until(2 * HOUR)
    assert (pool.get_start_time("a"), pool.get_node_names("a")) == (HOUR + 2 * MINUTE, ["n"])


def test_running_gang_is_adopted_once_every_replica_is_reported():
    pool = restore_pool(build_job("gang", gpu=1, replicas=2))
    for replica, name in enumerate(("n1", "n2")):
        pool.send_events(build_node(name, gpu=1, running=[{"job": "gang", "replica": replica}]))
    pool.send_events(build_job("next", gpu=1))
    assert (pool.get_running_jobs(), pool.get_decisions(Place)) == ({"gang"}, [])
    pool.restart_scheduler()
    pool.send_events(build_event("job.finished", "gang"))
    assert pool.get_running_jobs() == {"next"}


def test_later_attempt_replaces_the_one_in_the_backup():
    pool = restore_pool(build_heartbeat("n1"), build_job("a", 4, pausable=True))
    pool.send_events(build_heartbeat("n1"), build_node("n2", running=[{"job": "a", "attempt": 3}]))
    pool.send_events(build_job("b", 4), now=HOUR + 5)
    assert (pool.get_node_names("b"), pool.get_decisions(Stop)) == (["n1"], [])
    pool.send_events(build_event("job.finished", "a", attempt=3), build_event("job.finished", "b"))
    pool.assert_no_allocations()


def test_unknown_job_occupies_its_reported_resources_and_is_not_rerun():
    pool = restore_pool(build_heartbeat("n"))
    pool.send_events(
        build_node("n", running=[{"job": "lost", "cpu": 3}]),
        build_job("small", 1),
        build_job("large", 2),
        build_job("lost", 3),
    )
    pool.run_until(HOUR + 5)
    assert pool.get_running_jobs() == {"lost", "small"}
    assert "ran before a restore" in pool.refusals[0]
    pool.send_events(build_event("node.down", "n"), build_node("spare", 8))
    assert (pool.get_job_state("lost"), pool.get_decisions(Place, "lost")) == ("failed", [])


@pytest.mark.parametrize(
    "clearing_events", [[build_heartbeat("n")], [build_event("node.resume", "n"), build_heartbeat("n", "unknown")]]
)
def test_node_with_an_unknown_job_of_unknown_size_is_unschedulable(clearing_events):
    pool = restore_pool(build_heartbeat("n"))
    pool.send_events(build_heartbeat("n", "unknown"), build_job("a"))
    pool.restart_scheduler(now=2 * HOUR)
    pool.send_events(build_heartbeat("n", "unknown"))
    assert (pool.get_job_state("a"), pool.get_decisions(Stop)) == ("waiting", [])
    pool.send_events(*clearing_events)
    assert pool.get_running_jobs() == {"a"}


def test_unknown_jobs_do_not_block_a_node_without_a_restore():
    pool = PoolDriver(build_heartbeat("n", "other-system"), build_job("a"))
    assert (pool.get_running_jobs(), pool.get_decisions(Stop)) == ({"a"}, [])


def test_power_limit_is_enforced_during_the_restore_pause():
    pool = GridPoolDriver(build_heartbeat("n"), build_job("a", pausable=True, watts=1000))
    pool.restart_scheduler(now=HOUR)
    pool.scheduler.pause_after_restore(HOUR)
    pool.send_events(*build_grid_events("default", "power_limit", [100], start=HOUR))
    assert ([stop.job for stop in pool.get_decisions(Stop)], "restore" in pool.scheduler.modes) == (["a"], True)


def test_finished_unknown_job_releases_its_children():
    pool = restore_pool(build_heartbeat("n"))
    pool.send_events(
        *build_run_reports("lost", "n", 100, 200), build_heartbeat("n"), build_job("child", after=["lost"])
    )
    pool.run_until(HOUR + 5)
    assert (pool.get_job_state("lost"), pool.get_running_jobs()) == ("finished", {"child"})


def test_job_stopped_since_the_backup_is_not_restarted():
    pool = restore_pool(build_heartbeat("n"), build_job("a"))
    pool.send_events(*build_run_reports("a", "n", 0, 100, "job.stopped"), build_heartbeat("n"))
    pool.run_until(HOUR + 5)
    assert (pool.get_job_state("a"), pool.get_decisions(Place)) == ("failed", [])


def test_report_older_than_the_submit_does_not_finish_the_job():
    pool = PoolDriver(build_heartbeat("n"))
    pool.send_events(build_job("reused", 8), *build_run_reports("reused", "n", 10, 20), build_heartbeat("n"), now=60)
    assert (pool.get_job_state("reused"), len(pool.refusals)) == ("waiting", 2)
