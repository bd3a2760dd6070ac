"""Jobs that are ready to start and wait only for capacity.

Jobs that differ only in runtime and age form an equivalence class, and only the head of each class is considered. A
class that did not fit stays blocked until one of its nodes gains capacity, so the work in a round is proportional to
the changes, not to the queue length.
"""

import heapq
import math
import struct
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

import numpy as np
from msgspec import Struct

from policies.placement.kernels import Floats, Ints
from policies.placement.resource_request import NodeConstraints, ResourceRequest
from policies.queueing import class_index as index
from policies.queueing.class_index import BLOCKED, READY, RESERVATION_TRIED, SKIPPED
from policies.queueing.order import URGENCY_COUNT, URGENT, QueueRank, get_expected_remaining_runtime
from policies.queueing.queues import Amounts, FairShareQueue, QueueTree
from policies.state.records import Job

ROW_FORMAT = struct.Struct(f"{index.OWN + index.NEGATED_VERSION + 1 - index.TREE}d")
ROW_BYTES, ROW_OFFSET = 8 * index.COLUMN_COUNT, 8 * index.TREE
MAX_NARROW_NODES = 32  # a static key with at most this many eligible nodes is unblocked through an index by node
MAX_UNUSED_INDEXES = 1_000
IDLE_TENANT = ""  # replaces the `isolation` of tenants that run nothing, since these all need an empty node
MAX_IDLE_TENANT_CLASSES = 16


class PendingEntry(Struct, frozen=True, order=True):
    key: float
    sequence: int
    runtime: float
    job: Job
    equivalence_class: "EquivalenceClass"


class EquivalenceClass(Struct, eq=False):
    identity: tuple[object, ...]
    request: ResourceRequest
    queue: FairShareQueue
    amounts: Amounts
    rank: QueueRank  # of its first job; only `key` differs between its jobs
    admission: tuple[object, ...] = ()  # what power limits and budgets read, apart from the request and the runtime
    row: int = 0  # in the class table; 0 if the class is not in it
    job_count: int = 0
    entries: list[PendingEntry] = []  # a heap with lazy deletion; the first entry is always live

    @property
    def level(self) -> int:
        return self.rank.level


def has_precedence(entry: PendingEntry, holder: PendingEntry) -> bool:
    """Return whether `entry` overrides the pinned reservation of `holder`: by tier, urgency or priority, not size."""

    def get_sort_key(candidate: PendingEntry) -> tuple[int, bool, float]:
        tier, urgency = divmod(candidate.equivalence_class.level, URGENCY_COUNT)
        return (
            tier,
            urgency != URGENT,
            candidate.key if urgency == URGENT else -candidate.equivalence_class.rank.priority,
        )

    return get_sort_key(entry) < get_sort_key(holder)


