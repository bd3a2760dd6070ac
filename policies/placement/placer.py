"""Selects the nodes and devices for one job."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import takewhile

import numpy as np
from msgspec import Struct

from policies.contract.decisions import Slot
from policies.contract.events import MAX_REPLICAS
from policies.placement import kernels as k
from policies.placement.filters import NodeFilters
from policies.placement.gpu_fragmentation import GpuFragmentationModel
from policies.placement.kernels import Ints
from policies.placement.node_arrays import Allocation, NodeArrays, round_up_seconds
from policies.placement.resource_request import ResourceRequest
from policies.placement.topology import select_fewest_domains

EMPTY_ARRAY: Ints = np.zeros(0, np.int64)
MAX_COMPARED_DOMAINS = 64  # zones that hold a whole gang, of which the one with the fewest racks is chosen


class Placement(Struct, frozen=True, gc=False):
    """A tentative allocation. Pass it to `NodeArrays.record_allocation` or `NodePlacer.release_placement`."""

    allocation: Allocation
    region: str
    shared_topology: str | None  # the topology label that all replicas share
    overlaps_reservation: bool


class NodePlacer:
    def __init__(
        self,
        node_arrays: NodeArrays,
        filters: NodeFilters,
        fragmentation: GpuFragmentationModel,
        topology: Sequence[str],
    ) -> None:
        self.node_arrays = node_arrays
        self.filters = filters
        self.fragmentation = fragmentation
        self._topology = topology
        self._output = np.zeros((MAX_REPLICAS, 2), np.int64)

    def find_placement(
        self,
        request: ResourceRequest,
        end_time: float,
        region: str | None = None,
        node_mask: Ints | None = None,
        overlaps_reservation: bool = False,
    ) -> Placement | None:
        """Allocate the lowest-cost slots for `request` until `end_time` and return them, or None if it does not fit.

        Only nodes in `region` and with a nonzero `node_mask` are considered. If `overlaps_reservation`, the job runs
        past a reservation's start and may use only the backfill capacity of reserved nodes.
        """
        arrays, fragmentation = self.node_arrays, self.fragmentation
        region_index = -1 if region is None else arrays.region_indexes.get(region)
        if region_index is None or not arrays.specs:
            return None
        limits = self.filters.get_replica_limits(request)
        if node_mask is not None:
            limits = limits * node_mask
        domains, domain_counts, is_exclusive = (
            (EMPTY_ARRAY, EMPTY_ARRAY, False) if request.is_simple else self._get_spread_domains(request)
        )
        replicas, specs = request.replicas, arrays.specs
        candidates = (
            ((region_index, limits, None),)
            if replicas == 1
            else self._list_gang_candidates(request, limits, region_index, overlaps_reservation)
        )
        fragmentation.refresh_tables()
        for candidate_region, candidate_limits, shared_topology in candidates:
            row, node_index, device_mask = k.place_replicas(
                arrays.nodes, arrays.scores, arrays.devices, arrays.runs,
                fragmentation.device_waste, fragmentation.stranded_gpu, fragmentation.table_scale,
                fragmentation.model_prices, candidate_limits, domains,
                domain_counts if replicas == 1 else domain_counts.copy(), request.vector, replicas,
                candidate_region, round_up_seconds(end_time), overlaps_reservation, is_exclusive, self._output,
            )  # fmt: skip
            if row < 0:
                arrays.reserve_rows(replicas)
                return self.find_placement(request, end_time, region, node_mask, overlaps_reservation)
            if row:
                node = specs[node_index]
                slots: tuple[Slot, ...] = (Slot(node.node, _decode_device_mask(device_mask)),)
                if replicas > 1:
                    pairs = self._output[:replicas].tolist()
                    slots = tuple(Slot(specs[index].node, _decode_device_mask(mask)) for index, mask in pairs)
                return Placement(Allocation(row, request, slots), node.region, shared_topology, overlaps_reservation)
        return None

    def release_placement(self, placement: Placement) -> None:
        arrays, allocation = self.node_arrays, placement.allocation
        k.release_attempt(arrays.nodes, arrays.scores, arrays.devices, arrays.runs, allocation.row)
        for slot in allocation.slots:
            k.charge_backfill_capacity(
                arrays.nodes, allocation.request.vector, arrays.index[slot.node], placement.overlaps_reservation, -1
            )

    def count_replicas(self, request: ResourceRequest, overlaps_reservation: bool = False) -> Ints:
        """Return how many replicas of `request` fit on each node now."""
        arrays, limits = self.node_arrays, self.filters.get_replica_limits(request)
        return k.count_replicas(arrays.nodes, arrays.devices, limits, request.vector, overlaps_reservation)

    def count_replicas_when_empty(self, request: ResourceRequest) -> Ints:
        """Return how many replicas of `request` fit on each empty node, schedulable or not."""
        counts = self.filters.get_static_limits(request.constraints)
        allocatable = self.node_arrays.allocatable[:, : len(counts)]
        cpu = self.node_arrays.nodes[k.CPU, : len(counts)] if request.constraints.tier == "bronze" else allocatable[0]
        resources = [
            (cpu, request.cpu_millis),
            (allocatable[1], request.memory_bytes),
            (allocatable[2], request.gpu_millis),
        ]
        resources += self.filters.list_extended_resources(request.constraints)
        for capacity, requested in resources:
            counts = np.minimum(counts, np.maximum(capacity, 0) // requested) if requested else counts
        return counts

    def can_ever_fit(self, request: ResourceRequest) -> bool:
        counts = self.count_replicas_when_empty(request)
        return bool(
            len(counts)
            and self.sum_by_region(counts * self.node_arrays.nodes[k.SCHEDULABLE, : len(counts)]).max()
            >= request.replicas
        )

    def sum_by_region(self, counts: Ints) -> k.Floats:
        return np.bincount(
            self.node_arrays.nodes[k.REGION, : len(counts)], counts, len(self.node_arrays.region_indexes)
        ).astype(float)

    def _get_spread_domains(self, request: ResourceRequest) -> tuple[Ints, Ints, bool]:
        constraints = request.constraints
        exclusion = constraints.self_anti_affinity if request.replicas > 1 else None
        if (topology := exclusion.topology if exclusion else constraints.spread) is None:
            return EMPTY_ARRAY, EMPTY_ARRAY, False
        domains = self.filters.get_domains(topology)
        domain_counts = np.zeros(domains.max() + 1, np.int64)
        for node_index, count in self.node_arrays.groups.get(constraints.group or "", {}).items():
            domain_counts[domains[node_index]] += count
        return domains, domain_counts, exclusion is not None

    def _list_gang_candidates(
        self, request: ResourceRequest, limits: Ints, region: int, overlaps_reservation: bool
    ) -> list[tuple[int, Ints, str | None]]:
        """Return (region, replica limits, shared topology) candidates for `request`.

        They use the best-fit domain, or else the fewest domains.
        """
        arrays, constraints = self.node_arrays, request.constraints
        counts = k.count_replicas(arrays.nodes, arrays.devices, limits, request.vector, overlaps_reservation)
        regions = arrays.nodes[k.REGION, : len(counts)]
        if region >= 0:
            counts *= regions == region
        totals = self.sum_by_region(counts).tolist()
        if max(totals) < request.replicas:
            return []
        required_level = None
        levels = [] if constraints.spread or constraints.anti_affinity else ["node", *self._topology]
        if constraints.affinity and constraints.affinity.group == constraints.group:
            levels = [required_level := constraints.affinity.topology]
        labelled = {level: domains for level in self._topology if (domains := self.filters.get_domains(level)).any()}
        for level in levels:
            domains = self.filters.get_domains(level)
            if domains.any():
                cells = domains * len(totals) + regions  # rack names are unique only within a region
                sums = np.bincount(cells, counts * (domains > 0))
                if len(feasible_cells := (sums >= request.replicas).nonzero()[0]):
                    narrower = [] if level == "node" else list(takewhile(level.__ne__, labelled))
                    tightest = feasible_cells[
                        sums[feasible_cells].argsort(kind="stable")[: MAX_COMPARED_DOMAINS if narrower else 1]
                    ]
                    candidates = [(cell % len(totals), counts * (cells == cell)) for cell in tightest.tolist()]
                    return [(*_rank_by_span(candidates, request, [labelled[name] for name in narrower])[0], level)]
        if required_level:
            return []
        feasible_regions = sorted(
            (total, region_index) for region_index, total in enumerate(totals) if total >= request.replicas
        )
        candidates = [(region_index, counts * (regions == region_index)) for _, region_index in feasible_regions]
        return [
            (*candidate, None)
            for candidate in _rank_by_span(candidates, request, list(labelled.values()) if levels else [])
        ]


def _rank_by_span(
    candidates: list[tuple[int, Ints]], request: ResourceRequest, levels: list[Ints]
) -> list[tuple[int, Ints]]:
    """Restrict each candidate to the fewest domains of `levels` (narrowest first), and sort stably by that count."""
    if not levels:
        return candidates
    spans = [(*select_fewest_domains(counts, request.replicas, levels[::-1]), region) for region, counts in candidates]
    return [(region, counts) for _, counts, region in sorted(spans, key=lambda span: span[0])]


@lru_cache(4096)
def _decode_device_mask(device_mask: int) -> tuple[int, ...]:
    return tuple(device for device in range(device_mask.bit_length()) if device_mask >> device & 1)
