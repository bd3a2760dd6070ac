import asyncio
import time
from types import SimpleNamespace

from streams.http import time_slicing
from streams.http.time_slicing import QueryRunner
from streams.runtime.clock import Clock


class FakeScheduler:
    query_count = 0


def build_runner() -> QueryRunner:
    return QueryRunner(SimpleNamespace(clock=Clock(), yield_to_scheduler=lambda: asyncio.sleep(0)))


def run_expensive_query(scheduler: FakeScheduler, now: float):
    scheduler.query_count += 1
    for _ in range(3):
        end_time = time.thread_time() + time_slicing.SLICE_SECONDS
        while time.thread_time() < end_time:
            pass
        yield
    return scheduler.query_count


async def test_concurrent_queries_run_one_slice_per_event_loop_iteration():
    iteration_count, slice_iterations = 0, []

    def record_slices():
        for _ in run_expensive_query(FakeScheduler(), 0):
            slice_iterations.append(iteration_count)
            yield

    runner = build_runner()
    all_queries = asyncio.gather(*(runner.run_query(record_slices()) for _ in range(5)))
    while not all_queries.done():
        iteration_count += 1
        await asyncio.sleep(0)
    assert len(set(slice_iterations)) == len(slice_iterations) == 15


async def test_callers_share_one_expensive_query_even_if_the_first_is_cancelled(monkeypatch):
    monkeypatch.setattr(time_slicing, "CACHE_TTL_FACTOR", 10**6)
    runner, scheduler = build_runner(), FakeScheduler()
    first, *others = (asyncio.create_task(runner.run_cached_query(scheduler, run_expensive_query)) for _ in range(4))
    await asyncio.sleep(0)
    first.cancel()
    assert [*await asyncio.gather(*others), await runner.run_cached_query(scheduler, run_expensive_query)] == [1] * 4
