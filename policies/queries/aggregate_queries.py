"""Queries that scan every job or node of a pool.

Each is a generator that yields after a batch of records and returns its result, so that the caller can run the
scheduler between batches. It iterates over a copy of the list of records, and reads each record's current value.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import TypeVar, get_args

import numpy as np
from msgspec.structs import asdict

from policies.contract.values import DAY, HOUR, format_time, parse_time
from policies.placement import kernels
from policies.placement.node_arrays import get_allocatable
from policies.planner.interface import PlannedCapacity
from policies.queries.carbon_queries import FORECAST_HOURS
from policies.queries.entity_queries import build_amounts, get_node_status
from policies.queries.incremental import IncrementalQuery, iter_batches
from policies.queries.read_models.carbon import (
    AllocationSeries,
    PlannedRunSummary,
    RegionGridDetail,
    RegionGridForecast,
)
from policies.queries.read_models.common import FeedProblem, PoolCounts, RecentCounts, RegionSummary
from policies.queries.read_models.nodes import FleetRegion, FleetUtilization, NodeUtilization
from policies.scheduler.cycle import Scheduler
from policies.state.job_digest import is_expanded_array
from policies.state.lateness import get_lateness
from policies.state.lifecycle import JobState
from policies.state.records import Job, Node

T = TypeVar("T")
PageKeys = tuple[list[str], bool]
"""The keys on one page, and whether another page follows."""

RECENT_SECONDS = DAY


def select_page_by_name(
    records: Mapping[str, T], predicate: Callable[[T], bool] | None, after: str, limit: int
) -> IncrementalQuery[PageKeys]:
    """Return the `limit` smallest keys greater than `after` whose records satisfy `predicate`."""
    selected: list[str] = []
    for batch in iter_batches(list(records)):
        names = [name for name in batch if after < name and (len(selected) <= limit or name < selected[-1])]
        if predicate:
            names = [name for name in names if name in records and predicate(records[name])]
        if names:
            selected = sorted(selected + names)[: limit + 1]
        yield
    return selected[:limit], len(selected) > limit


def count_by_key(
    records: Mapping[str, T], predicate: Callable[[T], bool] | None, get_key: Callable[[T], str]
) -> IncrementalQuery[dict[str, int]]:
    counts = Counter[str]()
    for batch in iter_batches(list(records.values())):
        counts.update(map(get_key, filter(predicate, batch) if predicate else batch))
        yield
    return dict(counts)


def build_node_filter(scheduler: Scheduler, text: str, region: str, status: str) -> Callable[[Node], bool]:
    """Return a predicate for the non-empty arguments. It is false for a node that has had no `node.up`.

    Each word of `text` must occur in the name, region or GPU model, ignoring case.
    """
    words = text.casefold().split()

    def is_match(node: Node) -> bool:
        spec = node.spec
        if (
            spec is None
            or (region and spec.region != region)
            or (status and scheduler.nodes.get_status(node) != status)
        ):
            return False
        return not words or _contains_all_words(f"{node.name} {spec.region} {spec.gpu_model or ''}", words)

    return is_match


def _contains_all_words(text: str, words: list[str]) -> bool:
    text = text.casefold()
    return words[0] in text if len(words) == 1 else all(word in text for word in words)


def get_pool_counts(scheduler: Scheduler, now: float) -> IncrementalQuery[PoolCounts]:
    code_counts, status_counts, since = Counter[str](), Counter[str](), math.floor(now - RECENT_SECONDS)
    state_counts, recent_counts = scheduler.state.digest.count_jobs(since)
    late_count = state_counts["late"]
    for batch in iter_batches(list(scheduler.state.jobs.values())):
        for job in batch:
            if job.array and job.end_time is None:  # an array is counted as its tasks
                state_counts["waiting"] += job.array.task_count - job.array.expanded_count
                state_counts["waiting"] -= not is_expanded_array(job)
        jobs = [job for job in batch if job.array is None or not is_expanded_array(job)]
        state_counts.update([job.state for job in jobs])
        code_counts.update([job.code or "starting" for job in jobs if job.state == "waiting"])
        late_jobs = [job for job in batch if get_lateness(job, now)]
        late_count += len(late_jobs)
        recent_counts["late"] += sum(_is_active_since(job, since) for job in late_jobs)
        recent_counts.update(
            [job.state for job in jobs if job.state in ("failed", "rejected") and _is_active_since(job, since)]
        )
        yield
    totals_by_region = defaultdict[str, list[int]](lambda: [0] * 7)  # node count, allocatable (3), allocated (3)
    for nodes in iter_batches(list(scheduler.state.nodes.values())):
        for node, region, allocatable, allocated in _iter_node_allocations(scheduler, nodes):
            status_counts[scheduler.nodes.get_status(node)] += 1
            increments = (1, *allocatable, *allocated) if node.is_up else (1, *[0] * 6)
            totals_by_region[region][:] = map(int.__add__, totals_by_region[region], increments)
        yield
    grid_regions = scheduler.accounting.store.list_regions()
    return PoolCounts(
        jobs={state: state_counts[state] for state in get_args(JobState)},
        waiting_for=dict(code_counts.most_common()),
        late=late_count,
        recent=RecentCounts(
            format_time(since), recent_counts["failed"], recent_counts["rejected"], recent_counts["late"]
        ),
        feed_problems=_find_feed_problems(scheduler, now, sorted(totals_by_region)),
        nodes=dict(status_counts),
        regions=[
            RegionSummary(name, totals[0], build_amounts(totals[1:4]), build_amounts(totals[4:]), name in grid_regions)
            for name, totals in sorted(totals_by_region.items())
        ],
    )


def _is_active_since(job: Job, since: float) -> bool:
    return job.end_time is None or job.end_time >= since


def _find_feed_problems(scheduler: Scheduler, now: float, regions: Sequence[str]) -> list[FeedProblem]:
    """Return the feeds of `regions` that are stale, or whose unit cannot be compared with the other regions'."""
    store = scheduler.accounting.store
    intensity_kind = store.select_intensity_kind(now)
    return [
        FeedProblem(region, signal, not store.is_fresh(source.feed, now), reason)
        for region in regions
        for signal in store.feeds
        if (source := store.select_source(signal, region, now, intensity_kind))
        and (reason := store.get_exclusion_reason(signal, region, now, intensity_kind))
    ]


