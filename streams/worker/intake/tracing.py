"""Reads a W3C trace context from the Kafka header that OpenTelemetry producers set."""

import re
from collections.abc import Iterable
from typing import Any

# A later version may add fields after the flags. Version ff and ids of all zeros are invalid.
_TRACEPARENT = re.compile(rb"(?!ff)([0-9a-f]{2})(-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2})(-.*)?")


def add_traceparent(data: Any, headers: Iterable[tuple[str, bytes | None]]) -> Any:
    """Return `data` with the valid `traceparent` in `headers`, if `data` is a submit that has none."""
    if type(data) is dict and data.get("type") == "job.submitted" and data.get("traceparent") is None:
        for name, value in headers:
            match = _TRACEPARENT.fullmatch((value or b"").strip()) if name.lower() == "traceparent" else None
            if match and not (match[1] == b"00" and match[3]):
                return data | {"traceparent": f"00{match[2].decode()}"}
    return data
