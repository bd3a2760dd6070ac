"""Routes load samples to their node's shard, in columnar blocks."""

from collections.abc import Callable, Iterable
from datetime import datetime
from itertools import chain
from operator import attrgetter
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta

from policies.contract.events import Metric
from policies.contract.parse import FRACTION_METRICS, parse_event
from policies.contract.values import MAX_UNIX_SECONDS, Name
from policies.errors import InvalidEventError
from streams.connectors.metrics import MetricDecoder
from streams.formats.sample_records import FloatArray, IndexArray, split_by_shard
from streams.kafka.batches import KafkaRecord, RecordsByPartition
from streams.worker.context import WorkerContext
from streams.worker.intake.events import build_wrong_topic_error
from streams.worker.intake.records import MAX_INPUT_BYTES, RecordRouter

MAX_FAST_PATH_METRICS = 32
MAX_CACHED_NODES = 2**18
ROWS_PER_BLOCK = 65_536  # packing them blocks the event loop for a few milliseconds
SampleTime = Annotated[float, Meta(ge=0, le=MAX_UNIX_SECONDS)] | Annotated[datetime, Meta(tz=True)] | None


class _NodeIndexes(dict[str, int]):
    """Numbers node names in the order of their first lookup, which also validates them."""

    def __init__(self) -> None:
        self.names: list[str] = []

    def __missing__(self, node: str) -> int:
        self.names.append(msgspec.convert(node, Name))
        index = self[node] = len(self)
        return index


class FastSampleDecoder:
    """Decodes and validates samples with the given `metrics`, using a generated msgspec type.

    It accepts a subset of the contract. Other records are parsed again by `parse_event`, which reports the reason.
    """

    def __init__(self, metrics: list[str]) -> None:
        self.metrics = metrics
        self._fields = [f"value_{index}" for index in range(len(metrics))]
        value_types = [
            Annotated[float, Meta(ge=0, le=1)] if metric in FRACTION_METRICS else float for metric in metrics
        ]
        common_fields: list[Any] = [
            ("node", str),
            ("type", Literal["metric"], "metric"),
            ("time", SampleTime, None),
            ("pool", Name, "-"),
        ]
        value_fields: list[Any] = [
            (field, value_type | None, None) for field, value_type in zip(self._fields, value_types, strict=True)
        ]
        sample_type: Any = msgspec.defstruct(
            "Sample",
            [*common_fields, *value_fields],
            rename=dict(zip(self._fields, metrics, strict=True)),
            forbid_unknown_fields=True,
            gc=False,
        )
        self._decoder = msgspec.json.Decoder(sample_type | list[sample_type])
        self._line_decoder = msgspec.json.Decoder(sample_type)
        self._node_indexes = _NodeIndexes()
        self._blocks: list[tuple[IndexArray, FloatArray]] = []  # node indexes, and a row for `time` and for each metric
        self.sample_count = 0

    def decode_records(self, records: list[KafkaRecord], get_record_time: Callable[[KafkaRecord], float]) -> bool:
        """Append the samples of all `records` and return True, or append none and return False."""
        try:
            decoded = self._decode_values([record.value for record in records])
            samples = decoded
            if list in map(type, decoded):
                decoded = [value if type(value) is list else [value] for value in decoded]
                samples = list(chain.from_iterable(decoded))
            indexes = map(self._node_indexes.__getitem__, [sample.node for sample in samples])
            node_indexes = np.fromiter(indexes, np.int64, len(samples))
        except (msgspec.DecodeError, UnicodeDecodeError, TypeError):
            return False
        columns = np.empty((1 + len(self._fields), len(samples)))
        for row, field in enumerate(self._fields, 1):  # None becomes NaN
            columns[row] = np.fromiter(map(attrgetter(field), samples), np.float64, len(samples))
        if np.isnan(columns[1:]).all(0).any():
            return False
        times = [sample.time for sample in samples]
        if set(map(type, times)) != {float}:
            if samples is not decoded:
                records = [
                    record for record, record_samples in zip(records, decoded, strict=True) for _ in record_samples
                ]
            times = [
                get_record_time(record) if time is None else time if type(time) is float else time.timestamp()
                for time, record in zip(times, records, strict=True)
            ]
            if times and not 0 <= min(times) <= max(times) <= MAX_UNIX_SECONDS:
                return False
        columns[0] = np.fromiter(times, np.float64, len(times))
        self._blocks.append((node_indexes, columns))
        self.sample_count += len(samples)
        return True

    def take_records(self, get_shard: Callable[[str], int]) -> list[tuple[int, bytes]]:
        """Return the shard and encoded record of each block of the samples appended since the previous call."""
        records: list[tuple[int, bytes]] = []
        if self.sample_count:
            node_indexes, (times, *columns) = (np.concatenate(parts, -1) for parts in zip(*self._blocks, strict=True))
            values = dict(zip(self.metrics, columns, strict=True))
            records += split_by_shard(self._node_indexes.names, times, values, get_shard, node_indexes)
        self._blocks, self.sample_count = [], 0
        if len(self._node_indexes) > MAX_CACHED_NODES:
            self._node_indexes = _NodeIndexes()
        return records

    def _decode_values(self, values: list[Any]) -> list[Any]:
        if max(map(len, values)) > MAX_INPUT_BYTES:
            raise msgspec.DecodeError
        try:
            return list(map(self._decoder.decode, values))
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            if len(values) > 1 or not values[0].strip():
                raise
            return [[self._line_decoder.decode(line) for line in values[0].splitlines() if line]]


