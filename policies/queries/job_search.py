"""Lists, filters and counts the jobs of a pool, in memory and in the archive."""

import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from policies.queries.archive_segments import (
    NUMBERS_TYPE,
    SEARCHED_LABELS,
    LabelColumn,
    SegmentColumns,
    SegmentStore,
    decode_columns,
    read_archived_jobs,
)
from policies.queries.incremental import IncrementalQuery, iter_batches
from policies.settings.queue_validation import is_within_queue
from policies.state.job_digest import STATES, SegmentDigest
from policies.state.lateness import get_lateness
from policies.state.lifecycle import JobState
from policies.state.pool import PoolState
from policies.state.records import Job

JOBS_PER_BATCH = 1_000
Mask = NDArray[np.bool_]
_get_spec, _get_id = attrgetter("spec"), attrgetter("job")
_get_arrival_index = attrgetter("arrival_index")
_get_searched_labels = attrgetter(*SEARCHED_LABELS)


def get_listed_state(job: Job) -> JobState:
    """Return the state that queries show. An array is running while one of its tasks is."""
    return "running" if job.array and job.array.running_count and job.state == "waiting" else job.state


@dataclass(frozen=True, kw_only=True)
class JobSelection:
    """Selects the jobs that satisfy every non-empty field."""

    words: Sequence[str] = ()  # case-folded; each must occur in the id, name, user or queue
    queue: str = ""  # includes its descendants
    user: str = ""
    name: str = ""
    code: str = ""
    array: str = ""  # selects its tasks, which are otherwise hidden unless `words` or `pattern` is given
    pattern: str = ""  # a shell-style pattern for the id
    late_only: bool = False
    since: float | None = None  # excludes jobs that ended earlier

    def select_jobs(self, jobs: Sequence[Job], now: float) -> Sequence[Job]:
        if self.words:
            if not self.may_match(_build_batch_text(jobs)):
                return []
            jobs = [job for job in jobs if self.may_match(_build_search_text(job))]
        if self.array:
            jobs = [job for job in jobs if job.array_index is not None and job.array_id == self.array]
        elif not (self.words or self.pattern):
            jobs = [job for job in jobs if job.array_index is None]
        for label, value in (("spec.user", self.user), ("spec.name", self.name), ("code", self.code)):
            get_label = attrgetter(label)
            jobs = [job for job in jobs if get_label(job) == value] if value else jobs
        if self.queue:
            jobs = [job for job in jobs if is_within_queue(job.spec.queue, self.queue)]
        if self.pattern:
            jobs = [job for job in jobs if fnmatchcase(job.spec.job, self.pattern)]
        if self.since is not None:
            jobs = [job for job in jobs if job.end_time is None or job.end_time >= self.since]
        return [job for job in jobs if get_lateness(job, now)] if self.late_only else jobs

    def may_match(self, text: str) -> bool:
        return self.words[0] in text if len(self.words) == 1 else all(word in text for word in self.words)

    def select_rows(self, columns: SegmentColumns, numbers: NDArray[Any]) -> Mask:
        """Like `select_jobs`, for an archived segment."""
        labels, mask = columns.labels, numbers["end_time"] >= (-math.inf if self.since is None else self.since)
        if self.late_only:
            mask &= numbers["is_late"]
        if self.array or not (self.words or self.pattern):
            mask &= _match_labels(labels["array"], self.array.__eq__)
        for label, value in (("user", self.user), ("name", self.name), ("code", self.code)):
            if value:
                mask &= _match_labels(labels[label], value.__eq__)
        if self.queue:
            mask &= _match_labels(labels["queue"], lambda queue: is_within_queue(queue, self.queue))
        for word in self.words:
            mask &= _match_word(columns, word)
        if self.pattern and mask.any():
            mask &= [fnmatchcase(job_id, self.pattern) for job_id in columns.job_ids.split("\n")]
        return mask


class JobMatches(NamedTuple):
    jobs: list[Job]
    has_more: bool
    counts: dict[str, int]  # by state, regardless of the selected states; empty unless requested


class _Candidate(NamedTuple):
    key: Any  # the id, or the negated arrival index
    job: Job | None  # None if it is archived
    segment_number: int = 0
    position: int = 0


