"""Tests history sources and the InfluxDB writer against Prometheus, InfluxDB and VictoriaMetrics processes."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from policies.contract.convert import convert_value
from policies.contract.values import DAY, HOUR, MINUTE, format_time
from policies.errors import LowtideError
from streams.connectors.history.frames import fetch_history
from streams.connectors.history.influxql import InfluxHistorySource
from streams.connectors.history.pollers import HistoryPoller
from streams.connectors.history.prometheus import PrometheusHistorySource
from streams.connectors.http_client import ServiceError
from streams.connectors.influx.lines import (
    format_decision_line,
    format_forecast_lines,
    format_metric_lines,
    format_savings_line,
)
from streams.connectors.influx.writer import InfluxWriter
from streams.connectors.status import ConnectorStatus
from streams.settings.connectors import ConnectorSettings, InfluxSettings
from tests.live import wait_until
from tests.streams.connectors.servers import (
    InfluxServer,
    PrometheusServer,
    StubApi,
    StubResponse,
    VictoriaMetricsServer,
    fetch_url,
)
from tests.streams.connectors.test_grid_feeds import InMemoryPublisher

pytestmark = pytest.mark.slow
END = int(time.time() // HOUR * HOUR - 3 * HOUR)
START = END - 30 * MINUTE
SPECIAL_CHARACTER_NAME = 'a b,c=d"e\\,f'


def build_settings(store: str, url: str, **overrides: Any) -> ConnectorSettings:
    return convert_value({store: {"url": url} | overrides}, ConnectorSettings)


def generate_exporter_history() -> Iterator[str]:
    """Yield OpenMetrics lines.

    Host `a` has 25% CPU utilization and an outlier at minute 15. Host `b` starts at minute 20 with 50%.
    """

    def generate_series(name: str, labels: str, value: Any, start_seconds: int = 0) -> Iterator[str]:
        return (
            f"{name}{{{labels}}} {value(seconds)} {START + seconds}\n"
            for seconds in range(start_seconds, END - START, 15)
        )

    for core in "01":
        idle = f'cpu="{core}",mode="idle"'
        yield from generate_series(
            "node_cpu_seconds_total",
            f'instance="a:9100",{idle}',
            lambda seconds: (seconds != 900) * (9000 + seconds * 0.75),
        )
        yield from generate_series(
            "node_cpu_seconds_total", f'instance="b:9100",{idle}', lambda seconds: 9000 + seconds * 0.5, 1245
        )
    yield from generate_series("node_memory_MemAvailable_bytes", 'instance="a:9100"', lambda _: 1)
    yield from generate_series("node_memory_MemTotal_bytes", 'instance="a:9100"', lambda _: 4)
    for device in ("eth0", "lo", "eth0.5", "eni0a1b2c3d4e5", "azv0a1b2c", "gke0a1b2c"):
        yield from generate_series(
            "node_network_receive_bytes_total", f'instance="a:9100",device="{device}"', lambda seconds: 100 * seconds
        )
    for name, values in (("GPU_UTIL", (80, 40, 9.22e18)), ("FB_USED", (1, 2, 9.22e18)), ("FB_FREE", (4, 3, 5))):
        for gpu, value in enumerate(values):
            yield from generate_series(
                f"DCGM_FI_DEV_{name}", f'instance="pod:9400",Hostname="a",gpu="{gpu}"', lambda _, v=value: v
            )
    for instance in "12":
        yield from generate_series(
            "DCGM_FI_DEV_POWER_USAGE", f'hostname="a",gpu="0",GPU_I_ID="{instance}"', lambda _: 200
        )
    # Host `c` runs dcgm-exporter 4.9. Two pods share GPU 0, and GPU 1 has two MIG instances.
    for name, labels, value in (
        *(("DEV_GPU_UTIL_RATIO", f'gpu="0",exported_pod="{pod}"', 0.9) for pod in "pq"),
        *(("PROF_GR_ENGINE_UTIL_RATIO", f'gpu="1",GPU_I_ID="{instance}"', 0.3) for instance in "12"),
        *(("DEV_FB_USED_BYTES", f'gpu="0",exported_pod="{pod}"', 10 * 2**30) for pod in "pq"),
        *(("DEV_FB_FREE_BYTES", f'gpu="0",exported_pod="{pod}"', 30 * 2**30) for pod in "pq"),
        *(
            ("DEV_BOARD_POWER_WATTS", f'gpu="1",GPU_I_ID="{instance}",exported_pod="p{instance}"', 200)
            for instance in "12"
        ),
    ):
        yield from generate_series(f"DCGM_FI_{name}", f'hostname="c",{labels}', lambda _, value=value: value)
    for replica in "12":
        labels = f'instance="c:9100",device="eth0",replica="{replica}"'
        yield from generate_series("node_network_transmit_bytes_total", labels, lambda seconds: 100 * seconds)


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory: pytest.TempPathFactory) -> Iterator[PrometheusServer]:
    with PrometheusServer(
        tmp_path_factory.mktemp("prometheus"), history="".join(generate_exporter_history())
    ) as server:
        yield server


def test_prometheus_metrics_tolerate_outlier_new_series_and_missing_gpu(
    prometheus: PrometheusServer,
) -> None:
    frame = fetch_history("prometheus", build_settings("prometheus", prometheus.url), END - START, END)
    frame_a, frame_b = (frame[frame["unique_id"] == node] for node in "ab")
    assert list(frame_a["ds"].astype("int64") // 10**9) == list(range(START, END, 60))
    expected = {"cpu": 0.25, "memory": 0.75, "net_in": 100, "gpu": 0.6, "gpu_memory": 0.3, "gpu_watts": 200}
    for metric, value in expected.items():
        values = list(frame_a[metric].dropna())
        assert len(values) >= 22
        assert values == pytest.approx([value] * len(values), abs=1e-3), metric
    assert list(frame_b["cpu"]) == pytest.approx([0.5] * 6, abs=1e-3)


def test_prometheus_counts_each_device_once_under_dcgm_4_9_names(prometheus: PrometheusServer) -> None:
    frame = fetch_history("prometheus", build_settings("prometheus", prometheus.url), 5 * MINUTE, END)
    expected = {"gpu": 0.5, "gpu_memory": 0.25, "gpu_watts": 200, "net_out": 100}
    assert frame[frame["unique_id"] == "c"][list(expected)].iloc[-1].to_dict() == pytest.approx(expected)


async def test_prometheus_series_that_are_not_recognized_are_named(tmp_path: Path) -> None:
    names = ("node_memory_MemAvailable_bytes", "node_memory_MemTotal_bytes", "DCGM_FI_RENAMED")
    selectors = [f'{name}{{instance="a",job="mixed"}}' for name in names] + ['windows_cpu{instance="b",job="other"}']
    history = "".join(f"{selector} 1 {time.time() - 90:.0f}\n" for selector in selectors)
    with PrometheusServer(tmp_path, history=history) as server:
        for job, expected in (("mixed", "GPU series, such as DCGM_FI_RENAMED."), ("other", "such as windows_cpu.")):
            store = PrometheusHistorySource(build_settings("prometheus", server.url, selector=f'job="{job}"'))
            async with store.client:
                await HistoryPoller(store, InMemoryPublisher(), status := ConnectorStatus("poll", "here")).poll_source(
                    30
                )
            assert expected in status.notice


async def test_influxdb_measurements_that_are_not_recognized_are_named(influx: InfluxServer) -> None:
    fetch_url(f"{influx.url}/write?db=lowtide&precision=s", f"win_cpu,host=a idle=50 {END}".encode())
    store = InfluxHistorySource(build_settings("influxdb", influx.url))
    async with store.client:
        await HistoryPoller(store, InMemoryPublisher(), status := ConnectorStatus("warm", "here")).backfill_history(DAY)
    assert "such as win_cpu." in status.notice


def test_range_above_point_limit_is_paged(prometheus: PrometheusServer) -> None:
    frame = fetch_history("prometheus", build_settings("prometheus", prometheus.url), 30 * DAY, END)
    assert frame["memory"].count() == 30


@pytest.mark.parametrize(("selector", "cause"), [('job="none"', "no load history"), ("job=", "400: .*parse error")])
def test_empty_or_invalid_selector_raises(prometheus: PrometheusServer, selector: str, cause: str) -> None:
    with pytest.raises(LowtideError, match=cause):
        fetch_history("prometheus", build_settings("prometheus", prometheus.url, selector=selector), HOUR, END)


async def test_polling_resumes_from_shared_cursor(prometheus: PrometheusServer) -> None:
    store, publisher = PrometheusHistorySource(build_settings("prometheus", prometheus.url)), InMemoryPublisher()
    publisher.cursors["poll here"] = END - 5 * MINUTE
    async with store.client:
        for _ in range(2):
            await HistoryPoller(store, publisher, ConnectorStatus("poll", "here")).poll_source(60)
    times = [event["time"] for event in publisher.events if event["node"] == "a" and event["time"] < END]
    assert sorted(times) == list(range(END - 5 * MINUTE, END, 60))


def test_recorded_prometheus_responses_are_parsed(api: StubApi, samples: Path) -> None:
    def handle_request(request: Any) -> bytes:
        name = "cpu_busy" if b"node_cpu" in request.body else "nan"
        return (samples / "prometheus" / f"query_range_{name}.json").read_bytes()

    api.handler = handle_request
    frame = fetch_history("prometheus", build_settings("prometheus", api.url), 5, 1799089520, 1)
    assert (list(frame.columns), set(frame["unique_id"]), len(frame)) == (["unique_id", "ds", "cpu"], {"127.0.0.1"}, 6)


async def test_special_characters_round_trip_and_writes_are_idempotent(influx: InfluxServer) -> None:
    lines = format_metric_lines(
        [
            ("cpu", [SPECIAL_CHARACTER_NAME, "ends\\"], [END, END], [0.5, 1e-7]),
            (SPECIAL_CHARACTER_NAME, ["n"], [END], [3.0]),
        ]
    )
    quantiles = {name: [0, 0.5] for name in ("p10", "p50", "p90")} | {"peak": 1}
    lines += format_forecast_lines(
        {"node": SPECIAL_CHARACTER_NAME, "issued": format_time(END), "model": "ses", "cpu": quantiles}
    )
    decision = {
        "type": "place",
        "time": format_time(END),
        "pool": "p q",
        "job": SPECIAL_CHARACTER_NAME + "\\",
        "reason": 'a "b"\nc',
    }
    lines += [
        format_decision_line(decision | {"id": f"p-{n}", "slots": [{"node": "n"}], "payload": "secret"}) for n in (1, 2)
    ]
    lines += filter(
        None, [format_savings_line("p", {"carbon_saved_kg": 2, "unit": "kg", "total": {"cost": -1.5}}, END)]
    )
    async with InfluxWriter(InfluxSettings(url=influx.url)) as writer:
        assert await writer.write_lines(lines)
        assert await writer.write_lines(lines)
    field = SPECIAL_CHARACTER_NAME.replace("\\", "/")
    metrics = {
        row["node"].strip(): row["cpu"] or row[field] for row in influx.query_rows("SELECT * FROM lowtide_metrics")
    }
    assert metrics == {SPECIAL_CHARACTER_NAME: 0.5, "ends\\": 1e-7, "n": 3}
    assert (
        influx.query_rows("SELECT * FROM lowtide_forecasts")[0].items() >= {"p50": 0, "p50_15m": 0.5, "peak": 1}.items()
    )
    decisions = influx.query_rows("SELECT * FROM lowtide_decisions")
    assert [(row["job"], row["reason"]) for row in decisions] == [(SPECIAL_CHARACTER_NAME + "\\", 'a "b" c')] * 2
    assert "secret" not in str(decisions)
    assert (
        influx.query_rows("SELECT * FROM lowtide_savings")[0].items()
        >= {"carbon_saved_kg": 2, "total_cost": -1.5}.items()
    )


async def test_rejected_line_does_not_block_other_lines(influx: InfluxServer) -> None:
    fetch_url(f"{influx.url}/write?db=lowtide", f"lowtide_metrics,node=a cpu=1i {END}000000000".encode())
    async with InfluxWriter(InfluxSettings(url=influx.url)) as writer:
        assert not await writer.write_lines(
            format_metric_lines([("cpu", ["b"], [END], [0.5]), ("gpu", ["c"], [END], [0.5])])
        )
    assert len(influx.query_rows("SELECT gpu FROM lowtide_metrics")) == 1
    async with InfluxWriter(InfluxSettings(url=influx.url, bucket="absent")) as writer:
        with pytest.raises(ServiceError, match="bucket or database exists"):
            await writer.write_lines(["a b=1"])


async def test_influxdb_client_writes_to_the_v2_api(tmp_path: Path) -> None:
    with VictoriaMetricsServer(tmp_path) as victoria:
        async with InfluxWriter(InfluxSettings(url=victoria.url, token="t", org="o")) as writer:
            assert await writer.write_lines(format_metric_lines([("cpu", ["a"], [END], [0.5])]))
        assert wait_until(lambda: victoria.query_values('lowtide_metrics_cpu{node="a"}')) == [0.5]
        assert b'vm_http_requests_total{path="/influx/write", protocol="influx"} 1' in fetch_url(
            f"{victoria.url}/metrics"
        )


async def test_oversized_write_is_split_and_error_omits_token(api: StubApi) -> None:
    api.handler = lambda request: StubResponse(413 if request.body.count(b"\n") > 1 else 204)
    async with InfluxWriter(InfluxSettings(url=api.url, token="s3cret", org="o", bucket="b")) as writer:
        assert await writer.write_lines([f"m v={n}" for n in range(4)])
        assert [request.body for request in api.requests[1:]] == [b"m v=0\nm v=1", b"m v=2\nm v=3"]
        assert (api.requests[0].path, api.requests[0].headers["authorization"]) == ("/api/v2/write", "Token s3cret")
        api.handler = lambda _: StubResponse(401, {"message": "s3cret is wrong"})
        with pytest.raises(ServiceError, match="credentials") as raised:
            await writer.write_lines(["m v=1"])
    assert "s3cret" not in str(raised.value)


def test_influxdb_history_merges_telegraf_and_lowtide_measurements(influx: InfluxServer) -> None:
    lines = [
        f"cpu,cpu=cpu-total,host=a.lan usage_idle=70 {START}",
        f"cpu,cpu=cpu-total,host=a.lan usage_idle=90 {START + 30}",
        f"cpu,cpu=cpu0,host=a.lan usage_idle=0 {START}",
        f"mem,host=a.lan available_percent=25 {START + 120}",
        f"nvidia_smi,host=a.lan,index=0 utilization_gpu=45i,memory_used=1i,memory_total=4i {START}",
        f"lowtide_metrics,node=b.lan cpu=0.5,mean_queue=7 {START}",
    ]
    fetch_url(f"{influx.url}/write?db=lowtide&precision=s", "\n".join(lines).encode())
    settings = convert_value({"influxdb": {"url": influx.url}, "host_pattern": "^([^.]+)"}, ConnectorSettings)
    frame = fetch_history("influxdb", settings, HOUR, END)
    rows = [row.dropna().drop("ds").to_dict() for _, row in frame.iterrows()]
    assert rows == [
        pytest.approx({"unique_id": "a", "cpu": 0.2, "gpu": 0.45, "gpu_memory": 0.25}),
        {"unique_id": "a", "memory": 0.75},
        {"unique_id": "b.lan", "cpu": 0.5, "mean_queue": 7},
    ]
    assert [timestamp.timestamp() for timestamp in frame["ds"]] == [START, START + 120, START]


async def test_error_in_200_response_raises_and_backfill_runs_once(influx: InfluxServer) -> None:
    store, publisher = (
        InfluxHistorySource(build_settings("influxdb", influx.url, history_bucket="telegraf")),
        InMemoryPublisher(),
    )
    async with store.client:
        with pytest.raises(ServiceError, match="database not found"):
            await HistoryPoller(store, publisher, ConnectorStatus("warm", "here")).backfill_history(DAY)
        influx.query_rows("CREATE DATABASE telegraf")
        fetch_url(
            f"{influx.url}/write?db=telegraf&precision=s", f"cpu,cpu=cpu-total,host=a usage_idle=50 {END}".encode()
        )
        for _ in range(2):
            await HistoryPoller(store, publisher, ConnectorStatus("warm", "here")).backfill_history(DAY)
    assert publisher.events == [{"node": "a", "cpu": 0.5, "time": pytest.approx(END + 30, abs=0.01)}]


async def test_influxdb_1_credentials_in_token_use_basic_auth(tmp_path: Path) -> None:
    server = InfluxServer(tmp_path)
    server.requires_auth = True
    with server:
        server.query_rows("CREATE USER ann WITH PASSWORD 'p:w' WITH ALL PRIVILEGES")
        fetch_url(f"{server.url}/query?u=ann&p=p:w", b"q=CREATE+DATABASE+lowtide")
        async with InfluxWriter(InfluxSettings(url=server.url, token="ann:p:w")) as writer:
            assert await writer.write_lines(format_metric_lines([("cpu", ["a"], [START], [0.5])]))
        authorized, unauthorized = (
            InfluxHistorySource(build_settings("influxdb", server.url, token=f"ann:{password}"))
            for password in ("p:w", "x")
        )
        async with authorized.client, unauthorized.client:
            assert list((await authorized.fetch_range(START, END, 60)).values()) == [{"cpu": 0.5}]
            with pytest.raises(ServiceError, match="credentials"):
                await unauthorized.fetch_range(START, END, 60)
