"""Events wrapped as CloudEvents 1.0, in the Kafka binding's binary or structured mode."""

import base64
from collections.abc import Iterable
from typing import Any

import orjson

from policies.contract.parse import EVENT_TYPES
from policies.errors import InvalidEventError

REQUIRED_ATTRIBUTES = ("specversion", "id", "source", "type")


def unwrap_cloudevents(
    headers: Iterable[tuple[str, bytes | None]] | None, value: bytes | None
) -> list[dict[str, Any]] | None:
    """Return the events in a Kafka record's `value`, or None if `headers` do not identify a CloudEvent."""
    header_values = {key.lower(): (text or b"").decode(errors="replace") for key, text in headers or ()}
    content_type = header_values.get("content-type", "").lower()
    if content_type.startswith("application/cloudevents"):
        body = _parse_json(value or b"")
        return [parse_envelope(envelope) for envelope in (body if type(body) is list else [body])]
    if any(f"ce_{name}" not in header_values for name in REQUIRED_ATTRIBUTES):
        return None
    attributes = {key.removeprefix("ce_"): text for key, text in header_values.items() if key.startswith("ce_")}
    return [parse_envelope(attributes | {"data": _parse_json(value) if value else None, "data_base64": None})]


def parse_envelope(envelope: Any) -> dict[str, Any]:
    """Return the event in `envelope["data"]`.

    Missing fields default to the attributes `type`, `time`, `subject` and `traceparent`.
    """
    if type(envelope) is not dict:
        raise InvalidEventError("a structured CloudEvent must be a JSON object")
    for name in REQUIRED_ATTRIBUTES:
        if type(envelope.get(name)) is not str or not envelope[name]:
            raise InvalidEventError(f"a CloudEvent requires the string attribute `{name}`")
    if envelope["specversion"] != "1.0":
        raise InvalidEventError('only CloudEvents with `specversion` "1.0" are supported')
    data = _read_data(envelope)
    event_type = _find_event_type(envelope["type"])
    if event_type and data.get("type", event_type) != event_type:
        raise InvalidEventError(f"the CloudEvent's type means `{event_type}`, but its data has another `type`")
    defaults = {"type": event_type or envelope["type"], "time": envelope.get("time")}
    family = str(data.get("type", event_type)).partition(".")[0]
    if family in ("job", "node"):
        defaults[family] = envelope.get("subject")
    if data.get("type", event_type) == "job.submitted":
        defaults["traceparent"] = envelope.get("traceparent")
    return {name: value for name, value in defaults.items() if value is not None} | data


def _find_event_type(name: str) -> str | None:
    """Return the event type that equals `name` or is its suffix, as in `com.example.job.submitted`, or None."""
    return next(
        (event_type for event_type in EVENT_TYPES if name == event_type or name.endswith(f".{event_type}")), None
    )


def _read_data(envelope: dict[str, Any]) -> dict[str, Any]:
    data = envelope.get("data")
    if (encoded := envelope.get("data_base64")) is not None:
        try:
            data = _parse_json(base64.b64decode(encoded, validate=True))
        except (ValueError, TypeError):
            raise InvalidEventError("the CloudEvent's `data_base64` is not base64") from None
    elif type(data) is str:
        data = _parse_json(data)
    if data is not None and type(data) is not dict:
        raise InvalidEventError("a CloudEvent's data must be one JSON object")
    return data or {}


def _parse_json(text: bytes | str) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise InvalidEventError(f"the CloudEvent has invalid JSON at character {error.pos}") from None
