"""Maps between an array and the ids of its tasks, which have no record until they are expanded."""

from bisect import bisect_left
from collections.abc import Mapping

from policies.state.records import Job

MAX_INDEX_DIGITS = 7


def format_task_id(array_id: str, index: int) -> str:
    return f"{array_id}_{index}"


def parse_task_id(job_id: str) -> tuple[str, int] | None:
    """Return the array id and index for which `format_task_id` returns `job_id`, or None."""
    array_id, _, digits = job_id.rpartition("_")
    if not (array_id and digits.isdecimal() and len(digits) <= MAX_INDEX_DIGITS):
        return None
    return (array_id, int(digits)) if str(int(digits)) == digits else None


def find_unexpanded_task(jobs: Mapping[str, Job], job_id: str) -> tuple[Job, int] | None:
    """Return the unfinished array in `jobs` that has yet to expand the task `job_id`, and that task's index."""
    if (parsed := parse_task_id(job_id)) is None or (array := jobs.get(parsed[0])) is None:
        return None
    if array.array is None or array.spec.array is None or array.end_time is not None:
        return None
    index, indexes = parsed[1], array.spec.array.task_indexes
    position = bisect_left(indexes, index, array.array.expanded_count)
    is_task = position < len(indexes) and indexes[position] == index
    return (array, index) if is_task and not array.array.is_unsuccessful(index) else None
