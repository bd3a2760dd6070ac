"""A compact record of each archived job, for duplicate detection, dependencies and late events.

Jobs are archived in numbered segments. A row has 40 bytes, and the rows are in hash buckets, oldest first.
"""

import hashlib
import struct
import sys
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple, get_args

import numpy as np
from msgspec import Struct, structs

from policies.contract.events import JobSubmitted
from policies.contract.queries import hash_submit
from policies.contract.values import DAY
from policies.state.lateness import get_lateness
from policies.state.lifecycle import JobState
from policies.state.records import Job

RETENTION_SECONDS = 7 * DAY
MAX_OUTCOMES = 500_000  # of expired jobs, for dependencies
KEY_BYTES = 8
SUBMIT_HASH_DIGITS = 8
# These two are stored by index. A rejection's code matters only if it is one of those listed.
STATES: tuple[JobState, ...] = get_args(JobState)
CODES = ("", "invalid", "dependency", "gave_up")

_ROW = struct.Struct("<8s8sdIIHHBB?x")
_SEGMENT_NUMBER, _SEGMENT_NUMBER_OFFSET = struct.Struct("<I"), 24


class DigestRow(NamedTuple):
    key: bytes
    submit_digest: bytes
    end_time: float
    segment_number: int
    attempt: int
    queue_index: int
    replica_count: int
    state_index: int
    code_index: int
    is_late: bool


class SegmentDigest(Struct, omit_defaults=True):
    """The stored digest of one segment. In memory, its `rows` have moved to the buckets."""

    pool: str
    number: int
    close_time: float  # of its newest job
    id_range: tuple[str, str]
    arrival_range: tuple[int, int]
    queues: list[str]
    state_counts: dict[JobState, int]
    problem_times: dict[str, list[float]]  # the sorted end times of its "failed", "rejected" and "late" jobs
    rows: bytes = b""
    replaced_rows: dict[str, DigestRow] = {}  # by job id: rows of earlier segments whose id this one reuses
    array_counts: dict[JobState, int] = {}  # those of `state_counts` that stand for their tasks


def is_expanded_array(job: Job) -> bool:
    """Return whether `job` is an array with task records, which are counted in its place."""
    return job.array is not None and job.array.expanded_count > 0


def hash_job_id(job_id: str) -> bytes:
    return hashlib.blake2b(job_id.encode(), digest_size=KEY_BYTES).digest()


def hash_invalid_submit(reason: str) -> bytes:
    """Return the `submit_digest` of a job whose invalid submit was rejected with `reason`."""
    return hash_job_id(reason)


def matches_submit_digest(digest: bytes, submit_hash: str, is_queue_implied: bool = False) -> bool:
    """Return whether `submit_hash`, from `hash_submit`, matches `digest`.

    With `is_queue_implied`, the hashed submit may have left out the queue that intake filled in.
    """
    prefix, digits = submit_hash[:SUBMIT_HASH_DIGITS], digest.hex()
    return prefix == digits[:SUBMIT_HASH_DIGITS] or (is_queue_implied and prefix == digits[SUBMIT_HASH_DIGITS:])


def _compute_submit_digest(job: Job) -> bytes:
    if job.code == "invalid" and job.timeline:
        return hash_invalid_submit(job.timeline[-1].reason)
    spec = job.spec
    digits = implied_digits = hash_submit(spec, is_payload_hashed=True)[:SUBMIT_HASH_DIGITS]
    if spec.queue == spec.within_queue:
        implied_digits = hash_submit(structs.replace(spec, queue="default"), is_payload_hashed=True)[
            :SUBMIT_HASH_DIGITS
        ]
    return bytes.fromhex(digits + implied_digits)


