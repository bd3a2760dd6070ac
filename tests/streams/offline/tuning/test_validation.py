import pytest

from policies.contract.events import JobEvent
from streams.formats.event_files import read_events
from streams.offline.tuning.run_metrics import JobTiming, RunMetrics, compute_gain, compute_unfairness
from streams.offline.tuning.time_splits import TimeSplit, slice_events, split_history
from streams.offline.tuning.validation import compare_metrics
from tests.policies.pool_driver import build_event, build_job, build_node
from tests.streams.offline.simulation.event_files import START, write_event_file
from tests.streams.offline.tuning.histories import write_week_workload

CURRENT_METRICS = RunMetrics(
    carbon=100, cost=-10, wait=60, slowdown=2, fairness=1.5, late=3, finished=50, longest_wait=1000
)


def test_last_third_of_the_jobs_is_split_into_validation_periods(tmp_path):
    training, validation, periods = split_history(
        read_events(write_week_workload(tmp_path / "events")), None, None, None
    )
    assert training.end <= validation.start
    assert (training.jobs, validation.jobs) == (64, 32)
    assert [period.jobs for period in periods] == [10, 11, 11]


def test_slice_keeps_services_and_drops_excluded_dependencies(tmp_path):
    events = [
        build_node("n1"),
        build_job("service", runtime="forever"),
        build_job("old"),
        build_job("first", time=START + 10),
        build_job("second", time=START + 11, after=["old", "first"]),
        build_job("later", time=START + 30),
        build_event("job.cancelled", "old", time=START + 12),
        build_event("job.cancelled", "first", time=START + 40),
    ]
    sliced_events = slice_events(
        read_events(write_event_file(tmp_path / "events", events)), TimeSplit(START + 10, START + 20, 2)
    ).events
    assert [event.job for event in sliced_events if isinstance(event, JobEvent)] == [
        "service",
        "first",
        "second",
        "first",
    ]
    assert sliced_events[3].after == ("first",)


def test_more_negative_cost_is_a_gain():
    assert compute_gain(
        CURRENT_METRICS._replace(cost=-12, wait=90), CURRENT_METRICS, {"cost": 1, "wait": 0.25}
    ) == pytest.approx((0.2 - 0.125) / 1.25)


def test_unfairness_is_one_for_equal_slowdowns():
    assert compute_unfairness([[JobTiming(200, 100)], [JobTiming(2000, 1000)] * 5]) == 1
    assert compute_unfairness([[JobTiming(100, 100)], [JobTiming(300, 100)]]) == pytest.approx(5 / 4)


@pytest.mark.parametrize(
    ("overall", "periods", "expected_failure"),
    [
        ({"carbon": 90}, (90, 90, 101), None),
        ({"carbon": 90}, (60, 101, 101), "most periods"),
        ({"carbon": 99.9}, (99, 99, 99), "the minimum gain is 0.5%"),
        ({"carbon": 110}, (99, 99, 130), "10.0% worse"),
        ({"carbon": 90, "late": 4}, (90, 90, 90), "more jobs are late"),
        ({"carbon": 90, "finished": 49}, (90, 90, 90), "fewer jobs finish"),
        ({"carbon": 90, "longest_wait": 1101}, (90, 90, 90), "longest wait grows"),
    ],
)
def test_validation_requires_a_consistent_gain_and_no_violation(overall, periods, expected_failure):
    tuned = [CURRENT_METRICS._replace(**overall), *(CURRENT_METRICS._replace(carbon=carbon) for carbon in periods)]
    verdict = compare_metrics([CURRENT_METRICS] * 4, tuned, {"carbon": 1})
    assert verdict.wins == (expected_failure is None)
    assert (expected_failure or "10.0% better") in verdict.reason


def test_pareto_front_excludes_dominated_and_infeasible_trials():
    pytest.importorskip("optuna", reason="needs the tune extra")
    from streams.offline.tuning import search

    goals, trials = {"carbon": 1, "wait": 0.1}, []
    for carbon, wait, is_feasible in ((90, 70, True), (95, 80, True), (99, 30, True), (50, 10, False), (90, 70, True)):
        metrics = CURRENT_METRICS._replace(carbon=carbon, wait=wait)
        trials.append(
            search.TrialResult(len(trials), {}, metrics, compute_gain(metrics, CURRENT_METRICS, goals), is_feasible)
        )
    assert [trial.trial for trial in search.compute_pareto_front(trials, goals)] == [0, 2]
