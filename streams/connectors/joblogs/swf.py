"""The Standard Workload Format of the Parallel Workloads Archive."""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

from policies.contract.values import MAX_DURATION_SECONDS, MAX_UNIX_SECONDS
from streams.connectors.joblogs.jobs import JobLog, LoggedJob

PARTIAL_EXECUTION_STATUSES = (2, 3, 4)  # parts of a checkpointed job, which also has a summary line
_HEADER = re.compile(r"\W*(UnixStartTime|MaxProcs|MaxNodes)\W+(\d{1,12})\b", re.IGNORECASE)


class _SwfRecord(NamedTuple):
    """One SWF job line. -1 means unknown, and memory is in KiB per processor."""

    job: float
    submit: float
    wait: float
    run: float
    processors: float
    cpu_seconds: float
    memory_used: float
    requested_processors: float
    requested_time: float
    requested_memory: float
    status: float
    user: float
    group: float
    program: float
    queue: float
    partition: float
    preceding_job: float
    think_time: float


def is_comment(line: str) -> bool:
    return line.lstrip(' \t"').startswith((";", "#"))


def is_header(line: str) -> bool:
    return bool(_HEADER.match(line))


def is_job_line(line: str) -> bool:
    return _parse_record(line) is not None


def read_swf(lines: Iterable[tuple[int, str]]) -> JobLog:
    log, header = JobLog("SWF"), {"unixstarttime": 0}
    for line_number, line in lines:
        if is_comment(line) or not line.strip(",| \t\x1a"):
            if match := _HEADER.match(line):
                header[match[1].lower()] = int(match[2])
        elif (row := _parse_record(line)) is None:
            log.skip_unreadable_row(line_number, "it is neither a `;` comment nor a job's 18 numbers")
        elif cause := _get_skip_reason(row):
            log.skipped[cause] += 1
        elif row.submit + header["unixstarttime"] > MAX_UNIX_SECONDS or max(row.run, row.wait) > MAX_DURATION_SECONDS:
            log.skip_unreadable_row(line_number, "a time is too large: SWF counts in seconds")
        else:
            log.add_job(_build_job(row, header["unixstarttime"]))
    log.processor_count = header.get("maxprocs") or header.get("maxnodes")
    return log


def _parse_record(line: str) -> _SwfRecord | None:
    fields = line.split()
    if len(fields) != len(_SwfRecord._fields):  # saved from a spreadsheet
        fields = line.strip(",;| \t").split(max(",;|", key=line.count))
    try:
        row = _SwfRecord._make(float(text.strip(' "').replace("\u2212", "-")) for text in fields)
    except (TypeError, ValueError):
        return None
    return row if all(abs(value) < 1e15 for value in row) else None


def _get_skip_reason(row: _SwfRecord) -> str | None:
    if row.status in PARTIAL_EXECUTION_STATUSES:
        return "are parts of checkpointed jobs"
    if row.run <= 0:
        return "ran for no time"
    if max(row.processors, row.requested_processors) <= 0:
        return "held no CPU"
    return "have no submit time" if row.submit < 0 else None


def _build_job(row: _SwfRecord, start_time: float) -> LoggedJob:
    cpu = row.processors if row.processors > 0 else row.requested_processors
    memory_kib = row.requested_memory if row.requested_memory > 0 else max(row.memory_used, 0)
    return LoggedJob(
        id=f"{row.job:.0f}",
        submit_time=start_time + row.submit,
        start_time=start_time + row.submit + max(row.wait, 0),
        runtime_seconds=row.run,
        cpu=cpu,
        memory_bytes=math.ceil(memory_kib * 1024 * cpu),
        time_limit_seconds=row.requested_time if row.requested_time > 0 else None,
        cpu_seconds=row.cpu_seconds * cpu if row.cpu_seconds > 0 else None,
        user=_format_label("user", row.user),
        name=_format_label("program", row.program),
        partition=_format_label("", row.queue if row.queue >= 0 else row.partition),
    )


def _format_label(prefix: str, number: float) -> str | None:
    return f"{prefix}{number:.0f}" if number >= 0 else None