class PendingJobs:
    def __init__(self, queues: QueueTree, uses_fair_share: bool) -> None:
        self._queues, self._uses_fair_share = queues, uses_fair_share
        self.entries: dict[str, PendingEntry] = {}
        self._classes: dict[tuple[object, ...], EquivalenceClass] = {}  # by identity
        self._classes_by_tenant = defaultdict[str, dict[EquivalenceClass, None]](dict)
        self._active_tenants: set[str] = set()
        self._skipped = defaultdict[FairShareQueue | None, list[PendingEntry]](list)  # by limit scope
        self._expired_versions: Floats = np.zeros(SKIPPED + 1)
        self._version = 0
        self._reset_tables()

    def _reset_tables(self) -> None:
        """Rebuild the index, which drops unused trees and makes every class `READY`."""
        self._table: Floats = np.zeros((64, index.COLUMN_COUNT))
        self._table[0, index.SUBTREE :] = np.inf
        self._trees: Ints = np.zeros((index.TREE_FIELD_COUNT, 16), np.int64)
        self._static_keys: Floats = np.zeros((16, index.STATIC_COLUMN_COUNT))
        self._rules: Floats = np.zeros((16, index.MAX_RULES, index.RULE_COLUMN_COUNT))
        self._classes_by_row: dict[int, EquivalenceClass] = {}
        self._free_rows: list[int] = []
        self._indexes: dict[tuple[object, ...], tuple[int, int, int]] = {}  # see `_create_indexes`
        self._tree_indexes: dict[tuple[FairShareQueue, int], int] = {}
        self._static_indexes: dict[tuple[object, ...], int] = {}
        self._constraints_indexes: dict[NodeConstraints, int] = {}
        self._admission_indexes: dict[tuple[object, ...], int] = {}
        self._blocked_classes: dict[int, dict[EquivalenceClass, None]] = {}  # those with an own status, by static key
        self._blocked_wide_keys: dict[int, NodeConstraints] = {}
        self._blocked_keys_by_node = defaultdict[int, set[int]](set)
        self._tried_classes: list[EquivalenceClass] = []
        self._awaited_groups: set[str] = set()
        for job_class in self._classes.values():
            job_class.row = 0
            self._write_row(job_class)

    def __iter__(self) -> Iterator[PendingEntry]:
        return iter(self.entries.values())

    @property
    def equivalence_classes(self) -> Collection[EquivalenceClass]:
        return self._classes.values()

    @property
    def tree_count(self) -> int:
        """The number of trees in the index, which a selection visits."""
        return len(self._tree_indexes)

    def add_job(
        self,
        job: Job,
        request: ResourceRequest,
        queue: FairShareQueue,
        amounts: Amounts,
        rank: QueueRank,
        runtime: float,
    ) -> None:
        # The head represents its class, so it must have the shortest runtime. A power limit or budget that rejects the
        # head must also reject the rest, so the identity includes `watts` and `attempt`.
        admission = job.spec.watts, job.attempt > 0
        identity = request, queue, rank.level, rank.priority, amounts, rank.is_runtime_ordered or runtime, admission
        new_class = EquivalenceClass(identity, request, queue, amounts, rank, admission)
        job_class = self._classes.setdefault(identity, new_class)
        if tenant := request.constraints.isolation:
            self._classes_by_tenant[tenant][job_class] = None
        self._version += 1
        entry = self.entries[job.spec.job] = PendingEntry(rank.key, self._version, runtime, job, job_class)
        job_class.job_count += 1
        heapq.heappush(job_class.entries, entry)
        if job_class.entries[0] is entry:
            self._write_row(job_class)

    def discard_job(self, job: Job) -> None:
        if (entry := self.entries.pop(job.spec.job, None)) is None:
            return
        job_class = entry.equivalence_class
        job_class.job_count -= 1
        if not job_class.job_count:
            self._drop_class(job_class)
        elif job_class.entries[0] is entry:
            while not self._is_live(job_class.entries[0]):
                heapq.heappop(job_class.entries)
            self._write_row(job_class)
        elif len(job_class.entries) > 2 * job_class.job_count + 16:
            job_class.entries = sorted(filter(self._is_live, job_class.entries))

    def select_next_entry(self, max_status: int = READY) -> PendingEntry | None:
        """Return the first head entry of the classes with a status of at most `max_status`, or None.

        Classes that exceed a queue limit are skipped.
        """
        queues = self._queues
        row = index.select_first_row(
            self._table, self._trees, self._static_keys, self._rules, self._expired_versions, queues.shares,
            queues.paths, queues.remaining_quota, len(self._tree_indexes), max_status, self._uses_fair_share,
        )  # fmt: skip
        return self._classes_by_row[row].entries[0] if row else None

    def list_first_over_limit(self, scopes: Iterable[FairShareQueue]) -> list[PendingEntry]:
        """Return, for each queue in the limit `scopes`, the first entry that a queue limit blocks."""
        queues, rows = self._queues, np.full(len(self._queues.shares), -1)
        rows[[member for scope in scopes for member in scope.scope_members]] = 0
        index.find_first_over_limit(
            self._table, self._trees, self._static_keys, self._rules, self._expired_versions, queues.paths,
            queues.remaining_quota, len(self._tree_indexes), rows,
        )  # fmt: skip
        return [self._classes_by_row[row].entries[0] for row in rows[rows > 0].tolist()]

    def is_ahead_of(self, entry: PendingEntry, holder: PendingEntry) -> bool:
        """Return whether `entry` may use the capacity that is reserved for `holder`."""
        if holder.job.reservation_pinned or not (self._is_live(entry) and self._is_live(holder)):
            return has_precedence(entry, holder)
        if entry.equivalence_class is holder.equivalence_class:
            return entry < holder
        queues, row, other_row = self._queues, entry.equivalence_class.row, holder.equivalence_class.row
        return index.is_ahead(self._table, row, other_row, queues.shares, queues.paths, self._uses_fair_share)

    def get_status(self, entry: PendingEntry) -> int:
        return index.get_status(
            self._table, self._trees, self._static_keys, self._rules, self._expired_versions,
            entry.equivalence_class.row, index.OWN,
        )  # fmt: skip

    def is_blocked(self, entry: PendingEntry) -> bool:
        return bool(self._blocked_classes) and BLOCKED <= self.get_status(entry) <= RESERVATION_TRIED

    def mark_reservation_tried(self, entry: PendingEntry, include_similar: bool) -> None:
        """Set `RESERVATION_TRIED` on the blocked class of `entry`.

        If `include_similar`, also set it on blocked classes with equal constraints and an equal or larger GPU request.
        """
        job_class = entry.equivalence_class
        self._tried_classes.append(job_class)
        self._blocked_classes[self._get_static_key(job_class)][job_class] = None
        index.set_status(self._table, self._trees, job_class.row, RESERVATION_TRIED)
        if include_similar:
            self._add_rule(job_class, RESERVATION_TRIED, (0, 0, job_class.request.gpu_millis, 0, 0))

    def clear_reservation_tried(self) -> None:
        self._expired_versions[RESERVATION_TRIED] = self._version
        for job_class in self._tried_classes:
            self._replace_status(job_class, RESERVATION_TRIED, BLOCKED)
        self._tried_classes.clear()

    def skip_class(self, entry: PendingEntry, scope: FairShareQueue | None = None) -> None:
        """Ignore the class of `entry` until the next pass, or until a pass for which the limit `scope` has changed."""
        self._skipped[scope].append(entry)
        index.set_status(self._table, self._trees, entry.equivalence_class.row, SKIPPED)

    def skip_larger_draws(self, entry: PendingEntry, min_memory_bytes: int, min_runtime: float) -> None:
        """Until the next pass, ignore the classes that draw at least the power of `entry` and reach both minimums."""
        job_class, request = entry.equivalence_class, entry.equivalence_class.request
        minimums = request.cpu_millis, min_memory_bytes, request.gpu_millis, request.replicas, min_runtime
        self._add_rule(job_class, SKIPPED, minimums)

    def block_class(
        self,
        entry: PendingEntry,
        status: int,
        min_runtime: float,
        static_limits: Ints,
        largest_free: tuple[int, int, int] | None = None,
    ) -> None:
        """Set `status` on the class of `entry`, which did not fit, and on the classes that cannot fit either.

        These have equal constraints, a request at least as large and a runtime above `min_runtime`; or an equal static
        key and a request above `largest_free`, the maximum free CPU, memory and GPU on any node. `static_limits` is
        nonzero for the nodes that pass the static filters.
        """
        job_class, request = entry.equivalence_class, entry.equivalence_class.request
        if (static_key := self._get_static_key(job_class)) not in self._blocked_classes:
            self._blocked_classes[static_key] = {}
            if np.count_nonzero(static_limits) > MAX_NARROW_NODES:
                self._blocked_wide_keys[static_key] = request.constraints
            else:
                for node in static_limits.nonzero()[0].tolist():
                    self._blocked_keys_by_node[node].add(static_key)
        if request.constraints.affinity:
            self._awaited_groups.add(request.constraints.affinity.group)
        self._blocked_classes[static_key][job_class] = None
        index.set_status(self._table, self._trees, job_class.row, max(status, self.get_status(entry)))
        amounts = request.cpu_millis, request.memory_bytes, request.gpu_millis, request.replicas
        self._add_rule(job_class, status, (*amounts, math.nextafter(min_runtime, math.inf)))
        if largest_free:
            self._static_keys[static_key, : index.FREED_VERSION] = (*largest_free, self._version)

    def unblock_nodes(self, nodes: set[int], get_static_limits: Callable[[NodeConstraints], Ints]) -> None:
        """Unblock the classes that are eligible for one of `nodes`. No node's spec may have changed."""
        if self._blocked_wide_keys:
            node_indexes = np.fromiter(nodes, np.int64)
            for static_key, constraints in list(self._blocked_wide_keys.items()):
                if get_static_limits(constraints)[node_indexes].any():
                    self._unblock_static_key(static_key)
        for node in nodes if self._blocked_keys_by_node else ():
            for static_key in self._blocked_keys_by_node.pop(node, ()):
                self._unblock_static_key(static_key)

    def unblock_classes(self) -> None:
        for static_key in list(self._blocked_classes):
            self._unblock_static_key(static_key)
        self._blocked_keys_by_node.clear()

    def unblock_affinity(self, group: str) -> None:
        """Unblock all classes if one of them was blocked with an affinity to `group`, of which a job has started."""
        if group in self._awaited_groups:
            self._awaited_groups.remove(group)
            self.unblock_classes()

    def update_tenants(self, is_active_by_tenant: Mapping[str, bool]) -> None:
        """Record that each tenant (an `isolation` value) has started its first attempt, or ended its last."""
        for tenant, is_active in is_active_by_tenant.items():
            classes = self._classes_by_tenant.get(tenant, ())
            if is_active == (tenant in self._active_tenants) or (
                not is_active and len(classes) > MAX_IDLE_TENANT_CLASSES
            ):
                continue
            self._active_tenants ^= {tenant}
            for job_class in classes:
                self._write_row(job_class)

    def start_pass(self, changed_scopes: Iterable[FairShareQueue]) -> list[PendingEntry]:
        """End the skips of the previous pass and those of the limits in `changed_scopes`. Return their entries."""
        if len(self._indexes) > 4 * len(self._classes) + MAX_UNUSED_INDEXES:
            self._reset_tables()
        if not self._skipped:
            return []
        self._expired_versions[SKIPPED] = self._version
        entries = [entry for scope in (None, *changed_scopes) for entry in self._skipped.pop(scope, ())]
        for entry in entries:
            self._replace_status(entry.equivalence_class, SKIPPED, READY)
        return entries

    def _is_live(self, entry: PendingEntry) -> bool:
        return self.entries.get(entry.job.spec.job) is entry

    def _get_static_key(self, job_class: EquivalenceClass) -> int:
        return self._static_indexes[job_class.request.static_key]

    def _replace_status(self, job_class: EquivalenceClass, status: int, new_status: int) -> None:
        if job_class.row and self._table.item(job_class.row, index.OWN + index.STATUS) == status:
            index.set_status(self._table, self._trees, job_class.row, new_status)

    def _unblock_static_key(self, static_key: int) -> None:
        self._static_keys[static_key, index.FREED_VERSION] = self._version
        self._blocked_wide_keys.pop(static_key, None)
        for job_class in self._blocked_classes.pop(static_key, ()):
            if job_class.row and self._table.item(job_class.row, index.OWN + index.STATUS) != SKIPPED:
                index.set_status(self._table, self._trees, job_class.row, READY)

    def _add_rule(self, job_class: EquivalenceClass, status: int, minimums: tuple[float, ...]) -> None:
        constraints, admission = self._table[job_class.row, index.OWN + index.CONSTRAINTS :][:2].tolist()
        rules = self._rules[int(constraints)]
        self._version += 1
        rules[1:] = rules[:-1]
        rules[0] = (*minimums, 0, admission if status == SKIPPED else index.ANY_ADMISSION, status, self._version)

    def _write_row(self, job_class: EquivalenceClass) -> None:
        """Insert `job_class` in the index at the rank of its head, as `READY`."""
        if row := job_class.row:
            index.remove_row(self._table, self._trees, row)
        else:
            row = job_class.row = self._free_rows.pop() if self._free_rows else self._append_row()
            self._classes_by_row[row] = job_class
        head, request, queue, rank = job_class.entries[0], job_class.request, job_class.queue, job_class.rank
        constraints = request.constraints
        if constraints.isolation and constraints.isolation not in self._active_tenants:
            constraints = constraints._replace(isolation=IDLE_TENANT)
        key = queue, constraints, job_class.admission
        tree, constraints_index, admission_index = self._indexes.get(key) or self._create_indexes(*key)
        cpu_charge, memory_charge, gpu_charge = job_class.amounts
        self._version += 1
        ROW_FORMAT.pack_into(
            self._table.data, row * ROW_BYTES + ROW_OFFSET, tree, queue.index, rank.level, rank.priority,
            head.key, head.sequence, request.cpu_millis, request.memory_bytes, request.gpu_millis, request.replicas,
            get_expected_remaining_runtime(head.job, head.runtime), constraints_index, admission_index, READY,
            cpu_charge, memory_charge, gpu_charge, -self._version,
        )  # fmt: skip
        index.insert_row(self._table, self._trees, row)
        if queue.limit_scope:
            self._queues.changed_scopes[queue.limit_scope] = None

    def _drop_class(self, job_class: EquivalenceClass) -> None:
        del self._classes[job_class.identity], self._classes_by_row[job_class.row]
        index.remove_row(self._table, self._trees, job_class.row)
        self._free_rows.append(job_class.row)
        job_class.entries.clear()
        job_class.row = 0
        if scope := job_class.queue.limit_scope:
            self._queues.changed_scopes[scope] = None
        if tenant := job_class.request.constraints.isolation:
            del self._classes_by_tenant[tenant][job_class]
            if not self._classes_by_tenant[tenant]:
                del self._classes_by_tenant[tenant]

    def _append_row(self) -> int:
        row = len(self._classes_by_row) + 1
        self._table = _grow_array(self._table, row)
        return row

    def _create_indexes(
        self, queue: FairShareQueue, constraints: NodeConstraints, admission: tuple[object, ...]
    ) -> tuple[int, int, int]:
        """Return the tree, the constraints index and the admission index for these values, adding any that is new."""
        static_key = self._static_indexes.setdefault(constraints.static_key, len(self._static_indexes))
        constraints_index = self._constraints_indexes.setdefault(constraints, len(self._constraints_indexes))
        self._static_keys = _grow_array(self._static_keys, static_key)
        self._rules = _grow_array(self._rules, constraints_index)
        if (tree := self._tree_indexes.get((queue, static_key))) is None:
            tree = self._tree_indexes[queue, static_key] = len(self._tree_indexes)
            if tree == self._trees.shape[1]:
                self._trees = np.tile(self._trees, 2)
            self._trees[:, tree] = 0, 0, SKIPPED, static_key, queue.index
        admission_index = self._admission_indexes.setdefault(admission, len(self._admission_indexes))
        return self._indexes.setdefault((queue, constraints, admission), (tree, constraints_index, admission_index))


def _grow_array(array: Floats, row: int) -> Floats:
    """Return `array`, or a copy of twice the length if it has no `row`."""
    return array if row < len(array) else np.concatenate([array, np.zeros_like(array)])
