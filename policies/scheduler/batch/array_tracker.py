"""Keeps each array's progress consistent with its tasks, in the same journal entry as the task's transition."""

from collections.abc import Sequence

from msgspec.structs import replace

from policies.state.batch_records import ArrayProgress
from policies.state.lifecycle import JobState
from policies.state.pool import PoolState
from policies.state.records import Job

MAX_WAITING_TASKS = 100  # expanded and not started, for each array
MAX_WAITING_FLEXIBLE_TASKS = 500  # the planner plans these individually


class ArrayTracker:
    def __init__(self, state: PoolState) -> None:
        self._state = state
        self._tasks: dict[str, dict[str, Job]] = {}  # the unfinished tasks of each array id
        self.changed_arrays: dict[str, Job] = {}  # they may have tasks to expand, or may have ended
        self.ready_ids: set[str] = set()  # arrays that wait for no parent, queue or `start_after`

    def get_tasks(self, array: Job) -> dict[str, Job]:
        """Return the expanded, unfinished tasks of `array` by id. The caller must not modify the result."""
        return self._tasks.get(array.id, {})

    def count_expandable_tasks(self, array: Job) -> int:
        """Return the number of tasks that `max_running` and the limit on waiting tasks allow `array` to expand."""
        assert array.array
        assert array.spec.array
        active_count, max_running = len(self.get_tasks(array)), array.spec.array.max_running
        count = get_waiting_limit(array) - (active_count - array.array.running_count)
        return count if max_running is None else min(count, max_running - active_count)

    def register_job(self, job: Job) -> None:
        """Register a new or restored array or task."""
        if (array_id := job.array_id) is None:
            self.changed_arrays[job.id] = job
        else:
            self._tasks.setdefault(array_id, {})[job.id] = job

    def mark_ready(self, array: Job, now: float) -> None:
        self.ready_ids.add(array.id)
        self.changed_arrays[array.id] = array
        if array.code or not array.timeline:
            assert array.array
            self._state.update_job(array, code="", expected_start_time=None)
            reason = f"Its {array.array.task_count} tasks are queued as they become eligible."
            self._state.append_timeline_entry(array, now, "started", reason)

    def cancel_array(self, array: Job, now: float) -> None:
        """Count the unexpanded tasks of `array` as cancelled. The expander then cancels its expanded tasks."""
        assert array.array
        assert array.spec.array
        progress = array.array
        if progress.is_cancelled:
            return
        progress = replace(
            progress.mark_unsuccessful(array.spec.array.task_indexes[progress.expanded_count :]),
            is_cancelled=True,
            expanded_count=progress.task_count,
            cancelled_count=progress.cancelled_count
            + progress.task_count
            - progress.ended_count
            - len(self.get_tasks(array)),
        )
        self._state.update_job(array, array=progress)
        self._state.append_timeline_entry(array, now, "stopping", "It was cancelled.")
        self.changed_arrays[array.id] = array

    def record_start(self, task: Job, now: float) -> None:
        array, progress = self._get_array(task)
        progress = replace(progress, running_count=progress.running_count + 1)
        if progress.first_start_time is None:
            progress = replace(progress, first_start_time=now)
        if task.attempt == 1 and task.is_flexible and is_paced(array):
            progress = self._shift_baseline(task, progress, now)
        self._state.update_job(array, array=progress)
        is_expanded = progress.expanded_count == progress.task_count
        if not is_expanded and 2 * self.count_expandable_tasks(array) >= get_waiting_limit(array):
            self.changed_arrays[array.id] = array

    def record_stop(self, task: Job, now: float) -> None:
        array, progress = self._get_array(task)
        self._state.update_job(
            array, array=replace(progress, running_count=progress.running_count - 1, last_stop_time=now)
        )

    def record_end(self, job: Job) -> None:
        """Unregister an ended array, or count the outcome of an ended task."""
        if job.array_index is None:
            self._tasks.pop(job.id, None)
            self.changed_arrays.pop(job.id, None)
            self.ready_ids.discard(job.id)
            return
        array, progress = self._get_array(job)
        del self._tasks[array.id][job.id]
        if job.state == "failed" and not progress.failed_count:
            self._state.update_job(array, exit_code=job.exit_code, failure_cause=job.failure_cause)
        self.count_outcome(array, (job.array_index,), job.state)

    def count_outcome(self, array: Job, indexes: Sequence[int], outcome: JobState) -> None:
        """Add the tasks of `array` at `indexes`, which ended with `outcome`, to its progress."""
        assert array.array
        progress = array.array
        if outcome == "finished":
            progress = replace(progress, finished_count=progress.finished_count + len(indexes))
        elif outcome == "cancelled":
            progress = replace(progress, cancelled_count=progress.cancelled_count + len(indexes))
        else:
            progress = replace(progress, failed_count=progress.failed_count + len(indexes))
        if outcome != "finished":
            progress = progress.mark_unsuccessful(indexes)
        self._state.update_job(array, array=progress)
        self.changed_arrays[array.id] = array

    def _get_array(self, task: Job) -> tuple[Job, ArrayProgress]:
        array = self._state.jobs[task.spec.job.rpartition("_")[0]]
        assert array.array
        return array, array.array

    def _shift_baseline(self, task: Job, progress: ArrayProgress, now: float) -> ArrayProgress:
        """Set the ledger baseline of `task` earlier by the total time in which its whole array was deferred.

        A task that is expanded late was delayed by the deferral of its predecessors, though never deferred itself.
        """
        account = task.account
        region = account.baseline_region if account else None
        if account and region is not None and progress.running_count == 1:
            idle_seconds = now - max(account.baseline_start_time, progress.last_stop_time)
            progress = replace(progress, deferred_seconds=progress.deferred_seconds + max(idle_seconds, 0.0))
        if progress.deferred_seconds:
            self._state.update_account(
                task, baseline_region=region or task.region, baseline_start_time=now - progress.deferred_seconds
            )
        return progress


def get_waiting_limit(array: Job) -> int:
    return MAX_WAITING_TASKS if array.deadline is None and array.max_delay is None else MAX_WAITING_FLEXIBLE_TASKS


def is_paced(array: Job) -> bool:
    """Return whether `array` has more tasks than it expands at once, so that the planner never sees all of them."""
    assert array.array
    assert array.spec.array
    limit = get_waiting_limit(array)
    return array.array.task_count > min(limit, array.spec.array.max_running or limit)
