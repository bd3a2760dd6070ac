"""Splits input records into JSON objects, and builds rejection records for invalid ones."""

import base64
import logging
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import orjson

from policies.contract.values import format_time
from policies.errors import InvalidEventError
from streams.connectors import cloudevents
from streams.kafka.batches import KafkaRecord, KeyValue, RecordsByPartition
from streams.runtime.error_logs import log_failure
from streams.worker import metrics
from streams.worker.context import WorkerContext
from streams.worker.intake.event_times import EventTimeCorrector

log = logging.getLogger("lowtide")
MAX_INPUT_BYTES = 8 * 2**20
MAX_EVENTS_PER_RECORD = 100_000
MAX_ORIGINAL_BYTES = 128 * 1024  # even with every byte escaped, a rejection fits one record
LOG_INTERVAL_SECONDS = 10.0
_last_log_times: dict[str, float] = {}


class EventOrigin(NamedTuple):
    """The position of an event in an input topic. `event_index` is its zero-based index within the record."""

    topic: str
    partition: int
    offset: int
    event_index: int
    timestamp: int

    @classmethod
    def from_record(cls, record: KafkaRecord, event_index: int = 0) -> "EventOrigin":
        return cls(record.topic, record.partition, record.offset, event_index, record.timestamp)


def build_rejection_record(origin: EventOrigin, original: bytes, reason: str, now: float) -> KeyValue:
    """Return the key and value of the rejected-topic record for `original`, and count and log the rejection."""
    position = {
        "topic": origin.topic,
        "partition": origin.partition,
        "offset": origin.offset,
        "index": origin.event_index,
    }
    body: dict[str, Any] = {"time": format_time(now), "reason": reason, **position}
    prefix = original[:MAX_ORIGINAL_BYTES]
    try:
        body["original"] = prefix.decode()
    except UnicodeDecodeError:
        body |= {"original": prefix.decode(errors="replace"), "original_base64": base64.b64encode(prefix).decode()}
    if len(prefix) < len(original):
        body["truncated"] = True
    metrics.rejected.labels(origin.topic).inc()
    if time.monotonic() - _last_log_times.get(origin.topic, -LOG_INTERVAL_SECONDS) >= LOG_INTERVAL_SECONDS:
        _last_log_times[origin.topic] = time.monotonic()
        log.warning("Rejected a record of %s. `lowtide watch --rejected` says why, for this and others.", origin.topic)
    return f"{origin.topic}/{origin.partition}/{origin.offset}/{origin.event_index}".encode(), orjson.dumps(body)


class RecordRouter:
    """Base class of routers: splits records into objects, and buffers the output records."""

    def __init__(self, context: WorkerContext) -> None:
        self.context = context
        self.event_times = EventTimeCorrector()
        self._outgoing: RecordsByPartition = {}

    def enqueue_record(self, topic: str, partition: int, record: KeyValue) -> None:
        self._outgoing.setdefault((topic, partition), []).append(record)

    def flush_records(self) -> RecordsByPartition:
        outgoing, self._outgoing = self._outgoing, {}
        return outgoing

    def reject_record(
        self, record: KafkaRecord, reason: str, event_index: int = 0, original: bytes | None = None
    ) -> None:
        original = (record.value or b"") if original is None else original
        body = build_rejection_record(
            EventOrigin.from_record(record, event_index), original, reason, self.context.clock.now()
        )
        self.enqueue_record(self.context.topics.rejected, 0, body)

    def get_record_time(self, record: KafkaRecord) -> float:
        """Return the default time for the events of `record`: its timestamp if set, or else the current time."""
        return record.timestamp / 1000 if record.timestamp > 0 else self.context.clock.now()

    def route_records(self, records: list[KafkaRecord]) -> None:
        for record in records:
            self.route_record(record)

    def route_record(self, record: KafkaRecord) -> None:
        for _ in self.route_objects(record):
            pass

    def route_objects(self, record: KafkaRecord) -> Iterator[None]:
        """Route the objects in `record`, and yield after each one so that the caller can run other tasks."""
        try:
            objects = _parse_objects(record)
        except InvalidEventError as error:
            self.reject_record(record, str(error))
            return
        for event_index, data in enumerate(objects):
            try:
                if isinstance(data, _InvalidLine):
                    raise InvalidEventError(data.reason)
                is_cloudevent = type(data) is dict and "specversion" in data
                self.route_object(record, event_index, cloudevents.parse_envelope(data) if is_cloudevent else data)
            except Exception as error:  # an internal error must not block the record's other objects
                if not isinstance(error, InvalidEventError):
                    log_failure("Parsing an event failed unexpectedly.", error, topic=record.topic)
                reason = str(error) if isinstance(error, InvalidEventError) else f"unreadable ({type(error).__name__})"
                self.reject_record(record, reason, event_index, _encode_original(data) if len(objects) > 1 else None)
            yield

    def route_object(self, record: KafkaRecord, event_index: int, data: Any) -> None:
        """Route the parsed object `data`, which is at `event_index` in `record`. Raises InvalidEventError."""
        raise NotImplementedError


class _InvalidLine(NamedTuple):
    text: bytes
    reason: str


def _encode_original(data: Any) -> bytes:
    try:
        return data.text if isinstance(data, _InvalidLine) else orjson.dumps(data)
    except orjson.JSONEncodeError:
        return b"(nested too deep to repeat)"


def _parse_objects(record: KafkaRecord) -> list[Any]:
    """Parse `record` as a JSON object, an array or JSON Lines. An invalid line becomes an `_InvalidLine`."""
    value = (record.value or b"").removeprefix(b"\xef\xbb\xbf")
    if len(value) > MAX_INPUT_BYTES:
        raise InvalidEventError(f"the record is above {MAX_INPUT_BYTES // 2**20} MiB: send its events in several")
    if record.headers and (unwrapped := cloudevents.unwrap_cloudevents(record.headers, value)) is not None:
        return list(unwrapped)
    try:
        data = orjson.loads(value)
        objects = data if type(data) is list else [data]
    except orjson.JSONDecodeError as error:
        objects = list(_parse_lines(value)) if value.count(b"\n") <= MAX_EVENTS_PER_RECORD else []
        if not any(type(data) is dict for data in objects):
            raise InvalidEventError(_describe_json_error(error) if value.strip() else "the record is empty") from None
    if len(objects) > MAX_EVENTS_PER_RECORD:
        raise InvalidEventError(f"the record has more than {MAX_EVENTS_PER_RECORD:,} events: send them in several")
    return objects


def _parse_lines(value: bytes) -> Iterator[Any]:
    for line in filter(bytes.strip, value.splitlines()):
        try:
            yield orjson.loads(line)
        except orjson.JSONDecodeError as error:
            yield _InvalidLine(line, _describe_json_error(error))


def _describe_json_error(error: orjson.JSONDecodeError) -> str:
    return f"not valid JSON in UTF-8: {error.msg} at character {error.pos}"
