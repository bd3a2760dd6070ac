"""Tests `lowtide serve`, configured by lowtide.toml, with Kafka, Prometheus, node_exporter and InfluxDB processes."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson
import pytest
from click.testing import CliRunner

from policies.contract.values import HOUR
from streams.cli.main import main
from streams.kafka.topics import Topics
from streams.settings.kafka import KafkaSettings
from tests.kafka import create_isolated_settings
from tests.live import ContractClient, TopicReader, WorkerProcess, wait_until
from tests.streams.connectors.records import (
    build_adapter_record,
    build_idle_record,
    build_otlp_record,
    build_state_metric,
)
from tests.streams.connectors.servers import (
    PROVIDER_TABLES,
    InfluxServer,
    NodeExporter,
    PrometheusServer,
    RecordedRequest,
    StubApi,
    StubResponse,
    fetch_url,
    serve_api,
)
from tests.streams.connectors.test_grid_feeds import handle_neso_request

pytestmark = pytest.mark.slow
SECRET = "s3cret-token"


def build_provider_environment(api: StubApi) -> dict[str, str]:
    """Return environment variables that set every provider's URL to `api`."""
    addresses = {f"LOWTIDE_CONNECTORS_{name.upper()}_URL": api.url for name in PROVIDER_TABLES}
    return addresses | {"LOWTIDE_CONNECTORS_ENTSOE_TOKEN": SECRET}


def handle_grid_request(request: RecordedRequest) -> Any:
    if not request.path.startswith("/intensity"):
        return StubResponse(401, SECRET.encode())
    return handle_neso_request(request, lambda timestamp: 500 if timestamp < time.time() + 6 * HOUR else 50)


def build_node_event(name: str, **overrides: Any) -> dict[str, Any]:
    return {"type": "node.up", "node": name, "cpu": 8, "memory": "8Gi"} | overrides


@dataclass
class ConnectorDeployment:
    worker: WorkerProcess
    client: ContractClient
    influx: InfluxServer
    prometheus: PrometheusServer
    external_topic: str
    """The name of an external metric topic."""

    def wait_for_rows(self, query: str) -> list[dict[str, Any]]:
        return wait_until(lambda: self.influx.query_rows(query))

    def wait_for_forecast(self, host: str, metric: str = "cpu") -> float:
        forecast = wait_until(lambda: self.worker.wait_for_response(f"/forecasts/{host}").get(metric))
        return float(forecast["p50"][0])


@pytest.fixture(scope="module")
def deployment(broker: str, tmp_path_factory: pytest.TempPathFactory) -> Iterator[ConnectorDeployment]:
    directory, kafka = tmp_path_factory.mktemp("deployment"), create_isolated_settings(broker)
    with ExitStack() as stack:
        exporter = stack.enter_context(NodeExporter(directory))
        prometheus = stack.enter_context(PrometheusServer(directory, exporter.address))
        influx, api = stack.enter_context(InfluxServer(directory)), stack.enter_context(serve_api())
        api.handler = handle_grid_request
        influx.query_rows("CREATE DATABASE lowtide")
        history_lines = (f"cpu,cpu=cpu-total,host=old usage_idle=60 {time.time() - 60 * n:.0f}" for n in range(2, 240))
        fetch_url(f"{influx.url}/write?db=lowtide&precision=s", "\n".join(history_lines).encode())
        config = f"""
            [connectors]
            metric_topics = ["{kafka.prefix}outside", "absent"]
            hosts = {{"127.0.0.1" = "here"}}
            prometheus = {{url = "{prometheus.url}", every = "2s", window = "4s"}}
            influxdb.url = "{influx.url}"
            grid.GB.carbon = "neso"
            grid.FR.price = "entsoe"
        """
        worker = WorkerProcess(kafka, directory / "worker", config, build_provider_environment(api))
        stack.callback(worker.kill)
        worker.wait_until_ready()
        yield ConnectorDeployment(
            worker, stack.enter_context(ContractClient(kafka)), influx, prometheus, f"{kafka.prefix}outside"
        )


