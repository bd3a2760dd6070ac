"""The pool's capacity by region, and each job's demand on it."""

import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from policies.accounting.power_model import PowerModel
from policies.contract.events import JobSubmitted, NodeUp
from policies.placement.eligibility import EligibilityConstraints, NodeEligibility, can_use_spot
from policies.planner.solver.arrays import BASE_KINDS, CPU, GPU, MAX_USES, MEMORY, WATTS, Floats
from policies.settings.policy import PolicySettings
from policies.settings.queue_validation import is_within_queue
from policies.state.pool import PoolState
from policies.state.records import Job

MAX_KINDS = 48
MAX_DEMANDS = 20_000
MIN_DRAW_RATIO = 0.01
UNLIMITED = 1e15


class ResourceKind(NamedTuple):
    capacity: Callable[[], Floats]  # by region
    shared: bool  # whether all regions share one limit
    subset: tuple[EligibilityConstraints, int] | None = None  # the nodes and the resource that it covers


class JobDemand(NamedTuple):
    """The demand of all replicas of a job."""

    kinds: list[int]
    amounts: list[float]
    main_kind: int  # CPU or GPU
    kilowatts: Floats  # negative where the job cannot run
    mean_kilowatts: float
    has_spot: bool
    node: NodeUp | None  # one of the most common type on which the job fits


