import pytest

from policies.contract.decisions import End, Place, Scale, Stop
from policies.contract.values import HOUR, MINUTE
from tests.policies.pool_driver import PoolDriver, build_event, build_job, build_node


def build_heartbeat(name, *job_ids):
    return build_node(name, running=[{"job": job_id} for job_id in job_ids])


def test_gang_that_loses_a_node_is_stopped_and_requeued():
    pool = PoolDriver(*(build_node(name, gpu=1) for name in "abc"), build_job("gang", gpu=1, replicas=3))
    pool.send_events(build_event("node.down", "b"))
    assert (pool.get_last_decision(Stop).cause, len(pool.get_last_decision(Stop).slots)) == ("lost", 3)
    pool.run_until(1)
    assert pool.scheduler.node_arrays.sum_free_capacity()[2] == 2000
    pool.send_events(build_node("d", gpu=1))
    assert (pool.get_last_decision(Place).attempt, pool.get_node_names("gang")) == (2, ["a", "c", "d"])


def test_node_down_releases_capacity_and_quota():
    pool = PoolDriver(build_node("n", gpu=8), build_job("j", gpu=8, queue="q"), queues={"q": {"limit": {"gpu": 8}}})
    pool.send_events(build_event("node.down", "n"), build_event("job.cancelled", "j"), now=5)
    pool.send_events(build_node("n", gpu=8), build_job("next", gpu=8, queue="q", runtime=10))
    assert pool.get_running_jobs() == {"next"}
    pool.run_until(100)
    pool.assert_no_allocations()


def test_drain_stops_pausable_jobs_and_survives_heartbeats():
    pool = PoolDriver(build_node("a"), build_job("fixed"), build_job("mobile", pausable=True))
    pool.send_events(build_node("b"), build_event("node.drain", "a"))
    pool.run_until(1)
    pool.send_events(build_heartbeat("a", "fixed"), build_job("big", 3.5))
    assert (pool.get_node_names("fixed"), pool.get_node_names("mobile"), pool.get_job_state("big")) == (
        ["a"],
        ["b"],
        "waiting",
    )
    pool.send_events(build_event("node.resume", "a"), build_event("job.finished", "fixed"))
    assert pool.get_node_names("big") == ["a"]


def test_older_node_event_does_not_undo_a_newer_one():
    pool = PoolDriver()
    pool.send_events(build_event("node.down", "n", time=9), build_node("n", time=8), build_job("a"), now=10)
    assert pool.get_job_state("a") == "waiting"


def test_heartbeat_timeout_blocks_placement_and_then_loses_attempts():
    pool = PoolDriver(build_heartbeat("a"), build_job("once"), build_job("again", retries=1))
    pool.send_events(build_job("new"), now=2 * MINUTE)
    assert pool.get_running_jobs() == {"once", "again"}
    pool.run_until(15 * MINUTE)
    assert (pool.get_last_decision(End, "once").outcome, pool.get_job_state("again")) == ("failed", "waiting")


def test_returning_node_is_told_to_stop_lost_attempts():
    pool = PoolDriver(build_heartbeat("a"), build_job("lost", 4))
    pool.run_until(20 * MINUTE)
    stop, _ = pool.send_events(build_heartbeat("a", "lost"), build_job("new", 4))
    assert (stop.job, stop.cause, pool.get_job_state("new")) == ("lost", "lost", "waiting")
    pool.send_events(build_event("job.stopped", "lost"))
    assert pool.get_running_jobs() == {"new"}


def test_scheduler_outage_resets_heartbeat_timers():
    for recover in (
        lambda pool: pool.restart_scheduler(now=HOUR),
        lambda pool: pool.scheduler.reset_heartbeat_timers(HOUR),
    ):
        pool = PoolDriver(build_heartbeat("a"), build_job("healthy"))
        recover(pool)
        pool.send_events(now=HOUR + 14 * MINUTE)
        assert pool.get_running_jobs() == {"healthy"}
        pool.run_until(HOUR + 15 * MINUTE)
        assert pool.get_job_state("healthy") == "failed"


def test_mass_heartbeat_timeout_loses_no_attempts():
    pool = PoolDriver(*map(build_heartbeat, "abcd"), *(build_job(name, 4) for name in "wxyz"))
    pool.run_until(5 * HOUR)
    assert len(pool.get_running_jobs()) == 4
    assert "nodes are silent" in pool.scheduler.modes["nodes"]


def test_attempt_missing_from_heartbeats_is_lost_after_a_grace_period():
    pool = PoolDriver(build_heartbeat("a"), build_job("vanished"), build_job("finishing"))
    for minute in (1, 2, 3, 4):
        pool.send_events(build_heartbeat("a"), now=minute * MINUTE)
    assert pool.get_running_jobs() == {"vanished", "finishing"}
    pool.send_events(build_event("job.finished", "finishing"), build_heartbeat("a", "finishing"))
    pool.send_events(build_heartbeat("a"), now=5 * MINUTE)
    assert (pool.get_job_state("vanished"), pool.get_job_state("finishing")) == ("failed", "finished")
    assert [stop.job for stop in pool.get_decisions(Stop)] == ["vanished"]


