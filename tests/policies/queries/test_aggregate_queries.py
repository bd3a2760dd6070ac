from typing import Any

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from policies.contract.parse import parse_event
from policies.contract.values import DAY, parse_time
from policies.planner.baselines import ImmediatePlanner
from policies.planner.context import PlannerContext
from policies.queries import aggregate_queries, entity_queries, ledger_queries
from policies.queries.carbon_queries import build_grid_forecast, build_savings_report
from policies.queries.incremental import IncrementalQuery
from policies.queries.job_search import JobSearch, JobSelection
from policies.queries.read_models.nodes import NodeUtilization
from policies.scheduler.cycle import Scheduler
from tests.policies.pool_driver import PoolDriver, build_event, build_job, build_node


def run_query(query: IncrementalQuery[Any], on_yield=lambda: None) -> Any:
    try:
        while True:
            next(query)
            on_yield()
    except StopIteration as stop:
        return stop.value


def search_jobs(pool: PoolDriver, **fields: Any) -> Any:
    search = JobSearch(selection=JobSelection(**fields), limit=10, with_counts=True)
    return run_query(search.find_jobs(pool.scheduler.state, None, pool.now))


def build_pool_with_ledger() -> PoolDriver:
    """Return a pool with two submitted jobs. Carbon intensity is 400 g/kWh in the first hour, and 100 in the second."""
    pool = PoolDriver()
    state = pool.scheduler.state
    pool.scheduler = Scheduler(state, pool.settings, ImmediatePlanner(PlannerContext(state, pool.settings, None)), 0)
    hours = [
        {"type": "grid", "region": "DE", "start": 3600 * index, "carbon": carbon}
        for index, carbon in enumerate((400, 100))
    ]
    pool.scheduler.observe_grid(0, [parse_event(hour, 0) for hour in hours])
    pool.send_events(build_node("n", region="DE"), *(build_job(name, 4, runtime="1h", watts=1000) for name in "ab"))
    return pool


@settings(max_examples=30, derandomize=True, deadline=None)
@given(count=st.integers(0, 700), limit=st.integers(20, 300), stride=st.integers(1, 5))
def test_pages_contain_each_match_once_and_in_order(count, limit, stride):
    records = {f"job-{index * 7919 % 1009}": index for index in range(count)}
    listed, has_more = [], True
    while has_more:
        select_page = aggregate_queries.select_page_by_name
        names, has_more = run_query(
            select_page(records, lambda index: index % stride == 0, listed[-1] if listed else "", limit)
        )
        assert len(names) == limit or not has_more
        listed += names
    matches = [name for name, index in records.items() if index % stride == 0]
    assert listed == sorted(matches)


@pytest.mark.parametrize(
    ("text", "queue", "expected"),
    [("TRAIN ada", "", ["a"]), ("STRASSE", "", ["Straße"]), ("", "ml", ["a"]), ("ml", "", ["a", "b"]), (".*", "", [])],
)
def test_a_search_requires_every_word_and_a_queue_filter_includes_descendants(text, queue, expected):
    pool = PoolDriver(
        build_job("a", name="train", user="Ada", queue="ml/vision"), build_job("b", queue="mlops"), build_job("Straße")
    )
    assert [job.id for job in search_jobs(pool, words=text.casefold().split(), queue=queue).jobs] == expected


def test_pool_counts_and_fleet_utilization_match_a_small_pool():
    pool = PoolDriver(
        build_node("busy", gpu=2, region="DE"), build_node("gone", region="FR"), build_event("node.drain", "never-up")
    )
    pool.send_events(
        build_event("node.down", "gone"), build_job("a", 3, gpu=0.5, deadline=10), build_job("b", 4), now=20
    )
    pool.set_load_forecast("busy", 0.5, 0.8)
    counts = run_query(aggregate_queries.get_pool_counts(pool.scheduler, 20))
    assert (counts.jobs["running"], counts.waiting_for, counts.late) == (1, {"capacity": 1}, 1)
    assert counts.nodes == {"up": 1, "down": 1}
    assert [(summary.use.cpu, summary.capacity.cpu) for summary in counts.regions] == [(3, 4), (0, 0)]
    assert run_query(aggregate_queries.get_fleet_utilization(pool.scheduler, 20)).regions[0].nodes == [
        NodeUtilization("busy", "up", 50, 80, 75, 0, 25)
    ]


