"""A Kubernetes API client, and a reflector that keeps a local copy of a resource in sync by list and watch."""

import asyncio
import logging
import os
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, Generic, TypeVar
from urllib.parse import urlencode

import aiohttp
import msgspec
import yaml
from kubernetes_asyncio import config
from kubernetes_asyncio.client import ApiClient, Configuration
from msgspec import Raw, Struct, field

from policies.errors import LowtideError
from streams.executors.kubernetes.objects import ObjectMetadata
from streams.runtime.retry import compute_backoff_seconds

log = logging.getLogger(__name__)

T = TypeVar("T")
PAGE_SIZE = 500
MAX_CONCURRENT_REQUESTS = 32
TOKEN_CACHE_SECONDS = 5  # the library reloads the kubeconfig's credentials for each token that it returns
REQUEST_TIMEOUT_SECONDS = 20
WATCH_TIMEOUT_SECONDS = 60  # also bounds the time to detect a half-open connection
UNAVAILABLE_RETRY_SECONDS = 60
STRATEGIC_MERGE = "application/strategic-merge-patch+json"


class KubernetesApiError(LowtideError):
    """A failed API request. `status` is the HTTP status, or 0 if there was no response."""

    def __init__(self, status: int, message: str, retry_after_seconds: float = 0) -> None:
        super().__init__(message)
        self.status, self.retry_after_seconds = status, retry_after_seconds


class ApiStatus(Struct):
    code: int = 0
    message: str = ""


class ListMetadata(Struct, rename="camel"):
    resource_version: str = ""
    next_page: str = field(default="", name="continue")


class ListPage(Struct, Generic[T]):
    metadata: ListMetadata
    items: list[T]


class WatchEvent(Struct):
    type: str
    object: Raw


class PartialObjectMetadata(Struct):
    metadata: ObjectMetadata


class KubernetesClient:
    """Uses the credentials and HTTP session of kubernetes_asyncio, and the much faster msgspec for bodies."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self._request_semaphore = asyncio.Semaphore(MAX_CONCURRENT_REQUESTS)
        self._headers: dict[str, str] = {}
        self._headers_expiry_time = 0.0

    async def send_request(self, method: str, path: str, body: object = None, **query: object) -> bytes:
        """Send a `method` request for `path` and return the response body. Raises KubernetesApiError."""
        async with (
            self._request_semaphore,
            self._open_response(method, path, body, query, REQUEST_TIMEOUT_SECONDS) as response,
        ):
            return await response.read()

    async def list_objects(self, path: str, object_type: type[T]) -> tuple[list[T], str]:
        """Return all objects at `path`, decoded as `object_type`, and the resource version to watch from."""
        items, query = [], {"limit": str(PAGE_SIZE)}
        while True:
            page = msgspec.json.decode(await self.send_request("GET", path, **query), type=ListPage[object_type])  # type: ignore[valid-type]
            items += page.items
            if not page.metadata.next_page:
                return items, page.metadata.resource_version
            query["continue"] = page.metadata.next_page

    async def watch_objects(self, path: str, resource_version: str) -> AsyncIterator[WatchEvent]:
        query: dict[str, object] = {"watch": 1, "resourceVersion": resource_version}
        query |= {"allowWatchBookmarks": "true", "timeoutSeconds": WATCH_TIMEOUT_SECONDS}
        async with self._open_response(
            "GET", path, None, query, WATCH_TIMEOUT_SECONDS + REQUEST_TIMEOUT_SECONDS
        ) as response:
            async for line in response.content:
                event = msgspec.json.decode(line, type=WatchEvent)
                if event.type == "ERROR":  # such as 410, inside an HTTP 200
                    status = msgspec.json.decode(event.object, type=ApiStatus)
                    raise KubernetesApiError(status.code, f"The watch of {path} ended: {status.message}")
                yield event

    @asynccontextmanager
    async def _open_response(
        self, method: str, path: str, body: object, query: dict[str, object], timeout_seconds: float
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        content_type = STRATEGIC_MERGE if method == "PATCH" else "application/json"
        transport, host = self._client.rest_client, self._client.configuration.host
        try:
            async with transport.pool_manager.request(
                method,
                f"{host}{path}?{urlencode(query)}" if query else host + path,
                data=None if body is None else msgspec.json.encode(body),
                headers=await self._get_headers() | {"Content-Type": content_type},
                timeout=aiohttp.ClientTimeout(timeout_seconds),
                proxy=transport.proxy or None,
                proxy_headers=transport.proxy_headers or None,
                server_hostname=transport.server_hostname or None,
            ) as response:
                if response.status >= 300:
                    raise await _read_api_error(response)
                yield response
        except (aiohttp.ClientError, OSError, msgspec.DecodeError, config.ConfigException) as error:
            reason = str(error) or type(error).__name__
            raise KubernetesApiError(0, f"Cannot reach the Kubernetes API at {host}: {reason}") from None

    async def _get_headers(self) -> dict[str, str]:
        if time.monotonic() >= self._headers_expiry_time:
            headers = {"Accept": "application/json", "User-Agent": "lowtide"}
            await self._client.update_params_for_auth(headers, [], ["BearerToken"])
            self._headers, self._headers_expiry_time = headers, time.monotonic() + TOKEN_CACHE_SECONDS
        return self._headers


async def _read_api_error(response: aiohttp.ClientResponse) -> KubernetesApiError:
    try:
        message = msgspec.json.decode(await response.read(), type=ApiStatus).message
    except msgspec.DecodeError:
        message = response.reason or ""
    hint = {401: " Check the credentials.", 403: " Apply Lowtide's RBAC rules."}.get(response.status, "")
    retry_after = response.headers.get("Retry-After", "")
    text = f"Kubernetes returned {response.status}: {message[:400].rstrip('.')}.{hint}"
    return KubernetesApiError(response.status, text, int(retry_after) if retry_after.isdecimal() else 0)


@asynccontextmanager
async def open_kubernetes_client(kubeconfig: str | None, context: str | None) -> AsyncIterator[KubernetesClient]:
    """Yield a client for `kubeconfig` and `context`. In a pod, if neither is set, use the pod's service account."""
    settings = Configuration()
    try:
        if not kubeconfig and not context and "KUBERNETES_SERVICE_HOST" in os.environ:
            config.load_incluster_config(settings)
        else:
            loader = await config.load_kube_config(kubeconfig, context, settings, persist_config=False)
            settings.refresh_api_key_hook = loader.load_and_set  # renews a plugin's token once it has expired
        client = ApiClient(settings)
    except (yaml.YAMLError, TypeError, AttributeError, ValueError):  # their text may quote a token
        raise LowtideError(f"{kubeconfig or 'The kubeconfig'} is not a kubeconfig file in UTF-8 YAML.") from None
    except (config.ConfigException, OSError) as error:
        raise LowtideError(f"No usable cluster is configured ({error}): check --kubeconfig and --context.") from None
    async with client:
        yield KubernetesClient(client)