def test_every_format_on_a_keyless_topic_reaches_forecasts_and_influxdb(deployment: ConnectorDeployment) -> None:
    now, records = int(time.time()), [b"not a metric"]
    for step in range(8):
        timestamp = now - 15 * (8 - step)
        counters = [build_state_metric("system.cpu.time", timestamp, idle=50.0 + 6 * step, user=50.0 + 9 * step)]
        telegraf = {"name": "cpu", "tags": {"host": "json", "cpu": "cpu-total"}, "fields": {"usage_idle": 60}}
        records += [f"cpu,cpu=cpu-total,host=line usage_idle=70 {timestamp}000000000".encode()]
        records += [
            orjson.dumps(telegraf | {"timestamp": timestamp}),
            build_otlp_record({"proto": counters}, True),
            build_otlp_record({"otel": counters}),
        ]
        records += [
            build_idle_record("prom:9100", timestamp, core, (step != 4) * (500 + 3 * step)) for core in range(4)
        ]
    deployment.client.send_raw_records(deployment.external_topic, *reversed(records))
    for host, load in {"line": 0.3, "json": 0.4, "proto": 0.6, "otel": 0.6, "prom": 0.8}.items():
        assert deployment.wait_for_forecast(host) == pytest.approx(load, abs=0.03)
        rows = deployment.wait_for_rows(f"SELECT cpu FROM lowtide_metrics WHERE node = '{host}'")
        assert [row["cpu"] for row in rows] == pytest.approx([load] * len(rows))
    assert deployment.client.rejected.wait_for_values(topic=deployment.external_topic)[0]["original"] == "not a metric"
    assert deployment.worker.read_metric('lowtide_dropped_samples_total{cause="counter_reset"}') == 1
    assert deployment.wait_for_rows("SELECT p50 FROM lowtide_forecasts WHERE node = 'line'")[0]["p50"] == pytest.approx(
        0.3, abs=0.03
    )


def test_local_host_is_forecast_from_prometheus_and_node_exporter(deployment: ConnectorDeployment) -> None:
    meminfo = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    used_fraction = 1 - int(meminfo["MemAvailable:"]) / int(meminfo["MemTotal:"])
    assert deployment.wait_for_forecast("here", "memory") == pytest.approx(used_fraction, abs=0.25)
    assert 0 <= deployment.wait_for_forecast("here") <= 1


def test_first_start_forecasts_from_influxdb_history(deployment: ConnectorDeployment) -> None:
    assert deployment.wait_for_forecast("old") == pytest.approx(0.4, abs=0.03)
    wait_until(lambda: deployment.worker.wait_for_response("/forecasts/old")["model"] == "hybrid")


def test_cloudevent_job_is_deferred_to_lowest_carbon_slots(deployment: ConnectorDeployment) -> None:
    grid = TopicReader(deployment.worker.kafka.broker, deployment.client.topics.grid)
    wait_until(lambda: grid.poll() and sum(map(len, grid.values)) >= 30 * 48)
    grid.close()
    deployment.client.send_events(build_node_event("gb-1", region="GB"))
    wait_until(lambda: min((deployment.worker.wait_for_response("/grid/GB")["carbon"] or {"p50": [0]})["p50"]) == 50)
    headers = {"ce_specversion": "1.0", "ce_id": "1", "ce_source": "/ci", "ce_type": "com.example.job.submitted"}
    job = {"job": "wrapped", "cpu": 8, "runtime": "1h", "max_delay": "30h", "regions": ["GB"], "watts": 500}
    deployment.client.send_raw_records(deployment.client.topics.jobs, orjson.dumps(job), headers=headers)
    (decision, *_) = deployment.client.decisions.wait_for_values(job="wrapped")
    assert (decision["type"], decision["code"]) == ("defer", "carbon")
    assert (
        deployment.wait_for_rows("SELECT * FROM lowtide_decisions WHERE job = 'wrapped'")[0]["reason"]
        == decision["reason"]
    )
    assert "carbon_saved_kg" in deployment.wait_for_rows("SELECT * FROM lowtide_savings")[0]


