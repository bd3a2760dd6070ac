"""node_exporter and DCGM series from Prometheus, or any server with its query API."""

import asyncio
import time
from collections.abc import Collection
from urllib.parse import urlencode

import msgspec
from msgspec import Struct

from policies.errors import SettingsError
from streams.connectors.dropped_samples import DROPPED_SAMPLES, DroppedSampleCounter
from streams.connectors.history.source import HistorySamples, HistorySource
from streams.connectors.http_client import ServiceClient, ServiceError, build_auth_headers
from streams.connectors.metrics.dcgm import DCGM_SERIES, Quantity
from streams.connectors.metrics.readings import VIRTUAL_INTERFACES
from streams.settings.connectors import ConnectorSettings, PrometheusSettings

FORM_HEADERS = {"Content-Type": "application/x-www-form-urlencoded"}
LOOKBACK_SECONDS = 300


class _PrometheusSeries(Struct):
    metric: dict[str, str] = {}
    values: list[tuple[float, float]] = []


class _PrometheusData(Struct):
    result: list[_PrometheusSeries] = []


class PrometheusResponse(Struct):
    status: str
    error: str = ""
    data: _PrometheusData | None = None


class _PrometheusLabelValues(Struct):
    data: list[str] | None = None


class _PrometheusHttpClient(ServiceClient):
    def describe_status(self, status: int, body: bytes) -> str:
        try:
            message = msgspec.json.decode(body, type=PrometheusResponse).error if status in (400, 422, 503) else ""
        except (msgspec.DecodeError, UnicodeDecodeError):
            message = ""
        return " ".join(message[:300].split()) or super().describe_status(status, body)


def build_prometheus_client(settings: PrometheusSettings) -> ServiceClient:
    if settings.url is None:
        raise SettingsError("Prometheus has no address: set `connectors.prometheus.url`.")
    headers = build_auth_headers(settings.token, "Bearer")
    return _PrometheusHttpClient(
        "Prometheus", settings.url, headers=headers, ca_file=settings.ca_file, timeout_seconds=130
    )


class PrometheusHistorySource(HistorySource):
    def __init__(self, settings: ConnectorSettings, drop_counter: DroppedSampleCounter = DROPPED_SAMPLES) -> None:
        super().__init__(build_prometheus_client(settings.prometheus), settings, drop_counter)
        self._queries, self._selector = build_queries(settings), settings.prometheus.selector.strip("{}, ")

    async def fetch_range(self, start: float, end: float, step_seconds: int) -> HistorySamples:
        samples: HistorySamples = {}
        # Prometheus includes both ends of the range.
        time_range = {"start": f"{start:.0f}", "end": f"{end - step_seconds:.0f}", "step": str(step_seconds)}
        for metric, query in self._queries.items():
            body = await self.client.send_request(
                "/api/v1/query_range", None, FORM_HEADERS, urlencode(time_range | {"query": query}).encode()
            )
            await asyncio.to_thread(self._parse_response, body, metric, samples)
        return samples

    async def list_series(self, prefixes: Collection[str]) -> list[str]:
        pattern = "|".join(f"{prefix}.+" for prefix in prefixes)
        matcher = f'{{__name__=~"{pattern}",{self._selector}}}'
        if "" in prefixes:  # the label index loads no samples, but also lists recently inactive names
            query = {"match[]": matcher, "start": f"{time.time() - LOOKBACK_SECONDS:.0f}"}
            names = await self.client.request_json("/api/v1/label/__name__/values", _PrometheusLabelValues, query)
            return names.data or []
        query = {"query": f"count by (__name__) ({matcher})"}
        response = await self.client.request_json("/api/v1/query", PrometheusResponse, query)
        return [series.metric.get("__name__", "") for series in (response.data.result if response.data else ())]

    def _parse_response(self, body: bytes, metric: str, samples: HistorySamples) -> None:
        response: PrometheusResponse = self.client.decode_response(body, PrometheusResponse)
        if response.status != "success" or response.data is None:
            raise ServiceError(f"Prometheus failed to evaluate the query for `{metric}`.")
        for series in response.data.result:
            self._add_points(samples, self._resolve_node(series.metric), metric, series.values)


def build_queries(settings: ConnectorSettings) -> dict[str, str]:
    host_labels = ", ".join(label for label in settings.host_labels if "." not in label)
    by_host = f"by ({host_labels})"
    window, selector = f"{settings.prometheus.window:.0f}s", settings.prometheus.selector.strip("{}, ")

    def build_selector(name: str, matcher: str = "") -> str:
        return f"{name}{{{','.join(filter(None, (matcher, selector)))}}}"

    def build_rate(name: str, matcher: str = "") -> str:
        """Return PromQL for the rate of counter `name`, excluding series that are new or reset within the window."""
        counter = build_selector(name, matcher)
        samples = f"{counter}[{window}]"
        return f"(rate({samples}) and {counter} and {counter} offset {window} unless resets({samples}) > 0)"

    # A device has several series if pods share it, or if two jobs or replicas scrape its exporter. Each counts once.
    def sum_interfaces(name: str) -> str:
        physical = f'device!~"{VIRTUAL_INTERFACES}"'
        return f"sum {by_host} (max by ({host_labels}, device) {build_rate(name, physical)})"

    def select_dcgm(quantity: Quantity, matcher: str = "", device_labels: str = "gpu, UUID, GPU_I_ID") -> str:
        alternatives = (
            f"{build_selector(name, matcher)} * {dcgm_series.scale!r} <= {dcgm_series.maximum}"
            for name, dcgm_series in DCGM_SERIES.items()
            if dcgm_series.quantity == quantity
        )
        return f"max by ({host_labels}, {device_labels}) ({' or '.join(alternatives)})"

    idle = build_rate("node_cpu_seconds_total", 'mode="idle"')
    whole_gpus = select_dcgm("utilization", 'GPU_I_ID=""')
    mig_instances = select_dcgm("mig_utilization", 'GPU_I_ID!=""')
    available, total = build_selector("node_memory_MemAvailable_bytes"), build_selector("node_memory_MemTotal_bytes")
    used, free = select_dcgm("memory_used"), select_dcgm("memory_free")
    return {
        "cpu": f"1 - avg {by_host} {idle}",
        "memory": f"1 - avg {by_host} ({available} / {total})",
        "net_in": sum_interfaces("node_network_receive_bytes_total"),
        "net_out": sum_interfaces("node_network_transmit_bytes_total"),
        "disk_busy": f"max {by_host} {build_rate('node_disk_io_time_seconds_total')}",
        "gpu": f"avg {by_host} ({whole_gpus} or {mig_instances})",
        "gpu_memory": f"sum {by_host} ({used} and {free}) / sum {by_host} ({used} + {free})",
        "gpu_watts": f"sum {by_host} ({select_dcgm('watts', device_labels='gpu, UUID')})",
    }
