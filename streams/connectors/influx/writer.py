"""Sends lines through influxdb-client, or to `/write` on a server older than 1.8."""

import asyncio
from typing import Any, Self

import aiohttp
from influxdb_client.client.influxdb_client_async import InfluxDBClientAsync
from influxdb_client.rest import ApiException

from streams.connectors.history.influxql import build_influx_client, get_database_parameters
from streams.connectors.http_client import ServiceError, parse_retry_after
from streams.settings.connectors import InfluxSettings

TIMEOUT_SECONDS = 30
MAX_RETRY_AFTER_SECONDS = 300
REJECTED_LINE_STATUSES = (400, 422)  # a field type conflict or a point past retention; the other lines are stored


class InfluxWriter:
    def __init__(self, settings: InfluxSettings) -> None:
        self._settings = settings
        self._http_client = build_influx_client(settings)
        self._uses_v1_api = False
        self._client: Any = InfluxDBClientAsync(
            self._http_client.url,
            settings.token,
            settings.org,
            timeout=TIMEOUT_SECONDS * 1000,
            ssl_ca_cert=settings.ca_file,
            allow_redirects=False,
        )
        self._api = self._client.write_api()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._client.close()
        await self._http_client.close()

    async def write_lines(self, lines: list[str]) -> bool:
        """Write `lines`, and return False if any were rejected permanently. Raises ServiceError if retryable."""
        try:
            await self._send_body("\n".join(lines).encode())
        except ServiceError as error:
            if error.status == 413 and len(lines) > 1:
                half = len(lines) // 2
                return all([await self.write_lines(lines[:half]), await self.write_lines(lines[half:])])
            if error.status in (*REJECTED_LINE_STATUSES, 413):
                return False
            raise
        return True

    async def _send_body(self, body: bytes) -> None:
        if not self._uses_v1_api and await self._send_body_v2(body):
            return
        self._uses_v1_api = False  # a server that fails may have been upgraded
        await self._http_client.send_request("/write", get_database_parameters(self._settings.bucket), body=body)
        self._uses_v1_api = True

    async def _send_body_v2(self, body: bytes) -> bool:
        try:
            if await self._api.write(self._settings.bucket, self._settings.org, body):
                return True
        except ApiException as error:
            if error.status == 404:
                return False
            await asyncio.sleep(min(parse_retry_after(error.retry_after or "", 0), MAX_RETRY_AFTER_SECONDS))
            raise self._http_client.build_status_error(error.status, b"") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise self._http_client.build_connection_error(error) from None
        raise ServiceError(f"{self._http_client.url} answers, but not as InfluxDB does: check the address.")