@dataclass(kw_only=True)
class JobSearch:
    """One page of a search: the first `limit` matches by id after `after_id`, or newest first before `before_index`."""

    selection: JobSelection
    states: frozenset[str] = frozenset()
    limit: int
    is_newest_first: bool = False
    after_id: str = ""
    before_index: float = math.inf
    with_counts: bool = False

    def __post_init__(self) -> None:
        self._page: list[_Candidate] = []  # sorted; one more than `limit` shows that another page follows
        self._counts = Counter[str]()
        self._cursor: Any = -self.before_index if self.is_newest_first else self.after_id

    def find_jobs(self, state: PoolState, store: SegmentStore, now: float) -> IncrementalQuery[JobMatches]:
        jobs, segments = list(state.jobs.values()), state.digest.list_retained_segments()
        hidden_ids = {number: set(rows) for number, rows in state.digest.hidden_rows.items()}
        if self.selection.words:
            jobs = self._skip_chunks(jobs, state)
        for batch in iter_batches(jobs[::-1] if self.is_newest_first else jobs, JOBS_PER_BATCH):
            self._scan_jobs(batch, now)
            yield
        for segment in sorted(segments, key=lambda segment: self._get_key_range(segment)[0]):
            if self._may_contribute(segment):
                self._scan_segment(store, segment, hidden_ids.get(segment.number, set()))
                yield
        page, by_segment = self._page[: self.limit], defaultdict[int, list[_Candidate]](list)
        for candidate in page:
            by_segment[candidate.segment_number].append(candidate)
        loaded = {candidate.key: candidate.job for candidate in by_segment.pop(0, ()) if candidate.job}
        for number, candidates in by_segment.items():
            records = read_archived_jobs(store, state.name, number, [candidate.position for candidate in candidates])
            loaded |= {candidate.key: job for candidate, job in zip(candidates, records, strict=False)}
            yield
        matches = [loaded[candidate.key] for candidate in page if candidate.key in loaded]
        return JobMatches(matches, len(self._page) > self.limit, dict(+self._counts))

    def _skip_chunks(self, jobs: list[Job], state: PoolState) -> list[Job]:
        """Return `jobs`, which are in order of arrival, without the chunks whose text lacks a word."""
        remaining_jobs, start = list[Job](), 0
        for last_index, text in state.search_chunks:
            end = bisect_right(jobs, last_index, start, key=_get_arrival_index)
            remaining_jobs += jobs[start:end] if text is None or self.selection.may_match(text) else ()
            start = end
        return remaining_jobs + jobs[start:]

    def _get_last_key(self) -> Any:
        """Return the key from which a job cannot enter the page."""
        if len(self._page) > self.limit:
            return self._page[-1].key
        return 0 if self.is_newest_first else chr(0x10FFFF) * 513  # above every id

    def _get_key_range(self, segment: SegmentDigest) -> tuple[Any, Any]:
        return (-segment.arrival_range[1], -segment.arrival_range[0]) if self.is_newest_first else segment.id_range

    def _may_contribute(self, segment: SegmentDigest) -> bool:
        selection, (first_key, last_key) = self.selection, self._get_key_range(segment)
        if selection.since is not None and segment.close_time < selection.since:
            return False
        if selection.late_only and "late" not in segment.problem_times:
            return False
        has_state = not self.states or not self.states.isdisjoint(segment.state_counts)
        return self.with_counts or (has_state and self._cursor < last_key and first_key < self._get_last_key())

    def _add_candidates(self, candidates: list[_Candidate]) -> None:
        if candidates:
            self._page = sorted(self._page + candidates, key=itemgetter(0))[: self.limit + 1]

    def _scan_jobs(self, jobs: Sequence[Job], now: float) -> None:
        if self.with_counts or self.selection.words:
            jobs = self.selection.select_jobs(jobs, now)
            self._counts.update(map(get_listed_state, jobs) if self.with_counts else ())
            jobs = self._select_page_range(jobs)
        else:
            jobs = self.selection.select_jobs(self._select_page_range(jobs), now)
        if self.states:
            jobs = [job for job in jobs if get_listed_state(job) in self.states]
        self._add_candidates([_Candidate(-job.arrival_index if self.is_newest_first else job.id, job) for job in jobs])

    def _select_page_range(self, jobs: Sequence[Job]) -> list[Job]:
        cursor, last_key = self._cursor, self._get_last_key()
        if self.is_newest_first:
            return [job for job in jobs if cursor < -job.arrival_index < last_key]
        return [job for job in jobs if cursor < job.spec.job < last_key]

    def _scan_segment(self, store: SegmentStore, segment: SegmentDigest, hidden_ids: set[str]) -> None:
        if self.selection.words:
            text = store.read_segment_part(segment.pool, segment.number, "text") or b""
            if not self.selection.may_match(text.decode()):
                return
        if (packed := store.read_segment_part(segment.pool, segment.number, "columns")) is None:
            return
        columns = decode_columns(packed)
        numbers = np.frombuffer(columns.numbers, NUMBERS_TYPE)
        mask = self.selection.select_rows(columns, numbers)
        if hidden_ids:
            mask &= [job_id not in hidden_ids for job_id in columns.job_ids.split("\n")]
        if self.with_counts:
            self._counts.update(dict(zip(STATES, np.bincount(numbers["state"][mask]).tolist(), strict=False)))
        if self.states:
            mask &= np.array([state in self.states for state in STATES])[numbers["state"]]
        first_key, last_key = self._get_key_range(segment)
        if mask.any() and self._cursor < last_key and first_key < self._get_last_key():
            self._add_rows(segment.number, columns, numbers, mask)

    def _add_rows(self, segment_number: int, columns: SegmentColumns, numbers: NDArray[Any], mask: Mask) -> None:
        keys: Sequence[Any]
        if self.is_newest_first:
            negated = -numbers["arrival_index"]
            positions = np.flatnonzero(mask & (negated > self._cursor))
            positions, keys = positions[negated[positions].argsort()], negated.tolist()
        else:
            keys = columns.job_ids.split("\n")
            mask[: bisect_right(keys, self._cursor)] = False
            positions = np.flatnonzero(mask)
        last_key, first_positions = self._get_last_key(), positions[: self.limit + 1].tolist()
        self._add_candidates(
            [
                _Candidate(keys[index], None, segment_number, index)
                for index in first_positions
                if keys[index] < last_key
            ]
        )


