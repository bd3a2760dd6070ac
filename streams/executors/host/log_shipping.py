"""Sends the attempts' output to the logs topic, on a producer of its own, so that no report waits behind it."""

import asyncio
import os
import time
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct, structs

from streams.client.log_records import LOG_FORMAT_VERSION, LogEncryptor, LogRecord, StreamName, build_record_key
from streams.executors.executor_client import ExecutorClient, require_topic
from streams.executors.host.attempts import AttemptDirectory, AttemptSpec, read_json, write_json
from streams.executors.host.logs import NOTICE_PREFIX, get_dropped_marker, get_rotated_path
from streams.kafka.batches import RecordsByPartition, compute_partition, send_to_partitions
from streams.kafka.clients import create_producer, open_kafka_client
from streams.kafka.topics import Topics
from streams.runtime.error_logs import log_failure

SEND_INTERVAL_SECONDS = 0.1
MAX_SEND_BYTES = 2**20  # in each interval, for all attempts
MAX_SEND_ATTEMPTS = 200
MAX_CHUNK_BYTES = 2**18
UNKNOWN_GAP_BYTES = MAX_CHUNK_BYTES + 1  # passes a chunk that was delivered just before a crash
# A stream that has used its half of the attempt's log limit gets this rate, for its newest output.
THROTTLED_BYTES_PER_SECOND = 2**12
THROTTLED_CHUNK_BYTES = 2**16  # its burst size, and the size of its final chunk
FINGERPRINT_BYTES = 32
STREAMS: tuple[StreamName, ...] = ("stdout", "stderr")
HEADER_FIELDS = ("job", "attempt", "replica", "replicas", "decision_key", "array")


class StreamPosition(Struct, frozen=True):
    """The end of the shipped part of a rotating log."""

    inode: int = 0
    file_offset: int = 0
    fingerprint: bytes = b""  # the bytes before `file_offset`; they reveal a truncation or a reused inode
    stream_offset: int = 0  # the `offset` of the next record
    shipped_bytes: int = 0
    send_time: float = 0.0


class ShippingState(Struct):
    version: int = LOG_FORMAT_VERSION
    positions: dict[StreamName, StreamPosition] = {}
    is_complete: bool = False


def read_chunk(path: Path, position: StreamPosition, max_bytes: int, is_tail: bool) -> tuple[bytes, StreamPosition]:
    """Return up to `max_bytes` of the log `path` after `position`, or with `is_tail` its newest, and the next position.

    `stream_offset` also advances over skipped output, by UNKNOWN_GAP_BYTES if the amount is unknown.
    """
    descriptors: list[int] = []
    try:
        for file_path in (path, get_rotated_path(path)):  # in this order, a concurrent rotation can hide no file
            with suppress(FileNotFoundError):
                descriptors.insert(0, os.open(file_path, os.O_RDONLY))
        files = {status.st_ino: (fd, status.st_size) for fd in descriptors if (status := os.fstat(fd))}
        inodes, offset, skipped_bytes = list(files), position.file_offset, 0
        fingerprint_range = len(position.fingerprint), offset - len(position.fingerprint)
        if position.inode in files and os.pread(files[position.inode][0], *fingerprint_range) == position.fingerprint:
            inodes = inodes[inodes.index(position.inode) :]
        else:  # the start of the stream, or its unshipped output may have been rotated away
            offset, skipped_bytes = 0, UNKNOWN_GAP_BYTES if position.inode or get_dropped_marker(path).exists() else 0
        excess_bytes = max(sum(files[inode][1] for inode in inodes) - offset - max_bytes, 0) if is_tail else 0
        offset, skipped_bytes, chunk = offset + excess_bytes, skipped_bytes + excess_bytes, b""
        for inode in inodes:
            descriptor, size = files[inode]
            if data := os.pread(descriptor, max(min(max_bytes - len(chunk), size - offset), 0), offset):
                chunk += data
                position = structs.replace(
                    position, inode=inode, file_offset=offset + len(data), fingerprint=data[-FINGERPRINT_BYTES:]
                )
            offset = max(offset - size, 0)
    finally:
        for descriptor in descriptors:
            os.close(descriptor)
    if not chunk:
        return b"", position
    return chunk, structs.replace(
        position,
        stream_offset=position.stream_offset + skipped_bytes + len(chunk),
        shipped_bytes=position.shipped_bytes + len(chunk),
        send_time=time.time(),
    )


