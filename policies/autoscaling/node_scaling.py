"""Requests nodes for pending jobs, planned jobs and forecast load, and releases idle nodes."""

import math
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from policies.contract.decisions import Scale
from policies.contract.values import MINUTE, format_duration, format_time
from policies.placement import kernels as k
from policies.placement.headroom import HIGH_LOAD_THRESHOLD, LoadMargins
from policies.placement.kernels import Floats, Ints
from policies.placement.node_arrays import get_allocatable
from policies.placement.placer import NodePlacer
from policies.placement.resource_request import ResourceRequest
from policies.planner.interface import PlannedCapacity
from policies.queueing.pending_jobs import PendingJobs
from policies.settings.policy import ScalingSettings
from policies.state.pool import PoolState

SCALING_INTERVAL_SECONDS = 5 * MINUTE
CLASSES_PER_INTERVAL, MAX_INTERVAL_COUNT = 2_000, 6
MIN_WAIT_SECONDS = 10 * MINUTE  # a job with a shorter wait does not benefit from a new node
IDLE_LOAD = 0.1
MIN_RELATIVE_CHANGE = 0.5  # of the previous decision's node count, for a new decision to be emitted
MAX_LISTED_NODES = 1_000
MAX_CACHED_TEMPLATES = 50_000
NodeDemand = dict[int, float]  # additional nodes, by the index of their template node


