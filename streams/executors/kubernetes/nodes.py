"""Converts Kubernetes nodes to `node.*` events."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import structs

from policies.contract.convert import convert_value
from policies.contract.events import MAX_GPUS_PER_NODE, MAX_RESOURCE_AMOUNT, NodeDown, NodeEvent, NodeUp, RunningAttempt
from streams.executors.kubernetes.cluster import ClusterCache, sum_resources
from streams.executors.kubernetes.constraints import PodNodeConstraints
from streams.executors.kubernetes.naming import CONSTRAINT_LABEL_PREFIX, ClusterMapping, to_contract_resources
from streams.executors.kubernetes.objects import NodeObject
from streams.executors.kubernetes.pods import KEY_PREFIX, PodAssignment
from streams.executors.kubernetes.resources import ResourceList, parse_quantities

log = logging.getLogger(__name__)

# A job's `selector` can only ask for equal labels. So each distinct set of selectors, affinities and tolerations
# among the waiting pods becomes one label, on only the nodes that satisfy it.
ConstraintSets = Mapping[str, frozenset[PodNodeConstraints]]
TOPOLOGY_LABELS = {"zone": "topology.kubernetes.io/zone", "rack": f"{KEY_PREFIX}rack"}
NODE_FIELDS = ("watts_idle", "watts_max", "price_per_hour")


class NodeReporter:
    def __init__(self, cluster: ClusterCache, mapping: ClusterMapping, reports_allocations: bool = True) -> None:
        """If `reports_allocations`, heartbeats include each attempt's resources, for a pool restored from a backup."""
        self._cluster, self._mapping, self._reports_allocations = cluster, mapping, reports_allocations
        self._reported_specs: dict[str, NodeUp] = {}
        self._reserved_resources: dict[str, ResourceList] = {}  # as reported; only of nodes without claimed devices
        self._constraint_sets: ConstraintSets = {}
        self._match_cache: dict[str, dict[str, bool]] = {}

    def collect_events(
        self, now: float, constraint_sets: ConstraintSets, unbound_attempts: Mapping[str, list[RunningAttempt]] | None
    ) -> list[NodeEvent]:
        """Return events for changed nodes, or a heartbeat for every node if `unbound_attempts` is not None."""
        cluster = self._cluster
        pod_nodes = cluster.pods_by_node.pop_changed_keys() | cluster.pods_by_assigned_node.pop_changed_keys()
        names = cluster.changed_nodes | set(filter(self._may_reservation_differ, pod_nodes))
        for name in cluster.changed_nodes:
            self._match_cache.pop(name, None)
        cluster.changed_nodes = set()
        if unbound_attempts is not None or constraint_sets.keys() - self._constraint_sets.keys():
            names |= cluster.nodes.keys()
        self._constraint_sets = dict(constraint_sets)
        return [event for name in sorted(names) for event in self._build_node_events(now, name, unbound_attempts)]

    def _may_reservation_differ(self, name: str) -> bool:
        """Return False if the change in the pods of node `name` was only in resources that the scheduler assigned."""
        return self._reserved_resources.get(name) != self._get_reserved_resources(name)

    def _build_node_events(
        self, now: float, name: str, unbound_attempts: Mapping[str, list[RunningAttempt]] | None
    ) -> Iterable[NodeEvent]:
        node, pool_node_name = self._cluster.nodes.get(name), self._mapping.to_pool_node_name(name)
        self._reserved_resources.pop(name, None)
        spec = self._describe_node(node) if node else None
        if node is None or spec is None:
            if self._reported_specs.pop(name, None):
                yield NodeDown(time=now, node=pool_node_name)
            return
        if unbound_attempts is not None:
            assignments = filter(None, (pod.assignment for pod in self._cluster.pods_by_assigned_node[name]))
            attempts = [self._describe_attempt(assignment, spec) for assignment in assignments]
            yield structs.replace(spec, time=now, running=(*attempts, *unbound_attempts.get(pool_node_name, ())))
        elif spec != self._reported_specs.get(name):
            yield structs.replace(spec, time=now)
        self._reported_specs[name] = spec

    def _describe_attempt(self, assignment: PodAssignment, node: NodeUp) -> RunningAttempt:
        """Return the heartbeat entry for `assignment`, capped at the capacity of `node` since users can edit it."""
        attempt = RunningAttempt(job=assignment.job, attempt=assignment.attempt, replica=assignment.replica)
        if not self._reports_allocations:
            return attempt
        requested = to_contract_resources(ResourceList(assignment.requests), round_up=True)
        sizes = {name: min(requested[name], getattr(node, name)) for name in ("cpu", "memory", "gpu")}
        return structs.replace(attempt, replicas=assignment.replicas, gpus=assignment.gpus, **sizes)

    def _describe_node(self, node: NodeObject) -> NodeUp | None:
        metadata, devices = node.metadata, self._cluster.dra.count_devices(node)
        allocatable = parse_quantities(node.status.allocatable) + devices.total
        reserved = self._get_reserved_resources(metadata.name)
        if devices.allocated:  # kube-scheduler also makes a claim for each pod's extended resources: count those once
            bound_pods = (pod for pod in self._cluster.pods_by_node[metadata.name] if pod.node)
            reserved += devices.allocated - sum_resources(pod.requests for pod in bound_pods)
        else:
            self._reserved_resources[metadata.name] = reserved.copy()
        reserved &= allocatable
        capacity = to_contract_resources(allocatable, round_up=False)
        reserved_fields = to_contract_resources(reserved, round_up=True)
        unreserved = to_contract_resources(allocatable - reserved, round_up=False)
        gpu_count = min(capacity["gpu"], MAX_GPUS_PER_NODE)
        fields: dict[str, Any] = capacity | {
            "time": 0,
            "node": self._mapping.to_pool_node_name(metadata.name),
            "region": self._mapping.get_region(node),
            "gpu": gpu_count,
            "gpu_model": metadata.labels.get("nvidia.com/gpu.product") or devices.gpu_model,
            "labels": self._build_labels(node),
            "selector_prefix": CONSTRAINT_LABEL_PREFIX,
            "schedulable": not node.spec.unschedulable,
            "spot": metadata.labels.get(f"{KEY_PREFIX}spot") == "true",
            "reserved": {
                "cpu": reserved_fields["cpu"],
                "memory": reserved_fields["memory"],
                "gpu": min(reserved_fields["gpu"], gpu_count),
            },
            "resources": {name: min(amount, MAX_RESOURCE_AMOUNT) for name, amount in unreserved["resources"].items()},
        }
        try:
            for field in NODE_FIELDS:
                if text := metadata.annotations.get(KEY_PREFIX + field.replace("_", "-")):
                    fields[field] = float(text)
            return convert_value(fields, NodeUp)
        except ValueError as error:
            log.warning("Node %s is invalid, so check its %s annotations: %s", metadata.name, KEY_PREFIX, error)
            return self._reported_specs.get(metadata.name)  # an invalid annotation must not fail the node's jobs

    def _get_reserved_resources(self, node: str) -> ResourceList:
        """Return the resources requested on `node` beyond those that the scheduler has assigned."""
        if not self._mapping.binds_pods:
            # kube-scheduler selects the node, so a released pod is counted only on its assigned node.
            return sum_resources(pod.requests for pod in self._cluster.pods_by_node[node] if not pod.assignment)
        assigned_pods = self._cluster.pods_by_assigned_node[node]
        assigned = sum_resources(pod.assignment.requests for pod in assigned_pods if pod.assignment)
        return self._cluster.get_used_resources(node) - assigned

    def _build_labels(self, node: NodeObject) -> dict[str, str]:
        cached = self._match_cache.get(node.metadata.name, {})
        self._match_cache[node.metadata.name] = matches = {
            label: cached[label]
            if label in cached
            else all(constraints.allows_node(node) for constraints in constraint_set)
            for label, constraint_set in self._constraint_sets.items()
        }
        labels = node.metadata.labels
        topology = {pool_key: labels[node_key] for pool_key, node_key in TOPOLOGY_LABELS.items() if node_key in labels}
        constraint_labels = {label: "yes" for label, is_match in matches.items() if is_match}
        return topology | {"cluster": self._mapping.cluster} | constraint_labels
