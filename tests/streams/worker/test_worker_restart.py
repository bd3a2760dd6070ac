"""Gauges and decision ids after a worker restart and after a restore from backup."""

import time

import orjson
import pytest

from policies.contract.events import Grid
from policies.contract.values import HOUR
from policies.queries import aggregate_queries
from streams.cli.demo.fleet import SyntheticFleet
from streams.http.gauges import PoolGauges
from streams.http.time_slicing import QueryRunner
from streams.kafka.serialization import pack_record, unpack_record
from streams.worker.policy.journal_format import JournalEntry
from tests.streams.worker.test_pools import JOB, NODE, ShardHarness

STATIC_NODE = NODE | {"running": None}


async def read_desired_node_counts(shard: ShardHarness) -> list[float]:
    gauges = PoolGauges()
    await gauges.measure_pools(shard.pools.schedulers, QueryRunner(shard.context), shard.clock.now())
    (family,) = (family for family in gauges.collect() if family.name == "lowtide_wanted_nodes")
    return [sample.value for sample in family.samples]


def request_two_nodes() -> ShardHarness:
    shard = ShardHarness()
    shard.run_round(STATIC_NODE, *(JOB | {"job": name, "cpu": 4, "runtime": "9h"} for name in "abc"))
    shard.run_round(elapsed_seconds=HOUR)
    return shard


@pytest.mark.parametrize("from_snapshot", [False, True])
async def test_the_node_target_survives_a_restart_while_nodes_join(from_snapshot: bool) -> None:
    shard = request_two_nodes()
    shard.run_round(STATIC_NODE | {"node": "second"})
    assert await read_desired_node_counts(shard) == [3]
    if from_snapshot:
        shard.journal = [pack_record(shard.pools.build_snapshot())]
    shard.restart()
    assert await read_desired_node_counts(shard) == [3]


async def test_the_node_target_is_derived_from_a_journal_that_lacks_it() -> None:
    shard = request_two_nodes()
    snapshot = unpack_record(pack_record(shard.pools.build_snapshot()), JournalEntry)
    snapshot.changes["default"].scale_targets = {}
    shard.journal = [pack_record(snapshot)]
    shard.restart()
    shard.run_round()
    assert await read_desired_node_counts(shard) == [3]


def test_no_decision_id_repeats_after_a_restore() -> None:
    shard, decision_ids = ShardHarness(), []
    shard.run_round(STATIC_NODE)
    backup = list(shard.journal)
    for name in "abc":
        shard.run_round(JOB | {"job": name}, JOB | {"job": name, "pool": "created-later"})
        decision_ids += [orjson.loads(value)["id"] for _, value in shard.entry.decisions]
        shard.clock.time += 60
        shard.journal, shard.context.restore_time = list(backup), shard.clock.now()
        shard.restart()
    assert len(set(decision_ids)) == len(decision_ids) >= 6


def test_the_demo_fleets_grid_values_stay_in_its_pool() -> None:
    shard = ShardHarness()
    shard.run_round(STATIC_NODE, STATIC_NODE | {"pool": "demo"})
    events = SyntheticFleet(time.time(), "demo").generate_events()
    shard.pools.observe_grid([event for _, event in zip(range(5_000), events, strict=False) if isinstance(event, Grid)])
    shard.run_round()
    schedulers, now = shard.pools.schedulers, shard.clock.now()
    assert list(aggregate_queries.iter_feed_ages(schedulers["demo"], now))
    assert not list(aggregate_queries.iter_feed_ages(schedulers["default"], now))
