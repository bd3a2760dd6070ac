"""A thread that runs calls sequentially, so that forecasting does not block the event loop."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

from streams.runtime.supervision import DegradedModes

T = TypeVar("T")
HANG_TIMEOUT_SECONDS = 30.0
HUNG_MODE = "forecaster-hung"


class ForecastThread:
    """A daemon thread, unlike those of ThreadPoolExecutor, so a blocked call does not prevent process exit."""

    def __init__(self, name: str, modes: DegradedModes | None = None) -> None:
        self._modes = modes  # enters HUNG_MODE when a call times out
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = SimpleQueue()
        threading.Thread(target=self._process_calls, name=name, daemon=True).start()

    async def call_function(self, function: Callable[..., T], *arguments: Any) -> T:
        future: Future[T] = Future()
        self._calls.put((future, lambda: function(*arguments)))
        if self._modes is None:
            return await asyncio.wrap_future(future)
        cause = f"The forecaster has not responded for {HANG_TIMEOUT_SECONDS:g} s. Samples wait in Kafka."
        timer = asyncio.get_running_loop().call_later(HANG_TIMEOUT_SECONDS, self._modes.enter_mode, HUNG_MODE, cause)
        try:
            return await asyncio.wrap_future(future)
        finally:
            timer.cancel()
            if not future.cancelled():
                self._modes.leave_mode(HUNG_MODE)

    def _process_calls(self) -> None:
        while True:
            future, function = self._calls.get()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except Exception as error:
                    future.set_exception(error)
