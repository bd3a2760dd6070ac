"""The format-independent representation of a job log."""

from collections import Counter
from dataclasses import dataclass, field, replace
from datetime import UTC, tzinfo

from policies.errors import LowtideError

MAX_JOBS = 10_000_000
MAX_REPORTED_ROWS = 20


@dataclass(frozen=True)
class LogOptions:
    """Parsing options that a job log does not specify."""

    zone: tzinfo = UTC
    day_first: bool | None = None
    shards_per_gpu: int | None = None


@dataclass(frozen=True, slots=True)
class LoggedJob:
    """A job that ran to its end. Resources are totals over its nodes."""

    id: str
    submit_time: float
    start_time: float
    runtime_seconds: float
    cpu: float
    memory_bytes: int = 0
    gpu: float = 0
    node_count: int = 1
    time_limit_seconds: float | None = None
    cpu_seconds: float | None = None
    user: str | None = None
    name: str | None = None
    partition: str | None = None


@dataclass
class JobLog:
    format: str
    jobs: list[LoggedJob] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)
    """The number of skipped rows, by cause."""
    processor_count: int | None = None
    """The cluster's processor count, if the log states it."""
    unreadable_rows: list[str] = field(default_factory=list)
    """The line number and cause of the first `MAX_REPORTED_ROWS` unparsable rows."""
    notes: list[str] = field(default_factory=list)
    """Assumptions and warnings to show to the user."""
    _id_counts: Counter[str] = field(default_factory=Counter)

    def skip_unreadable_row(self, line_number: int, cause: str) -> None:
        self.skipped["could not be read"] += 1
        if len(self.unreadable_rows) < MAX_REPORTED_ROWS:
            self.unreadable_rows.append(f"line {line_number}: {cause}")

    def add_job(self, job: LoggedJob) -> None:
        """Append `job`. A repeated id, as after a requeue, gets the suffix `#2`, `#3` and so on."""
        if len(self.jobs) >= MAX_JOBS:
            raise LowtideError(f"the log has more than {MAX_JOBS:,} jobs: import a shorter period")
        self._id_counts[job.id] = run_count = self._id_counts[job.id] + 1
        self.jobs.append(job if run_count == 1 else replace(job, id=f"{job.id}#{run_count}"))
