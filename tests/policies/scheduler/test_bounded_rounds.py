"""A burst is decided over several rounds. Work is measured in Python function calls, never in time."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
import pytest

from policies.contract.decisions import AnyDecision, Place, Reject
from policies.contract.parse import parse_event
from policies.scheduler.kernel_warmup import compile_scheduler_kernels
from tests.policies.bursts import BURSTS, BurstScenario, build_nodes
from tests.policies.pool_driver import PoolDriver, build_job

WORK_LIMIT = 100
MAX_CALLS_PER_ROUND = 20_000


@pytest.fixture(autouse=True, scope="module")
def load_kernels() -> None:
    compile_scheduler_kernels()
    run_burst(BURSTS["preemption"](2))


@contextmanager
def count_calls(call_counts: list[int]) -> Iterator[None]:
    def count_call(_: object, event: str, __: object) -> None:
        call_counts[-1] += event == "call"

    call_counts.append(0)
    sys.setprofile(count_call)
    try:
        yield
    finally:
        sys.setprofile(None)


def run_rounds(
    pool: PoolDriver, events: list[dict], work_limit: int = WORK_LIMIT
) -> tuple[list[AnyDecision], list[int]]:
    """Apply `events` to `pool` in rounds of `work_limit`. Return the decisions and each round's function call count."""
    parsed_events, decisions, call_counts = [parse_event(event, pool.now) for event in events], [], []
    while not call_counts or pool.scheduler.has_pending_work:
        with count_calls(call_counts):
            decisions += pool.scheduler.run_round(pool.now, parsed_events, work_limit).decisions
        parsed_events = []
    return decisions, call_counts


def run_burst(burst: BurstScenario, work_limit: int = WORK_LIMIT) -> tuple[list[AnyDecision], list[int]]:
    return run_rounds(PoolDriver(*burst.setup, **burst.settings), burst.trigger, work_limit)


@pytest.mark.parametrize("name", BURSTS)
def test_burst_takes_bounded_rounds_and_linear_work(name: str) -> None:
    size = 60 if name in ("preemption", "reclaim", "fan-out") else 8
    _, small_call_counts = run_burst(BURSTS[name](size))
    decisions, call_counts = run_burst(burst := BURSTS[name](3 * size))
    assert sum(decision.__struct_config__.tag == burst.decision_type for decision in decisions) >= burst.decision_count
    assert max(call_counts) < MAX_CALLS_PER_ROUND
    assert sum(call_counts) < 4.5 * sum(small_call_counts)


@pytest.mark.parametrize("name", BURSTS)
def test_decisions_are_independent_of_the_work_limit(name: str) -> None:
    burst = BURSTS[name](4)
    assert run_burst(burst, work_limit=3)[0] == run_burst(burst, work_limit=10**9)[0]


@pytest.mark.parametrize("cause", ["settings", "planner failure"])
def test_rerouting_all_jobs_takes_bounded_rounds(cause: str) -> None:
    pool = PoolDriver(*build_nodes(10), *(build_job(f"j{index}") for index in range(1000)))
    if cause == "settings":
        pool.scheduler.apply_settings(msgspec.structs.replace(pool.settings, licences={"matlab": 1}))
    else:
        pool.scheduler.report_planner_failure(pool.now, "a round was slow")
    _, call_counts = run_rounds(pool, [])
    assert max(call_counts) < MAX_CALLS_PER_ROUND < sum(call_counts)
    pool.send_events({"type": "job.finished", "job": "j0"})
    assert len(pool.get_running_jobs()) == 80


@pytest.mark.parametrize("name", ["fan-out", "failed-parent", "placement-resume"])
def test_restart_between_rounds_completes_the_burst_exactly_once(name: str) -> None:
    burst = BURSTS[name](5)
    pool = PoolDriver(*burst.setup, **burst.settings)
    decisions = pool.scheduler.run_round(0, [parse_event(event, 0) for event in burst.trigger], 15).decisions
    assert pool.scheduler.has_pending_work
    pool.journal.append(msgspec.msgpack.encode(pool.scheduler.state.take_changes()))
    pool.restart_scheduler()
    job_ids = [decision.job for decision in decisions + pool.send_events() if isinstance(decision, Place | Reject)]
    assert len(job_ids) == len(set(job_ids)) == burst.decision_count