class MetricRouter(RecordRouter):
    def __init__(self, context: WorkerContext) -> None:
        super().__init__(context)
        self._fast_decoder = FastSampleDecoder(["cpu"])
        self._external_decoder = MetricDecoder(context.settings.connectors)
        self._columns: dict[str, tuple[list[str], list[float], list[float]]] = {}
        self._metric_names = dict.fromkeys(self._fast_decoder.metrics)

    def route_records(self, records: list[KafkaRecord]) -> None:
        if records[0].topic != self.context.topics.metrics:
            self._route_external_records(records)
        elif self._fast_decoder.decode_records(records, self.get_record_time):
            if self._fast_decoder.sample_count >= ROWS_PER_BLOCK:
                self._pack_decoded_samples()
        elif len(records) > 1:
            self.route_records(records[: len(records) // 2])
            self.route_records(records[len(records) // 2 :])
        else:
            self.route_record(records[0])
            if len(self._metric_names) > len(self._fast_decoder.metrics):
                self._pack_decoded_samples()
                self._fast_decoder = FastSampleDecoder(list(self._metric_names))

    def route_object(self, record: KafkaRecord, event_index: int, data: Any) -> None:
        event = parse_event(data, self.get_record_time(record), "metric")
        if not isinstance(event, Metric):
            raise build_wrong_topic_error(self.context, event)
        if not all(name.isprintable() for name in event.values):
            raise InvalidEventError("a metric's name may not hold control characters")
        for name, value in event.values.items():
            nodes, times, values = self._columns.setdefault(name, ([], [], []))
            nodes.append(event.node)
            times.append(event.time)
            values.append(value)
            if len(self._metric_names) < MAX_FAST_PATH_METRICS and '"' not in name and "\\" not in name:
                self._metric_names[name] = None

    def _route_external_records(self, records: list[KafkaRecord]) -> None:
        decoded = self._external_decoder.decode_records(records, self.context.clock.now(), records[0].topic)
        for record, cause in decoded.rejected:
            self.reject_record(record, cause)
        for name, column in decoded.columns.items():
            for buffer, new_values in zip(self._columns.setdefault(name, ([], [], [])), column, strict=True):
                buffer.extend(new_values)  # type: ignore[attr-defined]

    def flush_records(self) -> RecordsByPartition:
        for name, (nodes, times, values) in self._columns.items():
            self._enqueue_blocks(split_by_shard(nodes, times, {name: values}, self.context.get_shard))
        self._columns = {}
        self._pack_decoded_samples()
        return super().flush_records()

    def _pack_decoded_samples(self) -> None:
        self._enqueue_blocks(self._fast_decoder.take_records(self.context.get_shard))

    def _enqueue_blocks(self, records: Iterable[tuple[int, bytes]]) -> None:
        for shard, record in records:
            self.enqueue_record(self.context.topics.samples, shard, (None, record))
