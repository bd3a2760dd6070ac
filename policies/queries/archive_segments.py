"""The stored form of archived jobs: segments with the full records, and with columns for searches."""

from collections.abc import Callable, Sequence
from typing import Literal, Protocol

import cramjam
import msgspec
import numpy as np
from msgspec import Struct

from policies.state.job_digest import STATES
from policies.state.lateness import get_lateness
from policies.state.pool import PoolState
from policies.state.records import Job

SegmentPart = Literal["text", "columns", "records"]
ZSTD_LEVEL = 1
NUMBERS_TYPE = np.dtype([("arrival_index", "<i8"), ("end_time", "<f8"), ("state", "u1"), ("is_late", "?")])
LABELS: dict[str, Callable[[Job], str | None]] = {
    "queue": lambda job: job.spec.queue,
    "user": lambda job: job.spec.user,
    "name": lambda job: job.spec.name,
    "code": lambda job: job.code,
    "array": lambda job: job.array_id,
}
SEARCHED_LABELS = ("queue", "user", "name")


class LabelColumn(Struct, array_like=True):
    values: list[str]  # distinct; empty for a missing value
    indexes: bytes  # uint16: each job's value


class SegmentColumns(Struct):
    job_ids: str  # sorted, one in each line
    numbers: bytes  # of `NUMBERS_TYPE`
    labels: dict[str, LabelColumn]


class ArchiveSegment(Struct):
    pool: str
    number: int
    text: bytes  # all searchable values, case-folded: a search skips a segment that lacks one of its words
    columns: bytes  # `SegmentColumns`
    records: bytes  # a list of `Job`, compressed


class SegmentStore(Protocol):
    def read_segment_part(self, pool: str, number: int, part: SegmentPart) -> bytes | None:
        """Return the field `part` of a segment, or None if Kafka has lost it. Raises ArchiveUnavailableError."""


class ArchiveUnavailableError(Exception):
    """The local index lacks a segment, because it is being rebuilt."""


encode_job = msgspec.msgpack.Encoder().encode
decode_columns = msgspec.msgpack.Decoder(SegmentColumns).decode
_decode_raw_list = msgspec.msgpack.Decoder(list[msgspec.Raw]).decode
_decode_job = msgspec.msgpack.Decoder(Job).decode


def build_archive_segment(pool: str, number: int, jobs: Sequence[Job], records: Sequence[bytes]) -> ArchiveSegment:
    """Return the segment of the ended `jobs`, which must be ordered by id. `records` are from `encode_job`."""
    numbers = [
        (job.arrival_index, job.end_time, STATES.index(job.state), get_lateness(job, 0.0) is not None) for job in jobs
    ]
    job_ids, labels = "\n".join([job.spec.job for job in jobs]), {}
    for name, get_label in LABELS.items():
        values: dict[str, int] = {}
        indexes = [values.setdefault(get_label(job) or "", len(values)) for job in jobs]
        labels[name] = LabelColumn(list(values), np.array(indexes, "<u2").tobytes())
    text = "\n".join([job_ids, *(value for name in SEARCHED_LABELS for value in labels[name].values)])
    columns = SegmentColumns(job_ids, np.array(numbers, NUMBERS_TYPE).tobytes(), labels)
    compressed = cramjam.zstd.compress(msgspec.msgpack.encode(list(map(msgspec.Raw, records))), ZSTD_LEVEL)
    return ArchiveSegment(pool, number, text.casefold().encode(), msgspec.msgpack.encode(columns), bytes(compressed))


def read_archived_jobs(store: SegmentStore, pool: str, number: int, positions: Sequence[int]) -> list[Job]:
    """Return the jobs at `positions` in the segment `number`."""
    if (compressed := store.read_segment_part(pool, number, "records")) is None:
        return []
    records = _decode_raw_list(bytes(cramjam.zstd.decompress(compressed)))
    return [_decode_job(records[position]) for position in positions]


def load_job(state: PoolState, store: SegmentStore, job_id: str) -> Job | None:
    """Return the full record of `job_id` from memory or from the archive, or None if it is not retained."""
    if job := state.jobs.get(job_id):
        return job
    row = state.digest.find_retained_row(job_id)
    if row is None or (columns := store.read_segment_part(state.name, row.segment_number, "columns")) is None:
        return None
    position = decode_columns(columns).job_ids.split("\n").index(job_id)
    return next(iter(read_archived_jobs(store, state.name, row.segment_number, [position])), None)
