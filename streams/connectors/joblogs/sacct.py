"""Parses the jobs in Slurm's `sacct --parsable2` output."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, tzinfo

from policies.contract.values import DAY, HOUR, MAX_DURATION_SECONDS, MAX_UNIX_SECONDS, MINUTE
from policies.errors import LowtideError
from streams.connectors.joblogs.jobs import JobLog, LoggedJob, LogOptions
from streams.connectors.joblogs.sacct_rows import MISSING_VALUES, TIME_COLUMNS, Row, read_rows
from streams.connectors.joblogs.tres import count_gpus, parse_gres, parse_quantity, parse_tres, sum_gres

ACTIVE_STATES = ("RUNNING", "SUSPENDED", "STOPPED", "CONFIGURING")
STILL_RUNNING = "were still running"

_DURATION = re.compile(r"(?:(\d{1,5})-)?(?:(\d{1,6}):)?(\d{1,2}):(\d{1,2}(?:\.\d+)?)")
_GROUPED_INTEGER = re.compile(r"[1-9]\d{0,2}(?:[.,'\s]\d{3})+")
_NATIVE_TIME = re.compile(r"\d+|\d{4}-\d\d-\d\d[T ]\d\d:[\d:]+")


@dataclass(slots=True)
class _SacctRecord:
    """One run of a job, or of one component of a heterogeneous job."""

    job: LoggedJob | str  # the job, or the reason that it is skipped
    shard_count: float = 0
    step_cpu_seconds: dict[str, float] = field(default_factory=dict)


def read_sacct(lines: Iterable[tuple[int, str]], options: LogOptions) -> JobLog:
    """Return the job log in `lines`, which are (line number, text) pairs that start with the header."""
    log = JobLog("sacct")
    records: dict[tuple[str, str], _SacctRecord] = {}
    latest_records: dict[str, _SacctRecord] = {}
    for line_number, row in _normalize_times(read_rows(lines, log.skip_unreadable_row), options.day_first):
        raw_id, is_step, step = (row.get("jobidraw") or row.get("jobid", "")).partition(".")
        try:
            if not raw_id[:1].isdigit():
                raise ValueError("there is no JobID")
            # Steps have no User, so this is a job id that a spreadsheet converted to a float.
            if step == "0" and raw_id not in latest_records and row.get("user"):
                is_step, row["jobid"] = "", row.get("jobid", raw_id).removesuffix(".0")
            if not is_step:
                # A requeue keeps the id and resets Submit. The same job in two exports is counted once.
                key = raw_id, row.get("submit") or row.get("eligible", "")
                record = _parse_record(row, options.zone)
                if key not in records or not isinstance(record.job, str):
                    records[key] = record
                latest_records[raw_id] = records[key]
            elif raw_id in latest_records:
                latest_records[raw_id].step_cpu_seconds[step] = _parse_duration(row, "TotalCPU") or 0
            else:
                log.skipped["are steps of jobs that the log lacks"] += 1
        except ValueError as error:
            # The placeholder prevents the job's steps from being counted as skipped too.
            latest_records.setdefault(raw_id, _SacctRecord("could not be read"))
            log.skip_unreadable_row(line_number, f'job "{(row.get("jobid") or raw_id)[:40]}": {error}')
    for job in _merge_components(_finish_jobs(list(records.values()), options.shards_per_gpu, log)):
        log.add_job(job)
    if not any(job.gpu for job in log.jobs):
        log.notes.append(
            "No job has a GPU. sacct records GPUs, in AllocTRES, only if AccountingStorageTRES in slurm.conf has "
            "gres/gpu. If these jobs used GPUs, their energy is underestimated."
        )
    return log


def _normalize_times(rows: Iterator[tuple[int, Row]], day_first: bool | None) -> Iterator[tuple[int, Row]]:
    """Yield `rows` with spreadsheet-formatted dates converted to ISO 8601.

    Unless `day_first` is given, the day and month order is inferred from all remaining rows.
    """
    for line_number, row in rows:
        if not _list_reformatted_times(row):
            yield line_number, row
            continue
        import pandas as pd

        from streams.formats.tables.cells import CellError
        from streams.formats.tables.times import parse_times

        remaining = [(line_number, row), *rows]
        texts = list(dict.fromkeys(text for _, other_row in remaining for text in _list_reformatted_times(other_row)))
        replacements = {}
        try:
            for text, seconds, is_absolute in zip(texts, *parse_times(pd.Series(texts), day_first), strict=True):
                if not math.isnan(seconds):
                    timestamp = datetime.fromtimestamp(seconds, UTC)
                    replacements[text] = (timestamp if is_absolute else timestamp.replace(tzinfo=None)).isoformat()
        except CellError as error:
            reformatted_count = sum(bool(_list_reformatted_times(other_row)) for _, other_row in remaining)
            if 2 * reformatted_count > len(remaining) + line_number - 2:
                line_number = next(line for line, other_row in remaining if error.value in other_row.values())
                raise LowtideError(f"line {line_number}: {error.value!r} {error.problem}.") from None
        for line, other_row in remaining:
            yield (
                line,
                other_row
                | {name: replacements[other_row[name]] for name in TIME_COLUMNS if other_row.get(name) in replacements},
            )


def _list_reformatted_times(row: Row) -> list[str]:
    return [text for name in TIME_COLUMNS if (text := _get_cell(row, name)) and not _NATIVE_TIME.fullmatch(text)]


def _finish_jobs(records: list[_SacctRecord], shards_per_gpu: int | None, log: JobLog) -> Iterator[LoggedJob]:
    """Yield the jobs of `records` with step CPU time added, and shards divided by `shards_per_gpu`."""
    shard_counts = [
        record.shard_count / record.job.node_count
        for record in records
        if record.shard_count and not isinstance(record.job, str)
    ]
    if shard_counts and shards_per_gpu is None:
        shards_per_gpu = math.ceil(max(shard_counts))
        log.notes.append(
            f"Assumed: a GPU has {shards_per_gpu:,} of gres/shard, the most that a job held on one node "
            "(--shards-per-gpu)."
        )
    for record in records:
        if isinstance(job := record.job, str):
            log.skipped[job] += 1
            continue
        if record.shard_count and shards_per_gpu:
            job = replace(job, gpu=record.shard_count / shards_per_gpu)
        if not job.cpu_seconds and record.step_cpu_seconds:
            job = replace(job, cpu_seconds=sum(record.step_cpu_seconds.values()) or None)
        yield job


def _merge_components(jobs: Iterable[LoggedJob]) -> Iterator[LoggedJob]:
    """Yield `jobs`, merging heterogeneous components such as `3+0` and `3+1` and summing their resources."""
    runs: dict[tuple[str, int], list[LoggedJob]] = {}
    run_counts = Counter[str]()
    for job in jobs:
        if "+" in job.id:
            run_counts[job.id] += 1  # a requeue repeats each component
            runs.setdefault((job.id.partition("+")[0], run_counts[job.id]), []).append(job)
        else:
            yield job
    for (job_id, _), components in runs.items():
        start_time = min(job.start_time for job in components)
        yield replace(
            components[0],
            id=job_id,
            submit_time=min(job.submit_time for job in components),
            start_time=start_time,
            runtime_seconds=max(job.start_time + job.runtime_seconds for job in components) - start_time,
            cpu=sum(job.cpu for job in components),
            memory_bytes=sum(job.memory_bytes for job in components),
            gpu=sum(job.gpu for job in components),
            node_count=sum(job.node_count for job in components),
            time_limit_seconds=max(job.time_limit_seconds or 0 for job in components) or None,
            cpu_seconds=sum(job.cpu_seconds or 0 for job in components) or None,
        )


def _parse_record(row: Row, zone: tzinfo) -> _SacctRecord:
    eligible_time = _get_first_present(_parse_time(row, "Eligible", zone), _parse_time(row, "Submit", zone))
    start, state = _parse_time(row, "Start", zone, eligible_time), row.get("state", "").upper()
    if start is None or state == "PENDING":
        return _SacctRecord("never started")
    if state in ACTIVE_STATES or (not state and row.get("end", "").lower() == "unknown"):
        return _SacctRecord(STILL_RUNNING)
    runtime = _get_first_present(_parse_count(row, "ElapsedRaw"), _parse_duration(row, "Elapsed"))
    if runtime is None and (end := _parse_time(row, "End", zone, start)) is not None:
        runtime = end - start
    if not runtime or runtime < 0:
        return _SacctRecord("ran for no time")
    if runtime > MAX_DURATION_SECONDS:
        raise ValueError("the job ran for more than 10 years")
    allocated = _parse_tres(row, "AllocTRES")
    requested = _parse_tres(row, "ReqTRES")
    resources = requested | allocated
    cpu = resources.get("cpu") or _find_count(row, "AllocCPUS", "NCPUS", "ReqCPUS")
    if not cpu:
        return _SacctRecord("held no CPU")
    node_count = max(1, int(resources.get("node") or _find_count(row, "NNodes", "AllocNodes") or 1))
    # Before Slurm 20.11, AllocGRES has the job's total and ReqGRES the request for each node.
    sources = (allocated, _parse_gres(row, "AllocGRES", 1), requested, _parse_gres(row, "ReqGRES", node_count))
    gres = next((source for source in sources if any(amount for name, amount in source.items() if "/" in name)), {})
    limit_minutes = _parse_count(row, "TimelimitRaw")
    job = LoggedJob(
        id=row.get("jobid") or row["jobidraw"],
        submit_time=min(eligible_time or start, start),
        start_time=start,
        runtime_seconds=runtime,
        cpu=cpu,
        memory_bytes=math.ceil(resources.get("mem") or _parse_requested_memory(row, cpu, node_count)),
        gpu=count_gpus(gres),
        node_count=node_count,
        time_limit_seconds=limit_minutes * MINUTE if limit_minutes else _parse_duration(row, "Timelimit"),
        cpu_seconds=_parse_duration(row, "TotalCPU"),
        user=row.get("user") or None,
        name=row.get("jobname") or None,
        partition=row.get("partition") or None,
    )
    return _SacctRecord(job, 0 if job.gpu else sum_gres(gres, "shard"))


def _parse_gres(row: Row, column: str, node_count: int) -> dict[str, float]:
    """Return the GRES list in `column`, such as `gpu:v100:2`, as totals for `node_count` nodes by TRES name."""
    text = (_get_cell(row, column) or "").lower()
    return parse_gres(text, 1 if "per_job" in text else node_count)


def _get_first_present(*values: float | None) -> float | None:
    return next((value for value in values if value is not None), None)


def _get_cell(row: Row, column: str) -> str | None:
    text = row.get(column.lower(), "")
    return None if text.lower() in MISSING_VALUES else text


def _parse_time(row: Row, column: str, zone: tzinfo, earliest: float | None = None) -> float | None:
    """Return the Unix time in `column`, or None if it is empty.

    An ambiguous local time in `zone` resolves to its first occurrence not before `earliest`.
    """
    if (text := _get_cell(row, column)) is None:
        return None
    try:
        if text.isdigit():
            time = float(text)
        else:
            timestamp = datetime.fromisoformat(text)
            timestamp = timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=zone)
            if (time := timestamp.timestamp()) < (earliest or 0):
                time = timestamp.replace(fold=1).timestamp()
    except (ValueError, OverflowError):
        time = -1
    if not 1e8 <= time <= MAX_UNIX_SECONDS:
        raise ValueError(f'{column} is "{text[:40]}", not a time like 2026-03-02T08:00:00: unset SLURM_TIME_FORMAT')
    return time


def _parse_duration(row: Row, column: str) -> float | None:
    if (text := _get_cell(row, column)) is None:
        return None
    if not (match := _DURATION.fullmatch(text)):
        raise ValueError(f'{column} is "{text[:40]}", not a duration like 1-02:30:00')
    return sum(float(part or 0) * unit for part, unit in zip(match.groups(), (DAY, HOUR, MINUTE, 1), strict=True))


def _find_count(row: Row, *columns: str) -> float | None:
    """Return the first non-zero count among `columns` of `row`, or None."""
    return next(filter(None, (_parse_count(row, column) for column in columns)), None)


def _parse_count(row: Row, column: str) -> float | None:
    """Return the number in `column`, or None. A separator before three digits is a thousands separator."""
    if (text := _get_cell(row, column)) is None:
        return None
    return parse_quantity(
        re.sub(r"\D", "", text) if _GROUPED_INTEGER.fullmatch(text) else text.replace(",", "."), column
    )


def _parse_tres(row: Row, column: str) -> dict[str, float]:
    return parse_tres(_get_cell(row, column) or "", column)


def _parse_requested_memory(row: Row, cpu: float, node_count: int) -> float:
    """Return `ReqMem` in bytes. Before Slurm 21.08, the suffix `c` multiplies it by `cpu`, and `n` by `node_count`."""
    text = (_get_cell(row, "ReqMem") or "0").rstrip("?")
    return parse_quantity(text.rstrip("cn") or "0", "ReqMem", "M") * {"c": cpu, "n": node_count}.get(text[-1:], 1)
