"""An attempt whose outcome Kafka has not yet acknowledged: its state in its directory, and its events."""

import time
from contextlib import suppress
from typing import Any

import psutil

from policies.contract.events import JobEvent, JobFailed, JobFinished, JobStarted, JobStopped
from streams.executors.host.attempts import (
    AttemptDirectory,
    AttemptSpec,
    ExitRecord,
    ResourceLimits,
    read_json,
    write_json_atomically,
)
from streams.executors.host.supervision import kill_orphans

MAX_REASON_LENGTH = 1_000  # the limit on `reason` in `job.failed`


class LocalAttempt:
    def __init__(self, directory: AttemptDirectory, spec: AttemptSpec) -> None:
        self.directory, self.spec, self.name = directory, spec, directory.path.name
        self.creation_time = time.monotonic()
        self.start_time: float | None = None
        self.exit_record: ExitRecord | None = None
        self.is_launched = self.is_start_reported = self.is_stop_requested = False
        self._had_orphans = False

    @property
    def limits(self) -> ResourceLimits:
        return self.spec.process.limits if self.spec.process else ResourceLimits()

    def find_exit(self) -> ExitRecord | None:
        """Return the exit record if the attempt has ended, and write one if it has lost its supervisor.

        If the result is None and `is_launched` is False, no supervisor has run the attempt.
        """
        directory = self.directory
        if (exit_record := read_json(directory.exit_path, ExitRecord)) is None and directory.is_supervised:
            self.is_launched = True
            self.start_time = self.start_time or directory.read_start_time()
            return None
        self.start_time = self.start_time or directory.read_start_time()
        if exit_record := exit_record or read_json(directory.exit_path, ExitRecord):
            return exit_record
        if self.start_time is not None:
            self.is_launched = True
            if kill_orphans(directory, self.limits):
                self._had_orphans = True
                return None
            # Supervisors that leave the lock empty are of an earlier release, and record no liveness.
            alive_time = self.start_time if read_json(directory.lock_path, int) else time.time()
            alive_time = directory.alive_path.stat().st_mtime if directory.alive_path.exists() else alive_time
            reason = "the host restarted, or the job's supervisor was killed"
            exit_record = ExitRecord(
                "failed", time.time() if self._had_orphans else alive_time, reason, node_fault=True
            )
        elif self.is_stop_requested or self.spec.process is None:
            exit_record = ExitRecord("stopped", time.time())
        elif self.is_launched:
            exit_record = ExitRecord("failed", time.time(), "its supervisor could not start", node_fault=True)
        else:
            return None
        write_json_atomically(directory.exit_path, exit_record)
        return exit_record

    def build_events(self, node: str) -> list[JobEvent]:
        """Return the unacknowledged start and outcome, as reports from `node`."""
        spec, record = self.spec, self.exit_record
        events: list[JobEvent] = []
        fields: dict[str, Any] = {"job": spec.job, "attempt": spec.attempt, "replica": spec.replica}
        if spec.process:  # `node` lets a restored pool adopt the attempt, which a refused `place` must not cause
            fields["node"] = node
        if self.start_time is not None and not self.is_start_reported:
            events.append(JobStarted(time=self.start_time, **fields))
        if record is None:
            return events
        fields |= {"time": record.time, "exit_code": record.exit_code, **record.energy}
        if record.outcome == "finished":
            fields["exit_code"] = 0
            events.append(JobFinished(cpu_used=record.cpu_used, **fields))
        if record.outcome == "failed":
            log_hint = f"; its logs are in {self.directory.path}" * (self.start_time is not None)
            reason = f"{record.reason}{log_hint}"[:MAX_REASON_LENGTH]
            events.append(JobFailed(reason=reason, node_fault=record.node_fault, cause=record.cause, **fields))
        if self.is_stop_requested:
            events.append(JobStopped(**fields))
        return events


def measure_cpu_seconds(directory: AttemptDirectory) -> float | None:
    """Return the CPU time of the running processes of the attempt in `directory` and their children, or None."""
    with suppress(psutil.Error):
        if directory.is_supervised and (pid := read_json(directory.lock_path, int)):
            return sum(sum(process.cpu_times()[:4]) for process in psutil.Process(pid).children(recursive=True))
    return None
