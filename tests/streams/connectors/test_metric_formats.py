import math
import random
from pathlib import Path
from typing import Any, NamedTuple

import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st
from influxdb_client import Point

from streams.connectors.dropped_samples import DropCause, DroppedSampleCounter
from streams.connectors.metrics import PARTIAL_COLUMN_PREFIX, MetricDecoder, SampleAssembler
from streams.connectors.metrics.sample_assembler import BUFFER_SECONDS, MAX_PARTS
from streams.connectors.status_report import build_sources_report, build_worker_source_status
from streams.settings.connectors import ConnectorSettings
from tests.streams.connectors.fuzzing import mutate_bytes, mutate_json
from tests.streams.connectors.records import (
    build_adapter_record,
    build_idle_record,
    build_otlp_record,
    build_otlp_sum,
    build_state_metric,
)

T = 1_800_000_000
NOW = T + 3_600
both_encodings = pytest.mark.parametrize("protobuf", [True, False], ids=["protobuf", "json"])


class StubRecord(NamedTuple):
    value: bytes | None
    timestamp: int = T * 1000


class MetricPipeline:
    """Decodes and assembles records as a worker does."""

    def __init__(self, **settings: Any) -> None:
        self.drop_counter = DroppedSampleCounter()
        self.decoder, self.assembler = (
            MetricDecoder(ConnectorSettings(**settings), self.drop_counter),
            SampleAssembler(self.drop_counter),
        )
        self.samples: list[tuple[str, str, float, float]] = []
        self.rejections: list[str] = []
        self.now = NOW

    def send_records(self, *values: bytes | str | None, wait_seconds: float = BUFFER_SECONDS) -> "MetricPipeline":
        decoded = self.decoder.decode_records(
            [StubRecord(value.encode() if isinstance(value, str) else value) for value in values], self.now
        )
        self.rejections += [cause for _, cause in decoded.rejected]
        complete_columns = {
            name: column for name, column in decoded.columns.items() if not name.startswith(PARTIAL_COLUMN_PREFIX)
        }
        for name in decoded.columns.keys() - complete_columns.keys():
            self.assembler.add_readings(name, *decoded.columns[name], self.now)
        self.now += wait_seconds
        for name, column in (*complete_columns.items(), *self.assembler.flush_samples(self.now).items()):
            self.samples += [(name, *row) for row in zip(*column, strict=True)]
        return self

    def get_notices(self) -> list[str]:
        sources = build_sources_report(
            [build_worker_source_status([], {}, [], [], self.drop_counter)], self.now, limit=10
        )
        return [entry["notice"] for entry in sources["unrecognized_topics"]]

    def get_values(self, metric: str) -> Any:
        return pytest.approx([value for name, _, _, value in self.samples if name == metric])


def decode_values(*values: bytes | str | None, **settings: Any) -> MetricPipeline:
    return MetricPipeline(**settings).send_records(*values)


def test_only_the_total_cpu_row_counts() -> None:
    pipeline = decode_values(
        f"cpu,cpu=cpu0,host=a usage_idle=10 {T}000000000\ncpu,cpu=cpu-total,host=a usage_idle=75 {T}000000000\n"
    )
    assert pipeline.samples == [("cpu", "a", T, 0.25)]


@pytest.mark.parametrize("timestamp", [T, T * 10**3, T * 10**6, T * 10**9, "2027-01-15T08:00:00Z"])
def test_the_unit_of_a_timestamp_is_inferred(timestamp: int | str) -> None:
    metric = {"name": "mem", "tags": {"host": "a"}, "fields": {"available": 1, "total": 4}, "timestamp": timestamp}
    assert (
        decode_values(orjson.dumps(metric), orjson.dumps({"metrics": [metric]})).samples
        == [("memory", "a", T, 0.75)] * 2
    )


def test_line_without_timestamp_uses_record_timestamp() -> None:
    assert decode_values("\n# a comment\r\nmem,host=a available=1i,total=4u\r\n").samples == [("memory", "a", T, 0.75)]


