"""Detects intake lag on any worker, so that unread heartbeats are not mistaken for node failures."""

import asyncio
from typing import NoReturn

from aiokafka import TopicPartition

from streams.kafka.batches import KAFKA_TIMEOUT_SECONDS
from streams.kafka.clients import create_consumer, open_kafka_client
from streams.worker.context import WorkerContext
from streams.worker.intake.reader import COMMIT_INTERVAL_SECONDS

UNREAD_EVENTS_MODE = "events-unread"  # names both the component and the mode, so a failed check counts as lag


async def monitor_intake_lag(context: WorkerContext) -> NoReturn:
    """Enter UNREAD_EVENTS_MODE while node or job records stay unconsumed for longer than one check interval.

    Two intervals are shorter than `scheduling.silent_after`, so a stall is detected before any heartbeat timeout.
    """
    kafka, topics = context.settings.kafka, context.topics
    async with open_kafka_client(
        create_consumer(kafka, group_id=f"{topics.instance_prefix}jobs-intake"), kafka
    ) as consumer:
        while True:
            names = topics.nodes, topics.jobs
            partitions = [
                TopicPartition(name, index) for name in names for index in range(context.partition_counts[name])
            ]
            end_offsets = await asyncio.wait_for(consumer.end_offsets(partitions), KAFKA_TIMEOUT_SECONDS)
            interval_seconds = max(context.settings.scheduling.silent_after / 3, 3 * COMMIT_INTERVAL_SECONDS)
            await asyncio.sleep(interval_seconds)
            async with asyncio.timeout(KAFKA_TIMEOUT_SECONDS):
                lagging = [
                    partition
                    for partition in partitions
                    if (await consumer.committed(partition) or 0) < end_offsets[partition]
                ]
            if lagging:
                cause = f"Lag on {lagging[0].topic} exceeds {interval_seconds:.0f} s. Heartbeat timeouts are paused."
                context.modes.enter_mode(UNREAD_EVENTS_MODE, cause)
            else:
                context.modes.leave_mode(UNREAD_EVENTS_MODE)