def test_incremental_savings_equal_the_ledger_if_a_job_ends_between_batches():
    pool = build_pool_with_ledger()
    expected = build_savings_report(pool.scheduler, 3600)
    sliced_report = run_query(
        ledger_queries.get_pool_savings(pool.scheduler, 3600),
        lambda: pool.send_events(build_event("job.finished", "a"), now=3600),
    )
    assert sliced_report == expected
    assert sliced_report.carbon_kg == pytest.approx(0.4)


def test_the_savings_history_sums_to_the_ledger_total():
    pool = build_pool_with_ledger()
    pool.run_until(7200)
    history = run_query(ledger_queries.get_savings_history(pool.scheduler, 7200))
    assert (sum(history.carbon_kg), sum(history.baseline_carbon_kg)) == pytest.approx((0.5, 0.5))
    assert history.carbon_kg[-1] == pytest.approx(0.1)


def test_an_allocation_is_weighted_by_the_fraction_of_the_slot_that_it_covers():
    pool = build_pool_with_ledger()
    pool.send_events(build_event("job.finished", "a"), now=450)
    schedule = run_query(aggregate_queries.build_schedule_lookup(pool.scheduler, 450))
    grid = schedule.build_grid(build_grid_forecast(pool.scheduler, 450, "DE"), 10)
    assert grid.running.cpu[:6] == grid.booked.cpu[:6] == [2, 4, 4, 4, 2, 0]


def test_feed_age_is_measured_from_the_end_of_the_last_value():
    scheduler = build_pool_with_ledger().scheduler
    assert [list(aggregate_queries.iter_feed_ages(scheduler, now)) for now in (10, 7500)] == [
        [("DE", "carbon", 0)],
        [("DE", "carbon", 300)],
    ]


def test_explain_applies_capacity_filters_to_a_job_blocked_by_a_dependency():
    pool = PoolDriver(build_node("n"), build_job("holder", 4), build_job("child", after=["holder"]))
    assert entity_queries.explain_job(pool.scheduler, 0, pool.scheduler.state.jobs["child"]).nodes.removed == {"cpu": 1}


@pytest.mark.parametrize("now", [1800, 5400, 7200, 9 * DAY])
def test_cumulative_savings_end_at_the_total_with_running_and_expired_jobs(now):
    pool = build_pool_with_ledger()
    pool.run_until(now)
    pool.send_events()
    history, total = (
        run_query(query(pool.scheduler, now))
        for query in (ledger_queries.get_savings_history, ledger_queries.get_pool_savings)
    )
    assert history.total == total
    assert total.carbon_kg > 0
    assert all(
        getattr(history.cumulative, field)[-1] == getattr(total, field) for field in ledger_queries.HISTORY_FIELDS
    )
    expected_start = total.carbon_kg if now > 7 * DAY else 0
    assert history.cumulative.carbon_kg[0] == pytest.approx(expected_start)


def test_recent_counts_cover_24_hours_and_equal_the_filtered_lists():
    pool = PoolDriver(build_node("n"), build_job("old"), build_job("new"), build_job("overdue", deadline=10))
    pool.send_events(build_event("job.failed", "old"), now=100)
    pool.send_events(build_event("job.failed", "new"), now=DAY)
    recent = run_query(aggregate_queries.get_pool_counts(pool.scheduler, DAY + 200)).recent
    assert (recent.failed, recent.rejected, recent.late) == (1, 0, 1)
    for late_only, expected in ((False, {"failed": 1, "running": 1}), (True, {"running": 1})):
        assert search_jobs(pool, late_only=late_only, since=parse_time(recent.since)).counts == expected


def test_a_feed_is_a_problem_once_it_is_stale_but_not_if_it_never_existed():
    scheduler = build_pool_with_ledger().scheduler
    fresh, stale = (run_query(aggregate_queries.get_pool_counts(scheduler, now)).feed_problems for now in (10, DAY))
    assert fresh == []
    assert [(problem.region, problem.signal, problem.stale) for problem in stale] == [("DE", "carbon", True)]
