from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from streams.connectors.http_client import ServiceClient
from tests.streams.connectors.servers import InfluxServer, StubApi, serve_api


@pytest.fixture(autouse=True)
def require_loopback(monkeypatch: pytest.MonkeyPatch) -> None:
    """Fail any test that requests a non-loopback URL, before a connection is opened."""
    send_request = ServiceClient.send_request

    async def send_checked_request(client: ServiceClient, *arguments: Any, **options: Any) -> bytes:
        if not client.url.startswith("http://127.0.0.1:"):
            pytest.fail(f"a test would have called {client.url}")
        client.min_interval_seconds = client.initial_retry_seconds = 0
        return await send_request(client, *arguments, **options)

    monkeypatch.setattr(ServiceClient, "send_request", send_checked_request)


@pytest.fixture
def api() -> Iterator[StubApi]:
    with serve_api() as api:
        yield api


@pytest.fixture
def samples(shared: Path) -> Path:
    return shared / "outside" / "samples"


@pytest.fixture
def influx(tmp_path: Path) -> Iterator[InfluxServer]:
    with InfluxServer(tmp_path) as server:
        server.query_rows("CREATE DATABASE lowtide")
        yield server
