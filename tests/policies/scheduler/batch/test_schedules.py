import pytest

from policies.contract.decisions import Place, Reject
from policies.contract.parse import parse_event
from policies.contract.values import DAY, HOUR
from policies.errors import InvalidEventError
from tests.policies.pool_driver import PoolDriver, build_node, parse_timestamp


def build_schedule(cron="0 * * * *", runtime=60, **fields):
    return {
        "type": "schedule.updated",
        "schedule": "s",
        "cron": cron,
        "template": {"cpu": 1, "runtime": runtime},
    } | fields


def start_pool(schedule, start="2027-03-01T00:00:30Z"):
    pool = PoolDriver(build_node("n"))
    pool.send_events(schedule, now=parse_timestamp(start))
    return pool


def list_periods(pool, decision_type=Place):
    """Return the day, hour and minute in the job id of each decision."""
    return [decision.job[8:-1] for decision in pool.get_decisions(decision_type)]


@pytest.mark.parametrize(
    ("start", "expected"),
    [
        ("2027-03-27T00:00:00Z", ["27T0130", "28T0100", "29T0030"]),  # 02:30 does not exist on the 28th
        ("2027-10-30T00:00:00Z", ["30T0030", "31T0030", "01T0130"]),  # 02:30 occurs twice on the 31st
    ],
)
def test_a_nightly_job_runs_once_each_night_across_clock_changes_and_restarts(start, expected):
    schedule = build_schedule("30 2 * * *", time_zone="Europe/Berlin")
    pool = start_pool(schedule, start)
    for _ in range(3 * 24):
        pool.run_until(pool.now + HOUR)
        pool.restart_scheduler()
        pool.send_events(schedule)
    assert list_periods(pool) == expected


def test_a_window_ends_at_the_same_local_time_on_the_night_of_a_clock_change():
    pool = start_pool(build_schedule("0 22 * * *", time_zone="Europe/Berlin", window="9h"), "2027-03-27T12:00:00Z")
    pool.run_until(pool.now + DAY)
    [job] = pool.scheduler.state.jobs.values()
    assert (job.deadline, job.spec.name) == (parse_timestamp("2027-03-28T07:00:00+02:00"), "s")


@pytest.mark.parametrize(
    ("overlap", "expected", "running_count"),
    [
        ("wait", ["01T0100", "01T0200", "01T0300"], 1),
        ("allow", ["01T0100", "01T0200", "01T0300"], 3),
        ("skip", ["01T0300"], 1),
    ],
)
def test_periods_in_an_outage_follow_the_overlap_rule(overlap, expected, running_count):
    pool = start_pool(build_schedule(overlap=overlap))
    pool.restart_scheduler(now=pool.now + 3 * HOUR)
    pool.send_events()
    assert len(pool.get_running_jobs()) == running_count
    pool.run_until(pool.now + HOUR / 2)
    assert list_periods(pool) == expected


@pytest.mark.parametrize(
    ("overlap", "started", "skipped"),
    [("wait", ["01T0100", "01T0200", "01T0300"], []), ("skip", ["01T0100", "01T0300"], ["01T0200", "01T0400"])],
)
def test_a_period_waits_or_is_skipped_while_the_previous_job_runs(overlap, started, skipped):
    pool = start_pool(build_schedule(runtime="90m", overlap=overlap))
    pool.run_until(pool.now + 4 * HOUR)
    assert (list_periods(pool), list_periods(pool, Reject)) == (started, skipped)


def test_a_long_outage_runs_only_the_latest_100_periods():
    pool = start_pool(build_schedule("* * * * *", runtime=0.1))
    pool.restart_scheduler(now=pool.now + 365 * DAY)
    pool.run_until(pool.now + 20)
    assert len(set(list_periods(pool))) == 100
    assert [reject.code for reject in pool.get_decisions(Reject)] == ["overlap"]


def test_a_deleted_schedule_stays_deleted_when_its_creation_is_redelivered():
    pool = start_pool(build_schedule())
    creation = build_schedule(time=pool.now)
    pool.run_until(pool.now + HOUR)
    pool.send_events({"type": "schedule.deleted", "schedule": "s"})
    pool.restart_scheduler()
    pool.send_events(creation)
    pool.run_until(pool.now + DAY)
    assert list_periods(pool) == ["01T0100"]


def test_a_schedule_can_submit_arrays():
    pool = start_pool(build_schedule(template={"cpu": 1, "runtime": 5, "array": {"count": 2}}))
    pool.run_until(pool.now + 2 * HOUR)
    assert [(place.schedule, place.array_index) for place in pool.get_decisions(Place)] == [("s", 0), ("s", 1)] * 2


def test_a_schedule_whose_jobs_could_never_run_is_refused():
    pool = PoolDriver(build_schedule(), queues={"ml": {}})
    assert pool.refusals == ["every job of schedule s would be rejected: There is no queue default."]
    assert not pool.scheduler.state.schedules


def test_a_team_cannot_replace_or_delete_the_schedule_of_another_queue():
    pool = start_pool(build_schedule())
    pool.send_events(
        build_schedule(template={"cpu": 1, "queue": "ml"}, within_queue="ml"),
        {"type": "schedule.deleted", "schedule": "s", "within_queue": "ml"},
    )
    assert len(pool.refusals) == 2
    assert pool.scheduler.state.schedules["s"].spec.queue == "default"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"cron": "61 * * * *"}, "bad minute"),
        ({"cron": "* * * * * *"}, "needs 5 fields"),
        ({"cron": "0 0 30 2 *"}, "`cron`"),
        ({"time_zone": "Berlin"}, "not an IANA time zone"),
        ({"template": {"cpu": 1, "deadline": 2e9}}, "use `window`"),
        ({"template": {"cpu": 1, "memory": 32}}, "`template`: `memory` is 32 bytes"),
        ({"template": {"cpu": 1, "runtme": 1}}, "did you mean `runtime`"),
    ],
)
def test_an_invalid_schedule_is_refused(fields, message):
    with pytest.raises(InvalidEventError, match=message):
        parse_event(build_schedule(**fields), 1.8e9)
