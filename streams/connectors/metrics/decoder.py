"""Detects each metric record's format from its content, and decodes it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import msgspec
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest

from policies.errors import InvalidEventError
from streams.connectors.dropped_samples import DROPPED_SAMPLES, DroppedSampleCounter
from streams.connectors.hosts import HostResolver
from streams.connectors.metrics.exporters import find_column
from streams.connectors.metrics.memory_totals import MemoryTotalEstimator
from streams.connectors.metrics.otlp import ResourceMetrics, read_resources
from streams.connectors.metrics.readings import MetricColumns, ReadingBuffer
from streams.connectors.metrics.telegraf import NAN, JsonFields, TelegrafParser, parse_text_timestamp, to_unix_seconds
from streams.connectors.recognition import record_activity
from streams.settings.connectors import ConnectorSettings

MAX_RECORD_BYTES = 16 * 2**20


class MetricRecord(Protocol):
    @property
    def value(self) -> bytes | None: ...

    @property
    def timestamp(self) -> int:
        """The record's Unix time in milliseconds."""


R = TypeVar("R", bound=MetricRecord)


@dataclass(frozen=True)
class DecodeResult(Generic[R]):
    """Decoded columns and (record, reason) rejections. `columns` includes the valid part of a rejected record."""

    columns: MetricColumns
    rejected: list[tuple[R, str]]


class _MetricDocument(msgspec.Struct, rename="camel", gc=False):
    """The union of the keys of all supported JSON formats, so that one pass decodes any of them."""

    name: str = ""
    timestamp: float | str = 0
    fields: JsonFields | None = None  # Telegraf
    tags: dict[str, str] | None = None
    metrics: "list[_MetricDocument] | None" = None
    labels: dict[str, str] | None = None  # prometheus-kafka-adapter
    value: str | float = NAN
    resource_metrics: list[ResourceMetrics] | None = None  # OTLP


_decode_json = msgspec.json.Decoder(_MetricDocument | list[_MetricDocument], strict=False).decode_lines


class MetricDecoder:
    def __init__(self, settings: ConnectorSettings, drop_counter: DroppedSampleCounter = DROPPED_SAMPLES) -> None:
        self._hosts = HostResolver(settings)
        self._telegraf = TelegrafParser(self._hosts)
        self._memory_totals = MemoryTotalEstimator()
        self._drop_counter = drop_counter

    def decode_records(self, records: Iterable[R], now: float, topic: str = "") -> DecodeResult[R]:
        readings, rejected = ReadingBuffer(self._drop_counter, now), []
        for record in records:
            try:
                if value := record.value:
                    self._read_record(value, record.timestamp / 1000 if record.timestamp > 0 else now, readings)
            except InvalidEventError as error:
                rejected.append((record, str(error)))
        activity = self._drop_counter.activity_by_topic.setdefault(topic, {})
        record_activity(activity, readings.series_names, readings.dropped_metrics.union(readings.columns), now)
        return DecodeResult(dict(readings.columns), rejected)

    def _read_record(self, value: bytes, receive_time: float, readings: ReadingBuffer) -> None:
        if len(value) > MAX_RECORD_BYTES:
            raise InvalidEventError(f"the record is above {MAX_RECORD_BYTES // 2**20} MiB: send smaller batches")
        if value[0] == 0x0A and self._read_protobuf(value, readings):
            return
        try:
            if value.lstrip()[:1] in (b"{", b"["):
                self._read_documents(_decode_json(value), receive_time, readings)
            else:
                self._telegraf.read_lines(value.decode(), receive_time, readings)
        except UnicodeDecodeError:
            raise InvalidEventError("the record is neither UTF-8 text nor OTLP protobuf") from None
        except msgspec.DecodeError as error:
            raise InvalidEventError(f"not Telegraf, OTLP or prometheus-kafka-adapter JSON: {error}"[:300]) from None
        except RecursionError:
            raise InvalidEventError("the JSON is nested too deeply") from None

    def _read_protobuf(self, value: bytes, readings: ReadingBuffer) -> bool:
        """Read `value` into `readings`, and return whether it is OTLP protobuf, not text that starts with a newline."""
        try:
            resources = ExportMetricsServiceRequest.FromString(value).resource_metrics
        except DecodeError:
            return False
        read_resources(resources, self._hosts, self._memory_totals, readings)
        return any(resource.scope_metrics or resource.HasField("resource") for resource in resources)

    def _read_documents(self, documents: Iterable[Any], receive_time: float, readings: ReadingBuffer) -> None:
        first_error = None
        for document in documents:
            try:
                if type(document) is list:
                    self._read_documents(document, receive_time, readings)
                elif document.fields is not None:
                    timestamp = document.timestamp or receive_time
                    self._telegraf.read_object(document.name, document.tags or {}, document.fields, timestamp, readings)
                elif document.labels is not None:
                    self._read_sample(document, document.labels, receive_time, readings)
                elif document.resource_metrics is not None:
                    read_resources(document.resource_metrics, self._hosts, self._memory_totals, readings)
                elif document.metrics is not None:
                    self._read_documents(document.metrics, receive_time, readings)
                else:
                    raise InvalidEventError(
                        "the object has no `fields` (Telegraf), `labels` (prometheus-kafka-adapter) or "
                        "`resourceMetrics` (OTLP); Lowtide's own metric events belong on its metrics topic"
                    )
            except InvalidEventError as error:
                first_error = first_error or error
        if first_error:
            raise first_error

    def _read_sample(
        self, sample: _MetricDocument, labels: dict[str, str], receive_time: float, readings: ReadingBuffer
    ) -> None:
        if mapping := find_column(name := sample.name or labels.get("__name__", ""), labels):
            column, scale, max_value = mapping
            timestamp = sample.timestamp or receive_time
            try:
                value = float(sample.value) * scale
            except ValueError:
                value = NAN
            time = parse_text_timestamp(timestamp) if isinstance(timestamp, str) else to_unix_seconds(timestamp)
            readings.add_reading(column, self._hosts.resolve_labels(labels), time, value, max_value)
        readings.series_names.add(name)
