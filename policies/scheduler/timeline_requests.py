"""Keeps a capacity timeline consistent with the pool's nodes, limits and running attempts."""

import heapq
import math
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from policies.accounting.actions import StartWindow
from policies.accounting.pool_accounting import Accounting
from policies.contract.decisions import Slot
from policies.contract.values import MINUTE, convert_to_millis
from policies.placement import capacity_profiles as p
from policies.placement import kernels as k
from policies.placement.capacity_timeline import (
    CapacityTimeline,
    TimelineRequest,
    TimelineUsage,
    convert_to_milliseconds,
    hash_isolation,
)
from policies.placement.kernels import Ints
from policies.placement.placer import NodePlacer
from policies.placement.resource_request import ResourceRequest, ResourceRequestCache
from policies.queueing.order import get_max_remaining_runtime
from policies.queueing.queues import QueueTree
from policies.scheduler.charges import QuotaCharges
from policies.scheduler.context import CycleContext
from policies.settings.policy import PolicySettings
from policies.state.pool import PoolState
from policies.state.records import Job

MAX_CACHED_AMOUNTS = 10_000
MAINTENANCE_MARGIN_SECONDS = 2 * MINUTE  # a job that is released later than planned must still fit before a window
MIN_OVERRUN_SECONDS = 15 * MINUTE  # an attempt that is past its expected end is extended by at least this much


