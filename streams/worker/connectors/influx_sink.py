"""Exports topics to InfluxDB. It has its own consumer group, so an InfluxDB outage only increases its lag."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping
from functools import partial
from typing import Any, NoReturn, Protocol

import orjson
from aiokafka import TopicPartition

from policies.contract.values import DAY, MINUTE
from streams.connectors.dropped_samples import DroppedSampleCounter
from streams.connectors.influx.lines import (
    format_decision_line,
    format_forecast_lines,
    format_metric_lines,
    format_savings_line,
)
from streams.connectors.metrics import PARTIAL_COLUMN_PREFIX, SampleAssembler
from streams.connectors.metrics.sample_assembler import BUFFER_SECONDS
from streams.connectors.status import ConnectorStatus, retry_until_success
from streams.formats.sample_records import unpack_samples
from streams.kafka.batches import KAFKA_TIMEOUT_SECONDS, KafkaRecord
from streams.kafka.clients import create_consumer, open_kafka_client
from streams.runtime.error_logs import log_failure
from streams.worker.context import WorkerContext

LINES_PER_WRITE = 5_000
RECORDS_PER_POLL = 100
BATCH_INTERVAL_SECONDS = 1.0
MAX_RETRY_DELAY_SECONDS = 30.0
SAVINGS_INTERVAL_SECONDS = MINUTE
MAX_BUFFERED_SAVINGS_LINES = 7 * DAY // MINUTE


class LineWriter(Protocol):
    async def write_lines(self, lines: list[str]) -> bool: ...


class LineEncoder:
    """Encodes one topic's records in the InfluxDB line protocol."""

    max_buffer_seconds = 0.0
    """The maximum time for which a record is buffered before its lines are returned."""

    def encode_records(self, records: list[KafkaRecord]) -> list[str]:
        raise NotImplementedError

    def flush_expired_lines(self) -> list[str]:
        return []


class DecisionLineEncoder(LineEncoder):
    def encode_records(self, records: list[KafkaRecord]) -> list[str]:
        lines = []
        for record in records:
            try:
                lines.append(format_decision_line(orjson.loads(record.value or b"")))
            # An invalid record must not block later records.
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                log_failure("A record of the decisions topic was not written to InfluxDB.", error)
        return lines


class ForecastLineEncoder(LineEncoder):
    def encode_records(self, records: list[KafkaRecord]) -> list[str]:
        return [
            line for record in records if record.value for line in format_forecast_lines(orjson.loads(record.value))
        ]


class MetricLineEncoder(LineEncoder):
    max_buffer_seconds = BUFFER_SECONDS

    def __init__(self) -> None:
        self._assembler = SampleAssembler(DroppedSampleCounter())  # the forecast agent reports these drops

    def encode_records(self, records: list[KafkaRecord]) -> list[str]:
        return format_metric_lines(self._iterate_columns(records))

    def flush_expired_lines(self) -> list[str]:
        return format_metric_lines(
            (metric, *column) for metric, column in self._assembler.flush_samples(time.time()).items()
        )

    def _iterate_columns(self, records: list[KafkaRecord]) -> Iterator[tuple[str, list[str], list[float], list[float]]]:
        for block in (block for record in records for block in unpack_samples(record.value).blocks):
            for metric, nodes, times, values in block.iterate_columns():
                if metric.startswith(PARTIAL_COLUMN_PREFIX):
                    self._assembler.add_readings(metric, nodes, times.tolist(), values.tolist(), time.time())
                else:
                    yield metric, nodes, times.tolist(), values.tolist()