class AttemptLogs:
    def __init__(self, directory: AttemptDirectory, spec: AttemptSpec) -> None:
        self.directory, self.spec = directory, spec
        self.state: ShippingState | None = None  # read on first use
        self.outcome: str | None = None
        self._encryptor: LogEncryptor | None = None

    def build_records(self) -> tuple[list[LogRecord], ShippingState, bool]:
        """Return the next records, the state after their delivery, and whether more output may be waiting."""
        spec, records, has_more = self.spec, list[LogRecord](), False
        file_names = os.listdir(self.directory.path)
        if "shipped" in file_names:
            return [], ShippingState(is_complete=True), False
        if self.state is None and "shipping.json" in file_names:
            self.state = read_json(self.directory.shipping_path, ShippingState)
        positions = dict(self.state.positions) if self.state else {}
        header = LogRecord(version=LOG_FORMAT_VERSION, **{name: getattr(spec, name) for name in HEADER_FIELDS})
        for stream in (stream for stream in STREAMS if any(name.startswith(stream) for name in file_names)):
            path, position = self.directory.path / f"{stream}.log", positions.get(stream, StreamPosition())
            is_throttled = spec.process is not None and position.shipped_bytes >= spec.process.log_bytes // 2
            max_bytes = self._get_throttled_bytes(position) if is_throttled else MAX_CHUNK_BYTES
            data, positions[stream] = read_chunk(path, position, max_bytes, is_throttled)
            has_more |= max_bytes == 0 if is_throttled else len(data) == max_bytes
            if not data and self.outcome and get_dropped_marker(path).exists() and not path.exists():
                # The log was deleted. An empty record after a gap tells the reader so.
                positions[stream] = structs.replace(position, stream_offset=position.stream_offset + UNKNOWN_GAP_BYTES)
            if positions[stream].stream_offset > position.stream_offset:
                self._encryptor = self._encryptor or LogEncryptor(spec.log_keys or ())
                offset = positions[stream].stream_offset - len(data)
                record = structs.replace(header, stream=stream, offset=offset, data=data)
                is_first = stream == "stderr" and offset == 0 and data.startswith(NOTICE_PREFIX)
                records.insert(0 if is_first else len(records), self._encryptor.encrypt_record(record))
        if is_complete := self.outcome is not None and not has_more:
            records.append(structs.replace(header, outcome=self.outcome))
        return records, ShippingState(positions=positions, is_complete=is_complete), has_more

    def _get_throttled_bytes(self, position: StreamPosition) -> int:
        if self.outcome is not None:
            return THROTTLED_CHUNK_BYTES
        whole_seconds = int(abs(time.time() - position.send_time))
        return min(whole_seconds * THROTTLED_BYTES_PER_SECOND, THROTTLED_CHUNK_BYTES)


class LogShipper:
    """Delivers at least once: a position is stored after Kafka has acknowledged the output before it."""

    def __init__(self) -> None:
        self._attempts: dict[str, AttemptLogs] = {}  # by directory name, until their last record is delivered
        self._pending: dict[str, AttemptLogs] = {}  # those that may have unsent output, longest waiting first
        self._pending_event = asyncio.Event()
        self._is_sending = False

    def queue_attempt(self, directory: AttemptDirectory, spec: AttemptSpec, outcome: str | None) -> None:
        """Ship the new output of the attempt, and its last record if it has ended with `outcome`."""
        if spec.log_keys is None:
            return
        logs = self._attempts.get(name := directory.path.name) or AttemptLogs(directory, spec)
        logs.outcome = outcome
        self._attempts[name] = self._pending[name] = logs
        self._pending_event.set()

    def discard_attempt(self, name: str) -> None:
        self._attempts.pop(name, None)
        self._pending.pop(name, None)

    async def wait_until_idle(self, timeout_seconds: float) -> None:
        deadline = time.monotonic() + timeout_seconds
        while (self._pending or self._is_sending) and time.monotonic() < deadline:
            await asyncio.sleep(SEND_INTERVAL_SECONDS / 2)

    async def ship_logs(self, client: ExecutorClient) -> None:
        """Send output until cancelled. Raises KafkaError, BrokerError or TimeoutError."""
        topic = Topics(client.settings).logs
        async with open_kafka_client(create_producer(client.settings), client.settings) as producer:
            partition_count = await require_topic(producer, topic)
            self._pending |= self._attempts  # an earlier session may have failed while it sent them
            while True:
                if not self._pending:
                    self._pending_event.clear()
                    await self._pending_event.wait()
                records, states = self._collect_records()
                outgoing: RecordsByPartition = {}
                for record in records:
                    key = build_record_key(client.pool, record.job)
                    destination = topic, compute_partition(key, partition_count)
                    outgoing.setdefault(destination, []).append((key.encode(), msgspec.msgpack.encode(record)))
                self._is_sending = True
                await send_to_partitions(producer, outgoing)
                self._is_sending = False
                self._store_states(states)
                await asyncio.sleep(SEND_INTERVAL_SECONDS)

    def _collect_records(self) -> tuple[list[LogRecord], dict[AttemptLogs, ShippingState]]:
        records: list[LogRecord] = []
        states: dict[AttemptLogs, ShippingState] = {}
        size_bytes = 0
        for name in list(self._pending):
            logs = self._pending.pop(name)
            try:
                new_records, state, has_more = logs.build_records()
            except (OSError, ValueError) as error:
                log_failure("The logs of an attempt cannot be read, so they are not sent.", error)
                self.discard_attempt(name)
                continue
            if has_more:
                self._pending[name] = logs
            if new_records or state.is_complete:
                records += new_records
                states[logs] = state
            size_bytes += sum(len(record.data) for record in new_records)
            if size_bytes >= MAX_SEND_BYTES or len(states) >= MAX_SEND_ATTEMPTS:
                break
        return records, states

    def _store_states(self, states: dict[AttemptLogs, ShippingState]) -> None:
        for logs, state in states.items():
            logs.state = state
            with suppress(OSError):  # the output is then sent again after a restart, and readers skip it
                if state.is_complete:
                    logs.directory.create_marker(logs.directory.shipped_path)
                else:
                    write_json(logs.directory.shipping_path, state)
            if state.is_complete:
                self.discard_attempt(logs.directory.path.name)