def test_text_inside_a_quoted_field_is_not_a_field_or_a_line() -> None:
    line = r'cpu,host=a\ b\,c note="x\" ,usage_idle=1 2' + '\ncpu,host=evil usage_idle=1",usage_idle=50'
    assert decode_values(line).samples == [("cpu", "a b,c", T, 0.5)]


@given(
    st.text(
        st.characters(categories=["L", "N", "P", "S"], include_characters=" ,=", exclude_characters="\\:[]"), min_size=1
    ),
    st.text(st.characters(codec="utf-8")),
    st.floats(0, 100),
)
def test_lines_written_by_influxdb_client_are_read_back(host: str, note: str, idle: float) -> None:
    point = Point("cpu").tag("host", host).field("a", note).field("usage_idle", idle).field("z", note).time(T * 10**9)
    assert decode_values(point.to_line_protocol()).samples == [("cpu", host, T, pytest.approx(1 - idle / 100))]


def test_invalid_line_is_rejected_and_other_lines_are_kept() -> None:
    pipeline = decode_values(
        "cpu,host=a usage_idle=50\nhello world\ncpu,host=b usage_idle=50", None, "weather,city=x rain=1"
    )
    assert [node for _, node, _, _ in pipeline.samples] == ["a", "b"]
    assert len(pipeline.rejections) == 1
    assert "line protocol" in pipeline.rejections[0]


def test_unusable_values_are_counted_by_cause() -> None:
    pipeline = decode_values(
        "cpu,host=a usage_idle=150",
        'cpu,host=a usage_idle="high"',
        f"cpu,host=a usage_idle=50 {NOW + 3600}",
        build_adapter_record("node_memory_MemTotal_bytes", "b:9100", T, "NaN"),
        build_adapter_record("DCGM_FI_DEV_GPU_UTIL", "b:9400", T, 9223372036854775794, gpu="0"),
        build_adapter_record("node_memory_MemTotal_bytes", "b:9100", T, "+Inf"),
    )
    assert not pipeline.samples
    assert pipeline.drop_counter.totals == {DropCause.OUT_OF_RANGE: 3, DropCause.NOT_A_NUMBER: 2, DropCause.BAD_TIME: 1}
    assert pipeline.drop_counter.counts_by_host[DropCause.OUT_OF_RANGE] == {"a": 1, "b": 2}


def test_gpus_on_separate_records_make_one_sample() -> None:
    line = r"nvidia_smi,host=a,index={},name=Big\ Card,pstate=P{} "
    line += "utilization_gpu={}i,memory_used={}i,memory_total=100i,power_draw=70"
    pipeline = (
        MetricPipeline()
        .send_records(line.format(0, 0, 100, 10), wait_seconds=1)
        .send_records(line.format(1, 8, 50, 40))
    )
    assert (pipeline.get_values("gpu"), pipeline.get_values("gpu_memory"), pipeline.get_values("gpu_watts")) == (
        [0.75],
        [0.25],
        [140],
    )


@pytest.mark.parametrize("label", ["Hostname", "hostname"])
def test_dcgm_accepts_both_host_labels_and_deduplicates_mig_power(label: str) -> None:
    def build_sample(name: str, value: float, **labels: str) -> bytes:
        return build_adapter_record(f"DCGM_FI_{name}", "10.0.0.7:9400", T, value, **{label: "a"}, **labels)

    pipeline = decode_values(
        build_sample("DEV_GPU_UTIL", 90, gpu="0"),
        build_sample("PROF_GR_ENGINE_ACTIVE", 0.1, gpu="0"),
        *(build_sample("PROF_GR_ENGINE_ACTIVE", 0.3, gpu="1", GPU_I_ID=instance) for instance in "12"),
        *(build_sample("DEV_POWER_USAGE", 200, gpu="1", GPU_I_ID=instance) for instance in "12"),
    )
    assert sorted(pipeline.samples) == [("gpu", "a", T, pytest.approx(0.5)), ("gpu_watts", "a", T, 200)]


