"""An HTTP client for external services, with timeouts, rate limiting, retries and secret-free errors."""

import asyncio
import base64
import ssl
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from typing import Any, Self, TypeVar

import aiohttp
import msgspec

from policies.errors import LowtideError, SettingsError
from streams.runtime.retry import compute_backoff_seconds, retry_until_success

T = TypeVar("T")

MAX_RESPONSE_BYTES = 256 * 2**20
MAX_RETRY_DELAY_SECONDS = 30.0  # a longer delay is deferred to the caller's next poll
MAX_RETRY_AFTER_SECONDS = 3_600.0
MAX_ATTEMPTS = 3


class ServiceError(LowtideError):
    """A request to an external service failed. The message contains no secrets."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


def encode_basic_auth(user_and_password: str) -> str:
    return "Basic " + base64.b64encode(user_and_password.encode()).decode()


def build_auth_headers(token: str | None, scheme: str) -> dict[str, str]:
    """Return the Authorization header for `token`: basic auth for `user:password`, else `scheme`. Empty if no token."""
    if not token:
        return {}
    return {"Authorization": encode_basic_auth(token) if ":" in token else f"{scheme} {token}"}


class ServiceClient:
    """An HTTP client for one base URL. It follows no redirects, which could leak credentials to another host."""

    def __init__(
        self,
        name: str,
        url: str,
        *,
        headers: Mapping[str, str] | None = None,
        ca_file: str | None = None,
        min_interval_seconds: float = 0.0,
        cooldown_seconds: float = 0.0,
        timeout_seconds: float = 30.0,
    ) -> None:
        """Space requests by `min_interval_seconds`, and pause `cooldown_seconds` after a 429 without Retry-After."""
        self.name, self.url = name, url.rstrip("/")
        self.min_interval_seconds, self.initial_retry_seconds = min_interval_seconds, 1.0
        self._headers = {"User-Agent": "lowtide", **(headers or {})}
        self._cooldown_seconds, self._timeout_seconds = cooldown_seconds, timeout_seconds
        self._tls = build_tls_context(ca_file)
        self._session: aiohttp.ClientSession | None = None
        self._rate_limit_lock = asyncio.Lock()
        self._next_request_time = 0.0

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        if self._session:
            await self._session.close()
            self._session = None

    async def request_json(
        self,
        path: str,
        response_type: type[T],
        query: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> T:
        response: T = self.decode_response(await self.send_request(path, query, headers), response_type)
        return response

    def decode_response(self, body: bytes, response_type: Any) -> Any:
        try:
            return msgspec.json.decode(body, type=response_type, strict=False)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            message_parts = str(error).rpartition(" - at ")
            location = f", at {message_parts[2][:100]}" if message_parts[1] else ""
            raise ServiceError(f"{self.name} returned a response that does not match its schema{location}.") from None

    async def send_request(
        self,
        path: str,
        query: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
        body: bytes | None = None,
    ) -> bytes:
        """Send GET to `path`, or POST if `body` is given, and return the response body.

        Connection errors, 429 and 5xx are retried up to `MAX_ATTEMPTS` attempts. Raises ServiceError.
        """

        def handle_error(error: BaseException, failure_count: int) -> float:
            if not (isinstance(error, ServiceError) and failure_count < MAX_ATTEMPTS and self._is_retryable(error)):
                raise error
            return compute_backoff_seconds(failure_count, self.initial_retry_seconds, MAX_RETRY_DELAY_SECONDS)

        return await retry_until_success(lambda: self._send_attempt(path, query, headers, body), handle_error)

    def _is_retryable(self, error: ServiceError) -> bool:
        is_transient = error.status is None or error.status == 429 or error.status >= 500
        delay_seconds = self._next_request_time - time.monotonic()
        return is_transient and delay_seconds <= max(MAX_RETRY_DELAY_SECONDS, self.min_interval_seconds)

    def build_connection_error(self, error: Exception) -> ServiceError:
        """Return a ServiceError that names only the type of `error`, whose message may contain a token."""
        if isinstance(error, TimeoutError):
            return ServiceError(f"{self.name} at {self.url} timed out.")
        return ServiceError(f"Cannot reach {self.name} at {self.url} ({type(error).__name__}).")

    def build_status_error(self, status: int, body: bytes) -> ServiceError:
        return ServiceError(f"{self.name} answered {status}: {self.describe_status(status, body)}.", status)

    def describe_status(self, status: int, body: bytes) -> str:
        """Return a hint for `status`. Override to quote `body` only if the service's responses never contain tokens."""
        if status in (401, 403):
            return "check the credentials, and that they cover this data"
        if status == 429:
            return "its rate limit was reached"
        return "check the address and the zone" if status < 500 else "server error"

    async def _wait_for_rate_limit(self) -> None:
        async with self._rate_limit_lock:
            while (delay_seconds := self._next_request_time - time.monotonic()) > 0:
                await asyncio.sleep(delay_seconds)
            self._next_request_time = time.monotonic() + self.min_interval_seconds

    async def _send_attempt(
        self, path: str, query: Mapping[str, str] | None, headers: Mapping[str, str] | None, body: bytes | None
    ) -> bytes:
        await self._wait_for_rate_limit()
        if self._session is None:
            self._session = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(self._timeout_seconds), trust_env=True)
        options: dict[str, Any] = {"params": query, "data": body, "ssl": self._tls, "allow_redirects": False}
        try:
            async with self._session.request(
                "GET" if body is None else "POST",
                self.url + path,
                headers=self._headers | dict(headers or {}),
                **options,
            ) as response:
                content = await self._read_body(response)
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise self.build_connection_error(error) from None
        if response.status in (429, 503):
            default_seconds = self._cooldown_seconds if response.status == 429 else 0
            delay_seconds = parse_retry_after(response.headers.get("Retry-After", ""), default_seconds)
            retry_time = time.monotonic() + min(delay_seconds, MAX_RETRY_AFTER_SECONDS)
            self._next_request_time = max(self._next_request_time, retry_time)
        if response.status >= 300:
            raise self.build_status_error(response.status, content)
        return content

    async def _read_body(self, response: aiohttp.ClientResponse) -> bytes:
        content = bytearray()
        async for chunk in response.content.iter_any():
            content += chunk
            if len(content) > MAX_RESPONSE_BYTES:
                raise ServiceError(f"{self.name} sent over {MAX_RESPONSE_BYTES // 2**20} MiB in one response.", 413)
        return bytes(content)


def build_tls_context(ca_file: str | None) -> ssl.SSLContext | bool:
    try:
        return ssl.create_default_context(cafile=ca_file) if ca_file else True
    except OSError:
        raise SettingsError(f"Cannot read certificates from {ca_file}: it must be a PEM file.") from None


def parse_retry_after(header: str, default: float) -> float:
    try:
        return float(int(header)) if header.isdigit() else parsedate_to_datetime(header).timestamp() - time.time()
    except (ValueError, OverflowError):
        return default
