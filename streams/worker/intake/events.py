"""Routes job and node events to their pool's shard, and grid events to every worker."""

from collections.abc import Iterator
from typing import Any, cast

import msgspec

from policies.contract.events import Event, Grid, Metric, PoolEvent
from policies.contract.parse import build_invalid_submit, decode_canonical_submit, parse_event
from policies.errors import InvalidEventError
from policies.grid.store import clamp_issue_time
from streams.kafka.batches import KafkaRecord, RecordsByPartition, split_into_chunks
from streams.kafka.serialization import pack_record
from streams.worker.context import WorkerContext
from streams.worker.intake.records import EventOrigin, RecordRouter
from streams.worker.intake.tracing import add_traceparent

MAX_EVENT_BYTES = 4 * 2**20
MAX_CANONICAL_BYTES = 64 * 1024  # of a record that is first tried as one canonical submit
GRID_RESOLUTION_SECONDS = 300  # of the readings without `start`, compaction keeps the last in each interval

RoutedEvent = tuple[PoolEvent, EventOrigin]


def build_wrong_topic_error(context: WorkerContext, event: Event) -> InvalidEventError:
    event_type = str(event.__struct_config__.tag)
    return InvalidEventError(
        f"a `{event_type}` event belongs on the topic {context.topics.get_input_topic(event_type)}"
    )


class EventRouter(RecordRouter):
    def __init__(self, context: WorkerContext) -> None:
        super().__init__(context)
        self._events_by_shard: dict[int, list[bytes]] = {}
        self._encode = msgspec.msgpack.Encoder().encode

    def route_objects(self, record: KafkaRecord) -> Iterator[None]:
        return iter((None,)) if self._route_canonical_submit(record) else super().route_objects(record)

    def _route_canonical_submit(self, record: KafkaRecord) -> bool:
        """Route `record` and return True if it is one submit that decodes without an intermediate dictionary."""
        value = record.value or b""
        if record.topic != self.context.topics.jobs or record.headers or record.timestamp <= 0:
            return False
        if len(value) > MAX_CANONICAL_BYTES or not value.startswith(b"{") or b'"job.submitted"' not in value:
            return False
        # The record's timestamp is the default `time`: of two equal keys, the later one counts.
        if not (event := decode_canonical_submit(b'{"time":%de-3,%b' % (record.timestamp, value[1:]))):
            return False
        try:
            self._route_event(self.event_times.correct_time(record, event), EventOrigin.from_record(record))
        except OverflowError:  # an integer above 64 bits in `payload`, which the general path reads as a float
            return False
        return True

    def route_object(self, record: KafkaRecord, event_index: int, data: Any) -> None:
        record_time = self.get_record_time(record)
        if record.headers:
            data = add_traceparent(data, record.headers)
        try:
            event = self.event_times.correct_time(record, parse_event(data, record_time))
            self._route_event(self.validate_topic(record, event), EventOrigin.from_record(record, event_index))
        except InvalidEventError as error:
            if record.topic != self.context.topics.nodes and (
                invalid_event := build_invalid_submit(data, record_time, str(error))
            ):
                self._route_event(invalid_event, EventOrigin.from_record(record, event_index))
            raise

    def validate_topic(self, record: KafkaRecord, event: Event) -> PoolEvent:
        """Return `event` if its type belongs on the topic of `record`, so that topic ACLs control each event type."""
        if isinstance(event, Metric | Grid) or (
            self.context.topics.get_input_topic(str(event.__struct_config__.tag)) != record.topic
        ):
            raise build_wrong_topic_error(self.context, event)
        return cast(PoolEvent, event)

    def _route_event(self, event: PoolEvent, origin: EventOrigin) -> None:
        packed = self._encode((event, origin))
        if len(packed) > MAX_EVENT_BYTES:
            raise InvalidEventError(f"the event is above {MAX_EVENT_BYTES // 2**20} MiB")
        self._events_by_shard.setdefault(self.context.get_shard(event.pool), []).append(packed)

    def flush_records(self) -> RecordsByPartition:
        for shard, events in self._events_by_shard.items():
            for chunk in split_into_chunks(events):
                self.enqueue_record(
                    self.context.topics.events, shard, (None, pack_record(list(map(msgspec.Raw, chunk))))
                )
        self._events_by_shard = {}
        return super().flush_records()


class GridRouter(RecordRouter):
    def route_object(self, record: KafkaRecord, event_index: int, data: Any) -> None:
        event = parse_event(data, self.get_record_time(record), "grid")
        if not isinstance(event, Grid):
            raise build_wrong_topic_error(self.context, event)
        clock = self.context.clock
        arrival_time = clock.now()
        if clock.speed == 1:  # record timestamps are on the wall clock
            corrected = self.event_times.correct_time(record, event)
            if corrected is event:
                arrival_time = min(arrival_time, self.get_record_time(record))
            event = corrected
        # The time is clamped before storing, since on replay a future `time` would override its correction.
        self.enqueue_record(
            self.context.topics.grid_values,
            0,
            (build_grid_key(event), pack_record(clamp_issue_time(event, arrival_time))),
        )


def build_grid_key(event: Grid) -> bytes:
    """Return the compaction key of `event`. Two events share a key only if the newer fully supersedes the older."""
    start = event.time // GRID_RESOLUTION_SECONDS * GRID_RESOLUTION_SECONDS if event.start is None else event.start
    present_fields = (event.carbon is not None, event.price is not None, event.power_limit is not None)
    return msgspec.msgpack.encode(
        (event.region, event.pool, start, event.duration, event.kind, event.currency, present_fields)
    )