def test_dcgm_4_9_series_are_read_once_for_each_device() -> None:
    series = [
        ("DEV_GPU_UTIL_RATIO", 0.9, {"gpu": "0"}),
        ("DEV_GPU_UTIL", 90, {"gpu": "0"}),
        ("DEV_FB_USED_BYTES", 10 * 2**30, {"gpu": "0"}),
        ("DEV_FB_FREE_BYTES", 30 * 2**30, {"gpu": "0"}),
        ("DEV_BOARD_POWER_WATTS", 300, {"gpu": "0"}),
        *(("PROF_GR_ENGINE_UTIL_RATIO", 0.3, {"gpu": "1", "GPU_I_ID": instance}) for instance in "12"),
        *(("DEV_BOARD_POWER_WATTS", 200, {"gpu": "1", "GPU_I_ID": instance}) for instance in "12"),
    ]
    pipeline = decode_values(
        *(
            build_adapter_record(f"DCGM_FI_{name}", "a:9400", T, value, exported_pod=pod, **labels)
            for name, value, labels in series
            for pod in ("first", "second")
        )
    )
    assert [pipeline.get_values(metric) for metric in ("gpu", "gpu_memory", "gpu_watts")] == [[0.5], [0.25], [500]]
    assert pipeline.get_notices() == []


@pytest.mark.parametrize(
    ("record", "name"),
    [
        ("processor,host=a idle=50", "processor"),
        ("cpu,host=a renamed_field=50", "cpu"),
        (orjson.dumps({"name": "ram", "tags": {"host": "a"}, "fields": {"free": 1}}), "ram"),
        (build_adapter_record("windows_cpu_time_total", "a", T, 1), "windows_cpu_time_total"),
        (build_otlp_record({"a": [build_state_metric("k8s.node.cpu.usage", T, used=1)]}), "k8s.node.cpu.usage"),
        (
            build_otlp_record({"a": [build_state_metric("system.cpu.renamed", T, used=1)]}, protobuf=True),
            "system.cpu.renamed",
        ),
    ],
)
def test_a_topic_with_only_unrecognized_series_is_reported(record: bytes | str, name: str) -> None:
    pipeline = decode_values(record)
    [notice] = pipeline.get_notices()
    assert f"such as {name}." in notice
    assert pipeline.send_records("cpu,host=a usage_idle=50").get_notices() == []


def test_gpu_series_that_are_renamed_later_are_reported_although_host_series_still_work() -> None:
    host_record = build_adapter_record("node_memory_MemTotal_bytes", "a", T, 1)
    pipeline = MetricPipeline().send_records(
        host_record, build_adapter_record("DCGM_FI_DEV_GPU_UTIL", "a", T, 50), wait_seconds=30
    )
    assert (
        pipeline.send_records(build_adapter_record("DCGM_FI_DEV_GPU_TEMP", "a", T, 60), wait_seconds=600).get_notices()
        == []
    )
    [notice] = pipeline.send_records(host_record, build_adapter_record("DCGM_FI_RENAMED", "a", T, 50)).get_notices()
    assert "none of its GPU series" in notice
    assert "DCGM_FI_RENAMED" in notice


@both_encodings
@pytest.mark.parametrize(
    ("extra_metric", "expected"),
    [
        (build_otlp_sum("system.memory.limit", T, [({}, 100)]), [0.9]),
        (build_otlp_sum("system.linux.memory.available", T, [({}, 10)]), [0.9]),
        (build_otlp_sum("system.memory.linux.available", T, [({}, 10)]), [0.9]),
        (build_state_metric("system.memory.utilization", T, used=0.9, free=0.05, cached=0.5), [0.9]),
        (build_otlp_sum("system.paging.faults", T, [({}, 1)]), []),
    ],
)
def test_overlapping_otlp_memory_states_are_not_summed(
    protobuf: bool, extra_metric: Any, expected: list[float]
) -> None:
    usage = build_state_metric("system.memory.usage", T, used=90, free=5, cached=50, buffered=2)
    pipeline = decode_values(build_otlp_record({"a": [usage, extra_metric]}, protobuf, version="0.140.1"))
    assert pipeline.get_values("memory") == expected
    assert pipeline.drop_counter.totals == ({} if expected else {DropCause.NO_MEMORY_TOTAL: 1})


