"""Compares intake throughput of each metric format with the native format: `python -m benchmarks.formats`.

Timed, in CPU seconds of this process: the fetch from a real broker, decoding, packing by shard, unpacking,
joining, and the write into forecast history. A reading is one native record, Telegraf metric, Prometheus sample
or OTLP data point. No record here is one that Lowtide would skip, which would be cheaper.
"""

import argparse
import asyncio
import logging
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import orjson
from aiokafka import TopicPartition

from forecasting.load.fleet import FleetForecaster
from streams.connectors.metrics import PARTIAL_COLUMN_PREFIX, SampleAssembler
from streams.connectors.metrics.sample_assembler import BUFFER_SECONDS
from streams.formats.sample_records import unpack_samples
from streams.kafka.batches import send_records
from streams.kafka.clients import create_consumer, create_producer, open_kafka_client
from streams.kafka.local import LocalKafka
from streams.kafka.topics import Topics, ensure_topics
from streams.runtime.clock import Clock
from streams.settings.kafka import KafkaSettings
from streams.settings.loading import Settings
from streams.worker.context import WorkerContext
from streams.worker.intake.metrics import MetricRouter
from streams.worker.intake.reader import POLLS_PER_SEND, RECORDS_PER_POLL
from tests.streams.connectors.records import (
    build_adapter_record,
    build_idle_record,
    build_otlp_record,
    build_state_metric,
)

HOST_COUNT, CORE_COUNT, SAMPLE_INTERVAL_SECONDS, REPEAT_COUNT = 500, 8, 10, 3
CPU_FIELDS = "guest guest_nice idle iowait irq nice softirq steal system user"
MEMORY_FIELDS = (
    "active available buffered cached commit_limit committed_as dirty free high_free high_total huge_page_size "
    "huge_pages_free huge_pages_total inactive low_free low_total mapped page_tables shared slab sreclaimable "
    "sunreclaim swap_cached swap_free swap_total total used vmalloc_chunk vmalloc_total vmalloc_used write_back"
)
CPU_STATES = ("idle", "user", "system", "wait", "nice", "interrupt", "softirq", "steal")
MEMORY_STATES = ("used", "free", "cached", "buffered", "slab_reclaimable", "slab_unreclaimable")

rng = random.Random(0)


def encode_native(host: str, timestamp: int) -> Iterator[bytes]:
    return (orjson.dumps({"node": host, "time": timestamp, name: rng.random()}) for name in ("cpu", "memory"))


def encode_telegraf(host: str, timestamp: int, as_json: bool) -> Iterator[bytes]:
    cpu = {f"usage_{name}": rng.random() * 100 for name in CPU_FIELDS.split()}
    memory: dict[str, float] = {name: rng.randrange(2**34) for name in MEMORY_FIELDS.split()}
    memory |= {"available_percent": rng.random() * 100, "used_percent": rng.random() * 100}
    for name, tags, fields in (("cpu", {"cpu": "cpu-total", "host": host}, cpu), ("mem", {"host": host}, memory)):
        if as_json:
            yield orjson.dumps({"fields": fields, "name": name, "tags": tags, "timestamp": timestamp})
        else:
            key = ",".join(f"{tag}={value}" for tag, value in tags.items())
            values = ",".join(f"{field}={value}{'i' * (type(value) is int)}" for field, value in sorted(fields.items()))
            yield f"{name},{key} {values} {timestamp}000000000\n".encode()


def encode_prometheus(host: str, timestamp: int) -> Iterator[bytes]:
    yield from (
        build_idle_record(f"{host}:9100", timestamp, core, timestamp / 2 + rng.random()) for core in range(CORE_COUNT)
    )
    yield build_adapter_record("node_memory_MemAvailable_bytes", f"{host}:9100", timestamp, rng.randrange(2**34))
    yield build_adapter_record("node_memory_MemTotal_bytes", f"{host}:9100", timestamp, 2**34)


def encode_otlp(host: str, timestamp: int, protobuf: bool) -> Iterator[bytes]:
    cpu = build_state_metric(
        "system.cpu.time", timestamp, False, **{state: timestamp + rng.random() for state in CPU_STATES}
    )
    memory = build_state_metric(
        "system.memory.usage", timestamp, False, **{state: rng.randrange(2**32) for state in MEMORY_STATES}
    )
    yield build_otlp_record(
        {host: [cpu, memory]}, protobuf, version="0.136.0"
    )  # disjoint states, so no reading is dropped


@dataclass(frozen=True)
class BenchmarkFormat:
    name: str
    encode_report: Callable[[str, int], Iterator[bytes]]  # one host's CPU and memory at one timestamp
    readings_per_report: int