class JobDigest:
    def __init__(self, pool: str) -> None:
        self._pool = pool
        self.segments: dict[int, SegmentDigest] = {}  # by consecutive numbers
        self.last_number = 0
        self.first_retained_number = 1  # earlier segments have expired, and provide only outcomes
        self.hidden_rows: dict[int, dict[str, DigestRow]] = {}  # by segment and job id: another record has the id
        self._first_number = 1
        self._expired_count = 0
        self._buckets: dict[int, bytearray] = {}
        self._last_unknown_id: str | None = None  # a submit looks up its id more than once

    @property
    def has_retained_jobs(self) -> bool:
        return self.first_retained_number <= self.last_number

    def list_retained_segments(self) -> list[SegmentDigest]:
        return [segment for number, segment in self.segments.items() if number >= self.first_retained_number]

    def find_row(self, job_id: str) -> DigestRow | None:
        """Return the newest row of `job_id`, which may have expired, or None."""
        if not self._buckets or job_id == self._last_unknown_id:
            return None
        if (row := self._find_row(hash_job_id(job_id))) is None:
            self._last_unknown_id = job_id
        return row

    def find_retained_row(self, job_id: str) -> DigestRow | None:
        row = self.find_row(job_id)
        return row if row and row.segment_number >= self.first_retained_number else None

    def get_job_state(self, job_id: str) -> JobState | None:
        return STATES[row.state_index] if (row := self.find_row(job_id)) else None

    def find_job(self, job_id: str) -> Job | None:
        """Return a partial record of the retained job `job_id`, with `submit_digest` set, or None."""
        if (row := self.find_retained_row(job_id)) is None:
            return None
        queue, end_time = self.segments[row.segment_number].queues[row.queue_index], row.end_time
        spec = JobSubmitted(time=end_time, pool=self._pool, job=job_id, cpu=0, queue=queue, replicas=row.replica_count)
        job = Job(spec, end_time, state=STATES[row.state_index], code=CODES[row.code_index], attempt=row.attempt)
        job.end_time, job.submit_digest = end_time, row.submit_digest
        return job

    def contains_job(self, job: Job) -> bool:
        """Return whether the ended `job` itself, and not an earlier job with its id, has a row."""
        return (row := self.find_row(job.spec.job)) is not None and row.end_time == job.end_time

    def hide_row(self, job_id: str) -> None:
        """Exclude any row of `job_id` from counts and searches, since the store has a record with that id."""
        if row := self.find_retained_row(job_id):
            self.hidden_rows.setdefault(row.segment_number, {})[job_id] = row

    def unhide_row(self, job_id: str) -> None:
        if self.hidden_rows and (row := self.find_row(job_id)):
            self.hidden_rows.get(row.segment_number, {}).pop(job_id, None)

    def build_segment(self, number: int, jobs: Sequence[Job]) -> SegmentDigest:
        """Return the digest of the ended `jobs`, which must be ordered by id."""
        queues: dict[str, int] = {}
        problem_times: dict[str, list[float]] = {}
        rows, replaced_rows = [], {}
        for job in jobs:
            spec, end_time = job.spec, job.end_time or 0.0
            key, is_late = hash_job_id(spec.job), get_lateness(job, end_time) is not None
            if self.hidden_rows and (row := self._find_row(key)):
                replaced_rows[spec.job] = row
            if job.state in ("failed", "rejected") and not is_expanded_array(job):
                problem_times.setdefault(job.state, []).append(end_time)
            if is_late:
                problem_times.setdefault("late", []).append(end_time)
            queue_index = queues.setdefault(spec.queue, len(queues))
            indexes = STATES.index(job.state), CODES.index(job.code) if job.code in CODES else 0
            identity = key, _compute_submit_digest(job), end_time, number
            rows.append(_ROW.pack(*identity, job.attempt, queue_index, spec.replicas, *indexes, is_late))
        arrival_indexes = [job.arrival_index for job in jobs]
        return SegmentDigest(
            self._pool,
            number,
            max(job.close_time for job in jobs),
            (jobs[0].id, jobs[-1].id),
            (min(arrival_indexes), max(arrival_indexes)),
            list(queues),
            dict(Counter(job.state for job in jobs)),
            {kind: sorted(times) for kind, times in problem_times.items()},
            b"".join(rows),
            replaced_rows,
            dict(Counter(job.state for job in jobs if is_expanded_array(job))),
        )

    def add_segments(self, segments: Iterable[SegmentDigest]) -> None:
        """Add `segments`, which must be ordered by number."""
        rows = np.frombuffer(b"".join(map(self._register_segment, segments)), np.uint8).reshape(-1, _ROW.size)
        if not len(rows):
            return
        self._last_unknown_id = None
        bucket_indexes = np.ascontiguousarray(rows[:, :2]).view("<u2").ravel()
        order = np.argsort(bucket_indexes, kind="stable")
        indexes, counts = np.unique(bucket_indexes, return_counts=True)
        ordered_rows, start = rows.take(order, axis=0).ravel().data, 0
        for index, end in zip(indexes.tolist(), (counts.cumsum() * _ROW.size).tolist(), strict=True):
            bucket = self._buckets.setdefault(index, bytearray())
            bucket += ordered_rows[start:end]
            while _SEGMENT_NUMBER.unpack_from(bucket, _SEGMENT_NUMBER_OFFSET)[0] < self._first_number:
                del bucket[: _ROW.size]
            start = end

    def expire_segments(self, now: float) -> list[int]:
        """Expire the segments older than `RETENTION_SECONDS`. Delete those beyond `MAX_OUTCOMES`, and list them."""
        segments, deleted_numbers = self.segments, []
        while (segment := segments.get(self.first_retained_number)) and segment.close_time < now - RETENTION_SECONDS:
            self.first_retained_number += 1
            self.hidden_rows.pop(segment.number, None)
            self._expired_count += sum(segment.state_counts.values())
        while self._expired_count > MAX_OUTCOMES:
            job_count = sum(segments[self._first_number].state_counts.values())
            if self._expired_count - job_count < MAX_OUTCOMES:
                break
            deleted_numbers.append(segments.pop(self._first_number).number)
            self._first_number, self._expired_count = next(iter(segments)), self._expired_count - job_count
        return deleted_numbers

    def count_jobs(self, since: float) -> tuple[Counter[str], Counter[str]]:
        """Return the retained jobs by state and as "late", in all and among the problems that ended from `since`."""
        counts, recent_counts = Counter[str](), Counter[str]()
        for segment in self.list_retained_segments():
            for state, count in segment.state_counts.items():
                counts[state] += count - segment.array_counts.get(state, 0)
            for kind, times in segment.problem_times.items():
                recent_counts[kind] += len(times) - bisect_left(times, since)
            counts["late"] += len(segment.problem_times.get("late", ()))
        for row in (row for rows in self.hidden_rows.values() for row in rows.values()):
            kinds = [STATES[row.state_index], *["late"] * row.is_late]
            counts.subtract(kinds)
            recent_counts.subtract(kinds if row.end_time >= since else ())
        return counts, recent_counts

    def _register_segment(self, segment: SegmentDigest) -> bytes:
        """Store `segment` without its rows, and return them."""
        if not self.segments:
            self._first_number = self.first_retained_number = segment.number
        queues = list(map(sys.intern, segment.queues))
        self.segments[segment.number] = structs.replace(segment, queues=queues, rows=b"", replaced_rows={})
        self.last_number = segment.number
        for job_id, row in segment.replaced_rows.items():
            if row.segment_number >= self.first_retained_number:
                self.hidden_rows.setdefault(row.segment_number, {})[job_id] = row
        return segment.rows

    def _find_row(self, key: bytes) -> DigestRow | None:
        if (bucket := self._buckets.get(key[0] | key[1] << 8)) is None:
            return None
        offset = bucket.rfind(key)
        while offset > 0 and offset % _ROW.size:
            offset = bucket.rfind(key, 0, offset + KEY_BYTES - 1)
        if offset < 0:
            return None
        row = DigestRow._make(_ROW.unpack_from(bucket, offset))
        return row if row.segment_number >= self._first_number else None


class JobRecords(dict[str, Job]):
    """The jobs in memory. An index may still name a job that has been archived, so `[]` also searches `digest`."""

    def __init__(self, digest: JobDigest) -> None:
        super().__init__()
        self._digest = digest

    def __missing__(self, job_id: str) -> Job:
        if (job := self._digest.find_job(job_id)) is None:
            raise KeyError(job_id)
        return job
