"""Executes `place` by binding a pod or removing its gate. The API server validates no binding, so this module does."""

import asyncio
import operator
from collections import defaultdict
from functools import reduce
from typing import NamedTuple

from policies.contract.decisions import Place
from streams.executors.kubernetes import actions
from streams.executors.kubernetes.api import KubernetesClient
from streams.executors.kubernetes.cluster import ClusterCache
from streams.executors.kubernetes.naming import ClusterMapping
from streams.executors.kubernetes.objects import NodeObject
from streams.executors.kubernetes.pods import Pod, PodAssignment
from streams.executors.kubernetes.regions import build_region_selector, get_allowed_regions
from streams.executors.kubernetes.resources import ResourceList


class StalePlacementError(Exception):
    """The cluster has changed since the scheduler made the placement."""


class BindOperation(NamedTuple):
    pod: Pod
    assignment: PodAssignment
    selector: dict[str, str]  # added to a gated pod


def get_placed_pod_uids(place: Place) -> list[str]:
    """Return the pod uid of each replica of `place`, or an empty list if its payload lists no pods."""
    uids = place.payload.get("pods") if isinstance(place.payload, dict) else None
    is_valid = isinstance(uids, list) and len(uids) == len(place.slots) and all(type(uid) is str for uid in uids)
    return uids if is_valid and uids else []


class PodBinder:
    """Binds pods for one reconciliation pass, and tracks the capacity that the pass has reserved."""

    def __init__(self, api: KubernetesClient, cluster: ClusterCache, mapping: ClusterMapping) -> None:
        self._api, self._cluster, self._mapping = api, cluster, mapping
        self._free_resources: dict[str, ResourceList] = {}

    def validate_placement(self, place: Place) -> list[BindOperation]:
        """Return the remaining operations for all replicas of `place`. Raises StalePlacementError if any is invalid."""
        pods = [pod for uid in get_placed_pod_uids(place) if (pod := self._cluster.pods.get(uid))]
        if len(pods) != len(place.slots):
            raise StalePlacementError("a pod of the job was deleted")
        requests = dict(reduce(operator.or_, (pod.requests for pod in pods)))
        operations, requests_by_node = [], defaultdict[str, ResourceList](ResourceList)
        for replica, (pod, slot) in enumerate(zip(pods, place.slots, strict=True)):
            if pod.assignment and (pod.assignment.job, pod.assignment.attempt) == (place.job, place.attempt):
                continue
            if not pod.is_schedulable:
                raise StalePlacementError("a pod of the job is no longer pending")
            name = self._mapping.to_cluster_node_name(slot.node) or ""
            if (node := self._cluster.nodes.get(name)) is None or not pod.constraints.allows_node(node):
                raise StalePlacementError(f"node {slot.node} was deleted or no longer satisfies the pod's constraints")
            if (regions := get_allowed_regions(pod)) and self._mapping.get_region(node) not in regions:
                raise StalePlacementError(f"node {slot.node} is not in a region that the pod may run in")
            if pod.uses_lowtide_scheduler:
                requests_by_node[name] += pod.requests
                self._check_capacity(pod, name, requests_by_node[name])
            is_bound = pod.uses_lowtide_scheduler
            assignment = PodAssignment(
                pod.uid, place.job, place.attempt, replica, len(pods), name, requests, is_bound, gpus=slot.gpus
            )
            operations.append(BindOperation(pod, assignment, {} if is_bound else self._get_region_selector(pod, node)))
        for name, node_requests in requests_by_node.items():
            self._free_resources[name] -= node_requests
        return operations

    async def execute_operations(self, operations: list[BindOperation]) -> None:
        """Run `operations` concurrently. Raises the first KubernetesApiError after all requests have completed."""
        requests = (self._execute_operation(*operation) for operation in operations)
        for result in await asyncio.gather(*requests, return_exceptions=True):
            if result is not None:
                raise result

    def _check_capacity(self, pod: Pod, node: str, node_requests: ResourceList) -> None:
        if reason := self._cluster.get_unbindable_reason(pod):
            raise StalePlacementError(reason)
        if node not in self._free_resources:
            self._free_resources[node] = self._cluster.get_free_resources(node)
        if shortfall := node_requests - self._free_resources[node]:
            raise StalePlacementError(f"node {node} has insufficient {min(shortfall)}")

    def _get_region_selector(self, pod: Pod, node: NodeObject) -> dict[str, str]:
        """Return the node selector that restricts `pod` to the region of `node`.

        It is empty for a pod with an unsupported constraint and no region annotation, since a volume or pod affinity
        may require another region.
        """
        if self._cluster.get_unbindable_reason(pod) and not get_allowed_regions(pod):
            return {}
        return build_region_selector(node)

    async def _execute_operation(self, pod: Pod, assignment: PodAssignment, selector: dict[str, str]) -> None:
        if assignment.is_bound:
            await actions.bind_pod(self._api, pod, assignment.node, assignment)
        else:
            await actions.remove_gate(self._api, pod, selector, assignment)
        self._cluster.set_assignment(pod, assignment)