class InfluxSink:
    def __init__(self, context: WorkerContext, writer: LineWriter, status: ConnectorStatus) -> None:
        self._context, self._writer, self._status = context, writer, status

    async def export_topic(self, topic: str, encoder: LineEncoder) -> NoReturn:
        """Export this worker's partitions of `topic`. An offset is committed only after its lines are written."""
        context, kafka = self._context, self._context.settings.kafka
        indexes = (
            index for index in range(context.partition_counts[topic]) if index % context.shard_count in context.shards
        )
        consumer = create_consumer(kafka, group_id=f"{context.topics.instance_prefix}influxdb", fetch_max_bytes=2**20)
        pending_offsets = deque[tuple[float, dict[TopicPartition, int]]]()
        async with open_kafka_client(consumer, kafka):
            consumer.assign([TopicPartition(topic, index) for index in indexes])
            while True:
                start_time, offsets = time.monotonic(), dict[TopicPartition, int]()
                lines = await self._read_batch(consumer, encoder, offsets)
                cutoff_time = time.monotonic() - encoder.max_buffer_seconds
                pending_offsets.append((cutoff_time + encoder.max_buffer_seconds, offsets))
                await self._write_with_retry(lines + await asyncio.to_thread(encoder.flush_expired_lines))
                committable_offsets: dict[TopicPartition, int] = {}
                while pending_offsets and pending_offsets[0][0] <= cutoff_time:
                    committable_offsets |= pending_offsets.popleft()[1]
                if committable_offsets:
                    await asyncio.wait_for(consumer.commit(committable_offsets), KAFKA_TIMEOUT_SECONDS)
                if len(lines) < LINES_PER_WRITE:
                    await asyncio.sleep(BATCH_INTERVAL_SECONDS - (time.monotonic() - start_time))

    async def export_savings(
        self, compute_savings: Callable[[], Awaitable[Mapping[str, Mapping[str, Any]]]]
    ) -> NoReturn:
        """Export the totals from `compute_savings` periodically. During an outage, they are buffered in memory."""
        buffered_lines, reported_pools = deque[str](maxlen=MAX_BUFFERED_SAVINGS_LINES), set[str]()
        due_time = 0.0
        while True:
            if time.monotonic() >= due_time or not reported_pools:
                now, reports = self._context.clock.now(), await compute_savings()
                buffered_lines.extend(
                    filter(None, (format_savings_line(pool, report, now) for pool, report in reports.items()))
                )
                due_time, reported_pools = time.monotonic() + SAVINGS_INTERVAL_SECONDS, set(reports)
            if buffered_lines:
                try:
                    await self._write_lines(list(buffered_lines))
                except Exception as error:
                    self._status.record_failure(self._context.modes, error)
                    await asyncio.sleep(MAX_RETRY_DELAY_SECONDS / 3)
                else:
                    self._status.record_success(self._context.modes)
                    buffered_lines.clear()
            await asyncio.sleep(BATCH_INTERVAL_SECONDS)

    async def _read_batch(self, consumer: Any, encoder: LineEncoder, offsets: dict[TopicPartition, int]) -> list[str]:
        lines: list[str] = []
        deadline = time.monotonic() + BATCH_INTERVAL_SECONDS
        while len(lines) < LINES_PER_WRITE and time.monotonic() < deadline:
            if not (fetched := await consumer.getmany(timeout_ms=200, max_records=RECORDS_PER_POLL)):
                break
            for partition, records in fetched.items():
                # Encoding runs in a thread, so that a large record does not block the policy agent.
                lines += await asyncio.to_thread(encoder.encode_records, records)
                offsets[partition] = records[-1].offset + 1
                await self._context.yield_to_scheduler()
        return lines

    async def _write_with_retry(self, lines: list[str]) -> None:
        for start in range(0, len(lines), LINES_PER_WRITE):
            write_batch = partial(self._write_lines, lines[start : start + LINES_PER_WRITE])
            await retry_until_success(write_batch, self._status, self._context.modes, MAX_RETRY_DELAY_SECONDS)

    async def _write_lines(self, lines: list[str]) -> None:
        if not await self._writer.write_lines(lines):
            self._status.skipped += 1
            self._status.notice = "Some writes were refused in part: points past retention, or a field type conflict."
        self._status.sent += len(lines)
