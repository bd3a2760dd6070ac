"""Selects the ended jobs that leave a pool's memory, and moves them to the digest and the ledger's sums. No I/O."""

from collections.abc import Iterator, Sequence
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

from policies.contract.values import HOUR, MINUTE
from policies.queries.archive_segments import ArchiveSegment, build_archive_segment, encode_job
from policies.queries.incremental import iter_batches
from policies.scheduler.cycle import Scheduler
from policies.state.job_digest import SegmentDigest
from policies.state.pool import PoolState
from policies.state.records import Job

SEGMENT_JOB_COUNT = 1_000
MAX_SEGMENT_BYTES = 2 * 2**20  # before compression
MAX_SEGMENT_SECONDS = HOUR  # a segment expires with its newest job
MAX_RESIDENT_SECONDS = 10 * MINUTE
MAX_SELECTED_JOBS = 20 * SEGMENT_JOB_COUNT
SEGMENTS_PER_LOAD = 2_000  # bounds the temporary copies


class PendingSegment(NamedTuple):
    jobs: list[Job]
    digest: SegmentDigest
    segment: ArchiveSegment


def is_archiving_due(state: PoolState, now: float) -> bool:
    jobs = state.ended_jobs
    return len(jobs) >= SEGMENT_JOB_COUNT or (bool(jobs) and (jobs[0].end_time or 0) < now - MAX_RESIDENT_SECONDS)


def select_ended_jobs(state: PoolState) -> list[Job]:
    """Return the oldest ended jobs: whole segments if there are enough. Some may have been replaced."""
    count = len(state.ended_jobs)
    whole_count = count - count % SEGMENT_JOB_COUNT or count
    return list(islice(state.ended_jobs, min(whole_count, MAX_SELECTED_JOBS)))


def build_segments(state: PoolState, jobs: Sequence[Job]) -> Iterator[PendingSegment]:
    """Yield the next segments of `state`, for those of `jobs` that it still has."""
    batch: dict[Job, bytes] = {}
    number, size_bytes, first_time = state.digest.last_number + 1, 0, 0.0
    for job in jobs:
        if state.jobs.get(job.spec.job) is not job:
            continue
        is_full = len(batch) >= SEGMENT_JOB_COUNT or size_bytes >= MAX_SEGMENT_BYTES
        if batch and (is_full or job.close_time > first_time + MAX_SEGMENT_SECONDS):
            yield _build_segment(state, number, batch)
            batch, number, size_bytes = {}, number + 1, 0
        first_time = first_time if batch else job.close_time
        batch[job] = record = encode_job(job)
        size_bytes += len(record)
    if batch:
        yield _build_segment(state, number, batch)


def iter_archived_batches(state: PoolState, jobs: Sequence[Job]) -> Iterator[list[Job]]:
    """Yield those of `jobs` that a segment already contains."""
    for batch in iter_batches(jobs, SEGMENT_JOB_COUNT) if any(state.digest.hidden_rows.values()) else ():
        yield list(filter(state.digest.contains_job, batch))


def apply_segment(scheduler: Scheduler, now: float, pending: PendingSegment) -> None:
    """Replace the jobs of a segment that Kafka has committed with their digest."""
    state = scheduler.state
    state.digest.add_segments([pending.digest])
    evict_jobs(scheduler, now, pending.jobs)
    for job in pending.jobs:
        if job.spec.job in state.jobs:  # a corrected submit has replaced it since
            state.digest.hide_row(job.spec.job)


def load_digests(state: PoolState, segments: list[SegmentDigest], now: float) -> list[int]:
    """Move the stored `segments` into the digest of the replayed `state`. Return those to delete, by number."""
    segments.sort(key=attrgetter("number"), reverse=True)
    while segments:
        state.digest.add_segments([segments.pop() for _ in range(min(len(segments), SEGMENTS_PER_LOAD))])
    deleted_numbers = state.digest.expire_segments(now)
    # Either the job replaced an archived one, or the previous owner archived it and did not journal its removal.
    for job_id in state.jobs:
        state.digest.hide_row(job_id)
    return deleted_numbers


def evict_jobs(scheduler: Scheduler, now: float, jobs: Sequence[Job]) -> None:
    """Remove the records of the archived `jobs`, except those that a later submit has replaced."""
    state, accounting = scheduler.state, scheduler.accounting
    jobs = [job for job in jobs if state.jobs.get(job.spec.job) is job]
    if jobs:
        accounting.archived_usage.add_jobs(now, jobs)
    accounting.open_usage.remove_jobs(jobs)
    state.archive_jobs(jobs)


def _build_segment(state: PoolState, number: int, records: dict[Job, bytes]) -> PendingSegment:
    jobs = sorted(records, key=attrgetter("spec.job"))
    segment = build_archive_segment(state.name, number, jobs, [records[job] for job in jobs])
    return PendingSegment(list(records), state.digest.build_segment(number, jobs), segment)
