"""Requests to the other workers, so that any worker can serve data that another one owns."""

import asyncio
from typing import TypeVar

import aiohttp
import msgspec
from aiohttp import web
from yarl import URL

from streams.http.backend import QueryBackend
from streams.http.responses import build_recovering_error

T = TypeVar("T")
FORWARDED_HEADER = "Lowtide-Forwarded"  # a request with it is served from local state and is not forwarded again
PEER_TIMEOUT = aiohttp.ClientTimeout(total=5)


class PeerClient:
    def __init__(self, backend: QueryBackend) -> None:
        self._backend, self._context = backend, backend.context

    async def forward_request(self, request: web.Request, shard: int) -> web.Response:
        """Return the response to `request` from the worker that owns `shard`."""
        owner_url = self._backend.get_shard_owners().get(shard)
        if owner_url is None or FORWARDED_HEADER in request.headers:
            raise build_recovering_error()
        status, body = await self._send_request(owner_url, request.raw_path)
        return web.Response(status=status, body=body, content_type="application/json")

    async def gather_responses(self, request: web.Request, path: str, response_type: type[T]) -> list[T]:
        """Return each other worker's response to `path`, or [] if `request` was forwarded. Raises 503 on failure."""
        if FORWARDED_HEADER in request.headers:
            return []
        if not self._context.assignment_stable.is_set():
            raise build_recovering_error()
        urls = {url for shard, url in self._backend.get_shard_owners().items() if shard not in self._context.shards}
        responses = await asyncio.gather(*(self._send_request(url, path) for url in sorted(urls)))
        if any(status != 200 for status, _ in responses):
            raise build_recovering_error()
        return [msgspec.json.decode(body, type=response_type) for _, body in responses]

    async def _send_request(self, url: str, path: str) -> tuple[int, bytes]:
        token = self._context.settings.worker.token
        headers = {FORWARDED_HEADER: "1"} | ({"Authorization": f"Bearer {token}"} if token else {})
        try:
            async with self._backend.get_http_session().get(
                URL(url + path, encoded=True), headers=headers, timeout=PEER_TIMEOUT, allow_redirects=False
            ) as response:
                return response.status, await response.read()
        except (aiohttp.ClientError, TimeoutError):
            raise build_recovering_error() from None
