import pytest

from policies.contract.decisions import End
from policies.contract.parse import parse_event
from policies.errors import InvalidEventError
from tests.policies.pool_driver import PoolDriver, build_job

JOBS = [
    build_job("tune-1", queue="ml/vision", user="ana", name="tune"),
    build_job("tune-2", queue="ml", user="bo", name="tune", after=["tune-1"]),
    build_job("etl", queue="mlops", user="ana"),
]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"match": {"queue": "ml"}}, {"tune-1", "tune-2"}),
        ({"match": {"user": "ana"}}, {"tune-1", "etl"}),
        ({"match": {"name": "tune", "user": "bo"}}, {"tune-2"}),
        ({"match": {"pattern": "t*-[2-9]"}}, {"tune-2"}),
        ({"match": {"pattern": "*"}, "within_queue": "mlops"}, {"etl"}),
    ],
)
def test_a_cancel_applies_to_the_jobs_that_match_every_field(fields, expected):
    pool = PoolDriver(*JOBS, {"type": "jobs.cancelled", **fields})
    assert {end.job for end in pool.get_decisions(End)} == expected


@pytest.mark.parametrize(("pattern", "expected_state"), [("sweep_*", "cancelled"), ("sweep_1*", "waiting")])
def test_a_pattern_that_matches_every_task_cancels_the_unexpanded_tasks_too(pattern, expected_state):
    pool = PoolDriver(build_job("sweep", array={"count": 50, "max_running": 2}))
    pool.send_events({"type": "jobs.cancelled", "match": {"pattern": pattern}})
    assert pool.get_job_state("sweep") == expected_state


def test_a_redelivered_cancel_does_not_affect_later_jobs():
    cancel = {"type": "jobs.cancelled", "time": 5, "match": {"user": "ana"}}
    pool = PoolDriver()
    pool.send_events(build_job("later", user="ana"), cancel, now=10)
    assert pool.get_job_state("later") == "waiting"


def test_an_update_applies_to_arrays_and_gives_no_deadline_to_a_service():
    pool = PoolDriver(build_job("service", runtime="forever"), build_job("a", array={"count": 2}))
    pool.send_events({"type": "jobs.updated", "match": {"pattern": "?"}, "priority": 3})
    pool.send_events({"type": "jobs.updated", "match": {"pattern": "*"}, "deadline": 900})
    assert {job.id: (job.priority, job.deadline) for job in pool.scheduler.state.jobs.values()} == {
        "service": (0, None),
        **dict.fromkeys(("a", "a_0", "a_1"), (3, 900)),
    }


def test_a_cancel_counts_as_pending_until_it_has_reached_every_job():
    pool = PoolDriver(*(build_job(f"job-{index}") for index in range(200)))
    scheduler = pool.scheduler
    scheduler.run_round(1, [parse_event({"type": "jobs.cancelled", "match": {"pattern": "*"}}, 1)], work_limit=50)
    assert scheduler.state.unfinished_count
    while scheduler.state.unfinished_count:
        assert scheduler.pending_event_count == 1
        scheduler.run_round(1, work_limit=50)
    scheduler.run_until_idle(1)
    assert scheduler.pending_event_count == 0


def test_an_empty_filter_is_refused():
    with pytest.raises(InvalidEventError, match="give `queue`, `user`, `name` or `pattern`"):
        parse_event({"type": "jobs.cancelled", "match": {}}, 0)