@pytest.mark.parametrize(("version", "cached"), [("0.136.0", 50), ("v0.98.0", 50), ("0.140.1", 1)])
def test_otlp_memory_states_that_cannot_overlap_much_need_no_limit(version: str, cached: int) -> None:
    usage = build_state_metric("system.memory.usage", T, used=30, free=70 - cached, cached=cached)
    assert decode_values(build_otlp_record({"a": [usage]}, version=version)).get_values("memory") == [0.3]


def build_memory_record(seconds: int, version: str, **states: float) -> bytes:
    return build_otlp_record({"a": [build_state_metric("system.memory.usage", T + seconds, **states)]}, version=version)


@pytest.mark.parametrize("version", ["0.140.1", ""])
def test_otlp_memory_total_is_inferred_from_a_reading_of_the_idle_host(version: str) -> None:
    """The host has 100 bytes of memory. At 90% usage, 47 bytes are shared memory, counted in `used` and `cached`."""
    full = {"used": 90, "free": 5, "cached": 50, "buffered": 2}
    pipeline = decode_values(
        build_memory_record(0, version, **full),
        build_memory_record(60, version, used=3, free=7, cached=90),
        build_memory_record(120, version, **full),
        build_memory_record(180, version, used=50, free=1, cached=50),
    )
    assert pipeline.get_values("memory") == [0.03, 0.9, 0.5]
    assert pipeline.drop_counter.totals == {DropCause.NO_MEMORY_TOTAL: 1}


def test_otlp_memory_total_follows_a_resized_host() -> None:
    records = [build_memory_record(size, "0.140.1", used=20, free=size - 20) for size in (100, 200, 50)]
    assert decode_values(*records).get_values("memory") == [0.2, 0.1, 0.4]


@pytest.mark.parametrize("sender", ["otlp json", "otlp protobuf", "line 1", "line 2", "json 1", "json 2"])
def test_scraped_dcgm_series_belong_to_the_exporters_host(sender: str) -> None:
    def build_record(name: str, gpu: str, value: float) -> bytes | str:
        labels = {"Hostname": "a", "gpu": gpu}
        if sender.startswith("otlp"):
            return build_otlp_record({"scraper": [build_otlp_sum(name, T, [(labels, value)])]}, "protobuf" in sender)
        measurement, field = (name, "gauge") if sender.endswith("1") else ("prometheus", name)
        if sender.startswith("line"):
            return f"{measurement},Hostname=a,gpu={gpu},host=scraper {field}={value} {T}"
        tags = labels | {"host": "scraper"}
        return orjson.dumps({"name": measurement, "tags": tags, "fields": {field: value}, "timestamp": T})

    pipeline = decode_values(
        build_record("DCGM_FI_DEV_GPU_UTIL", "0", 100.0),
        build_record("DCGM_FI_DEV_GPU_UTIL_RATIO", "1", 0.5),
        build_record("DCGM_FI_DEV_BOARD_POWER_WATTS", "0", 300.0),
    )
    assert sorted(pipeline.samples) == [("gpu", "a", T, 0.75), ("gpu_watts", "a", T, 300)]
    assert pipeline.get_notices() == []


def test_virtual_interfaces_are_not_counted_twice() -> None:
    names = ("eth0", "eth1", "lo", "veth12", "bond0", "eth0.100", "all", "eni0a1b2c3d4e5", "azv0a1b2c", "gke0a1b2c")
    pipeline = decode_values(
        *(
            f"net,host=a,interface={name} bytes_recv={seconds * 50}i {T + seconds}"
            for seconds in (10, 20)
            for name in names
        )
    )
    assert pipeline.get_values("net_in") == [100]


