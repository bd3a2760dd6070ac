"""Runs the Compose services as local processes and evaluates the Grafana dashboard's queries against them."""

import json
import re
from pathlib import Path
from urllib.parse import urlencode

import pytest

from streams.settings.kafka import KafkaSettings
from tests.compose.test_files import COMPOSE_DIRECTORY
from tests.live import ContractClient, wait_until
from tests.streams.connectors.servers import InfluxServer, PrometheusServer, fetch_url
from tests.streams.executors.harness import CliLauncher, StartWorker

TOKEN = "a-token-for-this-test"
GRAFANA_VARIABLES = {
    "$timeFilter": "time > now() - 3h",
    "$__interval": "1m",
    "$__rate_interval": "1m",
    "$pool": "demo",
    "$node": ".*",
}


def expand_variables(query: str) -> str:
    return re.sub(r"\$\w+", lambda match: GRAFANA_VARIABLES[match[0]], query)


@pytest.mark.slow
def test_every_panel_has_data_and_every_alert_reads_a_real_metric(
    kafka: KafkaSettings, client: ContractClient, start_worker: StartWorker, tmp_path: Path
) -> None:
    dashboard = json.loads((COMPOSE_DIRECTORY / "grafana" / "dashboards" / "lowtide.json").read_text())
    targets = [
        *dashboard["templating"]["list"],
        *(target for panel in dashboard["panels"] for target in panel["targets"]),
    ]
    prometheus, cli = PrometheusServer(tmp_path), CliLauncher(kafka, tmp_path)
    with InfluxServer(tmp_path) as influx:
        influx.query_rows("CREATE DATABASE lowtide")
        local_variables = {"LOWTIDE_WORKER_BIND": "127.0.0.1", "LOWTIDE_CONNECTORS_INFLUXDB_URL": influx.url}
        settings = (COMPOSE_DIRECTORY / "lowtide" / "lowtide.toml").read_text()
        workers = [start_worker(settings, LOWTIDE_WORKER_TOKEN=TOKEN, **local_variables) for _ in range(2)]
        scrape_config = (COMPOSE_DIRECTORY / "prometheus" / "prometheus.yml").read_text().replace("15s", "1s")
        for number, worker in enumerate(workers, 1):
            scrape_config = scrape_config.replace(f"worker-{number}:6066", f"127.0.0.1:{worker.port}")
        (tmp_path / "prom.yml").write_text(scrape_config.replace("/run/secrets/", ""))
        (tmp_path / "worker-token").write_text(TOKEN)

        def find_empty_queries() -> list[str]:
            queries = [expand_variables(target["query"]) for target in targets if "query" in target]
            expressions = [expand_variables(target["expr"]) for target in targets if "expr" in target]
            replies = {
                text: fetch_url(f"{prometheus.url}/api/v1/query?{urlencode({'query': text})}") for text in expressions
            }
            empty_expressions = [text for text, reply in replies.items() if not json.loads(reply)["data"]["result"]]
            return empty_expressions + [query for query in queries if not influx.query_rows(query)]

        with prometheus:
            try:
                cli.start_command("demo", "--fleet-only")
                client.send_events(
                    {"type": "job.submitted", "pool": "demo", "job": "waits", "selector": {"no": "node"}}
                )
                wait_until(lambda: not find_empty_queries(), interval_seconds=2)
            finally:
                cli.close()
                assert find_empty_queries() == []
    served = set(re.findall(r"# TYPE (\w+)", workers[0].get("/metrics", Authorization=f"Bearer {TOKEN}")[1]))
    alerts = (COMPOSE_DIRECTORY / "prometheus" / "alerts.yml").read_text()
    assert {name.removesuffix("_bucket") for name in re.findall(r"lowtide_\w+", alerts)} <= served
