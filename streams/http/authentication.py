"""Bearer token authentication, and the `Host` check that applies when no token is set."""

import hmac
import ipaddress
from typing import Any
from urllib.parse import urlsplit

from aiohttp import web

from streams.http.responses import build_http_error
from streams.settings.worker import WorkerSettings

# The probes, and the dashboard's static files, which contain no data and prompt for the token.
PUBLIC_PATHS = frozenset({"/healthz", "/readyz", "/"})
PUBLIC_PATH_PREFIX = "/assets/"


def build_auth_middleware(settings: WorkerSettings) -> Any:
    @web.middleware
    async def authenticate_request(request: web.Request, handler: Any) -> Any:
        if settings.token:
            _require_token(request, settings.token)
        else:
            _require_trusted_host(request, settings.url)
        return await handler(request)

    return authenticate_request


def _require_token(request: web.Request, token: str) -> None:
    # Check the matched route, not the raw path, so that no encoding of a path is mistaken for a public one.
    resource = request.match_info.route.resource
    if resource and (resource.canonical in PUBLIC_PATHS or f"{resource.canonical}/".startswith(PUBLIC_PATH_PREFIX)):
        return
    scheme, _, presented_token = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not hmac.compare_digest(
        presented_token.strip().encode(errors="replace"), token.encode()
    ):
        raise build_http_error(
            web.HTTPUnauthorized, "Send `Authorization: Bearer TOKEN`.", **{"WWW-Authenticate": "Bearer"}
        )


def _require_trusted_host(request: web.Request, url: str | None) -> None:
    """Prevent DNS rebinding: raise 403 unless `Host` is localhost, an IP address or the host of `url`."""
    host = _parse_hostname(f"//{request.headers.get('Host', 'localhost')}")
    if host and (
        host in ("localhost", _parse_hostname(url or "")) or host.endswith(".localhost") or _is_ip_address(host)
    ):
        return
    raise build_http_error(
        web.HTTPForbidden,
        "Without a token, this worker answers only as localhost, an IP address or `worker.url`: "
        "use one of those, or set LOWTIDE_WORKER_TOKEN.",
    )


def _parse_hostname(url: str) -> str | None:
    try:
        return urlsplit(url).hostname
    except ValueError:
        return None


def _is_ip_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
