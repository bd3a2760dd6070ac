"""Replay protection, based on a history of the pool's decisions for each job id on all nodes.

Every `place` contains its job's signature, so any reader can copy it. A signature is valid only until its job ends, and
for a further attempt only after a `stop` or within the signed number of retries.
"""

import sqlite3
import time
from pathlib import Path

import msgspec
from msgspec import Struct

from policies.contract.decisions import End, JobDecision, Place, Reject, Stop, StopCause
from policies.contract.events import ScheduleUpdated
from policies.contract.queries import get_sequence
from policies.contract.values import DAY, parse_time
from policies.errors import LowtideError
from streams.client.signing import MAX_SKEW_SECONDS, CommandRefusedError, Signature, get_array_id, verify_signature
from streams.executors.executor_client import Offsets, RecordChecksums

TOPIC_RETENTION_SECONDS = 7 * DAY
ID_REUSE_SECONDS = 7 * DAY - MAX_SKEW_SECONDS  # the scheduler frees an id 7 days after its job ends
MAX_SIGNATURE_AGE_SECONDS = 90 * DAY  # at a job's first placement; it bounds the size of the history
RESUBMIT_HINT = "to run it, submit it under a new id"


class HistoryCheckpoint(Struct):
    offsets: Offsets = {}  # of the next decision to record
    checksums: RecordChecksums = {}
    heartbeat_position: tuple[int, int] | None = None  # the partition and offset of the latest heartbeat
    save_time: float = 0.0
    complete_since: float = 0.0  # decisions before this time may be missing
    latest_decision: tuple[int, float] = (0, 0.0)  # the highest sequence number and time


class PlacementRecord(Struct, array_like=True):
    """A job's latest attempt."""

    signed_time: int
    attempt: int
    retries_used: int = 0
    stop_cause: StopCause | None = None
    local_outcome: str | None = None  # "finished" or "failed", if it exited by itself on this host


