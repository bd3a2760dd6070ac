"""Running attempts and deadline reservations, on the capacity profiles of nodes, queues, licences and power limits."""

import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from policies.contract.decisions import Slot
from policies.placement import capacity_profiles as p
from policies.placement import kernels as k
from policies.placement.capacity_profiles import CapacityProfiles
from policies.placement.filters import NodeFilters
from policies.placement.kernels import Ints
from policies.placement.resource_request import ResourceRequest

FOREVER_MS = 2**55
NO_LIMIT = 2**61
MAX_DISPLACED_RESERVATIONS = 256  # per started attempt or new reservation


def convert_to_milliseconds(seconds: float) -> int:
    return round(seconds * 1000) if abs(seconds) < 1e12 else int(math.copysign(FOREVER_MS, seconds))


class TimelineRequest(NamedTuple):
    """A job's resource request and time limits on the timeline."""

    job_id: str
    resource_request: ResourceRequest
    amounts: Ints  # for one replica, in the columns of `profiles`
    shared_profiles: Ints  # the profiles of the queue limits and licences that it uses
    duration_ms: int
    latest_start_ms: int


class TimelineUsage(NamedTuple):
    """A request at a given start time on a given set of nodes."""

    request: TimelineRequest
    start_ms: int
    shares: Ints  # a profile and its replicas in each row, nodes first
    node_count: int

    @property
    def end_ms(self) -> int:
        return self.start_ms + self.request.duration_ms


