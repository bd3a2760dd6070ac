"""The private attributes of aiokafka and Faust that Lowtide uses still exist, and are used in one module each."""

import asyncio
import inspect
import re
from pathlib import Path

import faust
import pytest
from aiokafka.producer import sender
from faust.tables import TableManager
from faust.transport.drivers import aiokafka as driver

from streams.kafka import aiokafka_internals
from streams.kafka.clients import create_admin_client, create_consumer, create_producer, open_kafka_client
from streams.kafka.faust_internals import PatchedFaustApp
from streams.settings.kafka import KafkaSettings
from tests.live import ROOT

PRIVATE_ACCESS = re.compile(r"\b_?(admin|producer|consumer|app|blueprints)\._[a-z]")


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (faust.App, "_new_transport"),
        (driver.Consumer, "_commit"),
        (driver.Consumer, "verify_event_path"),
        (driver.Consumer, "verify_recovery_event_path"),
        (driver.AIOKafkaConsumerThread, "_ensure_consumer"),
        (driver.AIOKafkaConsumerThread, "call_thread"),
        (TableManager, "_update_channels"),
    ],
)
def test_faust_method_exists(owner: type, name: str) -> None:
    assert callable(getattr(owner, name))


async def test_faust_app_uses_the_patched_classes(tmp_path: Path) -> None:
    app = PatchedFaustApp("test", datadir=str(tmp_path))
    assert {type(app.consumer).__module__, type(app.tables).__module__} == {PatchedFaustApp.__module__}
    assert isinstance(app.consumer._thread, driver.AIOKafkaConsumerThread)
    assert not app.web.blueprints._enabled


def test_aiokafka_sender_reads_the_backoff_override() -> None:
    assert "return BACKOFF_OVERRIDE" in inspect.getsource(sender)


async def test_aiokafka_client_attributes_exist(kafka: KafkaSettings) -> None:
    async with (
        open_kafka_client(create_admin_client(kafka), kafka) as admin,
        open_kafka_client(create_consumer(kafka), kafka) as consumer,
        open_kafka_client(create_producer(kafka), kafka) as producer,
    ):
        assert aiokafka_internals.get_broker_addresses(admin) == kafka.servers
        assert callable(admin._send_request)
        assert callable(admin._client.coordinator_lookup)
        assert callable(consumer._client.close)
        assert callable(producer._txn_manager.maybe_add_partition_to_txn)
        assert not producer._txn_manager.partitions_to_add()
        assert {"_fetch_min_bytes", "_fetch_max_wait_ms"} <= vars(consumer._fetcher).keys()
        for component in (producer._sender, consumer._fetcher, consumer._coordinator):
            assert asyncio.Task in map(type, vars(component).values())


def test_no_other_module_accesses_private_client_attributes() -> None:
    names = {file.name for file in (ROOT / "streams").rglob("*.py") if PRIVATE_ACCESS.search(file.read_text())}
    assert names == {"aiokafka_internals.py", "faust_internals.py"}
