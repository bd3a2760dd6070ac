"""Runs whole-pool queries in time slices, so that scheduling rounds run between them, and caches their results."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from policies.queries.incremental import IncrementalQuery
from policies.scheduler.cycle import Scheduler
from streams.http.backend import QueryContext

T = TypeVar("T")
QueryFunction = Callable[[Scheduler, float], IncrementalQuery[T]]
SLICE_SECONDS = 0.002
# A result's time to live is this multiple of its CPU time, which limits each query to 5% of a core for any number of
# clients. A result that took less than one slice is not reused.
CACHE_TTL_FACTOR = 20
STALE_TTL_FACTOR = 3 * CACHE_TTL_FACTOR  # until then, an expired result is served while it is refreshed


@dataclass
class _CachedResult:
    result: Any = None
    completion_time: float = 0.0
    cpu_seconds: float = 0.0
    refresh_task: asyncio.Task[None] | None = None


class QueryRunner:
    def __init__(self, context: QueryContext) -> None:
        self._context = context
        self._slice_lock = asyncio.Lock()  # concurrent requests then delay a round by at most one slice
        self._cache: WeakKeyDictionary[Scheduler, dict[object, _CachedResult]] = WeakKeyDictionary()

    async def run_query(self, query: IncrementalQuery[T]) -> T:
        return (await self._run_in_slices(query))[0]

    async def run_cached_query(self, scheduler: Scheduler, query: QueryFunction[T]) -> T:
        entry = self._cache.setdefault(scheduler, {}).setdefault(query, _CachedResult())
        age_seconds = time.monotonic() - entry.completion_time
        if age_seconds >= CACHE_TTL_FACTOR * entry.cpu_seconds:
            entry.refresh_task = entry.refresh_task or asyncio.create_task(
                self._refresh_result(entry, scheduler, query)
            )
            if age_seconds >= STALE_TTL_FACTOR * entry.cpu_seconds:
                await asyncio.shield(entry.refresh_task)
        result: T = entry.result
        return result

    def get_last_result(self, scheduler: Scheduler, query: QueryFunction[T]) -> T | None:
        """Return the cached result of `query` regardless of its age, or None if it has never completed."""
        result: T | None = self._cache.get(scheduler, {}).get(query, _CachedResult()).result
        return result

    async def _refresh_result(self, entry: _CachedResult, scheduler: Scheduler, query: QueryFunction[T]) -> None:
        try:
            entry.result, cpu_seconds = await self._run_in_slices(query(scheduler, self._context.clock.now()))
            entry.completion_time = time.monotonic()
            entry.cpu_seconds = cpu_seconds if cpu_seconds >= SLICE_SECONDS else 0.0
        finally:
            entry.refresh_task = None

    async def _run_in_slices(self, query: IncrementalQuery[T]) -> tuple[T, float]:
        """Return the result of `query` and its CPU time in seconds."""
        cpu_seconds = 0.0
        while True:
            async with self._slice_lock:
                await (self._context.yield_to_scheduler() if cpu_seconds else asyncio.sleep(0))
            start_cpu_time, slice_end_time = time.thread_time(), time.perf_counter() + SLICE_SECONDS
            try:
                while time.perf_counter() < slice_end_time:
                    next(query)
            except StopIteration as stop:
                return stop.value, cpu_seconds + time.thread_time() - start_cpu_time
            cpu_seconds += time.thread_time() - start_cpu_time
