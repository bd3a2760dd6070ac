import base64
from contextlib import suppress
from typing import Any

import orjson
import pytest
from hypothesis import given

from policies.contract.parse import parse_event
from policies.errors import InvalidEventError
from streams.connectors.cloudevents import parse_envelope, unwrap_cloudevents
from tests.streams.connectors.fuzzing import mutate_bytes, mutate_json

ATTRIBUTES = {"specversion": "1.0", "id": "7", "source": "/ci", "type": "com.example.job.submitted"}
DATA = {"job": "a", "cpu": 2}
EVENT = {"type": "job.submitted"} | DATA
STRUCTURED_HEADERS = [("Content-Type", b"Application/CloudEvents+JSON; charset=UTF-8")]


def build_binary_headers(**attributes: str) -> list[tuple[str, bytes]]:
    return [(f"ce_{name}", value.encode()) for name, value in (ATTRIBUTES | attributes).items()]


def test_all_content_modes_decode_to_the_same_event() -> None:
    encoded = base64.b64encode(orjson.dumps(DATA)).decode()
    assert unwrap_cloudevents(build_binary_headers(), orjson.dumps(DATA)) == [EVENT]
    assert unwrap_cloudevents(STRUCTURED_HEADERS, orjson.dumps(ATTRIBUTES | {"data": DATA})) == [EVENT]
    assert (
        unwrap_cloudevents(STRUCTURED_HEADERS, orjson.dumps([ATTRIBUTES | {"data_base64": encoded}] * 2)) == [EVENT] * 2
    )


def test_subject_supplies_job_id_when_data_is_absent() -> None:
    headers = build_binary_headers(type="job.cancelled", subject="a", time="2027-01-05T08:00:00Z")
    assert unwrap_cloudevents(headers, None) == [{"type": "job.cancelled", "job": "a", "time": "2027-01-05T08:00:00Z"}]


def test_type_in_data_overrides_unknown_cloudevent_type() -> None:
    assert parse_envelope(ATTRIBUTES | {"type": "com.example.build", "data": EVENT}) == EVENT


def test_record_without_cloudevent_headers_is_not_unwrapped() -> None:
    assert unwrap_cloudevents(build_binary_headers()[1:], b"{}") is None
    assert unwrap_cloudevents([("content-type", b"application/json"), ("trace", None)], b"{}") is None


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"specversion": "0.3"}, "1.0"),
        ({"id": None}, "`id`"),
        ({"data": [DATA]}, "one JSON object"),
        ({"data_base64": "?"}, "base64"),
        ({"data": DATA | {"type": "job.cancelled"}}, "another `type`"),
    ],
)
def test_invalid_envelope_is_rejected_with_cause(change: dict[str, Any], cause: str) -> None:
    with pytest.raises(InvalidEventError, match=cause):
        parse_envelope(ATTRIBUTES | change)


SEEDS = [
    orjson.dumps(ATTRIBUTES | fields)
    for fields in ({"data": EVENT, "subject": "a"}, {"data_base64": "e30=", "time": ""})
]


@given(mutate_bytes(SEEDS) | mutate_json(SEEDS))
def test_mutated_envelope_is_parsed_or_rejected(value: bytes) -> None:
    for headers in (STRUCTURED_HEADERS, build_binary_headers()):
        with suppress(InvalidEventError):
            assert all(parse_event(event, 1.0).pool for event in unwrap_cloudevents(headers, value) or ())