def test_node_with_repeated_faults_is_quarantined_temporarily():
    pool = PoolDriver(build_node("bad", labels={"is": "bad"}), build_node("good"))
    for name in "abc":
        pool.send_events(build_job(name, selector={"is": "bad"}))
        pool.send_events(build_event("job.failed", name, node_fault=True))
    pool.send_events(build_job("tied", selector={"is": "bad"}))
    assert pool.get_job_state("tied") == "waiting"
    pool.run_until(HOUR)
    pool.send_events(build_job("free"))
    assert (pool.get_start_time("tied"), pool.get_node_names("free")) == (15 * MINUTE, ["good"])


def test_resized_or_relabelled_node_accepts_waiting_jobs():
    pool = PoolDriver(build_node("n"), build_job("wide", 8), build_job("picky", 0, selector={"disk": "ssd"}))
    pool.send_events(build_node("n", 8, labels={"disk": "ssd"}))
    assert pool.get_running_jobs() == {"wide", "picky"}


def test_restart_does_not_restore_a_timed_out_node():
    pool = PoolDriver(build_heartbeat("dead"))
    pool.run_until(24 * HOUR)
    pool.restart_scheduler()
    pool.send_events(build_job("a"))
    assert pool.get_job_state("a") == "waiting"
    pool.send_events(build_heartbeat("dead"))
    assert pool.get_job_state("a") == "running"


def test_delayed_node_down_releases_earlier_attempts():
    pool = PoolDriver(build_node("n", gpu=8), build_job("lost", gpu=8))
    delayed_down = build_event("node.down", "n", time=100)
    pool.send_events(build_node("n", gpu=8, time=101), delayed_down, now=102)
    pool.send_events(delayed_down, now=103)
    assert [place.attempt for place in pool.get_decisions(Place)] == [1, 2]


def test_start_estimate_is_sent_once_the_first_node_joins():
    pool = PoolDriver(*(build_job(name, 4, runtime="9h") for name in "abc"))
    pool.send_events(build_node("n"), now=10)
    pool.run_until(5 * MINUTE)
    assert "expect a start" in pool.get_defer_reason("c")


def test_scale_up_requests_only_node_types_that_fit():
    nodes = build_node("cpus", 64, region="A"), build_node("gpus", 64, gpu=8, region="B")
    jobs = (build_job(f"j{index}", 8, gpu=8, runtime="5h") for index in range(9))
    pool = PoolDriver(*nodes, *jobs, build_job("too-large", 400), scaling={"enabled": True})
    assert [(scale.region, scale.nodes) for scale in pool.get_decisions(Scale)] == [("B", 8)]


def test_scale_up_of_an_empty_pool_is_withdrawn_after_a_restart():
    pool = PoolDriver(build_node("n"), build_event("node.down", "n"), build_job("a", 4), scaling={"enabled": True})
    pool.restart_scheduler()
    pool.send_events(build_event("job.cancelled", "a"), now=HOUR)
    assert [scale.nodes for scale in pool.get_decisions(Scale)] == [1, 0]


@pytest.mark.parametrize("node_fault", [False, None])
def test_job_faults_do_not_quarantine_a_node(node_fault):
    pool = PoolDriver(build_node("a", labels={"is": "a"}), build_node("b"), build_node("c"))
    for name in "wxyz":
        pool.send_events(build_job(name, selector={"is": "a"}))
        pool.send_events(build_event("job.failed", name, reason="exit 3", node_fault=node_fault))
    assert [end.outcome for end in pool.get_decisions(End)] == ["failed"] * 4


def test_node_whose_failed_jobs_finish_elsewhere_is_quarantined_until_resumed():
    pool = PoolDriver(build_node("bad", labels={"is": "bad"}), *(build_job(name, retries=1) for name in "abc"))
    pool.send_events(build_node("good"), *(build_event("job.failed", name) for name in "abc"))
    pool.run_until(MINUTE)
    pool.send_events(
        *(build_event("job.finished", name, attempt=2) for name in "abc"), build_job("tied", selector={"is": "bad"})
    )
    assert (pool.get_job_state("tied"), "node bad" in pool.scheduler.modes["nodes-set-aside"]) == ("waiting", True)
    pool.send_events(build_event("node.resume", "bad"))
    assert (pool.get_running_jobs(), pool.scheduler.modes) == ({"tied"}, {})


def test_unschedulable_node_keeps_its_jobs_and_its_drain():
    pool = PoolDriver(build_heartbeat("n"), build_job("old", pausable=True))
    pool.send_events(build_heartbeat("n", "old") | {"schedulable": False}, build_job("new"))
    assert pool.get_running_jobs() == {"old"}
    pool.send_events(build_event("node.drain", "n"), build_event("job.stopped", "old"), build_heartbeat("n"))
    assert pool.get_running_jobs() == set()
    pool.send_events(build_event("node.resume", "n"))
    assert pool.get_running_jobs() == {"old", "new"}


def test_drain_of_an_unknown_node_is_refused_and_creates_no_node():
    pool = PoolDriver(build_node("gpu-7"), build_event("node.drain", "gpu7"))
    assert "did you mean `gpu-7`" in pool.refusals[0]
    pool.run_until(HOUR)
    assert list(pool.scheduler.state.nodes) == ["gpu-7"]


def test_drain_before_node_up_still_applies():
    pool = PoolDriver(build_event("node.drain", "n"), build_node("n"), build_job("a"))
    assert pool.get_job_state("a") == "waiting"
