"""The journalled records of job arrays, schedules and maintenance windows."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from policies.contract.events import ScheduleUpdated


class ArrayProgress(Struct, frozen=True, omit_defaults=True, gc=False):
    """The progress of an array. Only its `expanded_count` first tasks have had a job record."""

    task_count: int
    expanded_count: int = 0
    running_count: int = 0  # tasks with a live attempt
    finished_count: int = 0
    failed_count: int = 0  # includes rejected tasks
    cancelled_count: int = 0
    unsuccessful_bitmap: bytes = b""  # bit `index % 8` of byte `index // 8` is set if that task did not finish
    first_start_time: float | None = None
    last_stop_time: float = 0.0  # of any task
    deferred_seconds: float = 0.0  # the total time in which the planner let none of its tasks run
    is_cancelled: bool = False

    @property
    def ended_count(self) -> int:
        return self.finished_count + self.failed_count + self.cancelled_count

    @property
    def waiting_count(self) -> int:
        """The number of tasks that are neither live nor ended, including unexpanded tasks."""
        return self.task_count - self.ended_count - self.running_count

    def is_unsuccessful(self, index: int) -> bool:
        offset, bit = divmod(index, 8)
        return offset < len(self.unsuccessful_bitmap) and bool(self.unsuccessful_bitmap[offset] >> bit & 1)

    def mark_unsuccessful(self, indexes: Sequence[int]) -> "ArrayProgress":
        """Return a copy in which the bits of the ascending `indexes` are set."""
        if not indexes:
            return self
        bitmap = bytearray(self.unsuccessful_bitmap.ljust(indexes[-1] // 8 + 1, b"\0"))
        for index in indexes:
            bitmap[index >> 3] |= 1 << (index & 7)
        return replace(self, unsuccessful_bitmap=bytes(bitmap))

    def list_unsuccessful_indexes(self) -> list[int]:
        """Return the index of each task that failed, was rejected or was cancelled: the `indexes` of a rerun."""
        bitmap = self.unsuccessful_bitmap
        return [8 * offset + bit for offset, byte in enumerate(bitmap) if byte for bit in range(8) if byte >> bit & 1]


class Schedule(Struct, frozen=True, omit_defaults=True):
    """A schedule. Without `spec` it is a tombstone, which makes a redelivered `schedule.updated` stale."""

    spec: ScheduleUpdated | None
    change_time: float  # of the event that last set `spec`
    next_start_time: float | None = None  # of the first period that has no decision yet
    last_start_time: float | None = None  # of the latest period that has a decision
    last_job: str | None = None  # the latest job that it submitted and that was admitted


class MaintenanceWindow(NamedTuple):
    """An interval in which a node runs no work. Without `end`, it lasts until `node.resume`."""

    start: float
    end: float | None


def merge_windows(windows: Iterable[MaintenanceWindow]) -> tuple[MaintenanceWindow, ...]:
    """Return the union of `windows` as disjoint windows, ordered by time."""
    merged: list[MaintenanceWindow] = []
    for window in sorted(windows, key=lambda window: window.start):
        if not merged or (merged[-1].end is not None and merged[-1].end < window.start):
            merged.append(window)
        elif merged[-1].end is not None and (window.end is None or window.end > merged[-1].end):
            merged[-1] = merged[-1]._replace(end=window.end)
    return tuple(merged)
