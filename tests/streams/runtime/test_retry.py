import asyncio

import pytest

from streams.runtime.retry import compute_backoff_seconds, retry_until_success


def test_backoff_doubles_up_to_the_maximum_and_jitter_only_reduces_it() -> None:
    assert [compute_backoff_seconds(count, 1, 5, 0) for count in (1, 2, 3, 4, 10_000)] == [1, 2, 4, 5, 5]
    assert all(3 <= compute_backoff_seconds(3, 1, 5) <= 4 for _ in range(100))


async def test_errors_and_spurious_cancellations_are_retried() -> None:
    errors, failure_counts = [OSError(), asyncio.CancelledError()], []

    async def fail_twice() -> str:
        if errors:
            raise errors.pop()
        return "result"

    assert await retry_until_success(fail_twice, lambda _, count: failure_counts.append(count) or 0) == "result"
    assert failure_counts == [1, 2]


async def test_cancellation_stops_retries_even_if_the_operation_replaces_the_error() -> None:
    async def replace_cancellation() -> None:
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            raise OSError from None

    task = asyncio.create_task(retry_until_success(replace_cancellation, lambda *_: pytest.fail("retried")))
    await asyncio.sleep(0)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
