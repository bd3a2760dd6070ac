"""Restarts a worker's failed components, and tracks its degraded modes."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from typing import NoReturn

from aiokafka.errors import KafkaError
from prometheus_client import Counter, Gauge

from policies.errors import LowtideError
from streams.runtime.error_logs import EXPECTED_ERRORS, log_failure
from streams.runtime.retry import retry_until_success

__all__ = ["DegradedModes", "describe_error", "log", "log_failure", "supervise_component"]

RESTART_DELAY_SECONDS = 1.0

log = logging.getLogger("lowtide")
_restarts = Counter("lowtide_restarts", "Restarts of a worker component after a failure.", ["part"])
_degraded = Gauge(
    "lowtide_degraded", "1 for each degraded mode. `pool` is empty for worker-level modes.", ["pool", "mode"]
)


class DegradedModes:
    """The active degraded modes and their causes. Each transition is logged once and exported in `/metrics`."""

    def __init__(self, pool: str = "") -> None:
        self.causes: dict[str, str] = {}
        self._pool, self._label = pool, f"Pool {pool}: " if pool else ""

    def enter_mode(self, mode: str, cause: str, error: BaseException | None = None) -> None:
        """Activate `mode` with `cause`. An `error` outside EXPECTED_ERRORS is also logged with its traceback."""
        if error and not isinstance(error, (*EXPECTED_ERRORS, asyncio.CancelledError)):
            log_failure(f"{self._label}Unexpected error in {mode}.", error, pool=self._pool, part=mode)
        if mode not in self.causes:
            log.warning("%sDegraded (%s): %s", self._label, mode, cause, extra={"pool": self._pool, "mode": mode})
            _degraded.labels(self._pool, mode).set(1)
        self.causes[mode] = cause

    def leave_mode(self, mode: str, level: int = logging.INFO) -> None:
        if self.causes.pop(mode, None) is not None:
            log.log(level, "%sNo longer degraded (%s).", self._label, mode, extra={"pool": self._pool, "mode": mode})
            _degraded.labels(self._pool, mode).set(0)

    def replace_modes(self, causes: Mapping[str, str]) -> None:
        for mode in self.causes.keys() - causes.keys():
            self.leave_mode(mode)
        for mode, cause in causes.items():
            self.enter_mode(mode, cause)

    def clear_modes(self) -> None:
        """Deactivate all modes without logging a recovery, for a pool that moves to another worker."""
        for mode in list(self.causes):
            self.leave_mode(mode, logging.DEBUG)


async def supervise_component(name: str, run: Callable[[], Awaitable[object]], modes: DegradedModes) -> NoReturn:
    """Call `run` again whenever it returns or fails, until cancelled.

    A failure activates the degraded mode `name`. `run` must call `modes.leave_mode(name)` once it has recovered.
    """

    def report_failure(error: BaseException, _: int) -> float:
        modes.enter_mode(name, describe_error(error), error)
        _restarts.labels(name).inc()
        return RESTART_DELAY_SECONDS

    task = asyncio.current_task()
    assert task is not None
    try:
        while not task.cancelling():  # aiokafka can suppress a cancellation, so that `run` returns normally
            await retry_until_success(run, report_failure)
        raise asyncio.CancelledError
    finally:
        modes.leave_mode(name, logging.DEBUG)


def describe_error(error: BaseException) -> str:
    """Return a one-sentence description of `error`.

    Only a LowtideError's message is included, because other messages could contain a payload.
    """
    if isinstance(error, LowtideError):
        return str(error)
    if isinstance(error, TimeoutError | asyncio.CancelledError):
        return "Kafka does not respond."
    return f"Kafka returned {type(error).__name__}." if isinstance(error, KafkaError) else f"{type(error).__name__}."
