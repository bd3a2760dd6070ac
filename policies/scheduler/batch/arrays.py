"""Expands the tasks of arrays as they become eligible, and ends an array with its last task."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from policies.contract.decisions import Outcome
from policies.contract.values import MINUTE
from policies.planner.dependency_deadlines import DependencyDeadlines
from policies.queueing.dependencies import DependencyGraph
from policies.scheduler.admission import AdmissionControl
from policies.scheduler.batch.array_pacing import ArrayPace, ArrayPacer
from policies.scheduler.batch.array_tracker import is_paced
from policies.scheduler.context import CycleContext
from policies.scheduler.job_events import JobEventHandler
from policies.scheduler.transitions import JobTransitions
from policies.scheduler.work_budget import EVENT_WORK, TASK_WORK
from policies.state.array_tasks import format_task_id
from policies.state.pool import PoolState
from policies.state.records import Job

PACE_INTERVAL_SECONDS = 15 * MINUTE  # a pace is recomputed this often, for new forecasts and capacity
MIN_TARGET_CHANGE_SECONDS = 5 * MINUTE


@dataclass(eq=False)
class ArrayExpander:
    _context: CycleContext
    _state: PoolState
    _transitions: JobTransitions
    _admission: AdmissionControl
    _job_events: JobEventHandler
    _dependencies: DependencyGraph
    _pacer: ArrayPacer

    def __post_init__(self) -> None:
        self._tracker = self._transitions.arrays
        self._flexible_arrays: dict[str, Job] = {}  # ready arrays with a `deadline` or `max_delay`
        self._paces: dict[str, tuple[tuple[object, ...], ArrayPace | None]] = {}  # with the inputs of each
        self._paced_ids: set[str] = set()  # those of them that share the free capacity
        self._finish_times: dict[str, float] | None = None  # by parent id; computed at most once in a cycle
        self._next_pace_time = math.inf

    def get_next_wake(self) -> float:
        return self._context.now if self._tracker.changed_arrays else self._next_pace_time

    def update_arrays(self) -> Iterator[None]:
        """Expand, pace or end each changed array. Yield whenever the work budget is exhausted."""
        context, changed = self._context, self._tracker.changed_arrays
        self._finish_times = None
        if context.now >= self._next_pace_time:
            self._paces.clear()
            arrays = [array for array in self._flexible_arrays.values() if array.end_time is None]
            self._flexible_arrays = {array.id: array for array in arrays}
            self._paced_ids.intersection_update(self._flexible_arrays)
            self._next_pace_time = context.now + PACE_INTERVAL_SECONDS if arrays else math.inf
            changed |= self._flexible_arrays
        while changed:
            yield from self._update_array(changed.pop(next(iter(changed))))
            context.budget.spent += TASK_WORK
            if context.pending_tasks:
                yield from context.run_pending_tasks()
            if context.budget.is_exhausted:
                yield

    def _update_array(self, array: Job) -> Iterator[None]:
        assert array.array
        if array.array.ended_count == array.array.task_count:
            self._end_array(array)
        elif array.array.is_cancelled:
            yield from self._cancel_tasks(array)
        elif array.id in self._tracker.ready_ids:
            if array.deadline is not None or array.max_delay is not None:
                self._flexible_arrays[array.id] = array
                self._next_pace_time = min(self._next_pace_time, self._context.now + PACE_INTERVAL_SECONDS)
                yield from self._update_pace(array)
            yield from self._expand_tasks(array)
        elif array.runtime_bound is not None:
            # The planner derives the deadlines of the array's parents from these two fields.
            task = self._admission.build_task(array, 0)
            self._state.update_job(array, runtime_bound=self._pacer.estimate_duration(array, task))
            if array.max_delay is not None and task.runtime_bound is not None:
                self._state.update_job(array, target_end_time=array.submit_time + array.max_delay + task.runtime_bound)

    def _cancel_tasks(self, array: Job) -> Iterator[None]:
        for task in [task for task in self._tracker.get_tasks(array).values() if task.stop_cause != "cancelled"]:
            self._job_events.cancel_job(task)
            self._context.budget.spent += TASK_WORK
            if self._context.budget.is_exhausted:
                yield

    def _expand_tasks(self, array: Job) -> Iterator[None]:
        assert array.spec.array
        state, budget, indexes = self._state, self._context.budget, array.spec.array.task_indexes
        pace = self._paces[array.id][1] if array.id in self._paces else None
        while (progress := array.array) and progress.expanded_count < progress.task_count:
            is_pool_full = state.unfinished_count >= self._context.scheduling.max_jobs
            if self._tracker.count_expandable_tasks(array) <= 0 or (is_pool_full and self._tracker.get_tasks(array)):
                return
            position, index = progress.expanded_count, indexes[progress.expanded_count]
            state.update_job(array, array=replace(progress, expanded_count=position + 1))
            if progress.is_unsuccessful(index):  # it was cancelled before its expansion
                continue
            if known_job := state.find_job(format_task_id(array.id, index)):
                self._adopt_task(array, index, known_job)
            else:
                task = self._admission.build_task(array, index)
                if pace:
                    task.target_end_time = _get_target_end_time(array, pace, max(position - pace.ended_count, 0))
                self._job_events.add_task(task)
            budget.spent += EVENT_WORK
            if budget.is_exhausted:
                yield

    def _adopt_task(self, array: Job, index: int, job: Job) -> None:
        """Count `job`, which has the id of task `index`, as that task if it was adopted after a restore."""
        if job.is_placeholder and job.end_time is None:
            self._state.update_job(job, array_index=index)
            self._tracker.register_job(job)
            self._tracker.record_start(job, job.placement_time)
        elif job.end_time is not None and job.submit_time >= array.submit_time:  # an archived placeholder has no flag
            self._tracker.count_outcome(array, (index,), job.state)
        else:
            reason = f"Task {index} counts as failed, since another job has the id {job.id}."
            self._state.append_timeline_entry(array, self._context.now, "updated", reason)
            self._tracker.count_outcome(array, (index,), "rejected")

    def _update_pace(self, array: Job) -> Iterator[None]:
        """Recompute the pace of `array` if it has expired, and route the tasks whose target end time has changed."""
        if is_paced(array):
            self._paced_ids.add(array.id)
        has_children = self._dependencies.has_children(array.id) or bool(
            self._dependencies.list_awaited_tasks(array.id)
        )
        inputs = array.deadline, array.max_delay, has_children, len(self._paced_ids)
        if array.id in self._paces and self._paces[array.id][0] == inputs:
            return
        pace = None
        if is_paced(array) or has_children or array.spec.give_up_after is not None:
            finish_time = self._compute_finish_time(array) if has_children else math.inf
            task = self._admission.build_task(array, 0)
            pace = self._pacer.compute_pace(array, task, finish_time, max(len(self._paced_ids), 1))
        self._paces[array.id] = inputs, pace
        if pace is None:
            return
        tasks = sorted(self._tracker.get_tasks(array).values(), key=lambda task: task.state == "waiting")
        for position, task in enumerate(tasks):
            target_time, previous_time = _get_target_end_time(array, pace, position), task.target_end_time
            if task.state != "waiting" or (previous_time and max(target_time, previous_time) < self._context.now):
                continue
            if previous_time is None or abs(target_time - previous_time) > MIN_TARGET_CHANGE_SECONDS:
                self._state.update_job(task, target_end_time=target_time)
                self._transitions.route_job(task)
                self._context.budget.spent += TASK_WORK
            if self._context.budget.is_exhausted:
                yield

    def _compute_finish_time(self, array: Job) -> float:
        """Return the time by which the dependent jobs of `array` or of any of its tasks need it to end."""
        if self._finish_times is None:
            deadlines = DependencyDeadlines(self._state)
            deadlines.scan_new_jobs()
            deadlines.update_finish_times()
            self._finish_times = deadlines.finish_times
        return self._finish_times.get(array.id, math.inf)

    def _end_array(self, array: Job) -> None:
        assert array.array
        progress = array.array
        counts: dict[Outcome, int] = {
            "failed": progress.failed_count,
            "cancelled": progress.cancelled_count,
            "finished": progress.finished_count,
        }
        outcome: Outcome = "cancelled" if progress.is_cancelled else next(name for name in counts if counts[name])
        if outcome == "finished":
            self._state.update_job(array, exit_code=0)
        summary = ", ".join(f"{count} {name}" for name, count in counts.items() if count)
        self._paces.pop(array.id, None)
        self._paced_ids.discard(array.id)
        self._transitions.end_job(array, outcome, f"All {progress.task_count} tasks have ended: {summary}.")


def _get_target_end_time(array: Job, pace: ArrayPace, position: int) -> float:
    """Return the target of `pace` for `position`. The first task must also start within the array's `give_up_after`."""
    assert array.array
    is_first = position == 0 and array.array.first_start_time is None
    start_limit = array.start_timeout_time - MIN_TARGET_CHANGE_SECONDS if is_first else math.inf
    return min(pace.get_target_end_time(position), start_limit + pace.batch_seconds)
