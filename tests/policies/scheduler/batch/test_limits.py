import pytest

from policies.contract.decisions import Defer, End, Place, Reject, Stop
from policies.contract.parse import parse_event
from policies.contract.values import HOUR
from policies.errors import InvalidEventError
from tests.policies.pool_driver import PoolDriver, build_event, build_job, build_node, parse_timestamp


def test_an_attempt_is_stopped_at_its_time_limit_and_fails_across_a_restart():
    pool = PoolDriver(build_node("n"), build_job("a", time_limit="10m", grace=5))
    place = pool.get_last_decision(Place)
    assert (place.time_limit, place.grace) == (600, 5)
    pool.restart_scheduler(now=100)
    pool.run_until(HOUR)
    stop, end = pool.get_last_decision(Stop), pool.get_last_decision(End)
    assert (parse_timestamp(stop.time), stop.cause, stop.grace) == (600, "time_limit", 5)
    assert (end.outcome, end.cause) == ("failed", "time_limit")
    pool.assert_no_allocations()


def test_the_time_limit_counts_from_the_reported_start_and_applies_to_each_retry():
    pool = PoolDriver(build_node("n"), build_job("a", time_limit=100, retries=1))
    pool.send_events(build_event("job.started", "a"), now=50)
    pool.run_until(HOUR)
    assert [parse_timestamp(stop.time) for stop in pool.get_decisions(Stop)] == [150, 260]
    assert pool.get_job_state("a") == "failed"


@pytest.mark.parametrize(("exit_time", "outcome"), [(99, "finished"), (103, "failed")])
def test_exit_status_0_counts_only_before_the_time_limit(exit_time, outcome):
    pool = PoolDriver(build_node("n"), build_job("a", time_limit=100))
    pool.send_events(now=100)
    pool.send_events(build_event("job.finished", "a", time=exit_time, exit_code=0), now=104)
    end = pool.get_last_decision(End)
    assert (end.outcome, end.exit_code == 0, bool(end.cause)) == (outcome, outcome == "finished", outcome == "failed")


def test_a_time_limit_lets_a_job_backfill_whatever_its_stated_runtime():
    pool = PoolDriver(build_node("n"), build_job("first", 3, runtime="1h"))
    pool.send_events(build_job("large", 4, runtime="1h", priority=1))
    pool.send_events(build_job("long", runtime="5h"), build_job("limited", runtime="5h", time_limit="30m"))
    assert pool.get_running_jobs() == {"first", "limited"}


def test_a_stop_times_out_after_the_grace_of_its_own_job():
    pool = PoolDriver(build_node("n"), build_job("slow", grace="1h"), build_job("default"))
    pool.send_events(build_event("job.cancelled", "slow"), build_event("job.cancelled", "default"))
    pool.send_events(now=HOUR)
    assert (pool.get_job_state("slow"), pool.get_job_state("default")) == ("stopping", "cancelled")
    pool.send_events(now=2 * HOUR)
    assert pool.get_job_state("slow") == "cancelled"


def test_a_preemption_waits_for_the_grace_of_its_victim_without_stopping_another():
    victims = [build_job(name, tier="bronze", grace="10m") for name in ("a", "b")]
    pool = PoolDriver(build_node("n", 2, memory="2Gi"), *(job | {"memory": "1Gi"} for job in victims))
    for now in range(0, 600, 60):
        pool.send_events(build_job("gold", tier="gold", memory="1Gi"), now=now)
    assert len(pool.get_decisions(Stop)) == 1


def test_a_gang_ends_with_the_exit_code_and_cause_of_its_first_failure():
    pool = PoolDriver(build_node("n"), build_job("a", replicas=2))
    pool.send_events(build_event("job.failed", "a", replica=1, exit_code=137, cause="out_of_memory"))
    pool.restart_scheduler()
    pool.send_events(build_event("job.stopped", "a", replica=0, exit_code=143))
    end = pool.get_last_decision(End)
    assert (end.outcome, end.exit_code, end.cause) == ("failed", 137, "out_of_memory")


def test_a_job_waits_for_its_start_after_across_a_restart():
    pool = PoolDriver(build_node("n"), build_job("a", runtime=10, start_after=500))
    defer = pool.get_last_decision(Defer)
    assert (defer.code, parse_timestamp(defer.until)) == ("start_after", 500)
    pool.restart_scheduler(now=10)
    pool.run_until(HOUR)
    assert pool.get_start_time("a") == 500


@pytest.mark.parametrize("is_parent_first", [True, False])
@pytest.mark.parametrize(
    ("event_type", "expected"),
    [
        ("job.finished", {"after", "after_any"}),
        ("job.failed", {"after_any", "after_failure"}),
        ("job.cancelled", {"after_any"}),
    ],
)
def test_each_kind_of_dependency_runs_or_is_rejected(event_type, expected, is_parent_first):
    kinds = {"after", "after_any", "after_failure"}
    pool, children = PoolDriver(build_node("n"), build_job("p")), [build_job(kind, **{kind: ["p"]}) for kind in kinds]
    endings = [build_event(event_type, "p"), build_event("job.stopped", "p")]
    for events in (endings, children) if is_parent_first else (children, endings):
        pool.send_events(*events)
        pool.restart_scheduler()
    assert pool.get_running_jobs() == expected
    assert {reject.job for reject in pool.get_decisions(Reject)} == kinds - expected


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"time_limit": 0}, "`time_limit` must be above 0"),
        ({"grace": "2h"}, "above the limit of 3600 s"),
        ({"start_after": 3600}, "not a duration"),
        ({"start_after": 1.9e9, "deadline": 1.85e9}, "`deadline` must be after `start_after`"),
        ({"after": ["p"], "after_failure": ["p"]}, "could never run"),
        ({"array": {"count": 0}}, "`array.count`"),
        ({"array": {"count": 3, "indexes": [1, 3]}}, "below `count`"),
    ],
)
def test_contradictory_job_fields_are_refused(fields, message):
    with pytest.raises(InvalidEventError, match=message):
        parse_event(build_job("a", **fields), 1.8e9)
