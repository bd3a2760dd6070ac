"""Tests intake's correction of producer clock skew."""

import time

import orjson
import pytest

from streams.kafka.batches import read_range
from streams.kafka.clients import create_consumer, create_producer, open_kafka_client
from streams.kafka.serialization import unpack_record
from streams.worker.context import WorkerContext
from streams.worker.intake.events import EventRouter, RoutedEvent
from tests.streams.worker.conftest import FakeKafkaRecord
from tests.streams.worker.test_intake import run_intake, submit_jobs, wait_for_committed_offset
from tests.streams.worker.test_routing import CONTEXT, TOPICS, get_routed_events

DRAIN = {"type": "node.drain", "node": "n"}


def route_event(router: EventRouter, topic: str, event: dict, timestamp: float) -> float:
    """Route `event` through `router` as a record on `topic` with `timestamp`, and return the routed event's time."""
    router.route_records([FakeKafkaRecord(topic, orjson.dumps(event), timestamp=int(timestamp * 1000))])
    return get_routed_events(router.flush_records())[0].time


def create_caught_up_router(now: float) -> EventRouter:
    router = EventRouter(CONTEXT)
    for topic in (TOPICS.nodes, TOPICS.jobs):
        router.event_times.mark_caught_up(topic, 0, now)
    return router


def test_log_order_takes_precedence_over_producer_clocks() -> None:
    router, now = EventRouter(CONTEXT), int(time.time())
    drain_time = route_event(router, TOPICS.nodes, DRAIN, now - 100)
    resume_time = route_event(router, TOPICS.nodes, DRAIN | {"type": "node.resume"}, now - 400)
    assert resume_time == drain_time == now - 100


@pytest.mark.parametrize("skew_seconds", [-86_400, -300, 300])
def test_a_skewed_producer_gets_the_arrival_time(skew_seconds: int) -> None:
    now = time.time()
    routed_time = route_event(
        create_caught_up_router(now), TOPICS.nodes, DRAIN | {"time": now + skew_seconds}, now + skew_seconds
    )
    assert now <= routed_time <= time.time()


def test_scheduled_events_and_attempt_reports_keep_their_times() -> None:
    router = create_caught_up_router(now := int(time.time()))
    assert route_event(router, TOPICS.nodes, DRAIN | {"time": now + 21_600}, now) == now + 21_600
    assert route_event(router, TOPICS.jobs, {"type": "job.finished", "job": "a"}, now - 300) == now - 300


@pytest.mark.slow
async def test_a_backlog_keeps_its_times_and_a_slow_producer_is_corrected(context: WorkerContext) -> None:
    kafka, topics, start_time = context.settings.kafka, context.topics, int(time.time())

    async def send_submit(job_id: str, timestamp: int) -> None:
        value = orjson.dumps({"type": "job.submitted", "job": job_id, "cpu": 1})
        await producer.send_and_wait(topics.jobs, value, partition=0, timestamp_ms=timestamp * 1000)

    async with open_kafka_client(create_producer(kafka), kafka) as producer:
        await send_submit("backlog", start_time - 600)
        async with run_intake(context):
            await wait_for_committed_offset(context, at_least=1)
            await submit_jobs(context, producer, "marker")
            await wait_for_committed_offset(context, at_least=2)
            await send_submit("slow", start_time - 300)
            await wait_for_committed_offset(context, at_least=3)
    async with open_kafka_client(create_consumer(kafka, fetch_max_wait_ms=20), kafka) as consumer:
        fetches = read_range(consumer, topics.events, context.get_shard("default"))
        values = [record.value async for records in fetches for record in records]
    times = {event.job: event.time for value in values for event, _ in unpack_record(value, list[RoutedEvent])}
    assert times["backlog"] == start_time - 600
    assert times["slow"] > times["marker"] >= start_time
