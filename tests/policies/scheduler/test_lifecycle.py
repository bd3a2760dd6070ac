import pytest

from policies.contract.decisions import Defer, End, Place, Reject, Stop
from policies.contract.parse import build_invalid_submit
from policies.contract.values import DAY, HOUR
from tests.policies.pool_driver import PoolDriver, build_event, build_job, build_node, parse_timestamp


def test_job_submitted_before_any_node_waits():
    pool = PoolDriver(build_job("a", payload={"run": [1]}))
    assert (pool.get_last_decision(Defer).code, pool.get_last_decision(Defer).until) == ("capacity", None)
    pool.send_events(build_node("n"))
    assert pool.get_last_decision(Place).payload == {"run": [1]}


def test_late_and_duplicate_reports_are_ignored():
    pool = PoolDriver(build_node("n"), build_job("a", 4))
    pool.send_events(*[build_event("job.finished", "a")] * 2, *[build_event("job.started", "a")] * 2, now=10)
    assert [end.outcome for end in pool.get_decisions(End)] == ["finished"]
    pool.assert_no_allocations()


def test_stale_failure_does_not_affect_the_next_attempt():
    pool = PoolDriver(build_node("n"), build_job("a", retries=5))
    pool.send_events(build_event("job.failed", "a"))
    pool.run_until(60)
    assert pool.get_last_decision(Place).attempt == 2
    assert pool.send_events(build_event("job.failed", "a", attempt=1)) == []
    assert pool.get_running_jobs() == {"a"}


def test_retries_back_off_until_exhausted():
    pool = PoolDriver(build_node("n"), build_job("a", retries=2))
    for attempt in (1, 2, 3):
        pool.send_events(build_event("job.failed", "a", attempt=attempt, reason="exit 3"))
        pool.run_until(pool.now + 100)
    assert [parse_timestamp(place.time) for place in pool.get_decisions(Place)] == [0, 10, 120]
    assert pool.get_last_decision(End).outcome == "failed"
    assert "exit 3" in pool.get_last_decision(End).reason


def test_duplicate_submits_run_once():
    submit = build_job("a", payload={"x": 1, "y": 2})
    pool = PoolDriver(build_node("n"), submit, submit)
    pool.restart_scheduler(now=5)
    pool.send_events(submit, build_event("job.finished", "a"))
    pool.send_events(build_job("a", payload={"y": 2, "x": 1}), now=6 * DAY)
    assert (len(pool.get_decisions(Place)), pool.refusals) == (1, [])
    pool.send_events(build_job("a", payload={"x": 2}))
    assert "taken by another submit" in pool.refusals[0]
    assert (len(pool.decisions), pool.get_job_state("a")) == (2, "finished")


def test_job_id_is_reusable_seven_days_after_the_end():
    pool = PoolDriver(build_node("n"), build_job("a", runtime=1))
    pool.run_until(10)
    pool.send_events(now=8 * DAY)
    pool.restart_scheduler()
    assert pool.scheduler.state.jobs == {}
    pool.send_events(build_job("a", 2))
    assert pool.get_last_decision(Place).cpu == 2


def test_invalid_submit_is_rejected_only_if_its_id_is_unused():
    pool = PoolDriver(build_node("n"), build_job("a"))
    pool.send_events(*(build_invalid_submit(build_job(name), 0, "bad memory") for name in "abb"))
    assert [(decision.job, decision.code) for decision in pool.get_decisions(Reject)] == [("b", "invalid")]
    assert pool.get_running_jobs() == {"a"}


def test_cancel_before_submit_applies_after_a_restart():
    pool = PoolDriver(build_node("n"), build_event("job.cancelled", "a"))
    pool.restart_scheduler()
    pool.send_events(build_job("a"))
    assert [type(decision) for decision in pool.decisions] == [End]