def get_fleet_utilization(scheduler: Scheduler, now: float) -> IncrementalQuery[FleetUtilization]:
    rows_by_region = defaultdict[str, list[NodeUtilization]](list)
    for nodes in iter_batches(list(scheduler.state.nodes.values())):
        load_summaries = scheduler.headroom.margins.summaries
        for node, region, allocatable, allocated in _iter_node_allocations(scheduler, nodes):
            summary = load_summaries.get(node.name)
            load, peak = (round(100 * summary.sample_value), round(100 * summary.peak)) if summary else (None, None)
            percents = [
                round(100 * used / total) if total > 0 else None
                for used, total in zip(allocated, allocatable, strict=True)
            ]
            rows_by_region[region].append(
                NodeUtilization(node.name, get_node_status(scheduler, node), load, peak, *percents)
            )
        yield
    regions = []
    for region, rows in sorted(rows_by_region.items()):
        regions.append(FleetRegion(region, sorted(rows, key=attrgetter("node"))))
        yield
    return FleetUtilization(regions)


def _iter_node_allocations(
    scheduler: Scheduler, nodes: Sequence[Node]
) -> Iterator[tuple[Node, str, Sequence[int], Sequence[int]]]:
    """Yield each of `nodes` that has a spec, with its region and its allocatable and allocated CPU, memory and GPU."""
    arrays = scheduler.node_arrays
    nodes = [node for node in nodes if node.spec and node.name in arrays.index]
    free_columns = arrays.nodes[kernels.FREE_CPU : kernels.FREE_GPU + 1, [arrays.index[node.name] for node in nodes]]
    for node, free in zip(nodes, free_columns.T.tolist(), strict=True):
        assert node.spec
        total = get_allocatable(node.spec)
        allocated = max(total[0] - free[0], 0), max(total[1] - free[1], 0), max(total[2] - free[2], 0)
        yield node, node.spec.region, total, allocated