class Reflector(Generic[T]):
    """Lists a resource, watches it, and lists it again after an error or an expired resource version."""

    def __init__(
        self,
        api: KubernetesClient,
        path: str,
        object_type: type[T],
        on_list: Callable[[list[T]], None],
        on_change: Callable[[T, bool], None],
        is_optional: bool = False,
    ) -> None:
        """If `is_optional`, a resource that is absent (404) or forbidden (403) is treated as an empty list."""
        self._api, self._path, self._object_type = api, path, object_type
        self._on_list, self._on_change = on_list, on_change
        self._resource_version: str | None = None
        self._is_optional, self._has_warned = is_optional, False
        self.is_synced = False

    async def load_objects(self) -> None:
        try:
            items, self._resource_version = await self._api.list_objects(self._path, self._object_type)
        except KubernetesApiError as error:
            if not self._is_optional or error.status not in (403, 404):
                raise
            if error.status == 403 and not self._has_warned:
                self._has_warned = True
                log.warning("%s is treated as empty. %s", self._path, error)
            items = []
        self._on_list(items)
        self.is_synced = True

    async def list_and_watch(self) -> None:
        failure_count = 0
        while True:
            try:
                if self._resource_version is None:
                    await self.load_objects()
                is_unavailable = self._resource_version is None
                await (asyncio.sleep(UNAVAILABLE_RETRY_SECONDS) if is_unavailable else self._watch_objects())
                failure_count = 0
                await asyncio.sleep(0.1)
            except KubernetesApiError as error:
                failure_count += 1
                self._resource_version, self.is_synced = None, False
                if error.status != 410:
                    log.warning("%s", error)
                backoff_seconds = compute_backoff_seconds(failure_count, 0.5, 30, jitter_ratio=0.5)
                await asyncio.sleep(max(error.retry_after_seconds, backoff_seconds))

    async def _watch_objects(self) -> None:
        assert self._resource_version is not None
        async for event in self._api.watch_objects(self._path, self._resource_version):
            is_bookmark = event.type == "BOOKMARK"
            item: Any = msgspec.json.decode(
                event.object, type=PartialObjectMetadata if is_bookmark else self._object_type
            )
            self._resource_version = item.metadata.resource_version
            if not is_bookmark:
                self._on_change(item, event.type == "DELETED")
