"""Power limits, budgets and the ledger when the planner, or a limit check, has failed."""

from typing import Any, NoReturn

import pytest

from policies.accounting.budgets import BudgetEnforcer
from policies.accounting.power_limits import PowerLimits
from policies.contract.decisions import AnyDecision, Defer, End, Place, Stop
from policies.contract.events import Grid
from policies.contract.parse import parse_event
from policies.contract.values import DAY, HOUR, MINUTE
from tests.policies.planner.planner_driver import GridPoolDriver, build_grid_events
from tests.policies.pool_driver import build_event, build_job, build_node, parse_timestamp

BUDGETS = {"default": {"carbon_kg": 0.1}}


class FaultTolerantPoolDriver(GridPoolDriver):
    """A pool driver that tolerates planner failures and validator rejections."""

    def send_events(self, *events: Any, now: float | None = None) -> list[AnyDecision]:
        self.now = self.now if now is None else now
        parsed = [parse_event(event, self.now) if isinstance(event, dict) else event for event in events]
        self.scheduler.observe_grid(self.now, [event for event in parsed if isinstance(event, Grid)])
        decisions = self.scheduler.run_until_idle(
            self.now, [event for event in parsed if not isinstance(event, Grid)]
        ).decisions
        self.decisions += decisions
        return decisions


def raise_error(*_: object) -> NoReturn:
    raise ZeroDivisionError


def break_planner(pool: GridPoolDriver, failure: str) -> None:
    if failure == "slow round":
        pool.scheduler.report_planner_failure(pool.now, "a round took 11s")
        return
    for method in ("should_plan_job", "observe_change", "plan", "rank_regions", "check_admission", "describe_start"):
        setattr(pool.planner, method, raise_error)


def build_pool_with_spent_budget() -> FaultTolerantPoolDriver:
    pool = FaultTolerantPoolDriver(
        build_node("a", region="A"), *build_grid_events("A", "carbon", [500], step=DAY), budgets=BUDGETS
    )
    pool.send_events(build_job("first", watts=1000, runtime="1m"))
    pool.send_events(build_event("job.finished", "first"), now=HOUR)
    return pool


@pytest.mark.parametrize("failure", ["slow round", "exception"])
def test_power_limit_pauses_and_denies_during_planner_failure(failure: str) -> None:
    pool = FaultTolerantPoolDriver(build_node("a", region="A"), build_job("j", watts=1000, pausable=True))
    break_planner(pool, failure)
    pool.send_events(*build_grid_events("A", "power_limit", [100], start=10), now=10)
    assert (pool.get_last_decision(Stop).cause, parse_timestamp(pool.get_last_decision(Stop).time)) == ("paused", 10)
    pool.send_events(
        build_event("job.stopped", "j"), build_job("other", watts=1000), build_job("small", watts=50), now=20
    )
    assert pool.get_running_jobs() == {"small"}
    assert pool.get_last_decision(Defer, "other").code == "power_limit"
    assert "planner" in pool.scheduler.modes


@pytest.mark.parametrize("failure", ["slow round", "exception"])
def test_limit_boundaries_are_enforced_during_planner_failure(failure: str) -> None:
    limit = build_grid_events("A", "power_limit", [100], start=2 * MINUTE, step=MINUTE)
    pool = FaultTolerantPoolDriver(build_node("a", region="A"), build_job("j", watts=1000, pausable=True))
    break_planner(pool, failure)
    pool.send_events(*limit, now=1)
    pool.run_until(MINUTE)
    pool.send_events(build_event("job.stopped", "j"))
    pool.run_until(4 * MINUTE)
    assert [parse_timestamp(placement.time) for placement in pool.get_decisions(Place)] == [0, 3 * MINUTE]