class ScheduleLookup:
    """The running and planned allocations of a pool, by region and time slot."""

    def __init__(self, slot_seconds: float) -> None:
        self._slot_seconds = slot_seconds
        # By (region, is_planned) and slot index: the change in CPU, memory and GPU at the start of that slot.
        self._deltas = defaultdict[tuple[str, bool], defaultdict[int, list[float]]](
            lambda: defaultdict(lambda: [0.0] * 3)
        )
        self.planned_runs = defaultdict[str, list[PlannedCapacity]](list)  # by region

    def add_run(self, run: PlannedCapacity, is_planned: bool, max_end_time: float) -> None:
        if is_planned:
            self.planned_runs[run.region].append(run)
        deltas = self._deltas[run.region, is_planned]
        for time, sign in ((run.start, 1), (min(run.end, max_end_time), -1)):
            slot, fraction = divmod(time / self._slot_seconds, 1)
            for delta, weight in ((deltas[int(slot)], sign * (1 - fraction)), (deltas[int(slot) + 1], sign * fraction)):
                delta[0] += weight * run.cpu
                delta[1] += weight * run.memory
                delta[2] += weight * run.gpu

    def list_planned_runs(self, region: str, limit: int) -> list[PlannedRunSummary]:
        return [
            PlannedRunSummary(run.job, format_time(run.start), format_time(run.end), run.cpu, run.memory, run.gpu)
            for run in self.planned_runs.get(region, [])[:limit]
        ]

    def build_grid(self, forecast: RegionGridForecast, limit: int) -> RegionGridDetail:
        """Return `forecast` with the mean allocation in each of its steps and the `limit` earliest planned runs."""
        region, first_slot = forecast.region, round(parse_time(forecast.start) / self._slot_seconds)
        deltas = np.zeros((2, forecast.steps + 1, 3))
        for is_planned in (False, True):
            for slot, delta in self._deltas.get((region, is_planned), {}).items():
                deltas[int(is_planned), min(max(slot - first_slot, 0), forecast.steps)] += delta
        running, planned = np.maximum(deltas.cumsum(axis=1)[:, :-1], 0).round(3)
        return RegionGridDetail(
            **asdict(forecast),
            booked=AllocationSeries(*(running + planned).T.tolist()),
            running=AllocationSeries(*running.T.tolist()),
            planned=AllocationSeries(*planned.T.tolist()),
            planned_run_count=len(self.planned_runs.get(region, [])),
            planned_runs=self.list_planned_runs(region, limit),
        )


def build_schedule_lookup(scheduler: Scheduler, now: float) -> IncrementalQuery[ScheduleLookup]:
    lookup = ScheduleLookup(scheduler.settings.planner.slot)
    for run in scheduler.planner.get_planned_runs(now, include_running=True):
        is_planned = run.start > now or run.job not in scheduler.state.live_jobs
        lookup.add_run(run, is_planned, now + 2 * FORECAST_HOURS * HOUR)
        yield
    for runs in lookup.planned_runs.values():
        runs.sort(key=attrgetter("start", "job"))
        yield
    return lookup


def iter_feed_ages(scheduler: Scheduler, now: float) -> Iterator[tuple[str, str, float]]:
    """Yield each feed's region, signal and the seconds since its last value ended: 0 if a value covers `now`."""
    for signal, regions in scheduler.accounting.store.feeds.items():
        for region, feeds in regions.items():
            if end_times := [latest[1] for feed in feeds.values() if (latest := feed.values.get_latest_value(now))]:
                yield region, signal, max(now - max(end_times), 0.0)
