"""Graceful shutdown on SIGINT and SIGTERM, for blocking code and for coroutines."""

import asyncio
import signal
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

T = TypeVar("T")

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
CANCEL_INTERVAL_SECONDS = 0.5


@contextmanager
def stop_on_signal() -> Iterator[None]:
    """Raise KeyboardInterrupt in the block on SIGINT or SIGTERM, and suppress it on exit."""
    previous_handlers = {number: signal.signal(number, signal.default_int_handler) for number in STOP_SIGNALS}
    try:
        with suppress(KeyboardInterrupt):
            yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def run_interruptible(awaitable: Awaitable[T]) -> T:
    """Like `asyncio.run`, but repeat the cancellation after Ctrl-C until every task has ended.

    `asyncio.wait_for` and aiokafka can swallow a cancellation, after which `asyncio.run` would never return.
    """

    async def run_main_task() -> T:
        main_task = asyncio.ensure_future(awaitable)
        try:
            return await asyncio.shield(main_task)
        finally:
            main_task.cancel()
            await asyncio.wait([main_task], timeout=CANCEL_INTERVAL_SECONDS)
            while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks, timeout=CANCEL_INTERVAL_SECONDS)

    return asyncio.run(run_main_task())


async def run_until_signal(
    main: Callable[[asyncio.Event], Awaitable[object]],
    grace_seconds: float = 0.0,
    cancel_interval_seconds: float | None = None,
) -> None:
    """Run `main(stop_event)`. SIGINT or SIGTERM sets `stop_event`, and cancels `main` after `grace_seconds`.

    With `cancel_interval_seconds`, the cancellation is repeated at that interval, to interrupt blocked cleanup code.
    """
    stop_event = asyncio.Event()
    for number in STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, stop_event.set)
    main_task, signal_task = asyncio.ensure_future(main(stop_event)), asyncio.ensure_future(stop_event.wait())
    await asyncio.wait([main_task, signal_task], return_when=asyncio.FIRST_COMPLETED)
    signal_task.cancel()
    await asyncio.wait([main_task], timeout=grace_seconds)
    while main_task.cancel():
        await asyncio.wait([main_task], timeout=cancel_interval_seconds)
    if not main_task.cancelled():
        main_task.result()
