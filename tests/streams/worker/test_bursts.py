"""A shard's rounds during one pool's burst, and around failures, with no broker."""

import logging
from collections import Counter
from typing import Any

import orjson
import pytest

from policies.contract.parse import parse_event
from streams.worker.policy import pools
from streams.worker.policy.journal_format import split_snapshot
from tests.policies.bursts import BURSTS
from tests.streams.worker.test_pools import JOB, NODE, ShardHarness


@pytest.fixture(autouse=True)
def use_small_rounds(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(pools, "SHARD_WORK_LIMIT", 100)


def run_round(shard: ShardHarness, *events: dict[str, Any]) -> list[dict[str, Any]]:
    shard.run_round(*events)
    return [orjson.loads(value or b"") for _, value in shard.entry.decisions]


def run_until_idle(shard: ShardHarness) -> list[dict[str, Any]]:
    decisions = run_round(shard)
    while shard.pools.has_pending_work:
        decisions += run_round(shard)
    return decisions


@pytest.mark.parametrize("name", ["preemption", "large-record", "node-loss", "failed-parent"])
def test_another_pool_of_the_shard_is_decided_in_the_round_that_reads_its_events(name: str) -> None:
    shard, burst = ShardHarness(), BURSTS[name](10)
    run_round(shard, *burst.setup)
    run_until_idle(shard)
    decisions = run_round(shard, *burst.trigger, NODE | {"pool": "other"}, JOB | {"pool": "other"})
    assert [decision["type"] for decision in decisions if decision["pool"] == "other"] == ["place"]
    assert shard.pools.has_pending_work
    decisions += run_until_idle(shard)
    assert sum(decision["type"] == burst.decision_type for decision in decisions) >= burst.decision_count


@pytest.mark.parametrize("uses_snapshots", [False, True])
def test_restarts_during_a_burst_neither_lose_nor_duplicate_events(uses_snapshots: bool) -> None:
    shard = ShardHarness()
    jobs = [JOB | {"job": f"j{index}", "cpu": 0.01} for index in range(300)]
    decisions = run_round(shard, NODE, *jobs[:150], jobs[0] | {"cpu": 2}, *jobs[150:])
    rejected_offsets = []
    for _ in range(5):
        if uses_snapshots:  # a round runs before its pieces are encoded
            pieces = split_snapshot(shard.pools.build_snapshot())
            decisions += run_round(shard)
            rejected_offsets += [orjson.loads(value or b"")["offset"] for _, value in shard.entry.rejected]
            shard.journal = [*pieces, shard.journal[-1]]
        shard.restart()
        decisions += run_round(shard)
        rejected_offsets += [orjson.loads(value or b"")["offset"] for _, value in shard.entry.rejected]
    decisions += run_until_idle(shard)
    place_counts = Counter(decision["job"] for decision in decisions if decision["type"] == "place")
    assert (len(place_counts), set(place_counts.values()), rejected_offsets) == (300, {1}, [151])


def test_a_power_limit_holds_after_a_restart_that_has_not_read_the_grid() -> None:
    shard = ShardHarness()
    shard.run_round(NODE)
    shard.pools.observe_grid([parse_event({"type": "grid", "region": "default", "power_limit": 100}, shard.clock.time)])
    shard.run_round()
    shard.restart()
    assert [decision["code"] for decision in run_round(shard, JOB | {"watts": 1000})] == ["power_limit"]


def test_a_planner_failure_is_logged_once_with_its_traceback(caplog: pytest.LogCaptureFixture) -> None:
    shard = ShardHarness()
    shard.run_round(NODE)
    shard.pools.schedulers["default"].planner.plan = lambda now: 1 / 0
    with caplog.at_level(logging.ERROR, "lowtide"):
        assert shard.run_round(JOB) == ["place"]
        shard.run_round()
    (record,) = [record for record in caplog.records if record.exc_info]
    assert (record.exc_info[0], record.pool) == (ZeroDivisionError, "default")
    assert record.exc_info[2] is not None


def test_a_new_pool_reads_a_long_grid_history_over_several_rounds_before_it_places() -> None:
    shard = ShardHarness()
    shard.run_round(NODE)
    history = [{"start": shard.clock.time - 3600 * hour, "carbon": 300} for hour in range(2000)]
    for index, fields in enumerate([*history, {"power_limit": 100, "pool": "new"}]):
        event = parse_event({"type": "grid", "region": "default"} | fields, shard.clock.time)
        shard.pools.signals.grid[b"%d" % index] = event
    decisions = run_round(shard, NODE | {"pool": "new"}, JOB | {"pool": "new", "watts": 1000}, JOB)
    assert [(decision["pool"], decision["type"]) for decision in decisions] == [("default", "place")]
    assert [decision["code"] for decision in run_until_idle(shard)] == ["power_limit"]
