"""Backfill reservations: the earliest start of a blocked job, and the capacity reserved for it."""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from policies.placement import kernels as k
from policies.placement.kernels import Bools, Ints
from policies.placement.node_arrays import NodeArrays
from policies.placement.placer import NodePlacer
from policies.placement.resource_request import ResourceRequest


class ReservationWindow(NamedTuple):
    start_time: float
    region: str
    replica_counts: Ints  # per node


def find_earliest_window(
    placer: NodePlacer, request: ResourceRequest, now: float, node_mask: Bools | None = None
) -> ReservationWindow | None:
    """Return the earliest window for `request` if attempts end as expected and none start, or None if there is none."""
    arrays = placer.node_arrays
    limits = (
        placer.filters.get_static_limits(request.constraints)
        if request.is_simple
        else _get_future_replica_limits(placer, request)
    )
    limits = limits if node_mask is None else limits * node_mask
    times, nodes, counts = k.forecast_free_capacity(
        arrays.nodes,
        arrays.scores,
        arrays.devices,
        arrays.runs,
        limits,
        request.vector,
        request.replicas,
        math.floor(now),
    )
    if not request.is_simple:
        times = np.maximum(times, _compute_conflict_end_times(placer, request, limits, math.floor(now))[nodes])
        times, nodes, counts = (column[times < k.UNLIMITED] for column in (times, nodes, counts))
    best_events: Ints | None = None
    order = times.argsort(kind="stable") if request.replicas > 1 or not len(times) else times.argmin(0, keepdims=True)
    regions = arrays.nodes[k.REGION, nodes[order]]
    for region in range(len(arrays.region_indexes)):
        region_events = order[regions == region]
        last_index = counts[region_events].cumsum().searchsorted(request.replicas)
        if last_index < len(region_events) and (
            best_events is None or times[region_events[last_index]] < times[best_events[-1]]
        ):
            best_events = region_events[times[region_events] <= times[region_events[last_index]]]
    if best_events is None:
        return None
    # Reserve the capacity that becomes free last, which leaves currently free capacity to other jobs.
    latest_first = best_events[::-1]
    available = counts[latest_first]
    needed = np.minimum(available, np.maximum(request.replicas - available.cumsum() + available, 0))
    replica_counts = np.bincount(nodes[latest_first], needed, len(limits)).astype(np.int64)
    return ReservationWindow(
        max(float(times[latest_first[0]]), now), arrays.specs[nodes[latest_first[0]]].region, replica_counts
    )


def reserve_window(placer: NodePlacer, request: ResourceRequest, window: ReservationWindow, now: float) -> None:
    arrays = placer.node_arrays
    k.set_backfill_capacity(
        arrays.nodes,
        arrays.devices,
        arrays.runs,
        request.vector,
        window.replica_counts,
        int(window.start_time),
        math.floor(now),
    )


def release_window(placer: NodePlacer, window: ReservationWindow) -> None:
    nodes = window.replica_counts.nonzero()[0]
    placer.node_arrays.nodes[k.BACKFILL_CPU :, nodes] = k.UNLIMITED
    placer.node_arrays.mark_freed(nodes)


def is_window_fragmented(arrays: NodeArrays, window: ReservationWindow) -> bool:
    """Return whether more attempts must end before `window` than it has nodes."""
    nodes, ends = arrays.runs[1:, k.RUN_NODE], arrays.runs[1:, k.RUN_END]
    is_blocking = (nodes >= 0) & (ends <= window.start_time) & (window.replica_counts[nodes] > 0)
    return bool(np.count_nonzero(is_blocking) > np.count_nonzero(window.replica_counts))


def find_conflicting_nodes(
    placer: NodePlacer,
    request: ResourceRequest,
    window: ReservationWindow,
    other_request: ResourceRequest,
    is_exclusive: bool,
) -> Bools | None:
    """Return a mask of the nodes on which `other_request` would invalidate `window`, or None.

    This covers anti-affinity, isolation and extended resources. If `is_exclusive`, any request on the window's nodes
    conflicts.
    """
    constraints, other = request.constraints, other_request.constraints
    for term, group in ((constraints.anti_affinity, other.group), (other.anti_affinity, constraints.group)):
        if term and term.group == group:
            return placer.filters.find_colocated_nodes(window.replica_counts.nonzero()[0].tolist(), term.topology)
    if (
        is_exclusive
        or constraints.isolation != other.isolation
        or (constraints.resources and dict(constraints.resources).keys() & dict(other.resources))
    ):
        return window.replica_counts > 0
    return None


def _get_future_replica_limits(placer: NodePlacer, request: ResourceRequest) -> Ints:
    """Return the replica limits of `request` if current attempts end and no new job satisfies an affinity."""
    filters = placer.filters
    limits = filters.get_static_limits(request.constraints)
    for filter_name, filter_limits in filters.apply_dynamic_filters(request.constraints):
        limits = np.minimum(limits, filter_limits) if filter_name == "affinity" else limits
    if request.constraints.self_anti_affinity:
        limits = np.minimum(limits, 1)
    for total, count in filters.list_extended_resources(request.constraints):
        limits = np.minimum(limits, total // count)
    return limits


def _compute_conflict_end_times(placer: NodePlacer, request: ResourceRequest, limits: Ints, now: int) -> Ints:
    """Return when each node has no anti-affinity conflict with `request` and enough free extended resources."""
    arrays, filters, constraints = placer.node_arrays, placer.filters, request.constraints
    conflicts = defaultdict[str, list[tuple[int, int]]](list)  # by topology: nodes and ends
    device_usage = defaultdict[tuple[str, int], list[tuple[int, int]]](list)  # by device and node: ends and counts
    for allocation in arrays.constrained_allocations.values():
        other, end = allocation.request.constraints, max(int(arrays.runs[allocation.row, k.RUN_END]), now + 1)
        for node_index in (arrays.index[slot.node] for slot in allocation.slots):
            for term, group in (constraints.anti_affinity, other.group), (other.anti_affinity, constraints.group):
                if term and term.group == group:
                    conflicts[term.topology].append((node_index, end))
            for name, count in other.resources:
                device_usage[name, node_index].append((end, count))
    end_times = np.zeros(len(limits), np.int64)
    for topology, pairs in conflicts.items():
        domains, (nodes, ends) = filters.get_domains(topology), np.array(pairs).T
        latest = np.zeros(domains.max() + 1, np.int64)
        np.maximum.at(latest, domains[nodes], ends)
        np.maximum.at(end_times, nodes, ends)
        end_times = np.maximum(end_times, latest[domains] * (domains > 0))
    requested = dict(constraints.resources)
    for (name, node_index), usages in device_usage.items():
        if name in requested and (total := filters.get_resource_capacity(name)[node_index]):
            deficit = (
                requested[name] * min(request.replicas, limits[node_index]) + sum(count for _, count in usages) - total
            )
            for end, count in sorted(usages):
                if deficit > 0:
                    end_times[node_index], deficit = max(end_times[node_index], end), deficit - count
    return end_times
