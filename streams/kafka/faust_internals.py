"""All uses of Faust's private attributes. `test_library_internals.py` checks that they still exist."""

from collections.abc import Mapping
from typing import Any

import faust
from aiokafka.errors import KafkaError
from faust.tables import TableManager
from faust.transport.drivers import aiokafka as driver
from faust.types import TP


class _PatchedConsumer(driver.Consumer):
    async def _commit(self, offsets: Mapping[TP, int]) -> bool:
        """Commit `offsets`, and return whether the commit succeeded.

        Faust would stop the app on a failure. The agent tracks its own offsets.
        """
        consumer = self._thread._ensure_consumer()
        try:
            await self._thread.call_thread(consumer.commit, dict(offsets))
        except KafkaError:
            return False
        return True

    def verify_event_path(self, now: float, tp: TP) -> None:
        """Disable Faust's liveness check, which reports idle partitions as stalled and raises during a rebalance."""

    def verify_recovery_event_path(self, now: float, tp: TP) -> None:
        """Disable the liveness check of changelog partitions, which logs an error while a partition is idle."""


class _PatchedTransport(driver.Transport):
    Consumer = _PatchedConsumer


class _PatchedTableManager(TableManager):
    async def on_start(self) -> None:
        """Start recovery without Faust's initial sleep, which waits for further table definitions."""
        await self._update_channels()
        await self.recovery.start()


class PatchedFaustApp(faust.App):
    """A Faust app with the patched consumer and table manager, and without Faust's built-in HTTP routes."""

    def __init__(self, app_id: str, **options: Any) -> None:
        super().__init__(app_id, TableManager=_PatchedTableManager, **options)
        self.web.blueprints._enabled.clear()

    def _new_transport(self) -> Any:
        return _PatchedTransport(self.conf.broker_consumer, self, loop=self.loop)
