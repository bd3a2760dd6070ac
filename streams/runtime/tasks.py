"""Concurrent execution of coroutines."""

import asyncio
from collections.abc import Awaitable


async def run_until_first_completes(*awaitables: Awaitable[object]) -> None:
    """Run `awaitables` until one completes, and cancel the others. Propagates the completed one's exception."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        for task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
            task.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
