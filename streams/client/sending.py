"""Runs a Kafka session from synchronous code, and translates its errors to BrokerError."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, contextmanager
from typing import TypeVar

from aiokafka.errors import KafkaError

from streams.client.queries import KafkaSession
from streams.kafka.clients import BrokerError
from streams.settings.kafka import KafkaSettings

T = TypeVar("T")


@contextmanager
def translate_kafka_errors() -> Iterator[None]:
    try:
        yield
    except (KafkaError, TimeoutError) as error:
        raise BrokerError(
            f"Kafka did not acknowledge every event ({type(error).__name__}). Sending the same ids again is safe."
        ) from None


def run_session(kafka: KafkaSettings, action: Callable[[KafkaSession], Awaitable[T]]) -> T:
    """Open a session with the `kafka` settings, run `action` on it, disconnect, and return the result of `action`."""

    async def run_action() -> T:
        async with AsyncExitStack() as connections:
            return await action(KafkaSession(kafka, connections))

    with translate_kafka_errors():
        return asyncio.run(run_action())