@pytest.mark.parametrize(
    ("instance", "settings", "node"),
    [
        ("a.example.com:9100", {}, "a.example.com"),
        ("[fd00::1]:9100", {}, "fd00::1"),
        ("fd00::1", {}, "fd00::1"),
        ("a.example.com:9100", {"host_pattern": "^([^.]+)"}, "a"),
        ("10.0.0.1:9100", {"hosts": {"10.0.0.1": "a"}, "host_pattern": "^([^.]+)"}, "a"),
    ],
)
def test_host_names_resolve_to_nodes(instance: str, settings: dict[str, Any], node: str) -> None:
    pipeline = decode_values(build_adapter_record("DCGM_FI_DEV_GPU_UTIL", instance, T, 50), **settings)
    assert pipeline.samples == [("gpu", node, T, 0.5)]


@both_encodings
def test_otlp_cpu_time_is_counter_and_memory_is_gauge(protobuf: bool) -> None:
    def build_record(seconds: int) -> bytes:
        points = [
            ({"cpu": core, "state": state}, seconds * rate)
            for core in "01"
            for state, rate in (("idle", 0.75), ("user", 0.25))
        ]
        memory = build_state_metric(
            "system.memory.usage", T + seconds, used=30, free=50, cached=20, slab_reclaimable=15
        )
        return build_otlp_record({"a": [build_otlp_sum("system.cpu.time", T + seconds, points), memory]}, protobuf)

    pipeline = decode_values(build_record(120), build_record(60), build_record(180))
    assert (pipeline.get_values("cpu"), pipeline.get_values("memory")) == ([0.25] * 2, [0.3] * 3)


@both_encodings
def test_otlp_deltas_are_not_differenced(protobuf: bool) -> None:
    network = build_otlp_sum("system.network.io", T, [({"device": "eth0", "direction": "receive"}, 500)], delta=True)
    pipeline = decode_values(
        build_otlp_record(
            {"a": [build_state_metric("system.cpu.time", T, True, idle=6.0, user=4.0), network]}, protobuf
        )
    )
    assert (pipeline.get_values("cpu"), pipeline.get_values("net_in")) == ([0.4], [50])


@both_encodings
def test_otlp_without_host_name_is_rejected_with_hint(protobuf: bool) -> None:
    memory = [build_state_metric("system.memory.usage", T, used=1, free=1)]
    pipeline = decode_values(build_otlp_record({"": memory, "b": memory}, protobuf))
    assert pipeline.samples == [("memory", "b", T, 0.5)]
    assert "resourcedetection" in pipeline.rejections[0]


@pytest.mark.parametrize("wait_seconds", [0, BUFFER_SECONDS], ids=["backlog", "live"])
def test_counter_outlier_and_reset_produce_no_false_rate(wait_seconds: float) -> None:
    """The host has 8 cores and is sampled every 15 s, so 50 busy CPU-seconds equal 3.33 cores."""
    busy = [1000, 1050, 1100, 0, 1150, 1200, 1200, 10, 60]
    total = [5000, 5120, 5240, 0, 5480, 5600, 5720, 30, 150]
    pipeline = MetricPipeline()
    for step, (used, total_seconds) in enumerate(zip(busy, total, strict=True)):
        pipeline.send_records(
            build_otlp_record(
                {"a": [build_state_metric("system.cpu.time", T + 15 * step, user=used, idle=total_seconds - used)]}
            ),
            wait_seconds=wait_seconds,
        )
    assert pipeline.send_records().get_values("cpu") == [
        cores / 8 for cores in (50 / 15, 50 / 15, 50 / 30, 50 / 15, 0, 50 / 15)
    ]
    assert pipeline.drop_counter.totals == {DropCause.COUNTER_RESET: 2}


def test_counter_jump_is_dropped_and_next_rate_spans_it() -> None:
    pipeline = decode_values(
        *(build_idle_record("a", T + 15 * step, 0, value) for step, value in enumerate([100, 106, 9e9, 118]))
    )
    assert pipeline.get_values("cpu") == [0.6, 0.6]
    assert pipeline.drop_counter.totals == {DropCause.COUNTER_JUMP: 1}