def test_sources_reports_failures_without_tokens(deployment: ConnectorDeployment) -> None:
    sample = {"type": "metric", "cpu": 0.5}
    deployment.client.send_events(
        build_node_event("web-1"), sample | {"node": "web-1.lan"}, sample | {"node": "gone", "time": time.time() - HOUR}
    )

    def get_complete_output() -> str | None:
        output = CliRunner().invoke(main, ["sources", "--url", deployment.worker.url]).output
        return output if all(text in output for text in ("(is it web-1?)", "gone (last at", "FAILING")) else None

    output = wait_until(get_complete_output)
    assert "ENTSO-E answered 401" in output
    assert "The topic absent does not exist" in output
    assert "price feed of FR" in deployment.worker.wait_for_response("/readyz")["degraded"]
    assert SECRET not in output + deployment.worker.log_file.read_text() + deployment.worker.wait_for_response(
        "/metrics"
    )


def test_sources_names_a_topic_whose_gpu_series_are_not_recognized(deployment: ConnectorDeployment) -> None:
    deployment.client.send_raw_records(
        deployment.external_topic, build_adapter_record("DCGM_FI_RENAMED", "a:9400", time.time(), 1)
    )
    wait_until(lambda: deployment.worker.wait_for_response("/sources")["unrecognized_topics"])
    output = CliRunner().invoke(main, ["sources", "--url", deployment.worker.url]).output
    assert (
        f"Topic {deployment.external_topic}: Lowtide recognizes none of its GPU series, such as DCGM_FI_RENAMED."
        in output
    )


def test_backtest_reads_influxdb(deployment: ConnectorDeployment) -> None:
    flags = [
        "--config",
        str(deployment.worker.config_file),
        "--since",
        "1d",
        "--metric",
        "cpu",
        "--windows",
        "10",
        "--json",
    ]
    result = CliRunner().invoke(main, ["backtest", "influxdb", *flags])
    assert result.exit_code == 0, result.output
    assert "hybrid" in result.stdout


def test_placement_continues_during_influxdb_outage_and_writes_resume(deployment: ConnectorDeployment) -> None:
    def submit_and_wait_for_placement(job: str) -> None:
        deployment.client.send_events({"type": "job.submitted", "job": job, "cpu": 1, "regions": ["X"]})
        deployment.client.send_events({"type": "metric", "node": job, "cpu": 0.5})
        deployment.client.wait_for_decision("place", job)

    deployment.client.send_events(build_node_event("x-1", region="X"))
    for partition in range(deployment.worker.kafka.partitions):
        deployment.client.send_raw_records(deployment.client.topics.decisions, b'{"type":"stray"}', partition=partition)
    deployment.influx.process.send_signal(signal.SIGSTOP)
    submit_and_wait_for_placement("while-hung")
    deployment.influx.__exit__()
    submit_and_wait_for_placement("while-dead")
    wait_until(lambda: "InfluxDB decisions" in deployment.worker.wait_for_response("/readyz")["degraded"])
    deployment.influx.__enter__()
    for job in ("while-hung", "while-dead"):
        assert (
            len(deployment.wait_for_rows(f"SELECT * FROM lowtide_decisions WHERE job = '{job}' AND type = 'place'"))
            == 1
        )
        assert deployment.wait_for_rows(f"SELECT cpu FROM lowtide_metrics WHERE node = '{job}'")[0]["cpu"] == 0.5


def test_polling_fails_over_without_second_backfill(
    start_worker: Callable[..., WorkerProcess], api: StubApi, kafka: KafkaSettings, topics: Topics
) -> None:
    api.handler = handle_neso_request
    config = 'connectors.grid.GB.carbon = "neso"'
    workers = [start_worker(config, wait=False, **build_provider_environment(api)) for _ in range(2)]

    def list_successful_connectors(worker: WorkerProcess) -> list[Any]:
        return [connector for connector in worker.wait_for_response("/sources")["connectors"] if connector["succeeded"]]

    wait_until(
        lambda: all(
            len(list_successful_connectors(worker)) == 1 and len(worker.wait_for_response("/readyz")["shards"]) == 1
            for worker in workers
        )
    )
    leader, other = sorted(workers, key=lambda worker: worker.wait_for_response("/readyz")["shards"])
    assert leader.stop() == 0
    wait_until(lambda: len(other.wait_for_response("/readyz")["shards"]) == 2)
    assert wait_until(lambda: list_successful_connectors(other))[0]["sent"] <= 3 * 48 + 2
