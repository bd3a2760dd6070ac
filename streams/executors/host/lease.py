"""A lease in a compacted Kafka topic, which allows one agent per node name.

Each record's version is one above the latest that its writer had read, and the first record of each version takes
effect. Expiry is measured on the waiting agent's clock, so clock skew does not matter.
"""

import asyncio
import hashlib
import logging
import socket
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, structs

from policies.errors import LowtideError
from streams.executors.executor_client import ExecutorClient
from streams.kafka.batches import compute_partition, read_range, send_records
from streams.kafka.clients import create_consumer, open_kafka_client
from streams.kafka.topics import Topics

log = logging.getLogger(__name__)

BOOT_ID_FILE = Path("/proc/sys/kernel/random/boot_id")
POLL_INTERVAL_SECONDS = 0.5


class LeaseRecord(Struct, frozen=True):
    host: str
    holder_id: str  # equal across restarts of an agent on one data directory, until the host reboots
    directory_id: str
    duration_seconds: Annotated[float, Meta(ge=0, le=600)] = msgspec.field(name="duration")  # 0 releases the lease
    version: int = 0


def build_lease_record(directory: Path, created_time: float, heartbeat_interval_seconds: float) -> LeaseRecord:
    host, directory_id = socket.gethostname(), f"{created_time!r}/{directory.stat().st_ino}"
    boot_id = BOOT_ID_FILE.read_text() if BOOT_ID_FILE.exists() else ""
    holder_id = hashlib.sha256(f"{boot_id}/{host}/{directory_id}".encode()).hexdigest()[:16]
    return LeaseRecord(host, holder_id, directory_id, 2 * heartbeat_interval_seconds + 10)


class NodeLease:
    def __init__(self, client: ExecutorClient, consumer: Any, node: str, record: LeaseRecord) -> None:
        self._client, self._consumer, self._node, self._record = client, consumer, node, record
        self._topic, self._key = Topics(client.settings).leases, f"{client.pool}\n{node}"
        self._partition: int | None = None  # None if the topic is not accessible
        self._offset: int | None = None
        self._latest: LeaseRecord | None = None
        self._renewal_time = 0.0

    @property
    def may_have_expired(self) -> bool:
        """Whether the lease duration has elapsed on the wall clock, which also advances during a suspend."""
        return abs(time.time() - self._renewal_time) > self._record.duration_seconds

    async def acquire(self, on_takeover: Callable[[], None]) -> None:
        """Acquire the lease. Raises LowtideError if its holder is alive.

        If the previous holder used another data directory, calls `on_takeover` before the lease record is written.
        """
        if self._topic not in await self._consumer.topics():
            log.warning(
                "Cannot detect a second agent named %s without the topic %s: upgrade the workers, apply "
                "`lowtide acls executor`, and restart this agent.",
                *(self._node, self._topic),
            )
            return
        self._partition = compute_partition(self._key, len(await self._client.producer.partitions_for(self._topic)))
        previous = await self._read_latest_record()
        if previous and previous.holder_id != self._record.holder_id and previous.duration_seconds:
            log.info("Waiting up to %g s for the lease of %r to expire.", previous.duration_seconds, previous.host)
            deadline = time.monotonic() + previous.duration_seconds
            while await self._read_latest_record() is previous and time.monotonic() < deadline:
                await asyncio.sleep(POLL_INTERVAL_SECONDS)
            if self._latest and self._latest is not previous and self._latest.duration_seconds:
                raise self._build_conflict_error(self._latest)
        if previous and previous.directory_id != self._record.directory_id:
            on_takeover()
        await self._write_record(self._record)

    async def renew(self) -> None:
        """Extend the lease. Raises LowtideError if another agent has acquired it."""
        if self._partition is not None:
            await self._write_record(self._record)

    async def release(self) -> None:
        if self._partition is not None:
            await self._write_record(structs.replace(self._record, duration_seconds=0))

    async def _write_record(self, record: LeaseRecord) -> None:
        assert self._partition is not None
        start_time, version = time.time(), self._latest.version + 1 if self._latest else 1
        value = msgspec.json.encode(structs.replace(record, version=version))
        offset = await send_records(self._client.producer, self._topic, self._partition, [(self._key.encode(), value)])
        self._offset = min(offset, self._offset or 0)  # a restore from a backup moves offsets back
        if (latest := await self._read_latest_record()) and latest.holder_id != record.holder_id:
            raise self._build_conflict_error(latest)
        self._renewal_time = start_time

    async def _read_latest_record(self) -> LeaseRecord | None:
        assert self._partition is not None
        async for records in read_range(self._consumer, self._topic, self._partition, self._offset):
            self._offset = records[-1].offset + 1
            for value in (record.value for record in records if record.key == self._key.encode()):
                try:
                    lease = msgspec.json.decode(value or b"", type=LeaseRecord)
                except ValueError:
                    log.warning("Skipped a record of %s that is not a valid lease.", self._topic)
                    continue
                if self._latest is None or lease.version > self._latest.version:
                    self._latest = lease
        self._consumer.unsubscribe()  # ends background fetches until the next read
        return self._latest

    def _build_conflict_error(self, holder: LeaseRecord) -> LowtideError:
        return LowtideError(
            f"Another agent, on host {holder.host!r}, is running as node {self._node} of pool {self._client.pool}: "
            "stop it, or give this one its own --node."
        )


@asynccontextmanager
async def open_lease(client: ExecutorClient, node: str, record: LeaseRecord) -> AsyncIterator[NodeLease]:
    async with open_kafka_client(create_consumer(client.settings, fetch_max_wait_ms=50), client.settings) as consumer:
        yield NodeLease(client, consumer, node, record)
