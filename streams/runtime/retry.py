"""Exponential back-off, and the retry loop that supervises long-running coroutines."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from typing import TypeVar

T = TypeVar("T")


def compute_backoff_seconds(
    failure_count: int, initial_seconds: float, max_seconds: float, jitter_ratio: float = 0.25
) -> float:
    """Return `initial_seconds` doubled for each failure after the first, capped at `max_seconds`.

    The result is reduced by a random fraction of up to `jitter_ratio`, so that clients do not retry simultaneously.
    """
    return min(initial_seconds * 2.0 ** min(failure_count - 1, 30), max_seconds) * random.uniform(1 - jitter_ratio, 1)


async def retry_until_success(
    operation: Callable[[], Awaitable[T]], handle_error: Callable[[BaseException, int], float]
) -> T:
    """Call `operation` until it succeeds, and return its result.

    `handle_error(error, failure_count)` returns the seconds to wait before the next call, or raises to stop retrying.
    aiokafka can replace a cancellation by another error, and can raise CancelledError spuriously. The loop therefore
    stops only if the task itself is being cancelled, and passes any other CancelledError to `handle_error`.
    """
    task, failure_count = asyncio.current_task(), 0
    assert task is not None
    while True:
        try:
            return await operation()
        except (Exception, asyncio.CancelledError) as error:
            if task.cancelling():
                raise asyncio.CancelledError from None
            failure_count += 1
            delay_seconds = handle_error(error, failure_count)
        await asyncio.sleep(delay_seconds)
