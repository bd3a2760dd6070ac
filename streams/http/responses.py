"""JSON responses, error responses and pagination."""

import heapq
from collections.abc import Mapping
from typing import TypeVar

import msgspec
from aiohttp import web

from streams.http.shapes.common import ErrorResponse

T = TypeVar("T")
DEFAULT_PAGE_SIZE = 100
MAX_PAGE_SIZE = 1_000


def build_json_response(body: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json")


def build_http_error(error_type: type[web.HTTPException], message: str, **headers: str) -> web.HTTPException:
    return error_type(
        text=msgspec.json.encode(ErrorResponse(message)).decode(), content_type="application/json", headers=headers
    )


def build_bad_request_error(message: str) -> web.HTTPException:
    return build_http_error(web.HTTPBadRequest, message)


def build_not_found_error(resource: str) -> web.HTTPException:
    return build_http_error(web.HTTPNotFound, f"No such {resource}.")


def build_recovering_error() -> web.HTTPException:
    message = "Still recovering: try again in a moment."
    return build_http_error(web.HTTPServiceUnavailable, message, **{"Retry-After": "1"})


def get_page_size(request: web.Request) -> int:
    limit = request.query.get("limit", str(DEFAULT_PAGE_SIZE))
    if not (limit.isdecimal() and len(limit) < 9 and 0 < int(limit) <= MAX_PAGE_SIZE):
        raise build_bad_request_error(f"`limit` must be a number from 1 to {MAX_PAGE_SIZE}.")
    return int(limit)


def select_page(request: web.Request, items: Mapping[str, T]) -> tuple[list[T], str | None]:
    """Return the `items` that the request's `after` and `limit` select, by key, and the next page's cursor or None."""
    limit, after = get_page_size(request), request.query.get("after", "")
    keys = heapq.nsmallest(limit + 1, (key for key in items if key > after))
    return [items[key] for key in keys[:limit]], keys[limit - 1] if len(keys) > limit else None