def test_cancelled_job_keeps_its_allocation_until_stopped():
    pool = PoolDriver(build_node("n"), build_job("a", 4), build_job("b", 4))
    pool.send_events(build_event("job.cancelled", "a"))
    assert (pool.get_last_decision(Stop).cause, pool.get_job_state("b")) == ("cancelled", "waiting")
    pool.send_events(build_event("job.stopped", "a"))
    assert (pool.get_last_decision(End).outcome, pool.get_running_jobs()) == ("cancelled", {"b"})


def test_gang_finishes_when_all_replicas_finish():
    pool = PoolDriver(build_node("n"), build_job("a", replicas=2))
    pool.send_events(build_event("job.finished", "a", replica=1), build_event("job.finished", "a", replica=1))
    assert pool.get_job_state("a") == "running"
    pool.send_events(build_event("job.finished", "a", replica=0))
    assert pool.get_job_state("a") == "finished"


def test_gang_fails_when_any_replica_fails():
    pool = PoolDriver(build_node("n"), build_job("a", replicas=2))
    pool.send_events(build_event("job.failed", "a", replica=1))
    assert pool.get_last_decision(Stop).cause == "failed"
    pool.send_events(build_event("job.finished", "a", replica=0))
    assert pool.get_last_decision(End).outcome == "failed"
    pool.assert_no_allocations()


@pytest.mark.parametrize(("give_up_after", "expected_reject_time"), [(0, 0), ("10m", 600)])
def test_job_is_rejected_at_give_up_after(give_up_after, expected_reject_time):
    pool = PoolDriver(build_node("n"), build_job("a", 4, runtime=HOUR))
    pool.send_events(build_job("b", give_up_after=give_up_after))
    pool.run_until(DAY)
    assert (parse_timestamp(pool.get_last_decision(Reject).time), pool.get_last_decision(Reject).code) == (
        expected_reject_time,
        "gave_up",
    )


def test_job_does_not_start_after_give_up_after_following_an_outage():
    pool = PoolDriver(build_job("a", give_up_after=60))
    pool.restart_scheduler(now=100)
    pool.send_events(build_node("n"))
    assert pool.get_job_state("a") == "rejected"


def test_latest_update_wins_in_any_arrival_order():
    pool = PoolDriver(build_job("a", 4), build_job("b", 4))
    pool.send_events(
        build_event("job.updated", "b", priority=5, time=9),
        build_event("job.updated", "b", priority=-5, time=8),
        now=10,
    )
    pool.send_events(build_node("n"))
    assert pool.get_running_jobs() == {"b"}


def test_child_waits_for_all_parents_including_unsubmitted_ones():
    pool = PoolDriver(build_node("n"), build_job("child", after=["a", "b"]), build_job("a", runtime=10))
    assert pool.get_last_decision(Defer).code == "dependency"
    pool.run_until(20)
    pool.restart_scheduler()
    pool.send_events(build_job("b", runtime=10))
    pool.run_until(100)
    assert pool.get_start_time("child") == 30


def test_failed_parent_rejects_a_long_dependency_chain():
    pool = PoolDriver(
        build_node("n"), build_job("0"), *(build_job(str(index + 1), after=[str(index)]) for index in range(2000))
    )
    pool.send_events(build_event("job.failed", "0"))
    assert len(pool.get_decisions(Reject)) == 2000
    pool.assert_no_allocations()


def test_dependency_cycle_is_rejected():
    pool = PoolDriver(
        build_node("n"), build_job("a", after=["b"]), build_job("b", after=["a"]), build_job("self", after=["self"])
    )
    assert "cycle" in pool.get_last_decision(Reject, "b").reason
    assert [pool.get_job_state(name) for name in ("a", "self")] == ["rejected"] * 2


def test_service_never_ends():
    pool = PoolDriver(build_node("n"), build_job("web", 4, runtime="forever"))
    pool.send_events(build_job("batch"))
    pool.run_until(400 * DAY)
    assert (pool.get_running_jobs(), pool.get_last_decision(Defer).until) == ({"web"}, None)


