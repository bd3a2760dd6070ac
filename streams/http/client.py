"""The HTTP client of the commands and the Python API."""

import json
import os
import time
import urllib.request
from collections.abc import Iterator, Mapping
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote, urlencode

from policies.errors import LowtideError

DEFAULT_URL = "http://127.0.0.1:6066"
TIMEOUT_SECONDS = 20.0
MAX_TARGET_BYTES = 8_000  # the server reads a request line of 8,190 bytes at most
MAX_PAGE_SIZE = 1_000


class NotFoundError(LowtideError):
    """The worker responded with 404."""


def get_json(url: str, path: str, **query: str) -> Any:
    return request_json(url, path, query)


def request_json(
    url: str, path: str, query: Mapping[str, str], token: str | None = None, timeout_seconds: float = TIMEOUT_SECONDS
) -> Any:
    """Return the JSON response to GET `path`. A 503 from a recovering worker is retried for `timeout_seconds`."""
    base_url = (url if "://" in url else f"http://{url}").rstrip("/")
    if not base_url.startswith(("http://", "https://")) or "@" in base_url:
        raise LowtideError("--url must be http://HOST:PORT or https://HOST:PORT. A token goes in LOWTIDE_WORKER_TOKEN.")
    target = f"{path}?{urlencode({name: value for name, value in query.items() if value}, errors='replace')}"
    if len(target) > MAX_TARGET_BYTES:
        raise LowtideError(
            f"The request is longer than the {MAX_TARGET_BYTES:,} bytes that a worker reads: shorten it."
        )
    deadline = time.monotonic() + timeout_seconds
    while True:
        try:
            request = urllib.request.Request(base_url + target)
            if token := token or os.environ.get("LOWTIDE_WORKER_TOKEN"):
                request.add_unredirected_header("Authorization", f"Bearer {token.strip()}")
            with urllib.request.urlopen(request, timeout=timeout_seconds) as response:
                return json.load(response)
        except HTTPError as error:
            with error:
                if error.code != 503 or time.monotonic() > deadline:
                    raise _translate_http_error(base_url, error, query.get("pool")) from None
            time.sleep(0.5)
        except (OSError, ValueError, HTTPException):
            raise LowtideError(
                f"No Lowtide worker answers at {base_url}: check --url, or run `lowtide serve`."
            ) from None


def quote_path_segment(name: str) -> str:
    return quote(name, safe="", errors="replace")


def iter_paginated_items(
    url: str, field: str, limit: int | None, query: Mapping[str, str], token: str | None = None
) -> Iterator[Any]:
    """Yield up to `limit` items of the paginated list `/{field}`."""
    after, remaining_count = "", limit or float("inf")
    while after is not None and remaining_count > 0:
        page_size = str(min(remaining_count, MAX_PAGE_SIZE))
        page = request_json(url, f"/{field}", {**query, "after": after, "limit": page_size}, token)
        yield from page[field]
        after, remaining_count = page["next"], remaining_count - len(page[field])


def request_job(url: str, pool: str, job: str, token: str | None = None) -> Any:
    return request_json(url, f"/jobs/{quote_path_segment(job)}", {"pool": pool}, token)


def request_preview(url: str, job: Mapping[str, Any], token: str | None = None) -> Any:
    """Return the preview of `job`. Its payload is omitted: it does not affect scheduling, and URLs may be logged."""
    encoded_job = json.dumps({name: value for name, value in job.items() if name != "payload"}, separators=(",", ":"))
    return request_json(url, "/preview", {"job": encoded_job, "pool": job.get("pool") or "default"}, token)


def _translate_http_error(base_url: str, error: HTTPError, pool: str | None) -> LowtideError:
    if error.code == 401:
        return LowtideError(f"The worker at {base_url} needs its token: set LOWTIDE_WORKER_TOKEN.")
    try:
        message = json.load(error)["error"]
    except (ValueError, KeyError, TypeError):
        return LowtideError(f"{base_url} responded with {error.code}, and is not a Lowtide worker: check --url.")
    if message == "No such pool.":
        message = f"No node or job has named the pool {pool!r}: check --pool."
    return NotFoundError(message) if error.code == 404 else LowtideError(message)