class CapacityTimeline:
    """Maintains the invariant that every reservation fits alongside the running attempts and other reservations.

    A reservation starts as late as its job allows, because it only proves that the job can still meet its deadline.
    """

    def __init__(self, filters: NodeFilters, device_names: list[str], licences: Collection[str]) -> None:
        """`device_names` are the extended resources, including `licences`, that get a profile column."""
        self._filters, self._node_arrays, self._licences = filters, filters.node_arrays, licences
        self.device_columns = {name: p.FIRST_DEVICE + index for index, name in enumerate(device_names)}
        self.now_ms = 0
        self.reservations: dict[str, TimelineUsage] = {}
        self.attempts: dict[str, TimelineUsage] = {}
        self.changed_job_ids: dict[str, None] = {}  # jobs whose reservation was moved or removed
        self._with_reservations, self._without_reservations = CapacityProfiles(), CapacityProfiles()
        self._reservations_by_profile = defaultdict[int, dict[str, TimelineUsage]](dict)
        self._nodes: Ints = np.zeros((3, 0), np.int64)  # rows: profile, region, and scratch for the allowed replicas
        self._capacities: Ints = np.zeros((0, p.COLUMN_COUNT), np.int64)
        self._power_profiles: Ints = np.zeros(0, np.int64)
        self._undo_log: list[tuple[str, TimelineUsage | None]] = []
        self._remaining_moves = 0

    def create_limit(self, limits: Mapping[int, int]) -> int:
        """Return the profile of a shared limit. `limits` maps columns to amounts, and other columns are unlimited."""
        capacity = np.full(p.COLUMN_COUNT, NO_LIMIT)
        capacity[list(limits)] = list(limits.values())
        self._without_reservations.create_profile(capacity)
        return self._with_reservations.create_profile(capacity)

    def set_power_limits(self, region: int, intervals: Iterable[tuple[float, float, float]]) -> None:
        """Set the power limits of `region`.

        Each of `intervals` is a start time, an end time and a limit in watts for jobs.
        """
        profile = self._power_profiles[region] = self.create_limit({})
        for start, end, watts in intervals:
            excess = np.zeros(p.COLUMN_COUNT, np.int64)
            excess[p.WATTS] = NO_LIMIT - max(math.floor(watts * 1000), 0)
            self._add_fixed_usage(
                np.array([[profile, 1]]), excess, convert_to_milliseconds(start), convert_to_milliseconds(end)
            )

    def block_node(self, name: str, start: float, end: float) -> None:
        """Make the capacity of the node `name` unavailable from the time `start` to `end`."""
        index = self._node_arrays.index[name]
        amounts = np.where(self._capacities[index] < NO_LIMIT, self._capacities[index], 0)
        shares = np.array([[self._nodes[0, index], 1]])
        self._add_fixed_usage(shares, amounts, convert_to_milliseconds(start), convert_to_milliseconds(end))

    def sync_nodes(self) -> list[str]:
        """Apply node capacity changes. Return the ids of the jobs whose reservations were removed as a result."""
        node_arrays, node_count, known_count = self._node_arrays, len(self._node_arrays.specs), len(self._capacities)
        capacities = np.zeros((node_count, p.COLUMN_COUNT), np.int64)
        capacities[:, p.CPU : p.GPU + 1] = node_arrays.allocatable[:, :node_count].T
        capacities[:, p.GPU_UNITS : p.WATTS + 1] = NO_LIMIT
        for name, column in self.device_columns.items():
            capacities[:, column] = NO_LIMIT if name in self._licences else self._filters.get_resource_capacity(name)
        capacities *= node_arrays.nodes[k.SCHEDULABLE, :node_count, None]
        added = [self.create_limit(dict(enumerate(capacity))) for capacity in capacities[known_count:].tolist()]
        profiles = np.append(self._nodes[0], np.array(added, np.int64))
        removed = []
        for node in np.flatnonzero((capacities[:known_count] != self._capacities).any(axis=1)).tolist():
            decrease = self._capacities[node] - capacities[node]
            self._add_fixed_usage(np.array([[profiles[node], 1]]), decrease, 0, k.UNLIMITED)
            for job_id in list(self._reservations_by_profile[profiles[node]]) if (decrease > 0).any() else ():
                self.cancel_reservation(job_id)
                removed.append(job_id)
        self._capacities = capacities
        self._nodes = np.array([profiles, node_arrays.nodes[k.REGION, :node_count], profiles])
        self._power_profiles = np.pad(
            self._power_profiles, (0, len(node_arrays.region_indexes) - len(self._power_profiles))
        )
        return removed

    def build_usage(self, request: TimelineRequest, start: int, slots: tuple[Slot, ...]) -> TimelineUsage:
        counts = Counter(self._node_arrays.index[slot.node] for slot in slots)
        return self._build_usage(request, start, list(counts), list(counts.values()))

    def add_attempt(self, usage: TimelineUsage) -> None:
        self.attempts[usage.request.job_id] = usage
        self._add_fixed_usage(usage.shares, usage.request.amounts, usage.start_ms, usage.end_ms)

    def remove_attempt(self, job_id: str) -> TimelineUsage | None:
        if usage := self.attempts.pop(job_id, None):
            self._add_fixed_usage(usage.shares, usage.request.amounts, usage.start_ms, usage.end_ms, -1)
        return usage

    def cancel_reservation(self, job_id: str) -> None:
        self._replace_reservation(job_id, None)
        self._undo_log.clear()

    def set_latest_start(self, job_id: str, latest_start: int) -> None:
        """Set the latest time, in milliseconds, to which the reservation of `job_id` may be moved."""
        usage = self.reservations[job_id]
        if usage.request.latest_start_ms != latest_start:
            usage = self.reservations[job_id] = usage._replace(
                request=usage.request._replace(latest_start_ms=latest_start)
            )
            for profile in usage.shares[:, 0].tolist():
                self._reservations_by_profile[profile][job_id] = usage

    def reserve_capacity(self, request: TimelineRequest) -> bool:
        """Replace the reservation for `request` by the latest feasible one, moving others earlier if necessary.

        Return False, and leave the job without a reservation, if none is feasible.
        """
        self.cancel_reservation(request.job_id)
        self._remaining_moves = MAX_DISPLACED_RESERVATIONS
        return self._reserve_capacity(request, may_displace=True)

    def start_attempt(self, usage: TimelineUsage, may_cancel: Callable[[str], bool]) -> str | None:
        """Add `usage` as an attempt, and move the reservations that conflict with it.

        If a reservation cannot move and `may_cancel` is false for its job, roll back and return that job's id.
        """
        self._undo_log.clear()
        self._remaining_moves = MAX_DISPLACED_RESERVATIONS
        self._replace_reservation(usage.request.job_id, None)
        displaced = self._remove_conflicts(usage)
        self.add_attempt(usage)
        for request in displaced:
            if not (self._reserve_capacity(request, may_displace=True) or may_cancel(request.job_id)):
                self.remove_attempt(usage.request.job_id)
                self._undo_changes(0)
                return request.job_id
        return None

    def find_blocked_job(self, usage: TimelineUsage) -> str | None:
        """Return the result of `start_attempt` for `usage` if no reservation may be cancelled.

        The timeline is not modified.
        """
        if (blocked_job_id := self.start_attempt(usage, lambda job_id: False)) is None:
            self.remove_attempt(usage.request.job_id)
            self._undo_changes(0)
        return blocked_job_id

    def count_unreserved_replicas(self, request: TimelineRequest) -> Ints:
        """Return how many replicas of `request` fit on each node from now, without moving another job's reservation."""
        self._undo_log.clear()
        self._replace_reservation(request.job_id, None)
        end = self.now_ms + request.duration_ms
        counts = self._with_reservations.count_replicas(
            self._nodes[0], request.amounts, request.resource_request.replicas, self.now_ms, end
        )
        self._undo_changes(0)
        return counts

    def _reserve_capacity(self, request: TimelineRequest, may_displace: bool) -> bool:
        self._remaining_moves -= 1
        if self._remaining_moves < 0:
            return False
        if usage := self._find_latest_usage(self._with_reservations, request):
            self._replace_reservation(request.job_id, usage)
            return True
        if not (may_displace and (usage := self._find_latest_usage(self._without_reservations, request))):
            return False
        checkpoint = len(self._undo_log)
        displaced = self._remove_conflicts(usage)
        self._replace_reservation(request.job_id, usage)
        if all(self._reserve_capacity(other, may_displace=False) for other in displaced):
            return True
        self._undo_changes(checkpoint)
        return False

    def _find_latest_usage(self, profiles: CapacityProfiles, request: TimelineRequest) -> TimelineUsage | None:
        resource_request, nodes = request.resource_request, self._nodes
        if request.latest_start_ms < self.now_ms or not nodes.size:
            return None
        nodes[2] = self._filters.get_static_limits(resource_request.constraints)
        for filter_name, limits in (
            () if resource_request.is_simple else self._filters.apply_dynamic_filters(resource_request.constraints)
        ):
            if filter_name != "resources":  # affinity is not modelled over time, so current allocations apply
                np.minimum(nodes[2], limits, out=nodes[2])
        if resource_request.constraints.self_anti_affinity:
            np.minimum(nodes[2], 1, out=nodes[2])
        window = self.now_ms, request.latest_start_ms, request.duration_ms
        start, counts = profiles.find_latest_start(
            nodes, request.shared_profiles, self._power_profiles, request.amounts, resource_request.replicas, window
        )
        if start == p.NO_TIME:
            return None
        used = counts.nonzero()[0]
        return self._build_usage(request, start, used.tolist(), counts[used].tolist())

    def _build_usage(self, request: TimelineRequest, start: int, nodes: list[int], counts: list[int]) -> TimelineUsage:
        shared = request.shared_profiles.tolist()
        if power_profile := self._power_profiles.item(self._nodes.item(1, nodes[0])):
            shared.append(power_profile)
        shares = [(self._nodes.item(0, node), count) for node, count in zip(nodes, counts, strict=True)]
        shares += [(profile, request.resource_request.replicas) for profile in shared]
        return TimelineUsage(request, start, np.array(shares, np.int64), len(nodes))

    def _remove_conflicts(self, usage: TimelineUsage) -> list[TimelineRequest]:
        """Remove reservations, smallest first, until `usage` overcommits no profile.

        Return their requests, largest first.
        """
        removed, amounts = list[TimelineRequest](), usage.request.amounts
        for index, (profile, replicas) in enumerate(usage.shares.tolist()):
            others, time, on_node = self._reservations_by_profile[profile], usage.start_ms, index < usage.node_count
            while others:
                start, end = self._with_reservations.find_shortfall(
                    profile, amounts, replicas, time, usage.end_ms, on_node
                )
                if start == p.NO_TIME:
                    break
                overlapping = [
                    other.request for other in others.values() if other.start_ms < end and other.end_ms > start
                ]
                time = start if overlapping else end
                if overlapping:
                    removed.append(min(overlapping, key=_get_size))
                    self._replace_reservation(removed[-1].job_id, None)
                if len(removed) > MAX_DISPLACED_RESERVATIONS:  # the caller fails at this count anyway
                    return removed
        return sorted(removed, key=_get_size, reverse=True)

    def _replace_reservation(self, job_id: str, usage: TimelineUsage | None) -> None:
        previous = self.reservations.pop(job_id, None)
        if previous is None and usage is None:
            return
        self._undo_log.append((job_id, previous))
        self.changed_job_ids[job_id] = None
        if previous:
            self._with_reservations.add_usage(
                previous.shares, previous.request.amounts, self.now_ms, previous.start_ms, previous.end_ms, -1
            )
            for profile in previous.shares[:, 0].tolist():
                del self._reservations_by_profile[profile][job_id]
        if usage:
            self.reservations[job_id] = usage
            self._with_reservations.add_usage(
                usage.shares, usage.request.amounts, self.now_ms, usage.start_ms, usage.end_ms
            )
            for profile in usage.shares[:, 0].tolist():
                self._reservations_by_profile[profile][job_id] = usage

    def _undo_changes(self, checkpoint: int) -> None:
        for job_id, usage in self._undo_log[checkpoint:][::-1]:
            self._replace_reservation(job_id, usage)
        del self._undo_log[checkpoint:]

    def _add_fixed_usage(self, shares: Ints, amounts: Ints, start: int, end: int, sign: int = 1) -> None:
        for profiles in (self._with_reservations, self._without_reservations):
            profiles.add_usage(shares, amounts, self.now_ms, start, end, sign)


def hash_isolation(isolation: str | None) -> int:
    return 0 if isolation is None else zlib.crc32(isolation.encode()) + 1


def _get_size(request: TimelineRequest) -> tuple[int, int]:
    resource_request = request.resource_request
    return resource_request.replicas * (
        resource_request.cpu_millis + 8 * resource_request.gpu_millis
    ), request.duration_ms