def test_team_topic_affects_only_its_own_queue():
    pool = PoolDriver(build_node("n"), build_job("theirs", queue="ops"))
    pool.send_events(
        build_event("job.cancelled", "theirs", within_queue="ml"), build_job("mine", queue="ops", within_queue="ml")
    )
    assert (pool.get_running_jobs(), len(pool.refusals)) == ({"theirs"}, 2)


def test_unmatched_reports_are_recorded_as_refusals():
    pool = PoolDriver(build_node("n"), build_job("a"))
    pool.send_events(
        build_event("job.finished", "b"), build_event("job.finished", "a", attempt=2), build_event("job.stopped", "a")
    )
    assert (len(pool.refusals), pool.get_running_jobs()) == (3, {"a"})


def test_placement_pause_survives_a_restart():
    pool = PoolDriver(build_node("n"), {"type": "pool.switch", "placing": False})
    pool.restart_scheduler()
    pool.send_events(build_job("a"))
    assert pool.get_last_decision(Defer).code == "paused"
    pool.send_events({"type": "pool.switch", "placing": True})
    assert pool.get_running_jobs() == {"a"}


def test_infeasible_deadline_is_stated_in_the_reason():
    pool = PoolDriver(build_node("n"), build_job("a", runtime="2h", deadline=HOUR))
    assert "can no longer be met" in pool.get_last_decision(Place).reason


def test_corrected_submit_replaces_an_invalid_one():
    pool = PoolDriver(
        build_node("n"),
        build_invalid_submit(build_job("a"), 0, "bad memory"),
        build_invalid_submit(build_job("a"), 0, "bad cpu"),
    )
    assert [reject.reason[-7:] for reject in pool.get_decisions(Reject)] == [" memory", "bad cpu"]
    pool.send_events(build_job("a", runtime="10d"), build_invalid_submit(build_job("a"), 0, "bad memory"), now=10)
    pool.send_events(now=8 * DAY)
    pool.restart_scheduler()
    assert (pool.get_running_jobs(), len(pool.get_decisions(Reject))) == ({"a"}, 2)


def test_rejected_workflow_runs_once_its_parent_is_corrected():
    child = build_job("child", after=["parent"], give_up_after="1h")
    pool = PoolDriver(build_node("n"), build_job("parent", queue="defualt"), child, queues={"default": {}})
    pool.send_events(build_job("parent", queue="defualt"), child)
    assert [reject.code for reject in pool.get_decisions(Reject)] == ["queue", "dependency"]
    pool.send_events(build_job("parent", runtime="50m"), child, now=1800)
    pool.run_until(DAY)
    assert pool.get_start_time("child") == 4800


def test_replaced_job_does_not_inherit_the_give_up_timer():
    pool = PoolDriver(
        build_job("a", after=["parent"], give_up_after=60), build_job("parent"), build_job("other", give_up_after=30)
    )
    pool.send_events(build_event("job.cancelled", "parent"), build_job("a"))
    pool.run_until(HOUR)
    assert pool.get_job_state("a") == "waiting"


def test_repeated_submit_adds_a_missing_signature():
    pool = PoolDriver(
        build_job("a"), build_job("a", signature="first"), build_job("a", signature="second"), build_node("n")
    )
    assert (pool.get_last_decision(Place).signature, pool.refusals) == ("first", [])


def test_unchanged_submit_replaces_a_rejected_job_once_admitted():
    pool = PoolDriver(build_node("n"), build_job("a"), build_job("b"), scheduling={"max_jobs": 1})
    pool.send_events(build_job("b"), now=10)
    pool.send_events(build_event("job.finished", "a"), build_job("b", time=0), now=20)
    assert (pool.get_job_state("b"), len(pool.get_decisions(Reject))) == ("rejected", 1)
    pool.send_events(build_job("b"), now=30)
    assert pool.get_running_jobs() == {"b"}
