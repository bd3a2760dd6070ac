"""Hard constraints on the nodes of a job. Static filters read node specs, and dynamic filters read allocations."""

from collections.abc import Collection, Iterator

import numpy as np

from policies.contract.events import MAX_REPLICAS
from policies.placement import kernels as k
from policies.placement.eligibility import MAX_CACHED_MASKS, EligibilityConstraints, NodeEligibility
from policies.placement.kernels import Bools, Ints
from policies.placement.node_arrays import NodeArrays
from policies.placement.resource_request import NodeConstraints, ResourceRequest


class NodeFilters:
    def __init__(self, node_arrays: NodeArrays, licences: Collection[str]) -> None:
        self.node_arrays, self._licences = node_arrays, licences
        self._clear_caches()

    def get_static_limits(self, constraints: NodeConstraints) -> Ints:
        """Return MAX_REPLICAS for each node that passes the static filters of `constraints`, else 0.

        The caller must not modify the result.
        """
        if self._version != self.node_arrays.version:
            self._clear_caches()
        if (limits := self._static_limits.get(key := constraints.static_key)) is None:
            if len(self._static_limits) >= MAX_CACHED_MASKS:
                del self._static_limits[next(iter(self._static_limits))]
            mask = self._eligibility.get_mask(EligibilityConstraints._make(key[:-1]))
            limits = self._static_limits[key] = MAX_REPLICAS * mask
            indexes = self.node_arrays.index
            limits[[indexes[name] for name in constraints.excluded_nodes if name in indexes]] = 0
        return limits

    def get_replica_limits(self, request: ResourceRequest) -> Ints:
        """Return the maximum replicas of `request` that the static and dynamic filters allow on each node."""
        limits = self._static_limits.get(request.static_key)
        if limits is None or self._version != self.node_arrays.version:
            limits = self.get_static_limits(request.constraints)
        if not request.is_simple:
            for _, filter_limits in self.apply_dynamic_filters(request.constraints):
                limits = np.minimum(limits, filter_limits)
        return limits

    def apply_static_filters(self, constraints: NodeConstraints) -> Iterator[tuple[str, Bools]]:
        """Yield the name of each static filter of `constraints`, and a mask of the nodes that pass it."""
        return self._get_eligibility().apply_filters(EligibilityConstraints._make(constraints.static_key[:-1]))

    def apply_dynamic_filters(self, constraints: NodeConstraints) -> Iterator[tuple[str, Ints]]:
        """Yield the name of each dynamic filter of `constraints`, and its replica limit on each node."""
        groups = self.node_arrays.groups
        for name, count in constraints.resources:
            if count and name not in self._licences:
                free = self.get_resource_capacity(name).copy()
                used = self.node_arrays.resources_used[name]
                free[list(used)] -= np.fromiter(used.values(), np.int64)
                yield "resources", np.maximum(free, 0) // count
        # Affinity to a job's own group does not constrain the group's first job.
        if (term := constraints.affinity) and (term.group in groups or term.group != constraints.group):
            yield "affinity", MAX_REPLICAS * self.find_colocated_nodes(groups.get(term.group, ()), term.topology)
        if term := constraints.anti_affinity:
            yield "anti_affinity", MAX_REPLICAS * ~self.find_colocated_nodes(groups.get(term.group, ()), term.topology)
        for topology, nodes in self.node_arrays.anti_affinity_nodes.get(constraints.group or "", {}).items():
            yield "anti_affinity", MAX_REPLICAS * ~self.find_colocated_nodes(nodes, topology)

    def get_domains(self, topology: str) -> Ints:
        """Return each node's domain index for the label `topology`, or 0 for a node without that label."""
        node_count = len(self.node_arrays.specs)
        if topology == "node":
            return np.arange(1, node_count + 1)
        if topology == "region":
            return self.node_arrays.nodes[k.REGION, :node_count] + 1
        return self._get_eligibility().get_label(topology).codes

    def exclude_gpu_models(self, model_indexes: list[int]) -> Ints:
        """Return 0 for each node whose GPU model is in `model_indexes`, else 1."""
        models = self.node_arrays.nodes[k.MODEL, : len(self.node_arrays.specs)]
        return np.isin(models, model_indexes, invert=True).astype(np.int64)

    def list_extended_resources(self, constraints: NodeConstraints) -> list[tuple[Ints, int]]:
        """Return each node's capacity and one replica's request, for each extended resource that is not a licence."""
        return [
            (self.get_resource_capacity(name), count)
            for name, count in constraints.resources
            if count and name not in self._licences
        ]

    def get_resource_capacity(self, name: str) -> Ints:
        if self._version != self.node_arrays.version:
            self._clear_caches()
        if name not in self._resources:
            self._resources[name] = np.array([spec.resources.get(name, 0) for spec in self.node_arrays.specs], np.int64)
        return self._resources[name]

    def find_colocated_nodes(self, nodes: Collection[int], topology: str) -> Bools:
        """Return a mask of `nodes` and of every node that shares a `topology` domain with one of them."""
        domains, indexes = self.get_domains(topology), list(nodes)
        is_colocated = np.isin(domains, domains[indexes]) & (domains > 0)
        is_colocated[indexes] = True
        return is_colocated

    def _get_eligibility(self) -> NodeEligibility:
        if self._version != self.node_arrays.version:
            self._clear_caches()
        return self._eligibility

    def _clear_caches(self) -> None:
        self._version, self._eligibility = self.node_arrays.version, NodeEligibility(self.node_arrays.specs)
        self._static_limits: dict[object, Ints] = {}
        self._resources: dict[str, Ints] = {}
