"""The cached usage of unfinished jobs equals the ledger's measurement of each."""

import random

import msgspec
import pytest

from policies.accounting import open_usage
from policies.contract.values import DAY, HOUR
from tests.policies.planner.planner_driver import GridPoolDriver, build_grid_events
from tests.policies.pool_driver import build_event, build_job, build_node
from tests.policies.queries.test_aggregate_queries import run_query

START_TIME = 31 * DAY - 6 * HOUR  # shortly before the end of a month


@pytest.mark.parametrize("seed", range(2))
def test_cached_usage_equals_the_measurement_of_each_job(seed: int, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(open_usage, "MAX_UNCACHED_JOBS", 0)
    monkeypatch.setattr(open_usage, "JOBS_PER_BATCH", 5)
    rng = random.Random(seed)
    grid = [
        event
        for region in "AB"
        for event in build_grid_events(region, "carbon", rng.choices([50, 300, 800], k=14), start=START_TIME, price=40)
    ]
    del grid[17]  # a gap in one feed
    nodes = build_node("a", 8, region="A", gpu=4), build_node("b", 8, region="B", gpu=4, price_per_hour=0.01)
    pool = GridPoolDriver(*nodes, *grid, now=START_TIME, regions={"A": {"pue": 1.3, "egress_per_gb": 0.001}})
    for step in range(16):
        pool.run_until(now := START_TIME + step * 2_345)
        accounting = pool.scheduler.accounting
        cached_lines = run_query(accounting.open_usage.snapshot_ledger(now)).accounts
        expected_lines = accounting.ledger.compute_lines(now)
        assert cached_lines.keys() == expected_lines.keys()
        for key, line in expected_lines.items():
            assert msgspec.structs.asdict(cached_lines[key]) == pytest.approx(msgspec.structs.asdict(line), abs=1e-6)
        for index in range(2):
            fields = {"runtime": rng.choice(["1h", "4h"]), "gpu": rng.choice([0, 1]), "queue": rng.choice("pq")}
            fields |= rng.choice([{}, {"deadline": now + 7 * HOUR, "pausable": True}, {"deadline": now + 600}])
            fields |= rng.choice([{}, {"home": "A", "regions": ["A", "B"], "data": "1G"}, {"tier": "bronze"}])
            pool.send_events(build_job(f"j{step}-{index}", retries=1, **fields))
        if running_ids := sorted(pool.get_running_jobs()):
            job = pool.scheduler.state.jobs[rng.choice(running_ids)]
            pool.send_events(build_event("job.failed", job.id, attempt=job.attempt))
        for _ in accounting.open_usage.refresh_rows(now) if step % 2 else ():
            pass