@pytest.mark.parametrize("failure", ["slow round", "exception"])
def test_ledger_and_budgets_apply_during_planner_failure(failure: str) -> None:
    pool = FaultTolerantPoolDriver(build_node("a", region="A"), budgets=BUDGETS)
    break_planner(pool, failure)
    pool.send_events(*build_grid_events("A", "carbon", [500], step=DAY), build_job("first", watts=60_000, runtime="1s"))
    pool.send_events(build_event("job.finished", "first"), build_job("second"), now=30)
    assert pool.get_last_decision(End).outcome == "finished"
    assert pool.get_savings()["carbon_kg"] == pytest.approx(0.25)
    assert pool.get_last_decision(Defer, "second").code == "budget"


def test_power_check_exception_denies_start_until_retry(monkeypatch: pytest.MonkeyPatch) -> None:
    pool = FaultTolerantPoolDriver(build_node("a", region="A"), *build_grid_events("A", "power_limit", [1000]))
    with monkeypatch.context() as patch:
        patch.setattr(PowerLimits, "check_admission", raise_error)
        pool.send_events(build_job("j", watts=10))
    assert (pool.get_running_jobs(), pool.get_last_decision(Defer).code) == (set(), "power_limit")
    assert "ZeroDivisionError" in pool.scheduler.modes["accounting"]
    pool.run_until(MINUTE)
    assert pool.get_running_jobs() == {"j"}


def test_exception_in_the_budget_check_denies(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(BudgetEnforcer, "check_admission", raise_error)
    pool = FaultTolerantPoolDriver(build_node("a"), build_job("j"), budgets=BUDGETS)
    assert (pool.get_running_jobs(), pool.get_last_decision(Defer).code) == (set(), "budget")


@pytest.mark.parametrize(("limit_start", "limit", "expected"), [(0, 1000, {"j0", "j1"}), (HOUR, 300, set())])
def test_validator_refuses_a_start_above_a_power_limit(
    monkeypatch: pytest.MonkeyPatch, limit_start: float, limit: float, expected: set[str]
) -> None:
    monkeypatch.setattr(PowerLimits, "check_admission", lambda *_: None)
    pool = FaultTolerantPoolDriver(
        build_node("a", region="A"), *build_grid_events("A", "power_limit", [limit], start=limit_start)
    )
    pool.send_events(*(build_job(f"j{index}", watts=400, runtime="2h") for index in range(3)))
    assert pool.get_running_jobs() == expected
    assert "power limit" in pool.scheduler.modes["check"]


def test_validator_refuses_a_start_beyond_a_budget(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(BudgetEnforcer, "check_admission", lambda *_: None)
    pool = build_pool_with_spent_budget()
    pool.send_events(build_job("second"), build_job("gold", tier="gold"))
    assert pool.get_running_jobs() == {"gold"}
    assert "carbon budget" in pool.scheduler.modes["check"]


def test_job_of_unknown_runtime_does_not_start_into_a_known_limit() -> None:
    pool = GridPoolDriver(
        build_node("a", region="A"),
        *build_grid_events("A", "power_limit", [100], start=3 * HOUR),
        build_job("j", watts=1000),
    )
    pool.run_until(5 * HOUR)
    assert pool.get_start_time("j") == 4 * HOUR


def test_overrunning_job_counts_against_future_limit() -> None:
    pool = GridPoolDriver(build_node("a", region="A"), *build_grid_events("A", "power_limit", [1000], start=3 * HOUR))
    pool.send_events(build_job("overdue", watts=800, runtime="1h"))
    pool.send_events(build_job("second", watts=800, runtime="2h"), now=2 * HOUR)
    assert pool.get_last_decision(Defer, "second").code == "power_limit"


def test_violated_power_limit_sets_degraded_mode_until_resolved() -> None:
    pool = GridPoolDriver(build_node("a", region="A"), build_job("j", watts=1000))
    pool.send_events(*build_grid_events("A", "power_limit", [100], start=10), now=10)
    assert "900 W" in pool.scheduler.modes["power-limit"]
    pool.send_events(build_event("job.finished", "j"), now=20)
    assert "power-limit" not in pool.scheduler.modes
