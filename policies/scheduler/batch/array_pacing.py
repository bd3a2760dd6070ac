"""Plans an array as a whole, although the planner sees only its expanded tasks.

The remaining tasks run in batches of the array's concurrency. The batches are assigned, in order, to the slots with the
lowest objective before the array's deadline. Each task gets the end of its batch as its `target_end_time`, which the
planner treats as a deadline. So no task is deferred into time that the later tasks need.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from policies.accounting.pool_accounting import Accounting
from policies.grid.interval_series import Floats
from policies.grid.objective_forecast import ObjectiveForecast
from policies.placement import kernels as k
from policies.placement.placer import NodePlacer
from policies.placement.resource_request import ResourceRequestCache
from policies.planner.interface import Planner
from policies.queueing.order import get_max_remaining_runtime
from policies.queueing.queues import QueueTree
from policies.scheduler.charges import QuotaCharges
from policies.scheduler.context import CycleContext
from policies.scheduler.planner_guard import GuardedPlanner
from policies.state.pool import PoolState
from policies.state.records import Job

HANDOVER_SECONDS = 2.0  # between the end of a task and the start of the next
RESERVE_SHARE = 0.25  # of the remaining duration; left before the deadline, since unexpanded tasks reserve no capacity
TIE_WEIGHT, TIE_SLOTS = 1e-3, 9


class ArrayPace(NamedTuple):
    """The batches of an array's unfinished tasks, as computed when `ended_count` of its tasks had ended."""

    ended_count: int
    concurrency: int
    batch_seconds: float
    latest_start_time: float  # of the first batch
    slot_starts: list[float]  # of the selected slots, ascending
    slot_seconds: float

    def get_target_end_time(self, position: int) -> float:
        """Return the target end time of the task that is unfinished task number `position`, counted from 0."""
        offset_seconds = position // self.concurrency * self.batch_seconds
        start_time = self.latest_start_time + offset_seconds
        slot_index, remainder = divmod(offset_seconds, self.slot_seconds)
        if slot_index < len(self.slot_starts):
            start_time = min(start_time, self.slot_starts[int(slot_index)] + remainder)
        return start_time + self.batch_seconds


