"""A shard's archived jobs in a temporary SQLite database, which its owner rebuilds from Kafka after each recovery."""

import asyncio
import logging
import sqlite3
from contextlib import closing, suppress
from typing import NoReturn

from policies.queries.archive_segments import ArchiveSegment, ArchiveUnavailableError, SegmentPart
from streams.kafka.batches import read_range
from streams.kafka.clients import create_consumer, open_kafka_client
from streams.kafka.serialization import unpack_record
from streams.worker.context import WorkerContext
from streams.worker.policy.record_parts import RecordAssembler

LOAD_WAIT_SECONDS = 2.0  # then a query that needs a missing segment gets 503
RETRY_SECONDS = 60.0
FETCH_BYTES = 4 * 2**20
# The blobs of a row are read in order, so the smallest and most frequently read come first.
SCHEMA = """
PRAGMA page_size = 16384;
PRAGMA journal_mode = OFF;
PRAGMA secure_delete = OFF;
CREATE TABLE segments (pool TEXT, number INTEGER, text BLOB, columns BLOB, records BLOB, PRIMARY KEY (pool, number));
"""


class ArchiveIndex:
    def __init__(self, context: WorkerContext, shard: int) -> None:
        self._context, self._shard = context, shard
        self._database: sqlite3.Connection | None = None
        self._loaded_event, self._failed_event = asyncio.Event(), asyncio.Event()
        self._mode = f"archive-index-{shard}"

    async def run(self, has_segments: bool) -> NoReturn:
        """Load the index if the shard `has_segments`, and again after an error of the local disk."""
        try:
            while True:
                # An empty name makes a private file in the temporary directory, which SQLite deletes by itself.
                with closing(database := sqlite3.connect("", isolation_level=None)):
                    database.executescript(SCHEMA)
                    self._database = database
                    if has_segments:
                        await self._load_segments()
                    if self._database:
                        self._loaded_event.set()
                        self._context.modes.leave_mode(self._mode)
                    await self._failed_event.wait()
                has_segments = True
                await asyncio.sleep(RETRY_SECONDS)
                self._failed_event.clear()
        finally:
            self._database = None
            self._context.modes.leave_mode(self._mode, logging.DEBUG)

    async def wait_until_loaded(self) -> None:
        """Wait for the index for at most `LOAD_WAIT_SECONDS`."""
        if not self._loaded_event.is_set() and not self._failed_event.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._loaded_event.wait(), LOAD_WAIT_SECONDS)

    def read_segment_part(self, pool: str, number: int, part: SegmentPart) -> bytes | None:
        rows = self._execute(f"SELECT {part} FROM segments WHERE pool = ? AND number = ?", pool, number)
        if not rows and not (self._database and self._loaded_event.is_set()):
            raise ArchiveUnavailableError
        return rows[0][0] if rows else None

    def add_segment(self, segment: ArchiveSegment) -> None:
        values = segment.pool, segment.number, segment.text, segment.columns, segment.records
        self._execute("INSERT OR REPLACE INTO segments VALUES (?, ?, ?, ?, ?)", *values)

    def delete_segments(self, pool: str, first_retained_number: int) -> None:
        self._execute("DELETE FROM segments WHERE pool = ? AND number < ?", pool, first_retained_number)

    def _execute(self, statement: str, *parameters: object) -> list[tuple[bytes]]:
        """Return the rows of `statement`. An error disables the index, and never the scheduler."""
        try:
            return self._database.execute(statement, parameters).fetchall() if self._database else []
        except sqlite3.Error as error:
            self._database = None
            self._loaded_event.clear()
            self._failed_event.set()
            cause = f"Archived jobs cannot be queried, since their index in the temporary directory failed: {error}."
            self._context.modes.enter_mode(self._mode, cause)
            return []

    async def _load_segments(self) -> None:
        kafka, assembler = self._context.settings.kafka, RecordAssembler()
        async with open_kafka_client(create_consumer(kafka, max_partition_fetch_bytes=FETCH_BYTES), kafka) as consumer:
            async for records in read_range(consumer, self._context.topics.archive, self._shard):
                for record in records:
                    if (packed := assembler.add_part(record.key or b"", record.value)) is not None:
                        self.add_segment(unpack_record(packed, ArchiveSegment))
                if self._database is None:
                    return
                await self._context.yield_to_scheduler()