@given(st.lists(st.lists(st.floats(0, 1e4) | st.floats(), min_size=2, max_size=2), max_size=12))
def test_cpu_utilization_stays_in_unit_interval(steps: list[list[float]]) -> None:
    pipeline = decode_values(
        *(build_idle_record("a", T + 15 * step, *core) for step, cores in enumerate(steps) for core in enumerate(cores))
    )
    assert all(0 <= value <= 1 for *_, value in pipeline.samples)


@given(st.randoms())
def test_reordered_and_duplicate_records_produce_same_samples(random_source: random.Random) -> None:
    records = [
        build_idle_record("a", T + seconds, core, seconds * idle)
        for seconds in range(15, 90, 15)
        for core, idle in enumerate((0.2, 0.8))
    ]
    records += random_source.sample(records, 4)
    random_source.shuffle(records)
    pipeline = MetricPipeline()
    for record in records:
        pipeline.send_records(record, wait_seconds=0.1)
    assert pipeline.send_records().get_values("cpu") == [0.5] * 4


def test_incomplete_frame_is_dropped_until_core_set_repeats() -> None:
    pipeline = MetricPipeline()
    for step, cores in enumerate([2, 2, 1, 2, 1, 1]):
        pipeline.send_records(*(build_idle_record("a", T + 10 * step, core, 10 * step * core) for core in range(cores)))
    assert pipeline.get_values("cpu") == [0.5, 0.5, 1]
    assert pipeline.drop_counter.totals == {DropCause.INCOMPLETE: 2}


def test_device_count_per_host_is_bounded() -> None:
    pipeline = decode_values(*(f"diskio,host=a,name=d{number} io_time=1i" for number in range(MAX_PARTS + 5)))
    assert pipeline.drop_counter.totals == {DropCause.TOO_MANY_SERIES: 5}


@pytest.mark.parametrize("value", [b'{"metrics":[' * 100_000, b"\xff\xfe", b"{", b'{"node":"a","cpu":0.5}', b"[1]"])
def test_unsupported_records_are_rejected(value: bytes) -> None:
    assert len(decode_values(value).rejections) == 1


@pytest.mark.parametrize(
    ("name", "cpu", "memory"),
    [
        ("made_otlp_hostmetrics.pb", [0.25], [0.1875]),
        ("made_otlp_hostmetrics.json", [0.25], [0.1875]),
        ("made_telegraf.jsonl", [0.3125] * 2, [0.25] * 2),
        ("made_prometheus_kafka_adapter.jsonl", [0.25], []),
        ("telegraf.lp", [0.176165803], []),
    ],
)
def test_published_examples_are_decoded(samples: Path, name: str, cpu: list[float], memory: list[float]) -> None:
    pipeline = decode_values((samples / "metrics" / name).read_bytes())
    assert (pipeline.get_values("cpu"), pipeline.get_values("memory")) == (cpu, memory)


HOST = {
    "a": [
        build_state_metric("system.cpu.time", T, idle=1.0, user=2.0),
        build_state_metric("system.memory.usage", T, used=1, free=2),
    ]
}
JSON_SEEDS = [
    build_otlp_record(HOST),
    build_idle_record("a:1", T, 0, 5),
    orjson.dumps(
        {"metrics": [{"name": "mem", "tags": {"host": "a"}, "fields": {"available": 1, "total": 2}, "timestamp": T}]}
    ),
]
LINES = (
    b'cpu,cpu=cpu-total,host=a\\ b s="x y",usage_idle=5 1800000000\nnvidia_smi,host=a memory_used=1i,memory_total=2i'
)


@given(st.binary() | mutate_bytes([*JSON_SEEDS, build_otlp_record(HOST, True), LINES]) | mutate_json(JSON_SEEDS))
def test_arbitrary_bytes_are_decoded_or_rejected(value: bytes) -> None:
    for metric, node, time, number in decode_values(value).samples:
        assert node
        assert 0 < time <= NOW + 600
        assert math.isfinite(number)
        assert 0 <= number <= (1 if metric in ("cpu", "memory", "gpu") else math.inf)
