"""Extended resources that Dynamic Resource Allocation (DRA) serves in place of a device plugin (KEP 5004)."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from streams.executors.kubernetes.constraints import matches_node_selector
from streams.executors.kubernetes.dra_objects import (
    DeviceClass,
    DraDevice,
    NodeSelection,
    ResourceClaim,
    ResourceSlice,
    ResourceSliceSpec,
    build_cel_context,
    matches_class,
)
from streams.executors.kubernetes.objects import NodeObject
from streams.executors.kubernetes.resources import GPU_RESOURCE, ResourceList, parse_quantities

IMPLICIT_RESOURCE_PREFIX = "deviceclass.resource.kubernetes.io/"
ANY_NODE = ""  # the `nodeName` of a slice that is not local to one node

DeviceId = tuple[str, str, str]  # driver, pool and device


class NodeDevices(NamedTuple):
    """A node's total and allocated DRA device counts, by extended resource name."""

    total: ResourceList
    allocated: ResourceList
    gpu_model: str | None


class DraInventory:
    """Tracks DRA devices. Calls `on_change` with the name of each node whose devices change, or with ANY_NODE."""

    def __init__(self, on_change: Callable[[str], None]) -> None:
        self._on_change = on_change
        self._classes: dict[str, DeviceClass] = {}
        self.class_by_resource: dict[str, DeviceClass] = {}
        self._slices = defaultdict[str, dict[str, ResourceSlice]](dict)  # by node, then by name
        self._resource_names: dict[str, list[list[str]]] = {}  # by slice, for each device: a cache of CEL results
        self._node_by_pool: dict[tuple[str, str], str] = {}
        self._claims: dict[str, list[DeviceId]] = {}  # by uid
        self._claim_counts = Counter[DeviceId]()

    def replace_classes(self, classes: Iterable[DeviceClass]) -> None:
        listed = {device_class.metadata.name: device_class for device_class in classes}
        if listed == self._classes:
            return
        self._classes = listed
        self.class_by_resource = {IMPLICIT_RESOURCE_PREFIX + name: value for name, value in self._classes.items()}
        # Of the classes with one `extendedResourceName`, Kubernetes uses the newest, and then the first by name.
        by_name = [self._classes[name] for name in sorted(self._classes, reverse=True)]
        for device_class in sorted(by_name, key=lambda value: value.metadata.creation_timestamp or ""):
            if device_class.spec.extended_resource_name:
                self.class_by_resource[device_class.spec.extended_resource_name] = device_class
        self._resource_names.clear()
        self._on_change(ANY_NODE)

    def update_class(self, changed: DeviceClass, deleted: bool) -> None:
        others = [value for name, value in self._classes.items() if name != changed.metadata.name]
        self.replace_classes(others if deleted else [*others, changed])

    def replace_slices(self, slices: Iterable[ResourceSlice]) -> None:
        for stale in [value for node_slices in self._slices.values() for value in node_slices.values()]:
            self.update_slice(stale, deleted=True)
        for resource_slice in slices:
            self.update_slice(resource_slice, deleted=False)

    def update_slice(self, changed: ResourceSlice, deleted: bool) -> None:
        name, spec = changed.metadata.name, changed.spec
        node_slices = self._slices[spec.node_name]
        node_slices[name] = changed
        self._node_by_pool[spec.pool_id] = spec.node_name
        self._resource_names.pop(name, None)
        if deleted:
            del node_slices[name]
            if all(other.spec.pool_id != spec.pool_id for other in node_slices.values()):
                del self._node_by_pool[spec.pool_id]
            if not node_slices:
                del self._slices[spec.node_name]
        self._on_change(spec.node_name)

    def replace_claims(self, claims: Iterable[ResourceClaim]) -> None:
        for uid in list(self._claims):
            self._set_allocation(uid, [])
        for claim in claims:
            self.update_claim(claim, deleted=False)

    def update_claim(self, claim: ResourceClaim, deleted: bool) -> None:
        results = () if deleted else claim.status.allocation.devices.results
        device_ids = [(result.driver, result.pool, result.device) for result in results if not result.admin_access]
        self._set_allocation(claim.metadata.uid, device_ids)

    def count_devices(self, node: NodeObject) -> NodeDevices:
        """Return the DRA device counts of `node`, without resources that its device plugin advertises.

        kube-scheduler prefers the device plugin for those.
        """
        total, allocated, gpu_models = ResourceList(), ResourceList(), set[str]()
        for spec, device, resource_names in self._list_devices(node):
            is_allocated = (*spec.pool_id, device.name) in self._claim_counts
            if is_allocated or all(taint.effect not in ("NoSchedule", "NoExecute") for taint in device.taints):
                total.update(resource_names)
                allocated.update(resource_names if is_allocated else ())
                if GPU_RESOURCE in resource_names:  # with dashes, as in the label `nvidia.com/gpu.product`
                    gpu_models.add(device.attributes.get("productName", {}).get("string", "").replace(" ", "-"))
        for name in +parse_quantities(node.status.allocatable) if total else ():
            del total[name], allocated[name]
        return NodeDevices(total, allocated, (gpu_models.pop() or None) if len(gpu_models) == 1 else None)

    def _list_devices(self, node: NodeObject) -> Iterator[tuple[ResourceSliceSpec, DraDevice, list[str]]]:
        """Yield (slice spec, device, resource names) for each device usable on `node` in a pool's latest generation."""
        slices = [value for name in (node.metadata.name, ANY_NODE) for value in self._slices.get(name, {}).values()]
        latest_generations = {
            value.spec.pool_id: value.spec.pool.generation
            for value in sorted(slices, key=lambda value: value.spec.pool.generation)
        }
        for resource_slice in slices:
            spec = resource_slice.spec
            if spec.pool.generation == latest_generations[spec.pool_id]:
                is_slice_reachable = _is_reachable(spec, node)
                for device, names in zip(spec.devices or (), self._match_classes(resource_slice), strict=True):
                    if is_slice_reachable or _is_reachable(device, node):
                        yield spec, device, names

    def _match_classes(self, resource_slice: ResourceSlice) -> list[list[str]]:
        slice_name, spec = resource_slice.metadata.name, resource_slice.spec
        if slice_name not in self._resource_names:
            contexts = (build_cel_context(spec.driver, device) for device in spec.devices or ())
            self._resource_names[slice_name] = [
                [name for name, value in self.class_by_resource.items() if matches_class(value, context)]
                for context in contexts
            ]
        return self._resource_names[slice_name]

    def _set_allocation(self, claim_uid: str, device_ids: list[DeviceId]) -> None:
        previous_ids = self._claims.pop(claim_uid, [])
        if device_ids:
            self._claims[claim_uid] = device_ids
        self._claim_counts.update(device_ids)
        self._claim_counts.subtract(previous_ids)
        for device_id in set(previous_ids) ^ set(device_ids):
            if not self._claim_counts[device_id]:
                del self._claim_counts[device_id]
            if (node_name := self._node_by_pool.get(device_id[:2])) is not None:
                self._on_change(node_name)


def _is_reachable(selection: NodeSelection, node: NodeObject) -> bool:
    if selection.node_selector is not None:
        return matches_node_selector(selection.node_selector, node.metadata)
    return selection.all_nodes or selection.node_name == node.metadata.name