def update_search_chunks(state: PoolState) -> Iterator[None]:
    """Cache the text of each full batch of new jobs, with its last `arrival_index`. Yields after each."""
    chunks = state.search_chunks
    if state.arrival_count < (chunks[-1][0] if chunks else 0) + JOBS_PER_BATCH or len(state.jobs) < JOBS_PER_BATCH:
        return
    if len(chunks) * JOBS_PER_BATCH > 2 * len(state.jobs):  # most of their jobs have been archived
        chunks.clear()
    jobs = list(state.jobs.values())
    start = bisect_right(jobs, chunks[-1][0], key=_get_arrival_index) if chunks else 0
    for end in range(start + JOBS_PER_BATCH, len(jobs) + 1, JOBS_PER_BATCH):
        batch = jobs[end - JOBS_PER_BATCH : end]
        is_mutable = any(job.spec.external for job in batch)  # its scheduler may submit it again with other names
        chunks.append((batch[-1].arrival_index, None if is_mutable else _build_batch_text(batch)))
        yield


def _build_batch_text(jobs: Sequence[Job]) -> str:
    specs = list(map(_get_spec, jobs))
    labels = {label for labels in set(map(_get_searched_labels, specs)) for label in labels if label}
    return "\n".join([*map(_get_id, specs), *labels]).casefold()


def _build_search_text(job: Job) -> str:
    spec = job.spec
    return f"{spec.job} {spec.name or ''} {spec.user or ''} {spec.queue}".casefold()


def _match_labels(column: LabelColumn, predicate: Callable[[str], bool]) -> Mask:
    return np.array(list(map(predicate, column.values)), np.bool_).take(np.frombuffer(column.indexes, "<u2"))


def _match_word(columns: SegmentColumns, word: str) -> Mask:
    job_ids = columns.job_ids.casefold()
    mask = np.zeros(len(columns.numbers) // NUMBERS_TYPE.itemsize, np.bool_)
    if word in job_ids:
        mask |= [word in job_id for job_id in job_ids.split("\n")]
    for label in SEARCHED_LABELS:
        if word in "\n".join(columns.labels[label].values).casefold():
            mask |= _match_labels(columns.labels[label], lambda value: word in value.casefold())
    return mask