@dataclass(eq=False)
class PoolTimeline:
    """Valid until `is_outdated`. Its owner removes the attempts that end, and calls `advance_time` before each use."""

    _context: CycleContext
    _state: PoolState
    _placer: NodePlacer
    _requests: ResourceRequestCache
    _queues: QueueTree
    _charges: QuotaCharges
    _accounting: Accounting
    _device_names: list[str]

    def __post_init__(self) -> None:
        now, settings, regions = self._context.now, self._context.settings, self._placer.node_arrays.region_indexes
        self.timeline = timeline = CapacityTimeline(self._placer.filters, self._device_names, settings.licences)
        timeline.now_ms = convert_to_milliseconds(now)
        timeline.sync_nodes()
        self._nodes_version, self._limits_key = self._state.nodes_version, self._get_limits_key()
        self._end_times: list[tuple[int, str]] = []  # a heap of the attempts' expected ends, in milliseconds
        self._queue_profiles: dict[str, int] = {}
        self._amounts: dict[Hashable, tuple[Ints, Ints]] = {}  # results of `_compute_amounts`
        self._time = now
        licences = [(name, count) for name, count in settings.licences.items() if name in self._device_names]
        self._licence_profile = timeline.create_limit(
            {timeline.device_columns[name]: count for name, count in licences}
        )
        for region, limits in self._accounting.store.limits.items():
            if region in regions:
                pue, idle_watts = settings.get_region(region).pue, self._accounting.power_limits.get_idle_watts(region)
                intervals = (
                    (limits.starts[index], limits.ends[index], limits.values[index] / pue - idle_watts)
                    for index in limits.find_overlapping(now, math.inf)
                )
                timeline.set_power_limits(regions[region], intervals)
        for name, windows in self._state.maintenance_windows.items():
            for start, end in windows if name in self._state.schedulable_nodes else ():
                timeline.block_node(name, start - MAINTENANCE_MARGIN_SECONDS, math.inf if end is None else end)
        for job in self._state.live_jobs.values():
            if job.state == "running":
                self.add_attempt(job)

    def is_current(self) -> bool:
        """Return whether the time, the nodes and the limits are as at the latest `advance_time`."""
        is_unchanged = self._time == self._context.now and self._nodes_version == self._state.nodes_version
        return is_unchanged and not self.is_outdated()

    def is_outdated(self) -> bool:
        return self._limits_key != self._get_limits_key()

    def advance_time(self) -> list[str]:
        """Extend the attempts that are past their expected end time.

        Return the ids of the jobs whose reservation was removed by a node change.
        """
        timeline, end_times = self.timeline, self._end_times
        self._time, timeline.now_ms = self._context.now, convert_to_milliseconds(self._context.now)
        while end_times and end_times[0][0] <= timeline.now_ms:
            end_ms, job_id = heapq.heappop(end_times)
            if (usage := timeline.attempts.get(job_id)) and usage.end_ms == end_ms:
                elapsed_ms = timeline.now_ms - usage.start_ms
                duration_ms = elapsed_ms + max(elapsed_ms // 10, MIN_OVERRUN_SECONDS * 1000)
                timeline.remove_attempt(job_id)
                timeline.add_attempt(usage := usage._replace(request=usage.request._replace(duration_ms=duration_ms)))
                self.track_end_time(usage)
        if self._nodes_version == self._state.nodes_version:
            return []
        self._nodes_version, self._amounts = self._state.nodes_version, {}
        return timeline.sync_nodes()

    def add_attempt(self, job: Job) -> None:
        duration = get_max_duration(self._context.settings, job, job.attempt - 1)
        if job.slowdown:
            duration = max(duration, job.slowdown.max_end_time - job.placement_time)
        window = StartWindow(job.placement_time, duration)
        request = self.build_request(job, window, job.slots)
        self.timeline.add_attempt(usage := self.timeline.build_usage(request, request.latest_start_ms, job.slots))
        self.track_end_time(usage)

    def move_end(self, job_id: str, end_time: float) -> bool:
        """End the attempt of `job_id` at `end_time`. Return False, and change nothing, if a reservation prevents it."""
        timeline = self.timeline
        if (usage := timeline.remove_attempt(job_id)) is None:
            return True
        duration_ms = max(convert_to_milliseconds(end_time) - timeline.now_ms, 1)
        moved = usage._replace(start_ms=timeline.now_ms, request=usage.request._replace(duration_ms=duration_ms))
        if moved.end_ms <= usage.end_ms:
            timeline.add_attempt(moved)
        elif timeline.start_attempt(moved, lambda _: False):
            timeline.add_attempt(usage)
            return False
        self.track_end_time(moved)
        return True

    def track_end_time(self, usage: TimelineUsage) -> None:
        if len(self._end_times) > 2 * len(self.timeline.attempts) + 1_000:
            self._end_times = sorted((other.end_ms, job_id) for job_id, other in self.timeline.attempts.items())
        heapq.heappush(self._end_times, (usage.end_ms, usage.request.job_id))

    def build_request(self, job: Job, window: StartWindow, slots: tuple[Slot, ...] = ()) -> TimelineRequest:
        """Return the request of `job` in `window`. Without the `slots` of a placement, its draw is an estimate."""
        spec, request = job.spec, self._requests.get_request(job)
        if (cached := self._amounts.get(key := (request, spec.queue))) is None:
            if len(self._amounts) >= MAX_CACHED_AMOUNTS:
                self._amounts.clear()
            cached = self._amounts[key] = self._compute_amounts(job, request)
        amounts, profiles = cached
        if self._accounting.store.limits:
            if not (nodes := [self._state.get_node_spec(slot.node) for slot in slots]):
                counts = self._placer.count_replicas_when_empty(request)
                nodes = [self._placer.node_arrays.specs[int(counts.argmax())]] if counts.size else []
            watts, amounts = self._accounting.draws.compute_committed_draw(job, nodes), amounts.copy()
            amounts[p.WATTS] = 1000 * watts / max(len(nodes), 1)
        # Placement admits a job before a maintenance window only if its whole `time_limit` fits.
        min_seconds = (spec.time_limit or 0) if self._state.maintenance_windows and not slots else 0
        duration_ms = max(convert_to_milliseconds(max(window.duration, min_seconds)), 1)
        latest_start_ms = convert_to_milliseconds(window.latest_start)
        return TimelineRequest(spec.job, request, amounts, profiles, duration_ms, latest_start_ms)

    def _compute_amounts(self, job: Job, request: ResourceRequest) -> tuple[Ints, Ints]:
        """Return the amounts of one replica without its power draw, and the shared profiles that it uses."""
        spec, timeline, arrays = job.spec, self.timeline, self._placer.node_arrays
        amounts = np.zeros(p.COLUMN_COUNT, np.int64)
        gpu_units, gpu_millis = self._charges.compute_min_charge(job)[2] // spec.replicas, convert_to_millis(spec.gpu)
        if spec.gpu_memory:
            gpu_millis = math.ceil(k.MILLIS_PER_GPU * spec.gpu_memory / max(arrays.largest_gpu_memory, spec.gpu_memory))
        if 0 < gpu_millis < k.MILLIS_PER_GPU:  # the remainder of a device that holds equal shares is unusable
            gpu_millis = k.MILLIS_PER_GPU // (k.MILLIS_PER_GPU // gpu_millis)
        cpu_millis = 0 if spec.tier == "bronze" else request.cpu_millis  # bronze runs in headroom
        amounts[p.ATTEMPTS : p.WATTS] = (
            1,
            hash_isolation(spec.isolation),
            cpu_millis,
            spec.memory,
            gpu_millis,
            gpu_units,
        )
        profiles = self._get_queue_profiles(spec.queue) if self._queues.has_limits else []
        if spec.resources:
            profiles.append(self._licence_profile)
            for name in spec.resources.keys() & timeline.device_columns.keys():
                amounts[timeline.device_columns[name]] = spec.resources[name]
        return amounts, np.array(profiles, np.int64)

    def _get_queue_profiles(self, path: str) -> list[int]:
        queues = [queue for queue in self._queues.peek_queue(path).lineage if min(queue.limit) < math.inf]
        for queue in queues:
            if queue.path not in self._queue_profiles:
                limits = zip((p.CPU, p.MEMORY, p.GPU_UNITS), queue.limit, strict=True)
                finite_limits = {column: int(limit) for column, limit in limits if limit < math.inf}
                self._queue_profiles[queue.path] = self.timeline.create_limit(finite_limits)
        return [self._queue_profiles[queue.path] for queue in queues]

    def _get_limits_key(self) -> tuple[int, ...]:
        state, store = self._state, self._accounting.store
        # `block_node` uses a node's present capacity.
        maintenance = state.maintenance_version, state.nodes_version if state.maintenance_windows else 0
        regions = self._placer.node_arrays.region_indexes
        return (*maintenance, store.limits_version, len(regions)) if store.limits else maintenance


def get_max_duration(settings: PolicySettings, job: Job, restart_count: int) -> float:
    """Return an upper bound in seconds on an attempt of `job` after `restart_count` others; infinite if unknown."""
    return get_max_remaining_runtime(job, math.inf) + settings.planner.restart * restart_count * job.spec.pausable
