"""The records of a shard's journal: barriers, entries, and the pieces of snapshots.

A snapshot is written in pieces between later entries, so each record in it may be newer than the entry that it
follows. Recovery applies the pieces and then every later entry, which yields the exact state.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct, structs

from policies.evaluation.shadow.observed_outcomes import ObservedOutcome
from policies.state.records import StateChanges
from streams.kafka.batches import KafkaRecord, KeyValue
from streams.kafka.serialization import pack_record, unpack_record
from streams.worker.policy.event_backlog import BacklogChange
from streams.worker.policy.input_offsets import InputPosition
from streams.worker.policy.power_limits import PowerLimit
from streams.worker.policy.record_parts import RecordAssembler, split_record

JOURNAL_FORMAT_VERSION = 2  # format 1 had whole snapshots as entries, and the payload in every version of a job
BARRIER_KEY = b"barrier"
SNAPSHOT_PREFIX = b"snapshot "
MANIFEST_KEY = b"manifest"
PIECE_BYTES = 256 * 1024

_encode = msgspec.msgpack.Encoder().encode


class JournalEntry(Struct, omit_defaults=True):
    sequence: int = msgspec.field(default=0, name="number")  # increases by one, so that gaps are detected
    next_offset: int = 0  # in the shard's partition of the events topic
    is_snapshot: bool = msgspec.field(default=False, name="snapshot")  # it discards the state of all earlier entries
    changes: dict[str, StateChanges] = {}  # by pool
    input_positions: dict[str, InputPosition] = msgspec.field(default={}, name="marks")  # by input partition
    observed_outcomes: dict[str, dict[str, ObservedOutcome | None]] = msgspec.field(
        default={}, name="fates"
    )  # shadow only: outcomes of live jobs, by pool
    decisions: list[KeyValue] = []
    rejected: list[KeyValue] = []
    backlogs: dict[str, BacklogChange] = {}  # by pool: events before `next_offset` that are not applied yet
    power_limits: dict[str, list[PowerLimit]] = {}  # by pool: for a restart that cannot read the grid topic in time

    @property
    def has_content(self) -> bool:
        return any(
            (self.changes, self.decisions, self.rejected, self.observed_outcomes, self.backlogs, self.power_limits)
        )


class JournalPosition(NamedTuple):
    """A committed entry."""

    sequence: int
    offset: int


class SnapshotManifest(Struct):
    """Completes a snapshot, which replaces the entry at `position` and all earlier ones."""

    position: JournalPosition
    piece_count: int


def pack_entry(entry: JournalEntry) -> bytes:
    return pack_record(entry, JOURNAL_FORMAT_VERSION)


def unpack_entry(packed: bytes) -> JournalEntry:
    return unpack_record(packed, JournalEntry, JOURNAL_FORMAT_VERSION)


def build_piece_records(piece: bytes, position: JournalPosition) -> list[KeyValue]:
    return split_record(piece, b"%b%d " % (SNAPSHOT_PREFIX, position.offset))


def build_manifest_record(position: JournalPosition, piece_count: int) -> KeyValue:
    return MANIFEST_KEY, pack_record(SnapshotManifest(position, piece_count), JOURNAL_FORMAT_VERSION)


def split_snapshot(snapshot: JournalEntry) -> Iterator[bytes]:
    """Copy the tables of `snapshot` now. Return its pieces, each of which is encoded when it is requested."""
    first_piece = structs.replace(snapshot, is_snapshot=True, changes={}, backlogs={}, observed_outcomes={})
    pool_tables = {
        pool: {name: value.copy() for name, value in structs.asdict(changes).items() if isinstance(value, list | dict)}
        for pool, changes in snapshot.changes.items()
    }
    return _encode_pieces(pack_entry(first_piece), snapshot, pool_tables)


def _encode_pieces(
    first_piece: bytes, snapshot: JournalEntry, pool_tables: dict[str, dict[str, Any]]
) -> Iterator[bytes]:
    def pack_piece(**fields: Any) -> bytes:
        return pack_entry(JournalEntry(next_offset=snapshot.next_offset, **fields))

    yield first_piece
    for pool, tables in pool_tables.items():
        header = structs.replace(
            snapshot.changes[pool], **{name: {} if isinstance(table, dict) else [] for name, table in tables.items()}
        )
        yield pack_piece(changes={pool: header})
        for name, table in tables.items():
            yield from (
                pack_piece(changes={pool: structs.replace(header, **{name: part})}) for part in _split_table(table)
            )
    for pool, backlog in snapshot.backlogs.items():
        yield from (pack_piece(backlogs={pool: BacklogChange(0, events)}) for events in _split_table(backlog.added))
    for pool, outcomes in snapshot.observed_outcomes.items():
        yield from (pack_piece(observed_outcomes={pool: part}) for part in _split_table(outcomes))


def _split_table(table: list[Any] | dict[Any, Any]) -> Iterator[Any]:
    """Yield consecutive parts of `table` of about `PIECE_BYTES`, with its values encoded."""
    items: Iterable[tuple[Any, Any]] = table.items() if isinstance(table, dict) else enumerate(table)
    part, size_bytes = {}, 0
    for count, (key, value) in enumerate(items, 1):
        part[key] = encoded = msgspec.Raw(_encode(value))
        size_bytes += len(encoded) + 32
        if size_bytes >= PIECE_BYTES or count == len(table):
            yield part if isinstance(table, dict) else list(part.values())
            part, size_bytes = {}, 0


class JournalContents:
    """Collects the newest complete snapshot and the entries after it, without decoding them."""

    def __init__(self) -> None:
        self.snapshot_sequence = 0
        self.snapshot_pieces: list[bytes] = []
        self.entries: list[tuple[int, bytes]] = []  # each with its offset; a partial entry was never published
        self._entry_assembler, self._piece_assembler = RecordAssembler(), RecordAssembler()
        self._entry_offset = 0
        self._pending_pieces: dict[int, list[bytes]] = {}  # by the offset of the snapshot's position
        self._has_missing_pieces = False

    @property
    def has_missing_records(self) -> bool:
        return self._entry_assembler.has_gap or self._has_missing_pieces

    def add_record(self, record: KafkaRecord) -> None:
        key = record.key or b""
        if key == MANIFEST_KEY:
            self._apply_manifest(unpack_record(record.value, SnapshotManifest, JOURNAL_FORMAT_VERSION))
        elif key.startswith(SNAPSHOT_PREFIX):
            _, offset, part_key = key.split()
            if (piece := self._piece_assembler.add_part(part_key, record.value)) is not None:
                self._pending_pieces.setdefault(int(offset), []).append(piece)
        elif key != BARRIER_KEY:
            self._entry_offset = record.offset if key.startswith(b"1/") else self._entry_offset
            if (packed := self._entry_assembler.add_part(key, record.value)) is not None:
                self.entries.append((self._entry_offset, packed))

    def _apply_manifest(self, manifest: SnapshotManifest) -> None:
        self.snapshot_sequence, first_offset = manifest.position
        self.snapshot_pieces, self._pending_pieces = self._pending_pieces.get(first_offset, []), {}
        self._has_missing_pieces = len(self.snapshot_pieces) != manifest.piece_count
        self.entries = [(offset, packed) for offset, packed in self.entries if offset > first_offset]