class DecisionHistory:
    """The SQLite database of placements and job ends. Changes are durable after `commit`."""

    def __init__(self, path: Path, require_signatures: bool) -> None:
        self._require_signatures = require_signatures
        try:
            self._database = sqlite3.connect(path)
            self._database.executescript(
                "CREATE TABLE IF NOT EXISTS checkpoint (id INTEGER PRIMARY KEY, value BLOB);"
                "CREATE TABLE IF NOT EXISTS placements (job TEXT PRIMARY KEY, value BLOB) WITHOUT ROWID;"
                "CREATE TABLE IF NOT EXISTS ends (job TEXT PRIMARY KEY, time REAL) WITHOUT ROWID;"
                "CREATE TABLE IF NOT EXISTS schedules (key BLOB PRIMARY KEY, signed_time REAL) WITHOUT ROWID;"
            )
            self.checkpoint = self._load_checkpoint()
        except sqlite3.DatabaseError as error:
            raise LowtideError(f"Cannot use {path} ({error}): if it is corrupt, delete it to rebuild it.") from None

    def commit(self) -> None:
        self.checkpoint.save_time = time.time()
        self._database.execute("REPLACE INTO checkpoint VALUES (0, ?)", (msgspec.json.encode(self.checkpoint),))
        self._database.commit()

    def rollback(self) -> None:
        self._database.rollback()
        self.checkpoint = self._load_checkpoint()

    def close(self) -> None:
        self._database.close()

    def record_gap(self, now: float) -> None:
        """Record that Kafka deleted unread decisions.

        If the history is older than the retention at `now`, clear its placements.
        """
        if self.checkpoint.save_time < (oldest_time := now - TOPIC_RETENTION_SECONDS):
            self.checkpoint.complete_since = oldest_time
            self._database.execute("DELETE FROM placements")

    def record_decision(self, decision: JobDecision) -> str | None:
        """Add `decision` to the history. Return the refusal reason if it is a `place` that must not run, else None."""
        repeat_refusal = self._check_repeat(decision)
        if isinstance(decision, Place):
            if not self._require_signatures:
                return repeat_refusal
            try:
                self._record_place(decision, verify_signature(decision))
            except CommandRefusedError as error:
                return str(error)
        elif isinstance(decision, Stop):
            placement = self._load_placement(decision.job)
            if placement and placement.attempt == decision.attempt and placement.stop_cause is None:
                placement.stop_cause = decision.cause
                self._save_placement(decision.job, placement)
        elif isinstance(decision, Reject) and not self._load_placement(decision.job):
            # A corrected submit may take the id at once, so only signatures from before the reject are invalid.
            self._record_end(decision.job, _get_decision_time(decision) - MAX_SKEW_SECONDS - ID_REUSE_SECONDS)
        elif isinstance(decision, End | Reject):
            self._record_end(decision.job, _get_decision_time(decision))
        return None

    def record_exit(self, job: str, attempt: int, outcome: str) -> None:
        """Record the `outcome` of a single-replica `attempt` of `job` that exited on this host without a `stop`."""
        if (placement := self._load_placement(job)) and placement.attempt == attempt:
            placement.local_outcome = outcome
            self._save_placement(job, placement)

    def prune_ends(self, now: float) -> None:
        """Delete the job ends that apply only to signatures older than MAX_SIGNATURE_AGE_SECONDS at `now`."""
        self._database.execute("DELETE FROM ends WHERE time < ?", (now - MAX_SIGNATURE_AGE_SECONDS - ID_REUSE_SECONDS,))

    def _record_place(self, place: Place, signature: Signature) -> None:
        if signature.schedule:
            self._check_period(signature, signature.schedule)
        query = "SELECT max(time) FROM ends WHERE job IN (?, ?)"
        (end_time,) = self._database.execute(query, (place.job, get_array_id(place))).fetchone()
        if end_time is not None and signature.time < end_time + ID_REUSE_SECONDS:
            raise CommandRefusedError(f"a job with this id has already ended, so this is a replay: {RESUBMIT_HINT}")
        previous = self._load_placement(place.job)
        oldest_time = max(self.checkpoint.complete_since, time.time() - MAX_SIGNATURE_AGE_SECONDS)
        if signature.time < oldest_time and not (previous and previous.signed_time == signature.time):
            raise CommandRefusedError(
                f"the signature is {(time.time() - signature.time) / DAY:.0f} days old, which is older than this "
                f"agent's records, so it could be a replay: {RESUBMIT_HINT}"
            )
        retries_used = _count_retries(previous, place.attempt, signature.retries) if previous else 0
        self._save_placement(place.job, PlacementRecord(signature.time, place.attempt, retries_used))

    def _check_period(self, signature: Signature, schedule: ScheduleUpdated) -> None:
        """Raise CommandRefusedError if the period of `signature` precedes the first known signature of `schedule`.

        A replaced schedule has a new signature, which also applies to the periods that were still waiting.
        """
        key = msgspec.json.encode((signature.public_key, schedule.schedule, schedule.time_zone, schedule.cron))
        upsert = "INSERT INTO schedules VALUES (?, ?) ON CONFLICT (key) DO UPDATE SET signed_time = min(signed_time, ?)"
        self._database.execute(upsert, (key, schedule.time, schedule.time))
        (first_time,) = self._database.execute("SELECT signed_time FROM schedules WHERE key = ?", (key,)).fetchone()
        if signature.time < first_time - MAX_SKEW_SECONDS:
            raise CommandRefusedError(
                f"the job's id is not a period that follows the schedule's signing: {RESUBMIT_HINT}"
            )

    def _record_end(self, job: str, end_time: float) -> None:
        # When the topic is read again, the end of an earlier job with this id must not end the present one.
        query = "SELECT 1 FROM ends WHERE job = ? AND time >= ?"
        recorded_end = self._database.execute(query, (job, end_time)).fetchone()
        placement = self._load_placement(job)
        if placement and (recorded_end is None or placement.signed_time < end_time + ID_REUSE_SECONDS):
            end_time = max(end_time, placement.signed_time)  # the submitter's clock may be ahead
            self._database.execute("DELETE FROM placements WHERE job = ?", (job,))
        upsert = "INSERT INTO ends VALUES (?, ?) ON CONFLICT (job) DO UPDATE SET time = max(time, excluded.time)"
        self._database.execute(upsert, (job, end_time))

    def _check_repeat(self, decision: JobDecision) -> str | None:
        """Return a refusal reason if the sequence number and time of `decision` show a duplicate, else None.

        This suffices without signatures, since the ACLs then let only workers write decisions.
        """
        sequence, decision_time = get_sequence(decision), _get_decision_time(decision)
        latest_sequence, latest_time = self.checkpoint.latest_decision
        if sequence <= latest_sequence and decision_time <= latest_time:
            return f"the decision repeats one that is older than this agent's records: {RESUBMIT_HINT}"
        self.checkpoint.latest_decision = sequence, decision_time
        return None

    def _load_checkpoint(self) -> HistoryCheckpoint:
        row = self._database.execute("SELECT value FROM checkpoint").fetchone()
        return msgspec.json.decode(row[0], type=HistoryCheckpoint) if row else HistoryCheckpoint()

    def _load_placement(self, job: str) -> PlacementRecord | None:
        row = self._database.execute("SELECT value FROM placements WHERE job = ?", (job,)).fetchone()
        return msgspec.json.decode(row[0], type=PlacementRecord) if row else None

    def _save_placement(self, job: str, placement: PlacementRecord) -> None:
        self._database.execute("REPLACE INTO placements VALUES (?, ?)", (job, msgspec.json.encode(placement)))


def _count_retries(previous: PlacementRecord, attempt: int, max_retries: int) -> int:
    """Return the number of retries used if `attempt` follows `previous`. Raises CommandRefusedError on a replay."""
    has_failed = previous.local_outcome or previous.stop_cause in (None, "failed", "time_limit")
    retries_used = previous.retries_used + bool(has_failed)
    if attempt <= previous.attempt:
        cause = f"attempt {previous.attempt} has already been placed"
    elif previous.stop_cause == "cancelled":
        cause = "the job was cancelled"
    elif previous.local_outcome == "finished" and previous.stop_cause != "lost":
        cause = "the command has already finished on this host"
    elif retries_used > max_retries:
        cause = f"attempt {attempt} exceeds the job's signed `retries` of {max_retries}"
    else:
        return retries_used
    raise CommandRefusedError(f"{cause}, so this is a replay: {RESUBMIT_HINT}")


def _get_decision_time(decision: JobDecision) -> float:
    try:
        return parse_time(decision.time)
    except ValueError:
        return time.time()
