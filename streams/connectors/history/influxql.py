"""Reads load history from InfluxDB with InfluxQL, which versions 1, 2 and 3 all support."""

import asyncio
from collections.abc import Collection
from typing import Any, Generic, TypeVar

from msgspec import Struct

from policies.errors import SettingsError
from streams.connectors.dropped_samples import DROPPED_SAMPLES, DroppedSampleCounter
from streams.connectors.history.source import HistorySamples, HistorySource
from streams.connectors.http_client import ServiceClient, ServiceError, build_auth_headers
from streams.settings.connectors import ConnectorSettings, InfluxSettings

# Means are timestamped mid-step plus this offset, so that writing one back cannot overwrite a real sample.
TIME_OFFSET_SECONDS = 0.001
MAX_MEASUREMENTS = 1_000

Cell = TypeVar("Cell")


class _InfluxSeries(Struct, Generic[Cell]):
    tags: dict[str, str] = {}
    columns: list[str] = []
    values: list[list[Cell]] = []


class _InfluxResult(Struct, Generic[Cell]):
    series: list[_InfluxSeries[Cell]] = []
    error: str | None = None
    partial: bool = False


class _InfluxResponse(Struct, Generic[Cell]):
    results: list[_InfluxResult[Cell]] = []
    error: str | None = None


class _InfluxHttpClient(ServiceClient):
    def describe_status(self, status: int, body: bytes) -> str:
        return "check that the bucket or database exists" if status == 404 else super().describe_status(status, body)


def build_influx_client(settings: InfluxSettings) -> ServiceClient:
    """Return a client for `/query` and `/write`. A `settings.token` of the form `user:password` uses basic auth."""
    if settings.url is None:
        raise SettingsError("InfluxDB has no address: set `connectors.influxdb.url`.")
    headers = build_auth_headers(settings.token, "Token")
    return _InfluxHttpClient("InfluxDB", settings.url, headers=headers, ca_file=settings.ca_file, timeout_seconds=60)


def get_database_parameters(bucket: str) -> dict[str, str]:
    name, _, policy = bucket.partition("/")
    return {"db": name, "rp": policy} if policy else {"db": name}


class InfluxHistorySource(HistorySource):
    """Reads Telegraf's measurements and `lowtide_metrics`, which takes precedence where both have a value."""

    def __init__(self, settings: ConnectorSettings, drop_counter: DroppedSampleCounter = DROPPED_SAMPLES) -> None:
        super().__init__(build_influx_client(settings.influxdb), settings, drop_counter)
        self._database = get_database_parameters(settings.influxdb.history_bucket or settings.influxdb.bucket)
        self._tags = ", ".join(f'"{label}"' for label in settings.host_labels)

    async def fetch_range(self, start: float, end: float, step_seconds: int) -> HistorySamples:
        time_clause = f"time >= {start:.0f}s AND time < {end:.0f}s GROUP BY time({step_seconds}s)"
        host_clause = f"{time_clause}, {self._tags} fill(none)"
        statements = (
            f'SELECT 1 - mean("usage_idle") / 100 AS "cpu" FROM "cpu" WHERE "cpu" = \'cpu-total\' AND {host_clause}',
            f'SELECT 1 - mean("available_percent") / 100 AS "memory" FROM "mem" WHERE {host_clause}',
            f'SELECT mean("utilization_gpu") / 100 AS "gpu", sum("memory_used") / sum("memory_total") AS "gpu_memory" '
            f'FROM "nvidia_smi" WHERE {host_clause}',
            f'SELECT mean(*) FROM "lowtide_metrics" WHERE {time_clause}, "node" fill(none)',
        )
        samples: HistorySamples = {}
        for statement in statements:  # InfluxDB 3 accepts one statement per request
            body = await self.client.send_request("/query", self._database | {"epoch": "s", "q": statement})
            await asyncio.to_thread(self._parse_response, body, step_seconds, "lowtide_metrics" in statement, samples)
        return samples

    async def list_series(self, prefixes: Collection[str]) -> list[str]:
        statement = f"SHOW MEASUREMENTS LIMIT {MAX_MEASUREMENTS}"
        body = await self.client.send_request("/query", self._database | {"q": statement})
        results = self.client.decode_response(body, _InfluxResponse[str]).results
        names = (name for result in results for series in result.series for row in series.values for name in row)
        return [name for name in names if not name.startswith("lowtide_")]

    def _parse_response(self, body: bytes, step_seconds: int, has_node_tag: bool, samples: HistorySamples) -> None:
        response: _InfluxResponse[float | None] = self.client.decode_response(body, _InfluxResponse[float | None])
        if error := response.error or next((result.error for result in response.results if result.error), None):
            raise ServiceError(f"InfluxDB rejected a query: {' '.join(error[:300].split())}.")
        for result in response.results:
            if result.partial:
                raise ServiceError("InfluxDB truncated a response: raise its `max-row-limit`.")
            for series in result.series:
                rows: list[list[Any]] = [
                    row for row in series.values if len(row) == len(series.columns) and row[:1] != [None]
                ]
                for index, column in enumerate(series.columns[1:], 1):
                    points = [
                        (row[0] + step_seconds / 2 + TIME_OFFSET_SECONDS, row[index])
                        for row in rows
                        if row[index] is not None
                    ]
                    node = (has_node_tag and series.tags.get("node")) or self._resolve_node(series.tags)
                    self._add_points(samples, node, column.removeprefix("mean_"), points)
