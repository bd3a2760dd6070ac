"""All uses of aiokafka's private attributes. `test_library_internals.py` checks that they still exist."""

import asyncio
from typing import Any

from aiokafka import AIOKafkaProducer, TopicPartition
from aiokafka.producer import sender

# The retry delay in seconds after CONCURRENT_TRANSACTIONS, which back-to-back transactions often get. Default: 0.02.
sender.BACKOFF_OVERRIDE = 0.002


async def send_admin_request(admin: Any, request: Any) -> Any:
    """Send a protocol `request` for which `admin` has no public method, and return the response."""
    return await admin._send_request(request)


def get_broker_addresses(admin: Any) -> list[str]:
    """Return the advertised `HOST:PORT` of each broker in the cached cluster metadata of `admin`."""
    return [f"{broker.host}:{broker.port}" for broker in admin._client.cluster.brokers()]


async def lookup_coordinator(admin: Any, coordinator_type: int, key: str) -> None:
    """Find the coordinator of the group (type 0) or transactional id (type 1) `key`. Raises KafkaError."""
    await admin._client.coordinator_lookup(coordinator_type, key)


def add_partition_to_transaction(producer: Any, topic: str, partition: int) -> None:
    """Add `partition` of `topic` to the transaction of `producer`.

    Call it before the first send, so that one AddPartitionsToTxn request covers several partitions.
    """
    producer._txn_manager.maybe_add_partition_to_txn(TopicPartition(topic, partition))


async def wait_for_added_partitions(producer: Any) -> None:
    """Return once the coordinator has added the partitions of the transaction of `producer`. Raises KafkaError."""
    manager = producer._txn_manager
    while manager.partitions_to_add():
        await asyncio.sleep(0.001)
    if not manager.is_in_transaction():
        await manager.wait_for_transaction_end()  # holds the error


def set_fetch_limits(consumer: Any, min_bytes: int, max_wait_ms: int) -> None:
    """Change `fetch_min_bytes` and `fetch_max_wait_ms` of the started `consumer`, from its next fetch on."""
    consumer._fetcher._fetch_min_bytes, consumer._fetcher._fetch_max_wait_ms = min_bytes, max_wait_ms


async def force_close_client(client: Any, stop_task: asyncio.Task[None]) -> None:
    """Cancel `stop_task` and the background tasks of `client`, and close its connections.

    During a broker outage, the client would otherwise keep retrying, and deliver records after the caller's timeout.
    """
    tasks = [stop_task]
    for component in (getattr(client, name, None) for name in ("_sender", "_coordinator", "_fetcher")):
        for value in vars(component).values() if component else ():
            tasks += [task for task in (value if type(value) is set else [value]) if type(task) is asyncio.Task]
    while tasks := [task for task in tasks if task.cancel()]:
        await asyncio.wait(tasks, timeout=0.1)
    await (client.client if isinstance(client, AIOKafkaProducer) else client._client).close()
