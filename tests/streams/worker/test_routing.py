"""Intake's decoding, validation and partitioning, without a broker."""

from collections import Counter
from typing import Any

import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from policies.contract.events import InvalidSubmit, Metric
from policies.contract.parse import parse_event
from policies.errors import InvalidEventError
from streams.formats.sample_records import unpack_samples
from streams.kafka.batches import RecordsByPartition
from streams.kafka.clients import MAX_RECORD_BYTES
from streams.kafka.serialization import StoredFormatError, pack_record, unpack_record
from streams.worker.intake.events import EventRouter, GridRouter, RoutedEvent
from streams.worker.intake.metrics import MetricRouter
from tests.streams.worker.conftest import RECORD_TIME, FakeKafkaRecord, create_worker_context

CONTEXT = create_worker_context()
TOPICS = CONTEXT.topics


def route_values(router: Any, topic: str, *values: bytes | None) -> RecordsByPartition:
    router = router(CONTEXT)
    router.route_records([FakeKafkaRecord(topic, value, offset) for offset, value in enumerate(values)])
    outgoing: RecordsByPartition = router.flush_records()
    return outgoing


def get_topic_values(outgoing: RecordsByPartition, topic: str) -> list[Any]:
    return [value for (record_topic, _), records in outgoing.items() if record_topic == topic for _, value in records]


def get_routed_events(outgoing: RecordsByPartition) -> list[Any]:
    return [
        event
        for value in get_topic_values(outgoing, TOPICS.events)
        for event, _ in unpack_record(value, list[RoutedEvent])
    ]


def get_rejections(outgoing: RecordsByPartition) -> list[Any]:
    return list(map(orjson.loads, get_topic_values(outgoing, TOPICS.rejected)))


def count_samples(outgoing: RecordsByPartition) -> Counter[tuple[str, str, float, float]]:
    blocks = [block for value in get_topic_values(outgoing, TOPICS.samples) for block in unpack_samples(value).blocks]
    columns = [column for block in blocks for column in block.iterate_columns()]
    return Counter((metric, *row) for metric, *column in columns for row in zip(*column, strict=True))


def encode_job(name: str, **fields: Any) -> bytes:
    return orjson.dumps({"type": "job.submitted", "job": name, "cpu": 1} | fields)


@pytest.mark.parametrize(
    "records",
    [
        [encode_job("a"), encode_job("b")],
        [b"[%b,%b]" % (encode_job("a"), encode_job("b"))],
        [b"%b\r\n\r\n%b\r\n" % (encode_job("a"), encode_job("b"))],
        [b"\xef\xbb\xbf" + encode_job("a").replace(b",", b",\n  "), encode_job("b")],
    ],
)
def test_a_record_is_an_object_an_array_or_lines(records: list[bytes]) -> None:
    routed = get_routed_events(route_values(EventRouter, TOPICS.jobs, *records))
    assert [(event.job, event.time) for event in routed] == [("a", RECORD_TIME), ("b", RECORD_TIME)]


