"""Prometheus gauges that are computed from each pool's state at scrape time."""

import asyncio
from collections.abc import Awaitable, Iterator, Mapping

from msgspec.structs import asdict
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from policies.queries.aggregate_queries import get_pool_counts, iter_feed_ages
from policies.queries.ledger_queries import get_pool_savings
from policies.scheduler.cycle import Scheduler
from streams.http.time_slicing import QueryRunner
from streams.runtime.error_logs import log_failure

SCRAPE_TIMEOUT_SECONDS = 2.0  # then cached results are served, well within a scraper's own timeout
GAUGES = {
    "jobs": ("Retained jobs in each state.", "state"),
    "waiting_jobs": ("Waiting jobs, by the `code` of their latest `defer`.", "code"),
    "late_jobs": ("Retained jobs that missed their deadline or max_delay.",),
    "nodes": ("Nodes in each status.", "status"),
    "capacity": ("Allocatable cores, bytes and GPUs of the nodes that are up.", "region", "resource"),
    "allocated": ("Cores, bytes and GPUs that are allocated to jobs.", "region", "resource"),
    "scale_nodes": ("Nodes to add, by the latest `scale` decision.", "region"),
    "wanted_nodes": ("Schedulable nodes at the latest `scale` decision, plus those to add.", "region"),
    "feed_age_seconds": ("Time since a grid feed's last value ended: 0 while a value is current.", "region", "signal"),
    "energy_kwh": ("Energy that jobs have used.",),
    "carbon_kg": ("CO2e that jobs have emitted.",),
    "cost": ("Cost of jobs, in the pool's currency.",),
    "carbon_saved_kg": ("CO2e saved against the baseline. A loss is negative.",),
    "cost_saved": ("Cost saved against the baseline. A loss is negative.",),
}
SAVINGS_GAUGES = ("energy_kwh", "carbon_kg", "cost", "carbon_saved_kg", "cost_saved")


class PoolGauges(Collector):
    """Create one for each scrape, so that a pool which has moved to another worker leaves no stale series."""

    def __init__(self) -> None:
        self._families = {
            name: GaugeMetricFamily(f"lowtide_{name}", description, labels=["pool", *labels])
            for name, (description, *labels) in GAUGES.items()
        }

    def collect(self) -> Iterator[GaugeMetricFamily]:
        return iter(self._families.values())

    async def measure_pools(self, schedulers: Mapping[str, Scheduler], runner: QueryRunner, now: float) -> None:
        queries = [
            runner.run_cached_query(scheduler, query)
            for scheduler in schedulers.values()
            for query in (get_pool_counts, get_pool_savings)
        ]
        await asyncio.wait([asyncio.gather(*map(_await_and_log, queries))], timeout=SCRAPE_TIMEOUT_SECONDS)
        for pool, scheduler in schedulers.items():
            for name, labels, value in _iter_samples(scheduler, runner, now):
                self._families[name].add_metric([pool, *labels], value)


async def _await_and_log(query: Awaitable[object]) -> None:
    """Await `query` and log its exception, so that its cached result and the other series are still served."""
    try:
        await query
    except Exception as error:
        log_failure("A query for /metrics failed.", error)


def _iter_samples(scheduler: Scheduler, runner: QueryRunner, now: float) -> Iterator[tuple[str, list[str], float]]:
    """Yield the gauge name, label values and value of each sample."""
    if counts := runner.get_last_result(scheduler, get_pool_counts):
        for name, by_label in (("jobs", counts.jobs), ("waiting_jobs", counts.waiting_for), ("nodes", counts.nodes)):
            yield from ((name, [label], count) for label, count in by_label.items())
        yield "late_jobs", [], counts.late
        for summary in counts.regions:
            for name, amounts in (("capacity", summary.capacity), ("allocated", summary.use)):
                yield from ((name, [summary.region, resource], amount) for resource, amount in asdict(amounts).items())
    if savings := runner.get_last_result(scheduler, get_pool_savings):
        yield from ((name, [], getattr(savings, name)) for name in SAVINGS_GAUGES)
    for region, signal, age_seconds in iter_feed_ages(scheduler, now):
        yield "feed_age_seconds", [region, signal], age_seconds
    for region, (added_count, total_count) in scheduler.state.scale_targets.items():
        yield "scale_nodes", [region], added_count
        yield "wanted_nodes", [region], total_count
