"""Detects a restore of Kafka's data from a backup, and resumes scheduling safely after it."""

from pathlib import Path
from typing import TYPE_CHECKING
from uuid import uuid4

if TYPE_CHECKING:
    from policies.scheduler.cycle import Scheduler

MAX_DECISIONS_PER_SECOND = 10**6


def resume_after_restore(scheduler: "Scheduler", restore_time: float, now: float) -> None:
    """Skip the decision ids issued since the backup, and pause placement until executors have reported.

    Executors ignore decision ids that they have processed. The last sequence number is lost with the journal, so
    numbering resumes from a multiple of `restore_time`, which exceeds any earlier sequence number.
    """
    state, first_sequence = scheduler.state, int(restore_time) * MAX_DECISIONS_PER_SECOND
    if state.sequence < first_sequence or now < restore_time + scheduler.scheduling.silent_after:
        scheduler.pause_after_restore(now)
    state.sequence = max(state.sequence, first_sequence)


class RestoreMarker:
    """Detects that a data directory is a copy: a copied file has a new `st_ctime`, which cannot be preserved."""

    def __init__(self, data_directory: Path) -> None:
        self._token_file, self._ctime_file = data_directory / "restore.token", data_directory / "restore.ctime"

    def is_copied(self) -> bool:
        try:
            return self._ctime_file.read_text() != self._read_token_ctime()
        except FileNotFoundError:
            return False

    def renew_token(self) -> None:
        """Write a new random token and record its ctime. New content prevents rsync from skipping the file."""
        self._token_file.write_text(uuid4().hex)
        self._ctime_file.write_text(self._read_token_ctime())

    def _read_token_ctime(self) -> str:
        return str(self._token_file.stat().st_ctime_ns)
