"""Gives each replica of a gang the address and a free port of rank 0, whose agent publishes them in Kafka."""

import asyncio
import random
import socket
import time
from collections.abc import Container
from contextlib import suppress
from typing import Literal

import msgspec
import psutil

from streams.executors.executor_client import ExecutorClient, require_topic
from streams.executors.host.attempts import AttemptSpec, MasterEndpoint
from streams.kafka.batches import send_records
from streams.kafka.follow import follow_topic
from streams.kafka.topics import Topics
from streams.runtime.addresses import is_loopback
from streams.runtime.tasks import run_until_first_completes

LOOPBACK_ADDRESS = "127.0.0.1"
MASTER_PORTS = range(20_000, 30_000)  # below Linux's ephemeral ports, which any outgoing connection could take
READ_LINGER_SECONDS = 10.0  # the topic is read for this long after the latest request

GangKey = tuple[str, int, str]
"""A job id, an attempt and a decision key."""


class RendezvousRecord(msgspec.Struct):
    version: Literal[1]
    pool: str
    gang: GangKey
    endpoint: MasterEndpoint


def discover_address(broker: str) -> str:
    """Return this host's address on the route to `broker` or, if that is loopback, its first other IPv4 address."""
    host, _, port = broker.rpartition(":")
    with suppress(OSError):
        family, kind, _, _, target = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)  # sends nothing
            if not is_loopback(address := probe.getsockname()[0]):
                return str(address)
    addresses = (address for address in _list_interfaces() if ":" not in address and not is_loopback(address))
    return next(addresses, LOOPBACK_ADDRESS)


def _list_interfaces() -> dict[str, str]:
    """Return the name of each interface that is up, by IP address."""
    statistics = psutil.net_if_stats()
    return {
        entry.address: name
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6) and name in statistics and statistics[name].isup
    }


class Rendezvous:
    def __init__(self, address: str = LOOPBACK_ADDRESS) -> None:
        """`address` is the one at which the other nodes reach this host."""
        self._address = address
        self._unpublished: dict[GangKey, MasterEndpoint] = {}
        self._received: dict[GangKey, MasterEndpoint] = {}
        self._publish_event, self._request_event = asyncio.Event(), asyncio.Event()
        self._request_time = 0.0

    def choose_endpoint(self, is_distributed: bool, used_ports: Container[int]) -> MasterEndpoint:
        """Return an endpoint with a port that can be bound and is not in `used_ports`. Raises ValueError."""
        for port in random.sample(MASTER_PORTS, 1_000):
            with suppress(OSError), socket.socket() as probe:
                probe.bind(("", port))
                if port not in used_ports:
                    return MasterEndpoint(self._address if is_distributed else LOOPBACK_ADDRESS, port)
        raise ValueError(f"no port from {MASTER_PORTS[0]} to {MASTER_PORTS[-1]} is free for MASTER_PORT")

    def build_variables(self, master: MasterEndpoint, is_distributed: bool) -> dict[str, str]:
        variables = {"MASTER_ADDR": master.address, "MASTER_PORT": str(master.port)}
        # Gloo would otherwise use the address of the host name, which is often loopback.
        if is_distributed and (interface := _list_interfaces().get(self._address)):
            variables["GLOO_SOCKET_IFNAME"] = interface
        return variables

    def publish_endpoint(self, spec: AttemptSpec) -> None:
        """Queue `spec.master` for publication, if `spec` is rank 0 of a gang with other nodes."""
        if spec.master and spec.replica == 0 and spec.is_distributed:
            self._unpublished[spec.job, spec.attempt, spec.decision_key] = spec.master
            self._publish_event.set()

    def request_endpoint(self, spec: AttemptSpec) -> MasterEndpoint | None:
        """Return the endpoint of the gang of `spec` if it has arrived. Repeat the call until then."""
        self._request_time = time.monotonic()
        self._request_event.set()
        return self._received.get((spec.job, spec.attempt, spec.decision_key))

    async def exchange_endpoints(self, client: ExecutorClient) -> None:
        """Publish and read endpoints until cancelled. Raises KafkaError, BrokerError or TimeoutError."""
        topic = Topics(client.settings).rendezvous
        await require_topic(client.producer, topic)
        await run_until_first_completes(self._publish_endpoints(client, topic), self._read_endpoints(client, topic))

    async def _publish_endpoints(self, client: ExecutorClient, topic: str) -> None:
        while await self._publish_event.wait():
            for key, endpoint in list(self._unpublished.items()):
                value = msgspec.json.encode(RendezvousRecord(1, client.pool, key, endpoint))
                await send_records(client.producer, topic, 0, [(None, value)])
                del self._unpublished[key]
            if not self._unpublished:
                self._publish_event.clear()

    async def _read_endpoints(self, client: ExecutorClient, topic: str) -> None:
        while await self._request_event.wait():
            async with follow_topic(client.settings, topic, from_start=True) as follower:
                while time.monotonic() < self._request_time + READ_LINGER_SECONDS:
                    for value in await follower.poll_values():
                        with suppress(ValueError, RecursionError):
                            record = msgspec.json.decode(value, type=RendezvousRecord)
                            if record.pool == client.pool:
                                self._received.setdefault(record.gang, record.endpoint)
            self._received.clear()
            self._request_event.clear()
