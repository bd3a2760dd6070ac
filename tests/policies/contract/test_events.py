import jsonschema
import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from policies.contract.events import JobSubmitted
from policies.contract.parse import EVENT_TYPES, build_invalid_submit, parse_event
from policies.contract.schemas import build_decision_schema, build_event_schema
from policies.contract.values import format_time, parse_time
from policies.errors import InvalidEventError
from tests.policies.pool_driver import PoolDriver, build_event, build_job, build_node


@pytest.mark.parametrize(
    ("field", "raw_value", "expected"),
    [
        ("cpu", "500m", 0.5),
        ("cpu", "2", 2),
        ("memory", "32Gi", 32 * 2**30),
        ("memory", "500M", 500 * 10**6),
        ("memory", "1e7", 10**7),
        ("memory", "100Ki", 102_400),
        ("memory", "1E", 10**18),
        ("memory", 1e9, 10**9),
        ("memory", "4.1Gi", 4402341479),
        ("memory", "4402341478400m", 4402341479),
        ("runtime", "1h30m", 5400),
        ("runtime", "2d", 172800),
        ("runtime", "forever", "forever"),
        ("deadline", "1970-01-01T02:00:00+01:00", 3600),
        ("deadline", "1970-01-01t01:00:00.5z", 3600.5),
    ],
)
def test_quantities_durations_and_times_are_parsed(field, raw_value, expected):
    assert getattr(parse_event(build_job("a") | {field: raw_value}, 0), field) == expected


@pytest.mark.parametrize(
    ("event", "message"),
    [
        (build_job("a", memory="512m"), '"512Mi"'),
        (build_job("a", memory="1GB"), '`memory`: "1GB" is not a quantity'),
        (build_job("a", deadline="2027-01-05T08:00:00"), "no UTC offset"),
        (build_job("a", deadline=1_800_000_000_000), "not milliseconds"),
        (build_job("a", time="1800000000000"), "not milliseconds"),
        (build_job("a", time=1_800_000_000, deadline=3600), "not a duration"),
        (build_event("job.updated", "a", time=1_800_000_000, deadline=3600), "not a duration"),
        ({"type": "grid", "region": "DE", "price": 1, "time": 1_800_000_000, "start": 3600}, "not a duration"),
        (build_job("a", max_delay=1_800_000_000), "not a point in time"),
        (build_job("a", memory=32), '"32Gi"'),
        (build_job("a", gpu_memory=8192), '"8192Mi"'),
        (build_node("n", memory=512), '"512Gi"'),
        (build_node("n", reserved={"memory": 4}), "`reserved.memory`"),
        (build_job("a", payload="\x01" * 250_000), "1,500,002 bytes"),
        (build_job("a", regoins=["DE"]), "did you mean `regions`"),
        (build_job("a", regions=[]), "regions"),
        (build_job("a", cpu=-1), "cpu"),
        (build_job("a", cpu=True), "cpu"),
        (build_job("a", gpu=1.5), "whole devices"),
        (build_job("a", replicas=10**6), "replicas"),
        (build_job("a", runtime="forever", deadline=5), "service"),
        (build_job("a", actual={"runtime": 1}), "event files only"),
        (build_job("a", payload="x" * 300_000), "256 KiB"),
        (build_job("a\n"), "control characters"),
        (build_node("n", reserved={"cpus": 1}), "did you mean `cpu`"),
        ({"type": "job.submited", "job": "a"}, "did you mean `job.submitted`"),
        ({"type": "job.invalid", "job": "a", "cause": "x"}, "unknown event type"),
        ({"type": "job.submitted", "job": "a"}, "missing required field `cpu`"),
        ({"type": "metric", "node": "n", "cpu": 42}, "fraction"),
        ({"type": "grid", "region": "DE"}, "needs `carbon`"),
        ([1], "JSON object"),
    ],
)
def test_invalid_event_raises_with_its_cause(event, message):
    with pytest.raises(InvalidEventError) as error:
        parse_event(event, 0)
    assert message in str(error.value)


def test_payload_limit_counts_encoded_bytes():
    assert len(parse_event(build_job("a", payload=[7] * 110_000), 0).payload) == 110_000


def test_deeply_nested_payload_is_rejected():
    payload: list = []
    for _ in range(100):
        payload = [payload]
    with pytest.raises(InvalidEventError, match="nested"):
        parse_event(build_job("a", payload=payload), 0)


def test_invalid_submit_requires_a_valid_job_id():
    assert build_invalid_submit(build_job("a", pool="p", cpu="x"), 0, "invalid cpu").pool == "p"
    assert build_invalid_submit(build_job(7), 0, "invalid cpu") is None
    assert build_invalid_submit(build_event("job.finished", "a"), 0, "invalid cpu") is None


JSON_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=8)
    | st.sampled_from(["1e99", "9Ei", "."]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["cpu", "group", "x"]), inner),
    max_leaves=5,
)


@given(st.sampled_from(sorted(EVENT_TYPES)), st.data())
def test_arbitrary_field_value_parses_or_raises_invalid_event(name, data):
    for field in EVENT_TYPES[name].__struct_fields__:
        valid_fields = {
            "job": "a",
            "node": "n",
            "region": "r",
            "cpu": 1,
            "memory": "1Gi",
            "carbon": 1,
            "request_id": "r",
        }
        event = {key: value for key, value in valid_fields.items() if key in EVENT_TYPES[name].__struct_fields__}
        try:
            parsed = parse_event(event | {"type": name, field: data.draw(JSON_VALUES)}, 0)
        except InvalidEventError:
            continue
        assert isinstance(parsed, EVENT_TYPES[name])


@given(st.integers(0, 4 * 10**12))
def test_formatted_time_round_trips(milliseconds):
    assert parse_time(format_time(milliseconds / 1000)) == pytest.approx(milliseconds / 1000, abs=1e-4)


def test_parsed_event_round_trips_through_json():
    event = parse_event(build_job("a", cpu="250m", memory="1Gi", runtime="2h", selector={"a": "b"}), 5)
    assert msgspec.json.decode(msgspec.json.encode(event), type=JobSubmitted) == event


def test_schemas_accept_valid_records_and_reject_unknown_fields():
    events = [
        build_node("n", memory="1Gi"),
        build_job("a", runtime="2h"),
        build_job("b", 9),
        build_event("job.cancelled", "a"),
    ]
    for event in [*events, {"node": "n", "cpu": 0.4, "queue_depth": 7}, {"region": "DE", "price": -4.1}]:
        jsonschema.validate(event, build_event_schema())
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(build_job("a", regoins=["DE"]), build_event_schema())
    pool = PoolDriver(*events[:3])
    pool.send_events(events[3])
    pool.run_until(1)
    assert len(pool.decisions) == 4
    for decision in pool.decisions:
        jsonschema.validate(msgspec.json.decode(msgspec.json.encode(decision)), build_decision_schema())


def test_nulls_and_integral_floats_are_normalized():
    parsed_event = parse_event(build_job("a", replicas=2.0, queue=None, gpu=None, payload=1.0), 0)
    assert parsed_event == parse_event(build_job("a", replicas=2, payload=1.0), 0)
    assert type(parsed_event.payload) is float
    for fields, message in ({"replicas": 2.5}, "replicas"), ({"cpu": None}, "`cpu`"), ({"region": None}, "`regions`"):
        with pytest.raises(InvalidEventError, match=message):
            parse_event(build_job("a") | fields, 0)
