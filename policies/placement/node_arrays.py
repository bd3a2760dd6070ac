"""The pool's nodes as arrays, and each attempt's allocation on them."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
from msgspec import Struct

from policies.contract.decisions import Slot
from policies.contract.events import AffinityTerm, NodeUp
from policies.contract.values import convert_to_millis
from policies.placement import kernels as k
from policies.placement.kernels import Ints
from policies.placement.resource_request import NodeConstraints, ResourceRequest

NO_NODE = NodeUp(time=0, node="", cpu=0, memory=0)


class Allocation(Struct, frozen=True, gc=False):
    row: int  # of the first replica in the run table
    request: ResourceRequest
    slots: tuple[Slot, ...]


def get_allocatable(spec: NodeUp) -> tuple[int, int, int]:
    """Return the millicores, bytes and GPU thousandths of `spec` after subtracting `reserved`."""
    reserved = spec.reserved
    cpu = math.floor(spec.cpu * 1000 + 1e-6) - convert_to_millis(reserved.cpu)
    return cpu, spec.memory - reserved.memory, max(spec.gpu * k.MILLIS_PER_GPU - convert_to_millis(reserved.gpu), 0)


def round_up_seconds(time: float) -> int:
    return k.UNLIMITED if time == math.inf else math.ceil(time)


class NodeArrays:
    def __init__(self) -> None:
        self.specs: list[NodeUp] = []
        self.index: dict[str, int] = {}
        self.nodes: Ints = np.zeros((k.NODE_ROWS, 0), np.int64)
        self.scores = np.zeros((k.SCORE_ROWS, 0))
        self.devices: Ints = np.zeros((0, 1), np.int64)
        self.runs: Ints = np.zeros((1, k.RUN_COLUMNS), np.int64)
        self.freed_nodes: set[int] = set()  # those that gained capacity since the last dispatch
        self.are_all_freed = False
        self.version = 0  # incremented when a node's spec changes
        self.allocatable: Ints = np.zeros((3, 0), np.int64)  # CPU, memory and GPU per node
        self.largest_gpu_memory = 0
        self.capacity = [0, 0, 0]  # total over schedulable nodes
        self.region_indexes: dict[str, int] = {}
        self.model_indexes: dict[str | None, int] = {}  # model names are casefolded, here and below
        self.gpu_models: dict[str | None, None] = {}  # of nodes with GPUs
        self.allocations: dict[str, Allocation] = {}
        self.constrained_allocations: dict[str, Allocation] = {}  # of requests that are not `is_simple`
        self.resources_used: defaultdict[str, Counter[int]] = defaultdict(Counter)
        self.groups: dict[str, Counter[int]] = {}  # replicas on each node
        self.anti_affinity_nodes: dict[str, dict[str, Counter[int]]] = {}  # by excluded group and topology
        self.changed_tenants: set[str] = set()  # `isolation` values whose first attempt started or whose last one ended
        self._attempts_by_tenant: Counter[str] = Counter()
        self._free_indexes: list[int] = []

    def put_node(self, spec: NodeUp) -> int:
        """Add `spec` as an unschedulable node, or update a known node and keep its allocations. Return its index."""
        if (node := self.index.get(spec.node)) is None:
            node = self.index[spec.node] = self._free_indexes.pop() if self._free_indexes else self._append_node()
        was_schedulable = bool(self.nodes[k.SCHEDULABLE, node])
        self.set_schedulable(node, False)
        self._apply_spec(node, spec)
        self.set_schedulable(node, was_schedulable)
        return node

    def remove_node(self, name: str) -> None:
        node = self.index.pop(name)
        self.set_schedulable(node, False)
        self._apply_spec(node, NO_NODE)
        self._free_indexes.append(node)

    def set_schedulable(self, node: int, is_schedulable: bool) -> None:
        if change := is_schedulable - int(self.nodes[k.SCHEDULABLE, node]):
            self.nodes[k.SCHEDULABLE, node] = is_schedulable
            allocatable = get_allocatable(self.specs[node])
            self.capacity = [
                total + change * max(part, 0) for total, part in zip(self.capacity, allocatable, strict=True)
            ]
            self.mark_freed(node)  # also when unschedulable, which invalidates reservations on it

    def mark_freed(self, nodes: int | Ints) -> None:
        self.freed_nodes.update(nodes.tolist() if isinstance(nodes, np.ndarray) else (nodes,))

    def pop_freed_nodes(self) -> set[int] | None:
        """Return the nodes that gained capacity since the previous call, or None if all may have."""
        nodes = None if self.are_all_freed else self.freed_nodes
        self.freed_nodes, self.are_all_freed = set(), False
        return nodes

    def set_bias(self, node: int, bias: float) -> None:
        """Set the cost that is added to every placement on `node`."""
        if self.scores[k.BIAS, node] != bias:
            self.scores[k.BIAS, node], self.scores[k.BLOCK_COST, node // k.BLOCK_SIZE] = bias, np.nan

    def pop_changed_tenants(self) -> dict[str, bool]:
        """Return whether each of `changed_tenants` has a live attempt, and clear them."""
        tenants, self.changed_tenants = sorted(self.changed_tenants), set()
        return {tenant: tenant in self._attempts_by_tenant for tenant in tenants}

    def sum_free_capacity(self) -> Ints:
        """Return the free CPU, memory and GPU over all schedulable nodes."""
        totals: Ints = np.maximum(self.nodes[k.FREE_CPU : k.FREE_GPU + 1], 0) @ self.nodes[k.SCHEDULABLE]
        return totals

    def reserve_rows(self, replicas: int) -> None:
        """Grow the run table to have `replicas` unused rows. Kernels cannot resize it."""
        size, row = len(self.runs), self.runs.item(0, k.RUN_NEXT)
        for _ in range(replicas - 1):  # trial placements use rows too, so only the free list gives the unused ones
            row = row and self.runs.item(row, k.RUN_NEXT)
        if not row:
            added = np.full((size + replicas, k.RUN_COLUMNS), -1, np.int64)
            added[:, k.RUN_NEXT] = np.arange(size + 1, size + len(added) + 1)
            added[-1, k.RUN_NEXT], self.runs[0, k.RUN_NEXT] = self.runs[0, k.RUN_NEXT], size
            self.runs = np.concatenate([self.runs, added])

    def restore_allocation(self, job_id: str, request: ResourceRequest, slots: tuple[Slot, ...], end: float) -> None:
        self.reserve_rows(len(slots))
        row, end_seconds = 0, round_up_seconds(end)
        for slot in slots:
            node, device_mask = self.index[slot.node], sum(1 << device for device in slot.gpus)
            self._grow_device_table(device_mask.bit_length())
            row = k.allocate_replica(
                self.nodes, self.scores, self.devices, self.runs, request.vector, node, device_mask, end_seconds, row
            )
        self.record_allocation(job_id, Allocation(row, request, slots))

    def record_allocation(self, job_id: str, allocation: Allocation) -> None:
        self.allocations[job_id] = allocation
        if tenant := allocation.request.constraints.isolation:
            self._count_tenant_attempt(tenant, 1)
        if not allocation.request.is_simple:
            self.constrained_allocations[job_id] = allocation
            self._update_constraint_counts(allocation, 1)

    def release_allocation(self, job_id: str) -> None:
        allocation = self.allocations.pop(job_id)
        k.release_attempt(self.nodes, self.scores, self.devices, self.runs, allocation.row)
        for slot in allocation.slots:
            self.freed_nodes.add(self.index[slot.node])
        if tenant := allocation.request.constraints.isolation:
            self._count_tenant_attempt(tenant, -1)
        if not allocation.request.is_simple:
            del self.constrained_allocations[job_id]
            self._update_constraint_counts(allocation, -1)
            if allocation.request.constraints.group or allocation.request.constraints.anti_affinity:
                self.are_all_freed = True  # it may have blocked a whole domain

    def charge_allocation(self, job_id: str, sign: int) -> None:
        """Temporarily free (`sign` -1) or reapply (1) the allocation of `job_id`, for a trial placement."""
        allocation = self.allocations[job_id]
        k.charge_attempt(self.nodes, self.scores, self.devices, self.runs, allocation.row, sign)
        if not allocation.request.is_simple:
            self._update_constraint_counts(allocation, sign)

    @contextmanager
    def exclude_allocations(self, job_ids: Iterable[str]) -> Iterator[None]:
        """Free the allocations of `job_ids` for the duration of the context."""
        job_ids, tenants = list(job_ids), self.nodes[k.TENANT].copy()
        for job_id in job_ids:
            self.charge_allocation(job_id, -1)
        try:
            yield
        finally:
            for job_id in job_ids:
                self.charge_allocation(job_id, 1)
            self.nodes[k.TENANT] = tenants

    def _count_tenant_attempt(self, tenant: str, sign: int) -> None:
        self._attempts_by_tenant[tenant] += sign
        if self._attempts_by_tenant[tenant] == (sign > 0):
            self.changed_tenants.add(tenant)
            if sign < 0:
                del self._attempts_by_tenant[tenant]

    def _update_constraint_counts(self, allocation: Allocation, sign: int) -> None:
        constraints: NodeConstraints = allocation.request.constraints
        for slot in allocation.slots:
            node = self.index[slot.node]
            for name, count in constraints.resources:
                self.resources_used[name][node] += sign * count
            if constraints.group:
                _update_count(self.groups, constraints.group, node, sign)
            if isinstance(term := constraints.anti_affinity, AffinityTerm):
                _update_count(self.anti_affinity_nodes.setdefault(term.group, {}), term.topology, node, sign)
                if not self.anti_affinity_nodes[term.group]:
                    del self.anti_affinity_nodes[term.group]

    def _append_node(self) -> int:
        node = len(self.specs)
        self.specs.append(NO_NODE)
        if node == len(self.devices):
            added_count = max(node // 4, 16)
            self.nodes = np.pad(self.nodes, ((0, 0), (0, added_count)))
            self.nodes[k.BRONZE_LIMIT :, node:] = k.UNLIMITED
            self.scores = np.pad(self.scores, ((0, 0), (0, added_count)))
            self.devices = np.pad(self.devices, ((0, added_count), (0, 0)))
            self.allocatable = np.pad(self.allocatable, ((0, 0), (0, added_count)))
        return node

    def _grow_device_table(self, gpu_count: int) -> None:
        if gpu_count > self.devices.shape[1]:
            self.devices = np.pad(self.devices, ((0, 0), (0, gpu_count - self.devices.shape[1])))

    def _apply_spec(self, node: int, spec: NodeUp) -> None:
        before, after = get_allocatable(self.specs[node]), get_allocatable(spec)
        self._grow_device_table(spec.gpu)
        column = self.nodes[:, node]
        column[k.FREE_CPU] += after[0] - before[0]
        column[k.FREE_MEMORY] += after[1] - before[1]
        if before[2] != after[2]:
            starts = k.MILLIS_PER_GPU * np.arange(self.devices.shape[1])
            change = (after[2] - starts).clip(0, k.MILLIS_PER_GPU) - (before[2] - starts).clip(0, k.MILLIS_PER_GPU)
            self.devices[node] += change << k.SHARE_BITS
        column[k.REGION] = self.region_indexes.setdefault(spec.region, len(self.region_indexes))
        gpu_model = spec.gpu_model and spec.gpu_model.casefold()
        column[k.MODEL] = self.model_indexes.setdefault(gpu_model, len(self.model_indexes))
        column[k.CPU] = convert_to_millis(spec.cpu)
        column[k.GPUS] = spec.gpu
        column[k.GPU_MEMORY] = spec.gpu_memory or 0
        k.refresh_gpu_totals(self.nodes, self.devices, node)
        self.scores[k.WASTE, node] = self.scores[k.BLOCK_COST, node // k.BLOCK_SIZE] = np.nan
        self.specs[node], self.allocatable[:, node] = spec, after
        self.largest_gpu_memory = max(self.largest_gpu_memory, spec.gpu_memory or 0)
        if spec.gpu:
            self.gpu_models[gpu_model] = None
        self.version += 1


def _update_count(table: dict[str, Counter[int]], key: str, node: int, change: int) -> None:
    counts = table.setdefault(key, Counter())
    counts[node] += change
    if not counts[node]:
        del counts[node]
    if not counts:
        del table[key]
