"""Connector status, and the polling and retry loops that update it."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import NoReturn

from msgspec import Struct

from streams.runtime import retry
from streams.runtime.supervision import DegradedModes, describe_error

INITIAL_RETRY_SECONDS = 1.0


class ConnectorStatus(Struct):
    name: str
    source: str
    succeeded: float | None = None
    until: float | None = None
    """The Unix time at which the newest published data ends."""
    sent: int = 0
    skipped: int = 0
    problem: str | None = None
    notice: str = ""

    def record_success(self, modes: DegradedModes) -> None:
        self.succeeded, self.problem = time.time(), None
        modes.leave_mode(self.name)

    def record_failure(self, modes: DegradedModes, error: Exception) -> None:
        self.problem = describe_error(error)
        modes.enter_mode(self.name, self.problem, error)


async def retry_until_success(
    operation: Callable[[], Awaitable[None]], status: ConnectorStatus, modes: DegradedModes, max_delay_seconds: float
) -> None:
    """Retry `operation` with back-off of up to `max_delay_seconds`, recording each outcome in `status` and `modes`."""

    def handle_error(error: BaseException, failure_count: int) -> float:
        if not isinstance(error, Exception):
            raise error
        status.record_failure(modes, error)
        initial_seconds = max(INITIAL_RETRY_SECONDS, max_delay_seconds / 60)
        return retry.compute_backoff_seconds(failure_count, initial_seconds, max_delay_seconds)

    await retry.retry_until_success(operation, handle_error)
    status.record_success(modes)


async def poll_periodically(
    operation: Callable[[], Awaitable[None]], status: ConnectorStatus, modes: DegradedModes, interval_seconds: float
) -> NoReturn:
    while True:
        start_time = time.monotonic()
        await retry_until_success(operation, status, modes, interval_seconds)
        await asyncio.sleep(max(interval_seconds - (time.monotonic() - start_time), interval_seconds / 10))
