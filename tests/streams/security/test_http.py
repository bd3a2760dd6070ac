from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer
from yarl import URL

from policies.errors import SettingsError
from streams.http.authentication import build_auth_middleware
from streams.settings.loading import Settings
from streams.settings.worker import WorkerSettings
from streams.worker.serve import validate_http_settings

TOKEN = "0123456789abcdef"


@asynccontextmanager
async def serve_with_authentication(directory: Path, **settings: Any) -> AsyncIterator[Callable[..., Awaitable[int]]]:
    async def handle_request(_: web.Request) -> web.Response:
        return web.Response()

    async def get_status(path: str, **headers: str) -> int:
        return (await client.get(URL(path, encoded=True), headers=headers)).status

    (directory / "app.js").touch()
    app = web.Application(middlewares=[build_auth_middleware(WorkerSettings(**settings))])
    app.add_routes([web.get(path, handle_request) for path in ("/", "/healthz", "/metrics", "/jobs/{job:.+}")])
    app.add_routes([web.static("/assets", directory)])
    async with TestClient(TestServer(app, host="127.0.0.1")) as client:
        yield get_status


async def test_data_routes_require_the_exact_token(tmp_path: Path) -> None:
    async with serve_with_authentication(tmp_path, token=TOKEN) as get_status:
        for invalid_header in (
            "",
            "Bearer",
            "Bearer ",
            f"Bearer {TOKEN[:-1]}",
            f"Bearer {TOKEN}0",
            f"Basic {TOKEN}",
            "Bearer é",
        ):
            assert await get_status("/jobs/a", Authorization=invalid_header) == 401
        for valid_header in (f"Bearer {TOKEN}", f"bearer  {TOKEN}"):
            assert await get_status("/jobs/a", Authorization=valid_header, Host="lowtide.example") == 200
        assert await get_status("/jobs/a", **{"Lowtide-Forwarded": "1"}) == 401
        assert await get_status(f"/metrics?token={TOKEN}") == 401


async def test_only_probes_and_dashboard_assets_are_unauthenticated(tmp_path: Path) -> None:
    async with serve_with_authentication(tmp_path, token=TOKEN) as get_status:
        assert [await get_status(path) for path in ("/", "/healthz", "/assets/app.js")] == [200] * 3
        for path in ("/jobs/%2e%2e/healthz", "/assets/%2e%2e/jobs/a", "/healthz/%2e%2e/metrics", "/absent"):
            assert await get_status(path) in (401, 403, 404)


async def test_foreign_host_header_is_rejected_without_a_token(tmp_path: Path) -> None:
    async with serve_with_authentication(tmp_path, url="http://worker-1:6066") as get_status:
        for allowed_host in (
            "localhost:6066",
            "LOCALHOST",
            "127.0.0.1:8000",
            "[::1]:6066",
            "a.localhost",
            "worker-1:6066",
        ):
            assert await get_status("/jobs/a", Host=allowed_host) == 200
        for foreign_host in ("rebound.example:6066", "localhost.example", "127.0.0.1.example", "[", ":6066"):
            assert await get_status("/jobs/a", Host=foreign_host) == 403


@pytest.mark.parametrize("bind", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.example"])
def test_non_loopback_address_requires_a_token(bind: str) -> None:
    with pytest.raises(SettingsError, match="needs a token"):
        validate_http_settings(Settings(worker=WorkerSettings(bind=bind)))