@dataclass(eq=False)
class ArrayPacer:
    _context: CycleContext
    _state: PoolState
    _placer: NodePlacer
    _requests: ResourceRequestCache
    _queues: QueueTree
    _charges: QuotaCharges
    _accounting: Accounting
    _planner: Planner
    _guard: GuardedPlanner

    def estimate_duration(self, array: Job, task: Job) -> float:
        """Return the seconds, with the reserve, that the unfinished tasks of `array` need if each is like `task`."""
        concurrency = self._estimate_concurrency(array, task, math.inf, 1)[0]
        return self._count_batches(array, concurrency) * self._get_batch_seconds(task) * (1 + RESERVE_SHARE)

    def compute_pace(self, array: Job, task: Job, finish_time: float, array_count: int) -> ArrayPace | None:
        """Return the pace of `array` if each task is like `task`, or None if nothing limits its end time.

        Its dependent jobs need it to end by `finish_time`. `array_count` arrays share the free capacity.
        """
        assert array.array
        now, settings, batch_seconds = self._context.now, self._context.settings.planner, self._get_batch_seconds(task)
        end_time = min(
            finish_time,
            math.inf if array.deadline is None else array.deadline,
            math.inf if array.max_delay is None else array.submit_time + array.max_delay + batch_seconds,
        )
        if max(end_time, batch_seconds) == math.inf:
            return None
        concurrency, regions = self._estimate_concurrency(array, task, end_time, array_count)
        duration = self._count_batches(array, concurrency) * batch_seconds
        end_time -= settings.margin + RESERVE_SHARE * (duration - batch_seconds)
        slot_starts = (
            self._select_slots(regions, batch_seconds, duration, end_time) if end_time - duration > now else []
        )
        # The planner subtracts its margin from each target again.
        slot_starts = [start + min(settings.margin, slot_starts[0] - now) for start in slot_starts]
        return ArrayPace(
            array.array.ended_count, concurrency, batch_seconds, end_time - duration, slot_starts, settings.slot
        )

    def _get_batch_seconds(self, task: Job) -> float:
        return get_max_remaining_runtime(task, self._context.scheduling.assumed_runtime) + HANDOVER_SECONDS

    @staticmethod
    def _count_batches(array: Job, concurrency: int) -> int:
        assert array.array
        return math.ceil((array.array.task_count - array.array.ended_count) / concurrency)

    def _estimate_concurrency(self, array: Job, task: Job, end_time: float, array_count: int) -> tuple[int, list[str]]:
        """Return how many tasks of `array` can run at once until `end_time`, and the regions that can run them.

        Other running jobs are assumed to keep their capacity and quota, and nodes due for maintenance are excluded.
        """
        assert array.array
        assert array.spec.array
        placer, arrays, spec = self._placer, self._placer.node_arrays, task.spec
        if not arrays.specs:
            return 1, []
        request = self._requests.get_request(task)
        is_usable = arrays.nodes[k.SCHEDULABLE, : len(arrays.specs)].copy()
        for name, windows in self._state.maintenance_windows.items():
            if name in arrays.index and windows[0].start < end_time:
                is_usable[arrays.index[name]] = 0
        free_counts = placer.sum_by_region(placer.count_replicas(request) * is_usable) // spec.replicas
        total_counts = placer.sum_by_region(placer.count_replicas_when_empty(request) * is_usable) // spec.replicas
        free_count, charge = float(free_counts.sum()), self._charges.compute_min_charge(task)
        for queue in self._queues.peek_queue(spec.queue).lineage:
            for amount, usage, limit in zip(charge, queue.usage, queue.limit, strict=True):
                free_count = min(free_count, (limit - usage) / amount if amount else math.inf)
        for name, count in (spec.resources or {}).items():
            if count and (licence_count := self._context.settings.licences.get(name)) is not None:
                free_count = min(free_count, (licence_count - self._queues.licences_used[name]) / count / spec.replicas)
        concurrency = min(
            array.array.running_count + max(free_count, 0) / array_count,
            total_counts.sum() / array_count,
            array.spec.array.max_running or math.inf,
        )
        regions = [region for region, index in arrays.region_indexes.items() if total_counts[index]]
        return max(int(concurrency), 1), regions

    def _select_slots(self, regions: list[str], batch_seconds: float, duration: float, end_time: float) -> list[float]:
        """Return the starts of the lowest-objective slots before `end_time` that hold `duration` seconds of work."""
        now, store, forecasts = self._context.now, self._accounting.store, self._planner.forecasts
        if not regions or store.is_empty or forecasts is None or self._guard.fault:
            return []
        try:
            objective = ObjectiveForecast(regions, store, forecasts, now, rent_per_kwh=0.0)
        except Exception as error:  # a forecast model may fail; that degrades the planner, not the scheduler
            self._guard.record_failure(error)
            return []
        if not objective.has_signal.any():
            return []
        slot_seconds, signal = objective.slot_seconds, objective.signal.min(axis=0)
        # A batch cannot use a shorter dip. Ties go to the slots next to other low ones, which avoids idle gaps.
        signal = _smooth_signal(signal, batch_seconds / slot_seconds) + TIE_WEIGHT * _smooth_signal(signal, TIE_SLOTS)
        signal = signal[: math.ceil(end_time / slot_seconds) - objective.first_slot]
        # If `end_time` is beyond the forecast horizon, the horizon takes its proportional share of the work.
        horizon_share = min(len(signal) * slot_seconds / (end_time - now), 1.0)
        selected = np.sort(signal.argsort(kind="stable")[: max(round(duration * horizon_share / slot_seconds), 1)])
        return [max((objective.first_slot + slot) * slot_seconds, now) for slot in selected.tolist()]


def _smooth_signal(signal: Floats, slot_count: float) -> Floats:
    """Return the centred moving average of `signal` over about `slot_count` slots."""
    radius = min(int(slot_count / 2), len(signal))
    return np.convolve(np.pad(signal, radius, "edge"), np.full(2 * radius + 1, 1 / (2 * radius + 1)), "valid")