FORMATS = (
    BenchmarkFormat("native", encode_native, 2),
    BenchmarkFormat("Telegraf line protocol", partial(encode_telegraf, as_json=False), 2),
    BenchmarkFormat("Telegraf JSON", partial(encode_telegraf, as_json=True), 2),
    BenchmarkFormat("prometheus-kafka-adapter", encode_prometheus, CORE_COUNT + 2),
    BenchmarkFormat("OTLP protobuf", partial(encode_otlp, protobuf=True), len(CPU_STATES + MEMORY_STATES)),
    BenchmarkFormat("OTLP JSON", partial(encode_otlp, protobuf=False), len(CPU_STATES + MEMORY_STATES)),
)


async def measure_intake(context: WorkerContext, topic: str, count: int) -> tuple[float, float, int]:
    """Ingest `count` records. Return the total CPU seconds, those spent fetching, and the number of samples stored."""
    kafka = context.settings.kafka
    router = MetricRouter(context)
    joiner = SampleAssembler()
    fleet = FleetForecaster(lazy=True)
    sample_count, fetch_seconds = 0, 0.0
    async with open_kafka_client(create_consumer(kafka), kafka) as consumer:
        consumer.assign([partition := TopicPartition(topic, 0)])
        start_cpu_seconds, now = time.process_time(), 0.0
        while count:
            for _ in range(POLLS_PER_SEND):
                if count:
                    fetch_start = time.process_time()
                    records = (await consumer.getmany(timeout_ms=10_000, max_records=RECORDS_PER_POLL))[partition]
                    fetch_seconds += time.process_time() - fetch_start
                    router.route_records(records)
                    count -= len(records)
            columns = []
            for (target, _), packed in router.flush_records().items():
                assert target == context.topics.samples, "a record was rejected"
                columns += [
                    c for _, value in packed for block in unpack_samples(value).blocks for c in block.iterate_columns()
                ]
            for metric, nodes, times, values in columns:
                if metric.startswith(PARTIAL_COLUMN_PREFIX):
                    joiner.add_readings(metric, nodes, times.tolist(), values.tolist(), now)
            now += 1 if count else BUFFER_SECONDS
            joined = [(name, n, np.array(t), np.array(v)) for name, (n, t, v) in joiner.flush_samples(now).items()]
            for metric, nodes, times, values in columns + joined:
                if not metric.startswith(PARTIAL_COLUMN_PREFIX):
                    fleet.observe(metric, nodes, times, values)
                    sample_count += len(nodes)
        return time.process_time() - start_cpu_seconds, fetch_seconds, sample_count


async def compare_formats(kafka: KafkaSettings, readings: int) -> None:
    topics = [Topics(kafka).metrics, *(f"outside-{index}" for index in range(1, len(FORMATS)))]
    context = WorkerContext(
        Settings(kafka=kafka), Clock(), await ensure_topics(kafka, {topic: {} for topic in topics[1:]})
    )
    print(f"{'format':26}{'records/s':>11}{'readings/s':>12}{'MB/s':>7}{'times slower':>14}{'without the fetch':>19}")
    baseline = None
    for topic, metric_format in zip(topics, FORMATS, strict=True):
        steps, now = max(2, readings // (HOST_COUNT * metric_format.readings_per_report)), int(time.time())
        timestamps = range(now - steps * SAMPLE_INTERVAL_SECONDS, now, SAMPLE_INTERVAL_SECONDS)
        values = [
            value
            for timestamp in timestamps
            for host in range(HOST_COUNT)
            for value in metric_format.encode_report(f"node-{host}", timestamp)
        ]
        async with open_kafka_client(create_producer(kafka), kafka) as producer:
            await producer.partitions_for(topic)
            await send_records(producer, topic, 0, [(None, value) for value in values])
        seconds, fetch_seconds, sample_count = min(
            [await measure_intake(context, topic, len(values)) for _ in range(REPEAT_COUNT)]
        )
        assert sample_count >= HOST_COUNT * (2 * steps - 1), (
            f"only {sample_count} samples were decoded from {metric_format.name}"
        )
        count = steps * HOST_COUNT * metric_format.readings_per_report
        cost = seconds / count, (seconds - fetch_seconds) / count
        baseline = baseline or cost
        rates = f"{len(values) / seconds:11,.0f}{count / seconds:12,.0f}{sum(map(len, values)) / seconds / 1e6:7.0f}"
        print(f"{metric_format.name:26}{rates}{cost[0] / baseline[0]:14.1f}{cost[1] / baseline[1]:19.1f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--readings", type=int, default=100_000, help="for each format")
    logging.getLogger("aiokafka").setLevel(logging.ERROR)
    readings = parser.parse_args().readings
    with tempfile.TemporaryDirectory() as directory, LocalKafka(Path(directory)) as broker:
        asyncio.run(compare_formats(KafkaSettings(broker=broker.address), readings))


if __name__ == "__main__":
    main()