@pytest.mark.parametrize(
    "fields",
    [
        "",
        ',"time":1700000000.5',
        ',"time":null',
        ',"time":"2027-01-05T08:00:00Z"',
        ',"memory":"2Gi","runtime":"1h"',
        ',"memory":8',
        ',"deadline":3600',
        ',"replicas":2.0',
        ',"cpu":-1',
        ',"colour":"red"',
        ',"payload":{"large":100000000000000000000000,"text":"\\u00e9"}',
        ',"payload":"\\ud800"',
    ],
)
def test_a_submit_is_read_the_same_alone_and_in_an_array(fields: str) -> None:
    submit = b'{"type":"job.submitted","job":"a","cpu":1%b}' % fields.encode()
    alone, in_array = (route_values(EventRouter, TOPICS.jobs, value) for value in (submit, b"[%b]" % submit))
    assert get_routed_events(alone) == get_routed_events(in_array)
    assert len(get_rejections(alone)) == len(get_rejections(in_array))


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (None, "empty"),
        (b'{"type":', "not valid JSON"),
        (b"\xff\xfe", "not valid JSON"),
        (b"17", "must be a JSON object"),
        (b"[" * 100_000, "not valid JSON"),
        (b" " * (8 * 2**20 + 1), "above 8 MiB"),
        (b"[" + b"1," * 100_000 + b"1]", "more than 100,000"),
        (b'{"type":"node.down","node":"n"}', "belongs on the topic lowtide.nodes"),
        (b'{"type":"job.invalid","job":"a","cause":"forged"}', "unknown event type"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_record_is_rejected_and_adjacent_records_are_routed(value: bytes | None, reason: str) -> None:
    outgoing = route_values(EventRouter, TOPICS.jobs, encode_job("a"), value, encode_job("b"))
    (rejection,) = get_rejections(outgoing)
    assert reason in rejection["reason"]
    assert (rejection["topic"], rejection["partition"], rejection["offset"]) == (TOPICS.jobs, 0, 1)
    assert [event.job for event in get_routed_events(outgoing)] == ["a", "b"]
    assert len(get_topic_values(outgoing, TOPICS.rejected)[0]) < MAX_RECORD_BYTES


def test_invalid_line_does_not_reject_other_lines() -> None:
    outgoing = route_values(
        EventRouter,
        TOPICS.jobs,
        b"\n".join([encode_job("a"), b"{oops", encode_job("b", region=["DE"]), encode_job("c")]),
    )
    malformed, misspelt = get_rejections(outgoing)
    assert (malformed["index"], malformed["original"]) == (1, "{oops")
    assert "did you mean `regions`" in misspelt["reason"]
    assert [type(event) is InvalidSubmit for event in get_routed_events(outgoing)] == [False, True, False]


def test_many_large_events_are_split_below_the_record_limit() -> None:
    outgoing = route_values(
        EventRouter, TOPICS.jobs, *(encode_job(f"j{index}", payload="x" * 200_000) for index in range(12))
    )
    assert [event.job for event in get_routed_events(outgoing)] == [f"j{index}" for index in range(12)]
    assert max(map(len, get_topic_values(outgoing, TOPICS.events))) < MAX_RECORD_BYTES


def test_a_price_does_not_replace_the_carbon_of_its_interval() -> None:
    slot = {"region": "DE", "start": RECORD_TIME}
    records = (orjson.dumps(slot | value) for value in ({"carbon": 1}, {"price": 2}, {"carbon": 3}))
    first, price, second = (key for key, _ in route_values(GridRouter, TOPICS.grid, *records)[TOPICS.grid_values, 0])
    assert first == second != price


def test_newer_format_version_raises_an_error() -> None:
    with pytest.raises(StoredFormatError, match="upgrade"):
        unpack_record(b"\x02" + pack_record([])[1:], list)


EDGE_CASE_VALUES = st.sampled_from([None, True, -1, 1.5, 10**18, 1e308, "", "0.5", "a\n", [], {}, "x" * 600])
TIMES = [
    RECORD_TIME + 0.5,
    7,
    "2027-01-05T08:00:00Z",
    "2027-01-05T09:00:00.25+01:00",
    "2027-01-05T08:00:00",
    "1800000001",
]
FIELDS = {
    "cpu": st.floats(0, 1),
    "gpu": st.integers(0, 1),
    "watts": st.floats(-1e6, 1e6),
    'odd "name"': st.integers(0, 9),
    "value_0": st.integers(0, 9),
    "time": st.sampled_from([*TIMES, "1969-01-01T00:00:00Z", "3001-01-01T00:00:00Z"]),
    "type": st.sampled_from(["metric", "grid"]),
    "pool": st.just("p"),
}
SAMPLE = st.fixed_dictionaries({"node": st.sampled_from(["a", "b", "é"])}, optional=FIELDS)
MUTATED_SAMPLE = st.builds(
    lambda sample, field, value: sample | {field: value}, SAMPLE, st.sampled_from(["node", *FIELDS]), EDGE_CASE_VALUES
)


@settings(max_examples=150)
@given(
    st.lists(
        st.tuples(st.sampled_from("OAL"), st.lists(SAMPLE | MUTATED_SAMPLE, min_size=1, max_size=3)),
        min_size=1,
        max_size=6,
    )
)
def test_fast_path_accepts_the_same_samples_as_the_contract(groups: list[tuple[str, list[Any]]]) -> None:
    records, expected, rejected_count = [], Counter[tuple[str, str, float, float]](), 0
    for layout, group in groups:
        lines = list(map(orjson.dumps, group))
        records += {"O": lines, "A": [orjson.dumps(group)], "L": [b"\n".join(lines)]}[layout]
        for data in group:
            try:
                event = parse_event(data, RECORD_TIME, "metric")
            except InvalidEventError:
                event = None
            if isinstance(event, Metric):
                expected.update((metric, event.node, event.time, value) for metric, value in event.values.items())
            else:
                rejected_count += 1
    outgoing = route_values(MetricRouter, TOPICS.metrics, *records)
    assert (count_samples(outgoing), len(get_rejections(outgoing))) == (expected, rejected_count)


@given(st.lists(st.binary(max_size=40) | st.text('{}[]",:\\ nodecpu01.e-', max_size=40).map(str.encode), min_size=1))
def test_arbitrary_bytes_are_routed_or_rejected_without_an_internal_error(records: list[bytes]) -> None:
    for router, topic in ((EventRouter, TOPICS.jobs), (GridRouter, TOPICS.grid), (MetricRouter, TOPICS.metrics)):
        assert not any(
            "unreadable" in rejection["reason"] for rejection in get_rejections(route_values(router, topic, *records))
        )


def test_samples_go_to_their_nodes_shard() -> None:
    rows = [{"node": f"{index:0400}", "cpu": 0.5} for index in range(8_000)]
    outgoing = route_values(MetricRouter, TOPICS.metrics, orjson.dumps(rows))
    assert count_samples(outgoing).total() == 8_000
    for (_, shard), records in outgoing.items():
        for _, value in records:
            assert len(value or b"") <= MAX_RECORD_BYTES
            assert {CONTEXT.get_shard(node) for block in unpack_samples(value).blocks for node in block.nodes} == {
                shard
            }
