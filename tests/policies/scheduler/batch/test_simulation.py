import pytest

from policies.contract.events import ActualJobBehavior
from policies.contract.parse import parse_event
from policies.contract.values import DAY, HOUR
from policies.evaluation.simulation.simulator import Simulator
from policies.planner.interface import Planner
from policies.settings.policy import PolicySettings
from tests.policies.pool_driver import build_job, build_node

SCHEDULE = {"type": "schedule.updated", "schedule": "s", "cron": "30 * * * *", "template": {"cpu": 1, "runtime": 60}}


def run_simulation(*events, actuals=None, until=float("inf")):
    parsed = [parse_event(event, 0) for event in (build_node("n"), *events)]
    simulator = Simulator(parsed, actuals or {}, PolicySettings(), lambda *_: Planner())
    list(simulator.run_rounds(until))
    return simulator.build_report()


def test_a_job_that_never_ends_fails_at_its_time_limit():
    report = run_simulation(build_job("a", time_limit="1h"))
    assert (report["failed"], report["unfinished"]) == (1, 0)


def test_the_tasks_of_an_array_are_counted_and_get_its_actual_runtime():
    array = build_job("a", runtime=10, time_limit=50, array={"count": 9})
    report = run_simulation(array, actuals={("default", "a"): ActualJobBehavior(runtime=60)})
    assert (report["jobs"], report["failed"]) == (9, 9)


@pytest.mark.parametrize(("until", "expected_count"), [(float("inf"), 5), (DAY, 24)])
def test_a_schedule_runs_until_the_last_event_or_the_given_end(until, expected_count):
    assert run_simulation(SCHEDULE, build_node("n", time=5 * HOUR), until=until)["finished"] == expected_count