class RegionCapacity:
    """The indexes of regions and kinds are stable for the lifetime of an instance."""

    def __init__(self, state: PoolState, settings: PolicySettings, power: PowerModel) -> None:
        self._state, self._settings, self._power = state, settings, power
        self.regions: dict[str, int] = {}
        self._kinds: dict[Hashable, tuple[int, ResourceKind]] = {}
        self.version = -1

    def read_nodes(self, regions: list[str]) -> None:
        """Read the schedulable nodes. `regions` must include their regions, and extend the previous call's list."""
        self.regions = {region: index for index, region in enumerate(regions)}
        self.version = self._state.nodes_version
        self._nodes = nodes = list(self._state.schedulable_nodes.values())
        self._node_regions = np.array([self.regions[node.region] for node in nodes], np.int64)
        totals = np.array([(node.cpu, node.memory, node.gpu) for node in nodes], float).reshape(-1, 3).T
        reserved = [(node.reserved.cpu, node.reserved.memory, node.reserved.gpu) for node in nodes]
        self._cores, self._allocatable = totals[CPU], np.maximum(totals - np.array(reserved, float).reshape(-1, 3).T, 0)
        self._gpu_memory = np.array([node.gpu_memory or 0 for node in nodes], float)
        curves = [self._power.get_curve(node) for node in nodes]
        self._watts_per_core, self._watts_per_gpu = (np.array([curve[index] for curve in curves]) for index in (1, 2))
        self._is_spot = np.array([node.spot for node in nodes], np.bool_)
        self._has_restricted_nodes = any(node.queues or node.tiers for node in nodes)
        prices = np.array([node.price_per_hour or 0.0 for node in nodes])
        self.owned = np.array([self._sum_by_region(allocatable * (prices == 0)) for allocatable in self._allocatable])
        rented = [self._sum_by_region(allocatable * (prices > 0)) for allocatable in self._allocatable]
        rents = [self._sum_by_region(prices * (allocatable > 0)) for allocatable in self._allocatable]
        self.rent_per_hour = np.array(rents) / np.maximum(rented, 1e-9)
        self._eligibility = NodeEligibility(nodes)
        self._node_indexes = {node.node: index for index, node in enumerate(nodes)}
        self._demands: dict[Hashable, JobDemand] = {}
        type_indexes: dict[Hashable, int] = {}
        node_types = ((node.gpu_model, node.gpu_power_limit_range) for node in nodes)
        self._node_types = np.array([type_indexes.setdefault(key, len(type_indexes)) for key in node_types], np.int64)
        self._capacities: list[Floats] = list(map(self._sum_by_region, self._allocatable))
        self._capacities.append(np.full(len(self.regions), UNLIMITED))

    def get_capacities(self) -> tuple[Floats, list[bool]]:
        """Return the capacity by kind and region, and for each kind whether all regions share it."""
        kinds = [kind for _, kind in self._kinds.values()]
        self._capacities += [kind.capacity() for kind in kinds[len(self._capacities) - BASE_KINDS :]]
        return np.array(self._capacities), [False] * BASE_KINDS + [kind.shared for kind in kinds]

    def get_demand(self, job: Job) -> JobDemand:
        spec = job.spec
        queue = spec.queue if self._has_restricted_nodes or self._settings.queues else None
        selector = tuple(sorted(spec.selector.items())) if spec.selector else ()
        resources = tuple(sorted(spec.resources.items())) if spec.resources else ()
        key = (
            (spec.gpu_models, selector, spec.pausable, queue, spec.tier, resources, job.regions),
            (spec.cpu, job.expected_cores, spec.memory, spec.gpu, spec.gpu_memory, spec.replicas, spec.watts),
        )
        if (demand := self._demands.get(key)) is None:
            if len(self._demands) >= MAX_DEMANDS:
                self._demands.clear()
            spot = can_use_spot(spec) or not self._is_spot.any()
            tier, node_queue = (spec.tier, queue) if self._has_restricted_nodes else (None, None)
            constraints = EligibilityConstraints(tier, None, spot, node_queue, spec.gpu_models, 0, selector)
            demand = self._demands[key] = self._compute_demand(job, constraints)
        return self._apply_measurements(spec, demand) if self._state.draws else demand

    def list_outages(self) -> list[tuple[int, Floats, float, float]]:
        """Return the region, the CPU, memory and GPUs, and the start and end time of each maintenance window."""
        return [
            (self._node_regions[index], self._allocatable[:, index], start, math.inf if end is None else end)
            for name, windows in self._state.maintenance_windows.items()
            if (index := self._node_indexes.get(name)) is not None
            for start, end in windows
        ]

    def list_node_subsets(self, node: NodeUp) -> list[tuple[int, int]]:
        """Return the kind and resource of each node subset that contains `node`."""
        index, subsets = self._node_indexes.get(node.node), []
        for kind_index, kind in self._kinds.values():
            if kind.subset and index is not None and self._eligibility.get_mask(kind.subset[0])[index]:
                subsets.append((kind_index, kind.subset[1]))
        return subsets

    def _apply_measurements(self, spec: JobSubmitted, demand: JobDemand) -> JobDemand:
        """Return `demand` with the draw that earlier runs predict: the mean for cost, and the peak for power limits."""
        if demand.node is None:
            return demand
        ratio, amounts = max(self._power.predict_ratio(spec, demand.node), MIN_DRAW_RATIO), demand.amounts
        if (max_watts := self._power.predict_max_draw(spec, [demand.node])) is not None:
            amounts = [*amounts[:WATTS], max_watts * spec.replicas, *amounts[WATTS + 1 :]]
        kilowatts, mean_kilowatts = demand.kilowatts * ratio, demand.mean_kilowatts * ratio
        return demand._replace(amounts=amounts, kilowatts=kilowatts, mean_kilowatts=mean_kilowatts)

    def _find_typical_node(self, node_replicas: Floats) -> NodeUp | None:
        if not node_replicas.any():
            return None
        is_typical = self._node_types == np.bincount(self._node_types, node_replicas).argmax()
        return self._nodes[int((node_replicas * is_typical).argmax())]

    def _compute_demand(self, job: Job, constraints: EligibilityConstraints) -> JobDemand:
        spec, main_kind = job.spec, GPU if job.spec.gpu or job.spec.gpu_memory else CPU
        gpus = np.full(len(self._nodes), spec.gpu)
        if spec.gpu_memory:
            gpus = spec.gpu_memory / np.maximum(self._gpu_memory, 1)
        allowed = self._eligibility.get_mask(constraints)
        node_replicas = self._count_replicas(spec, gpus) * allowed
        region_replicas = self._sum_by_region(node_replicas)
        fits = region_replicas >= spec.replicas
        if job.regions is not None:
            fits &= np.isin(np.arange(len(region_replicas)), [self.regions.get(name, -1) for name in job.regions])
        watts = (
            job.expected_cores * self._watts_per_core + gpus * self._watts_per_gpu if spec.watts is None else spec.watts
        )
        mean_watts = self._sum_by_region(node_replicas * watts) / np.maximum(region_replicas, 1)
        kilowatts = np.where(fits, mean_watts * spec.replicas / 1000, -1.0)
        gpu = spec.gpu or (
            float(np.average(gpus, weights=node_replicas)) if spec.gpu_memory and node_replicas.any() else 0.0
        )
        requested = [spec.replicas * amount for amount in (spec.cpu, float(spec.memory), gpu)]
        # Bronze jobs run in headroom, so they reserve no cores.
        amounts = [0.0 if spec.tier == "bronze" else requested[CPU], *requested[1:], 1000 * kilowatts.max(initial=0)]
        kinds = list(range(BASE_KINDS))
        if amounts[main_kind] and fits.any():
            allocatable = self._allocatable[main_kind]
            eligible = self._sum_by_region(allocatable * allowed)
            if main_kind == CPU or spec.gpu:
                per_replica = amounts[main_kind] / spec.replicas
                factor = self._get_fragmentation_factor(allocatable[node_replicas > 0], per_replica)
                amounts[main_kind] = min(amounts[main_kind] * factor, eligible[fits].min())
            if (eligible < self._capacities[main_kind])[fits].any():
                subset = constraints, main_kind
                kind = ResourceKind(lambda: self._get_subset_capacity(*subset), False, subset)
                self._add_use(kinds, amounts, subset, kind, amounts[main_kind])
        self._add_counted_uses(kinds, amounts, spec, requested)
        mean_kilowatts = float(kilowatts[fits].mean()) if fits.any() else 0.0
        has_spot = bool((self._is_spot & (node_replicas > 0)).any())
        node = self._find_typical_node(node_replicas * fits[self._node_regions])
        return JobDemand(kinds, amounts, main_kind, kilowatts, mean_kilowatts, has_spot, node)

    @staticmethod
    def _get_fragmentation_factor(allocatable: Floats, amount: float) -> float:
        """Return the factor that charges a whole node if `amount` exceeds half of the largest `allocatable`."""
        return float(allocatable.mean() / amount) if 2 * amount > allocatable.max() else 1.0

    def _count_replicas(self, spec: JobSubmitted, gpus: Floats) -> Floats:
        """Return the number of replicas of `spec` that fit on each node when it is empty."""
        node_replicas = np.full(len(self._nodes), 1e6)
        for allocatable, amount in (
            (self._cores if spec.tier == "bronze" else self._allocatable[CPU], spec.cpu),
            (self._allocatable[MEMORY], spec.memory),
        ):
            if amount:
                node_replicas = np.minimum(node_replicas, np.floor(allocatable / amount + 1e-9))
        if spec.gpu >= 1:
            node_replicas = np.minimum(node_replicas, np.floor(self._allocatable[GPU] / spec.gpu))
        elif spec.gpu or spec.gpu_memory:
            node_replicas = np.minimum(node_replicas, np.floor(self._allocatable[GPU]) * np.floor(1 / gpus + 1e-9))
        for name, count in (spec.resources or {}).items():
            if count and name not in self._settings.licences:
                node_replicas = np.minimum(node_replicas, self._get_device_counts(name) // count)
        return node_replicas

    def _add_counted_uses(
        self, kinds: list[int], amounts: list[float], spec: JobSubmitted, requested: list[float]
    ) -> None:
        """Append the uses of queue limits, licences and extended resources to `kinds` and `amounts`."""

        def build_shared_kind(limit: float) -> ResourceKind:
            return ResourceKind(lambda: np.full(len(self.regions), float(limit)), True)

        def build_device_kind(name: str) -> ResourceKind:
            return ResourceKind(lambda: self._sum_by_region(self._get_device_counts(name)), False)

        for path, queue in self._settings.queues.items():
            for resource, limit in enumerate((queue.limit.cpu, queue.limit.memory, queue.limit.gpu)):
                if limit is not None and requested[resource] and is_within_queue(spec.queue, path):
                    kind = build_shared_kind(limit)
                    self._add_use(kinds, amounts, ("queue", path, resource), kind, requested[resource])
        for name, count in (spec.resources or {}).items():
            limit = self._settings.licences.get(name)
            kind = build_device_kind(name) if limit is None else build_shared_kind(limit)
            self._add_use(kinds, amounts, name, kind, count * spec.replicas)

    def _add_use(
        self, kinds: list[int], amounts: list[float], key: Hashable, kind: ResourceKind, amount: float
    ) -> None:
        """Append `kind` to `kinds` and `amount` to `amounts`.

        Beyond `MAX_USES` or `MAX_KINDS` the plan ignores it, but placement enforces it.
        """
        if amount and len(kinds) < MAX_USES and (key in self._kinds or len(self._kinds) + BASE_KINDS < MAX_KINDS):
            kinds.append(self._kinds.setdefault(key, (BASE_KINDS + len(self._kinds), kind))[0])
            amounts.append(amount)

    def _get_subset_capacity(self, constraints: EligibilityConstraints, resource: int) -> Floats:
        return self._sum_by_region(self._allocatable[resource] * self._eligibility.get_mask(constraints))

    def _get_device_counts(self, name: str) -> Floats:
        return np.array([node.resources.get(name, 0) for node in self._nodes], float)

    def _sum_by_region(self, amounts: Floats) -> Floats:
        return np.bincount(self._node_regions, amounts, len(self.regions)).astype(np.float64)
