"""Resource requests. Jobs with equal requests share one instance, so that a failed search is not repeated."""

from typing import Any, NamedTuple

import numpy as np

from policies.contract.events import AffinityTerm, JobSubmitted, Tier
from policies.contract.values import convert_to_millis
from policies.placement.eligibility import can_use_spot
from policies.state.records import Job

MAX_CACHED_REQUESTS = 50_000
NO_NODE_RULES: tuple[Any, ...] = ()


class NodeConstraints(NamedTuple):
    """A job's constraints on nodes, independent of resource amounts. Starts with `EligibilityConstraints`' fields."""

    tier: Tier
    regions: tuple[str, ...] | None
    spot: bool
    queue: str | None  # None if the queue cannot affect placement
    gpu_models: tuple[str, ...] | None = None  # casefolded
    gpu_memory: int = 0
    selector: tuple[tuple[str, str], ...] = ()
    resources: tuple[tuple[str, int], ...] = ()
    isolation: str | None = None
    group: str | None = None
    affinity: AffinityTerm | None = None
    anti_affinity: AffinityTerm | None = None
    spread: str | None = None
    excluded_nodes: frozenset[str] = frozenset()  # their maintenance would start before the job ends

    @property
    def static_key(self) -> tuple[object, ...]:
        """The values of `EligibilityConstraints` and then `excluded_nodes`, as a plain tuple."""
        return (*self[:7], self.excluded_nodes)

    @property
    def self_anti_affinity(self) -> AffinityTerm | None:
        """`anti_affinity` if it refers to the job's own group, so that replicas exclude each other; else None."""
        return self.anti_affinity if self.anti_affinity and self.anti_affinity.group == self.group else None


class ResourceRequest:
    """One replica's resources, the replica count and the node constraints."""

    __slots__ = (
        "constraints",
        "cpu_millis",
        "gpu_millis",
        "is_simple",
        "memory_bytes",
        "replicas",
        "static_key",
        "totals",
        "uses_gpu",
        "vector",
    )

    def __init__(
        self, constraints: NodeConstraints, cpu: int, memory: int, gpu: int, replicas: int, tenant: int
    ) -> None:
        self.constraints = constraints
        self.cpu_millis = cpu
        self.memory_bytes = memory
        self.gpu_millis = gpu
        self.replicas = replicas
        self.uses_gpu = bool(gpu or constraints.gpu_memory)
        self.totals = cpu * replicas, memory * replicas, gpu * replicas
        self.vector = np.array(
            [cpu, memory, gpu, constraints.gpu_memory, tenant, constraints.tier == "bronze"], np.int64
        )
        self.static_key = constraints.static_key
        has_affinity = constraints.affinity or constraints.anti_affinity
        self.is_simple = not (constraints.resources or constraints.group or constraints.spread or has_affinity)


class ResourceRequestCache:
    def __init__(self) -> None:
        self.is_keyed_by_queue = False  # true if nodes are restricted to queues, or queues have guarantees
        self._requests: dict[tuple[object, ...], ResourceRequest] = {}
        self._tenant_indexes: dict[str | None, int] = {None: 0}

    def get_request(self, job: Job, regions: tuple[str, ...] | None = None, spot: bool = True) -> ResourceRequest:
        """Return the shared request for `job`. `regions` and `spot` can only narrow the job's own constraints."""
        spec = job.spec
        if regions is None:
            regions = job.regions
        elif job.regions is not None:
            regions = tuple(region for region in regions if region in job.regions)
        tier, cores = spec.tier, job.expected_cores if spec.tier == "bronze" else spec.cpu
        uses_spot = spot and spec.pausable and can_use_spot(spec)
        queue, rules = spec.queue if self.is_keyed_by_queue else None, NO_NODE_RULES
        if (
            spec.gpu_models or spec.gpu_memory or spec.selector or spec.resources or spec.isolation or spec.group
            or spec.affinity or spec.anti_affinity or spec.spread
        ):  # fmt: skip
            rules = _list_node_rules(spec)
        key = tier, regions, uses_spot, queue, rules, cores, spec.memory, spec.gpu, spec.replicas
        if (request := self._requests.get(key)) is None:
            if len(self._requests) >= MAX_CACHED_REQUESTS:
                self._requests.clear()
            tenant = self._tenant_indexes.setdefault(spec.isolation, len(self._tenant_indexes))
            constraints = NodeConstraints(tier, regions, uses_spot, queue, *rules)
            cpu, gpu = convert_to_millis(cores), convert_to_millis(spec.gpu)
            request = self._requests[key] = ResourceRequest(constraints, cpu, spec.memory, gpu, spec.replicas, tenant)
        return request

    def exclude_nodes(self, request: ResourceRequest, names: frozenset[str]) -> ResourceRequest:
        """Return the shared request that equals `request`, but may not use the nodes `names`."""
        if (narrowed := self._requests.get(key := (request, names))) is None:
            if len(self._requests) >= MAX_CACHED_REQUESTS:
                self._requests.clear()
            constraints = request.constraints._replace(excluded_nodes=names)
            amounts = request.cpu_millis, request.memory_bytes, request.gpu_millis, request.replicas
            narrowed = ResourceRequest(constraints, *amounts, self._tenant_indexes[constraints.isolation])
            self._requests[key] = narrowed
        return narrowed


def _list_node_rules(spec: JobSubmitted) -> tuple[Any, ...]:
    """Return the fields of `NodeConstraints` from `gpu_models` to `spread`."""
    return (
        spec.gpu_models and tuple(map(str.casefold, spec.gpu_models)),
        spec.gpu_memory or 0,
        tuple(sorted(spec.selector.items())) if spec.selector else (),
        tuple(sorted(spec.resources.items())) if spec.resources else (),
        spec.isolation,
        spec.group or (spec.spread and (spec.name or spec.job)),
        spec.affinity,
        spec.anti_affinity,
        spec.spread,
    )
