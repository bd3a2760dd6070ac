"""An indexed cache of one cluster's nodes and pods, with change tracking."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Generic, TypeVar

from streams.executors.kubernetes.constraints import may_select_pod
from streams.executors.kubernetes.dra import ANY_NODE, DraInventory
from streams.executors.kubernetes.objects import NodeObject, PodObject
from streams.executors.kubernetes.pods import Pod, PodAssignment, SchedulingUnit
from streams.executors.kubernetes.resources import ResourceList, parse_quantities

K = TypeVar("K", bound=Hashable)


class PodIndex(Generic[K]):
    def __init__(self) -> None:
        self._pods: dict[K, dict[str, Pod]] = {}
        self._changed_keys: set[K] = set()

    def __getitem__(self, key: K) -> list[Pod]:
        return list(self._pods.get(key, {}).values())

    def __iter__(self) -> Iterator[K]:
        return iter(list(self._pods))

    def update_entry(self, key: K, pod: Pod, is_present: bool) -> None:
        self._changed_keys.add(key)
        if is_present:
            self._pods.setdefault(key, {})[pod.uid] = pod
        else:
            del self._pods[key][pod.uid]
            if not self._pods[key]:
                del self._pods[key]

    def pop_changed_keys(self) -> set[K]:
        changed, self._changed_keys = self._changed_keys, set()
        return changed


class ClusterCache:
    def __init__(self) -> None:
        self.nodes: dict[str, NodeObject] = {}
        self.pods: dict[str, Pod] = {}
        self.pods_by_node = PodIndex[str]()  # non-terminal pods, by actual node or else assigned node
        self.pods_by_assigned_node = PodIndex[str]()  # non-terminal pods, by assigned node
        self.pods_by_job = PodIndex[str]()
        self.pods_by_unit = PodIndex[SchedulingUnit]()  # blocked pods and gang members
        self.changed_nodes: set[str] = set()
        self.status_changes: list[tuple[Pod, bool]] = []  # each updated assigned pod, and whether it was deleted
        self.dra = DraInventory(self._mark_devices_changed)
        self._device_plugin_resources: set[str] | None = None  # of all nodes; a cache
        self._anti_affinity_pods: dict[str, Pod] = {}
        self._assumed_assignments: dict[str, PodAssignment | None] = {}  # written, but possibly not yet in the watch

    def replace_nodes(self, nodes: Iterable[NodeObject]) -> None:
        listed = {node.metadata.name: node for node in nodes}
        for name in self.nodes.keys() - listed.keys():
            self.update_node(self.nodes[name], deleted=True)
        for node in listed.values():
            self.update_node(node, deleted=False)

    def update_node(self, node: NodeObject, deleted: bool) -> None:
        name = node.metadata.name
        node.metadata.resource_version = ""  # so that a kubelet heartbeat does not count as a change
        if deleted or self.nodes.get(name) != node:
            self.changed_nodes.add(name)
            self._device_plugin_resources = None
        self.nodes[name] = node
        if deleted:
            del self.nodes[name]

    def replace_pods(self, pods: Iterable[PodObject]) -> None:
        listed = {pod.metadata.uid: pod for pod in pods}
        for uid in self.pods.keys() - listed.keys():
            self._store_pod(self.pods[uid], deleted=True)
        for pod in listed.values():
            self.update_pod(pod, deleted=False)

    def update_pod(self, pod: PodObject, deleted: bool) -> None:
        self._store_pod(Pod(pod), deleted)

    def set_assignment(self, pod: Pod, assignment: PodAssignment | None) -> None:
        """Set the `assignment` of `pod` before the watch reports it.

        If `assignment` is None, `pod` becomes unmanaged.
        """
        if (current_pod := self.pods.get(pod.uid)) is not None:
            self._assumed_assignments[pod.uid] = assignment
            self._store_pod(current_pod, deleted=False)
        elif assignment is not None:  # the pod was deleted during the bind request
            pod.assignment = assignment
            self.status_changes.append((pod, True))

    def get_used_resources(self, node: str) -> ResourceList:
        return sum_resources(pod.requests for pod in self.pods_by_node[node])

    def get_free_resources(self, node: str) -> ResourceList:
        """Return the unrequested resources of `node`, without DRA devices, which only kube-scheduler allocates."""
        return parse_quantities(self.nodes[node].status.allocatable) - self.get_used_resources(node)

    def get_unbindable_reason(self, pod: Pod) -> str | None:
        """Return the reason that Lowtide cannot bind `pod` to any node, or None if it can."""
        if constraint := pod.unsupported_constraint:
            return f"it has {constraint}"
        if pod.uses_lowtide_scheduler and (names := pod.requests.keys() & self.dra.class_by_resource.keys()):
            if self._device_plugin_resources is None:
                allocatable = (+parse_quantities(node.status.allocatable) for node in self.nodes.values())
                self._device_plugin_resources = set(sum_resources(allocatable))
            if dra_only := names - self._device_plugin_resources:
                return f"it needs a DRA allocation for {min(dra_only)}"
        for other in self._anti_affinity_pods.values():
            terms = other.spec.affinity.pod_anti_affinity
            if terms and any(may_select_pod(term, other.metadata.namespace, pod.metadata) for term in terms.required):
                return "another pod's required anti-affinity selects it"
        return None

    def _mark_devices_changed(self, node: str) -> None:
        self.changed_nodes.update(self.nodes if node == ANY_NODE else [node])

    def _store_pod(self, pod: Pod, deleted: bool) -> None:
        if (previous_pod := self.pods.pop(pod.uid, None)) is not None:
            self._update_indexes(previous_pod, is_present=False)
        if pod.uid in self._assumed_assignments:
            pod.assignment, pod.is_released = self._assumed_assignments[pod.uid], True
        if pod.assignment and (deleted or pod.status.phase != "Pending"):
            self.status_changes.append((pod, deleted))
        if deleted:
            self._assumed_assignments.pop(pod.uid, None)
        else:
            self.pods[pod.uid] = pod
            self._update_indexes(pod, is_present=True)

    def _update_indexes(self, pod: Pod, is_present: bool) -> None:
        if pod.assignment:
            self.pods_by_job.update_entry(pod.assignment.job, pod, is_present)
        if pod.is_terminal:
            return
        if pod.is_blocked or pod.unit.is_gang:
            self.pods_by_unit.update_entry(pod.unit, pod, is_present)
        if pod.assignment:
            self.pods_by_assigned_node.update_entry(pod.assignment.node, pod, is_present)
        if node := pod.node or (pod.assignment and pod.assignment.node):
            self.pods_by_node.update_entry(node, pod, is_present)
            if not is_present:
                self._anti_affinity_pods.pop(pod.uid, None)
            elif (terms := pod.spec.affinity.pod_anti_affinity) and terms.required:
                self._anti_affinity_pods[pod.uid] = pod


def sum_resources(resource_lists: Iterable[Mapping[str, int]]) -> ResourceList:
    total: dict[str, int] = {}
    for resources in resource_lists:
        for name, amount in resources.items():
            total[name] = total.get(name, 0) + amount
    return Counter(total)
