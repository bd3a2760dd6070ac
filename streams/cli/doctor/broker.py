"""Checks broker connectivity, encryption, coordinators and clock skew."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from aiokafka.client import CoordinationType
from aiokafka.errors import CoordinatorNotAvailableError, KafkaError

from policies.contract.values import MINUTE, format_duration
from streams.cli.doctor.findings import DoctorFinding
from streams.kafka.aiokafka_internals import get_broker_addresses, lookup_coordinator
from streams.kafka.clients import create_producer, diagnose_connection, open_kafka_client
from streams.kafka.topics import Topics
from streams.runtime.addresses import is_loopback
from streams.settings.kafka import KafkaSettings

COORDINATOR_TIMEOUT_SECONDS = 15
MAX_SKEW_SECONDS = 2.0


async def check_advertised_addresses(admin: Any, kafka: KafkaSettings) -> list[DoctorFinding]:
    """Return a finding for each advertised broker address that is unreachable with the `kafka` settings."""
    addresses = get_broker_addresses(admin)
    problems = await asyncio.gather(*(diagnose_connection(kafka, address) for address in addresses))
    return [
        DoctorFinding(
            "problem",
            f"A broker advertises {address}, which cannot be used from here.",
            "Start that broker, make it reachable, or correct its `advertised.listeners`.",
        )
        for address, problem in zip(addresses, problems, strict=True)
        if problem
    ]


def is_local(kafka: KafkaSettings) -> bool:
    return all(is_loopback(server.rpartition(":")[0].strip("[]")) for server in kafka.servers)


def check_encryption(kafka: KafkaSettings) -> Iterator[DoctorFinding]:
    if not is_local(kafka) and not kafka.security_protocol.endswith("SSL"):
        password = " and the password" * bool(kafka.sasl and kafka.sasl.mechanism == "PLAIN")
        yield DoctorFinding("warning", f"Payloads{password} cross the network unencrypted.", "Use a listener with TLS.")


async def check_coordinators(admin: Any, kafka: KafkaSettings) -> list[DoctorFinding]:
    """Return a finding for each missing group or transaction coordinator. Kafka's defaults need three brokers."""
    prefix = Topics(kafka).instance_prefix
    coordinators = (
        (CoordinationType.GROUP, f"{prefix}workers", "groups", "offsets.topic"),
        (CoordinationType.TRANSACTION, f"{prefix}shard-0", "transactions", "transaction.state.log"),
    )
    return [
        DoctorFinding(
            "problem",
            f"Kafka has no coordinator for {purpose}, so no worker can start.",
            f"Start the missing brokers, or set their `{key}.replication.factor` to no more than their number.",
        )
        for kind, name, purpose, key in coordinators
        if await _lacks_coordinator(admin, kind, name)
    ]


async def _lacks_coordinator(admin: Any, kind: int, name: str) -> bool:
    with suppress(KafkaError):  # a missing ACL is reported with the others
        for _ in range(COORDINATOR_TIMEOUT_SECONDS * 5):
            with suppress(CoordinatorNotAvailableError):
                await lookup_coordinator(admin, kind, name)
                return False
            await asyncio.sleep(0.2)
        return True
    return False


async def check_clock_skew(kafka: KafkaSettings) -> DoctorFinding:
    """Return the clock skew finding, measured by the broker's timestamp on an empty record."""
    topic = Topics(kafka).clock
    async with open_kafka_client(create_producer(kafka), kafka) as producer:
        send_time = time.time()
        record_metadata = await producer.send_and_wait(topic, b"", partition=0)
        ack_time = time.time()
    if not record_metadata.timestamp_type:
        return DoctorFinding("skipped", f"{topic} does not use broker timestamps.")
    broker_time = record_metadata.timestamp / 1000
    skew_seconds = max(send_time - broker_time, broker_time - ack_time)  # a lower bound
    if skew_seconds < MAX_SKEW_SECONDS:
        return DoctorFinding("ok", "This machine's clock agrees with the broker's.")
    direction = "ahead of" if send_time > broker_time else "behind"
    return DoctorFinding(
        "problem" if skew_seconds > MINUTE else "warning",
        f"This machine's clock is {format_duration(skew_seconds)} {direction} the broker's.",
        "Synchronize both with NTP: deadlines, heartbeats and the age of samples depend on it.",
    )
