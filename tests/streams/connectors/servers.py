"""Server processes on loopback ports, and a stub for external HTTP APIs."""

import shutil
import subprocess
import threading
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, Self
from urllib.parse import parse_qsl, urlencode, urlsplit

import orjson
import pytest

from streams.kafka.local import find_free_port
from tests.live import wait_until

PROVIDER_TABLES = ("neso", "energy_charts", "octopus", "electricitymaps", "watttime", "entsoe")


def fetch_url(url: str, body: bytes | None = None) -> bytes:
    with urllib.request.urlopen(url, body, timeout=30) as response:
        content: bytes = response.read()
    return content


class ServerProcess:
    program: str
    health_path: str

    def __init__(self, directory: Path) -> None:
        if not shutil.which(self.program):
            pytest.skip(f"needs {self.program} on PATH: .ci/servers-feeds.sh installs it")
        self.directory, self.address = directory, f"127.0.0.1:{find_free_port()}"
        self.url = f"http://{self.address}"

    def build_arguments(self) -> list[str]:
        raise NotImplementedError

    def __enter__(self) -> Self:
        with (self.directory / f"{self.program}.log").open("ab") as log:
            self.process = subprocess.Popen(
                [self.program, *self.build_arguments()], cwd=self.directory, stdout=log, stderr=log
            )
        try:
            wait_until(self._is_healthy)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()

    def _is_healthy(self) -> bool:
        assert self.process.poll() is None, (self.directory / f"{self.program}.log").read_text()
        try:
            fetch_url(self.url + self.health_path)
        except OSError:
            return False
        return True


class InfluxServer(ServerProcess):
    program, health_path = "influxd", "/ping"
    requires_auth = False

    def build_arguments(self) -> list[str]:
        (self.directory / "influx.conf").write_text(
            f'reporting-enabled = false\nbind-address = "127.0.0.1:{find_free_port()}"\n'
            '[meta]\ndir = "meta"\n[data]\ndir = "data"\nwal-dir = "wal"\n[monitor]\nstore-enabled = false\n'
            f'[http]\nbind-address = "{self.address}"\nauth-enabled = {str(self.requires_auth).lower()}\n'
        )
        return ["run", "-config", "influx.conf"]

    def query_rows(self, query: str, database: str = "lowtide") -> list[dict[str, Any]]:
        response = fetch_url(f"{self.url}/query", urlencode({"q": query, "db": database, "epoch": "ms"}).encode())
        result = orjson.loads(response)["results"][0]
        assert "error" not in result, result
        return [
            dict(zip(series["columns"], row, strict=True))
            for series in result.get("series", [])
            for row in series["values"]
        ]


class VictoriaMetricsServer(ServerProcess):
    program, health_path = "victoria-metrics", "/health"

    def build_arguments(self) -> list[str]:
        return [
            f"-httpListenAddr={self.address}",
            "-storageDataPath=vm",
            "-retentionPeriod=100y",
            "-search.disableCache",
        ]

    def query_values(self, selector: str) -> list[float]:
        fetch_url(f"{self.url}/internal/force_flush")
        lines = fetch_url(f"{self.url}/api/v1/export?{urlencode({'match[]': selector})}").splitlines()
        return [value for line in lines for value in orjson.loads(line)["values"]]


class NodeExporter(ServerProcess):
    program, health_path = "prometheus-node-exporter", "/metrics"

    def build_arguments(self) -> list[str]:
        collectors = (f"--collector.{name}" for name in ("disable-defaults", "cpu", "meminfo", "netdev", "diskstats"))
        return [f"--web.listen-address={self.address}", *collectors]


class PrometheusServer(ServerProcess):
    program, health_path = "prometheus", "/-/ready"

    def __init__(self, directory: Path, target: str | None = None, history: str = "") -> None:
        """`history` is OpenMetrics text, which promtool converts to TSDB blocks."""
        super().__init__(directory)
        jobs = [{"job_name": "node", "static_configs": [{"targets": [target]}]}] if target else []
        (directory / "prom.yml").write_bytes(
            orjson.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": jobs})
        )
        if history:
            (directory / "history.txt").write_text(history + "# EOF\n")
            command = ["promtool", "tsdb", "create-blocks-from", "openmetrics", "history.txt", "prom"]
            subprocess.run(command, cwd=directory, check=True, capture_output=True)

    def build_arguments(self) -> list[str]:
        return ["--config.file=prom.yml", "--storage.tsdb.path=prom", f"--web.listen-address={self.address}"]


@dataclass(frozen=True)
class RecordedRequest:
    path: str
    query: dict[str, str]
    headers: Mapping[str, str]
    body: bytes


@dataclass(frozen=True)
class StubResponse:
    status: int
    body: Any = b""
    headers: tuple[tuple[str, str], ...] = ()


class StubApi:
    """A stub HTTP API. `handler` returns a `StubResponse`, bytes, or a value to encode as JSON."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.requests: list[RecordedRequest] = []
        self.handler: Callable[[RecordedRequest], Any] = lambda _: StubResponse(404)

    def build_provider_settings(self) -> dict[str, dict[str, str]]:
        """Return settings tables that set every provider's URL to this stub."""
        tables = {name: {"url": self.url} for name in PROVIDER_TABLES}
        tables["electricitymaps"]["token"] = tables["entsoe"]["token"] = tables["watttime"]["password"] = "s3cret-token"
        tables["watttime"]["user"] = "ann"
        return tables


@contextmanager
def serve_api() -> Iterator[StubApi]:
    class StubRequestHandler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            url, body = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
            headers = {name.lower(): value for name, value in self.headers.items()}
            api.requests.append(request := RecordedRequest(url.path, dict(parse_qsl(url.query)), headers, body))
            response = result if isinstance(result := api.handler(request), StubResponse) else StubResponse(200, result)
            content = response.body if isinstance(response.body, bytes) else orjson.dumps(response.body)
            self.send_response(response.status)
            for header in (*response.headers, ("Content-Length", str(len(content)))):
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(content)

        do_POST = do_GET  # noqa: N815

        def log_message(self, *_: Any) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), StubRequestHandler) as server:
        api = StubApi(f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield api
        server.shutdown()
