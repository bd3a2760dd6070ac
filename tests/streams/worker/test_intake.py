"""Intake on a real broker. Each test covers a failure in which library defaults would lose or duplicate input."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import orjson
import pytest
from aiokafka import TopicPartition
from aiokafka.admin import RecordsToDelete

from policies.settings.policy import SchedulingSettings
from streams.kafka.batches import read_range, send_records
from streams.kafka.clients import create_admin_client, create_consumer, create_producer, open_kafka_client
from streams.kafka.serialization import unpack_record
from streams.kafka.topics import Topics
from streams.runtime.supervision import supervise_component
from streams.settings.kafka import KafkaSettings
from streams.worker.context import WorkerContext
from streams.worker.intake.backlog import UNREAD_EVENTS_MODE, monitor_intake_lag
from streams.worker.intake.events import EventRouter, RoutedEvent
from streams.worker.intake.reader import IntakeConsumer
from tests.live import limit_record_size
from tests.streams.worker.conftest import create_worker_context, wait_for_condition


@asynccontextmanager
async def run_intake(context: WorkerContext, router_type: Any = EventRouter) -> AsyncIterator[None]:
    intake = IntakeConsumer(context, "jobs", [context.topics.jobs], lambda: router_type(context), is_high_priority=True)
    task = asyncio.create_task(supervise_component(intake.component, intake.run, context.modes))
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])


async def submit_jobs(context: WorkerContext, producer: Any, *jobs: str) -> None:
    records = [(None, orjson.dumps({"type": "job.submitted", "job": job, "cpu": 1})) for job in jobs]
    await send_records(producer, context.topics.jobs, 0, records)


async def wait_for_committed_offset(context: WorkerContext, at_least: int = 0) -> int:
    kafka = context.settings.kafka
    async with open_kafka_client(
        create_consumer(kafka, group_id=f"{context.topics.instance_prefix}jobs-intake"), kafka
    ) as consumer:
        while (offset := await consumer.committed(TopicPartition(context.topics.jobs, 0)) or 0) < at_least:
            await asyncio.sleep(0.05)
        return offset


async def read_routed_jobs(context: WorkerContext) -> list[str]:
    kafka = context.settings.kafka
    async with open_kafka_client(create_consumer(kafka, fetch_max_wait_ms=20), kafka) as consumer:
        fetches = read_range(consumer, context.topics.events, context.get_shard("default"))
        values = [record.value async for records in fetches for record in records]
    return [event.job for value in values for event, _ in unpack_record(value, list[RoutedEvent])]  # type: ignore[union-attr]


@pytest.mark.parametrize("fault", [RuntimeError, asyncio.CancelledError])
async def test_an_exception_skips_no_event(context: WorkerContext, fault: type[BaseException]) -> None:
    faults = [fault()]

    class FailingRouter(EventRouter):
        def flush_records(self) -> Any:
            if faults:
                raise faults.pop()
            return super().flush_records()

    async with open_kafka_client(create_producer(context.settings.kafka), context.settings.kafka) as producer:
        await submit_jobs(context, producer, "a", "b")
    async with run_intake(context, FailingRouter):
        await wait_for_committed_offset(context, at_least=2)
    assert await read_routed_jobs(context) == ["a", "b"]


async def test_jobs_that_expired_unread_are_reported(context: WorkerContext) -> None:
    kafka, partition = context.settings.kafka, TopicPartition(context.topics.jobs, 0)
    consumer = create_consumer(kafka, group_id=f"{context.topics.instance_prefix}jobs-intake")
    async with (
        open_kafka_client(create_producer(kafka), kafka) as producer,
        open_kafka_client(create_admin_client(kafka), kafka) as admin,
    ):
        await submit_jobs(context, producer, *"abcdef")
        await admin.delete_records({partition: RecordsToDelete(5)})
    async with open_kafka_client(consumer, kafka):
        consumer.assign([partition])
        await consumer.commit({partition: 1})
    async with run_intake(context):
        await wait_for_condition(lambda: "jobs-expired" in context.modes.causes)


async def test_failed_send_commits_no_offset(context: WorkerContext) -> None:
    kafka = context.settings.kafka
    limit_record_size(kafka.broker, context.topics.events, 50)
    async with open_kafka_client(create_producer(kafka), kafka) as producer, run_intake(context):
        await submit_jobs(context, producer, "a")
        await wait_for_condition(lambda: "jobs-intake" in context.modes.causes)
        assert await wait_for_committed_offset(context) == 0
        limit_record_size(kafka.broker, context.topics.events, 2**20)
        await wait_for_committed_offset(context, at_least=1)
    assert await read_routed_jobs(context) == ["a"]


@pytest.mark.slow
async def test_stalled_intake_is_detected_by_any_worker(kafka: KafkaSettings, topics: Topics) -> None:
    context = create_worker_context(kafka, scheduling=SchedulingSettings(silent_after=1))
    async with open_kafka_client(create_producer(kafka), kafka) as producer:
        await submit_jobs(context, producer, "a")
    monitor_task = asyncio.create_task(monitor_intake_lag(context))
    await wait_for_condition(lambda: UNREAD_EVENTS_MODE in context.modes.causes)
    async with run_intake(create_worker_context(kafka)):
        await wait_for_condition(lambda: UNREAD_EVENTS_MODE not in context.modes.causes)
    monitor_task.cancel()
    await asyncio.wait([monitor_task])


async def test_offsets_advance_past_transaction_markers_and_aborted_jobs_are_skipped(context: WorkerContext) -> None:
    kafka = context.settings.kafka
    async with open_kafka_client(create_producer(kafka, transactional_id=kafka.prefix), kafka) as producer:
        for index in range(9):
            await producer.begin_transaction()
            await submit_jobs(context, producer, str(index))
            await (producer.abort_transaction() if index % 2 else producer.commit_transaction())
    async with run_intake(context):
        assert await wait_for_committed_offset(context, at_least=18) == 18
    assert await read_routed_jobs(context) == ["0", "2", "4", "6", "8"]
