"""A waiting job has one planned start and region: in its `defer` decision, on its page, and on the Grid page."""

import math
import random

import pytest

from policies.contract.decisions import Defer
from policies.contract.parse import parse_event
from policies.contract.values import HOUR, MINUTE
from policies.queries import aggregate_queries, entity_queries
from policies.scheduler.cycle import Scheduler
from streams.worker.planner_factory import create_planner
from tests.policies.pool_driver import PoolDriver, build_job, build_node
from tests.policies.queries.test_aggregate_queries import run_query

REGIONS = ("north", "south")


def build_pool() -> PoolDriver:
    """Return a pool whose regions each have two 8-GPU nodes, and minimum carbon intensity at a different hour."""
    pool = PoolDriver()
    state = pool.scheduler.state
    pool.scheduler = Scheduler(state, pool.settings, create_planner(state, pool.settings), 0)
    events = [
        {"type": "grid", "region": region, "start": hour * HOUR, "carbon": 300 + 200 * math.cos(hour / 3.8 - index)}
        for index, region in enumerate(REGIONS)
        for hour in range(72)
    ]
    pool.scheduler.observe_grid(0, [parse_event(event, 0) for event in events])
    pool.send_events(
        *(build_node(f"{region}-{index}", 64, gpu=8, region=region) for region in REGIONS for index in range(2))
    )
    return pool


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_the_plan_is_the_same_everywhere_while_jobs_arrive_in_a_crowded_pool(seed):
    pool, generator, comparison_count = build_pool(), random.Random(seed), 0
    for index in range(60):
        fields = {"gpu": generator.choice((2, 4, 8)), "runtime": generator.randint(1, 4) * HOUR}
        if generator.random() < 0.8:
            fields |= {"deadline": pool.now + generator.randint(8, 24) * HOUR, "pausable": generator.random() < 0.3}
        pool.send_events(build_job(f"job-{index}", **fields))
        pool.run_until(pool.now + 11 * MINUTE)
        schedule, grid_starts = run_query(aggregate_queries.build_schedule_lookup(pool.scheduler, pool.now)), {}
        runs = [(run, region) for region in REGIONS for run in schedule.list_planned_runs(region, 1000)]
        for run, region in sorted(runs, key=lambda entry: entry[0].start):
            grid_starts.setdefault(run.job, (run.start, region))
        for record in pool.scheduler.state.jobs.values():
            if record.state != "waiting":
                continue
            decision, explanation = (
                pool.get_last_decision(Defer, record.id),
                entity_queries.explain_job(pool.scheduler, pool.now, record),
            )
            explained_start = next(((piece.start, piece.region) for piece in explanation.plan.pieces), None)
            assert explained_start == grid_starts.get(record.id), (pool.now, record.id)
            if explained_start or decision.region:
                assert (decision.until, decision.region) == explained_start, (pool.now, record.id)
                assert explanation.until == entity_queries.build_job_summary(record, pool.now).until == decision.until
                comparison_count += 1
    assert comparison_count > 100