class NodeAutoscaler:
    """Each `Scale` decision replaces the previous one for its region. A `nodes` value of 0 withdraws it."""

    def __init__(
        self,
        state: PoolState,
        settings: ScalingSettings,
        placer: NodePlacer,
        margins: LoadMargins,
        pending_jobs: PendingJobs,
        now: float,
    ) -> None:
        self._state, self._settings, self._placer, self._node_arrays = state, settings, placer, placer.node_arrays
        self._margins, self._pending_jobs, self._next_run_time = margins, pending_jobs, now
        self._demand_by_region: dict[str, NodeDemand] = {}
        self._templates: dict[ResourceRequest, tuple[int, float] | None] = {}
        self._templates_version = -1
        self._last_shortage_times: dict[str, float] = {}
        self._last_busy_times: Floats = np.zeros(0)

    def is_due(self, now: float) -> bool:
        return now >= self._next_run_time and self._settings.enabled and bool(self._node_arrays.index)

    def scan_queue(self, now: float) -> Iterator[None]:
        """Compute the node demand of pending jobs. Yields before each equivalence class, so the caller can suspend."""
        self._demand_by_region = defaultdict(lambda: defaultdict(float))
        for equivalence_class in self._pending_jobs.equivalence_classes:
            yield
            job, request = equivalence_class.entries[0].job, equivalence_class.request
            has_long_wait = (
                job.expected_start_time is None
                or job.expected_start_time > min(now, job.submit_time) + MIN_WAIT_SECONDS
            )
            if job.code == "capacity" and has_long_wait and (template := self._get_template(request)):
                node_index, share = template
                demand = self._demand_by_region[self._node_arrays.specs[node_index].region]
                demand[node_index] += equivalence_class.job_count * request.replicas * share

    def build_decisions(self, now: float, planned_capacity: Iterable[PlannedCapacity]) -> list[Scale]:
        """Return the decisions to emit for the last `scan_queue` and `planned_capacity`, and store them."""
        node_arrays, node_count = self._node_arrays, len(self._node_arrays.specs)
        # The interval grows with the backlog, so that the scans take constant time per second.
        interval_count = 1 + len(self._pending_jobs.equivalence_classes) // CLASSES_PER_INTERVAL
        self._next_run_time = now + SCALING_INTERVAL_SECONDS * min(interval_count, MAX_INTERVAL_COUNT)
        nodes, peaks = node_arrays.nodes[:, :node_count], np.zeros(node_count)
        for name, summary in self._margins.summaries.items():
            if name in node_arrays.index:
                peaks[node_arrays.index[name]] = summary.peak
        if (added_count := node_count - len(self._last_busy_times)) > 0:
            self._last_busy_times = np.pad(self._last_busy_times, (0, added_count), constant_values=now)
        self._last_busy_times[(nodes[k.ATTEMPTS] > 0) | (peaks > IDLE_LOAD) | (nodes[k.SCHEDULABLE] == 0)] = now
        planned, decisions = self._compute_planned_peaks(now, planned_capacity), []
        region_count, is_schedulable = len(node_arrays.region_indexes), nodes[k.SCHEDULABLE]
        is_notable = (self._last_busy_times <= now - self._settings.idle_after) | (peaks > HIGH_LOAD_THRESHOLD)
        columns = np.array([is_notable, *np.maximum(nodes[k.FREE_CPU : k.FREE_GPU + 1], 0)]) * is_schedulable
        sums = [np.bincount(nodes[k.REGION], column, region_count).tolist() for column in columns]
        for region, region_index in node_arrays.region_indexes.items():
            has_notable_node, *free = (column[region_index] for column in sums)
            has_shortage = region in planned and any(map(operator.gt, planned[region][0].tolist(), free))
            is_settled = not (self._demand_by_region.get(region) or self._state.scales.get(region, (0, 0))[0])
            if is_settled and not (has_notable_node or has_shortage):  # the decision would again be 0 nodes
                continue
            indexes = np.nonzero(nodes[k.SCHEDULABLE] * (nodes[k.REGION] == region_index))[0]
            decision = self._decide_region(now, region, indexes, peaks[indexes], *planned[region])
            if self._should_emit(now, decision):
                self._state.put_scale(region, decision.nodes, now)
                decisions.append(decision)
        return decisions

    def _decide_region(
        self, now: float, region: str, indexes: Ints, peaks: Floats, planned: Floats, planned_start_time: float
    ) -> Scale:
        """Return the decision for `region`, whose schedulable nodes are `indexes` with the forecast load `peaks`."""

        def build_decision(node_count: int, reason: str, due_time: float = now, idle: tuple[str, ...] = ()) -> Scale:
            return Scale(region=region, nodes=node_count, by=format_time(due_time), idle=idle, reason=reason)

        nodes, specs, demand = self._node_arrays.nodes, self._node_arrays.specs, self._demand_by_region[region]
        if not (len(indexes) or demand):
            return build_decision(0, f"No job is waiting for a node in {region}.")
        template = specs[max(demand, key=demand.__getitem__) if demand else self._find_largest_node(indexes)]
        node_size = np.array([template.cpu * 1000, template.memory, template.gpu * 1000], float)
        node_size[node_size == 0] = np.inf
        free = np.maximum(nodes[k.FREE_CPU : k.FREE_GPU + 1, indexes], 0).sum(axis=1)
        causes = {
            "waiting jobs": sum(demand.values()),
            "planned jobs": (np.maximum(planned - free, 0) / node_size).max(),
            "forecast load": max((peaks / HIGH_LOAD_THRESHOLD - 1) @ nodes[k.CPU, indexes], 0) / node_size[0],
        }
        if shortage := math.ceil(sum(causes.values()) - 1e-9):
            self._last_shortage_times[region] = now
            details = ", ".join(f"{amount:.1f} for {cause}" for cause, amount in causes.items() if amount)
            reason = f"Add {shortage} node{'s' * (shortage > 1)} of the same type as {template.node} in {region}"
            due_time = planned_start_time if causes["planned jobs"] and not causes["waiting jobs"] else now
            return build_decision(shortage, f"{reason}: {details}.", due_time)
        idle_since = now - self._settings.idle_after
        if self._last_shortage_times.get(region, -math.inf) > idle_since:
            return build_decision(0, f"{region} now has sufficient capacity.")
        candidates = (specs[index] for index in indexes[self._last_busy_times[indexes] <= idle_since])
        idle = [spec for spec in candidates if get_allocatable(spec)[:2] == (round(spec.cpu * 1000), spec.memory)]
        surplus = min(len(idle) - math.ceil((planned / node_size).max()), len(indexes) - self._settings.min_nodes)
        if surplus <= 0:
            return build_decision(0, f"{region} has no surplus nodes.")
        idle.sort(key=lambda spec: -(spec.price_per_hour or 0))  # release the most expensive nodes first
        duration = format_duration(self._settings.idle_after)
        reason = f"{surplus} of the {len(indexes)} nodes in {region} have been idle for {duration}."
        return build_decision(
            -surplus, reason, idle=tuple(spec.node for spec in idle[: min(surplus, MAX_LISTED_NODES)])
        )

    def _should_emit(self, now: float, decision: Scale) -> bool:
        """Return whether `decision` is a significant increase, or a significant decrease after the lead time."""
        previous_count, previous_time = self._state.scales.get(decision.region, (0, -math.inf))
        is_significant = abs(decision.nodes - previous_count) > MIN_RELATIVE_CHANGE * abs(previous_count)
        return is_significant and (decision.nodes > previous_count or now - previous_time >= self._settings.lead)

    def _find_largest_node(self, indexes: Ints) -> int:
        nodes = self._node_arrays.nodes
        return int(indexes[np.lexsort((nodes[k.CPU, indexes], nodes[k.GPUS, indexes]))[-1]])

    def _get_template(self, request: ResourceRequest) -> tuple[int, float] | None:
        """Return the index of a node that fits `request` with the fewest unused GPUs, and one replica's share of it.

        Return None if no known node fits.
        """
        if self._templates_version != self._state.nodes_version or len(self._templates) > MAX_CACHED_TEMPLATES:
            self._templates_version, self._templates = self._state.nodes_version, {}
        if request not in self._templates:
            nodes, counts = self._node_arrays.nodes, self._placer.count_replicas_when_empty(request)
            feasible, template = counts.nonzero()[0], None
            if len(feasible):
                unused_gpus = nodes[k.GPUS, feasible] * (not (request.gpu_millis or request.constraints.gpu_memory))
                index = int(feasible[np.lexsort((nodes[k.SCHEDULABLE, feasible], counts[feasible], -unused_gpus))[-1]])
                template = index, 1 / int(counts[index])
            self._templates[request] = template
        return self._templates[request]

    def _compute_planned_peaks(
        self, now: float, planned_capacity: Iterable[PlannedCapacity]
    ) -> defaultdict[str, tuple[Floats, float]]:
        """Return, by region, the peak demand of planned starts within the lead time, and the first start time."""
        changes = defaultdict[str, list[tuple[float, float, float, float]]](list)
        for run in planned_capacity:
            if run.start <= now + self._settings.lead:
                changes[run.region].append((run.start, run.cpu, run.memory, run.gpu))
                changes[run.region].append((run.end, -run.cpu, -run.memory, -run.gpu))
        peaks = defaultdict[str, tuple[Floats, float]](lambda: (np.zeros(3), now))
        for region, region_changes in changes.items():
            table = np.array(sorted(region_changes))
            peaks[region] = table[:, 1:].cumsum(axis=0).max(axis=0) * (1000, 1, 1000), max(table[0, 0], now)
        return peaks
